"""Tracks whether polars' thread pool is usable, which it is not in a child forked after its start.

Without the pool, expressions, sorts, most string methods and Arrow conversions block forever.
Creating, casting, slicing, filtering and counting a series still work.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

lazy from ruleengine.utils.errors import InputError

_TASK_DIRECTORY = Path("/proc/self/task")
_POOL_THREAD_PATTERN = re.compile(rb"polars-\d|async-executor")

_had_pool_at_fork = False
_is_pool_lost = False


def can_use_polars_pool() -> bool:
    return not _is_pool_lost


def require_polars_pool(operation: str) -> None:
    """Raise `InputError` if the pool is not usable. `operation` is the subject of the message."""
    if _is_pool_lost:
        raise InputError(
            f"{operation} needs polars' thread pool, which does not survive a fork; pass NumPy or "
            'pandas data, or use the start method "spawn" or "forkserver"'
        )


def _has_pool_threads() -> bool:
    """Return whether the pool has started. Without procfs, assume that it has."""
    if "polars" not in sys.modules:
        return False
    if not _TASK_DIRECTORY.is_dir():
        return True
    for path in _TASK_DIRECTORY.iterdir():
        with suppress(OSError):  # the thread has exited
            if _POOL_THREAD_PATTERN.match((path / "comm").read_bytes()):
                return True
    return False


def _record_pool_state() -> None:
    global _had_pool_at_fork
    _had_pool_at_fork = _has_pool_threads()


def _update_child_state() -> None:
    global _is_pool_lost
    _is_pool_lost |= _had_pool_at_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_pool_state, after_in_child=_update_child_state)
