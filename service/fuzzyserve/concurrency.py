"""Concurrency utilities: scheduling priority, memory release, polling and a read-write lock."""

import asyncio
import ctypes
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

_NICENESS = 10
_BACKOFF_FACTOR = 1.5
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it and needs it


def reduce_gil_switch_interval() -> None:
    """Make a CPU-bound thread release the GIL within a fraction of a request's duration."""
    sys.setswitchinterval(0.0002)


def lower_priority(pid: int | None = None) -> None:
    """Lower the scheduling priority of process `pid`, by default of the calling thread.

    Does nothing outside Linux, the only platform with per-thread priorities.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, pid or threading.get_native_id(), _NICENESS)


def terminate_with_parent() -> None:
    """In a child of `multiprocessing`, send this process SIGTERM once its parent has exited."""

    def wait_and_terminate(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    if (parent := multiprocessing.parent_process()) is not None:
        threading.Thread(target=wait_and_terminate, args=(parent,), daemon=True).start()


def release_free_memory() -> None:
    """Return free heap memory to the operating system."""
    if _malloc_trim is not None:
        _malloc_trim(0)


def wait_until[Result](
    condition: Callable[[], Result | None],
    *,
    interval: float,
    max_interval: float | None = None,
    timeout: float = math.inf,
    stop_event: threading.Event | None = None,
) -> Result | None:
    """Poll `condition` and return its first truthy result.

    Returns `None` after `timeout` seconds, or once `stop_event` is set. The delay between calls
    starts at `interval` seconds, and grows exponentially up to `max_interval` if that is given.
    """
    delays = _iter_delays(interval, max_interval, time.monotonic() + timeout)
    sleep = stop_event.wait if stop_event else time.sleep
    while not (result := condition()):
        delay = next(delays, None)
        if delay is None or sleep(delay):
            return None
    return result


async def wait_until_async(
    condition: Callable[[], Awaitable[bool]],
    *,
    interval: float,
    max_interval: float | None = None,
    timeout: float = math.inf,
) -> bool:
    """Poll like `wait_until` on the event loop, and return whether `condition` became true."""
    delays = _iter_delays(interval, max_interval, time.monotonic() + timeout)
    while not await condition():
        if (delay := next(delays, None)) is None:
            return False
        await asyncio.sleep(delay)
    return True


def _iter_delays(interval: float, max_interval: float | None, deadline: float) -> Iterator[float]:
    while time.monotonic() <= deadline:
        yield interval
        interval = min(_BACKOFF_FACTOR * interval, max_interval or interval)


class ReadWriteLock:
    """A lock for many readers or one writer.

    A waiting writer blocks new readers, because overlapping batches would otherwise starve it.
    """

    def __init__(self) -> None:
        self._entry_lock = threading.Lock()
        self._reader_released = threading.Condition()
        self._reader_count = 0

    @contextmanager
    def acquire_read(self) -> Iterator[None]:
        with self._entry_lock, self._reader_released:
            self._reader_count += 1
        try:
            yield
        finally:
            with self._reader_released:
                self._reader_count -= 1
                self._reader_released.notify()

    @contextmanager
    def acquire_write(self) -> Iterator[None]:
        with self._entry_lock:
            with self._reader_released:
                self._reader_released.wait_for(lambda: self._reader_count == 0)
            yield
