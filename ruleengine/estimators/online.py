"""The base class of the estimators that support online learning."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import ValidationError

from ruleengine.core.learner import ProgressCallback
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import LabeledBatch, Model, OnlineModel
from ruleengine.core.persistence import build_model
from ruleengine.core.predictions import NO_CLASS
from ruleengine.core.scalars import Scalar, get_json_type, make_scalar_key
from ruleengine.estimators.base import BaseClassifier
from ruleengine.estimators.learning_state import restore_learning_state, serialize_learning_state
from ruleengine.estimators.prior import predict_prior
from ruleengine.preprocessing.category_eviction import UnusedCategoryFinder
from ruleengine.preprocessing.columns import (
    Column,
    as_column,
    concatenate_columns,
    factorize_column,
    serialize_column,
)
from ruleengine.preprocessing.containers import (
    InputFrame,
    as_frame,
    is_dask_frame,
    make_default_names,
)
from ruleengine.preprocessing.dataset import check_not_empty, validate_sample_weight
from ruleengine.preprocessing.frames import get_feature_columns, select_columns
from ruleengine.preprocessing.schema_extension import encode_examples, find_empty_rows
from ruleengine.preprocessing.schema_inference import infer_classes, validate_target
from ruleengine.utils.errors import InputError, RowError
from ruleengine.utils.parallel import limit_threads
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array

# A stream that starts without `fit` is retrained from all of its rows at each of these row counts.
RESTART_ROW_COUNTS = (1, 32, 1000)
_ROW_BUFFERS = ("_initial_rows", "_fit_rows")  # attributes, and keys of the pickled state
_LEARNING_STATE_KEY = "_learning_state"  # of the pickled state


class _RawBatch(NamedTuple):
    """Labeled rows that are not yet encoded for a manifest."""

    frame: InputFrame
    classes: Column
    weights: Float64Array

    def select_rows(self, rows: slice | Int64Array) -> _RawBatch:
        return _RawBatch(self.frame.select_rows(rows), self.classes[rows], self.weights[rows])

    def copy_rows(self) -> _RawBatch:
        return self.select_rows(np.arange(self.frame.row_count))

    def serialize(self) -> tuple[Any, ...]:
        """Return the arguments of `deserialize`, in built-in and NumPy types."""
        frame = self.frame
        columns = list(map(serialize_column, (self.classes, *frame.columns)))
        return (
            frame.names,
            frame.is_bit_encoded,
            frame.matrix is not None,
            columns,
            self.weights,
            list(frame.categorical_indices),
            frame.has_integer_names,
        )

    @classmethod
    def deserialize(
        cls,
        names: list[str] | None,
        is_bit_encoded: bool,
        is_matrix: bool,
        serialized_columns: list[AnyArray],
        weights: Float64Array,
        categorical_indices: Collection[int],
        has_integer_names: bool,
    ) -> _RawBatch:
        classes, *columns = serialized_columns
        matrix = np.column_stack(columns) if is_matrix else None
        frame = InputFrame(
            names,
            columns,
            len(weights),
            matrix,
            is_bit_encoded,
            categorical_indices,
            has_integer_names,
        )
        return cls(frame, classes, weights)

    def _pair_columns(self, next_batch: _RawBatch) -> Iterator[tuple[Column, Column]]:
        names = self.frame.names or make_default_names(len(self.frame.columns))
        return zip(self.frame.columns, select_columns(next_batch.frame, names), strict=True)

    def concatenate_rows(self, next_batch: _RawBatch) -> _RawBatch:
        columns = [concatenate_columns(*pair) for pair in self._pair_columns(next_batch)]
        row_count = self.frame.row_count + next_batch.frame.row_count
        return _RawBatch(
            replace(
                self.frame, columns=columns, row_count=row_count, matrix=None, is_bit_encoded=False
            ),
            concatenate_columns(self.classes, next_batch.classes),
            np.concatenate([self.weights, next_batch.weights]),
        )

    def has_new_numeric_values(self, next_batch: _RawBatch) -> bool:
        """Return whether `next_batch` adds a third number to a column that has at most two here."""
        with suppress(InputError):  # learning raises it again if the model uses the column
            for column, next_column in self._pair_columns(next_batch):
                values = set(factorize_column(column, "").values)
                all_values = values | set(factorize_column(next_column, "").values)
                is_numeric = set(map(get_json_type, all_values)) == {get_json_type(0)}
                if is_numeric and len(values) <= 2 < len(all_values):
                    return True
        return False

    def to_labeled_batch(
        self, manifest: Manifest, first_row: int, find_unused: UnusedCategoryFinder | None = None
    ) -> LabeledBatch:
        columns = get_feature_columns(self.frame, manifest)
        try:
            examples = encode_examples(
                manifest, columns, self.classes, keep_empty=True, find_unused=find_unused
            )
        except RowError as error:
            raise RowError(first_row + error.row_index, error.reason, error.field) from None
        return examples._replace(weights=self.weights)


class _LearningStep(NamedTuple):
    initial_model: Model | None  # if set, replaces the model; `examples` are the buffered rows
    examples: LabeledBatch


class OnlineClassifier(BaseClassifier):
    """Adds `partial_fit` and `predict_then_learn`. A subclass implements `_create_empty_model`."""

    _initial_rows: _RawBatch | None  # the first rows of a stream, buffered for the restarts
    _fit_rows: _RawBatch | None  # the rows of a very small `fit`, buffered until the next update
    _has_learned_online: bool  # since `model_` was trained or loaded

    def _create_empty_model(
        self, rows: InputFrame, y: Column, classes: tuple[Scalar, ...]
    ) -> Model:
        """Return an untrained model whose features are inferred from a stream's first rows."""
        raise NotImplementedError

    def _set_model(self, model: Model) -> Self:
        self._initial_rows = self._fit_rows = None
        self._has_learned_online = False
        return super()._set_model(model)

    def _set_updated_model(self, model: OnlineModel) -> None:
        self._set_model(model)
        self._has_learned_online = True

    def _prepare_online_model(self) -> OnlineModel:
        """Return the model to update, which replaces `model_` after the update."""
        if self._has_learned_online or self.model_.has_canonical_index:
            return self.model_.to_online_model()
        # Learning depends on the order of the entries, so start from the order of a model file.
        return build_model(self.model_.iter_changes()).to_online_model()

    def _find_unused_categories(self, feature_index: int) -> BoolArray:
        return self.model_.to_online_model().find_unused_categories(feature_index)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if state.pop("_has_learned_online", False):
            state[_LEARNING_STATE_KEY] = serialize_learning_state(self.model_.to_online_model())
        return state | {name: state[name].serialize() for name in _ROW_BUFFERS if state.get(name)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: state[name] for name in state if name != _LEARNING_STATE_KEY})
        if _LEARNING_STATE_KEY in state:
            model = self.model_.to_online_model()
            restore_learning_state(model, state[_LEARNING_STATE_KEY])
            self._set_updated_model(model)
        for name in filter(state.get, _ROW_BUFFERS):
            setattr(self, name, _RawBatch.deserialize(*state[name]))

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        estimate: bool = False,
        progress: ProgressCallback = str,
    ) -> Self:
        super().fit(X, y, sample_weight, estimate=estimate, progress=progress)
        if not is_dask_frame(X) and self._can_restart():
            classes = as_column(y)
            if len(classes) < RESTART_ROW_COUNTS[1]:
                self._fit_rows = _validate_batch(X, np.ravel(classes), sample_weight).copy_rows()
        return self

    fit.__doc__ = BaseClassifier.fit.__doc__

    def _can_restart(self) -> bool:
        return True

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Update the model with more rows. If any row is invalid, the model is unchanged.

        `classes` lists classes that the first call's `y` lacks. Any call may add to `classes_`.
        """
        self._learn_online(X, y, sample_weight, classes, return_predictions=False)
        return self

    def predict_then_learn(self, X: Any, y: Any, sample_weight: Any = None) -> AnyArray:
        """Return each row's class as predicted before learning it, or `None` if there was none."""
        class_indices = self._learn_online(X, y, sample_weight, None, return_predictions=True)
        return self._decode_classes(class_indices)

    def _learn_online(
        self, X: Any, y: Any, sample_weight: Any, classes: Any, *, return_predictions: bool
    ) -> AnyArray:
        """Update the model, and return the class indices predicted before, if requested."""
        is_schema_final = hasattr(self, "model_") and not (self._initial_rows or self._fit_rows)
        if is_schema_final and (example := self._reader.try_encode_example(X, y)):
            if sample_weight is not None:
                example = example._replace(weights=validate_sample_weight(sample_weight, 1))
            online_model = self._prepare_online_model()
            predicted = online_model.learn_in_place(example, return_predictions=return_predictions)
            self._set_updated_model(online_model)
            return predicted
        try:
            with limit_threads(self.n_jobs):
                rows = _validate_batch(X, y, sample_weight)
                steps, buffered_rows = self._plan_steps(rows, classes, return_predictions)
        except ValidationError as error:
            raise InputError.from_validation(error) from None
        model = self._prepare_online_model() if hasattr(self, "model_") else None
        # Without a model, the first row has no prediction.
        predictions = [np.full(1 if model is None else 0, NO_CLASS)]
        for initial_model, examples in steps:
            if initial_model:
                model = initial_model.to_online_model()
            assert model is not None
            predicted = _learn_nonempty_rows(model, examples, return_predictions)
            if return_predictions and not initial_model:
                predictions.append(predicted)
            self._set_updated_model(model)
        self._initial_rows = buffered_rows
        return np.concatenate(predictions)

    def _plan_steps(
        self, rows: _RawBatch, declared_classes: Any, is_sequential: bool
    ) -> tuple[list[_LearningStep], _RawBatch | None]:
        """Validate and encode `rows` without changing the model.

        Returns the steps that learn them, and the rows to buffer for a later restart. With
        `is_sequential`, a step ends at each of `RESTART_ROW_COUNTS`.
        """
        manifest = self.model_.manifest if hasattr(self, "model_") else None
        buffered = self._initial_rows if manifest else None
        if manifest and self._fit_rows and self._fit_rows.has_new_numeric_values(rows):
            buffered = self._fit_rows
        if manifest and not buffered:
            examples = rows.to_labeled_batch(manifest, 0, self._find_unused_categories)
            return [_LearningStep(None, examples)], None

        steps = []
        row_count = rows.frame.row_count
        prior_count = buffered.frame.row_count if buffered else 0
        start = 0
        while start < row_count:
            next_restart = next(
                (count for count in RESTART_ROW_COUNTS if count > prior_count + start), np.inf
            )
            end = int(min(next_restart - prior_count, row_count)) if is_sequential else row_count
            chunk = rows.select_rows(slice(start, end))
            should_restart = prior_count + end >= next_restart
            if manifest and (is_sequential or not should_restart):
                steps.append(_LearningStep(None, chunk.to_labeled_batch(manifest, start)))
                manifest = steps[-1].examples.manifest
            if next_restart < np.inf:
                buffered = buffered.concatenate_rows(chunk) if buffered else chunk
                # An unused column could hold a value that a later restart rejects, so check now.
                if should_restart or (manifest and manifest.inputs):
                    if manifest:
                        classes = manifest.classes
                    else:
                        classes = _infer_initial_classes(chunk.classes, declared_classes)
                    model = self._create_empty_model(buffered.frame, buffered.classes, classes)
                    examples = buffered.to_labeled_batch(model.manifest, -prior_count)
                    if should_restart:
                        steps.append(_LearningStep(model, examples))
                    manifest = steps[-1].examples.manifest
            start = end
        has_restart_left = prior_count + row_count < RESTART_ROW_COUNTS[-1]
        # A copy, since the caller may reuse its arrays for the next rows.
        return steps, buffered.copy_rows() if buffered and has_restart_left else None


def _learn_nonempty_rows(
    model: OnlineModel, examples: LabeledBatch, return_predictions: bool
) -> AnyArray:
    """Call `learn_in_place`. A row whose features are all missing is predicted by the prior."""
    is_empty = find_empty_rows(examples.manifest, examples.rows)
    if not is_empty.any():
        return model.learn_in_place(examples, return_predictions=return_predictions)
    predictions = np.full(len(is_empty), predict_prior(model)[0])
    row_indices = np.flatnonzero(~is_empty)
    examples = examples.select_rows(row_indices)
    predicted = model.learn_in_place(examples, return_predictions=return_predictions)
    if return_predictions:
        predictions[row_indices] = predicted
    return predictions


def _validate_batch(X: Any, y: Any, sample_weight: Any) -> _RawBatch:
    frame = check_not_empty(as_frame(X))
    return _RawBatch(
        frame,
        validate_target(y, frame.row_count),
        validate_sample_weight(sample_weight, frame.row_count),
    )


def _infer_initial_classes(y: Column, declared_classes: Any) -> tuple[Scalar, ...]:
    classes = []
    if declared_classes is not None:
        classes += infer_classes(declared_classes, len(declared_classes)).values
    classes += infer_classes(y, len(y)).values
    return tuple({make_scalar_key(value): value for value in classes}.values())
