"""The first pass of MapReduce training: a stratified sample of the unparsed cells of every chunk.

The sample also includes representative rows, which hold each column's extreme values, a missing
value, each category and each number format. With them, schema inference gives the same features
for the sample as it would for all rows.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ruleengine.io.chunks import FileChunk, add_null_columns
from ruleengine.io.parsing import NumberFormat, parse_numbers
from ruleengine.io.table import RawTable, ReadOptions, cast_to_text, make_series
from ruleengine.io.training_data import (
    TrainingData,
    concatenate_table_column,
    find_missing_classes,
    read_training_data,
    read_weights,
)
from ruleengine.mapreduce.partitioning import LabeledReadOptions
from ruleengine.preprocessing.columns import factorize_column
from ruleengine.preprocessing.dataset import (
    MAX_WEIGHT,
    MIN_WEIGHT,
    is_all_integral,
    rank_within_class,
)
from ruleengine.preprocessing.identifiers import (
    is_numeric_code,
    is_numeric_identifier,
    is_text_identifier,
)
from ruleengine.preprocessing.text_inference import PADDED_CODE_PATTERN
from ruleengine.utils.typing import Float64Array, Int64Array

DEFAULT_SAMPLE_ROWS = 500_000

_MAX_SAMPLE_CELLS = 16_000_000
_MIN_ROWS_PER_CLASS = 1000
_MIN_CLASS_ROWS_PER_CHUNK = 5
_MAX_STRATA = 2000  # exceeds MAX_CLASSES, which is checked later on the sample
_REPRESENTATIVE_ROW_WEIGHT = 1e-12

_PRECHECK_ROW_COUNT = 500
_MAX_CATEGORICAL_VALUES = 50  # up to this many distinct numbers may be categories in another chunk
_IDENTIFIER_CHECK_THRESHOLD = 1000

# A column statistic is a `text` or a `number`, with the first row in which it occurs. A text with a
# leading space cannot be a cell: it marks a missing value or a number format.
_COLUMN_STATS_SCHEMA = pl.Schema(
    {"column": pl.String, "text": pl.String, "number": pl.Float64, "row_index": pl.Int64}
)

type _ColumnStat = tuple[str | None, float | None, int]  # text, number, row_index


class ChunkSample(NamedTuple):
    """The sampled rows of one chunk."""

    chunk_index: int
    line_source: FileChunk | None  # is read again to find the line number for an error
    chunk_row_count: int  # before sampling
    table_metadata: RawTable  # without columns
    columns: dict[str, Any]  # series; lists for mixed types, because such series do not pickle
    row_indices: Int64Array  # (row_count,): indices within the chunk
    weight_factors: Float64Array  # (row_count,): 0 for a representative row that was not drawn

    def to_table(self) -> RawTable:
        columns = {
            name: make_series(cells).alias(name) if isinstance(cells, list) else cells
            for name, cells in self.columns.items()
        }
        return replace(self.table_metadata, columns=columns)

    def select_rows(self, indices: Int64Array) -> ChunkSample:
        return self._replace(
            columns=_gather_rows(self.to_table(), indices),
            row_indices=self.row_indices[indices],
            weight_factors=self.weight_factors[indices],
        )

    def get_line_number(self, sample_index: int, options: ReadOptions) -> int:
        """Return the line number in the file of the sampled row at `sample_index`."""
        row_index = int(self.row_indices[sample_index])
        if self.line_source:
            line_number = self.line_source.read_table(options).get_line_number(row_index)
        else:
            line_number = row_index + 1
        return line_number + self.table_metadata.source.line_offset


class SampleResult(NamedTuple):
    """The result of the first pass over one or more chunks."""

    chunk_samples: list[ChunkSample]
    column_stats: pl.DataFrame  # `_COLUMN_STATS_SCHEMA` plus `chunk_index`
    identifier_columns: set[str]  # the columns that are numeric identifiers in every chunk
    has_frequency_weights: bool  # all weights are integers, and so count as repeated rows
    unlabeled_count: int

    @property
    def is_complete(self) -> bool:
        """Whether every row of the data was drawn."""
        return all(
            len(sample.row_indices) == sample.chunk_row_count and sample.weight_factors.all()
            for sample in self.chunk_samples
        )


@dataclass(frozen=True)
class StratifiedSampler:
    """The map function of the first pass."""

    options: LabeledReadOptions
    categorical: Sequence[str]
    exclude: Sequence[str]
    total_row_count: int  # of all chunks
    chunk_count: int
    sample_rows: int

    def __call__(self, indexed_chunk: tuple[int, FileChunk]) -> SampleResult:
        chunk_index, chunk = indexed_chunk
        table = chunk.read_table(self.options.to_read_options(self.categorical))
        target = table.require_column(self.options.target)
        weights = read_weights(table, self.options.weight_column)
        weight_factors = self._draw_sample(chunk_index, table, target, weights)

        # Rows of weight 0 must not affect schema inference.
        weighted_indices = np.flatnonzero(weights > 0) if weights.any() else np.arange(1)
        ignored_names = {*table.non_feature_columns, *map(table.find_column, self.exclude)}
        columns = {
            name: table.get_scalar_column(name)
            for name in table.columns
            if name == target or name not in ignored_names
        }
        if not weights.all():
            columns = {name: column.gather(weighted_indices) for name, column in columns.items()}
        categorical_names = list(map(table.require_column, self.categorical))
        column_stats, identifier_columns = find_representative_rows(
            columns, target, categorical_names, table.source.name, table.is_typed_column
        )
        column_stats = column_stats.with_columns(
            row_index=weighted_indices[column_stats["row_index"].to_numpy()],
            chunk_index=pl.lit(chunk_index),
        )

        representative_indices = column_stats["row_index"].to_numpy()
        row_indices = np.union1d(np.flatnonzero(weight_factors), representative_indices)
        sample = ChunkSample(
            chunk_index=chunk_index,
            line_source=chunk.get_line_source(),
            chunk_row_count=table.row_count,
            table_metadata=replace(table, columns={}, get_line_number=int),
            columns=_gather_rows(table, row_indices),
            row_indices=row_indices,
            weight_factors=weight_factors[row_indices],
        )
        is_unlabeled = find_missing_classes(
            table.columns[target], is_typed=table.is_typed_column(target)
        )
        return SampleResult(
            [sample],
            column_stats,
            identifier_columns,
            is_all_integral(weights),
            int(is_unlabeled.sum()),
        )

    def _draw_sample(
        self, chunk_index: int, table: RawTable, target: str, weights: Float64Array
    ) -> Float64Array:
        """Return each row's weight factor, which is 0 if the row is not drawn.

        Rare classes are sampled at a higher rate than the others, and the factors correct for that.
        """
        max_rows = min(self.sample_rows, _MAX_SAMPLE_CELLS // len(table.columns))
        fraction = max_rows / max(1, self.total_row_count)
        if fraction >= 1:
            return np.ones(table.row_count)
        classes = factorize_column(table.get_scalar_column(target), target)
        strata = (classes.indices + 1) % _MAX_STRATA
        rng = np.random.default_rng(chunk_index)
        order = rng.permutation(np.flatnonzero(weights > 0))
        shuffled_strata = strata[order]
        stratum_sizes = np.bincount(shuffled_strata, minlength=strata.max() + 1)
        min_class_rows = min(_MIN_ROWS_PER_CLASS, self.sample_rows // (4 * len(stratum_sizes)))
        min_sample_size = max(min_class_rows // self.chunk_count, _MIN_CLASS_ROWS_PER_CHUNK)
        sample_sizes = np.maximum(np.rint(stratum_sizes * fraction), min_sample_size)
        drawn_indices = order[rank_within_class(shuffled_strata) < sample_sizes[shuffled_strata]]

        drawn_strata = strata[drawn_indices]
        total_weights = np.bincount(strata, weights)[drawn_strata]
        drawn_weights = np.bincount(drawn_strata, weights[drawn_indices])[drawn_strata]
        weight_factors = np.zeros(table.row_count)
        weight_factors[drawn_indices] = fraction * total_weights / drawn_weights
        return weight_factors


class _SampledFile(NamedTuple):
    """Presents the chunk samples of one file as a single table source."""

    chunk_samples: list[ChunkSample]

    def read_table(self, options: ReadOptions) -> RawTable:
        def get_line_number(row_index: int) -> int:
            for sample in self.chunk_samples:
                if row_index < len(sample.row_indices):
                    break
                row_index -= len(sample.row_indices)
            return sample.get_line_number(row_index, options)

        tables = [sample.to_table() for sample in self.chunk_samples]
        first_table = tables[0]
        for table in tables[1:]:  # an NDJSON chunk may lack keys, or spell them differently
            new_names = [name for name in table.columns if not first_table.find_column(name)]
            first_table = add_null_columns(first_table, new_names)
        names = list(first_table.columns)
        tables = [_align_columns(table, names) for table in tables]
        return replace(
            first_table,
            source=first_table.source._replace(line_offset=0),
            columns={name: concatenate_table_column(tables, name) for name in names},
            get_line_number=get_line_number,
            non_feature_columns=list(
                {name for table in tables for name in table.non_feature_columns}
            ),
        )


def merge_sample_results(results: list[SampleResult]) -> SampleResult:
    """Merge `results`, and drop the representative rows that have become redundant."""
    column_stats = prune_column_stats(pl.concat([result.column_stats for result in results]))
    indices_by_chunk = dict(column_stats.group_by("chunk_index").agg("row_index").iter_rows())
    chunk_samples = []
    for result in results:
        for sample in result.chunk_samples:
            representative_indices = indices_by_chunk.get(sample.chunk_index, [])
            is_representative = np.isin(sample.row_indices, representative_indices)
            keep_mask = (sample.weight_factors > 0) | is_representative
            if not keep_mask.any():
                keep_mask[0] = True  # so that the columns of every file are validated
            chunk_samples.append(
                sample if keep_mask.all() else sample.select_rows(np.flatnonzero(keep_mask))
            )
    identifier_columns = set.intersection(*(result.identifier_columns for result in results))
    has_frequency_weights = all(result.has_frequency_weights for result in results)
    unlabeled_count = sum(result.unlabeled_count for result in results)
    return SampleResult(
        chunk_samples, column_stats, identifier_columns, has_frequency_weights, unlabeled_count
    )


def build_sample_table(
    result: SampleResult,
    options: LabeledReadOptions,
    categorical: Sequence[str],
    exclude: Sequence[str],
) -> TrainingData:
    """Parse the sample with `read_training_data`. Representative rows get a negligible weight."""
    samples_by_file = groupby(
        result.chunk_samples, lambda sample: sample.table_metadata.source.name
    )
    files = [_SampledFile(list(samples)) for _, samples in samples_by_file]
    target, has_header, worksheet, weight_column, *_ = options
    data = read_training_data(
        files, target, has_header, categorical, worksheet, weight_column, exclude
    )
    factors = np.concatenate([sample.weight_factors for sample in result.chunk_samples])
    factors = factors[data.row_indices]
    weights = data.weights * np.where(factors > 0, factors, _REPRESENTATIVE_ROW_WEIGHT)
    weights = np.where(data.weights > 0, weights.clip(MIN_WEIGHT, MAX_WEIGHT), 0.0)
    return data._replace(weights=weights, unlabeled_count=result.unlabeled_count)


def find_representative_rows(
    columns: dict[str, pl.Series],
    target: str,
    categorical_names: Collection[str],
    file_name: str,
    is_typed_column: Callable[[str], bool],
) -> tuple[pl.DataFrame, set[str]]:
    """Return the column statistics of a chunk, and the names of its numeric identifier columns."""
    records = []
    identifier_columns = set()
    for name, column in columns.items():
        stats: list[_ColumnStat] = []
        if column.has_nulls():
            stats.append((" missing", None, int(column.is_null().arg_true()[0])))
        category_cells = column
        if column.dtype.is_numeric() or (column.dtype == pl.String and not is_typed_column(name)):
            (values,), (formats,) = parse_numbers([column], len(column))
            stats += _find_extreme_values(values)
            if formats.any():
                for number_format in np.flatnonzero(np.bincount(formats)).tolist():
                    row_index = int((formats == number_format).argmax())
                    stats.append((f" {number_format} {file_name}", None, row_index))
            is_categorical = (
                name == target
                or name in categorical_names
                or _can_be_categorical(column, (formats == NumberFormat.INVALID).any())
                or _is_repeated_code(name, values[~np.isnan(values)])
            )
            if not is_categorical:
                is_number = ~np.isnan(values)
                if is_number.all():
                    category_cells = column.clear()
                    if is_numeric_identifier(name, values):
                        identifier_columns.add(name)
                else:  # only the missing-value tokens remain
                    category_cells = column.set(pl.Series(is_number), None)
        stats += _find_distinct_values(category_cells, name in categorical_names)
        records += [(name, *stat) for stat in stats]
    return pl.DataFrame(records, _COLUMN_STATS_SCHEMA, orient="row"), identifier_columns


def prune_column_stats(column_stats: pl.DataFrame) -> pl.DataFrame:
    """Drop duplicate statistics, and numbers that are not extreme among all the chunks."""
    number = pl.col("number")
    is_extreme = (number.rank("dense") <= 2) | (number == number.max())
    pruned = column_stats.filter(number.is_null() | is_extreme.over("column"))
    return pruned.unique(["column", "text", "number"], keep="first", maintain_order=True)


def _can_be_categorical(column: pl.Series, has_invalid_numbers: bool | np.bool_) -> bool:
    prefix = column.head(_PRECHECK_ROW_COUNT)
    has_leading_zeros = prefix.dtype == pl.String and prefix.str.contains(PADDED_CODE_PATTERN).any()
    has_low_cardinality = (
        prefix.n_unique() <= _MAX_CATEGORICAL_VALUES
        and column.n_unique() <= _MAX_CATEGORICAL_VALUES
    )
    return bool(has_invalid_numbers or has_leading_zeros or has_low_cardinality)


def _is_repeated_code(name: str, values: Float64Array) -> bool:
    return is_numeric_code(name, values) and not is_numeric_identifier(name, values)


def _find_extreme_values(values: Float64Array) -> Iterator[_ColumnStat]:
    """Yield the minimum, the second lowest value and the maximum.

    The second lowest value shows whether the column has more than two distinct values.
    """
    minimum = np.fmin.reduce(values)
    second_lowest = np.fmin.reduce(np.where(values > minimum, values, np.nan))
    for value in (minimum, second_lowest, np.fmax.reduce(values)):
        if not np.isnan(value):
            yield None, float(value), int((values == value).argmax())


def _find_distinct_values(column: pl.Series, keep_all: bool) -> list[_ColumnStat]:
    """Return the distinct values; of a large identifier column only a few, unless `keep_all`."""
    if column.dtype == pl.Object:  # `repr` distinguishes 1 from "1"
        column = pl.Series([None if cell is None else repr(cell) for cell in column.to_list()])
    texts = cast_to_text(column)
    row_indices = texts.arg_unique()
    if (
        not keep_all
        and len(row_indices) > _IDENTIFIER_CHECK_THRESHOLD
        and is_text_identifier(len(row_indices), texts.count())
    ):
        row_indices = row_indices.head(_MAX_CATEGORICAL_VALUES)
    return [
        (text, None, row_index)
        for text, row_index in zip(texts[row_indices], row_indices, strict=True)
        if text
    ]


def _gather_rows(table: RawTable, row_indices: Int64Array) -> dict[str, Any]:
    """Return the cells at `row_indices`, in the form of `ChunkSample.columns`."""

    def gather_cells(column: pl.Series) -> Any:
        cells = column.gather(row_indices)
        if cells.dtype == pl.String:
            # Copy the strings, which would otherwise keep the chunk's whole buffer in memory.
            return (cells + "").alias(column.name)
        return cells.to_list() if cells.dtype == pl.Object else cells

    return {name: gather_cells(column) for name, column in table.columns.items()}


def _align_columns(table: RawTable, names: list[str]) -> RawTable:
    """Return `table` with exactly the columns `names`; those that it lacks are null."""
    table = add_null_columns(table, [name for name in names if not table.find_column(name)])
    return replace(
        table, columns={name: table.columns[table.find_column(name) or ""] for name in names}
    )
