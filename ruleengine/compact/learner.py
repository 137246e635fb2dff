"""The compact learner, which builds a rule base from the result of a genetic search.

The cost of misclassifying a row is its weight times the weight of its class.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np

from ruleengine.compact.genetic_search import run_genetic_search
from ruleengine.compact.michigan import MICHIGAN_DEFAULT_MAX_RULES, GeneticParams, MichiganSearch
from ruleengine.compact.parameters import MAX_CLASSES, CompactParameters, SearchAlgorithm
from ruleengine.compact.problem import (
    AntecedentSet,
    SearchProblem,
    get_default_max_rules,
    get_max_columns,
)
from ruleengine.core.learner import Learner, ProgressCallback
from ruleengine.core.manifest import Manifest, TrainingInfo
from ruleengine.core.model import LabeledBatch, Model
from ruleengine.mapreduce.job import MapReduceContext, MapReduceJob
from ruleengine.model_selection.split import MIN_VALIDATION_ROWS, shuffle_dataset, split_dataset
from ruleengine.preprocessing.dataset import (
    Dataset,
    PreparedData,
    prepare_training_data,
    subsample_stratified,
)
from ruleengine.preprocessing.feature_selection import select_features
from ruleengine.preprocessing.schema_inference import ColumnOptions
from ruleengine.rules.class_sums import accumulate_class_sums
from ruleengine.rules.kernels.layout import build_layout, pack_antecedents
from ruleengine.rules.model import RuleBase
from ruleengine.rules.rule_set import FIXED_RULES_WEIGHTING, RuleSet
from ruleengine.rules.settings import Fallback, RuleSettings
from ruleengine.rules.training.builder import RuleBaseBuilder
from ruleengine.rules.training.mapreduce import FixedRulesMapReduceJob
from ruleengine.rules.training.transfer import prepare_refit
from ruleengine.rules.training.validation import ValidationFold, ValidationResult
from ruleengine.rules.training.warmup import make_warmup_data
from ruleengine.utils.errors import InputError

_MAX_SEARCH_ROWS = 20_000
_MAX_CALIBRATION_ROWS = 2000
_REFIT_SYNTHETIC_ROW_COUNT = 2000


class CompactLearner(Learner):
    fusion_modes = ("exact",)

    def __init__(
        self,
        max_rules: int | None = None,
        *,
        search: SearchAlgorithm = "auto",
        labels: int | Literal["auto"] = "auto",
        fallback: Fallback = "nearest",
        categorical: Sequence[str | int] | None = None,
        exclude: Sequence[str | int] | None = None,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        validation: Literal["random", "time"] = "random",
        generations: int = 50,
        replacements: int = 4,
        crossover: float = 0.9,
        mutation: float = 0.1,
        n_jobs: int | None = None,
    ) -> None:
        self.max_rules = max_rules
        self.search = search
        self.labels = labels
        self.fallback = fallback
        self.categorical = categorical
        self.exclude = exclude
        self.class_weight = class_weight
        self.random_state = random_state
        self.validation = validation
        self.generations = generations
        self.replacements = replacements
        self.crossover = crossover
        self.mutation = mutation
        self.n_jobs = n_jobs

    def fit_model(
        self, X: Any, y: Any, weights: Any, estimate: bool, progress: ProgressCallback
    ) -> Model:
        raw_params = self.get_parameters()
        if isinstance(self.random_state, np.random.RandomState):
            raw_params["random_state"] = self.random_state.randint(2**31)
        params = CompactParameters.validate_parameters(raw_params)
        training_data = prepare_training_data(
            X,
            y,
            weights,
            params.class_weight,
            ColumnOptions(params.categorical, params.exclude),
            drop_columns=True,
        )
        return fit_compact_model(training_data, params, estimate, progress)

    def create_mapreduce_job(self, context: MapReduceContext) -> MapReduceJob:
        model = context.fit_sample(self, estimate=context.estimate, keep_identifiers=False)
        return FixedRulesMapReduceJob(
            model.manifest,
            context.fusion,
            context.collect_diagnostics,
            model.table,
            context.is_sample_complete,
        )

    @classmethod
    def refit(cls, build_source: Callable[[Manifest], Model], target: LabeledBatch) -> Model:
        training_data, _ = prepare_refit(build_source, target, _REFIT_SYNTHETIC_ROW_COUNT)
        raw_params = cast(dict[str, Any], target.manifest.settings["parameters"])
        params = CompactParameters.validate_parameters(raw_params)
        return fit_compact_model(training_data, params, estimate=False, progress=_ignore_progress)


def fit_compact_model(
    training_data: PreparedData,
    params: CompactParameters,
    estimate: bool,
    progress: ProgressCallback,
) -> RuleBase:
    """Fit a rule base to all rows.

    With `estimate`, additional searches measure the holdout accuracy without affecting the rules.
    """
    base_manifest, dataset, class_weights, unused_reasons = training_data
    if len(class_weights) > MAX_CLASSES:
        raise InputError(
            f"the target has {len(class_weights):,} classes; "
            f"a compact rule base supports at most {MAX_CLASSES}"
        )
    dataset = shuffle_dataset(dataset)
    settings = RuleSettings(
        fallback=params.fallback, forgetting=0.0, parameters=params.model_dump(mode="json")
    )
    builder = RuleBaseBuilder(base_manifest, settings, class_weights, max_rules=None)
    rule_set = _fit_rule_set(training_data, dataset, params, progress)
    # So few rules cannot memorize the training rows, so those are adequate for calibration.
    calibration_set = subsample_stratified(dataset, _MAX_CALIBRATION_ROWS)
    training_fold = ValidationFold(rule_set, dataset, calibration_set)
    training_result = ValidationResult(
        [training_fold], builder, "accuracy", tune_class_weights=False
    )

    training_info: TrainingInfo = {"unused": dict(unused_reasons)}
    if estimate and _can_validate(dataset):
        folds = _fit_validation_folds(training_data, dataset, params, progress)
        holdout_result = ValidationResult(folds, builder, "accuracy", tune_class_weights=False)
        training_info["held_out"] = holdout_result.to_summary()
    settings = settings.copy_with(learning=training_info, calibration=training_result.calibration)
    return builder._replace(settings=settings).build_from_dataset(rule_set, dataset)


def _can_validate(dataset: Dataset) -> bool:
    return dataset.row_count >= MIN_VALIDATION_ROWS and len(np.unique(dataset.class_indices)) > 1


def _fit_validation_folds(
    training_data: PreparedData,
    dataset: Dataset,
    params: CompactParameters,
    progress: ProgressCallback,
) -> list[ValidationFold]:
    splits = split_dataset(dataset, is_chronological=params.validation == "time")
    folds = []
    for fold_number, (training_set, holdout_set) in enumerate(splits, start=1):
        progress(f"Trial {fold_number} of {len(splits)} on held-out rows")
        rule_set = _fit_rule_set(training_data, training_set, params, _ignore_progress)
        folds.append(ValidationFold(rule_set, training_set, holdout_set))
    return folds


def _fit_rule_set(
    training_data: PreparedData,
    dataset: Dataset,
    params: CompactParameters,
    progress: ProgressCallback,
) -> RuleSet:
    """Search on a subsample of `dataset`, and compute the rules' class sums from all of it."""
    features = training_data.base_manifest.features
    class_weights = training_data.class_weights
    class_count = len(class_weights)
    subsample = subsample_stratified(dataset, _MAX_SEARCH_ROWS)
    max_columns = get_max_columns(subsample.row_count, len(features), class_count)
    selected_columns = select_features(features, subsample, max_columns)
    if params.search == "michigan":
        default_max_rules = MICHIGAN_DEFAULT_MAX_RULES
    else:
        default_max_rules = get_default_max_rules(subsample.row_count, len(features), class_count)
    row_costs = subsample.weights * class_weights[subsample.class_indices]
    problem = SearchProblem(
        features=[features[column] for column in selected_columns],
        input_feature_count=len(features),
        dataset=subsample.select_columns(selected_columns)._replace(weights=row_costs),
        class_count=class_count,
        max_rules=params.max_rules or default_max_rules,
        rng=np.random.default_rng(params.random_state),
    )
    antecedents = _run_search(problem, params, progress)

    columns = [selected_columns[index] for index in antecedents.column_indices]
    layout = build_layout(antecedents.features)
    packed_antecedents = np.unique(pack_antecedents(layout, antecedents.terms), axis=0)
    rule_stats = accumulate_class_sums(layout, packed_antecedents, dataset, columns, class_count)
    rule_set = RuleSet(
        columns, antecedents.features, packed_antecedents, rule_stats, FIXED_RULES_WEIGHTING
    )
    _, certainties = rule_set.apply_class_weights(class_weights).compute_consequents()
    keep_mask = certainties > 0
    return rule_set._replace(
        packed_antecedents=packed_antecedents[keep_mask], rule_stats=rule_stats[keep_mask]
    )


def _run_search(
    problem: SearchProblem, params: CompactParameters, progress: ProgressCallback
) -> AntecedentSet:
    if params.search == "michigan":
        genetic_params = GeneticParams(
            params.generations, params.replacements, params.crossover, params.mutation
        )
        return MichiganSearch(problem, genetic_params).search_antecedents(progress)
    label_count = None if params.labels == "auto" else params.labels
    return run_genetic_search(problem, label_count, progress)


def _ignore_progress(message: str) -> None:
    pass


def warm_up_kernels() -> None:
    learner = CompactLearner(max_rules=4, labels=3)
    params = CompactParameters.validate_parameters(learner.get_parameters())
    fit_compact_model(make_warmup_data(), params, estimate=False, progress=_ignore_progress)
