"""Limits the memory of all models' decision records, so that they cannot crowd out the models."""

import threading
import time
from contextlib import suppress

from fuzzyserve.errors import ServiceError, StorageFullError
from fuzzyserve.store.connection import RedisClient, fetch_memory_info, pair_fields
from fuzzyserve.store.keys import DECISION_BUDGET_KEY
from fuzzyserve.store.lua import load_script

_PERIOD_COUNT = 64  # the bytes of expired records are released this often in one lifetime
_MAXMEMORY_FRACTION = 0.25  # the records' share of it, and the share that they always leave free
_CREDIT_DIVISOR = 2048
_CREDIT_SECONDS = 1
# Redis's memory for a record: its key and expiry, and the allocator's rounding.
_RECORD_OVERHEAD_BYTES = 200
_ALLOCATION_FACTOR = 1.125

_ADJUST_BUDGET_SCRIPT = load_script("adjust_budget")


def estimate_record_bytes(size: int) -> int:
    return _RECORD_OVERHEAD_BYTES + int(_ALLOCATION_FACTOR * size)


class DecisionBudget:
    """Thread-safe. Under load it reserves ahead, which saves most group commits a round trip."""

    def __init__(self, client: RedisClient, max_bytes: int, lifetime_ms: int) -> None:
        self._client = client
        self._max_bytes = max_bytes
        self._lifetime_ms = lifetime_ms
        self._credit_bytes = 0
        self._credit_deadline = 0.0
        self._lock = threading.Lock()

    def reserve_bytes(self, key: str, byte_count: int) -> None:
        """Raise `StorageFullError` unless the shard of `key` may store `byte_count` more bytes."""
        with self._lock:
            is_busy = time.monotonic() < self._credit_deadline
            if is_busy and byte_count <= self._credit_bytes:
                self._credit_bytes -= byte_count
                return
            unused_bytes, self._credit_bytes = self._credit_bytes, 0
        max_bytes, has_headroom = self._fetch_limit(key)
        credit_bytes = is_busy * max_bytes // _CREDIT_DIVISOR
        added_bytes = byte_count + credit_bytes - unused_bytes
        if not has_headroom or self._adjust_bytes(added_bytes, max_bytes) is None:
            self.release_bytes(unused_bytes)
            cause = (
                f"the decision records have reached their budget of {max_bytes:,} bytes; raise "
                "FUZZYSERVE_MAX_RECORD_BYTES and Redis's maxmemory, or wait until records expire"
                if has_headroom
                else "the last quarter of Redis's maxmemory is reserved for models; raise it"
            )
            raise StorageFullError(f"the decision was not recorded: {cause}", "record")
        with self._lock:
            self._credit_bytes += credit_bytes
            self._credit_deadline = time.monotonic() + _CREDIT_SECONDS

    def release_bytes(self, byte_count: int, lifetime_ms: int | None = None) -> None:
        """`lifetime_ms` is what remains of the records' lifetime, by default all of it."""
        if byte_count:
            with suppress(ServiceError):  # they are then released when they would have expired
                self._adjust_bytes(-byte_count, 0, lifetime_ms)

    def fetch_usage(self) -> tuple[int, int]:
        """Return the bytes in use, and their limit."""
        periods = pair_fields(self._client.execute("HGETALL", DECISION_BUDGET_KEY))
        now_ms = 1000 * time.time()
        used_bytes = sum(int(size) for end, size in periods.items() if int(end) > now_ms)
        return max(0, used_bytes), self._fetch_limit(DECISION_BUDGET_KEY)[0]

    def _fetch_limit(self, key: str) -> tuple[int, bool]:
        """Return the budget, and whether the shard of `key` has memory to spare."""
        info = fetch_memory_info(self._client, key)
        if not (maxmemory := int(info.get("maxmemory", 0))):
            return self._max_bytes, True
        share_bytes = int(_MAXMEMORY_FRACTION * maxmemory)
        has_headroom = int(info.get("used_memory", 0)) < maxmemory - share_bytes
        return min(self._max_bytes, share_bytes), has_headroom

    def _adjust_bytes(
        self, byte_count: int, max_bytes: int, lifetime_ms: int | None = None
    ) -> int | None:
        period_ms = 1 + self._lifetime_ms // _PERIOD_COUNT
        used_bytes: int | None = self._client.run_script(
            _ADJUST_BUDGET_SCRIPT,
            [DECISION_BUDGET_KEY],
            *(byte_count, max_bytes, lifetime_ms or self._lifetime_ms, period_ms),
        )
        return used_bytes
