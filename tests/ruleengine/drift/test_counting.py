"""The counting kernels against a plain reference, and the sliding window."""

import math
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fuzzyserve.telemetry.drift import DriftCounter
from ruleengine.core.features import CategoricalFeature, ContinuousFeature
from ruleengine.core.manifest import Manifest
from ruleengine.core.predictions import PredictionBatch
from ruleengine.drift.bins import BinLayout, RowBinner
from ruleengine.drift.kernels import counting
from ruleengine.drift.window import MAX_AGE_SECONDS, CountBlock, slide_window, sum_blocks

MANIFEST = Manifest(
    kind="",
    features=(
        ContinuousFeature.from_range("number", 0, 5, missing=True),
        CategoricalFeature(name="text", categories=tuple("abcd")),
        CategoricalFeature(name="code", categories=(4, 2, 0.5, 1)),
    ),
    classes=("x", "y", "z"),
)


def find_reference_bin(column, points, value, is_novel):
    if math.isnan(value):
        return len(points) + 2
    if column == 0:
        return bisect_right(points, value)
    if column == 2:  # a numeric category is encoded as its value
        categories = dict(enumerate(MANIFEST.features[2].categories))
        points = [categories.get(index) for index in points]
    return points.index(value) if value in points else len(points) + is_novel


@pytest.mark.parametrize("seed", range(20))
def test_kernels_equal_reference(seed):
    rng = np.random.default_rng(seed)
    edges = sorted(rng.choice(np.arange(-1, 6, 0.125), rng.integers(40), replace=False).tolist())
    column_points = [edges, *(rng.permutation(n)[: rng.integers(n)].tolist() for n in (4, 40, 3))]
    layout = BinLayout(MANIFEST, column_points)
    rows = rng.choice([-1, 0, 0.5, 1, 2, 3, 4, np.nan], (700, 3))
    batch = PredictionBatch.allocate_buffers(rows, 3, probabilities=False, novel=True)
    batch.novel_mask[:] = rng.random(rows.shape) < seed % 3 / 5
    batch.predictions["novel"] = batch.novel_mask.any(axis=1)
    batch.predictions["class_index"] = class_indices = rng.integers(-1, 3, len(rows))
    values = np.c_[rows, class_indices]
    is_novel = np.c_[batch.novel_mask, class_indices < 0]
    indices = np.flatnonzero(rng.random(len(rows)) < 0.9)
    block_size = [5, 40, 265, 1000][seed % 4]
    expected = np.zeros((math.ceil(len(indices) / block_size), layout.bin_count))
    for position, row in enumerate(indices):
        for column, points in enumerate(column_points):
            index = find_reference_bin(column, points, values[row, column], is_novel[row, column])
            expected[position // block_size, layout.bin_offsets[column] + index] += 1

    binner = RowBinner(layout, MANIFEST)
    assert (binner.count_rows(rows, batch, indices, block_size) == expected).all()
    counts = np.zeros(layout.bin_count + 1)
    for row in indices[:block_size]:
        binner.bind_buffers(rows[row : row + 1], batch.slice_rows(slice(row, row + 1)), counts)()
    assert counts.tolist() == [*expected[0], len(indices[:block_size])]


def test_counter_keeps_first_and_latest_rows_by_start_time():
    layout = BinLayout(MANIFEST, [[0.5, 1.5], [], [], []])
    counter = DriftCounter(layout, 200, needs_reference=True)
    for start_time, row_count in ((2, 200), (1, 5000), (0, 200)):
        rows = np.full((row_count, 3), float(start_time))
        batch = PredictionBatch.allocate_buffers(rows, 3, probabilities=False, novel=True)
        counter.add_rows(RowBinner(layout, MANIFEST), rows, batch, np.arange(row_count), start_time)
    counter.restore_counts(counter.take_counts())
    blocks, overflow = counter.take_counts()
    assert sum_blocks(blocks).counts[:3].tolist() == [200, 0, 200]
    assert overflow.counts[:3] == pytest.approx([0, 5000, 0])
    assert not counter.has_counts


def test_counter_samples_rows_that_later_ones_will_replace():
    layout = BinLayout(MANIFEST, [[], [], [], []])
    counter = DriftCounter(layout, 200, needs_reference=False)
    rows = np.zeros((300, 3))
    batch = PredictionBatch.allocate_buffers(rows, 3, probabilities=False, novel=True)
    for later_row_count in (200, 150):
        counter.add_rows(
            RowBinner(layout, MANIFEST), rows, batch, np.arange(300), 0, later_row_count
        )
    blocks, overflow = counter.take_counts()
    assert (sum_blocks(blocks).row_count, overflow.row_count) == (50, 550)


def test_single_rows_are_counted_whole_while_another_thread_takes_counts():
    manifest = MANIFEST.copy_with(
        features=tuple(ContinuousFeature.from_range(str(i), 0, 1, False) for i in range(2000))
    )
    layout = BinLayout(manifest, [[0.5]] * 2001)
    counter = DriftCounter(layout, 200, needs_reference=False)
    row = np.zeros((1, 2000))
    batch = PredictionBatch.allocate_buffers(row, 3, probabilities=False, novel=True)
    count_row = counter.bind_buffers(RowBinner(layout, manifest), row, batch)

    def count_rows():
        for _ in range(20_000):
            if count_row():
                counter.check_open_block()

    row_count = 0
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(count_rows)
        while not future.done() or counter.has_counts:
            blocks, overflow = counter.take_counts()
            for block in (*blocks, overflow):
                assert (layout.sum_columns(block.counts) == block.row_count).all()
                row_count += block.row_count
    assert row_count == 20_000


def test_window_of_single_rows_stays_in_few_blocks_and_expires():
    window = []
    for time in range(1000):
        block = CountBlock(time, time, 1, np.array([time < 800, time >= 800], float))
        window = slide_window([*window, block], 200, time)
        assert len(window) <= 8
    assert sum_blocks(window).counts.tolist() == [0, 200]
    assert slide_window(window, 200, MAX_AGE_SECONDS + 1000) == []


def test_only_atomic_kernels_hold_the_gil():
    assert not counting.add_first_row.targetoptions["nogil"]
    assert not counting.move_counts.targetoptions["nogil"]
    assert counting.add_rows.targetoptions["nogil"]
