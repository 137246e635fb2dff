"""The automatic search, which alternates candidate generation, genetic selection and tuning."""

import math
from collections.abc import Sequence

import numpy as np

from ruleengine.compact.encoding import TermEncoder, build_membership_matrix, fit_term_encoders
from ruleengine.compact.kernels.candidates import (
    MINED_RULE_COUNT,
    add_to_pool,
    run_weighted_covering,
)
from ruleengine.compact.kernels.fitness import (
    FEATURE_COLUMN,
    MASK_COLUMN,
    MAX_CONDITIONS,
    TOP_SCORE_ROWS,
    MembershipMatrix,
    RulePool,
    compute_loss,
    compute_top_scores,
)
from ruleengine.compact.kernels.optimization import (
    prune_rules,
    refine_conditions,
    select_rules,
    tune_peaks,
)
from ruleengine.compact.problem import (
    AntecedentSet,
    SearchProblem,
    choose_search_config,
    is_underdetermined,
)
from ruleengine.core.features import ContinuousFeature, Feature
from ruleengine.core.learner import ProgressCallback
from ruleengine.preprocessing.dataset import Dataset, subsample_stratified
from ruleengine.utils.typing import Float64Array, Int64Array

_MAX_ROWS = 12_000
_MIN_ROWS = 2000
_MAX_CELLS = 10_000_000  # of the membership matrix and the pool's scores together
_SELECTION_EPOCH = 2  # after this epoch, only the search with the best label count continues
_INITIAL_STEP_SIZE = 0.15
_FINAL_STEP_SIZE = 0.03

_COVERINGS_PER_EPOCH = 2
_ITERATIONS_PER_CLASS = 2  # in each covering
_RETAINED_RULE_FRACTION = 0.7  # of the current rules, from which a covering starts
_OFFSPRING_COUNT = 20
_INSERTION_ATTEMPTS = 18  # per child, multiplied by sqrt(class_count)
_CONDITION_PENALTY = 0.5  # relative to the rule penalty
_LABEL_PENALTY = 1.5  # per condition, for each doubling of the intervals between labels

_AUGMENTED_ROW_COUNT = 1200
_SWAP_PROBABILITY = 0.35  # that a value is taken from another row of the same class
_JITTER_SCALE = 0.5  # relative to the difference between two values of the same class


class GeneticSearch:
    """The search on one `MembershipMatrix`. `rules` is the current rule set, with its `loss`."""

    def __init__(
        self,
        matrix: MembershipMatrix,
        effective_row_count: float,
        penalty_scale: float,
        max_rules: int,
        rng: np.random.Generator,
    ) -> None:
        self.matrix = matrix
        self._effective_row_count = effective_row_count
        self._max_rules = max_rules
        self._rng = rng
        self._class_indices = np.flatnonzero(np.diff(matrix.class_offsets))  # non-empty classes
        class_count = len(self._class_indices)
        # A rule can reduce the loss of only one class, so the penalty decreases with their count.
        self._penalty_scale = penalty_scale * math.sqrt(2 / max(2, class_count))
        pool_capacity = _compute_pool_capacity(max_rules, class_count)
        self._pool = RulePool.create_empty(pool_capacity, len(matrix.weights))

        # The initial rule has no conditions, and so predicts the majority class.
        self.rules: Int64Array = np.zeros((1, MAX_CONDITIONS, 2), np.int64)
        class_fractions = np.add.reduceat(matrix.weights, matrix.class_offsets[self._class_indices])
        self.loss = max(0.0, 1 - float(class_fractions.max()))

    def run_epoch(self, step_size: float) -> None:
        """Generate candidates, select and refine rules, and tune the peaks by `step_size`."""
        rule_penalty = self._compute_rule_penalty(self.loss)
        matrix = self.matrix._replace(
            rule_penalty=rule_penalty, condition_penalty=rule_penalty * _CONDITION_PENALTY
        )
        pool = self._pool
        initial_count = pool_size = add_to_pool(matrix, pool, 0, self.rules)
        for _ in range(_COVERINGS_PER_EPOCH):
            is_retained = self._rng.random(initial_count) < _RETAINED_RULE_FRACTION
            class_order = np.tile(self._rng.permutation(self._class_indices), _ITERATIONS_PER_CLASS)
            pool_size = run_weighted_covering(
                matrix, pool, pool_size, np.flatnonzero(is_retained), class_order, self._draw_seed()
            )
        if pool_size == 0:
            return
        attempt_count = int(_INSERTION_ATTEMPTS * math.sqrt(len(self._class_indices)))
        rule_indices = select_rules(
            matrix,
            pool.get_prefix(pool_size),
            initial_count,
            self._max_rules,
            _OFFSPRING_COUNT,
            attempt_count,
            self._draw_seed(),
        )
        refine_conditions(matrix, pool, rule_indices, self._draw_seed())
        tune_peaks(matrix, pool, rule_indices, step_size)
        top_scores = np.empty((TOP_SCORE_ROWS, len(matrix.weights)), np.float32)
        compute_top_scores(matrix, pool, rule_indices, top_scores)
        rule_count, _ = prune_rules(matrix, pool, rule_indices, self._max_rules, top_scores)
        self.rules = pool.rules[rule_indices[:rule_count]]
        self.loss = compute_loss(matrix, top_scores)

    def compute_penalized_loss(self, reference_loss: float) -> float:
        """Return a cost that is comparable across label counts for the same `reference_loss`."""
        label_count = self.matrix.peak_indices.shape[1]
        condition_penalty = _CONDITION_PENALTY + _LABEL_PENALTY * math.log2(label_count - 1)
        condition_count = int(np.count_nonzero(self.rules[..., MASK_COLUMN]))
        complexity = len(self.rules) + condition_count * condition_penalty
        return self.loss + self._compute_rule_penalty(reference_loss) * complexity

    def _compute_rule_penalty(self, loss: float) -> float:
        """Return the loss reduction that justifies a rule.

        It sums fractions of one row's weight, of the standard error of `loss`, and of `loss`.
        """
        row_count = self._effective_row_count
        standard_error = math.sqrt(loss / row_count)
        return self._penalty_scale * (0.2 / row_count + 0.05 * standard_error + 0.001 * loss)

    def _draw_seed(self) -> int:
        return int(self._rng.integers(1 << 61))


def run_genetic_search(
    problem: SearchProblem, label_count: int | None, progress: ProgressCallback
) -> AntecedentSet:
    """Search for a rule set. If `label_count` is None, several label counts are compared."""
    config = choose_search_config(
        problem.dataset.row_count, problem.input_feature_count, problem.class_count, label_count
    )
    dataset = subsample_stratified(problem.dataset, _MAX_ROWS)
    base_encoders = fit_term_encoders(problem.features, dataset, max(config.label_count_grid))
    term_count = sum(encoder.term_count for encoder in base_encoders)
    cells_per_row = term_count + _compute_pool_capacity(problem.max_rules, problem.class_count)
    dataset = subsample_stratified(dataset, max(_MIN_ROWS, _MAX_CELLS // cells_per_row))
    # Unequal weights reduce the effective sample size below the row count.
    effective_row_count = float(dataset.weights.sum() ** 2 / (dataset.weights**2).sum())
    if is_underdetermined(problem.dataset.row_count, problem.input_feature_count):
        dataset = _augment_with_noise(problem.features, dataset, problem.rng)

    encoders_by_search = {}
    for max_labels in config.label_count_grid:
        encoders = [encoder.with_max_labels(max_labels) for encoder in base_encoders]
        matrix = build_membership_matrix(encoders, dataset, problem.class_count, max_labels, config)
        search = GeneticSearch(
            matrix, effective_row_count, config.penalty_scale, problem.max_rules, problem.rng
        )
        encoders_by_search[search] = encoders

    step_sizes = np.geomspace(_INITIAL_STEP_SIZE, _FINAL_STEP_SIZE, config.epoch_count)
    for epoch, step_size in enumerate(step_sizes, start=1):
        progress(f"Mining, selecting and tuning rules: round {epoch} of {config.epoch_count}")
        for search in encoders_by_search:
            search.run_epoch(float(step_size))
        if epoch == _SELECTION_EPOCH:
            best_search = _select_best_search(list(encoders_by_search))
            encoders_by_search = {best_search: encoders_by_search[best_search]}
    return _extract_antecedents(*encoders_by_search.popitem())


def _select_best_search(searches: Sequence[GeneticSearch]) -> GeneticSearch:
    min_loss = min(search.loss for search in searches)
    return min(searches, key=lambda search: search.compute_penalized_loss(min_loss))


def _compute_pool_capacity(max_rules: int, class_count: int) -> int:
    return max_rules + _COVERINGS_PER_EPOCH * _ITERATIONS_PER_CLASS * class_count * MINED_RULE_COUNT


def _augment_with_noise(
    features: Sequence[Feature], dataset: Dataset, rng: np.random.Generator
) -> Dataset:
    """Return noisy copies of a small `dataset`, so that rules cannot fit spurious correlations."""
    copy_count = _AUGMENTED_ROW_COUNT // dataset.row_count
    copies = dataset.select_rows(np.tile(np.arange(dataset.row_count), copy_count))
    rows_by_class = np.argsort(dataset.class_indices, kind="stable")
    class_sizes = np.bincount(dataset.class_indices)
    class_offsets = class_sizes.cumsum() - class_sizes
    class_indices = copies.class_indices[:, np.newaxis]

    def sample_same_class_values() -> Float64Array:
        ranks = rng.integers(class_sizes[class_indices], size=copies.rows.shape)
        row_indices = rows_by_class[class_offsets[class_indices] + ranks]
        return np.take_along_axis(dataset.rows, row_indices, axis=0)

    swap_mask = rng.random(copies.rows.shape) < _SWAP_PROBABILITY
    rows = np.where(swap_mask, sample_same_class_values(), copies.rows)
    noise = np.nan_to_num(sample_same_class_values() - sample_same_class_values())
    noise_scales = [
        _JITTER_SCALE if isinstance(feature, ContinuousFeature) else 0.0 for feature in features
    ]
    return copies._replace(rows=rows + noise * noise_scales)


def _extract_antecedents(search: GeneticSearch, encoders: list[TermEncoder]) -> AntecedentSet:
    rules = search.rules
    masks = np.zeros((len(encoders), len(rules)), np.int64)
    rule_indices = np.arange(len(rules))[:, np.newaxis]
    # Unlike assignment, addition cannot overwrite a mask with the 0 of an unused condition.
    np.add.at(masks, (rules[..., FEATURE_COLUMN], rule_indices), rules[..., MASK_COLUMN])
    column_indices = np.flatnonzero(masks.any(axis=1)).tolist() or [0]
    decoded_columns = [
        encoders[column].decode_masks(masks[column].tolist(), search.matrix.peak_indices[column])
        for column in column_indices
    ]
    features, terms = zip(*decoded_columns, strict=True)
    return AntecedentSet(column_indices, list(features), np.array(terms, np.int64).T)
