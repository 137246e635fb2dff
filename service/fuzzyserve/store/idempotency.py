"""The stored responses to requests with an idempotency key. A model's versions share them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from fuzzyserve.store.connection import RedisClient
from fuzzyserve.store.keys import ModelKeys


class IdempotencyRecord(NamedTuple):
    key: str  # a hash of the idempotency key
    request_hash: str  # a hash of the request
    response: str


def pack_records(records: Iterable[IdempotencyRecord]) -> bytes:
    return msgspec.json.encode(
        [(key, f"{request_hash} {response}") for key, request_hash, response in records]
    )


def unpack_records(packed: bytes) -> list[IdempotencyRecord]:
    return [
        IdempotencyRecord(key, *value.split(" ", 1)) for key, value in msgspec.json.decode(packed)
    ]


class IdempotencyStore:
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    def find_records(
        self, name: str, keys: Sequence[str], *, replicated: bool = True
    ) -> dict[str, IdempotencyRecord]:
        """With `replicated`, wait until a failover cannot undo the commits of the records."""
        if not keys:
            return {}
        command = ("HMGET", ModelKeys(name).idempotency_records, *keys)
        (values,) = self._client.read([command], lambda replies: replicated and any(replies[0]))
        return {
            key: IdempotencyRecord(key, *value.decode().split(" ", 1))
            for key, value in zip(keys, values, strict=True)
            if value
        }

    def list_recent_records(self, name: str, max_count: int) -> list[IdempotencyRecord]:
        """Return up to `max_count` of the newest records, oldest first."""
        timestamps_key = ModelKeys(name).idempotency_timestamps
        items = self._client.execute("LRANGE", timestamps_key, -max_count, -1)
        keys = [item.split()[1].decode() for item in items]
        return list(self.find_records(name, keys, replicated=False).values())
