"""The candidates: a sample of bounded size in which a prediction's competitors are searched."""

from typing import NamedTuple

import numpy as np

from ruleengine.rules.kernels.competitors import select_top_entries
from ruleengine.rules.kernels.nearest import COMPETITOR_COUNT
from ruleengine.utils.typing import Float32Array, Float64Array, Int32Array, Int64Array

MAX_COMPARED_CANDIDATES = 512  # for one row, unless a class would then have under COMPETITOR_COUNT

_MAX_CANDIDATE_WORDS = 1 << 14  # bounds the time and memory for models of very many features
_BIAS_FACTOR = 0.1


class Candidates(NamedTuple):
    """Rules or records. `select_candidates` sorts them by class."""

    codes: Int64Array  # (entry_count, at least word_count)
    priorities: Float64Array  # (entry_count,): from `compute_priorities`
    class_indices: Int32Array  # (entry_count,)

    def compute_class_offsets(self, class_count: int) -> Int64Array:
        return np.searchsorted(self.class_indices, np.arange(class_count + 1))

    def compute_biases(self) -> Float32Array:
        """Return what each entry adds to its distance. A higher priority makes it nearer."""
        return (-_BIAS_FACTOR * np.log(self.priorities)).astype(np.float32)


def compute_priorities(example_counts: Float64Array, weights: Float64Array) -> Float64Array:
    # Cubed, a weight adds to a bias what it adds to the nearest-rule distance.
    return example_counts * weights * weights * weights


def select_candidates(entries: Candidates, word_count: int, class_count: int) -> Candidates:
    """Return the entries of highest priority in each class, in an order that only they determine.

    The selection from a union equals the selection from the union of the selections.
    """
    class_quota = max(COMPETITOR_COUNT, MAX_COMPARED_CANDIDATES // max(1, class_count - 1))
    class_quota = min(class_quota, 1 + _MAX_CANDIDATE_WORDS // max(1, word_count * class_count))
    heaps = np.full((class_count, class_quota), -1)
    codes, priorities, class_indices = entries
    hashes = select_top_entries(codes, word_count, priorities, class_indices, heaps)
    indices = heaps[heaps >= 0]
    indices = indices[np.lexsort((hashes[indices], -priorities[indices], class_indices[indices]))]
    return Candidates(
        np.ascontiguousarray(codes[indices, :word_count]),
        priorities[indices],
        class_indices[indices],
    )


def normalize_importances(importances: Float64Array) -> Float64Array:
    total = importances.sum()
    return importances / total if total > 0 else importances
