import numpy as np
import pytest

from ruleengine import ChiClassifier
from ruleengine.core.features import CategoricalFeature
from ruleengine.rules.kernels.layout import FIRST_TERM, unpack_antecedents
from ruleengine.rules.kernels.statistics import FIRST_SUM
from tests.support import reference
from tests.support.datasets import generate_mixed_data, make_grid_classifier


def fit_peaks(values, **settings):
    model = make_grid_classifier(**settings).fit(
        np.reshape(values, (-1, 1)), np.zeros(len(values), int)
    )
    return [class_value.peak for class_value in model.model_.manifest.features[0].labels]


@pytest.mark.parametrize("weighting", ["own-cell", "all-examples"])
@pytest.mark.parametrize("t_norm", ["product", "minimum"])
@pytest.mark.parametrize("partition", ["uniform", "quantile"])
def test_class_sums_and_weights_match_reference(weighting, t_norm, partition):
    frame, classes = generate_mixed_data(120)
    row_weights = np.random.default_rng(0).uniform(0.5, 2, 120)
    class_weights = {"big": 3, "red": 0.5}
    model = make_grid_classifier(
        3, partition=partition, weights=weighting, t_norm=t_norm, class_weight=class_weights
    ).fit(frame, classes, row_weights)
    table = model.model_.table
    weights = [
        weight * class_weights.get(class_value, 1)
        for weight, class_value in zip(row_weights, classes, strict=True)
    ]
    expected = reference.compute_class_sums(
        table.manifest.features, frame.rows(), classes, weights, t_norm, weighting
    )

    stats_by_terms = dict(
        zip(
            map(tuple, unpack_antecedents(table.layout, table.packed_antecedents).tolist()),
            table.rule_stats,
            strict=True,
        )
    )
    assert stats_by_terms.keys() == expected.keys()
    for terms, (scale, _, *sums) in stats_by_terms.items():
        expected_sums = [float(expected[terms][class_value]) for class_value in model.classes_]
        assert np.array(sums) * 2**scale == pytest.approx(expected_sums, rel=1e-12)
    certainty_factors = {
        terms: 2 * max(sums.values()) / sum(sums.values()) - 1 for terms, sums in expected.items()
    }
    expected_weights = {
        terms: float(factor) for terms, factor in certainty_factors.items() if factor > 0
    }
    assert {tuple(rule.terms): rule.weight for rule in model.model_.iter_rules()} == pytest.approx(
        expected_weights
    )


@pytest.mark.parametrize("t_norm", ["product", "minimum"])
def test_all_examples_weighting_sums_each_row_membership(t_norm):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 41, (900, 2)) / 40, rng.integers(0, 2, 900)  # some lie on peaks
    model = make_grid_classifier(3, partition="uniform", weights="all-examples", t_norm=t_norm)
    table = model.fit(X, y).model_.table
    peaks = (unpack_antecedents(table.layout, table.packed_antecedents) - FIRST_TERM) / 2
    degrees = np.maximum(0, 1 - 2 * abs(peaks[:, np.newaxis] - X))
    firing_strengths = degrees.prod(axis=2) if t_norm == "product" else degrees.min(axis=2)
    assert table.rule_stats[:, FIRST_SUM:] == pytest.approx(
        firing_strengths @ np.eye(2)[y], rel=1e-12
    )


def test_membership_tie_selects_lower_label():
    model = ChiClassifier(3, partition="uniform", ranges=[(0, 4)]).fit([[1], [3]], ["a", "b"])
    assert list(map(model.model_.describe_rule, model.model_.iter_rules())) == [
        "IF x0 is low (about 0) THEN a  [weight 1, examples 1]",
        "IF x0 is medium (about 2) THEN b  [weight 1, examples 1]",
    ]


def test_rule_without_positive_weight_is_stored_but_inactive():
    model = ChiClassifier(fallback=None).fit([["a"], ["a"], ["b"]], [0, 1, 1])
    assert model.model_.get_size_stats() == {"rules": 1, "antecedents": 2}
    assert model.predict([["a"], ["b"]]).tolist() == [None, 1]
    assert model.score([["a"], ["b"]], [0, 1]) == 0.5


@pytest.mark.parametrize("class_weight", [{1: 4}, {"1": 4}, "balanced"])
def test_class_weight_changes_rule_consequent(class_weight):
    X, y = [["a"]] * 4 + [["b"]] * 9, [0, 0, 0, 1] + [0] * 9
    assert ChiClassifier().fit(X, y).predict([["a"]]) == [0]
    assert ChiClassifier(class_weight=class_weight).fit(X, y).predict([["a"]]) == [1]


def test_single_example_rule_has_reduced_confidence():
    model = ChiClassifier().fit([["a"]] + [["b"]] * 49, [0] + [1] * 49)
    assert model.predict_proba([["a"], ["b"]]).max(axis=1) == pytest.approx([0.75, 0.99])


def test_max_rules_keeps_rule_of_rare_class():
    X = [[f"c{row % 10}"] for row in range(1000)] + [["rare"]]
    model = make_grid_classifier(max_rules=3).fit(X, [0] * 1000 + [1])
    assert (model.n_rules_, model.predict([["rare"]])) == (3, [1])


def test_peaks_follow_quantile_or_uniform_partition():
    assert fit_peaks(np.arange(101) ** 2) == [0, 625, 2500, 5625, 10_000]
    assert fit_peaks(np.arange(101) ** 2, partition="uniform", labels=3) == [0, 5000, 10_000]


def test_partition_separates_rare_values_from_dominant_value():
    values = [0] * 950 + list(range(1, 51))
    assert fit_peaks(values)[:2] == [0, 1]
    model = ChiClassifier().fit(np.reshape(values, (-1, 1)), np.array(values) > 0)
    assert model.predict([[0], [1], [2]]).tolist() == [False, True, True]


def test_two_valued_and_listed_columns_are_categorical():
    X = np.array([[0, -1, 0.1], [5, 3, 0.2], [5, 51, 0.3]])
    two_valued, listed, continuous = (
        ChiClassifier(categorical=[1]).fit(X, [0, 1, 2]).model_.manifest.features
    )
    assert (two_valued.categories, listed.categories) == ((0, 5), (-1, 3, 51))
    assert not isinstance(continuous, CategoricalFeature)


def test_two_valued_column_maps_other_number_to_nearest():
    model = ChiClassifier().fit(np.float32([[0.1], [0.7]]), ["a", "b"])
    assert model.predict([[-5], [0.1], [0.39], [0.41], [0.7], [9]]).tolist() == list("aaabbb")


def test_missing_value_seen_in_training_gets_own_term():
    model = ChiClassifier().fit([[1, 1], [2, 1], [3, 1], [None, 1]], list("aaab"))
    (prediction,) = model.explain([[None, 1]])
    assert prediction["rule"]["text"] == "IF x0 is missing AND x1 is typical (about 1) THEN b"


def test_close_peaks_are_formatted_with_distinguishing_digits():
    model = ChiClassifier(3).fit([[1000.01], [1000.02], [1000.03]], list("abc"))
    assert model.explain([[1000.02]])[0]["rule"]["text"] == "IF x0 is medium (about 1000.02) THEN b"
