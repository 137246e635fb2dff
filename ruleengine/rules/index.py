"""Construction of the search indexes of a rule table."""

from typing import NamedTuple

import numpy as np

from ruleengine.core.predictions import NO_CLASS
from ruleengine.jit.simd import WORD_LANE_COUNT
from ruleengine.rules.kernels import bitmap_index
from ruleengine.rules.kernels.bitmap_index import (
    build_term_bitmaps,
    can_build_term_bitmaps,
    make_empty_term_bitmaps,
)
from ruleengine.rules.kernels.bounding_boxes import (
    build_rule_box_tree,
    compute_axis_scales,
    has_exact_boxes,
)
from ruleengine.rules.kernels.box_queries import allocate_box_queries
from ruleengine.rules.kernels.box_tree import make_empty_box_tree
from ruleengine.rules.kernels.cost import MINIMUM, PRODUCT, allocate_query
from ruleengine.rules.kernels.grid_index import (
    allocate_probe_block,
    build_grid_index,
    make_empty_grid_index,
)
from ruleengine.rules.kernels.layout import (
    ANY,
    AntecedentLayout,
    count_term_bit_words,
    supports_search_tree,
)
from ruleengine.rules.kernels.predict import (
    KNOT_BATCH_SIZE,
    TREE_STRATEGIES,
    PredictWorkspace,
    RuleIndex,
    SearchStrategy,
)
from ruleengine.rules.kernels.search import SearchTree
from ruleengine.rules.kernels.search_tree import (
    FIRST_TERM_WORD,
    NODE_RANGE,
    split_rules,
    summarize_nodes,
)
from ruleengine.rules.kernels.statistics import (
    CalibrationParams,
    attach_weights,
    compute_consequents,
)
from ruleengine.rules.settings import Calibration, RuleSettings
from ruleengine.rules.table import RuleTable
from ruleengine.utils.typing import Float64Array, Int64Array

_MAX_GRID_BITMAP_RULES = 8192  # above this, the search tree is faster than term bitmaps


class TreeBuildResult(NamedTuple):
    search_tree: SearchTree
    row_indices: Int64Array  # (rule_count,): the input row of each of the tree's rules
    stack_depth: int  # the depth of the stack that a search needs


def allocate_stack(stack_depth: int) -> Int64Array:
    return np.empty((stack_depth + 1, 2), np.int64)


def _partition_by_firing(
    antecedents: Int64Array, weights: Float64Array
) -> tuple[Int64Array, Int64Array, int]:
    """Return `SearchTree.rules`, the input row of each rule, and how many rules can fire."""
    can_fire = weights > 0
    order = np.concatenate([np.flatnonzero(can_fire), np.flatnonzero(~can_fire)])
    rules = attach_weights(np.ascontiguousarray(antecedents), weights, order)
    return rules, order, int(np.count_nonzero(can_fire))


def _build_flat_tree(
    layout: AntecedentLayout, antecedents: Int64Array, weights: Float64Array
) -> TreeBuildResult:
    """Return a `SearchTree` without nodes, for a layout that the tree search does not support."""
    rules, order, firing_count = _partition_by_firing(antecedents, weights)
    search_tree = SearchTree(layout, rules, firing_count, np.zeros((0, 0), np.int64))
    return TreeBuildResult(search_tree, order, 0)


def build_search_tree(
    layout: AntecedentLayout, antecedents: Int64Array, weights: Float64Array
) -> TreeBuildResult:
    """Sort the rules that can fire into a tree. The rules of weight 0 follow them."""
    rules, order, firing_count = _partition_by_firing(antecedents, weights)
    node_ranges, stack_depth = split_rules(layout, rules[:firing_count], order)
    nodes = np.zeros((len(node_ranges), FIRST_TERM_WORD + count_term_bit_words(layout)), np.int64)
    nodes[:, NODE_RANGE] = node_ranges
    summarize_nodes(layout, rules, nodes)

    fields = layout.fields.copy()
    root_bytes = nodes[0, FIRST_TERM_WORD:].astype("<i8").view(np.uint8)
    root_term_bits = np.unpackbits(root_bytes, bitorder="little")
    fields["has_dont_care"] = root_term_bits[fields["first_term_bit"] + ANY]
    search_tree = SearchTree(layout._replace(fields=fields), rules, firing_count, nodes)
    return TreeBuildResult(search_tree, order, stack_depth)


def _build_nearest_bitmaps(search_tree: SearchTree) -> Int64Array:
    """Return the bitmaps for the nearest-rule search, or an empty array above their size limits."""
    layout = search_tree.layout
    rule_count = search_tree.firing_count
    bitmap_count = len(layout.feature_by_term_bit) + 1
    word_count = -(-rule_count // (64 * WORD_LANE_COUNT)) * WORD_LANE_COUNT  # whole SIMD vectors
    if (
        rule_count > bitmap_index.MAX_NEAREST_BITMAP_RULES
        or bitmap_count * word_count * 8 > bitmap_index.MAX_NEAREST_BITMAP_BYTES
    ):
        return np.zeros((0, 0), np.int64)
    bitmaps = np.zeros((bitmap_count, word_count), np.int64)
    bitmap_index.fill_nearest_bitmaps(layout, search_tree.rules[:rule_count], bitmaps)
    return bitmaps


def _select_strategy(layout: AntecedentLayout, firing_count: int) -> SearchStrategy:
    """Apply the table in `SearchStrategy`. `layout` must be that of the built `SearchTree`."""
    fields = layout.fields
    has_strong_partitions = (fields["is_strong_partition"] == fields["is_continuous"]).all()
    if supports_search_tree(layout):
        if firing_count and has_strong_partitions and not fields["has_dont_care"].any():
            return SearchStrategy.GRID_INDEX
        return SearchStrategy.SEARCH_TREE
    if firing_count and has_exact_boxes(layout):
        return SearchStrategy.BOX_TREE
    has_only_triangles = has_strong_partitions and not fields["has_bell_labels"].any()
    if firing_count and has_only_triangles and can_build_term_bitmaps(layout, firing_count):
        return SearchStrategy.TERM_BITMAPS
    return SearchStrategy.LINEAR_SCAN


def build_rule_index(table: RuleTable, settings: RuleSettings) -> tuple[RuleIndex, int]:
    """Return the index, which reorders the rows of `table`, and the stack depth of its tree."""
    layout = table.layout
    consequents, weights = compute_consequents(table.rule_stats, settings.rivals)
    build_tree = build_search_tree if supports_search_tree(layout) else _build_flat_tree
    search_tree, order, stack_depth = build_tree(layout, table.packed_antecedents, weights)
    rules = search_tree.rules[: search_tree.firing_count]
    strategy = _select_strategy(search_tree.layout, search_tree.firing_count)
    use_nearest = settings.fallback == "nearest"

    grid_index = make_empty_grid_index()
    nearest_bitmaps = np.zeros((0, 0), np.int64)
    term_bitmaps = make_empty_term_bitmaps()
    box_tree = make_empty_box_tree()
    if strategy is SearchStrategy.GRID_INDEX:
        grid_index = build_grid_index(search_tree.layout, rules)
        is_small = len(rules) <= _MAX_GRID_BITMAP_RULES
        if len(grid_index.slots) and is_small and can_build_term_bitmaps(layout, len(rules)):
            term_bitmaps = build_term_bitmaps(layout, rules)
    elif strategy is SearchStrategy.TERM_BITMAPS:
        term_bitmaps = build_term_bitmaps(layout, rules)
    elif strategy is SearchStrategy.BOX_TREE:
        box_tree = build_rule_box_tree(layout, rules)
    if use_nearest and strategy in TREE_STRATEGIES:
        nearest_bitmaps = _build_nearest_bitmaps(search_tree)

    class_totals = table.class_totals
    class_count = len(class_totals)
    if not class_totals.any():  # a hand-written rule base has no training data
        weight_sums = np.bincount(consequents, weights, class_count)
        class_totals = weight_sums[:class_count].astype(np.float64)
    if class_totals.any():
        priors = class_totals / class_totals.sum()
        default_class = int(class_totals.argmax()) if settings.fallback else NO_CLASS
    else:
        priors = np.full(class_count, 1 / max(1, class_count))
        default_class = NO_CLASS

    index = RuleIndex(
        search_tree,
        grid_index,
        nearest_bitmaps,
        term_bitmaps,
        box_tree,
        strategy.value,
        float(weights.max(initial=0.0)),
        consequents.take(order),
        table.rule_stats.take(order, axis=0),
        priors,
        make_calibration_params(settings.calibration),
        MINIMUM if settings.t_norm == "minimum" else PRODUCT,
        use_nearest,
        table.manifest.allows_all_missing,
        default_class,
    )
    return index, stack_depth


def allocate_workspace(index: RuleIndex, stack_depth: int, row_count: int) -> PredictWorkspace:
    layout = index.search_tree.layout
    has_tree = index.strategy in TREE_STRATEGIES
    probe_row_count = row_count if index.strategy == SearchStrategy.GRID_INDEX else 0
    has_term_bitmaps = len(index.term_bitmaps.bitmaps) > 0
    axis_count = 0 if has_tree else len(compute_axis_scales(layout))
    knot_row_count = 1 if has_tree else min(row_count, KNOT_BATCH_SIZE)
    return PredictWorkspace(
        allocate_query(layout),
        allocate_stack(stack_depth),
        allocate_probe_block(layout, probe_row_count, len(index.consequents), has_term_bitmaps),
        bitmap_index.allocate_far_term_counts(index.nearest_bitmaps),
        allocate_box_queries(index.box_tree, axis_count, knot_row_count),
        np.empty(2 * len(layout.fields) + WORD_LANE_COUNT, np.int64),
        np.empty(64 * index.term_bitmaps.bitmaps.shape[1], np.int64),
        np.empty((knot_row_count, len(layout.fields)), np.int64),
        np.zeros(1, np.bool_),
    )


def make_calibration_params(calibration: Calibration) -> CalibrationParams:
    return CalibrationParams(
        calibration.power, calibration.doubt, calibration.covered, calibration.uncovered
    )
