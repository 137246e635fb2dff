"""Trains an additive model, and Chi's rule base where that may be better."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import Any, Literal

import numpy as np

from ruleengine.auto.selection import is_clearly_better, should_try_chi
from ruleengine.core.learner import Learner, ParameterConflictError, ProgressCallback
from ruleengine.core.model import Model
from ruleengine.core.registry import METHODS
from ruleengine.mapreduce.job import MapReduceContext, MapReduceJob
from ruleengine.metrics.scores import Metric
from ruleengine.preprocessing.column_inference import ValueRange
from ruleengine.preprocessing.partitions import PartitionStrategy
from ruleengine.rules.settings import Algorithm, Fallback, TNorm
from ruleengine.utils.errors import InputError

_SEED_PARAMETER = "random_state"  # selects no method, as a method without it is deterministic


class AutoLearner(Learner):
    """`AutoClassifier` documents the parameters."""

    fusion_modes = ("exact", "average", "max")

    def __init__(
        self,
        labels: int | Literal["auto"] = "auto",
        *,
        partition: PartitionStrategy | Literal["auto"] = "auto",
        ranges: Sequence[ValueRange | None] | Mapping[str | int, ValueRange] | None = None,
        features: Literal["auto", "all"] = "auto",
        weights: Literal["auto", "own-cell", "all-examples"] = "auto",
        t_norm: TNorm = "product",
        fallback: Fallback = "nearest",
        algorithm: Algorithm = "race",
        max_rules: int | None = None,
        metric: Metric | Literal["auto"] = "auto",
        calibrate: bool | Literal["auto"] = "auto",
        max_conditions: int | None = None,
        monotone: Mapping[str | int, Mapping[Any, int]] | None = None,
        random_state: int | None = None,
        categorical: Sequence[str | int] | None = None,
        exclude: Sequence[str | int] | None = None,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        validation: Literal["random", "time"] = "random",
        forgetting: float | Literal["auto"] = "auto",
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
        self.max_rules = max_rules
        self.metric = metric
        self.calibrate = calibrate
        self.max_conditions = max_conditions
        self.monotone = monotone
        self.random_state = random_state
        self.categorical = categorical
        self.exclude = exclude
        self.class_weight = class_weight
        self.validation = validation
        self.forgetting = forgetting
        self.n_jobs = n_jobs

    def _build_candidates(self) -> dict[str, Learner]:
        """Return the learner of each method that has all the parameters that were set."""
        defaults = AutoLearner().get_parameters()
        overrides = {
            name: value
            for name, value in self.get_parameters().items()
            if not (np.isscalar(value) or value is None) or value != defaults[name]
        }
        candidates, unsupported_names = {}, []
        for method_name in METHODS["auto"].delegates:
            learner: Learner = resolve_name(METHODS[method_name].learner)()
            supported_names = learner.get_parameters().keys()
            if names := sorted(overrides.keys() - supported_names - {_SEED_PARAMETER}):
                unsupported_names.append(names[0])
            else:
                parameters = {name: overrides[name] for name in overrides.keys() & supported_names}
                candidates[method_name] = learner.with_parameters(**parameters)
        if not candidates:
            chi_name, additive_name = unsupported_names
            raise ParameterConflictError(
                f"`{chi_name}` applies only to the method chi, "
                f"and `{additive_name}` only to additive",
                chi_name,
            )
        return candidates

    def fit_model(
        self, X: Any, y: Any, weights: Any, estimate: bool, progress: ProgressCallback
    ) -> Model:
        return _select_model(
            self._build_candidates(),
            lambda learner: learner.fit_model(X, y, weights, estimate, progress),
        )[1]

    def create_mapreduce_job(self, context: MapReduceContext) -> MapReduceJob:
        candidates = {
            name: learner
            for name, learner in self._build_candidates().items()
            if context.fusion in learner.fusion_modes
        }
        if not candidates:
            raise InputError(f"the fusion {context.fusion} is only for Chi's learner", "fusion")
        learner = next(iter(candidates.values()))
        if len(candidates) > 1:
            fit_sample = partial(
                context.fit_sample, estimate=context.estimate, keep_identifiers=False
            )
            learner, model = _select_model(candidates, fit_sample)
            context = context._replace(fit_sample=lambda *_args, **_options: model)
        job: MapReduceJob = learner.create_mapreduce_job(context)
        return job


def _select_model(
    candidates: dict[str, Learner], fit_model: Callable[[Learner], Model]
) -> tuple[Learner, Model]:
    learner, *others = candidates.values()
    model = fit_model(learner)
    if others and should_try_chi(model.manifest):
        chi_model = fit_model(others[0])
        if is_clearly_better(chi_model.manifest, model.manifest):
            return others[0], chi_model
    return learner, model
