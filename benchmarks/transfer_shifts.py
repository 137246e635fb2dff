"""Transfer under four types of dataset shift, over ten splits. Arguments: complex, chi, compact."""

import sys

import numpy as np
import polars as pl

from benchmarks.common import pin_to_one_core, read_dataset, split_features_target
from ruleengine import ChiClassifier, CompactClassifier, ComplexFuzzyClassifier

ESTIMATOR_CLASSES = {
    "complex": ComplexFuzzyClassifier,
    "chi": ChiClassifier,
    "compact": CompactClassifier,
}
DATASET_NAMES = ["wdbc", "wbcd", "diabetes_390", "ilpd", "phoneme", "magic"]
SPLIT_COUNT = 10
TARGET_ROW_COUNT = 200
MAX_ROWS = 4000
MAX_LOSSES = {"rescaled": 2.0, "no shift": 0.5, "class mix": 0.5}  # percentage points


def check_wine_transfer(method: str) -> bool:
    """Transfer from red to white wine, which must beat both the source and a target-only model."""
    red, white = (
        read_dataset(f"winequality_{color}").with_columns(pl.col("class") >= 6)
        for color in ("red", "white")
    )
    estimator_class = ESTIMATOR_CLASSES[method]
    source = estimator_class().fit(*split_features_target(red))
    accuracies = []
    for seed in range(SPLIT_COUNT):
        shuffled = white.sample(fraction=1, shuffle=True, seed=seed)
        X, y = split_features_target(shuffled[:TARGET_ROW_COUNT])
        X_test, y_test = split_features_target(shuffled[TARGET_ROW_COUNT:])
        estimators = [source, estimator_class().fit(X, y), source.transfer(X, y)]
        if method == "complex":
            estimators.append(ComplexFuzzyClassifier(breadth=3.0).fit(X, y))
        accuracies.append([100 * estimator.score(X_test, y_test) for estimator in estimators])
    means = np.mean(accuracies, axis=0)
    source_accuracy, target_accuracy, transfer_accuracy = means[:3]
    suffix = f" (alone with breadth 3: {means[3]:.1f})" if method == "complex" else ""
    print(
        f"red to white wine: source {source_accuracy:.1f}, "
        f"target rows alone {target_accuracy:.1f}, transferred {transfer_accuracy:.1f}{suffix}"
    )
    return transfer_accuracy > max(source_accuracy, target_accuracy)


def evaluate_split(method: str, table: pl.DataFrame, seed: int) -> list[float]:
    """Return the source's unshifted and rescaled accuracy, then a gain for each of `MAX_LOSSES`."""
    rng = np.random.default_rng(seed)
    table = table.sample(fraction=1, shuffle=True, seed=seed)
    source_count = min(len(table), MAX_ROWS) // 2
    source = ESTIMATOR_CLASSES[method]().fit(*split_features_target(table[:source_count]))
    unshifted = table[source_count : 2 * source_count]
    rescaled = unshifted.with_columns(
        column * rng.uniform(0.5, 2) + rng.normal() * column.std()
        for column in unshifted.drop("class")
        if column.dtype.is_numeric()
    )
    is_majority = unshifted["class"] == unshifted["class"].mode().sort()[0]
    resampled = unshifted.filter(~is_majority | pl.Series(rng.random(len(unshifted)) < 0.25))

    def score_transfer(target: pl.DataFrame) -> tuple[float, float]:
        """Return the accuracy in percent before and after the transfer."""
        train_count = min(TARGET_ROW_COUNT, len(target) * 2 // 5)
        adapted = source.transfer(*split_features_target(target[:train_count]))
        X_test, y_test = split_features_target(target[train_count:])
        return 100 * source.score(X_test, y_test), 100 * adapted.score(X_test, y_test)

    unshifted_before, unshifted_after = score_transfer(unshifted)
    rescaled_before, rescaled_after = score_transfer(rescaled)
    resampled_before, resampled_after = score_transfer(resampled)
    return [
        unshifted_before,
        rescaled_before,
        rescaled_after - unshifted_before,
        unshifted_after - unshifted_before,
        resampled_after - resampled_before,
    ]


def evaluate_method(method: str) -> bool:
    print(f"\n{method}")
    passed = check_wine_transfer(method)
    print(f"| Data | Unshifted | Rescaled, source | {' | '.join(MAX_LOSSES)} |\n|---|{'--:|' * 5}")
    for name in DATASET_NAMES:
        table = read_dataset(name)
        results = [evaluate_split(method, table, seed) for seed in range(SPLIT_COUNT)]
        unshifted_accuracy, rescaled_accuracy, *gains = np.mean(results, axis=0)
        cells = " | ".join(f"{gain:+.1f}" for gain in gains)
        print(
            f"| {name} | {unshifted_accuracy:.1f} | {rescaled_accuracy:.1f} | {cells} |", flush=True
        )
        for gain, max_loss in zip(gains, MAX_LOSSES.values(), strict=True):
            passed &= gain >= -max_loss
    return passed


def run_benchmark() -> bool:
    pin_to_one_core()
    results = [evaluate_method(method) for method in sys.argv[1:] or ESTIMATOR_CLASSES]
    return all(results)


if __name__ == "__main__":
    sys.exit(not run_benchmark())
