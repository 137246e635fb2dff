"""Selects the predicates and the radius of a Hamming model by validation on held-out rows."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ruleengine.core.learner import ProgressCallback
from ruleengine.core.manifest import HoldoutSummary, Manifest, TrainingInfo
from ruleengine.hamming.binarizer import (
    Binarizer,
    aggregate_records,
    count_missing_bits,
    unpack_keys,
)
from ruleengine.hamming.bit_selection import (
    expand_constant_bit_range,
    fit_cluster_predicates,
    fit_contrast_predicates,
    fit_nca_weights,
    generate_conditions,
    rank_by_mutual_information,
    select_by_cmim,
)
from ruleengine.hamming.kernels.exhaustive import CORRECT, COVERED, SQUARED_ERROR, evaluate_radii
from ruleengine.hamming.model import HammingModel
from ruleengine.hamming.parameters import HammingParameters
from ruleengine.hamming.settings import (
    KIND,
    MAX_BITS,
    BitCondition,
    HammingSettings,
    ThresholdPredicate,
)
from ruleengine.metrics.scores import summarize_holdout
from ruleengine.model_selection.split import shuffle_dataset, split_dataset
from ruleengine.preprocessing.dataset import Dataset, PreparedData, subsample_stratified
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import Float32Array, Float64Array, Int64Array

# The families of predicates. The values are stored in the manifest.
_ALL_FAMILY = "all"
_CMIM_FAMILY = "informative"
_NCA_FAMILY = "weighty"
_CONTRAST_FAMILY = "contrasts"
_CLUSTER_FAMILY = "clusters"

_CMIM_BIT_COUNTS = (4, 8, 16, 24)
_NCA_BIT_COUNTS = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192)
_CONTRAST_BIT_COUNTS = (64, 256)
_MAX_UNFILTERED_CONDITIONS = 2048  # with more, using all conditions is not a candidate
_MIN_THRESHOLD_CONDITIONS = 8  # with fewer, threshold predicates are not candidates
_MAX_CMIM_CONDITIONS = 128  # further conditions are ranked by mutual information alone
_PRESELECTION_SIZE = 512

_MAX_SEARCH_ROWS = 250_000
_THRESHOLD_SAMPLE_SIZE = 50_000
_MAX_RANKING_ROWS, _MAX_RANKING_CELLS = 4000, 1 << 24  # for fitting the predicates
_MAX_STORED_ROWS, _MAX_HOLDOUT_ROWS = 20_000, 3000  # for comparing configurations
_MAX_RESULT_CELLS = 1 << 23  # held-out rows times radii
_MIN_VALIDATION_ROWS = 30  # with fewer, held-out scores are uninformative
_DEFAULT_RADIUS_DIVISOR = 8

# Loss weights, relative to a misclassification. The squared error of the probabilities reduces the
# variance of a selection on few rows.
_SQUARED_ERROR_COST, _UNCOVERED_COST = 1.0, 0.005
# The number of standard errors by which a configuration must be better than the alternative.
_MIN_Z_SCORE_VS_SIMPLE = 0.5
_MIN_Z_SCORE_VS_ALL_BITS = 3.0  # an explicit radius was probably intended for all bits


class BinarizerConfig(NamedTuple):
    family: str
    bit_count: int = 0

    @property
    def has_simple_predicates(self) -> bool:
        """Whether each predicate is a single condition."""
        return self.family not in (_CONTRAST_FAMILY, _CLUSTER_FAMILY)


ALL_CONDITIONS_CONFIG = BinarizerConfig(_ALL_FAMILY)


class PredicateSet(NamedTuple):
    conditions: tuple[BitCondition, ...]
    threshold_predicates: tuple[ThresholdPredicate, ...] = ()

    @property
    def bit_count(self) -> int:
        return len(self.threshold_predicates or self.conditions)


class PredicateSelector:
    """Fits the predicates of any configuration on one dataset, caching the shared rankings."""

    def __init__(
        self,
        base_manifest: Manifest,
        conditions: Sequence[BitCondition],
        dataset: Dataset,
        bit_count: int | None,
    ) -> None:
        self._conditions = conditions
        self._max_bits = bit_count or _CMIM_BIT_COUNTS[-1]
        max_rows = min(_MAX_RANKING_ROWS, _MAX_RANKING_CELLS // len(conditions))
        dataset = subsample_stratified(dataset, max_rows)
        keys = Binarizer(base_manifest, conditions).transform_rows(dataset.rows)
        bits, missing_flags = unpack_keys(keys, len(conditions))
        signs = (2 * bits + missing_flags).astype(np.float32) - 1
        self._class_indices = dataset.class_indices
        present_classes = np.unique(dataset.class_indices)[:, np.newaxis]
        self._class_indicators = (dataset.class_indices == present_classes).astype(np.float32)
        ranking = rank_by_mutual_information(signs, self._class_indicators)
        # The other rankings and the threshold predicates index into this selection.
        self._preselected_indices = ranking[: max(_PRESELECTION_SIZE, self._max_bits)]
        self._signs = signs[:, self._preselected_indices]

    @cached_property
    def _cmim_ranking(self) -> Int64Array:
        max_conditions = min(self._max_bits, _MAX_CMIM_CONDITIONS)
        selected = select_by_cmim(self._signs, self._class_indicators, max_conditions)
        remaining = np.setdiff1d(np.arange(len(self._preselected_indices)), selected)
        return np.concatenate([selected, remaining])

    @cached_property
    def _nca_ranking(self) -> Int64Array:
        return np.argsort(-fit_nca_weights(self._signs, self._class_indices), kind="stable")

    @cached_property
    def _contrast_predicates(self) -> list[ThresholdPredicate]:
        if len(self._class_indicators) < 2:
            return []
        return fit_contrast_predicates(
            self._signs, self._class_indicators, _CONTRAST_BIT_COUNTS[-1]
        )

    def select_predicates(self, config: BinarizerConfig) -> PredicateSet:
        family, bit_count = config
        if family in (_CMIM_FAMILY, _NCA_FAMILY):
            ranking = self._cmim_ranking if family == _CMIM_FAMILY else self._nca_ranking
            indices = np.sort(self._preselected_indices[ranking[:bit_count]])
            return PredicateSet(tuple(self._conditions[index] for index in indices))
        if config == ALL_CONDITIONS_CONFIG:
            return PredicateSet(tuple(self._conditions))
        predicates = self._contrast_predicates[:bit_count]
        if family == _CLUSTER_FAMILY:
            predicates += fit_cluster_predicates(self._signs)
        if not predicates:
            return PredicateSet((self._conditions[self._preselected_indices[0]],))
        return self._build_predicate_set(predicates)

    def _build_predicate_set(self, predicates: list[ThresholdPredicate]) -> PredicateSet:
        """Deduplicate `predicates`, and keep only the conditions that they use, in column order."""
        used_indices = sorted(
            {index for predicate in predicates for index in predicate.condition_indices},
            key=self._preselected_indices.item,
        )
        new_indices = {old_index: new_index for new_index, old_index in enumerate(used_indices)}
        reindexed_predicates = (
            predicate.copy_with(
                yes=sorted(new_indices[index] for index in predicate.yes),
                no=sorted(new_indices[index] for index in predicate.no),
            )
            for predicate in predicates
        )
        condition_indices = self._preselected_indices[used_indices]
        conditions = tuple(self._conditions[index] for index in condition_indices)
        return PredicateSet(conditions, tuple(dict.fromkeys(reindexed_predicates)))


class RadiusValidationResult:
    """The held-out losses of one configuration at `radius`, or at the best radius if it is `None`.

    Each of `folds` has the predicates, the training rows and the held-out rows.
    """

    def __init__(
        self,
        base_manifest: Manifest,
        folds: Sequence[tuple[PredicateSet, Dataset, Dataset]],
        class_weights: Float64Array,
        radius: int | None,
    ) -> None:
        fold_metrics = [_evaluate_fold(base_manifest, *fold, class_weights) for fold in folds]
        radius_count = min(metrics.shape[2] for metrics in fold_metrics)
        self.bit_count = radius_count - 1
        self._y_true = np.concatenate([holdout.class_indices for _, _, holdout in folds])
        self._weights = np.concatenate([holdout.weights for _, _, holdout in folds])
        self._normalized_weights = self._weights * class_weights[self._y_true]
        self._normalized_weights /= self._normalized_weights.sum()
        metrics = np.concatenate([array[:, :, :radius_count] for array in fold_metrics], axis=1)
        losses = 1 - metrics[CORRECT] + _SQUARED_ERROR_COST * metrics[SQUARED_ERROR]
        losses += _UNCOVERED_COST * (1 - metrics[COVERED])
        best_radius = int((self._normalized_weights @ losses).round(9).argmin())
        self.radius = best_radius if radius is None else min(radius, self.bit_count)
        self._metrics = metrics[:, :, self.radius].copy()
        self._losses = losses[:, self.radius].copy()
        self.loss = float(self._normalized_weights @ self._losses)

    def is_significantly_better(self, other: RadiusValidationResult, min_z_score: float) -> bool:
        """Return whether the paired loss reduction exceeds `min_z_score` standard errors."""
        improvement = other.loss - self.loss
        residuals = other._losses - self._losses - improvement
        standard_error = np.linalg.norm(residuals * self._normalized_weights)
        return bool(improvement > min_z_score * standard_error)

    def to_summary(self) -> HoldoutSummary:
        means = self._metrics @ self._weights / self._weights.sum()
        accuracy, coverage = float(means[CORRECT]), float(means[COVERED])
        return summarize_holdout(self._y_true, self._weights, accuracy, coverage)


class HammingSearch:
    """Selects a configuration and a radius, and builds the manifest or the model."""

    def __init__(
        self, training_data: PreparedData, params: HammingParameters, progress: ProgressCallback
    ) -> None:
        self._training_data = training_data
        self._params = params
        self._progress = progress
        features = tuple(map(expand_constant_bit_range, training_data.base_manifest.features))
        self._base_manifest = training_data.base_manifest.copy_with(features=features)
        dataset = training_data.dataset
        if dataset.row_count > _MAX_SEARCH_ROWS:
            row_indices = np.random.default_rng(0).permutation(dataset.row_count)[:_MAX_SEARCH_ROWS]
            dataset = dataset.select_rows(np.sort(row_indices))
        self._dataset = shuffle_dataset(dataset)
        self._conditions = generate_conditions(
            features, self._dataset.rows[:_THRESHOLD_SAMPLE_SIZE]
        )
        condition_count = len(self._conditions)
        self._radius = None if params.radius == "auto" else params.radius
        self._bit_count = None if isinstance(params.bits, str) else params.bits
        self._uses_all_conditions = (
            params.bits == "all" or (self._bit_count or 0) >= condition_count
        )
        if self._uses_all_conditions and condition_count > MAX_BITS:
            raise InputError(
                f"these columns give {condition_count:,} bits; the limit is {MAX_BITS:,}", "bits"
            )

    def fit_manifest(self, estimate: bool = False) -> Manifest:
        """Return the manifest. `estimate` forces validation even if there is nothing to select."""
        if self._uses_all_conditions:
            configs = [ALL_CONDITIONS_CONFIG]
        else:
            configs = list(iter_binarizer_configs(len(self._conditions), self._bit_count))
        can_validate = (
            self._dataset.row_count >= _MIN_VALIDATION_ROWS
            and len(np.unique(self._dataset.class_indices)) > 1
        )
        config, validation = configs[0], None
        if can_validate and (estimate or len(configs) > 1 or self._radius is None):
            config, validation = self._select_config(configs)

        if config == ALL_CONDITIONS_CONFIG:
            predicates = PredicateSet(tuple(self._conditions))
        else:
            predicates = self._create_selector(self._dataset).select_predicates(config)

        if self._radius is not None:
            radius = self._radius
        elif validation:
            # The full dataset can give slightly more or fewer threshold predicates than the folds.
            radius = round(validation.radius * predicates.bit_count / validation.bit_count)
        else:
            radius = predicates.bit_count // _DEFAULT_RADIUS_DIVISOR
        summary = validation.to_summary() if validation else None
        return self._build_manifest(
            predicates, radius, {"design": config.family, "held_out": summary}
        )

    def _create_selector(self, dataset: Dataset) -> PredicateSelector:
        return PredicateSelector(self._base_manifest, self._conditions, dataset, self._bit_count)

    def _select_config(
        self, configs: list[BinarizerConfig]
    ) -> tuple[BinarizerConfig, RadiusValidationResult]:
        max_bits = min(len(self._conditions), MAX_BITS)
        max_holdout_rows = min(_MAX_HOLDOUT_ROWS, _MAX_RESULT_CELLS // max_bits)
        splits = [
            (self._create_selector(train), train, subsample_stratified(holdout, max_holdout_rows))
            for train, holdout in split_dataset(self._dataset, is_chronological=False)
        ]

        def validate_config(config: BinarizerConfig, max_rows: int) -> RadiusValidationResult:
            self._progress(f"Trying design {configs.index(config) + 1} of {len(configs)}")
            folds = [
                (selector.select_predicates(config), subsample_stratified(train, max_rows), holdout)
                for selector, train, holdout in splits
            ]
            return RadiusValidationResult(
                self._base_manifest, folds, self._training_data.class_weights, self._radius
            )

        results = {config: validate_config(config, _MAX_STORED_ROWS) for config in configs}

        def get_loss(config: BinarizerConfig) -> float:
            return results[config].loss

        best = min(configs, key=get_loss)
        simple_configs = [config for config in configs if config.has_simple_predicates]
        best_simple = min(simple_configs, key=get_loss)
        if not results[best].is_significantly_better(results[best_simple], _MIN_Z_SCORE_VS_SIMPLE):
            best = best_simple
        baseline = results.get(ALL_CONDITIONS_CONFIG) if self._radius is not None else None
        if baseline and not results[best].is_significantly_better(
            baseline, _MIN_Z_SCORE_VS_ALL_BITS
        ):
            best = ALL_CONDITIONS_CONFIG
        # The best radius decreases with more records, so validate again without subsampling.
        train_row_count = splits[0][1].row_count
        if train_row_count > _MAX_STORED_ROWS:
            return best, validate_config(best, train_row_count)
        return best, results[best]

    def _build_manifest(
        self, predicates: PredicateSet, radius: int, training_info: TrainingInfo
    ) -> Manifest:
        base_manifest = self._base_manifest
        class_weights = self._training_data.class_weights
        has_class_weights = (class_weights != 1).any()
        if has_class_weights:  # evaluation reads them from this key for every kind of model
            training_info = training_info | {"class_weights": class_weights.tolist()}
        settings = HammingSettings(
            conditions=predicates.conditions,
            tallies=predicates.threshold_predicates,
            radius=min(radius, predicates.bit_count),
            fallback=self._params.fallback,
            max_rules=self._params.max_rules,
            class_factors=tuple(class_weights.tolist()) if has_class_weights else (),
            parameters=self._params.model_dump(mode="json"),
            learning={**training_info, "unused": {**self._training_data.unused_reasons}},
        )
        used_names = {condition.feature for condition in predicates.conditions}
        features = [feature for feature in base_manifest.features if feature.name in used_names]
        input_names = base_manifest.input_names
        return base_manifest.copy_with(
            kind=KIND,
            features=tuple(features),
            inputs=()
            if len(features) == len(base_manifest.features) and not base_manifest.inputs
            else input_names,
            settings=settings.model_dump(mode="json", exclude_defaults=True),
        )

    def fit_model(self, estimate: bool) -> HammingModel:
        manifest = self.fit_manifest(estimate)
        self._progress("Learning from all rows")
        settings = HammingSettings.from_manifest(manifest)
        binarizer = Binarizer(self._base_manifest, settings.conditions, settings.tallies)
        dataset = self._training_data.dataset
        row_keys = binarizer.transform_rows(dataset.rows)
        class_count = len(manifest.classes)
        keys, counts = aggregate_records(
            row_keys, dataset.class_indices, dataset.weights, settings.bit_count, class_count
        )
        return HammingModel(manifest, keys, counts).prune_records()


def iter_binarizer_configs(
    condition_count: int, bit_count: int | None
) -> Iterator[BinarizerConfig]:
    """Yield the candidate configurations, starting with those that have simple predicates."""
    if bit_count is not None:
        yield BinarizerConfig(_CMIM_FAMILY, bit_count)
        yield BinarizerConfig(_NCA_FAMILY, bit_count)
        return
    if condition_count <= _MAX_UNFILTERED_CONDITIONS:
        yield ALL_CONDITIONS_CONFIG
    for family, sizes in ((_CMIM_FAMILY, _CMIM_BIT_COUNTS), (_NCA_FAMILY, _NCA_BIT_COUNTS)):
        yield from (BinarizerConfig(family, size) for size in sizes if size < condition_count)
    if condition_count >= _MIN_THRESHOLD_CONDITIONS:
        yield from (BinarizerConfig(_CONTRAST_FAMILY, size) for size in _CONTRAST_BIT_COUNTS)
        yield BinarizerConfig(_CLUSTER_FAMILY, _CONTRAST_BIT_COUNTS[-1])


def _evaluate_fold(
    base_manifest: Manifest,
    predicates: PredicateSet,
    train: Dataset,
    holdout: Dataset,
    class_weights: Float64Array,
) -> Float32Array:
    binarizer = Binarizer(base_manifest, *predicates)
    train_keys = binarizer.transform_rows(train.rows)
    train_weights = train.weights * class_weights[train.class_indices]
    train_weights[count_missing_bits(train_keys) >= binarizer.bit_count] = 0.0
    return evaluate_radii(
        binarizer.transform_rows(holdout.rows),
        holdout.class_indices,
        np.ascontiguousarray(train_keys.T),
        train.class_indices,
        train_weights,
        len(class_weights),
        binarizer.bit_count,
    )
