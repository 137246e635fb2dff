"""The inputs of the drift monitor, and the adaptation of rules after a concept change."""

from collections.abc import Callable
from pkgutil import resolve_name

import numpy as np
from pydantic import ValidationError

from ruleengine.core.features import ContinuousFeature
from ruleengine.core.model import LabeledBatch
from ruleengine.core.registry import find_method
from ruleengine.rules.kernels.segments import find_entries, write_entries
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, FIRST_SUM, compute_probabilities
from ruleengine.rules.model import RuleBase
from ruleengine.rules.online.drift import DriftReference, Observations, make_reference
from ruleengine.rules.online.eviction import sample_entries
from ruleengine.rules.online.state import OnlineState
from ruleengine.rules.rule_set import WINNER_WEIGHTING
from ruleengine.rules.settings import Calibration
from ruleengine.rules.table import is_pinned
from ruleengine.utils.typing import AnyArray, Float64Array, Int32Array, Int64Array

_EPSILON = 1e-300
_SAMPLE_FACTOR = 512  # divided by the class count, to bound the memory of the sample
_PRIOR_EXAMPLES = 2.0  # the example count at which an uncalibrated rule has reliability 0.5
_MAX_RETAINED_SUPPORT = 4.0
_MAX_RETAINED_FRACTION = 0.25
_HELD_OUT_FRACTION = 0.25
_MAX_UNREACHED_FRACTION = 0.2  # of the support, in excess of the expected fraction


def _gather_learned_rules(
    state: OnlineState, entries: Int64Array
) -> tuple[Int64Array, Float64Array, Int32Array]:
    """Return `state.gather_rules(entries)` without the pinned rules."""
    rules, rule_stats, consequents = state.gather_rules(entries)
    is_learned = ~is_pinned(rule_stats)
    return rules[is_learned], rule_stats[is_learned], consequents[is_learned]


def estimate_reference(state: OnlineState) -> DriftReference:
    """Estimate each class's recall from the class sums of a sample of the learned rules."""
    class_count = len(state.manifest.classes)
    entries = sample_entries(state, _SAMPLE_FACTOR // class_count)
    _, rule_stats, consequents = _gather_learned_rules(state, entries)
    if not len(consequents):
        zeros = np.zeros(class_count)
        return make_reference(zeros, zeros, zeros, 0.0, 0.0)
    support = rule_stats[:, EXAMPLE_COUNT]
    class_sums = rule_stats[:, FIRST_SUM:]
    rule_fractions = support / support.sum()
    class_fractions = class_sums / np.maximum(class_sums.sum(axis=1, keepdims=True), _EPSILON)
    rule_indices = np.arange(len(consequents))
    precisions = class_fractions[rule_indices, consequents]
    priors = rule_fractions @ class_fractions
    correct_fractions = np.bincount(consequents, rule_fractions * precisions, class_count)
    # These are also the recalls of predictions that are independent of the true class.
    prediction_mix = np.bincount(consequents, rule_fractions, class_count)
    probabilities = compute_probabilities(rule_stats, support > 0, state.base.index.calibration)
    confidence = float(rule_fractions @ probabilities[rule_indices, consequents])
    # The sums count training examples, so only a part of their gain over chance is reliable.
    if state.base.settings.calibration == Calibration():
        reliability = rule_fractions @ (support / (support + _PRIOR_EXAMPLES))
        repeat_counts = np.maximum(support - 1, 0)  # a rule with one example has no errors
        error_rate = float(repeat_counts @ (1 - precisions) / max(repeat_counts.sum(), 1))
    else:
        error_rate = 1 - confidence
        chance_accuracy = prediction_mix @ priors
        training_gain = max(float(correct_fractions.sum() - chance_accuracy), _EPSILON)
        reliability = np.clip((1 - error_rate - chance_accuracy) / training_gain, 0, 1)
    training_recalls = correct_fractions / np.maximum(priors, _EPSILON)
    recalls = prediction_mix + reliability * (training_recalls - prediction_mix)
    class_weights = np.array(state.manifest.get_class_weights())
    unweighted_priors = priors / np.where(class_weights > 0, class_weights, 1)
    class_mix = unweighted_priors / (unweighted_priors.sum() or 1)
    return make_reference(recalls, class_mix, prediction_mix, max(0.0, error_rate), confidence)


def select_observations(
    state: OnlineState, examples: LabeledBatch, predictions: AnyArray
) -> Observations:
    """Copy the examples that a learned rule classified. A pinned rule's errors are not drift."""
    entries = predictions["entry_index"]
    _, rule_stats, _ = state.gather_rules(entries)
    keep_mask = (entries >= 0) & ~is_pinned(rule_stats) & (examples.weights > 0)
    probabilities = compute_probabilities(
        rule_stats, predictions["covered"].copy(), state.base.index.calibration
    )
    observations = Observations(
        examples.rows,
        examples.class_indices,
        examples.weights,
        predictions["class_index"],
        probabilities.max(axis=1),
    )
    return observations.select_rows(keep_mask)


def remap_rules(state: OnlineState, window: Observations) -> OnlineState:
    """Reduce each learned rule's support, and reset its class distribution from `window`.

    The new distribution is that of the examples for which the rule's consequent was predicted. So
    rules that no later example reaches still follow a permutation of the classes.
    """
    rules, rule_stats, consequents = _gather_learned_rules(state, state.get_active_entries())
    weights = window.weights * np.take(state.manifest.get_class_weights(), window.class_indices)
    # The diagonal preserves a consequent that was never predicted in `window`.
    confusion = np.eye(len(state.manifest.classes)) * max(weights.mean(), _EPSILON)
    np.add.at(confusion, (window.predictions, window.class_indices), weights)
    confusion /= confusion.sum(axis=1, keepdims=True)
    support = rule_stats[:, [EXAMPLE_COUNT]]
    retained_fractions = np.minimum(_MAX_RETAINED_FRACTION, _MAX_RETAINED_SUPPORT / support)
    rule_stats[:, EXAMPLE_COUNT:] *= retained_fractions
    rule_totals = rule_stats[:, FIRST_SUM:].sum(axis=1, keepdims=True)
    rule_stats[:, FIRST_SUM:] = rule_totals * confusion[consequents]
    state = state.reserve_capacity(state.manifest, len(rules))
    write_entries(state.kernel_args, rules, rule_stats, True)
    totals = state.segments.totals[0, FIRST_SUM:]
    # The replay of `window` then sets the priors. No class's total becomes 0 here.
    totals[:] = totals @ confusion * (weights.mean() / max(totals.sum(), _EPSILON))
    return state


def can_regrow(state: OnlineState) -> bool:
    """Return whether the model has range rules, whose boundaries online updates cannot move."""
    has_only_triangles = all(
        feature.is_strong_partition and not feature.reach
        for feature in state.manifest.features
        if isinstance(feature, ContinuousFeature)
    )
    return (
        state.manifest.training_info.get("weights") == WINNER_WEIGHTING
        and has_only_triangles
        and not state.has_exact_boxes
    )


def is_representative(state: OnlineState, window: Observations) -> bool:
    """Return whether `window` covers the rules about as well as their training examples did.

    Rules that are regrown from only some regions would be wrong in the others.
    """
    model = RuleBase(state.to_table())
    support = model.table.rule_stats[:, EXAMPLE_COUNT]
    fractions = support / support.sum()
    is_unreached = np.ones(len(fractions), np.bool_)
    entries = model.classify_rows(window.rows, use_threads=False).predictions["entry_index"]
    is_unreached[entries[entries >= 0]] = False
    expected_fraction = fractions @ (1 - fractions) ** len(entries)
    return bool(fractions @ is_unreached - expected_fraction <= _MAX_UNREACHED_FRACTION)


def regrow_if_improved(state: OnlineState, history: Observations) -> OnlineState:
    """Replace the learned rules if regrown ones are more accurate on the end of `history`."""
    method = find_method(state.manifest.kind, WINNER_WEIGHTING)
    regrow_rules: Callable[[LabeledBatch], RuleBase] = resolve_name(str(method.rule_regrower))
    examples = LabeledBatch(state.manifest, history.rows, history.class_indices, history.weights)
    train_count = round(len(history.class_indices) * (1 - _HELD_OUT_FRACTION))
    rows, y_true, weights, predictions, _ = history.select_rows(slice(train_count, None))
    try:
        candidate = regrow_rules(examples.select_rows(slice(train_count)))
        is_correct = (
            candidate.classify_rows(rows, use_threads=False).predictions["class_index"] == y_true
        )
        gains = is_correct.astype(np.float64) - (predictions == y_true)
        if gains @ (weights * np.take(state.manifest.get_class_weights(), y_true)) <= 0:
            return state
        table = regrow_rules(examples).table
    except ValidationError:  # a feature has reached its limit of groups
        return state
    manifest = state.manifest.copy_with(features=table.manifest.features)
    antecedents = np.ascontiguousarray(table.packed_antecedents)
    state = state.reserve_capacity(manifest, len(antecedents))
    old_rules, old_stats, _ = _gather_learned_rules(state, state.get_active_entries())
    write_entries(state.kernel_args, old_rules, old_stats, False)
    is_unpinned = find_entries(state.kernel_args, antecedents) < 0  # only pinned rules remain
    write_entries(state.kernel_args, antecedents[is_unpinned], table.rule_stats[is_unpinned], True)
    state.monitor.reset_state()
    return state
