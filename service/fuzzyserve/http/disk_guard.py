"""Answers writes with 507 while the disk of the embedded Redis is full."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fuzzyserve.errors import StorageFullError, UnavailableError
from fuzzyserve.store.aof_directory import AofDirectory

# When Redis exits, its connections may close before the supervisor has read the cause.
_MARKER_DELAY_SECONDS = 0.1


class DiskGuard:
    """Does nothing without an `aof_directory`, since an external Redis reports its own disk."""

    def __init__(self, aof_directory: AofDirectory | None) -> None:
        self._aof_directory = aof_directory

    def check_space(self, required_bytes: int = 0) -> None:
        """Call before a write that adds data."""
        if self._aof_directory:
            self._aof_directory.check_space(required_bytes)

    @asynccontextmanager
    async def translate_errors(self) -> AsyncIterator[None]:
        """Replace an error of Redis with its cause, if that is the disk."""
        try:
            yield
        except UnavailableError, StorageFullError:
            if self._aof_directory:
                await asyncio.sleep(_MARKER_DELAY_SECONDS)
                self._aof_directory.check_space()
            raise
