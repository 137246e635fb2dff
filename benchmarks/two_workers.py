"""Speedup of `train --weights all-examples` from one to two workers. Needs two idle cores."""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.common import AVAILABLE_CORES
from benchmarks.synthetic import GRID_ARGS, measure_train_command, write_synthetic_parquet
from tests.support.clusters import DaskTestCluster

ROW_COUNT = 1_800_000
CELL_COUNT = 100_000
MIN_BASELINE_SECONDS = 60
MIN_SPEEDUP = 1.6


def pin_process_to_core(pid: int, core: int) -> None:
    """Pin all threads. Otherwise, the thread pool of polars would give one worker both cores."""
    for thread_id in os.listdir(f"/proc/{pid}/task"):
        os.sched_setaffinity(int(thread_id), {core})


def measure_training_times(directory: Path) -> list[float]:
    """Return the training time in seconds with one worker and with two."""
    warmup_path = directory / "warmup.parquet"
    data_path = directory / "data.parquet"
    write_synthetic_parquet(warmup_path, 2000, CELL_COUNT)
    write_synthetic_parquet(data_path, ROW_COUNT, CELL_COUNT)
    times = []
    with DaskTestCluster(directory, worker_count=1) as cluster:
        options = [*GRID_ARGS, "--weights", "all-examples", "--scheduler", cluster.address]
        for worker_count in (1, 2):
            if worker_count == 2:
                cluster.add_worker()
                cluster.client.wait_for_workers(worker_count, timeout=120)
            pin_process_to_core(cluster.processes[-1].pid, AVAILABLE_CORES[worker_count - 1])
            measure_train_command(warmup_path, *options)  # loads the kernels
            result = measure_train_command(data_path, *options)
            print(
                f"{worker_count} worker(s): {result.seconds:.1f} s "
                f"for {ROW_COUNT:,} rows and {result.rule_count:,} rules",
                flush=True,
            )
            times.append(result.seconds)
    return times


def run_benchmark() -> bool:
    with tempfile.TemporaryDirectory() as directory:
        baseline_time, parallel_time = measure_training_times(Path(directory))
    speedup = baseline_time / parallel_time
    print(f"two are {speedup:.2f}x one; the target is {MIN_SPEEDUP}x")
    if baseline_time < MIN_BASELINE_SECONDS:
        sys.exit(f"one worker took less than {MIN_BASELINE_SECONDS} s; increase ROW_COUNT")
    return speedup >= MIN_SPEEDUP


if __name__ == "__main__":
    sys.exit(not run_benchmark())
