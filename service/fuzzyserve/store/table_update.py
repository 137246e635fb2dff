"""A commit's effect on a stored table, and its application in chunks if it is large.

A large update is committed whole, as fields of the table's head. Until its last chunk is in the
buckets, readers apply those fields themselves, and any writer resumes the work.
"""

import dataclasses
import math
from itertools import batched
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from fuzzyserve.errors import WriteConflictError
from fuzzyserve.store import buckets
from fuzzyserve.store.connection import RedisClient
from fuzzyserve.store.head import TableHead
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.lua import load_script
from ruleengine.core.changes import Change
from ruleengine.core.manifest import Manifest
from ruleengine.core.manifest_patch import (
    ManifestPatch,
    apply_manifest_patch,
    compute_manifest_patch,
)

PENDING_FIELDS = ("pending_change", "pending_patch")

# Chunk boundaries are part of the format, as another worker may resume at any of them.
_PATHS_PER_CHUNK = 4000
_DELETIONS_PER_CHUNK = 4000

_APPLY_CHUNK_SCRIPT = load_script("apply_chunk")


class TableUpdate(NamedTuple):
    change: Change  # has a whole manifest only if the stored one is of an earlier format
    patch: ManifestPatch

    @classmethod
    def from_change(cls, change: Change, previous_manifest: Manifest) -> TableUpdate:
        patch = compute_manifest_patch(previous_manifest, change.manifest or previous_manifest)
        return cls(dataclasses.replace(change, manifest=None), patch)

    @classmethod
    def from_bytes(cls, change: bytes, patch: bytes, monitor_update: bytes = b"") -> TableUpdate:
        return cls(
            dataclasses.replace(Change.from_bytes(change), monitor_update=monitor_update),
            msgspec.json.decode(patch, type=dict[str, str]),
        )

    def to_change(self, previous_manifest: Manifest) -> Change:
        if not self.patch:
            return self.change
        manifest = apply_manifest_patch(previous_manifest, self.patch)
        return dataclasses.replace(self.change, manifest=manifest)

    def count_chunks(self) -> int:
        return (
            math.ceil(len(self.patch) / _PATHS_PER_CHUNK)
            + math.ceil(len(self.change.deleted_codes) / _DELETIONS_PER_CHUNK)
            + math.ceil(len(self.change.codes) / buckets.compute_batch_size(self.change))
        )

    def split_into_chunks(self, keys: TableKeys, split_count: int) -> list[TableUpdate]:
        """Return `count_chunks` updates that together equal this one."""
        change = self.change
        patches = batched(self.patch.items(), _PATHS_PER_CHUNK, strict=False)
        deletions = (
            Change(deleted_codes=change.deleted_codes.select_codes(indices))
            for indices in np.split(
                np.arange(len(change.deleted_codes)),
                range(_DELETIONS_PER_CHUNK, len(change.deleted_codes), _DELETIONS_PER_CHUNK),
            )
            if len(indices)
        )
        entries = buckets.iter_entry_batches(change, keys, split_count)
        return [
            *(TableUpdate(Change(), dict(items)) for items in patches),
            *(TableUpdate(chunk, {}) for chunk in (*deletions, *entries)),
        ]


def apply_pending_update(
    client: RedisClient, keys: TableKeys, head: TableHead, update: TableUpdate | None = None
) -> TableHead:
    """Write the chunks that remain of the latest commit, which is `update` if that is given."""
    if not head.pending_chunks:
        return head
    if update is None:
        commit_id, *fields = client.execute("HMGET", keys.head, "commit", *PENDING_FIELDS)
        if commit_id != head.commit.encode():
            raise WriteConflictError
        update = TableUpdate.from_bytes(*fields) if all(fields) else TableUpdate(Change(), {})
    chunks = update.split_into_chunks(keys, head.splits)
    remaining_count = min(head.pending_chunks, len(chunks))
    while remaining_count:
        change, patch = chunks[-remaining_count]
        bucket_keys, *apply_args = buckets.build_apply_args(change, keys, head.splits)
        remaining_count = client.write_script(
            _APPLY_CHUNK_SCRIPT,
            [keys.head, keys.manifest_patch, *bucket_keys],
            *(head.commit, remaining_count, msgspec.json.encode(patch), *apply_args),
        )
        if remaining_count is None:
            raise WriteConflictError
    return replace(head, pending_chunks=0)
