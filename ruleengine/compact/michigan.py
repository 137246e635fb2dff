"""The weighted Michigan genetic algorithm, in which each individual is one rule."""

from typing import NamedTuple

import numpy as np

from ruleengine.compact.problem import AntecedentSet, SearchProblem
from ruleengine.core.features import (
    CategoricalFeature,
    ContinuousFeature,
    Feature,
    FuzzyLabel,
    count_terms,
)
from ruleengine.core.learner import ProgressCallback
from ruleengine.core.predictions import NO_CLASS
from ruleengine.preprocessing.dataset import Dataset, subsample_stratified
from ruleengine.preprocessing.schema_inference import find_category_indices
from ruleengine.rules.class_sums import sum_firing_strengths
from ruleengine.rules.kernels.layout import ANY, FIRST_TERM, MISSING, build_layout, pack_antecedents
from ruleengine.rules.kernels.membership import compute_firing_strengths
from ruleengine.rules.kernels.statistics import compute_consequents
from ruleengine.rules.rule_set import get_mean_penalty_divisor
from ruleengine.utils.typing import BoolArray, Float64Array, Int32Array, Int64Array, as_readonly

MICHIGAN_DEFAULT_MAX_RULES = 20

_EXPECTED_CONDITION_COUNT = 3
_MAX_ROWS = 20_000
_TIE_TOLERANCE = 1e-12  # scores with a smaller relative difference are tied
_PROGRESS_REPORT_COUNT = 5

# The 14 triangles of the partitions with 2 to 5 labels, as (index, label count), ordered by peak.
_TRIANGLES = sorted(
    ((index, label_count) for label_count in range(2, 6) for index in range(label_count)),
    key=lambda triangle: triangle[0] / (triangle[1] - 1),
)
_PEAK_INDICES = np.array([index for index, _ in _TRIANGLES])
_INTERVAL_COUNTS = np.array([label_count - 1 for _, label_count in _TRIANGLES])


class GeneticParams(NamedTuple):
    generation_count: int
    replacement_count: int
    crossover_rate: float
    mutation_rate: float


class PopulationEvaluation(NamedTuple):
    """The performance of a population on the training rows."""

    class_indices: Int32Array  # (rule_count,): the consequents
    certainties: Float64Array  # (rule_count,): 0 for a rule without a consequent
    fitness: Float64Array  # (rule_count,)
    predictions: Int64Array  # (row_count,): NO_CLASS for a rejected row
    is_incorrect: BoolArray  # (row_count,): misclassified or rejected
    cost: float


class MichiganSearch:
    def __init__(self, problem: SearchProblem, params: GeneticParams) -> None:
        self._problem = problem
        self._params = params
        self._rng = problem.rng
        self._dataset = subsample_stratified(problem.dataset, _MAX_ROWS)
        self._rows = as_readonly(self._dataset.rows)
        self._features: list[Feature] = [
            _add_triangular_labels(feature) if isinstance(feature, ContinuousFeature) else feature
            for feature in problem.features
        ]
        self._layout = build_layout(self._features)
        self._term_counts = np.array(list(map(count_terms, self._features)))
        self._condition_probability = _EXPECTED_CONDITION_COUNT / max(
            len(self._features), _EXPECTED_CONDITION_COUNT + 1
        )

    def search_antecedents(self, progress: ProgressCallback) -> AntecedentSet:
        """Return the rules of the lowest-cost generation that have a consequent."""
        generation_count = self._params.generation_count
        report_interval = max(1, generation_count // _PROGRESS_REPORT_COUNT)
        all_rows = np.ones(self._dataset.row_count, np.bool_)
        rules = self._generate_from_rows(all_rows, self._problem.max_rules)
        strengths = self._compute_firing_strengths(rules)
        best_rules = rules[:0]
        min_cost = np.inf
        for generation in range(generation_count + 1):
            # Sort by antecedent code, which is the order in which inference breaks ties.
            order = np.lexsort(rules.T[::-1])
            rules, strengths = rules[order], strengths[order]
            evaluation = evaluate_population(strengths, self._dataset, self._problem.class_count)
            if evaluation.cost < min_cost:
                best_rules = rules[evaluation.certainties > 0]
                min_cost = evaluation.cost
            if generation % report_interval == 0:
                progress(
                    f"Generation {generation} of {generation_count}: lowest cost {min_cost:.6g}"
                )
            if generation < generation_count:
                ranking = np.argsort(evaluation.fitness, kind="stable")
                worst_indices = ranking[: self._params.replacement_count]
                offspring = self._generate_offspring(rules, evaluation, len(worst_indices))
                rules[worst_indices] = offspring
                strengths[worst_indices] = self._compute_firing_strengths(rules[worst_indices])
        column_indices = np.flatnonzero((best_rules != ANY).any(axis=0)).tolist() or [0]
        features = [self._features[column] for column in column_indices]
        return AntecedentSet(column_indices, features, best_rules[:, column_indices])

    def _compute_firing_strengths(self, rules: Int64Array) -> Float64Array:
        packed_antecedents = pack_antecedents(self._layout, rules)
        return compute_firing_strengths(self._layout, packed_antecedents, self._rows, False)

    def _generate_offspring(
        self, rules: Int64Array, evaluation: PopulationEvaluation, offspring_count: int
    ) -> Int64Array:
        """Generate half of the rules from incorrect rows, and half by crossover and mutation."""
        heuristic_count = 0
        if evaluation.is_incorrect.any():  # an odd count is rounded at random
            heuristic_count = (offspring_count + int(self._rng.integers(2))) // 2
        offspring: list[Int64Array] = []
        if heuristic_count:
            offspring.extend(self._generate_from_rows(evaluation.is_incorrect, heuristic_count))
        while len(offspring) < offspring_count:
            children = self._apply_crossover(rules, evaluation.fitness)
            offspring.extend(map(self._mutate_rule, children))
        return np.array(offspring[:offspring_count])

    def _apply_crossover(self, rules: Int64Array, fitness: Float64Array) -> Int64Array:
        """Return two children, by binary tournament selection and one-point crossover."""
        first, second = self._rng.integers(len(rules), size=(2, 2))
        children: Int64Array = rules[np.where(fitness[first] >= fitness[second], first, second)]
        if rules.shape[1] > 1 and self._rng.random() < self._params.crossover_rate:
            crossover_point = self._rng.integers(1, rules.shape[1])
            children[:, crossover_point:] = children[::-1, crossover_point:].copy()
        return children

    def _mutate_rule(self, rule: Int64Array) -> Int64Array:
        """Mutate terms, mostly to ANY; otherwise rules over many features would match no row."""
        mutation_draws, condition_draws = self._rng.random((2, len(rule)))
        random_terms = FIRST_TERM + self._rng.integers(self._term_counts)
        new_terms = np.where(condition_draws < self._condition_probability, random_terms, ANY)
        return np.where(mutation_draws < self._params.mutation_rate, new_terms, rule)

    def _generate_from_rows(self, row_mask: BoolArray, rule_count: int) -> Int64Array:
        """Return rules that each match one row, drawn by weight from those in `row_mask`."""
        weights = self._dataset.weights * row_mask
        feature_count = len(self._features)
        rules = np.full((rule_count, feature_count), ANY, np.int64)
        rows = self._rows[self._rng.choice(len(weights), rule_count, p=weights / weights.sum())]
        for rule, row in zip(rules, rows, strict=True):
            condition_count = max(1, self._rng.binomial(feature_count, self._condition_probability))
            for column in self._rng.choice(feature_count, condition_count, replace=False):
                rule[column] = self._sample_matching_term(self._features[column], row[column])
        return rules

    def _sample_matching_term(self, feature: Feature, value: float) -> int:
        """Draw a term with a probability proportional to the membership degree of `value`."""
        if np.isnan(value):
            return MISSING
        if isinstance(feature, CategoricalFeature):
            return FIRST_TERM + int(find_category_indices(feature, np.array([value]))[0])
        scaled_value = (value - feature.low) / (feature.high - feature.low or 1.0)
        degrees = np.maximum(0, 1 - np.abs(scaled_value * _INTERVAL_COUNTS - _PEAK_INDICES))
        return FIRST_TERM + int(self._rng.choice(len(degrees), p=degrees / degrees.sum()))


def evaluate_population(
    firing_strengths: Float64Array, dataset: Dataset, class_count: int
) -> PopulationEvaluation:
    """Evaluate rules by their `firing_strengths`, (rule_count, row_count).

    A tie between rules goes to the lowest index.
    """
    rule_stats = sum_firing_strengths(firing_strengths, dataset, class_count)
    penalty_divisor = get_mean_penalty_divisor(class_count)
    consequents, certainties = compute_consequents(rule_stats, penalty_divisor)
    scores = firing_strengths * certainties[:, np.newaxis]
    max_scores = scores.max(axis=0)
    winners = (scores >= max_scores * (1 - _TIE_TOLERANCE)).argmax(axis=0)
    is_covered = max_scores > 0
    predictions = np.where(is_covered, consequents[winners], NO_CLASS)
    is_incorrect = predictions != dataset.class_indices
    rewards = np.where(is_incorrect, -dataset.weights, dataset.counts) * is_covered
    fitness = np.bincount(winners, rewards, len(firing_strengths)).astype(np.float64)
    cost = float(dataset.weights[is_incorrect].sum())
    return PopulationEvaluation(consequents, certainties, fitness, predictions, is_incorrect, cost)


def _add_triangular_labels(feature: ContinuousFeature) -> ContinuousFeature:
    """Add `_TRIANGLES`. The outer labels are shoulders, so that they cover out-of-range values."""

    def compute_peak(index: int, label_count: int) -> float | None:
        if not 0 <= index < label_count:
            return None
        return float(np.interp(index / (label_count - 1), [0, 1], [feature.low, feature.high]))

    labels = tuple(
        FuzzyLabel(
            name=f"level {index + 1} of {label_count}",
            left=compute_peak(index - 1, label_count),
            peak=compute_peak(index, label_count) or 0.0,
            right=compute_peak(index + 1, label_count),
        )
        for index, label_count in _TRIANGLES
    )
    return feature.with_labels(labels)
