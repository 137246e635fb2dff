"""The two forms of a feature's rare counts: (index, count) pairs, and a count for each category."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ruleengine.core.copy_on_write import CHUNK_SIZE, TupleLike

type CountColumn = Sequence[int | None]  # by category index; `None` if the category is not rare


class _CountPairs(TupleLike[tuple[int, int]]):
    """A view of a `CountColumn` as pairs. Only serialization reads them."""

    def __init__(self, column: CountColumn, length: int) -> None:
        self._column = column
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((index, count) for index, count in enumerate(self._column) if count is not None)

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]


def make_count_pairs(column: CountColumn, rare_count: int) -> Sequence[tuple[int, int]]:
    """Return the pairs of `column`, which has `rare_count` rare categories, in index order."""
    pairs = _CountPairs(column, rare_count)
    return pairs if len(column) > CHUNK_SIZE else tuple(pairs)


def make_count_column(pairs: Iterable[tuple[int, int]], category_count: int) -> CountColumn:
    column: list[int | None] = [None] * category_count
    for index, count in pairs:
        column[index] = count
    return tuple(column)
