"""Explains an additive model's predictions: the baseline, the reasons and the strongest rule.

A kernel writes each explanation as JSON, which Python callers get decoded.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from msgspec.json import encode

from ruleengine.additive.entries import format_rule_ids
from ruleengine.additive.kernels import explanation_tokens as tokens
from ruleengine.additive.kernels.explain import (
    AdditiveExplainArgs,
    explain_predictions,
    pack_explain_args,
)
from ruleengine.additive.kernels.layout import SUPPORT
from ruleengine.additive.layout import list_axes
from ruleengine.additive.settings import MAX_AXES
from ruleengine.additive.state import AdditiveState
from ruleengine.additive.text import ConditionFormatter
from ruleengine.core.features import MIN_PUBLIC_EXAMPLES
from ruleengine.core.imputation import Imputer
from ruleengine.core.json_writer import TokenEncoder, TokenKernel, escape_text
from ruleengine.core.model import ExplanationEncoder
from ruleengine.core.predictions import PREDICTION_DTYPE, PredictionBatch
from ruleengine.jit.compile import bind_kernel
from ruleengine.rules.text import CONJUNCTION, encode_consequent, encode_rule_prefix
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array, as_readonly

_BLOCK_ROWS = 64
_KEY_HEX_DIGITS = 16


class _TokenFormatter:
    """Its texts do not depend on the entries' values, so updates keep the cached ones valid."""

    def __init__(self, state: AdditiveState) -> None:
        self._manifest, self._tables = state.manifest, state.settings.tables
        self._conditions = ConditionFormatter(state.manifest.features)
        table_axes = (axis for table in self._tables for axis in table.axes)
        self._axes = list(list_axes(len(state.manifest.features), table_axes))

    def format_token(self, kind: int, value: int) -> bytes:
        if kind >= tokens.FIRST_CONDITION_KIND:
            axis_index, has_conjunction = divmod(kind - tokens.FIRST_CONDITION_KIND, 2)
            text = self._conditions.format_example_condition(self._axes[axis_index], value)
            return escape_text(CONJUNCTION * has_conjunction + text)
        match kind:
            case tokens.RULE_ID_KIND:
                (rule_id,) = format_rule_ids(np.array([[value, 0]]))
                return b'{"rule":{"id":"' + rule_id[:-_KEY_HEX_DIGITS].encode()
            case tokens.RULE_TEXT_KIND:
                return encode_rule_prefix(has_conditions=bool(value))
            case tokens.CONSEQUENT_KIND:
                return encode_consequent(self._manifest.classes[value])
        names = [
            self._manifest.source_names[index] for index in self._tables[value].feature_indices
        ]
        return b'","features":%b,"contribution":' % encode(names)


class AdditiveExplainer:
    """Thread-safe."""

    def __init__(self, state: AdditiveState, imputer: Imputer) -> None:
        self._state = state
        self._imputer = imputer
        self._encoder = TokenEncoder(
            list(tokens.LITERALS.values()),
            _TokenFormatter(state).format_token,
            partial(_bind_token_kernel, state),
            _count_row_tokens(len(state.settings.tables)),
        )

    def _encode_chunk(self, arrays: Sequence[AnyArray], redact: bool, reason_count: int) -> bytes:
        min_support = MIN_PUBLIC_EXAMPLES if redact else 0
        return self._encoder.encode_chunk(*arrays, reason_count, min_support)

    def encode_explanations(
        self, rows: Float64Array, batch: PredictionBatch, redact: bool, reason_count: int
    ) -> bytes:
        rows = rows.astype(np.float64, copy=False)
        arrays = _list_kernel_arrays(self._imputer.transform_rows(rows), rows, batch)
        max_reasons = min(reason_count, len(self._state.settings.tables))
        return b"".join(
            self._encode_chunk([array[chunk] for array in arrays], redact, reason_count)
            for chunk in self._encoder.iter_chunks(len(rows), _count_row_tokens(max_reasons))
        )

    def bind_buffers(self, row: Float64Array, batch: PredictionBatch) -> ExplanationEncoder:
        assert len(row) == 1  # the kernel checks no bounds
        substituted_row, substitute_values = self._imputer.bind_substitution(row)
        arrays = _list_kernel_arrays(substituted_row, row, batch)

        def encode_buffers(redact: bool, reason_count: int) -> bytes:
            substitute_values()
            return self._encode_chunk(arrays, redact, reason_count)

        return encode_buffers


def _bind_token_kernel(
    state: AdditiveState, token_buffer: Int64Array, _: Sequence[object]
) -> TokenKernel:
    """Bind to read-only arrays, so that one signature serves all callers."""
    layout = state.layout
    args = AdditiveExplainArgs(
        axis_layout=layout.axes,
        table_layout=layout.tables,
        contributions=state.contributions.ravel(),
        supports=state.values[:, SUPPORT],
        is_binary=state.is_binary,
        memberships=layout.allocate_memberships(_BLOCK_ROWS),
        firing=layout.allocate_firing_rules(),
        class_scores=np.empty(state.contributions.shape[1]),
        offsets=np.empty(_BLOCK_ROWS, np.uint32),
        signs=np.empty(_BLOCK_ROWS),
        classes=np.empty((_BLOCK_ROWS, 2), np.int64),
        table_scores=np.empty((_BLOCK_ROWS, len(layout.shapes))),
        rule_tables=np.empty(_BLOCK_ROWS, np.int64),
        rule_scores=np.empty(_BLOCK_ROWS),
        line_entries=np.empty(1 << MAX_AXES, np.int64),
        selected_tables=np.empty(len(layout.shapes), np.int64),
        tokens=token_buffer,
    )
    rows, predictions = as_readonly(np.empty((1, 1))), as_readonly(np.empty(1, PREDICTION_DTYPE))
    packed_args = pack_explain_args(args)
    return bind_kernel(explain_predictions, packed_args, rows, rows, predictions, rows, 0, 0)


def _list_kernel_arrays(
    rows: AnyArray, original_rows: AnyArray, batch: PredictionBatch
) -> list[AnyArray]:
    """Copy only an array that is not contiguous, as a bound kernel does not check layouts."""
    probabilities = batch.probabilities if len(batch.probabilities) else np.empty((len(rows), 0))
    return list(map(np.ascontiguousarray, (rows, original_rows, batch.predictions, probabilities)))


def _count_row_tokens(reason_count: int) -> int:
    return tokens.MAX_FIXED_TOKENS + tokens.MAX_REASON_TOKENS * reason_count
