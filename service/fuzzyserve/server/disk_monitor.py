"""Restricts the embedded Redis's writes as its disk fills, and lifts that when space is freed."""

import logging
import math
import time
from contextlib import suppress

from fuzzyserve.store.aof_directory import AofDirectory, SpaceLevel
from fuzzyserve.store.server_control import ServerControl

logger = logging.getLogger(__name__)

_DEFAULT_REWRITE_MIN_BYTES = 64 << 20  # Redis's default, which a small disk would never reach
_WRITE_FAILURE_HOLD_SECONDS = 3


class DiskMonitor:
    def __init__(self, aof_directory: AofDirectory, control: ServerControl) -> None:
        self._aof_directory = aof_directory
        self._control = control
        self._level = SpaceLevel.SUFFICIENT  # that Redis is configured for
        self._write_failure_time = -math.inf
        self._rewrite_key_count = math.inf  # when a rewrite was last tried on a full disk

    def record_write_failure(self) -> None:
        """Treat the disk as full for a while: undoing a partial write frees some space again."""
        self._write_failure_time = time.monotonic()
        self._set_marker(is_full=True)

    def prepare_start(self) -> dict[str, str]:
        """Return the options with which to start Redis."""
        self._set_level(self._measure_level())
        self._aof_directory.free_manifest_space()
        return self._get_options(self._level)

    def poll_disk(self) -> None:
        level = self._measure_level()
        if level is not self._level and self._control.set_options(self._get_options(level)):
            self._set_level(level)
        if self._level is SpaceLevel.LOW:
            self._reclaim_space()

    def _measure_level(self) -> SpaceLevel:
        self._aof_directory.replenish_reserve()
        level = self._aof_directory.get_space_level()
        has_failed = time.monotonic() < self._write_failure_time + _WRITE_FAILURE_HOLD_SECONDS
        return SpaceLevel.LOW if has_failed and level is SpaceLevel.SUFFICIENT else level

    def _get_options(self, level: SpaceLevel) -> dict[str, str]:
        is_sufficient = level is SpaceLevel.SUFFICIENT
        is_exhausted = level is SpaceLevel.EXHAUSTED
        rewrite_min_bytes = min(_DEFAULT_REWRITE_MIN_BYTES, self._aof_directory.get_capacity() // 8)
        return {
            "auto-aof-rewrite-min-size": str(rewrite_min_bytes),
            "auto-aof-rewrite-percentage": "100" if is_sufficient else "0",
            # At its memory limit, Redis rejects growth but accepts deletions and heartbeats.
            "maxmemory": "0" if is_sufficient else "1",
            # Without a replica, this rejects every write. Keys still expire, and only the policy
            # "always" makes Redis exit if it cannot log that.
            "min-replicas-to-write": "1" if is_exhausted else "0",
            "appendfsync": "everysec" if is_exhausted else "always",
        }

    def _set_level(self, level: SpaceLevel) -> None:
        self._set_marker(is_full=level is not SpaceLevel.SUFFICIENT)
        if level is self._level:
            return
        self._level = level
        if level is SpaceLevel.SUFFICIENT:
            self._rewrite_key_count = math.inf
            logger.info("The disk has free space again; writes resume")
        else:
            rejected = "Updates and uploads" if level is SpaceLevel.LOW else "All writes"
            error = self._aof_directory.make_full_error()
            logger.error("%s are rejected until space is freed: %s", rejected, error)

    def _set_marker(self, is_full: bool) -> None:
        marker_path = self._aof_directory.full_marker_path
        with suppress(OSError):  # the workers also check the free space
            if is_full:
                marker_path.touch()
            else:
                marker_path.unlink()

    def _reclaim_space(self) -> None:
        """Try one rewrite, and another after each deletion: only a rewrite shrinks the files."""
        aof_directory = self._aof_directory
        key_count = self._control.count_keys()
        if (
            key_count is not None
            and key_count < self._rewrite_key_count
            and aof_directory.get_free_bytes() > aof_directory.get_reserve_bytes() // 8
            and self._control.start_rewrite()
        ):
            self._rewrite_key_count = key_count
            aof_directory.replenish_reserve()  # Redis now appends to a new file
