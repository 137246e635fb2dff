"""The Redis Stream to which producers append a model's updates.

Only the holder of the writer lock reads it, always as the same consumer. Entries that are pending
when it acquires the lock were therefore left by a writer that failed, and are read first.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import msgspec

from fuzzyserve.store.connection import RedisClient
from fuzzyserve.store.keys import ModelKeys
from fuzzyserve.store.lua import load_script

EXAMPLE_KIND, FEEDBACK_KIND, RULES_KIND = "example", "feedback", "rules"

_READ_STREAM_SCRIPT = load_script(
    "read_stream", EXAMPLE_FIELD=EXAMPLE_KIND, FEEDBACK_FIELD=FEEDBACK_KIND, RULES_FIELD=RULES_KIND
)
_ACKNOWLEDGE_ENTRIES_SCRIPT = load_script("acknowledge_entries")


class StreamEntry(NamedTuple):
    id: str
    kind: str  # one of the three kinds, unless the entry has none of those fields or several
    body: bytes


class DeadLetter(NamedTuple):
    entry_id: str
    message: str
    field: str


class Acknowledgement(NamedTuple):
    """Entries to acknowledge and remove, and those of them that become dead letters."""

    entry_ids: Sequence[str] = ()
    dead_letters: Sequence[DeadLetter] = ()


class UpdateStreams:
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    def list_pending_models(self, names: Sequence[str]) -> list[str]:
        """Return those of `names` that have stream entries and are not paused."""
        lengths = self._client.read_each(
            [("XLEN", ModelKeys(name).update_stream) for name in names]
        )
        names = list(compress(names, lengths))
        pause_flags = self._client.read_each([("EXISTS", ModelKeys(name).paused) for name in names])
        return [name for name, is_paused in zip(names, pause_flags, strict=True) if not is_paused]

    def read_entries(
        self, name: str, max_batch_bytes: int, max_body_bytes: int
    ) -> tuple[list[StreamEntry], bool]:
        """Return the oldest entries within `max_batch_bytes`, at least one, and if more may follow.

        A body is truncated just past `max_body_bytes`.
        """
        raw_entries, has_more = self._client.run_script(
            _READ_STREAM_SCRIPT, [ModelKeys(name).update_stream], max_batch_bytes, max_body_bytes
        )
        entries = [
            StreamEntry(entry_id.decode(), kind.decode(), body)
            for entry_id, kind, body in raw_entries
        ]
        return entries, bool(has_more)

    def acknowledge_entries(self, name: str, acknowledgement: Acknowledgement) -> None:
        """Acknowledge entries that change nothing, or whose commits are safe to repeat."""
        keys = ModelKeys(name)
        self._client.run_script(
            _ACKNOWLEDGE_ENTRIES_SCRIPT,
            [keys.update_stream, keys.dead_letters],
            msgspec.json.encode(acknowledgement),
        )
