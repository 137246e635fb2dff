"""Compares two models on a frame or on data files, which each model reads by its own schema."""

from collections.abc import Iterable, Sequence
from typing import Any

from ruleengine.comparison.records import PairedChunk
from ruleengine.comparison.result import DEFAULT_CONFIDENCE, Comparison, compare_chunks
from ruleengine.core.model import Model
from ruleengine.estimators.models import ModelSource, resolve_model
from ruleengine.io.prediction_data import read_evaluation_rows
from ruleengine.io.table import RawTable, ReadOptions, TableSource
from ruleengine.mapreduce.partitioning import LabeledReadOptions
from ruleengine.preprocessing.columns import as_column, factorize_column, merge_spellings
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.dataset import validate_sample_weight
from ruleengine.preprocessing.frames import encode_frame
from ruleengine.preprocessing.schema_inference import validate_target
from ruleengine.utils.errors import InputError


def compare(
    a: ModelSource,
    b: ModelSource,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    by: Any = None,
    confidence: float = DEFAULT_CONFIDENCE,
) -> Comparison:
    """Compare the model `b` with `a` on labeled rows that neither has learned.

    Parameters
    ----------
    a, b : fitted estimator or path
    X : array-like or data frame of shape (n_samples, n_features)
        It has the inputs of both models.
    y : array-like of shape (n_samples,)
        The classes. A row without one is skipped.
    sample_weight : array-like of shape (n_samples,), default=None
        Row weights, which affect only `relative_cost`.
    by : array-like of shape (n_samples,), default=None
        Each row's group, to compare the models in each group too.
    confidence : float, default=0.95
        The level of the intervals.
    """
    models = [resolve_model(a), resolve_model(b)]
    frame = as_frame(X, list_required_inputs(models))
    classes = factorize_column(validate_target(y, frame.row_count), "y")
    weights = validate_sample_weight(sample_weight, frame.row_count)
    groups = None
    if by is not None:
        if isinstance(by, str) or len(by) != frame.row_count:
            raise InputError(f"by must have a value for each of the {frame.row_count:,} rows", "by")
        groups = merge_spellings(factorize_column(as_column(by), "by"))
    labeled_rows = [(encode_frame(frame, model.manifest), classes, weights) for model in models]
    return compare_chunks(models, [PairedChunk(labeled_rows, groups)], confidence)


def list_required_inputs(models: Sequence[Model]) -> list[str]:
    return list(dict.fromkeys(name for model in models for name in model.manifest.required_names))


class _SharedSource:
    """Reads a table once for both models, which halves the time and is all that a pipe allows."""

    def __init__(self, source: TableSource, input_names: Sequence[str]) -> None:
        self._source = source
        self._input_names = input_names
        self._table: RawTable | None = None

    def read_table(self, options: ReadOptions) -> RawTable:
        if self._table is None:
            columns = list(dict.fromkeys([*options.columns, *self._input_names]))
            self._table = self._source.read_table(options._replace(columns=columns))
        return self._table


def compare_files(
    models: Sequence[Model],
    sources: Iterable[TableSource],
    options: LabeledReadOptions,
    group_column: str | None,
    confidence: float,
) -> Comparison:
    """Each of `sources` is a file or a chunk that fits in memory."""

    def read_source(source: TableSource) -> PairedChunk:
        shared_source = _SharedSource(source, list_required_inputs(models))
        labeled_rows, _, groups = zip(
            *(
                read_evaluation_rows(
                    shared_source,
                    model.manifest,
                    options.target,
                    options.has_header,
                    options.worksheet,
                    options.weight_column,
                    group_column=group_column,
                )
                for model in models
            ),
            strict=True,
        )
        return PairedChunk(labeled_rows, groups[0])

    return compare_chunks(models, map(read_source, sources), confidence)
