"""Builds the hash table of keys and categories that the JSON kernel reads, and updates it."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from json.encoder import encode_basestring, encode_basestring_ascii
from typing import Any, NamedTuple

import numpy as np

from fuzzyserve.codecs.kernels import decode
from fuzzyserve.codecs.kernels.tokenize import PADDING
from ruleengine.core.category_table import CategoryTable
from ruleengine.core.features import UNSEEN_CATEGORY, CategoricalFeature, Feature
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import Scalar, make_scalar_key
from ruleengine.core.spelling import MISSING_INDEX
from ruleengine.preprocessing.columns import get_binary_values
from ruleengine.utils.typing import Float64Array, Int64Array

UNESCAPED_ASCII_PATTERN = re.compile(r'[^"\\\x00-\x1f\x80-\U0010ffff]*')
_MIN_SLOTS_PER_TOKEN = 3


class EncodedTokens(NamedTuple):
    text: bytes  # concatenated JSON tokens
    values: Float64Array  # (token_count,); the value to which each token decodes


class _TokenBatch(NamedTuple):
    """The arguments of `decode.insert_tokens`. The value `UNSEEN_CATEGORY` deletes a token."""

    text: bytes
    contexts: Int64Array
    values: Float64Array
    exact_count: int

    @classmethod
    def from_contexts(
        cls, exact: Mapping[int, EncodedTokens], normalized: Mapping[int, EncodedTokens]
    ) -> _TokenBatch:
        groups = [*exact.values(), *normalized.values()]
        token_counts = [len(group.values) for group in groups]
        return cls(
            b"".join(group.text for group in groups) + PADDING,
            np.array([*exact, *normalized], np.int64).repeat(token_counts),
            np.concatenate([np.empty(0), *(group.values for group in groups)]),
            sum(token_counts[: len(exact)]),
        )


class TokenTable:
    """The kernel's tables for one manifest at a time."""

    def __init__(self, manifest: Manifest, is_labeled: bool) -> None:
        self._is_labeled = is_labeled
        self.manifest = manifest
        self.tables, self._used_slot_count = _build_tables(manifest, is_labeled)

    def prepare_update(self, manifest: Manifest) -> Callable[[], None]:
        """Return a function that switches to `manifest`, another version of the same model.

        Only that function writes to the tables, so only it needs exclusive access.
        """
        tables, used_slot_count = self.tables, self._used_slot_count
        if list(map(_get_type_mask, manifest.features)) == tables.type_masks.tolist():
            tokens = _encode_changed_tokens(self.manifest, manifest)
            tables = tables._replace(bit_values=_build_bit_values(manifest))
        else:
            tokens = _TokenBatch.from_contexts({}, {})
            tables, used_slot_count = _build_tables(manifest, self._is_labeled)
        if _MIN_SLOTS_PER_TOKEN * (used_slot_count + len(tokens.values)) > len(tables.hashes):
            old_tables = tables
            live_count = int(np.count_nonzero(tables.values != UNSEEN_CATEGORY))
            hashes, values = _allocate_slots(live_count + len(tokens.values))
            tables = tables._replace(hashes=hashes, values=values)
            used_slot_count = decode.copy_tokens(old_tables, tables)

        def apply_update() -> None:
            self.manifest, self.tables = manifest, tables
            self._used_slot_count = used_slot_count + decode.insert_tokens(tables, *tokens)

        return apply_update


def _get_type_mask(feature: Feature) -> int:
    if feature.unit or feature.date:
        return decode.DEFERS_VALUE
    if not isinstance(feature, CategoricalFeature) or feature.is_numeric:
        return decode.ACCEPTS_NUMBER
    if feature.is_text:
        return decode.ACCEPTS_STRING
    return decode.ACCEPTS_STRING | decode.ACCEPTS_BOOLEAN | decode.REQUIRES_MATCH


def _build_bit_values(manifest: Manifest) -> Float64Array:
    """Return `DecoderTables.bit_values`, which is empty unless every feature is binary."""
    bit_values = []
    for feature in manifest.features:
        binary_values = get_binary_values(feature)
        if binary_values is None or feature.unit or feature.date:
            return np.empty((0, 2))
        bit_values.append(list(map(feature.encode_value, binary_values)))
    return np.array(bit_values)


def encode_tokens(pairs: Iterable[tuple[str | bool, float]]) -> EncodedTokens:
    """Encode (key, value) pairs. A non-ASCII key gives an escaped and an unescaped token."""
    value_by_token = {}
    for key, value in pairs:
        if isinstance(key, bool):
            value_by_token["true" if key else "false"] = value
            continue
        value_by_token[encode_basestring_ascii(key)] = value
        if not (key.isascii() and key.isprintable()):  # otherwise both encodings are the same
            value_by_token[encode_basestring(key)] = value
    values = np.fromiter(value_by_token.values(), np.float64)
    return EncodedTokens("".join(value_by_token).encode(), values)


def _encode_categories(table: CategoryTable, categories: Iterable[Scalar]) -> EncodedTokens:
    return encode_tokens(
        (category, table.encoded_values.get(make_scalar_key(category), UNSEEN_CATEGORY))
        for category in categories
        if isinstance(category, str | bool)
    )


def _encode_match_keys(table: CategoryTable, keys: Iterable[Hashable]) -> EncodedTokens:
    """Encode the spelling keys that the kernel's ASCII-only normalization can produce."""
    # UNKNOWN_INDEX converts to UNSEEN_CATEGORY.
    return encode_tokens(
        (key, np.nan if (index := table.resolve_match_key(key)) == MISSING_INDEX else index)
        for key in keys
        if isinstance(key, str) and UNESCAPED_ASCII_PATTERN.fullmatch(key)
    )


def _encode_all_categories(table: CategoryTable) -> EncodedTokens:
    return _encode_categories(table, table.categories)


def _encode_all_match_keys(table: CategoryTable) -> EncodedTokens:
    return _encode_match_keys(table, table.iter_match_keys())


def _select_token_features(manifest: Manifest) -> dict[int, CategoricalFeature]:
    return {
        feature_index: feature
        for feature_index, feature in enumerate(manifest.features)
        if isinstance(feature, CategoricalFeature) and not feature.is_numeric
    }


def _encode_changed_tokens(previous: Manifest, manifest: Manifest) -> _TokenBatch:
    exact_tokens, normalized_tokens = {}, {}
    old_features = _select_token_features(previous)
    for feature_index, feature in _select_token_features(manifest).items():
        table, old_table = feature.table, old_features[feature_index].table
        if table is not old_table:
            categories = table.list_changed_categories(old_table)
            exact_tokens[feature_index] = _encode_categories(table, categories)
            if feature.is_text:
                keys = table.list_changed_match_keys(old_table, categories)
                normalized_tokens[feature_index] = _encode_match_keys(table, keys)
    return _TokenBatch.from_contexts(exact_tokens, normalized_tokens)


def _allocate_slots(token_count: int) -> tuple[Int64Array, Float64Array]:
    slot_count = 4 << token_count.bit_length()
    return np.zeros(slot_count, np.int64), np.full(slot_count, UNSEEN_CATEGORY)


def _build_tables(manifest: Manifest, is_labeled: bool) -> tuple[decode.DecoderTables, int]:
    """Return the tables, and the number of slots that they use."""
    top_level_keys = {"features": decode.FEATURES_KEY}
    if is_labeled:
        top_level_keys |= {"class": decode.ID_KEY, "weight": decode.WEIGHT_KEY}
    else:
        top_level_keys["id"] = decode.ID_KEY
    # An input that several features read is decoded into the last of them.
    index_by_input = {name: index for index, name in enumerate(manifest.source_names)}
    # Both dictionaries are keyed by token context.
    exact_tokens = {
        decode.TOP_LEVEL_CONTEXT: encode_tokens(top_level_keys.items()),
        decode.FEATURE_NAME_CONTEXT: encode_tokens(index_by_input.items()),
    }
    normalized_tokens = {}
    for feature_index, feature in _select_token_features(manifest).items():
        exact_tokens[feature_index] = feature.table.memoize(_encode_all_categories)
        if feature.is_text:
            normalized_tokens[feature_index] = feature.table.memoize(_encode_all_match_keys)
    feature_indices = [index_by_input.get(name, decode.UNUSED) for name in manifest.input_names]
    return build_token_tables(
        exact_tokens,
        normalized_tokens,
        type_masks=np.array([_get_type_mask(feature) for feature in manifest.features], np.uint8),
        feature_indices=np.array(feature_indices),
        required_count=len(index_by_input),
        bit_values=_build_bit_values(manifest),
    )


def build_token_tables(
    exact_tokens: Mapping[int, EncodedTokens],
    normalized_tokens: Mapping[int, EncodedTokens],
    **metadata: Any,
) -> tuple[decode.DecoderTables, int]:
    """Return tables of the tokens, by context, and the number of slots that they use.

    `metadata` has the other fields of `DecoderTables`.
    """
    tokens = _TokenBatch.from_contexts(exact_tokens, normalized_tokens)
    tables = decode.DecoderTables(*_allocate_slots(len(tokens.values)), **metadata)
    return tables, decode.insert_tokens(tables, *tokens)
