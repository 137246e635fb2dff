"""The fast path for calls with a single row, where frames and batches would dominate the time."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ruleengine.core.manifest import Manifest
from ruleengine.core.model import LabeledBatch, Model
from ruleengine.core.predictions import PredictionBatch
from ruleengine.core.scalars import make_scalar_key
from ruleengine.preprocessing.columns import to_scalar
from ruleengine.preprocessing.frames import try_encode_matrix
from ruleengine.preprocessing.schema_extension import SchemaChecker
from ruleengine.utils.errors import InputError
from ruleengine.utils.pool import ObjectPool
from ruleengine.utils.typing import Float64Array

_BUILTIN_NUMBER_TYPES = {float, int}


class SingleRowReader:
    """Encodes one row as `encode_frame` and `encode_examples` do, or leaves it to them."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._source_names = manifest.source_names
        self._input_count = len(manifest.input_names)
        self._input_indices = np.array(manifest.input_indices)
        self._schema_checker = SchemaChecker(manifest)
        self._last_header: tuple[list[Any], list[int]] | None = None
        self._class_index_by_key = {
            make_scalar_key(value): index for index, value in enumerate(manifest.classes)
        }

    def try_encode_row(self, X: Any) -> Float64Array | None:
        """Return the encoded row, or `None` unless `X` is exactly one valid row."""
        if type(X) is np.ndarray:
            if X.shape != (1, self._input_count):
                return None
            if (rows := try_encode_matrix(X, self.manifest)) is not None:
                return rows.copy()  # a learner may keep it
        with suppress(InputError, KeyError, OverflowError, pl.exceptions.ColumnNotFoundError):
            cells = self._extract_cells(X)
            return None if cells is None else self._encode_cells(cells)
        return None

    def try_encode_example(self, X: Any, y: Any) -> LabeledBatch | None:
        """Return the encoded example, or `None` unless it is one that fits the manifest."""
        if (class_index := self._find_class_index(y)) is None:
            return None
        row = self.try_encode_row(X)
        if row is None or not self._schema_checker.fits_schema(row):
            return None
        return LabeledBatch(self.manifest, row, np.array([class_index]), np.ones(1))

    def _find_class_index(self, y: Any) -> int | None:
        is_sequence = type(y) is list or (getattr(y, "shape", None) == (1,) and hasattr(y, "item"))
        if is_sequence and len(y) == 1:
            with suppress(InputError):
                value = to_scalar(next(iter(y)), "class")
                if value is not None:
                    return self._class_index_by_key.get(make_scalar_key(value))
        return None

    def _extract_cells(self, X: Any) -> list[Any] | None:
        """Return the value of each feature, or `None` unless `X` is one row."""
        if type(X) is np.ndarray:
            if X.dtype.kind in "iufbOU":
                return list(X[0].take(self._input_indices).tolist())
        elif type(X) is list and len(X) == 1:
            if type(row := X[0]) is dict:
                return list(map(row.__getitem__, self._source_names))
            if type(row) in (list, tuple) and len(row) == self._input_count:
                return list(map(row.__getitem__, self.manifest.input_indices))
        elif isinstance(X, pl.DataFrame) and X.height == 1:
            if X.width > len(self._source_names):
                return [X.get_column(name).item() for name in self._source_names]
            return list(map(X.row(0).__getitem__, self._find_column_indices(X.columns)))
        elif hasattr(X, "iloc") and X.ndim == 2 and len(X) == 1:
            column_indices = self._find_column_indices(X.columns.tolist())
            return list(X.to_numpy(object)[0, column_indices].tolist())
        return None

    def _find_column_indices(self, header: list[Any]) -> list[int]:
        cached = self._last_header  # read once, as other threads may replace it
        if cached is not None and cached[0] == header:
            return cached[1]
        index_by_name = {name: index for index, name in enumerate(header) if type(name) is str}
        if len(index_by_name) < len(header):
            raise InputError("the column names must be distinct strings")
        column_indices = [index_by_name[name] for name in self._source_names]
        self._last_header = header, column_indices
        return column_indices

    def _encode_cells(self, cells: list[Any]) -> Float64Array:
        if self.manifest.is_all_numeric and set(map(type, cells)) <= _BUILTIN_NUMBER_TYPES:
            return np.array([cells], np.float64)
        scalars = map(to_scalar, cells, self._source_names, strict=True)
        pairs = zip(self.manifest.features, scalars, strict=True)
        return np.array([[feature.encode_input(scalar) for feature, scalar in pairs]])


class _BoundRowBuffers(NamedTuple):
    row: Float64Array
    output: PredictionBatch
    classify: Callable[[], None]


class SingleRowClassifier:
    """Reuses a model's bound kernel calls across rows. A model update invalidates it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._is_first_call = True
        self._buffer_pool = ObjectPool[_BoundRowBuffers]()

    def classify_row(self, row: Float64Array) -> PredictionBatch:
        if self._is_first_call:  # binding is wasted if the model learns after every prediction
            self._is_first_call = False
            return self._model.classify_rows(row, probabilities=True, novel=True, use_threads=False)
        buffers = self._buffer_pool.acquire(lambda: self._bind_buffers(row.copy()))
        buffers.row[:] = row
        buffers.classify()
        batch = PredictionBatch._make(map(np.ndarray.copy, buffers.output))
        self._buffer_pool.release(buffers)
        return batch

    def _bind_buffers(self, row: Float64Array) -> _BoundRowBuffers:
        class_count = len(self._model.manifest.classes)
        batch = PredictionBatch.allocate_buffers(row, class_count, probabilities=True, novel=True)
        return _BoundRowBuffers(row, batch, self._model.bind_buffers(row, batch))
