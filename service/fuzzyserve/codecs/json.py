"""Decodes JSON examples for one manifest.

A kernel decodes the common shapes. The reference decoder, which uses msgspec, handles the rest:
it defines which examples are valid, and produces every error message.
"""

from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from fuzzyserve.codecs.decoder_tables import TokenTable
from fuzzyserve.codecs.deferred import convert_lines, find_deferred_inputs, try_convert_row
from fuzzyserve.codecs.kernels import decode
from fuzzyserve.codecs.kernels.decode import (
    LINE_BLANK,
    LINE_PARSED,
    LINE_UNPARSED,
    SPAN_COLUMN_COUNT,
    SPAN_END,
    SPAN_START,
    SPAN_STATE,
    SPAN_WEIGHT,
)
from fuzzyserve.codecs.kernels.tokenize import PADDING
from fuzzyserve.codecs.policy_fields import FieldDecoder
from ruleengine.core.features import (
    convert_typed_input,
)
from ruleengine.core.manifest import Manifest
from ruleengine.jit.compile import bind_kernel
from ruleengine.policy.fields import PolicyField, encode_fields
from ruleengine.preprocessing.columns import (
    BIT_CHARACTERS,
    is_bit_string,
    require_bit_values,
)
from ruleengine.utils.errors import InputError, format_value, release_frames
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array

_EXAMPLE_FORMAT_MESSAGE = (
    'an example must look like {"features": {"name": value, ...}} or {"features": [value, ...]}'
    ', or for binary inputs {"features": "0110"}'
)
_NESTING_DEPTH_MESSAGE = "the JSON is nested too deeply"
_MULTIPLE_EXAMPLES_HINT = (
    "; several examples go to /classify/batch, each ending in a line feed (curl -d drops them)"
)


class DecodedLines:
    """A row and a span of `text` for each line. The span of a `LINE_PARSED` line is its id."""

    def __init__(
        self, text: bytes, rows: Float64Array, spans: Int64Array, field_values: Float64Array
    ) -> None:
        self.rows = rows
        self.field_values = field_values  # (line_count, field_count); what a policy reads
        self.spans = spans
        self.errors: dict[int, InputError] = {}  # by line index
        self._chunks = [text]
        self._byte_count = len(text)

    def set_span(self, line_index: int, state: int, content: bytes) -> None:
        """Append `content` to `text`, and make it the span of a line, with the given `state`."""
        end = self._byte_count + len(content)
        self.spans[line_index, :SPAN_WEIGHT] = state, self._byte_count, end
        self._chunks.append(content)
        self._byte_count = end

    def get_identifiers(self, line_mask: BoolArray) -> dict[int, bytes]:
        """Return the JSON id of each line in `line_mask`, by line index."""
        text = self.text
        line_indices = np.flatnonzero(line_mask).tolist()
        spans = zip(line_indices, self.spans[line_mask, :SPAN_WEIGHT].tolist(), strict=True)
        return {line_index: text[start:end] for line_index, (_, start, end) in spans}

    @property
    def text(self) -> bytes:
        return b"".join(self._chunks)


class ExampleDecoder:
    """Decodes examples with the kernel, and falls back to the reference decoder.

    The kernel records each line's id, or with `is_labeled` its class and weight.
    """

    def __init__(self, manifest: Manifest, *, is_labeled: bool = False) -> None:
        self._manifest = manifest
        self._token_table = TokenTable(manifest, is_labeled)
        self._deferred_inputs = find_deferred_inputs(manifest)
        self._empty_field_decoder = FieldDecoder(manifest, ())

    def prepare_update(self, manifest: Manifest) -> Callable[[], None]:
        """Return a function that switches to another version of the manifest.

        That function needs exclusive access, and invalidates the results of `bind_row_buffer`.
        """
        update_tokens = self._token_table.prepare_update(manifest)
        deferred_inputs = find_deferred_inputs(manifest)

        def apply_update() -> None:
            update_tokens()
            self._manifest, self._deferred_inputs = manifest, deferred_inputs

        return apply_update

    def bind_row_buffer(
        self,
        row_buffer: Float64Array,
        field_decoder: FieldDecoder | None = None,
        field_buffer: Float64Array | None = None,
    ) -> Callable[[bytes], bytes]:
        """Return a function that decodes one example into `row_buffer`, (1, feature_count).

        That function returns the example's id as JSON, or b"" if it has none. With `field_decoder`,
        it also fills `field_buffer`, (1, field_count).
        """
        field_decoder = field_decoder or self._empty_field_decoder
        field_buffer = np.empty((1, 0)) if field_buffer is None else field_buffer
        fields = field_decoder.fields
        locator = field_decoder.allocate_locator(1)
        spans = np.zeros((1, SPAN_COLUMN_COUNT), np.int64)
        span = spans[0].data
        args = decode.pack_decode_args(
            (self._token_table.tables, False, row_buffer, spans, locator)
        )
        run_kernel = bind_kernel(decode.decode_examples, args, b"")
        fill_field_buffer = field_decoder.bind_buffers(
            row_buffer, spans, locator.locations, field_buffer
        )

        def decode_into_buffer(text: bytes) -> bytes:
            padded_text = text + PADDING
            unparsed_count = run_kernel(padded_text)
            if not unparsed_count and try_convert_row(self._deferred_inputs, text, row_buffer):
                if fields:
                    fill_field_buffer(padded_text)
                return text[span[SPAN_START] : span[SPAN_END]]
            row_buffer[0], identifier, field_buffer[0] = decode_example_reference(
                self._manifest, text, fields
            )
            return identifier

        return decode_into_buffer

    def scan_lines(self, text: bytes, line_count: int) -> tuple[Float64Array, Int64Array]:
        """Without the reference decoder, return the row and span for each line of `text`."""
        locator = self._empty_field_decoder.allocate_locator(line_count)
        return self._scan_padded_lines(text + PADDING, locator)

    def _scan_padded_lines(
        self, padded_text: bytes, locator: decode.FieldLocator
    ) -> tuple[Float64Array, Int64Array]:
        line_count = len(locator.locations)
        rows = np.empty((line_count, len(self._manifest.features)))
        spans = np.empty((line_count, SPAN_COLUMN_COUNT), np.int64)
        args = decode.pack_decode_args((self._token_table.tables, True, rows, spans, locator))
        decode.decode_examples(args, padded_text)
        if self._deferred_inputs:
            convert_lines(self._deferred_inputs, padded_text[: -len(PADDING)], rows, spans)
        return rows, spans

    def decode_lines(
        self, text: bytes, line_count: int, field_decoder: FieldDecoder | None = None
    ) -> DecodedLines:
        """Decode each line of `text`. The row of a blank or invalid line is all NaN."""
        field_decoder = field_decoder or self._empty_field_decoder
        locator = field_decoder.allocate_locator(line_count)
        padded_text = text + PADDING
        rows, spans = self._scan_padded_lines(padded_text, locator)
        field_values, errors = field_decoder.encode_lines(
            padded_text, rows, spans, locator.locations
        )
        lines = DecodedLines(text, rows, spans, field_values)
        lines.errors = errors
        rows[list(errors)] = rows[spans[:, SPAN_STATE] != LINE_PARSED] = np.nan
        for line_index in np.flatnonzero(spans[:, SPAN_STATE] == LINE_UNPARSED).tolist():
            _, start, end = spans[line_index, :SPAN_WEIGHT].tolist()
            line = text[start:end]
            if not line.removeprefix(BOM_UTF8).strip():
                spans[line_index, SPAN_STATE] = LINE_BLANK
                continue
            try:
                rows[line_index], identifier, field_values[line_index] = decode_example_reference(
                    self._manifest, line, field_decoder.fields
                )
                lines.set_span(line_index, LINE_PARSED, identifier)
            except InputError as error:
                lines.errors[line_index] = release_frames(error)
        return lines


class DecodedExample(NamedTuple):
    row: list[float]
    identifier: bytes  # as JSON, or b"" if the example has none
    field_values: list[float]


def decode_example_reference(
    manifest: Manifest, text: bytes, fields: Sequence[PolicyField] = ()
) -> DecodedExample:
    example, _, row = decode_example(manifest, text, _MULTIPLE_EXAMPLES_HINT)
    field_values = encode_fields(fields, extract_named_inputs(manifest, example)) if fields else []
    try:
        identifier = msgspec.json.encode(example["id"]) if "id" in example else b""
    except RecursionError:
        raise InputError(_NESTING_DEPTH_MESSAGE) from None
    return DecodedExample(row, identifier, field_values)


def extract_named_inputs(manifest: Manifest, example: dict[str, Any]) -> dict[str, Any]:
    """Return the inputs of a valid example by name."""
    inputs = example["features"]
    if isinstance(inputs, dict):
        return inputs
    if isinstance(inputs, list):
        return dict(zip(manifest.input_names, inputs, strict=True))
    # Only a feature says which values its bits stand for, so the unused inputs are absent.
    return dict(zip(manifest.source_names, extract_feature_values(manifest, example), strict=True))


def decode_example(
    manifest: Manifest, text: bytes, trailing_data_hint: str
) -> tuple[dict[str, Any], list[Any], list[float]]:
    """Return the JSON object, its converted value for each feature, and the encoded row."""
    example = decode_json(text, "the example", trailing_data_hint)
    inputs = zip(manifest.features, extract_feature_values(manifest, example), strict=True)
    values = [convert_typed_input(feature, value) for feature, value in inputs]
    pairs = zip(manifest.features, values, strict=True)
    return example, values, [feature.encode_value(value) for feature, value in pairs]


def decode_json(text: bytes, description: str, trailing_data_hint: str = "") -> Any:
    """Decode one JSON document, to which error messages refer as `description`."""
    try:
        return msgspec.json.decode(text.removeprefix(BOM_UTF8))
    except RecursionError:
        raise InputError(_NESTING_DEPTH_MESSAGE) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        hint = trailing_data_hint if "trailing characters" in str(error) else ""
        raise InputError(f"{description} is not valid JSON: {error}{hint}") from None


def extract_feature_values(manifest: Manifest, example: object) -> list[Any]:
    """Return the example's input for each feature, without validating the values."""
    inputs = example.get("features") if isinstance(example, dict) else None
    if isinstance(inputs, dict):
        absent_names = [name for name in manifest.required_names if name not in inputs]
        if absent_names:
            suffix = f" (and {len(absent_names) - 1} more)" if len(absent_names) > 1 else ""
            raise InputError(
                f"feature {format_value(absent_names[0])}{suffix} is absent; "
                "send null if it is unknown",
                absent_names[0],
            )
        return [inputs[name] for name in manifest.source_names]
    if inputs and is_bit_string(inputs):
        characters = _select_positional_values(manifest, inputs)
        return [
            require_bit_values(feature)[BIT_CHARACTERS.index(character)]
            for feature, character in zip(manifest.features, characters, strict=True)
        ]
    if not isinstance(inputs, list):
        raise InputError(_EXAMPLE_FORMAT_MESSAGE, "features")
    return _select_positional_values(manifest, inputs)


def _select_positional_values(manifest: Manifest, inputs: Sequence[Any]) -> list[Any]:
    if len(inputs) != len(manifest.input_names):
        raise InputError(
            f"features has {len(inputs)} values, but the model takes {len(manifest.input_names)}",
            "features",
        )
    return [inputs[input_index] for input_index in manifest.input_indices]
