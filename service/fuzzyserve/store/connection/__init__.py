"""Sends commands to a single Redis, a Sentinel's primary or a cluster, and awaits replication."""

from fuzzyserve.store.connection.client import RedisClient
from fuzzyserve.store.connection.errors import translate_redis_errors
from fuzzyserve.store.connection.node import make_script_command, pair_fields
from fuzzyserve.store.connection.server_checks import check_server, fetch_memory_info

__all__ = [
    "RedisClient",
    "check_server",
    "fetch_memory_info",
    "make_script_command",
    "pair_fields",
    "translate_redis_errors",
]
