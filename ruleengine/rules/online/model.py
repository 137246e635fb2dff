"""The online rule base, which applies changes in place."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.curves import MembershipCurve
from ruleengine.core.features import is_large_feature
from ruleengine.core.imputation import CorrectionCallback, Imputer, Substitution
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import (
    Explanation,
    ExplanationEncoder,
    LabeledBatch,
    LearningState,
    OnlineModel,
    RuleFilter,
    RulePage,
    UpdateResult,
    require_editable,
)
from ruleengine.core.model_base import OnlineModelBase
from ruleengine.core.predictions import PredictionBatch
from ruleengine.core.reasons import DEFAULT_REASON_COUNT
from ruleengine.core.rule_search import FeatureFilter, RuleSelection
from ruleengine.jit.compile import bind_kernel
from ruleengine.preprocessing.category_eviction import clear_used_categories
from ruleengine.rules.conditions import ConditionCodec
from ruleengine.rules.curves import compute_membership_curves
from ruleengine.rules.edited_rules import RuleScanner, ScanSegment
from ruleengine.rules.explanation import DecodedRule, RuleArrays, RuleExplainer, RuleSource
from ruleengine.rules.explanation_json import RuleExplanationEncoder
from ruleengine.rules.export import serialize_rule
from ruleengine.rules.kernel_pool import EMPTY_BATCH, EMPTY_BATCH_ARGS, BatchKernel
from ruleengine.rules.kernels.layout import build_layout
from ruleengine.rules.kernels.predict_online import merge_delta_predictions
from ruleengine.rules.kernels.segments import (
    ACTIVE_COUNT,
    EDITED_COUNT,
    FIRING_COUNT,
    find_entries,
    write_entries,
)
from ruleengine.rules.kernels.statistics import FIRST_SUM
from ruleengine.rules.model import RuleBase, restore_rule_base
from ruleengine.rules.online.competitors import build_online_competitors
from ruleengine.rules.online.drift_replication import apply_monitor_update
from ruleengine.rules.online.editing import compute_edit_change, require_same_labels
from ruleengine.rules.online.eviction import get_max_rules
from ruleengine.rules.online.learning import (
    compute_fixed_rules_update,
    compute_rule_update,
    make_inference_config,
    update_state_in_place,
)
from ruleengine.rules.online.pagination import find_page_entries, serialize_listed_rule
from ruleengine.rules.online.selection import find_rule_entries, select_rules
from ruleengine.rules.online.snapshot import dump_online_state, load_online_state
from ruleengine.rules.online.state import OnlineState, is_faster_in_delta
from ruleengine.rules.reasons import CompetingRules
from ruleengine.rules.rule_set import FIXED_RULES_WEIGHTING
from ruleengine.rules.table import (
    RuleTable,
    check_rule_stats,
    check_table_size,
    decode_codes,
    get_edited_mask,
    iter_table_changes,
)
from ruleengine.utils.errors import InputError, RowError, format_value
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array


class OnlineRuleBase(OnlineModelBase):
    """Implements `ruleengine.core.model.EditableRuleModel`, and `SearchableRuleModel`."""

    _allows_settings_change = True

    def __init__(self, base: RuleBase) -> None:
        self._state = (
            OnlineState.from_table(base.table)
            if is_faster_in_delta(base)
            else OnlineState.from_rule_base(base)
        )
        self.settings = base.settings
        self.manifest = base.manifest
        self._imputer = Imputer(base.manifest)
        self._explainer = RuleExplainer(base.manifest, self._state.layout, self._imputer)
        self._encoder = RuleExplanationEncoder(self._explainer)
        self._competitors: CompetingRules | None = None  # built on first use after each change
        self._is_unmodified = self._state.base is base
        # Set by `compute_update` for the `prepare_change` call that usually follows.
        self._prepared_state: OnlineState | None = None

    @property
    def table(self) -> RuleTable:
        return self._state.to_table()

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_rule_base, (self.table,)

    def get_size_stats(self) -> dict[str, int]:
        counts = self._state.segments.counts
        return {"rules": int(counts[FIRING_COUNT]), "antecedents": int(counts[ACTIVE_COUNT])}

    def iter_changes(self) -> Iterator[Change]:
        return iter_table_changes(self.table)

    def classify_rows(
        self,
        rows: Float64Array,
        *,
        probabilities: bool = False,
        novel: bool = False,
        use_threads: bool = True,
    ) -> PredictionBatch:
        classify = self._state.base.classify_rows if self._is_unmodified else super().classify_rows
        return classify(rows, probabilities=probabilities, novel=novel, use_threads=use_threads)

    def _classify_into(self, rows: Float64Array, batch: PredictionBatch) -> None:
        self._check_column_count(rows)
        self._state.kernel_pool.classify_into(self._bind_predict_kernels, rows, batch)

    def bind_buffers(self, rows: Float64Array, batch: PredictionBatch) -> Callable[[], None]:
        if self._is_unmodified:
            return self._state.base.bind_buffers(rows, batch)
        return super().bind_buffers(rows, batch)

    def _get_correction(self) -> CorrectionCallback:
        return self._correct_predictions

    def _correct_predictions(self, substitution: Substitution, batch: PredictionBatch) -> None:
        if not self.count_pinned_rules():
            return
        state = self._state
        base, delta = state.segments.base, state.segments.delta
        segments = [
            ScanSegment(base.search_tree, base.rule_stats, base.search_tree.firing_count, 0),
            ScanSegment(delta.search_tree, delta.rule_stats, state.delta_size, len(base.is_active)),
        ]
        totals = self.compute_class_totals()
        priors = totals / totals.sum() if totals.any() else np.full(len(totals), 1 / len(totals))
        scanner = RuleScanner(segments, state.gather_rules, state.layout, state.base.index, priors)
        scanner.correct_predictions(substitution, batch)

    def _bind_kernels(self, rows: Float64Array, batch: PredictionBatch) -> Callable[[], None]:
        self._check_column_count(rows)
        return partial(self._bind_predict_kernels(len(rows)), rows, *batch)

    def _bind_predict_kernels(self, max_row_count: int) -> BatchKernel:
        state = self._state
        config = make_inference_config(state)
        predict_base = state.base.bind_predict_kernel(max_row_count)
        merge_delta = bind_kernel(
            merge_delta_predictions, state.pack_kernel_args(), config, *EMPTY_BATCH_ARGS
        )

        def run_kernels(
            rows: Float64Array,
            predictions: AnyArray,
            probabilities: Float64Array,
            novel_mask: BoolArray,
        ) -> None:
            # The base writes only `predictions`; the merge fills the optional outputs.
            predict_base(rows, predictions, EMPTY_BATCH.probabilities, EMPTY_BATCH.novel_mask)
            merge_delta(config, rows, predictions, probabilities, novel_mask)

        return run_kernels

    def _decode_rules(self, entries: Int64Array) -> Iterator[DecodedRule]:
        rule_arrays = RuleArrays(*self._state.gather_rules(entries))
        return self._explainer.decode_rules(rule_arrays, np.arange(len(entries)))

    def explain_rows(
        self,
        rows: Float64Array,
        batch: PredictionBatch,
        redact: bool = False,
        reason_count: int = DEFAULT_REASON_COUNT,
    ) -> list[Explanation]:
        if self._is_unmodified:
            return self._state.base.explain_rows(rows, batch, redact, reason_count)
        source = self._get_rule_source(batch, reason_count)
        return self._explainer.explain_rows(rows, batch.predictions, source, redact, reason_count)

    def encode_explanations(
        self, rows: Float64Array, batch: PredictionBatch, redact: bool, reason_count: int
    ) -> bytes:
        if self._is_unmodified:
            return self._state.base.encode_explanations(rows, batch, redact, reason_count)
        source = self._get_rule_source(batch, reason_count)
        return self._encoder.encode_lines(rows, batch.predictions, source, redact, reason_count)

    def bind_explanation(self, row: Float64Array, batch: PredictionBatch) -> ExplanationEncoder:
        if self._is_unmodified:
            return self._state.base.bind_explanation(row, batch)
        get_source = partial(self._get_rule_source, batch)
        return self._encoder.bind_buffers(row, batch.predictions, get_source)

    def _get_rule_source(self, batch: PredictionBatch, reason_count: int) -> RuleSource:
        rule_arrays = RuleArrays(*self._state.gather_rules(batch.predictions["entry_index"]))
        competitors = self._get_competitors() if reason_count else None
        return RuleSource(rule_arrays, np.arange(len(batch.predictions)), competitors)

    def _get_competitors(self) -> CompetingRules:
        if self._competitors is None:
            self._competitors = build_online_competitors(self._state)
        return self._competitors

    def compute_class_totals(self) -> Float64Array:
        return self._state.segments.totals[0, FIRST_SUM:].copy()

    def compute_feature_importances(self) -> Float64Array:
        return self._get_competitors().compute_feature_importances()

    def get_membership_curves(
        self, feature_indices: Sequence[int], rule_id: str | None = None, redact: bool = False
    ) -> list[MembershipCurve]:
        formatter = self._explainer.get_formatter(redact)
        return compute_membership_curves(
            self.manifest.features, self._state.layout, formatter, feature_indices, rule_id
        )

    def _prepare_state(self, manifest: Manifest, new_rule_count: int) -> OnlineState:
        self._check_manifest(manifest)
        state = self._state
        if self._prepared_state and self._prepared_state.manifest is manifest:
            state = self._prepared_state
        self._prepared_state = None
        return state.reserve_capacity(manifest, new_rule_count)

    def _set_state(self, state: OnlineState) -> None:
        if state.manifest is not self.manifest:
            self.manifest = state.manifest
            self._imputer = Imputer(state.manifest)
            self._explainer = RuleExplainer(state.manifest, state.layout, self._imputer)
            self._encoder = RuleExplanationEncoder(self._explainer)
        self._explainer.clear_cache()
        self._competitors = None
        self._state = state
        self._is_unmodified = False
        self._prepared_state = None

    def _check_capacity(self, manifest: Manifest, new_rule_count: int) -> None:
        """Reject an update that could make the table too large to load."""
        active_count = int(self._state.segments.counts[ACTIVE_COUNT])
        entry_count = active_count + new_rule_count + 1  # 1 for the totals entry
        class_count = len(manifest.classes)
        # Building a layout is slow, so first try the upper bound of one word per feature.
        try:
            check_table_size(entry_count, len(manifest.features), class_count)
        except InputError:
            word_count = build_layout(manifest.features).masks.shape[1]
            check_table_size(entry_count, word_count, class_count)

    def _prepare_examples(self, examples: LabeledBatch) -> LabeledBatch:
        max_new_rules = min(len(examples.class_indices), get_max_rules(self._state))
        self._check_capacity(examples.manifest, max_new_rules)
        return self._imputer.transform_examples(examples)

    @property
    def _has_fixed_rules(self) -> bool:
        return self.manifest.training_info.get("weights") == FIXED_RULES_WEIGHTING

    def compute_update(self, examples: LabeledBatch) -> UpdateResult:
        examples = self._prepare_examples(examples)
        has_new_manifest = examples.manifest is not self.manifest
        if has_new_manifest:
            self._prepared_state = self._prepare_state(examples.manifest, 0)
        else:
            self._prepared_state = None
        state = self._prepared_state or self._state
        if not self._has_fixed_rules:
            return compute_rule_update(state, examples, has_new_manifest)
        predictions = self.classify_rows(examples.rows, use_threads=False).predictions
        change = compute_fixed_rules_update(state, examples, has_new_manifest)
        return UpdateResult(change, predictions["class_index"] == examples.class_indices)

    def learn_in_place(self, examples: LabeledBatch, *, return_predictions: bool) -> AnyArray:
        if self._has_fixed_rules:
            return super().learn_in_place(examples, return_predictions=return_predictions)
        if (
            return_predictions
            and self.count_pinned_rules()
            and self._imputer.compute_substitution(examples.rows)
        ):
            # The update kernel does not apply the correction in `edited_rules`.
            return super().learn_in_place(examples, return_predictions=True)
        examples = self._prepare_examples(examples)
        self._set_state(self._prepare_state(examples.manifest, 0))
        state, predicted_classes = update_state_in_place(
            self._state, examples, return_predictions=return_predictions
        )
        self._set_state(state)
        return predicted_classes

    def find_unused_categories(self, feature_index: int) -> BoolArray:
        state = self._state
        feature = self.manifest.features[feature_index]
        assert is_large_feature(feature)
        lookup_index = state.layout.fields["lookup_index"][feature_index]
        rule_counts = state.segments.category_rule_counts[lookup_index, : len(feature.categories)]
        is_unused: BoolArray = rule_counts == 0
        # After a concept change, the monitor's examples are learned again.
        if observations := state.monitor.get_retained_observations():
            values = np.concatenate([chunk.rows for chunk in observations])[:, feature_index]
            clear_used_categories(is_unused, feature, values)
        return is_unused

    def get_learning_state(self) -> LearningState:
        return dump_online_state(self._state)

    def set_learning_state(self, state: LearningState) -> None:
        self._set_state(load_online_state(self._state, state))

    def compute_edit(self, edits: Sequence[object]) -> Change:
        change = compute_edit_change(self._state, self._explainer, edits)
        if len(change.codes):
            self._check_capacity(change.manifest or self.manifest, len(change.codes))
        return change

    def get_entries(self, codes: PackedCodes) -> Change:
        state = self._state
        antecedents = decode_codes(state.layout, codes, ignore_invalid=True)
        is_valid = antecedents[:, 0] >= 0
        entries = find_entries(state.kernel_args, np.maximum(antecedents, 0))
        rule_code_indices = np.flatnonzero(is_valid & (entries >= 0))
        empty_code_indices = np.flatnonzero(np.diff(codes.offsets) == 0)
        _, rule_stats, _ = state.gather_rules(entries[rule_code_indices])
        totals = state.segments.totals.repeat(len(empty_code_indices), axis=0)
        code_indices = np.concatenate([rule_code_indices, empty_code_indices])
        return Change(None, codes.select_codes(code_indices), np.concatenate([rule_stats, totals]))

    def prepare_change(self, change: Change) -> Callable[[], None]:
        state = self._prepare_state(change.manifest or self.manifest, len(change.codes))
        deleted_antecedents = decode_codes(state.layout, change.deleted_codes)
        antecedents = decode_codes(state.layout, change.codes)
        rule_stats = np.array(change.values, order="C")
        if len(antecedents):
            check_rule_stats(rule_stats, state.segments.totals.shape[1])
        kernel_args = state.kernel_args
        monitor = state.monitor
        if change.monitor_update:
            monitor = apply_monitor_update(monitor, change.monitor_update)

        def apply_change() -> None:
            state.monitor = monitor
            self._set_state(state)
            empty_stats = np.zeros((len(deleted_antecedents), 0))
            write_entries(kernel_args, deleted_antecedents, empty_stats, False)
            write_entries(kernel_args, antecedents, rule_stats, True)

        return apply_change

    def list_rules(self, rule_filter: RuleFilter, cursor: str | None, limit: int) -> RulePage:
        formatter = self._explainer.formatter
        entries, next_cursor = find_page_entries(self._state, formatter, rule_filter, cursor, limit)
        return RulePage(self._serialize_rules(entries), next_cursor)

    def select_rules(
        self, rule_filter: RuleFilter, feature_filter: FeatureFilter | None
    ) -> RuleSelection:
        return select_rules(self._state, self._explainer.formatter, rule_filter, feature_filter)

    def describe_rules(self, rule_ids: Sequence[str]) -> list[dict[str, Any]]:
        return self._serialize_rules(find_rule_entries(self._state, rule_ids))

    def _serialize_rules(self, entries: Int64Array) -> list[dict[str, Any]]:
        formatter = self._explainer.formatter
        codecs = list(map(ConditionCodec, self.manifest.features)) if len(entries) else []
        return [
            serialize_listed_rule(rule, formatter, codecs) for rule in self._decode_rules(entries)
        ]

    def count_pinned_rules(self) -> int:
        return int(self._state.segments.counts[EDITED_COUNT])

    def migrate_pinned_rules(self, successor: OnlineModel) -> Change:
        segments = (self._state.segments.base, self._state.segments.delta)
        is_edited = np.concatenate(
            [segment.is_active & get_edited_mask(segment.rule_stats) for segment in segments]
        )
        rules = list(self._decode_rules(np.flatnonzero(is_edited)))
        codecs = list(map(ConditionCodec, self.manifest.features))
        rule_specs = [serialize_rule(rule, codecs) for rule in rules]
        try:
            require_same_labels(rule_specs, self.manifest, successor.manifest)
            return require_editable(successor).compute_edit(rule_specs)
        except RowError as error:
            rule = rules[error.row_index]
            text = self._explainer.formatter.format_rule(rule.terms, rule.consequent)
            raise InputError(
                f"the pinned rule {format_value(text, max_length=300)} does not fit the new "
                f"model: {error.reason}"
            ) from None
