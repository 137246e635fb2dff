"""Datasets that each stress a different code path, with the estimators that apply to them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import ruleengine
from benchmarks.common import read_dataset, split_train_test

_MAX_TRAINING_ROWS = 100_000
_MISSING_FRACTION = 0.3

ESTIMATOR_CLASSES = {
    "additive": ruleengine.AdditiveClassifier,
    "chi": ruleengine.ChiClassifier,
    "compact": ruleengine.CompactClassifier,
    "hamming": ruleengine.HammingClassifier,
    "complex": ruleengine.ComplexFuzzyClassifier,
}


def _shuffle_columns(table: pl.DataFrame) -> pl.DataFrame:
    """Shuffle each column independently, which moves the rows out of the training distribution."""
    return pl.DataFrame(
        column.shuffle(seed=index) for index, column in enumerate(table.get_columns())
    )


def _add_missing_values(table: pl.DataFrame) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    return table.with_columns(
        pl.when(pl.Series(rng.random(len(table)) > _MISSING_FRACTION)).then(pl.col(name))
        for name in table.columns
        if name != "class"
    )


class HardCase(NamedTuple):
    dataset_name: str
    transform_train: Callable[[pl.DataFrame], pl.DataFrame] = pl.DataFrame.clone
    transform_test: Callable[[pl.DataFrame], pl.DataFrame] = pl.DataFrame.clone
    chi_settings: dict[str, Any] | None = None  # if set, the case applies only to `ChiClassifier`

    def load_split(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        train, test = split_train_test(read_dataset(self.dataset_name))
        return self.transform_train(train[:_MAX_TRAINING_ROWS]), self.transform_test(test)

    def iter_estimators(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and an unfitted estimator of each applicable method."""
        for method in ["chi"] if self.chi_settings else ESTIMATOR_CLASSES:
            yield method, ESTIMATOR_CLASSES[method](**self.chi_settings or {})


HARD_CASES = {
    "small": HardCase("penguins"),
    "census": HardCase("census_keel"),
    "fars": HardCase("fars"),
    "uncovered": HardCase("satimage", transform_test=_shuffle_columns),
    "gaps": HardCase("penbased", _add_missing_values, _add_missing_values),
    "new-gaps": HardCase("penbased", transform_test=_add_missing_values),
    "26-classes": HardCase("letter"),
    "wide": HardCase("leukemia_golub"),
    "wide-all": HardCase("leukemia_golub", chi_settings={"features": "all"}),
    "minimum": HardCase("letter", chi_settings={"t_norm": "minimum"}),
}
