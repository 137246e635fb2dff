"""The base and delta segments of an online rule base, and the reads and writes of their entries.

The base segment keeps its prebuilt index. A rule that changes is disabled there and inserted into
the delta segment, whose index grows in place. If the base's index does not depend on weights, the
rule is updated in the base instead. An entry numbers the base's rules first, then the delta's.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ruleengine.core.kernels.category_lookup import NO_LOOKUP
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.jit.hashing import find_or_insert_row, find_row
from ruleengine.jit.intrinsics import bits_to_float
from ruleengine.jit.simd import FLOAT_LANE_COUNT
from ruleengine.rules.kernels.bounding_boxes import compute_bounding_box
from ruleengine.rules.kernels.box_tree import BoxTree, TraversalBuffers
from ruleengine.rules.kernels.box_tree_insert import DynamicBoxTree, insert_box
from ruleengine.rules.kernels.grid_index import GridIndex, compute_cell_index, is_dense_grid
from ruleengine.rules.kernels.layout import FIRST_TERM, AntecedentLayout, get_term
from ruleengine.rules.kernels.point_scan import PointScan
from ruleengine.rules.kernels.representatives import update_representatives
from ruleengine.rules.kernels.search import SearchTree
from ruleengine.rules.kernels.search_tree import WEIGHT_BITS
from ruleengine.rules.kernels.statistics import (
    LOG2_SCALE,
    compute_consequent,
    is_edited_rule,
    set_rule_weight,
)
from ruleengine.utils.typing import BoolArray, Float64Array, Int32Array, Int64Array, UInt8Array

NO_ENTRY = -1

# Elements of `Segments.counts`.
DELTA_SIZE, ACTIVE_COUNT, FIRING_COUNT, EDITED_COUNT, BASE_ACTIVE_COUNT = range(5)

# Rows of `Segments.class_stats`.
CLASS_RULE_COUNTS, CLASS_WEIGHT_SUMS = range(2)


class Segment(NamedTuple):
    search_tree: SearchTree
    rule_stats: Float64Array  # (capacity, FIRST_SUM + class_count)
    consequents: Int32Array  # (capacity,)
    is_active: BoolArray  # (capacity,)
    slots: Int64Array  # (slot_count,): a hash table from antecedent to rule index
    # (capacity, 2): two classes observed near each rule, or -1; read only by `update_decay_rate`
    recent_classes: NDArray[np.int16]


class Segments(NamedTuple):
    base: Segment
    base_grid_index: GridIndex
    base_box_tree: BoxTree
    base_lane_indices: Int64Array  # (box_count,): flat indices into `base_box_tree.children`
    mutable_count: int  # base rules below this index can be updated in place
    delta: Segment  # has the current layout; the base may have an older one
    delta_tree: DynamicBoxTree
    totals: Float64Array  # (1, FIRST_SUM + class_count): the entry with the empty code
    counts: Int64Array  # (5,)
    class_stats: Float64Array  # (2, class_count)
    # (lookup_count, category_capacity): the active rules whose term is a large feature's category
    category_rule_counts: Int32Array
    penalty_divisor: int


class OnlineWorkspace(NamedTuple):
    """Scratch arrays for one thread."""

    traversal: TraversalBuffers
    knot_indices: Int64Array  # (1, axis_count), for `find_lower_knots`
    rule_pair: SearchTree  # two rules in the current layout
    base_antecedent: Int64Array  # (1, base_word_count + 2): an antecedent in the base's layout
    rule_stats: Float64Array  # (1, FIRST_SUM + class_count)
    box: UInt8Array  # (2, axis_count): the low and the high corner
    neighbors: Int64Array  # (max_neighbors,): entries, nearest first
    neighbor_distances: Float64Array  # (max_neighbors,), in bits
    point_scan: PointScan


class WriteBuffer(NamedTuple):
    """The new statistics from an update. The segments change only if `is_write_through`."""

    rules: Int64Array  # (capacity, word_count + 2): as in `SearchTree`, with the weights unset
    rule_stats: Float64Array  # (capacity, FIRST_SUM + class_count)
    slots: Int64Array  # (slot_count,): a hash table from antecedent to row
    row_count: Int64Array  # (1,): the number of rows in use
    totals: Float64Array  # (1, FIRST_SUM + class_count)
    is_write_through: bool  # each example's changes are applied before the next example


type SegmentArgs = KernelArgs[tuple[Segments, OnlineWorkspace]]


@kernel
def pack_segment_args(segments: Segments, workspace: OnlineWorkspace) -> SegmentArgs:
    """Pack the first argument of the kernels that read or write `segments`."""
    return KernelArgs((segments, workspace))


@inline
def repack_antecedent(
    source_layout: AntecedentLayout,
    source: Int64Array,
    source_row: int,
    target_layout: AntecedentLayout,
    target: Int64Array,
    target_row: int,
) -> bool:
    """Copy an antecedent to another layout, and return whether that layout has all its terms."""
    for word_index in range(target_layout.masks.shape[1]):
        target[target_row, word_index] = 0
    for feature_index in range(len(source_layout.fields)):
        source_field = source_layout.fields[feature_index]
        target_field = target_layout.fields[feature_index]
        term = get_term(source, source_row, source_field)
        term_count = FIRST_TERM + target_field["count"]
        if term >= FIRST_TERM + source_field["count"]:  # a group, numbered after the categories
            term += target_field["count"] - source_field["count"]
            term_count += target_field["group_count"]
        if term >= term_count:
            return False
        target[target_row, target_field["word"]] |= term << target_field["shift"]
    return True


@kernel
def repack_antecedents(
    source_layout: AntecedentLayout, antecedents: Int64Array, target_layout: AntecedentLayout
) -> tuple[Int64Array, BoolArray]:
    """Return the antecedents in `target_layout`, and whether it has all the terms of each.

    `antecedents` is (rule_count, at least source_word_count). The results are
    (rule_count, target_word_count) and (rule_count,).
    """
    repacked = np.zeros((len(antecedents), target_layout.masks.shape[1]), np.int64)
    is_valid = np.empty(len(antecedents), np.bool_)
    for row_index in range(len(antecedents)):
        is_valid[row_index] = repack_antecedent(
            source_layout, antecedents, row_index, target_layout, repacked, row_index
        )
    return repacked, is_valid


@inline
def _find_base_row(
    segments: Segments, workspace: OnlineWorkspace, antecedents: Int64Array, row_index: int
) -> int:
    """Return the index of the active base rule for `antecedents[row_index]`, or NO_ENTRY."""
    if segments.counts[BASE_ACTIVE_COUNT] == 0:
        return NO_ENTRY
    base = segments.base
    base_layout = base.search_tree.layout
    delta_layout = segments.delta.search_tree.layout
    key = workspace.base_antecedent
    if not repack_antecedent(delta_layout, antecedents, row_index, base_layout, key, 0):
        return NO_ENTRY
    rule_index = find_row(base.slots, base.search_tree.rules, key, 0, base_layout.masks.shape[1])
    return rule_index if rule_index >= 0 and base.is_active[rule_index] else NO_ENTRY


@inline
def find_entry(
    segments: Segments, workspace: OnlineWorkspace, antecedents: Int64Array, row_index: int
) -> int:
    """Return the entry for `antecedents[row_index]`, or NO_ENTRY."""
    delta = segments.delta
    word_count = delta.search_tree.layout.masks.shape[1]
    rule_index = find_row(delta.slots, delta.search_tree.rules, antecedents, row_index, word_count)
    if rule_index < 0:
        return _find_base_row(segments, workspace, antecedents, row_index)
    return len(segments.base.is_active) + rule_index if delta.is_active[rule_index] else NO_ENTRY


@kernel
def find_entries(args: SegmentArgs, antecedents: Int64Array) -> Int64Array:
    """Return the entries, (rule_count,), of `antecedents`, (rule_count, word_count).

    An antecedent without an active rule gets NO_ENTRY.
    """
    segments, workspace = args.items
    entries = np.empty(len(antecedents), np.int64)
    for row_index in range(len(antecedents)):
        entries[row_index] = find_entry(segments, workspace, antecedents, row_index)
    return entries


@inline
def resolve_entry(segments: Segments, entry: int) -> tuple[Segment, int]:
    """Return an entry's segment and its rule index in that segment."""
    base_size = len(segments.base.is_active)
    return (segments.base, entry) if entry < base_size else (segments.delta, entry - base_size)


@inline
def get_consequent(segments: Segments, entry: int) -> int:
    segment, rule_index = resolve_entry(segments, entry)
    return int(segment.consequents[rule_index])


@inline
def _copy_padded_row(
    source: Float64Array, source_row: int, target: Float64Array, target_row: int
) -> None:
    """Copy a row of statistics, with zeros for the classes that `source` lacks."""
    for column in range(target.shape[1]):
        target[target_row, column] = source[source_row, column] if column < source.shape[1] else 0


@inline
def copy_rule_stats(segments: Segments, entry: int, target: Float64Array, target_row: int) -> None:
    segment, rule_index = resolve_entry(segments, entry)
    _copy_padded_row(segment.rule_stats, rule_index, target, target_row)


@inline
def copy_rule(segments: Segments, entry: int, target: Int64Array, target_row: int) -> None:
    """Copy an entry's antecedent, in the current layout, and its two weight columns."""
    segment, rule_index = resolve_entry(segments, entry)
    layout = segments.delta.search_tree.layout
    rules = segment.search_tree.rules
    is_in_base = entry < len(segments.base.is_active)
    if is_in_base:
        repack_antecedent(segment.search_tree.layout, rules, rule_index, layout, target, target_row)
    column_count = 2 if is_in_base else target.shape[1]
    for offset in range(1, column_count + 1):  # from the end, because the widths may differ
        target[target_row, -offset] = rules[rule_index, -offset]


@kernel
def gather_entries(
    args: SegmentArgs, entries: Int64Array
) -> tuple[Int64Array, Float64Array, Int32Array]:
    """Return the rules, statistics and consequents of `entries`, (entry_count,).

    The results are (entry_count, word_count + 2), (entry_count, FIRST_SUM + class_count) and
    (entry_count,). Their rows for NO_ENTRY are uninitialized.
    """
    segments = args.items[0]
    rules = np.empty((len(entries), segments.delta.search_tree.rules.shape[1]), np.int64)
    rule_stats = np.empty((len(entries), segments.totals.shape[1]))
    consequents = np.empty(len(entries), np.int32)
    for output_index, entry in enumerate(entries):
        if entry != NO_ENTRY:
            copy_rule(segments, entry, rules, output_index)
            copy_rule_stats(segments, entry, rule_stats, output_index)
            consequents[output_index] = get_consequent(segments, entry)
    return rules, rule_stats, consequents


@inline
def update_counts(segments: Segments, segment: Segment, rule_index: int, sign: int) -> None:
    """Activate a rule and add it to the counters if `sign` is 1; reverse that if it is -1."""
    weight = bits_to_float(segment.search_tree.rules[rule_index, WEIGHT_BITS])
    class_index = segment.consequents[rule_index]
    firing_change = sign if weight > 0.0 else 0
    segment.is_active[rule_index] = sign > 0
    segments.counts[ACTIVE_COUNT] += sign
    segments.counts[FIRING_COUNT] += firing_change
    if is_edited_rule(segment.rule_stats, rule_index):
        segments.counts[EDITED_COUNT] += sign
    segments.class_stats[CLASS_RULE_COUNTS, class_index] += firing_change
    segments.class_stats[CLASS_WEIGHT_SUMS, class_index] += sign * weight


@inline
def refresh_consequent(segments: Segments, segment: Segment, rule_index: int) -> None:
    """Recompute a rule's consequent and weight from its statistics, and activate it."""
    segment.consequents[rule_index], weight = compute_consequent(
        segment.rule_stats, rule_index, segments.penalty_divisor
    )
    set_rule_weight(segment.search_tree.rules, rule_index, weight)
    update_counts(segments, segment, rule_index, 1)


@inline
def _set_rule_stats(
    segments: Segments, segment: Segment, rule_index: int, source: Float64Array, source_row: int
) -> None:
    _copy_padded_row(source, source_row, segment.rule_stats, rule_index)
    refresh_consequent(segments, segment, rule_index)


@inline
def _mark_deleted(segments: Segments, rule_index: int) -> None:
    """Disable a base rule. The index stays valid, because its bounds only become looser."""
    tree = segments.base.search_tree
    update_counts(segments, segments.base, rule_index, -1)
    segments.counts[BASE_ACTIVE_COUNT] -= 1
    set_rule_weight(tree.rules, rule_index, 0.0)
    grid = segments.base_grid_index
    if rule_index < tree.firing_count and is_dense_grid(grid):
        cell_index = compute_cell_index(tree.layout, tree.rules, rule_index, grid)
        if cell_index >= 0:
            grid.grid_weights[cell_index] = 0
    if rule_index < len(segments.base_lane_indices):
        node_index, lane = divmod(segments.base_lane_indices[rule_index], FLOAT_LANE_COUNT)
        segments.base_box_tree.biases[node_index, lane] = np.inf


@inline
def _count_categories(
    segments: Segments, antecedents: Int64Array, row_index: int, increment: int
) -> None:
    """Add `increment` to `category_rule_counts` for the terms of `antecedents[row_index]`."""
    if increment and len(segments.category_rule_counts):
        for field in segments.delta.search_tree.layout.fields:
            category_index = get_term(antecedents, row_index, field) - FIRST_TERM
            if field["lookup_index"] != NO_LOOKUP and 0 <= category_index < field["count"]:
                segments.category_rule_counts[field["lookup_index"], category_index] += increment


@inline
def write_entry(
    segments: Segments,
    workspace: OnlineWorkspace,
    antecedents: Int64Array,
    rule_stats: Float64Array,
    row_index: int,
    is_upsert: bool,
) -> None:
    """Set the entry for `antecedents[row_index]` if `is_upsert`, and otherwise delete it."""
    base, delta = segments.base, segments.delta
    layout, rules = delta.search_tree.layout, delta.search_tree.rules
    word_count = layout.masks.shape[1]
    delta_index = find_row(delta.slots, rules, antecedents, row_index, word_count)
    if delta_index < 0:
        base_index = _find_base_row(segments, workspace, antecedents, row_index)
        was_active = base_index >= 0
    else:
        base_index, was_active = NO_ENTRY, delta.is_active[delta_index]
    _count_categories(segments, antecedents, row_index, int(is_upsert) - int(was_active))
    if delta_index < 0:
        if is_upsert and 0 <= base_index < segments.mutable_count:
            update_counts(segments, base, base_index, -1)
            _set_rule_stats(segments, base, base_index, rule_stats, row_index)
            return
        if base_index >= 0:
            _mark_deleted(segments, base_index)
        if not is_upsert:
            return
        delta_index, _ = find_or_insert_row(
            delta.slots, rules, segments.counts[DELTA_SIZE], antecedents, row_index, word_count
        )
        segments.counts[DELTA_SIZE] += 1
        for column in range(delta.recent_classes.shape[1]):
            delta.recent_classes[delta_index, column] = (
                base.recent_classes[base_index, column] if base_index >= 0 else -1
            )
        low, high = workspace.box[0], workspace.box[1]
        compute_bounding_box(layout, rules, delta_index, low, high)
        insert_box(segments.delta_tree, workspace.traversal, low, high, delta_index)
    elif was_active:
        update_counts(segments, delta, delta_index, -1)
        set_rule_weight(rules, delta_index, 0.0)
    if is_upsert:
        _set_rule_stats(segments, delta, delta_index, rule_stats, row_index)
    update_representatives(delta.search_tree, segments.delta_tree, delta_index)


@kernel
def write_entries(
    args: SegmentArgs, antecedents: Int64Array, rule_stats: Float64Array, is_upsert: bool
) -> None:
    """Set entries in the segments, in place, or delete them unless `is_upsert`.

    `antecedents` is (entry_count, word_count) and `rule_stats` is (entry_count, at most FIRST_SUM +
    class_count). An antecedent of -1 is the empty code, and sets `Segments.totals`.
    """
    segments, workspace = args.items
    for row_index in range(len(antecedents)):
        if antecedents[row_index, 0] >= 0:
            write_entry(segments, workspace, antecedents, rule_stats, row_index, is_upsert)
        else:
            _copy_padded_row(rule_stats, row_index, segments.totals, 0)


@inline
def _get_or_add_buffer_row(
    segments: Segments, workspace: OnlineWorkspace, buffer: WriteBuffer, entry: int
) -> int:
    """Return the buffer's row for `entry`, or for NO_ENTRY that for `rule_pair.rules[0]`."""
    key = workspace.rule_pair.rules
    if entry != NO_ENTRY:
        copy_rule(segments, entry, key, 0)
    word_count = key.shape[1] - 2
    row_index, is_new = find_or_insert_row(
        buffer.slots, buffer.rules, buffer.row_count[0], key, 0, word_count
    )
    if is_new:
        buffer.row_count[0] += 1
        if entry != NO_ENTRY:
            copy_rule_stats(segments, entry, buffer.rule_stats, row_index)
        else:
            for column in range(buffer.rule_stats.shape[1]):
                buffer.rule_stats[row_index, column] = -np.inf if column == LOG2_SCALE else 0.0
    return row_index


@inline
def _can_update_in_place(segments: Segments, buffer: WriteBuffer, entry: int) -> bool:
    return buffer.is_write_through and (
        0 <= entry < segments.mutable_count or entry >= len(segments.base.is_active)
    )


@inline
def open_entry(
    segments: Segments, workspace: OnlineWorkspace, buffer: WriteBuffer, entry: int
) -> tuple[Float64Array, int]:
    """Return the array and row in which to modify an entry's statistics, until `close_entry`."""
    if not _can_update_in_place(segments, buffer, entry):
        return buffer.rule_stats, _get_or_add_buffer_row(segments, workspace, buffer, entry)
    segment, rule_index = resolve_entry(segments, entry)
    update_counts(segments, segment, rule_index, -1)
    return segment.rule_stats, rule_index


@inline
def close_entry(segments: Segments, buffer: WriteBuffer, entry: int) -> None:
    """Finish a modification. Every `open_entry` must be followed by this call."""
    if _can_update_in_place(segments, buffer, entry):
        segment, rule_index = resolve_entry(segments, entry)
        refresh_consequent(segments, segment, rule_index)
        if entry >= len(segments.base.is_active):
            update_representatives(segment.search_tree, segments.delta_tree, rule_index)


@inline
def flush_writes(segments: Segments, workspace: OnlineWorkspace, buffer: WriteBuffer) -> None:
    """Apply the rows of a write-through buffer to the segments, and clear it."""
    if buffer.is_write_through and buffer.row_count[0] > 0:
        for row_index in range(buffer.row_count[0]):
            write_entry(segments, workspace, buffer.rules, buffer.rule_stats, row_index, True)
        buffer.row_count[0] = 0
        for slot_index in range(len(buffer.slots)):
            buffer.slots[slot_index] = 0
