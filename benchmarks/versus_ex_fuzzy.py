"""`CompactClassifier` versus ex-fuzzy, with default settings, on the same folds and one core.

ex-fuzzy is licensed under the AGPL. Only this benchmark calls it, through its public interface.
"""

import statistics
import sys
import time
from typing import Any

import numpy as np
from ex_fuzzy.classifiers import FuzzyRulesClassifier
from threadpoolctl import threadpool_limits

from benchmarks.common import make_repeated_folds, pin_to_one_core, read_dataset_arrays
from ruleengine import CompactClassifier

DATASET_NAMES = ["wdbc", "wbcd", "pima", "ilpd", "phoneme", "segment", "magic"]
MIN_ACCURACY_GAIN = 1.0  # percentage points
MIN_SPEEDUP = 10.0
SMALL_DATASET_THRESHOLD = 1000  # with fewer rows, the cross-validation is repeated


def make_estimators() -> list[Any]:
    return [CompactClassifier(), FuzzyRulesClassifier(random_state=0)]


def evaluate_fold(
    estimator: Any, X: np.ndarray, y: np.ndarray, train: np.ndarray, test: np.ndarray
) -> tuple[float, int, float]:
    """Return the accuracy in percent, the rule count, and the CPU time of `fit` in seconds."""
    start_time = time.process_time()
    estimator.fit(X[train], y[train])
    fit_time = time.process_time() - start_time
    return 100 * np.mean(estimator.predict(X[test]) == y[test]), estimator.n_rules_, fit_time


def compare_estimators(name: str) -> np.ndarray:
    """Return the means of `evaluate_fold`, with a row for each of `make_estimators`."""
    X, y = read_dataset_arrays(name)
    X = np.where(np.isnan(X), np.nanmedian(X, axis=0), X)  # ilpd has four missing values
    folds = make_repeated_folds(y, 3 if len(y) < SMALL_DATASET_THRESHOLD else 1)
    results = [
        [evaluate_fold(estimator, X, y, *fold) for estimator in make_estimators()] for fold in folds
    ]
    means = np.mean(results, axis=0)
    accuracy, rule_count, fit_time = means[0]
    baseline_accuracy, baseline_rule_count, baseline_time = means[1]
    print(
        f"| {name} | {accuracy:.2f} | {baseline_accuracy:.2f} "
        f"| {rule_count:.1f} | {baseline_rule_count:.1f} "
        f"| {1000 * fit_time:,.0f} ms | {1000 * baseline_time:,.0f} ms "
        f"| {baseline_time / fit_time:.0f}x |",
        flush=True,
    )
    return means


def run_benchmark() -> bool:
    pin_to_one_core()
    for estimator in make_estimators():  # loads the kernels
        estimator.fit(*read_dataset_arrays("pima"))
    print("| Data | Accuracy | ex-fuzzy | Rules | ex-fuzzy | Fit | ex-fuzzy | Faster |")
    results = [compare_estimators(name) for name in DATASET_NAMES]
    accuracies, rule_counts, fit_times = np.transpose(results)  # each is (estimator, dataset)
    accuracy, baseline_accuracy = accuracies.mean(axis=1)
    rule_count, baseline_rule_count = rule_counts.sum(axis=1)
    speedups = fit_times[1] / fit_times[0]
    print(
        f"| All | {accuracy:.2f} | {baseline_accuracy:.2f} "
        f"| {rule_count:.1f} | {baseline_rule_count:.1f} | | "
        f"| {statistics.geometric_mean(speedups):.0f}x |"
    )
    return (
        accuracy >= baseline_accuracy + MIN_ACCURACY_GAIN
        and rule_count <= baseline_rule_count
        and min(speedups) >= MIN_SPEEDUP
    )


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(not run_benchmark())
