"""Piecewise linear approximations of membership functions, for plotting."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.core.features import ContinuousFeature, Feature
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import Float64Array

_TOLERANCE = 0.002  # the maximum error of the membership degree at a probe
_PROBE_FRACTIONS = np.array([0.25, 0.5, 0.75])  # the positions of the probes within a segment
_MAX_BISECTIONS = 60

type CurvePoints = list[tuple[float, float]]


class MembershipCurve(NamedTuple):
    """A polyline through (value, degree) points, which is constant beyond its end points."""

    feature_index: int
    name: str  # the name of a label, or the text of a condition
    points: CurvePoints


def select_continuous_features(
    features: Sequence[Feature], feature_indices: Sequence[int]
) -> dict[int, ContinuousFeature]:
    """Return the continuous features among `feature_indices`, keyed by index."""
    selected = {}
    for feature_index in feature_indices:
        feature = features[feature_index]
        if isinstance(feature, ContinuousFeature):
            selected[feature_index] = feature
    return selected


def make_unknown_rule_error() -> InputError:
    return InputError("the rule id does not exist in this model version", "rule")


def sample_curve(
    membership: Callable[[Float64Array], Float64Array], breakpoints: Iterable[float]
) -> CurvePoints:
    """Approximate `membership` with a polyline, by bisecting segments that exceed the tolerance.

    `membership` must be constant outside the range of `breakpoints`, and peak only at those.

    >>> sample_curve(lambda values: np.clip(values / 2, 0, 1), [-1, 0, 2])
    [(0.0, 0.0), (2.0, 1.0)]
    """
    values = np.unique(list(breakpoints)).astype(np.float64)

    # A discontinuity needs a second point, at the adjacent float.
    adjacent_values = np.nextafter(values, [[-np.inf], [np.inf]])
    adjacent_degrees = membership(adjacent_values.ravel()).reshape(2, -1)
    is_discontinuous = abs(adjacent_degrees - membership(values)) > _TOLERANCE
    values = np.union1d(values, adjacent_values[is_discontinuous])

    for _ in range(_MAX_BISECTIONS):
        probes = values[:-1, np.newaxis] + np.diff(values)[:, np.newaxis] * _PROBE_FRACTIONS
        degrees = membership(values)
        errors = membership(probes.ravel()) - np.interp(probes.ravel(), values, degrees)
        needs_bisection = (abs(errors).reshape(probes.shape) > _TOLERANCE).any(axis=1)
        midpoints = probes[needs_bisection, 1]
        if not len(midpoints):
            break
        values = np.union1d(values, midpoints)

    # Keep the end points of the segments that are not horizontal, and at least one point.
    degrees = membership(values).round(5)
    has_slope = np.diff(degrees) != 0
    keep_mask = np.append(has_slope, False) | np.append(False, has_slope)
    if not keep_mask.any():
        keep_mask[0] = True
    return list(zip(values[keep_mask].tolist(), degrees[keep_mask].tolist(), strict=True))
