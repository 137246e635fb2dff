"""Computes the report's statistics from a model's predictions on labeled data, chunk by chunk."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ruleengine.core.features import ContinuousFeature
from ruleengine.core.model import Model
from ruleengine.core.scalars import make_scalar_key
from ruleengine.io.chunks import FileChunk
from ruleengine.mapreduce.executors import ThreadExecutor
from ruleengine.mapreduce.partitioning import LabeledReadOptions
from ruleengine.mapreduce.prediction import iter_labeled_chunks
from ruleengine.model_selection.evaluation import (
    AggregatedPredictions,
    Evaluation,
    aggregate_predictions,
    evaluate_aggregates,
    select_labeled_rows,
)
from ruleengine.rules.model import RuleBase
from ruleengine.utils.typing import Float64Array, Int64Array

_HISTOGRAM_BIN_COUNT = 60


class ReportStatistics(NamedTuple):
    evaluation: Evaluation
    win_counts: Int64Array  # (rule_count,): the rows for which each rule fired and won
    correct_counts: Int64Array  # (rule_count,): those of them that have the rule's class
    histograms: dict[str, Int64Array]  # of each continuous feature, over `compute_plot_range`


class _ChunkStatistics(NamedTuple):
    aggregate: AggregatedPredictions
    winning_entries: Int64Array  # the winning rule of each covered row
    correct_entries: Int64Array  # the same, for the rows that it classified correctly
    histograms: dict[str, Int64Array]


def compute_plot_range(feature: ContinuousFeature) -> tuple[float, float]:
    """Return a nonempty interval around the feature's training range and its labels' peaks."""
    low = min(feature.low, feature.labels[0].peak)
    high = max(feature.high, feature.labels[-1].peak)
    margin = ((high - low) / 25 + max(abs(low), abs(high)) * 1e-9) or 1.0
    return low - margin, high + margin


def _compute_histograms(model: Model, rows: Float64Array) -> dict[str, Int64Array]:
    histograms = {}
    for feature, column in zip(model.manifest.features, rows.T, strict=True):
        if isinstance(feature, ContinuousFeature):
            histograms[feature.name], _ = np.histogram(
                column[~np.isnan(column)], _HISTOGRAM_BIN_COUNT, compute_plot_range(feature)
            )
    return histograms


def _compute_chunk_statistics(
    model: Model, read_options: LabeledReadOptions, chunk: FileChunk
) -> _ChunkStatistics:
    labeled_chunk = select_labeled_rows(read_options.read_chunk(chunk, model.manifest))
    rows, target_column, _ = labeled_chunk
    winning_entries = correct_entries = np.zeros(0, np.int64)
    if isinstance(model, RuleBase):
        predictions = model.classify_rows(rows).predictions
        entries, y_pred = predictions["entry_index"], predictions["class_index"]
        class_index_by_key = {
            make_scalar_key(value): class_index
            for class_index, value in enumerate(model.manifest.classes)
        }
        class_indices = [
            class_index_by_key.get(make_scalar_key(value), -1) for value in target_column.values
        ]
        y_true = np.array(class_indices)[target_column.indices]
        has_winner = predictions["covered"] & (entries >= 0) & (y_pred >= 0)
        winning_entries = entries[has_winner]
        correct_entries = entries[has_winner & (y_pred == y_true)]
    return _ChunkStatistics(
        aggregate_predictions(model, labeled_chunk),
        winning_entries,
        correct_entries,
        _compute_histograms(model, rows),
    )


def compute_report_statistics(
    model: Model, data: Any, read_options: LabeledReadOptions
) -> ReportStatistics:
    executor = ThreadExecutor()
    aggregates = []
    win_counts, correct_counts = np.zeros((2, model.get_size_stats().get("rules", 0)), np.int64)
    histograms: dict[str, Int64Array] = {}
    chunks = iter_labeled_chunks(model, data, read_options, executor)
    process_chunk = partial(_compute_chunk_statistics, model, read_options)
    for chunk_statistics in executor.map_ordered(process_chunk, chunks):
        aggregates.append(chunk_statistics.aggregate)
        np.add.at(win_counts, chunk_statistics.winning_entries, 1)
        np.add.at(correct_counts, chunk_statistics.correct_entries, 1)
        for name, bin_counts in chunk_statistics.histograms.items():
            histograms[name] = bin_counts + histograms.get(name, 0)
    evaluation = evaluate_aggregates(model.manifest, aggregates)
    return ReportStatistics(evaluation, win_counts, correct_counts, histograms)
