"""`AdditiveClassifier` on streams: late labels, a cold start, and the order of the labels.

The arguments select among the parts `late`, `cold` and `order`. `cold` needs Java, and MOA_JAR
must name the `moa.jar` of the capymoa wheel.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

from benchmarks import label_order
from benchmarks.common import (
    pin_to_one_core,
    read_dataset,
    read_dataset_arrays,
    split_features_target,
)
from ruleengine import AdditiveClassifier

LATE_DATASET_NAMES = ["bank_marketing", "electricity", "noaa_weather"]
LABEL_DELAY = 2000  # rows
UPDATE_INTERVAL = 100
RETRAINING_INTERVAL = 2000
MIN_AUC_GAIN = 0.01

COLD_DATASET_NAMES = ["electricity", "noaa_weather", "insects_gradual", "outdoor"]
MEAN_DATASET_COUNT = 3  # the targets for the mean and the rate are on the first of those
COLD_ROW_COUNT = 30_000
MIN_MEAN_GAIN = 2.0  # percentage points
MAX_STREAM_LOSS = 0.5
MIN_OUTDOOR_ACCURACY = 82.0
MIN_SPEEDUP = 200.0


def iter_batches(row_count: int, batch_size: int) -> Iterator[tuple[slice, int]]:
    """Yield each batch of the second half, and the number of rows whose labels precede it."""
    first_row = row_count // 2
    for start in range(first_row, row_count, batch_size):
        yield slice(start, start + batch_size), max(first_row, start - LABEL_DELAY)


def predict_with_late_labels(name: str) -> np.ndarray:
    X, y = split_features_target(read_dataset(name))
    learned_count = len(y) // 2
    estimator = AdditiveClassifier().fit(X[:learned_count], y[:learned_count])
    probabilities = []
    for batch, labeled_count in iter_batches(len(y), UPDATE_INTERVAL):
        if labeled_count > learned_count:
            estimator.partial_fit(X[learned_count:labeled_count], y[learned_count:labeled_count])
            learned_count = labeled_count
        probabilities.append(estimator.predict_proba(X[batch])[:, 1])
    return np.concatenate(probabilities)


def predict_with_retraining(name: str) -> np.ndarray:
    from lightgbm import LGBMClassifier  # the other parts run without it

    X, y = read_dataset_arrays(name)
    types = read_dataset(name).drop("class").dtypes
    categorical = [index for index, dtype in enumerate(types) if dtype == pl.String]
    probabilities = []
    for batch, labeled_count in iter_batches(len(y), RETRAINING_INTERVAL):
        booster = LGBMClassifier(n_jobs=1, verbose=-1)
        booster.fit(X[:labeled_count], y[:labeled_count], categorical_feature=categorical)
        probabilities.append(booster.booster_.predict(X[batch]))
    return np.concatenate(probabilities)


def compare_late_labels() -> bool:
    print("| AUC on the second half | Ours | LightGBM, retrained |")
    results = []
    for name in LATE_DATASET_NAMES:
        _, y = read_dataset_arrays(name)
        predictions = predict_with_late_labels(name), predict_with_retraining(name)
        results.append([roc_auc_score(y[len(y) // 2 :], scores) for scores in predictions])
        print(f"| {name} | {results[-1][0]:.3f} | {results[-1][1]:.3f} |", flush=True)
    auc, lightgbm_auc = np.mean(results, axis=0)
    print(f"| Mean | {auc:.3f} | {lightgbm_auc:.3f} |")
    return auc >= lightgbm_auc + MIN_AUC_GAIN


def evaluate_cold_start(table: pl.DataFrame) -> tuple[float, float]:
    """Return the test-then-train accuracy in percent, and the CPU time in seconds."""
    X, y = table.drop("class"), table["class"].to_numpy()
    start_time = time.process_time()
    predictions = AdditiveClassifier().predict_then_learn(X, y)
    return 100 * float((predictions == y).mean()), time.process_time() - start_time


def write_arff(table: pl.DataFrame, path: Path) -> None:
    table = table.with_columns(pl.col("class").rank("dense")).with_columns(
        pl.col(pl.String).rank("dense").cast(pl.String), pl.col("class").cast(pl.String)
    )
    lines = ["@relation stream"]
    for index, column in enumerate(table):
        categories = ",".join(column.drop_nulls().unique().sort().cast(pl.String))
        attribute_type = f"{{{categories}}}" if column.dtype == pl.String else "numeric"
        lines.append(f"@attribute x{index} {attribute_type}")
    rows = table.write_csv(include_header=False, null_value="?")
    path.write_text("\n".join([*lines, "@data", rows]))


def evaluate_moa(table: pl.DataFrame) -> tuple[float, float]:
    """Return the same as `evaluate_cold_start` for a 100-tree adaptive random forest."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "stream.arff"
        write_arff(table, path)
        task = (
            "EvaluateInterleavedTestThenTrain -l (meta.AdaptiveRandomForest -s 100) "
            f"-s (ArffFileStream -f {path})"
        )
        command = ["java", "-cp", os.environ["MOA_JAR"], "moa.DoTask", task]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    header, *_, last_line = output.strip().splitlines()
    result = dict(zip(header.split(","), last_line.split(","), strict=False))
    return (
        float(result["classifications correct (percent)"]),
        float(result["evaluation time (cpu seconds)"]),
    )


def compare_cold_start() -> bool:
    if "MOA_JAR" not in os.environ:
        print("set MOA_JAR to the path of moa.jar, which the capymoa wheel contains")
        return False
    evaluate_cold_start(read_dataset(COLD_DATASET_NAMES[0]))  # loads the kernels
    print("| Test-then-train | Ours, % | ARF, % | Ours, rows/s | ARF, rows/s | Ratio |")
    accuracies, gains, speedups = {}, [], []
    for name in COLD_DATASET_NAMES:
        table = read_dataset(name).head(COLD_ROW_COUNT)
        # Timing before and after MOA compensates for drift in the machine's speed.
        accuracies[name], first_time = evaluate_cold_start(table)
        moa_accuracy, moa_time = evaluate_moa(table)
        cpu_time = (first_time + evaluate_cold_start(table)[1]) / 2
        gains.append(accuracies[name] - moa_accuracy)
        speedups.append(moa_time / cpu_time)
        print(
            f"| {name} | {accuracies[name]:.1f} | {moa_accuracy:.1f} "
            f"| {len(table) / cpu_time:,.0f} | {len(table) / moa_time:,.0f} "
            f"| {speedups[-1]:.0f}x |",
            flush=True,
        )
    mean_gain = statistics.mean(gains[:MEAN_DATASET_COUNT])
    mean_speedup = statistics.geometric_mean(speedups[:MEAN_DATASET_COUNT])
    print(f"The first {MEAN_DATASET_COUNT} streams: {mean_gain:+.2f} points at {mean_speedup:.0f}x")
    return (
        mean_gain >= MIN_MEAN_GAIN
        and min(gains) >= -MAX_STREAM_LOSS
        and accuracies["outdoor"] >= MIN_OUTDOOR_ACCURACY
        and mean_speedup >= MIN_SPEEDUP
    )


def check_label_order() -> bool:
    return label_order.run_benchmark(AdditiveClassifier, label_order.DATASET_NAMES)


PARTS = {"late": compare_late_labels, "cold": compare_cold_start, "order": check_label_order}

if __name__ == "__main__":
    pin_to_one_core()
    results = [PARTS[name]() for name in sys.argv[1:] or PARTS]
    sys.exit(not all(results))
