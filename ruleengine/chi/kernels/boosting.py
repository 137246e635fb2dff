"""The teacher model: gradient boosting on binned features, and synthetic rows for it to predict.

Each round adds one tree for all classes. A tree is stored as the mask of the leaves that remain
reachable for each bin of each feature, so that all trees are evaluated together by intersecting
masks (QuickScorer, Lucchese et al.).
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ruleengine.chi.kernels.tree import FIRST_TARGET_COLUMN, WEIGHT_COLUMN
from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import count_trailing_zeros
from ruleengine.jit.random import extract_uniform, generate_random_bits
from ruleengine.preprocessing.kernels.binning import BinnedData
from ruleengine.utils.typing import (
    AnyArray,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    UInt8Array,
)

MAX_LEAVES = 32
_MAX_LEAF_VALUE = 1.0
_SWAP_PROBABILITY = 0.25  # that a synthetic value comes from the donor row
_JITTER_FRACTION = 0.1  # the maximum shift of a numeric value, relative to the bin count


class BoostedTrees(NamedTuple):
    """A tree ensemble with one score per class, or only the second class's if there are two."""

    initial_scores: Float64Array  # (score_count,)
    leaf_masks: NDArray[np.uint32]  # (feature_count, MAX_BINS, tree_count)
    leaf_values: Float32Array  # (tree_count, MAX_LEAVES, score_count)


@inline
def _compute_probabilities(scores: Float64Array, probabilities: Float64Array) -> None:
    """Write the sigmoid of a single score, or the softmax of several, to `probabilities`."""
    if len(scores) == 1:
        probabilities[0] = 1.0 / (1.0 + math.exp(-scores[0]))
        return
    max_score = -np.inf
    for score in scores:
        max_score = max(max_score, score)
    total = 0.0
    for class_index, score in enumerate(scores):
        probabilities[class_index] = math.exp(score - max_score)
        total += probabilities[class_index]
    for class_index in range(len(scores)):
        probabilities[class_index] /= total


@kernel
def sample_gradients(
    scores: Float64Array,
    class_indices: Int64Array,
    weights: Float64Array,
    row_fraction: float,
    seed: int,
    weighted_targets: Float64Array,
    hessians: Float64Array,
) -> Int32Array:
    """Sample a `row_fraction` of the rows, and return their indices, (sampled_row_count,).

    `scores` is (row_count, score_count); `class_indices` and `weights` are (row_count,). Writes
    the sampled rows of `hessians`, (row_count, score_count), and of `weighted_targets`,
    (row_count, 1 + score_count), whose targets for `grow_tree` are the negative gradients.
    """
    row_indices = np.empty(len(scores), np.int32)
    sampled_count = 0
    for row in range(len(scores)):
        row_indices[sampled_count] = row
        draw = extract_uniform(generate_random_bits(seed * len(scores) + row), 0)
        sampled_count += draw < row_fraction  # branchless append

    is_binary = scores.shape[1] == 1
    first_class = 1 if is_binary else 0
    for row in row_indices[:sampled_count]:
        _compute_probabilities(scores[row], hessians[row])  # replaced by the hessians below
        hessian_sum = 0.0
        for column, probability in enumerate(hessians[row]):
            residual = (class_indices[row] == first_class + column) - probability
            weighted_targets[row, FIRST_TARGET_COLUMN + column] = weights[row] * residual
            hessians[row, column] = weights[row] * probability * (1.0 - probability)
            hessian_sum += hessians[row, column]
        weighted_targets[row, WEIGHT_COLUMN] = hessian_sum if is_binary else hessian_sum / 2
    return row_indices[:sampled_count]


@kernel
def add_tree(
    ensemble: BoostedTrees,
    tree_index: int,
    nodes: AnyArray,
    row_indices: Int32Array,
    weighted_targets: Float64Array,
    hessians: Float64Array,
    learning_rate: float,
    l2_regularization: float,
    bins_by_feature: UInt8Array,
    scores: Float64Array,
) -> None:
    """Store a tree in `ensemble` with a Newton step per leaf, and update `scores` in place.

    `nodes`, (node_count,), and `row_indices`, (sampled_row_count,), come from `grow_tree`.
    `weighted_targets` is (row_count, 1 + score_count), `hessians` and `scores` are
    (row_count, score_count), and `bins_by_feature` is (feature_count, row_count).
    """
    leaf_masks = ensemble.leaf_masks[:, :, tree_index]
    leaf_values = ensemble.leaf_values[tree_index]

    # All rows are routed one split at a time, so that the inner loop vectorizes.
    node_by_row = np.zeros(len(scores), np.uint8)
    for node_index, node in enumerate(nodes):
        if not node["child"]:
            continue
        bins = bins_by_feature[node["feature"]]
        left_bins = node["left_bins"]
        right_child = node["child"] + 1
        for row in range(len(scores)):
            child = right_child - ((left_bins >> bins[row]) & 1)
            node_by_row[row] = child if node_by_row[row] == node_index else node_by_row[row]

    subtree_masks = np.zeros(len(nodes), np.int64)  # the leaves below each node
    leaf_count = 0
    for node_index in range(len(nodes) - 1, -1, -1):
        node = nodes[node_index]
        left_child = node["child"]
        if left_child:
            subtree_masks[node_index] = subtree_masks[left_child] | subtree_masks[left_child + 1]
            for bin_index in range(leaf_masks.shape[1]):
                unreachable_child = left_child + ((node["left_bins"] >> bin_index) & 1)
                leaf_masks[node["feature"], bin_index] &= ~subtree_masks[unreachable_child]
            continue
        residual_sums = np.zeros(scores.shape[1])
        hessian_sums = np.full(scores.shape[1], l2_regularization)
        for row in row_indices[node["start"] : node["end"]]:
            for column in range(len(residual_sums)):
                residual_sums[column] += weighted_targets[row, FIRST_TARGET_COLUMN + column]
                hessian_sums[column] += hessians[row, column]
        for column in range(len(residual_sums)):
            step = learning_rate * residual_sums[column] / hessian_sums[column]
            leaf_values[leaf_count, column] = max(-_MAX_LEAF_VALUE, min(step, _MAX_LEAF_VALUE))
        subtree_masks[node_index] = 1 << leaf_count
        leaf_count += 1

    for row in range(len(scores)):
        leaf = count_trailing_zeros(subtree_masks[node_by_row[row]])
        for column in range(scores.shape[1]):
            scores[row, column] += leaf_values[leaf, column]


@kernel
def predict_probabilities(ensemble: BoostedTrees, bins: UInt8Array) -> Float64Array:
    """Return the probabilities, (row_count, score_count), of `bins`, (row_count, feature_count)."""
    probabilities = np.empty((len(bins), len(ensemble.initial_scores)))
    scores = np.empty(len(ensemble.initial_scores))
    reachable_leaves = np.empty(len(ensemble.leaf_values), np.uint32)
    for row in range(len(bins)):
        reachable_leaves[:] = 0xFFFFFFFF
        for feature in range(bins.shape[1]):
            leaf_masks = ensemble.leaf_masks[feature, bins[row, feature]]
            for tree in range(len(reachable_leaves)):
                reachable_leaves[tree] &= leaf_masks[tree]
        if len(scores) == 1:
            score = ensemble.initial_scores[0]
            for tree in range(len(reachable_leaves)):
                leaf = np.uint64(count_trailing_zeros(reachable_leaves[tree]))
                score += ensemble.leaf_values[tree, leaf, 0]
            scores[0] = score
        else:
            for column in range(len(scores)):  # assigning a slice takes seconds to compile
                scores[column] = ensemble.initial_scores[column]
            for tree in range(len(reachable_leaves)):
                values = ensemble.leaf_values[tree, count_trailing_zeros(reachable_leaves[tree])]
                for column in range(len(scores)):
                    scores[column] += values[column]
        _compute_probabilities(scores, probabilities[row])
    return probabilities


@kernel
def generate_synthetic_rows(
    data: BinnedData, row_order: Int32Array, source_positions: Int64Array
) -> UInt8Array:
    """Return a perturbed copy of each row `row_order[source_positions]` of `data`.

    A copy takes some values from one donor row, usually a nearby one in `row_order`, and shifts
    each numeric value by a few bins. Missing values and the lowest bin, which often holds zero,
    are not shifted.

    `row_order` is (row_count,), `source_positions` is (synthetic_row_count,), and the result is
    (synthetic_row_count, feature_count).
    """
    feature_count = data.bins.shape[1]
    synthetic_rows = np.empty((len(source_positions), feature_count), np.uint8)
    max_shifts = data.is_ordered * data.bin_counts * _JITTER_FRACTION
    for row, source_position in enumerate(source_positions):
        draw = extract_uniform(generate_random_bits(-1 - row), 0)
        donor_position = source_position + int((draw - 0.5) ** 3 * 4 * len(row_order))
        source_bins = data.bins[row_order[source_position]]
        donor_bins = data.bins[row_order[donor_position % len(row_order)]]
        for feature in range(feature_count):
            random_bits = generate_random_bits(row * feature_count + feature)
            is_swapped = extract_uniform(random_bits, 0) < _SWAP_PROBABILITY
            bin_index = int(donor_bins[feature] if is_swapped else source_bins[feature])
            noise = extract_uniform(random_bits, 1) - extract_uniform(random_bits, 2)
            shifted_bin = bin_index + int(np.rint(noise * max_shifts[feature]))
            shifted_bin = max(1, min(shifted_bin, data.bin_counts[feature] - 1))
            synthetic_rows[row, feature] = shifted_bin if bin_index > 1 else bin_index
    return synthetic_rows
