"""The length and the faithfulness of reasons, for every kind of model with default settings.

Faithfulness is the drop in the predicted class's probability when the features that the reasons
name take the values of another row, as a multiple of the drop for as many random features.
"""

import sys
from typing import Any

import numpy as np
import polars as pl

from benchmarks.common import read_dataset, split_features_target, split_train_test
from benchmarks.hard_cases import ESTIMATOR_CLASSES

DATASET_NAMES = ["adult", "telco_churn", "bank_marketing", "spambase", "satimage", "letter"]
MAX_TRAINING_ROWS = 20_000
EXPLAINED_ROWS = 1000
REPEAT_COUNT = 4
MAX_LENGTH = 300  # characters, at the 95th percentile
MIN_DROP_RATIO = 2.0


def replace_values(X: pl.DataFrame, donors: pl.DataFrame, mask: np.ndarray) -> pl.DataFrame:
    return pl.DataFrame(
        donor.zip_with(pl.Series(column_mask), column)
        for column, donor, column_mask in zip(X, donors, mask.T, strict=True)
    )


def measure_reasons(estimator: Any, X: pl.DataFrame, pool: pl.DataFrame) -> tuple[float, float]:
    """Return the 95th percentile of the reasons' length, and the ratio of the drops."""
    reasons_by_row = [explanation.get("reasons", []) for explanation in estimator.explain(X)]
    lengths = [sum(len(reason["text"]) for reason in reasons) for reasons in reasons_by_row]
    named_mask = np.array(
        [
            np.isin(X.columns, [name for reason in reasons for name in reason["features"]])
            for reasons in reasons_by_row
        ]
    )
    probabilities = estimator.predict_proba(X)
    predicted = np.arange(len(X)), probabilities.argmax(axis=1)
    rng = np.random.default_rng(0)
    drops = np.zeros(2)
    for _ in range(REPEAT_COUNT):
        donors = pool[rng.integers(len(pool), size=len(X))]
        for index, mask in enumerate((named_mask, rng.permuted(named_mask, axis=1))):
            changed = estimator.predict_proba(replace_values(X, donors, mask))
            drops[index] += (probabilities - changed)[predicted].mean()
    return float(np.percentile(lengths, 95)), drops[0] / drops[1]


def run_benchmark(names: list[str]) -> bool:
    print(f"| Data | Features | {' | '.join(ESTIMATOR_CLASSES)} |")
    passed = True
    for name in names:
        train, test = split_train_test(read_dataset(name))
        X_train, y_train = split_features_target(train.head(MAX_TRAINING_ROWS))
        X_test = test.drop("class").head(EXPLAINED_ROWS)
        results = [
            measure_reasons(estimator_class().fit(X_train, y_train), X_test, X_train)
            for estimator_class in ESTIMATOR_CLASSES.values()
        ]
        cells = [f"{length:.0f}; {ratio:.1f}x" for length, ratio in results]
        print(f"| {name} | {X_test.width} | {' | '.join(cells)} |", flush=True)
        passed &= all(length <= MAX_LENGTH and ratio >= MIN_DROP_RATIO for length, ratio in results)
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark(sys.argv[1:] or DATASET_NAMES))
