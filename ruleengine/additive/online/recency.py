"""Creates the arrays of the recency correction, which `kernels/recency.py` describes."""

import numpy as np

from ruleengine.additive.layout import get_peaks
from ruleengine.additive.online.kernels.recency import (
    FILTER_COUNT,
    RECENCY_STATUS_DTYPE,
    TERM_COUNT,
    TREND_DTYPE,
    RecencyState,
    Trends,
)
from ruleengine.additive.settings import Axis
from ruleengine.additive.state import AdditiveState
from ruleengine.core.features import ContinuousFeature
from ruleengine.utils.typing import Float64Array

_MAX_TRENDS = 64  # a filter's cost is quadratic in their number
_INITIAL_SLOPE_VARIANCE = 4.0  # of all the trends together
_INITIAL_TERM_VARIANCE = 0.3
_LINEAR_RANGE = 2.0  # in standard deviations; a trend is logarithmic beyond it
_MAX_TREND = 10.0


def _standardize_values(feature: ContinuousFeature, values: Float64Array) -> Float64Array:
    """Return robust z-scores, with the peaks as the quantiles of `feature`; 0 for NaN."""
    peaks = get_peaks(feature, Axis(0))
    lower, median, upper = peaks[[len(peaks) // 6, len(peaks) // 2, -1 - len(peaks) // 6]]
    with np.errstate(all="ignore"):
        z_scores = 2 * (values - median) / (upper - lower)
        trends = _LINEAR_RANGE * np.arcsinh(z_scores / _LINEAR_RANGE)
    return np.asarray(np.nan_to_num(trends).clip(-_MAX_TREND, _MAX_TREND))


def build_trends(
    state: AdditiveState, single_tables: list[int], term_values: Float64Array
) -> Trends:
    """Return the trends of the intercept and of the unconstrained continuous `single_tables`."""
    constrained = {constraint.feature_index for constraint in state.settings.constraints}
    entry_values = np.zeros(len(term_values))
    entry_values[0] = 1.0
    tables = [(0, 0, 1)]
    for table_index in single_tables:
        (feature_index,) = state.settings.tables[table_index].feature_indices
        feature = state.manifest.features[feature_index]
        is_eligible = feature_index not in constrained and len(tables) < _MAX_TRENDS
        if isinstance(feature, ContinuousFeature) and is_eligible:
            entries = state.layout.get_entry_range(table_index)
            entry_values[entries] = _standardize_values(feature, term_values[entries])
            tables.append((table_index, entries.start, entries.stop))
    scratch = np.empty((2, max(len(tables), TERM_COUNT)))
    return Trends(np.array(tables, TREND_DTYPE), entry_values, np.empty(len(tables)), scratch)


def create_recency_state(
    class_count: int, trend_count: int, previous: RecencyState | None
) -> RecencyState:
    """Return an inactive state, or a copy of `previous` with zeros for the new classes."""
    covariance = np.eye(trend_count) * _INITIAL_SLOPE_VARIANCE / trend_count
    state = RecencyState(
        status=np.zeros(1, RECENCY_STATUS_DTYPE),
        slopes=np.zeros((FILTER_COUNT, class_count, trend_count)),
        covariances=np.array([covariance] * FILTER_COUNT),
        terms=np.zeros((TERM_COUNT, class_count)),
        term_weights=np.zeros(TERM_COUNT),
        term_covariance=np.eye(TERM_COUNT) * _INITIAL_TERM_VARIANCE,
        transitions=np.zeros((class_count, class_count)),
        folded_slopes=np.zeros((class_count, trend_count)),
    )
    for array, previous_array in zip(state, previous or (), strict=False):
        array[tuple(map(slice, previous_array.shape))] = previous_array
    return state
