"""Base classes with the parts of `Model` and `OnlineModel` that are the same for every kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pkgutil import resolve_name
from typing import ClassVar

import msgspec
import numpy as np

from ruleengine.core.changes import INCOMPATIBLE_CHANGE_MESSAGE, Change
from ruleengine.core.features import count_terms
from ruleengine.core.imputation import CorrectionCallback, Imputer
from ruleengine.core.manifest import Manifest, TrainingInfo
from ruleengine.core.model import (
    ExplanationEncoder,
    LabeledBatch,
    LearningState,
    Model,
    OnlineModel,
)
from ruleengine.core.predictions import PredictionBatch
from ruleengine.core.registry import KINDS
from ruleengine.utils.errors import InputError, ModelFormatError
from ruleengine.utils.parallel import MIN_PARALLEL_ROWS, parallel_for
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array

_JSON_ENCODER = msgspec.json.Encoder()


class ModelBase(ABC):
    """Runs a subclass's kernels on imputed rows. The subclass sets `manifest` and `_imputer`."""

    has_canonical_index: ClassVar[bool] = False
    manifest: Manifest
    _imputer: Imputer

    @abstractmethod
    def _classify_into(self, rows: AnyArray, batch: PredictionBatch) -> None:
        """Write the predictions for the imputed `rows` into `batch`."""

    def _bind_kernels(self, rows: Float64Array, batch: PredictionBatch) -> Callable[[], None]:
        """Bind `_classify_into` to its arguments. Override this to pack kernel arguments once."""
        return partial(self._classify_into, rows, batch)

    def _get_correction(self) -> CorrectionCallback | None:
        """Return the function that revises the predictions for rows with imputed values, if any."""
        return None

    def set_training_info(self, training_info: TrainingInfo) -> None:
        """A subclass extends this if it derives manifests from copies of the manifest's parts."""
        settings = self.manifest.settings | {"learning": dict(training_info)}
        self.manifest = self.manifest.copy_with(settings=settings)

    def classify_rows(
        self,
        rows: AnyArray,
        *,
        probabilities: bool = False,
        novel: bool = False,
        use_threads: bool = True,
    ) -> PredictionBatch:
        if rows.dtype == np.float64:  # otherwise the imputer and the kernel would each copy it
            rows = np.ascontiguousarray(rows)
        class_count = len(self.manifest.classes)
        batch = PredictionBatch.allocate_buffers(
            rows, class_count, probabilities=probabilities, novel=novel
        )
        classify = partial(
            self._imputer.classify_imputed, self._classify_into, self._get_correction()
        )
        if use_threads and len(rows) >= MIN_PARALLEL_ROWS:
            parallel_for(lambda chunk: classify(rows[chunk], batch.slice_rows(chunk)), len(rows))
        else:
            classify(rows, batch)
        return batch

    def bind_buffers(self, rows: Float64Array, batch: PredictionBatch) -> Callable[[], None]:
        return self._imputer.bind_buffers(self._bind_kernels, self._get_correction(), rows, batch)

    def encode_explanations(
        self: Model, rows: Float64Array, batch: PredictionBatch, redact: bool, reason_count: int
    ) -> bytes:
        return _JSON_ENCODER.encode_lines(self.explain_rows(rows, batch, redact, reason_count))

    def bind_explanation(
        self: Model, row: Float64Array, batch: PredictionBatch
    ) -> ExplanationEncoder:
        return partial(self.encode_explanations, row, batch)

    def to_online_model(self) -> OnlineModel:
        loader_name = KINDS[self.manifest.kind].online_loader
        assert loader_name, "a kind without an OnlineModelBase model must register online_loader"
        online_loader: Callable[[ModelBase], OnlineModel] = resolve_name(loader_name)
        return online_loader(self)

    def _check_column_count(self, rows: AnyArray) -> None:
        if rows.shape[1] != len(self.manifest.features):
            raise ValueError(f"expected {len(self.manifest.features)} columns, not {rows.shape[1]}")


class OnlineModelBase(ModelBase):
    """The base of a model that implements `OnlineModel`."""

    _allows_settings_change: ClassVar[bool] = False

    def to_online_model(self: OnlineModel) -> OnlineModel:
        return self

    def learn_in_place(
        self: OnlineModel, examples: LabeledBatch, *, return_predictions: bool
    ) -> AnyArray:
        """Learn `examples` through `compute_update` and `prepare_change`.

        A subclass must override this unless a batch update equals row-by-row updates.
        """
        if not return_predictions:
            self.prepare_change(self.compute_update(examples).change)()
            return np.empty(0, np.int64)
        if examples.manifest is not self.manifest:
            self.prepare_change(Change(examples.manifest))()
        class_indices = np.empty(len(examples.class_indices), np.int64)
        for row_index in range(len(class_indices)):
            example = examples.select_rows(slice(row_index, row_index + 1))
            example = example._replace(manifest=self.manifest)
            class_indices[row_index] = self.classify_rows(example.rows).predictions["class_index"][
                0
            ]
            self.learn_in_place(example, return_predictions=False)
        return class_indices

    def find_unused_categories(self, feature_index: int) -> BoolArray:
        """Report every category as used, so that none is evicted."""
        return np.zeros(count_terms(self.manifest.features[feature_index]), np.bool_)

    def get_learning_state(self) -> LearningState:
        return {}

    def set_learning_state(self, state: LearningState) -> None:
        """Do nothing. A subclass overrides both methods if its entries are not all of its state."""

    def _check_manifest(self, manifest: Manifest) -> None:
        """Raise `InputError` unless the current entries have the same meaning under `manifest`."""
        if manifest is self.manifest:
            return
        has_valid_settings = (
            self._allows_settings_change or manifest.settings == self.manifest.settings
        )
        if not (has_valid_settings and manifest.is_extension_of(self.manifest)):
            raise InputError(INCOMPATIBLE_CHANGE_MESSAGE)

    @staticmethod
    def _iter_checked_changes(manifest: Manifest, changes: Iterable[Change]) -> Iterator[Change]:
        """Yield `changes`, raising `ModelFormatError` if one has other settings than `manifest`."""
        for change in changes:
            if change.manifest and change.manifest.settings != manifest.settings:
                raise ModelFormatError(INCOMPATIBLE_CHANGE_MESSAGE)
            yield change
