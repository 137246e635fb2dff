"""Durable learning over HTTP: rate, effect on readers, replication lag, and large-model latency.

Arguments: any of the keys of `SCENARIOS`. The default is all of them.
"""

import itertools
import statistics
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
import numpy as np
import polars as pl
from river.forest import ARFClassifier

from benchmarks.common import (
    encode_labeled_examples,
    encode_request_lines,
    measure_min_times,
    read_dataset,
)
from benchmarks.serving import get_embedded_redis_url, run_temporary_server
from benchmarks.workloads import WORKLOADS
from benchmarks.wrk import WrkProcess
from ruleengine import ChiClassifier
from tests.support.processes import ServerProcess

DATASET_NAMES = ["electricity", "noaa_weather", "covtype"]
INITIAL_ROW_COUNT = 1000
MAX_STREAM_ROWS = 100_000
ROWS_PER_REQUEST = 5000
RIVER_ROW_COUNT = 10_000
BACKGROUND_ROWS_PER_SECOND = 10_000
BACKGROUND_REQUESTS_PER_SECOND = 10

MIN_SPEEDUP = 5  # over river
MAX_LATENCY_GROWTH = 3
MIN_THROUGHPUT_RATIO = 0.5
MIN_SENT_FRACTION = 0.97
MAX_LAG_SECONDS = 0.1

_INITIAL_MODEL_FILE = "initial.fuzzy"


def encode_learn_bodies(table: pl.DataFrame, rows_per_request: int) -> list[bytes]:
    batches = itertools.batched(encode_labeled_examples(table), rows_per_request, strict=False)
    return [b"\n".join(lines) for lines in batches]


def deploy_initial_model(server: ServerProcess, name: str) -> pl.DataFrame:
    """Serve a default model of the dataset's first rows, and return the rows that follow."""
    table = read_dataset(name)
    head = table[:INITIAL_ROW_COUNT]
    model_path = server.directory / _INITIAL_MODEL_FILE
    ChiClassifier().partial_fit(head.drop("class"), head["class"]).save(model_path)
    server.push_model(model_path)
    return table.slice(INITIAL_ROW_COUNT, MAX_STREAM_ROWS)


def post_learn_requests(server: ServerProcess, bodies: Iterable[bytes]) -> None:
    for body in bodies:
        server.post_learn(body).raise_for_status()


def fit_river_forest(examples: list[tuple[dict[str, float], object]]) -> None:
    forest = ARFClassifier(seed=0)
    for features, class_value in examples:
        forest.learn_one(features, class_value)


def check_learning_rate(server: ServerProcess) -> bool:
    passed = True
    for name in DATASET_NAMES:
        table = deploy_initial_model(server, name)
        bodies = encode_learn_bodies(table, ROWS_PER_REQUEST)
        head = table[:RIVER_ROW_COUNT]
        examples = list(zip(head.drop("class").to_dicts(), head["class"], strict=True))
        functions = [
            partial(post_learn_requests, server, bodies),
            partial(fit_river_forest, examples),
        ]
        times = []
        for _ in range(3):
            server.push_model(server.directory / _INITIAL_MODEL_FILE)
            times.append(measure_min_times(*functions, repeat_count=1))
        server_time, river_time = np.min(times, axis=0)
        server_rate = len(table) / server_time
        river_rate = len(examples) / river_time
        speedup = server_rate / river_rate
        rule_count = server.fetch_model_listing()["versions"][-1]["rules"]
        print(
            f"{name:13} {server_rate:9,.0f} rows/s  ARFClassifier {river_rate:7,.0f}  "
            f"{speedup:.1f}x  {rule_count:,} rules",
            flush=True,
        )
        passed &= speedup >= MIN_SPEEDUP
    return passed


def check_update_latency(server: ServerProcess) -> bool:
    """Compare the latency of a one-example update on a small model and on five million rules."""
    workload = WORKLOADS["wide-5m"]()
    train_indices, rows = workload.split_rows()
    model_path = server.directory / "model.fuzzy"
    for name, indices in (("small", train_indices[:5000]), ("large", train_indices)):
        workload.fit_estimator(indices).save(model_path)
        server.push_model(model_path, name)
    del workload

    # A worker's first update imports polars.
    warmup_example = {"features": rows[-1].tolist(), "class": 0}
    server.post_learn([warmup_example], model="small").raise_for_status()
    time.sleep(10)  # lets Redis finish rewriting its append-only file

    latencies_by_model: dict[str, list[float]] = {"small": [], "large": []}
    for row in rows[:1000].tolist():
        body = msgspec.json.encode({"features": row, "class": int(sum(row[:6]) > 0)})
        for name, latencies in latencies_by_model.items():
            start_time = time.perf_counter()
            server.post_learn(body, model=name).raise_for_status()
            latencies.append(time.perf_counter() - start_time)
    for name, latencies in latencies_by_model.items():
        rule_count = server.fetch_model_listing(name)["versions"][0]["rules"]
        print(
            f"one update on {rule_count:,} rules: mean {1000 * statistics.mean(latencies):.2f} ms, "
            f"longest {1000 * max(latencies):.0f} ms"
        )
    growth = sum(latencies_by_model["large"]) / sum(latencies_by_model["small"])
    print(f"{growth:.2f}x", flush=True)
    return growth <= MAX_LATENCY_GROWTH


def post_at_fixed_rate(
    server: ServerProcess, bodies: list[bytes], stop_event: threading.Event
) -> float:
    """Post to `/learn` until `stop_event`. Return the fraction of the scheduled requests sent."""
    start_time = time.perf_counter()
    for sent_count, body in enumerate(itertools.cycle(bodies), 1):
        server.post_learn(body).raise_for_status()
        next_send_time = start_time + sent_count / BACKGROUND_REQUESTS_PER_SECOND
        if stop_event.wait(next_send_time - time.perf_counter()):
            break
    scheduled_count = BACKGROUND_REQUESTS_PER_SECOND * (time.perf_counter() - start_time)
    return min(1, sent_count / scheduled_count)


def check_classify_throughput(server: ServerProcess) -> bool:
    """Compare the throughput of `/classify` with and without concurrent learning."""
    passed = True
    url = f"{server.url}/classify"
    rows_per_request = BACKGROUND_ROWS_PER_SECOND // BACKGROUND_REQUESTS_PER_SECOND
    for name in DATASET_NAMES:
        table = deploy_initial_model(server, name)
        learn_bodies = encode_learn_bodies(table, rows_per_request)[:-1]  # the last may be partial
        post_learn_requests(server, learn_bodies)
        classify_bodies = encode_request_lines(table.drop("class").sample(5000, seed=0))
        start_wrk = partial(WrkProcess, url, classify_bodies, server.directory, seconds=3)
        samples = []
        failure_count = 0
        for _ in range(3):
            baseline = start_wrk().wait()
            stop_event = threading.Event()
            with ThreadPoolExecutor(1) as executor:
                future = executor.submit(post_at_fixed_rate, server, learn_bodies, stop_event)
                contended = start_wrk().wait()
                stop_event.set()
            rates = (baseline.requests_per_second, contended.requests_per_second)
            samples.append((*rates, future.result(), contended.p99_ms))
            failure_count += baseline.failure_count + contended.failure_count
        baseline_rate, contended_rate, sent_fraction, p99_ms = np.median(samples, axis=0)
        ratio = contended_rate / baseline_rate
        print(
            f"{name:13} classify {baseline_rate:,.0f}/s, and {contended_rate:,.0f}/s "
            f"({ratio:.0%}, p99 {p99_ms:.0f} ms) "
            f"while learning {sent_fraction * BACKGROUND_ROWS_PER_SECOND:,.0f}/s",
            flush=True,
        )
        passed &= ratio >= MIN_THROUGHPUT_RATIO
        passed &= sent_fraction > MIN_SENT_FRACTION and failure_count == 0
    return passed


def check_replication_lag(server: ServerProcess) -> bool:
    """Time from the `/learn` response until a second replica serves it, without `min_revision`."""
    passed = True
    with run_temporary_server(redis_url=get_embedded_redis_url(server)) as replica:
        for name, row_count in itertools.product(DATASET_NAMES, (1, ROWS_PER_REQUEST)):
            table = deploy_initial_model(server, name)
            features = table.drop("class").row(0, named=True)
            lags = []
            for body in encode_learn_bodies(table[: 300 * row_count], row_count):
                revision = server.post_learn(body).json()["revision"]
                start_time = time.perf_counter()
                while replica.post_classify(features).json()["revision"] < revision:
                    time.sleep(0.001)
                lags.append(time.perf_counter() - start_time)
            print(
                f"{name:13} {row_count:5,} rows a request: "
                f"followed in {1000 * np.median(lags):.1f} ms, at most {1000 * max(lags):.0f} ms",
                flush=True,
            )
            passed &= max(lags) <= MAX_LAG_SECONDS
    return passed


SCENARIOS = {
    "rate": check_learning_rate,
    "throughput": check_classify_throughput,
    "following": check_replication_lag,
    "cost": check_update_latency,
}


def run_benchmark() -> bool:
    passed = True
    selected_names = sys.argv[1:] or SCENARIOS
    for name, run_scenario in SCENARIOS.items():
        if name in selected_names:
            with run_temporary_server() as server:
                passed &= run_scenario(server)
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
