"""Leases tables that no catalog references, and deletes them when the lease expires.

A model's garbage set lists such tables, each with the time from which any worker may delete it. An
upload acquires a lease before it writes a key, and keeps renewing it. No key is therefore leaked if
the upload fails, its process is killed, or the version is dropped later. The lease also covers the
table's original, which migrating pinned rules into it creates.
"""

from fuzzyserve.errors import UnavailableError
from fuzzyserve.store.connection import RedisClient, make_script_command
from fuzzyserve.store.keys import ModelKeys, TableKeys
from fuzzyserve.store.lua import load_script

LEASE_EXPIRED_MESSAGE = "the upload stalled for so long that it was discarded; try again"

_UNLINK_BATCH_SIZE = 200

_SET_TABLE_LEASE_SCRIPT = load_script("set_table_lease")
_END_TABLE_LEASE_SCRIPT = load_script("end_table_lease")
_LIST_EXPIRED_TABLES_SCRIPT = load_script("list_expired_tables")


def acquire_table_lease(client: RedisClient, keys: TableKeys) -> None:
    garbage_key = ModelKeys(keys.name).garbage
    client.write_script(
        _SET_TABLE_LEASE_SCRIPT, [garbage_key], str(keys), "start", str(keys.original)
    )


def renew_table_lease(client: RedisClient, keys: TableKeys) -> None:
    garbage_key = ModelKeys(keys.name).garbage
    if not client.run_script(
        _SET_TABLE_LEASE_SCRIPT, [garbage_key], str(keys), "renew", str(keys.original)
    ):
        raise UnavailableError(LEASE_EXPIRED_MESSAGE)


def release_table_lease(client: RedisClient, keys: TableKeys, *, maybe_published: bool) -> None:
    """End a table's lease. A published table is no longer listed, and must not be re-added."""
    options = ["XX"] if maybe_published else []
    client.run_script(
        _END_TABLE_LEASE_SCRIPT,
        [ModelKeys(keys.name).garbage],
        *(*options, 0, str(keys), 0, str(keys.original)),
    )


def delete_expired_tables(client: RedisClient, garbage_key: str) -> None:
    """Delete every table whose lease has expired. Such a lease is never renewed."""
    # Otherwise a failover could revive a table whose deletion then continues on the new primary.
    command = make_script_command(_LIST_EXPIRED_TABLES_SCRIPT, [garbage_key])
    (members,) = client.read([command], any)
    for member in members:
        keys = TableKeys.from_string(member.decode())
        client.execute("HDEL", keys.head, "commit")  # from here on no late writer can add a key
        split_count = int(client.execute("HGET", keys.head, "splits") or 0)
        bucket_count = keys.initial_bucket_count + split_count
        for start in range(0, bucket_count, _UNLINK_BATCH_SIZE):
            end = min(start + _UNLINK_BATCH_SIZE, bucket_count)
            client.execute("UNLINK", *keys.format_bucket_keys(range(start, end)))
        client.execute("UNLINK", keys.feed, keys.manifest_patch, keys.drift, keys.head)
        client.execute("ZREM", garbage_key, member)
