"""Adds a worker's drift counts to those in Redis, in the background."""

import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

from fuzzyserve.errors import NotFoundError, ServiceError, StorageFullError
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.store.drift import StoredCounts, WriteResult
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.telemetry.drift import DriftCounter, PendingCounts
from ruleengine.drift.window import CountBlock, is_window_full, slide_window, sum_blocks

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 1.0
_MAX_CPU_FRACTION = 0.01  # many or wide models are published less often
_MAX_ATTEMPTS = 3


class DriftPublisher:
    """Counts that Redis cannot take stay in their counter, for the next attempt."""

    def __init__(
        self, store: ModelStore, manager: ModelManager, check_disk_space: Callable[[], None]
    ) -> None:
        self._store = store
        self._manager = manager
        self._check_disk_space = check_disk_space
        self._table_keys = WeakKeyDictionary[DriftCounter, TableKeys]()

    def run_publisher(self) -> None:
        interval = _INTERVAL_SECONDS
        # The jitter keeps workers that started together from conflicting every time.
        while not self._manager.stop_event.wait(interval * random.uniform(0.8, 1)):
            start_time = time.thread_time()
            try:
                self.publish_all_counts()
            except Exception:  # if this thread ended, every window would become stale
                logger.exception("Could not publish the drift counts")
            interval = max(_INTERVAL_SECONDS, (time.thread_time() - start_time) / _MAX_CPU_FRACTION)

    def publish_all_counts(self) -> None:
        for name in list(self._manager.replicas):
            if self._manager.redis_error is None:  # otherwise each model might wait for a timeout
                self.publish_counts(name)

    def publish_counts(self, name: str) -> None:
        """Publish the pending counts of each version of a model. Thread-safe."""
        if replica := self._manager.replicas.get(name):
            counters = replica.predictor.counters.drift.collect_pending_counters()
            for version, counter in counters.items():
                with counter.publish_lock, suppress(ServiceError):
                    self._publish_version(name, version, counter)

    def _publish_version(self, name: str, version: int, counter: DriftCounter) -> None:
        self._check_disk_space()
        for _ in range(_MAX_ATTEMPTS):
            if not counter.has_counts:
                return
            if counter not in self._table_keys:
                catalog = self._store.get_catalog(name, replicated=False)
                try:
                    self._table_keys[counter] = catalog.get_table_keys(catalog.get_version(version))
                except NotFoundError:
                    counter.take_counts()
                    return
            result = self._try_write(self._table_keys[counter], counter)
            if result == "done":
                return
            if result == "deleted":  # a version that was restored from memory has a new table
                del self._table_keys[counter]

    def _try_write(self, keys: TableKeys, counter: DriftCounter) -> WriteResult:
        """After a connection error the counts are lost, since Redis may have added them."""
        drift_store = self._store.drift
        stored = drift_store.read_counts(keys, counter.layout.bin_count, hour_count=1)
        clock_offset = stored.now - time.monotonic()
        pending = counter.take_counts()
        updated = _add_counts(
            stored, pending, clock_offset, drift_store.window_rows, counter.needs_reference
        )
        try:
            result = drift_store.write_counts(keys, updated)
        except StorageFullError:
            counter.restore_counts(pending)
            raise
        if result != "done":
            counter.restore_counts(pending)
        return result


def _add_counts(
    stored: StoredCounts,
    pending: PendingCounts,
    clock_offset: float,
    window_rows: int,
    needs_reference: bool,
) -> StoredCounts:
    def convert_times(block: CountBlock) -> CountBlock:
        return block._replace(start=block.start + clock_offset, end=block.end + clock_offset)

    blocks = list(map(convert_times, pending.blocks))
    hour_total = sum_blocks([*stored.hours, *blocks, convert_times(pending.overflow)])
    reference = stored.reference
    while needs_reference and blocks and not is_window_full(reference, window_rows):
        reference = [sum_blocks([*reference, blocks.pop(0)])]
    window = slide_window(stored.window + blocks, window_rows, stored.now)
    return stored._replace(window=window, reference=reference, hours=[hour_total])
