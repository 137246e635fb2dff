"""Trains an additive model in memory or by MapReduce."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ruleengine.additive.parameters import AdditiveParameters
from ruleengine.additive.training.fitting import FitOptions, fit_additive_model
from ruleengine.additive.training.refinement import AdditiveMapReduceJob
from ruleengine.core.learner import Learner, ProgressCallback
from ruleengine.core.manifest import TrainingInfo
from ruleengine.core.model import Model
from ruleengine.mapreduce.job import MapReduceContext, MapReduceJob
from ruleengine.model_selection.split import shuffle_dataset
from ruleengine.preprocessing.dataset import prepare_training_data
from ruleengine.preprocessing.feature_selection import select_features
from ruleengine.preprocessing.schema_inference import ColumnOptions


class AdditiveLearner(Learner):
    """Trains an `AdditiveModel`. `AdditiveClassifier` documents the parameters."""

    fusion_modes = ("exact",)

    def __init__(
        self,
        max_conditions: int = 3,
        *,
        monotone: Mapping[str | int, Mapping[Any, int]] | None = None,
        categorical: Sequence[str | int] | None = None,
        exclude: Sequence[str | int] | None = None,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        validation: Literal["random", "time"] = "random",
        forgetting: float | Literal["auto"] = "auto",
        random_state: int | None = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.max_conditions = max_conditions
        self.monotone = monotone
        self.categorical = categorical
        self.exclude = exclude
        self.class_weight = class_weight
        self.validation = validation
        self.forgetting = forgetting
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit_model(
        self, X: Any, y: Any, weights: Any, estimate: bool, progress: ProgressCallback
    ) -> Model:
        params = AdditiveParameters.validate_parameters(self.get_parameters())
        manifest, dataset, class_weights, unused_reasons = prepare_training_data(
            X,
            y,
            weights,
            params.class_weight,
            ColumnOptions(params.categorical, params.exclude),
            drop_columns=True,
        )
        dataset = shuffle_dataset(dataset)
        feature_indices = select_features(manifest.features, dataset)
        if len(feature_indices) < len(manifest.features):
            features = tuple(manifest.features[index] for index in feature_indices)
            manifest = manifest.copy_with(features=features, inputs=manifest.input_names)
            dataset = dataset.select_columns(feature_indices)
        training_info = TrainingInfo(unused=unused_reasons, class_weights=class_weights.tolist())
        settings = params.to_settings(manifest, training_info)
        options = FitOptions(
            params.max_conditions, params.validation == "time", params.random_state or 0
        )
        return fit_additive_model(manifest, settings, dataset, options, progress)

    def create_mapreduce_job(self, context: MapReduceContext) -> MapReduceJob:
        model = context.fit_sample(self, estimate=context.estimate, keep_identifiers=False)
        return AdditiveMapReduceJob(model, context.is_sample_complete)
