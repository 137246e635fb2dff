"""Preserves a table as it was uploaded, by copying it inside Redis just before its first commit.

A version that never changes therefore needs no second table.
"""

from itertools import chain

from fuzzyserve.errors import StorageFullError, WriteConflictError
from fuzzyserve.store.connection import RedisClient
from fuzzyserve.store.head import TableHead
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.lua import load_script, set_oom_flag
from ruleengine.core.manifest import Manifest

# Both bound the time for which one script blocks Redis.
_MAX_BATCH_SIZE = 1000
_MAX_CELLS_PER_BATCH = 20_000  # buckets times the features and classes of an entry

_COPY_BUCKETS_SCRIPT = load_script("copy_buckets")
_DELETE_PARTIAL_COPY_SCRIPT = load_script("delete_partial_copy")


def copy_original_table(
    client: RedisClient, keys: TableKeys, head: TableHead, manifest: Manifest, allow_oom: bool
) -> None:
    """Copy the table to `keys.original`. `allow_oom` says whether to do so when Redis is full."""
    script = set_oom_flag(_COPY_BUCKETS_SCRIPT, allow_oom)
    bucket_count = keys.initial_bucket_count + head.splits
    cell_count = len(manifest.features) + len(manifest.classes)
    batch_size = min(_MAX_BATCH_SIZE, 1 + _MAX_CELLS_PER_BATCH // cell_count)
    copied_count = 0
    try:
        while copied_count < bucket_count:
            batch = range(copied_count, min(copied_count + batch_size, bucket_count))
            key_pairs = zip(
                keys.format_bucket_keys(batch), keys.original.format_bucket_keys(batch), strict=True
            )
            copied_count = client.write_script(
                script,
                [keys.head, keys.original.head, *chain.from_iterable(key_pairs)],
                *(head.commit, head.splits, copied_count, bucket_count),
            )
            if copied_count is None:
                raise WriteConflictError
    except StorageFullError:
        _delete_partial_copy(client, keys.original)
        raise


def _delete_partial_copy(client: RedisClient, keys: TableKeys) -> None:
    while copied_count := int(client.execute("HGET", keys.head, "copied") or 0):
        batch = range(max(0, copied_count - _MAX_BATCH_SIZE), copied_count)
        client.run_script(
            _DELETE_PARTIAL_COPY_SCRIPT, [keys.head, *keys.format_bucket_keys(batch)], copied_count
        )
