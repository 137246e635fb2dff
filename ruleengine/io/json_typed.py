"""The fast path for NDJSON whose keys and types are known from earlier lines."""

from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgspec
import polars as pl

_FIELD_TYPE_BY_DTYPE: dict[pl.DataType, Any] = {
    pl.Null(): None,
    pl.String(): str | None,
    pl.Boolean(): bool | None,
    pl.Int64(): int | None,
    pl.Float64(): float | None,
}


class TypedLineDecoder:
    """Decodes flat objects into structs. polars' reader would coerce types and drop new keys."""

    def __init__(self, dtypes: Mapping[str, pl.DataType]) -> None:
        self._dtypes = {f"field{index}": dtype for index, dtype in enumerate(dtypes.values())}
        self._decoder: msgspec.json.Decoder[Any] | None = None
        if not dtypes or not all(dtype in _FIELD_TYPE_BY_DTYPE for dtype in dtypes.values()):
            return
        fields = [(name, _FIELD_TYPE_BY_DTYPE[dtype], None) for name, dtype in self._dtypes.items()]
        keys = dict(zip(self._dtypes, dtypes, strict=True))
        with suppress(ValueError):  # msgspec rejects a key with a quote or a control character
            record_type = msgspec.defstruct(
                "Record", fields, rename=keys, forbid_unknown_fields=True, gc=False
            )
            self._decoder = msgspec.json.Decoder(record_type)

    def try_decode_columns(self, lines: bytes, line_count: int) -> list[pl.Series] | None:
        """Return a series for each key, or `None` unless every line is a record of these types."""
        if self._decoder is None:
            return None
        try:
            records = self._decoder.decode_lines(lines)
            if len(records) != line_count:
                return None
            return [
                pl.Series(list(map(attrgetter(name), records)), dtype=dtype)
                for name, dtype in self._dtypes.items()
            ]
        except msgspec.DecodeError, OverflowError, TypeError:  # an integer may exceed 64 bits
            return None
