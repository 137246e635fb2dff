import json

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from ruleengine.metrics.scores import compute_average_precision, summarize_holdout


@pytest.mark.parametrize("seed", range(10))
def test_average_precision_matches_sklearn_with_ties_and_weights(seed):
    rng = np.random.default_rng(seed)
    scores = rng.random(200).round(seed % 4)
    weights = rng.integers(0, 3, 200) * 0.7
    y_true = rng.random(200) < 0.05 + scores / 4
    expected = average_precision_score(y_true, scores, sample_weight=weights)
    assert compute_average_precision(y_true, scores, weights) == pytest.approx(expected, rel=1e-12)


def test_holdout_summary_has_weighted_baseline_and_stored_key_order():
    summary = summarize_holdout(np.array([0, 0, 1]), np.array([1.0, 1, 6]), 0.5, 0.9)
    assert json.dumps(summary) == (
        '{"rows": 3, "accuracy": 0.5, "baseline": 0.75, "coverage": 0.9, '
        '"metric": "accuracy", "score": 0.5}'
    )
