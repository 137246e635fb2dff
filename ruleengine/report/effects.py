"""How single features and combinations of them move a model's prediction, as `ScoreGrid`s.

A model that sums tables has exact grids. Any other is probed around a typical example.
"""

import math
from collections.abc import Sequence
from itertools import combinations, islice
from pkgutil import resolve_name
from typing import Literal, NamedTuple

import numpy as np

from ruleengine.core.features import ContinuousFeature, Feature
from ruleengine.core.model import Model
from ruleengine.core.registry import KINDS
from ruleengine.core.score_grids import GridAxis, ScoreGrid, ScoreGridBuilder
from ruleengine.drift.bins import Distributions
from ruleengine.drift.stored import read_distributions
from ruleengine.report.marginals import get_category_counts, get_number_distribution
from ruleengine.report.typical import encode_example, find_typical_example
from ruleengine.utils.typing import Float64Array

_CURVE_POINT_COUNT = 25  # of each of the three kinds in `_make_probe_axis`
_PAIR_POINT_COUNT = 6
_MAX_CATEGORIES = 12
_MAX_CLASSES = 4
_PAIRED_FEATURE_COUNT = 3


class Effects(NamedTuple):
    measure: Literal["log_odds", "probability"]  # of the grids' scores
    grids: list[ScoreGrid]
    total: int  # the number of grids without a limit


class _ProbeAxis(NamedTuple):
    grid_axis: GridAxis
    values: Float64Array  # encoded as in a row
    supports: Float64Array  # 0 if the training distribution is unknown
    is_truncated: bool = False


def compute_feature_effects(
    model: Model, feature_indices: Sequence[int], class_index: int | None
) -> Effects:
    """Return a grid for each feature that has an effect of its own.

    `class_index` selects the class of the scores; by default those that are affected most.
    """
    groups = [(feature_index,) for feature_index in feature_indices]
    if build_grids := find_grid_builder(model):
        grids, total = build_grids(model, len(groups), set(groups).__contains__, class_index)
        return Effects("log_odds", grids, total)
    grids = _probe_model(model, groups, _CURVE_POINT_COUNT, class_index)
    return Effects("probability", grids, len(grids))


def compute_interaction_effects(
    model: Model, size: int, max_count: int, class_index: int | None
) -> Effects:
    """Return the strongest tables of `size` features, or pairs of the most important features."""
    if build_grids := find_grid_builder(model):
        grids, total = build_grids(model, max_count, lambda group: len(group) == size, class_index)
        return Effects("log_odds", grids, total)
    if size != 2:
        return Effects("probability", [], 0)
    order = (-model.compute_feature_importances()).argsort(kind="stable")
    groups = list(combinations(order[:_PAIRED_FEATURE_COUNT].tolist(), 2))
    grids = _probe_model(model, groups[:max_count], _PAIR_POINT_COUNT, class_index)
    return Effects("probability", grids, len(groups))


def find_grid_builder(model: Model) -> ScoreGridBuilder | None:
    builder_name = KINDS[model.manifest.kind].grid_builder
    return resolve_name(builder_name) if builder_name else None


def _make_probe_axis(
    feature: Feature, feature_index: int, distributions: Distributions | None, point_count: int
) -> _ProbeAxis:
    if isinstance(feature, ContinuousFeature):
        distribution = get_number_distribution(distributions, feature_index, feature)
        # Even steps, and more of them where the labels and the examples lie.
        fractions = np.linspace(0, 1, point_count).tolist()
        peaks = [label.peak for label in feature.labels]
        candidates = [
            *np.linspace(feature.low, feature.high, point_count),
            *peaks[:: math.ceil(len(peaks) / point_count)],
            *(map(distribution.compute_quantile, fractions) if distribution else ()),
        ]
        values = _round_to_range(np.array(candidates), feature)
        supports = distribution.count_nearest(values) if distribution else np.zeros(len(values))
        names = feature.format_values(values.tolist())
        return _ProbeAxis(GridAxis(feature.name, names, values), values, supports)
    counts = get_category_counts(distributions, feature_index)
    indices = list(islice(counts or range(len(feature.categories)), _MAX_CATEGORIES))
    if feature.is_numeric:
        indices.sort(key=lambda index: float(feature.categories[index]))
    categories = [feature.categories[index] for index in indices]
    return _ProbeAxis(
        GridAxis(feature.name, list(map(feature.format_exact_value, categories)), np.empty(0)),
        np.array(list(map(feature.encode_value, categories))),
        np.array([counts.get(index, 0.0) for index in indices]),
        is_truncated=len(indices) < len(feature.categories),
    )


def _round_to_range(values: Float64Array, feature: ContinuousFeature) -> Float64Array:
    """Return the distinct `values`, with two or three digits of the feature's range."""
    width = feature.high - feature.low
    decimals = 1 - math.floor(math.log10(width / 2)) if 0 < width < math.inf else 0
    if feature.low % 1 == feature.high % 1 == 0 and width > 1:
        decimals = min(decimals, 0)
    return np.unique([round(value, decimals) + 0.0 for value in values.tolist()])  # no -0.0


def _probe_model(
    model: Model, groups: Sequence[tuple[int, ...]], point_count: int, class_index: int | None
) -> list[ScoreGrid]:
    """Vary each group of features over a grid, with the others at their typical values."""
    features, class_count = model.manifest.features, len(model.manifest.classes)
    if not class_count:
        return []
    typical_row = encode_example(model, find_typical_example(model, redact=False))
    distributions = read_distributions(model.manifest)
    grids = []
    for group in groups:
        axes = [
            _make_probe_axis(features[index], index, distributions, point_count) for index in group
        ]
        shape = [len(axis.values) for axis in axes]
        if not all(shape):
            continue
        rows = typical_row.repeat(math.prod(shape), axis=0)
        mesh = np.meshgrid(*(axis.values for axis in axes), indexing="ij", copy=False)
        rows[:, group] = np.stack(mesh, axis=-1).reshape(len(rows), -1)
        scores = model.classify_rows(rows, probabilities=True, use_threads=False).probabilities.T
        class_indices = _select_classes(scores) if class_index is None else [class_index]
        grids.append(
            ScoreGrid(
                [features[index].name for index in group],
                0.0,
                [axis.grid_axis for axis in axes],
                class_indices,
                scores[class_indices].reshape(-1, *shape),
                axes[0].supports if len(axes) == 1 else np.zeros(shape),
                is_truncated=any(axis.is_truncated for axis in axes),
            )
        )
    return grids


def _select_classes(scores: Float64Array) -> list[int]:
    """Return the classes whose probabilities vary most. Of two, one determines the other."""
    if len(scores) == 2:
        return [1]
    order = np.lexsort((-scores.max(axis=1), -scores.std(axis=1).round(9)))
    return list(order[:_MAX_CLASSES].tolist())
