"""Administrative commands for the embedded Redis."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import redis

_TIMEOUT_SECONDS = 10


class ServerControl:
    """Each method returns `None` if Redis is down, is loading its data, or rejects the command."""

    def __init__(self, url: str) -> None:
        self._client: Any = redis.Redis.from_url(url, socket_timeout=_TIMEOUT_SECONDS)

    def _execute_command(self, *arguments: str) -> int | None:
        try:
            reply = self._client.execute_command(*arguments)
        except redis.RedisError:
            return None
        return reply if isinstance(reply, int) else 1

    def count_keys(self) -> int | None:
        return self._execute_command("DBSIZE")

    def set_options(self, options: Mapping[str, str]) -> int | None:
        return self._execute_command("CONFIG", "SET", *chain.from_iterable(options.items()))

    def start_rewrite(self) -> int | None:
        return self._execute_command("BGREWRITEAOF")

    def close(self) -> None:
        self._client.close()
