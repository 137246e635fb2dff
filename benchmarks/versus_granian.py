"""`/classify` versus Granian with msgspec and a LightGBM compiled by tl2cgen, on one core.

fuzzyserve has the default model, drift counting and a policy, and its caller has no token. The
peer only predicts. Runs alternate, and are timed by the CPU time of the server's worker.
"""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import msgspec
import numpy as np
import polars as pl
import psutil
from lightgbm import LGBMClassifier

from benchmarks.common import (
    encode_request_lines,
    pin_to_one_core,
    pin_to_other_cores,
    read_dataset,
    split_train_test,
)
from benchmarks.policy_cost import MAX_TRAINING_ROWS, deploy_models, get_process_cpu_time
from benchmarks.serving import run_temporary_server
from benchmarks.split_requests import post_split_requests
from benchmarks.versus_compiled import compile_booster
from benchmarks.wrk import WrkProcess
from tests.support.processes import ServerProcess, find_free_port, wait_until

DATASET_NAMES = ["adult", "credit_scoring", "magic"]
ROUND_COUNT = 5
MIN_SPEEDUP_BY_ROUTE = {"/classify?model=policy": 3.0, "/classify?model=policy&explain=true": 2.5}
# The targets refer to the first peer. The second calls the compiled model without tl2cgen.
PEER_OPTIONS = {"rsgi": ["--loop", "uvloop"], "wsgi": ["--blocking-threads", "1"]}
COMMON_OPTIONS = ["--host", "127.0.0.1", "--http", "1", "--no-ws", "--no-log"]

type Endpoint = tuple[str, int]  # a URL, and the id of the process that serves it


def export_peer_model(name: str, directory: Path) -> np.ndarray:
    """Write the files of `granian_peer`, and return LightGBM's held-out probabilities."""
    train, test = split_train_test(read_dataset(name))
    train = train[:MAX_TRAINING_ROWS]
    features = train.drop("class")
    categories = {
        column.name: column.drop_nulls().unique().sort().to_list()
        for column in features.select(pl.col(pl.String))
    }
    codes = [
        pl.col(column).cast(pl.Enum(values), strict=False).to_physical()
        for column, values in categories.items()
    ]
    X_train, X_test = (
        table.drop("class").with_columns(codes).cast(pl.Float64).to_numpy()
        for table in (train, test)
    )
    baseline = LGBMClassifier(n_jobs=1, verbose=-1)
    categorical = list(map(features.columns.index, categories))
    baseline.fit(X_train, train["class"].to_numpy(), categorical_feature=categorical)
    compile_booster(baseline, str(directory))
    classes = list(map(str, baseline.classes_))
    schema = {"features": features.columns, "categories": categories, "classes": classes}
    (directory / "schema.json").write_bytes(msgspec.json.encode(schema))
    return baseline.booster_.predict(X_test)


@contextmanager
def run_peer(interface: str, directory: Path, first_body: bytes) -> Iterator[Endpoint]:
    port = find_free_port()
    url = f"http://127.0.0.1:{port}/classify"
    options = [*COMMON_OPTIONS, *PEER_OPTIONS[interface], "--interface", interface]
    application = f"benchmarks.granian_peer:handle_{interface}"
    command = [sys.executable, "-m", "granian", *options, "--port", str(port), application]
    pin_to_one_core()  # the peer inherits the affinity
    with subprocess.Popen(command, env=os.environ | {"PEER_DIRECTORY": str(directory)}) as process:
        pin_to_other_cores()

        def is_ready() -> bool:
            assert process.poll() is None
            with suppress(httpx.TransportError):
                return httpx.post(url, content=first_body, trust_env=False).is_success
            return False

        try:
            wait_until(is_ready, 60)
            children = psutil.Process(process.pid).children(recursive=True)
            yield url, max(children, key=psutil.Process.num_threads).pid
        finally:
            process.terminate()


def check_peer(url: str, bodies: list[bytes], expected: np.ndarray) -> None:
    with httpx.Client(trust_env=False) as client:
        for body, probability in zip(bodies[:100], expected, strict=False):
            _, actual = client.post(url, content=body).json()["probabilities"].values()
            assert abs(actual - probability) < 1e-9


def measure_rates(endpoints: list[Endpoint], send_load: Callable[[str], int]) -> np.ndarray:
    """Return the requests per CPU second, as (ROUND_COUNT, len(endpoints))."""
    rates = np.empty((ROUND_COUNT, len(endpoints)))
    for round_index, index in np.ndindex(rates.shape):
        url, process_id = endpoints[index]
        start_time = get_process_cpu_time(process_id)
        rates[round_index, index] = send_load(url) / (get_process_cpu_time(process_id) - start_time)
    return rates


def compare_dataset(name: str, server: ServerProcess) -> bool:
    bodies = encode_request_lines(deploy_models(server, name))
    directory = server.directory / name
    directory.mkdir()
    expected = export_peer_model(name, directory)

    def post_single_packets(url: str) -> int:
        result = WrkProcess(url, bodies, directory, seconds=1).wait()
        assert not result.failure_count
        return result.request_count

    loads = {
        "one": post_single_packets,
        "two": lambda url: post_split_requests(url, bodies, seconds=0.5),
    }
    passed = True
    with ExitStack() as stack:
        endpoints = [
            stack.enter_context(run_peer(interface, directory, bodies[0]))
            for interface in PEER_OPTIONS
        ]
        for url, _ in endpoints:
            check_peer(url, bodies, expected)
        endpoints += [(server.url + route, server.process.pid) for route in MIN_SPEEDUP_BY_ROUTE]
        for packet_count, send_load in loads.items():
            api_rates, ctypes_rates, *own_rates = measure_rates(endpoints, send_load).T
            cells = [f"{statistics.median(rates):,.0f}" for rates in (api_rates, ctypes_rates)]
            for rates, min_speedup in zip(own_rates, MIN_SPEEDUP_BY_ROUTE.values(), strict=True):
                speedup, ctypes_speedup = np.median(rates / [api_rates, ctypes_rates], axis=1)
                cells += [f"{np.median(rates):,.0f}", f"{speedup:.1f}x; {ctypes_speedup:.1f}x"]
                passed &= bool(speedup >= min_speedup)
            print(f"| {name} | {packet_count} | {' | '.join(cells)} |", flush=True)
    return passed


def run_benchmark() -> bool:
    print("| Data | Packets | Peer | With ctypes | /classify | Speedups | Explained | Speedups |")
    pin_to_one_core()  # the server inherits the affinity
    with run_temporary_server() as server:
        pin_to_other_cores()
        results = [compare_dataset(name, server) for name in sys.argv[1:] or DATASET_NAMES]
    return all(results)


if __name__ == "__main__":
    sys.exit(not run_benchmark())
