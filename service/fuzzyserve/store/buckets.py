"""The small Redis hashes (buckets) that hold a table's entries.

Entries are transferred as the bytes of a `Change`, which scripts unpack and pack inside Redis.
A Python object for each entry would hold the GIL long enough to delay requests.

The table grows by linear hashing: buckets split in order, and half of a bucket's entries move to a
new last bucket. A reader that scans the buckets in order may see an entry twice, but misses none.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fuzzyserve.errors import WriteConflictError
from fuzzyserve.store.checksums import compute_bucket_hashes
from fuzzyserve.store.connection import RedisClient
from fuzzyserve.store.head import TableHead, make_corruption_error
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.lua import load_script
from ruleengine.core.changes import Change, PackedCodes
from ruleengine.utils.errors import ModelFormatError
from ruleengine.utils.typing import Int64Array

# Keeps nearly every hash under 128 fields, below which Redis uses its compact encoding.
_ENTRIES_PER_BUCKET = 80
_PENDING_SPLIT_THRESHOLD = 16
_MAX_READ_BUCKETS = 128
MAX_BYTES_PER_CALL = 1 << 18  # a script blocks Redis, so each does a few milliseconds' work

_WRITE_BUCKETS_SCRIPT = load_script("write_buckets")
_SPLIT_BUCKETS_SCRIPT = load_script("split_buckets")
_READ_BUCKETS_SCRIPT = load_script("read_buckets")


class ApplyArgs(NamedTuple):
    """The keys and arguments of `apply_change` in `scripts/_buckets.lua`."""

    bucket_keys: list[str]
    change: bytes
    bucket_indices: bytes


def compute_bucket_count(entry_count: int) -> int:
    return 1 + entry_count // _ENTRIES_PER_BUCKET


def compute_mean_entry_bytes(change: Change) -> int:
    return 1 + (change.codes.data.nbytes + change.values.nbytes) // max(1, len(change.codes))


def compute_batch_size(change: Change) -> int:
    """Return how many of the entries of `change` one script may write."""
    return 1 + MAX_BYTES_PER_CALL // compute_mean_entry_bytes(change)


def _compute_round_size(keys: TableKeys, split_count: int) -> int:
    """Return the bucket count at the start of the current round of splits."""
    completed_rounds = (1 + split_count // keys.initial_bucket_count).bit_length() - 1
    return keys.initial_bucket_count << completed_rounds


def compute_bucket_indices(codes: PackedCodes, keys: TableKeys, split_count: int) -> Int64Array:
    round_size = _compute_round_size(keys, split_count)
    bucket_indices = compute_bucket_hashes(codes) % (2 * round_size)
    bucket_indices[bucket_indices >= keys.initial_bucket_count + split_count] -= round_size
    return bucket_indices


def select_entries(change: Change, entry_indices: Int64Array) -> Change:
    codes = change.codes.select_codes(entry_indices)
    values = change.values.take(entry_indices, axis=0)
    return Change(change.manifest, codes, values, change.deleted_codes)


def iter_entry_batches(change: Change, keys: TableKeys, split_count: int) -> Iterator[Change]:
    """Yield the entries of `change` in bucket order, as many at a time as one script may write."""
    entries = Change(None, change.codes, change.values)
    # Stable, so that every worker forms the same batches.
    order = np.argsort(compute_bucket_indices(change.codes, keys, split_count), kind="stable")
    batch_size = compute_batch_size(change)
    for start in range(0, len(order), batch_size):
        yield select_entries(entries, order[start : start + batch_size])


def build_apply_args(change: Change, keys: TableKeys, split_count: int) -> ApplyArgs:
    bucket_indices = compute_bucket_indices(change.codes, keys, split_count)
    used_buckets, entry_counts = np.unique(bucket_indices, return_counts=True)
    assignments = np.column_stack([np.arange(len(used_buckets)), entry_counts]).ravel()
    if len(change.deleted_codes):
        deleted_buckets, offsets = np.unique(
            compute_bucket_indices(change.deleted_codes, keys, split_count), return_inverse=True
        )
        assignments = np.concatenate([len(used_buckets) + offsets, assignments])
        used_buckets = np.concatenate([used_buckets, deleted_buckets])
    return ApplyArgs(
        keys.format_bucket_keys(used_buckets.tolist()),
        select_entries(change, np.argsort(bucket_indices)).to_bytes(),
        assignments.astype("<u4").tobytes(),
    )


def write_entries(client: RedisClient, keys: TableKeys, change: Change) -> None:
    """Waiting for each batch keeps the replicas from lagging behind other models' writes."""
    client.write_script(_WRITE_BUCKETS_SCRIPT, *build_apply_args(change, keys, 0))


def read_buckets(client: RedisClient, keys: TableKeys, buckets: range) -> tuple[int, Change]:
    """Read the first of `buckets` that fit in one call, and return their number and entries."""
    bucket_count, data = client.run_script(
        _READ_BUCKETS_SCRIPT,
        keys.format_bucket_keys(buckets[:_MAX_READ_BUCKETS]),
        MAX_BYTES_PER_CALL,
    )
    try:
        return bucket_count, Change.from_bytes(data)
    except ModelFormatError:
        raise make_corruption_error(keys) from None


def needs_split(keys: TableKeys, head: TableHead) -> bool:
    bucket_count = keys.initial_bucket_count + head.splits
    return compute_bucket_count(head.entries) - bucket_count > min(
        _PENDING_SPLIT_THRESHOLD, bucket_count // 8
    )


def split_buckets(
    client: RedisClient, keys: TableKeys, head: TableHead, entry_count: int
) -> TableHead:
    """Split buckets until there are enough for `entry_count` entries."""
    target_split_count = compute_bucket_count(entry_count) - keys.initial_bucket_count
    while head.splits < target_split_count:
        round_size = _compute_round_size(keys, head.splits)
        first_source = keys.initial_bucket_count + head.splits - round_size
        sources = range(
            first_source, min(first_source + target_split_count - head.splits, round_size)
        )
        source_count, entries = read_buckets(client, keys, sources)
        bucket_keys, *apply_args = build_apply_args(entries, keys, head.splits + source_count)
        split_count = client.run_script(
            _SPLIT_BUCKETS_SCRIPT,
            [keys.head, *keys.format_bucket_keys(sources[:source_count]), *bucket_keys],
            *(head.commit, head.splits, source_count, *apply_args),
        )
        if split_count is None:
            raise WriteConflictError
        head = replace(head, splits=split_count)
    return head
