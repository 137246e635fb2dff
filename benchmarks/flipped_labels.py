"""Served accuracy after a burst of wrong feedback and as many correct labels."""

import json
import sys
from itertools import batched

import numpy as np
import polars as pl

from benchmarks.common import read_dataset
from benchmarks.serving import run_temporary_server
from ruleengine import AdditiveClassifier, ChiClassifier
from tests.support.datasets import serialize_estimator
from tests.support.processes import ServerProcess, encode_ndjson

DATASET_NAMES = ["adult", "magic", "bank_marketing", "phishing", "airline_satisfaction", "letter"]
BURST_SIZE = 2000
LABELS_PER_REQUEST = 50
TEST_ROW_COUNT = 3000
MAX_TRAINING_ROWS = 10_000
MAX_LOST_POINTS = 1


def classify_table(server: ServerProcess, table: pl.DataFrame, query: str = "") -> list[object]:
    rows = table.drop("class", "id").iter_rows(named=True)
    body = encode_ndjson(
        {"id": key, "features": row} for key, row in zip(table["id"], rows, strict=True)
    )
    text = server.admin_client.post(f"/classify/batch{query}", content=body).text
    return [json.loads(line)["class"] for line in text.splitlines()[:-1]]


def measure_accuracy(server: ServerProcess, table: pl.DataFrame) -> float:
    return 100 * float(
        np.mean(np.array(classify_table(server, table)) == table["class"].to_numpy())
    )


def send_feedback(server: ServerProcess, table: pl.DataFrame) -> None:
    classify_table(server, table, "?record=true")
    for labels in batched(table["id", "class"].iter_rows(), LABELS_PER_REQUEST, strict=False):
        assert server.post_feedback(labels).json()["learned"] == len(labels)


def check_recovery(server: ServerProcess, name: str, estimator_class: type) -> bool:
    table = read_dataset(name).sample(fraction=1, shuffle=True, seed=0)
    table = table.with_columns(
        id=pl.format(f"{name} {estimator_class.__name__} {{}}", pl.row_index())
    )
    test, table = table[:TEST_ROW_COUNT], table[TEST_ROW_COUNT:]
    burst, correct = table[:BURST_SIZE], table[BURST_SIZE : 2 * BURST_SIZE]
    training = table.slice(2 * BURST_SIZE, MAX_TRAINING_ROWS)
    estimator = estimator_class().fit(training.drop("class", "id"), training["class"])
    server.push_model(serialize_estimator(estimator))
    initial = measure_accuracy(server, test)
    classes = sorted(table["class"].unique())
    send_feedback(server, burst.with_columns(pl.col("class").replace(classes, np.roll(classes, 1))))
    after_burst = measure_accuracy(server, test)
    send_feedback(server, correct)
    final = measure_accuracy(server, test)
    served = "original" if server.fetch_model_listing()["serving_original"] else "live"
    print(
        f"{name:22} {estimator_class.__name__:19} {initial:.1f}, "
        f"after the burst {after_burst:.1f}, finally {final:.1f} "
        f"({final - initial:+.1f}, {served})",
        flush=True,
    )
    return initial - final <= MAX_LOST_POINTS


def run_benchmark() -> bool:
    with run_temporary_server() as server:
        results = [
            check_recovery(server, name, estimator_class)
            for name in sys.argv[1:] or DATASET_NAMES
            for estimator_class in (AdditiveClassifier, ChiClassifier)
        ]
    return all(results)


if __name__ == "__main__":
    sys.exit(not run_benchmark())
