"""Encodes an output tensor whose elements are indices into a list, such as the classes."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.json import encode

from fuzzyserve.codecs.kernels.binary_strings import LENGTH_PREFIX_BYTES
from fuzzyserve.codecs.v2.datatypes import NUMPY_DTYPES
from ruleengine.core.scalars import Scalar
from ruleengine.utils.typing import AnyArray

CHUNK_BYTES = 1 << 18


class IndexedValueEncoder:
    """The index -1 selects `sentinel`."""

    def __init__(self, datatype: str, values: Sequence[Scalar], sentinel: Scalar) -> None:
        self.datatype = datatype
        self.values = [*values, sentinel]
        self._json_values = np.array([encode(value) for value in self.values], object)
        if datatype == "BYTES":
            texts = [str(value).encode() for value in self.values]
            packed = [len(text).to_bytes(LENGTH_PREFIX_BYTES, "little") + text for text in texts]
        else:
            packed = [np.array(value, NUMPY_DTYPES[datatype]).tobytes() for value in self.values]
        self._binary_values = np.array(packed, object)
        self._binary_sizes = np.array(list(map(len, packed)))
        self._is_fixed_width = len(set(map(len, packed[:-1]))) == 1
        fixed_width_data = b"".join(packed[:-1]) if self._is_fixed_width else b""
        self._fixed_width_values = np.frombuffer(fixed_width_data, f"V{len(packed[0])}")
        max_value_bytes = int(self._binary_sizes.max()) + LENGTH_PREFIX_BYTES
        self.values_per_chunk = 1 + CHUNK_BYTES // max_value_bytes

    def encode_json_elements(self, indices: AnyArray) -> bytes:
        return b",".join(self._json_values.take(indices).tolist())

    def compute_binary_size(self, indices: AnyArray) -> int:
        size = 0
        for chunk in self._iter_chunks(indices):
            if self._can_use_fixed_width(chunk):
                size += len(chunk) * self._fixed_width_values.itemsize
            else:
                size += int(self._binary_sizes.take(chunk).sum())
        return size

    def iter_binary_chunks(self, indices: AnyArray) -> Iterator[bytes]:
        for chunk in self._iter_chunks(indices):
            if self._can_use_fixed_width(chunk):
                yield self._fixed_width_values.take(chunk).tobytes()
            else:
                yield b"".join(self._binary_values.take(chunk).tolist())

    def _can_use_fixed_width(self, indices: AnyArray) -> bool:
        """Return whether all rows have values of equal size, which avoids an object per row."""
        return self._is_fixed_width and indices.min() >= 0

    def _iter_chunks(self, indices: AnyArray) -> Iterator[AnyArray]:
        for start in range(0, len(indices), self.values_per_chunk):
            yield indices[start : start + self.values_per_chunk]
