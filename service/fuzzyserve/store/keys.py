"""The names of the keys in Redis. docs/formats.md describes what each holds."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ruleengine.utils.errors import InputError, format_value

FORMAT_VERSION = 3

STORE_KEY = "fuzzyserve:store"
MODELS_KEY = "fuzzyserve:models"
WORKERS_KEY = "fuzzyserve:workers"
LEGACY_GARBAGE_KEY = "fuzzyserve:garbage"  # formats 1 and 2 have one set for all models
DECISION_BUDGET_KEY = "fuzzyserve:decision-bytes"
EVENTS_CHANNEL = "fuzzyserve:events"
COMMITS_CHANNEL = "fuzzyserve:commits"

_MODEL_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


def is_model_name(name: str) -> bool:
    return bool(_MODEL_NAME_PATTERN.fullmatch(name))


def validate_model_name(name: str, field: str = "name") -> str:
    """Reject a model name that could have a special meaning in a key, a path or a header."""
    if not is_model_name(name):
        raise InputError(
            f"{format_value(name)} is not a model name: use up to 64 letters, digits, dots, "
            "hyphens and underscores, starting with a letter or digit",
            field,
        )
    return name


class ModelKeys:
    """The keys that a model's versions share. The hash tag keeps a model in one cluster slot."""

    def __init__(self, name: str) -> None:
        self.name = name
        prefix = f"fuzzyserve:{{{validate_model_name(name)}}}:"
        self.catalog = prefix + "catalog"
        self.garbage = prefix + "garbage"
        self.lock = prefix + "lock"
        self.next_waiter = prefix + "next"
        self.idempotency_records = prefix + "receipts"
        self.idempotency_timestamps = prefix + "receipt-ages"
        self.update_stream = prefix + "inbox"
        self.dead_letters = prefix + "dead-letters"
        self.paused = prefix + "paused"
        self.policies = prefix + "policies"
        self.scores = prefix + "scores"
        self.rollout_backlog = prefix + "rollout-backlog"
        self.rollout_results = prefix + "rollout-results"
        self.decision_prefix = prefix + "decision:"  # such keys outlive the model, and expire
        self.persistent_keys = (
            self.idempotency_records,
            self.idempotency_timestamps,
            self.update_stream,
            self.dead_letters,
            self.paused,
            self.scores,
            self.policies,
            self.rollout_backlog,
            self.rollout_results,
        )


class TableKeys(NamedTuple):
    """The keys of one version's table."""

    name: str
    uid: str
    initial_bucket_count: int

    @classmethod
    def from_string(cls, text: str) -> TableKeys:
        name, uid, bucket_count = text.split()
        return cls(name, uid, int(bucket_count))

    def __str__(self) -> str:
        return f"{self.name} {self.uid} {self.initial_bucket_count}"

    def format_key(self, suffix: int | str) -> str:
        return f"fuzzyserve:{{{self.name}}}:{self.uid}:{suffix}"

    def format_bucket_keys(self, bucket_indices: Iterable[int]) -> list[str]:
        prefix = self.format_key("")
        return [f"{prefix}{index}" for index in bucket_indices]

    @property
    def original(self) -> TableKeys:
        """The table that preserves this one's revision 0, from its first commit on."""
        return self._replace(uid=f"{self.uid}-original")

    @property
    def head(self) -> str:
        return self.format_key("head")

    @property
    def feed(self) -> str:
        return self.format_key("feed")

    @property
    def drift(self) -> str:
        return self.format_key("drift")

    @property
    def manifest_patch(self) -> str:
        return self.format_key("patch")
