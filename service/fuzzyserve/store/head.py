"""The head of a version's table: its latest commit, entry count and checksum."""

import secrets
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from fuzzyserve.errors import CorruptVersionError
from fuzzyserve.store.keys import TableKeys

_TIMESTAMP_HEX_DIGITS = 12


class GuardState(NamedTuple):
    """How the live model compares with its original upload, as `update_guard` defines."""

    serves_original: int  # 1 while the original answers
    excess_loss: float
    excess_variance: float


class TableHead(msgspec.Struct, frozen=True):
    """A table that never learned may lack the fields that have defaults."""

    entries: int
    checksum: int
    revision: int
    commit: str
    splits: int = 0  # buckets added since the table was written
    learned: int = 0
    edits: int = 0  # increases whenever pinned rules may have changed; 0 if there never were any
    recent: str = ""  # for each of the last examples, "1" if it was predicted correctly, else "0"
    inbox: str = ""  # the id of the last committed stream entry
    manifest_format: int = 0  # of the stored manifest, if known; only a current one is patched
    pending_chunks: int = 0  # of the latest commit, which are not in the buckets yet
    serves_original: int = 0
    excess_loss: float = 0
    excess_variance: float = 0
    mirrored: int = 0  # the examples learned as a candidate, from the table `mirror_source`
    mirror_source: str = ""

    @property
    def guard(self) -> GuardState:
        return GuardState(self.serves_original, self.excess_loss, self.excess_variance)

    @property
    def accuracy(self) -> float | None:
        return self.recent.count("1") / len(self.recent) if self.recent else None

    def count_mirrored_examples(self, source_uid: str) -> int:
        return self.mirrored if self.mirror_source == source_uid else 0

    def is_ancestor_of(self, other: TableHead) -> bool:
        """Return whether `other` descends from this head, given that both share an upload.

        A history forks only when Redis loses commits, and the new branch is newer than those.
        """
        is_older = self.commit[:_TIMESTAMP_HEX_DIGITS] <= other.commit[:_TIMESTAMP_HEX_DIGITS]
        return self.revision < other.revision and (self.revision == 0 or is_older)


HEAD_FIELDS = TableHead.__struct_fields__


def generate_commit_id(milliseconds: int) -> str:
    return f"{milliseconds:0{_TIMESTAMP_HEX_DIGITS}x}{secrets.token_hex(6)}"


def parse_head(keys: TableKeys, values: Sequence[bytes | None]) -> TableHead:
    """Parse the result of HMGET of `HEAD_FIELDS`."""
    pairs = zip(HEAD_FIELDS, values, strict=True)
    try:
        fields = {name: value.decode() for name, value in pairs if value is not None}
        return msgspec.convert(fields, TableHead, strict=False)
    except ValueError:
        raise make_corruption_error(keys) from None


def make_corruption_error(keys: TableKeys) -> CorruptVersionError:
    return CorruptVersionError(
        f"a version of {keys.name!r} in Redis does not match its count and checksum: it is "
        "damaged, or was deleted while it was being read"
    )
