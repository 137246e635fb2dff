"""Classifies rows with an indexed rule base."""

from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from ruleengine.core.predictions import ALL_MISSING, INFINITE_VALUE, NO_CLASS
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.jit.intrinsics import prefetch
from ruleengine.rules.kernels.bitmap_index import (
    TermBitmaps,
    find_nearest_by_bitmap,
    list_firing_rules,
)
from ruleengine.rules.kernels.bounding_boxes import WEIGHT_BITS_TO_DISTANCE, set_query_from_row
from ruleengine.rules.kernels.box_queries import (
    MAX_QUERY_COUNT,
    TOO_MANY_TIES,
    BoxQueries,
    count_query_ties,
    run_queries,
)
from ruleengine.rules.kernels.box_tree import BoxTree
from ruleengine.rules.kernels.cost import DISTANCE, INFINITE_COST, MINIMUM, CostQuery, prepare_query
from ruleengine.rules.kernels.grid_index import (
    PROBE_BLOCK_SIZE,
    GridIndex,
    ProbeBlock,
    fuzzify_block,
    has_probed_all_cells,
    is_dense_grid,
    prefetch_cells,
    prefetch_grid_weights,
    probe_grid,
    score_firing_rules,
)
from ruleengine.rules.kernels.layout import (
    ANY,
    AntecedentLayout,
    find_category_term,
    find_lower_knots,
)
from ruleengine.rules.kernels.search import (
    MAX_FIRING_COST,
    NO_RULE,
    BestRule,
    SearchTree,
    break_tie,
    evaluate_candidate,
    scan_rules,
    traverse_tree,
)
from ruleengine.rules.kernels.search_tree import WEIGHT_COST
from ruleengine.rules.kernels.statistics import (
    CalibrationParams,
    write_probabilities,
)
from ruleengine.utils.typing import (
    AnyArray,
    BoolArray,
    Float64Array,
    Int32Array,
    Int64Array,
)

SCAN, PRUNED_SCAN, SEARCH, RACE = range(4)  # the values of `algorithm`; see docs/methods-chi.md
KNOT_BATCH_SIZE = MAX_QUERY_COUNT  # rows per call of `find_lower_knots`

_PREFETCH_ROW_COUNT = 4
_FLOATS_PER_CACHE_LINE = 8


class SearchStrategy(IntEnum):
    """The index with which a rule base finds its winning rule. The first row that applies is used.

    | Strategy     | Applies to                                              | Nearest rule by |
    |--------------|---------------------------------------------------------|-----------------|
    | GRID_INDEX   | no groups or bells; strong partitions; no don't-cares   | as SEARCH_TREE  |
    | SEARCH_TREE  | no groups or bells                                      | bitmaps or tree |
    | BOX_TREE     | no groups; all labels are bells; term numbers fit bytes | box tree        |
    | TERM_BITMAPS | no bells; strong partitions; bitmaps within size limits | linear scan     |
    | LINEAR_SCAN  | any other rule base                                     | linear scan     |

    If its look-ups are inconclusive, GRID_INDEX continues in the term bitmaps, which it has for a
    small hash table, and then in the search tree. It and SEARCH_TREE search for the nearest rule
    in `RuleIndex.nearest_bitmaps` first, if those are within their size limits.
    BOX_TREE scans under the minimum t-norm. The algorithms SCAN and PRUNED_SCAN use no index.
    """

    GRID_INDEX = auto()
    SEARCH_TREE = auto()
    BOX_TREE = auto()
    TERM_BITMAPS = auto()
    LINEAR_SCAN = auto()


TREE_STRATEGIES = (int(SearchStrategy.GRID_INDEX), int(SearchStrategy.SEARCH_TREE))


class RuleIndex(NamedTuple):
    """A rule base's search structures and inference settings. Unused structures are empty."""

    search_tree: SearchTree
    grid_index: GridIndex
    nearest_bitmaps: Int64Array  # (term_bit_count + 1, bitmap_word_count), or (0, 0)
    term_bitmaps: TermBitmaps
    box_tree: BoxTree
    strategy: int  # a `SearchStrategy` value; numba dispatches slowly on an enum member
    max_weight: float
    consequents: Int32Array  # (rule_count,)
    rule_stats: Float64Array  # (rule_count, FIRST_SUM + class_count)
    priors: Float64Array  # (class_count,)
    calibration: CalibrationParams
    cost_mode: int
    use_nearest: bool
    # An all-missing row is valid: it may have values in other columns, and there are rules for it.
    allows_all_missing: bool
    default_class: int  # predicted when no rule applies


class PredictWorkspace(NamedTuple):
    """Scratch arrays for one thread."""

    query: CostQuery
    stack: Int64Array  # (tree_depth + 1, 2), for `traverse_tree`
    block: ProbeBlock
    far_term_counts: Int64Array  # (3, bitmap_word_count), for `find_nearest_by_bitmap`
    box_queries: BoxQueries
    scratch: Int64Array  # (2 * feature_count + WORD_LANE_COUNT,), for `list_firing_rules`
    candidates: Int64Array  # (max_candidates,): rule indices from the term bitmaps
    knot_indices: Int64Array  # (at most KNOT_BATCH_SIZE, feature_count)
    is_batch_searched: BoolArray  # (1,): `box_queries` has results for the rows of `knot_indices`


# The index, the workspace and the algorithm.
type PredictArgs = tuple[RuleIndex, PredictWorkspace, int]


@inline
def _get_row_error(rows: Float64Array, row_index: int, allows_all_missing: bool) -> int:
    """Return the error code of an invalid row, or NO_CLASS for a valid one."""
    row = rows[row_index]
    infinite_count = missing_count = 0
    for feature_index in range(len(row)):  # no early exit, so that it vectorizes
        infinite_count += abs(row[feature_index]) == np.inf
        missing_count += np.isnan(row[feature_index])
    if infinite_count:
        return INFINITE_VALUE
    return NO_CLASS if allows_all_missing or missing_count < len(row) else ALL_MISSING


@inline
def mark_novel_values(
    layout: AntecedentLayout, rows: Float64Array, row_index: int, novel_mask: BoolArray
) -> bool:
    """Flag a row's out-of-range values and unseen categories, and return whether it has any."""
    has_novel_value = False
    for feature_index in range(rows.shape[1]):
        field = layout.fields[feature_index]
        value = rows[row_index, feature_index]
        if field["is_continuous"]:
            is_novel = value < field["low"] or value > field["high"]
        else:
            term = find_category_term(layout, field, value)
            is_novel = term == ANY and not np.isnan(value)
        novel_mask[row_index, feature_index] = is_novel
        has_novel_value |= is_novel
    return has_novel_value


@inline
def _find_best_rule(
    index: RuleIndex,
    workspace: PredictWorkspace,
    rows: Float64Array,
    row_index: int,
    candidate_count: int,
    algorithm: int,
    cost_mode: int,
) -> tuple[int, bool]:
    """Return the best rule by exact costs, and whether a scan found it.

    The `candidate_count` rules from `probe_grid` are evaluated first, to tighten the bound.
    """
    tree = index.search_tree
    query = workspace.query
    base_cost = prepare_query(tree.layout, query, rows, row_index, cost_mode)
    best = BestRule(NO_RULE, MAX_FIRING_COST)
    is_full_scan = algorithm in (SCAN, PRUNED_SCAN)
    for candidate_index in range(1 if is_full_scan else candidate_count):
        start = 0 if is_full_scan else workspace.block.candidates[candidate_index]
        end = tree.firing_count if is_full_scan else start + 1
        best = scan_rules(tree, query, start, end, base_cost, best, cost_mode, algorithm != SCAN)
    if is_full_scan:
        return best.rule_index, True
    if cost_mode == DISTANCE and len(index.nearest_bitmaps) > 0:
        best, is_conclusive = find_nearest_by_bitmap(
            tree, query, index.nearest_bitmaps, workspace.far_term_counts, base_cost, best
        )
        if is_conclusive:
            return best.rule_index, False
    best, is_from_scan = traverse_tree(
        tree, query, workspace.stack, base_cost, best, cost_mode, algorithm == RACE
    )
    return best.rule_index, is_from_scan


@inline
def _search_box_tree(
    index: RuleIndex,
    workspace: PredictWorkspace,
    rows: Float64Array,
    start: int,
    end: int,
    cost_mode: int,
) -> None:
    """Run the `box_queries` of the valid rows in [start, end), which is within one knot batch."""
    queries = workspace.box_queries
    pending_count = 0
    for row_index in range(start, end):
        if _get_row_error(rows, row_index, index.allows_all_missing) == NO_CLASS:
            query_index = row_index % KNOT_BATCH_SIZE
            point, knot_indices = queries.points[query_index], workspace.knot_indices[query_index]
            set_query_from_row(
                index.search_tree.layout, point, rows[row_index], knot_indices, cost_mode
            )
            queries.queue[pending_count] = query_index
            pending_count += 1
    bias_factor = WEIGHT_BITS_TO_DISTANCE if cost_mode == DISTANCE else 1.0
    run_queries(index.box_tree, queries, pending_count, bias_factor)
    rules = index.search_tree.rules
    for query_index in range(start % KNOT_BATCH_SIZE, (end - 1) % KNOT_BATCH_SIZE + 1):
        prefetch(rules, (queries.box_indices[query_index, 0] + 1) * rules.shape[1] + WEIGHT_COST)


@inline
def _find_best_rule_without_tree(
    index: RuleIndex,
    workspace: PredictWorkspace,
    rows: Float64Array,
    row_index: int,
    algorithm: int,
    cost_mode: int,
) -> tuple[int, bool]:
    """Return the same as `_find_best_rule`, for a rule base without a search tree."""
    tree = index.search_tree
    candidates = workspace.candidates
    candidate_count = TOO_MANY_TIES  # forces a full scan, unless an index lists the candidates
    row = rows[row_index]
    knot_indices = workspace.knot_indices[row_index % KNOT_BATCH_SIZE]
    use_index = algorithm >= SEARCH
    if use_index and cost_mode != MINIMUM and index.strategy == SearchStrategy.BOX_TREE:
        query_index = row_index % KNOT_BATCH_SIZE
        if cost_mode == DISTANCE or not workspace.is_batch_searched[0]:
            batch_end = min(row_index - query_index + KNOT_BATCH_SIZE, len(rows))
            end = row_index + 1 if cost_mode == DISTANCE else batch_end
            _search_box_tree(index, workspace, rows, row_index, end, cost_mode)
            workspace.is_batch_searched[0] = True
        candidate_count = count_query_ties(workspace.box_queries, query_index)
        candidates = workspace.box_queries.box_indices[query_index]
    elif use_index and cost_mode != DISTANCE and index.strategy == SearchStrategy.TERM_BITMAPS:
        candidate_count = list_firing_rules(
            tree.layout, index.term_bitmaps, row, knot_indices, workspace.scratch, candidates
        )
    # A single candidate wins, unless online learning has disabled it.
    if candidate_count == 1 and tree.rules[candidates[0], WEIGHT_COST] < INFINITE_COST:
        return candidates[0], False
    best = BestRule(NO_RULE, MAX_FIRING_COST)
    is_full_scan = candidate_count == TOO_MANY_TIES
    for candidate_index in range(tree.firing_count if is_full_scan else candidate_count):
        rule_index = candidate_index if is_full_scan else candidates[candidate_index]
        best = evaluate_candidate(tree, best, rule_index, rows, row_index, cost_mode)
    return best.rule_index, is_full_scan


@inline
def _search_grid(
    index: RuleIndex, workspace: PredictWorkspace, rows: Float64Array, row_index: int
) -> tuple[int, bool, bool]:
    """Return the candidate count, whether the winner is a candidate, and whether no rule fires."""
    layout, rules = index.search_tree.layout, index.search_tree.rules
    grid, block = index.grid_index, workspace.block
    use_minimum = index.cost_mode == MINIMUM
    row_offset = row_index % PROBE_BLOCK_SIZE
    if row_offset == 0:
        block_size = min(PROBE_BLOCK_SIZE, len(rows) - row_index)
        fuzzify_block(layout, grid, block, rows, row_index, block_size)
        prefetch_cells(grid, rules, block.best_antecedents, block_size, block.candidates)
    probe_args = (grid, rules, index.max_weight, block, row_offset, use_minimum)
    if is_dense_grid(grid):  # two calls, so that each is specialized for a constant `is_dense`
        candidate_count, is_conclusive, _ = probe_grid(*probe_args, True)
        return candidate_count, is_conclusive, False  # small weights are rounded to 0
    candidate_count, is_conclusive, probe_count = probe_grid(*probe_args, False)
    if is_conclusive or probe_count == 0:
        return candidate_count, is_conclusive, False
    row = rows[row_index]
    if candidate_count == 0 and has_probed_all_cells(layout, block, row, probe_count):
        return 0, False, True
    if len(index.term_bitmaps.bitmaps) == 0:
        return candidate_count, False, False
    find_lower_knots(layout, rows, row_index, workspace.knot_indices)
    firing_rules = workspace.candidates
    firing_count = list_firing_rules(
        layout, index.term_bitmaps, row, workspace.knot_indices[0], workspace.scratch, firing_rules
    )
    candidate_count, is_conclusive = score_firing_rules(
        layout, rules, block, row_offset, use_minimum, firing_rules[:firing_count]
    )
    return candidate_count, is_conclusive, firing_count == 0


@inline
def _predict_row(
    index: RuleIndex,
    workspace: PredictWorkspace,
    rows: Float64Array,
    row_index: int,
    algorithm: int,
    prediction: AnyArray,
) -> None:
    """Write a row's rule to `prediction`, with the class or error code to use if it has none."""
    block = workspace.block
    has_tree = index.strategy in TREE_STRATEGIES
    candidate_count, is_conclusive, is_unmatched = 0, False, False
    if algorithm >= SEARCH and index.strategy == SearchStrategy.GRID_INDEX:
        candidate_count, is_conclusive, is_unmatched = _search_grid(
            index, workspace, rows, row_index
        )
    if not has_tree and row_index % KNOT_BATCH_SIZE == 0:
        find_lower_knots(index.search_tree.layout, rows, row_index, workspace.knot_indices)
        workspace.is_batch_searched[0] = False
    rule_index = NO_RULE
    class_index = NO_CLASS
    cost_mode = index.cost_mode
    is_from_scan = False
    if is_conclusive:
        rule_index = block.candidates[0]
        if candidate_count > 1:
            tied_rules = block.candidates[:candidate_count]
            rule_index = break_tie(index.search_tree, tied_rules, rows, row_index, cost_mode)
    else:
        class_index = _get_row_error(rows, row_index, index.allows_all_missing)
        while class_index == NO_CLASS:  # a second iteration searches for the nearest rule
            if is_unmatched:
                is_unmatched = False
            elif has_tree:
                rule_index, is_from_scan = _find_best_rule(
                    index, workspace, rows, row_index, candidate_count, algorithm, cost_mode
                )
            else:
                rule_index, is_from_scan = _find_best_rule_without_tree(
                    index, workspace, rows, row_index, algorithm, cost_mode
                )
            if rule_index != NO_RULE or cost_mode == DISTANCE or not index.use_nearest:
                class_index = index.default_class
                break
            cost_mode = DISTANCE
            candidate_count = 0
    prediction["class_index"] = class_index
    prediction["entry_index"] = rule_index
    prediction["by_scan"] = is_from_scan
    prediction["covered"] = rule_index != NO_RULE and cost_mode != DISTANCE


@inline
def _prefetch_rule(index: RuleIndex, rule_index: int) -> None:
    prefetch(index.consequents, rule_index)
    column_count = index.rule_stats.shape[1]
    for column in range(0, column_count + _FLOATS_PER_CACHE_LINE - 1, _FLOATS_PER_CACHE_LINE):
        prefetch(index.rule_stats, rule_index * column_count + column)


@kernel
def pack_predict_args(items: PredictArgs) -> KernelArgs[PredictArgs]:
    """Pack the first argument of `predict_rows`."""
    return KernelArgs(items)


@kernel
def predict_rows(
    args: KernelArgs[PredictArgs],
    rows: Float64Array,
    predictions: AnyArray,
    probabilities: Float64Array,
    novel_mask: BoolArray,
) -> None:
    """Classify `rows`, (row_count, feature_count), and fill the arrays of a `PredictionBatch`.

    `predictions` is (row_count,), `probabilities` is (row_count, class_count) and `novel_mask` is
    (row_count, feature_count). The last two are skipped if they have no rows.
    """
    index, workspace, algorithm = args.items
    prefetch_grid_weights(index.grid_index, len(rows))
    for row_index in range(len(rows)):
        _predict_row(index, workspace, rows, row_index, algorithm, predictions[row_index])
    for row_index in range(len(rows)):  # a separate loop, so that its cache misses overlap
        if row_index + _PREFETCH_ROW_COUNT < len(probabilities):
            _prefetch_rule(index, predictions[row_index + _PREFETCH_ROW_COUNT]["entry_index"])
        prediction = predictions[row_index]
        rule_index = prediction["entry_index"]
        if rule_index != NO_RULE:
            prediction["class_index"] = index.consequents[rule_index]
        prediction["novel"] = len(novel_mask) > 0 and mark_novel_values(
            index.search_tree.layout, rows, row_index, novel_mask
        )
        if len(probabilities) > 0 and rule_index != NO_RULE:
            is_covered = prediction["covered"]
            write_probabilities(
                index.rule_stats,
                rule_index,
                index.calibration,
                is_covered,
                probabilities,
                row_index,
            )
        elif len(probabilities) > 0:
            for class_index in range(len(index.priors)):
                probabilities[row_index, class_index] = index.priors[class_index]
