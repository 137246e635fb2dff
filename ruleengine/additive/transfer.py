"""The strategies that adapt an additive model to a target dataset, collected in `ADAPTER`."""

from typing import cast

import numpy as np

from ruleengine.additive.entries import CLASS_SUPPORT_COLUMNS, CONTRIBUTION_COLUMNS
from ruleengine.additive.kernels.layout import SUPPORT
from ruleengine.additive.model import AdditiveModel
from ruleengine.additive.settings import MAX_AXES, AdditiveSettings
from ruleengine.additive.training.assembly import finalize_state
from ruleengine.additive.training.calibration import fit_calibration
from ruleengine.additive.training.fitting import FitOptions, fit_additive_model
from ruleengine.additive.training.refinement import refine_model
from ruleengine.additive.training.statistics import compute_supports
from ruleengine.core.model import LabeledBatch
from ruleengine.model_selection.split import shuffle_dataset
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.rules.training.transfer import refit_features
from ruleengine.transfer.selection import (
    AdaptationStrategy,
    LevelFrequencies,
    ModelBuilder,
    TransferAdapter,
)
from ruleengine.utils.typing import Float64Array


def _to_dataset(target: LabeledBatch) -> Dataset:
    row_count = len(target.rows)
    counts, row_indices = np.ones(row_count), np.arange(row_count)
    return Dataset(target.rows, target.class_indices, target.weights, counts, row_indices)


def _get_supports(model: AdditiveModel) -> Float64Array:
    values = model.state.values
    return np.column_stack([values[:, SUPPORT], values[:, CLASS_SUPPORT_COLUMNS]])


def _recalibrate(build_source: ModelBuilder, target: LabeledBatch) -> AdditiveModel:
    """Fit the intercepts and a common scale of the tables, as for a new mix of classes."""
    model = cast(AdditiveModel, build_source(target.manifest))
    batch = model.classify_rows(target.rows, probabilities=True, use_threads=False)
    scores = np.log(np.maximum(batch.probabilities, np.finfo(float).tiny))
    class_weights = np.array(target.manifest.get_class_weights())
    weights = target.weights * class_weights[target.class_indices]
    contributions = model.state.values[:, CONTRIBUTION_COLUMNS]
    scale, intercepts = fit_calibration(
        scores, contributions[0], target.class_indices, weights / (weights.mean() or 1.0)
    )
    contributions *= scale
    contributions[0] = intercepts
    target_supports = compute_supports(model.state.layout, _to_dataset(target), class_weights)
    finalize_state(model.state, _get_supports(model) + target_supports)
    return model


def _refine_tables(build_source: ModelBuilder, target: LabeledBatch) -> AdditiveModel:
    calibrated_model = _recalibrate(build_source, target)
    model = refine_model(calibrated_model, _to_dataset(target))
    finalize_state(model.state, _get_supports(calibrated_model))
    return model


def retrain_model(_build_source: ModelBuilder, target: LabeledBatch) -> AdditiveModel:
    """Train a new model on `target`, with the source model's parameters and features."""
    settings = AdditiveSettings.from_manifest(target.manifest)
    learning = settings.learning | {"class_weights": target.manifest.get_class_weights()}
    max_axes = cast(int, settings.parameters.get("max_conditions", MAX_AXES))
    return fit_additive_model(
        target.manifest.copy_with(features=tuple(refit_features(target))),
        settings.copy_with(learning=learning),
        shuffle_dataset(_to_dataset(target)),
        FitOptions(max_axes),
    )


def _get_class_totals(model: AdditiveModel) -> Float64Array:
    return model.state.values[0, CLASS_SUPPORT_COLUMNS]


def _can_retrain(source: AdditiveModel, target: LabeledBatch) -> bool:
    """Return whether the target has every class of the source."""
    return bool(np.isin(np.flatnonzero(_get_class_totals(source)), target.class_indices).all())


def _get_level_frequencies(model: AdditiveModel) -> LevelFrequencies:
    """Return the supports of each feature's terms, followed by those of the classes."""
    state = model.state
    levels = [
        state.values[state.layout.get_entry_range(table_index), SUPPORT]
        for table_index, table in enumerate(state.settings.tables)
        if len(table.axes) == 1
    ]
    return [*levels, _get_class_totals(model)]


ADAPTER = TransferAdapter(
    _get_class_totals,
    _get_level_frequencies,
    (
        AdaptationStrategy("recalibrated the scores", _recalibrate),
        AdaptationStrategy("refined the tables on the rows", _refine_tables),
    ),
    AdaptationStrategy("trained anew", retrain_model),
    _can_retrain,
    retrain_advantage=-0.02,  # unlike that of a rule base, this retraining ignores the source
)
