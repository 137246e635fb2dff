"""What a policy of 20 rules costs `/classify` and `/classify/batch`.

One server has the same model twice, with and without the policy. Runs alternate between the two,
and are timed by the server's CPU time, which other load on the machine affects least.
"""

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import polars as pl
import psutil

from benchmarks.common import (
    encode_request_lines,
    pin_to_one_core,
    pin_to_other_cores,
    read_dataset,
    split_train_test,
)
from benchmarks.serving import post_batch_with_curl, run_temporary_server
from benchmarks.wrk import WrkProcess
from ruleengine import AutoClassifier
from tests.support.processes import ServerProcess

MAX_COST = 0.10
RULE_COUNT = 20
LINE_COUNT = 200_000
SINGLE_ROUND_COUNT = 7
BATCH_ROUND_COUNT = 25
MAX_TRAINING_ROWS = 10_000
DATASET_NAMES = ["adult", "credit_scoring", "magic"]
MODEL_NAMES = ("plain", "policy")


def build_policy(features: pl.DataFrame, rare_class: object) -> dict[str, Any]:
    """Return rules on every column in turn. Each matches few rows, so most rows reach the last."""
    rules: list[dict[str, Any]] = []
    for index in range(RULE_COUNT - 2):
        column = features[:, index % features.width].drop_nulls()
        if column.dtype.is_numeric():
            condition = {"gt": column.quantile(0.995 - index / 2000)}
        else:
            counts = column.value_counts(name="rows").sort("rows", column.name)
            condition = {"in": counts[column.name][: 1 + len(counts) // 8].to_list()}
        rules.append({"if": {column.name: condition}, "then": "decline"})
        if index % 2 or column.n_unique() < 5:
            rules[-1]["probability"] = {str(rare_class): {"gte": 0.2}}
    for threshold, decision in ((0.6, "decline"), (0.3, "review")):
        rules.append({"probability": {str(rare_class): {"gte": threshold}}, "then": decision})
    named_rules = [{"name": f"rule-{index}"} | rule for index, rule in enumerate(rules)]
    return {"rules": named_rules, "default": "approve"}


def deploy_models(server: ServerProcess, name: str) -> pl.DataFrame:
    """Serve a default model of dataset `name` twice, and return the held-out features."""
    train, test = split_train_test(read_dataset(name))
    train = train[:MAX_TRAINING_ROWS]
    model_path = server.directory / "model.fuzzy"
    AutoClassifier().fit(train.drop("class"), train["class"]).save(model_path)
    server.delete_models()
    for model_name in MODEL_NAMES:
        server.push_model(model_path, model_name)
    policy = build_policy(test.drop("class"), train["class"].value_counts(sort=True)["class"][-1])
    server.admin_client.put("/admin/models/policy/policy", json=policy).raise_for_status()
    return test.drop("class")


def get_process_cpu_time(process_id: int) -> float:
    """Return the CPU seconds of a process's threads, more precisely than clock ticks do."""
    total_nanoseconds = 0
    for thread in psutil.Process(process_id).threads():
        with open(f"/proc/{process_id}/task/{thread.id}/schedstat") as file:
            total_nanoseconds += int(file.read().split()[0])
    return total_nanoseconds / 1e9


def post_singles(server: ServerProcess, bodies: list[bytes], model_name: str) -> float:
    """Return the number of requests."""
    url = f"{server.url}/classify?model={model_name}"
    result = WrkProcess(url, bodies, server.directory, seconds=1).wait()
    assert not result.failure_count
    return result.request_count


def post_batch(server: ServerProcess, model_name: str) -> float:
    """Return the number of rows."""
    path = post_batch_with_curl(server, server.directory / "upload", f"?model={model_name}")
    summary = json.loads(path.read_bytes()[-1000:].splitlines()[-1])["summary"]
    assert not summary["errors"]
    return summary["rows"]


def measure_cpu_rate(server: ServerProcess, send_load: Callable[[], float]) -> float:
    """Return the result of `send_load` per CPU second of the server."""
    start_time = get_process_cpu_time(server.process.pid)
    return send_load() / (get_process_cpu_time(server.process.pid) - start_time)


def compare_rates(label: str, runs: dict[str, Callable[[], float]], round_count: int) -> float:
    """Print the median rates of two `runs`, and return the second's median loss of rate."""
    rounds = [[run() for run in runs.values()] for _ in range(round_count)]
    cost = statistics.median(1 - second / first for first, second in rounds)
    medians = map(statistics.median, zip(*rounds, strict=True))
    rates = "  ".join(f"{name} {rate:>10,.0f}" for name, rate in zip(runs, medians, strict=True))
    print(f"{label:32} {rates} per CPU second  cost {cost:.1%}", flush=True)
    return cost


def measure_cost(
    label: str, server: ServerProcess, send_load: Callable[[str], float], round_count: int
) -> float:
    """Compare the rates of the models `MODEL_NAMES`."""
    runs = {
        name: partial(measure_cpu_rate, server, partial(send_load, name)) for name in MODEL_NAMES
    }
    return compare_rates(label, runs, round_count)


def iter_loads() -> Iterator[tuple[str, ServerProcess, Callable[[str], float], int]]:
    """Yield each case's label, server, load function and round count, with its models served."""
    pin_to_one_core()  # the server inherits the affinity
    with run_temporary_server() as server:
        pin_to_other_cores()
        for name in sys.argv[1:] or DATASET_NAMES:
            bodies = encode_request_lines(deploy_models(server, name))
            upload = b"".join(bodies) * (LINE_COUNT // len(bodies))
            (server.directory / "upload").write_bytes(upload)
            yield (
                f"{name} single",
                server,
                partial(post_singles, server, bodies),
                SINGLE_ROUND_COUNT,
            )
            yield f"{name} batch", server, partial(post_batch, server), BATCH_ROUND_COUNT


def run_benchmark() -> bool:
    return max(measure_cost(*case) for case in iter_loads()) <= MAX_COST


if __name__ == "__main__":
    sys.exit(not run_benchmark())
