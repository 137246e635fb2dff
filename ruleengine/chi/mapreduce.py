"""MapReduce training of grid rules, with exact fusion or that of Chi-FRBCS-BigData."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ruleengine.chi.grid import (
    build_unweighted_tree,
    compute_all_examples_stats,
    compute_own_cell_stats,
)
from ruleengine.core.model import Model
from ruleengine.mapreduce.executors import tree_reduce
from ruleengine.mapreduce.job import DatasetReader, MapReduceJob
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.rules.class_sums import RuleStatistics, merge_rule_statistics
from ruleengine.rules.kernels.layout import build_layout
from ruleengine.rules.training.mapreduce import Accumulator, RuleMapReduceJob
from ruleengine.utils.typing import Int64Array

GRID_WEIGHTINGS = ("own-cell", "all-examples")


@dataclass(frozen=True)
class GridMapReduceJob(RuleMapReduceJob):
    """A job in which each map task generates antecedents from its rows.

    Exact fusion with `all-examples` weighting takes two passes. The first collects the antecedents
    of all map tasks, and the second matches every row against them.
    """

    global_antecedents: Int64Array | None = None  # packed; set in the second pass
    is_first_pass: bool = False
    requires_known_terms = True

    def _create_accumulator(self) -> Accumulator:
        layout = build_layout(self.manifest.features)
        class_count = len(self.manifest.classes)
        uses_minimum = self.manifest.settings["t_norm"] == "minimum"
        matches_all_rules = self.weighting == "all-examples" and not self.is_first_pass
        global_tree = None
        if self.global_antecedents is not None:
            global_tree = build_unweighted_tree(layout, self.global_antecedents.copy())

        def accumulate_statistics(
            chunks: Iterator[Dataset], read_chunks: DatasetReader
        ) -> RuleStatistics:
            chunk_statistics = (
                compute_own_cell_stats(layout, chunk, class_count, uses_minimum) for chunk in chunks
            )
            statistics = tree_reduce(chunk_statistics, merge_rule_statistics)
            if not matches_all_rules or not len(statistics.packed_antecedents):
                return statistics
            tree = global_tree or build_unweighted_tree(layout, statistics.packed_antecedents)
            return compute_all_examples_stats(tree, statistics, read_chunks(), uses_minimum)

        return accumulate_statistics

    def build_model(self, run_pass: Callable[[MapReduceJob], Any]) -> Model:
        job = self
        if self.weighting == "all-examples" and self.fusion == "exact":
            first_result = run_pass(replace(self, is_first_pass=True, computes_diagnostics=False))
            job = replace(self, global_antecedents=first_result.statistics.packed_antecedents)
        return self._build_model(run_pass(job))
