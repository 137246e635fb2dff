"""Decodes labeled NDJSON examples with the kernel, and falls back to the reference decoder."""

import re
from codecs import BOM_UTF8
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from fuzzyserve.codecs.json import ExampleDecoder, decode_example
from fuzzyserve.codecs.kernels.decode import (
    LINE_BLANK,
    LINE_PARSED,
    LINE_UNPARSED,
    SPAN_END,
    SPAN_START,
    SPAN_STATE,
    SPAN_WEIGHT,
)
from fuzzyserve.errors import LineError
from ruleengine.core.features import UNSEEN_CATEGORY, CategoricalFeature, is_numeric_feature
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import LabeledBatch
from ruleengine.core.scalars import MAX_MAGNITUDE, get_json_type
from ruleengine.preprocessing.category_eviction import UnusedCategoryFinder
from ruleengine.preprocessing.columns import Column, as_column
from ruleengine.preprocessing.dataset import WEIGHT_RANGE_DESCRIPTION, is_valid_weight
from ruleengine.preprocessing.schema_extension import SchemaChecker, encode_classes, encode_examples
from ruleengine.utils.errors import InputError, RowError, format_value
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

MAX_NEW_CLASSES = 20

# Real examples reach the body size limit first, but each blank line also allocates a row.
_MAX_CELLS = 1 << 25
_NEWLINE = ord("\n")
_DELIMITED_ROW_PATTERN = re.compile(rb"\s*+[^{\[,;\t]+[,;\t]")
_MISSING_NEWLINE_HINT = "; each example must end in a line feed (curl -d drops them)"


class LabeledExampleDecoder:
    def __init__(self, manifest: Manifest) -> None:
        self._decoder = ExampleDecoder(manifest, is_labeled=True)
        self._set_manifest(manifest)

    def _set_manifest(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._schema_checker = SchemaChecker(manifest)
        # By feature index, for the features whose rows hold category indices.
        self._categories = {
            feature_index: feature.categories
            for feature_index, feature in enumerate(manifest.features)
            if isinstance(feature, CategoricalFeature) and not is_numeric_feature(feature)
        }

    def update_manifest(self, manifest: Manifest) -> None:
        """Switch to another version of the manifest, at the cost of their difference."""
        if manifest is not self.manifest:
            self._decoder.prepare_update(manifest)()
            self._set_manifest(manifest)

    def decode_lines(
        self, text: bytes, manifest: Manifest, find_unused: UnusedCategoryFinder | None = None
    ) -> tuple[LabeledBatch, Int64Array]:
        """Return the examples encoded for `manifest`, and the byte offset of each in `text`.

        `manifest` is the decoder's manifest or an extension of it. Lines with weight 0 are
        validated and then dropped. Raise `LineError` for a line that cannot be learned.
        """
        newline_offsets = np.flatnonzero(np.frombuffer(text, np.uint8) == _NEWLINE)
        line_starts = np.append(0, newline_offsets + 1)
        max_lines = _MAX_CELLS // (len(manifest.features) + 10)
        if len(line_starts) > max_lines:
            message = f"this model takes at most {max_lines:,} lines in one request"
            raise LineError(max_lines + 1, message)

        rows, spans = self._decoder.scan_lines(text, len(line_starts))
        states = spans[:, SPAN_STATE]
        has_new_category = (rows[:, list(self._categories)] == UNSEEN_CATEGORY).any(axis=1)
        has_no_class = spans[:, SPAN_END] == 0
        states[(states == LINE_PARSED) & (has_new_category | has_no_class)] = LINE_UNPARSED
        line_indices = np.flatnonzero(states != LINE_BLANK)
        if len(line_indices) < len(line_starts):
            rows, spans = rows[line_indices], spans[line_indices]
        unparsed_indices = np.flatnonzero(spans[:, SPAN_STATE] == LINE_UNPARSED)
        classes = _decode_classes(text, spans)
        weights = spans[:, SPAN_WEIGHT].view(np.float64).copy()

        # Fast path: the kernel's rows are final if the manifest needs no extension.
        if (
            manifest is self.manifest
            and not len(unparsed_indices)
            and is_valid_weight(weights).all()
            and weights.all()
            and self._schema_checker.fits_schema(rows)
        ):
            with suppress(RowError):  # the general path raises it again, with a line number
                all_classes, class_indices = encode_classes(manifest.classes, as_column(classes))
                if len(all_classes) == len(manifest.classes):
                    examples = LabeledBatch(manifest, rows, class_indices, weights)
                    return examples, line_starts[line_indices]

        rows[unparsed_indices] = np.nan
        columns = self._convert_to_columns(rows)
        line_ends = np.append(newline_offsets, len(text))
        for row_index, line_index in zip(
            unparsed_indices.tolist(), line_indices[unparsed_indices].tolist(), strict=True
        ):
            line = text[line_starts[line_index] : line_ends[line_index]]
            try:
                values, classes[row_index], weights[row_index] = self._decode_line_reference(line)
            except InputError as error:
                raise LineError(line_index + 1, str(error), error.field) from None
            for column, value in zip(columns, values, strict=True):
                column[row_index] = value
        _check_weights(weights, line_indices)
        examples = _encode_lines(manifest, columns, as_column(classes), line_indices, find_unused)
        if not weights.all():  # encode again, so that lines with weight 0 do not extend the schema
            keep_mask = weights > 0
            line_indices = line_indices[keep_mask]
            columns = [column[keep_mask] for column in columns]
            examples = _encode_lines(
                manifest, columns, as_column(classes)[keep_mask], line_indices, find_unused
            )
        _check_new_classes(manifest, examples, line_indices)
        return examples._replace(weights=weights[weights > 0]), line_starts[line_indices]

    def _convert_to_columns(self, rows: Float64Array) -> list[AnyArray]:
        columns: list[AnyArray] = list(np.ascontiguousarray(rows.T))
        for feature_index, categories in self._categories.items():
            category_indices = np.nan_to_num(columns[feature_index], nan=-1).astype(np.int64)
            distinct_indices, inverse = np.unique(category_indices, return_inverse=True)
            values = [
                None if index < 0 else categories[index] for index in distinct_indices.tolist()
            ]
            columns[feature_index] = np.array(values, object)[inverse]
        return columns

    def _decode_line_reference(self, line: bytes) -> tuple[list[Any], object, float]:
        """Return the feature values, class and weight of one line."""
        if _DELIMITED_ROW_PATTERN.match(line):
            raise InputError('send {"features": ..., "class": ...} on each line, not a table')
        example, raw_values, row = decode_example(self.manifest, line, _MISSING_NEWLINE_HINT)
        values: list[Any] = row
        for feature_index in self._categories:  # a new category has no index yet
            values[feature_index] = raw_values[feature_index]
        class_value = example.get("class")
        if isinstance(class_value, list | dict):
            raise InputError(
                f"the class must be text, a number, true or false, not {format_value(class_value)}",
                "class",
            )
        weight = example.get("weight", 1.0)
        if get_json_type(weight) != get_json_type(0) or abs(weight) > MAX_MAGNITUDE:
            raise InputError(
                f"weight must be {WEIGHT_RANGE_DESCRIPTION}, not {format_value(weight)}", "weight"
            )
        return values, class_value, weight


def normalize_ndjson(body: bytes) -> bytes:
    """Return `body` as NDJSON. A single document that spans several lines is joined into one."""
    text = body.removeprefix(BOM_UTF8).rstrip()
    if not text:
        raise InputError('there is no example; send {"features": ..., "class": ...}')
    if b"\n" in text:
        with suppress(ValueError, RecursionError):
            msgspec.json.decode(text, type=msgspec.Raw)
            return text.replace(b"\n", b" ")
    return text


def _encode_lines(
    manifest: Manifest,
    columns: list[AnyArray],
    classes: Column,
    line_indices: Int64Array,
    find_unused: UnusedCategoryFinder | None,
) -> LabeledBatch:
    try:
        return encode_examples(manifest, columns, classes, find_unused=find_unused)
    except RowError as error:
        raise LineError(int(line_indices[error.row_index]) + 1, error.reason, error.field) from None


def _check_weights(weights: Float64Array, line_indices: Int64Array) -> None:
    is_valid = is_valid_weight(weights)
    if not is_valid.all():
        row_index = int(is_valid.argmin())
        message = f"weight must be {WEIGHT_RANGE_DESCRIPTION}, not {weights[row_index]:g}"
        raise LineError(int(line_indices[row_index]) + 1, message, "weight")


def _check_new_classes(
    manifest: Manifest, examples: LabeledBatch, line_indices: Int64Array
) -> None:
    """Reject more than `MAX_NEW_CLASSES` new classes for a trained model.

    They are almost always identifiers, and a class can never be removed.
    """
    class_count = len(manifest.classes)
    new_count = len(examples.manifest.classes) - class_count
    is_trained = class_count > 1 or bool(manifest.settings.get("parameters"))
    if is_trained and new_count > MAX_NEW_CLASSES:
        row_index = int((examples.class_indices >= class_count).argmax())
        new_class = examples.manifest.classes[examples.class_indices[row_index]]
        message = (
            f"the request would add {new_count:,} classes, such as {format_value(new_class)}; "
            f"the limit for one request is {MAX_NEW_CLASSES}. "
            "Check that 'class' does not hold identifiers"
        )
        raise LineError(int(line_indices[row_index]) + 1, message, "class")


def _decode_classes(text: bytes, spans: Int64Array) -> list[Any]:
    """Return the class of each line that the kernel has parsed, and `None` for the others."""
    states, starts, ends = spans.T[[SPAN_STATE, SPAN_START, SPAN_END]].tolist()
    tokens = [
        text[start:end] if state == LINE_PARSED else b"null"
        for state, start, end in zip(states, starts, ends, strict=True)
    ]
    return msgspec.json.decode(b"[%b]" % b",".join(tokens), type=list)
