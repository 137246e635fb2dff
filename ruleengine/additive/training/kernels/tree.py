"""Fits one boosting step to a table's histogram, in each SIMD lane independently.

The step is an oblivious tree with one split on each axis. Its splits are optimized one axis at a
time, given the others, which divide the table into up to four contexts.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import inline
from ruleengine.jit.random import extract_uniform, generate_random_bits
from ruleengine.jit.simd import (
    HALF_LANE_COUNT,
    SimdVector,
    broadcast_half,
    load_half,
    select_if_greater,
    store_vector,
)
from ruleengine.utils.typing import AnyArray, Float32Array

LANES = HALF_LANE_COUNT
PAIR_SIZE = 2 * LANES  # a vector of gradients, followed by one of hessians
MAX_CONTEXTS = 4

_INNER_SUMS = MAX_CONTEXTS * PAIR_SIZE  # the offset of `TreeWorkspace.sums[1]`
_MAX_STEP = 4.0
_CUT_STRIDE = 3  # a tree tries every third cut of a long axis, which makes the trees differ
_MIN_STRIDED_TERMS = 13
_CATEGORY_PENALTY_FACTOR = 4.0  # of the L2 penalty, where each category gets its own leaves

TRAINING_TABLE_DTYPE = np.dtype(
    [
        ("start", np.int64),  # the table's first row in `values`
        ("cell_count", np.int64),
        ("axis_count", np.int64),
        # These three are by axis. An absent axis has one term, which is inside every split.
        ("term_counts", np.int64, 3),
        ("strides", np.int64, 3),
        ("is_ordered", np.int64, 3),  # 1 if the terms after the missing one are in order
        ("continuous_count", np.int64),
        # These two are by continuous axis.
        ("fraction_rows", np.int64, 3),
        ("continuous_strides", np.int64, 3),
        ("chain_start", np.int64),  # the table's range of monotone chains
        ("chain_end", np.int64),
        ("learning_rate", np.float32),
        ("l2_penalty", np.float32),
        ("max_ramp", np.float32),  # the widest fading of a cut, as a fraction of the axis
        ("tree_count", np.int64),  # in one step; 0 for `fit_cells`
    ],
    align=True,
)


class TreeWorkspace(NamedTuple):
    masks: Float32Array  # (3, max_terms, LANES): 1 for the terms on the inner side of each split
    marginals: Float32Array  # (max_terms, MAX_CONTEXTS, PAIR_SIZE): sums over the other axes
    sums: Float32Array  # (2, MAX_CONTEXTS, PAIR_SIZE): of all terms, and of the inner ones
    leaves: Float32Array  # (max_terms, MAX_CONTEXTS, LANES)


@inline
def add_vector(array: Float32Array, offset: int, vector: SimdVector) -> None:
    store_vector(array, offset, load_half(array, offset) + vector)


@inline
def _compute_leaf(gradient: SimdVector, hessian: SimdVector, l2_penalty: SimdVector) -> SimdVector:
    """Return the Newton step, limited because the hessian of a rare class is close to 0."""
    zero, high, low = broadcast_half(0), broadcast_half(_MAX_STEP), broadcast_half(-_MAX_STEP)
    step = zero - gradient / (select_if_greater(hessian, zero, hessian, zero) + l2_penalty)
    return select_if_greater(step, high, high, select_if_greater(low, step, low, step))


@inline
def _get_other_axes(axis: int) -> tuple[int, int]:
    """Return the other axes for an outer and an inner loop. In a pair, the outer one is absent."""
    return (2, 1) if axis == 0 else (2, 0) if axis == 1 else (0, 1)


@inline
def _sum_marginals(
    table: AnyArray, histogram: Float32Array, group: int, axis: int, workspace: TreeWorkspace
) -> None:
    """Write `marginals` for `axis`. Contexts 0 and 1 are inside the outer axis's split."""
    outer, inner = _get_other_axes(axis)
    masks, marginals = workspace.masks, workspace.marginals
    cell_size = histogram.shape[1]
    zero = broadcast_half(0)
    inner_step = table["strides"][inner] * cell_size
    for term in range(table["term_counts"][axis]):
        for part in (0, LANES):
            both = outer_only = inner_only = neither = zero
            for outer_term in range(table["term_counts"][outer]):
                cell = term * table["strides"][axis] + outer_term * table["strides"][outer]
                offset = cell * cell_size + group * PAIR_SIZE + part
                inside = total = zero
                for inner_term in range(table["term_counts"][inner]):
                    value = load_half(histogram, offset + inner_term * inner_step)
                    inside = inside + value * load_half(masks[inner], inner_term * LANES)
                    total = total + value
                mask = load_half(masks[outer], outer_term * LANES)
                outside = total - inside
                both, outer_only = both + inside * mask, outer_only + outside * mask
                inner_only, neither = inner_only + inside, neither + outside
            offset = term * MAX_CONTEXTS * PAIR_SIZE + part
            store_vector(marginals, offset, both)
            store_vector(marginals, offset + PAIR_SIZE, outer_only)
            store_vector(marginals, offset + 2 * PAIR_SIZE, inner_only - both)
            store_vector(marginals, offset + 3 * PAIR_SIZE, neither - outer_only)


@inline
def _add_marginals(
    workspace: TreeWorkspace, term: int, size: int, factor: SimdVector, start: int
) -> None:
    for offset in range(0, size, LANES):
        marginal = load_half(workspace.marginals, term * MAX_CONTEXTS * PAIR_SIZE + offset)
        add_vector(workspace.sums, start + offset, factor * marginal)


@inline
def _compute_split_gain(
    workspace: TreeWorkspace, size: int, missing_factor: float, l2_penalty: SimdVector
) -> SimdVector:
    """Return the gain of the split whose inner side is `sums[1]` and a multiple of term 0."""
    sums, factor = workspace.sums, broadcast_half(missing_factor)
    gain = broadcast_half(0)
    for offset in range(0, size, PAIR_SIZE):
        inner_offset = _INNER_SUMS + offset
        gradient = load_half(sums, inner_offset) + factor * load_half(workspace.marginals, offset)
        hessian = load_half(sums, inner_offset + LANES)
        hessian = hessian + factor * load_half(workspace.marginals, offset + LANES)
        outer_gradient = load_half(sums, offset) - gradient
        outer_hessian = load_half(sums, offset + LANES) - hessian
        gain = gain + gradient * gradient / (hessian + l2_penalty)
        gain = gain + outer_gradient * outer_gradient / (outer_hessian + l2_penalty)
    return gain


@inline
def _write_masks(
    table: AnyArray, axis: int, split: tuple[SimdVector, SimdVector], seed: int, masks: Float32Array
) -> None:
    """Write each term's degree inside `split`: its term, and 1 if a missing value is inside.

    A cut fades over a random number of terms, which makes the sum of the trees smoother.
    """
    term_count = table["term_counts"][axis]
    zero, half, one = broadcast_half(0), broadcast_half(0.5), broadcast_half(1)
    split_term, has_missing = split
    ramp_width = max(table["max_ramp"] * term_count * extract_uniform(seed, 1) ** 2, 1.0)
    slope = broadcast_half(1 / ramp_width)
    for term in range(term_count):
        distance = split_term - broadcast_half(term)
        if not table["is_ordered"][axis]:
            mask = select_if_greater(distance * distance, zero, zero, one)
        elif term == 0:
            mask = has_missing
        else:
            mask = half + slope * (distance + half)
            mask = select_if_greater(mask, one, one, select_if_greater(zero, mask, zero, mask))
        store_vector(masks, term * LANES, mask)


@inline
def _optimize_split(table: AnyArray, axis: int, seed: int, workspace: TreeWorkspace) -> SimdVector:
    """Write the best masks of `axis`, given `marginals`, and return the tree's gain.

    An ordered axis is cut at one of a random subset of its terms. On another axis, one term is
    separated from the rest.
    """
    term_count, is_ordered = table["term_counts"][axis], bool(table["is_ordered"][axis])
    size = PAIR_SIZE << (table["axis_count"] - 1)
    zero, one = broadcast_half(0), broadcast_half(1)
    l2_penalty = broadcast_half(table["l2_penalty"])
    workspace.sums[:] = 0
    for term in range(term_count):
        _add_marginals(workspace, term, size, one, 0)
    has_missing = is_ordered and workspace.marginals[0, : size // PAIR_SIZE, LANES:].sum() > 0
    cut_stride = _CUT_STRIDE if is_ordered and term_count >= _MIN_STRIDED_TERMS else 1
    next_cut = 1 + seed % cut_stride if is_ordered else 0
    best_gain, best_term, best_missing = zero, zero, zero
    for term in range(int(is_ordered), term_count):
        if not is_ordered:
            for offset in range(0, size, LANES):
                store_vector(workspace.sums, _INNER_SUMS + offset, zero)
        _add_marginals(workspace, term, size, one, _INNER_SUMS)
        if term == next_cut or term == term_count - 1:
            next_cut += cut_stride
            for missing_factor in range(1 + has_missing):
                gain = _compute_split_gain(workspace, size, missing_factor, l2_penalty)
                best_term = select_if_greater(gain, best_gain, broadcast_half(term), best_term)
                best_missing = select_if_greater(
                    gain, best_gain, broadcast_half(missing_factor), best_missing
                )
                best_gain = select_if_greater(gain, best_gain, gain, best_gain)
    _write_masks(table, axis, (best_term, best_missing), seed, workspace.masks[axis])
    return best_gain


@inline
def _write_split_leaves(table: AnyArray, axis: int, workspace: TreeWorkspace) -> None:
    term_count, masks, sums = table["term_counts"][axis], workspace.masks[axis], workspace.sums
    size = PAIR_SIZE << (table["axis_count"] - 1)
    rate, l2_penalty = broadcast_half(table["learning_rate"]), broadcast_half(table["l2_penalty"])
    sums[1] = 0
    for term in range(term_count):
        _add_marginals(workspace, term, size, load_half(masks, term * LANES), _INNER_SUMS)
    for context in range(MAX_CONTEXTS):
        offset = context * PAIR_SIZE
        gradient = load_half(sums, _INNER_SUMS + offset)
        hessian = load_half(sums, _INNER_SUMS + offset + LANES)
        inner_leaf = rate * _compute_leaf(gradient, hessian, l2_penalty)
        outer_gradient = load_half(sums, offset) - gradient
        outer_hessian = load_half(sums, offset + LANES) - hessian
        outer_leaf = rate * _compute_leaf(outer_gradient, outer_hessian, l2_penalty)
        for term in range(term_count):
            leaf = outer_leaf + load_half(masks, term * LANES) * (inner_leaf - outer_leaf)
            store_vector(workspace.leaves, (term * MAX_CONTEXTS + context) * LANES, leaf)


@inline
def _write_newton_steps(
    table: AnyArray,
    sums: Float32Array,
    steps: Float32Array,
    offsets: range,
    l2_penalty: float,
) -> None:
    """Write a separate step at each of `offsets`, from the pair at twice that offset in `sums`."""
    rate, penalty = broadcast_half(table["learning_rate"]), broadcast_half(l2_penalty)
    for offset in offsets:
        gradient, hessian = load_half(sums, 2 * offset), load_half(sums, 2 * offset + LANES)
        store_vector(steps, offset, rate * _compute_leaf(gradient, hessian, penalty))


@inline
def _add_leaves(
    table: AnyArray,
    histogram: Float32Array,
    steps: Float32Array,
    group: int,
    axis: int,
    workspace: TreeWorkspace,
) -> None:
    """Add the tree to `steps`, and update the gradients in `histogram` for the next tree."""
    outer, inner = _get_other_axes(axis)
    masks, leaves, width = workspace.masks, workspace.leaves, steps.shape[1]
    for term in range(table["term_counts"][axis]):
        offset = term * MAX_CONTEXTS * LANES
        both, outer_only = load_half(leaves, offset), load_half(leaves, offset + LANES)
        inner_only, neither = (
            load_half(leaves, offset + 2 * LANES),
            load_half(leaves, offset + 3 * LANES),
        )
        for outer_term in range(table["term_counts"][outer]):
            mask = load_half(masks[outer], outer_term * LANES)
            outside = neither + mask * (outer_only - neither)
            difference = inner_only + mask * (both - inner_only) - outside
            first_cell = term * table["strides"][axis] + outer_term * table["strides"][outer]
            for inner_term in range(table["term_counts"][inner]):
                step = outside + load_half(masks[inner], inner_term * LANES) * difference
                offset = (first_cell + inner_term * table["strides"][inner]) * width + group * LANES
                add_vector(steps, offset, step)
                add_vector(histogram, 2 * offset, step * load_half(histogram, 2 * offset + LANES))


@inline
def _draw_splits(table: AnyArray, seed: int, masks: Float32Array) -> None:
    for axis in range(3):
        term_count = table["term_counts"][axis]
        cut = 1 + generate_random_bits(seed + axis) % max(term_count - 2, 1)
        for term in range(term_count if table["axis_count"] > 1 or axis else 0):
            if table["is_ordered"][axis]:
                is_inside = term <= cut
            else:
                is_inside = term_count == 1 or generate_random_bits(seed + 3 * term + axis) & 1 == 1
            store_vector(masks[axis], term * LANES, broadcast_half(is_inside))


@inline
def fit_tree(
    table: AnyArray,
    histogram: Float32Array,
    steps: Float32Array,
    group: int,
    seed: int,
    workspace: TreeWorkspace,
) -> SimdVector:
    """Add a tree to the lanes of `group` in `steps`, and return its gain.

    `histogram` is (cell_count, 2 * width), and `steps` is (cell_count, width).
    """
    # An interaction has no marginal effect on one axis, so the search starts from random splits.
    _draw_splits(table, seed, workspace.masks)
    axis_count = table["axis_count"]
    axis = seed % axis_count
    gain = broadcast_half(0)
    for _ in range(axis_count + (axis_count > 1)):
        axis = (axis + 1) % axis_count
        _sum_marginals(table, histogram, group, axis, workspace)
        gain = _optimize_split(table, axis, seed >> 8, workspace)
    if table["is_ordered"][axis]:
        _write_split_leaves(table, axis, workspace)
    else:
        offsets = range(0, table["term_counts"][axis] * MAX_CONTEXTS * LANES, LANES)
        l2_penalty = _CATEGORY_PENALTY_FACTOR * table["l2_penalty"]
        _write_newton_steps(table, workspace.marginals, workspace.leaves, offsets, l2_penalty)
    _add_leaves(table, histogram, steps, group, axis, workspace)
    return gain


@inline
def fit_cells(table: AnyArray, histogram: Float32Array, steps: Float32Array, group: int) -> None:
    """Write a separate, shrunken Newton step for each cell, as for unordered categories."""
    width = steps.shape[1]
    offsets = range(group * LANES, table["cell_count"] * width, width)
    _write_newton_steps(table, histogram, steps, offsets, float(table["l2_penalty"]))
