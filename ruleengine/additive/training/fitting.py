"""Trains an additive model: main effects, then the choice of interactions, then all together."""

from typing import NamedTuple

import numpy as np

from ruleengine.additive.model import AdditiveModel
from ruleengine.additive.settings import AdditiveSettings
from ruleengine.additive.training.assembly import assemble_state, finalize_state
from ruleengine.additive.training.booster import Booster
from ruleengine.additive.training.calibration import compute_softmax, fit_calibration
from ruleengine.additive.training.components import Component, ComponentFactory
from ruleengine.additive.training.folds import assign_row_groups, count_models, select_boosting_rows
from ruleengine.additive.training.interactions import (
    compute_strength,
    select_interactions,
    select_peak_components,
)
from ruleengine.additive.training.kernels.boosting import FOLD_COUNT
from ruleengine.additive.training.partitions import fit_peaks
from ruleengine.additive.training.refinement import refine_model
from ruleengine.additive.training.schedule import boost_components
from ruleengine.additive.training.statistics import compute_supports
from ruleengine.core.learner import ProgressCallback
from ruleengine.core.manifest import HoldoutSummary, Manifest, TrainingInfo
from ruleengine.metrics.scores import is_imbalanced, score_ranking, summarize_holdout
from ruleengine.model_selection.split import MIN_VALIDATION_ROWS
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.utils.typing import Float64Array

_MAX_PEAKS = 128
_MIN_PEAKS = 8
_PEAKS_PER_ROOT_ROW = 0.7
_MAX_MAIN_EFFECT_ROUNDS = 40
_MAX_ROUNDS = 300
_UNVALIDATED_ROUNDS = 30
_PRIOR_PSEUDO_COUNT = 0.5
_MIN_INTERACTION_STRENGTH = 0.004  # a weaker table costs more time than it adds accuracy


class FitOptions(NamedTuple):
    max_axes: int = 3
    is_chronological: bool = False
    seed: int = 0


def fit_additive_model(
    manifest: Manifest,
    settings: AdditiveSettings,
    dataset: Dataset,
    options: FitOptions,
    progress: ProgressCallback = str,
) -> AdditiveModel:
    """Train on the shuffled `dataset`, with the constraints and class weights of `settings`.

    `settings.learning` gets the held-out scores, and the part of the loss that interactions remove.
    """
    class_weights = np.array(settings.learning["class_weights"])
    class_count = len(class_weights)
    sample = select_boosting_rows(dataset, class_count)
    max_peaks = int(np.clip(_PEAKS_PER_ROOT_ROW * sample.row_count**0.5, _MIN_PEAKS, _MAX_PEAKS))
    features = tuple(
        fit_peaks(feature, values, max_peaks)
        for feature, values in zip(manifest.features, sample.rows.T, strict=True)
    )
    factory = ComponentFactory(features, sample.rows, settings.constraints)
    booster = _create_booster(factory, sample, class_weights, options)
    components = factory.create_main_effects()
    training_info = TrainingInfo(held_out=None)
    scale, intercepts = 1.0, booster.intercepts[:class_count]

    progress("Fitting the main effects")
    if booster.holds_out:
        main_effect_loss = boost_components(booster, components, _MAX_MAIN_EFFECT_ROUNDS)
        components += select_peak_components(factory, booster)
        if options.max_axes > 1:
            progress("Choosing interactions")
            components += select_interactions(factory, booster, components, options.max_axes)
        progress("Fitting all tables")
        loss = boost_components(booster, components, _MAX_ROUNDS)
        scores = booster.get_held_out_scores()
        scale, intercepts = fit_calibration(
            scores, booster.intercepts, booster.held_out_classes, booster.held_out_weights
        )
        scores = scale * (scores - booster.intercepts) + intercepts
        training_info["held_out"] = _summarize_scores(sample, booster, scores, options)
        training_info["interaction_gain"] = 1 - loss / main_effect_loss if main_effect_loss else 0.0
    else:
        boost_components(booster, components, _UNVALIDATED_ROUNDS if class_count > 1 else 0)

    contributions = [
        scale * booster.get_contributions(index)[:, :class_count]
        for index in range(len(components))
    ]
    components, contributions, removed_means = _prune_components(components, contributions)
    settings = settings.copy_with(learning=settings.learning | training_info)
    manifest = manifest.copy_with(features=features)
    state = assemble_state(
        manifest, settings, components, contributions, intercepts + removed_means
    )
    finalize_state(state, compute_supports(state.layout, sample, class_weights))
    model = AdditiveModel.from_state(state)
    if sample.row_count < dataset.row_count:
        progress("Refining on all rows")
        return refine_model(model, dataset)
    return model


def _create_booster(
    factory: ComponentFactory, dataset: Dataset, class_weights: Float64Array, options: FitOptions
) -> Booster:
    class_count = max(len(class_weights), 2)  # the scores of a single class stay 0
    weights = dataset.weights * class_weights[dataset.class_indices]
    weights /= weights.mean()
    class_totals = np.bincount(dataset.class_indices, weights, class_count)
    log_priors = np.log(class_totals + _PRIOR_PSEUDO_COUNT * class_totals.astype(bool) + 1e-6)
    has_several_classes = bool(np.count_nonzero(class_totals) > 1)
    return Booster(
        dataset.class_indices,
        weights,
        assign_row_groups(dataset, options.is_chronological),
        factory.fractions,
        model_count=count_models(dataset.row_count, class_count),
        holds_out=dataset.row_count >= MIN_VALIDATION_ROWS and has_several_classes,
        intercepts=log_priors - log_priors.mean(),
        rng=np.random.default_rng(options.seed),
    )


def _prune_components(
    components: list[Component], contributions: list[Float64Array]
) -> tuple[list[Component], list[Float64Array], Float64Array]:
    """Remove the interactions that are almost constant, and return the sum of their means too."""
    kept_components, kept_contributions = [], []
    removed_means = np.zeros(contributions[0].shape[1])
    for component, values in zip(components, contributions, strict=True):
        means, strength = compute_strength(component, values)
        if len(component.table.axes) == 1 or strength >= _MIN_INTERACTION_STRENGTH:
            kept_components.append(component)
            kept_contributions.append(values)
        else:
            removed_means += means
    return kept_components, kept_contributions, removed_means


def _summarize_scores(
    dataset: Dataset, booster: Booster, scores: Float64Array, options: FitOptions
) -> HoldoutSummary:
    row_indices = booster.held_out_rows
    if options.is_chronological:  # only the latest fold was predicted from earlier rows alone
        is_latest = booster.row_groups[row_indices] % FOLD_COUNT == 0
        row_indices, scores = row_indices[is_latest], scores[is_latest]
    y_true, weights = dataset.class_indices[row_indices], dataset.weights[row_indices]
    accuracy = float(np.average(scores.argmax(axis=1) == y_true, weights=weights))
    if not is_imbalanced(dataset.compute_class_totals(scores.shape[1])):
        return summarize_holdout(y_true, weights, accuracy, coverage=1.0)
    score = score_ranking("average_precision", y_true, compute_softmax(scores), weights)
    return summarize_holdout(y_true, weights, accuracy, 1.0, "average_precision", score)
