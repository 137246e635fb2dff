"""The `cells` and `prototypes` designs, whose rules are points of a `FeatureEmbedding`.

A rule has a bell-shaped label around its point on every numeric axis.
"""

import numpy as np

from ruleengine.chi.embedding import FeatureEmbedding
from ruleengine.chi.kernels.metric_learning import update_prototypes
from ruleengine.jit.hashing import group_equal_rows
from ruleengine.preprocessing.dataset import Dataset, rank_within_class
from ruleengine.rules.rule_set import RuleSet
from ruleengine.utils.typing import Float32Array, Int64Array, UInt8Array

_RADIUS_SAMPLE_SIZE = 2000  # rows from which the support radius is estimated
_MAX_GLVQ_ROWS = 200_000
_EPOCH_COUNT = 8
_LEARNING_RATE = 0.13
_INITIAL_PROTOTYPE_FRACTION = 0.1  # of each class's rows
_ADDED_PROTOTYPE_FRACTION = 0.4  # of the rows that an early epoch misclassifies
# Of the other-class distance to the same-class distance. Beyond it, an update is negligible.
_MAX_DISTANCE_RATIO = 6.0


def fit_cell_rules(embedding: FeatureEmbedding, dataset: Dataset, class_count: int) -> RuleSet:
    """Apply Chi's method: each example generates the rule of its best-matching labels."""
    points = embedding.transform_rows(dataset.rows)
    centers, assignments = _find_unique_centers(embedding.round_to_grid(points))
    sampled_points = points[:_RADIUS_SAMPLE_SIZE]
    index = embedding.build_index(centers, np.arange(len(centers)))
    nearest_other_cells, _ = embedding.find_nearest(
        index, sampled_points, assignments[:_RADIUS_SAMPLE_SIZE], has_same_tag=False
    )
    displacements = (sampled_points - centers[nearest_other_cells])[nearest_other_cells >= 0]
    return embedding.build_rule_set(centers, assignments, dataset, class_count, displacements)


def fit_prototype_rules(embedding: FeatureEmbedding, dataset: Dataset, class_count: int) -> RuleSet:
    """Return one rule per GLVQ prototype, with the class sums of the rows nearest to it."""
    points = embedding.transform_rows(dataset.rows)
    prototypes = _train_prototypes(
        embedding, points[:_MAX_GLVQ_ROWS], dataset.class_indices[:_MAX_GLVQ_ROWS]
    )
    centers, _ = _find_unique_centers(embedding.round_to_grid(prototypes))
    zero_tags = np.zeros(len(points), np.int32)  # so that every center qualifies for every point
    index = embedding.build_index(centers, zero_tags[: len(centers)])
    assignments, _ = embedding.find_nearest(index, points, zero_tags, has_same_tag=True)
    displacements = points[:_RADIUS_SAMPLE_SIZE] - centers[assignments[:_RADIUS_SAMPLE_SIZE]]
    return embedding.build_rule_set(centers, assignments, dataset, class_count, displacements)


def _train_prototypes(
    embedding: FeatureEmbedding, points: Float32Array, class_indices: Int64Array
) -> Float32Array:
    """Run GLVQ. Early epochs also drop rarely used prototypes and add misclassified points."""
    initial_counts = np.maximum(1, np.bincount(class_indices) * _INITIAL_PROTOTYPE_FRACTION)
    is_initial = rank_within_class(class_indices) < initial_counts[class_indices]
    centers: Float32Array = points[is_initial]
    center_classes = class_indices[is_initial]
    dimension_factor = min(1, 16 / points.shape[1]) ** 0.5
    rng = np.random.default_rng(0)
    for epoch in range(_EPOCH_COUNT):
        index = embedding.build_index(embedding.round_to_grid(centers), center_classes)
        nearest_same_class, distances = embedding.find_nearest(
            index, points, class_indices, has_same_tag=True
        )
        max_distances = distances * _MAX_DISTANCE_RATIO + 1e-3
        nearest_other_class, _ = embedding.find_nearest(
            index, points, class_indices, has_same_tag=False, max_distances=max_distances
        )
        learning_rate = _LEARNING_RATE * (1 - epoch / _EPOCH_COUNT) * dimension_factor
        scales = embedding.scales
        margins = update_prototypes(
            centers, points, scales, nearest_same_class, nearest_other_class, learning_rate
        )
        if epoch < 0.6 * _EPOCH_COUNT:
            is_correct = margins > 0
            is_useful = np.bincount(nearest_same_class[is_correct], minlength=len(centers)) > 1
            # A class without a useful prototype keeps all of its prototypes.
            keep_mask = is_useful | (np.bincount(center_classes, is_useful)[center_classes] == 0)
            add_mask = ~is_correct & (rng.random(len(points)) < _ADDED_PROTOTYPE_FRACTION)
            centers = np.concatenate([centers[keep_mask], points[add_mask]])
            center_classes = np.concatenate([center_classes[keep_mask], class_indices[add_mask]])
    return centers


def _find_unique_centers(centers: UInt8Array) -> tuple[UInt8Array, Int64Array]:
    """Return the distinct rows of `centers`, and the index of each row among them."""
    padded_centers = np.pad(centers, ((0, 0), (0, -centers.shape[1] % 8)))
    is_first, inverse_indices = group_equal_rows(padded_centers.view(np.int64))
    return centers[is_first], inverse_indices
