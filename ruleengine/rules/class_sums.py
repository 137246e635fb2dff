"""Accumulation and merging of the class sums that determine each rule's consequent and weight."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.jit.hashing import group_equal_rows
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.rules.kernels.antecedents import accumulate_own_cell_sums
from ruleengine.rules.kernels.layout import AntecedentLayout
from ruleengine.rules.kernels.membership import compute_firing_strengths
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, FIRST_SUM, LOG2_SCALE
from ruleengine.rules.table import check_table_size
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array, as_readonly

_EMPTY_RULE_SCALE = -(2.0**40)  # an integer below any real scale, for a rule without sums
_ROW_BATCH_SIZE = 8192


class RuleStatistics(NamedTuple):
    """Antecedents with the example counts and class sums of a set of rows."""

    packed_antecedents: Int64Array  # (rule_count, word_count)
    rule_stats: Float64Array  # (rule_count, FIRST_SUM + class_count)

    @property
    def class_count(self) -> int:
        return int(self.rule_stats.shape[1]) - FIRST_SUM

    def select_rules(self, selection: BoolArray | Int64Array) -> RuleStatistics:
        return RuleStatistics(self.packed_antecedents[selection], self.rule_stats[selection])


def allocate_rule_stats(rule_count: int, class_count: int) -> Float64Array:
    rule_stats = np.zeros((rule_count, FIRST_SUM + class_count))
    rule_stats[:, LOG2_SCALE] = -np.inf
    return rule_stats


def deduplicate_antecedents(
    antecedents: Int64Array, example_counts: Float64Array, class_count: int
) -> tuple[RuleStatistics, Int64Array]:
    """Return the distinct packed antecedents, and the index of each input row among them.

    The statistics have the summed `example_counts`, and class sums of 0.
    """
    is_first, rule_indices = group_equal_rows(antecedents)
    distinct_antecedents = antecedents[is_first]
    check_table_size(len(distinct_antecedents), antecedents.shape[1], class_count)
    rule_stats = allocate_rule_stats(len(distinct_antecedents), class_count)
    rule_stats[:, EXAMPLE_COUNT] = np.bincount(rule_indices, example_counts)
    return RuleStatistics(distinct_antecedents, rule_stats), rule_indices


def merge_rule_statistics(partitions: Sequence[RuleStatistics]) -> RuleStatistics:
    """Return each distinct antecedent with its counts and sums added over `partitions`."""
    merged, merged_indices = deduplicate_antecedents(
        np.concatenate([partition.packed_antecedents for partition in partitions]),
        np.concatenate([partition.rule_stats[:, EXAMPLE_COUNT] for partition in partitions]),
        partitions[0].class_count,
    )
    start = 0
    for antecedents, rule_stats in partitions:
        rule_indices = merged_indices[start : start + len(antecedents)]
        start += len(antecedents)
        scales = np.maximum(rule_stats[:, LOG2_SCALE], _EMPTY_RULE_SCALE).astype(np.int64)
        for class_index, class_sums in enumerate(rule_stats.T[FIRST_SUM:]):
            class_indices = as_readonly(np.full(len(rule_indices), class_index))
            accumulate_own_cell_sums(
                rule_indices, class_indices, class_sums.copy(), scales, merged.rule_stats
            )
    return merged


def sum_firing_strengths(
    firing_strengths: Float64Array, dataset: Dataset, class_count: int
) -> Float64Array:
    """Return rule statistics in which each example is weighted by each rule's firing strength.

    `firing_strengths` is (rule_count, row_count).
    """
    row_stats = np.zeros((dataset.row_count, FIRST_SUM + class_count))
    row_stats[:, EXAMPLE_COUNT] = dataset.counts
    row_stats[np.arange(dataset.row_count), FIRST_SUM + dataset.class_indices] = dataset.weights
    return firing_strengths @ row_stats


def accumulate_class_sums(
    layout: AntecedentLayout,
    antecedents: Int64Array,
    dataset: Dataset,
    column_indices: list[int] | slice,
    class_count: int,
    use_minimum: bool = False,
) -> Float64Array:
    """Return `sum_firing_strengths` for the packed `antecedents`, computed in row batches.

    `column_indices` selects the columns of `dataset` that `layout` describes. `use_minimum`
    selects the minimum t-norm instead of the product.
    """
    rule_stats = np.zeros((len(antecedents), FIRST_SUM + class_count))
    for start in range(0, dataset.row_count, _ROW_BATCH_SIZE):
        chunk = Dataset._make(array[start : start + _ROW_BATCH_SIZE] for array in dataset)
        rows = as_readonly(chunk.rows[:, column_indices])
        firing_strengths = compute_firing_strengths(layout, antecedents, rows, use_minimum)
        rule_stats += sum_firing_strengths(firing_strengths, chunk, class_count)
    return rule_stats
