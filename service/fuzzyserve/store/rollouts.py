"""A rollout's backlog of updates, and its results. The catalog holds its settings."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from fuzzyserve.errors import WriteConflictError
from fuzzyserve.store.connection import RedisClient, pair_fields
from fuzzyserve.store.keys import ModelKeys
from fuzzyserve.store.lua import load_script
from ruleengine.core.scalars import Scalar
from ruleengine.metrics.confidence_sequence import BIN_COUNT, compute_histogram, compute_interval
from ruleengine.metrics.scores import compute_log_losses
from ruleengine.utils.typing import Float64Array

_LEARNING_FIELD = b"learning"

_ADD_COUNTS_SCRIPT = load_script("add_rollout_counts")
_SKIP_ENTRY_SCRIPT = load_script("skip_backlog_entry")


class MirroredUpdate(msgspec.Struct):
    """What the active version has committed, and the candidate must repeat."""

    kind: str  # as in the update stream
    bodies: Sequence[bytes] = ()  # labeled examples
    # For feedback, each body's class and the probability that the active version gave it.
    classes: Sequence[Scalar] = ()
    active_probabilities: Sequence[float] = ()


class LearningTotals(msgspec.Struct):
    unlearned_count: int = 0  # of the examples that the candidate rejected
    unlearned_reason: str | None = None  # of the latest one
    label_count: int = 0
    active_loss: float = 0
    candidate_loss: float = 0
    histogram: list[float] = msgspec.field(default_factory=lambda: [0.0] * BIN_COUNT)

    def add_labels(
        self, active_probabilities: Float64Array, candidate_probabilities: Float64Array
    ) -> None:
        active_losses = compute_log_losses(active_probabilities)
        candidate_losses = compute_log_losses(candidate_probabilities)
        self.label_count += len(active_losses)
        self.active_loss += float(active_losses.sum())
        self.candidate_loss += float(candidate_losses.sum())
        histogram = compute_histogram(candidate_losses - active_losses)
        self.histogram = (histogram + self.histogram).tolist()

    def compute_loss_difference(self) -> dict[str, float] | None:
        """Return the candidate's log loss less the active version's, with its interval."""
        if not self.label_count:
            return None
        total = self.candidate_loss - self.active_loss
        low, high = compute_interval(np.array(self.histogram), total)
        return {"mean": total / self.label_count, "low": low, "high": high}


class BacklogProgress(NamedTuple):
    """An entry to remove from the backlog, and the totals that include it."""

    entry_id: str
    totals: LearningTotals

    def encode_arguments(self) -> tuple[str, bytes]:
        return self.entry_id, msgspec.json.encode(self.totals)


class BacklogEntry(NamedTuple):
    update: MirroredUpdate
    progress: BacklogProgress  # its totals do not include `update` yet
    is_last: bool


def _parse_totals(text: bytes | None) -> LearningTotals:
    return msgspec.json.decode(text or b"{}", type=LearningTotals)


class RolloutStore:
    """The active version's commits append to the backlog, and the candidate's remove from it."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    def read_oldest_entry(self, name: str) -> BacklogEntry | None:
        keys = ModelKeys(name)
        # In this order: the totals change only when that entry is removed, which a commit checks.
        entries, entry_count, totals = self._client.read(
            [
                ("XRANGE", keys.rollout_backlog, "-", "+", "COUNT", 1),
                ("XLEN", keys.rollout_backlog),
                ("HGET", keys.rollout_results, _LEARNING_FIELD),
            ]
        )
        if not entries:
            return None
        ((entry_id, (_, data)),) = entries
        return BacklogEntry(
            msgspec.msgpack.decode(data, type=MirroredUpdate),
            BacklogProgress(entry_id.decode(), _parse_totals(totals)),
            entry_count <= 1,
        )

    def skip_entry(self, name: str, progress: BacklogProgress) -> None:
        """Remove an entry that needs no commit, or whose commits are safe to repeat."""
        keys = ModelKeys(name)
        key_names = [keys.rollout_backlog, keys.rollout_results]
        if not self._client.run_script(_SKIP_ENTRY_SCRIPT, key_names, *progress.encode_arguments()):
            raise WriteConflictError

    def add_counts(self, name: str, rollout_id: str, counts: Mapping[str, int]) -> None:
        """Add to the counts of compared traffic, unless that rollout has ended."""
        keys = ModelKeys(name)
        increments = msgspec.json.encode({field: str(count) for field, count in counts.items()})
        self._client.run_script(
            _ADD_COUNTS_SCRIPT, [keys.catalog, keys.rollout_results], rollout_id, increments
        )

    def read_results(self, name: str) -> tuple[Counter[str], LearningTotals]:
        fields = pair_fields(self._client.execute("HGETALL", ModelKeys(name).rollout_results))
        totals = _parse_totals(fields.pop(_LEARNING_FIELD, None))
        return Counter({field.decode(): int(count) for field, count in fields.items()}), totals
