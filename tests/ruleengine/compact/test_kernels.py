"""Checks the kernels of the compact search against reference implementations."""

from itertools import combinations

import numpy as np
import pytest

from ruleengine.compact.encoding import build_membership_matrix, fit_term_encoders
from ruleengine.compact.kernels.candidates import (
    add_to_pool,
    compute_row_gains,
    find_best_conditions,
    run_weighted_covering,
)
from ruleengine.compact.kernels.fitness import (
    FEATURE_COLUMN,
    MASK_COLUMN,
    TOP_SCORE_ROWS,
    RulePool,
    compute_loss,
    compute_loss_with_rule,
    compute_top_scores,
    remove_rule_scores,
    score_rule,
)
from ruleengine.compact.kernels.optimization import refine_conditions, select_rules, tune_peaks
from ruleengine.compact.problem import choose_search_config
from ruleengine.core.features import CategoricalFeature
from ruleengine.preprocessing.dataset import prepare_training_data, rank_within_class
from ruleengine.preprocessing.schema_inference import ColumnOptions
from ruleengine.rules.kernels.layout import build_layout, pack_antecedents
from ruleengine.rules.kernels.membership import compute_firing_strengths
from ruleengine.utils.typing import as_readonly
from tests.support import reference
from tests.support.datasets import generate_mixed_data

ROW_COUNT, CLASS_COUNT = 120, 3
NO_MEMBERS = np.zeros(0, np.int64)
NO_CONDITION = np.zeros((3, 2), np.int64)


class SearchProblem:
    """A weighted membership matrix of mixed data, and a rule pool that was mined from it."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        weights = self.rng.uniform(0.2, 2, ROW_COUNT)
        base_manifest, self.dataset, *_ = prepare_training_data(
            *generate_mixed_data(ROW_COUNT, seed),
            weights,
            None,
            ColumnOptions(),
            drop_columns=False,
        )
        self.encoders = fit_term_encoders(base_manifest.features, self.dataset, 3 + seed)
        matrix = build_membership_matrix(
            self.encoders,
            self.dataset,
            CLASS_COUNT,
            3 + seed,
            choose_search_config(ROW_COUNT, 6, CLASS_COUNT, None),
        )
        self.matrix = matrix._replace(rule_penalty=0.004, condition_penalty=0.002)
        self.row_positions = matrix.class_offsets[self.dataset.class_indices] + rank_within_class(
            self.dataset.class_indices
        )
        pool = RulePool.create_empty(100, len(matrix.weights))
        self.pool = pool.get_prefix(
            run_weighted_covering(
                self.matrix, pool, 0, NO_MEMBERS, np.arange(9) % CLASS_COUNT, seed
            )
        )

    def compute_best_scores(self, members):
        """Return each row's best score for its own class, and for another."""
        scores = self.pool.scores[members][:, self.row_positions].astype(np.float64)
        agrees = self.pool.class_indices[members, np.newaxis] == self.dataset.class_indices
        return (scores * agrees).max(axis=0, initial=0), (scores * ~agrees).max(axis=0, initial=0)

    def compute_loss(self, members):
        return np.average(
            compute_row_losses(*self.compute_best_scores(members)), weights=self.dataset.weights
        )

    def compute_cost(self, members):
        return self.compute_loss(members) + self.pool.penalties[members].sum()

    def compute_top_scores(self, members):
        top_scores = np.empty((TOP_SCORE_ROWS, len(self.matrix.weights)), np.float32)
        compute_top_scores(self.matrix, self.pool, members, top_scores)
        return top_scores

    def check_scores(self, members):
        for member in members:
            scores = np.empty(len(self.matrix.weights), np.float32)
            class_index = score_rule(self.matrix, self.pool.rules[member], scores)
            assert class_index == self.pool.class_indices[member]
            assert (scores == self.pool.scores[member]).all()


def compute_row_losses(correct_scores, incorrect_scores):
    errors = np.clip(
        0.5
        - 1.25
        * (correct_scores - incorrect_scores - 0.03)
        / (correct_scores + incorrect_scores + 0.03),
        0,
        1,
    )
    return errors**2 * (2 - errors)


def decode_value(feature, number):
    if np.isnan(number):
        return None
    is_category_index = isinstance(feature, CategoricalFeature) and not feature.is_numeric
    return feature.categories[int(number)] if is_category_index else number


@pytest.fixture(params=range(4))
def problem(request):
    return SearchProblem(request.param)


def test_matrix_scores_match_decoded_rules(problem):
    rules = problem.pool.rules[::3]
    masks = [
        (rules[..., MASK_COLUMN] * (rules[..., FEATURE_COLUMN] == feature)).sum(axis=1)
        for feature in range(6)
    ]
    triples = zip(problem.encoders, masks, problem.matrix.peak_indices, strict=True)
    decoded = [
        encoder.decode_masks(feature_masks.tolist(), peaks)
        for encoder, feature_masks, peaks in triples
    ]
    features = [feature for feature, _ in decoded]
    terms = np.array([terms for _, terms in decoded]).T
    examples = [
        list(map(decode_value, features, row, strict=True)) for row in problem.dataset.rows.tolist()
    ]
    expected_strengths = np.array(
        [
            [
                float(reference.compute_firing_strength(features, rule, example, "product"))
                for example in examples
            ]
            for rule in terms.tolist()
        ]
    )
    layout = build_layout(features)
    packed_antecedents = pack_antecedents(layout, terms)
    rows = as_readonly(problem.dataset.rows)
    assert compute_firing_strengths(layout, packed_antecedents, rows, False) == pytest.approx(
        expected_strengths
    )
    minimum_strengths = [
        reference.compute_firing_strength(features, terms[-1].tolist(), example, "minimum")
        for example in examples
    ]
    assert compute_firing_strengths(layout, packed_antecedents, rows, True)[-1] == pytest.approx(
        np.array(minimum_strengths, float)
    )

    sums = (expected_strengths * problem.dataset.weights) @ np.eye(CLASS_COUNT)[
        problem.dataset.class_indices
    ]
    largest = sums.max(axis=1)
    total = sums.sum(axis=1)
    certainties = (largest - (total - largest) / (CLASS_COUNT - 1)) / total
    # Decoding rounds the peaks, hence the tolerances.
    assert sums[np.arange(len(sums)), problem.pool.class_indices[::3]] == pytest.approx(
        largest, rel=0.02
    )
    scores = problem.pool.scores[::3, problem.row_positions]
    assert scores == pytest.approx(expected_strengths * certainties[:, np.newaxis], abs=0.02)


def test_incremental_losses_match_reference(problem):
    extra, *members = problem.rng.permutation(len(problem.pool.class_indices))[:8]
    members = np.array(members)
    matrix = problem.matrix
    pool = problem.pool
    top_scores = problem.compute_top_scores(members)
    rest = np.empty((2, len(matrix.weights)), np.float32)
    assert compute_loss(matrix, top_scores) == pytest.approx(
        problem.compute_loss(members), abs=1e-5
    )
    added = compute_loss_with_rule(
        matrix, top_scores, pool.scores[extra], pool.class_indices[extra]
    )
    assert added == pytest.approx(problem.compute_loss([*members, extra]), abs=1e-5)
    for member in members:
        remove_rule_scores(
            matrix, top_scores, pool.scores[member], pool.class_indices[member], rest
        )
        assert compute_loss(matrix, rest) == pytest.approx(
            problem.compute_loss(members[members != member]), abs=1e-5
        )


def test_row_gains_are_bounded_by_loss_changes(problem):
    members = np.arange(0, 20, 3)
    row_gains = np.empty(len(problem.matrix.weights), np.float32)
    compute_row_gains(problem.matrix, problem.compute_top_scores(members), 1, 0, row_gains)
    correct_scores, incorrect_scores = problem.compute_best_scores(members)
    current_losses = compute_row_losses(correct_scores, incorrect_scores)
    is_target_class = problem.dataset.class_indices == 1
    actual = row_gains[problem.row_positions] / problem.matrix.weights[
        problem.row_positions
    ] - np.where(is_target_class, 0.01, 0.1)
    low, high = (
        np.where(
            is_target_class,
            current_losses - compute_row_losses(correct_scores + score, incorrect_scores),
            compute_row_losses(correct_scores, incorrect_scores + score) - current_losses,
        )
        for score in (0.15, 0.65)
    )
    assert ((low - 1e-5 <= actual) & (actual <= high + 1e-5)).all()


def test_best_conditions_are_optimal_ranges_in_order(problem):
    matrix = problem.matrix
    row_gains = problem.matrix.weights * problem.rng.random(1, np.float32)
    is_target_class = np.repeat(np.arange(CLASS_COUNT), np.diff(matrix.class_offsets)) == 0
    gains = np.split(
        matrix.degrees @ np.where(is_target_class, row_gains, -row_gains), matrix.term_offsets[1:-1]
    )
    conditions = find_best_conditions(matrix, NO_CONDITION, row_gains, 0, 1.0, 6)
    condition_gains = {
        feature: sum(gain for term, gain in enumerate(gains[feature]) if mask >> term & 1)
        for feature, mask in conditions.tolist()
    }
    assert len(condition_gains) == 6
    assert np.diff(list(condition_gains.values())).max() < 1e-6
    for feature in (0, 1):  # the continuous features without missing values
        labels = gains[feature][1:]
        spans = set(combinations(range(len(labels) + 1), 2)) - {(0, len(labels))}
        assert condition_gains[feature] == pytest.approx(
            max(labels[a:b].sum() for a, b in spans), abs=1e-6
        )


def test_add_to_pool_skips_duplicate_rules(problem):
    pool = RulePool.create_empty(200, len(problem.matrix.weights))
    duplicates = np.concatenate([problem.pool.rules, problem.pool.rules[:, ::-1]])
    assert add_to_pool(problem.matrix, pool, 0, duplicates) == len(problem.pool.rules)


@pytest.mark.parametrize("max_rules", [1, 3])
def test_select_rules_finds_minimum_cost_subset(problem, max_rules):
    problem.pool = RulePool._make(array[::3][:10].copy() for array in problem.pool)
    subsets = (subset for size in range(max_rules) for subset in combinations(range(10), size + 1))
    min_cost = min(problem.compute_cost(list(subset)) for subset in subsets)
    members = select_rules(problem.matrix, problem.pool, 0, max_rules, 200, 5, 1)
    assert len(members) <= max_rules
    assert problem.compute_cost(members) == pytest.approx(min_cost, abs=1e-5)


def test_refinement_and_tuning_reduce_cost_and_keep_peak_spacing(problem):
    matrix = problem.matrix
    members = np.unique(problem.pool.class_indices, return_index=True)[1]
    costs = [problem.compute_cost(members)]
    for stride in (0.3, 0.1, 0.02):
        refine_conditions(matrix, problem.pool, members, 0)
        costs.append(problem.compute_cost(members))
        tune_peaks(matrix, problem.pool, members, stride)
        costs.append(problem.compute_cost(members))
        problem.check_scores(members)
    steps = np.diff(costs)
    assert steps.max() < 1e-6
    assert max(steps[::2].sum(), steps[1::2].sum()) < 0
    for feature in np.flatnonzero(matrix.min_peak_distances):
        peaks = matrix.peak_indices[feature, : problem.encoders[feature].label_count]
        assert np.diff(peaks).min() >= matrix.min_peak_distances[feature]
        assert 0 <= peaks[0] < peaks[-1] < matrix.peak_candidate_counts[feature]
