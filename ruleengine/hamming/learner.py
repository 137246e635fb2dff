"""Trains a Hamming model (FSL-BM) in memory or by MapReduce."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ruleengine.core.learner import Learner, ProgressCallback
from ruleengine.core.model import Model
from ruleengine.hamming.mapreduce import HammingMapReduceJob
from ruleengine.hamming.parameters import HammingParameters
from ruleengine.hamming.search import HammingSearch
from ruleengine.mapreduce.job import MapReduceContext, MapReduceJob
from ruleengine.preprocessing.dataset import prepare_training_data
from ruleengine.preprocessing.schema_inference import ColumnOptions
from ruleengine.rules.settings import Fallback


class HammingLearner(Learner):
    """Trains a `HammingModel`. `HammingClassifier` documents the parameters."""

    fusion_modes = ("exact",)

    def __init__(
        self,
        radius: int | Literal["auto"] = "auto",
        *,
        bits: int | Literal["auto", "all"] = "auto",
        fallback: Fallback = "nearest",
        max_rules: int | None = None,
        categorical: Sequence[str | int] | None = None,
        exclude: Sequence[str | int] | None = None,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.radius = radius
        self.bits = bits
        self.fallback = fallback
        self.max_rules = max_rules
        self.categorical = categorical
        self.exclude = exclude
        self.class_weight = class_weight
        self.n_jobs = n_jobs

    def fit_model(
        self, X: Any, y: Any, weights: Any, estimate: bool, progress: ProgressCallback
    ) -> Model:
        params = HammingParameters.validate_parameters(self.get_parameters())
        training_data = prepare_training_data(
            X,
            y,
            weights,
            params.class_weight,
            ColumnOptions(params.categorical, params.exclude),
            drop_columns=params.bits != "all",
            keep_constants=(params.bits, params.radius) != ("auto", "auto"),
            sparse_missing="marginalize",
        )
        return HammingSearch(training_data, params, progress).fit_model(estimate)

    def create_mapreduce_job(self, context: MapReduceContext) -> MapReduceJob:
        model = context.fit_sample(
            self, estimate=context.estimate, keep_identifiers=self.bits == "all"
        )
        return HammingMapReduceJob(model.manifest, model.settings)
