"""Decides how many replicas must have a write before it is acknowledged.

By default that is all of them, since any one may be promoted. A replica that vanishes may just have
been promoted, so it stays required for longer than a failover takes.
"""

import logging
import re
import threading
from time import monotonic
from typing import NamedTuple

logger = logging.getLogger(__name__)

# Within this time a failover moves the remaining replicas to the new primary.
MISSING_REPLICA_SECONDS = 10
# Twice the time after which Sentinel, by default, starts a failover.
LAST_REPLICA_SECONDS = 60

_MAX_LAG_SECONDS = 2  # a replica reports to its primary every second
_LAG_PATTERN = re.compile(rb"^slave\d+:.*state=online.*lag=(\d+)", re.MULTILINE)


class ReplicaCounts(NamedTuple):
    responsive: int
    connected: int

    @classmethod
    def from_info(cls, info: object) -> ReplicaCounts | None:
        """Parse the reply to `INFO replication`, unless it is an error or lists no replicas."""
        if not isinstance(info, bytes) or b"connected_slaves:" not in info:
            return None
        lags = [int(lag) for lag in _LAG_PATTERN.findall(info)]
        return cls(sum(lag <= _MAX_LAG_SECONDS for lag in lags), len(lags))


class ReplicaQuorum:
    """The quorum of one primary, from its promotion to its demotion. Thread-safe."""

    def __init__(self, fixed_count: int | None, initial_count: int = 0) -> None:
        self.required_count = initial_count if fixed_count is None else fixed_count
        self.responsive_count = 0
        self.is_fixed = fixed_count is not None
        self._shortage_start: float | None = None
        self._lock = threading.Lock()

    def is_met(self) -> bool:
        return self.responsive_count >= self.required_count

    def record_counts(self, counts: ReplicaCounts, *, may_decrease: bool) -> None:
        available_count = max(counts.responsive, min(1, counts.connected))
        with self._lock:
            self.responsive_count = counts.responsive
            if self.is_fixed:
                return
            if available_count < self.required_count:
                if not (may_decrease and self._has_shortage_expired(available_count)):
                    return
                logger.warning(
                    "Writes now wait for %d Redis replicas instead of %d%s",
                    available_count,
                    self.required_count,
                    "" if available_count else ", so they are acknowledged without replication",
                )
            self.required_count = available_count
            self._shortage_start = None

    def _has_shortage_expired(self, available_count: int) -> bool:
        now = monotonic()
        self._shortage_start = self._shortage_start or now
        timeout = MISSING_REPLICA_SECONDS if available_count else LAST_REPLICA_SECONDS
        return now - self._shortage_start > timeout
