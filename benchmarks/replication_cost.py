"""The rate of `/learn` on a Redis with one replica, relative to one without."""

import itertools
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.support.processes import RedisProcess, ServerProcess, encode_ndjson, wait_until
from tests.support.streams import fit_model_bytes, generate_examples

FSYNC_POLICIES = ("everysec", "always")
LOADS = ((1, 1), (16, 1), (1, 100), (1, 5000))  # clients, and examples in a request
ROUND_COUNT = 7
ROUND_SECONDS = 1
MIN_RATE_RATIO = 0.7


def start_server(stack: ExitStack, directory: Path, fsync: str, has_replica: bool) -> ServerProcess:
    options = ("--appendonly", "yes", "--appendfsync", fsync, "--repl-diskless-sync-delay", "0")
    primary = stack.enter_context(RedisProcess(directory / "primary", *options))
    if has_replica:
        replica = stack.enter_context(RedisProcess(directory / "replica", *options))
        replica.client.replicaof("127.0.0.1", primary.port)
        wait_until(lambda: primary.client.wait(1, 100))
    server = stack.enter_context(ServerProcess(directory, redis_url=primary.url))
    server.push_model(fit_model_bytes(generate_examples(1000, seed=0)))
    return server


def measure_request_rate(server: ServerProcess, bodies: list[bytes], client_count: int) -> float:
    start_time = time.perf_counter()

    def post_requests(_: int) -> int:
        for count, body in enumerate(itertools.cycle(bodies), 1):
            server.post_learn(body).raise_for_status()
            if time.perf_counter() > start_time + ROUND_SECONDS:
                return count
        return 0

    with ThreadPoolExecutor(client_count) as executor:
        request_count = sum(executor.map(post_requests, range(client_count)))
    return request_count / (time.perf_counter() - start_time)


def compare_rates(directory: Path, fsync: str) -> bool:
    passed = True
    with ExitStack() as stack:
        servers = [
            start_server(stack, directory / str(has_replica), fsync, has_replica)
            for has_replica in (False, True)
        ]
        for client_count, row_count in LOADS:
            bodies = [encode_ndjson(generate_examples(row_count, seed)) for seed in range(1, 21)]
            rounds = [
                [measure_request_rate(server, bodies, client_count) for server in servers]
                for _ in range(ROUND_COUNT)
            ]
            alone, replicated = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"appendfsync {fsync:8} {client_count:2} clients, {row_count:5,} a request: "
                f"{alone * row_count:9,.0f} and {replicated * row_count:9,.0f} examples/s, "
                f"{replicated / alone:.0%}",
                flush=True,
            )
            passed &= replicated / alone >= MIN_RATE_RATIO
    return passed


def run_benchmark() -> bool:
    with tempfile.TemporaryDirectory() as directory:
        results = [compare_rates(Path(directory, fsync), fsync) for fsync in FSYNC_POLICIES]
    return all(results)


if __name__ == "__main__":
    sys.exit(not run_benchmark())
