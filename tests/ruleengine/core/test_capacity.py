"""No accepted update may make a model too large to load again."""

import io

import numpy as np
import pytest

from ruleengine import ComplexFuzzyClassifier, HammingClassifier, InputError
from ruleengine.core.persistence import read_model
from tests.support.datasets import make_grid_classifier, serialize_estimator


@pytest.mark.parametrize(
    ("estimator", "limit_name"),
    [
        (make_grid_classifier(), "ruleengine.rules.table.MAX_TABLE_BYTES"),
        (HammingClassifier(1, bits="all"), "ruleengine.hamming.binarizer.MAX_TABLE_BYTES"),
        (ComplexFuzzyClassifier(), "ruleengine.complex.graph.MAX_GRAPH_BYTES"),
    ],
)
def test_update_over_size_limit_is_rejected_atomically(estimator, limit_name, monkeypatch):
    rows = np.random.default_rng(0).random((2000, 8))
    model = estimator.fit(rows, (rows[:, 0] > 0.5).astype(int))
    monkeypatch.setattr(limit_name, 1 << 20)
    for first_class in range(2, 1000, 10):
        before = serialize_estimator(model)
        try:
            model.partial_fit(rows[:10], np.arange(first_class, first_class + 10))
        except InputError as error:
            message = str(error)
            break
        read_model(io.BytesIO(serialize_estimator(model)))
    assert "more than the limit" in message
    assert first_class > 2
    assert serialize_estimator(model) == before
