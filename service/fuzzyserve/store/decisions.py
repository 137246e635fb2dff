"""Recorded decisions: one expiring string for each id, to which feedback is appended once."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from fuzzyserve.store.connection import RedisClient, make_script_command
from fuzzyserve.store.decision_budget import DecisionBudget, estimate_record_bytes
from fuzzyserve.store.keys import ModelKeys
from fuzzyserve.store.lua import load_script
from ruleengine.utils.errors import InputError, format_value

MAX_ID_LENGTH = 255
FEEDBACK_SEPARATOR = b"\0"  # which JSON cannot contain

_MAX_BYTES_PER_CALL = 1 << 19

_WRITE_DECISIONS_SCRIPT = load_script("write_decisions")
_ERASE_DECISION_SCRIPT = load_script("erase_decision")


class DecisionRecord(msgspec.Struct):
    features: msgspec.Raw
    response: msgspec.Raw
    time: str
    model_hash: str


_RECORD_DECODER = msgspec.json.Decoder(DecisionRecord)


class StoredDecision(NamedTuple):
    record: DecisionRecord
    feedback: bytes  # JSON, or empty
    size: int

    @classmethod
    def from_bytes(cls, value: bytes) -> StoredDecision:
        record_json, _, feedback = value.partition(FEEDBACK_SEPARATOR)
        return cls(_RECORD_DECODER.decode(record_json), feedback, len(value))


def normalize_decision_id(identifier: object) -> str:
    """Return the id as text, so that 42 and "42" name one decision, as they do in a URL."""
    text = str(identifier) if type(identifier) in (int, str) else ""
    if 0 < len(text) <= MAX_ID_LENGTH and text.isprintable():
        return text
    raise InputError(
        f"a recorded decision needs an id that is an integer or printable text of 1 to "
        f"{MAX_ID_LENGTH} characters, not {format_value(identifier)}",
        "id",
    )


def format_decision_keys(name: str, identifiers: Sequence[str]) -> list[str]:
    """The ids are hashed, so that no caller's text is part of a key."""
    prefix = ModelKeys(name).decision_prefix
    return [prefix + hashlib.sha256(text.encode()).hexdigest()[:32] for text in identifiers]


class DecisionStore:
    def __init__(self, client: RedisClient, max_bytes: int, lifetime_days: float) -> None:
        self._client = client
        self._lifetime_ms = max(1, round(lifetime_days * 86_400_000))
        self.budget = DecisionBudget(client, max_bytes, self._lifetime_ms)

    def write_records(
        self, name: str, identifiers: Sequence[str], records: Sequence[DecisionRecord]
    ) -> dict[int, StoredDecision]:
        """Store and replicate the records of new ids. Return the others' first ones by index."""
        keys = format_decision_keys(name, identifiers)
        values = list(map(msgspec.json.encode, records))
        batch_size = 1 + _MAX_BYTES_PER_CALL // max(map(len, values))
        existing = {}
        for start in range(0, len(keys), batch_size):
            batch = slice(start, start + batch_size)
            for index, value in self._write_batch(keys[batch], values[batch]).items():
                existing[start + index] = StoredDecision.from_bytes(value)
        return existing

    def _write_batch(self, keys: list[str], values: list[bytes]) -> dict[int, bytes]:
        sizes = [estimate_record_bytes(len(value)) for value in values]
        unused_bytes = sum(sizes)
        self.budget.reserve_bytes(keys[0], unused_bytes)
        try:
            reply = self._client.write_script(
                _WRITE_DECISIONS_SCRIPT, keys, self._lifetime_ms, *values
            )
            existing = dict(zip(reply[::2], reply[1::2], strict=True))
            unused_bytes = sum(sizes[index] for index in existing)
        finally:
            self.budget.release_bytes(unused_bytes)
        if existing:  # the script may have written nothing, and then WAIT has not covered them
            self._client.read([("EXISTS", keys[0])], lambda _: True)
        return existing

    def read_records(
        self, name: str, identifiers: Sequence[str], replicated: bool = False
    ) -> list[StoredDecision | None]:
        """Return each id's record, or `None`. With `replicated`, a failover cannot undo one."""
        (values,) = self._client.read(
            [("MGET", *format_decision_keys(name, identifiers))],
            lambda replies: replicated and any(replies[0]),
        )
        return [StoredDecision.from_bytes(value) if value else None for value in values]

    def erase_record(self, name: str, identifier: str) -> bool:
        """Return whether the record existed. Either way, a failover cannot bring it back."""
        keys = format_decision_keys(name, [identifier])
        self._client.check_replicas(keys[0])
        ((size, lifetime_ms),) = self._client.read(
            [make_script_command(_ERASE_DECISION_SCRIPT, keys)], lambda _: True
        )
        if size:
            self.budget.release_bytes(estimate_record_bytes(size), lifetime_ms)
        return bool(size)
