"""numba's kernel cache, extended so that any failure to read or write it is only a cache miss."""

import logging
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, Self

import llvmlite
import numba
from numba.core import caching, config

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 4


class _ChecksummedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """A kernel's index and data files, each followed by a checksum, which pickle ignores.

    LLVM aborts on corrupt object code, so a file must be verified before it is loaded.
    """

    def __init__(self, directory: str, filename_base: str, source_stamp: object) -> None:
        super().__init__(directory, filename_base, source_stamp)
        # With this seed, a file of another kernel or compiler also fails the check.
        identity = (numba.__version__, llvmlite.__version__, filename_base, source_stamp)
        self._checksum_seed = zlib.crc32(repr(identity).encode())

    def _compute_checksum(self, content: memoryview) -> bytes:
        return zlib.crc32(content, self._checksum_seed).to_bytes(_CHECKSUM_BYTES)

    def _is_valid_file(self, path: str) -> bool:
        try:
            content = memoryview(Path(path).read_bytes())
        except OSError:
            return False
        return self._compute_checksum(content[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:]

    @contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[BytesIO]:
        buffer = BytesIO()
        yield buffer
        with super()._open_for_write(filepath) as file:
            file.write(buffer.getbuffer())
            file.write(self._compute_checksum(buffer.getbuffer()))

    def _load_index(self) -> Any:
        return super()._load_index() if self._is_valid_file(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if self._is_valid_file(self._data_path(name)) else None

    def save(self, key: object, data: object) -> None:
        super().save(key, (key, data))

    def load(self, key: object) -> Any:
        # After a failed or concurrent write, the index can name the data file of another CPU.
        stored_key, data = super().load(key) or (None, None)
        return data if stored_key == key else None


class _CacheDirectories:
    """Loads a kernel from any cache directory, and saves it in the first that accepts it."""

    def __init__(self, function: Callable[..., Any], filename_base: str, stamp: object) -> None:
        self._function = function
        self._filename_base = filename_base
        self._source_stamp = stamp

    def _get_directory(self, locator_class: Any) -> str:
        locator = locator_class(self._function, self._function.__code__.co_filename)
        return str(locator.get_cache_path())

    def _iter_directories(self) -> Iterator[str]:
        if config.CACHE_DIR:
            yield self._get_directory(caching.UserProvidedCacheLocator)
        if not (config.CACHE_DIR and _is_writable(config.CACHE_DIR)):
            yield self._get_directory(caching.InTreeCacheLocator)
        user_directory = self._get_directory(caching.UserWideCacheLocator)
        if os.path.isabs(user_directory):  # it starts with "~" if the user has no home directory
            yield user_directory

    def _open_files(self, directory: str) -> _ChecksummedFiles:
        return _ChecksummedFiles(directory, self._filename_base, self._source_stamp)

    def load(self, key: object) -> Any:
        for directory in self._iter_directories():
            with suppress(Exception):  # unpickling can raise any exception
                if (data := self._open_files(directory).load(key)) is not None:
                    return data
        return None

    def save(self, key: object, data: object) -> None:
        for directory in self._iter_directories():
            with suppress(Exception):  # saving also unpickles the index
                os.makedirs(directory, exist_ok=True)
                self._open_files(directory).save(key, data)
                return
        _warn_unsaved_kernels()

    def open_lock_file(self) -> BinaryIO | None:
        """Open the kernel's lock file in the first writable directory, if there is one."""
        for directory in self._iter_directories():
            with suppress(OSError):
                os.makedirs(directory, exist_ok=True)
                return open(os.path.join(directory, f"{self._filename_base}.lock"), "ab")
        return None

    def flush(self) -> None:
        for directory in self._iter_directories():
            with suppress(OSError):
                self._open_files(directory).flush()


def _is_writable(directory: str) -> bool:
    with suppress(OSError):
        os.makedirs(directory, exist_ok=True)
    return os.access(directory, os.W_OK | os.X_OK) and os.path.isdir(directory)


@cache
def _warn_unsaved_kernels() -> None:
    logger.warning(
        "The compiled kernels cannot be saved, so the next run compiles them again. Set "
        "NUMBA_CACHE_DIR to a writable directory on a disk with free space."
    )


class _UncheckedLocator(caching.InTreeCacheLocator):  # type: ignore[misc]
    """numba's own locators fail at import unless their directory is writable."""

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> Self:
        return cls(py_func, py_file)

    def ensure_cache_path(self) -> None:
        pass


class _KernelCacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_UncheckedLocator,)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _KernelCacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _CacheDirectories(
            function, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def open_lock_file(self) -> BinaryIO | None:
        return self._cache_file.open_lock_file()
