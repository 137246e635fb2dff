"""A worker's counts of served values, which wait here until they are published to Redis."""

import threading
from collections.abc import Callable, Iterable
from itertools import count
from operator import attrgetter
from time import monotonic
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from ruleengine.core.manifest import Manifest
from ruleengine.core.predictions import PredictionBatch
from ruleengine.drift.bins import BinLayout, RowBinner
from ruleengine.drift.first_window import get_counting_layout
from ruleengine.drift.kernels.counting import CHECK_INTERVAL, move_counts
from ruleengine.drift.window import (
    CountBlock,
    compact_blocks,
    compute_block_size,
    count_fitting_blocks,
)
from ruleengine.utils.typing import Float64Array, Int64Array

_SAMPLING_DIVISOR = 8


class PendingCounts(NamedTuple):
    """Times are those of the monotonic clock."""

    blocks: list[CountBlock]  # oldest first
    overflow: CountBlock  # the rows that were too old for the window before they were published


class DriftCounter:
    """Counts one version's rows. Thread-safe, and its memory does not depend on the traffic."""

    def __init__(self, layout: BinLayout, window_rows: int, needs_reference: bool) -> None:
        self.layout = layout
        self.needs_reference = needs_reference
        self.users = WeakSet[object]()
        self.publish_lock = threading.Lock()  # held from `take_counts` until they are in Redis
        self._window_rows = window_rows
        self._first_row_count = window_rows if needs_reference else 0  # kept besides the latest
        self._block_size = compute_block_size(window_rows)
        self._rng = np.random.default_rng(0)
        self._lock = threading.Lock()
        # Ends with its row count. Single rows take no lock, so only atomic kernels write to it.
        self._open_counts = np.zeros(layout.bin_count + 1)
        self._open_time = monotonic()  # of one of its latest rows
        self._clear_blocks()

    def _clear_blocks(self) -> None:
        self._blocks: list[CountBlock] = []
        self._overflow_counts = np.zeros(self.layout.bin_count)
        self._overflow_row_count = 0

    @property
    def _open_row_count(self) -> int:
        return int(self._open_counts[-1])

    @property
    def has_counts(self) -> bool:
        return bool(self._open_row_count or self._blocks or self._overflow_row_count)

    def bind_buffers(
        self, binner: RowBinner, row: Float64Array, batch: PredictionBatch
    ) -> Callable[[], bool]:
        """Return a function that counts the current contents of one-row buffers.

        If that returns true, call `check_open_block`. Doing so for every row would double the cost.
        """
        return binner.bind_buffers(row, batch, self._open_counts)

    def check_open_block(self) -> None:
        with self._lock:
            self._open_time = monotonic()
            if self._open_row_count + CHECK_INTERVAL > self._block_size:
                self._add_blocks([])

    def add_rows(
        self,
        binner: RowBinner,
        rows: Float64Array,
        batch: PredictionBatch,
        indices: Int64Array,
        start_time: float,
        later_row_count: int = 0,
    ) -> None:
        """Count the rows at `indices`, without blocking single rows meanwhile.

        `start_time` orders the chunks of a batch, which finish in any order. `later_row_count`
        is the number of rows that are known to follow.
        """
        block_size = self._block_size
        skip_start = self._first_row_count
        skip_end = len(indices) - max(self._window_rows - later_row_count, 0)
        if skip_end - skip_start >= block_size:
            self._add_sample(binner, rows, batch, indices[skip_start:skip_end])
            indices = np.append(indices[:skip_start], indices[skip_end:])
        row_count = len(indices)
        block_counts = binner.count_rows(rows, batch, indices, block_size)
        with self._lock:
            if row_count >= block_size:
                self._add_blocks(
                    CountBlock(start_time, start_time, min(block_size, row_count - start), counts)
                    for start, counts in zip(count(0, block_size), block_counts)
                )
            elif row_count:
                if self._open_row_count + row_count >= block_size:
                    self._add_blocks([])
                move_counts(np.append(block_counts[0], row_count), self._open_counts)
                self._open_time = max(self._open_time, start_time)

    def _add_sample(
        self, binner: RowBinner, rows: Float64Array, batch: PredictionBatch, indices: Int64Array
    ) -> None:
        """Estimate the counts of rows that cannot be in the window from a sample of them."""
        sample_size = len(indices) // _SAMPLING_DIVISOR
        offsets = np.arange(sample_size) + self._rng.random(sample_size)  # a period is not aliased
        sample = indices.take((offsets * (len(indices) / sample_size)).astype(int), mode="clip")
        (counts,) = binner.count_rows(rows, batch, sample, sample_size)
        with self._lock:
            self._add_overflow(counts * (len(indices) / sample_size), len(indices))

    def _add_overflow(self, counts: Float64Array, row_count: int) -> None:
        self._overflow_counts += counts
        self._overflow_row_count += row_count

    def _add_blocks(self, new_blocks: Iterable[CountBlock]) -> None:
        """Also close the open block, and move to the overflow what no window can include."""
        blocks = self._blocks
        if self._open_row_count:
            move_counts(self._open_counts, counts := np.zeros(len(self._open_counts)))
            time = self._open_time
            blocks.append(CountBlock(time, time, int(counts[-1]), counts[:-1]))
        blocks += new_blocks
        blocks.sort(key=attrgetter("end"))
        evicted = slice(
            count_fitting_blocks(blocks, self._first_row_count),
            len(blocks) - count_fitting_blocks(reversed(blocks), self._window_rows),
        )
        for block in blocks[evicted]:
            self._add_overflow(block.counts, block.row_count)
        del blocks[evicted]

    def take_counts(self) -> PendingCounts:
        """Remove and return everything that has been counted."""
        with self._lock:
            self._add_blocks([])
            now = monotonic()
            overflow = CountBlock(now, now, self._overflow_row_count, self._overflow_counts)
            pending = PendingCounts(self._blocks, overflow)
            self._clear_blocks()
            return pending

    def restore_counts(self, pending: PendingCounts) -> None:
        """Undo `take_counts`, whose result could not be published."""
        blocks = compact_blocks(pending.blocks, self._window_rows)
        with self._lock:
            self._add_blocks(blocks)
            self._add_overflow(pending.overflow.counts, pending.overflow.row_count)


class DriftCounters:
    """The counters of a model's versions. Thread-safe."""

    def __init__(self, window_rows: int) -> None:
        self._window_rows = window_rows
        self._counters: dict[int, DriftCounter] = {}
        self._lock = threading.Lock()

    def acquire_counter(
        self, version: int, manifest: Manifest, user: object
    ) -> DriftCounter | None:
        """Return the version's counter, which is kept while `user` lives. `None` if disabled."""
        if not self._window_rows:
            return None
        layout, training = get_counting_layout(manifest)
        with self._lock:
            counter = self._counters.get(version)
            # After Redis has lost data, another model may get the same version number.
            if counter is None or not counter.layout.has_same_bins(layout):
                counter = DriftCounter(layout, self._window_rows, needs_reference=not training)
                self._counters[version] = counter
            counter.users.add(user)
            return counter

    def collect_pending_counters(self) -> dict[int, DriftCounter]:
        """Return the counters that have counts by version, and drop those that are unused."""
        with self._lock:
            self._counters = {
                version: counter
                for version, counter in self._counters.items()
                if counter.users or counter.has_counts
            }
            return {version: item for version, item in self._counters.items() if item.has_counts}
