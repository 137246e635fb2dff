"""Selection of a transfer plan: feature shifts, then a strategy to learn from the target rows.

Each step is included only if it improves the accuracy on the target rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any, NamedTuple, cast

import numpy as np

from ruleengine.core.changes import Change
from ruleengine.core.imputation import Imputer
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import LabeledBatch, Model
from ruleengine.core.persistence import build_model
from ruleengine.core.registry import KINDS
from ruleengine.transfer.shift import FeatureShifts, apply_shifts, find_candidate_shifts
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import BoolArray, Float64Array

FOLD_COUNT = 4
# The gain that a step requires, in standard errors. Without a detected shift, a gain is unlikely.
_MARGIN_WITH_SHIFT = 0.5
_MARGIN_WITHOUT_SHIFT = 1.5
_DECISIVE_MARGIN = 3.0
_RETRAIN_MARGIN = -1.0  # for retraining, if a shift is detected but applying it does not help

# For each level of the rule graph, the frequency of each label, pooled over the level's nodes.
type LevelFrequencies = list[Float64Array]
type ModelBuilder = Callable[[Manifest], Model]  # copies the source's rules under a manifest


class AdaptationStrategy(NamedTuple):
    """A method of learning from the target rows."""

    name: str
    # The batch's manifest has the shifted labels.
    fit: Callable[[ModelBuilder, LabeledBatch], Model]
    upweight_target: bool = False  # raises the target's total weight to that of the source


class TransferAdapter(NamedTuple):
    """The kind-specific operations of a transfer. The functions take a model of that kind."""

    get_class_totals: Callable[[Any], Float64Array]  # the training weight of each class
    get_level_frequencies: Callable[[Any], LevelFrequencies]
    strategies: tuple[AdaptationStrategy, ...]  # the most conservative first
    retrain_strategy: AdaptationStrategy | None = None  # discards the source's labels and rules
    can_retrain: Callable[[Any, LabeledBatch], bool] = lambda source, target: False
    # The accuracy by which another plan must beat retraining. The default is positive because the
    # best of many plans has an optimistic score.
    retrain_advantage: float = 0.05


class TransferPlan(NamedTuple):
    shifts: FeatureShifts
    strategy: AdaptationStrategy | None


def get_transfer_adapter(manifest: Manifest) -> TransferAdapter:
    adapter_path = KINDS[manifest.kind].transfer_adapter
    if adapter_path is None:
        raise InputError(f"a {manifest.kind} model has no fuzzy labels to shift; retrain it")
    return cast(TransferAdapter, resolve_name(adapter_path))


def select_model_columns(model: Model, examples: LabeledBatch) -> Float64Array:
    """Return the rows for `model`, which may use only some of the columns if it was retrained."""
    column_mask = np.isin(examples.manifest.feature_names, model.manifest.feature_names)
    return examples.rows.compress(column_mask, axis=1)


def compute_correct_mask(model: Model, examples: LabeledBatch) -> BoolArray:
    """Return whether `model` classifies each example correctly."""
    batch = model.classify_rows(select_model_columns(model, examples), use_threads=False)
    return np.asarray(batch.predictions["class_index"] == examples.class_indices)


def compute_out_of_fold_mask(
    fit_model: Callable[[LabeledBatch], Model], target: LabeledBatch
) -> BoolArray:
    """Return whether each row is classified correctly by a model fitted on the other folds."""
    fold_indices = target.class_indices.argsort(kind="stable").argsort() % FOLD_COUNT  # stratified
    is_correct = np.empty(len(fold_indices), np.bool_)
    for fold_index in range(FOLD_COUNT):
        is_held_out = fold_indices == fold_index
        model = fit_model(target.select_rows(np.flatnonzero(~is_held_out)))
        held_out_batch = target.select_rows(np.flatnonzero(is_held_out))
        is_correct[is_held_out] = compute_correct_mask(model, held_out_batch)
    return is_correct


def select_if_significant[Option](
    baseline_mask: BoolArray,
    candidates: Sequence[tuple[Option, BoolArray]],
    weights: Float64Array,
    margin: float,
) -> tuple[Option, BoolArray] | None:
    """Return the most accurate candidate that gains over `margin` standard errors, or `None`.

    `baseline_mask` and the mask of each candidate mark the correctly classified rows.
    """

    def is_significant(is_correct: BoolArray) -> bool:
        gains = weights * (is_correct.astype(np.int8) - baseline_mask)
        return bool(gains.sum() > margin * np.sqrt(gains @ gains))

    significant = [candidate for candidate in candidates if is_significant(candidate[1])]
    return max(significant, key=lambda candidate: weights @ candidate[1], default=None)


class SourceModel:
    """The model to transfer. It retains `changes`, from which it builds independent copies."""

    def __init__(self, changes: Sequence[Change]) -> None:
        self._changes = changes
        self.model = build_model(changes)
        self.manifest = self.model.manifest
        self.adapter = get_transfer_adapter(self.manifest)
        class_weights = np.array(self.manifest.get_class_weights())
        class_totals = self.adapter.get_class_totals(self.model)
        self._class_counts = class_totals / np.where(class_weights, class_weights, 1.0)

    def build_with_manifest(self, manifest: Manifest) -> Model:
        return build_model([replace(self._changes[0], manifest=manifest), *self._changes[1:]])

    def apply_plan(self, plan: TransferPlan, target: LabeledBatch) -> Model:
        if plan.strategy is not None:
            manifest = apply_shifts(target.manifest, plan.shifts)
            return self._fit_strategy(plan.strategy, target._replace(manifest=manifest))
        if plan.shifts:
            return self.build_with_manifest(apply_shifts(self.manifest, plan.shifts))
        return self.model

    def _fit_strategy(self, strategy: AdaptationStrategy, target: LabeledBatch) -> Model:
        weight_factor = 1.0
        if strategy.upweight_target:
            weight_factor = max(1.0, self._class_counts.sum() / target.weights.sum())
        target = Imputer(target.manifest).transform_examples(target)
        target = target._replace(weights=target.weights * weight_factor)
        return strategy.fit(self.build_with_manifest, target)

    def select_plan(self, target: LabeledBatch) -> TransferPlan:
        class_weights = target.manifest.get_class_weights()
        weights = target.weights * np.take(class_weights, target.class_indices)
        source_mask = compute_correct_mask(self.model, target)
        shift_results = []
        for candidate in find_candidate_shifts(self.manifest, self._class_counts, target):
            shifted_model = self.apply_plan(TransferPlan(candidate, None), target)
            shift_results.append((candidate, compute_correct_mask(shifted_model, target)))
        margin = _MARGIN_WITH_SHIFT if shift_results else _MARGIN_WITHOUT_SHIFT

        # A shift may help only after learning, so each strategy is tried with and without it.
        initial_shifts: list[FeatureShifts] = []
        if not select_if_significant(source_mask, shift_results, weights, _DECISIVE_MARGIN):
            initial_shifts.append({})
        if shift_results:
            initial_shifts.append(max(shift_results, key=lambda result: weights @ result[1])[0])
        best_shift = select_if_significant(source_mask, shift_results, weights, margin)
        selected_shifts, baseline_mask = best_shift or ({}, source_mask)
        plan_results = [
            self._evaluate_plan(TransferPlan(shifts, strategy), target)
            for shifts in initial_shifts
            for strategy in self.adapter.strategies
        ]
        best = select_if_significant(baseline_mask, plan_results, weights, margin)

        if self.adapter.can_retrain(self.model, target):
            retrain_plan = TransferPlan(selected_shifts, self.adapter.retrain_strategy)
            retrain_result = self._evaluate_plan(retrain_plan, target)
            if shift_results and not selected_shifts:
                margin = _RETRAIN_MARGIN
            if select_if_significant(baseline_mask, [retrain_result], weights, margin):
                if not best:
                    return retrain_plan
                gains = best[1].astype(np.float64) - retrain_result[1]
                if np.average(gains, 0, weights) < self.adapter.retrain_advantage:
                    return retrain_plan
        return best[0] if best else TransferPlan(selected_shifts, None)

    def _evaluate_plan(
        self, plan: TransferPlan, target: LabeledBatch
    ) -> tuple[TransferPlan, BoolArray]:
        return plan, compute_out_of_fold_mask(partial(self.apply_plan, plan), target)
