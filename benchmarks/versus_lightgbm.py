"""`AutoClassifier` versus LightGBM, with default settings, on the same folds and one core."""

import statistics
import sys
import time
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold
lazy from lightgbm import LGBMClassifier

from benchmarks.common import measure_min_times, pin_to_one_core, read_dataset
from ruleengine import AutoClassifier
from ruleengine.metrics.scores import compute_calibration_error

DATASET_NAMES = [
    "adult", "bank_marketing", "covtype", "electricity", "letter", "magic", "penbased", "phoneme",
    "pima", "satimage", "segment", "shuttle", "spambase", "susy_10k", "wdbc",
]  # fmt: skip
IMBALANCED_DATASET_NAMES = ["adult", "magic", "bank_marketing"]
SEED = 2024
MAX_ACCURACY_LOSS = 3.0  # percentage points, on every dataset
MIN_MEAN_ACCURACY = 91.5
MAX_CALIBRATION_ERROR = 0.03
MIN_CALIBRATION_ROWS = 5000  # smaller datasets are exempt from MAX_CALIBRATION_ERROR
MIN_PREDICT_SPEEDUP = 5.0
MAX_FIT_SLOWDOWN = 5.0


class ComparisonResult(NamedTuple):
    accuracy: float  # percent
    baseline_accuracy: float
    predict_speedup: float
    fit_slowdown: float
    passed: bool


def load_dataset(name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return `X` and `y` for both estimators, with string columns as pandas categoricals."""
    table = read_dataset(name)
    y = np.unique(table["class"].to_numpy(), return_inverse=True)[1]
    columns = {}
    for index, column in enumerate(table.drop("class")):
        is_numeric = column.dtype.is_numeric()
        columns[f"f{index}"] = column.to_numpy() if is_numeric else pd.Categorical(column.to_list())
    return pd.DataFrame(columns), y


def make_folds(y: np.ndarray, seed: int = SEED) -> list[tuple[np.ndarray, np.ndarray]]:
    return list(StratifiedKFold(5, shuffle=True, random_state=seed).split(y, y))


def fit_estimators(X: pd.DataFrame, y: np.ndarray) -> tuple[list[Any], list[float]]:
    """Return a fitted `AutoClassifier` and `LGBMClassifier`, and their fit times in seconds."""
    estimators = [AutoClassifier(), LGBMClassifier(reg_lambda=1, n_jobs=1, verbose=-1)]
    fit_times = []
    for estimator in estimators:
        start_time = time.perf_counter()
        estimator.fit(X, y)
        fit_times.append(time.perf_counter() - start_time)
    return estimators, fit_times


def compare_estimators(name: str) -> ComparisonResult:
    X, y = load_dataset(name)
    fold_count = 1 if len(y) > 100_000 else 5
    fold_metrics = []
    confidences = []
    correct_masks = []
    for train, test in make_folds(y)[:fold_count]:
        (estimator, baseline), fit_times = fit_estimators(X.iloc[train], y[train])
        X_test = X.iloc[test]
        predict_times = measure_min_times(
            partial(estimator.predict, X_test), partial(baseline.predict, X_test), repeat_count=3
        )
        is_correct = estimator.predict(X_test) == y[test]
        accuracies = (is_correct.mean(), np.mean(baseline.predict(X_test) == y[test]))
        model_stats = (estimator.n_rules_, estimator.method_ == "chi")
        fold_metrics.append((accuracies, fit_times, predict_times, model_stats))
        confidences.append(estimator.predict_proba(X_test).max(axis=1))
        correct_masks.append(is_correct)

    accuracies, fit_times, predict_times, (rule_count, chi_share) = np.mean(fold_metrics, axis=0)
    accuracy, baseline_accuracy = 100 * accuracies
    fit_slowdown = fit_times[0] / fit_times[1]
    predict_speedup = predict_times[1] / predict_times[0]
    calibration_error = compute_calibration_error(
        np.concatenate(confidences), np.concatenate(correct_masks)
    )
    print(
        f"| {name} | {accuracy:.2f} | {baseline_accuracy:.2f} | {rule_count:,.0f} "
        f"| {chi_share * fold_count:.0f} of {fold_count} | {calibration_error:.3f} "
        f"| {fit_times[0]:.2f} s | {fit_slowdown:.1f}x | {predict_speedup:.1f}x |",
        flush=True,
    )
    is_calibrated = calibration_error <= MAX_CALIBRATION_ERROR or len(y) < MIN_CALIBRATION_ROWS
    passed = baseline_accuracy - accuracy <= MAX_ACCURACY_LOSS and is_calibrated
    return ComparisonResult(accuracy, baseline_accuracy, predict_speedup, fit_slowdown, passed)


def compare_on_imbalanced_data(name: str) -> np.ndarray:
    """Return both estimators' average precision, with the minority class subsampled to 1%.

    The scores are pooled over five folds, and the result is the mean over four subsamples.
    """
    X, y = load_dataset(name)
    y = (y == np.bincount(y).argmin()).astype(int)
    negative_indices = np.flatnonzero(y == 0)
    positive_count = len(negative_indices) // 99
    precisions = []
    for seed in range(SEED, SEED + 4):
        rng = np.random.default_rng(seed)
        positive_indices = rng.permutation(np.flatnonzero(y))[:positive_count]
        sample_indices = np.sort(np.concatenate([negative_indices, positive_indices]))
        X_sample = X.iloc[sample_indices]
        y_sample = y[sample_indices]
        scores = np.empty((2, len(y_sample)))
        for train, test in make_folds(y_sample, seed):
            estimators, _ = fit_estimators(X_sample.iloc[train], y_sample[train])
            for index, estimator in enumerate(estimators):
                scores[index, test] = estimator.predict_proba(X_sample.iloc[test])[:, 1]
        precisions.append([100 * average_precision_score(y_sample, y_score) for y_score in scores])
    means = np.mean(precisions, axis=0)
    print(f"| {name}, 1% | {means[0]:.2f} | {means[1]:.2f} |", flush=True)
    return means


def run_benchmark() -> bool:
    pin_to_one_core()
    for name in ("ilpd", "wbcd"):  # loads the kernels
        X, y = load_dataset(name)
        estimators, _ = fit_estimators(X, y)
        for estimator in estimators:
            estimator.predict(X)

    print("| Data | Ours | LightGBM | Rules | Chi | ECE | Fit | Slower fit | Faster answers |")
    results = [compare_estimators(name) for name in DATASET_NAMES]
    accuracy = np.mean([result.accuracy for result in results])
    baseline_accuracy = np.mean([result.baseline_accuracy for result in results])
    speedup = statistics.geometric_mean(result.predict_speedup for result in results)
    slowdown = statistics.geometric_mean(result.fit_slowdown for result in results)
    print(f"| Mean | {accuracy:.2f} | {baseline_accuracy:.2f} | {slowdown:.1f}x | {speedup:.1f}x |")

    precisions = [compare_on_imbalanced_data(name) for name in IMBALANCED_DATASET_NAMES]
    precision, baseline_precision = np.mean(precisions, axis=0)
    print(f"| Mean, 1% | {precision:.2f} | {baseline_precision:.2f} |")
    return (
        all(result.passed for result in results)
        and accuracy >= max(baseline_accuracy, MIN_MEAN_ACCURACY)
        and precision >= baseline_precision
        and speedup >= MIN_PREDICT_SPEEDUP
        and slowdown <= MAX_FIT_SLOWDOWN
    )


if __name__ == "__main__":
    sys.exit(not run_benchmark())
