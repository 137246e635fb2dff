"""The reasons and feature importances of a Hamming model; see docs/methods-reasons.md."""

from functools import partial

import numpy as np

from ruleengine.core.features import ContinuousFeature
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Explanation
from ruleengine.hamming.binarizer import Binarizer
from ruleengine.hamming.kernels.separation import (
    CandidateRecords,
    PredicateTerms,
    compute_bit_separations,
    compute_feature_separations,
    find_record_consequents,
    pack_candidate_args,
    pack_term_args,
)
from ruleengine.hamming.kernels.storage import STORED_COUNT, HammingIndex
from ruleengine.hamming.settings import ThresholdPredicate
from ruleengine.rules.competitors import (
    Candidates,
    compute_priorities,
    normalize_importances,
    select_candidates,
)
from ruleengine.rules.reason_text import ReasonFormatter
from ruleengine.utils.typing import Float64Array, Int32Array, Int64Array, as_readonly


class CompetingRecords:
    """Compares keys with the candidates among the records of `index`."""

    def __init__(self, index: HammingIndex, class_weights: Float64Array) -> None:
        record_count = index.sizes[STORED_COUNT]
        class_count = len(class_weights)
        class_indices, votes, shares = find_record_consequents(
            index.counts[:record_count], class_weights
        )
        records = Candidates(index.keys, compute_priorities(votes, shares), class_indices)
        self._candidates = candidates = select_candidates(records, index.keys.shape[1], class_count)
        self._kernel_args = pack_candidate_args(
            CandidateRecords(
                candidates.codes.T.copy(),
                candidates.compute_class_offsets(class_count),
                candidates.compute_biases(),
                index.bit_count,
            )
        )

    def compute_separations(self, keys: Int64Array, class_indices: Int32Array) -> Float64Array:
        return compute_bit_separations(self._kernel_args, keys, class_indices, False)

    def compute_bit_importances(self) -> Float64Array:
        """Sum the separations of the candidates themselves, weighted by their priorities."""
        keys, priorities, class_indices = self._candidates
        return priorities @ compute_bit_separations(self._kernel_args, keys, class_indices, True)


def _format_thresholds(
    manifest: Manifest, thresholds: list[list[float]], feature_index: int
) -> list[str]:
    texts = manifest.features[feature_index].format_values(thresholds[feature_index])
    return ["", *texts, ""]  # with the two open ends


class PredicateReasons:
    """Attributes the separation of predicates to the features of their conditions."""

    def __init__(self, manifest: Manifest, binarizer: Binarizer) -> None:
        arrays = binarizer.predicate_arrays
        thresholds: list[list[float]] = [[] for _ in manifest.features]
        bound_indices = np.zeros(len(binarizer.conditions), np.int64)
        for condition_index in arrays.lower_bounds.argsort().tolist():
            feature_index = arrays.column_indices[condition_index]
            if isinstance(manifest.features[feature_index], ContinuousFeature):
                thresholds[feature_index].append(arrays.lower_bounds.item(condition_index))
                bound_indices[condition_index] = len(thresholds[feature_index])
        predicates = binarizer.threshold_predicates or [
            ThresholdPredicate(at_least=1, yes=(index,)) for index in range(binarizer.bit_count)
        ]
        terms = [
            (index, position < len(predicate.yes))
            for predicate in predicates
            for position, index in enumerate(predicate.condition_indices)
        ]
        self._terms = PredicateTerms(
            layout=binarizer.layout,
            term_offsets=np.cumsum([0, *(len(item.condition_indices) for item in predicates)]),
            condition_indices=np.array([index for index, _ in terms]),
            expected_values=np.array([is_expected for _, is_expected in terms]),
            column_indices=arrays.column_indices,
            lower_bounds=arrays.lower_bounds,
            upper_bounds=arrays.upper_bounds,
            bound_indices=bound_indices,
            max_bound_indices=np.array([len(values) + 1 for values in thresholds]),
        )
        self._kernel_args = pack_term_args(self._terms)
        self._formatter = ReasonFormatter(
            manifest.features, partial(_format_thresholds, manifest, thresholds)
        )

    def add_reasons(
        self,
        explanations: list[Explanation],
        rows: Float64Array,
        observed_rows: Float64Array,
        keys: Int64Array,
        bit_separations: Float64Array,
        reason_count: int,
    ) -> None:
        separations, condition_keys = compute_feature_separations(
            self._kernel_args,
            as_readonly(rows.astype(np.float64, copy=False)),
            as_readonly(observed_rows.astype(np.float64, copy=False)),
            keys,
            bit_separations,
        )
        self._formatter.add_reasons(explanations, separations, condition_keys, reason_count)

    def compute_feature_importances(self, bit_importances: Float64Array) -> Float64Array:
        """Divide each predicate's importance equally among its conditions."""
        terms = self._terms
        term_counts = np.diff(terms.term_offsets)
        importances = np.bincount(
            terms.column_indices[terms.condition_indices],
            np.repeat(bit_importances / term_counts, term_counts),
            len(terms.max_bound_indices),
        )
        return normalize_importances(np.maximum(importances, 0.0))
