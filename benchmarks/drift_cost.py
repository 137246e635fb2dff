"""What counting for drift costs `/classify`, `/classify/batch` and binary tensors.

Two servers have the same model, and one of them counts nothing. Runs alternate between the two,
and are timed by the server's CPU time, which includes publishing the counts to Redis.
"""

import sys
from functools import partial

import numpy as np
from tritonclient.http import InferenceServerClient

from benchmarks.binary_tensors import make_input_tensor
from benchmarks.common import (
    encode_request_lines,
    pin_to_one_core,
    pin_to_other_cores,
    read_dataset,
    split_train_test,
)
from benchmarks.policy_cost import (
    BATCH_ROUND_COUNT,
    LINE_COUNT,
    MAX_TRAINING_ROWS,
    compare_rates,
    measure_cpu_rate,
    post_batch,
    post_singles,
)
from benchmarks.serving import run_temporary_server
from ruleengine import AutoClassifier
from tests.support.processes import ServerProcess

MAX_SINGLE_COST = 0.05
MAX_BATCH_COST = 0.10
SINGLE_ROUND_COUNT = 11
DATASET_NAMES = ["adult", "credit_scoring", "magic", "caravan"]


def post_tensor(server: ServerProcess, rows: np.ndarray, model_name: str) -> float:
    """Return the number of rows."""
    body, json_length = InferenceServerClient.generate_request_body([make_input_tensor(rows)])
    headers = {"inference-header-content-length": str(json_length)}
    path = f"/v2/models/{model_name}/infer"
    server.http_client.post(path, content=body, headers=headers).raise_for_status()
    return len(rows)


def measure_dataset(name: str, servers: dict[str, ServerProcess]) -> bool:
    train, test = split_train_test(read_dataset(name))
    train, features = train[:MAX_TRAINING_ROWS], test.drop("class")
    estimator = AutoClassifier().fit(train.drop("class"), train["class"])
    bodies = encode_request_lines(features)
    row_count = LINE_COUNT * 10 // max(features.width, 10)
    for server in servers.values():
        estimator.save(server.directory / "model.fuzzy")
        server.push_model(server.directory / "model.fuzzy", name)
        (server.directory / "upload").write_bytes(b"".join(bodies) * (row_count // len(bodies)))
    cases = [
        ("single", partial(post_singles, bodies=bodies), SINGLE_ROUND_COUNT, MAX_SINGLE_COST),
        ("batch", post_batch, BATCH_ROUND_COUNT, MAX_BATCH_COST),
    ]
    if all(dtype.is_numeric() for dtype in features.dtypes):
        rows = np.ascontiguousarray(features.sample(row_count, with_replacement=True, seed=0))
        cases.append(("tensor", partial(post_tensor, rows=rows), BATCH_ROUND_COUNT, MAX_BATCH_COST))
    passed = True
    for route, send_load, round_count, max_cost in cases:
        runs = {
            label: partial(measure_cpu_rate, server, partial(send_load, server, model_name=name))
            for label, server in servers.items()
        }
        passed &= compare_rates(f"{name} {route}", runs, round_count) <= max_cost
    return passed


def run_benchmark() -> bool:
    pin_to_one_core()  # the servers inherit the affinity
    with run_temporary_server(drift_window_rows=0) as plain, run_temporary_server() as counting:
        pin_to_other_cores()
        servers = {"plain": plain, "counting": counting}
        results = [measure_dataset(name, servers) for name in sys.argv[1:] or DATASET_NAMES]
    return all(results)


if __name__ == "__main__":
    sys.exit(not run_benchmark())
