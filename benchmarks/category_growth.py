"""Cost of an example with a new category through `/learn`, at 100 and at 400,000 categories.

Two workers share a Redis. One takes the examples, and the other follows the change feed.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from threading import Event
from typing import NamedTuple

import httpx

from benchmarks.serving import get_cpu_time
from tests.support.categories import (
    MODEL_KINDS,
    TRAINED_COUNT,
    declare_categories,
    generate_examples,
    make_model_file,
)
from tests.support.processes import RedisProcess, ServerProcess, wait_until

CATEGORY_COUNTS = (100, 400_000)
MAX_RATIO = 2.0
ROUND_COUNT = 4
EXAMPLES_PER_ROUND = 25
LOAD_BATCH_SIZE = 10_000
POLL_INTERVAL_SECONDS = 0.005


class Case(NamedTuple):
    kind: str
    encoding: str
    is_learned: bool  # whether the categories come through `/learn`, not in the upload


# Compact and Hamming models evict what they learn. A complex model sums over all of its rules.
CASES = [
    *(Case(kind, "text", False) for kind in MODEL_KINDS),
    *(Case(kind, "integer", False) for kind in ("json", "additive")),
    *(Case(kind, "text", True) for kind in ("json", "chi", "additive")),
]


class Cost(NamedTuple):
    """The cost of one example."""

    seconds: float
    cpu_seconds: float  # of both workers
    redis_bytes: float


class Deployment(NamedTuple):
    redis: RedisProcess
    writer: ServerProcess
    follower: ServerProcess

    def load_model(self, case: Case, category_count: int) -> None:
        name = f"m{category_count}"
        content = make_model_file(case.kind, case.encoding)
        if not case.is_learned:
            content = declare_categories(content, category_count, case.encoding)
        self.writer.push_model(content, name)
        numbers = range(TRAINED_COUNT, category_count) if case.is_learned else ()
        for batch in batched(numbers, LOAD_BATCH_SIZE, strict=False):
            examples = generate_examples(batch, case.encoding, batch[0])
            self.writer.post_learn(examples, model=name).raise_for_status()
        self.learn_examples(case, category_count, 0)  # builds the writer's decoder

    def read_counters(self) -> tuple[float, int]:
        cpu_seconds = get_cpu_time(self.writer) + get_cpu_time(self.follower)
        return cpu_seconds, self.redis.client.info("stats")["total_net_input_bytes"]

    def learn_examples(self, case: Case, category_count: int, round_index: int) -> Cost:
        """Send one round of examples singly, and wait until the follower has applied them."""
        name, first = f"m{category_count}", category_count + round_index * EXAMPLES_PER_ROUND
        examples = generate_examples(range(first, first + EXAMPLES_PER_ROUND), case.encoding, first)
        start_counters, latencies = self.read_counters(), []
        for example in examples:
            start_time = time.perf_counter()
            response = self.writer.post_learn([example], model=name).raise_for_status()
            latencies.append(time.perf_counter() - start_time)
        revision = response.json()["revision"]
        wait_until(
            lambda: (
                self.follower.post_classify(example["features"], model=name).json().get("revision")
                == revision
            ),
            timeout=300,
        )
        counters = zip(start_counters, self.read_counters(), strict=True)
        return Cost(
            statistics.median(latencies),
            *((end - start) / len(examples) for start, end in counters),
        )


def poll_health(server: ServerProcess, stop_event: Event) -> float:
    """Return the highest latency of `/healthz` until `stop_event` is set."""
    max_latency = 0.0
    with httpx.Client(base_url=server.url, trust_env=False, verify=False, timeout=60) as client:
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            start_time = time.perf_counter()
            client.get("/healthz").raise_for_status()
            max_latency = max(max_latency, time.perf_counter() - start_time)
    return max_latency


def measure_health_latency(deployment: Deployment, case: Case, category_count: int) -> float:
    """Return the highest latency of either worker while a model learns."""
    stop_event = Event()
    with ThreadPoolExecutor() as executor:
        servers = (deployment.writer, deployment.follower)
        futures = [executor.submit(poll_health, server, stop_event) for server in servers]
        try:
            for round_index in range(ROUND_COUNT + 1, 2 * ROUND_COUNT + 1):
                deployment.learn_examples(case, category_count, round_index)
        finally:
            stop_event.set()
        return max(future.result() for future in futures)


def measure_case(deployment: Deployment, case: Case) -> bool:
    for category_count in CATEGORY_COUNTS:
        deployment.load_model(case, category_count)
    # Interleaved, so that both models meet the same noise.
    rounds = [
        [deployment.learn_examples(case, count, round_index) for count in CATEGORY_COUNTS]
        for round_index in range(1, ROUND_COUNT + 1)
    ]
    small, large = (
        Cost._make(map(statistics.median, zip(*costs, strict=True)))
        for costs in zip(*rounds, strict=True)
    )
    health_ms = [1e3 * measure_health_latency(deployment, case, count) for count in CATEGORY_COUNTS]
    deployment.writer.delete_models()
    time_ratio, cpu_ratio, _ = ratios = [new / old for old, new in zip(small, large, strict=True)]
    print(
        f"{case.kind:9}{case.encoding:8}{'learned' if case.is_learned else 'uploaded':9}"
        f"{small.seconds * 1e3:5.1f} -> {large.seconds * 1e3:4.1f} ms ({time_ratio:.2f}x), "
        f"CPU {cpu_ratio:.2f}x, {small.redis_bytes:6,.0f} -> {large.redis_bytes:6,.0f} bytes "
        f"to Redis, /healthz at most {health_ms[0]:.0f} -> {health_ms[1]:.0f} ms",
        flush=True,
    )
    return max(ratios) <= MAX_RATIO


@contextmanager
def start_deployment() -> Iterator[Deployment]:
    with (
        tempfile.TemporaryDirectory() as directory,
        RedisProcess(Path(directory, "redis")) as redis,
        ServerProcess(Path(directory, "writer"), redis_url=redis.url) as writer,
        ServerProcess(Path(directory, "follower"), redis_url=redis.url) as follower,
    ):
        yield Deployment(redis, writer, follower)


def run_benchmark() -> bool:
    print(f"one example at {CATEGORY_COUNTS[0]:,} -> {CATEGORY_COUNTS[-1]:,} categories")
    with start_deployment() as deployment:
        results = [measure_case(deployment, case) for case in CASES]
    print(f"the target is at most {MAX_RATIO}x")
    return all(results)


if __name__ == "__main__":
    sys.exit(not run_benchmark())
