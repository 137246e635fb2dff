"""Online updates of a rule base from examples, either as a change or in place."""

import copy
from functools import cache, partial
from typing import cast

import numpy as np

from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.model import LabeledBatch, UpdateResult
from ruleengine.core.predictions import PREDICTION_DTYPE
from ruleengine.jit.hashing import allocate_slots, insert_rows
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.rules.class_sums import accumulate_class_sums
from ruleengine.rules.kernel_pool import EMPTY_BATCH
from ruleengine.rules.kernels.decay import ADAPTIVE_RATE
from ruleengine.rules.kernels.predict_online import InferenceConfig
from ruleengine.rules.kernels.segments import ACTIVE_COUNT, WriteBuffer, find_entries, write_entries
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, FIRST_SUM, LOG2_SCALE
from ruleengine.rules.kernels.update import (
    ALL_EXAMPLES,
    NEIGHBORS,
    OWN_CELL,
    WINNER,
    UpdateConfig,
    update_rules,
)
from ruleengine.rules.model import RuleBase
from ruleengine.rules.online.adaptation import (
    can_regrow,
    estimate_reference,
    is_representative,
    regrow_if_improved,
    remap_rules,
    select_observations,
)
from ruleengine.rules.online.drift import DriftMonitor, Observations
from ruleengine.rules.online.drift_replication import encode_monitor_update
from ruleengine.rules.online.eviction import get_max_rules, sample_entries, select_evictions
from ruleengine.rules.online.state import OnlineState, pad_array
from ruleengine.rules.settings import Forgetting
from ruleengine.rules.table import encode_codes, get_packed_antecedents, is_pinned
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array, as_readonly

_NEIGHBOR_COUNT = 8  # rules that an example may update besides its own rule and the winner
_MAX_WRITES_PER_EXAMPLE = _NEIGHBOR_COUNT + 2
_WEIGHTINGS = {"own-cell": OWN_CELL, "all-examples": ALL_EXAMPLES, "winner": WINNER}
_ROWS_BETWEEN_EVICTIONS = 256
_MAX_REMAP_BYTES = 16 << 20  # of a change that rewrites every rule; a commit holds 64 MiB


class _UpdateRunner:
    """Runs `update_rules` on ranges of `examples`, and records the prediction before each one."""

    def __init__(self, examples: LabeledBatch, is_chronological: bool) -> None:
        self._examples = examples
        self._is_chronological = is_chronological
        class_weights = examples.manifest.get_class_weights()
        weights = examples.weights * np.take(class_weights, examples.class_indices)
        self._kernel_inputs = (
            as_readonly(examples.rows),
            as_readonly(examples.class_indices),
            as_readonly(weights),
        )
        self.predictions = np.empty(len(weights), PREDICTION_DTYPE)

    def process_rows(self, state: OnlineState, write_buffer: WriteBuffer, row_range: slice) -> int:
        """Learn rows while there is capacity, and return the index of the first unprocessed row."""
        return update_rules(
            state.kernel_args,
            make_inference_config(state),
            _make_update_config(state, self._is_chronological),
            write_buffer,
            self._kernel_inputs,
            self.predictions[: row_range.stop],
            row_range.start,
            state.base_kernel_args,
            EMPTY_BATCH,
        )

    def select_observations(self, state: OnlineState, row_range: slice) -> Observations:
        examples = self._examples.select_rows(row_range)
        return select_observations(state, examples, self.predictions[row_range])


def make_inference_config(state: OnlineState) -> InferenceConfig:
    index = state.base.index
    return InferenceConfig(
        index.cost_mode,
        index.use_nearest,
        state.base.settings.fallback is not None,
        index.calibration,
        state.has_exact_boxes,
    )


def _get_forgetting(state: OnlineState) -> Forgetting:
    return cast(Forgetting, state.manifest.settings.get("forgetting", "auto"))


def _make_update_config(state: OnlineState, is_chronological: bool) -> UpdateConfig:
    weighting = _WEIGHTINGS.get(str(state.base.settings.learning.get("weights")), OWN_CELL)
    if weighting == WINNER and state.has_exact_boxes:
        weighting = NEIGHBORS
    forgetting = _get_forgetting(state)
    if forgetting == "auto":
        decay_rate = ADAPTIVE_RATE if is_chronological else 0.0
    else:
        decay_rate = float(forgetting)
    neighbor_count = _NEIGHBOR_COUNT if decay_rate or weighting in (ALL_EXAMPLES, NEIGHBORS) else 0
    feature_indices = np.arange(len(state.layout.fields))
    return UpdateConfig(weighting, decay_rate, neighbor_count, feature_indices, state.run_state)


def _allocate_write_buffer(
    state: OnlineState, capacity: int, totals: Float64Array, previous: WriteBuffer | None = None
) -> WriteBuffer:
    """Return a buffer for `capacity` rules, with the contents of `previous` if given."""
    word_count = state.layout.masks.shape[1]
    if previous:
        rules = pad_array(previous.rules, capacity)
        rule_stats = pad_array(previous.rule_stats, capacity)
        row_count = previous.row_count
    else:
        rules = np.empty((capacity, word_count + 2), np.int64)
        rule_stats = np.empty((capacity, totals.shape[1]))
        row_count = np.zeros(1, np.int64)
    slots = allocate_slots(capacity)
    insert_rows(slots, rules[: row_count[0]], word_count)
    return WriteBuffer(rules, rule_stats, slots, row_count, totals, is_write_through=False)


def compute_rule_update(
    state: OnlineState, examples: LabeledBatch, has_new_manifest: bool
) -> UpdateResult:
    """Return the update for `examples`. `state` must have their manifest, and is not modified."""
    runner = _UpdateRunner(examples, is_chronological=False)
    row_count = len(examples.class_indices)
    capacity = 2 * row_count + _MAX_WRITES_PER_EXAMPLE
    write_buffer = _allocate_write_buffer(state, capacity, state.segments.totals.copy())
    monitor = copy.copy(state.monitor) if _can_remap(state) else None
    # Cached, because each block that is sorted by class resets the monitor's reference.
    get_reference = cache(partial(estimate_reference, state))
    processed_count = 0
    while processed_count < row_count:
        # One block at a time, so that few rows are processed twice if the monitor detects drift.
        start = processed_count
        stop = min(row_count, start + monitor.remaining_count) if monitor else row_count
        processed_count = runner.process_rows(state, write_buffer, slice(start, stop))
        if processed_count < stop:
            capacity *= 2
            write_buffer = _allocate_write_buffer(
                state, capacity, write_buffer.totals, write_buffer
            )
        if monitor:
            monitor.reference = monitor.reference or get_reference()
            observations = runner.select_observations(state, slice(start, processed_count))
            if monitor.add_observations(observations):
                return _learn_on_copy(state, examples, has_new_manifest)

    written_count = write_buffer.row_count[0]
    antecedents = get_packed_antecedents(write_buffer.rules[:written_count])
    rule_stats = write_buffer.rule_stats[:written_count]
    evicted_antecedents = antecedents[:0]
    max_new_rules = get_max_rules(state) - state.segments.counts[ACTIVE_COUNT]
    if max_new_rules < len(antecedents):
        keep_mask, evicted_antecedents = _plan_evictions(
            state, antecedents, rule_stats, write_buffer.totals, max(0, max_new_rules)
        )
        antecedents = antecedents[keep_mask]
        rule_stats = rule_stats[keep_mask]
    change = Change(
        examples.manifest if has_new_manifest else None,
        encode_codes(state.layout, antecedents, append_empty_code=True),
        np.concatenate([rule_stats, write_buffer.totals]),
        encode_codes(state.layout, evicted_antecedents),
        encode_monitor_update(state.monitor, monitor) if monitor else b"",
    )
    return UpdateResult(change, runner.predictions["class_index"] == examples.class_indices)


def _can_remap(state: OnlineState) -> bool:
    entry_bytes = state.segments.totals.nbytes + len(state.layout.fields)
    change_bytes = state.segments.counts[ACTIVE_COUNT] * entry_bytes
    return bool(change_bytes <= _MAX_REMAP_BYTES) and _get_forgetting(state) == "auto"


def _learn_on_copy(
    state: OnlineState, examples: LabeledBatch, has_new_manifest: bool
) -> UpdateResult:
    """Learn in place on a copy of `state`, and return a change that rewrites every learned rule.

    Examples after a concept change must see the remapped rules, which a `WriteBuffer` hides.
    """
    old_table = state.to_table()
    state_copy = OnlineState.from_rule_base(RuleBase(old_table))
    state_copy.monitor = copy.copy(state.monitor)
    state_copy.run_state = state.run_state
    state_copy, predictions = update_state_in_place(state_copy, examples, return_predictions=False)
    table = state_copy.to_table()
    old_codes = encode_codes(old_table.layout, old_table.packed_antecedents).to_list()
    new_codes = set(encode_codes(table.layout, table.packed_antecedents).to_list())
    is_learned = ~is_pinned(table.rule_stats)
    change = Change(
        table.manifest if has_new_manifest or table.manifest is not old_table.manifest else None,
        encode_codes(table.layout, table.packed_antecedents[is_learned], append_empty_code=True),
        np.concatenate([table.rule_stats[is_learned], state_copy.segments.totals]),
        PackedCodes.from_list([code for code in old_codes if code not in new_codes]),
        encode_monitor_update(state.monitor, state_copy.monitor),
    )
    return UpdateResult(change, predictions == examples.class_indices)


def _plan_evictions(
    state: OnlineState,
    antecedents: Int64Array,
    rule_stats: Float64Array,
    totals: Float64Array,
    max_new_rules: int,
) -> tuple[AnyArray, Int64Array]:
    """Return a mask of the buffered rules to write, and the stored antecedents to delete."""
    entries = find_entries(state.kernel_args, np.ascontiguousarray(antecedents))
    excess_count = int(np.count_nonzero(entries < 0)) - max_new_rules
    keep_mask = np.ones(len(antecedents), np.bool_)
    if excess_count <= 0:
        return keep_mask, antecedents[:0]
    sampled_entries = np.setdiff1d(sample_entries(state, excess_count), entries)
    sampled_rules, sampled_stats, _ = state.gather_rules(sampled_entries)
    candidate_antecedents = np.concatenate([antecedents, get_packed_antecedents(sampled_rules)])
    candidate_stats = np.concatenate([rule_stats, sampled_stats])
    is_new = np.concatenate([entries < 0, np.zeros(len(sampled_rules), np.int64)])
    evicted_indices = select_evictions(state, candidate_stats, totals, is_new, excess_count)
    keep_mask[evicted_indices[evicted_indices < len(antecedents)]] = False
    return keep_mask, candidate_antecedents[evicted_indices[is_new[evicted_indices] == 0]]


def update_state_in_place(
    state: OnlineState, examples: LabeledBatch, *, return_predictions: bool
) -> tuple[OnlineState, AnyArray]:
    """Learn the examples one by one. Return the new state and the class predicted before each.

    Their order is assumed to be chronological only with `return_predictions`.
    """
    if return_predictions or _get_forgetting(state) != "auto":
        state.monitor.reset_state()
        return _learn_sequentially(state, examples, None, is_chronological=return_predictions)
    return _learn_sequentially(state, examples, state.monitor, is_chronological=False)


def _learn_sequentially(
    state: OnlineState,
    examples: LabeledBatch,
    monitor: DriftMonitor | None,
    *,
    is_chronological: bool,
) -> tuple[OnlineState, AnyArray]:
    runner = _UpdateRunner(examples, is_chronological)
    row_count = len(examples.class_indices)
    max_rules = max(get_max_rules(state), state.segments.counts[ACTIVE_COUNT])
    processed_count = 0
    while processed_count < row_count:
        start = processed_count
        batch_size = max(_ROWS_BETWEEN_EVICTIONS, max_rules - state.segments.counts[ACTIVE_COUNT])
        # Batches start small, so that `reserve_capacity` drops deleted rules early.
        batch_size = min(batch_size, _ROWS_BETWEEN_EVICTIONS + 16 * start)
        state = state.reserve_capacity(state.manifest, _MAX_WRITES_PER_EXAMPLE)
        if monitor:
            monitor.reference = monitor.reference or estimate_reference(state)
            batch_size = min(batch_size, monitor.remaining_count)
        write_buffer = _allocate_write_buffer(state, _MAX_WRITES_PER_EXAMPLE, state.segments.totals)
        write_buffer = write_buffer._replace(is_write_through=True)
        processed_count = runner.process_rows(state, write_buffer, slice(start, start + batch_size))
        event = None
        if monitor:
            observations = runner.select_observations(state, slice(start, processed_count))
            event = monitor.add_observations(observations)
        excess_count = state.segments.counts[ACTIVE_COUNT] - max_rules
        if excess_count > 0:
            _evict_rules(state, excess_count)
        if event and event.is_new:
            state = _remap_and_replay(state, event.observations)
        elif event:
            state = regrow_if_improved(state, event.observations)
    return state, runner.predictions["class_index"]


def _evict_rules(state: OnlineState, eviction_count: int) -> None:
    rules, rule_stats, _ = state.gather_rules(sample_entries(state, eviction_count))
    is_new = np.zeros(len(rules), np.int64)
    indices = select_evictions(state, rule_stats, state.segments.totals, is_new, eviction_count)
    write_entries(state.kernel_args, rules[indices], rule_stats[indices], False)


def _remap_and_replay(state: OnlineState, window: Observations) -> OnlineState:
    """Adapt to a concept change by remapping the rules and learning `window` again."""
    if not (can_regrow(state) and is_representative(state, window)):
        state.monitor.discard_history()
    examples = LabeledBatch(state.manifest, window.rows, window.class_indices, window.weights)
    state = remap_rules(state, window)
    state, _ = _learn_sequentially(state, examples, None, is_chronological=False)
    return state


def compute_fixed_rules_update(
    state: OnlineState, examples: LabeledBatch, has_new_manifest: bool
) -> Change:
    """Return the change for a rule base with fixed antecedents, in which only the sums change.

    As in training, each example counts toward every rule that it matches. `state` must have the
    manifest of `examples`, and is not modified.
    """
    rules, rule_stats, _ = state.gather_rules(state.get_active_entries())
    is_learned = ~is_pinned(rule_stats)
    antecedents = np.ascontiguousarray(get_packed_antecedents(rules)[is_learned])
    rule_stats = rule_stats[is_learned]
    manifest, rows, class_indices, example_weights = examples
    weights = example_weights * np.take(manifest.get_class_weights(), class_indices)
    dataset = Dataset(rows, class_indices, weights, np.sign(weights), np.arange(len(class_indices)))
    class_count = len(manifest.classes)
    use_minimum = state.base.settings.t_norm == "minimum"
    increments = accumulate_class_sums(
        state.layout, antecedents, dataset, slice(None), class_count, use_minimum
    )

    rule_stats[:, FIRST_SUM:] *= np.exp2(rule_stats[:, [LOG2_SCALE]])
    rule_stats[:, LOG2_SCALE] = 0.0
    is_updated = increments[:, EXAMPLE_COUNT] > 0
    totals = state.segments.totals.copy()
    totals[0, FIRST_SUM:] += np.bincount(class_indices, weights, class_count)
    return Change(
        manifest if has_new_manifest else None,
        encode_codes(state.layout, antecedents[is_updated], append_empty_code=True),
        np.concatenate([(rule_stats + increments)[is_updated], totals]),
    )
