"""The Chi learner, which selects every parameter that is set to "auto"."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from ruleengine.chi.distillation import PruningObjective
from ruleengine.chi.embedding import FeatureEmbedding
from ruleengine.chi.grid import GridWeighting
from ruleengine.chi.mapreduce import GRID_WEIGHTINGS, GridMapReduceJob
from ruleengine.chi.parameters import ChiParameters
from ruleengine.chi.prototypes import fit_prototype_rules
from ruleengine.chi.search import CandidateBuilder, CandidateConfig, ChiSearch
from ruleengine.core.learner import Learner, ProgressCallback
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import LabeledBatch, Model
from ruleengine.mapreduce.job import MapReduceContext, MapReduceJob
from ruleengine.metrics.scores import Metric, is_imbalanced
from ruleengine.model_selection.split import shuffle_dataset
from ruleengine.preprocessing.column_inference import ValueRange
from ruleengine.preprocessing.dataset import PreparedData, prepare_training_data
from ruleengine.preprocessing.partitions import PartitionStrategy
from ruleengine.preprocessing.schema_inference import ColumnOptions
from ruleengine.rules.settings import Algorithm, Calibration, Fallback, RuleSettings, TNorm
from ruleengine.rules.training.builder import RuleBaseBuilder
from ruleengine.rules.training.mapreduce import FixedRulesMapReduceJob
from ruleengine.rules.training.transfer import prepare_refit
from ruleengine.rules.training.warmup import make_warmup_data

_GRID_SETTINGS = ("labels", "partition", "features", "weights")
_REFIT_SYNTHETIC_ROW_COUNT = 8000
_REFIT_LOSS_TOLERANCE = 0.02
# A low pseudo-count suffices: a teacher's probabilities are smooth even with few examples.
_REFIT_CALIBRATION = Calibration(doubt=0.03)


class ChiLearner(Learner):
    fusion_modes = ("exact", "average", "max")

    def __init__(
        self,
        labels: int | Literal["auto"] = "auto",
        *,
        partition: PartitionStrategy | Literal["auto"] = "auto",
        ranges: Sequence[ValueRange | None] | Mapping[str | int, ValueRange] | None = None,
        features: Literal["auto", "all"] = "auto",
        weights: GridWeighting | Literal["auto"] = "auto",
        t_norm: TNorm = "product",
        fallback: Fallback = "nearest",
        algorithm: Algorithm = "race",
        categorical: Sequence[str | int] | None = None,
        exclude: Sequence[str | int] | None = None,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        forgetting: float | Literal["auto"] = "auto",
        max_rules: int | None = None,
        metric: Metric | Literal["auto"] = "auto",
        validation: Literal["random", "time"] = "random",
        calibrate: bool | Literal["auto"] = "auto",
        n_jobs: int | None = None,
    ) -> None:
        self.labels = labels
        self.partition = partition
        self.ranges = ranges
        self.features = features
        self.weights = weights
        self.t_norm = t_norm
        self.fallback = fallback
        self.algorithm = algorithm
        self.categorical = categorical
        self.exclude = exclude
        self.class_weight = class_weight
        self.forgetting = forgetting
        self.max_rules = max_rules
        self.metric = metric
        self.validation = validation
        self.calibrate = calibrate
        self.n_jobs = n_jobs

    def fit_model(
        self, X: Any, y: Any, weights: Any, estimate: bool, progress: ProgressCallback
    ) -> Model:
        params = ChiParameters.validate_parameters(self.get_parameters())
        # A fully specified grid must not depend on a sample's medians, or fusion would be inexact.
        is_fixed_grid = all(getattr(params, name) != "auto" for name in _GRID_SETTINGS)
        training_data = prepare_training_data(
            X,
            y,
            weights,
            params.class_weight,
            ColumnOptions(params.categorical, params.exclude, params.ranges),
            drop_columns=params.features == "auto",
            sparse_missing="term" if is_fixed_grid else "impute",
        )
        return ChiSearch(training_data, params, progress).fit_model(estimate)

    def create_mapreduce_job(self, context: MapReduceContext) -> MapReduceJob:
        is_auto = [getattr(self, name) == "auto" for name in _GRID_SETTINGS]
        # With nothing to select or calibrate, the fit on the sample only positions the labels,
        # which does not need the expensive `all-examples` matching.
        fits_labels_only = (
            self.weights == "all-examples" and not any(is_auto) and self.calibrate is not True
        )
        learner = self
        if fits_labels_only:
            learner = self.with_parameters(weights="own-cell")
        elif context.fusion != "exact" and all(is_auto):
            # Fixing one setting selects the `grid` design, which the map tasks require.
            learner = self.with_parameters(partition="quantile")
        model = context.fit_sample(
            learner,
            estimate=context.estimate and not fits_labels_only,
            keep_identifiers=self.features == "all" or bool(self.ranges),
        )
        settings = model.settings
        if fits_labels_only:
            settings = settings.copy_with(
                parameters=settings.parameters | {"weights": "all-examples"},
                learning=settings.learning | {"weights": "all-examples"},
            )
        if context.fusion != "exact":  # the holdout estimate applies to a single map task only
            settings = settings.copy_with(learning=settings.learning | {"held_out": None})
        manifest = model.manifest.copy_with(settings=settings.model_dump())
        if manifest.training_info.get("weights") in GRID_WEIGHTINGS:
            return GridMapReduceJob(manifest, context.fusion, context.collect_diagnostics)
        return FixedRulesMapReduceJob(
            manifest,
            context.fusion,
            context.collect_diagnostics,
            model.table,
            context.is_sample_complete,
        )

    @classmethod
    def refit(cls, build_source: Callable[[Manifest], Model], target: LabeledBatch) -> Model:
        return train_range_rules(*prepare_refit(build_source, target, _REFIT_SYNTHETIC_ROW_COUNT))


def train_range_rules(training_data: PreparedData, has_soft_labels: bool) -> Model:
    """Fit the `ranges` design with fixed settings, without validation."""
    base_manifest, dataset, class_weights, unused_reasons = training_data
    settings = RuleSettings.model_validate(base_manifest.settings).copy_with(
        learning={"unused": unused_reasons, "design": "ranges"}, calibration=_REFIT_CALIBRATION
    )
    is_ranking = is_imbalanced(dataset.compute_class_totals(len(class_weights)) * class_weights)
    objective = PruningObjective(class_weights, is_ranking, settings.max_rules, has_soft_labels)
    candidate_builder = CandidateBuilder(
        base_manifest.features, shuffle_dataset(dataset), settings.t_norm == "minimum", objective
    )
    rule_set = candidate_builder.build_rule_set(CandidateConfig("ranges", _REFIT_LOSS_TOLERANCE))
    rule_base_builder = RuleBaseBuilder(base_manifest, settings, class_weights, settings.max_rules)
    return rule_base_builder.build_from_dataset(rule_set, dataset)


def warm_up_kernels() -> None:
    data = make_warmup_data()
    # First, because a fit that compiles in parallel with this needs these kernels last.
    embedding = FeatureEmbedding(data.base_manifest.features, data.dataset)
    fit_prototype_rules(embedding, data.dataset, len(data.class_weights))
    train_range_rules(data, has_soft_labels=False)
