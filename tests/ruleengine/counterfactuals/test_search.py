"""The search against brute force, and at its limits."""

import json
from collections import Counter
from functools import cache, partial

import numpy as np
import pytest

from ruleengine.additive.counterfactuals.kernels.boxes import DISTANCE_TOLERANCE
from ruleengine.additive.entries import CONTRIBUTION_COLUMNS
from ruleengine.additive.settings import Axis, Table
from ruleengine.core.features import CategoricalFeature
from ruleengine.counterfactuals.finder import CounterfactualFinder
from ruleengine.policy.evaluator import PolicyEvaluator
from ruleengine.policy.spec import parse_policy
from tests.support.additive import draw_axis
from tests.support.counterfactuals import (
    build_model,
    compute_distance,
    draw_inputs,
    draw_policy,
    draw_value,
    list_values,
    make_numeric_feature,
    make_small_model,
    search_exhaustively,
    set_intercepts,
)


def create_evaluator(model, document):
    return PolicyEvaluator(parse_policy(json.dumps(document).encode()), model.manifest)


def encode_columns(model, evaluator, columns):
    """Return the model's rows and the policy's field values."""
    encoders = [(feature.name, feature.encode_input) for feature in model.manifest.features]
    encoders += [(field.name, field.encode_value) for field in evaluator.fields]
    values = np.array([list(map(cache(encode), columns[name])) for name, encode in encoders]).T
    return np.hsplit(values, [len(model.manifest.features)])


def decide_columns(model, evaluator, columns):
    rows, field_values = encode_columns(model, evaluator, columns)
    batch = model.classify_rows(rows, probabilities=True, use_threads=False)
    decisions = np.array([decision for decision, _ in evaluator.decisions], object)
    return decisions[evaluator.evaluate_rows(rows, field_values, batch)]


def make_columns(inputs):
    return {name: [value] for name, value in inputs.items()}


def find_verified_counterfactual(model, document, inputs):
    """Return the changes with their distance, or `None`, and whether the search was exhaustive."""
    evaluator = create_evaluator(model, document)
    finder = CounterfactualFinder(model, evaluator)
    rows, field_values = encode_columns(model, evaluator, make_columns(inputs))
    counterfactual = finder.find_counterfactual(rows, field_values)
    if not counterfactual:
        return None, finder.is_exhaustive
    changes = counterfactual["changes"]
    before, after = (
        decide_columns(model, evaluator, make_columns(item))[0]
        for item in (inputs, inputs | changes)
    )
    assert before != after == counterfactual["decision"]
    assert changes.keys().isdisjoint(document.get("immutable", ()))
    distance = sum(
        compute_distance(feature, inputs[feature.name], changes[feature.name])
        for feature in model.manifest.features
        if feature.name in changes
    )
    return (changes, distance), finder.is_exhaustive


def check_against_brute_force(model, document, inputs, get_values=list_values):
    """Return the changes, which must be as few as those of brute force, and no more distant."""
    result, is_exhaustive = find_verified_counterfactual(model, document, inputs)
    decide = partial(decide_columns, model, create_evaluator(model, document))
    expected = search_exhaustively(
        model.manifest, inputs, decide, document.get("immutable", ()), get_values
    )
    assert is_exhaustive
    assert (result is None) == (expected is None), (document, inputs, result, expected)
    if not result:
        return {}
    changes, distance = result
    assert len(changes) == expected[0], (document, inputs, result, expected)
    assert distance <= expected[1] + DISTANCE_TOLERANCE, (document, inputs, result, expected)
    return changes


@pytest.mark.parametrize("has_rules", [False, True])
@pytest.mark.parametrize("class_count", [2, 4])
def test_search_matches_brute_force(class_count, has_rules):
    change_counts = Counter()
    for seed in range(80):
        rng = np.random.default_rng([seed, class_count, has_rules])
        model = make_small_model(rng, class_count)
        document = draw_policy(model.manifest, rng) if has_rules else {"rules": []}
        for _ in range(3):
            changes = check_against_brute_force(model, document, draw_inputs(model.manifest, rng))
            change_counts[len(changes)] += 1
            for feature in model.manifest.features:
                if feature.name in changes:
                    assert repr(changes[feature.name]) in map(repr, list_values(feature))
    assert change_counts.keys() == {0, 1, 2, 3}


def test_search_matches_a_grid_on_real_numbers():
    change_counts = Counter()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        features = [
            make_numeric_feature(
                name, (np.sort(rng.choice(900, 6, replace=False)) / scale).tolist()
            )
            for name, scale in (("x", 1000), ("y", 100), ("z", 10))
        ]
        tables = [
            Table(tuple(draw_axis(features, index, rng) for index in indices))
            for indices in ((0, 1), (2, 1), (0, 2), (1, 0, 2))
        ]
        model = build_model(features, tables, 2, rng)
        set_intercepts(model, [0, rng.uniform(0.5, 2)])
        inputs = {feature.name: rng.uniform(feature.low, feature.high) for feature in features}

        def list_grid_values(feature):
            peaks = [label.peak for label in feature.labels]
            return [*np.linspace(feature.low, feature.high, 20).tolist(), *peaks]

        changes = check_against_brute_force(model, {"rules": []}, inputs, list_grid_values)
        change_counts[len(changes)] += 1
        assert all(len(repr(value)) <= 8 for value in changes.values()), changes
    assert change_counts.keys() == {0, 1, 2, 3}


def test_pruning_of_separable_features_matches_brute_force():
    change_counts = Counter()
    for seed in range(30):
        rng = np.random.default_rng(seed)
        features = [make_numeric_feature(f"x{index}", [0, 1, 3]) for index in range(12)]
        tables = [Table((Axis(0), Axis(5)))]
        model = build_model(features, tables, 3, rng)
        set_intercepts(model, [rng.uniform(1, 5), 0, 0])
        inputs = {feature.name: draw_value(feature, rng) for feature in features}
        change_counts[len(check_against_brute_force(model, {"rules": []}, inputs))] += 1
    assert change_counts.keys() == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("condition", "value", "expected"),
    [
        ({"gt": 0.35}, 0.6, 0.35),
        ({"gte": 0.35}, 0.6, 0.3499),
        ({"lte": 0.35}, 0.1, 0.3501),
        ({"not_in": [0.123456]}, 0.6, 0.123456),
        ({"in": [0]}, 0, 0.0001),
        ({"missing": True}, None, 0.4),
        ({"gte": 0}, 0.6, None),
    ],
)
def test_number_moves_just_across_a_threshold(condition, value, expected):
    features = [make_numeric_feature("ratio", [0, 0.5, 1.5], impute=0.4, nullable=True)]
    features.append(make_numeric_feature("age", [18, 80]))
    model = build_model(features, [], 2, np.random.default_rng(0))
    rule = {"name": "limit", "if": {"ratio": condition}, "then": "decline"}
    document = {"rules": [rule], "default": "approve"}
    result, _ = find_verified_counterfactual(model, document, {"ratio": value, "age": 30})
    assert (result and result[0]["ratio"]) == expected


@pytest.mark.parametrize(
    "peaks", [[1e-9, 3.5e-9], [-4e17, 9e18], [1.7e18, 1.7e18 + 1e9], [0, 1e300]]
)
def test_search_finds_the_boundary_at_any_magnitude(peaks):
    model = build_model([make_numeric_feature("x", peaks)], [], 2, np.random.default_rng(0), 0)
    model.state.values[2:, CONTRIBUTION_COLUMNS] = [[0, -1], [0, 2]]
    set_intercepts(model, [0, 0])
    (_, distance), _ = find_verified_counterfactual(model, {"rules": []}, {"x": peaks[0]})
    assert distance == pytest.approx(1 / 3, abs=1e-3)


def test_many_categories_are_combined_by_their_effect():
    categories = tuple(f"shop {index}" for index in range(3000))
    features = [CategoricalFeature(name=name, categories=categories) for name in "abcd"]
    model = build_model(features, [], 2, np.random.default_rng(0), deviation=0.01)
    for table_index in (1, 2, 4):
        entry = model.state.layout.get_entry_range(table_index).stop - 1
        model.state.values[entry, CONTRIBUTION_COLUMNS] = [0, 1]
    set_intercepts(model, [2.5, 0])
    inputs = dict.fromkeys("abcd", "shop 0")
    (changes, _), _ = find_verified_counterfactual(model, {"rules": []}, inputs)
    assert changes == dict.fromkeys("abd", "shop 2999")


def test_search_stops_at_its_work_limit():
    rng = np.random.default_rng(0)
    features = [make_numeric_feature(f"x{index}", [0, 4, 9]) for index in range(400)]
    tables = [Table((Axis(index), Axis(index + 1))) for index in range(0, 400, 2)]
    model = build_model(features, tables, 2, rng, deviation=0.01)
    set_intercepts(model, [20, 0])
    inputs = {feature.name: 1 for feature in features}
    assert find_verified_counterfactual(model, {"rules": []}, inputs) == (None, False)
