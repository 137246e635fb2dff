"""The `ranges` design: short rules over label ranges, from the leaves of a surrogate tree.

The deep nodes of a tree that is fitted to the training rows have too few of them. The surrogate
tree also gets synthetic rows, and the smooth probabilities of a boosted teacher model instead of
noisy classes. The teacher is discarded after training.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import entr

from ruleengine.chi.bin_conditions import convert_bin_masks
from ruleengine.chi.kernels.boosting import (
    MAX_LEAVES,
    BoostedTrees,
    add_tree,
    generate_synthetic_rows,
    predict_probabilities,
    sample_gradients,
)
from ruleengine.chi.kernels.tree import (
    FIRST_TARGET_COLUMN,
    WEIGHT_COLUMN,
    TreeParams,
    accumulate_node_sums,
    allocate_histograms,
    grow_tree,
    prune_tree,
)
from ruleengine.core.features import Feature
from ruleengine.preprocessing.binning import FeatureBins, discretize_dataset
from ruleengine.preprocessing.dataset import Dataset, subsample_stratified
from ruleengine.preprocessing.kernels.binning import MAX_BINS, BinnedData
from ruleengine.rules.rule_set import RuleSet, make_winner_rule_set
from ruleengine.utils.typing import AnyArray, Float64Array, Int32Array, Int64Array

# Teacher model
_TREE_COUNT = 192
_ROW_FRACTION = 0.6
_FEATURE_FRACTION = 0.5
_MIN_FEATURES = 4

# Distillation data
_MAX_ROWS = 100_000
_MAX_SYNTHETIC_ROWS = 200_000
_MAX_SYNTHETIC_RATIO = 30
_MAX_CELLS = 32_000_000  # bounds row_count * (feature_count + 4 * class_count)
_SYNTHETIC_CELL_BUDGET = 5_000_000
_MIN_EFFECTIVE_CLASS_SIZE = 16
_REAL_WEIGHT_FRACTION = 0.25  # of the total weight; the synthetic rows get the remainder
_IMPORTANCE_EXPONENT = 0.75
_IMPORTANCE_FLOOR_DIVISOR = 10
_NEIGHBORHOOD_TREE_PARAMS = TreeParams(
    max_leaves=256,
    min_leaf_weight=1.0,
    min_gain=1e-9,
    l2_regularization=0.0,
    cut_stride=1,
    uses_log_likelihood=False,
)

# Surrogate tree
_ENTROPY_WEIGHT = 0.1  # relative to the misclassification loss
_LOSS_FLOOR_FRACTION = 0.05  # of the root's loss; keeps the tolerance positive on separable data
_SURROGATE_TREE_PARAMS = TreeParams(
    max_leaves=2048,
    min_leaf_weight=0.03,
    min_gain=0.005,
    l2_regularization=0.0,
    cut_stride=1,
    uses_log_likelihood=True,
)


class PruningObjective(NamedTuple):
    class_weights: Float64Array
    is_ranking: bool  # optimize the order of the probabilities, not the predicted classes
    max_rules: int | None
    has_soft_labels: bool = False  # the dataset already comes from a teacher, so none is trained


class SurrogateTree:
    """A tree that is grown once, and pruned to rule sets of any size."""

    def __init__(
        self, features: Sequence[Feature], dataset: Dataset, class_count: int, has_soft_labels: bool
    ) -> None:
        row_budget = _MAX_CELLS // (len(features) + 4 * class_count)
        dataset = subsample_stratified(dataset, min(_MAX_ROWS, row_budget))
        weights = dataset.weights * (dataset.row_count / dataset.weights.sum())
        weights *= _compute_minority_weights(dataset.class_indices)
        self._feature_bins, data = discretize_dataset(features, dataset, class_count)
        if has_soft_labels:
            target_classes = np.arange(1 if class_count == 2 else 0, class_count)
            one_hot_targets = dataset.class_indices[:, np.newaxis] == target_classes
            weighted_targets = _make_weighted_targets(one_hot_targets, weights)
        else:
            teacher = train_teacher(data, dataset.class_indices, weights, class_count)
            synthetic_row_count = min(
                _MAX_SYNTHETIC_RATIO * dataset.row_count,
                _MAX_SYNTHETIC_ROWS,
                row_budget,
                max(2 * dataset.row_count, _SYNTHETIC_CELL_BUDGET // len(features)),
            )
            data, weighted_targets = _make_distillation_data(
                teacher, data, weights, synthetic_row_count
            )
        self._nodes, row_order = _grow_on_all_rows(data, weighted_targets, _SURROGATE_TREE_PARAMS)

        node_sums = _compute_node_sums(self._nodes, weighted_targets.take(row_order, axis=0))
        node_sums /= dataset.row_count
        class_sums = node_sums[:, FIRST_TARGET_COLUMN:]
        if class_count == 2:
            first_class_sums = np.maximum(node_sums[:, WEIGHT_COLUMN] - class_sums[:, 0], 0.0)
            class_sums = np.column_stack([first_class_sums, class_sums])
        self._class_sums = class_sums * dataset.weights.sum()
        self._example_counts = node_sums[:, WEIGHT_COLUMN] * dataset.counts.sum()

    def rank_columns(self) -> list[int]:
        """Return all column indices by descending total split gain."""
        splits = self._nodes[self._nodes["child"] > 0]
        gains = np.bincount(splits["feature"], splits["gain"], len(self._feature_bins))
        return list(map(int, np.argsort(-gains, kind="stable")))

    def extract_rules(self, loss_tolerance: float, objective: PruningObjective) -> RuleSet:
        """Return the leaves of the smallest subtree within a relative `loss_tolerance`.

        The loss is the expected loss under the teacher's probabilities.
        """
        children = self._nodes["child"].copy()
        class_sums = self._class_sums * objective.class_weights
        node_weights = class_sums.sum(axis=1)
        # Misclassifications dominate the loss. The entropy term preserves distinct confidences.
        entropies = entr(class_sums / (node_weights[:, np.newaxis] + 1e-300)).sum(axis=1)
        losses = _ENTROPY_WEIGHT * (entropies * node_weights)
        if not objective.is_ranking:
            losses += node_weights - class_sums.max(axis=1)
        min_loss = losses[children == 0].sum()
        max_loss = min_loss + loss_tolerance * (min_loss + _LOSS_FLOOR_FRACTION * losses[0])
        nodes = self._nodes.copy()
        nodes["child"] = prune_tree(children, losses, max_loss, objective.max_rules or len(nodes))
        leaves, features, terms = _extract_antecedents(self._feature_bins, nodes)
        return make_winner_rule_set(
            features, terms, self._example_counts[leaves], self._class_sums[leaves]
        )


def train_teacher(
    data: BinnedData, class_indices: Int64Array, weights: Float64Array, class_count: int
) -> BoostedTrees:
    """Fit the boosted teacher model. `weights` must be on the scale of example counts."""
    row_count, feature_count = data.bins.shape
    class_totals = np.bincount(class_indices, weights, class_count).astype(np.float64) + 0.01
    if class_count == 2:
        initial_scores = np.log(class_totals[1:] / class_totals[0])
    else:
        initial_scores = np.log(class_totals / class_totals.sum())
    score_count = len(initial_scores)
    minority_row_count = row_count - int(np.bincount(class_indices).max())
    learning_rate, params_cycle = _choose_boosting_params(minority_row_count)
    ensemble = BoostedTrees(
        initial_scores,
        leaf_masks=np.full((feature_count, MAX_BINS, _TREE_COUNT), 2**MAX_LEAVES - 1, np.uint32),
        leaf_values=np.zeros((_TREE_COUNT, MAX_LEAVES, score_count), np.float32),
    )

    subset_size = min(feature_count, max(_MIN_FEATURES, round(feature_count * _FEATURE_FRACTION)))
    permutations = np.random.default_rng(0).random((_TREE_COUNT, feature_count)).argsort(axis=1)
    feature_subsets = np.sort(permutations[:, :subset_size])

    scores = np.tile(initial_scores, (row_count, 1))
    bins_by_feature = np.ascontiguousarray(data.bins.T)
    weighted_targets = np.empty((row_count, FIRST_TARGET_COLUMN + score_count))
    hessians = np.empty_like(scores)
    histograms = allocate_histograms(MAX_LEAVES, subset_size, score_count)
    for tree_index, features in enumerate(feature_subsets):
        params = params_cycle[tree_index % len(params_cycle)]
        row_indices = sample_gradients(
            scores, class_indices, weights, _ROW_FRACTION, tree_index, weighted_targets, hessians
        )
        seed = tree_index << 16
        nodes = grow_tree(data, features, row_indices, weighted_targets, params, seed, histograms)
        add_tree(
            ensemble,
            tree_index,
            nodes,
            row_indices,
            weighted_targets,
            hessians,
            learning_rate,
            params.l2_regularization,
            bins_by_feature,
            scores,
        )
    return ensemble


def _choose_boosting_params(minority_row_count: int) -> tuple[float, list[TreeParams]]:
    """Return the learning rate, and the tree parameters that the boosting rounds cycle through.

    `minority_row_count` counts the rows outside the majority class. If it is low, small exact
    trees, which fit sharp effects, alternate with larger randomized trees, which fit smooth ones.
    """
    l2_regularization = min(max(1.0, minority_row_count / 500), 5.0)
    exact_params = TreeParams(
        max_leaves=min(max(4, minority_row_count // 64), MAX_LEAVES),
        min_leaf_weight=l2_regularization / 20,
        min_gain=1e-4,
        l2_regularization=l2_regularization,
        cut_stride=1,
        uses_log_likelihood=False,
    )
    randomized_params = exact_params._replace(
        max_leaves=max(16, exact_params.max_leaves),
        cut_stride=min(16, 1 + 6000 // (minority_row_count + 1)),
    )
    learning_rate = min(max(0.04, (minority_row_count / 150_000) ** 0.5), 0.1)
    return learning_rate, [exact_params, randomized_params]


def _compute_minority_weights(class_indices: Int64Array) -> Float64Array:
    """Return a weight multiplier per row, so that regularization does not erase a tiny class."""
    class_sizes = np.maximum(np.bincount(class_indices), 1)
    min_class_size = min(_MIN_EFFECTIVE_CLASS_SIZE, len(class_indices) / _MIN_EFFECTIVE_CLASS_SIZE)
    multipliers: Float64Array = np.maximum(1, min_class_size / class_sizes)
    return multipliers[class_indices]


def _make_weighted_targets(probabilities: Float64Array, weights: Float64Array) -> Float64Array:
    return np.column_stack([weights, probabilities * weights[:, np.newaxis]])


def _make_distillation_data(
    teacher: BoostedTrees,
    real_data: BinnedData,
    weights: Float64Array,
    synthetic_row_count: int,
) -> tuple[BinnedData, Float64Array]:
    """Return the real and the synthetic rows, and their weighted targets from `teacher`.

    The total weight equals `weights.sum()`.
    """
    probabilities = predict_probabilities(teacher, real_data.bins)
    real_targets = _make_weighted_targets(probabilities, weights * _REAL_WEIGHT_FRACTION)
    _, row_order = _grow_on_all_rows(real_data, real_targets, _NEIGHBORHOOD_TREE_PARAMS)

    # Importance sampling: an uncertain row is the source of more synthetic rows, of lower weight.
    impurities = (probabilities * (1 - probabilities)).sum(axis=1)
    importances = impurities[row_order] ** _IMPORTANCE_EXPONENT
    importances += importances.mean() / _IMPORTANCE_FLOOR_DIVISOR + 1e-12
    sampling_rates = importances / importances.sum()
    quantiles = (np.arange(synthetic_row_count) + 0.5) / synthetic_row_count
    source_positions = sampling_rates.cumsum()[:-1].searchsorted(quantiles)

    synthetic_rows = generate_synthetic_rows(real_data, row_order, source_positions)
    synthetic_weights = (weights[row_order] / sampling_rates)[source_positions]
    synthetic_weights *= (1 - _REAL_WEIGHT_FRACTION) * weights.sum() / synthetic_weights.sum()
    synthetic_targets = _make_weighted_targets(
        predict_probabilities(teacher, synthetic_rows), synthetic_weights
    )
    data = real_data._replace(bins=np.concatenate([real_data.bins, synthetic_rows]))
    return data, np.concatenate([real_targets, synthetic_targets])


def _grow_on_all_rows(
    data: BinnedData, weighted_targets: Float64Array, params: TreeParams
) -> tuple[AnyArray, Int32Array]:
    """Return the nodes of a tree, and the row indices ordered by leaf."""
    row_count, feature_count = data.bins.shape
    target_count = weighted_targets.shape[1] - FIRST_TARGET_COLUMN
    features = np.arange(feature_count)
    row_order = np.arange(row_count, dtype=np.int32)
    histograms = allocate_histograms(params.max_leaves, feature_count, target_count)
    nodes = grow_tree(data, features, row_order, weighted_targets, params, 0, histograms)
    return nodes, row_order


def _compute_node_sums(nodes: AnyArray, ordered_targets: Float64Array) -> Float64Array:
    """Sum `ordered_targets`, whose rows are ordered by leaf, over the rows of each node."""
    leaves = np.flatnonzero(nodes["child"] == 0)
    leaves = leaves[nodes["start"][leaves].argsort()]
    node_sums = np.zeros((len(nodes), ordered_targets.shape[1]))
    node_sums[leaves] = np.add.reduceat(ordered_targets, nodes["start"][leaves])
    accumulate_node_sums(nodes["child"].copy(), node_sums)
    return node_sums


def _extract_antecedents(
    feature_bins: list[FeatureBins], nodes: AnyArray
) -> tuple[Int64Array, dict[int, Feature], Int64Array]:
    """Return the leaf indices, the tested features by column index, and the terms of each leaf."""
    bin_masks = np.full((len(nodes), len(feature_bins)), -1)  # -1 allows every bin
    level = np.zeros(1, np.int64)
    leaves_by_level = []
    while len(level):
        leaves_by_level.append(level[nodes["child"][level] == 0])
        parents = level[nodes["child"][level] > 0]
        left_children = nodes["child"][parents]
        split_features = nodes["feature"][parents]
        left_bins = nodes["left_bins"][parents]
        bin_masks[left_children] = bin_masks[left_children + 1] = bin_masks[parents]
        bin_masks[left_children, split_features] &= left_bins
        bin_masks[left_children + 1, split_features] &= ~left_bins
        level = np.concatenate([left_children, left_children + 1])

    leaves = np.concatenate(leaves_by_level)
    leaf_masks = bin_masks[leaves]
    features = {}
    term_columns = []
    for column in np.flatnonzero((leaf_masks != -1).any(axis=0)).tolist() or [0]:
        distinct_masks, mask_indices = np.unique(leaf_masks[:, column], return_inverse=True)
        features[column], terms = convert_bin_masks(feature_bins[column], distinct_masks.tolist())
        term_columns.append(np.array(terms)[mask_indices])
    return leaves, features, np.stack(term_columns, axis=1)
