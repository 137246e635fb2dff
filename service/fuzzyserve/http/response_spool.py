"""Buffers a batch's response until the client reads it."""

import asyncio
import os
import tempfile
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

from fuzzyserve.concurrency import wait_until_async
from fuzzyserve.disk import DISK_FULL_CAUSE, make_disk_error
from fuzzyserve.errors import ContentTooLargeError

_READ_BYTES = 1 << 18
_MAX_LEADING_BYTES = 2 << 20
_MAX_OVERFLOW_BYTES = 4 << 20
_OVERFLOW_TIMEOUT_SECONDS = 5


class ResponseSpool:
    """A byte queue between two tasks, which uses a file once the reader falls behind.

    The writer waits for the reader only if the disk is full, and a buffer in memory is too.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._leading_chunks = deque[bytes | memoryview]()  # they precede the file's content
        self._file: IO[bytes] | None = None
        self._write_offset = self._read_offset = 0
        self._overflow_chunks = deque[bytes]()  # they follow the file's content
        self._disk_error_cause: str | None = None
        self._is_finished = False
        self._data_available = asyncio.Event()

    async def write(self, data: bytes | memoryview) -> None:
        if self._read_offset == self._write_offset:
            self._read_offset = self._write_offset = 0  # reuses the file's space
        leading_bytes = sum(map(len, self._leading_chunks))
        if leading_bytes + self._write_offset + len(data) > self._max_bytes:
            raise ContentTooLargeError(
                f"over {self._max_bytes:,} bytes of predictions are waiting to be read; read the "
                "response while sending, or split the upload"
            )
        is_behind = self._write_offset or self._overflow_chunks
        if not is_behind and leading_bytes < _MAX_LEADING_BYTES:
            self._leading_chunks.append(data)
        elif self._overflow_chunks or not self._try_write_file(data):
            if not await wait_until_async(
                self._has_overflow_capacity, interval=0.005, timeout=_OVERFLOW_TIMEOUT_SECONDS
            ):
                raise make_disk_error("unread predictions", self._directory, self._disk_error_cause)
            self._overflow_chunks.append(bytes(data))
        self._data_available.set()

    async def _has_overflow_capacity(self) -> bool:
        return sum(map(len, self._overflow_chunks)) < _MAX_OVERFLOW_BYTES

    def _try_write_file(self, data: bytes | memoryview) -> bool:
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
            written_bytes = os.pwrite(self._file.fileno(), data, self._write_offset)
        except OSError as error:
            self._disk_error_cause = error.strerror
            return False
        if written_bytes < len(data):
            self._disk_error_cause = DISK_FULL_CAUSE
            return False
        self._write_offset += written_bytes
        return True

    def finish(self, final_chunk: bytes) -> None:
        """End the queue with `final_chunk`, which is sent even if the disk is full."""
        self._overflow_chunks.append(final_chunk)
        self._is_finished = True
        self._data_available.set()

    def close(self) -> None:
        if self._file:
            self._file.close()

    async def __aiter__(self) -> AsyncIterator[bytes | memoryview]:
        while True:
            if self._leading_chunks:
                yield self._leading_chunks.popleft()
            elif self._file and self._read_offset < self._write_offset:
                read_size = min(_READ_BYTES, self._write_offset - self._read_offset)
                chunk = os.pread(self._file.fileno(), read_size, self._read_offset)
                self._read_offset += len(chunk)
                yield chunk
                await asyncio.sleep(0)  # sending to a fast client never yields to the event loop
            elif self._overflow_chunks:
                yield self._overflow_chunks.popleft()
            elif self._is_finished:
                return
            else:
                self._data_available.clear()
                await self._data_available.wait()
