"""Accuracy with the papers' settings: uniform labels, product t-norm, uncovered rows as errors."""

import sys
from typing import Any

import numpy as np
import polars as pl

from benchmarks.common import read_dataset, split_train_test
from ruleengine import ChiClassifier

PUBLISHED_TOLERANCE = 0.05  # percentage points
MEASURED_TOLERANCE = 1.0
# The expected accuracy in percent, by dataset and `weights`.
PUBLISHED_ACCURACIES = {
    "folds/magic": {"all-examples": 80.80, "own-cell": 81.63},
    "folds/shuttle": {"all-examples": 84.24, "own-cell": 92.42},
}
MEASURED_ACCURACIES = {
    "fars": {"all-examples": 50.5},
    "census_keel": {"all-examples": 50.1},
    "covtype": {"all-examples": 74.5, "own-cell": 78.7},
}
CLASS_SUBSETS: dict[str, list[Any]] = {"fars": ["Fatal_Injury", "No_Injury"], "covtype": [1, 2]}
# Integer columns that encode categories.
CATEGORICAL_COLUMNS = {
    "census_keel": ["industry_code", "occupation_code", "own_business", "veterans_benefits", "year"]
}


def fit_uniform_classifier(
    name: str, table: pl.DataFrame, train: pl.DataFrame, **settings: Any
) -> ChiClassifier:
    """Fit on `train`, with uniform labels over the value ranges of the full `table`."""
    categorical = CATEGORICAL_COLUMNS.get(name, [])
    ranges = {
        column.name: (column.min(), column.max())
        for column in table.drop("class", *categorical)
        if column.dtype.is_numeric() and column.n_unique() > 2
    }
    estimator = ChiClassifier(
        partition="uniform", features="all", ranges=ranges, categorical=categorical, **settings
    )
    return estimator.fit(train.drop("class"), train["class"])


def check_accuracies(
    name: str,
    label_count: int,
    splits: list[tuple[pl.DataFrame, pl.DataFrame]],
    expected_accuracies: dict[str, float],
    tolerance: float,
) -> bool:
    passed = True
    table = pl.concat(splits[0])
    for weights, expected in expected_accuracies.items():
        accuracies = []
        antecedent_counts = []
        for train, test in splits:
            estimator = fit_uniform_classifier(
                name, table, train, labels=label_count, weights=weights, fallback=None
            )
            accuracies.append(estimator.score(test, test["class"]))
            antecedent_counts.append(estimator.model_.get_size_stats()["antecedents"])
        accuracy = 100 * np.mean(accuracies)
        mean_count = np.mean(antecedent_counts)
        print(f"{name:14}{weights:13}{mean_count:9,.1f} antecedents {accuracy:6.2f} ({expected})")
        passed &= abs(accuracy - expected) <= tolerance
    return passed


def run_benchmark() -> bool:
    passed = True
    for name, expected in PUBLISHED_ACCURACIES.items():
        table = read_dataset(name)
        folds = [
            (table.filter(~is_test).drop("fold"), table.filter(is_test).drop("fold"))
            for is_test in (pl.col("fold") == fold_index for fold_index in range(10))
        ]
        passed &= check_accuracies(name, 5, folds, expected, PUBLISHED_TOLERANCE)
    for name, expected in MEASURED_ACCURACIES.items():
        table = read_dataset(name, CLASS_SUBSETS.get(name))
        splits = [split_train_test(table, seed) for seed in range(3)]
        passed &= check_accuracies(name, 3, splits, expected, MEASURED_TOLERANCE)
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
