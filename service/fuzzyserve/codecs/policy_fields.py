"""Decodes the fields that a policy reads from JSON examples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import msgspec
import numpy as np

from fuzzyserve.codecs.decoder_tables import (
    UNESCAPED_ASCII_PATTERN,
    EncodedTokens,
    build_token_tables,
    encode_tokens,
)
from fuzzyserve.codecs.kernels import decode
from fuzzyserve.codecs.kernels import fields as kernels
from ruleengine.core.features import MAX_SMALL_CATEGORIES, CategoricalFeature
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import Scalar
from ruleengine.core.spelling import make_match_key, normalize_text
from ruleengine.jit.compile import bind_kernel
from ruleengine.policy.columns import encode_field_column
from ruleengine.policy.fields import CategoryField, NumberField, PolicyField
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import Float64Array, Int64Array


class FieldDecoder:
    """Immutable, and valid for every revision of `manifest`."""

    def __init__(self, manifest: Manifest, fields: Sequence[PolicyField]) -> None:
        self.fields = fields
        index_by_name = {field.name: index for index, field in enumerate(fields)}
        exact_tokens = {decode.FEATURE_NAME_CONTEXT: encode_tokens(index_by_name.items())}
        normalized_tokens = {}
        for index, field in enumerate(fields):
            if isinstance(field, CategoryField):
                exact_tokens[index] = _encode_values(field, [True, False, *field.values])
                normalized_tokens[index] = _encode_values(field, _iter_spellings(field))
        self._category_tables = _build_category_tables(manifest, fields)

        def get_field_indices(names: Sequence[str]) -> Int64Array:
            return np.array([index_by_name.get(name, decode.UNUSED) for name in names], np.int64)

        self.tables, _ = build_token_tables(
            exact_tokens,
            normalized_tokens,
            type_masks=np.array(list(map(_get_field_type, fields)), np.uint8),
            feature_indices=get_field_indices(manifest.input_names),
            required_count=len(fields),
            bit_values=np.empty((0, 2)),
        )
        self._field_by_feature = get_field_indices(manifest.source_names)

    def allocate_locator(self, line_count: int) -> decode.FieldLocator:
        locations = np.empty((line_count, len(self.fields)), np.int64)
        return decode.FieldLocator(self.tables, self._field_by_feature, locations)

    def bind_buffers(
        self, rows: Float64Array, spans: Int64Array, locations: Int64Array, values: Float64Array
    ) -> Callable[[bytes], None]:
        """Return a function that fills the one row of `values`, given a parsed, padded example."""
        args = kernels.pack_field_args(
            (self.tables, *self._category_tables, rows, spans, locations, values)
        )
        run_kernel = bind_kernel(kernels.encode_fields, args, b"")

        def encode_into_buffer(text: bytes) -> None:
            if run_kernel(text):
                for index, value in enumerate(values[0].tolist()):
                    if value == kernels.UNDECIDED:
                        start, end = divmod(locations.item(index), 1 << decode.LOCATION_SHIFT)
                        token = msgspec.json.decode(text[start:end])
                        values[0, index] = self.fields[index].encode_value(token)

        return encode_into_buffer

    def encode_lines(
        self, text: bytes, rows: Float64Array, spans: Int64Array, locations: Int64Array
    ) -> tuple[Float64Array, dict[int, InputError]]:
        """Return the values for the parsed lines of the padded `text`, and errors by line index."""
        values = np.empty(locations.shape)
        errors: dict[int, InputError] = {}
        if not self.fields:
            return values, errors
        args = kernels.pack_field_args(
            (self.tables, *self._category_tables, rows, spans, locations, values)
        )
        if not kernels.encode_fields(args, text):
            return values, errors
        for field_index, field in enumerate(self.fields):
            line_indices = np.flatnonzero(values[:, field_index] == kernels.UNDECIDED)
            starts, ends = np.divmod(
                locations[line_indices, field_index], 1 << decode.LOCATION_SHIFT
            )
            tokens = [
                text[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
            ]
            column = np.array(msgspec.json.decode(b"[%b]" % b",".join(tokens)), object)
            values[line_indices, field_index], invalid = encode_field_column(field, column, True)
            for index, error in invalid:
                errors.setdefault(int(line_indices[index]), error)
        return values, errors


def _get_field_type(field: PolicyField) -> int:
    if isinstance(field, NumberField):
        return kernels.DATE_FIELD if field.feature.date else kernels.NUMBER_FIELD
    if field.is_boolean:
        return kernels.BOOLEAN_FIELD
    first_characters = {normalize_text(str(value))[:1] for value in field.values}
    has_codes = not first_characters.isdisjoint(kernels.NUMBER_START_CHARACTERS)
    has_numbers = not all(isinstance(key, str) for key in field.index_by_key)
    return kernels.CODE_FIELD if has_codes or has_numbers else kernels.TEXT_FIELD


def _iter_spellings(field: CategoryField) -> Iterator[str]:
    """Yield the keys of `field` that the kernel's ASCII-only normalization can produce."""
    texts = (str(key) for key in field.index_by_key if isinstance(key, str | int))
    return filter(UNESCAPED_ASCII_PATTERN.fullmatch, texts)


def _encode_values(field: CategoryField, values: Iterable[Scalar]) -> EncodedTokens:
    pairs = []
    for value in values:
        if isinstance(value, str | bool):
            with suppress(InputError):
                pairs.append((value, field.encode_value(value) + kernels.STORED_INDEX_OFFSET))
    return encode_tokens(pairs)


def _build_category_tables(
    manifest: Manifest, fields: Sequence[PolicyField]
) -> tuple[Int64Array, Float64Array]:
    """Return each field's feature index, and its values for the permanent categories."""
    feature_indices = np.zeros(len(fields), np.int64)
    values = np.full((len(fields), MAX_SMALL_CATEGORIES), kernels.UNDECIDED)
    for index, field in enumerate(fields):
        if not isinstance(field, CategoryField) or field.name not in manifest.source_names:
            continue
        feature_indices[index] = feature_index = manifest.source_names.index(field.name)
        feature = manifest.features[feature_index]
        categories = feature.categories if isinstance(feature, CategoricalFeature) else ()
        for category_index, category in enumerate(islice(categories, MAX_SMALL_CATEGORIES)):
            # The model may equate spellings that the policy does not, such as "1,000" and "1".
            spelling = make_match_key(category) if isinstance(category, str) else category
            with suppress(InputError):
                if field.encode_value(spelling) == (value := field.encode_value(category)):
                    values[index, category_index] = value
    return feature_indices, values
