"""Reports the progress of a command's first compilation, and spreads it over all cores."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from numba.core import event

from ruleengine.core.registry import METHODS
from ruleengine.jit.kernel_dispatcher import KernelDispatcher
lazy from fuzzyserve.serving.compiler_pool import compile_in_background, reduce_garbage_collection
lazy from fuzzyserve.serving.warmup import list_training_tasks

COMPILE_NOTICE = "Compiling the kernels. Only a first run does this, and it can take a minute."

_REPORT_INTERVAL_SECONDS = 5


class _CompileListener(event.Listener):  # type: ignore[misc]
    def __init__(self, stack: ExitStack, method_name: str) -> None:
        self._stack = stack
        self._method_name = method_name
        self._start_time: float | None = None
        self._next_report_seconds: float = _REPORT_INTERVAL_SECONDS
        self._kernel_count = 0

    def on_start(self, _: event.Event) -> None:
        if self._start_time is not None:
            return
        self._start_time = time.monotonic()
        print(COMPILE_NOTICE, file=sys.stderr)
        reduce_garbage_collection()
        if self._method_name in METHODS:
            tasks = list_training_tasks(self._method_name)
            self._stack.enter_context(compile_in_background(tasks, (), lambda _: None))

    def on_end(self, compile_event: event.Event) -> None:
        self._kernel_count += isinstance(compile_event.data["dispatcher"], KernelDispatcher)
        seconds = time.monotonic() - (self._start_time or 0)
        if seconds >= self._next_report_seconds:
            self._next_report_seconds = seconds + _REPORT_INTERVAL_SECONDS
            print(f"Compiled {self._kernel_count} kernels in {seconds:.0f} s", file=sys.stderr)


@contextmanager
def monitor_compilation(method_name: str) -> Iterator[None]:
    """From the first cache miss, report progress, and compile ahead for training by that method."""
    with (
        ExitStack() as stack,
        event.install_listener("numba:compile", _CompileListener(stack, method_name)),
    ):
        yield
