"""A sliding window over the latest rows, as a short list of blocks of counts."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ruleengine.utils.typing import Float64Array

MAX_AGE_SECONDS = 30 * 86_400

_BLOCKS_PER_WINDOW = 8
_MAX_BLOCK_SECONDS = 86_400


class CountBlock(NamedTuple):
    """The counts of the rows that were served between two times."""

    start: float
    end: float
    row_count: int
    counts: Float64Array


def compute_block_size(window_rows: int) -> int:
    """Return the most rows in a block, which is the step by which the window slides."""
    return window_rows // _BLOCKS_PER_WINDOW


def sum_blocks(blocks: Sequence[CountBlock]) -> CountBlock:
    """`blocks` must not be empty."""
    starts, ends, row_counts, counts = zip(*blocks, strict=True)
    return CountBlock(min(starts), max(ends), sum(row_counts), sum(counts[1:], counts[0]))


def compact_blocks(blocks: Iterable[CountBlock], window_rows: int) -> list[CountBlock]:
    """Return `blocks` in order of time, with small neighbors merged."""
    compacted: list[CountBlock] = []
    for block in sorted(blocks, key=lambda block: block.end):
        if (
            compacted
            and compacted[-1].row_count + block.row_count <= compute_block_size(window_rows)
            and block.end - compacted[-1].start <= _MAX_BLOCK_SECONDS
        ):
            block = sum_blocks([compacted.pop(), block])
        compacted.append(block)
    return compacted


def count_fitting_blocks(blocks: Iterable[CountBlock], max_rows: int) -> int:
    """Return how many of the first `blocks` have at most `max_rows` rows together."""
    block_count = 0
    for block in blocks:
        max_rows -= block.row_count
        if max_rows < 0:
            break
        block_count += 1
    return block_count


def slide_window(blocks: Iterable[CountBlock], window_rows: int, now: float) -> list[CountBlock]:
    """Return the latest of `blocks` that have at most `window_rows` rows together."""
    recent_blocks = compact_blocks(
        (block for block in blocks if block.end > now - MAX_AGE_SECONDS), window_rows
    )
    # A worker with a larger setting may have written a block that exceeds the window.
    return recent_blocks[-max(count_fitting_blocks(reversed(recent_blocks), window_rows), 1) :]


def is_window_full(blocks: Iterable[CountBlock], window_rows: int) -> bool:
    """Return whether another block might not fit."""
    return sum(block.row_count for block in blocks) > window_rows - compute_block_size(window_rows)
