"""Anything with column names is matched by name."""

from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from ruleengine import AdditiveClassifier, InputError

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 3)), columns=["a", "b", "c"])
CLASSES = FRAME["a"] > 0
Row = namedtuple("Row", ["c", "b", "a"])

CONVERTERS = {
    "arrow table": pa.table,
    "arrow batch": pa.RecordBatch.from_pandas,
    "lazy frame": lambda frame: pl.from_pandas(frame).lazy(),
    "named tuples": lambda frame: [Row(*row) for row in frame.to_numpy()],
    "itertuples": lambda frame: list(frame.itertuples()),
    "series": lambda frame: [row for _, row in frame.iterrows()],
    "structured array": lambda frame: frame.to_records(index=False),
    "columns": lambda frame: frame.to_dict("list"),
}


@pytest.fixture(scope="module")
def model():
    return AdditiveClassifier().fit(FRAME, CLASSES)


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_reordered_container_is_matched_by_name(model, convert):
    reordered = convert(FRAME[["c", "b", "a"]])
    np.testing.assert_array_equal(model.predict_proba(reordered), model.predict_proba(FRAME))
    assert "a" in AdditiveClassifier().fit(reordered, CLASSES).feature_names_in_


def test_one_named_row_is_a_table(model):
    row = FRAME.iloc[0, ::-1]
    for X in (row, row.to_dict(), Row(*row)):
        np.testing.assert_array_equal(model.predict_proba(X), model.predict_proba(FRAME[:1]))


@pytest.mark.parametrize(
    "header",
    [
        ["a", 2024, 1.5],
        [7, 8, 9],
        [0, 1, 2],
        pd.MultiIndex.from_tuples([("v", "mean"), ("v", "max"), ("w", "")]),
    ],
    ids=["mixed", "integers", "range", "multiindex"],
)
def test_names_that_are_not_strings_are_matched(header):
    frame = FRAME.set_axis(header, axis=1)
    model = AdditiveClassifier().fit(frame, CLASSES)
    expected = model.predict_proba(FRAME.to_numpy())
    np.testing.assert_array_equal(model.predict_proba(frame.iloc[:, ::-1]), expected)
    np.testing.assert_array_equal(model.predict_proba(frame.iloc[:1, ::-1]), expected[:1])


def test_integer_names_are_positions_for_model_with_other_names(model):
    for header in ([0, 1, 2], [1, 2, 3]):
        assert (model.predict(FRAME.set_axis(header, axis=1)) == model.predict(FRAME)).all()


@pytest.mark.parametrize("matrix_type", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_sparse_matrix_is_read_like_its_array(matrix_type):
    X = np.eye(6)[np.arange(120) % 6]
    y = np.arange(120) % 2
    assert AdditiveClassifier().fit(matrix_type(X), y).score(matrix_type(X), y) == 1


def test_oversized_sparse_matrix_is_rejected():
    with pytest.raises(InputError, match="limit is 268,435,456 cells"):
        AdditiveClassifier().fit(sparse.csr_array((10**5, 10**5)), np.arange(10**5) % 2)


def test_class_weight_may_name_absent_class():
    y = np.where(CLASSES, "high", "low")
    model = AdditiveClassifier(class_weight={"HIGH": 2, "rare": 9}).fit(FRAME, y)
    assert model.model_.manifest.get_class_weights() == [2, 1]


@pytest.mark.parametrize(
    "convert", [pa.table, lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype)]
)
def test_arrow_dictionary_of_integers_is_categorical(convert):
    frame = pd.DataFrame({"shop": pd.Categorical([10, 20, 30, None] * 30)})
    estimator = AdditiveClassifier().fit(convert(frame), frame["shop"] == 20)
    assert estimator.model_.manifest.features[0].categories == (10, 20, 30)
