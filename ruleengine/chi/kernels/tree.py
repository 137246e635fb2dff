"""Best-first growth and cost-complexity pruning of regression trees on binned features.

A row of `weighted_targets` holds the row's weight, followed by each target times that weight.
A set of bins is a bit mask in one word. Bin 0 holds the missing values.
"""

import math
from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.random import generate_random_bits
from ruleengine.preprocessing.kernels.binning import MAX_BINS, BinnedData
from ruleengine.utils.typing import AnyArray, Float64Array, Int32Array, Int64Array

WEIGHT_COLUMN, FIRST_TARGET_COLUMN = range(2)

NODE_DTYPE = np.dtype(
    [
        ("start", np.int64),  # the node's rows are `row_indices[start:end]`
        ("end", np.int64),
        ("feature", np.int64),
        ("left_bins", np.int64),
        ("child", np.int64),  # the left child, or 0 in a leaf; the right child is `child + 1`
        ("slot", np.int64),  # the index of the node's cached histogram, or -1
        ("gain", np.float64),
    ]
)

_WEIGHT_EPSILON = 1e-7  # bounds the rounding error of histogram subtraction in an empty bin
_MAX_HISTOGRAM_BYTES = 8 << 20
_SCRATCH_SLOT_COUNT = 2  # histograms for the nodes that get no cache slot
_STRIDE_BIN_THRESHOLD = 16
_BISECTION_STEPS = 24
_TOTAL_SUMS, _LEFT_SUMS, _BEST_LEFT_SUMS = range(3)


class TreeParams(NamedTuple):
    max_leaves: int
    min_leaf_weight: float
    min_gain: float
    l2_regularization: float  # weight that is added to each side of a split
    cut_stride: int  # if above 1, only every n-th split point is evaluated, from a random offset
    uses_log_likelihood: bool  # the targets are probabilities, and gains are log-likelihoods


def allocate_histograms(leaf_count: int, feature_count: int, target_count: int) -> Float64Array:
    """Allocate the scratch slots, and a cache slot per leaf up to `_MAX_HISTOGRAM_BYTES`."""
    shape = (feature_count, MAX_BINS, FIRST_TARGET_COLUMN + target_count)
    cache_slot_count = min(leaf_count, _MAX_HISTOGRAM_BYTES // (8 * math.prod(shape)))
    return np.empty((_SCRATCH_SLOT_COUNT + cache_slot_count, *shape))


@inline
def _build_histogram(
    data: BinnedData,
    features: Int64Array,
    row_indices: Int32Array,
    weighted_targets: Float64Array,
    histogram: Float64Array,
) -> None:
    for position, feature in enumerate(features):
        for bin_index in range(data.bin_counts[feature]):
            for column in range(histogram.shape[2]):
                histogram[position, bin_index, column] = 0.0
    for signed_row in row_indices:
        row = np.uint32(signed_row)  # unsigned indices need no wraparound check
        bins = data.bins[row]
        weight = weighted_targets[row, WEIGHT_COLUMN]
        target = weighted_targets[row, FIRST_TARGET_COLUMN]
        if histogram.shape[2] == FIRST_TARGET_COLUMN + 1:
            for position in range(len(features)):
                sums = histogram[position, bins[np.uint64(features[position])]]
                weight_sum = sums[WEIGHT_COLUMN] + weight
                target_sum = sums[FIRST_TARGET_COLUMN] + target
                sums[WEIGHT_COLUMN] = weight_sum
                sums[FIRST_TARGET_COLUMN] = target_sum
        else:
            for position in range(len(features)):
                sums = histogram[position, bins[np.uint64(features[position])]]
                for column in range(len(sums)):
                    sums[column] += weighted_targets[row, column]


@inline
def _compute_log_likelihood(sums: Float64Array, other_sums: Float64Array, factor: float) -> float:
    """Return the log-likelihood of the rows whose sums are `sums + factor * other_sums`.

    A single target is the probability of the second of two classes.
    """
    weight = sums[WEIGHT_COLUMN] + factor * other_sums[WEIGHT_COLUMN]
    is_binary = len(sums) == FIRST_TARGET_COLUMN + 1
    log_likelihood = 0.0
    for column in range(FIRST_TARGET_COLUMN, len(sums)):
        target_sum = sums[column] + factor * other_sums[column]
        complement = weight - target_sum if is_binary else 0.0
        for class_sum in (target_sum, complement):
            if class_sum > _WEIGHT_EPSILON:
                log_likelihood += class_sum * math.log(class_sum / weight)
    return log_likelihood


@inline
def _sort_categories(
    bin_sums: Float64Array,
    total_sums: Float64Array,
    smoothing: float,
    sort_keys: Float64Array,
    bin_order: Int64Array,
) -> None:
    """Fill `bin_order` by ascending mean residual of the target that varies most between bins."""
    sort_column = FIRST_TARGET_COLUMN
    max_variance = 0.0
    for column in range(FIRST_TARGET_COLUMN, len(total_sums)):
        mean = total_sums[column] / total_sums[WEIGHT_COLUMN]
        variance = 0.0
        for bin_index in range(len(bin_order)):
            residual = bin_sums[bin_index, column] - mean * bin_sums[bin_index, WEIGHT_COLUMN]
            variance += residual * residual / (bin_sums[bin_index, WEIGHT_COLUMN] + smoothing)
        if variance > max_variance:
            sort_column = column
            max_variance = variance

    mean = total_sums[sort_column] / total_sums[WEIGHT_COLUMN]
    for bin_index in range(len(bin_order)):  # insertion sort
        residual = bin_sums[bin_index, sort_column] - mean * bin_sums[bin_index, WEIGHT_COLUMN]
        key = residual / (bin_sums[bin_index, WEIGHT_COLUMN] + smoothing)
        position = bin_index
        while position > 0 and sort_keys[position - 1] > key:
            sort_keys[position] = sort_keys[position - 1]
            bin_order[position] = bin_order[position - 1]
            position -= 1
        sort_keys[position] = key
        bin_order[position] = bin_index


@inline
def _scan_split_points(
    bin_sums: Float64Array,
    bin_order: Int64Array,
    params: TreeParams,
    stride: int,
    skip_count: int,
    best_score: float,
    sums: Float64Array,
) -> tuple[float, int]:
    """Return the score and the left bin mask of the best split of `bin_order` into two ranges.

    Return `best_score` and a mask of 0 if no split scores higher.
    """
    total_sums = sums[_TOTAL_SUMS]
    left_sums = sums[_LEFT_SUMS]
    left_bins = 0
    best_left_bins = 0
    for column in range(len(left_sums)):
        left_sums[column] = 0.0
    for position in range(len(bin_order) - 1):
        bin_index = np.uint64(bin_order[position])
        left_bins |= 1 << bin_order[position]
        skip_count -= 1
        if bin_sums[bin_index, WEIGHT_COLUMN] < _WEIGHT_EPSILON:
            continue
        left_sums[WEIGHT_COLUMN] += bin_sums[bin_index, WEIGHT_COLUMN]
        left_squares = right_squares = 0.0
        for column in range(FIRST_TARGET_COLUMN, len(left_sums)):
            left_sums[column] += bin_sums[bin_index, column]
            left_squares += left_sums[column] ** 2
            right_squares += (total_sums[column] - left_sums[column]) ** 2
        left_weight = left_sums[WEIGHT_COLUMN]
        right_weight = total_sums[WEIGHT_COLUMN] - left_weight
        if skip_count > 0 or min(left_weight, right_weight) < params.min_leaf_weight:
            continue
        skip_count = stride
        score = left_squares / (left_weight + params.l2_regularization)
        score += right_squares / (right_weight + params.l2_regularization)
        if score > best_score:
            best_score = score
            best_left_bins = left_bins
            for column in range(len(left_sums)):
                sums[_BEST_LEFT_SUMS, column] = left_sums[column]
            # Each side gets half of the empty bins that follow the split point.
            gap_end = position + 1
            last_position = len(bin_order) - 1
            while (
                bin_sums[bin_order[gap_end], WEIGHT_COLUMN] < _WEIGHT_EPSILON
                and gap_end < last_position
            ):
                gap_end += 1
            for empty_position in range(position + 1, (position + 1 + gap_end) // 2):
                best_left_bins |= 1 << bin_order[empty_position]
    return best_score, best_left_bins


@inline
def _find_best_split(
    data: BinnedData,
    features: Int64Array,
    histogram: Float64Array,
    params: TreeParams,
    seed: int,
    node: AnyArray,
    workspace: tuple[Float64Array, Float64Array, Int64Array, Int64Array],
) -> None:
    """Write the best split and its gain to `node`."""
    sums, sort_keys, category_order, ascending_bins = workspace
    total_sums = sums[_TOTAL_SUMS]
    total_squares = 0.0
    for column in range(len(total_sums)):
        total_sums[column] = 0.0
        for bin_index in range(data.bin_counts[features[0]]):
            total_sums[column] += histogram[0, bin_index, column]
        if column >= FIRST_TARGET_COLUMN:
            total_squares += total_sums[column] ** 2
    node["gain"] = 0.0
    if total_sums[WEIGHT_COLUMN] < 2 * params.min_leaf_weight:
        return

    leaf_score = total_squares / (total_sums[WEIGHT_COLUMN] + params.l2_regularization)
    best_score = leaf_score
    for position, feature in enumerate(features):
        bin_count = data.bin_counts[feature]
        is_ordered = data.is_ordered[feature]
        stride = params.cut_stride if is_ordered and bin_count > _STRIDE_BIN_THRESHOLD else 1
        skip_count = generate_random_bits(seed + feature) % stride + 1 if stride > 1 else 0
        # The first scan groups missing values with the lowest bins, the second with the highest.
        has_missing = histogram[position, 0, WEIGHT_COLUMN] >= _WEIGHT_EPSILON
        scan_count = 2 if is_ordered and has_missing else 1
        for first_bin in range(scan_count):
            if is_ordered:
                bin_order = ascending_bins[first_bin : first_bin + bin_count]
            else:
                bin_order = category_order[:bin_count]
                smoothing = 10 * params.l2_regularization + 1e-3
                _sort_categories(histogram[position], total_sums, smoothing, sort_keys, bin_order)
            best_score, left_bins = _scan_split_points(
                histogram[position], bin_order, params, stride, skip_count, best_score, sums
            )
            if left_bins:
                node["feature"] = feature
                node["left_bins"] = left_bins
    node["gain"] = best_score - leaf_score
    if params.uses_log_likelihood and best_score > leaf_score:
        left_sums = sums[_BEST_LEFT_SUMS]
        left_likelihood = _compute_log_likelihood(left_sums, left_sums, 0.0)
        right_likelihood = _compute_log_likelihood(total_sums, left_sums, -1.0)
        leaf_likelihood = _compute_log_likelihood(total_sums, left_sums, 0.0)
        node["gain"] = left_likelihood + right_likelihood - leaf_likelihood


@inline
def _partition_rows(
    data: BinnedData, node: AnyArray, row_indices: Int32Array, right_rows: Int32Array
) -> int:
    """Partition `row_indices` stably by the split of `node`, and return the left row count."""
    left_count = right_count = 0
    for row in row_indices:
        is_left = (node["left_bins"] >> data.bins[np.uint32(row), node["feature"]]) & 1
        # Branchless: write to both sides, and advance only one.
        row_indices[left_count] = right_rows[right_count] = row
        left_count += is_left
        right_count += 1 - is_left
    for offset in range(right_count):
        row_indices[left_count + offset] = right_rows[offset]
    return left_count


@kernel
def grow_tree(
    data: BinnedData,
    features: Int64Array,
    row_indices: Int32Array,
    weighted_targets: Float64Array,
    params: TreeParams,
    seed: int,
    histograms: Float64Array,
) -> AnyArray:
    """Grow a tree by repeatedly splitting the leaf with the highest gain.

    `weighted_targets` is (row_count, 1 + target_count). `features`, (used_feature_count,), and
    `row_indices`, (used_row_count,), select the data; `row_indices` is reordered by leaf in place.
    `histograms` is a scratch buffer, (slot_count, used_feature_count, MAX_BINS, 1 + target_count).

    Returns (node_count,) records of `NODE_DTYPE`, in which each node follows its parent.
    """
    nodes = np.zeros(2 * params.max_leaves, NODE_DTYPE)
    leaf_gains = np.zeros(2 * params.max_leaves)
    right_rows = np.empty(len(row_indices), np.int32)
    sums = np.empty((3, weighted_targets.shape[1]))
    sort_keys = np.empty(MAX_BINS)
    category_order = np.empty(MAX_BINS, np.int64)
    ascending_bins = np.arange(MAX_BINS + 1) % MAX_BINS
    workspace = (sums, sort_keys, category_order, ascending_bins)

    nodes[0]["end"] = len(row_indices)
    nodes[0]["slot"] = -1
    node_count = 1
    next_slot = _SCRATCH_SLOT_COUNT
    parent_slot = -1
    new_nodes = (0, 0)  # the child with fewer rows comes first
    while True:
        for child_rank in range(min(node_count, 2)):
            node = nodes[new_nodes[child_rank]]
            if child_rank and parent_slot >= 0:
                # The larger child's histogram is the parent's minus the smaller child's.
                node["slot"] = slot = parent_slot
                sibling_histogram = histograms[max(0, nodes[new_nodes[0]]["slot"])]
                for position, feature in enumerate(features):
                    node_sums = histograms[slot, position].ravel()
                    sibling_sums = sibling_histogram[position].ravel()
                    for offset in range(data.bin_counts[feature] * weighted_targets.shape[1]):
                        node_sums[offset] -= sibling_sums[offset]
            else:
                slot = child_rank  # a scratch slot
                node["slot"] = -1
                if next_slot < len(histograms):
                    node["slot"] = slot = next_slot
                    next_slot += 1
                node_rows = row_indices[node["start"] : node["end"]]
                _build_histogram(data, features, node_rows, weighted_targets, histograms[slot])
            node_seed = generate_random_bits(seed + node_count)
            _find_best_split(data, features, histograms[slot], params, node_seed, node, workspace)
            leaf_gains[new_nodes[child_rank]] = node["gain"]

        best_leaf = leaf_gains[:node_count].argmax()
        if leaf_gains[best_leaf] <= params.min_gain or node_count + 2 > len(nodes):
            return nodes[:node_count]
        parent = nodes[best_leaf]
        start, end = parent["start"], parent["end"]
        parent_slot = parent["slot"]
        middle = start + _partition_rows(data, parent, row_indices[start:end], right_rows)
        left, right = node_count, node_count + 1
        leaf_gains[best_leaf] = 0.0
        parent["child"] = left
        nodes[left]["start"], nodes[left]["end"] = start, middle
        nodes[right]["start"], nodes[right]["end"] = middle, end
        new_nodes = (left, right) if middle - start < end - middle else (right, left)
        node_count += 2


@kernel
def accumulate_node_sums(children: Int64Array, node_sums: Float64Array) -> None:
    """Set each internal node's row of `node_sums` to the sum of its children's rows, in place.

    `children`, (node_count,), holds each node's left child or 0. `node_sums` is
    (node_count, column_count).
    """
    for node in range(len(children) - 1, -1, -1):
        left = children[node]
        if left:
            for column in range(node_sums.shape[1]):
                node_sums[node, column] = node_sums[left, column] + node_sums[left + 1, column]


@kernel
def _prune_with_penalty(
    children: Int64Array, losses: Float64Array, leaf_penalty: float
) -> tuple[Int64Array, float, int]:
    """Return the children, loss and leaf count of the subtree with the lowest penalized loss.

    `children`, `losses` and the returned children are (node_count,).
    """
    pruned_children = children.copy()
    subtree_losses = losses.copy()
    leaf_counts = np.ones(len(children), np.int64)
    for node in range(len(children) - 1, -1, -1):
        left = children[node]
        loss = subtree_losses[left] + subtree_losses[left + 1]
        leaf_count = leaf_counts[left] + leaf_counts[left + 1]
        if left and loss + leaf_penalty * (leaf_count - 1) < losses[node]:
            subtree_losses[node] = loss
            leaf_counts[node] = leaf_count
        else:
            pruned_children[node] = 0
    return pruned_children, subtree_losses[0], leaf_counts[0]


def prune_tree(
    children: Int64Array, losses: Float64Array, max_loss: float, max_leaves: int
) -> Int64Array:
    """Return each node's left child, or 0, in the smallest subtree within `max_loss`.

    `max_leaves` takes precedence over `max_loss`. `losses` holds each node's loss as a leaf.
    The entries of the nodes below a new leaf are not cleared.
    """
    if len(children) == 1:
        return children
    low_penalty, high_penalty = 1e-12 * losses[0], 2 * losses[0]
    for _ in range(_BISECTION_STEPS):
        penalty = (low_penalty * high_penalty) ** 0.5
        _, loss, leaf_count = _prune_with_penalty(children, losses, penalty)
        if loss <= max_loss or leaf_count > max_leaves:
            low_penalty = penalty
        else:
            high_penalty = penalty
    pruned_children, _, leaf_count = _prune_with_penalty(children, losses, low_penalty)
    if leaf_count > max_leaves:
        pruned_children, _, _ = _prune_with_penalty(children, losses, high_penalty)
    return pruned_children
