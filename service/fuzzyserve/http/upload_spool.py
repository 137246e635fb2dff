"""Buffers an uploaded model on disk."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO

from fuzzyserve.disk import translate_write_errors


@asynccontextmanager
async def spool_upload(chunks: AsyncIterator[bytes], directory: Path) -> AsyncIterator[IO[bytes]]:
    """Yield a temporary file that holds `chunks`, positioned at its end."""
    with translate_write_errors("the upload", directory):
        file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    try:
        with translate_write_errors("the upload", directory):
            async for chunk in chunks:
                await asyncio.to_thread(file.write, chunk)
            await asyncio.to_thread(file.flush)
        yield file
    finally:
        with suppress(OSError):  # closing retries a write that has failed
            await asyncio.to_thread(file.close)  # freeing a large file's pages is slow
