"""The training distributions as a manifest stores them, in `settings["learning"]`."""

from itertools import pairwise
from typing import Annotated, cast

import numpy as np
from pydantic import Field, ValidationError

from ruleengine.core.features import FrozenModel
from ruleengine.core.manifest import Manifest, TrainingInfo
from ruleengine.core.scalars import FiniteFloat
from ruleengine.drift.bins import BinLayout, Distributions
from ruleengine.drift.kernels.counting import EXTRA_BIN_COUNT

_TRAINING_INFO_KEY = "distributions"
_COUNT_DECIMALS = 2
_MAX_POINTS = 100


class _StoredDistributions(FrozenModel):
    """Each list has an element for each column of a `BinLayout`."""

    rows: Annotated[FiniteFloat, Field(gt=0)]
    points: list[Annotated[list[FiniteFloat], Field(max_length=_MAX_POINTS)]]
    counts: list[list[Annotated[FiniteFloat, Field(ge=0)]]]


def _serialize_columns(values: list[float], offsets: list[int]) -> list[list[float]]:
    numbers = [int(value) if value % 1 == 0 and abs(value) < 1e15 else value for value in values]
    return [numbers[start:end] for start, end in pairwise(offsets)]


def add_distributions(training_info: TrainingInfo, distributions: Distributions) -> TrainingInfo:
    """Return a copy of `training_info` that holds `distributions`."""
    layout, counts, row_count = distributions
    stored = {
        "rows": round(row_count, _COUNT_DECIMALS),
        "points": _serialize_columns(layout.points.tolist(), layout.point_offsets.tolist()),
        "counts": _serialize_columns(
            counts.round(_COUNT_DECIMALS).tolist(), layout.bin_offsets.tolist()
        ),
    }
    return cast(TrainingInfo, {**training_info, _TRAINING_INFO_KEY: stored})


def read_distributions(manifest: Manifest) -> Distributions | None:
    """Return the training distributions, or `None` if there are none that fit the features."""
    try:
        stored = _StoredDistributions.model_validate(manifest.training_info.get(_TRAINING_INFO_KEY))
    except ValidationError:
        return None
    bin_counts = [len(points) + EXTRA_BIN_COUNT for points in stored.points]
    if len(bin_counts) != len(manifest.features) + 1 or bin_counts != [*map(len, stored.counts)]:
        return None
    layout = BinLayout(manifest, stored.points)
    category_counts = [
        *(len(getattr(feature, "categories", ())) for feature in manifest.features),
        len(manifest.classes),
    ]
    for points, is_categorical, category_count in zip(
        stored.points, layout.is_categorical.tolist(), category_counts, strict=True
    ):
        if is_categorical and not all(0 <= index < category_count for index in points):
            return None
    return Distributions(layout, np.concatenate(stored.counts), stored.rows)
