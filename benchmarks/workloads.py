"""The datasets and model settings of the inference benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from benchmarks.common import read_dataset
from ruleengine import ChiClassifier


@dataclass
class InferenceWorkload:
    X: np.ndarray
    y: np.ndarray
    label_count: int = 3
    categorical_indices: list[int] = field(default_factory=list)

    def split_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the training rows, and the feature matrix of the test rows."""
        permutation = np.random.default_rng(0).permutation(len(self.y))
        test_indices, train_indices = np.split(permutation, [min(len(permutation) // 4, 50_000)])
        return train_indices, np.ascontiguousarray(self.X[test_indices])

    def fit_estimator(self, train_indices: np.ndarray) -> ChiClassifier:
        estimator = ChiClassifier(
            labels=self.label_count,
            partition="uniform",
            weights="own-cell",
            features="all",
            fallback="majority",
            categorical=self.categorical_indices,
            max_rules=None,
            algorithm="race",
        )
        return estimator.fit(self.X[train_indices], self.y[train_indices])


def load_public_workload(
    name: str, label_count: int = 3, classes: list[int] | None = None
) -> InferenceWorkload:
    table = read_dataset(name, classes)
    y = np.unique(table["class"].to_numpy(), return_inverse=True)[1]
    columns = table.drop("class").get_columns()
    categorical_indices = [
        index
        for index, column in enumerate(columns)
        if not column.dtype.is_numeric() or column.n_unique() <= 2
    ]
    for index in categorical_indices:
        columns[index] = columns[index].rank("dense") - 1
    X = np.column_stack(columns).astype(float)
    return InferenceWorkload(X, y, label_count, categorical_indices)


def generate_poker_workload(hand_count: int = 1_000_000) -> InferenceWorkload:
    """Generate random hands, as in the UCI dataset. The class is 1 if two cards share a rank."""
    cards = np.random.default_rng(0).integers(0, 52, (hand_count, 5))
    has_distinct_cards = (np.diff(np.sort(cards), axis=1) > 0).all(axis=1)
    cards = cards[has_distinct_cards]
    has_pair = (np.diff(np.sort(cards % 13), axis=1) == 0).any(axis=1)
    X = np.hstack([cards // 13, cards % 13 + 1]).astype(float)
    return InferenceWorkload(X, has_pair.astype(int), categorical_indices=list(range(5)))


def generate_wide_workload(row_count: int, feature_count: int, std: float) -> InferenceWorkload:
    """Generate data with as many rules and features as the paper's HIGGS and HEPMASS."""
    rng = np.random.default_rng(0)
    X = np.clip(rng.normal(0, std, (row_count, feature_count)), -1, 1)
    score = X[:, :6].sum(axis=1) + rng.normal(0, 2 * std, row_count)
    return InferenceWorkload(X, (score > 0).astype(int))


def generate_cluster_workload(row_count: int, class_count: int) -> InferenceWorkload:
    """Generate a Gaussian cluster for each class, so sparse that most rows have their own rule."""
    rng = np.random.default_rng(0)
    y = np.arange(row_count) % class_count
    X = rng.normal(0, 1, (class_count, 10))[y] + rng.normal(0, 0.6, (row_count, 10))
    return InferenceWorkload(X, y, label_count=5)


WORKLOADS: dict[str, Callable[[], InferenceWorkload]] = {
    "covtype": lambda: load_public_workload("covtype", classes=[1, 2]),
    "kddcup": lambda: load_public_workload("kddcup99_10pct_dos_vs_normal"),
    "poker": generate_poker_workload,
    "magic": lambda: load_public_workload("magic", label_count=5),
    "letter": lambda: load_public_workload("letter", label_count=5),
    "susy": lambda: load_public_workload("susy_10k"),
    "higgs": lambda: load_public_workload("higgs_26k"),
    "wide-1m": lambda: generate_wide_workload(3_000_000, 28, std=0.33),
    "wide-5m": lambda: generate_wide_workload(5_600_000, 27, std=0.45),
}

# Smaller or categorical datasets without missing values. On those with 30 or more continuous
# features, the C++ needs minutes for a few rows.
_OTHER_LABEL_COUNTS = {
    **dict.fromkeys(["diabetes_390", "pima", "wbcd", "winequality_red", "segment", "penbased"], 3),
    **dict.fromkeys(["phoneme", "winequality_white", "noaa_weather", "electricity", "shuttle"], 5),
    **dict.fromkeys(["bank_marketing", "insurance_fraud", "fars", "phishing", "kr_vs_kp"], 3),
}
OTHER_WORKLOADS: dict[str, Callable[[], InferenceWorkload]] = {
    "clusters": partial(generate_cluster_workload, 1000, class_count=11),
    **{
        name: partial(load_public_workload, name, label_count)
        for name, label_count in _OTHER_LABEL_COUNTS.items()
    },
}
