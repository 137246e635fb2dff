"""Converts rows to keys, and keys to and from the stored codes that docs/formats.md describes."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.features import RARE_VALUE_PLACEHOLDER, CategoricalFeature, Feature
from ruleengine.core.imputation import Imputer
from ruleengine.core.manifest import Manifest
from ruleengine.core.predictions import NO_CLASS, PredictionBatch
from ruleengine.core.scalars import Scalar, make_scalar_key, to_int_if_integral
from ruleengine.hamming.kernels.binarize import (
    BinarizeArgs,
    PredicateArrays,
    binarize_rows,
    pack_binarize_args,
)
from ruleengine.hamming.settings import BitCondition, ThresholdPredicate
from ruleengine.jit.compile import KernelArgs
from ruleengine.jit.hashing import group_equal_rows
from ruleengine.rules.kernels.layout import build_layout
from ruleengine.rules.table import MAX_TABLE_BYTES
from ruleengine.utils.errors import ModelFormatError
from ruleengine.utils.typing import (
    AnyArray,
    BoolArray,
    Float64Array,
    Int64Array,
    UInt8Array,
    as_readonly,
)

MAX_COUNT = 1e150

_CONVERSION_BATCH_CELLS = 1 << 17  # values converted to float64 at a time, to stay in the cache
_MIN_DIRECT_PACKING_BITS = 64  # narrower rows are faster to convert than to pack


class Binarizer:
    """Evaluates and formats the predicates of a Hamming model.

    If `threshold_predicates` is empty, each condition is a predicate.
    """

    def __init__(
        self,
        manifest: Manifest,
        conditions: Sequence[BitCondition],
        threshold_predicates: Sequence[ThresholdPredicate] = (),
    ) -> None:
        self.conditions = conditions
        self.threshold_predicates = threshold_predicates
        self.imputer = Imputer(manifest, marginalize=True)
        self.bit_count = len(threshold_predicates or conditions)
        self.layout = build_layout(manifest.features)

        indices_by_name = {feature.name: index for index, feature in enumerate(manifest.features)}
        column_indices = [indices_by_name[condition.feature] for condition in conditions]
        has_identity_columns = column_indices == list(range(len(manifest.features)))
        self._features = [manifest.features[index] for index in column_indices]
        bounds = list(map(_get_condition_bounds, conditions, self._features, strict=True))
        lower_bounds, upper_bounds = np.array(bounds).T.copy()

        is_included, is_expected_true = np.zeros(
            (2, len(threshold_predicates), len(conditions)), np.bool_
        )
        for predicate_index, predicate in enumerate(threshold_predicates):
            is_included[predicate_index, list(predicate.condition_indices)] = True
            is_expected_true[predicate_index, list(predicate.yes)] = True
        min_match_counts = [predicate.at_least for predicate in threshold_predicates]
        self.predicate_arrays = PredicateArrays(
            column_indices=np.array(column_indices),
            lower_bounds=lower_bounds,
            upper_bounds=upper_bounds,
            has_identity_columns=has_identity_columns,
            allows_all_missing=manifest.allows_all_missing,
            condition_masks=pack_bits(is_included),
            expected_bits=pack_bits(is_expected_true),
            min_match_counts=np.array(min_match_counts, np.int64),
        )
        # If every condition is false for 0 and true for 1, a binary row is its own code.
        preserves_bits = ((lower_bounds >= 0) & (lower_bounds < 1) & (upper_bounds >= 1)).all()
        self._can_pack_directly = (
            len(conditions) >= _MIN_DIRECT_PACKING_BITS
            and has_identity_columns
            and not threshold_predicates
            and preserves_bits
        )

    def allocate_keys(self, row_count: int) -> Int64Array:
        return np.empty((row_count, 2 * count_words(self.bit_count)), np.int64)

    def make_binarize_args(
        self, rows: AnyArray, keys: Int64Array, batch: PredictionBatch
    ) -> KernelArgs[BinarizeArgs]:
        if rows.shape[1] != len(self.layout.fields):
            raise ValueError(f"expected {len(self.layout.fields)} columns, not {rows.shape[1]}")
        condition_count = len(self.conditions)
        values = np.empty(condition_count)
        condition_key = np.empty(2 * count_words(condition_count), np.int64)
        args = BinarizeArgs(
            self.predicate_arrays,
            self.layout,
            values,
            condition_key,
            as_readonly(rows),
            keys,
            batch.predictions,
            batch.novel_mask,
        )
        return pack_binarize_args(args)

    def transform_rows(self, rows: AnyArray, batch: PredictionBatch | None = None) -> Int64Array:
        """Return the keys of `rows` of any numeric dtype. Write errors and novelty into `batch`."""
        if batch is None:
            batch = PredictionBatch.allocate_buffers(rows, 0, probabilities=False, novel=False)
        keys = self.allocate_keys(len(rows))
        word_count = keys.shape[1] // 2
        is_float64 = rows.dtype == np.float64
        chunk_size = max(1, len(rows) if is_float64 else _CONVERSION_BATCH_CELLS // rows.shape[1])
        can_pack = (
            self._can_pack_directly and rows.dtype.kind in "biu" and not len(batch.novel_mask)
        )
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_rows = rows[chunk]
            chunk_batch = batch.slice_rows(chunk)
            # In the unsigned view, a negative value is greater than 1.
            if can_pack and chunk_rows.view(f"u{chunk_rows.itemsize}").max() <= 1:
                keys[chunk, :word_count] = pack_bits(chunk_rows.astype(np.uint8, copy=False))
                keys[chunk, word_count:] = 0
                chunk_batch.predictions["class_index"] = NO_CLASS
                chunk_batch.predictions["novel"] = False
            else:
                float_rows = chunk_rows.astype(np.float64, copy=False)
                binarize_rows(self.make_binarize_args(float_rows, keys[chunk], chunk_batch))
        return keys

    @cached_property
    def predicate_texts(self) -> list[str]:
        """The text of each predicate."""
        return self._format_predicates(redact=False)

    @cached_property
    def redacted_predicate_texts(self) -> list[str]:
        """The text of each predicate, with placeholders for rare categories."""
        return self._format_predicates(redact=True)

    def _format_predicates(self, redact: bool) -> list[str]:
        format_pair = partial(format_condition_pair, redact=redact)
        pairs = map(format_pair, self.conditions, self._features, strict=True)
        true_texts, false_texts = zip(*pairs, strict=True)
        if not self.threshold_predicates:
            return list(true_texts)

        def format_predicate(predicate: ThresholdPredicate) -> str:
            texts = [
                true_texts[index] if index in predicate.yes else false_texts[index]
                for index in sorted(predicate.condition_indices)
            ]
            if predicate.at_least == 1:
                return " or ".join(texts)
            if predicate.at_least == len(texts):
                return " and ".join(texts)
            return f"at least {predicate.at_least} of ({', '.join(texts)})"

        return list(map(format_predicate, self.threshold_predicates))


def _get_condition_bounds(condition: BitCondition, feature: Feature) -> tuple[float, float]:
    """Return the interval (lower, upper] of the encoded values for which `condition` is true."""
    if condition.above is not None:
        return condition.above, np.inf
    assert isinstance(feature, CategoricalFeature)
    assert condition.equals is not None
    encoded_value = feature.encoded_values[make_scalar_key(condition.equals)]
    return float(np.nextafter(encoded_value, -np.inf)), encoded_value


def _format_category(feature: Feature, value: Scalar, redact: bool) -> str:
    """Format `value`. Placeholders are numbered, as predicate texts must be distinct JSON keys."""
    assert isinstance(feature, CategoricalFeature)
    category_index = feature.table.find_exact_index(value)
    if redact and feature.is_rare(category_index):
        return f"{RARE_VALUE_PLACEHOLDER} (#{category_index})"
    return feature.format_exact_value(value)


def format_condition_pair(
    condition: BitCondition, feature: Feature, redact: bool = False
) -> tuple[str, str]:
    """Return the text of `condition` and the text of its negation."""
    name = feature.name
    if condition.equals is not None:
        category = _format_category(feature, condition.equals, redact)
        return f"{name} is {category}", f"{name} is not {category}"
    assert condition.above is not None
    categories = feature.categories if isinstance(feature, CategoricalFeature) else ()
    if len(categories) == 2 and float(categories[0]) <= condition.above < float(categories[1]):
        low, high = (_format_category(feature, value, redact) for value in categories)
        return f"{name} is {high}", f"{name} is {low}"
    threshold = feature.format_exact_value(to_int_if_integral(condition.above))
    return f"{name} > {threshold}", f"{name} <= {threshold}"


def count_words(bit_count: int) -> int:
    return -(-bit_count // 64)


def _count_bytes(bit_count: int) -> int:
    return -(-bit_count // 8)


def pack_bits(bits: AnyArray) -> Int64Array:
    """Pack the last axis into 64-bit words, with its first element in the lowest bit."""
    outer_shape, bit_count = bits.shape[:-1], bits.shape[-1]
    if bit_count % 64 == 0:  # packing the flattened array is faster than packing each row
        words = np.packbits(bits, bitorder="little").view(np.int64)
        return words.reshape(*outer_shape, bit_count // 64)
    packed = np.zeros((*outer_shape, 8 * count_words(bit_count)), np.uint8)
    packed[..., : _count_bytes(bit_count)] = np.packbits(bits, axis=-1, bitorder="little")
    return packed.view(np.int64)


def _get_byte_view(keys: Int64Array) -> UInt8Array:
    """Return `keys` as (key_count, 2, byte_count). Axis 1 is the code, then the missing mask."""
    return np.ascontiguousarray(keys).view(np.uint8).reshape(len(keys), 2, 4 * keys.shape[1])


def unpack_keys(keys: Int64Array, bit_count: int) -> tuple[UInt8Array, UInt8Array]:
    """Return the bits of the codes and their missing flags, each as (key_count, bit_count)."""
    bits = np.unpackbits(_get_byte_view(keys), axis=2, count=bit_count, bitorder="little")
    return bits[:, 0], bits[:, 1]


def count_missing_bits(keys: Int64Array) -> Int64Array:
    missing_masks = keys[:, keys.shape[1] // 2 :].view(np.uint64)
    missing_counts: Int64Array = np.bitwise_count(missing_masks).sum(1, np.int64)
    return missing_counts


def encode_keys(keys: Int64Array, bit_count: int) -> PackedCodes:
    """Return the stored form of each key, which omits an empty missing mask."""
    byte_count = _count_bytes(bit_count)
    halves = _get_byte_view(keys)[:, :, :byte_count]
    is_stored = np.stack([np.ones(len(keys), np.bool_), count_missing_bits(keys) > 0], axis=1)
    return PackedCodes.from_lengths(halves[is_stored].tobytes(), is_stored.sum(axis=1) * byte_count)


def decode_keys(codes: PackedCodes, bit_count: int) -> tuple[Int64Array, BoolArray]:
    """Return the key of each code, and whether `encode_keys` could have produced the code."""
    byte_count = _count_bytes(bit_count)
    lengths = np.diff(codes.offsets)
    has_missing_mask = lengths == 2 * byte_count
    has_valid_length = (lengths == byte_count) | has_missing_mask
    code_bytes = codes.data
    if not has_valid_length.all():
        code_bytes = codes.select_codes(np.flatnonzero(has_valid_length)).data
    keys = np.zeros((len(codes), 2 * count_words(bit_count)), np.int64)
    is_stored = np.stack([has_valid_length, has_missing_mask], axis=1)
    _get_byte_view(keys)[is_stored, :byte_count] = code_bytes.reshape(-1, byte_count)

    code_words, missing_masks = np.hsplit(keys, 2)
    padding_mask = ~pack_bits(np.ones(bit_count, np.bool_))
    invalid_bits = (code_words & missing_masks) | ((code_words | missing_masks) & padding_mask)
    is_canonical = missing_masks.any(axis=1) == has_missing_mask
    return keys, has_valid_length & ~invalid_bits.any(axis=1) & is_canonical


def merge_changes(
    changes: list[Change], bit_count: int, class_count: int
) -> tuple[Int64Array, Float64Array]:
    """Return the distinct keys of `changes` with their final counts, which are 0 if deleted."""
    writes = []
    for change in changes:
        deletions = (change.deleted_codes, np.zeros((0, 0)))
        for codes, values in (deletions, (change.codes, change.values)):
            if len(codes):
                writes.append((codes, values))
    entry_count = sum(len(codes) for codes, _ in writes)
    check_index_size(entry_count, bit_count, class_count)
    keys = np.zeros((entry_count, 2 * count_words(bit_count)), np.int64)
    counts = np.zeros((entry_count, class_count))
    # The arrays are filled backwards, so the first occurrence of a key is its newest.
    end = entry_count
    for codes, values in writes:
        start = end - len(codes)
        keys[start:end][::-1], is_valid = decode_keys(codes, bit_count)
        if not is_valid.all():
            raise ModelFormatError(f"a record's code is not a valid code of {bit_count} bits")
        if len(values):
            _check_counts(values, class_count)
            counts[start:end, : values.shape[1]] = values[::-1]
        end = start
    is_newest = group_equal_rows(keys)[0]
    return keys[is_newest], counts[is_newest]


def _check_counts(counts: Float64Array, class_count: int) -> None:
    if counts.shape[1] > class_count:
        raise ModelFormatError(
            f"a record has {counts.shape[1]} class counts, but the model has {class_count} classes"
        )
    is_in_range = ((counts >= 0) & (counts <= MAX_COUNT)).all()
    if not is_in_range or not counts.any(axis=1).all():
        raise ModelFormatError(
            f"a record's counts are negative, not finite, greater than {MAX_COUNT:g} or all zero"
        )


def aggregate_records(
    keys: Int64Array,
    class_indices: Int64Array,
    weights: Float64Array,
    bit_count: int,
    class_count: int,
) -> tuple[Int64Array, Float64Array]:
    """Return the distinct keys with their total weight for each class.

    A key whose bits are all missing is dropped, as it would be at distance 0 from every query.
    """
    keep_mask = (weights > 0) & (count_missing_bits(keys) < bit_count)
    if not keep_mask.all():
        keys, class_indices, weights = keys[keep_mask], class_indices[keep_mask], weights[keep_mask]
    is_first, record_indices = group_equal_rows(keys)
    record_count = int(is_first.sum())
    check_index_size(record_count, bit_count, class_count)
    flat_indices = record_indices * class_count + class_indices
    counts = np.bincount(flat_indices, weights, record_count * class_count)
    return keys[is_first], counts.astype(np.float64, copy=False).reshape(record_count, class_count)


def check_index_size(record_count: int, bit_count: int, class_count: int) -> None:
    """Raise `ModelFormatError` if the keys and counts would exceed `MAX_TABLE_BYTES`."""
    if record_count * (2 * count_words(bit_count) + class_count) * 8 > MAX_TABLE_BYTES:
        raise ModelFormatError(
            f"{record_count:,} codes of {bit_count:,} bits and {class_count:,} classes need more "
            f"than the limit of {MAX_TABLE_BYTES >> 30} GiB; use fewer bits or classes"
        )
