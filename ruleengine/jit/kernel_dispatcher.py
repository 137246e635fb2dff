"""Compiles kernels, so that processes that share a cache compile each kernel only once."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, BinaryIO

from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from ruleengine.jit.cache import KernelCache

_LOCK_TIMEOUT_SECONDS = 60  # the holder may be suspended, or have too low a priority to run
_LOCK_POLL_SECONDS = 0.02

_is_compilation_forbidden = ContextVar("is_compilation_forbidden", default=False)


class KernelNotCachedError(Exception):
    """A kernel had to be compiled within `forbid_compilation`."""


@contextmanager
def forbid_compilation() -> Iterator[None]:
    """Make a cache miss in the calling thread raise `KernelNotCachedError`."""
    with _is_compilation_forbidden.set(True):
        yield


def _acquire_file_lock(file: BinaryIO) -> None:
    """Lock `file` until it is closed. The lock only saves work, so a failure is no error."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError, PermissionError:  # another process holds it
            time.sleep(_LOCK_POLL_SECONDS)
        except OSError:  # the file system has no locks
            return


class _LockingCache(KernelCache):
    """After a miss, waits for a process that is compiling the kernel, and then excludes others."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.held_locks = ExitStack()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        if (result := super().load_overload(sig, target_context)) is not None:
            return result
        if _is_compilation_forbidden.get():
            raise KernelNotCachedError(self._py_func.__name__)
        if lock_file := self.open_lock_file():
            _acquire_file_lock(self.held_locks.enter_context(lock_file))
        return super().load_overload(sig, target_context)


class KernelDispatcher(CPUDispatcher):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions=options)
        self._cache = _LockingCache(function)

    def compile(self, sig: Any) -> Any:
        # File locks are taken only within numba's lock, in call order, so they cannot deadlock.
        with global_compiler_lock, self._cache.held_locks:
            return super().compile(sig)
