"""The response fragments and the buffers of a predictor, for one manifest."""

import struct
from functools import lru_cache, partial
from typing import Any

import numpy as np
from msgspec import Raw
from msgspec.json import encode

from fuzzyserve.codecs.json import DecodedLines
from fuzzyserve.codecs.kernels.encode import (
    FIRST_SUFFIX_INDEX,
    FIXED_FRAGMENTS,
    encode_response_lines,
)
from fuzzyserve.serving.classified_rows import ClassifiedRows
from ruleengine.core.changes import PackedCodes
from ruleengine.core.explanation import PredictionFormatter
from ruleengine.core.manifest import Manifest
from ruleengine.core.predictions import PREDICTION_DTYPE, PredictionBatch
from ruleengine.utils.typing import Float64Array, Int64Array

_MAX_CELLS_PER_CHUNK = 1 << 18  # features and probabilities of the lines in one chunk
_PROBABILITY_CACHE_SIZE = 1 << 16
_MASK_CACHE_BYTES = 1 << 17
_PREDICTION_STRUCT = struct.Struct(
    "".join(PREDICTION_DTYPE[name].char for name in PREDICTION_DTYPE.names or ())
)


def prepend_id(identifier: bytes, response: bytes) -> bytes:
    return b'{"id":%b,%b' % (identifier, response[1:]) if identifier else response


def _encode_prefix(
    formatter: PredictionFormatter, class_index: int, is_covered: bool, *probabilities: Any
) -> bytes:
    """Return the prediction's JSON object without its closing brace."""
    return encode(formatter.format_prediction(class_index, is_covered, probabilities))[:-1]


def _make_prefix_template(
    formatter: PredictionFormatter, class_index: int, is_covered: bool
) -> bytes:
    """Return `_encode_prefix` with `%b` for the confidence and for each probability."""
    placeholders = [Raw(b"\0")] * len(formatter.class_keys)  # JSON cannot contain this byte
    text = _encode_prefix(formatter, class_index, is_covered, *placeholders)
    return text.replace(b"%", b"%%").replace(b"\0", b"%b")


def _encode_input_flags(formatter: PredictionFormatter, novel: bytes, imputed: bytes) -> bytes:
    """Return the members `novel` and `imputed`, each after a comma, unless its mask is empty."""
    masks = {"novel": novel, "imputed": imputed}
    members = {key: formatter.select_feature_names(mask) for key, mask in masks.items() if mask}
    return b",%b" % encode(members)[1:-1]


class CodecCache:
    """The codecs and buffers that depend only on the manifest. A new manifest needs a new one."""

    def __init__(self, manifest: Manifest) -> None:
        class_count = len(manifest.classes)
        self.max_chunk_lines = _MAX_CELLS_PER_CHUNK // (len(manifest.features) + class_count + 10)
        self.formatter = PredictionFormatter(manifest)
        self.class_prefixes = class_prefixes = [
            b'"class":%b,"confidence":' % encode(value) for value in (None, *manifest.classes)
        ]
        self.probability_keys = [
            b"," * (index > 0) + encode(key) + b":"
            for index, key in enumerate(self.formatter.class_keys)
        ]
        self.fragments = b"".join(FIXED_FRAGMENTS + class_prefixes)
        self.fragment_offsets = PackedCodes.from_list(FIXED_FRAGMENTS + class_prefixes).offsets
        # Many rules have the same probabilities, and formatting floats dominates a response.
        memoize = lru_cache(_PROBABILITY_CACHE_SIZE // (class_count + 10))
        self._encode_cached_prefix = memoize(partial(_encode_prefix, self.formatter))
        self._get_prefix_template = memoize(partial(_make_prefix_template, self.formatter))
        memoize_flags = lru_cache(_MASK_CACHE_BYTES // (len(manifest.features) + 100))
        self.encode_input_flags = memoize_flags(partial(_encode_input_flags, self.formatter))
        self.row_buffer = np.zeros((1, len(manifest.features)))
        self.prediction_buffer = PredictionBatch.allocate_buffers(
            self.row_buffer, class_count, probabilities=True, novel=True
        )
        # A memoryview is read several times faster than an array.
        self._probabilities = self.prediction_buffer.probabilities[0].data
        self.read_prediction = partial(
            _PREDICTION_STRUCT.unpack, self.prediction_buffer.predictions.view(np.uint8).data
        )
        self._entry_indices = self.prediction_buffer.predictions["entry_index"].data

    def encode_buffered_prefix(self, class_index: int, is_covered: bool) -> bytes:
        """Return the JSON object of `prediction_buffer`, without its closing brace."""
        probabilities = self._probabilities.tolist()
        if self._entry_indices[0] >= 0 or class_index < 0:
            return self._encode_cached_prefix(class_index, is_covered, *probabilities)
        # Probabilities that no single entry decides rarely recur.
        numbers = encode(probabilities)[1:-1].split(b",")
        return self._get_prefix_template(class_index, is_covered) % (numbers[class_index], *numbers)

    def encode_buffered_input_flags(self, is_novel: bool, is_imputed: bool) -> bytes:
        """Call `encode_input_flags` with the masks of `row_buffer`."""
        return self.encode_input_flags(
            self.prediction_buffer.novel_mask.tobytes() if is_novel else b"",
            self.formatter.find_imputed(self.row_buffer).tobytes() if is_imputed else b"",
        )

    def encode_lines(self, lines: DecodedLines, classified: ClassifiedRows) -> memoryview:
        """Return the NDJSON response."""
        _, batch, policy, outcomes = classified
        response = encode_response_lines(
            *self._select_suffixes(lines.rows, batch),
            lines.text,
            lines.spans,
            batch.predictions,
            encode(batch.get_confidences().tolist()),
            policy.line_fragments if policy else b"",
            policy.line_fragment_offsets if policy else outcomes,
            outcomes,
        )
        return response.data

    def _select_suffixes(
        self, rows: Float64Array, batch: PredictionBatch
    ) -> tuple[bytes, Int64Array, Int64Array]:
        """Return the fragments for `encode_response_lines`, their offsets, and each line's last."""
        is_covered = batch.predictions["covered"]
        is_imputed = batch.predictions["imputed"]
        suffix_indices = np.add(FIRST_SUFFIX_INDEX, is_covered, dtype=np.int64)
        if not is_imputed.any():
            return self.fragments, self.fragment_offsets, suffix_indices
        # One extra fragment for each distinct combination of coverage and imputed features.
        flags = np.c_[is_covered[is_imputed], self.formatter.find_imputed(rows[is_imputed])]
        packed = np.packbits(flags, axis=1)
        keys = packed.view(f"V{packed.shape[1]}").ravel()
        _, first_rows, groups = np.unique(keys, return_index=True, return_inverse=True)
        extra_fragments = []
        for covered_flag, *mask in flags[first_rows].tolist():
            fields = {"covered": covered_flag, "imputed": self.formatter.select_feature_names(mask)}
            extra_fragments.append(b",%b\n" % encode(fields)[1:])
        suffix_indices[is_imputed] = len(self.fragment_offsets) - 1 + groups
        extra_offsets = len(self.fragments) + PackedCodes.from_list(extra_fragments).offsets[1:]
        return (
            self.fragments + b"".join(extra_fragments),
            np.append(self.fragment_offsets, extra_offsets),
            suffix_indices,
        )
