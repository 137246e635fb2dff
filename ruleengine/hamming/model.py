"""The Hamming model, in which the stored records near a row's code vote on its class."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ruleengine.core.changes import Change, PackedCodes, iter_chunked_changes
from ruleengine.core.curves import MembershipCurve
from ruleengine.core.features import is_large_feature
from ruleengine.core.manifest import Manifest, TrainingInfo
from ruleengine.core.model import Explanation, LabeledBatch, LearningState, UpdateResult
from ruleengine.core.model_base import OnlineModelBase
from ruleengine.core.predictions import NO_CLASS, PredictionBatch
from ruleengine.core.reasons import DEFAULT_REASON_COUNT
from ruleengine.hamming.binarizer import (
    Binarizer,
    aggregate_records,
    check_index_size,
    count_missing_bits,
    decode_keys,
    encode_keys,
    merge_changes,
)
from ruleengine.hamming.explanation import NeighborQuery, compute_membership_curves
from ruleengine.hamming.index import (
    allocate_search_workspace,
    build_hamming_index,
    enumerate_hamming_ball,
    estimate_record_bytes,
)
from ruleengine.hamming.kernels import predict
from ruleengine.hamming.kernels.binarize import binarize_rows
from ruleengine.hamming.kernels.exhaustive import update_vote_table
from ruleengine.hamming.kernels.storage import ACTIVE_COUNT, STORED_COUNT, HammingIndex
from ruleengine.hamming.kernels.update import get_record_counts, pack_index_args, write_records
from ruleengine.hamming.reasons import CompetingRecords, PredicateReasons
from ruleengine.hamming.settings import HammingSettings
from ruleengine.jit.compile import KernelArgs, bind_kernel
from ruleengine.rules.count_eviction import CountEntries, CountTable, plan_evictions, plan_pruning
from ruleengine.rules.eviction import resolve_max_rules
from ruleengine.rules.hash_sampler import HashSampler
from ruleengine.utils.pool import ObjectPool
from ruleengine.utils.snapshots import dump_tuples, load_tuples
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array

_FALLBACK_CODES = {
    "nearest": predict.NEAREST_FALLBACK,
    "majority": predict.MAJORITY_FALLBACK,
    None: predict.NO_FALLBACK,
}
_MAX_IN_PLACE_CELLS = 1 << 19  # vote table cells that a change may update while readers are blocked
_DISTANCE_BATCH_SIZE = 1 << 18  # elements of `distance_counts` in one batch of explanations
_LEARN_BATCH_SIZE = 1024
_BIND_ROW_THRESHOLD = 50  # for fewer rows, binding a kernel costs more than dispatching each call


class HammingModel(OnlineModelBase):
    """Implements `ruleengine.core.model.OnlineModel`."""

    def __init__(self, manifest: Manifest, keys: Int64Array, counts: Float64Array) -> None:
        self.settings = HammingSettings.from_manifest(manifest)
        self._sampler = HashSampler()
        index = build_hamming_index(keys, counts, self.settings.bit_count, self.settings.radius)
        self._set_state(manifest, self._create_binarizer(manifest), index)

    @classmethod
    def from_changes(cls, manifest: Manifest, changes: Iterable[Change]) -> HammingModel:
        settings = HammingSettings.from_manifest(manifest)
        checked_changes = list(cls._iter_checked_changes(manifest, changes))
        keys, counts = _filter_active_records(
            *merge_changes(checked_changes, settings.bit_count, len(manifest.classes))
        )
        return cls(manifest, keys, counts)

    def _create_binarizer(self, manifest: Manifest) -> Binarizer:
        return Binarizer(manifest, self.settings.conditions, self.settings.tallies)

    def _set_state(self, manifest: Manifest, binarizer: Binarizer, index: HammingIndex) -> None:
        if binarizer is not vars(self).get("binarizer"):
            vars(self).pop("_predicate_reasons", None)
        self._competitors: CompetingRecords | None = None  # built on first use after each change
        self.manifest = manifest
        self.binarizer = binarizer
        self.index = index
        self._imputer = binarizer.imputer
        self._index_args = pack_index_args(index)
        self._query_pool = ObjectPool[NeighborQuery]()
        self._class_weights = np.ones(len(manifest.classes))
        self._class_weights[: len(self.settings.class_factors)] = self.settings.class_factors

    def _get_active_records(self) -> tuple[Int64Array, Float64Array]:
        index = self.index
        record_count = index.sizes[STORED_COUNT]
        return _filter_active_records(index.keys[:record_count], index.counts[:record_count])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the records for Dask workers, which rebuild the index."""
        return HammingModel, (self.manifest, *self._get_active_records())

    def set_training_info(self, training_info: TrainingInfo) -> None:
        super().set_training_info(training_info)
        self.settings = self.settings.copy_with(learning=training_info)

    def get_size_stats(self) -> dict[str, int]:
        return {
            "codes": int(self.index.sizes[ACTIVE_COUNT]),
            "bits": self.settings.bit_count,
            "radius": self.settings.radius,
        }

    def iter_changes(self) -> Iterator[Change]:
        keys, counts = self._get_active_records()
        return _iter_change_chunks(self.manifest, keys, counts, self.settings.bit_count)

    def _classify_into(self, rows: AnyArray, batch: PredictionBatch) -> None:
        keys = self.binarizer.transform_rows(rows, batch)
        predict.predict_keys(self._make_predict_args(keys, batch))

    def _bind_kernels(self, rows: Float64Array, batch: PredictionBatch) -> Callable[[], None]:
        keys = self.binarizer.allocate_keys(len(rows))
        write_keys = bind_kernel(
            binarize_rows, self.binarizer.make_binarize_args(rows, keys, batch)
        )
        predict_keys = bind_kernel(predict.predict_keys, self._make_predict_args(keys, batch))

        def classify_rows() -> None:
            write_keys()
            predict_keys()

        return classify_rows

    def _make_predict_args(
        self, keys: Int64Array, batch: PredictionBatch, distance_counts: Float64Array | None = None
    ) -> KernelArgs[predict.HammingPredictArgs]:
        if distance_counts is None:
            distance_counts = np.empty((len(keys), 0))
        args = predict.HammingPredictArgs(
            self.index,
            _FALLBACK_CODES[self.settings.fallback],
            self._class_weights,
            allocate_search_workspace(self.index),
            keys,
            batch.predictions,
            batch.probabilities,
            distance_counts,
        )
        return predict.pack_predict_args(args)

    def explain_rows(
        self,
        rows: Float64Array,
        batch: PredictionBatch,
        redact: bool = False,
        reason_count: int = DEFAULT_REASON_COUNT,
    ) -> list[Explanation]:
        """Repeat the search, because the vote table does not store the neighbors' distances."""
        observed_rows = rows
        if substitution := self._imputer.compute_substitution(rows):
            rows, observed_rows = substitution.rows, substitution.get_observed_rows()
        binarizer = self.binarizer
        texts = binarizer.redacted_predicate_texts if redact else binarizer.predicate_texts

        def explain_chunk(query: NeighborQuery, chunk: slice) -> list[Explanation]:
            explanations = query.explain_rows(rows[chunk], texts)
            if reason_count:
                class_indices = batch.predictions["class_index"][chunk].copy()
                self._predicate_reasons.add_reasons(
                    explanations,
                    rows[chunk],
                    observed_rows[chunk],
                    query.keys,
                    self._get_competitors().compute_separations(query.keys, class_indices),
                    reason_count,
                )
            return explanations

        if len(rows) == 1:
            pool = self._query_pool
            query = pool.acquire(partial(self._create_neighbor_query, 1))
            explanations = explain_chunk(query, slice(1))
            pool.release(query)
            return explanations
        chunk_size = _DISTANCE_BATCH_SIZE // (self.settings.bit_count + 1)
        explanations = []
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            explanations += explain_chunk(self._create_neighbor_query(len(rows[chunk])), chunk)
        return explanations

    @cached_property
    def _predicate_reasons(self) -> PredicateReasons:
        return PredicateReasons(self.manifest, self.binarizer)

    def _get_competitors(self) -> CompetingRecords:
        if self._competitors is None:
            self._competitors = CompetingRecords(self.index, self._class_weights)
        return self._competitors

    def compute_class_totals(self) -> Float64Array:
        return self.index.class_totals * self._class_weights

    def compute_feature_importances(self) -> Float64Array:
        bit_importances = self._get_competitors().compute_bit_importances()
        return self._predicate_reasons.compute_feature_importances(bit_importances)

    def _create_neighbor_query(self, row_count: int) -> NeighborQuery:
        rows = np.empty((row_count, len(self.manifest.features)))
        keys = self.binarizer.allocate_keys(row_count)
        batch = PredictionBatch.allocate_buffers(rows, 0, probabilities=False, novel=False)
        distance_counts = np.empty((row_count, self.settings.bit_count + 1))
        binarize_args = self.binarizer.make_binarize_args(rows, keys, batch)
        predict_args = self._make_predict_args(keys, batch, distance_counts)
        return NeighborQuery(
            self.settings.radius, rows, keys, distance_counts, binarize_args, predict_args
        )

    def get_membership_curves(
        self, feature_indices: Sequence[int], rule_id: str | None = None, redact: bool = False
    ) -> list[MembershipCurve]:
        return compute_membership_curves(
            self.manifest.features, self.settings.conditions, feature_indices, rule_id
        )

    def compute_update(self, examples: LabeledBatch) -> UpdateResult:
        manifest, rows, class_indices, weights = self._imputer.transform_examples(examples)
        bit_count = self.settings.bit_count
        class_count = len(manifest.classes)
        self._check_capacity(examples)
        batch = PredictionBatch.allocate_buffers(rows, 0, probabilities=False, novel=False)
        # Extending the manifest changes no predicate, so the current binarizer is valid.
        keys = self.binarizer.transform_rows(rows, batch)
        predict.predict_keys(self._make_predict_args(keys, batch))
        keys, count_deltas = aggregate_records(keys, class_indices, weights, bit_count, class_count)
        old_counts = get_record_counts(self._index_args, keys, class_count)
        counts = old_counts + count_deltas
        plan = plan_evictions(
            self._get_count_table(class_count),
            CountEntries((keys,), counts),
            ~old_counts.any(axis=1),
            self._get_max_records(class_count),
        )
        evicted_keys = np.vstack([keys[plan.delete_mask], self.index.keys[plan.stored_indices]])
        change = Change(
            None if manifest is self.manifest else manifest,
            encode_keys(keys[plan.keep_mask], bit_count),
            counts[plan.keep_mask],
            encode_keys(evicted_keys, bit_count),
        )
        return UpdateResult(change, batch.predictions["class_index"] == class_indices)

    def _get_max_records(self, class_count: int) -> int:
        """Return the limit for an update. A model that is already larger keeps its size."""
        record_bytes = estimate_record_bytes(self.settings.bit_count, class_count)
        max_records = resolve_max_rules(self.settings.max_rules, record_bytes)
        return max(max_records, int(self.index.sizes[ACTIVE_COUNT]))

    def _get_count_table(self, class_count: int) -> CountTable:
        index = self.index
        stored_count, active_count = index.sizes[[STORED_COUNT, ACTIVE_COUNT]].tolist()
        entries = CountEntries((index.keys,), index.counts)
        return CountTable(entries, stored_count, active_count, np.ones(class_count), self._sampler)

    def prune_records(self) -> HammingModel:
        """Return this model, or a copy without the records that exceed an explicit `max_rules`."""
        table = self._get_count_table(len(self.manifest.classes))
        pruned_records = plan_pruning(table, self.settings.max_rules or table.active_count)
        if not len(pruned_records):
            return self
        counts = self.index.counts.copy()
        counts[pruned_records] = 0.0
        return HammingModel(self.manifest, *_filter_active_records(self.index.keys, counts))

    def _check_capacity(self, examples: LabeledBatch) -> None:
        """Raise `ModelFormatError` if `examples` could make the model too large to load."""
        record_count = int(self.index.sizes[ACTIVE_COUNT]) + len(examples.class_indices)
        check_index_size(record_count, self.settings.bit_count, len(examples.manifest.classes))

    def find_unused_categories(self, feature_index: int) -> BoolArray:
        """Only conditions name categories; records hold their results."""
        feature = self.manifest.features[feature_index]
        assert is_large_feature(feature)
        is_unused = np.ones(len(feature.categories), np.bool_)
        for condition in self.settings.conditions:
            if condition.feature == feature.name and condition.equals is not None:
                is_unused[feature.table.find_exact_index(condition.equals)] = False
        return is_unused

    def get_learning_state(self) -> LearningState:
        """Return the index, since its order of summation can decide a tie of fractional votes."""
        return {"index": dump_tuples(self.index)}

    def set_learning_state(self, state: LearningState) -> None:
        self._set_state(self.manifest, self.binarizer, load_tuples(self.index, state["index"]))

    def get_entries(self, codes: PackedCodes) -> Change:
        keys, is_valid = decode_keys(codes, self.settings.bit_count)
        counts = get_record_counts(self._index_args, keys, len(self.manifest.classes))
        code_indices = np.flatnonzero(is_valid & counts.any(axis=1))
        return Change(None, codes.select_codes(code_indices), counts[code_indices])

    def _reserve_capacity(self, class_count: int, new_record_count: int) -> HammingIndex:
        """Return the index, or a rebuilt one, with capacity for `new_record_count` more records."""
        index = self.index
        has_capacity = index.sizes[STORED_COUNT] + new_record_count <= len(index.keys)
        if has_capacity and class_count == len(index.class_totals):
            return index
        keys, counts = self._get_active_records()
        counts = np.pad(counts, ((0, 0), (0, class_count - counts.shape[1])))
        return build_hamming_index(keys, counts, index.bit_count, index.radius, new_record_count)

    def learn_in_place(self, examples: LabeledBatch, *, return_predictions: bool) -> AnyArray:
        example_count = len(examples.class_indices)
        if not return_predictions and example_count > 1:
            return super().learn_in_place(examples, return_predictions=False)
        self._check_capacity(examples)
        if examples.manifest is not self.manifest:
            self.prepare_change(Change(examples.manifest))()
        y_pred: list[int] = []
        for start in range(0, example_count, _LEARN_BATCH_SIZE):
            chunk = examples.select_rows(slice(start, start + _LEARN_BATCH_SIZE))
            y_pred += self._predict_then_learn(chunk)
        return np.array(y_pred, np.int64)

    def _predict_then_learn(self, examples: LabeledBatch) -> Iterator[int]:
        """Yield the predicted class index of each example, then learn the example."""
        _, rows, class_indices, weights = self._imputer.transform_examples(examples)
        class_count = len(self._class_weights)
        bit_count = self.settings.bit_count
        index = self._reserve_capacity(class_count, len(rows))
        self._set_state(self.manifest, self.binarizer, index)
        keys = self.binarizer.transform_rows(rows)
        max_records = self._get_max_records(class_count)
        active_count = int(index.sizes[ACTIVE_COUNT])
        new_keys = keys[:0]
        if active_count + len(keys) > max_records:
            new_keys, _ = aggregate_records(keys, class_indices, weights, bit_count, class_count)
            new_keys = new_keys[~get_record_counts(self._index_args, new_keys, class_count).any(1)]
        ball_masks = None
        if len(index.vote_table):
            ball_masks = enumerate_hamming_ball(bit_count, self.settings.radius)

        # The kernels are bound to single-row buffers, which the loop reuses.
        key = self.binarizer.allocate_keys(1)
        batch = PredictionBatch.allocate_buffers(rows[:1], 0, probabilities=False, novel=False)
        y_pred = batch.predictions["class_index"]
        bind_args = bind_kernel if len(rows) > _BIND_ROW_THRESHOLD else _bind_with_dispatch
        predict_key = bind_args(predict.predict_keys, self._make_predict_args(key, batch))
        write_counts = bind_args(write_records, self._index_args, key, np.zeros((1, class_count)))
        read_counts = bind_args(get_record_counts, self._index_args, key, class_count)

        for row, missing_count in enumerate(count_missing_bits(keys).tolist()):
            key[0] = keys[row]
            y_pred[0] = NO_CLASS
            predict_key()
            yield y_pred[0]
            if missing_count < bit_count:
                count_deltas = np.zeros((1, class_count))
                count_deltas[0, class_indices[row]] = weights[row]
                write_counts(key, read_counts(key, class_count) + count_deltas)
                if ball_masks is not None and not missing_count:
                    update_vote_table(index.vote_table, ball_masks, key[0, :1], count_deltas)
        if active_count + len(new_keys) > max_records:
            self._evict_records(new_keys, max_records)

    def _evict_records(self, new_keys: Int64Array, max_records: int) -> None:
        """Restore the limit after the records of `new_keys` were inserted."""
        class_count = len(self.manifest.classes)
        table = self._get_count_table(class_count)
        plan = plan_evictions(
            table._replace(active_count=table.active_count - len(new_keys)),
            CountEntries((new_keys,), get_record_counts(self._index_args, new_keys, class_count)),
            np.ones(len(new_keys), np.bool_),
            max_records,
        )
        keys = np.vstack([new_keys[~plan.keep_mask], self.index.keys[plan.stored_indices]])
        self.prepare_change(Change(deleted_codes=encode_keys(keys, self.settings.bit_count)))()

    def prepare_change(self, change: Change) -> Callable[[], None]:
        manifest = change.manifest or self.manifest
        self._check_manifest(manifest)
        binarizer = self.binarizer
        if manifest is not self.manifest:
            binarizer = self._create_binarizer(manifest)
        bit_count = self.settings.bit_count
        class_count = len(manifest.classes)
        keys, counts = merge_changes([change], bit_count, class_count)
        index = self._reserve_capacity(class_count, len(keys))

        # The pending update of the vote table, which is empty if there is no table.
        codes = keys[:0, 0].copy()
        count_deltas = counts[:0]
        ball_masks = np.zeros(0, np.int64)
        if len(index.vote_table):
            is_complete = count_missing_bits(keys) == 0
            codes = keys[is_complete, 0]
            old_counts = get_record_counts(self._index_args, keys[is_complete], class_count)
            count_deltas = counts[is_complete] - old_counts
            ball_masks = enumerate_hamming_ball(bit_count, self.settings.radius)
        if len(codes) * len(ball_masks) > _MAX_IN_PLACE_CELLS:
            index = index._replace(vote_table=index.vote_table.copy())
            update_vote_table(index.vote_table, ball_masks, codes, count_deltas)
            codes = codes[:0]

        def apply_change() -> None:
            if index is not self.index or manifest is not self.manifest:
                self._set_state(manifest, binarizer, index)
            self._query_pool = ObjectPool()  # the pooled workspaces were sized for fewer records
            self._competitors = None
            write_records(self._index_args, keys, counts)
            update_vote_table(index.vote_table, ball_masks, codes, count_deltas)

        return apply_change


def _bind_with_dispatch(
    function: Callable[..., Any], packed_args: KernelArgs[Any], *_example_args: object
) -> Callable[..., Any]:
    """Bind `packed_args` like `bind_kernel`, but leave numba to dispatch each call."""
    return partial(function, packed_args)


def _filter_active_records(
    keys: Int64Array, counts: Float64Array
) -> tuple[Int64Array, Float64Array]:
    is_active = counts.any(axis=1)
    return keys[is_active], counts[is_active]


def _iter_change_chunks(
    manifest: Manifest, keys: Int64Array, counts: Float64Array, bit_count: int
) -> Iterator[Change]:
    """Yield the records sorted by key, so that equal models produce equal files."""
    order = np.lexsort(keys.T[keys.any(axis=0)]) if keys.any() else np.arange(len(keys))

    def get_entries(indices: Int64Array) -> tuple[PackedCodes, Float64Array]:
        return encode_keys(keys[indices], bit_count), counts[indices]

    entry_bytes = 8 * (keys.shape[1] + counts.shape[1])
    yield from iter_chunked_changes(manifest, order, entry_bytes, get_entries)
