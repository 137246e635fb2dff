"""Concurrent jobs and suspended processes, for the duration of a block."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def suspend_process(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@contextmanager
def repeat_in_background(*jobs):
    """Repeat each job until the block ends."""
    stop_event = threading.Event()

    def repeat_job(job):
        job()
        while not stop_event.is_set():
            job()

    with ThreadPoolExecutor(len(jobs)) as executor:
        futures = [executor.submit(repeat_job, job) for job in jobs]
        try:
            yield
        finally:
            stop_event.set()
        for future in futures:
            future.result()
