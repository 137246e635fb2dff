"""A pickled or copied stream learner continues exactly as the original does."""

import copy
import pickle
from itertools import pairwise

import joblib
import numpy as np
import pandas as pd
import pytest

from ruleengine import ChiClassifier, create_estimator
from ruleengine.estimators import learning_state
from tests.support.datasets import serialize_estimator

CONFIGURATIONS = {
    "additive": ("additive", {}),
    "auto": ("auto", {}),
    "chi": ("chi", {}),
    "chi-grid": ("chi", {"labels": 5}),
    "chi-evicting": ("chi", {"max_rules": 40}),
    "complex": ("complex", {}),
    "hamming": ("hamming", {"bits": 8, "radius": 1}),
}
# Before and after each restart, and within the drift test's blocks around the concept change.
BOUNDARIES = (0, 20, 21, 300, 1250, 1251, 1900, 2300, 2750, 3300)
CHANGE_INDEX = 1600


def generate_stream():
    """Return rows with a concept change, and a late class, category and missing value."""
    rng = np.random.default_rng(0)
    row_count = BOUNDARIES[-1]
    is_late = np.arange(row_count) >= CHANGE_INDEX
    frame = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["a", "b"])
    classes = np.where((frame.a + frame.b**2 > 1) ^ is_late, "yes", "no")
    frame["shop"] = pd.Categorical(rng.integers(0, 3 + is_late))
    classes[(frame.shop == 0) & (rng.random(row_count) < 0.3)] = "no"
    classes[2400::15] = "new"
    frame.loc[2000::50, "b"] = np.nan
    return frame, classes, rng.choice([0.1, 0.2, 0.7], row_count)


FRAME, CLASSES, WEIGHTS = generate_stream()


def learn_rows(estimator, call, rows):
    """Return the call's predictions, and the later probabilities and model file."""
    result = getattr(estimator, call)(FRAME[rows], CLASSES[rows], sample_weight=WEIGHTS[rows])
    predictions = None if result is estimator else result.tolist()
    probabilities = estimator.predict_proba(FRAME[::10]).tolist()
    return predictions, probabilities, serialize_estimator(estimator)


@pytest.mark.parametrize("name", CONFIGURATIONS)
@pytest.mark.parametrize("call", ["partial_fit", "predict_then_learn"])
@pytest.mark.parametrize("fit_count", [0, 300])
def test_copies_continue_exactly_as_original(name, call, fit_count):
    method, parameters = CONFIGURATIONS[name]
    untouched, source, replica = (create_estimator(method).set_params(**parameters) for _ in "abc")
    for estimator in (untouched, source, replica) if fit_count else ():
        estimator.fit(FRAME[:fit_count], CLASSES[:fit_count], WEIGHTS[:fit_count])
    step = 8 if method in ("complex", "hamming") else 1  # they have no drift test
    for start, stop in pairwise(index for index in BOUNDARIES if index >= fit_count):
        replica = pickle.loads(pickle.dumps(replica))
        duplicate = copy.deepcopy(source)
        expected = learn_rows(untouched, call, slice(start, stop, step))
        for estimator in (replica, duplicate, source):
            assert learn_rows(estimator, call, slice(start, stop, step)) == expected, start


@pytest.mark.parametrize("method", ["additive", "chi", "complex", "hamming"])
def test_memory_mapped_copy_continues_as_original(method, tmp_path):
    estimator = create_estimator(method).fit(FRAME[:300], CLASSES[:300])
    learn_rows(estimator, "predict_then_learn", slice(300, 400))
    joblib.dump(estimator, tmp_path / "estimator")
    loaded = joblib.load(tmp_path / "estimator", "r")
    expected = learn_rows(estimator, "predict_then_learn", slice(400, 500))
    assert learn_rows(loaded, "predict_then_learn", slice(400, 500)) == expected


def test_pickle_of_another_release_loads_only_model_file(monkeypatch):
    estimator = ChiClassifier().partial_fit(FRAME[:1250], CLASSES[:1250])
    data = pickle.dumps(estimator)
    monkeypatch.setattr(learning_state, "_get_release", lambda: "0.0.0")
    loaded = pickle.loads(data)
    assert serialize_estimator(loaded) == serialize_estimator(estimator)
    assert estimator.model_.get_learning_state()["monitor"]["observed_count"] > 0
    assert loaded.model_.get_learning_state()["monitor"]["observed_count"] == 0


def test_buffered_rows_do_not_alias_input():
    X = FRAME[["a", "b"]].to_numpy()
    buffer = X[:20].copy()
    estimator = ChiClassifier().partial_fit(buffer, CLASSES[:20])
    duplicate = copy.deepcopy(estimator)
    buffer[:] = X[20:40]
    for learner in (estimator, duplicate):
        learner.partial_fit(buffer, CLASSES[20:40])
    assert serialize_estimator(duplicate) == serialize_estimator(estimator)


def test_restart_keeps_categorical_dtype():
    estimator = create_estimator("additive").partial_fit(FRAME[:20], CLASSES[:20])
    estimator = copy.deepcopy(estimator).partial_fit(FRAME[20:100], CLASSES[20:100])
    assert estimator.model_.manifest.features[2].categories == (0, 1, 2)
