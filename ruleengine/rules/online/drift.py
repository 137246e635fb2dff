"""Concept drift detection from per-class recall, which does not depend on the class order."""

from typing import NamedTuple

import numpy as np

from ruleengine.utils.typing import BoolArray, Float64Array, Int32Array, Int64Array

BLOCK_SIZE = 500

_HISTORY_SIZE = 4000  # examples after a change, from which new rules can be grown
_MIN_TRANSITIONS = 8  # between classes, in a block that is not sorted
_MIN_DIVERSITY = 1 / 3  # of the reference's, in a block whose class mix is not skewed
_ESTIMATE_WEIGHT = 200.0  # in examples, of the performance that is estimated from the rules
_TOLERATED_ERROR_RATE = 0.01
# A CUSUM of z-scores. `_MAX_Z` keeps a single block from reaching the threshold.
_Z_ALLOWANCE = 1.5
_MAX_Z = 4.5
_CUSUM_THRESHOLD = 4.0
_MAX_WINDOW_BLOCKS = 4
_CHANGE_POINT_LEVEL = 0.75  # of the error rate after the change
_ONSET_SIZE = 250  # examples after a change, few enough that the rules have hardly adapted
_MAX_BASELINE_FRACTION = 1 / 3  # of chance accuracy, up to which classes count as permuted
_MAX_UNCERTAINTY_RATIO = 1.3
_MAX_MIX_SHIFT = 0.12  # beyond sampling noise


class Observations(NamedTuple):
    rows: Float64Array  # (row_count, feature_count)
    class_indices: Int64Array  # (row_count,)
    weights: Float64Array  # (row_count,)
    predictions: Int32Array  # (row_count,): the class predicted before the example was learned
    confidences: Float64Array  # (row_count,): the probability of the predicted class

    def select_rows(self, indices: slice | BoolArray) -> Observations:
        return Observations._make(array[indices] for array in self)


class DriftEvent(NamedTuple):
    observations: Observations  # since the change
    is_new: bool  # otherwise it was reported before, and `_HISTORY_SIZE` examples have followed it


class DriftReference(NamedTuple):
    """The model's performance before any change. Each array is (class_count,)."""

    correct_counts: Float64Array
    example_counts: Float64Array
    class_counts: Float64Array  # unlike `example_counts`, in the proportions of the class mix
    prediction_counts: Float64Array
    error_rate: float
    confidence: float  # the mean


def make_reference(
    recalls: Float64Array,
    priors: Float64Array,
    prediction_mix: Float64Array,
    error_rate: float,
    confidence: float,
) -> DriftReference:
    example_counts = np.where(priors > 0, _ESTIMATE_WEIGHT, 0.0) / len(recalls)
    return DriftReference(
        correct_counts=recalls * example_counts,
        example_counts=example_counts,
        class_counts=priors * _ESTIMATE_WEIGHT,
        prediction_counts=prediction_mix * _ESTIMATE_WEIGHT,
        error_rate=error_rate,
        confidence=confidence,
    )


class DriftMonitor:
    """Tests blocks of `BLOCK_SIZE` examples.

    Field values are replaced and never mutated, so `copy.copy` gives an independent monitor.
    `chunks` is the incomplete block. `window` and `history` both end where it starts.
    """

    def __init__(self) -> None:
        self.observed_count = 0
        self.reset_state()

    def reset_state(self) -> None:
        self.reference: DriftReference | None = None
        self.remaining_count = BLOCK_SIZE
        self.chunks: tuple[Observations, ...] = ()
        self.window: tuple[Observations, ...] = ()
        self.history: tuple[Observations, ...] = ()  # since the last change
        self.evidence = 0.0
        self.is_suspended = False

    def discard_history(self) -> None:
        self.history = ()

    def get_retained_observations(self) -> tuple[Observations, ...]:
        return (*max(self.window, self.history, key=count_observations), *self.chunks)

    def add_observations(self, chunk: Observations) -> DriftEvent | None:
        """Add up to `remaining_count` examples."""
        if len(chunk.class_indices):
            self.chunks += (chunk,)
            self.remaining_count -= len(chunk.class_indices)
            self.observed_count += len(chunk.class_indices)
        if self.remaining_count:
            return None
        block = concatenate_observations(self.chunks)
        self.chunks = ()
        self.remaining_count = BLOCK_SIZE
        assert self.reference is not None
        if window := self._test_block(block, self.reference):
            self.history = (window,)
            return DriftEvent(window, is_new=True)
        if self.history:
            self.history += (block,)
            if count_observations(self.history) >= _HISTORY_SIZE:
                history = concatenate_observations(self.history)
                self.history = ()
                return DriftEvent(history, is_new=False)
        return None

    def _test_block(self, block: Observations, reference: DriftReference) -> Observations | None:
        """Update the CUSUM. If it detects a change, return the observations since that change."""
        if _is_sorted_or_skewed(block.class_indices, reference):
            self.reset_state()  # such a block shifts the recalls, so the reference no longer holds
            return None
        next_reference, z_score = _compare_block(block, reference)
        if z_score > _Z_ALLOWANCE:
            # A stream from only some regions, such as the approved cases, also shifts the recalls.
            confidence_z_score = _compare_confidences(block)
            if confidence_z_score < z_score:
                next_reference = reference
                z_score = confidence_z_score
        if self.is_suspended and z_score > _Z_ALLOWANCE:
            return None
        self.is_suspended = False
        self.evidence = max(0.0, self.evidence + min(z_score, _MAX_Z) - _Z_ALLOWANCE)
        if self.evidence == 0.0:
            self.reference = next_reference
            self.window = ()
            return None
        self.window = (*self.window, block)[-_MAX_WINDOW_BLOCKS:]
        if self.evidence < _CUSUM_THRESHOLD:
            return None
        window = _trim_to_change_point(concatenate_observations(self.window))
        onset = window.select_rows(slice(_ONSET_SIZE))
        is_error_stream = _is_selected_for_errors(onset, reference)
        if is_error_stream or _is_selected_for_difficulty(onset, reference):
            self.is_suspended = True
            self.evidence = 0.0
            self.window = ()
            return None
        self.reset_state()
        return window


def count_observations(chunks: tuple[Observations, ...]) -> int:
    return sum(len(chunk.class_indices) for chunk in chunks)


def concatenate_observations(chunks: tuple[Observations, ...]) -> Observations:
    return Observations._make(map(np.concatenate, zip(*chunks, strict=True)))


def _count_classes(observations: Observations, reference: DriftReference) -> int:
    max_index = np.maximum(observations.class_indices, observations.predictions).max()
    return max(len(reference.class_counts), int(max_index) + 1)


def _compute_diversity(class_counts: Float64Array | Int64Array) -> float:
    """Return the effective number of classes (inverse Simpson index) minus 1."""
    total = class_counts.sum()
    return float(1 / ((class_counts / total) ** 2).sum() - 1) if total else 0.0


def _is_sorted_or_skewed(class_indices: Int64Array, reference: DriftReference) -> bool:
    min_diversity = _MIN_DIVERSITY * _compute_diversity(reference.class_counts)
    is_sorted = bool(np.count_nonzero(np.diff(class_indices)) < _MIN_TRANSITIONS)
    return is_sorted or _compute_diversity(np.bincount(class_indices)) < min_diversity


def _compare_block(block: Observations, reference: DriftReference) -> tuple[DriftReference, float]:
    """Return `reference` with `block` added, and the z-score of the block's excess errors."""
    is_correct = block.predictions == block.class_indices
    class_count = _count_classes(block, reference)
    counts = np.bincount(block.class_indices, minlength=class_count)
    correct_counts = np.bincount(block.class_indices, is_correct, class_count)
    padded_reference = np.zeros((4, class_count))
    padded_reference[:, : len(reference.example_counts)] = reference[:-2]
    old_correct_counts, old_counts, class_counts, prediction_counts = padded_reference
    is_known = old_counts > 0  # a new class has no reference recall
    recalls = (old_correct_counts + 0.5) / (old_counts + 1)
    tolerated_errors = _TOLERATED_ERROR_RATE * len(block.class_indices)
    excess_errors = (counts * recalls - correct_counts) @ is_known - tolerated_errors
    variance = (counts * recalls * (1 - recalls) * (1 + counts / (old_counts + 1))) @ is_known
    next_reference = DriftReference(
        old_correct_counts + correct_counts,
        old_counts + counts,
        class_counts + counts,
        prediction_counts + np.bincount(block.predictions, minlength=class_count),
        float(1 - is_correct.mean()),
        float(block.confidences.mean()),
    )
    return next_reference, float(excess_errors / np.sqrt(variance + 1))


def _compare_confidences(block: Observations) -> float:
    """Return the z-score of the errors beyond those that the predictions' confidences expect."""
    confidences = block.confidences
    error_count = np.count_nonzero(block.predictions != block.class_indices)
    expected_count = (1 - confidences).sum() + _TOLERATED_ERROR_RATE * len(confidences)
    return float((error_count - expected_count) / np.sqrt(confidences @ (1 - confidences) + 1))


def _trim_to_change_point(window: Observations) -> Observations:
    """Drop the start of the first block, until its error rate approaches that of the later ones."""
    is_error = window.predictions != window.class_indices
    threshold = _CHANGE_POINT_LEVEL * is_error[BLOCK_SIZE:].mean()
    change_index = np.cumsum(is_error[:BLOCK_SIZE] - threshold).argmin()
    return window.select_rows(slice(change_index, None))


def _is_selected_for_errors(onset: Observations, reference: DriftReference) -> bool:
    """Return whether `onset` resembles a stream of the model's errors rather than a new concept.

    The only concept change that takes accuracy far below chance is a permutation of the classes.
    It preserves the prediction mix, and inverting it restores the previous error rate.
    """
    row_count = len(onset.class_indices)
    known_class_count = len(reference.class_counts)
    class_count = _count_classes(onset, reference)
    confusion = np.zeros((class_count, class_count))
    np.add.at(confusion, (onset.predictions, onset.class_indices), 1)
    prediction_mix = confusion.sum(axis=1) / row_count
    if confusion.trace() > _MAX_BASELINE_FRACTION * confusion.sum(axis=0) @ prediction_mix:
        return False
    old_mix = reference.prediction_counts / reference.prediction_counts.sum()
    mix_shift = 1 - np.minimum(old_mix, prediction_mix[:known_class_count]).sum()  # total variation
    error_count = row_count - confusion.max(axis=1).sum()
    expected_count = row_count * reference.error_rate
    sampling_noise = np.sqrt(known_class_count / row_count) / 2
    # Two weak signals count as one strong signal, since `reference.error_rate` is an estimate.
    divisor = 2 if mix_shift > 2 * sampling_noise else 4
    min_errors = min(expected_count / divisor, expected_count - 3 * expected_count**0.5)
    return bool(mix_shift > _MAX_MIX_SHIFT + sampling_noise or error_count < min_errors)


def _is_selected_for_difficulty(onset: Observations, reference: DriftReference) -> bool:
    """Return whether `onset` resembles a review queue, in which errors are overrepresented.

    Such examples have a lower confidence than usual, and their errors still correlate with it.
    """
    is_error = (onset.predictions != onset.class_indices)[onset.confidences.argsort()]
    uncertain_errors, certain_errors = np.array_split(is_error, 2)
    max_uncertainty = _MAX_UNCERTAINTY_RATIO * (1 - reference.confidence)
    is_less_certain = 1 - onset.confidences.mean() > max_uncertainty
    error_rate_difference = uncertain_errors.mean() - certain_errors.mean()
    return bool(is_less_certain and error_rate_difference > 2 / np.sqrt(len(is_error)))
