"""Parallel prediction and evaluation of data in chunks."""

import io
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import IO, Any

from ruleengine.core.model import Model
from ruleengine.io.chunking import DEFAULT_CHUNK_BYTES
from ruleengine.io.chunks import FileChunk
from ruleengine.io.prediction_data import add_model_columns, read_evaluation_rows, write_predictions
from ruleengine.io.table import ReadOptions, TableSource
from ruleengine.mapreduce.executors import Executor
from ruleengine.mapreduce.partitioning import LabeledReadOptions, split_into_chunks
from ruleengine.mapreduce.scheduler import open_executor
from ruleengine.model_selection.breakdown import DetailedEvaluation, score_summaries
from ruleengine.model_selection.evaluation import resolve_class_weights
from ruleengine.model_selection.summaries import (
    NO_BREAKDOWN,
    Breakdown,
    ChunkSummary,
    EvaluationChunk,
    summarize_chunk,
)
from ruleengine.policy.evaluator import PolicyEvaluator
from ruleengine.preprocessing.containers import is_dask_frame
from ruleengine.preprocessing.dataset import ClassWeights


def _predict_chunk(
    model: Model, options: dict[str, Any], indexed_chunk: tuple[int, FileChunk]
) -> tuple[bytes, Counter[str]]:
    chunk_index, chunk = indexed_chunk
    buffer = io.BytesIO()
    imputed_counts = write_predictions(
        model, chunk, buffer, include_header=chunk_index == 0, **options
    )
    return buffer.getvalue(), imputed_counts


def predict_in_chunks(
    model: Model,
    data: Any,
    output: IO[bytes],
    scheduler: Any = None,
    chunk_bytes: int = DEFAULT_CHUNK_BYTES,
    **options: Any,
) -> Counter[str]:
    """Run `write_predictions` with `options` on each chunk, and write the results in row order.

    Return the number of imputed values of each feature.
    """
    imputed_counts = Counter[str]()
    read_options = ReadOptions(options["identifiers"], options["has_header"], options["worksheet"])
    read_options = add_model_columns(read_options, model.manifest, is_labeled=False)
    predict_chunk = partial(_predict_chunk, model, options)
    with open_executor(scheduler) as executor:
        chunk_infos = split_into_chunks(data, read_options, executor, chunk_bytes)
        chunks = (info.chunk for info in chunk_infos)
        for csv_bytes, chunk_counts in executor.map_ordered(predict_chunk, enumerate(chunks)):
            output.write(csv_bytes)
            imputed_counts.update(chunk_counts)
    return imputed_counts


def iter_labeled_chunks(
    model: Model, data: Any, options: LabeledReadOptions, executor: Executor
) -> Iterable[FileChunk]:
    read_options = options.to_read_options(model.manifest.required_names)
    chunk_infos = split_into_chunks(data, read_options, executor, options.chunk_bytes)
    return (info.chunk for info in chunk_infos)


def _summarize_source(
    model: Model,
    options: LabeledReadOptions,
    breakdown: Breakdown,
    is_binned: bool,
    source: TableSource,
) -> ChunkSummary:
    """Summarize a whole file or a chunk. With `is_binned`, the result's size is bounded."""
    manifest = model.manifest
    evaluator = PolicyEvaluator(breakdown.policy, manifest) if breakdown.policy else None
    chunk = read_evaluation_rows(
        source,
        manifest,
        options.target,
        options.has_header,
        options.worksheet,
        options.weight_column,
        evaluator.fields if evaluator else (),
        breakdown.group_column,
    )
    return summarize_chunk(model, EvaluationChunk(*chunk), evaluator, manifest.classes, is_binned)


def evaluate_files(
    model: Model,
    sources: Sequence[TableSource],
    options: LabeledReadOptions,
    class_weight: ClassWeights,
    breakdown: Breakdown,
) -> DetailedEvaluation:
    """Score `model` on labeled files, each of which fits in memory."""
    summaries = [_summarize_source(model, options, breakdown, False, source) for source in sources]
    resolve_weights = partial(resolve_class_weights, model.manifest, class_weight)
    return score_summaries(summaries, breakdown, resolve_weights)


def evaluate_in_chunks(
    model: Model,
    data: Any,
    options: LabeledReadOptions,
    scheduler: Any = None,
    class_weight: ClassWeights = None,
    breakdown: Breakdown = NO_BREAKDOWN,
) -> DetailedEvaluation:
    """Score `model` on labeled `data`. Only each chunk's summary is kept in memory."""
    summarize = partial(_summarize_source, model, options, breakdown, True)
    with open_executor(scheduler, is_dask_frame(data)) as executor:
        chunks = iter_labeled_chunks(model, data, options, executor)
        summaries = list(executor.map_ordered(summarize, chunks))
    resolve_weights = partial(resolve_class_weights, model.manifest, class_weight)
    return score_summaries(summaries, breakdown, resolve_weights)
