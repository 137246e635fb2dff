"""Fills the kernel cache from other processes, since numba compiles on one core per process.

`python -m fuzzyserve.serving.compiler_pool` compiles every kernel, as an image's build should.
"""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager

from fuzzyserve.concurrency import terminate_with_parent
from fuzzyserve.serving.warmup import WarmupTask, load_cached_kernels
from ruleengine.utils.parallel import get_thread_count

_MAX_PROCESS_COUNT = 4  # each holds its own numba and LLVM in memory
_BACKGROUND_NICENESS = 19
_GC_THRESHOLD = 200_000  # allocations


@contextmanager
def compile_in_background(
    tasks: Sequence[WarmupTask],
    urgent_tasks: Collection[WarmupTask],
    report_progress: Callable[[str], object],
) -> Iterator[Callable[[], None]]:
    """Compile `tasks` while the block runs: `urgent_tasks` first, the others at a low priority.

    A failure is only reported, because a process compiles a missing kernel when it needs it.
    The yielded function waits for all tasks, and raises the first failure.
    """
    start_time = time.monotonic()
    process_count = min(get_thread_count(), _MAX_PROCESS_COUNT)
    executor = ProcessPoolExecutor(
        process_count, multiprocessing.get_context("spawn"), _initialize_process
    )
    stop_event = threading.Event()

    def monitor_tasks() -> None:
        for finished_count, future in enumerate(as_completed(task_by_future), 1):
            if stop_event.is_set():
                return
            status = "Could not compile" if future.exception() else "Compiled"
            report_progress(
                f"{status} the kernels for {task_by_future[future]}: {finished_count} of "
                f"{len(tasks)} after {time.monotonic() - start_time:.0f} s"
            )
        executor.kill_workers()  # frees their memory, as a server's block runs until it exits

    monitor_thread = threading.Thread(target=monitor_tasks, daemon=True)

    def wait_for_tasks() -> None:
        monitor_thread.join()
        for future in task_by_future:
            future.result()

    try:
        task_by_future = {
            executor.submit(_run_task, task, task in urgent_tasks): task
            for task in sorted(tasks, key=lambda task: task not in urgent_tasks)
        }
        monitor_thread.start()
        yield wait_for_tasks
    finally:
        stop_event.set()
        executor.kill_workers()


def _initialize_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C also reaches the parent, which ends it
    terminate_with_parent()
    reduce_garbage_collection()


def reduce_garbage_collection() -> None:
    """Call this in a process that will compile, as numba creates many long-lived objects."""
    gc.set_threshold(_GC_THRESHOLD)


def _run_task(task: WarmupTask, is_urgent: bool) -> None:
    if not is_urgent:
        os.nice(_BACKGROUND_NICENESS)
    task.load_kernels()


def compile_all_kernels() -> None:
    tasks = load_cached_kernels()
    with compile_in_background(tasks, tasks, print) as wait_for_tasks:
        wait_for_tasks()


if __name__ == "__main__":
    compile_all_kernels()
