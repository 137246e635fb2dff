"""Small random models and policies, and a brute-force search for their counterfactuals."""

import itertools
import math

import numpy as np

from ruleengine.additive.entries import CONTRIBUTION_COLUMNS, EntrySet, count_columns
from ruleengine.additive.kernels.layout import SUPPORT
from ruleengine.additive.layout import pack_keys
from ruleengine.additive.model import AdditiveModel
from ruleengine.additive.settings import INTERCEPT_TABLE, AdditiveSettings, Axis, Table
from ruleengine.additive.state import build_state
from ruleengine.core.features import CategoricalFeature, ContinuousFeature, make_strong_partition
from ruleengine.core.manifest import Manifest
from tests.support.additive import draw_axis

_CATEGORICAL_FEATURES = (
    CategoricalFeature(name="job", categories=tuple("abcde"), missing=True),
    CategoricalFeature(name="code", categories=(40, -3, 7, 1000), impute=7),
    CategoricalFeature(name="owner", categories=(False, True), impute=False),
    CategoricalFeature(name="term", categories=(36, 60), ordinal=True, impute=36),
)


def make_numeric_feature(name, peaks, **fields):
    labels = make_strong_partition(list(map(str, range(len(peaks)))), list(map(float, peaks)))
    return ContinuousFeature(name=name, labels=labels, low=peaks[0], high=peaks[-1], **fields)


def build_model(features, tables, class_count, rng, deviation=0.25, sparse_keys=None):
    """Return a model of `tables` and one table for each feature, with random contributions."""
    tables = (INTERCEPT_TABLE, *tables, *(Table((Axis(index),)) for index in range(len(features))))
    settings = AdditiveSettings(tables=tables)
    classes = tuple(f"class {index}" for index in range(class_count))
    manifest = settings.to_manifest(Manifest(kind="", features=features, classes=classes))
    keys = np.empty((0, 2), np.int64) if sparse_keys is None else sparse_keys
    entries = EntrySet(keys, np.ones((len(keys), count_columns(class_count))))
    state = build_state(manifest, settings, entries)
    state.values[:, SUPPORT] = 1
    state.values[:, CONTRIBUTION_COLUMNS] = rng.normal(
        0, deviation, (len(state.values), class_count)
    )
    state.refresh_entries(slice(None))
    return AdditiveModel.from_state(state)


def set_intercepts(model, intercepts):
    model.state.values[0, CONTRIBUTION_COLUMNS] = intercepts
    model.state.refresh_entries(slice(None))


def make_small_model(rng, class_count):
    """Return a model of integers and categories, in which some features interact."""
    features = [
        make_numeric_feature(name, np.sort(rng.choice(size, 5, replace=False) - 4).tolist(), **item)
        for name, size, item in (
            ("age", 14, {"missing": True}),
            ("debt", 24, {"impute": 2}),
            ("years", 9, {"missing": True}),
        )
    ] + list(_CATEGORICAL_FEATURES)
    sparse_axes = [(3, 4), (5, 3, 4), (4, 6, 3)][rng.integers(3)]
    tables = [Table(tuple(map(Axis, sparse_axes)), is_sparse=True)] * int(rng.integers(2))
    term_counts = [2 + len(features[index].categories) for index in sparse_axes]
    terms = rng.integers(term_counts, size=(20 * len(tables), len(term_counts)))
    for axis_count in rng.integers(2, 4, rng.integers(9)):
        indices = rng.choice(len(features), axis_count, replace=False).tolist()
        tables.append(Table(tuple(draw_axis(features, index, rng) for index in indices)))
    sparse_keys = np.c_[np.ones(len(terms), np.int64), pack_keys(terms)]
    model = build_model(features, tables, class_count, rng, sparse_keys=sparse_keys)
    set_intercepts(model, rng.permutation(np.eye(class_count)[0]) * rng.uniform(0.5, 3))
    return model


def list_values(feature):
    """Return every value of an integer or categorical feature."""
    if isinstance(feature, ContinuousFeature):
        return list(range(int(feature.low), int(feature.high) + 1))
    return list(feature.categories)


def draw_value(feature, rng):
    values = list_values(feature)
    return values[rng.integers(len(values))]


def draw_inputs(manifest, rng):
    """Return an example that may have missing, unseen and out-of-range values, and `region`."""
    inputs = {feature.name: draw_value(feature, rng) for feature in manifest.features}
    unusual_values = {"age": 40, "debt": 2.5, "job": "z", "code": 8, "term": 40}
    for name in inputs:
        if rng.random() < 0.15:
            inputs[name] = unusual_values.get(name) if rng.random() < 0.5 else None
    return inputs | {"region": str(rng.choice(["north", "south"]))}


def _draw_condition(feature, rng):
    operators = ["in", "not_in", "missing"]
    if isinstance(feature, ContinuousFeature):
        operators += ["lt", "lte", "gt", "gte"] * 2
    operator = str(rng.choice(operators))
    if operator == "missing":
        return {operator: bool(rng.integers(2))}
    if operator in ("in", "not_in"):
        return {operator: [draw_value(feature, rng), draw_value(feature, rng)]}
    return {operator: draw_value(feature, rng) + float(rng.choice([0, 0.5]))}


def draw_policy(manifest, rng):
    """Return a policy document with conditions on fields, on probabilities, or on both."""
    features, decisions = manifest.features, ["approve", "decline", *manifest.classes[:1]]
    rules = []
    for rule_index in range(rng.integers(5)):
        indices = rng.choice(len(features), rng.integers(3), replace=False)
        conditions = {features[i].name: _draw_condition(features[i], rng) for i in indices}
        if rng.random() < 0.2:
            conditions["region"] = {"in": ["north"]}
        probability = {}
        class_count = rng.integers(0 if conditions else 1, 3)
        for name in rng.choice(manifest.classes, class_count, replace=False).tolist():
            low, high = np.sort(rng.uniform(0.02, 0.98, 2)).tolist()
            options = [{"gte": high}, {"lt": low}, {"gt": low, "lte": high}]
            probability[name] = options[rng.integers(3)]
        rule = {"name": f"rule {rule_index}", "then": str(rng.choice(decisions))}
        rules.append(rule | {"if": conditions, "probability": probability})
    immutable = rng.choice(manifest.feature_names, rng.integers(3), replace=False).tolist()
    default = {"default": "approve"} if rng.integers(2) else {}
    return {"rules": rules, "immutable": immutable} | default


def compute_distance(feature, old_value, new_value):
    if isinstance(feature, ContinuousFeature) and old_value is not None:
        return abs(new_value - old_value) / (feature.high - feature.low)
    return 1.0


def search_exhaustively(manifest, inputs, decide_columns, immutable=(), get_values=list_values):
    """Return the least number of changes and their least distance, or `None`.

    `decide_columns` takes a list of values for each input, and returns the rows' decisions.
    """
    (decision,) = decide_columns({name: [value] for name, value in inputs.items()})
    features = [feature for feature in manifest.features if feature.name not in immutable]
    options = [
        [
            (feature.name, value, compute_distance(feature, inputs[feature.name], value))
            for value in get_values(feature)
        ]
        for feature in features
    ]
    for change_count in (1, 2, 3):
        candidates = [
            changes
            for subset in itertools.combinations(options, change_count)
            for changes in itertools.product(*subset)
        ]
        columns = {name: [value] * len(candidates) for name, value in inputs.items()}
        for index, changes in enumerate(candidates):
            for name, value, _ in changes:
                columns[name][index] = value
        is_solution = np.asarray(decide_columns(columns)) != decision if candidates else ()
        solutions = itertools.compress(candidates, is_solution)
        distance = min(
            (sum(item[2] for item in changes) for changes in solutions), default=math.inf
        )
        if distance < math.inf:
            return change_count, distance
    return None
