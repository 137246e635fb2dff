"""A real Dask scheduler and worker processes on loopback, for the tests and benchmarks."""

import subprocess
import sys
from pathlib import Path

from distributed import Client

from tests.support.processes import find_free_port

_REPOSITORY_ROOT = Path(__file__).parents[2]
_LOOPBACK_ARGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class DaskTestCluster:
    def __init__(self, directory, worker_count):
        self.directory = Path(directory)
        self.processes = []
        port = find_free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        try:
            self._start_process("dask_scheduler", "--port", str(port))
            self.workers = [self.add_worker() for _ in range(worker_count)]
            self.client = Client(self.address, timeout=120, set_as_default=False)
            self.client.wait_for_workers(worker_count, 120)
        except BaseException:
            self._kill_processes()
            raise

    def _start_process(self, program, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.{program}", *_LOOPBACK_ARGS, *arguments]
        with (self.directory / "cluster.log").open("a") as log:
            self.processes.append(
                subprocess.Popen(command, cwd=_REPOSITORY_ROOT, stdout=log, stderr=log)
            )
        return self.processes[-1]

    def add_worker(self):
        options = ["--nthreads", "1", "--no-nanny", "--memory-limit", "0"]
        return self._start_process(
            "dask_worker", self.address, *options, "--local-directory", self.directory
        )

    def _kill_processes(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.client.close()
        finally:
            self._kill_processes()
