"""Files as their publishers saved them, with no options, beside LightGBM on hand-parsed columns.

The files are in the subdirectory `files` of BENCHMARK_DATA. The last row is generated: orders
whose risk depends on the hour of a timestamp, beside the AUC of the generating score.
"""

import sys
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
from lightgbm import LGBMClassifier
from sklearn.metrics import roc_auc_score

from benchmarks.common import DATA_DIRECTORY, make_repeated_folds
from ruleengine import AutoClassifier
from ruleengine.io.training_data import read_training_data
from tests.support.orders import generate_orders

REPEAT_COUNT = 2
MAX_GENERATED_AUC_LOSS = 0.02


class DataFile(NamedTuple):
    target: str
    has_header: bool = True
    identifiers: tuple[str, ...] = ()  # removed by hand for LightGBM
    number_texts: tuple[str, ...] = ()  # LightGBM gets the first number in each cell
    dates: tuple[str, ...] = ()


FILES = {
    "Raisin_Dataset.xlsx": DataFile("Class"),
    "bank.csv": DataFile("y"),
    "breast-cancer-wisconsin.data": DataFile("x10", False, ("x0",)),
    "cleveland-0_vs_4.dat": DataFile("num"),
    "credit-g.arff": DataFile("class"),
    "horse-colic.data": DataFile("x23", False, ("x2",), ("x24", "x25", "x26")),
    "ilpd.csv": DataFile("Selector"),
    "labor.arff": DataFile("class"),
    "loan_train.csv": DataFile("Loan_Status", True, ("Loan_ID",), ("Dependents",)),
    "loansData.csv": DataFile(
        "Loan.Length",
        number_texts=("Interest.Rate", "Debt.To.Income.Ratio", "FICO.Range", "Employment.Length"),
    ),
    "penguins.csv": DataFile("species"),
    "penguins.json": DataFile("Species"),
    "pima.dat": DataFile("Class"),
    "seattle-weather.csv": DataFile("weather", dates=("date",)),
    "telco-churn.csv": DataFile("Churn", True, ("customerID",)),
    "vote.arff": DataFile("Class"),
}


def parse_by_hand(table: pl.DataFrame, data_file: DataFile) -> pd.DataFrame:
    table = table.drop(data_file.identifiers).with_columns(
        pl.col(data_file.number_texts).cast(pl.String).str.extract(r"([\d.]+)").cast(pl.Float64)
    )
    for name in data_file.dates:
        dates = table[name].str.to_date()
        table = table.with_columns(
            dates.cast(pl.Int32), weekday=dates.dt.weekday(), month=dates.dt.month()
        )
    return pd.DataFrame(
        {
            f"f{index}": column.to_numpy()
            if column.dtype.is_numeric()
            else pd.Categorical(column.to_list())
            for index, column in enumerate(table)
        }
    )


def compute_auc(y: np.ndarray, probabilities: np.ndarray) -> float:
    scores = probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities
    return float(roc_auc_score(y, scores, multi_class="ovr"))


def compare_on_file(name: str, data_file: DataFile) -> np.ndarray:
    """Return both estimators' mean AUC over the folds."""
    path = DATA_DIRECTORY / "files" / name
    data = read_training_data([path], data_file.target, data_file.has_header)
    X, parsed = data.features, parse_by_hand(data.features, data_file)
    y = np.unique(data.classes.to_numpy(), return_inverse=True)[1]
    aucs = []
    for train, test in make_repeated_folds(y, REPEAT_COUNT):
        estimator = AutoClassifier().fit(X[train], y[train])
        baseline = LGBMClassifier(n_jobs=1, verbose=-1).fit(parsed.iloc[train], y[train])
        probabilities = estimator.predict_proba(X[test]), baseline.predict_proba(parsed.iloc[test])
        aucs.append([compute_auc(y[test], values) for values in probabilities])
    means = np.mean(aucs, axis=0)
    print(f"| {name} | {means[0]:.3f} | {means[1]:.3f} |", flush=True)
    return means


def compare_on_generated_orders() -> bool:
    X, y, risks = generate_orders(30_000, seed=1)
    is_fraud = y[20_000:] == "fraud"
    estimator = AutoClassifier().fit(X[:20_000], y[:20_000])
    auc = roc_auc_score(is_fraud, estimator.predict_proba(X[20_000:])[:, 0])
    best_auc = roc_auc_score(is_fraud, risks[20_000:])
    print(f"| Generated orders | {auc:.3f} | {best_auc:.3f} |")
    return best_auc - auc <= MAX_GENERATED_AUC_LOSS


def run_benchmark(names: list[str]) -> bool:
    print("| File | Ours, AUC | LightGBM |")
    auc, baseline_auc = np.mean([compare_on_file(name, FILES[name]) for name in names], axis=0)
    print(f"| Mean | {auc:.3f} | {baseline_auc:.3f} |")
    return compare_on_generated_orders() and auc >= baseline_auc


if __name__ == "__main__":
    sys.exit(not run_benchmark(sys.argv[1:] or list(FILES)))
