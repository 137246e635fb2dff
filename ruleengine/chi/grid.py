"""The `grid` design: Chi's rule generation over a grid of triangular labels."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ruleengine.chi.kernels.grid import accumulate_all_matches, find_matching_terms
from ruleengine.core.features import ContinuousFeature, Feature
from ruleengine.jit.hashing import group_equal_rows
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.preprocessing.partitions import PartitionStrategy, partition_feature
from ruleengine.rules.class_sums import (
    RuleStatistics,
    allocate_rule_stats,
    deduplicate_antecedents,
    merge_rule_statistics,
)
from ruleengine.rules.index import TreeBuildResult, allocate_stack, build_search_tree
from ruleengine.rules.kernels.antecedents import accumulate_own_cell_sums, generate_antecedents
from ruleengine.rules.kernels.cost import allocate_query
from ruleengine.rules.kernels.layout import AntecedentLayout, build_layout
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, LOG2_SCALE
from ruleengine.rules.rule_set import RuleSet
from ruleengine.rules.table import get_packed_antecedents
from ruleengine.utils.parallel import parallel_for
from ruleengine.utils.typing import Float64Array, Int64Array, as_readonly

type GridWeighting = Literal["own-cell", "all-examples"]


class GridConfig(NamedTuple):
    label_count: int
    partition: PartitionStrategy
    weighting: GridWeighting


DEFAULT_GRID = GridConfig(label_count=5, partition="quantile", weighting="own-cell")


def fit_grid_rules(
    unlabeled_features: Sequence[Feature],
    dataset: Dataset,
    class_count: int,
    grid: GridConfig,
    uses_minimum: bool,
) -> RuleSet:
    """Return one rule per grid cell that is the best match of at least one row."""
    columns = as_readonly(dataset.rows.T)
    features = [
        partition_feature(feature, values, dataset.counts, grid.label_count, grid.partition)
        if isinstance(feature, ContinuousFeature)
        else feature
        for feature, values in zip(unlabeled_features, columns, strict=True)
    ]
    layout = build_layout(features)
    column_major_dataset = dataset._replace(rows=columns.T)
    statistics = compute_own_cell_stats(layout, column_major_dataset, class_count, uses_minimum)
    if grid.weighting == "all-examples":
        tree = build_unweighted_tree(layout, statistics.packed_antecedents)
        statistics = compute_all_examples_stats(tree, statistics, [dataset], uses_minimum)
    return RuleSet(list(range(len(features))), features, *statistics, grid.weighting)


def compute_own_cell_stats(
    layout: AntecedentLayout, dataset: Dataset, class_count: int, uses_minimum: bool
) -> RuleStatistics:
    """Generate each row's best-matching antecedent, and add the row to that rule's sums only."""
    columns = as_readonly(dataset.rows.T)
    packed_antecedents = np.empty((dataset.row_count, layout.masks.shape[1]), np.int64)
    strengths = np.empty(dataset.row_count)
    exponents = np.empty(dataset.row_count, np.int64)

    def process_chunk(chunk: slice) -> None:
        outputs = (packed_antecedents[chunk], strengths[chunk], exponents[chunk])
        generate_antecedents(layout, columns, chunk.start, uses_minimum, *outputs)

    parallel_for(process_chunk, dataset.row_count)
    statistics, rule_indices = deduplicate_antecedents(
        packed_antecedents, dataset.counts, class_count
    )
    accumulate_own_cell_sums(
        rule_indices,
        as_readonly(dataset.class_indices),
        strengths * dataset.weights,
        exponents,
        statistics.rule_stats,
    )
    return statistics


def build_unweighted_tree(
    layout: AntecedentLayout, packed_antecedents: Int64Array
) -> TreeBuildResult:
    return build_search_tree(layout, packed_antecedents, np.ones(len(packed_antecedents)))


def compute_all_examples_stats(
    tree: TreeBuildResult,
    own_cell_stats: RuleStatistics,
    chunks: Iterable[Dataset],
    uses_minimum: bool,
) -> RuleStatistics:
    """Add each row of `chunks` to the sums of every rule of `tree` that it matches.

    `own_cell_stats` must come from the same rows, and supplies the example counts. `tree` must
    contain its antecedents. Rules that no row matches are omitted.
    """
    search_tree = tree.search_tree
    layout = search_tree.layout
    class_count = own_cell_stats.class_count
    rule_stats = allocate_rule_stats(len(search_tree.rules), class_count)
    fuzzy_features = np.flatnonzero(layout.fields["is_continuous"])
    query = allocate_query(layout)
    stack = allocate_stack(tree.stack_depth)
    for chunk in chunks:
        rows = as_readonly(chunk.rows)
        accumulate_all_matches(
            search_tree,
            fuzzy_features,
            query,
            stack,
            rows,
            as_readonly(chunk.class_indices),
            as_readonly(chunk.weights),
            *_group_by_matching_terms(layout, rows),
            uses_minimum,
            rule_stats,
        )
    tree_stats = RuleStatistics(get_packed_antecedents(search_tree.rules), rule_stats)
    matched_stats = tree_stats.select_rules(rule_stats[:, LOG2_SCALE] > -np.inf)

    counts_only = allocate_rule_stats(len(own_cell_stats.packed_antecedents), class_count)
    counts_only[:, EXAMPLE_COUNT] = own_cell_stats.rule_stats[:, EXAMPLE_COUNT]
    count_stats = RuleStatistics(own_cell_stats.packed_antecedents, counts_only)
    return merge_rule_statistics([matched_stats, count_stats])


def _group_by_matching_terms(
    layout: AntecedentLayout, rows: Float64Array
) -> tuple[Int64Array, Int64Array, Int64Array]:
    """Return each group's terms, the row indices sorted by group, and the group offsets."""
    matching_terms = find_matching_terms(layout, rows)
    keys = matching_terms.reshape(len(rows), 2 * matching_terms.shape[2])
    is_first, group_indices = group_equal_rows(keys)
    group_offsets = np.bincount(group_indices + 1).cumsum()
    return matching_terms[is_first], group_indices.argsort(kind="stable"), group_offsets
