"""Random additive models, and a plain reference for their scores."""

import itertools
import math

import numpy as np

from ruleengine.additive.entries import CONTRIBUTION_COLUMNS, EntrySet, count_columns
from ruleengine.additive.kernels.layout import SUPPORT
from ruleengine.additive.layout import pack_keys, unpack_keys
from ruleengine.additive.model import AdditiveModel
from ruleengine.additive.settings import INTERCEPT_TABLE, AdditiveSettings, Axis, Table
from ruleengine.additive.state import build_state
from ruleengine.core.features import (
    CategoricalFeature,
    ContinuousFeature,
    count_terms,
    make_strong_partition,
)
from ruleengine.core.manifest import Manifest


def _make_continuous_feature(name, peak_count, rng):
    peaks = np.sort(rng.choice(1000, peak_count, replace=False) - 500.0).tolist()
    labels = make_strong_partition(list(map(str, range(peak_count))), peaks)
    return ContinuousFeature(name=name, labels=labels, low=-500, high=500, missing=True)


def draw_axis(features, feature_index, rng):
    member_count = count_terms(features[feature_index])
    members = rng.choice(member_count, rng.integers(1, min(member_count, 6) + 1), replace=False)
    return Axis(feature_index, tuple(sorted(members.tolist())))


def make_random_model(seed, class_count, constraints=()):
    """Return a model with every type of axis and table. Features 0 to 3 are continuous."""
    rng = np.random.default_rng(seed)
    features = [
        *(_make_continuous_feature(f"x{count}", count, rng) for count in (9, 70, 2, 1)),
        CategoricalFeature(name="text", categories=tuple("abcdefg"), missing=True),
        CategoricalFeature(name="code", categories=(40, -3, 7, 1000, *range(11, 25)), missing=True),
    ]
    feature_indices = range(len(features))
    tables = [INTERCEPT_TABLE, *(Table((Axis(index),)) for index in feature_indices)]
    for axis_count in (2, 3):
        for feature_set in itertools.combinations(feature_indices, axis_count):
            axes = [draw_axis(features, int(index), rng) for index in rng.permutation(feature_set)]
            tables.append(Table(tuple(axes)))
    tables.append(Table((Axis(4), Axis(5)), is_sparse=True))
    settings = AdditiveSettings(tables=tuple(tables), constraints=tuple(constraints))
    classes = tuple(f"class {index}" for index in range(class_count))
    manifest = settings.to_manifest(Manifest(kind="", features=features, classes=classes))
    sparse_keys = np.c_[np.full(60, len(tables) - 1), pack_keys(rng.integers(9, size=(60, 2)))]
    sparse_entries = EntrySet(sparse_keys, np.ones((60, count_columns(class_count))))
    state = build_state(manifest, settings, sparse_entries)
    state.values[:] = 0
    state.values[:, SUPPORT] = rng.integers(1, 10, len(state.values))
    state.values[:, CONTRIBUTION_COLUMNS] = rng.normal(0, 0.3, (len(state.values), class_count))
    state.refresh_entries(slice(None))
    return AdditiveModel.from_state(state)


def make_random_rows(manifest, row_count, seed):
    """Return rows with values on, between and beyond the peaks, and unseen and missing ones."""
    rng = np.random.default_rng(seed)
    columns = []
    for feature in manifest.features:
        if isinstance(feature, ContinuousFeature):
            values = [*(label.peak for label in feature.labels), *rng.uniform(-600, 600, 100)]
        else:
            values = [*feature.encoded_values.values(), -1.0]
        columns.append(np.where(rng.random(row_count) < 0.1, np.nan, rng.choice(values, row_count)))
    return np.column_stack(columns)


def _compute_degrees(feature, axis, value):
    """Return the degree of `value` in each term of `axis` that it matches."""
    if math.isnan(value):
        return {0: 1.0}
    members = axis.members or range(count_terms(feature))
    if isinstance(feature, CategoricalFeature):
        encoded_values = list(feature.encoded_values.values())
        terms = {encoded_values[member]: term for term, member in enumerate(members, 2)}
        return {terms.get(value, 1): 1.0}
    peaks = [feature.labels[member].peak for member in members]
    degrees = (np.interp(value, peaks, one_hot) for one_hot in np.eye(len(peaks)))
    return {term: degree for term, degree in enumerate(degrees, 1) if degree}


def compute_reference_scores(model, rows):
    """Return each table's share in the class scores, as (row_count, table_count, class_count)."""
    features, tables = model.manifest.features, model.state.settings.tables
    keys = model.state.layout.tables.keys
    contributions = {
        (table_index, *terms[: len(tables[table_index].axes)]): values
        for table_index, terms, values in zip(
            keys[:, 0].tolist(),
            unpack_keys(keys[:, 1]).tolist(),
            model.state.values[:, CONTRIBUTION_COLUMNS],
            strict=True,
        )
    }
    scores = np.zeros((len(rows), len(tables), len(model.manifest.classes)))
    for row, row_scores in zip(rows, scores, strict=True):
        for table_index, table in enumerate(tables):
            axis_degrees = [
                _compute_degrees(features[axis.feature_index], axis, row[axis.feature_index])
                for axis in table.axes
            ]
            for combination in itertools.product(*(degrees.items() for degrees in axis_degrees)):
                key = (table_index, *(term for term, _ in combination))
                if key not in contributions and table.is_sparse:
                    key = (table_index, *[1] * len(table.axes))
                matching = math.prod(degree for _, degree in combination)
                row_scores[table_index] += matching * contributions[key]
    return scores
