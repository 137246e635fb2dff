"""Collects both models' predictions for labeled rows, with indices into one list of classes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.core.manifest import MAX_CLASSES
from ruleengine.core.model import Model
from ruleengine.core.predictions import NO_CLASS
from ruleengine.core.scalars import Scalar, format_scalar, make_scalar_key
from ruleengine.core.spelling import UNKNOWN_INDEX, make_match_key
from ruleengine.io.parsing import ClassMatcher
from ruleengine.model_selection.evaluation import LabeledRows, index_classes
from ruleengine.model_selection.summaries import check_group_count
from ruleengine.preprocessing.columns import FactorizedColumn
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array

_MAX_SAMPLE_ROWS = 100_000
_MAX_SAMPLE_CELLS = 20_000_000
_MIN_ROWS = 2
_MAX_CLASSES = 3 * MAX_CLASSES


class PairedChunk(NamedTuple):
    """The same rows, as each model reads them."""

    labeled_rows: Sequence[LabeledRows]
    groups: FactorizedColumn | None


class ModelRecords(NamedTuple):
    model: Model
    class_map: Int64Array  # the shared index of each of the model's classes
    y_pred: Int64Array  # (row_count,); NO_CLASS for a row without a prediction
    probabilities: Float64Array  # (row_count, class_count); 0 for a class that the model lacks
    sample_rows: Float64Array  # the encoded rows at `PairedRecords.sample_indices`


class PairedRecords(NamedTuple):
    classes: list[Scalar]  # A's, then B's others, then the data's others
    y_true: Int64Array
    weights: Float64Array
    groups: FactorizedColumn | None
    sample_indices: Int64Array  # in random order; all rows, unless there are very many
    unlabeled_count: int
    a: ModelRecords
    b: ModelRecords

    @property
    def is_disagreement(self) -> BoolArray:
        return np.asarray(self.a.y_pred != self.b.y_pred)


def _add_model_classes(classes: list[Scalar], values: Sequence[Scalar]) -> Int64Array:
    """Return a distinct index in `classes` for each value, in any spelling. Append the new ones.

    The result has one more element, which maps NO_CLASS to itself.
    """
    index_by_key, matcher = index_classes(classes), ClassMatcher(classes)
    exact_indices = [index_by_key.get(make_scalar_key(value)) for value in values]
    used_indices = set(exact_indices)
    indices = []
    for value, index in zip(values, exact_indices, strict=True):
        if index is None:
            match = matcher.find_index(value)
            index = int(match) if match >= 0 and match not in used_indices else len(classes)
            used_indices.add(index)
            classes += [value] * (index == len(classes))
        indices.append(index)
    return np.array([*indices, NO_CLASS], np.int64)


def _encode_true_classes(classes: list[Scalar], column: FactorizedColumn) -> Int64Array:
    """Return each row's index in `classes`, or -1 if it has no class. Append the new classes."""
    matcher = ClassMatcher(classes)
    index_by_new_key: dict[Hashable, int] = {}
    indices = []
    for value in column.values:
        index = matcher.find_index(value)
        if index == UNKNOWN_INDEX:
            index = index_by_new_key.setdefault(make_match_key(format_scalar(value)), len(classes))
            classes += [value] * (index == len(classes))
        indices.append(index)
    return np.nan_to_num([*indices, -1], nan=-1).astype(np.int64)[column.indices]


def expand_probabilities(
    probabilities: Float64Array, class_map: Int64Array, class_count: int
) -> Float64Array:
    expanded = np.zeros((len(probabilities), class_count))
    expanded[:, class_map] = probabilities
    return expanded


def collect_records(models: Sequence[Model], chunks: Iterable[PairedChunk]) -> PairedRecords:
    """Classify the labeled rows of `chunks`. Of their features, only a bounded sample is kept."""
    classes: list[Scalar] = []
    class_maps = [_add_model_classes(classes, model.manifest.classes) for model in models]
    feature_count = sum(len(model.manifest.features) for model in models)
    sample = _RowSample(min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // feature_count))
    true_chunks, weight_chunks, group_chunks, batches = [], [], [], []
    index_by_group: dict[Scalar, int] = {}
    unlabeled_count = 0
    for labeled_rows, groups in chunks:
        # A text such as "none" may be a class for one model, and a missing value for the other.
        a_true, b_true = (_encode_true_classes(classes, column) for _, column, _ in labeled_rows)
        y_true = np.where(a_true >= 0, a_true, b_true)
        is_labeled = y_true >= 0
        unlabeled_count += int(np.count_nonzero(~is_labeled))
        true_chunks.append(y_true[is_labeled])
        weight_chunks.append(labeled_rows[0][2][is_labeled])
        model_rows = [rows[is_labeled] for rows, _, _ in labeled_rows]
        batches.append(
            [
                model.classify_rows(rows, probabilities=True)
                for model, rows in zip(models, model_rows, strict=True)
            ]
        )
        sample.add_rows(model_rows)
        if groups:
            indices = [index_by_group.setdefault(key, len(index_by_group)) for key in groups.values]
            check_group_count(len(index_by_group))
            group_chunks.append(np.array([*indices, -1])[groups.indices[is_labeled]])
    if len(classes) > _MAX_CLASSES:
        raise InputError(
            f"the target and the models have {len(classes):,} classes; the limit is "
            f"{_MAX_CLASSES:,}"
        )
    if sample.row_count < _MIN_ROWS:
        raise InputError(
            f"a comparison needs at least {_MIN_ROWS} rows with a class, not {sample.row_count}"
        )

    def merge_batches(model_index: int) -> ModelRecords:
        class_map = class_maps[model_index]
        predictions, probabilities, _ = zip(*(pair[model_index] for pair in batches), strict=True)
        class_indices = np.concatenate(predictions)["class_index"].clip(NO_CLASS)
        return ModelRecords(
            models[model_index],
            class_map[:-1],
            class_map[class_indices],
            expand_probabilities(np.concatenate(probabilities), class_map[:-1], len(classes)),
            sample.model_rows[model_index],
        )

    all_groups = None
    if group_chunks:
        all_groups = FactorizedColumn(list(index_by_group), np.concatenate(group_chunks))
    return PairedRecords(
        classes,
        np.concatenate(true_chunks),
        np.concatenate(weight_chunks),
        all_groups,
        sample.indices,
        unlabeled_count,
        merge_batches(0),
        merge_batches(1),
    )


class _RowSample:
    """The rows with the lowest random keys, which do not depend on how the rows are chunked."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._rng = np.random.default_rng(0)
        self._keys = np.empty(0)
        self.indices = np.empty(0, np.int64)
        self.model_rows: list[Float64Array] = []
        self.row_count = 0

    def add_rows(self, model_rows: Sequence[Float64Array]) -> None:
        new_count = len(model_rows[0])
        keys = np.append(self._keys, self._rng.random(new_count))
        order = keys.argsort()[: self._max_rows]
        self._keys = keys[order]
        self.indices = np.append(self.indices, self.row_count + np.arange(new_count))[order]
        if self.model_rows:
            model_rows = list(map(np.concatenate, zip(self.model_rows, model_rows, strict=True)))
        self.model_rows = [rows[order] for rows in model_rows]
        self.row_count += new_count
