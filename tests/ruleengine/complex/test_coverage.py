"""`covered` and `failed` of a complex model, against the definition of a false condition."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_iris, load_wine

from ruleengine import ComplexFuzzyClassifier
from ruleengine.complex.layout import make_membership_lookups
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import encode_frame
from tests.support.datasets import generate_mixed_data


def test_failed_lists_conditions_with_membership_at_most_1_in_256():
    estimator = ComplexFuzzyClassifier().fit(*generate_mixed_data(60))
    model = estimator.model_
    frame = generate_mixed_data(300, seed=1)[0]
    rows = encode_frame(as_frame(frame), model.manifest)
    entries = model.classify_rows(rows).predictions["entry_index"]
    failed_features = set()
    for row, entry, prediction in zip(rows, entries, estimator.explain(frame), strict=True):
        get_membership, _ = make_membership_lookups(model.layout, row)
        conditions = (
            prediction["rule"]["text"].removeprefix("IF ").split(" THEN ")[0].split(" AND ")
        )
        terms = model.graph.tree.terms[entry].tolist()
        indices = [
            index for index, term in enumerate(terms) if get_membership(index, term) <= 2**-8
        ]
        assert prediction["rule"].get("failed", []) == [conditions[index] for index in indices]
        assert prediction["covered"] == (not indices)
        failed_features.update(model.manifest.feature_names[index] for index in indices)
    assert failed_features >= {"size", "gaps", "colour", "flag"}


def test_unseen_category_and_one_sided_missing_value_fail():
    estimator = ComplexFuzzyClassifier().fit([["a", "x"], ["b", None]] * 3, ["p", "q"] * 3)
    predictions = estimator.explain([["a", "x"], ["new", "x"], ["a", "new"], ["b", "new"]])
    assert [prediction["covered"] for prediction in predictions] == [True, False, False, False]
    assert [len(prediction["rule"].get("failed", [])) for prediction in predictions] == [0, 1, 1, 1]


def test_value_far_from_every_label_is_not_covered():
    values = np.array([0, 1, 2, 3, 100] * 4, float).reshape(-1, 1)
    estimator = ComplexFuzzyClassifier().fit(values, values[:, 0] > 50)
    near, far = estimator.explain([[100], [60]])
    assert (near["covered"], far["covered"]) == (True, False)
    assert far["rule"]["matching"] < 1e-30
    assert len(far["rule"]["failed"]) == 1


@pytest.mark.parametrize("load_data", [load_iris, load_wine, load_breast_cancer])
def test_most_held_out_rows_are_covered(load_data):
    rows, classes = load_data(return_X_y=True)
    is_held_out = np.arange(len(rows)) % 5 == 0
    model = ComplexFuzzyClassifier().fit(rows[~is_held_out], classes[~is_held_out]).model_
    assert model.classify_rows(rows[is_held_out]).predictions["covered"].mean() > 0.5


def test_rule_and_coverage_are_independent_of_probabilities_and_batching():
    rows = np.random.default_rng(0).normal(size=(4000, 8))
    model = ComplexFuzzyClassifier().fit(rows[:3000], rows[:3000, 0] > -1).model_
    expected = model.classify_rows(rows[3000:], probabilities=True).predictions
    single_predictions = np.concatenate(
        [model.classify_rows(row[np.newaxis]).predictions for row in rows[3000:]]
    )
    for key in ("entry_index", "covered"):
        assert single_predictions[key].tolist() == expected[key].tolist()
