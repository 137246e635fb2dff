"""Memory use and swap latency with five million rules, and memory growth over repeated swaps."""

import sys
import time

import polars as pl
import redis

from benchmarks.common import encode_request_lines
from benchmarks.serving import deploy_default_model, get_embedded_redis_url, run_temporary_server
from benchmarks.workloads import WORKLOADS
from benchmarks.wrk import WrkProcess
from tests.support.processes import ServerProcess

MAX_WORKER_BYTES_PER_RULE = 128
MAX_REDIS_BYTES_PER_RULE = 80
MAX_P99_GROWTH = 3  # during a swap
MAX_MEMORY_GROWTH = 1.05  # from the 5th swap to the 50th


def measure_idle_rss(server: ServerProcess) -> int:
    time.sleep(3)  # lets the worker release the previous model
    return server.get_rss_bytes()


def check_large_swaps(server: ServerProcess) -> bool:
    workload = WORKLOADS["wide-5m"]()
    train_indices, rows = workload.split_rows()
    small_path = server.directory / "small.fuzzy"
    large_path = server.directory / "large.fuzzy"
    workload.fit_estimator(train_indices[:10_000]).save(small_path)
    estimator = workload.fit_estimator(train_indices)
    estimator.save(large_path)
    rule_count = estimator.n_rules_
    del workload, estimator
    url = f"{server.url}/classify"
    bodies = encode_request_lines(pl.DataFrame(rows[:5000]), use_feature_names=False)

    server.push_model(small_path)
    redis_client = redis.from_url(get_embedded_redis_url(server))
    initial_worker_bytes = measure_idle_rss(server)
    initial_redis_bytes = redis_client.info("memory")["used_memory"]
    passed = True
    for swap_index, connection_count in enumerate((32, 32, 8, 1)):
        is_first_swap = swap_index == 0
        time.sleep(10)  # lets Redis finish rewriting its append-only file
        baseline = WrkProcess(url, bodies, server.directory, 8, connection_count).wait()
        wrk = WrkProcess(url, bodies, server.directory, 600, connection_count)
        start_time = time.perf_counter()
        server.push_model(large_path)
        swap_time = time.perf_counter() - start_time
        result = wrk.stop()
        p99_growth = result.p99_ms / baseline.p99_ms
        print(
            f"{rule_count:,} rules replace {'10,000' if is_first_swap else 'as many'} "
            f"in {swap_time:.0f} s, {connection_count} connections: "
            f"p99 {baseline.p99_ms:.2f} -> {result.p99_ms:.2f} ms ({p99_growth:.1f}x), "
            f"{baseline.requests_per_second:,.0f} -> {result.requests_per_second:,.0f}/s, "
            f"longest {result.max_latency_ms:.0f} ms, {result.failure_count} failed",
            flush=True,
        )
        passed &= result.failure_count == 0 and p99_growth <= MAX_P99_GROWTH
        if is_first_swap:
            worker_bytes = measure_idle_rss(server) - initial_worker_bytes
            redis_bytes = redis_client.info("memory")["used_memory"] - initial_redis_bytes
            print(
                f"bytes a rule: {worker_bytes / rule_count:.0f} in the worker, "
                f"{redis_bytes / rule_count:.0f} in Redis"
            )
            passed &= worker_bytes <= MAX_WORKER_BYTES_PER_RULE * rule_count
            passed &= redis_bytes <= MAX_REDIS_BYTES_PER_RULE * rule_count
    return passed


def check_repeated_swaps(server: ServerProcess) -> bool:
    deploy_default_model(server, "covtype")
    rss_sizes = []
    for swap_count in range(1, 51):
        server.push_model(server.directory / "model.fuzzy")
        if swap_count in (5, 25, 50):
            rss_sizes.append(measure_idle_rss(server))
    formatted_sizes = ", ".join(f"{size / 1e6:.0f} MB" for size in rss_sizes)
    print(f"worker after 5, 25 and 50 swaps: {formatted_sizes}")
    return rss_sizes[-1] <= MAX_MEMORY_GROWTH * rss_sizes[0]


def run_benchmark() -> bool:
    passed = True
    for run_scenario in (check_large_swaps, check_repeated_swaps):
        with run_temporary_server() as server:
            passed &= run_scenario(server)
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
