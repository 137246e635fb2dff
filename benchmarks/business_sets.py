"""The business tables, and their split into training and test rows."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from benchmarks.versus_lightgbm import load_dataset

BUSINESS_DATASET_NAMES = [
    "credit_scoring", "telco_churn", "insurance_fraud", "caravan", "readmission", "amazon_access",
    "airline_satisfaction", "jm1",
]  # fmt: skip
MAX_ROWS = 40_000


class Split(NamedTuple):
    X_train: pd.DataFrame
    X_test: pd.DataFrame
    y_train: np.ndarray
    y_test: np.ndarray


def load_split(name: str, seed: int = 0) -> Split:
    """Return a stratified 70/30 split of at most `MAX_ROWS` rows."""
    X, y = load_dataset(name)
    if len(y) > MAX_ROWS:
        X, _, y, _ = train_test_split(X, y, train_size=MAX_ROWS, stratify=y, random_state=seed)
    return Split(*train_test_split(X, y, test_size=0.3, stratify=y, random_state=seed))
