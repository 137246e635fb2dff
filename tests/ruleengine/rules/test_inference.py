import math
import threading
from fractions import Fraction

import numba
import numpy as np
import pytest

from ruleengine import ChiClassifier
from ruleengine.rules import index
from ruleengine.rules.kernels import bitmap_index
from ruleengine.rules.kernels.cost import COST_UNIT, compute_degree_cost
from ruleengine.rules.kernels.predict import SearchStrategy
from tests.support import reference
from tests.support.cases import copy_with_algorithm, make_scan_worst_case, make_search_worst_case
from tests.support.datasets import (
    fit_large_rule_base,
    load_json_classifier,
    make_alarm_rule_base,
    make_grid_classifier,
)
from tests.support.random_rules import add_groups_and_bells, generate_random_case

ALGORITHMS = ["scan", "pruned-scan", "search", "race"]


@pytest.mark.parametrize(
    ("feature_options", "conditions", "expected"),
    [
        ({}, {"load": "high", "region": "north"}, SearchStrategy.GRID_INDEX),
        ({}, {"load": "high"}, SearchStrategy.SEARCH_TREE),
        ({"reach": 2}, {"load": "high"}, SearchStrategy.BOX_TREE),
        ({}, {"load": {"from": "medium"}}, SearchStrategy.TERM_BITMAPS),
        ({"reach": 2}, {"region": ["north", "south"]}, SearchStrategy.LINEAR_SCAN),
    ],
)
def test_rule_base_selects_search_strategy(feature_options, conditions, expected):
    document = make_alarm_rule_base() | {"rules": [{"if": conditions, "then": "alert"}]}
    document["features"][0] |= feature_options
    assert load_json_classifier(document).model_.index.strategy == expected


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("t_norm", "scores"), [("product", (0.1134, 0.216)), ("minimum", (0.18, 0.3))]
)
def test_winner_matches_paper_example(algorithm, t_norm, scores):
    labels = {f"A{peak + 1}": peak for peak in range(5)}
    rules = [
        {"if": {"a": "A2", "b": "A3", "c": "A3"}, "then": "B1", "weight": 0.9},
        {"if": {"a": "A1", "b": "A3", "c": "A4"}, "then": "B2", "weight": 1},
    ]
    features = [{"name": name, "labels": labels} for name in "abc"]
    for count, winner in ((1, "B1"), (2, "B2")):
        document = {"features": features, "classes": ["B1", "B2"], "t_norm": t_norm}
        model = load_json_classifier(document | {"rules": rules[:count]}).model_
        (prediction,) = ChiClassifier.from_model(copy_with_algorithm(model, algorithm)).explain(
            [[0.7, 2.1, 2.8]]
        )
        assert prediction["class"] == winner
        assert prediction["rule"]["weight"] * prediction["rule"]["matching"] == pytest.approx(
            scores[count - 1]
        )


@pytest.mark.parametrize("seed", range(320))
def test_all_algorithms_match_reference(seed, monkeypatch):
    if seed % 3 == 0:
        # As in a rule base that is too large for bitmaps.
        monkeypatch.setattr(bitmap_index, "MAX_NEAREST_BITMAP_RULES", 0)
    document, examples = generate_random_case(seed)
    model = load_json_classifier(
        document if seed < 160 else add_groups_and_bells(document, seed)
    ).model_
    features = model.manifest.features
    rules = sorted(model.iter_rules(), key=lambda rule: rule.terms)
    first, *others = (
        ChiClassifier.from_model(copy_with_algorithm(model, algorithm)).explain(examples)
        for algorithm in ALGORITHMS
    )
    assert all(predictions == first for predictions in others)

    for example, prediction in zip(examples, first, strict=True):
        strengths = {
            rule.id: reference.compute_firing_strength(
                features, rule.terms, example, document["t_norm"]
            )
            for rule in rules
        }
        winner = max(
            rules, key=lambda rule: strengths[rule.id] * Fraction(rule.weight), default=None
        )
        if winner is None:
            assert prediction["rule"] is None
        elif strengths[winner.id] > 0:
            assert prediction["covered"]
            if any(getattr(feature, "reach", None) for feature in features):
                best = strengths[winner.id] * winner.weight  # bells are no exact fractions
                winner = next(rule for rule in rules if rule.id == prediction["rule"]["id"])
                assert strengths[winner.id] * winner.weight == pytest.approx(best, rel=1e-9, abs=0)
            assert (prediction["rule"]["id"], prediction["class"]) == (winner.id, winner.consequent)
            assert prediction["rule"]["matching"] == pytest.approx(float(strengths[winner.id]))
        else:
            distances = {
                rule.id: reference.compute_rule_distance(features, rule.terms, rule.weight, example)
                for rule in rules
            }
            assert not prediction["covered"]
            assert prediction["rule"]["failed"]
            assert distances[prediction["rule"]["id"]] == pytest.approx(
                min(distances.values()), abs=1e-6
            )


@pytest.mark.parametrize("t_norm", ["product", "minimum"])
@pytest.mark.parametrize(("feature_count", "label_count"), [(4, 9), (14, 3), (25, 5), (70, 2)])
def test_algorithms_agree_on_large_rule_bases_with_ties(t_norm, feature_count, label_count):
    rng = np.random.default_rng(feature_count)
    X = rng.binomial(16, 0.5, (6000, feature_count)).astype(float)
    y = X[:, 0] + rng.normal(0, 2, len(X)) > 8
    model = make_grid_classifier(
        label_count, partition="uniform", ranges=[(0, 16)] * feature_count, t_norm=t_norm
    )
    model = model.fit(X[300:], y[300:]).model_
    variants = [copy_with_algorithm(model, algorithm) for algorithm in ALGORITHMS]
    first, *others = (
        variant.explain_rows(X[:600], variant.classify_rows(X[:600])) for variant in variants
    )
    assert all(explanations == first for explanations in others)


def test_race_is_won_by_faster_algorithm():
    for make_case, by_scan in ((make_search_worst_case, True), (make_scan_worst_case, False)):
        model, rows = make_case(20_000, 5)
        raced = model.classify_rows(rows)
        scanned = copy_with_algorithm(model, "scan")
        assert (raced.predictions["by_scan"] == by_scan).all()
        assert model.explain_rows(rows, raced) == scanned.explain_rows(
            rows, scanned.classify_rows(rows)
        )


def test_degree_cost_is_logarithmic_and_exact_for_halving():
    for degree in np.random.default_rng(0).random(2000) ** 20:
        assert compute_compiled_cost(degree) == pytest.approx(-math.log2(degree) * COST_UNIT, abs=1)
        assert compute_compiled_cost(degree / 2) == compute_compiled_cost(degree) + COST_UNIT
    assert compute_compiled_cost(1.0) == 0


@numba.njit
def compute_compiled_cost(degree):
    return compute_degree_cost(degree)


def test_thousands_of_features_do_not_underflow():
    rng = np.random.default_rng(0)
    X = rng.random((12, 7000))
    y = np.arange(12) % 3
    for weights in ("own-cell", "all-examples"):
        model = make_grid_classifier(2, weights=weights).fit(X, y)
        assert model.n_rules_ == 12
        predictions = model.explain(np.clip(X + rng.normal(0, 0.05, X.shape), 0.45, 0.55))
        assert [prediction["class"] for prediction in predictions] == y.tolist()
        assert all(
            prediction["covered"] and prediction["rule"]["matching"] > 0
            for prediction in predictions
        )
        assert all(prediction["confidence"] > 0.6 for prediction in predictions)


@pytest.mark.parametrize(
    ("fallback", "expected"), [("nearest", "alert"), ("majority", "alert"), (None, None)]
)
def test_fallback_predicts_uncovered_row(fallback, expected):
    (prediction,) = load_json_classifier(make_alarm_rule_base() | {"fallback": fallback}).explain(
        [[10, "south"]]
    )
    assert (prediction["class"], prediction["covered"]) == (expected, False)
    assert (prediction["rule"] or {}).get("failed") == (
        ["region is north"] if fallback == "nearest" else None
    )


def test_missing_value_fails_condition_of_written_rule():
    (prediction,) = load_json_classifier(make_alarm_rule_base()).explain([[None, "north"]])
    assert not prediction["covered"]
    assert "imputed" not in prediction
    assert [condition.split(" is ")[0] for condition in prediction["rule"]["failed"]] == ["load"]
    assert prediction["confidence"] < 0.6


def test_outer_labels_are_shoulders_and_far_values_are_novel():
    near, far, unseen = load_json_classifier(make_alarm_rule_base()).explain(
        [[11, "north"], [1e308, "north"], [0, "east"]]
    )
    assert near["rule"]["matching"] == far["rule"]["matching"] == 1
    assert ("novel" in near, far["novel"], unseen["novel"]) == (False, ["load"], ["region"])
    assert (unseen["class"], unseen["covered"]) == ("ok", True)


def test_threaded_and_large_batches_equal_small_batches():
    model = fit_large_rule_base(3000)
    rows = np.random.default_rng(1).random((20_000, 12))
    expected = model.predict_proba(rows)
    chunks = {}

    def predict_chunk(start):
        chunks[start] = model.predict_proba(rows[start : start + 5000])

    threads = [
        threading.Thread(target=predict_chunk, args=(start,)) for start in range(0, 20_000, 5000)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert np.array_equal(expected, np.concatenate([chunks[start] for start in sorted(chunks)]))


@pytest.mark.parametrize("t_norm", ["product", "minimum"])
@pytest.mark.parametrize("has_bitmaps", [True, False])
@pytest.mark.parametrize("fuzzy_count", [0, 3, 12])
def test_sparse_hashed_grid_equals_scan(fuzzy_count, has_bitmaps, t_norm, monkeypatch):
    if not has_bitmaps:
        monkeypatch.setattr(index, "_MAX_GRID_BITMAP_RULES", 0)
    rng = np.random.default_rng(fuzzy_count)
    X = np.hstack([rng.binomial(12, 0.5, (900, fuzzy_count)), rng.random((900, 22)) < 0.03])
    X = np.where(rng.random(X.shape) < 0.002, np.nan, X)
    X[:2, :fuzzy_count], X[:2, fuzzy_count:] = [[0], [12]], 1
    categorical = list(range(fuzzy_count, X.shape[1]))
    estimator = make_grid_classifier(7, partition="uniform", categorical=categorical, t_norm=t_norm)
    model = estimator.fit(X[:600], rng.integers(0, 3, 600)).model_
    assert len(model.index.grid_index.slots) > 0
    assert (len(model.index.term_bitmaps.bitmaps) > 0) == has_bitmaps
    # Values at a peak, next to one, between two, and beyond the last.
    offsets = rng.choice([0, 0, 0, 0, 1e-15, -1e-15, 0.3, 9], (len(X), fuzzy_count))
    X[:, :fuzzy_count] += offsets
    actual, expected = (
        variant.explain_rows(X, variant.classify_rows(X), reason_count=0)
        for variant in (model, copy_with_algorithm(model, "scan"))
    )
    assert 0 < model.classify_rows(X).predictions["covered"].mean() < 1
    assert actual == expected
