"""Online learning: computes how each labeled example changes the rules and their statistics."""

from typing import NamedTuple

import numpy as np

from ruleengine.core.predictions import NO_CLASS, PredictionBatch
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.rules.kernels.cost import MINIMUM
from ruleengine.rules.kernels.decay import (
    ADAPTIVE_RATE,
    decay_sums,
    extend_run,
    record_recent_class,
    update_decay_rate,
)
from ruleengine.rules.kernels.layout import (
    END,
    FIRST_TERM,
    MISSING,
    PEAK,
    START,
    AntecedentLayout,
    compute_membership,
    find_category_term,
    find_lower_knot,
    get_term,
)
from ruleengine.rules.kernels.membership import (
    BELL_EXPONENT,
    compute_firing_strength,
    compute_term_degree,
)
from ruleengine.rules.kernels.predict import PredictArgs, predict_rows
from ruleengine.rules.kernels.predict_online import (
    DISTANCE_OFFSET,
    InferenceConfig,
    insert_neighbor,
    merge_delta_prediction,
)
from ruleengine.rules.kernels.search import SearchTree
from ruleengine.rules.kernels.segments import (
    ACTIVE_COUNT,
    BASE_ACTIVE_COUNT,
    DELTA_SIZE,
    NO_ENTRY,
    OnlineWorkspace,
    SegmentArgs,
    Segments,
    WriteBuffer,
    close_entry,
    copy_rule,
    find_entry,
    flush_writes,
    open_entry,
    resolve_entry,
)
from ruleengine.rules.kernels.statistics import (
    EXAMPLE_COUNT,
    FIRST_SUM,
    LOG2_SCALE,
    add_to_class_sum,
    compute_total_sum,
)
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

# Weightings: which rules an example counts toward. See docs/methods-online.md.
OWN_CELL, ALL_EXAMPLES, WINNER, NEIGHBORS = range(4)

_INHERITED_EXAMPLE_COUNT = 2.0  # the weight, in examples, of a new rule's inherited class fractions
_NEW_CLASS_THRESHOLD = 8  # up to this many examples, a class is new and its rules inherit nothing
_MIN_NEW_RULE_DISTANCE = 1.5  # bits; an error nearer than this to a rule creates no new rule
_RULE_COUNT_THRESHOLD = 4096  # below this, an isolated example creates a rule even without an error
_INHERITANCE_DECAY = 0.25  # inherited sums are scaled by 2^(-_INHERITANCE_DECAY * distance in bits)
_MAX_PSEUDO_COUNT = 20.0
_EXAMPLES_PER_PSEUDO_COUNT = 25.0
_MIN_POSITIVE_DEGREE = 1e-300


class UpdateConfig(NamedTuple):
    weighting: int
    decay_rate: float  # or ADAPTIVE_RATE
    neighbor_count: int
    feature_indices: Int64Array  # (feature_count,): every feature
    run_state: Float64Array  # (2,), for `extend_run`; used only if `decay_rate` is 0


class TrainingExample(NamedTuple):
    rows: Float64Array  # (row_count, feature_count); the example is the row `row_index`
    row_index: int
    class_index: int
    weight: float


@inline
def _find_best_term(layout: AntecedentLayout, field: AnyArray, value: float) -> int:
    """Return the term of highest degree, or the nearest label if none matches. Ties go lower."""
    knots = layout.knots
    start, knot_count = int(field["start"]), int(field["count"])
    if np.isnan(value):
        return MISSING
    if not field["is_continuous"]:
        return find_category_term(layout, field, value)
    end = start + knot_count
    best_knot = find_lower_knot(knots, start, knot_count, value)
    if best_knot + 1 < end and value - knots[best_knot, PEAK] > knots[best_knot + 1, PEAK] - value:
        best_knot += 1
    # In a strong partition, the nearest peak has the highest degree.
    if not field["is_strong_partition"]:
        for knot_index in range(end - 1, start - 1, -1):
            min_degree = max(compute_membership(knots, best_knot, value), _MIN_POSITIVE_DEGREE)
            if compute_membership(knots, knot_index, value) >= min_degree:
                best_knot = knot_index
    return FIRST_TERM + best_knot - start


@inline
def _is_unlisted_category(layout: AntecedentLayout, field: AnyArray, term: int) -> bool:
    """Return whether `term` is a category in no group, such as one unseen in training."""
    if field["is_continuous"] or term < FIRST_TERM + 2:  # a two-valued feature has no groups
        return False
    for group_index in range(field["first_group"], field["first_group"] + field["group_count"]):
        start, end = layout.groups[group_index, START], layout.groups[group_index, END]
        for member_index in range(start, end):
            if layout.group_members[member_index] == term:
                return False
    return True


@inline
def _fill_antecedent(
    layout: AntecedentLayout, antecedents: Int64Array, row: Float64Array, is_repair: bool
) -> None:
    """Write the best terms of `row` to `antecedents[0]`; with `is_repair`, only where it fails.

    An unlisted category always becomes a condition, or the rule would overlap trained rules.
    """
    for feature_index, field in enumerate(layout.fields):
        value = row[feature_index]
        term = _find_best_term(layout, field, value)
        if (
            not is_repair
            or compute_term_degree(layout, field, get_term(antecedents, 0, field), value) == 0.0
            or _is_unlisted_category(layout, field, term)
        ):
            antecedents[0, field["word"]] &= ~(field["mask"] << field["shift"])
            antecedents[0, field["word"]] |= term << field["shift"]


@inline
def _is_pinned(rule_stats: Float64Array, rule_index: int) -> bool:
    """Return whether a rule is pinned. A new rule also has no examples, but its scale is -inf."""
    return bool(
        rule_stats[rule_index, EXAMPLE_COUNT] == 0.0
        and rule_stats[rule_index, LOG2_SCALE] > -np.inf
    )


@inline
def _compute_example_strength(
    tree: SearchTree,
    rule_index: int,
    inference_config: InferenceConfig,
    update_config: UpdateConfig,
    example: TrainingExample,
) -> tuple[float, int]:
    return compute_firing_strength(
        tree.layout,
        update_config.feature_indices,
        tree.rules,
        rule_index,
        example.rows,
        example.row_index,
        inference_config.cost_mode == MINIMUM,
    )


@inline
def _add_winner_to_neighbors(
    segments: Segments,
    workspace: OnlineWorkspace,
    inference_config: InferenceConfig,
    update_config: UpdateConfig,
    example: TrainingExample,
    winner_entry: int,
    neighbor_count: int,
) -> int:
    """Add the winning rule to the neighbors if it is absent, and return their number.

    The base's index returns only its winner, which therefore represents all rules of the base.
    """
    for neighbor_index in range(neighbor_count):
        if workspace.neighbors[neighbor_index] == winner_entry:
            return neighbor_count
    segment, rule_index = resolve_entry(segments, winner_entry)
    strength, log2_scale = _compute_example_strength(
        segment.search_tree, rule_index, inference_config, update_config, example
    )
    distance = -np.log2(strength) - log2_scale if strength > 0.0 else 2.0 * BELL_EXPONENT
    return insert_neighbor(workspace, neighbor_count, neighbor_count + 1, winner_entry, distance)


@inline
def _should_create_rule(
    segments: Segments,
    workspace: OnlineWorkspace,
    weighting: int,
    prediction: AnyArray,
    class_index: int,
) -> bool:
    if weighting < WINNER or not prediction["covered"]:
        return True
    if weighting == WINNER:
        return False
    min_distance = workspace.neighbor_distances[0]
    rule_count = segments.counts[ACTIVE_COUNT]
    if prediction["class_index"] != class_index:
        # Noise causes errors indefinitely, so the required distance grows with the rule count.
        distance_factor = max(1.0, rule_count / _RULE_COUNT_THRESHOLD) ** 0.5
        return bool(min_distance > _MIN_NEW_RULE_DISTANCE * distance_factor)
    return bool(min_distance > DISTANCE_OFFSET and rule_count < _RULE_COUNT_THRESHOLD)


@inline
def _init_from_neighbors(
    segments: Segments,
    workspace: OnlineWorkspace,
    rule_stats: Float64Array,
    stats_row: int,
    neighbor_count: int,
    example_weight: float,
    is_sorted: bool,
) -> None:
    """Initialize a new rule's class sums from the class fractions of its neighbors.

    A rule created in a stream sorted by class has missed the other classes, so it inherits more.
    """
    inherited_weight = _INHERITED_EXAMPLE_COUNT * example_weight
    rule_stats[stats_row, LOG2_SCALE] = 0.0
    for neighbor_index in range(neighbor_count):
        segment, rule_index = resolve_entry(segments, workspace.neighbors[neighbor_index])
        total_sum = compute_total_sum(segment.rule_stats, rule_index)
        factor = inherited_weight / (neighbor_count * total_sum)
        if is_sorted:
            distance = workspace.neighbor_distances[neighbor_index]
            factor = max(factor, np.exp2(-_INHERITANCE_DECAY * distance) / neighbor_count)
        for column in range(FIRST_SUM, segment.rule_stats.shape[1]):
            rule_stats[stats_row, column] += factor * segment.rule_stats[rule_index, column]


@inline
def _add_pseudo_counts(
    rule_stats: Float64Array,
    stats_row: int,
    example: TrainingExample,
    total_weight: float,
    penalty_divisor: int,
) -> None:
    """Start a new rule at a certainty factor of 0, so that its weight grows with its support."""
    pseudo_count = np.floor(total_weight / (example.weight * _EXAMPLES_PER_PSEUDO_COUNT))
    prior_weight = min(pseudo_count, _MAX_PSEUDO_COUNT) * example.weight
    class_count = rule_stats.shape[1] - FIRST_SUM
    tied_count = min(class_count, penalty_divisor + 1)
    rule_stats[stats_row, LOG2_SCALE] = 0.0
    for offset in range(tied_count):
        class_index = (example.class_index + offset) % class_count
        rule_stats[stats_row, FIRST_SUM + class_index] = prior_weight / tied_count


@inline
def _learn_example(
    segments: Segments,
    workspace: OnlineWorkspace,
    inference_config: InferenceConfig,
    update_config: UpdateConfig,
    buffer: WriteBuffer,
    example: TrainingExample,
    prediction: AnyArray,
) -> None:
    """Complete the base segment's `prediction` for one example, and write the example's updates."""
    rows, row_index, class_index, weight = example
    weighting = update_config.weighting
    max_neighbors = update_config.neighbor_count
    neighbor_count = merge_delta_prediction(
        segments, workspace, inference_config, rows, row_index, prediction, max_neighbors
    )
    if weight == 0.0 or prediction["class_index"] < NO_CLASS:
        return
    winner = int(prediction["entry_index"])
    if max_neighbors and winner != NO_ENTRY:
        neighbor_count = _add_winner_to_neighbors(
            segments, workspace, inference_config, update_config, example, winner, neighbor_count
        )

    # Update the stream's statistics.
    totals = buffer.totals
    decay_rate = update_config.decay_rate
    if decay_rate == ADAPTIVE_RATE:
        decay_rate = update_decay_rate(segments, totals, winner, class_index)
    totals[0, FIRST_SUM + class_index] += weight
    total_weight = compute_total_sum(totals, 0)
    class_total = totals[0, FIRST_SUM + class_index]
    is_new_class = class_total <= _NEW_CLASS_THRESHOLD * weight
    is_sorted = update_config.decay_rate == 0.0 and extend_run(
        update_config.run_state, class_index, class_total / total_weight
    )

    # Update the primary rule: the winner, or that of an antecedent generated from the example.
    primary_entry = winner if weighting == WINNER else NO_ENTRY
    rule_pair = workspace.rule_pair
    should_create = _should_create_rule(segments, workspace, weighting, prediction, class_index)
    if should_create:
        is_repair = primary_entry != NO_ENTRY
        if is_repair:
            copy_rule(segments, winner, rule_pair.rules, 0)
        _fill_antecedent(rule_pair.layout, rule_pair.rules, rows[row_index], is_repair)
        primary_entry = find_entry(segments, workspace, rule_pair.rules, 0)
    if should_create or primary_entry != NO_ENTRY:
        strength, log2_scale = 1.0, 0
        if weighting < WINNER:
            strength, log2_scale = _compute_example_strength(
                rule_pair, 0, inference_config, update_config, example
            )
        stats, stats_row = open_entry(segments, workspace, buffer, primary_entry)
        if not _is_pinned(stats, stats_row):
            if weighting >= WINNER and stats[stats_row, EXAMPLE_COUNT] == 0.0:
                if weighting == NEIGHBORS and not is_new_class:
                    _init_from_neighbors(
                        segments, workspace, stats, stats_row, neighbor_count, weight, is_sorted
                    )
                else:
                    penalty_divisor = segments.penalty_divisor
                    _add_pseudo_counts(stats, stats_row, example, total_weight, penalty_divisor)
            decay_sums(stats, stats_row, decay_rate, totals, total_weight)
            add_to_class_sum(stats, stats_row, class_index, strength * weight, log2_scale)
            stats[stats_row, EXAMPLE_COUNT] += 1.0
        close_entry(segments, buffer, primary_entry)

    # Update the neighbors.
    adds_to_neighbors = weighting in (ALL_EXAMPLES, NEIGHBORS)
    # Otherwise one example of a new class would cancel the nearest rule, at any distance.
    is_own_rule_nearest = should_create and is_new_class and weighting == NEIGHBORS
    for neighbor_index in range(neighbor_count):
        entry = workspace.neighbors[neighbor_index]
        distance = workspace.neighbor_distances[neighbor_index]
        segment, rule_index = resolve_entry(segments, entry)
        strength, log2_scale = 1.0, 0
        if weighting != NEIGHBORS:
            strength, log2_scale = _compute_example_strength(
                segment.search_tree, rule_index, inference_config, update_config, example
            )
        if strength == 0.0 and entry != winner:
            continue
        min_distance = 0.0 if is_own_rule_nearest else workspace.neighbor_distances[0]
        closeness = ((min_distance + DISTANCE_OFFSET) / (distance + DISTANCE_OFFSET)) ** 4
        record_recent_class(segment, rule_index, class_index, total_weight)
        if entry == primary_entry or _is_pinned(segment.rule_stats, rule_index):
            continue
        if not (adds_to_neighbors or decay_rate):
            continue
        stats, stats_row = open_entry(segments, workspace, buffer, entry)
        decay_factor = closeness / (1.0 + distance)
        # A separate statement, because the class sum must be read after it has decayed.
        removed_sum = decay_sums(stats, stats_row, decay_rate * decay_factor, totals, total_weight)
        stats[stats_row, FIRST_SUM + class_index] += removed_sum
        if weighting == NEIGHBORS:
            strength = closeness
            stats[stats_row, EXAMPLE_COUNT] += closeness
        if adds_to_neighbors and strength > 0.0:
            add_to_class_sum(stats, stats_row, class_index, strength * weight, log2_scale)
        close_entry(segments, buffer, entry)


@kernel
def update_rules(
    segment_args: SegmentArgs,
    inference_config: InferenceConfig,
    update_config: UpdateConfig,
    buffer: WriteBuffer,
    examples: tuple[Float64Array, Int64Array, Float64Array],
    predictions: AnyArray,
    first_row: int,
    base_args: KernelArgs[PredictArgs],
    empty_batch: PredictionBatch,
) -> int:
    """Learn examples from `first_row` on while capacity remains; return the first unprocessed row.

    `examples` holds the rows, (row_count, feature_count), and their class indices and weights, both
    (row_count,). `predictions`, (at most row_count,), receives each prediction before learning, and
    its length is the end row. Updates go to `buffer`, and to the segments if it is write-through.
    `base_args` searches the base segment, and `empty_batch` has no rows.
    """
    segments, workspace = segment_args.items
    rows, class_indices, weights = examples
    max_writes = update_config.neighbor_count + 2  # per example, with its own rule and the winner
    for row_index in range(first_row, len(predictions)):
        if buffer.row_count[0] + max_writes > len(buffer.rules) or (
            buffer.is_write_through
            and segments.counts[DELTA_SIZE] + max_writes > len(segments.delta.is_active)
        ):
            return row_index
        prediction = predictions[row_index]
        prediction["class_index"] = NO_CLASS
        prediction["entry_index"] = NO_ENTRY
        prediction["covered"] = False
        if segments.counts[BASE_ACTIVE_COUNT] > 0:
            predict_rows(
                base_args,
                rows[row_index : row_index + 1],
                predictions[row_index : row_index + 1],
                empty_batch.probabilities,
                empty_batch.novel_mask,
            )
        example = TrainingExample(rows, row_index, class_indices[row_index], weights[row_index])
        _learn_example(
            segments, workspace, inference_config, update_config, buffer, example, prediction
        )
        flush_writes(segments, workspace, buffer)
    return len(predictions)
