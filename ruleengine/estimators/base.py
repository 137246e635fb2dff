"""The base classes of the estimators, and the functions that create, load and fit one."""

import io
import os
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, Self, SupportsIndex, cast

import numpy as np
from pydantic import ValidationError
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted

from ruleengine.core.explanation import PredictionDict, PredictionFormatter, raise_row_errors
from ruleengine.core.learner import Learner, ProgressCallback
from ruleengine.core.manifest import HoldoutSummary
from ruleengine.core.model import Model
from ruleengine.core.persistence import iter_model_bytes, load_model, read_model, save_model
from ruleengine.core.predictions import PredictionBatch
from ruleengine.core.reasons import DEFAULT_REASON_COUNT, validate_reason_count
from ruleengine.core.registry import METHODS, find_method
from ruleengine.core.scalars import Scalar, get_json_type
from ruleengine.drift.training import fit_with_distributions
from ruleengine.estimators.dask_frames import count_dask_weights, predict_dask_probabilities
from ruleengine.estimators.prior import (
    fill_prior_predictions,
    find_all_missing_rows,
    format_prior_explanations,
)
from ruleengine.estimators.single_row import SingleRowClassifier, SingleRowReader
from ruleengine.mapreduce.job import FusionMode
from ruleengine.mapreduce.partitioning import LabeledReadOptions
from ruleengine.mapreduce.sampling import DEFAULT_SAMPLE_ROWS
from ruleengine.mapreduce.training import (
    JobConfig,
    fit_dask_frame,
    predict_dask_frame,
    train_in_chunks,
)
from ruleengine.preprocessing.columns import FactorizedColumn, factorize_column
from ruleengine.preprocessing.containers import (
    InputFrame,
    as_frame,
    is_dask_frame,
    make_default_names,
)
from ruleengine.preprocessing.dataset import check_not_empty, validate_sample_weight
from ruleengine.preprocessing.frames import encode_frame, get_feature_columns, try_encode_matrix
from ruleengine.preprocessing.schema_extension import encode_examples, normalize_spellings
from ruleengine.preprocessing.schema_inference import NoFeatureError, validate_target
from ruleengine.transfer.pipeline import TransferReport, transfer_model
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.fork import require_polars_pool
from ruleengine.utils.parallel import limit_threads
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

# Derived from the model, and so not pickled.
_DERIVED_ATTRIBUTES = (
    "_row_classifier",
    "_reader",
    "_formatter",
    "_classes_by_index",
    "_class_order",
    "classes_",
)


class BaseClassifier(Learner, ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """The base of the estimators. A subclass also inherits from its method's `Learner`."""

    model_: Model
    _reader: SingleRowReader

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return a fitted estimator for `model`, with the parameters that it was trained with."""
        settings = model.manifest.settings
        if isinstance(stored_params := settings.get("parameters"), dict):
            settings = settings | stored_params
        params = {name: settings[name] for name in cls().get_params() if name in settings}
        return cls(**params)._set_model(model)

    def _set_model(self, model: Model) -> Self:
        """Set `model_` and the attributes derived from it. Call it after every model update."""
        manifest = model.manifest
        is_new = model is not vars(self).get("model_")
        self.model_ = model
        self._row_classifier = SingleRowClassifier(model)
        if is_new or manifest is not self._reader.manifest:
            self._reader = SingleRowReader(manifest)
            self._formatter = PredictionFormatter(manifest)
            names = list(manifest.input_names)
            # scikit-learn's metrics assume sorted classes; the model's are in order of arrival.
            self._classes_by_index = _make_class_array(manifest.classes)
            self._class_order = _argsort_classes(manifest.classes)
            self.classes_ = self._classes_by_index[self._class_order]
            self.n_features_in_ = len(names)
            self.__dict__.pop("feature_names_in_", None)
            if names != make_default_names(len(names)):
                self.feature_names_in_ = np.array(names, dtype=object)
        return self

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        estimate: bool = False,
        progress: ProgressCallback = str,
    ) -> Self:
        """Train a model. Rows of weight 0, and rows with only missing values, are ignored.

        If `X` has no value at all, the model learns only the class prior.

        Parameters
        ----------
        X : array-like or data frame of shape (n_samples, n_features)
            A NumPy array or sparse matrix; a pandas, polars, Arrow or Dask table; or a list of
            rows, records or bit strings. `None` and NaN are missing values.
        y : array-like of shape (n_samples,)
            The classes.
        sample_weight : array-like of shape (n_samples,), default=None
            Row weights. If all are integers, they count as repeated rows.
        estimate : bool, default=False
            Compute `held_out_` even if training does not need held-out rows.
        progress : callable, default=str
            Called with a description of each training step, such as `print`.
        """
        with limit_threads(self.n_jobs):
            if is_dask_frame(X):
                require_polars_pool("fitting a Dask frame")
                model = fit_dask_frame(self, X, y, sample_weight, estimate, progress)
            else:
                try:
                    model = fit_with_distributions(self, X, y, sample_weight, estimate, progress)
                except NoFeatureError:  # an ensemble has drawn only empty columns
                    frame = _make_constant_frame(as_frame(X))
                    model = self.fit_model(frame, y, sample_weight, estimate, progress)
            return self._set_model(model)

    @property
    def held_out_(self) -> HoldoutSummary | None:
        """The scores of the selected settings on held-out rows; `None` if none were held out."""
        return self.model_.manifest.training_info.get("held_out")

    @property
    def unused_columns_(self) -> dict[str, str]:
        """The columns that the model does not read, each with the reason."""
        return self.model_.manifest.get_unused_inputs()

    @property
    def feature_importances_(self) -> Float64Array:
        """Each input column's share in the model's reasons; 0 for a column that is not used."""
        manifest = self.model_.manifest
        importances = self.model_.compute_feature_importances()
        return np.asarray(
            np.bincount(manifest.input_indices, importances, len(manifest.input_names)), np.float64
        )

    def _encode_input(self, X: Any) -> Float64Array:
        manifest = self.model_.manifest
        if (rows := try_encode_matrix(X, manifest)) is not None:
            return rows
        return encode_frame(as_frame(X, manifest.required_names), manifest)

    def _classify_with_errors(
        self, X: Any, **options: bool
    ) -> tuple[Float64Array, PredictionBatch]:
        if not hasattr(self, "model_"):  # the check itself takes longer than one prediction
            check_is_fitted(self)
        if (rows := self._reader.try_encode_row(X)) is not None:
            batch = self._row_classifier.classify_row(rows)
        else:
            with limit_threads(self.n_jobs):
                batch = self.model_.classify_rows(rows := self._encode_input(X), **options)
        return rows, batch

    def _classify_input(self, X: Any, **options: bool) -> tuple[Float64Array, PredictionBatch]:
        rows, batch = self._classify_with_errors(X, **options)
        self._resolve_row_errors(batch)
        return rows, batch

    def _resolve_row_errors(self, batch: PredictionBatch) -> None:
        """Give the prior to the rows without a value, and raise for any other invalid row."""
        if _has_negative_value(batch.predictions["class_index"]):
            fill_prior_predictions(self.model_, batch)
            raise_row_errors(batch)

    def predict(self, X: Any) -> AnyArray:
        """Return the class of each row; `None` for an uncovered row if there is no fallback."""
        if is_dask_frame(X):
            has_fallback = self.get_parameters().get("fallback") is not None
            is_numeric = has_fallback and self.classes_.dtype.kind in "biuf"
            dtype = self.classes_.dtype if is_numeric else object
            return cast(AnyArray, predict_dask_frame(self.predict, X, dtype))
        _, batch = self._classify_with_errors(X)
        class_indices = batch.predictions["class_index"]
        if not _has_negative_value(class_indices):
            return self._classes_by_index.take(class_indices)
        self._resolve_row_errors(batch)
        return self._decode_classes(class_indices)

    def _decode_classes(self, class_indices: AnyArray) -> AnyArray:
        classes = self._classes_by_index
        if _has_negative_value(class_indices):
            classes = np.array([*self.model_.manifest.classes, None], dtype=object)
        return classes.take(class_indices)

    def predict_proba(self, X: Any) -> Float64Array:
        """Return the probability of each class, in the order of `classes_`."""
        if is_dask_frame(X):
            probabilities = predict_dask_probabilities(self.predict_proba, X, self.classes_)
            return cast(Float64Array, probabilities)
        _, batch = self._classify_input(X, probabilities=True)
        return np.ascontiguousarray(batch.probabilities[:, self._class_order])

    def explain(self, X: Any, reasons: int = DEFAULT_REASON_COUNT) -> list[PredictionDict]:
        """Return each row's prediction, rule and reasons, as `POST /classify?explain=true` does.

        `reasons` is the maximum number of reasons for a row. With 0 the key is omitted.
        """
        reason_count = validate_reason_count(reasons)
        rows, batch = self._classify_with_errors(X, probabilities=True, novel=True)
        model, formatter = self.model_, self._formatter
        explanations = formatter.format_explanations(model, rows, batch, False, reason_count)
        if row_indices := find_all_missing_rows(batch).tolist():
            priors = format_prior_explanations(model, formatter, len(row_indices), reason_count)
            for row_index, prior in zip(row_indices, priors, strict=True):
                explanations[row_index] = prior
        self._resolve_row_errors(batch)
        return explanations

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. A row without a predicted class counts as an error."""
        if is_dask_frame(X):
            check_is_fitted(self)
            correct_weight, total_weight = count_dask_weights(
                self._count_weights, X, y, sample_weight
            )
        else:
            correct_weight, total_weight = self._count_weights(X, y, sample_weight)
        if not total_weight:
            raise InputError("the data has no row with a positive weight")
        return float(correct_weight / total_weight)

    def _count_weights(self, X: Any, y: Any, sample_weight: Any) -> Float64Array:
        """Return the weight of the correctly classified rows, and that of all rows."""
        predicted = self.predict(X).astype(object)
        values, indices = factorize_column(validate_target(y, len(predicted)), "y")
        if (indices < 0).any():
            raise InputError(f"the class of row {indices.argmin()} is missing")
        classes = self.model_.manifest.classes
        normalized_classes = normalize_spellings(
            FactorizedColumn(values, indices), classes, set(classes)
        )
        is_correct = predicted == np.array(normalized_classes, dtype=object)[indices]
        weights = validate_sample_weight(sample_weight, len(predicted))
        return np.array([(weights * is_correct).sum(), weights.sum()])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file. A file already at `path` is replaced only by a complete one."""
        check_is_fitted(self)
        save_model(self.model_, path)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Name no internal module, so that the pickle stays valid when modules move."""
        reference = f"{type(self).__module__}:{type(self).__qualname__}"
        for name, method in METHODS.items():
            if method.estimator == reference:
                return create_estimator, (name,), self.__getstate__()
        return super().__reduce_ex__(protocol)  # a user's subclass

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state = {name: state[name] for name in state if name not in _DERIVED_ATTRIBUTES}
        if "model_" in state:
            state["model_"] = b"".join(iter_model_bytes(self.model_))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "model_" in state:
            self._set_model(read_model(io.BytesIO(state["model_"])))
        super().__setstate__({name: state[name] for name in state if name != "model_"})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.sparse = True
        return tags


def _has_negative_value(values: AnyArray) -> bool:
    """`argmin` has a fraction of the fixed cost of `min`."""
    return len(values) > 0 and values.item(values.argmin()) < 0


def _make_constant_frame(frame: InputFrame) -> InputFrame:
    """Fill each column with 0 or, to keep its type, with a value from a row of weight 0."""
    constants = [next(iter(factorize_column(column, "").values), 0) for column in frame.columns]
    columns = [np.full(frame.row_count, constant) for constant in constants]
    return replace(frame, columns=columns, matrix=None)


def _argsort_classes(classes: tuple[Scalar, ...]) -> Int64Array | slice:
    """Return the indices that sort `classes` by type and value, or a slice if they are sorted."""
    order = sorted(
        range(len(classes)), key=lambda index: (get_json_type(classes[index]), classes[index])
    )
    return slice(None) if order == sorted(order) else np.array(order)


def _make_class_array(classes: tuple[Scalar, ...]) -> AnyArray:
    typed_array = np.array(classes)
    is_lossless = list(map(repr, typed_array.tolist())) == list(map(repr, classes))
    return typed_array if is_lossless else np.array(classes, dtype=object)


def create_estimator(method: str) -> BaseClassifier:
    """Return an unfitted estimator of `method`, such as "chi", with its default parameters."""
    if method not in METHODS:
        message = f"method must be one of {', '.join(METHODS)}, not {format_value(method)}"
        raise InputError(message, "method")
    return cast(BaseClassifier, resolve_name(METHODS[method].estimator)())


create_estimator.__module__ = "ruleengine"  # the path that pickles of estimators store


def load(path: str | os.PathLike[str]) -> BaseClassifier:
    """Return a fitted estimator for the model file or JSON rule base at `path`."""
    model = load_model(path)
    method = find_method(model.manifest.kind, model.manifest.training_info.get("weights"))
    estimator_class: type[BaseClassifier] = resolve_name(method.estimator)
    return estimator_class.from_model(model)


class RuleClassifier(BaseClassifier):
    """The base of the estimators whose models consist of rules."""

    transfer_report_: TransferReport

    @property
    def n_rules_(self) -> int:
        """The number of rules that can fire."""
        return self.model_.get_size_stats()["rules"]

    def _set_model(self, model: Model) -> Self:
        self.__dict__.pop("transfer_report_", None)
        return super()._set_model(model)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "transfer_report_" in state:
            state["transfer_report_"] = self.transfer_report_.model_dump()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "transfer_report_" in state:
            self.transfer_report_ = TransferReport.model_validate(state["transfer_report_"])

    def transfer(self, X: Any, y: Any, *, progress: ProgressCallback = str) -> Self:
        """Return a copy that is adapted to `X` and `y` of a new domain, with `transfer_report_`."""
        check_is_fitted(self)
        manifest = self.model_.manifest
        frame = check_not_empty(as_frame(X))
        columns = get_feature_columns(frame, manifest)
        classes = validate_target(y, frame.row_count)
        try:
            examples = encode_examples(manifest, columns, classes)
        except ValidationError as error:
            raise InputError.from_validation(error) from None
        with limit_threads(self.n_jobs):
            model, report = transfer_model(list(self.model_.iter_changes()), examples, progress)
        adapted: Self = clone(self)._set_model(model)
        adapted.transfer_report_ = report
        return adapted


def fit_in_parts[Estimator: BaseClassifier](
    estimator: Estimator,
    data: Any,
    target: str,
    *,
    scheduler: Any = None,
    maps: int | None = None,
    fusion: FusionMode = "exact",
    weight_column: str | None = None,
    header: bool = True,
    encoding: str = "utf-8",
    sample_rows: int = DEFAULT_SAMPLE_ROWS,
    estimate: bool = False,
    progress: ProgressCallback = str,
) -> Estimator:
    """Fit `estimator` by MapReduce on data that need not fit in memory, and return it.

    Parameters
    ----------
    data : str, path, list of them, or Dask frame
        Files, directories, glob patterns or URLs, all with the same columns.
    target : str
        The column that holds the classes.
    scheduler : "local", str or distributed.Client, default=None
        A Dask scheduler. By default files use threads, and a frame uses Dask's current client.
    maps : int, default=None
        The number of map tasks, each of which gets an equal range of the rows.
    fusion : {"exact", "average", "max"}, default="exact"
        How the maps' rules are combined. The last two apply only to Chi's grid.
    weight_column : str, default=None
        The column that holds the row weights.
    header : bool, default=True
        Whether CSV and xlsx files have a header row.
    encoding : str, default="utf-8"
        The encoding of text files.
    sample_rows : int
        The size of the sample on which settings are selected.
    estimate, progress
        As for `fit`.
    """
    require_polars_pool("fit_in_parts")
    read_options = LabeledReadOptions(
        target, header, weight_column=weight_column, encoding=encoding
    )
    job_config = JobConfig(scheduler, maps, fusion, sample_rows)
    with limit_threads(estimator.n_jobs):
        model = train_in_chunks(estimator, data, read_options, job_config, estimate, progress).model
    return estimator._set_model(model)
