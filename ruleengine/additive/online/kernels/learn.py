"""The loop that predicts and learns each example in turn."""

import math
from typing import NamedTuple

import numpy as np

from ruleengine.additive.kernels.layout import (
    COLUMNS_PER_CLASS,
    SUPPORT,
    AxisLayout,
    FiringRules,
    Memberships,
    TableLayout,
    fuzzify_block,
    get_contribution_column,
    list_firing_rules,
)
from ruleengine.additive.kernels.monotone import ClassColumns, project_onto_chains
from ruleengine.additive.online.kernels.class_mix import (
    MIN_PROBABILITY,
    PRIOR_DECAY,
    ClassMix,
    apply_label_offset,
    compute_prior,
    compute_run_strength,
    update_class_mix,
)
from ruleengine.additive.online.kernels.drift import (
    DriftTest,
    adapt_to_drift,
    is_suspicious,
    update_drift_test,
    update_usual_uncertainty,
)
from ruleengine.additive.online.kernels.gradient import (
    INTERCEPT_ENTRY,
    WritableEntries,
    add_supports,
    apply_gradients,
    compute_rate_factor,
    compute_scores,
    compute_softmax,
    decay_accumulators,
    find_max_index,
    get_class_support_column,
    mark_entry,
    mark_range,
    sum_class_supports,
)
from ruleengine.additive.online.kernels.recency import (
    RecencyState,
    Trends,
    correct_scores,
    fold_correction,
    is_recency_active,
    unfold_correction,
    update_recency,
)
from ruleengine.additive.online.kernels.replay import (
    add_run_support,
    get_replay_weight,
    sample_features,
    sample_index,
)
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

UNSEEN_CLASS_SCORE = -60.0  # the intercept of a class without examples; it vanishes in a softmax
MAX_RELATIVE_WEIGHT = 100.0  # of an example to the mean; more would stop all later learning
_MIN_REPLAY_RUN_STRENGTH = 0.5
_SUSPICIOUS_WEIGHT = 0.05


class ClassBuffers(NamedTuple):
    """Scratch vectors of shape (class_count,)."""

    scores: Float64Array
    corrected_scores: Float64Array
    probabilities: Float64Array
    gradients: Float64Array
    prior: Float64Array
    model_probabilities: Float64Array


class LearnArgs(NamedTuple):
    axis_layout: AxisLayout
    table_layout: TableLayout
    chains: AnyArray
    single_tables: AnyArray  # of SINGLE_TABLE_DTYPE
    term_values: Float64Array  # (entry_count,): in a single table, a value that has the term
    table_rates: Float64Array  # (table_count,)
    replay_rates: Float64Array  # (table_count,)
    class_weights: Float64Array  # (class_count,)
    forgetting: float  # 0 for "auto"
    detects_drift: bool
    entries: WritableEntries
    class_mix: ClassMix
    drift_test: DriftTest
    recency: RecencyState
    trends: Trends
    row: Float64Array  # (1, feature_count): the current example or counter-example
    memberships: Memberships
    firing: FiringRules
    buffers: ClassBuffers
    moving_classes: AnyArray
    chain_scratch: Float64Array


@inline
def _score_row(args: LearnArgs) -> None:
    fuzzify_block(args.axis_layout, args.row, 0, 1, args.memberships)
    list_firing_rules(args.table_layout, args.memberships, 0, args.firing)
    compute_scores(args.entries.values, args.firing, args.buffers.scores)


@inline
def _enforce_constraints(args: LearnArgs) -> None:
    columns = ClassColumns(
        get_contribution_column(0), COLUMNS_PER_CLASS, len(args.class_weights), 0
    )
    project_onto_chains(args.entries.values, columns, args.chains, args.chain_scratch)


@inline
def _suppress_unseen_classes(args: LearnArgs) -> bool:
    """Lower the intercept of each class that is new in the manifest, and return if there is one."""
    intercept = args.entries.values[INTERCEPT_ENTRY]
    has_new_class = False
    for class_index in range(len(args.class_weights)):
        column = get_contribution_column(class_index)
        if not intercept[get_class_support_column(class_index)] and not intercept[column]:
            intercept[column] = UNSEEN_CLASS_SCORE
            mark_entry(args.entries, INTERCEPT_ENTRY)
            has_new_class = True
    return has_new_class


@inline
def _activate_class(args: LearnArgs, new_class: int) -> None:
    """Give a class the intercept that suits its first example."""
    intercept = args.entries.values[INTERCEPT_ENTRY]
    total, seen_count = 0.0, 0
    for class_index in range(len(args.class_weights)):
        if intercept[get_class_support_column(class_index)]:
            total += intercept[get_contribution_column(class_index)]
            seen_count += 1
    new_value = total / max(seen_count, 1) - math.log1p(intercept[SUPPORT])
    args.buffers.scores[new_class] += new_value - intercept[get_contribution_column(new_class)]
    intercept[get_contribution_column(new_class)] = new_value


@inline
def _scale_weight(args: LearnArgs, row_weight: float, class_index: int) -> tuple[float, float]:
    """Return the example's weight in the class supports, and its ratio to the mean weight."""
    values, class_weight = args.entries.values, args.class_weights[class_index]
    total_weight = sum_class_supports(values[INTERCEPT_ENTRY])
    example_count = values[INTERCEPT_ENTRY, SUPPORT]
    weight = row_weight * class_weight
    if not weight:
        return 0.0, 0.0
    if total_weight and example_count:
        max_ratio = MAX_RELATIVE_WEIGHT * max(class_weight, 1.0)
        weight = min(weight, max_ratio * total_weight / example_count)
    return weight, weight / (total_weight + weight) * (example_count + 1.0)


@inline
def _replay_counter_example(args: LearnArgs, true_class: int, weight: float) -> None:
    """Contrast the current example with a generated one of another class."""
    values, buffers, gradients = args.entries.values, args.buffers, args.buffers.gradients
    seed = int(values[INTERCEPT_ENTRY, SUPPORT]) << 28  # plus an entry index for each draw
    other_class = sample_index(buffers.prior, true_class, seed)
    if other_class < 0 or not (
        get_replay_weight(values, true_class) or get_replay_weight(values, other_class)
    ):
        return
    # Half of these examples have `true_class`, whatever its prior.
    true_prior = max(buffers.prior[true_class], MIN_PROBABILITY)
    offset = math.log(max(1.0 - true_prior, MIN_PROBABILITY) / true_prior)
    for target_class in (true_class, other_class):
        if target_class == other_class:
            sample_features(
                values, args.single_tables, args.term_values, other_class, seed, args.row[0]
            )
            weight *= args.class_weights[other_class] / args.class_weights[true_class]
        _score_row(args)
        buffers.scores[true_class] += offset
        compute_softmax(buffers.scores, buffers.probabilities)
        for class_index in range(len(buffers.scores)):
            residual = (class_index == target_class) - buffers.probabilities[class_index]
            gradients[class_index] = weight * get_replay_weight(values, class_index) * residual
        apply_gradients(
            args.entries, args.firing, args.replay_rates, 1.0, gradients, args.moving_classes
        )


@inline
def _learn_example(
    args: LearnArgs, true_class: int, weight: float, relative_weight: float, trusts_order: bool
) -> None:
    """Learn the example that `_score_row` has scored."""
    values = args.entries.values
    scores, scratch, probabilities, gradients, prior, model_probabilities = args.buffers
    compute_prior(args.class_mix, prior)
    compute_softmax(scores, model_probabilities)
    uncertainty = 1.0 - model_probabilities[find_max_index(model_probabilities)]
    if args.forgetting:
        run_strength, probabilities = 0.0, model_probabilities
        decay_accumulators(values, args.firing, len(scores), args.forgetting)
    else:  # what the order of the labels explains is not attributed to the features
        run_strength = compute_run_strength(args.class_mix, prior)
        apply_label_offset(
            args.class_mix, prior, true_class, model_probabilities, probabilities, scratch
        )
    likeliest_class = find_max_index(probabilities)
    excess_error = probabilities[likeliest_class] - (likeliest_class == true_class)
    update_usual_uncertainty(
        args.drift_test, values[INTERCEPT_ENTRY], uncertainty, min(relative_weight, 1.0)
    )
    has_drift = args.detects_drift and update_drift_test(
        args.drift_test, values[INTERCEPT_ENTRY], scores, prior, true_class, excess_error,
        uncertainty, min(relative_weight, 1.0), trusts_order,
    )  # fmt: skip

    step_weight = relative_weight
    if args.detects_drift and not trusts_order and is_suspicious(args.drift_test):
        step_weight *= _SUSPICIOUS_WEIGHT
    for class_index in range(len(scores)):
        residual = (class_index == true_class) - probabilities[class_index]
        gradients[class_index] = step_weight * residual
    rate_factor = compute_rate_factor(values[INTERCEPT_ENTRY], prior)
    apply_gradients(
        args.entries, args.firing, args.table_rates, rate_factor, gradients, args.moving_classes
    )
    add_supports(args.entries, args.firing, true_class, weight)
    add_run_support(values, true_class, run_strength * weight)
    prior_count = max(1.0 - run_strength, get_replay_weight(values, true_class))
    update_class_mix(
        args.class_mix, prior, true_class, PRIOR_DECAY * (1.0 - run_strength), prior_count
    )
    if run_strength > _MIN_REPLAY_RUN_STRENGTH:
        _replay_counter_example(args, true_class, run_strength * relative_weight)
    if has_drift:
        adapt_to_drift(args.drift_test, values, args.class_mix.components[:, 0], scores)
        mark_range(args.entries, 0, len(values))


@kernel
def pack_learn_args(args: LearnArgs) -> KernelArgs[LearnArgs]:
    """Pack `args` without copying its arrays. `LearnArgs` gives their shapes."""
    return KernelArgs(args)


@kernel
def learn_rows(
    packed_args: KernelArgs[LearnArgs],
    rows: Float64Array,
    class_indices: Int64Array,
    row_weights: Float64Array,
    uses_recency: bool,
) -> tuple[Int64Array, Int64Array]:
    """Return the class predicted for each row before learning it, and the entries written."""
    args = packed_args.items
    entries, buffers, recency, trends = args.entries, args.buffers, args.recency, args.trends
    if rows.shape[1] != args.row.shape[1] or np.any(class_indices >= len(buffers.scores)):
        raise ValueError("the examples are not encoded for the model's manifest")
    predictions = np.empty(len(rows), np.int64)
    for chain in args.chains:
        mark_range(entries, chain["start"], chain["end"])
    if is_recency_active(recency):
        unfold_correction(recency, trends, entries)
    if not uses_recency:
        recency.status[0]["advantage"] = 0.0
    trusts_order = uses_recency or args.forgetting > 0.0
    is_modified = _suppress_unseen_classes(args)

    for row_index in range(len(rows) + 1):
        if is_modified:
            _enforce_constraints(args)
        if row_index == len(rows):
            break
        for feature_index in range(rows.shape[1]):
            args.row[0, feature_index] = rows[row_index, feature_index]
        _score_row(args)
        if uses_recency:
            correct_scores(recency, trends, args.firing, buffers.scores, buffers.corrected_scores)
        is_active = is_recency_active(recency)
        predictions[row_index] = find_max_index(
            buffers.corrected_scores if is_active else buffers.scores
        )

        true_class = class_indices[row_index]
        weight, relative_weight = _scale_weight(args, row_weights[row_index], true_class)
        is_modified = weight > 0.0
        if is_modified:
            if uses_recency:
                update_recency(
                    recency, trends, buffers.scores, buffers.corrected_scores, true_class,
                    relative_weight,
                )  # fmt: skip
            if not entries.values[INTERCEPT_ENTRY, get_class_support_column(true_class)]:
                _activate_class(args, true_class)
            _learn_example(args, true_class, weight, relative_weight, trusts_order)

    if is_recency_active(recency):
        fold_correction(recency, trends, entries)
    dirty_entries = entries.dirty_entries[: entries.dirty_count[0]].copy()
    entries.dirty_count[0] = 0
    for entry in dirty_entries:
        entries.is_dirty[entry] = False
    return predictions, dirty_entries
