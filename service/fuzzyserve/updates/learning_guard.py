"""Decides from feedback whether the live model or its original upload is served.

The statistic is the live model's excess loss: the difference of the two Brier scores of the
label's probability. While the live model is served it is a CUSUM, so no earlier lead can hide a
later failure. While the original is served it decays, and the live model returns once it is gone.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fuzzyserve.serving.replica import Replica
from fuzzyserve.store.head import GuardState
from fuzzyserve.store.scores import Outcomes
from fuzzyserve.updates.feedback_scoring import score_model
from ruleengine.core.scalars import Scalar
from ruleengine.utils.typing import Float64Array

_MIN_STANDARD_SCORE = 4.0
_MIN_EXCESS_LOSS = 5.0  # about as much as five more confident errors
_DECAY_FACTOR = 0.5 ** (1 / 500)  # a half-life of 500 labels


class LabelAssessment(NamedTuple):
    guard: GuardState  # after the labels
    served_probabilities: Float64Array  # of each label, from whichever model now answers
    original_outcomes: Outcomes | None  # `None` if the original is not stored


def assess_labels(
    replica: Replica, lines: Sequence[bytes], classes: Sequence[Scalar]
) -> LabelAssessment:
    """Score the examples `lines` before `replica` learns them."""
    guard = replica.head.guard
    live_probabilities = score_model(replica.model, lines, classes).label_probabilities
    original = replica.originals.get_own_original(replica.head.edits)
    if original is None:
        return LabelAssessment(guard, live_probabilities, None)
    original_outcomes = score_model(original, lines, classes)
    original_probabilities = original_outcomes.label_probabilities
    return LabelAssessment(
        update_guard(guard, live_probabilities, original_probabilities),
        original_probabilities if guard.serves_original else live_probabilities,
        original_outcomes,
    )


def update_guard(
    state: GuardState, live_probabilities: Float64Array, original_probabilities: Float64Array
) -> GuardState:
    """Both arrays hold each label's probability, before the live model has learned the label."""
    serves_original, excess_loss, variance = state
    differences = (1 - live_probabilities) ** 2 - (1 - original_probabilities) ** 2
    for difference in differences.tolist():
        excess_loss = difference + excess_loss * (_DECAY_FACTOR if serves_original else 1)
        variance += difference**2
        if excess_loss <= 0:
            serves_original, excess_loss, variance = 0, 0.0, 0.0
        elif excess_loss > max(_MIN_EXCESS_LOSS, _MIN_STANDARD_SCORE * math.sqrt(variance)):
            serves_original = 1
    return GuardState(serves_original, excess_loss, variance)
