"""Trains a complex fuzzy model: fits the labels, then generates a rule from each row."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ruleengine.complex.layout import (
    KIND,
    ComplexSettings,
    PhaseSettings,
    build_complex_layout,
    compute_phase_inputs,
    fit_fuzzy_c_means,
    get_value_range,
)
from ruleengine.complex.model import ComplexModel
from ruleengine.complex.parameters import ComplexParameters
from ruleengine.core.features import ContinuousFeature, Feature, make_strong_partition
from ruleengine.core.learner import Learner, ProgressCallback
from ruleengine.core.manifest import HoldoutSummary, Manifest
from ruleengine.core.model import LabeledBatch, Model
from ruleengine.metrics.scores import summarize_holdout
from ruleengine.model_selection.split import shuffle_dataset, split_dataset
from ruleengine.preprocessing.dataset import Dataset, prepare_training_data, subsample_stratified
from ruleengine.preprocessing.partitions import make_label_names
from ruleengine.preprocessing.schema_inference import ColumnOptions
from ruleengine.utils.typing import Float64Array

_MIN_VALIDATION_ROWS = 30
_MAX_HOLDOUT_ROWS = 2000


def _fit_amplitude_labels(
    feature: Feature, values: Float64Array, counts: Float64Array, max_labels: int
) -> tuple[Feature, PhaseSettings | None]:
    """Return the feature with its labels, and its phase settings with a placeholder center."""
    if not isinstance(feature, ContinuousFeature):
        return feature, None
    value_range = get_value_range(feature)
    amplitudes = (values - feature.low) / value_range
    raw_peaks = feature.low + fit_fuzzy_c_means(amplitudes, counts, max_labels) * value_range
    peaks = np.unique(raw_peaks.clip(feature.low, feature.high)).tolist()
    labels = make_strong_partition(make_label_names(len(peaks)), peaks)
    is_known = ~np.isnan(values)
    mean = float(amplitudes[is_known] @ counts[is_known] / (counts[is_known].sum() or 1))
    return feature.with_labels(labels), PhaseSettings(mean=min(mean, 1.0), centres=(0.0,))


def _fit_phase_labels(
    phase: PhaseSettings | None, phase_inputs: Float64Array, counts: Float64Array, max_labels: int
) -> PhaseSettings | None:
    if phase is None:
        return None
    centers = fit_fuzzy_c_means(phase_inputs, counts, max_labels)
    return phase.copy_with(centres=centers.clip(0, 2).tolist())


def fit_labels(
    base_features: Sequence[Feature], dataset: Dataset, max_labels: int
) -> tuple[tuple[Feature, ...], tuple[PhaseSettings | None, ...]]:
    """Return the features with their amplitude labels, and the phase settings of each feature."""
    amplitude_results = [
        _fit_amplitude_labels(feature, values, dataset.counts, max_labels)
        for feature, values in zip(base_features, dataset.rows.T, strict=True)
    ]
    features, initial_phases = zip(*amplitude_results, strict=True)
    layout = build_complex_layout(features, ComplexSettings(phases=initial_phases))
    phase_inputs = compute_phase_inputs(layout, dataset.rows)
    phases = tuple(
        _fit_phase_labels(phase, values, dataset.counts, max_labels)
        for phase, values in zip(initial_phases, phase_inputs.T, strict=True)
    )
    return features, phases


def create_empty_model(
    base_manifest: Manifest, dataset: Dataset, max_labels: int, settings: ComplexSettings
) -> ComplexModel:
    """Return a model with labels fitted on `dataset`, and no rules."""
    features, phases = fit_labels(base_manifest.features, dataset, max_labels)
    settings_json = settings.copy_with(phases=phases).model_dump(mode="json")
    manifest = base_manifest.copy_with(kind=KIND, features=features, settings=settings_json)
    return ComplexModel(manifest)


def train_on_dataset(model: ComplexModel, dataset: Dataset) -> ComplexModel:
    examples = LabeledBatch(model.manifest, dataset.rows, dataset.class_indices, dataset.weights)
    return model.add_examples(examples)


def evaluate_holdout(
    base_manifest: Manifest, dataset: Dataset, max_labels: int, settings: ComplexSettings
) -> HoldoutSummary | None:
    """Return the scores on held-out rows, or `None` if there are too few rows or classes."""
    if dataset.row_count < _MIN_VALIDATION_ROWS or len(base_manifest.classes) < 2:
        return None
    fold_results = []
    for train, holdout in split_dataset(shuffle_dataset(dataset), is_chronological=False):
        if train.row_count and holdout.row_count:
            model = create_empty_model(base_manifest, train, max_labels, settings)
            train_on_dataset(model, train)
            holdout = subsample_stratified(holdout, _MAX_HOLDOUT_ROWS)
            predictions = model.classify_rows(holdout.rows).predictions
            fold_results.append(
                (holdout.class_indices, holdout.weights, predictions["class_index"])
            )
    if not fold_results:
        return None
    y_true, weights, y_pred = map(np.concatenate, zip(*fold_results, strict=True))
    accuracy = float(np.average(y_true == y_pred, weights=weights))
    return summarize_holdout(y_true, weights, accuracy, coverage=1.0)


class ComplexLearner(Learner):
    """Trains a `ComplexModel`. `ComplexFuzzyClassifier` documents the parameters."""

    def __init__(
        self,
        labels: int | Literal["auto"] = "auto",
        *,
        breadth: float = 1.0,
        max_rules: int | None = None,
        categorical: Sequence[str | int] | None = None,
        exclude: Sequence[str | int] | None = None,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.labels = labels
        self.breadth = breadth
        self.max_rules = max_rules
        self.categorical = categorical
        self.exclude = exclude
        self.class_weight = class_weight
        self.n_jobs = n_jobs

    def fit_model(
        self, X: Any, y: Any, weights: Any, estimate: bool, progress: ProgressCallback
    ) -> Model:
        params = ComplexParameters.validate_parameters(self.get_parameters())
        base_manifest, dataset, class_weights, unused_reasons = prepare_training_data(
            X,
            y,
            weights,
            params.class_weight,
            ColumnOptions(params.categorical, params.exclude),
            drop_columns=True,
        )
        max_labels = params.get_label_count()
        settings = params.to_settings(unused_reasons, class_weights.tolist())
        if estimate:
            progress("Trying on held-out rows")
            summary = evaluate_holdout(base_manifest, dataset, max_labels, settings)
            settings = settings.copy_with(learning=settings.learning | {"held_out": summary})
        progress("Learning the rules")
        model = create_empty_model(base_manifest, dataset, max_labels, settings)
        return train_on_dataset(model, dataset)
