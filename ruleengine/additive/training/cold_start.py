"""Initializes an additive model for online learning from the first rows of a stream."""

import json
from contextlib import suppress

import numpy as np

from ruleengine.additive.model import AdditiveModel
from ruleengine.additive.parameters import AdditiveParameters
from ruleengine.additive.settings import KIND
from ruleengine.additive.training.stream_tables import choose_stream_tables, fit_stream_peaks
from ruleengine.core.features import CategoricalFeature, Feature
from ruleengine.core.manifest import Manifest, TrainingInfo
from ruleengine.core.scalars import Scalar
from ruleengine.preprocessing.columns import Column, FactorizedColumn
from ruleengine.preprocessing.containers import InputFrame
from ruleengine.preprocessing.dataset import compute_initial_class_weights, resolve_class_index
from ruleengine.preprocessing.schema_extension import encode_classes
from ruleengine.preprocessing.schema_inference import ColumnOptions
from ruleengine.preprocessing.stream_schema import infer_stream_schema
from ruleengine.utils.errors import InputError


def create_empty_model(
    params: AdditiveParameters, rows: InputFrame, y: Column, classes: tuple[Scalar, ...]
) -> AdditiveModel:
    """Return a model without contributions, whose features and tables are derived from `rows`."""
    schema, classes, class_indices = infer_stream_schema(
        rows,
        y,
        classes,
        ColumnOptions(params.categorical, params.exclude),
        drop_policy="identifiers",
    )
    input_names, features, columns, unused_reasons = schema
    features = list(
        map(fit_stream_peaks, map(_complete_boolean_feature, features), columns, strict=True)
    )
    tables = choose_stream_tables(features, columns, class_indices, params.max_conditions)
    classes = _add_constrained_classes(params, classes)

    training_info = TrainingInfo(unused=unused_reasons)
    class_weights = compute_initial_class_weights(
        params.class_weight, FactorizedColumn(list(classes), class_indices)
    )
    if class_weights:
        training_info["class_weights"] = class_weights
    manifest = Manifest(
        kind=KIND,
        features=tuple(features),
        classes=classes,
        inputs=tuple(input_names) if unused_reasons else (),
    )
    settings = params.to_settings(manifest, training_info).copy_with(tables=tables)
    return AdditiveModel(settings.to_manifest(manifest))


def _add_constrained_classes(
    params: AdditiveParameters, classes: tuple[Scalar, ...]
) -> tuple[Scalar, ...]:
    """Return `classes` with those that `monotone` names and the stream has not shown yet."""
    for directions in (params.monotone or {}).values():
        for value in directions:
            try:
                resolve_class_index(value, classes, "monotone")
            except InputError:
                new_class = value
                if isinstance(value, str) and not isinstance(classes[0], str):
                    with suppress(ValueError):  # the text form of a number or a boolean
                        new_class = json.loads(value.lower())
                with suppress(InputError):  # `to_settings` reports a class of the wrong type
                    classes, _ = encode_classes(classes, np.array([new_class], object))
    return classes


def _complete_boolean_feature(feature: Feature) -> Feature:
    """List both booleans in order, which a monotone constraint needs, if only one has occurred."""
    if not isinstance(feature, CategoricalFeature) or len(feature.categories) > 1:
        return feature
    (value,) = feature.categories
    if not isinstance(value, bool):
        return feature
    counts = {int(value): count for _, count in feature.rare_counts} | {int(not value): 0}
    return feature.copy_with(categories=(False, True), rare_counts=tuple(sorted(counts.items())))
