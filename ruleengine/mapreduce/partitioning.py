"""Splits files or a Dask frame into chunks, and assigns their rows to map tasks."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
lazy from dask import delayed  # optional

from ruleengine.core.features import CategoricalFeature
from ruleengine.core.imputation import Imputer
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import make_scalar_key
from ruleengine.io.arrow import convert_pandas_frame
from ruleengine.io.chunking import DEFAULT_CHUNK_BYTES, ChunkInfo, split_file
from ruleengine.io.chunks import FileChunk
from ruleengine.io.index_columns import mark_index_columns
from ruleengine.io.parquet import convert_frame_to_table
from ruleengine.io.paths import FileLocation, resolve_locations
from ruleengine.io.prediction_data import read_labeled_rows
from ruleengine.io.table import DEFAULT_ENCODING, RawTable, ReadOptions, SourceInfo
from ruleengine.mapreduce.executors import Executor
from ruleengine.model_selection.evaluation import LabeledRows
from ruleengine.preprocessing.containers import is_dask_frame
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.typing import Float64Array

type ChunkRange = tuple[Any, int, int]  # a chunk, and the start and stop of a range of its rows
type MapTask = list[ChunkRange]


class LabeledReadOptions(NamedTuple):
    """The options for reading labeled rows in chunks."""

    target: str
    has_header: bool = True
    worksheet: str | None = None
    weight_column: str | None = None
    chunk_bytes: int = DEFAULT_CHUNK_BYTES
    encoding: str = DEFAULT_ENCODING

    def to_read_options(self, other_columns: Sequence[str] = ()) -> ReadOptions:
        """Return options that name `other_columns`, the target and the weight column."""
        target_columns = filter(None, [self.target, self.weight_column])
        return ReadOptions(
            [*other_columns, *target_columns], self.has_header, self.worksheet, self.encoding
        )

    def read_chunk(self, chunk: FileChunk, manifest: Manifest) -> LabeledRows:
        return read_labeled_rows(
            chunk, manifest, self.target, self.has_header, self.worksheet, self.weight_column
        )


class MapTaskReader:
    """Reads the rows of map tasks as `Dataset`s for `manifest`.

    It caches the most recent chunk, which the next task or the next pass may read again.
    """

    def __init__(
        self,
        manifest: Manifest,
        options: LabeledReadOptions,
        requires_known_terms: bool,
        has_frequency_weights: bool,
    ) -> None:
        self._manifest = manifest
        self._options = options
        self._requires_known_terms = requires_known_terms
        self._has_frequency_weights = has_frequency_weights
        self._class_weights = np.array(manifest.get_class_weights())
        self._imputer = Imputer(manifest)
        self._cached_chunk: tuple[FileChunk, Dataset] | None = None

    def iter_datasets(self, task: MapTask) -> Iterator[Dataset]:
        """Yield one dataset for each chunk of `task`, with its valid rows of positive weight."""
        for chunk, start, stop in task:
            if self._cached_chunk is None or self._cached_chunk[0] != chunk:
                self._cached_chunk = None  # frees the previous chunk before the next is read
                self._cached_chunk = chunk, self._read_chunk(chunk)
            dataset = Dataset._make(array[start:stop] for array in self._cached_chunk[1])
            keep_mask = dataset.weights * self._class_weights[dataset.class_indices] > 0
            if not self._manifest.allows_all_missing:
                keep_mask &= ~np.isnan(dataset.rows).all(axis=1)
            if not keep_mask.all():
                dataset = dataset.select_rows(np.flatnonzero(keep_mask))
            if self._requires_known_terms:
                dataset = dataset._replace(rows=self._imputer.transform_rows(dataset.rows))
                self._check_terms(dataset.rows)
            yield dataset

    def _read_chunk(self, chunk: FileChunk) -> Dataset:
        manifest = self._manifest
        rows, y_true, weights = self._options.read_chunk(chunk, manifest)
        index_by_key = {
            make_scalar_key(value): index for index, value in enumerate(manifest.classes)
        }
        index_by_value = [index_by_key.get(make_scalar_key(value), -1) for value in y_true.values]
        class_indices = np.array([*index_by_value, -1])[y_true.indices]
        weights = np.where(y_true.indices >= 0, weights, 0.0)  # keeps the offsets of the map tasks
        is_unknown = (class_indices < 0) & (weights > 0)
        if is_unknown.any():
            value = y_true.values[y_true.indices[is_unknown.argmax()]]
            raise InputError(
                f"the class {format_value(value)} did not occur in the first pass; the data may "
                "have changed during training"
            )
        counts = weights if self._has_frequency_weights else np.ones(len(weights))
        return Dataset(rows, class_indices.clip(0), weights, counts, np.arange(len(class_indices)))

    def _check_terms(self, rows: Float64Array) -> None:
        """Raise `InputError` unless the manifest has a term for every value in `rows`."""
        for feature, values in zip(self._manifest.features, rows.T, strict=True):
            is_missing = np.isnan(values)
            is_valid = feature.missing or not is_missing.any()
            if is_valid and isinstance(feature, CategoricalFeature):
                categories = feature.table.encode_categories()
                is_valid = bool(np.isin(values[~is_missing], categories).all())
            if not is_valid:
                raise InputError(
                    f"column {format_value(feature.name)} has values that the first pass did not "
                    "collect, as an identifier does; remove it, or list it with `categorical`",
                    feature.name,
                )


class _DaskPartitionChunk:
    """A `FileChunk` for a pandas partition, which is read by the same rules as a Parquet file."""

    def __init__(self, frame: Any, row_offset: int) -> None:
        self._frame = frame
        self._row_offset = row_offset

    def read_table(self, options: ReadOptions) -> RawTable:
        source = SourceInfo("the frame", "row", line_offset=self._row_offset)
        try:
            frame = convert_pandas_frame(self._frame)
        except (TypeError, ValueError) as error:
            raise InputError(f"{source} needs one type in each column: {error}") from None
        return mark_index_columns(convert_frame_to_table(frame, source))

    def get_line_source(self) -> None:
        return None


def split_into_chunks(
    data: Any, options: ReadOptions, executor: Executor, chunk_bytes: int = DEFAULT_CHUNK_BYTES
) -> list[ChunkInfo]:
    """Split `data`, which is a Dask frame or one or more file paths."""
    if is_dask_frame(data):
        return _split_dask_frame(data, executor)
    paths = [data] if isinstance(data, str | os.PathLike | FileLocation) else list(data)
    if not paths or not all(isinstance(path, str | os.PathLike | FileLocation) for path in paths):
        raise InputError("the data must be a Dask frame, or one or more file paths")
    locations: list[FileLocation] = []
    for path in paths:
        locations += (
            [path]
            if isinstance(path, FileLocation)
            else resolve_locations([path], options.encoding)
        )
    split_location = partial(split_file, options=options, chunk_bytes=chunk_bytes)
    return list(chain.from_iterable(executor.map_ordered(split_location, locations)))


def _split_dask_frame(frame: Any, executor: Executor) -> list[ChunkInfo]:
    partitions = frame.to_delayed()
    row_counts = executor.map_ordered(len, partitions)
    chunk_infos = []
    row_offset = 0
    for partition, row_count in zip(partitions, row_counts, strict=True):
        if row_count:
            chunk = delayed(_DaskPartitionChunk)(partition, row_offset)
            chunk_infos.append(ChunkInfo(chunk, row_count))
        row_offset += row_count
    if not chunk_infos:
        raise InputError("the data has no rows")
    return chunk_infos


def split_evenly(size: int, max_ranges: int) -> list[tuple[int, int]]:
    """Split `range(size)` into up to `max_ranges` non-empty (start, stop) ranges of similar size.

    >>> split_evenly(7, 3), split_evenly(2, 3)
    ([(0, 2), (2, 4), (4, 7)], [(0, 1), (1, 2)])
    """
    range_count = min(size, max_ranges)
    return list(pairwise(size * index // range_count for index in range(range_count + 1)))


def assign_map_tasks(
    chunks: Sequence[FileChunk], row_counts: Sequence[int], map_count: int
) -> list[MapTask]:
    """Assign each map task a contiguous range of rows of equal size, as Hadoop does."""
    offsets = np.cumsum([0, *row_counts])
    tasks = []
    for start, stop in split_evenly(int(offsets[-1]), map_count):
        task: MapTask = []
        first_index = offsets.searchsorted(start, "right") - 1
        for chunk_index in range(first_index, offsets.searchsorted(stop)):
            offset = int(offsets[chunk_index])
            task.append((chunks[chunk_index], max(0, start - offset), stop - offset))
        tasks.append(task)
    return tasks
