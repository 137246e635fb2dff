"""Classifies rows that were read from CSV, with the same responses as for NDJSON."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from msgspec.json import encode

from fuzzyserve.codecs.json import DecodedLines
from fuzzyserve.codecs.kernels.decode import (
    LINE_PARSED,
    SPAN_COLUMN_COUNT,
    SPAN_END,
    SPAN_START,
    SPAN_STATE,
)
from fuzzyserve.serving.multi_model import MultiModelPredictor
from fuzzyserve.serving.policy import PolicyRevision
from fuzzyserve.serving.predictor import ExplainOptions, Predictor, ResponseChunk
from fuzzyserve.serving.traffic_mirror import MirrorJob, score_examples

if TYPE_CHECKING:
    from ruleengine.io.csv_stream import CsvRowBatch

_BYTES_PER_CELL = 72  # a short string, a reference to it, and its encoded value


def predict_csv_rows(
    predictor: MultiModelPredictor, explain: ExplainOptions | None, batches: Sequence[CsvRowBatch]
) -> ResponseChunk:
    """`batches` has the same rows once for each model, encoded for that model."""
    pairs = zip(predictor.predictors, batches, strict=True)
    responses = [
        _predict_with_model(
            explain, model_predictor, predictor.policies[index], rows, include_ids=index == 0
        )
        for index, (model_predictor, rows) in enumerate(pairs)
    ]
    return predictor.merge_responses(responses)


def make_csv_mirror_job(rows: CsvRowBatch) -> MirrorJob:
    """The job converts `rows` to JSON, since they are encoded for only one of the versions."""

    @cache
    def encode_examples() -> list[bytes]:
        return [
            b"{}" if index in rows.errors else encode({"features": features})
            for index, features in enumerate(rows.get_example_features())
        ]

    row_count = len(rows.cells)
    size_bytes = _BYTES_PER_CELL * row_count * len(rows.cells[0])
    return MirrorJob(
        lambda predictor: score_examples(encode_examples(), predictor), row_count, size_bytes
    )


def _predict_with_model(
    explain: ExplainOptions | None,
    predictor: Predictor,
    policy: PolicyRevision,
    rows: CsvRowBatch,
    include_ids: bool,
) -> ResponseChunk:
    if not rows.line_numbers:
        return ResponseChunk(b"", 0, 0)
    identifiers = list(map(encode, rows.identifiers or []))
    spans = np.zeros((len(rows.line_numbers), SPAN_COLUMN_COUNT), np.int64)
    spans[:, SPAN_STATE] = LINE_PARSED
    if identifiers:
        spans[:, SPAN_END] = np.cumsum(list(map(len, identifiers)))
        spans[1:, SPAN_START] = spans[:-1, SPAN_END]
    lines = DecodedLines(b"".join(identifiers), rows.values, spans, rows.field_values)
    lines.errors = rows.errors
    return predictor.predict_decoded_lines(
        lines, rows.features, rows.line_numbers, explain, include_ids, policy
    )
