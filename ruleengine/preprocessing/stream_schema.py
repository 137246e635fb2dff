"""Infers the features of a stream from its first rows."""

from typing import NamedTuple

import numpy as np

from ruleengine.core.features import CategoricalFeature, ContinuousFeature, Feature
from ruleengine.core.scalars import Scalar
from ruleengine.preprocessing.columns import Column
from ruleengine.preprocessing.containers import InputFrame
from ruleengine.preprocessing.moments import add_moments
from ruleengine.preprocessing.schema_extension import encode_classes
from ruleengine.preprocessing.schema_inference import (
    ColumnOptions,
    DropPolicy,
    InferredSchema,
    infer_features,
)
from ruleengine.utils.typing import Int64Array

_MAX_ROWS = 20_000  # from which the features are derived


class StreamSchema(NamedTuple):
    schema: InferredSchema
    classes: tuple[Scalar, ...]
    class_indices: Int64Array  # for each row of `schema.columns`


def infer_stream_schema(
    rows: InputFrame,
    y: Column,
    classes: tuple[Scalar, ...],
    column_options: ColumnOptions,
    drop_policy: DropPolicy,
) -> StreamSchema:
    """Return the features, and `classes` extended by `y`. See also `infer_features`."""
    if rows.row_count > _MAX_ROWS:
        row_indices = np.linspace(0, rows.row_count - 1, _MAX_ROWS, dtype=int)
        rows, y = rows.select_rows(row_indices), y[row_indices]
    schema = infer_features(rows, column_options, drop_policy=drop_policy)
    features = schema.features
    if not column_options.categorical:
        features = list(map(_coerce_fractional_feature, features))
    features = add_moments(features, schema.columns, np.ones(rows.row_count))
    return StreamSchema(schema._replace(features=features), *encode_classes(classes, y))


def _coerce_fractional_feature(feature: Feature) -> Feature:
    """Make a feature with two numeric categories continuous if either is not an integer."""
    if (
        isinstance(feature, CategoricalFeature)
        and feature.is_numeric
        and len(feature.categories) == 2
    ):
        low, high = map(float, feature.categories)
        if not (low.is_integer() and high.is_integer()):
            return ContinuousFeature.from_feature(feature, low, high)
    return feature
