"""Predicts the next class from the preceding ones, so that learning can discount label order.

The prediction is a Bayesian mixture, with fixed-share switching, of the long-run class prior and
of class frequencies over shorter horizons.
"""

from typing import NamedTuple

from ruleengine.additive.online.kernels.gradient import normalize_sum
from ruleengine.jit.compile import inline
from ruleengine.utils.typing import Float64Array

FREQUENCY_RATES = (1 / 64, 1 / 8, 1.0)
COMPONENT_COUNT = 1 + len(FREQUENCY_RATES)  # component 0 is the prior
PRIOR_DECAY = 1 / 2000  # for each example outside a run
SWITCH_PROBABILITIES = (1e-3, 1e-4, 1e-4, 1e-4)  # to each component, after each example
MIN_PROBABILITY = 1e-9


class ClassMix(NamedTuple):
    # Two sets of mixture weights, each (COMPONENT_COUNT,): those that predict the classes best
    # alone, and those that do so as a correction of the model's probabilities.
    label_posteriors: Float64Array
    offset_posteriors: Float64Array
    # (class_count, COMPONENT_COUNT): decayed example counts for the prior, and then frequencies
    components: Float64Array


@inline
def compute_prior(mix: ClassMix, prior: Float64Array) -> None:
    total_count = mix.components[:, 0].sum()
    for class_index in range(len(prior)):
        prior[class_index] = mix.components[class_index, 0] / total_count if total_count else 0.0


@inline
def _get_frequency(mix: ClassMix, prior: Float64Array, class_index: int, component: int) -> float:
    return float(mix.components[class_index, component] if component else prior[class_index])


@inline
def compute_run_strength(mix: ClassMix, prior: Float64Array) -> float:
    """Return 0 in a shuffled stream, and 1 if the next class is certain from the preceding ones."""
    prior_impurity = local_impurity = 1.0
    for class_index in range(len(prior)):
        probability = 0.0
        for component in range(COMPONENT_COUNT):
            frequency = _get_frequency(mix, prior, class_index, component)
            probability += mix.label_posteriors[component] * frequency
        prior_impurity -= prior[class_index] ** 2
        local_impurity -= probability**2
    if prior_impurity < MIN_PROBABILITY:
        return 1.0
    return min(max(1.0 - local_impurity / prior_impurity, 0.0), 1.0)


@inline
def _switch_components(posteriors: Float64Array) -> None:
    normalize_sum(posteriors)
    for component in range(COMPONENT_COUNT):
        posteriors[component] += SWITCH_PROBABILITIES[component]
    normalize_sum(posteriors)


@inline
def apply_label_offset(
    mix: ClassMix,
    prior: Float64Array,
    true_class: int,
    probabilities: Float64Array,
    output: Float64Array,
    scratch: Float64Array,
) -> None:
    """Write `probabilities` as they are under the local class mix, then observe `true_class`."""
    output[:] = 0.0
    for component in range(COMPONENT_COUNT):
        for class_index in range(len(prior)):
            frequency = max(_get_frequency(mix, prior, class_index, component), MIN_PROBABILITY)
            ratio = frequency / max(prior[class_index], MIN_PROBABILITY)
            scratch[class_index] = probabilities[class_index] * ratio
        normalize_sum(scratch)
        for class_index in range(len(prior)):
            output[class_index] += mix.offset_posteriors[component] * scratch[class_index]
        mix.offset_posteriors[component] *= scratch[true_class] + MIN_PROBABILITY
    _switch_components(mix.offset_posteriors)


@inline
def update_class_mix(
    mix: ClassMix, prior: Float64Array, true_class: int, prior_decay: float, count: float
) -> None:
    """Observe `true_class`, which adds `count` to the prior after that has decayed."""
    for component in range(COMPONENT_COUNT):
        likelihood = _get_frequency(mix, prior, true_class, component)
        mix.label_posteriors[component] *= likelihood + MIN_PROBABILITY
    _switch_components(mix.label_posteriors)

    components = mix.components
    for class_index in range(len(components)):
        is_true_class = class_index == true_class
        components[class_index, 0] *= 1.0 - prior_decay
        for index, rate in enumerate(FREQUENCY_RATES):
            frequency = components[class_index, index + 1]
            frequency += rate * (is_true_class - frequency)
            # Subnormal numbers are slow.
            components[class_index, index + 1] = frequency if frequency > MIN_PROBABILITY else 0.0
    components[true_class, 0] += count
