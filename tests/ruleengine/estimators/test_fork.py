"""Estimators in a child process that was forked after polars' thread pool had started."""

import multiprocessing
import pickle
import subprocess
import sys
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from ruleengine import ChiClassifier, InputError, create_estimator, fit_in_parts
from ruleengine.core.registry import METHODS
from ruleengine.utils.fork import can_use_polars_pool
from tests.support.datasets import serialize_estimator

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

ROW_COUNT = 400  # above the thresholds for polars
TIMEOUT_SECONDS = 120


def generate_text_data():
    rng = np.random.default_rng(0)
    size = rng.normal(size=ROW_COUNT)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, ROW_COUNT), "s")
    frame = pd.DataFrame(
        {
            "size": size,
            "colour": rng.choice(["red", "Red", "blue", None], ROW_COUNT),
            "shop": pd.Categorical(rng.integers(0, 4, ROW_COUNT)),
            "is_member": rng.random(ROW_COUNT) < 0.5,
            "price": [f" ${2000 + 300 * value:,.2f}" for value in size],
            "charge": [" ", *(f"{value:.3f}" for value in rng.normal(size=ROW_COUNT - 1))],
            "dependents": rng.choice(["0", "1", "2", "3+"], ROW_COUNT),
            "ticket": [
                f"PC {index % 9}" if index % 4 == 0 else str(index % 20)
                for index in range(ROW_COUNT)
            ],
            "created": ["n/a", *times[1:].strftime("%d/%m/%Y %H:%M:%S.%f")],
            "updated": times,
            "zoned": times.tz_localize("UTC"),
        }
    )
    return frame, np.where(size > 0, "high", "low")


FRAME, CLASSES = generate_text_data()


def call_in_forked_child(function, *args):
    pl.Series([2, 1]).sort()  # starts the pool
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(function, args).get(TIMEOUT_SECONDS)


def train_and_predict(method, X):
    estimator = create_estimator(method).fit(X, CLASSES)
    if hasattr(estimator, "partial_fit"):
        estimator.partial_fit(X, CLASSES)
    probabilities = estimator.predict_proba(X).tolist()
    return serialize_estimator(estimator), probabilities, estimator.score(X, CLASSES)


@pytest.mark.parametrize("method", sorted(METHODS))
def test_forked_child_trains_same_model_on_pandas_frame(method):
    expected = train_and_predict(method, FRAME)
    assert call_in_forked_child(train_and_predict, method, FRAME) == expected


def test_forked_child_trains_same_model_on_array():
    X = FRAME.to_numpy()
    expected = train_and_predict("hamming", X)
    assert call_in_forked_child(train_and_predict, "hamming", X) == expected


def train_on_polars_frame():
    return train_and_predict("hamming", POLARS_FRAME)


POLARS_FRAME = pl.from_pandas(FRAME.drop(columns=["shop", "zoned"]))


def test_forked_child_trains_same_model_on_polars_frame():
    expected = train_on_polars_frame()
    assert call_in_forked_child(train_on_polars_frame) == expected


def resume_stream(data):
    estimator = pickle.loads(data).partial_fit(POLARS_FRAME[20:], CLASSES[20:])
    return serialize_estimator(estimator)


def test_forked_child_resumes_stream_with_buffered_polars_rows():
    data = pickle.dumps(ChiClassifier().partial_fit(POLARS_FRAME[:20], CLASSES[:20]))
    expected = resume_stream(data)
    assert call_in_forked_child(resume_stream, data) == expected


UNSUPPORTED_FRAMES = {
    "lazy": POLARS_FRAME.lazy(),
    "arrow": POLARS_FRAME.to_arrow(),
    "zoned": pl.DataFrame({"time": [datetime(2024, 1, 1, tzinfo=UTC)] * ROW_COUNT}),
}


def train_on_unsupported_frame(name):
    ChiClassifier().fit(UNSUPPORTED_FRAMES[name], CLASSES)


@pytest.mark.parametrize("name", UNSUPPORTED_FRAMES)
def test_forked_child_rejects_input_that_needs_pool(name):
    with pytest.raises(InputError, match="does not survive a fork"):
        call_in_forked_child(train_on_unsupported_frame, name)
    assert can_use_polars_pool()


def test_forked_child_rejects_training_on_files(tmp_path):
    with pytest.raises(InputError, match="fit_in_parts needs polars' thread pool"):
        call_in_forked_child(fit_in_parts, ChiClassifier(), tmp_path / "table.csv", "y")


@pytest.mark.skipif(sys.platform != "linux", reason="the pool is detected through procfs")
def test_child_forked_before_pool_start_uses_pool():
    script = """
import os, polars
from ruleengine.utils.fork import can_use_polars_pool
if os.fork() == 0:
    os._exit(not can_use_polars_pool())
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=TIMEOUT_SECONDS)
