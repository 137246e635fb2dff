"""Fits CatBoost or an EBM with default settings, in the environment that `PEER_PYTHON` names.

CatBoost has no wheel for this project's Python, so this script imports nothing from the project.
Its arguments are the peer and a directory with `train.csv` and `test.csv`. It writes `result.npz`.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from interpret.glassbox import ExplainableBoostingClassifier


def main() -> None:
    peer_name, directory = sys.argv[1], Path(sys.argv[2])
    X_train, X_test = (
        pd.read_csv(directory / name, keep_default_na=False, na_values=[""])
        for name in ("train.csv", "test.csv")
    )
    y_train = X_train.pop("class")
    categorical = list(X_train.select_dtypes(exclude="number"))
    for X in (X_train, X_test):
        X[categorical] = X[categorical].astype(object).fillna("(missing)")
    if peer_name == "CatBoost":
        estimator = CatBoostClassifier(
            cat_features=categorical, thread_count=1, verbose=0, allow_writing_files=False
        )
    else:
        warnings.filterwarnings("ignore", "Missing values detected")
        estimator = ExplainableBoostingClassifier(n_jobs=1)
    start_time = time.process_time()
    estimator.fit(X_train, y_train)
    fit_time = time.process_time() - start_time
    np.savez(directory / "result.npz", scores=estimator.predict_proba(X_test)[:, 1], time=fit_time)


if __name__ == "__main__":
    main()
