"""`AutoClassifier` versus CatBoost and an EBM on the business tables, with default settings.

Times are processor seconds on one core. Arguments select the peers; the EBM takes about an hour.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.business_sets import BUSINESS_DATASET_NAMES, Split, load_split
from ruleengine import AutoClassifier

PEER_NAMES = ["CatBoost", "EBM"]
MAX_AUC_LOSS = 0.015  # against CatBoost, on every dataset
MIN_FIT_SPEEDUP = 20.0


class Result(NamedTuple):
    auc: float
    log_loss: float
    fit_time: float

    @classmethod
    def from_scores(cls, y_true: np.ndarray, scores: np.ndarray, fit_time: float) -> Result:
        return cls(roc_auc_score(y_true, scores), log_loss(y_true, scores), fit_time)


def measure_estimator(split: Split) -> Result:
    start_time = time.process_time()
    estimator = AutoClassifier(n_jobs=1).fit(split.X_train, split.y_train)
    fit_time = time.process_time() - start_time
    return Result.from_scores(split.y_test, estimator.predict_proba(split.X_test)[:, 1], fit_time)


def measure_peer(peer_name: str, split: Split) -> Result:
    script = Path(__file__).with_name("boosting_peer.py")
    with tempfile.TemporaryDirectory() as directory:
        train = split.X_train.assign(**{"class": split.y_train})
        train.to_csv(f"{directory}/train.csv", index=False)
        split.X_test.to_csv(f"{directory}/test.csv", index=False)
        subprocess.run([os.environ["PEER_PYTHON"], "-P", script, peer_name, directory], check=True)
        with np.load(f"{directory}/result.npz") as result:
            return Result.from_scores(split.y_test, result["scores"], float(result["time"]))


def print_row(name: str, results: list[Result]) -> None:
    cells = [f"{auc:.4f} | {loss:.4f} | {fit_time:.2f}" for auc, loss, fit_time in results]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def run_benchmark(peer_names: list[str]) -> bool:
    measure_estimator(load_split("phoneme"))  # loads the kernels
    print(f"| Data | {' | '.join(f'{name}: AUC | Loss | Fit' for name in ['Ours', *peer_names])} |")
    rows = []
    for name in BUSINESS_DATASET_NAMES:
        split = load_split(name)
        rows.append([measure_estimator(split), *(measure_peer(peer, split) for peer in peer_names)])
        print_row(name, rows[-1])
    own_mean, *peer_means = means = [Result(*values) for values in np.mean(rows, axis=0)]
    print_row("Mean", means)
    passed = all(
        own_mean.auc >= peer.auc and own_mean.log_loss <= peer.log_loss for peer in peer_means
    )
    if "CatBoost" in peer_names:
        pairs = [(row[0], row[1 + peer_names.index("CatBoost")]) for row in rows]
        speedup = statistics.geometric_mean(peer.fit_time / own.fit_time for own, peer in pairs)
        print(f"Fitting is {speedup:.0f}x as fast as CatBoost in geometric mean")
        passed &= speedup >= MIN_FIT_SPEEDUP
        passed &= all(peer.auc - own.auc <= MAX_AUC_LOSS for own, peer in pairs)
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark(sys.argv[1:] or PEER_NAMES))
