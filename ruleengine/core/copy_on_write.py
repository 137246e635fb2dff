"""Immutable sequences and mappings whose updated copies share most of their storage.

An update copies only the chunks that it touches. Earlier versions stay valid in every thread, and
a version that is discarded leaves nothing behind. Small collections remain tuples and dictionaries.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, count
from operator import is_not
from typing import Any, overload

CHUNK_SIZE = 1024
_SHARD_COUNT = 1024


class TupleLike[Item](Sequence[Item]):
    """A sequence that compares and hashes as the tuple of its items."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple | TupleLike):
            return NotImplemented
        return len(self) == len(other) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))


class ChunkedSequence[Item](TupleLike[Item]):
    def __init__(self, chunks: list[tuple[Item, ...]]) -> None:
        """Each of `chunks` but the last has `CHUNK_SIZE` items."""
        self.chunks = chunks
        self._indices = range((len(chunks) - 1) * CHUNK_SIZE + len(chunks[-1]))

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[Item]:
        return chain.from_iterable(self.chunks)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Item, ...]: ...
    def __getitem__(self, index: int | slice) -> Item | tuple[Item, ...]:
        if isinstance(index, slice):
            return tuple(self[item_index] for item_index in self._indices[index])
        chunk_index, offset = divmod(self._indices[index], CHUNK_SIZE)
        return self.chunks[chunk_index][offset]


def _get_chunks[Item](items: Sequence[Item]) -> list[tuple[Item, ...]]:
    if isinstance(items, ChunkedSequence):
        return items.chunks
    return [tuple(items[start : start + CHUNK_SIZE]) for start in range(0, len(items), CHUNK_SIZE)]


def update_sequence[Item](items: Sequence[Item], updates: Mapping[int, Item]) -> Sequence[Item]:
    """Return `items` with `updates`, by index. Indices past the end append, without gaps."""
    if not updates:
        return items
    length = len(items) + sum(index >= len(items) for index in updates)
    if not 0 <= min(updates) <= max(updates) < length:
        raise ValueError(f"an index is outside [0, {length})")
    chunks: list[Any] = list(_get_chunks(items))
    chunks += [()] * (-(-length // CHUNK_SIZE) - len(chunks))
    copied_chunks: dict[int, list[Item]] = {}
    for index in sorted(updates):
        chunk_index, offset = divmod(index, CHUNK_SIZE)
        if chunk_index not in copied_chunks:
            copied_chunks[chunk_index] = list(chunks[chunk_index])
        copied_chunks[chunk_index][offset : offset + 1] = [updates[index]]
    for chunk_index, chunk in copied_chunks.items():
        chunks[chunk_index] = tuple(chunk)
    return ChunkedSequence(chunks) if len(chunks) > 1 else chunks[0]


def find_changed_indices[Item](previous: Sequence[Item], items: Sequence[Item]) -> list[int]:
    """Return the ascending indices whose item differs in value or type, among those of both.

    Chunks that the two sequences share are skipped.
    """
    if previous is items:
        return []
    old_chunks, chunks = _get_chunks(previous), _get_chunks(items)
    indices = []
    for chunk_index in _find_replaced_objects(old_chunks, chunks):
        old_chunk, chunk = old_chunks[chunk_index], chunks[chunk_index]
        indices += [
            chunk_index * CHUNK_SIZE + offset
            for offset in _find_replaced_objects(old_chunk, chunk)
            if (type(old_chunk[offset]), old_chunk[offset]) != (type(chunk[offset]), chunk[offset])
        ]
    return indices


def _find_replaced_objects(previous: Iterable[object], items: Iterable[object]) -> Iterator[int]:
    return compress(count(), map(is_not, previous, items, strict=False))


def compute_updates[Item](previous: Sequence[Item], items: Sequence[Item]) -> dict[int, Item]:
    """Return the argument of `update_sequence` that turns `previous` into `items`."""
    indices = chain(find_changed_indices(previous, items), range(len(previous), len(items)))
    return {index: items[index] for index in indices}


class LayeredMapping[Key: Hashable, Value](Mapping[Key, Value]):
    """A dictionary, and shards of later updates in which `None` deletes a key. It is unordered."""

    def __init__(
        self, base: Mapping[Key, Value], shards: list[dict[Key, Value | None]], length: int
    ) -> None:
        self._base = base
        self._shards = shards
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Key]:
        return iter(self.to_dict())

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a dictionary, because the shard of a string differs between processes."""
        return dict, (self.to_dict(),)

    def to_dict(self) -> dict[Key, Value]:
        items: dict[Key, Any] = dict(self._base)
        for shard in self._shards:
            items |= shard
        return {key: value for key, value in items.items() if value is not None}

    def get(self, key: Key, default: Any = None) -> Any:
        shard = self._shards[_get_shard_index(key)]
        value = shard[key] if key in shard else self._base.get(key)
        return default if value is None else value

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def __getitem__(self, key: Key) -> Value:
        value: Value | None = self.get(key)
        if value is None:
            raise KeyError(key)
        return value

    def with_updates(self, updates: Mapping[Key, Value | None]) -> LayeredMapping[Key, Value]:
        keys_by_shard = defaultdict(list)
        for key in updates:
            keys_by_shard[_get_shard_index(key)].append(key)
        shards, length = self._shards.copy(), self._length
        for shard_index, keys in keys_by_shard.items():
            shard = shards[shard_index] = shards[shard_index].copy()
            for key in keys:
                value = shard[key] = updates[key]
                length += (value is not None) - (key in self)
                if value is None and key not in self._base:
                    del shard[key]
        return LayeredMapping(self._base, shards, length)


def _get_shard_index(key: Hashable) -> int:
    return hash((key,)) % _SHARD_COUNT  # the tuple mixes the bits of an integer


def update_mapping[Key: Hashable, Value](
    mapping: Mapping[Key, Value], updates: Mapping[Key, Value | None]
) -> Mapping[Key, Value]:
    """Return `mapping` with `updates`, in which `None` deletes a key."""
    if not updates:
        return mapping
    if isinstance(mapping, LayeredMapping):
        return mapping.with_updates(updates)
    if len(mapping) > max(CHUNK_SIZE, len(updates)):
        return LayeredMapping(mapping, [{}] * _SHARD_COUNT, len(mapping)).with_updates(updates)
    items: dict[Key, Any] = {**mapping, **updates}
    for key, value in updates.items():
        if value is None:
            del items[key]
    return items
