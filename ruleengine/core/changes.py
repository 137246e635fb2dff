"""`Change`, the unit in which every model is saved, stored and replicated.

A model is the result of applying a sequence of changes to an empty table. A change holds absolute
values rather than increments, so applying it is idempotent.

A serialized change has these sections, all little-endian:

    header           6 x uint32: manifest_size, entry_count, column_count, codes_size,
                     deleted_count, deleted_size (sizes are in bytes)
    manifest         manifest_size bytes of JSON; empty if the manifest is unchanged
    values           entry_count x column_count float64, in row-major order
    code lengths     entry_count x uint32
    codes            codes_size bytes
    deleted lengths  deleted_count x uint32
    deleted codes    deleted_size bytes
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from pydantic import ValidationError

from ruleengine.core.manifest import Manifest
from ruleengine.utils.errors import ModelFormatError
from ruleengine.utils.typing import Float64Array, Int64Array, UInt8Array

INCOMPATIBLE_CHANGE_MESSAGE = "a change alters the meaning of earlier entries"

_CHUNK_BYTES = 1 << 20
_HEADER = struct.Struct("<6I")
_LENGTH_DTYPE = np.dtype("<u4")
_VALUE_DTYPE = np.dtype("<f8")


@dataclass(frozen=True)
class PackedCodes:
    """Concatenated byte strings: code `i` is `data[offsets[i]:offsets[i + 1]]`."""

    data: UInt8Array = field(default_factory=lambda: np.empty(0, np.uint8))
    offsets: Int64Array = field(default_factory=lambda: np.zeros(1, np.int64))  # (code_count + 1,)

    @classmethod
    def from_lengths(cls, data: bytes | memoryview, lengths: Int64Array) -> PackedCodes:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        if offsets[-1] != len(data):
            raise ModelFormatError(
                f"the code lengths sum to {offsets[-1]} bytes, but the code data has {len(data)}"
            )
        return cls(np.frombuffer(data, np.uint8), offsets)

    @classmethod
    def from_list(cls, codes: Sequence[bytes]) -> PackedCodes:
        return cls.from_lengths(b"".join(codes), np.fromiter(map(len, codes), np.int64, len(codes)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def select_codes(self, indices: Int64Array) -> PackedCodes:
        starts = self.offsets.take(indices)
        lengths = self.offsets.take(indices + 1) - starts
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        byte_indices = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return PackedCodes(self.data.take(byte_indices), offsets)

    def to_list(self) -> list[bytes]:
        data = self.data.tobytes()
        return [data[start:end] for start, end in pairwise(self.offsets.tolist())]


@dataclass(frozen=True)
class Change:
    """An update of a model, which is applied in three steps.

    1. `manifest`, unless it is `None`, replaces the model's manifest, which it must extend.
    2. The entries of `deleted_codes` are deleted.
    3. The entry of each of `codes` is set to the corresponding row of `values`.

    `values` may have fewer columns than the model; the omitted columns are zero. Therefore adding a
    class changes no stored entry.
    """

    manifest: Manifest | None = None
    codes: PackedCodes = field(default_factory=PackedCodes)
    values: Float64Array = field(default_factory=lambda: np.empty((0, 0)))  # one row for each code
    deleted_codes: PackedCodes = field(default_factory=PackedCodes)
    monitor_update: bytes = b""  # for the drift detector of an online model; not in `to_bytes`

    @classmethod
    def concatenate_changes(cls, changes: Sequence[Change]) -> Change:
        """Combine the changes that `Model.iter_changes` yields into one."""
        lengths = np.concatenate([np.diff(change.codes.offsets) for change in changes])
        data = np.concatenate([change.codes.data for change in changes])
        values = np.concatenate([change.values for change in changes if len(change.codes)])
        return cls(changes[0].manifest, PackedCodes.from_lengths(data.data, lengths), values)

    def to_bytes(self) -> bytes:
        manifest_json = self.manifest.model_dump_json().encode() if self.manifest else b""
        header = _HEADER.pack(
            len(manifest_json),
            *self.values.shape,
            len(self.codes.data),
            len(self.deleted_codes),
            len(self.deleted_codes.data),
        )
        sections = [header, manifest_json, self.values.astype(_VALUE_DTYPE, copy=False).tobytes()]
        for codes in (self.codes, self.deleted_codes):
            lengths = np.diff(codes.offsets).astype(_LENGTH_DTYPE)
            sections += [lengths.tobytes(), codes.data.tobytes()]
        return b"".join(sections)

    @classmethod
    def from_bytes(cls, data: bytes) -> Change:
        """Parse the output of `to_bytes`. Declared sizes are checked before any allocation."""
        remaining = memoryview(data)

        def read_bytes(size: int) -> memoryview:
            nonlocal remaining
            if size > len(remaining):
                raise ModelFormatError("a change declares more bytes than it has")
            section, remaining = remaining[:size], remaining[size:]
            return section

        def read_codes(code_count: int, size: int) -> PackedCodes:
            lengths = np.frombuffer(read_bytes(code_count * _LENGTH_DTYPE.itemsize), _LENGTH_DTYPE)
            return PackedCodes.from_lengths(read_bytes(size), lengths.astype(np.int64))

        header = _HEADER.unpack(read_bytes(_HEADER.size))
        manifest_size, entry_count, column_count, codes_size, deleted_count, deleted_size = header
        manifest = parse_manifest(bytes(read_bytes(manifest_size))) if manifest_size else None
        value_bytes = read_bytes(entry_count * column_count * _VALUE_DTYPE.itemsize)
        codes = read_codes(entry_count, codes_size)
        deleted_codes = read_codes(deleted_count, deleted_size)
        if remaining:
            raise ModelFormatError("a change has more bytes than it declares")
        values = np.frombuffer(value_bytes, _VALUE_DTYPE).astype(np.float64)
        return cls(manifest, codes, values.reshape(entry_count, column_count), deleted_codes)


def iter_chunked_changes(
    manifest: Manifest | None,
    indices: Int64Array,
    entry_bytes: int,
    get_entries: Callable[[Int64Array], tuple[PackedCodes, Float64Array]],
) -> Iterator[Change]:
    """Yield the entries at `indices` in changes of about `_CHUNK_BYTES`.

    The first change has `manifest`. Unless that is `None`, it is yielded even without entries.
    """
    chunk_size = max(1, _CHUNK_BYTES // entry_bytes)
    stop = len(indices) if manifest is None else max(len(indices), 1)
    for start in range(0, stop, chunk_size):
        codes, values = get_entries(indices[start : start + chunk_size])
        yield Change(manifest if start == 0 else None, codes, values)


def parse_manifest(manifest_json: bytes) -> Manifest:
    """Parse a serialized manifest, and raise `ModelFormatError` if it is invalid."""
    try:
        manifest = Manifest.model_validate_json(manifest_json)
    except ValidationError as error:
        raise ModelFormatError.from_validation(error) from None
    # Manifests of formats 1 and 2 have no `format` field.
    return manifest if "format" in manifest.model_fields_set else manifest.copy_with(format=2)
