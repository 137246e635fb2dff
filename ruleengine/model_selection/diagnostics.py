"""Checks of the training data that show when a held-out score is too hopeful."""

from typing import NamedTuple

import numpy as np

from ruleengine.core.learner import Learner
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Model
from ruleengine.core.scalars import make_scalar_key
from ruleengine.io.training_data import TrainingData
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import encode_frame
from ruleengine.preprocessing.schema_inference import infer_classes
from ruleengine.utils.typing import Float64Array, Int64Array

_MIN_ROWS = 50
_MAX_LEAK_CELLS = 2_000_000
_MIN_LEAK_ROWS = 2000
_MAX_LEAK_CHANGE_RATE = 0.06  # relative to that of shuffled classes
_MAX_ORDERED_CHANGE_RATE = 0.75  # likewise
_MIN_CHANGE_Z_SCORE = 6.0
_MIN_CHANGES_PER_CLASS = 10  # with fewer, the rows are sorted by class
_MIN_SORTED_FRACTION = 0.98
_MIN_DISTINCT_DATES = 5
_LATEST_FRACTION = 0.2
_MAX_REFIT_ROWS = 100_000


class LatestScore(NamedTuple):
    """The accuracy on the latest rows, of a model that was trained on earlier ones."""

    date_column: str | None  # `None` if only runs of classes suggest the order
    row_count: int
    accuracy: float
    baseline: float  # the accuracy of the most frequent class of the earlier rows


class Diagnostics(NamedTuple):
    leaking_columns: list[str]  # each of them alone predicts the class almost perfectly
    latest: LatestScore | None  # set if the rows are in time order


def diagnose_training(data: TrainingData, manifest: Manifest, learner: Learner) -> Diagnostics:
    """Check `data`, from which `learner` has made a model with `manifest`."""
    data = data.select_rows(np.flatnonzero(data.weights > 0))
    class_indices = infer_classes(data.classes, len(data.classes)).indices
    if len(class_indices) < _MIN_ROWS or not _compute_shuffled_change_rate(class_indices):
        return Diagnostics([], None)
    sample_size = max(_MIN_LEAK_ROWS, _MAX_LEAK_CELLS // (len(manifest.features) + 100))
    sample_indices = np.random.default_rng(0).permutation(len(class_indices))[:sample_size]
    rows = encode_frame(as_frame(data.select_rows(sample_indices).features), manifest)
    leaking_columns = _find_leaking_columns(manifest, rows, class_indices[sample_indices])

    date_column, direction = _find_date_order(manifest, rows[sample_indices.argsort()])
    if not date_column and not _has_class_runs(class_indices):
        return Diagnostics(leaking_columns, None)
    order = np.arange(len(class_indices))[::direction]
    latest_count = int(_LATEST_FRACTION * len(order))
    earlier, latest = order[:-latest_count][-_MAX_REFIT_ROWS:], order[-latest_count:]
    accuracy = _score_model(
        data.select_rows(earlier).fit_model(learner, False), data.select_rows(latest)
    )
    is_majority = class_indices[latest] == np.bincount(class_indices[earlier]).argmax()
    baseline = float(np.average(is_majority, weights=data.weights[latest]))
    return Diagnostics(leaking_columns, LatestScore(date_column, latest_count, accuracy, baseline))


def _compute_shuffled_change_rate(class_indices: Int64Array) -> float:
    """Return the probability that two random rows differ in class."""
    return float(1 - ((np.bincount(class_indices) / len(class_indices)) ** 2).sum())


def _find_leaking_columns(
    manifest: Manifest, shuffled_rows: Float64Array, class_indices: Int64Array
) -> list[str]:
    """Return the inputs in whose sorted order adjacent rows almost never differ in class."""
    sorted_classes = class_indices[shuffled_rows.argsort(axis=0, kind="stable")]
    change_counts = np.count_nonzero(np.diff(sorted_classes, axis=0), axis=0)
    unavoidable_count = len(np.unique(class_indices)) - 1
    shuffled_change_count = (
        _compute_shuffled_change_rate(class_indices) * len(class_indices) - unavoidable_count
    )
    if shuffled_change_count < _MIN_CHANGES_PER_CLASS:
        return []
    is_leaking = change_counts - unavoidable_count <= _MAX_LEAK_CHANGE_RATE * shuffled_change_count
    return list(dict.fromkeys(manifest.source_names[index] for index in np.flatnonzero(is_leaking)))


def _find_date_order(manifest: Manifest, rows: Float64Array) -> tuple[str | None, int]:
    """Return a date column by which `rows` are sorted, and 1 if it ascends or else -1."""
    for feature, values in zip(manifest.features, rows.T, strict=True):
        if feature.date and feature.date.part == "time":
            steps = np.sign(np.diff(values[~np.isnan(values)]))
            steps = steps[steps != 0]
            for direction in (1, -1) if len(steps) >= _MIN_DISTINCT_DATES else ():
                if np.mean(steps == direction) >= _MIN_SORTED_FRACTION:
                    return feature.input_name, direction
    return None, 1


def _has_class_runs(class_indices: Int64Array) -> bool:
    """Return whether adjacent rows share their class as in a time series."""
    change_count = np.count_nonzero(np.diff(class_indices))
    shuffled_change_count = _compute_shuffled_change_rate(class_indices) * len(class_indices)
    max_count = min(
        _MAX_ORDERED_CHANGE_RATE * shuffled_change_count,
        shuffled_change_count - _MIN_CHANGE_Z_SCORE * shuffled_change_count**0.5,
    )
    return bool(_MIN_CHANGES_PER_CLASS * (class_indices.max() + 1) <= change_count <= max_count)


def _score_model(model: Model, data: TrainingData) -> float:
    rows = encode_frame(as_frame(data.features), model.manifest)
    predicted = model.classify_rows(rows).predictions["class_index"]
    index_by_key = {
        make_scalar_key(value): index for index, value in enumerate(model.manifest.classes)
    }
    values, value_indices = infer_classes(data.classes, len(data.classes))
    expected = np.array([index_by_key.get(make_scalar_key(value), np.nan) for value in values])
    return float(np.average(predicted == expected[value_indices], weights=data.weights))
