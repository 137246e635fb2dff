"""The paper's protocol for complex fuzzy transfer, and the phase terms' effect on accuracy."""

import time
from collections.abc import Callable

import numpy as np
import polars as pl

from benchmarks.common import pin_to_one_core, read_dataset, split_features_target
from ruleengine import ComplexFuzzyClassifier
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import encode_frame

DATASET_NAMES = ["wbcd", "diabetes_390", "ilpd", "magic"]
SPLIT_COUNT = 10


def time_training(
    train_method: Callable[..., ComplexFuzzyClassifier], table: pl.DataFrame
) -> tuple[ComplexFuzzyClassifier, float]:
    """Call `train_method` on `table`. Return its result and its CPU time in seconds."""
    X, y = split_features_target(table)
    start_time = time.process_time()
    estimator = train_method(X, y)
    return estimator, time.process_time() - start_time


def score_without_phase(estimator: ComplexFuzzyClassifier, X: pl.DataFrame, y: pl.Series) -> float:
    model = estimator.model_
    rows = encode_frame(as_frame(X), model.manifest)
    predictions, _ = model.graph.infer(model.layout._replace(phase_feature_count=0), rows)
    return float(np.mean(estimator.classes_[predictions["class_index"]] == y.to_numpy()))


def evaluate_split(table: pl.DataFrame, seed: int) -> list[float]:
    """Return the accuracy, rule count and milliseconds of three models, then the phase's gain.

    20% of the rows are the test set. Of the others, 10% are the source and 20% the target.
    """
    table = table.sample(fraction=1, shuffle=True, seed=seed)
    test_count = len(table) // 5
    X_test, y_test = split_features_target(table[:test_count])
    train = table[test_count:]
    source_count = len(train) // 10
    source, source_time = time_training(ComplexFuzzyClassifier().fit, train[:source_count])
    full, full_time = time_training(ComplexFuzzyClassifier().fit, train)
    adapted, transfer_time = time_training(source.transfer, train[source_count : 3 * source_count])
    metrics = []
    for estimator, seconds in ((source, source_time), (adapted, transfer_time), (full, full_time)):
        metrics += [100 * estimator.score(X_test, y_test), estimator.n_rules_, 1000 * seconds]
    phase_gain = full.score(X_test, y_test) - score_without_phase(full, X_test, y_test)
    return [*metrics, 100 * phase_gain]


def run_benchmark() -> None:
    pin_to_one_core()
    evaluate_split(read_dataset(DATASET_NAMES[0]), seed=0)  # loads the kernels
    print("| Data | Source only | Transferred | Trained on everything | The phase adds |")
    print("|---|--:|--:|--:|--:|")
    for name in DATASET_NAMES:
        table = read_dataset(name)
        results = [evaluate_split(table, seed) for seed in range(SPLIT_COUNT)]
        *means, phase_gain = np.mean(results, axis=0)
        cells = [
            f"{accuracy:.1f}%, {rule_count:,.0f} rules, {milliseconds:,.0f} ms"
            for accuracy, rule_count, milliseconds in np.reshape(means, (3, 3))
        ]
        print(f"| {name} | {' | '.join(cells)} | {phase_gain:+.2f} |", flush=True)


if __name__ == "__main__":
    run_benchmark()
