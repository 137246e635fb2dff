"""The map and reduce steps that all learners of rule bases share."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Model
from ruleengine.mapreduce.executors import tree_reduce
from ruleengine.mapreduce.job import DatasetReader, FusionMode, MapReduceJob
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.rules.class_sums import RuleStatistics, accumulate_class_sums, merge_rule_statistics
from ruleengine.rules.kernels.layout import build_layout
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, FIRST_SUM
from ruleengine.rules.model import restore_rule_base
from ruleengine.rules.rule_set import FIXED_RULES_WEIGHTING, WINNER_WEIGHTING, RuleSet
from ruleengine.rules.settings import RuleSettings
from ruleengine.rules.table import RuleTable
from ruleengine.rules.training.builder import RuleBaseBuilder
from ruleengine.rules.training.fusion import (
    MapVotes,
    compute_diagnostics,
    compute_votes,
    fuse_votes,
    merge_votes,
)
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import Float64Array

_UNPINNED_EXAMPLE_COUNT = 0.01  # positive, because an example count of 0 marks a pinned rule

# Computes a map task's statistics from the first pass over its rows. The reader starts another.
type Accumulator = Callable[[Iterator[Dataset], DatasetReader], RuleStatistics]


class RuleMapResult(NamedTuple):
    statistics: RuleStatistics
    class_totals: Float64Array  # (class_count,): the sum of the row weights of each class
    votes: MapVotes | None
    single_class_map_count: int  # map tasks whose rows all had the same class


@dataclass(frozen=True)
class RuleMapReduceJob(ABC):
    """A `MapReduceJob` that sums rule statistics. Subclasses define how a map task gets them."""

    manifest: Manifest
    fusion: FusionMode
    computes_diagnostics: bool

    @property
    def weighting(self) -> str:
        return self.manifest.training_info["weights"]

    @property
    def class_weights(self) -> Float64Array:
        return np.array(self.manifest.get_class_weights())

    def _to_rule_set(self, statistics: RuleStatistics) -> RuleSet:
        features = list(self.manifest.features)
        return RuleSet(list(range(len(features))), features, *statistics, self.weighting)

    @abstractmethod
    def _create_accumulator(self) -> Accumulator: ...

    def create_mapper(self) -> Callable[[DatasetReader], RuleMapResult]:
        accumulate = self._create_accumulator()
        class_count = len(self.manifest.classes)

        def run_map_task(read_datasets: DatasetReader) -> RuleMapResult:
            class_totals = np.zeros(class_count)

            def iter_first_pass() -> Iterator[Dataset]:
                for dataset in read_datasets():
                    class_totals[:] += dataset.compute_class_totals(class_count)
                    yield dataset

            statistics = accumulate(iter_first_pass(), read_datasets)
            votes = None
            if self.computes_diagnostics:
                rule_set = self._to_rule_set(statistics).apply_class_weights(self.class_weights)
                votes = compute_votes(rule_set)
            has_single_class = np.count_nonzero(class_totals) == 1
            return RuleMapResult(statistics, class_totals, votes, int(has_single_class))

        return run_map_task

    def merge_results(self, results: list[RuleMapResult]) -> RuleMapResult:
        votes = [result.votes for result in results if result.votes]
        return RuleMapResult(
            merge_rule_statistics([result.statistics for result in results]),
            np.sum([result.class_totals for result in results], axis=0),
            merge_votes(votes, self.fusion) if votes else None,
            sum(result.single_class_map_count for result in results),
        )

    def _build_model(self, result: RuleMapResult, full_table: RuleTable | None = None) -> Model:
        """Build the model. A `full_table`, trained on all rows, replaces the merged statistics."""
        statistics, class_totals, votes, single_class_map_count = result
        if votes and self.fusion != "exact" and np.count_nonzero(class_totals) > 1:
            map_count = len(votes.kept_rule_counts)
            if 2 * single_class_map_count > map_count:
                warnings.warn(
                    f"{single_class_map_count:,} of {map_count:,} maps saw only one class, which "
                    f"makes the fusion {self.fusion} unreliable; shuffle the rows, or use the "
                    "fusion exact",
                    stacklevel=3,
                )
        settings = RuleSettings.model_validate(self.manifest.settings)
        class_weights = self.class_weights
        if full_table:
            statistics = RuleStatistics(full_table.packed_antecedents, full_table.rule_stats)
        else:
            statistics = self._compute_final_stats(statistics, votes)
        rule_set = self._to_rule_set(statistics)
        if votes:
            top_rules = rule_set.apply_class_weights(class_weights).select_top_rules(
                settings.max_rules
            )
            diagnostics = compute_diagnostics(votes, self.fusion, top_rules.packed_antecedents)
            training_info = settings.learning | {"maps": diagnostics.model_dump(mode="json")}
            settings = settings.copy_with(learning=training_info)
        if full_table:
            manifest = self.manifest.copy_with(settings=settings.model_dump())
            return restore_rule_base(full_table._replace(manifest=manifest))
        builder = RuleBaseBuilder(self.manifest, settings, class_weights, settings.max_rules)
        return builder.build_from_totals(rule_set, class_totals)

    def _compute_final_stats(
        self, statistics: RuleStatistics, votes: MapVotes | None
    ) -> RuleStatistics:
        if votes and self.fusion != "exact":
            if not len(votes.rules):
                raise InputError("no map found a rule with a positive weight; use more labels")
            return fuse_votes(statistics, votes, self.fusion, self.class_weights)
        return statistics


@dataclass(frozen=True)
class FixedRulesMapReduceJob(RuleMapReduceJob):
    """Keeps the antecedents that were trained on the sample, and recomputes their statistics."""

    sample_table: RuleTable
    is_sample_complete: bool
    requires_known_terms = False

    def _create_accumulator(self) -> Accumulator:
        compute_stats = self._create_chunk_accumulator()
        return lambda datasets, _: tree_reduce(map(compute_stats, datasets), merge_rule_statistics)

    def _create_chunk_accumulator(self) -> Callable[[Dataset], RuleStatistics]:
        if self.weighting != FIXED_RULES_WEIGHTING:
            return _make_winner_accumulator(self.sample_table)
        layout = build_layout(self.manifest.features)
        antecedents = self.sample_table.packed_antecedents.copy()
        class_count = len(self.manifest.classes)

        def compute_stats(dataset: Dataset) -> RuleStatistics:
            rule_stats = accumulate_class_sums(
                layout, antecedents, dataset, slice(None), class_count
            )
            return RuleStatistics(antecedents, rule_stats)

        return compute_stats

    def build_model(self, run: Callable[[MapReduceJob], Any]) -> Model:
        return self._build_model(run(self), self.sample_table if self.is_sample_complete else None)

    def _compute_final_stats(
        self, statistics: RuleStatistics, votes: MapVotes | None
    ) -> RuleStatistics:
        if self.weighting == WINNER_WEIGHTING and self.fusion == "exact":
            prior_stats = _compute_prior_stats(self.sample_table, self.class_weights, statistics)
            return merge_rule_statistics([statistics, prior_stats])
        return super()._compute_final_stats(statistics, votes)


def _make_winner_accumulator(table: RuleTable) -> Callable[[Dataset], RuleStatistics]:
    """Return a function that counts each row in full toward its best-matching or nearest rule."""
    uniform_stats = np.zeros_like(table.rule_stats)  # gives every rule the weight 1
    uniform_stats[:, EXAMPLE_COUNT] = uniform_stats[:, FIRST_SUM] = 1.0
    manifest = table.manifest.copy_with(settings=table.manifest.settings | {"fallback": "nearest"})
    rule_base = restore_rule_base(table._replace(manifest=manifest, rule_stats=uniform_stats))

    def compute_stats(dataset: Dataset) -> RuleStatistics:
        batch = rule_base.classify_rows(dataset.rows, use_threads=False)
        entries = batch.predictions["entry_index"]
        has_rule = entries >= 0
        dataset = dataset.select_rows(np.flatnonzero(has_rule))
        rule_indices, inverse_indices = np.unique(entries[has_rule], return_inverse=True)
        rule_stats = np.zeros((len(rule_indices), uniform_stats.shape[1]))
        rule_stats[:, EXAMPLE_COUNT] = np.bincount(inverse_indices, dataset.counts)
        np.add.at(rule_stats, (inverse_indices, FIRST_SUM + dataset.class_indices), dataset.weights)
        return RuleStatistics(rule_base.table.packed_antecedents[rule_indices], rule_stats)

    return compute_stats


def _compute_prior_stats(
    sample_table: RuleTable, class_weights: Float64Array, statistics: RuleStatistics
) -> RuleStatistics:
    """Return the sample's class fractions with the weight of one row.

    With this prior, a rule that wins no row keeps its class.
    """
    divisors = np.where(class_weights > 0, class_weights, 1.0)
    class_sums = sample_table.rule_stats[:, FIRST_SUM:] / divisors
    total_weight = statistics.rule_stats[:, FIRST_SUM:].sum()
    mean_row_weight = total_weight / statistics.rule_stats[:, EXAMPLE_COUNT].sum()
    rule_stats = np.zeros_like(sample_table.rule_stats)
    rule_stats[:, FIRST_SUM:] = mean_row_weight * class_sums / class_sums.sum(axis=1, keepdims=True)
    rule_stats[:, EXAMPLE_COUNT] = _UNPINNED_EXAMPLE_COUNT
    return RuleStatistics(sample_table.packed_antecedents, rule_stats)
