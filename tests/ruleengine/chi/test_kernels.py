"""Checks the kernels of Chi's automatic search against reference implementations."""

from itertools import product

import numpy as np
import pytest
from scipy.special import expit, softmax

from ruleengine.chi.distillation import train_teacher
from ruleengine.chi.kernels.boosting import generate_synthetic_rows, predict_probabilities
from ruleengine.chi.kernels.metric_learning import optimize_axis_weights, update_prototypes
from ruleengine.chi.kernels.tree import TreeParams, allocate_histograms, grow_tree, prune_tree
from ruleengine.preprocessing.kernels.binning import BinnedData, select_cut_points
from ruleengine.rules.kernels.box_tree import (
    allocate_traversal_buffers,
    build_box_tree,
    find_nearest_boxes,
)


def generate_binned_data(rng, row_count=300):
    sizes = np.array([6, 4, 64])
    bins = rng.integers(0, sizes, (row_count, 3)).astype(np.uint8)
    return BinnedData(bins, sizes, np.array([True, False, True]))


def compute_best_gain(data, weighted_targets):
    def compute_score(subset):
        return (subset[:, 1:].sum(axis=0) ** 2).sum() / subset[:, 0].sum() if len(subset) else 0

    gains = []
    for values, size, is_ordered in zip(data.bins.T, data.bin_counts, data.is_ordered, strict=True):
        bin_ranges = [range(first, end) for first in (0, 1) for end in range(size + 1)]
        subsets = map(np.flatnonzero, product([0, 1], repeat=4))
        for left in (
            np.isin(values, left_bins) for left_bins in (bin_ranges if is_ordered else subsets)
        ):
            gains.append(
                compute_score(weighted_targets[left])
                + compute_score(weighted_targets[~left])
                - compute_score(weighted_targets)
            )
    return max(gains)


@pytest.mark.parametrize("slot_count", [0, 2, 8])
@pytest.mark.parametrize("seed", range(4))
def test_grow_tree_selects_best_split_for_any_histogram_cache_size(seed, slot_count):
    rng = np.random.default_rng(seed)
    data = generate_binned_data(rng)
    weights = rng.uniform(0.5, 2, 300)
    weighted_targets = np.column_stack(
        [weights, weights * (rng.normal(size=300) + data.bins[:, 1] % 2)]
    )
    order = np.arange(300, dtype=np.int32)
    params = TreeParams(8, 0.1, 1e-9, 0.0, 1, False)
    nodes = grow_tree(
        data,
        np.arange(3),
        order,
        weighted_targets,
        params,
        0,
        allocate_histograms(slot_count, 3, 1),
    )
    assert len(nodes) == 15
    for node in nodes[nodes["child"] > 0]:
        rows = order[node["start"] : node["end"]]
        node_data = data._replace(bins=data.bins[rows])
        assert node["gain"] == pytest.approx(compute_best_gain(node_data, weighted_targets[rows]))
        goes_left = node["left_bins"] >> node_data.bins[:, node["feature"]].astype(int) & 1
        assert goes_left.tolist() == [
            index < nodes[node["child"]]["end"] for index in range(node["start"], node["end"])
        ]


@pytest.mark.parametrize("class_count", [2, 4])
def test_teacher_fits_training_rows_and_matches_leaf_values(class_count):
    data = generate_binned_data(np.random.default_rng(0), 1000)
    class_indices = (data.bins[:, 1] + (data.bins[:, 2] > 30)).astype(np.int64) % class_count
    forest = train_teacher(data, class_indices, np.ones(1000), class_count)
    left = np.bitwise_and.reduce(forest.leaf_masks[np.arange(3), data.bins], axis=1).astype(
        np.int64
    )
    leaves = np.log2(left & -left).astype(int)
    scores = forest.initial_scores + forest.leaf_values[
        np.arange(len(forest.leaf_values)), leaves
    ].sum(axis=1)
    actual = predict_probabilities(forest, data.bins)
    assert actual == pytest.approx(
        expit(scores) if class_count == 2 else softmax(scores, 1), abs=1e-4
    )
    assert (
        (actual[:, 0] > 0.5 if class_count == 2 else actual.argmax(axis=1)) == class_indices
    ).all()


def test_cut_points_include_class_boundaries():
    class_indices = (np.arange(1000) >= 371) & (np.arange(1000) < 402)
    cumulative_counts = np.vstack([[0, 0], np.eye(2)[class_indices.astype(int)].cumsum(axis=0)])
    cuts = select_cut_points(cumulative_counts, 63)
    assert len(cuts) == 64
    assert {0, 371, 402, 1000} <= set(cuts)
    assert np.diff(cuts).max() < 40


def test_synthetic_rows_stay_within_bins_and_near_source_rows():
    data = generate_binned_data(np.random.default_rng(0))
    synthetic_rows = generate_synthetic_rows(
        data, np.arange(300, dtype=np.int32), np.arange(3000) // 10
    )
    assert (synthetic_rows < data.bin_counts).all()
    assert 0.75 < (synthetic_rows == data.bins.repeat(10, axis=0))[:, 1].mean() < 0.9


def test_prune_tree_keeps_splits_with_sufficient_gain():
    children = np.array([1, 3, 5, 0, 0, 0, 0])
    losses = np.array([20, 6, 8, 1, 1, 3.9, 4.0])
    assert prune_tree(children, losses, 9.95, 9).tolist()[:3] == [1, 3, 5]
    assert prune_tree(children, losses, 10.5, 9).tolist()[:3] == [1, 3, 0]
    assert prune_tree(children, losses, 10.5, 2).tolist()[:3] == [1, 0, 0]


def test_axis_weights_increase_only_for_informative_axes():
    rng = np.random.default_rng(0)
    points = np.column_stack([rng.random((800, 2)), rng.integers(0, 3, (800, 2))]).astype("f")
    class_indices = ((points[:, 0] > 0.5) ^ (points[:, 2] == 1)).astype(np.int64)
    weights = optimize_axis_weights(points, np.arange(4) > 1, class_indices, np.full(4, 2.0), 16)
    assert weights[0] > 10 * weights[1]
    assert weights[2] > 3 * weights[3]


def test_prototype_update_moves_only_numeric_axes():
    prototypes = np.float32([[0, 1], [3, 2]])
    points = np.float32([[2, 1]])
    (margin,) = update_prototypes(
        prototypes, points, np.float32([1, 0]), np.array([0]), np.array([1]), 0.1
    )
    assert (0 < prototypes[0, 0] < 2, prototypes[1, 0] > 3) == (True, True)
    assert (prototypes[:, 1].tolist(), margin > -1 / 3) == ([1, 2], True)


@pytest.mark.parametrize("box_count", [1, 16, 17, 200, 3000])
@pytest.mark.parametrize("is_same_tag", [True, False])
def test_box_tree_search_matches_brute_force(box_count, is_same_tag):
    rng = np.random.default_rng(box_count)
    lows = rng.integers(0, [200, 30, 4], (box_count, 3)).astype(np.uint8)
    highs = lows + rng.integers(0, [9, 3, 1], (box_count, 3)).astype(np.uint8)
    scales = np.float32([0.02, 0.1, 0])
    biases = rng.random(box_count, np.float32) / 9
    tags = rng.integers(0, 3, box_count, np.int32)
    query_tags = rng.integers(0, 3, 99, np.int32)
    points = np.column_stack([rng.random((99, 2)) * [200, 30], rng.integers(0, 4, 99)]).astype("f")
    offsets = np.maximum(np.maximum(lows - points[:, None], points[:, None] - highs), 0)
    distances = np.where(scales, (offsets * scales) ** 2, offsets > 0).sum(axis=2) + biases
    distances[(tags == query_tags[:, None]) != is_same_tag] = np.inf

    boxes = build_box_tree(lows, highs, scales, tags, biases)
    best_distances = np.full(99, np.inf, np.float32)
    box_indices = np.empty(99, np.int64)
    find_nearest_boxes(
        boxes,
        allocate_traversal_buffers(boxes, 3),
        points,
        scales,
        query_tags,
        is_same_tag,
        best_distances,
        box_indices,
    )
    assert best_distances == pytest.approx(distances.min(axis=1), abs=1e-4)
    found_distances = np.where(box_indices < 0, np.inf, distances[np.arange(99), box_indices])
    assert found_distances == pytest.approx(best_distances, abs=1e-3)
