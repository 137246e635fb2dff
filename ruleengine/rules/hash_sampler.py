"""Random samples of a table that do not depend on the order in which its rows are stored."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.utils.typing import AnyArray, Int64Array

_HASH_RANGE = 1 << 63
_HASH_BATCH_ELEMENTS = 1 << 18


def mix_bits(values: AnyArray) -> Int64Array:
    """Return the upper 63 bits of the SplitMix64 finalizer of each integer."""
    bits = values.astype(np.uint64)
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return ((bits ^ bits >> 31) >> 1).astype(np.int64)


def hash_rows(matrices: Sequence[AnyArray]) -> Int64Array:
    """Return a non-negative hash of each row of the horizontally stacked integer `matrices`."""
    column_salts = mix_bits(np.arange(sum(matrix.shape[1] for matrix in matrices)) + 1)
    hashes = np.empty(len(matrices[0]), np.int64)
    batch_size = max(1, _HASH_BATCH_ELEMENTS // len(column_salts))
    for start in range(0, len(hashes), batch_size):
        batch = slice(start, start + batch_size)
        rows = np.hstack([matrix[batch] for matrix in matrices])
        hashes[batch] = mix_bits(mix_bits(rows + column_salts).sum(axis=1))
    return hashes


class _SortedRun(NamedTuple):
    hashes: Int64Array
    row_indices: Int64Array


class HashSampler:
    """Selects the rows of an append-only table whose hashes are in an interval.

    The hashes are kept in sorted runs of geometrically decreasing size, so appending a row takes
    amortized logarithmic time.
    """

    def __init__(self) -> None:
        self._table: weakref.ref[AnyArray] | None = None
        self._runs: list[_SortedRun] = []

    def index_rows(self, matrices: Sequence[AnyArray], row_count: int) -> None:
        """Index the rows that were appended since the last call, or all rows of a new table."""
        if self._table is None or self._table() is not matrices[0]:
            self._table, self._runs = weakref.ref(matrices[0]), []
        indexed_count = sum(len(run.hashes) for run in self._runs)
        if indexed_count == row_count:
            return
        hashes = hash_rows([matrix[indexed_count:row_count] for matrix in matrices])
        row_indices = np.arange(indexed_count, row_count)
        while self._runs and len(self._runs[-1].hashes) <= 2 * len(hashes):
            previous = self._runs.pop()
            hashes = np.concatenate([previous.hashes, hashes])
            row_indices = np.concatenate([previous.row_indices, row_indices])
        order = hashes.argsort()
        self._runs.append(_SortedRun(hashes[order], row_indices[order]))

    def sample_rows(self, seed: int, fraction: float) -> tuple[Int64Array, Int64Array]:
        """Return the hashes and indices of about `fraction` of the rows. `seed` is a hash."""
        stop = seed + min(_HASH_RANGE, int(fraction * _HASH_RANGE))
        # The bounds are inclusive, to fit in int64. The second interval is the wrapped part.
        intervals = [(seed, min(stop, _HASH_RANGE) - 1), (0, stop - _HASH_RANGE - 1)]
        chunks = [np.empty((2, 0), np.int64)]
        for hashes, row_indices in self._runs:
            for low, high in intervals:
                rows = slice(hashes.searchsorted(low), hashes.searchsorted(high, "right"))
                chunks.append(np.stack([hashes[rows], row_indices[rows]]))
        hashes, row_indices = np.hstack(chunks)
        return hashes, row_indices
