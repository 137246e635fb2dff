"""Checks that a stream is learned identically with and without the scan of its rules."""

import numpy as np
import pytest

from ruleengine import ChiClassifier
from ruleengine.rules.kernels import point_scan
from ruleengine.rules.online import state
from tests.support.datasets import serialize_estimator


def generate_stream(case):
    rng = np.random.default_rng(0)
    X = rng.random((4000, 11))
    y = X.sum(axis=1) + rng.normal(0, 0.4, len(X)) > 5.5
    if case == "ties":
        X = (X * 4).round()
    elif case == "categories":
        X[:, 0] = X[:, 0] > 0.5
    elif case == "outliers":
        X[1000::7] *= rng.uniform(-2, 3, X[1000::7].shape)
    elif case == "missing":
        X[3000::50, 2] = np.nan
    return X, y


def learn_stream(X, y, monkeypatch, is_enabled):
    """Return the predictions, the model file, and whether any search has scanned."""
    scans = []

    def allocate_scan(tree, axis_count, is_allowed):
        scans.append(point_scan.allocate_point_scan(tree, axis_count, is_allowed and is_enabled))
        return scans[-1]

    monkeypatch.setattr(state, "allocate_point_scan", allocate_scan)
    estimator = ChiClassifier()
    predictions = estimator.predict_then_learn(X, y).tolist()
    return predictions, serialize_estimator(estimator), any(scan.node_marks.any() for scan in scans)


@pytest.mark.parametrize("case", ["uniform", "ties", "categories", "outliers", "missing"])
def test_scan_changes_no_prediction_or_rule(case, monkeypatch):
    X, y = generate_stream(case)
    *actual, has_scanned = learn_stream(X, y, monkeypatch, is_enabled=True)
    *expected, reference_has_scanned = learn_stream(X, y, monkeypatch, is_enabled=False)
    assert (has_scanned, reference_has_scanned) == (True, False)
    assert actual == expected
