"""The additive model, whose class scores are sums over all the rules that fire."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from ruleengine.additive.category_usage import find_unused_categories
from ruleengine.additive.counterfactuals.search import SearchBinder
from ruleengine.additive.entries import (
    CLASS_SUPPORT_COLUMNS,
    EntrySet,
    decode_changes,
    decode_codes,
    encode_codes,
    find_entries,
)
from ruleengine.additive.explanation import AdditiveExplainer
from ruleengine.additive.importance import compute_feature_importances
from ruleengine.additive.kernels.layout import BLOCK_ROWS
from ruleengine.additive.kernels.predict import AdditivePredictArgs, pack_predict_args, predict_rows
from ruleengine.additive.listing import compute_membership_curves, describe_rules, get_rule_page
from ruleengine.additive.online.kernels.gradient import INTERCEPT_ENTRY
from ruleengine.additive.online.learning import OnlineUpdater
from ruleengine.additive.selection import select_rules
from ruleengine.additive.settings import AdditiveSettings
from ruleengine.additive.state import AdditiveState, build_state
from ruleengine.core.changes import (
    Change,
    PackedCodes,
    iter_chunked_changes,
)
from ruleengine.core.counterfactuals import SearchBuffers, SearchFunction, SearchSpace
from ruleengine.core.curves import MembershipCurve
from ruleengine.core.imputation import Imputer
from ruleengine.core.manifest import Manifest, TrainingInfo
from ruleengine.core.model import (
    Explanation,
    ExplanationEncoder,
    LabeledBatch,
    LearningState,
    RuleFilter,
    RulePage,
    UpdateResult,
)
from ruleengine.core.model_base import OnlineModelBase
from ruleengine.core.predictions import PredictionBatch
from ruleengine.core.reasons import DEFAULT_REASON_COUNT
from ruleengine.core.rule_search import FeatureFilter, RuleSelection
from ruleengine.jit.compile import bind_kernel
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array, as_readonly

_JSON_DECODER = msgspec.json.Decoder()


class AdditiveModel(OnlineModelBase):
    """Implements `ListableRuleModel`, `SearchableRuleModel` and `CounterfactualModel`."""

    _allows_settings_change = True  # `forgetting`; `AdditiveState.extend_to` checks the rest

    def __init__(self, manifest: Manifest, changes: Iterable[Change] = ()) -> None:
        settings = AdditiveSettings.from_manifest(manifest)
        entries = decode_changes(changes, len(manifest.classes))
        self._set_state(build_state(manifest, settings, entries))
        self._updater = OnlineUpdater()

    @classmethod
    def from_state(cls, state: AdditiveState) -> AdditiveModel:
        model = cls.__new__(cls)
        model._set_state(state)
        model._updater = OnlineUpdater()
        return model

    def _set_state(self, state: AdditiveState) -> None:
        self.state = state
        self.manifest = state.manifest
        self._imputer = Imputer(state.manifest)
        self._explainer: AdditiveExplainer | None = None  # created on first use

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the entries for Dask workers, which rebuild the layout."""
        return AdditiveModel, (self.manifest, list(self.iter_changes()))

    def set_training_info(self, training_info: TrainingInfo) -> None:
        super().set_training_info(training_info)
        self._set_state(self.state.extend_to(self.manifest))

    def get_size_stats(self) -> dict[str, int]:
        rule_count = np.count_nonzero(self.state.has_support[1:])
        return {"rules": int(rule_count), "tables": len(self.state.settings.tables) - 1}

    def iter_changes(self) -> Iterator[Change]:
        keys, values = self.state.get_stored_entries()
        return iter_chunked_changes(
            self.manifest,
            np.arange(len(keys)),
            values.itemsize * (values.shape[1] + 2),
            lambda indices: (encode_codes(keys[indices]), values[indices]),
        )

    def _make_predict_args(self, rows: Float64Array, batch: PredictionBatch) -> AdditivePredictArgs:
        self._check_column_count(rows)
        state = self.state
        block_rows = min(max(len(rows), 1), BLOCK_ROWS)
        return AdditivePredictArgs(
            axis_layout=state.layout.axes,
            table_layout=state.layout.tables,
            contributions=state.contributions.ravel(),
            memberships=state.layout.allocate_memberships(block_rows),
            offsets=np.empty(block_rows, np.uint32),
            scores=np.empty(block_rows * state.contributions.shape[1]),
            is_binary=state.is_binary,
            allows_all_missing=self.manifest.allows_all_missing,
            rows=as_readonly(rows.astype(np.float64, copy=False)),
            batch=batch,
        )

    def _classify_into(self, rows: Float64Array, batch: PredictionBatch) -> None:
        predict_rows(pack_predict_args(self._make_predict_args(rows, batch)))

    def _bind_kernels(self, rows: Float64Array, batch: PredictionBatch) -> Callable[[], None]:
        return bind_kernel(predict_rows, pack_predict_args(self._make_predict_args(rows, batch)))

    def bind_counterfactual_search(
        self, space: SearchSpace, buffers: SearchBuffers
    ) -> SearchFunction:
        return self._search_binder.bind_search(
            self._imputer, self._make_predict_args, space, buffers
        )

    @cached_property
    def _search_binder(self) -> SearchBinder:
        return SearchBinder(self.state.layout)

    def explain_rows(
        self,
        rows: Float64Array,
        batch: PredictionBatch,
        redact: bool = False,
        reason_count: int = DEFAULT_REASON_COUNT,
    ) -> list[Explanation]:
        text = self.encode_explanations(rows, batch, redact, reason_count)
        return _JSON_DECODER.decode_lines(text)

    def encode_explanations(
        self, rows: Float64Array, batch: PredictionBatch, redact: bool, reason_count: int
    ) -> bytes:
        self._check_column_count(rows)
        return self._get_explainer().encode_explanations(rows, batch, redact, reason_count)

    def bind_explanation(self, row: Float64Array, batch: PredictionBatch) -> ExplanationEncoder:
        return self._get_explainer().bind_buffers(row, batch)

    def _get_explainer(self) -> AdditiveExplainer:
        self._explainer = self._explainer or AdditiveExplainer(self.state, self._imputer)
        return self._explainer

    def compute_class_totals(self) -> Float64Array:
        return self.state.values[INTERCEPT_ENTRY, CLASS_SUPPORT_COLUMNS].copy()

    def compute_feature_importances(self) -> Float64Array:
        return compute_feature_importances(self.state)

    def get_membership_curves(
        self, feature_indices: Sequence[int], rule_id: str | None = None, redact: bool = False
    ) -> list[MembershipCurve]:
        return compute_membership_curves(self.state, feature_indices, rule_id, redact)

    def list_rules(self, rule_filter: RuleFilter, cursor: str | None, limit: int) -> RulePage:
        return get_rule_page(self.state, rule_filter, cursor, limit)

    def select_rules(
        self, rule_filter: RuleFilter, feature_filter: FeatureFilter | None
    ) -> RuleSelection:
        return select_rules(self.state, rule_filter, feature_filter)

    def describe_rules(self, rule_ids: Sequence[str]) -> list[dict[str, Any]]:
        return describe_rules(self.state, rule_ids)

    def _resolve_state(self, manifest: Manifest) -> AdditiveState:
        if manifest is self.manifest:
            return self.state
        self._check_manifest(manifest)
        return self.state.extend_to(manifest)

    def compute_update(self, examples: LabeledBatch) -> UpdateResult:
        state = self._resolve_state(examples.manifest)
        examples = self._imputer.transform_examples(examples)
        return self._updater.compute_update(state, examples, is_extended=state is not self.state)

    def learn_in_place(self, examples: LabeledBatch, *, return_predictions: bool) -> Int64Array:
        state = self._resolve_state(examples.manifest)
        if state is not self.state:
            self._set_state(state)
        examples = self._imputer.transform_examples(examples)
        return self._updater.learn_in_place(state, examples, trusts_order=return_predictions)

    def find_unused_categories(self, feature_index: int) -> BoolArray:
        return find_unused_categories(self.state, feature_index)

    def get_learning_state(self) -> LearningState:
        return self._updater.get_learning_state(self.state)

    def set_learning_state(self, state: LearningState) -> None:
        self._updater.set_learning_state(self.state, state)

    def get_entries(self, codes: PackedCodes) -> Change:
        entries = find_entries(self.state.layout, decode_codes(codes))
        values = self.state.values[entries]
        code_indices = np.flatnonzero((entries >= 0) & values.any(axis=1))
        return Change(None, codes.select_codes(code_indices), values[code_indices])

    def prepare_change(self, change: Change) -> Callable[[], None]:
        state = self._resolve_state(change.manifest or self.manifest)
        keys, values = decode_changes([change], len(state.manifest.classes))
        entries = find_entries(state.layout, keys)
        if (entries < 0).any() or not values.any(axis=1).all():  # changes a sparse table's keys
            stored = state.get_stored_entries()
            all_keys = np.concatenate([stored.keys, keys])
            all_values = np.concatenate([stored.values, values])
            state = build_state(state.manifest, state.settings, EntrySet(all_keys, all_values))
            entries, values = entries[:0], values[:0]

        def apply_change() -> None:
            state.values[entries] = values
            state.refresh_entries(entries)
            self._updater.record_change(state, entries, change.monitor_update)
            if state is not self.state:
                self._set_state(state)

        return apply_change
