"""Decides which components take a step in each round of boosting, and when to stop."""

from collections.abc import Sequence

import numpy as np

from ruleengine.additive.training.booster import Booster
from ruleengine.additive.training.components import Component

_MIN_ROUND_STEPS = 48
_MAX_STEPS_PER_ROUND = 2  # of one component
_GAIN_SMOOTHING = 0.2
_GAIN_EXPONENT = 0.75
_UNIFORM_SHARE = 0.4  # of the steps, so that a component's gain is measured again
_MIN_IMPROVEMENT = 2e-4  # relative, in the held-out loss
_MAX_STALLED_ROUNDS = 5


def boost_components(booster: Booster, components: Sequence[Component], max_rounds: int) -> float:
    """Boost `components` from the intercepts until the held-out loss stalls, and return that loss.

    A component's share of the steps grows with its recent gain on the held-out rows, so one that
    only fits noise gets few.
    """
    booster.restart(components)
    component_count = len(components)
    indices = np.arange(component_count)
    round_steps = max(min(_MIN_ROUND_STEPS, 2 * component_count), component_count // 2)
    best_loss = reference_loss = booster.compute_loss()
    checkpoint = booster.save_checkpoint()
    gains = np.zeros(component_count)
    credits = booster.rng.random(component_count)
    step_counts = np.ones(component_count, np.int64)
    stalled_rounds = 0
    for round_index in range(max_rounds):
        schedule = booster.rng.permutation(indices.repeat(step_counts))
        gain_sums = np.bincount(schedule, booster.run_steps(schedule), component_count)
        smoothing = 1 - (1 - _GAIN_SMOOTHING) ** step_counts if round_index else 1.0
        gains += smoothing * (gain_sums / np.maximum(step_counts, 1) - gains)

        loss = booster.compute_loss()
        if loss < best_loss or not booster.holds_out:
            best_loss, checkpoint = loss, booster.save_checkpoint()
        stalled_rounds += 1
        if loss < reference_loss * (1 - _MIN_IMPROVEMENT):
            reference_loss, stalled_rounds = loss, 0
        if stalled_rounds >= _MAX_STALLED_ROUNDS and booster.holds_out:
            break

        priorities = np.maximum(gains, 1e-9) ** _GAIN_EXPONENT
        shares = (1 - _UNIFORM_SHARE) * priorities / priorities.sum()
        shares += _UNIFORM_SHARE / component_count
        credits += np.minimum(shares * round_steps, _MAX_STEPS_PER_ROUND)
        step_counts = credits.astype(np.int64)
        credits -= step_counts
    booster.restore_checkpoint(checkpoint)
    return best_loss
