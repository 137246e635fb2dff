import csv
import io
import math

import numpy as np
import polars as pl
import pytest

from ruleengine import ChiClassifier, ComplexFuzzyClassifier, HammingClassifier
from ruleengine.core.persistence import read_model
from ruleengine.io.prediction_data import write_predictions
from ruleengine.rules import competitors
from ruleengine.rules.kernels.nearest import COMPETITOR_COUNT
from tests.support import reference
from tests.support.datasets import (
    CHI_FAMILIES,
    NORTH_FEATURES,
    fit_chi_family,
    load_json_classifier,
    make_alarm_rule_base,
    make_grid_classifier,
    serialize_estimator,
)
from tests.support.random_rules import add_groups_and_bells, generate_random_case
from tests.support.reasons import assert_reason_is_true


def compute_mismatch(feature, term, value):
    return min(1.0, float(reference.compute_rule_distance([feature], [term], 1, [value])))


def compute_reference_contributions(features, winner, competing_rules, example):
    """Return the contribution of each feature that a reason may name, by feature index."""

    def compute_mismatches(rule):
        return np.array(list(map(compute_mismatch, features, rule.terms, example, strict=True)))

    met_indices = [
        index
        for index, term in enumerate(winner.terms)
        if term and reference.compute_membership(features[index], term, example[index])
    ]
    indices = met_indices or list(range(len(features)))
    own_mismatches = compute_mismatches(winner)[indices]
    contributions = np.zeros(len(indices))
    weights = [
        math.exp(-3 * (compute_mismatches(rule).sum() - 0.3 * math.log(rule.weight)))
        for rule in competing_rules
    ]
    for rule, weight in zip(competing_rules, weights, strict=True):
        differences = compute_mismatches(rule)[indices] - own_mismatches
        if met_indices and differences.max() < 1e-9:
            differences = (1 - own_mismatches) / len(indices)
        contributions += differences * weight / sum(weights)
    return dict(zip(indices, contributions.clip(0), strict=True))


@pytest.mark.parametrize("seed", range(240))
def test_reasons_are_true_and_match_reference(seed):
    document, examples = generate_random_case(seed)
    document["rules"] = document["rules"][:COMPETITOR_COUNT]  # so that no tie selects among them
    estimator = load_json_classifier(
        document if seed < 80 else add_groups_and_bells(document, seed)
    )
    features = estimator.model_.manifest.features
    names = estimator.model_.manifest.feature_names
    rules = {rule.id: rule for rule in estimator.model_.iter_rules()}
    for example, prediction in zip(examples, estimator.explain(examples, reasons=99), strict=True):
        if prediction["rule"] is None:
            assert prediction["reasons"] == []
            continue
        competing_rules = [
            rule for rule in rules.values() if rule.consequent != prediction["class"]
        ]
        winner = rules[prediction["rule"]["id"]]
        expected = compute_reference_contributions(features, winner, competing_rules, example)
        actual = {
            names.index(reason["features"][0]): reason["contribution"]
            for reason in prediction["reasons"]
        }
        assert actual.keys() <= expected.keys()
        assert dict.fromkeys(expected, 0) | actual == pytest.approx(expected, abs=6e-4)
        for reason in prediction["reasons"]:
            assert_reason_is_true(reason, dict(zip(names, example, strict=True)), features)
    importances = estimator.feature_importances_
    assert importances.min() >= 0
    assert importances.sum() in (0, pytest.approx(1))


@pytest.mark.parametrize("seed", range(20))
def test_candidates_have_highest_priorities_in_any_entry_order(seed, monkeypatch):
    monkeypatch.setattr(competitors, "MAX_COMPARED_CANDIDATES", 40)
    rng = np.random.default_rng(seed)
    entry_count = rng.choice([0, 5, 70, 900])
    entries = competitors.Candidates(
        rng.integers(1 << 60, size=(entry_count, 2)),
        rng.integers(4, size=entry_count).astype(float),
        rng.integers(3, size=entry_count, dtype=np.int32),
    )
    selected = competitors.select_candidates(entries, 2, 3)
    for class_index in range(3):
        priorities = entries.priorities[entries.class_indices == class_index]
        expected = sorted(priorities[priorities > 0], reverse=True)[:20]
        assert selected.priorities[selected.class_indices == class_index].tolist() == expected
    order = rng.permutation(entry_count)
    shuffled = competitors.select_candidates(
        competitors.Candidates(*(array[order] for array in entries)), 2, 3
    )
    assert all(map(np.array_equal, shuffled, selected, strict=True))


def list_reason_texts(estimator, example):
    return [reason["text"] for reason in estimator.explain([example])[0]["reasons"]]


def test_reason_names_own_category_and_omits_shared_condition():
    document = make_alarm_rule_base()
    document["features"][1]["categories"] = ["north", "south", "east"]
    document["rules"] = [
        {"if": {"load": "high", "region": {"not": ["south"]}}, "then": "alert"},
        {"if": {"load": "high", "region": "south"}, "then": "ok"},
    ]
    estimator = load_json_classifier(document)
    assert estimator.explain([NORTH_FEATURES])[0]["reasons"] == [
        {"text": "region is north", "features": ["region"], "contribution": 1.0}
    ]
    assert list_reason_texts(estimator, [9, "west"]) == ["region is an unseen value"]
    assert estimator.feature_importances_.tolist() == [0, 1]


def test_reason_states_neither_failed_condition_nor_imputed_value():
    document = make_alarm_rule_base()
    document["features"][0]["impute"] = 10
    estimator = load_json_classifier(document)
    assert list_reason_texts(estimator, [9, "south"]) == ["load is about 7.5 or more"]
    assert list_reason_texts(estimator, [6, "north"]) == ["load is about 5 or more"]
    assert list_reason_texts(estimator, [None, "north"]) == ["load is missing"]


def generate_sparse_signal(row_count):
    """Return rows whose class depends on only two of twelve features."""
    X = np.random.default_rng(0).random((row_count, 12))
    return X, X[:, 2] + X[:, 7] > 1


@pytest.mark.parametrize("method", [*CHI_FAMILIES, "complex", "hamming"])
def test_importances_rank_informative_features_first(method):
    X, y = generate_sparse_signal(3000)
    estimators = {"complex": ComplexFuzzyClassifier(), "hamming": HammingClassifier(3, bits="all")}
    estimator = (
        estimators[method].fit(X, y) if method in estimators else fit_chi_family(method, X, y)
    )
    assert set(estimator.feature_importances_.argsort()[-2:]) == {2, 7}


def test_replacing_named_features_lowers_confidence_more_than_random_ones():
    X, y = generate_sparse_signal(3000)
    estimator = make_grid_classifier(3).fit(X[:2500], y[:2500])
    rows, replacements = X[2500:], X[:500]
    predictions = estimator.explain(rows, reasons=2)
    is_named = np.zeros(rows.shape, bool)
    for mask, prediction in zip(is_named, predictions, strict=True):
        mask[[int(reason["features"][0][1:]) for reason in prediction["reasons"]]] = True
    class_indices = estimator.predict(rows).astype(int)

    def compute_confidence(mask):
        probabilities = estimator.predict_proba(np.where(mask, replacements, rows))
        return probabilities[np.arange(len(rows)), class_indices].mean()

    random_mask = np.random.default_rng(1).permuted(is_named, axis=1)
    before, named, random = map(compute_confidence, (False, is_named, random_mask))
    assert before - named > 2 * (before - random) > 0


def test_online_reasons_equal_reloaded_when_candidates_are_a_sample():
    X, y = generate_sparse_signal(4000)
    codes = np.random.default_rng(1).integers(
        np.repeat([2, 40], 2000)
    )  # new categories repack rules
    frame = pl.DataFrame(X).with_columns(code=pl.Series([f"c{code}" for code in codes]))
    estimator = make_grid_classifier(3).fit(frame[:2000], y[:2000])
    assert estimator.n_rules_ > 2 * competitors.MAX_COMPARED_CANDIDATES
    for start in (2000, 3000):
        estimator.partial_fit(frame[start : start + 1000], y[start : start + 1000])
        reloaded = ChiClassifier.from_model(read_model(io.BytesIO(serialize_estimator(estimator))))
        assert estimator.explain(frame[::20]) == reloaded.explain(frame[::20])
        assert np.array_equal(estimator.feature_importances_, reloaded.feature_importances_)


def test_reason_column_is_text_in_spreadsheet(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("reasons,=load\na,9\n")
    document = {
        "features": [{"name": "=load", "labels": {"low": 0, "medium": 5, "high": 10}}],
        "classes": ["ok", "alert"],
        "rules": [
            {"if": {"=load": "high"}, "then": "alert"},
            {"if": {"=load": "low"}, "then": "ok"},
        ],
    }
    model = load_json_classifier(document).model_
    write_predictions(model, path, output := io.BytesIO(), True, True, ["reasons"])
    (row,) = csv.DictReader(output.getvalue().decode().splitlines())
    assert list(row) == ["input_reasons", "class", "confidence", "covered", "rule", "reasons"]
    assert row["reasons"] == "'=load is about 7.5 or more (+0.96)"
