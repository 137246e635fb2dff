"""Checks that a Redis server is configured so that it can hold models."""

import re

from fuzzyserve.errors import IncompatibleRedisError
from fuzzyserve.store.connection.client import RedisClient
from fuzzyserve.store.connection.errors import translate_redis_errors
from fuzzyserve.store.keys import STORE_KEY, ModelKeys
from fuzzyserve.store.lua import load_script

_FIND_DENIED_COMMANDS_SCRIPT = load_script("find_denied_commands")


@translate_redis_errors()
def fetch_memory_info(client: RedisClient, key: str) -> dict[str, str]:
    """Return the fields of `INFO memory` for the shard of `key`, or none if that is denied."""
    (info,) = client.monitor.get_primary(key).node.execute_commands(("INFO", "memory"))
    return dict(re.findall(r"(\w+):(\S+)", info.decode())) if isinstance(info, bytes) else {}


def check_server(client: RedisClient) -> None:
    """Reject a server that may evict keys, or a user for whom a script could fail halfway."""
    policy = fetch_memory_info(client, STORE_KEY).get("maxmemory_policy", "")
    if policy.startswith("allkeys"):
        raise IncompatibleRedisError(
            f"Redis has the maxmemory-policy {policy} and may evict rules; set it to noeviction"
        )
    example_key = ModelKeys("default").catalog
    if denied := client.run_script(_FIND_DENIED_COMMANDS_SCRIPT, [STORE_KEY], example_key):
        raise IncompatibleRedisError(
            f"the Redis user may not run {b', '.join(denied).decode()} on the keys fuzzyserve:*"
        )
