"""Accuracy of the default `HammingClassifier`, an RBF SVM and 5-NN, on the same folds."""

import sys
import time

import numpy as np
import polars as pl
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from benchmarks.common import pin_to_one_core, read_dataset
from ruleengine import HammingClassifier

DATASET_NAMES = [
    "spect", "house_votes", "mushroom", "kr_vs_kp", "phishing", "led24", "dna", "semeion",
]  # fmt: skip
SEED = 2024
MAX_ACCURACY_LOSS = 1.0  # percentage points below the SVM


def encode_one_hot(features: pl.DataFrame) -> np.ndarray:
    """Return a column for each value, including null, but only one for a binary feature."""
    blocks = [column.to_dummies(drop_first=column.n_unique() == 2) for column in features]
    return np.hstack([block.to_numpy() for block in blocks]).astype(float)


def compute_accuracy(estimator: HammingClassifier, X: pl.DataFrame, y: np.ndarray) -> float:
    """Return the accuracy. Rows that `predict` rejects as all missing count as errors."""
    manifest = estimator.model_.manifest
    used_columns = X.select(feature.name for feature in manifest.features)
    has_value = used_columns.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    valid_indices = np.flatnonzero(has_value.to_numpy() | manifest.allows_all_missing)
    return (estimator.predict(X[valid_indices]) == y[valid_indices]).sum() / len(y)


def compare_accuracies(name: str) -> np.ndarray:
    """Return the mean accuracies of `HammingClassifier`, the SVM and 5-NN, in percent."""
    table = read_dataset(name)
    X = table.drop("class")
    y = table["class"].to_numpy()
    X_encoded = encode_one_hot(X)
    results = []
    for train, test in StratifiedKFold(5, shuffle=True, random_state=SEED).split(X_encoded, y):
        start_time = time.process_time()
        estimator = HammingClassifier().fit(X[train], y[train])
        fit_time = time.process_time() - start_time
        accuracies = [compute_accuracy(estimator, X[test], y[test])]
        for baseline in (SVC(), KNeighborsClassifier(5)):
            baseline.fit(X_encoded[train], y[train])
            accuracies.append(baseline.score(X_encoded[test], y[test]))
        stats = [len(estimator.questions_), estimator.radius_, estimator.held_out_["coverage"]]
        results.append([*np.multiply(accuracies, 100), *stats, fit_time])
    means = np.mean(results, axis=0)
    template = "| {} | {:.2f} | {:.2f} | {:.2f} | {:.0f} | {:.0f} | {:.0%} | {:.1f} s |"
    print(template.format(name, *means), flush=True)
    return means[:3]


def run_benchmark() -> bool:
    pin_to_one_core()
    HammingClassifier().fit(np.eye(40), np.arange(40) % 2).predict(np.eye(40))  # loads the kernels
    print("| Data | Ours | SVM | 5-NN | Bits | Radius | Covered | Fit |")
    results = [compare_accuracies(name) for name in DATASET_NAMES]
    accuracy, svm_accuracy, knn_accuracy = np.mean(results, axis=0)
    print(f"| Mean | {accuracy:.2f} | {svm_accuracy:.2f} | {knn_accuracy:.2f} |")
    return svm_accuracy - accuracy <= MAX_ACCURACY_LOSS and accuracy > knn_accuracy


if __name__ == "__main__":
    sys.exit(not run_benchmark())
