"""The complex fuzzy model, in which every rule adds its firing to the score of its class."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, Self

import numpy as np

from ruleengine.complex.editing import compute_edit_change, get_rule_page
from ruleengine.complex.explanation import (
    ComplexExplainer,
    ComplexRuleFormatter,
    compute_membership_curves,
)
from ruleengine.complex.graph import (
    ComplexRuleSet,
    RuleGraph,
    check_graph_size,
    decode_changes,
    decode_rule_codes,
    encode_rule_codes,
    estimate_rule_bytes,
)
from ruleengine.complex.kernels.membership import FIRST_TERM, ComplexLayout
from ruleengine.complex.kernels.predict import ComplexPredictArgs, predict_rows
from ruleengine.complex.kernels.prefix_tree import (
    ENTRY_COUNT,
    FIRST_COUNT_COLUMN,
    PIN_COLUMN,
    PINNED_COUNT,
)
from ruleengine.complex.layout import (
    ComplexSettings,
    build_complex_layout,
    find_best_antecedents,
    make_membership_lookups,
)
from ruleengine.complex.measures import graph_strength
from ruleengine.complex.selection import describe_rules, select_rules
from ruleengine.core.changes import Change, PackedCodes, iter_chunked_changes
from ruleengine.core.curves import MembershipCurve
from ruleengine.core.features import ContinuousFeature, Feature, count_terms
from ruleengine.core.imputation import Imputer
from ruleengine.core.manifest import Manifest, TrainingInfo
from ruleengine.core.model import (
    Explanation,
    LabeledBatch,
    OnlineModel,
    RuleFilter,
    RulePage,
    UpdateResult,
)
from ruleengine.core.model_base import OnlineModelBase
from ruleengine.core.predictions import PredictionBatch
from ruleengine.core.reasons import DEFAULT_REASON_COUNT
from ruleengine.core.rule_search import FeatureFilter, RuleSelection
from ruleengine.jit.compile import KernelArgs, bind_kernel
from ruleengine.rules.count_eviction import CountEntries, CountTable, plan_evictions, plan_pruning
from ruleengine.rules.eviction import resolve_max_rules
from ruleengine.rules.hash_sampler import HashSampler
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array

_LINE_BATCH_SIZE = 256


class ComplexModel(OnlineModelBase):
    """Implements `ruleengine.core.model.EditableRuleModel`, and `SearchableRuleModel`."""

    has_canonical_index = True

    def __init__(self, manifest: Manifest, changes: Iterable[Change] = ()) -> None:
        self.settings = ComplexSettings.from_manifest(manifest)
        self._sampler = HashSampler()
        layout = build_complex_layout(manifest.features, self.settings)
        class_count = len(manifest.classes)
        rules = decode_changes(layout, class_count, self._iter_checked_changes(manifest, changes))
        self._set_state(manifest, layout, RuleGraph(layout.axes["slot_offset"], class_count, rules))

    def _set_state(self, manifest: Manifest, layout: ComplexLayout, graph: RuleGraph) -> None:
        self.manifest = manifest
        self.layout = layout
        self.graph = graph
        self.formatter = ComplexRuleFormatter(manifest, layout)
        self._imputer = Imputer(manifest)
        self._explainer = ComplexExplainer(manifest, layout, graph, self.formatter, self._imputer)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the rules for Dask workers, which rebuild the graph."""
        return ComplexModel, (self.manifest, list(self.iter_changes()))

    def set_training_info(self, training_info: TrainingInfo) -> None:
        super().set_training_info(training_info)
        self.settings = self.settings.copy_with(learning=training_info)

    def get_size_stats(self) -> dict[str, int]:
        return {"rules": len(self.graph)}

    def iter_changes(self) -> Iterator[Change]:
        rules = self.graph.get_rules_at(self.graph.get_entry_indices())
        return _iter_change_chunks(self.manifest, self.layout, rules)

    def _classify_into(self, rows: Float64Array, batch: PredictionBatch) -> None:
        predict_rows(self.make_predict_args(rows, batch))

    def _bind_kernels(self, rows: Float64Array, batch: PredictionBatch) -> Callable[[], None]:
        """Return a call that rebinds the kernel after each write, as users may edit `graph`."""

        @lru_cache(1)
        def get_bound_kernel(_write_count: int) -> Callable[[], None]:
            return bind_kernel(predict_rows, self.make_predict_args(rows, batch))

        get_bound_kernel(self.graph.write_count)
        return lambda: get_bound_kernel(self.graph.write_count)()

    def make_predict_args(
        self, rows: Float64Array, batch: PredictionBatch
    ) -> KernelArgs[ComplexPredictArgs]:
        self._check_column_count(rows)
        return self.graph.make_predict_args(
            self.layout, rows, batch, np.empty((0, 0)), self.manifest.allows_all_missing
        )

    def explain_rows(
        self,
        rows: Float64Array,
        batch: PredictionBatch,
        redact: bool = False,
        reason_count: int = DEFAULT_REASON_COUNT,
    ) -> list[Explanation]:
        return self._explainer.explain_rows(rows, batch.predictions, redact, reason_count)

    def compute_class_totals(self) -> Float64Array:
        rules = self.graph.get_rules_at(self.graph.get_entry_indices())
        return np.asarray(rules.counts.sum(axis=0))

    def compute_feature_importances(self) -> Float64Array:
        return self._explainer.get_competitors().compute_feature_importances()

    def get_membership_curves(
        self, feature_indices: Sequence[int], rule_id: str | None = None, redact: bool = False
    ) -> list[MembershipCurve]:
        formatter = self.formatter
        if redact:
            formatter = ComplexRuleFormatter(self.manifest, self.layout, redact=True)
        return compute_membership_curves(
            self.manifest.features, self.layout, formatter, feature_indices, rule_id
        )

    def iter_rule_lines(self) -> Iterator[str]:
        """Yield the text of each rule, in descending order of support."""
        rules = self.graph.get_sorted_rules()
        order = (-rules.counts.max(axis=1, initial=0)).argsort(kind="stable")
        for start in range(0, len(order), _LINE_BATCH_SIZE):
            chunk = rules.select_rules(order[start : start + _LINE_BATCH_SIZE])
            for rule in self.formatter.iter_summaries(chunk):
                yield f"{rule['text']}  [weight {rule['weight']:.3g}, support {rule['support']:g}]"

    def strength(self, row: Float64Array) -> float:
        """Return the graph strength for one row."""
        imputed_row = self._imputer.transform_rows(row[np.newaxis])[0]
        return graph_strength(self.graph, *make_membership_lookups(self.layout, imputed_row))

    def _resolve_layout(self, manifest: Manifest) -> ComplexLayout:
        if manifest is self.manifest:
            return self.layout
        self._check_manifest(manifest)
        return build_complex_layout(manifest.features, self.settings)

    def _get_count_table(self, manifest: Manifest) -> CountTable:
        tree = self.graph.tree
        counts, pins = tree.rule_stats[:, FIRST_COUNT_COLUMN:], tree.rule_stats[:, PIN_COLUMN]
        return CountTable(
            CountEntries((tree.terms, tree.phases), counts, pins),
            int(tree.sizes[ENTRY_COUNT]),
            len(self.graph),
            np.array(manifest.get_class_weights()),
            self._sampler,
        )

    def prune_rules(self) -> None:
        """Delete the rules that exceed an explicit `max_rules`, after a direct edit of `graph`."""
        max_rules = self.settings.max_rules or len(self.graph)
        entries = plan_pruning(self._get_count_table(self.manifest), max_rules)
        self.graph.remove(self.graph.get_rules_at(entries))

    def _compute_count_change(self, examples: LabeledBatch, *, is_training: bool = False) -> Change:
        """Return the change that adds each example to its best antecedent, unless it is pinned."""
        manifest, rows, class_indices, weights = self._imputer.transform_examples(examples)
        layout = self._resolve_layout(manifest)
        class_count = len(manifest.classes)
        weights = weights * np.take(manifest.get_class_weights(), class_indices)
        terms, phases = find_best_antecedents(layout, rows)
        rules = ComplexRuleSet.from_examples(terms, phases, class_indices, weights, class_count)
        previous_stats = self.graph.search(rules.terms, rules.phases).rule_stats
        keep_mask = rules.counts.any(axis=1) & (previous_stats[:, PIN_COLUMN] == 0)
        is_new = ~previous_stats.any(axis=1)[keep_mask]
        rules.rule_stats[:, : previous_stats.shape[1]] += previous_stats
        rules = rules.select_rules(keep_mask)

        rule_count = len(self.graph) + int(is_new.sum())
        max_rules = self.settings.max_rules or rule_count
        if not is_training:
            rule_bytes = estimate_rule_bytes(len(layout.axes), class_count)
            max_rules = resolve_max_rules(self.settings.max_rules, rule_bytes)
        max_rules = max(max_rules, len(self.graph))  # a larger model keeps its size
        check_graph_size(min(rule_count, max_rules), len(layout.axes), class_count)
        deleted_codes = PackedCodes()
        if rule_count > max_rules:
            updated = CountEntries((rules.terms, rules.phases), rules.counts)
            plan = plan_evictions(self._get_count_table(manifest), updated, is_new, max_rules)
            evicted = [
                rules.select_rules(plan.delete_mask),
                self.graph.get_rules_at(plan.stored_indices),
            ]
            deleted_codes = encode_rule_codes(
                layout,
                ComplexRuleSet.from_rule_sets(
                    rule_set._replace(rule_stats=rule_set.rule_stats[:, :0]) for rule_set in evicted
                ),
            )
            rules = rules.select_rules(plan.keep_mask)
        new_manifest = None if manifest is self.manifest else manifest
        codes = encode_rule_codes(layout, rules)
        return Change(new_manifest, codes, rules.rule_stats, deleted_codes)

    def compute_update(self, examples: LabeledBatch) -> UpdateResult:
        y_pred = self.classify_rows(examples.rows, use_threads=False).predictions["class_index"]
        return UpdateResult(self._compute_count_change(examples), y_pred == examples.class_indices)

    def learn_in_place(self, examples: LabeledBatch, *, return_predictions: bool) -> AnyArray:
        if return_predictions:
            return super().learn_in_place(examples, return_predictions=True)
        self.prepare_change(self._compute_count_change(examples))()
        return np.empty(0, np.int64)

    def add_examples(self, examples: LabeledBatch) -> Self:
        """Train on the examples. Only an explicit `max_rules` limits the number of rules."""
        self.prepare_change(self._compute_count_change(examples, is_training=True))()
        return self

    def find_unused_categories(self, feature_index: int) -> BoolArray:
        term_count = FIRST_TERM + count_terms(self.manifest.features[feature_index])
        return np.asarray(self.graph.count_term_rules(feature_index, term_count)[FIRST_TERM:] == 0)

    def get_entries(self, codes: PackedCodes) -> Change:
        terms, phases, is_valid = decode_rule_codes(self.layout, codes)
        entries = self.graph.find_entries(terms, phases)
        has_rule = entries >= 0
        code_indices = np.flatnonzero(is_valid)[has_rule]
        rule_stats = self.graph.get_rules_at(entries[has_rule]).rule_stats
        return Change(None, codes.select_codes(code_indices), rule_stats)

    def prepare_change(self, change: Change) -> Callable[[], None]:
        manifest = change.manifest or self.manifest
        layout = self._resolve_layout(manifest)
        class_count = len(manifest.classes)
        rules = decode_changes(layout, class_count, [change])
        graph = self.graph
        slot_offsets = layout.axes["slot_offset"]
        if class_count != graph.class_count or (slot_offsets != graph.tree.slot_offsets).any():
            old_rules = graph.get_rules_at(graph.get_entry_indices())
            new_class_count = class_count - graph.class_count
            padded_stats = np.pad(old_rules.rule_stats, ((0, 0), (0, new_class_count)))
            graph = RuleGraph(
                slot_offsets, class_count, old_rules._replace(rule_stats=padded_stats)
            )
        reserved_tree = graph.reserve_capacity(len(rules.terms))

        def apply_change() -> None:
            if manifest is not self.manifest:
                self._set_state(manifest, layout, graph)
            graph.write_rules(rules, reserved_tree)

        return apply_change

    def compute_edit(self, edits: Sequence[object]) -> Change:
        return compute_edit_change(self.graph, self.layout, self.manifest.classes, edits)

    def list_rules(self, rule_filter: RuleFilter, cursor: str | None, limit: int) -> RulePage:
        classes = self.manifest.classes
        return get_rule_page(
            self.graph, self.layout, self.formatter, classes, rule_filter, cursor, limit
        )

    def select_rules(
        self, rule_filter: RuleFilter, feature_filter: FeatureFilter | None
    ) -> RuleSelection:
        return select_rules(
            self.graph, self.layout, self.formatter, self.manifest, rule_filter, feature_filter
        )

    def describe_rules(self, rule_ids: Sequence[str]) -> list[dict[str, Any]]:
        return describe_rules(self.graph, self.layout, self.formatter, rule_ids)

    def count_pinned_rules(self) -> int:
        return int(self.graph.tree.sizes[PINNED_COUNT])

    def _has_same_codes(self, other: ComplexModel) -> bool:
        """Return whether every code that is valid in both models has the same meaning in both."""
        return (
            self.settings.phases == other.settings.phases
            and self.manifest.feature_names == other.manifest.feature_names
            and all(
                map(_has_same_terms, self.manifest.features, other.manifest.features, strict=True)
            )
        )

    def migrate_pinned_rules(self, successor: OnlineModel) -> Change:
        if not self.count_pinned_rules():
            return Change()
        if not isinstance(successor, ComplexModel) or not self._has_same_codes(successor):
            raise InputError("a pinned complex rule requires a complex model with the same labels")
        entries = self.graph.get_entry_indices()
        is_pinned = self.graph.tree.rule_stats[entries, PIN_COLUMN] > 0
        pinned_rules = self.graph.get_rules_at(entries[is_pinned])
        edits = [
            {"id": rule["id"], "then": rule["then"], "weight": rule["weight"]}
            for rule in self.formatter.iter_details(pinned_rules)
        ]
        return successor.compute_edit(edits)


def _has_same_terms(feature: Feature, other: Feature) -> bool:
    """Return whether the labels are equal, or one list of categories is a prefix of the other."""
    if isinstance(feature, ContinuousFeature):
        return isinstance(other, ContinuousFeature) and feature.labels == other.labels
    if isinstance(other, ContinuousFeature):
        return False
    shared_count = min(len(feature.categories), len(other.categories))
    return feature.categories[:shared_count] == other.categories[:shared_count]


def _iter_change_chunks(
    manifest: Manifest, layout: ComplexLayout, rules: ComplexRuleSet
) -> Iterator[Change]:
    """Yield the rules sorted by code, so that equal models produce equal files."""
    rules = rules.sort_by_code()

    def get_entries(indices: Int64Array) -> tuple[PackedCodes, Float64Array]:
        chunk = rules.select_rules(indices)
        return encode_rule_codes(layout, chunk), chunk.rule_stats

    entry_bytes = 3 * len(layout.axes) + 8 * rules.rule_stats.shape[1]
    yield from iter_chunked_changes(manifest, np.arange(len(rules.terms)), entry_bytes, get_entries)


def format_model_lines(model: ComplexModel, output_format: str, limit: int | None) -> Iterable[str]:
    """Return the output lines of `fuzzyserve rules`."""
    if output_format != "text":
        raise InputError("complex rules are printed only as text; omit `format`", "format")
    return islice(model.iter_rule_lines(), limit)
