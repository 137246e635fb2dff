"""Scores a candidate's rules on held-out rows, and fits class weights and calibration to them."""

from collections.abc import Iterable
from functools import cached_property
from itertools import product, starmap
from typing import NamedTuple

import numpy as np

from ruleengine.core.manifest import HoldoutSummary
from ruleengine.metrics.scores import (
    PER_CLASS_METRICS,
    RANKING_METRICS,
    Metric,
    score_predictions,
    score_ranking,
    summarize_holdout,
)
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.rules.index import make_calibration_params
from ruleengine.rules.kernels.layout import count_conditions
from ruleengine.rules.kernels.statistics import (
    EXAMPLE_COUNT,
    FIRST_SUM,
    compute_probabilities,
)
from ruleengine.rules.model import RuleBase
from ruleengine.rules.rule_set import RuleSet
from ruleengine.rules.settings import Calibration
from ruleengine.rules.training.builder import RuleBaseBuilder
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array

_POWER_GRID = (1.0, 0.8, 1.25, 0.6, 1.6, 2.0)
_HIGH_POWER_GRID = (2.0, 3.0, 4.5)  # for wide rules, whose class fractions are underconfident
_PSEUDO_COUNT_GRID = (0.0, 0.03, 0.1, 0.3, 1.0, 3.0)
_BISECTION_STEPS = 12
_PRIOR_ROW_COUNT = 2.0  # pseudo-rows, half of them uninformative, so a mixture weight is never 1
_BALANCING_EXPONENTS = (0.0, 0.25, 0.5, 0.75, 1.0)  # applied to the inverse class frequencies


class ValidationFold(NamedTuple):
    rule_set: RuleSet
    training_set: Dataset
    holdout_set: Dataset


class _HoldoutPredictions(NamedTuple):
    """Arrays with an element, or a row, for each held-out row."""

    y_true: Int64Array
    weights: Float64Array
    y_pred: AnyArray
    is_covered: BoolArray
    has_rule: BoolArray
    rule_stats: Float64Array  # of the predicting rule, or the class totals if there is none


class ValidationResult:
    """The holdout score of a candidate, over all its folds.

    With `tune_class_weights` and a per-class metric, `class_weight_multipliers` holds the factors
    for the class weights that maximize the metric. Otherwise they are all 1.
    """

    def __init__(
        self,
        folds: Iterable[ValidationFold],
        builder: RuleBaseBuilder,
        metric: Metric,
        tune_class_weights: bool,
    ) -> None:
        self.condition_count = 0
        self._metric = metric
        fold_predictions = []
        for rule_set, training_set, holdout_set in folds:
            model = builder.build_from_dataset(rule_set, training_set)
            table = model.table
            self.condition_count += count_conditions(table.layout, table.packed_antecedents)
            fold_predictions.append(_predict_holdout(model, rule_set, holdout_set))
        columns = zip(*fold_predictions, strict=True)
        self._predictions = untuned = _HoldoutPredictions(*map(np.concatenate, columns))
        self._class_weights = builder.class_weights
        self.class_weight_multipliers = np.ones(len(builder.class_weights))
        if tune_class_weights and metric in PER_CLASS_METRICS:
            self._tune_class_weights(metric, table.class_totals)
        if metric in RANKING_METRICS:
            params = make_calibration_params(self.calibration)
            probabilities = compute_probabilities(untuned.rule_stats, untuned.is_covered, params)
            self.score = score_ranking(metric, untuned.y_true, probabilities, untuned.weights)
        else:
            y_true, y_pred = untuned.y_true, self._predictions.y_pred
            weights = untuned.weights * self._class_weights[y_true]
            self.score = score_predictions(metric, y_true, y_pred, weights)

    def _tune_class_weights(self, metric: Metric, class_totals: Float64Array) -> None:
        untuned = self._predictions
        max_total = class_totals.max()
        inverse_frequencies = max_total / np.where(class_totals > 0, class_totals, max_total)

        def reweight_predictions(exponent: float) -> _HoldoutPredictions:
            column_factors = [*[1.0] * FIRST_SUM, *inverse_frequencies**exponent]
            rule_stats = untuned.rule_stats * column_factors
            consequents = rule_stats[:, FIRST_SUM:].argmax(axis=1)
            y_pred = np.where(untuned.has_rule, consequents, untuned.y_pred)
            return untuned._replace(rule_stats=rule_stats, y_pred=y_pred)

        def score_exponent(exponent: float) -> float:
            y_pred = reweight_predictions(exponent).y_pred
            return score_predictions(metric, untuned.y_true, y_pred, untuned.weights)

        best_exponent = max(_BALANCING_EXPONENTS, key=score_exponent)
        self._predictions = reweight_predictions(best_exponent)
        self.class_weight_multipliers = inverse_frequencies**best_exponent

    @cached_property
    def calibration(self) -> Calibration:
        y_true, weights, _, is_covered, has_rule, rule_stats = self._predictions
        weights = weights * (self._class_weights * self.class_weight_multipliers)[y_true]
        return fit_calibration(
            rule_stats[has_rule], is_covered[has_rule], y_true[has_rule], weights[has_rule]
        )

    @property
    def row_count(self) -> int:
        return len(self._predictions.y_true)

    @property
    def minority_row_count(self) -> int:
        """The number of held-out rows outside the most frequent class."""
        return self.row_count - int(np.bincount(self._predictions.y_true).max())

    def to_summary(self) -> HoldoutSummary:
        y_true, weights, y_pred, is_covered, *_ = self._predictions
        accuracy = score_predictions("accuracy", y_true, y_pred, weights)
        coverage = float(np.average(is_covered, weights=weights))
        return summarize_holdout(y_true, weights, accuracy, coverage, self._metric, self.score)


def _predict_holdout(model: RuleBase, rule_set: RuleSet, dataset: Dataset) -> _HoldoutPredictions:
    rows = dataset.rows.take(rule_set.column_indices, axis=1)
    predictions = model.classify_rows(rows).predictions
    has_rule = predictions["entry_index"] >= 0
    default_stats = [*[0.0] * FIRST_SUM, *model.table.class_totals]
    rule_stats = np.tile(default_stats, (len(has_rule), 1))
    rule_stats[has_rule] = model.table.rule_stats[predictions["entry_index"][has_rule]]
    return _HoldoutPredictions(
        y_true=dataset.class_indices,
        weights=dataset.weights,
        y_pred=predictions["class_index"],
        is_covered=predictions["covered"],
        has_rule=has_rule,
        rule_stats=rule_stats,
    )


def _fit_mixture_weight(
    probabilities: Float64Array, uniform: Float64Array, weights: Float64Array
) -> tuple[float, float]:
    """Return the MAP weight of `probabilities` in a mixture with `uniform`, and its log-likelihood.

    Both arrays hold the probability of each row's true class.
    """
    differences = probabilities - uniform
    low, high = 0.001, 1.0
    for _ in range(_BISECTION_STEPS):
        # Bisect on the derivative. The geometric midpoint of 1 - weight is more precise near 1.
        middle = 1 - np.sqrt((1 - low) * max(1 - high, 1e-6))
        derivative = (weights * differences / (uniform + middle * differences)).sum()
        derivative += _PRIOR_ROW_COUNT / 2 * (1 / middle - 1 / (1 - middle))
        low, high = (middle, high) if derivative > 0 else (low, middle)
    return low, float((weights * np.log(uniform + low * differences)).sum())


def fit_calibration(
    rule_stats: Float64Array, is_covered: BoolArray, y_true: Int64Array, weights: Float64Array
) -> Calibration:
    """Fit calibration by likelihood. `rule_stats` are those of each row's predicting rule."""
    class_sums = rule_stats[:, FIRST_SUM:]
    example_counts = rule_stats[:, EXAMPLE_COUNT]
    ratios = class_sums / class_sums.max(axis=1, keepdims=True)
    weights = weights * (len(weights) / max(weights.sum(), 1e-300))
    uniform = np.full(len(y_true), 1 / class_sums.shape[1])
    true_class_fractions = {}
    for power in {*_POWER_GRID, *_HIGH_POWER_GRID}:
        powered = np.power(ratios, power, out=np.zeros_like(ratios), where=ratios > 0)
        true_class_fractions[power] = powered[np.arange(len(y_true)), y_true] / powered.sum(axis=1)

    def fit_candidate(power: float, pseudo_count: float) -> tuple[float, Calibration]:
        differences = true_class_fractions[power] - uniform
        probabilities = uniform + differences * example_counts / (example_counts + pseudo_count)
        covered_weight, covered_log_likelihood = _fit_mixture_weight(
            probabilities[is_covered], uniform[is_covered], weights[is_covered]
        )
        uncovered_weight, uncovered_log_likelihood = _fit_mixture_weight(
            probabilities[~is_covered], uniform[~is_covered], weights[~is_covered]
        )
        calibration = Calibration(
            power=power,
            doubt=pseudo_count,
            covered=covered_weight,
            uncovered=min(covered_weight, uncovered_weight),
        )
        return covered_log_likelihood + uncovered_log_likelihood, calibration

    def search_grid(powers: Iterable[float], pseudo_counts: Iterable[float]) -> Calibration:
        candidates = starmap(fit_candidate, product(powers, pseudo_counts))
        _, calibration = max(candidates, key=lambda candidate: candidate[0])
        return calibration

    best = search_grid([1.0], _PSEUDO_COUNT_GRID)
    best = search_grid(_POWER_GRID, [best.doubt])
    if best.power == max(_POWER_GRID):
        best = search_grid(_HIGH_POWER_GRID, [best.doubt])
    return best
