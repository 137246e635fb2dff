"""Encodes a rule base's explanations as JSON with a kernel, with no Python object for a row.

`RuleExplainer.explain_rows` is the reference, and handles the rows that the kernel skips: those
with no rule, a pinned rule or a number of extreme magnitude.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain

import numpy as np
from msgspec.json import encode

from ruleengine.core.features import MIN_PUBLIC_EXAMPLES
from ruleengine.core.json_writer import TokenEncoder, TokenKernel, escape_text
from ruleengine.core.model import ExplanationEncoder
from ruleengine.jit.compile import bind_kernel
from ruleengine.rules.competitors import Candidates
from ruleengine.rules.explanation import RuleExplainer, RuleSource
from ruleengine.rules.kernels import explanation_tokens as tokens
from ruleengine.rules.reasons import CompetingRules
from ruleengine.rules.text import CONJUNCTION, encode_consequent, encode_rule_prefix
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array, as_readonly


class RuleExplanationEncoder:
    """Thread-safe. Its cached texts depend only on the manifest, so updates keep them valid."""

    def __init__(self, explainer: RuleExplainer) -> None:
        self._explainer = explainer
        self._feature_count = len(explainer.manifest.features)
        self._encoder = TokenEncoder(
            list(tokens.LITERALS.values()),
            _TokenFormatter(explainer).format_token,
            partial(_bind_token_kernel, explainer),
            self._count_tokens(self._feature_count),
        )

    def _count_tokens(self, reason_count: int) -> int:
        """Return an upper bound for one row."""
        return (
            tokens.MAX_FIXED_TOKENS
            + tokens.MAX_FEATURE_TOKENS * self._feature_count
            + tokens.MAX_REASON_TOKENS * min(reason_count, self._feature_count)
        )

    @cached_property
    def _empty_competitors(self) -> CompetingRules:
        layout = self._explainer.layout
        codes = np.empty((0, layout.masks.shape[1]), np.int64)
        return CompetingRules(layout, Candidates(codes, np.empty(0), np.empty(0, np.int32)), 1)

    def _encode_chunk(
        self,
        source: RuleSource,
        predictions: AnyArray,
        rows: Float64Array,
        observed_rows: Float64Array,
        is_skipped: BoolArray,
        redact: bool,
        reason_count: int,
    ) -> bytes:
        """The arrays must be contiguous, and the tokens of all rows must fit the buffer."""
        rule_arrays, rule_indices, competitors = source
        return self._encoder.encode_chunk(
            (competitors or self._empty_competitors).kernel_args,
            *rule_arrays,
            rule_indices,
            predictions,
            rows,
            observed_rows,
            is_skipped,
            reason_count,
            MIN_PUBLIC_EXAMPLES if redact else 0,
        )

    def encode_lines(
        self,
        rows: Float64Array,
        predictions: AnyArray,
        source: RuleSource,
        redact: bool,
        reason_count: int,
    ) -> bytes:
        """Implement `Model.encode_explanations`."""
        model_rows = observed_rows = as_readonly(rows.astype(np.float64, copy=False))
        if substitution := self._explainer.imputer.compute_substitution(rows):
            model_rows = as_readonly(substitution.rows)
            observed_rows = as_readonly(substitution.get_observed_rows())
        predictions, is_skipped = np.ascontiguousarray(predictions), np.empty(len(rows), bool)
        text = b"".join(
            self._encode_chunk(
                source.select_rows(chunk),
                predictions[chunk],
                model_rows[chunk],
                observed_rows[chunk],
                is_skipped[chunk],
                redact,
                reason_count,
            )
            for chunk in self._encoder.iter_chunks(len(rows), self._count_tokens(reason_count))
        )
        if not is_skipped.any():
            return text
        explanations = self._explainer.explain_rows(
            rows[is_skipped],
            predictions[is_skipped],
            source.select_rows(is_skipped),
            redact,
            reason_count,
        )
        lines = [*(encode(explanation) + b"\n" for explanation in explanations), b""]
        parts = zip(text.split(tokens.PLACEHOLDER_TEXT), lines, strict=True)
        return b"".join(chain.from_iterable(parts))

    def bind_buffers(
        self, row: Float64Array, predictions: AnyArray, get_source: Callable[[int], RuleSource]
    ) -> ExplanationEncoder:
        """Implement `Model.bind_explanation`. `get_source` takes the reason count."""
        assert len(row) == 1  # the kernel checks no bounds
        substituted_row, substitute_values = self._explainer.imputer.bind_substitution(row)
        model_row, is_skipped = as_readonly(substituted_row), np.empty(1, bool)

        def encode_buffers(redact: bool, reason_count: int) -> bytes:
            source = get_source(reason_count)
            if substitute_values():  # the kernel then also needs the observed values
                return self.encode_lines(row, predictions, source, redact, reason_count)
            text = self._encode_chunk(
                source, predictions, model_row, model_row, is_skipped, redact, reason_count
            )
            if text != tokens.PLACEHOLDER_TEXT:
                return text
            explanations = self._explainer.explain_rows(
                row, predictions, source, redact, reason_count
            )
            return encode(explanations[0]) + b"\n"

        return encode_buffers


def _bind_token_kernel(
    explainer: RuleExplainer, token_buffer: Int64Array, args: Sequence[object]
) -> TokenKernel:
    kernel = tokens.write_explanation_tokens
    return partial(bind_kernel(kernel, explainer.kernel_args, token_buffer, *args), token_buffer)


class _TokenFormatter:
    """Separate from the encoder, so that a writer is in no reference cycle with its pool."""

    def __init__(self, explainer: RuleExplainer) -> None:
        self._explainer = explainer

    def format_token(self, kind: int, value: int) -> bytes:
        explainer = self._explainer
        feature_index, term = divmod(value, 1 << tokens.TERM_BITS)
        match kind:
            case tokens.BYTE_KIND:
                return b"%02x" % value
            case tokens.RULE_TEXT_KIND:
                return encode_rule_prefix(has_conditions=bool(value))
            case tokens.CONSEQUENT_KIND:
                return encode_consequent(explainer.manifest.classes[value])
            case tokens.NAME_KIND:
                return escape_text(explainer.manifest.features[value].name)
            case tokens.REASON_KIND:
                return _encode_reason(*explainer.reason_formatter.format_condition_key(value))
            case tokens.WITHHELD_REASON_KIND:
                return _encode_reason(
                    explainer.annotator.format_without_numbers(feature_index, term),
                    explainer.manifest.features[feature_index].input_name,
                )
        has_conjunction, variant = divmod(
            kind - tokens.FIRST_CONDITION_KIND, tokens.CONJUNCTION_FLAG
        )
        is_unmet, level = divmod(variant, tokens.UNMET_FLAG)
        text = explainer.formatter.format_condition(feature_index, term)
        if level != tokens.UNREDACTED:
            redacted_text = explainer.annotator.redact_condition(
                feature_index, term, is_met=not is_unmet, is_withheld=level == tokens.WITHHELD
            )
            text = redacted_text or text
        return escape_text(CONJUNCTION * has_conjunction + text)


def _encode_reason(text: str, input_name: str) -> bytes:
    return b'{"text":%b,"features":[%b],"contribution":' % (encode(text), encode(input_name))
