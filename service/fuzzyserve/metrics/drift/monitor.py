"""Compares the counts in Redis with a version's reference."""

import time
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fuzzyserve.serving.replica import Replica
from fuzzyserve.store.drift import DriftStore
from ruleengine.core.manifest import Manifest
from ruleengine.drift.bins import Distributions
from ruleengine.drift.comparison import DriftComparison
from ruleengine.drift.first_window import BinMerger, get_counting_layout
from ruleengine.drift.window import CountBlock, is_window_full, slide_window, sum_blocks
from ruleengine.utils.typing import Float64Array

_CACHE_SECONDS = 60  # learning changes the importances slowly


class WindowComparison(NamedTuple):
    comparison: DriftComparison
    has_training_reference: bool
    times: tuple[float, float] | None  # of the window's first and last rows


class _VersionSummary:
    """What is slow to derive from a model."""

    def __init__(self, manifest: Manifest, importances: Float64Array) -> None:
        self.manifest = manifest
        self.importances = importances
        self.layout, self.training = get_counting_layout(manifest)
        self.expiry_time = time.monotonic() + _CACHE_SECONDS
        self._merger: tuple[float, BinMerger] | None = None  # with the end of its rows

    def sum_counts(self, blocks: list[CountBlock]) -> Distributions:
        if not blocks:
            return Distributions(self.layout, np.zeros(self.layout.bin_count), 0)
        total = sum_blocks(blocks)
        return Distributions(self.layout, total.counts, total.row_count)

    def get_merger(self, reference_blocks: list[CountBlock]) -> BinMerger:
        end = reference_blocks[0].end if reference_blocks else 0.0
        merger = self._merger
        if merger is None or merger[0] != end:
            self._merger = merger = end, BinMerger(self.manifest, self.sum_counts(reference_blocks))
        return merger[1]


class DriftMonitor:
    """Thread-safe. Its calls block."""

    def __init__(self, store: DriftStore) -> None:
        self._store = store
        self._summaries = WeakKeyDictionary[Replica, _VersionSummary]()

    def compare_window(self, replica: Replica, hour_count: int = 0) -> WindowComparison:
        """Compare the latest rows, or with `hour_count` all rows of that many clock hours."""
        summary = self._get_summary(replica)
        window_rows = self._store.window_rows
        stored = self._store.read_counts(replica.keys, summary.layout.bin_count, hour_count)
        blocks = stored.hours if hour_count else stored.window
        if not hour_count and window_rows:
            blocks = slide_window(blocks, window_rows, stored.now)
        reference = summary.training
        if reference:
            current = summary.sum_counts(blocks)
        else:
            merger = summary.get_merger(stored.reference)
            is_complete = is_window_full(stored.reference, window_rows)
            reference_blocks = stored.reference if is_complete else []
            blocks = blocks if is_complete else stored.reference  # shows the progress
            reference = merger.merge_bins(summary.sum_counts(reference_blocks))
            current = merger.merge_bins(summary.sum_counts(blocks))
        return WindowComparison(
            DriftComparison(replica.model.manifest, summary.importances, reference, current),
            summary.training is not None,
            (min(block.start for block in blocks), blocks[-1].end) if blocks else None,
        )

    def _get_summary(self, replica: Replica) -> _VersionSummary:
        summary = self._summaries.get(replica)
        if summary is None or summary.expiry_time < time.monotonic():
            with replica.predictor.model_lock.acquire_read():
                manifest = replica.model.manifest
                importances = replica.model.compute_feature_importances()
            self._summaries[replica] = summary = _VersionSummary(manifest, importances)
        return summary
