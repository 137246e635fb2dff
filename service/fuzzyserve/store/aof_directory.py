"""The embedded Redis's append-only files, and the disk space that is left for them."""

import ctypes
import os
import re
import resource
import shutil
import sys
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from fuzzyserve.disk import DISK_FULL_CAUSE, make_disk_error
from fuzzyserve.errors import StorageFullError

_MAX_RESERVE_BYTES = 16 << 20
_RESERVE_DIVISOR = 16  # a small disk reserves this fraction of its capacity instead
_MANIFEST_BYTES = 16 << 10
_INCREMENT_PATTERN = re.compile(r"^file (\S+) seq \d+ type i", re.MULTILINE)
_FALLOC_FL_KEEP_SIZE = 1
_BLOCK_BYTES = 512  # the unit of `st_blocks`


class SpaceLevel(Enum):
    SUFFICIENT = auto()
    LOW = auto()  # only small writes, such as heartbeats and deletions, are allowed
    EXHAUSTED = auto()


class AofDirectory:
    """Redis exits if it cannot append, so growth must stop while there is still a reserve.

    The reserve is allocated past the end of the current file, where no other program can take it.
    """

    def __init__(self, data_dir: Path) -> None:
        self.redis_directory = data_dir / "redis"
        self.path = self.redis_directory / "appendonlydir"
        # An empty file, which needs no block. It tells the workers why Redis rejects writes.
        self.full_marker_path = self.redis_directory / "disk-full"

    def list_increment_files(self) -> list[Path]:
        """Return the files of commands that follow the base snapshot, oldest first."""
        try:
            manifest = (self.path / "appendonly.aof.manifest").read_text("latin-1")
        except OSError:
            return []
        return [self.path / name for name in _INCREMENT_PATTERN.findall(manifest)]

    def get_capacity(self) -> int:
        # Some virtual file systems report a size of 0.
        total_bytes = shutil.disk_usage(self.redis_directory).total or sys.maxsize
        return min(total_bytes, _get_file_size_limit())

    def get_reserve_bytes(self) -> int:
        return min(_MAX_RESERVE_BYTES, self.get_capacity() // _RESERVE_DIVISOR)

    def get_free_bytes(self) -> int:
        usage = shutil.disk_usage(self.redis_directory)
        return usage.free if usage.total else sys.maxsize

    def _get_current_sizes(self) -> tuple[int, int]:
        """Return the size of the file that Redis appends to, and the bytes allocated past it."""
        with suppress(OSError, IndexError):  # there is none yet, or a rewrite has just deleted it
            status = self.list_increment_files()[-1].stat()
            return status.st_size, max(0, _BLOCK_BYTES * status.st_blocks - status.st_size)
        return 0, 0

    def get_space_level(self, required_bytes: int = 0) -> SpaceLevel:
        """Growth needs the reserve, and as much again for the writes that are under way."""
        file_bytes, preallocated_bytes = self._get_current_sizes()
        writable_bytes = min(
            self.get_free_bytes() + preallocated_bytes, _get_file_size_limit() - file_bytes
        )
        reserve_bytes = self.get_reserve_bytes()
        if writable_bytes >= 2 * reserve_bytes + required_bytes:
            return SpaceLevel.SUFFICIENT
        return SpaceLevel.LOW if writable_bytes > reserve_bytes // 16 else SpaceLevel.EXHAUSTED

    def check_space(self, required_bytes: int = 0) -> None:
        """Raise `StorageFullError` unless Redis may grow by `required_bytes`."""
        has_space = self.get_space_level(required_bytes) is SpaceLevel.SUFFICIENT
        if not has_space or self.full_marker_path.exists():
            raise self.make_full_error()

    def make_full_error(self) -> StorageFullError:
        cause = DISK_FULL_CAUSE
        if (size_limit := _get_file_size_limit()) < self.get_free_bytes():
            cause += f" up to the file size limit of {size_limit:,} bytes (ulimit -f)"
        return make_disk_error("Redis's data", self.redis_directory, cause)

    def replenish_reserve(self) -> None:
        """Allocate as much of the reserve as there is space for, if the platform supports that."""
        file_bytes, preallocated_bytes = self._get_current_sizes()
        reserve_bytes = self.get_reserve_bytes()
        if self.get_space_level() is not SpaceLevel.SUFFICIENT:
            reserve_bytes //= 4  # leaves space for a rewrite
        if preallocated_bytes > reserve_bytes * 3 // 4:
            return
        with suppress(OSError, ValueError):  # without a reserve, Redis is restarted if it exits
            *closed_paths, current_path = self.list_increment_files()
            for path in closed_paths:  # left by a rewrite that is running or has failed
                os.truncate(path, path.stat().st_size)
            length = min(reserve_bytes, preallocated_bytes + self.get_free_bytes())
            _preallocate(current_path, file_bytes, length)

    def free_manifest_space(self) -> None:
        """Release a part of the reserve if needed, since Redis 8 writes its manifest at start."""
        file_bytes, preallocated_bytes = self._get_current_sizes()
        if self.get_free_bytes() < _MANIFEST_BYTES < preallocated_bytes:
            current_path = self.list_increment_files()[-1]
            os.truncate(current_path, file_bytes)
            _preallocate(current_path, file_bytes, preallocated_bytes - _MANIFEST_BYTES)


def _get_file_size_limit() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def _preallocate(path: Path, offset: int, length: int) -> None:
    """Allocate blocks without changing the file's size, which `os.posix_fallocate` cannot do."""
    if sys.platform == "linux":
        offsets = map(ctypes.c_int64, (offset, length))
        with path.open("r+b") as file:
            ctypes.CDLL(None).fallocate(file.fileno(), _FALLOC_FL_KEEP_SIZE, *offsets)
