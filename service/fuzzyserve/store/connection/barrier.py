"""Commands that find out how many replicas have everything that a primary has now."""

from fuzzyserve.store.connection.node import Command, NodePool, make_script_command
from fuzzyserve.store.connection.quorum import ReplicaCounts
from fuzzyserve.store.lua import load_script

INFO_COMMAND = ("INFO", "replication")

_DISCOVERY_TIMEOUT_MS = 20
_SLOW_REPLICA_TIMEOUT_MS = 200
_ADVANCE_OFFSET_SCRIPT = load_script("advance_offset")


def make_barrier_command(key: str) -> Command:
    """Return a write without effect in the slot of `key`, since `WAIT` needs one to follow."""
    barrier_key = f"{key}:barrier" if "{" in key else f"fuzzyserve:{{{key}}}:barrier"
    return make_script_command(_ADVANCE_OFFSET_SCRIPT, [barrier_key])


def count_replicas(probe: NodePool, key: str, known_count: int) -> ReplicaCounts:
    """Count the replicas of the server that holds `key`, where `INFO` is denied."""
    replies = probe.execute_commands(
        ("WAIT", 0, 1),  # from Redis 7.2 on, it includes silent replicas until the first write
        make_barrier_command(key),
        ("WAIT", known_count + 1, _DISCOVERY_TIMEOUT_MS),
        ("WAIT", known_count, _SLOW_REPLICA_TIMEOUT_MS),
    )
    # If `WAIT` is denied too, there is no replica to wait for.
    connected_count, _, *counts = (reply if isinstance(reply, int) else 0 for reply in replies)
    return ReplicaCounts(max(counts), max(connected_count, *counts))
