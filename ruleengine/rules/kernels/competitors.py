"""Selects candidate competitors, and ranks the reasons that separate a prediction from them.

A competitor is a rule or record of another class. Nothing here depends on the kind of model.
"""

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.hashing import hash_row
from ruleengine.rules.kernels.layout import MISSING, AntecedentLayout, find_category_term
from ruleengine.utils.typing import (
    AnyArray,
    Float64Array,
    Int32Array,
    Int64Array,
)

CONTRIBUTION_DECIMALS = 3
NOT_A_REASON = -np.inf  # the score of a feature that no reason may name

# A condition key packs a feature index and two fields: the indices of the bounds of a range, or
# CRISP_MARKER and the example's own term, which is ANY for an unseen category.
KEY_FIELD_BITS = 20
CRISP_MARKER = (1 << KEY_FIELD_BITS) - 1

_CONTRIBUTION_SCALE = 10.0**CONTRIBUTION_DECIMALS


@inline
def _sift_down(
    priorities: Float64Array, hashes: Int64Array, heap: Int64Array, entry_index: int
) -> None:
    """Replace the root of a min-heap of entry indices. An empty node holds -1."""
    node_index = 0
    while 2 * node_index + 1 < len(heap):
        child_index = 2 * node_index + 1
        if child_index + 1 < len(heap) and _has_lower_priority(
            priorities, hashes, heap[child_index + 1], heap[child_index]
        ):
            child_index += 1
        if not _has_lower_priority(priorities, hashes, heap[child_index], entry_index):
            break
        heap[node_index] = heap[child_index]
        node_index = child_index
    heap[node_index] = entry_index


@inline
def _has_lower_priority(
    priorities: Float64Array, hashes: Int64Array, left: int, right: int
) -> bool:
    if left < 0 or right < 0:
        return right >= 0
    if priorities[left] != priorities[right]:
        return bool(priorities[left] < priorities[right])
    return bool(hashes[left] < hashes[right])


@kernel
def select_top_entries(
    codes: Int64Array,
    word_count: int,
    priorities: Float64Array,
    class_indices: Int32Array,
    heaps: Int64Array,
) -> Int64Array:
    """Write each class's entries of highest positive priority to `heaps`, and return the hashes.

    `codes` is (entry_count, at least word_count), and `priorities`, `class_indices` and the result
    are (entry_count,). `heaps` is (class_count, class_quota), filled with -1. The hash of the code
    breaks ties, so the selection is unbiased and independent of the order of the entries.
    """
    hashes = np.empty(len(priorities), np.int64)
    for entry_index in range(len(priorities)):
        if priorities[entry_index] > 0.0:
            hashes[entry_index] = hash_row(codes, entry_index, word_count)
            heap = heaps[class_indices[entry_index]]
            if _has_lower_priority(priorities, hashes, heap[0], entry_index):
                _sift_down(priorities, hashes, heap, entry_index)
    return hashes


@inline
def find_own_term(layout: AntecedentLayout, field: AnyArray, value: float) -> int:
    """Return the term of a missing value or a category, which is ANY if it is unseen."""
    if np.isnan(value):
        return MISSING
    return find_category_term(layout, field, value)


@inline
def encode_condition_key(feature_index: int, first_field: int, second_field: int) -> int:
    return (feature_index << KEY_FIELD_BITS | first_field) << KEY_FIELD_BITS | second_field


@kernel
def rank_reasons(
    scores: Float64Array, condition_keys: Int64Array, reason_count: int
) -> tuple[Int64Array, Float64Array, Int64Array]:
    """Return the keys and contributions of all rows' strongest reasons, and each row's offset.

    `scores` and `condition_keys` are (row_count, feature_count), and the offsets (row_count + 1,).
    Reasons of contribution 0 are returned only for a row that has no other.
    """
    reason_count = min(reason_count, scores.shape[1])
    keys = np.empty(len(scores) * reason_count, np.int64)
    contributions = np.empty(len(keys))
    offsets = np.zeros(len(scores) + 1, np.int64)
    for row_index in range(len(scores)):
        start = end = offsets[row_index]
        last = start + reason_count - 1
        for feature_index in range(scores.shape[1]):
            score = scores[row_index, feature_index]
            if score == NOT_A_REASON or (end > last and score <= contributions[last]):
                continue
            index = min(end, last)
            while index > start and contributions[index - 1] < score:
                keys[index], contributions[index] = keys[index - 1], contributions[index - 1]
                index -= 1
            keys[index], contributions[index] = condition_keys[row_index, feature_index], score
            end = min(end, last) + 1
        positive_end = start
        for index in range(start, end):
            rounded = np.floor(max(contributions[index], 0.0) * _CONTRIBUTION_SCALE + 0.5)
            contributions[index] = rounded / _CONTRIBUTION_SCALE
            positive_end += rounded > 0.0
        offsets[row_index + 1] = positive_end if positive_end > start else end
    return keys[: offsets[-1]], contributions[: offsets[-1]], offsets
