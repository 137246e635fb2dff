"""The first stage of Algorithm 3: looks up the best-matching antecedent and its best neighbors.

A few look-ups classify most examples. The index requires strong partitions and rules without
don't-care conditions. It computes in floating point, so near ties are left to the exact costs.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.hashing import allocate_slots, find_row, get_slot_row, hash_row, insert_rows
from ruleengine.jit.intrinsics import bits_to_float, count_trailing_zeros, prefetch
from ruleengine.rules.kernels.layout import (
    ANY,
    FIRST_TERM,
    FUZZY_TOP_BITS,
    LOW_BITS,
    PEAK,
    SLOPE,
    STEP,
    AntecedentLayout,
    compare_fields,
    find_category_term,
    get_term,
)
from ruleengine.rules.kernels.search_tree import WEIGHT_BITS
from ruleengine.utils.typing import Float64Array, Int32Array, Int64Array

WEIGHT_STEP = 1 / 65535  # a dense grid quantizes weights to 16 bits, to stay in the CPU cache
PROBE_BLOCK_SIZE = 128  # rows fuzzified together, feature by feature, so that the loops vectorize

# A dense grid may have _BASE_GRID_CELLS plus _MAX_CELLS_PER_RULE for each rule, up to the maximum.
_MAX_GRID_CELLS = 1 << 22
_MAX_CELLS_PER_RULE = 32
_BASE_GRID_CELLS = 1 << 16
# While its weights fit in the CPU cache, a grid is faster than hashing even if it is sparser.
_MAX_CACHED_GRID_CELLS = 1 << 19
_MAX_CACHED_CELLS_PER_RULE = 512
_WEIGHTS_PER_CACHE_LINE = 32
_CATEGORY_OFFSET = 1 << 40

_MAX_PROBED_CELLS = PROBE_BLOCK_SIZE
# Limit the hash look-ups while no rule is found: the tree is then faster, especially a small one.
_BASE_MAX_PROBES = 32
_RULES_PER_EXTRA_PROBE = 8192
# The number of hash look-ups that takes as long as listing the firing rules from term bitmaps.
_BASE_BITMAP_PROBES = 16
_RULES_PER_BITMAP_PROBE = 128
_LINEAR_SEARCH_THRESHOLD = 8  # categories
_TIE_TOLERANCE = 2 * WEIGHT_STEP  # well above floating-point and weight quantization errors

_POSITION, _MAX_SECONDARY_DEGREE = range(2)  # rows of `ProbeBlock.scratch`
_FIRING_STRENGTH, _SCORE = range(2)  # rows of `ProbeBlock.degrees`
_ALL_FEATURES, _PENDING_FEATURES = range(2)  # rows of `ProbeBlock.fuzzy_features`


class GridIndex(NamedTuple):
    """Maps an antecedent to its rule: in a dense grid if all antecedents fit, else by hashing.

    In both cases a cell is `origin` plus the sum of term * stride, so one addition gives a
    neighbor. Each known category also adds `category_offset`, which leaves a dense grid's cell
    negative if a category is unseen. For a hash table, `origin` and `category_offset` are 0.
    """

    word_count: int  # words per cell; 0 if the index does not apply
    word_indices: Int64Array  # (feature_count,)
    strides: Int64Array  # (feature_count,)
    origin: int
    category_offset: int
    slots: Int64Array  # (slot_count,): the hash table; empty for a dense grid
    grid_weights: NDArray[np.uint16]  # (cell_count,), in WEIGHT_STEP; empty for a hash table
    grid_rules: Int32Array  # (cell_count,): rule indices; empty for a hash table


class ProbeBlock(NamedTuple):
    """Scratch arrays for a block of rows, and for the cells probed for the current row."""

    # (feature_count, block_size + 8): the second-best label's degree, negated for the lower label
    secondary_degrees: Float64Array
    scratch: Float64Array  # (2, block_size)
    best_antecedents: Int64Array  # (word_count, block_size): each row's best-matching cell
    probed_cells: Int64Array  # (_MAX_PROBED_CELLS + 1, word_count)
    degrees: Float64Array  # (2, _MAX_PROBED_CELLS + 1)
    candidates: Int64Array  # (_MAX_PROBED_CELLS + 1,)
    # (2, fuzzy_feature_count): all fuzzy features, and those still to probe for the current row
    fuzzy_features: Int64Array
    max_empty_probes: int  # in a hash table, while no rule is found


def make_empty_grid_index() -> GridIndex:
    empty = np.zeros(0, np.int64)
    return GridIndex(0, empty, empty, 0, 0, empty, np.zeros(0, np.uint16), np.zeros(0, np.int32))


def build_grid_index(layout: AntecedentLayout, rules: Int64Array) -> GridIndex:
    fields = layout.fields
    cell_count = math.prod(fields["count"].tolist())
    max_cells = min(_MAX_GRID_CELLS, _BASE_GRID_CELLS + _MAX_CELLS_PER_RULE * len(rules))
    max_cached_cells = min(_MAX_CACHED_GRID_CELLS, _MAX_CACHED_CELLS_PER_RULE * len(rules))
    if not 0 < cell_count <= max(max_cells, max_cached_cells):
        word_count = layout.masks.shape[1]
        slots = allocate_slots(len(rules))
        insert_rows(slots, rules, word_count)
        return make_empty_grid_index()._replace(
            word_count=word_count,
            word_indices=fields["word"].copy(),
            strides=1 << fields["shift"],
            slots=slots,
        )
    strides = cell_count // np.cumprod(fields["count"])
    categorical_count = int((~fields["is_continuous"]).sum())
    grid = make_empty_grid_index()._replace(
        word_count=1,
        word_indices=np.zeros_like(strides),
        strides=strides,
        origin=-FIRST_TERM * int(strides.sum()) - _CATEGORY_OFFSET * categorical_count,
        category_offset=_CATEGORY_OFFSET,
        grid_weights=np.zeros(cell_count, np.uint16),
        grid_rules=np.zeros(cell_count, np.int32),
    )
    _fill_grid(layout, rules, grid)
    return grid


def allocate_probe_block(
    layout: AntecedentLayout, row_count: int, rule_count: int, has_term_bitmaps: bool
) -> ProbeBlock:
    if has_term_bitmaps:
        max_empty_probes = _BASE_BITMAP_PROBES + rule_count // _RULES_PER_BITMAP_PROBE
    else:
        max_empty_probes = _BASE_MAX_PROBES + rule_count // _RULES_PER_EXTRA_PROBE
    block_size = min(row_count, PROBE_BLOCK_SIZE)
    word_count = layout.masks.shape[1]
    fuzzy_indices = np.flatnonzero(layout.fields["is_continuous"])
    return ProbeBlock(
        # Padded, because power-of-two strides cause cache conflicts.
        secondary_degrees=np.empty((len(layout.fields), block_size + 8)),
        scratch=np.empty((2, block_size)),
        best_antecedents=np.empty((word_count, block_size), np.int64),
        probed_cells=np.empty((_MAX_PROBED_CELLS + 1, word_count), np.int64),
        degrees=np.empty((2, _MAX_PROBED_CELLS + 1)),
        candidates=np.empty(_MAX_PROBED_CELLS + 1, np.int64),
        fuzzy_features=np.stack([fuzzy_indices, fuzzy_indices]),
        max_empty_probes=max_empty_probes,
    )


@inline
def compute_cell_index(
    layout: AntecedentLayout, rules: Int64Array, rule_index: int, grid: GridIndex
) -> int:
    """Return a rule's cell in a dense grid. It is negative for MISSING, which is never probed."""
    cell_index = 0
    for feature_index in range(len(layout.fields)):
        offset = get_term(rules, rule_index, layout.fields[feature_index]) - FIRST_TERM
        cell_index += offset * grid.strides[feature_index] if offset >= 0 else -_CATEGORY_OFFSET
    return cell_index


@kernel
def _fill_grid(layout: AntecedentLayout, rules: Int64Array, grid: GridIndex) -> None:
    """Write `rules`, (rule_count, word_count + 2), to `grid.grid_weights` and `grid.grid_rules`."""
    for rule_index in range(len(rules)):
        cell_index = compute_cell_index(layout, rules, rule_index, grid)
        if cell_index >= 0:
            weight = bits_to_float(rules[rule_index, WEIGHT_BITS])
            grid.grid_weights[cell_index] = int(weight / WEIGHT_STEP)
            grid.grid_rules[cell_index] = rule_index


@inline
def is_dense_grid(grid: GridIndex) -> bool:
    return len(grid.grid_rules) > 0


@inline
def lookup_hashed_rule(
    grid: GridIndex, rules: Int64Array, antecedents: Int64Array, row_index: int
) -> tuple[int, float]:
    """Return the index and weight of the rule for `antecedents[row_index]`, or -1 and 0."""
    rule_index = find_row(grid.slots, rules, antecedents, row_index, grid.word_count)
    weight_column = rules.shape[1] + WEIGHT_BITS
    return rule_index, bits_to_float(rules[rule_index, weight_column]) if rule_index >= 0 else 0.0


@inline
def prefetch_cells(
    grid: GridIndex, rules: Int64Array, cells: Int64Array, row_count: int, scratch: Int64Array
) -> None:
    """Prefetch the memory that looking up the first `row_count` columns of `cells` will read."""
    if is_dense_grid(grid):
        for offset in range(row_count):
            prefetch(grid.grid_weights, cells[0, offset])
            prefetch(grid.grid_rules, cells[0, offset])
        return
    for offset in range(row_count):
        scratch[offset] = hash_row(cells.T, offset, grid.word_count) & (len(grid.slots) - 1)
        prefetch(grid.slots, scratch[offset])
    for offset in range(row_count):
        prefetch(rules, get_slot_row(grid.slots, scratch[offset]) * rules.shape[1])


@inline
def prefetch_grid_weights(grid: GridIndex, row_count: int) -> None:
    """Prefetch a dense grid's weights sequentially if the batch would read most of them anyway."""
    for cell_index in range(0, len(grid.grid_weights), _WEIGHTS_PER_CACHE_LINE):
        if row_count * _WEIGHTS_PER_CACHE_LINE < len(grid.grid_weights):
            return
        prefetch(grid.grid_weights, cell_index)


@inline
def fuzzify_block(
    layout: AntecedentLayout,
    grid: GridIndex,
    block: ProbeBlock,
    rows: Float64Array,
    first_row: int,
    row_count: int,
) -> None:
    """Write the best antecedents and secondary degrees of `row_count` rows to `block`.

    A non-finite value gives a secondary degree of NaN, and a maximum secondary degree of 1.
    """
    columns = block.secondary_degrees  # holds the transposed rows until they are overwritten
    cells = block.best_antecedents
    knots = layout.knots
    positions = block.scratch[_POSITION]
    max_degrees = block.scratch[_MAX_SECONDARY_DEGREE]
    for offset in range(row_count):
        row = rows[first_row + offset]
        for feature_index in range(len(row)):
            columns[feature_index, offset] = row[feature_index]
        max_degrees[offset] = 0.0
        for word_index in range(grid.word_count):
            cells[word_index, offset] = grid.origin
    for feature_index in range(len(layout.fields)):
        field = layout.fields[feature_index]
        values = columns[feature_index]
        start, knot_count = field["start"], field["count"]
        stride = grid.strides[feature_index]
        words = cells[grid.word_indices[feature_index]]
        if field["is_continuous"]:
            for offset in range(row_count):
                positions[offset] = values[offset] * 0.0  # NaN unless the value is finite
            for knot_index in range(start, start + knot_count - 1):
                peak, slope = knots[knot_index, PEAK], knots[knot_index, SLOPE]
                for offset in range(row_count):
                    fraction = (values[offset] - peak) * slope
                    fraction = fraction if fraction > 0.0 else 0.0
                    positions[offset] += fraction if fraction < 1.0 else 1.0
            for offset in range(row_count):
                nearest_step = np.rint(positions[offset] if positions[offset] > 0.0 else 0.0)
                values[offset] = positions[offset] - nearest_step
                words[offset] += (FIRST_TERM + np.int32(nearest_step)) * stride  # vectorizes
                degree = abs(values[offset]) if positions[offset] >= 0.0 else 1.0
                max_degrees[offset] = (
                    degree if degree > max_degrees[offset] else max_degrees[offset]
                )
        elif knot_count <= _LINEAR_SEARCH_THRESHOLD:
            for knot_index in range(start, start + knot_count):
                category = knots[knot_index, PEAK]
                increment = int(knots[knot_index, STEP]) * stride + grid.category_offset
                for offset in range(row_count):
                    words[offset] += increment if values[offset] == category else 0
        else:
            for offset in range(row_count):
                term = find_category_term(layout, field, values[offset])
                is_known = term != ANY
                words[offset] += term * stride + grid.category_offset * is_known


@inline
def _compute_secondary_gain(secondary_degree: float, use_minimum: bool) -> float:
    """Return the second-best label's effect on a firing strength: a factor, or an upper bound."""
    degree = abs(secondary_degree)
    return degree if use_minimum else degree / (1.0 - degree)


@inline
def _compute_min_strength(best_score: float, max_weight: float) -> float:
    """Return the firing strength that a rule needs to compete with `best_score`."""
    return max(best_score - _TIE_TOLERANCE, _TIE_TOLERANCE) / max_weight


@inline
def _lookup_cell(
    grid: GridIndex, rules: Int64Array, cells: Int64Array, probe_index: int, is_dense: bool
) -> tuple[int, float]:
    """Return a cell's rule index, or in a dense grid its cell index, and its weight."""
    if is_dense:
        return cells[probe_index, 0], grid.grid_weights[cells[probe_index, 0]] * WEIGHT_STEP
    return lookup_hashed_rule(grid, rules, cells, probe_index)


@inline
def _pop_strongest_feature(block: ProbeBlock, row_offset: int, pending_count: int) -> int:
    """Remove and return the pending feature with the largest secondary degree."""
    pending_features = block.fuzzy_features[_PENDING_FEATURES]
    best_index, max_degree = 0, 0.0
    for index in range(pending_count):
        degree = abs(block.secondary_degrees[pending_features[index], row_offset])
        best_index = index if degree > max_degree else best_index
        max_degree = degree if degree > max_degree else max_degree
    feature_index = pending_features[best_index]
    pending_features[best_index] = pending_features[pending_count - 1]
    return int(feature_index)


@inline
def _probe_neighbors(
    grid: GridIndex,
    rules: Int64Array,
    max_weight: float,
    block: ProbeBlock,
    row_offset: int,
    use_minimum: bool,
    is_dense: bool,
) -> tuple[int, float, bool]:
    """Look up every cell that could compete with the first.

    Returns the number of probed cells, the best score, and whether no such cell was left out.
    """
    cells = block.probed_cells
    strengths = block.degrees[_FIRING_STRENGTH]
    scores = block.degrees[_SCORE]
    best_score = scores[0]
    min_strength = _compute_min_strength(best_score, max_weight)
    min_degree = min_strength if use_minimum else min_strength / (1.0 + min_strength)
    pending_count = 0
    for feature_index in block.fuzzy_features[_ALL_FEATURES]:  # a branchless filter
        block.fuzzy_features[_PENDING_FEATURES, pending_count] = feature_index
        pending_count += abs(block.secondary_degrees[feature_index, row_offset]) >= min_degree
    probe_count = 1
    while pending_count > 0:
        feature_index = _pop_strongest_feature(block, row_offset, pending_count)
        pending_count -= 1
        secondary_degree = block.secondary_degrees[feature_index, row_offset]
        gain = _compute_secondary_gain(secondary_degree, use_minimum)
        step = grid.strides[feature_index] * (1 if secondary_degree > 0.0 else -1)
        if gain < min_strength:
            break
        for probe_index in range(probe_count):
            strength = (
                min(strengths[probe_index], gain) if use_minimum else strengths[probe_index] * gain
            )
            # In a dense grid, the look-up is cheaper than this branch.
            if not is_dense and strength < min_strength:
                continue
            if probe_count == _MAX_PROBED_CELLS or (
                not is_dense and best_score == 0.0 and probe_count >= block.max_empty_probes
            ):
                return probe_count, best_score, False
            for word_index in range(1 if is_dense else grid.word_count):
                has_field = word_index == grid.word_indices[feature_index]
                cells[probe_count, word_index] = cells[probe_index, word_index] + step * has_field
            block.candidates[probe_count], weight = _lookup_cell(
                grid, rules, cells, probe_count, is_dense
            )
            score = strength * weight
            strengths[probe_count] = strength
            scores[probe_count] = score
            best_score = max(best_score, score)
            probe_count += strength >= min_strength
        min_strength = _compute_min_strength(best_score, max_weight)
    return probe_count, best_score, True


@inline
def probe_grid(
    grid: GridIndex,
    rules: Int64Array,
    max_weight: float,
    block: ProbeBlock,
    row_offset: int,
    use_minimum: bool,
    is_dense: bool,
) -> tuple[int, bool, int]:
    """Write the rules that nearly tie for the best score of a row to `block.candidates`.

    Returns their number, whether the winning rule is certain to be among them, and the number of
    probed cells.
    """
    max_degree = block.scratch[_MAX_SECONDARY_DEGREE, row_offset]
    candidates = block.candidates
    if max_degree >= 1.0 or block.best_antecedents[0, row_offset] < 0:
        return 0, False, 0
    for word_index in range(1 if is_dense else grid.word_count):
        block.probed_cells[0, word_index] = block.best_antecedents[word_index, row_offset]
    # Under the product t-norm, strengths are relative to that of the best antecedent.
    block.degrees[_FIRING_STRENGTH, 0] = 1.0 - max_degree if use_minimum else 1.0
    candidates[0], weight = _lookup_cell(grid, rules, block.probed_cells, 0, is_dense)
    best_score = block.degrees[_FIRING_STRENGTH, 0] * weight
    block.degrees[_SCORE, 0] = best_score
    probe_count, is_complete = 1, True
    max_gain = _compute_secondary_gain(max_degree, use_minimum)
    if max_gain >= _compute_min_strength(best_score, max_weight):
        probe_count, best_score, is_complete = _probe_neighbors(
            grid, rules, max_weight, block, row_offset, use_minimum, is_dense
        )

    candidate_count, is_conclusive = _keep_best_candidates(block, probe_count, best_score)
    if is_dense:
        for index in range(candidate_count):
            candidates[index] = grid.grid_rules[candidates[index]]
    return candidate_count, is_complete and is_conclusive, probe_count


@inline
def _keep_best_candidates(block: ProbeBlock, count: int, best_score: float) -> tuple[int, bool]:
    """Keep the candidates that nearly tie. Return their number, and whether scores are reliable."""
    kept_count = 0
    min_score = max(best_score - _TIE_TOLERANCE, 0.0)
    for index in range(count):  # a branchless filter
        block.candidates[kept_count] = block.candidates[index]
        kept_count += block.degrees[_SCORE, index] > min_score
    return kept_count, best_score > 2 * _TIE_TOLERANCE


@inline
def score_firing_rules(
    layout: AntecedentLayout,
    rules: Int64Array,
    block: ProbeBlock,
    row_offset: int,
    use_minimum: bool,
    rule_indices: Int64Array,
) -> tuple[int, bool]:
    """Complete an inconclusive `probe_grid` in a hash table, given all rules that fire for the row.

    Returns the number of candidates, and whether the winning rule is certain to be among them.
    """
    count, best_score = 0, 0.0
    for rule_index in rule_indices:
        strength = block.degrees[_FIRING_STRENGTH, 0]
        for word_index in range(layout.masks.shape[1]):
            differing_fields = layout.masks[FUZZY_TOP_BITS, word_index] & compare_fields(
                rules[rule_index, word_index],
                block.probed_cells[0, word_index],
                layout.masks[LOW_BITS, word_index],
            )
            while differing_fields:
                bit_index = count_trailing_zeros(differing_fields)
                differing_fields &= differing_fields - 1
                degree = block.secondary_degrees[
                    layout.feature_by_bit[word_index, bit_index], row_offset
                ]
                gain = _compute_secondary_gain(degree, use_minimum)
                strength = min(strength, gain) if use_minimum else strength * gain
        score = strength * bits_to_float(rules[rule_index, rules.shape[1] + WEIGHT_BITS])
        block.candidates[count], block.degrees[_SCORE, count] = rule_index, score
        best_score = max(best_score, score)
        count += score > best_score - _TIE_TOLERANCE
        if count == _MAX_PROBED_CELLS:
            return 0, False
    return _keep_best_candidates(block, count, best_score)


@inline
def has_probed_all_cells(
    layout: AntecedentLayout, block: ProbeBlock, row: Float64Array, probe_count: int
) -> bool:
    """Return whether `probe_grid` in a hash table looked up every antecedent that `row` matches."""
    has_missing_value = False
    for feature_index in range(len(row)):
        has_missing_value |= np.isnan(row[feature_index])
    # A secondary degree of 0 may be a rounding error, so compare each value with its best peak.
    ambiguous_count = 0
    for feature_index in block.fuzzy_features[_ALL_FEATURES]:
        field = layout.fields[feature_index]
        label_index = get_term(block.probed_cells, 0, field) - FIRST_TERM
        value, peak = row[feature_index], layout.knots[field["start"] + label_index, PEAK]
        ambiguous_count += (value < peak) & (label_index > 0)
        ambiguous_count += (value > peak) & (label_index < field["count"] - 1)
    return not has_missing_value and probe_count >> min(ambiguous_count, 63) == 1
