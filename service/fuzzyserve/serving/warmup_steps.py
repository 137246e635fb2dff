"""Runs small models through the kernels of each feature, which compiles or loads them."""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

import numpy as np
from msgspec.json import encode

from fuzzyserve.codecs.json import ExampleDecoder
from fuzzyserve.codecs.v2.decoding import warm_up_tensor_kernels
from fuzzyserve.serving.predictor import ModelRevision, Predictor, make_example_request
from fuzzyserve.store.repository import ModelSnapshot
from fuzzyserve.store.tables import TableWriter
from fuzzyserve.telemetry.counters import PredictionCounters
from ruleengine.core.changes import Change
from ruleengine.core.features import CategoricalFeature
from ruleengine.core.kernels.category_lookup import find_nearby_categories
from ruleengine.core.model import LabeledBatch, ListableRuleModel, OnlineModel, RuleFilter
from ruleengine.core.predictions import PredictionBatch
from ruleengine.core.reasons import DEFAULT_REASON_COUNT
from ruleengine.core.registry import KINDS, METHODS
from ruleengine.core.warmup import WARMUP_MANIFEST
from ruleengine.counterfactuals.finder import CounterfactualFinder
from ruleengine.policy.evaluator import PolicyEvaluator
from ruleengine.policy.spec import Policy

_DRIFT_WINDOW_ROWS = 200  # any size makes a predictor run the counting kernels
_SAMPLE_ROWS = np.array([[1.0, 0], [9, 1], [np.nan, 1]])


def warm_up_requests() -> None:
    """Run the kernels that decode, decide and count a request, whatever the kind of its model."""
    body = encode(make_example_request(WARMUP_MANIFEST))
    ExampleDecoder(WARMUP_MANIFEST).decode_lines(body, 1, None)
    warm_up_tensor_kernels()
    rows = np.zeros((1, len(WARMUP_MANIFEST.features)))
    class_count = len(WARMUP_MANIFEST.classes)
    batch = PredictionBatch.allocate_buffers(rows, class_count, probabilities=True, novel=True)
    evaluator = PolicyEvaluator(Policy(rules=()), WARMUP_MANIFEST)
    evaluator.decide_example({}, rows, batch)
    evaluator.bind_buffers(rows, np.empty((1, 0)), batch)


def warm_up_classification(kind: str) -> None:
    _build_sample_model(kind).classify_rows(_SAMPLE_ROWS)


def warm_up_prediction(kind: str) -> None:
    model = _build_sample_model(kind)
    batch = model.classify_rows(_SAMPLE_ROWS, probabilities=True, novel=True)
    for redact in (False, True):
        model.explain_rows(_SAMPLE_ROWS, batch, redact, DEFAULT_REASON_COUNT)
    _create_predictor(model)


def warm_up_counterfactuals(kind: str) -> None:
    if KINDS[kind].has_counterfactuals:
        finder = CounterfactualFinder(_build_sample_model(kind), None)
        finder.find_counterfactual(_SAMPLE_ROWS[0], ())


def warm_up_updates(kind: str) -> None:
    _warm_up_category_kernels()
    resolve_name(KINDS[kind].warmup)(_warm_up_model)


def warm_up_training(method: str) -> None:
    if function_name := METHODS[method].warmup:
        resolve_name(function_name)()


def _build_sample_model(kind: str) -> OnlineModel:
    model: OnlineModel = resolve_name(KINDS[kind].sample_builder)()
    return model


def _create_predictor(model: OnlineModel) -> Predictor:
    predictor = Predictor(model, ModelRevision("sample", 0, 0))
    predictor.set_telemetry(PredictionCounters(_DRIFT_WINDOW_ROWS), None)
    predictor.warm_up()  # again, now with drift counting
    return predictor


def _warm_up_category_kernels() -> None:
    """Run the kernels that only a growing list of categories needs."""
    numbers = CategoricalFeature(name="code", categories=(0.5,))
    find_nearby_categories(numbers, np.zeros(1))
    texts = CategoricalFeature(name="region", categories=("north",))
    manifest = WARMUP_MANIFEST.copy_with(features=(texts,))
    texts = texts.copy_with(categories=tuple(f"region {index}" for index in range(100)))
    ExampleDecoder(manifest).prepare_update(manifest.copy_with(features=(texts,)))()


def _warm_up_model(model: OnlineModel) -> Callable[[Change], None]:
    """Implements `ruleengine.core.warmup.WarmupCallback`."""
    apply_change = partial(_apply_change, _create_predictor(model))
    class_indices = np.array([0, 1, 1])
    examples = LabeledBatch(model.manifest, _SAMPLE_ROWS[:2], class_indices[:2], np.ones(2))
    apply_change(model.compute_update(examples).change)
    features = tuple(feature.copy_with(missing=True) for feature in model.manifest.features)
    extended_manifest = model.manifest.copy_with(
        features=features, classes=(*model.manifest.classes, "new")
    )
    apply_change(
        model.compute_update(
            LabeledBatch(extended_manifest, _SAMPLE_ROWS, class_indices, np.ones(3))
        ).change
    )
    if isinstance(model, ListableRuleModel):
        model.list_rules(RuleFilter(), None, 1)
    model.get_membership_curves([0])
    model.compute_feature_importances()
    snapshot = ModelSnapshot.from_model(model)
    TableWriter("sample", snapshot.changes, snapshot.base_head)
    return apply_change


def _apply_change(predictor: Predictor, change: Change) -> None:
    # The writer applies the change itself, and the other replicas its deserialized copy.
    for variant in (change, Change.from_bytes(change.to_bytes())):
        predictor.model.get_entries(variant.codes)
        predictor.prepare_change(variant)(0)
    predictor.warm_up()
