"""Soak test: Locust's mixed scenario on two workers, without failures or memory growth."""

import subprocess
import sys
import time

import numpy as np
import redis

from benchmarks.serving import deploy_default_model, get_embedded_redis_url, run_temporary_server
from tests.support.processes import ADMIN_TOKEN, ServerProcess, build_environment

MAX_MEMORY_GROWTH = 0.05  # from the second fifth of the run to the last fifth
INTERVAL_COUNT = 10
SERIES_TITLES = ("workers MB", "Redis MB", "open files")


def sample_resource_usage(server: ServerProcess, redis_client: redis.Redis) -> list[float]:
    """Return the current value of each of `SERIES_TITLES`."""
    file_count = sum(child.num_fds() for child in server.list_child_processes())
    worker_bytes = server.fetch_metric_sum("resident_memory_bytes")
    redis_bytes = redis_client.info()["used_memory"]
    return [worker_bytes / 1e6, redis_bytes / 1e6, file_count]


def run_benchmark(seconds: int = 600) -> bool:
    with (
        run_temporary_server(workers=2) as server,
        redis.from_url(get_embedded_redis_url(server)) as redis_client,
    ):
        deploy_default_model(server, "magic")
        command = [sys.executable, "-m", "loadtest", "mixed", f"--seconds={seconds}"]
        env = build_environment(url=server.url, admin_token=ADMIN_TOKEN)
        samples = []
        deadline = time.monotonic() + seconds
        with subprocess.Popen(command, env=env) as load_test:
            while time.monotonic() < deadline and load_test.poll() is None:
                samples.append(sample_resource_usage(server, redis_client))
                time.sleep(1)
        if load_test.returncode:
            return False

        usable_count = len(samples) - len(samples) % INTERVAL_COUNT
        intervals = np.split(np.array(samples[:usable_count]), INTERVAL_COUNT)
        series = np.median(intervals, axis=1).T
        for title, medians in zip(SERIES_TITLES, series, strict=True):
            print(f"{title:10}", *(f"{median:5.0f}" for median in medians))
        worker_memory = series[0]
        growth = worker_memory[-2:].sum() / worker_memory[2:4].sum() - 1
        print(f"the workers' memory grew by {growth:.1%}")
        return growth <= MAX_MEMORY_GROWTH and "Traceback" not in server.log_path.read_text()


if __name__ == "__main__":
    sys.exit(not run_benchmark(*map(int, sys.argv[1:])))
