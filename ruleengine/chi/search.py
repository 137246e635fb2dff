"""Selects a rule base design by holdout validation, and fits it to all rows."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np

from ruleengine.chi.distillation import PruningObjective, SurrogateTree
from ruleengine.chi.embedding import FeatureEmbedding
from ruleengine.chi.grid import DEFAULT_GRID, GridConfig, fit_grid_rules
from ruleengine.chi.parameters import ChiParameters
from ruleengine.chi.prototypes import fit_cell_rules, fit_prototype_rules
from ruleengine.core.features import Feature
from ruleengine.core.learner import ProgressCallback
from ruleengine.core.manifest import TrainingInfo
from ruleengine.metrics.scores import RANKING_METRICS, Metric, is_imbalanced
from ruleengine.model_selection.split import (
    MAX_TRIAL_ROWS,
    MIN_VALIDATION_ROWS,
    shuffle_dataset,
    split_dataset,
)
from ruleengine.preprocessing.dataset import Dataset, PreparedData
from ruleengine.preprocessing.feature_selection import select_features
from ruleengine.preprocessing.partitions import PartitionStrategy
from ruleengine.rules.model import RuleBase
from ruleengine.rules.rule_set import RuleSet
from ruleengine.rules.training.builder import RuleBaseBuilder
from ruleengine.rules.training.validation import ValidationFold, ValidationResult

_MIN_LOSS_TOLERANCE = 0.002
# Divided by sqrt(row_count), because the noise in the teacher's loss scales that way.
_LOSS_TOLERANCE_SCALES = (0.6, 2.5)
# Prototypes rarely reduce the error rate of `cells` by more than this factor.
_MAX_PROTOTYPE_ERROR_RATIO = 1.2
_SMALL_DATASET_THRESHOLD = 3000  # up to this row count, prototypes are evaluated regardless
_SCORE_TOLERANCE = 0.005
_MIN_FINAL_VALIDATION_ROWS = 1.5 * MAX_TRIAL_ROWS
_LABEL_COUNTS = (2, 3, 5, 9, 17, 33)
_COLUMN_COUNTS = (32, 16, 12, 8, 6, 4, 3, 2, 1)
_MAX_ALL_EXAMPLES_COLUMNS = 12  # with more columns, an example matches too many rules


class CandidateConfig(NamedTuple):
    """The design of a rule base."""

    family: Literal["ranges", "cells", "prototypes", "grid"]
    loss_tolerance: float = 0.0  # the relative loss increase that is accepted for fewer rules
    grid: GridConfig = DEFAULT_GRID
    column_count: int | None = None  # restricts a grid to the top-ranked columns; None for all


class CandidateBuilder:
    """Fits candidates to one dataset, and caches the intermediate results that they share."""

    def __init__(
        self,
        features: Sequence[Feature],
        dataset: Dataset,
        uses_minimum: bool,
        objective: PruningObjective,
    ) -> None:
        self.dataset = dataset
        self._features = features
        self._class_count = len(objective.class_weights)
        self._uses_minimum = uses_minimum
        self._objective = objective

    def build_rule_set(self, candidate: CandidateConfig) -> RuleSet:
        if candidate.family == "grid":
            columns = self._choose_grid_columns(candidate.column_count)
            features, dataset = self._select_columns(columns)
            rule_set = fit_grid_rules(
                features, dataset, self._class_count, candidate.grid, self._uses_minimum
            )
        elif candidate.family == "ranges" or not self._embedding.axes:
            columns = self._selected_columns
            rule_set = self._surrogate_tree.extract_rules(candidate.loss_tolerance, self._objective)
        else:
            columns = self._selected_columns
            _, dataset = self._select_columns(columns)
            fit_rules = fit_cell_rules if candidate.family == "cells" else fit_prototype_rules
            rule_set = fit_rules(self._embedding, dataset, self._class_count)
        column_indices = [columns[index] for index in rule_set.column_indices]
        return rule_set._replace(column_indices=column_indices)

    def _choose_grid_columns(self, column_count: int | None) -> list[int]:
        if column_count is None:
            return list(range(len(self._features)))
        top_indices = self._surrogate_tree.rank_columns()[:column_count]
        return sorted(self._selected_columns[index] for index in top_indices)

    def _select_columns(self, columns: list[int]) -> tuple[list[Feature], Dataset]:
        has_all_columns = len(columns) == len(self._features)
        dataset = self.dataset if has_all_columns else self.dataset.select_columns(columns)
        return [self._features[column] for column in columns], dataset

    @cached_property
    def _selected_columns(self) -> list[int]:
        return select_features(self._features, self.dataset)

    @cached_property
    def _surrogate_tree(self) -> SurrogateTree:
        features, dataset = self._select_columns(self._selected_columns)
        return SurrogateTree(features, dataset, self._class_count, self._objective.has_soft_labels)

    @cached_property
    def _embedding(self) -> FeatureEmbedding:
        return FeatureEmbedding(*self._select_columns(self._selected_columns))


class ChiSearch:
    """Searches over the parameters that are set to "auto"."""

    def __init__(
        self, training_data: PreparedData, params: ChiParameters, progress: ProgressCallback
    ) -> None:
        base_manifest, dataset, class_weights, _ = training_data
        self._training_data = training_data
        self._dataset = dataset
        self._params = params
        self._progress = progress

        class_totals = dataset.compute_class_totals(len(class_weights)) * class_weights
        self._can_validate = np.count_nonzero(class_totals) > 1
        default_metric: Metric = "average_precision" if is_imbalanced(class_totals) else "accuracy"
        self._metric = default_metric if params.metric == "auto" else params.metric
        self._rule_base_builder = RuleBaseBuilder(
            base_manifest, params.to_settings(), class_weights, params.max_rules
        )
        self._results: dict[CandidateConfig, ValidationResult] = {}
        self._folds: list[tuple[CandidateBuilder, Dataset]] = []

    def fit_model(self, estimate: bool) -> RuleBase:
        """Fit the best candidate to all rows.

        With `estimate`, validation runs even if there is nothing to select or calibrate.
        """
        params = self._params
        builder = self._rule_base_builder
        dataset = self._dataset
        candidate = CandidateConfig("grid", grid=params.to_grid_config())
        grid_settings = (params.labels, params.partition, params.weights, params.features)
        has_auto_setting = "auto" in grid_settings
        has_fixed_setting = any(setting != "auto" for setting in grid_settings)
        should_calibrate = has_auto_setting if params.calibrate == "auto" else params.calibrate
        training_info: TrainingInfo = {"unused": self._training_data.unused_reasons}
        calibration = builder.settings.calibration
        rule_set = None

        if has_auto_setting or should_calibrate or estimate:
            self._dataset = shuffle_dataset(dataset)
            if has_auto_setting:
                dataset = self._dataset
            if self._can_validate and self._dataset.row_count >= MIN_VALIDATION_ROWS:
                candidate = self._select_candidate(candidate, has_fixed_setting)
                result = self._results[candidate]
                if self._needs_final_validation(candidate):
                    rule_set, dataset, result = self._validate_on_all_rows(candidate)
                training_info["held_out"] = result.to_summary()
                class_weights = builder.class_weights * result.class_weight_multipliers
                builder = builder._replace(class_weights=class_weights)
                if should_calibrate:
                    calibration = result.calibration

        self._progress("Learning from all rows")
        training_info["design"] = candidate.family
        settings = builder.settings.model_copy(
            update={"learning": training_info, "calibration": calibration}
        )
        rule_set = rule_set or self._create_candidate_builder(dataset).build_rule_set(candidate)
        return builder._replace(settings=settings).build_from_dataset(rule_set, dataset)

    def _needs_final_validation(self, candidate: CandidateConfig) -> bool:
        """Return whether the final rules have so many more rows that a trial misjudges them."""
        return (
            candidate.family in ("cells", "prototypes")
            and self._params.validation == "random"
            and self._dataset.row_count > _MIN_FINAL_VALIDATION_ROWS
        )

    def _validate_on_all_rows(
        self, candidate: CandidateConfig
    ) -> tuple[RuleSet, Dataset, ValidationResult]:
        """Fit `candidate` to all but the held-out rows. Return its rules, rows and scores."""
        ((training_set, holdout_set),) = split_dataset(
            self._dataset, is_chronological=False, max_training_rows=self._dataset.row_count
        )
        rule_set = self._create_candidate_builder(training_set).build_rule_set(candidate)
        fold = ValidationFold(rule_set, training_set, holdout_set)
        return rule_set, training_set, self._score_folds([fold])

    def _score_folds(self, folds: Iterable[ValidationFold]) -> ValidationResult:
        tune_class_weights = self._params.class_weight is None and self._params.weights == "auto"
        return ValidationResult(folds, self._rule_base_builder, self._metric, tune_class_weights)

    def _create_candidate_builder(self, dataset: Dataset) -> CandidateBuilder:
        objective = PruningObjective(
            self._training_data.class_weights,
            is_ranking=self._metric != "accuracy",
            max_rules=self._params.max_rules,
        )
        features = self._training_data.base_manifest.features
        return CandidateBuilder(features, dataset, self._params.t_norm == "minimum", objective)

    def _select_candidate(
        self, initial_grid: CandidateConfig, has_fixed_setting: bool
    ) -> CandidateConfig:
        splits = split_dataset(self._dataset, is_chronological=self._params.validation == "time")
        self._folds = [
            (self._create_candidate_builder(training_set), holdout_set)
            for training_set, holdout_set in splits
        ]
        if has_fixed_setting or self._params.ranges is not None:
            self._search_grids(initial_grid)
        else:
            self._search_families()
        self._folds.clear()
        return self._get_best_candidate()

    def _evaluate_candidate(self, candidate: CandidateConfig) -> ValidationResult:
        if candidate not in self._results:
            self._progress(f"Trial {len(self._results) + 1} on held-out rows: {candidate.family}")
            self._results[candidate] = self._score_folds(
                ValidationFold(builder.build_rule_set(candidate), builder.dataset, holdout_set)
                for builder, holdout_set in self._folds
            )
        return self._results[candidate]

    def _search_families(self) -> None:
        row_count = self._dataset.row_count
        ranges_result = self._evaluate_candidate(CandidateConfig("ranges", _MIN_LOSS_TOLERANCE))
        # Bell-shaped labels define a distance only under the product t-norm.
        if self._params.t_norm == "product":
            cells_error = 1 - self._evaluate_candidate(CandidateConfig("cells")).score
            max_cells_error = _MAX_PROTOTYPE_ERROR_RATIO * (1 - ranges_result.score)
            if row_count <= _SMALL_DATASET_THRESHOLD or cells_error <= max_cells_error:
                self._evaluate_candidate(CandidateConfig("prototypes"))
        for scale in _LOSS_TOLERANCE_SCALES:
            best_result = self._results[self._get_best_candidate()]
            if best_result.score - ranges_result.score > 2 * _SCORE_TOLERANCE:
                break
            loss_tolerance = scale / math.sqrt(row_count)
            ranges_result = self._evaluate_candidate(CandidateConfig("ranges", loss_tolerance))

    def _search_grids(self, initial_grid: CandidateConfig) -> None:
        """Run a coordinate search: vary one "auto" setting at a time."""
        self._evaluate_candidate(initial_grid)
        for setting in ("features", "labels", "partition", "weights"):
            if getattr(self._params, setting) == "auto":
                for candidate in self._iter_variations(self._get_best_candidate(), setting):
                    self._evaluate_candidate(candidate)

    def _iter_variations(
        self, candidate: CandidateConfig, setting: str
    ) -> Iterator[CandidateConfig]:
        feature_count = len(self._training_data.base_manifest.features)
        grid = candidate.grid
        if setting == "features":
            for column_count in _COLUMN_COUNTS:
                if column_count < feature_count:
                    yield candidate._replace(column_count=column_count)
        elif setting == "labels":
            for label_count in _LABEL_COUNTS:
                yield candidate._replace(grid=grid._replace(label_count=label_count))
        elif setting == "partition":
            for partition in get_args(PartitionStrategy.__value__):
                yield candidate._replace(grid=grid._replace(partition=partition))
        elif (candidate.column_count or feature_count) <= _MAX_ALL_EXAMPLES_COLUMNS:
            yield candidate._replace(grid=grid._replace(weighting="all-examples"))

    def _get_best_candidate(self) -> CandidateConfig:
        """Return the candidate with the fewest conditions among those near the best score."""
        baseline = next(iter(self._results.values()))
        # Ranking metrics on a few minority rows are noisy, so the first candidate is replaced only
        # by one that scores two standard errors higher.
        penalty = 0.0
        if self._metric in RANKING_METRICS:
            penalty = 2 * _compute_standard_error(baseline.score, baseline.minority_row_count)
        scores = {
            candidate: result.score if result is baseline else result.score - penalty
            for candidate, result in self._results.items()
        }
        best_score = max(scores.values())
        standard_error = _compute_standard_error(best_score, baseline.row_count)
        min_score = best_score - min(_SCORE_TOLERANCE, standard_error / 2)
        tied_candidates = (candidate for candidate, score in scores.items() if score >= min_score)
        return min(tied_candidates, key=lambda candidate: self._results[candidate].condition_count)


def _compute_standard_error(proportion: float, row_count: int) -> float:
    return math.sqrt(max(0.0, proportion * (1 - proportion)) / max(1, row_count))
