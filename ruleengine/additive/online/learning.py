"""Updates an additive model from labeled examples, in place or as a change."""

from ruleengine.additive.entries import encode_codes
from ruleengine.additive.online.kernels.recency import RecencyState
from ruleengine.additive.online.monitor import create_monitor
from ruleengine.additive.online.trainer import OnlineTrainer
from ruleengine.additive.state import AdditiveState
from ruleengine.core.changes import Change
from ruleengine.core.model import LabeledBatch, LearningState, UpdateResult
from ruleengine.utils.typing import Int64Array


class OnlineUpdater:
    """The learning state of one model. Its methods have the concurrency of `OnlineModel`'s."""

    def __init__(self) -> None:
        self._monitor_bytes = b""  # empty until the first update; stale while `_in_place` is set
        self._in_place: OnlineTrainer | None = None
        # Learns into a copy of the values, so that `compute_update` does not disturb readers.
        self._staging: OnlineTrainer | None = None

    def _get_monitor_bytes(self, state: AdditiveState) -> bytes:
        if self._in_place:
            return self._in_place.monitor.to_bytes()
        return self._monitor_bytes or create_monitor(state).to_bytes()

    def get_learning_state(self, state: AdditiveState) -> LearningState:
        recency = self._in_place.recency._asdict() if self._in_place else None
        return {"monitor": self._get_monitor_bytes(state), "recency": recency}

    def set_learning_state(self, state: AdditiveState, learning_state: LearningState) -> None:
        recency = learning_state["recency"] and RecencyState(**learning_state["recency"])
        self._in_place = OnlineTrainer(state, state.values, recency)
        self._in_place.monitor.load_bytes(learning_state["monitor"])

    def learn_in_place(
        self, state: AdditiveState, examples: LabeledBatch, *, trusts_order: bool
    ) -> Int64Array:
        """Learn `examples` into `state`, and return the class predicted before each of them."""
        trainer = self._in_place
        if trainer is None or not trainer.try_switch_state(state):
            trainer = OnlineTrainer(state, state.values, trainer.recency if trainer else None)
            trainer.monitor.load_bytes(self._get_monitor_bytes(state))
        self._in_place, self._staging = trainer, None
        uses_recency = trusts_order and state.settings.forgetting == "auto"
        predictions, entries = trainer.learn_examples(examples, uses_recency=uses_recency)
        state.refresh_entries(entries)
        return predictions

    def compute_update(
        self, state: AdditiveState, examples: LabeledBatch, *, is_extended: bool
    ) -> UpdateResult:
        """Return the change that `examples` make to `state`, with its manifest if `is_extended`."""
        trainer = self._staging
        if trainer is None or not trainer.try_switch_state(state):
            trainer = OnlineTrainer(state, state.values.copy())
        trainer.monitor.load_bytes(self._get_monitor_bytes(state))
        self._staging = None  # until its values equal those of `state` again
        predictions, entries = trainer.learn_examples(examples, uses_recency=False)
        entries.sort()
        old_values, new_values = state.values[entries], trainer.values[entries]
        trainer.values[entries] = old_values
        self._staging = trainer

        is_changed = (new_values != old_values).any(axis=1)
        change = Change(
            state.manifest if is_extended else None,
            encode_codes(state.layout.tables.keys[entries[is_changed]]),
            new_values[is_changed],
            monitor_update=trainer.monitor.to_bytes(),
        )
        return UpdateResult(change, predictions == examples.class_indices)

    def record_change(
        self, state: AdditiveState, entries: Int64Array, monitor_update: bytes
    ) -> None:
        """Follow a change that has written `entries` of `state`."""
        if monitor_update or self._in_place:
            self._monitor_bytes = monitor_update or self._get_monitor_bytes(state)
        self._in_place = None
        if self._staging and self._staging.state.values is state.values:
            self._staging.values[entries] = state.values[entries]
        else:
            self._staging = None
