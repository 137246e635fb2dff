"""Test-then-train evaluation with default settings, versus river's ARF, on one core."""

import statistics
import sys
import time
from collections.abc import Callable

import polars as pl
from river.datasets import synth
from river.datasets.base import SyntheticDataset
from river.forest import ARFClassifier

from benchmarks.common import pin_to_one_core, read_dataset
from ruleengine import ChiClassifier

DATASET_NAMES = ["electricity", "noaa_weather", "covtype"]
MIN_SPEEDUP = 20.0
GENERATED_ROW_COUNT = 50_000


def join_concepts(first: SyntheticDataset, second: SyntheticDataset) -> SyntheticDataset:
    """Return a stream that changes from `first` to `second` within 1,000 rows, halfway through."""
    position = GENERATED_ROW_COUNT // 2
    return synth.ConceptDriftStream(first, second, position=position, width=1000, seed=1)


GENERATORS: dict[str, Callable[[], SyntheticDataset]] = {
    "sea": lambda: join_concepts(synth.SEA(0, 0.1, seed=1), synth.SEA(2, 0.1, seed=2)),
    "agrawal": lambda: join_concepts(synth.Agrawal(0, seed=1), synth.Agrawal(4, seed=2)),
    "hyperplane": lambda: synth.Hyperplane(seed=1, n_drift_features=5, mag_change=0.001),
    "rbf_drift": lambda: synth.RandomRBFDrift(seed_model=1, seed_sample=1, change_speed=0.0001),
}


def load_stream(name: str) -> pl.DataFrame:
    if name not in GENERATORS:
        return read_dataset(name)
    return pl.DataFrame(
        {str(key): value for key, value in features.items()} | {"class": int(class_value)}
        for features, class_value in GENERATORS[name]().take(GENERATED_ROW_COUNT)
    )


def evaluate_chi(table: pl.DataFrame) -> tuple[float, float]:
    """Return the accuracy and the CPU time in seconds, starting from an unfitted estimator."""
    X = table.drop("class")
    y = table["class"].to_numpy()
    start_time = time.process_time()
    predictions = ChiClassifier().predict_then_learn(X, y)
    return float((predictions == y).mean()), time.process_time() - start_time


def evaluate_river(table: pl.DataFrame) -> tuple[float, float]:
    """Return the accuracy and the CPU time in seconds, excluding the conversion to dicts."""
    forest = ARFClassifier(seed=1)
    correct_count = 0
    cpu_time = 0.0
    for chunk in table.iter_slices(20_000):
        examples = list(zip(chunk.drop("class").to_dicts(), chunk["class"], strict=True))
        start_time = time.process_time()
        for features, class_value in examples:
            correct_count += forest.predict_one(features) == class_value
            forest.learn_one(features, class_value)
        cpu_time += time.process_time() - start_time
    return correct_count / len(table), cpu_time


def compare_with_river(name: str) -> tuple[float, float, float]:
    """Return the accuracy of `ChiClassifier`, the accuracy of river, and the speedup."""
    table = load_stream(name)
    # Timing before and after river compensates for drift in the machine's speed.
    accuracy, first_time = evaluate_chi(table)
    river_accuracy, river_time = evaluate_river(table)
    _, second_time = evaluate_chi(table)
    chi_time = (first_time + second_time) / 2
    speedup = river_time / chi_time
    persistence_accuracy = (table["class"] == table["class"].shift()).sum() / len(table)
    print(
        f"| {name} | {100 * persistence_accuracy:.2f} "
        f"| {100 * accuracy:.2f} | {100 * river_accuracy:.2f} "
        f"| {len(table) / chi_time:,.0f} | {len(table) / river_time:,.0f} | {speedup:.1f}x |",
        flush=True,
    )
    return accuracy, river_accuracy, speedup


def run_benchmark() -> bool:
    pin_to_one_core()
    evaluate_chi(read_dataset(DATASET_NAMES[0]))  # loads the kernels
    print("| Data | Last class | Ours | ARF | Ours, rows/s | ARF, rows/s | Ratio |")
    results = [compare_with_river(name) for name in sys.argv[1:] or [*DATASET_NAMES, *GENERATORS]]
    accuracies, river_accuracies, speedups = zip(*results, strict=True)
    accuracy = statistics.mean(accuracies)
    river_accuracy = statistics.mean(river_accuracies)
    speedup = statistics.geometric_mean(speedups)
    print(f"| Mean | | {100 * accuracy:.2f} | {100 * river_accuracy:.2f} | | | {speedup:.1f}x |")
    return accuracy >= river_accuracy and min(speedups) >= MIN_SPEEDUP


if __name__ == "__main__":
    sys.exit(not run_benchmark())
