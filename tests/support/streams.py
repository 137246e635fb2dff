"""Labelled streams, and the sums that a model must hold once it has learned them."""

import io

import numpy as np
import pytest

from ruleengine.core.persistence import read_model
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, FIRST_SUM, LOG2_SCALE
from tests.support.datasets import make_alarm_rule_base, make_grid_classifier, serialize_estimator

_FEATURE_COUNT = 4


def make_empty_rule_base(**settings):
    """Return a JSON rule base that has neither rules nor classes yet."""
    return {"features": make_alarm_rule_base()["features"], "forgetting": 0} | settings


def make_labeled_example(class_value, load=10, region="north"):
    return {"features": {"load": load, "region": region}, "class": class_value}


def generate_examples(count, seed):
    rng = np.random.default_rng(seed)
    rows = rng.random((count, _FEATURE_COUNT))
    classes = (rows[:, 0] + rng.normal(0, 0.2, count) > 0.5).tolist()
    return [{"features": x, "class": y} for x, y in zip(rows.tolist(), classes, strict=True)]


def fit_model_bytes(examples):
    """Return the model file of an offline fit, with settings under which sums are additive."""
    learner = make_grid_classifier(
        8, partition="uniform", ranges=[(0, 1)] * _FEATURE_COUNT, forgetting=0
    )
    rows, classes = zip(
        *((example["features"], example["class"]) for example in examples), strict=True
    )
    return serialize_estimator(learner.fit(np.array(rows), classes))


def _read_class_sums(content):
    sums_by_code = {}
    for change in read_model(io.BytesIO(content)).iter_changes():
        for code, values in zip(change.codes.to_list(), change.values, strict=True):
            sums_by_code[code] = [
                values[EXAMPLE_COUNT],
                *values[FIRST_SUM:] * 2 ** values[LOG2_SCALE],
            ]
    return sums_by_code


def count_learned_examples(content):
    return int(sum(values[0] for code, values in _read_class_sums(content).items() if code))


def assert_learned_exactly(content, examples):
    """Assert that the model file has learned each of `examples` once, and no others."""
    actual, expected = _read_class_sums(content), _read_class_sums(fit_model_bytes(examples))
    assert actual.keys() == expected.keys()
    actual_sums = np.array([actual[code] for code in expected])
    assert actual_sums == pytest.approx(np.array(list(expected.values())), rel=1e-9)
