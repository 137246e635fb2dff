"""The rule base: a model that predicts the consequent of its winning rule."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, get_args

import numpy as np
from pydantic import ValidationError

from ruleengine.core.changes import Change
from ruleengine.core.curves import MembershipCurve
from ruleengine.core.imputation import CorrectionCallback, Imputer
from ruleengine.core.manifest import Manifest, TrainingInfo
from ruleengine.core.model import Explanation, ExplanationEncoder
from ruleengine.core.model_base import ModelBase
from ruleengine.core.predictions import PredictionBatch
from ruleengine.core.reasons import DEFAULT_REASON_COUNT
from ruleengine.core.scalars import escape_unprintable
from ruleengine.jit.compile import KernelArgs, bind_kernel
from ruleengine.rules.curves import compute_membership_curves
from ruleengine.rules.edited_rules import RuleScanner, ScanSegment
from ruleengine.rules.explanation import DecodedRule, RuleArrays, RuleExplainer, RuleSource
from ruleengine.rules.explanation_json import RuleExplanationEncoder
from ruleengine.rules.index import allocate_workspace, build_rule_index
from ruleengine.rules.kernel_pool import EMPTY_BATCH_ARGS, BatchKernel, KernelPool
from ruleengine.rules.kernels.layout import build_layout
from ruleengine.rules.kernels.predict import PredictArgs, RuleIndex, pack_predict_args, predict_rows
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT
from ruleengine.rules.reasons import CompetingRules, make_rule_candidates
from ruleengine.rules.settings import Algorithm, RuleSettings
from ruleengine.rules.table import (
    RuleTable,
    argsort_by_code,
    build_rule_table,
    get_edited_mask,
    get_packed_antecedents,
    iter_table_changes,
)
from ruleengine.rules.text import format_example_count
from ruleengine.utils.errors import ModelFormatError
from ruleengine.utils.typing import Float64Array, Int64Array


class RuleBase(ModelBase):
    """Implements `ruleengine.core.model.Model`."""

    def __init__(self, table: RuleTable, built_index: tuple[RuleIndex, int] | None = None) -> None:
        """`built_index` is the result of `build_rule_index`, if the caller already has it."""
        self.manifest = table.manifest
        try:
            self.settings = RuleSettings.model_validate(table.manifest.settings)
        except ValidationError as error:
            raise ModelFormatError.from_validation(error) from None
        self.index, self.stack_depth = built_index or build_rule_index(table, self.settings)
        self._rule_arrays = RuleArrays(
            self.index.search_tree.rules, self.index.rule_stats, self.index.consequents
        )
        self._imputer = Imputer(self.manifest)
        self._kernel_pool = KernelPool()
        self._correct_predictions = (
            self._make_scanner().correct_predictions
            if get_edited_mask(table.rule_stats).any()
            else None
        )
        self.explainer = RuleExplainer(self.manifest, self.index.search_tree.layout, self._imputer)
        self._encoder = RuleExplanationEncoder(self.explainer)
        self._algorithm = get_args(Algorithm.__value__).index(self.settings.algorithm)
        antecedents = get_packed_antecedents(self.index.search_tree.rules)
        self.table = table._replace(
            packed_antecedents=antecedents, rule_stats=self.index.rule_stats
        )

    def _make_scanner(self) -> RuleScanner:
        index = self.index
        search_tree = index.search_tree
        rule_arrays = self._rule_arrays  # a closure over `self` would create a reference cycle

        def gather_rules(entries: Int64Array) -> RuleArrays:
            return RuleArrays._make(array[entries] for array in rule_arrays)

        segment = ScanSegment(search_tree, index.rule_stats, search_tree.firing_count, 0)
        return RuleScanner([segment], gather_rules, search_tree.layout, index, index.priors)

    @classmethod
    def from_changes(cls, manifest: Manifest, changes: Iterable[Change]) -> RuleBase:
        return cls(build_rule_table(manifest, changes))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the table, for Dask workers. Unpickling rebuilds the index."""
        return restore_rule_base, (self.table,)

    def set_training_info(self, training_info: TrainingInfo) -> None:
        super().set_training_info(training_info)
        self.settings = self.settings.copy_with(learning=training_info)
        self.table = self.table._replace(manifest=self.manifest)

    def get_size_stats(self) -> dict[str, int]:
        return {
            "rules": self.index.search_tree.firing_count,
            "antecedents": len(self.table.packed_antecedents),
        }

    def iter_changes(self) -> Iterator[Change]:
        return iter_table_changes(self.table)

    def _get_correction(self) -> CorrectionCallback | None:
        return self._correct_predictions

    def _classify_into(self, rows: Float64Array, batch: PredictionBatch) -> None:
        self._check_column_count(rows)
        self._kernel_pool.classify_into(self.bind_predict_kernel, rows, batch)

    def _bind_kernels(self, rows: Float64Array, batch: PredictionBatch) -> Callable[[], None]:
        self._check_column_count(rows)
        return partial(self.bind_predict_kernel(len(rows)), rows, *batch)

    def bind_predict_kernel(self, max_row_count: int) -> BatchKernel:
        """Return `predict_rows` with a new workspace, which only one thread may use."""
        return bind_kernel(predict_rows, self.pack_kernel_args(max_row_count), *EMPTY_BATCH_ARGS)

    def pack_kernel_args(self, max_row_count: int) -> KernelArgs[PredictArgs]:
        workspace = allocate_workspace(self.index, self.stack_depth, max_row_count)
        return pack_predict_args((self.index, workspace, self._algorithm))

    def iter_rules(self) -> Iterator[DecodedRule]:
        """Yield the rules that can fire, by descending example count and then by code."""
        firing_count = self.index.search_tree.firing_count
        antecedents = self.table.packed_antecedents[:firing_count]
        example_counts = self.table.rule_stats[:firing_count, EXAMPLE_COUNT]
        return self.decode_rules(argsort_by_code(antecedents, priorities=example_counts))

    def decode_rules(self, entries: Int64Array) -> Iterator[DecodedRule]:
        return self.explainer.decode_rules(self._rule_arrays, entries)

    def format_rule(self, rule: DecodedRule) -> str:
        return escape_unprintable(self.explainer.formatter.format_rule(rule.terms, rule.consequent))

    def describe_rule(self, rule: DecodedRule) -> str:
        """Return the text of `rule`, followed by its weight and example count."""
        details = f"weight {rule.weight:.3g}"
        if not rule.is_pinned:
            details += f", examples {format_example_count(rule.example_count)}"
        return f"{self.format_rule(rule)}  [{details}]"

    def explain_rows(
        self,
        rows: Float64Array,
        batch: PredictionBatch,
        redact: bool = False,
        reason_count: int = DEFAULT_REASON_COUNT,
    ) -> list[Explanation]:
        source = self._get_rule_source(batch, reason_count)
        return self.explainer.explain_rows(rows, batch.predictions, source, redact, reason_count)

    def encode_explanations(
        self, rows: Float64Array, batch: PredictionBatch, redact: bool, reason_count: int
    ) -> bytes:
        source = self._get_rule_source(batch, reason_count)
        return self._encoder.encode_lines(rows, batch.predictions, source, redact, reason_count)

    def bind_explanation(self, row: Float64Array, batch: PredictionBatch) -> ExplanationEncoder:
        get_source = partial(self._get_rule_source, batch)
        return self._encoder.bind_buffers(row, batch.predictions, get_source)

    def _get_rule_source(self, batch: PredictionBatch, reason_count: int) -> RuleSource:
        entries = batch.predictions["entry_index"].astype(np.int64)
        return RuleSource(self._rule_arrays, entries, self._competitors if reason_count else None)

    @cached_property
    def _competitors(self) -> CompetingRules:
        rules = make_rule_candidates(*self._rule_arrays)
        return CompetingRules(self.index.search_tree.layout, rules, len(self.manifest.classes))

    def compute_class_totals(self) -> Float64Array:
        return self.index.priors.copy()

    def compute_feature_importances(self) -> Float64Array:
        return self._competitors.compute_feature_importances()

    def get_membership_curves(
        self, feature_indices: Sequence[int], rule_id: str | None = None, redact: bool = False
    ) -> list[MembershipCurve]:
        formatter = self.explainer.get_formatter(redact)
        return compute_membership_curves(
            self.manifest.features, self.table.layout, formatter, feature_indices, rule_id
        )


def restore_rule_base(table: RuleTable) -> RuleBase:
    # joblib may pass read-only arrays, for which every kernel would be recompiled.
    writable_table = table._replace(
        layout=build_layout(table.manifest.features),
        packed_antecedents=table.packed_antecedents.copy(),
        rule_stats=table.rule_stats.copy(),
        class_totals=table.class_totals.copy(),
    )
    return RuleBase(writable_table)
