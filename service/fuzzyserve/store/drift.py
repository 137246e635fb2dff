"""The counts of the values that each version has served, from all workers."""

import secrets
import time
from typing import Literal, NamedTuple, cast

import numpy as np
from msgspec import msgpack

from fuzzyserve.store.connection import RedisClient
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.lua import load_script
from ruleengine.drift.window import CountBlock

MAX_HOURS = 24

_HOUR_SECONDS = 3600
_WRITE_SCRIPT = load_script("write_drift_counts", LIFETIME_SECONDS=90 * 24 * _HOUR_SECONDS)

type WriteResult = Literal["done", "conflict", "deleted"]
type _EncodedBlock = tuple[float, float, int, str, bytes]  # the counts' dtype and bytes come last


class StoredCounts(NamedTuple):
    """All times are those of Redis's clock, which orders the rows of different hosts."""

    token: bytes  # changes with every write
    now: float
    hour: int  # the current one, since 1970
    window: list[CountBlock]
    reference: list[CountBlock]  # at most one block: the first window, which may be incomplete
    hours: list[CountBlock]  # one block for each of the requested hours that has rows


def _encode_blocks(blocks: list[CountBlock]) -> bytes:
    encoded_blocks = []
    for start, end, row_count, counts in blocks:
        dtype = np.min_scalar_type(row_count).newbyteorder("<")
        content = counts.round().astype(dtype).tobytes()
        encoded_blocks.append((start, end, row_count, dtype.str, content))
    return msgpack.encode(encoded_blocks)


def _decode_blocks(content: bytes | None, bin_count: int) -> list[CountBlock]:
    """Skip any block with other bins, which a different release may have written."""
    encoded_blocks = msgpack.decode(content, type=list[_EncodedBlock]) if content else []
    blocks = (
        CountBlock(start, end, row_count, np.frombuffer(counts, dtype).astype(np.float64))
        for start, end, row_count, dtype, counts in encoded_blocks
    )
    return [block for block in blocks if len(block.counts) == bin_count]


def _get_hour_field(hour: int) -> str:
    return f"hour:{hour % MAX_HOURS}"


class DriftStore:
    """Writes do not wait for Redis's replicas, so a failover may lose the latest counts."""

    def __init__(self, client: RedisClient, window_rows: int) -> None:
        self.window_rows = window_rows
        self._client = client

    def read_counts(self, keys: TableKeys, bin_count: int, hour_count: int) -> StoredCounts:
        current_hour = int(time.time() // _HOUR_SECONDS)
        hours = range(current_hour - hour_count + 1, current_hour + 1)
        fields = ("token", "window", "reference", *map(_get_hour_field, hours))
        (token, *contents), (seconds, microseconds) = self._client.read(
            [("HMGET", keys.drift, *fields), ("TIME",)]
        )
        window, reference, *hour_blocks = (_decode_blocks(item, bin_count) for item in contents)
        return StoredCounts(
            token or b"",
            int(seconds) + int(microseconds) / 1e6,
            current_hour,
            window,
            reference,
            [
                block
                for hour, blocks in zip(hours, hour_blocks, strict=True)
                for block in blocks
                if block.end / _HOUR_SECONDS > hour - MAX_HOURS / 2  # not of an earlier day
            ],
        )

    def write_counts(self, keys: TableKeys, counts: StoredCounts) -> WriteResult:
        """Store `counts`, which is an updated result of `read_counts` for one hour."""
        result: bytes = self._client.run_script(
            _WRITE_SCRIPT,
            [keys.drift, keys.head],
            *(counts.token, "token", secrets.token_hex(8)),
            *("window", _encode_blocks(counts.window)),
            *("reference", _encode_blocks(counts.reference)),
            *(_get_hour_field(counts.hour), _encode_blocks(counts.hours)),
        )
        return cast(WriteResult, result.decode())

    def delete_counts(self, keys: TableKeys) -> None:
        self._client.execute("UNLINK", keys.drift)
