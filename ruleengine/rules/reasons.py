"""Reasons and feature importances of a model with a winning rule; see docs/methods-reasons.md."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from ruleengine.core.features import ContinuousFeature, Feature
from ruleengine.core.predictions import PREDICTION_DTYPE
from ruleengine.rules.competitors import (
    Candidates,
    compute_priorities,
    normalize_importances,
    select_candidates,
)
from ruleengine.rules.kernels.layout import AntecedentLayout
from ruleengine.rules.kernels.mismatch import build_candidate_args, generate_matching_rows
from ruleengine.rules.kernels.separation import compute_separations
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT
from ruleengine.rules.reason_text import ReasonFormatter
from ruleengine.rules.table import get_weights
from ruleengine.utils.typing import AnyArray, Float64Array, Int32Array, Int64Array, as_readonly


def make_rule_candidates(
    rules: Int64Array, rule_stats: Float64Array, consequents: Int32Array
) -> Candidates:
    """Return all of `rules`, to select from. A pinned rule counts as one example."""
    example_counts = rule_stats[:, EXAMPLE_COUNT]
    example_counts = np.where(example_counts > 0, example_counts, 1.0)
    return Candidates(rules, compute_priorities(example_counts, get_weights(rules)), consequents)


def _format_half_steps(features: Sequence[Feature], feature_index: int) -> list[str]:
    """Format a feature's peaks, as rules show them, and the midpoints between them."""
    feature = features[feature_index]
    assert isinstance(feature, ContinuousFeature)
    peaks = sorted({label.peak for label in feature.labels})
    midpoints = [(lower + upper) / 2 for lower, upper in pairwise(peaks)]
    texts = [""] * (len(peaks) + len(midpoints))
    texts[::2], texts[1::2] = feature.format_values(peaks), feature.format_values(midpoints)
    return texts


def create_reason_formatter(features: Sequence[Feature]) -> ReasonFormatter:
    """Return the formatter for the condition keys of `CompetingRules.compute_separations`."""
    return ReasonFormatter(features, partial(_format_half_steps, features))


class CompetingRules:
    """Compares winning rules with the candidates among `rules`.

    With `averages_own_class`, the nearest rules of the predicted class replace the winner.
    """

    def __init__(
        self,
        layout: AntecedentLayout,
        rules: Candidates,
        class_count: int,
        *,
        averages_own_class: bool = False,
    ) -> None:
        self._candidates = candidates = select_candidates(rules, layout.masks.shape[1], class_count)
        self._feature_count = len(layout.fields)
        self.kernel_args = build_candidate_args(
            layout,
            candidates.codes,
            candidates.compute_class_offsets(class_count),
            candidates.compute_biases(),
            averages_own_class,
        )

    def compute_separations(
        self,
        rows: Float64Array,
        observed_rows: Float64Array,
        rules: Int64Array,
        rule_indices: Int64Array,
        predictions: AnyArray,
        failures: Int64Array,
    ) -> tuple[Float64Array, Int64Array]:
        """Call the kernel of this name, which describes the arguments. Both rows are read-only."""
        return compute_separations(
            self.kernel_args, rows, observed_rows, rules, rule_indices, predictions, failures
        )

    def compute_feature_importances(self) -> Float64Array:
        """Average the contributions for one row in each candidate, weighted by its priority."""
        antecedents, priorities, class_indices = self._candidates
        rule_count = len(antecedents)
        fractions = np.random.default_rng(0).random((rule_count, self._feature_count))
        rows = as_readonly(generate_matching_rows(self.kernel_args, fractions))
        predictions = np.zeros(rule_count, PREDICTION_DTYPE)
        predictions["class_index"] = class_indices
        separations, _ = self.compute_separations(
            rows, rows, antecedents, np.arange(rule_count), predictions, np.empty((0, 2), np.int64)
        )
        return normalize_importances(priorities @ np.maximum(separations, 0.0))
