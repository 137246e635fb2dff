"""The response of the drift route."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, Literal, TypedDict

from pydantic import BaseModel, Field

from fuzzyserve.metrics.drift.monitor import WindowComparison
from ruleengine.core.features import ContinuousFeature, FrozenModel
from ruleengine.core.scalars import Scalar, format_scalar
from ruleengine.drift.comparison import MIN_WINDOW_ROWS, DriftComparison, DriftStatus
from ruleengine.utils.errors import InputError, format_value

_FRACTION_DECIMALS = 6


class DriftFractions(TypedDict):
    """Fractions of all rows. Each is null if its side has no rows."""

    reference: float | None
    current: float | None


class RangeBin(DriftFractions):
    kind: Literal["range"]
    label: str
    low: float | None
    high: float | None


class CategoryBin(DriftFractions):
    kind: Literal["category"]
    label: str
    value: Scalar


class RemainderBin(DriftFractions):
    kind: Literal["other", "unseen", "missing"]
    label: str


type DriftBin = RangeBin | CategoryBin | RemainderBin


class ColumnDrift(BaseModel):
    score: float | None = Field(description="The population stability index")
    threshold: float | None = Field(description="0.1, or what sampling noise can reach")
    drifted: bool
    bins: list[DriftBin]


class FeatureDrift(BaseModel):
    name: str
    type: Literal["continuous", "categorical"]
    score: float | None
    threshold: float | None
    drifted: bool
    importance: float = Field(description="The feature's part in the model's predictions")
    effect: float | None = Field(description="importance times the fraction of rows that moved")
    missing: DriftFractions
    unseen: DriftFractions = Field(description="Unknown categories, or numbers out of range")
    bins: list[DriftBin]


class DriftReference(BaseModel):
    source: Literal["training", "first_window"]
    rows: int


class DriftWindow(BaseModel):
    rows: int
    min_rows: int = Field(description="A smaller window is not scored")
    max_rows: int | None = Field(description="Null for a window of hours")
    start: datetime | None
    end: datetime | None


class DriftReport(BaseModel):
    model: str
    version: int
    status: DriftStatus
    reference: DriftReference
    window: DriftWindow
    feature_count: int
    drifted_count: int
    features: list[FeatureDrift] = Field(description="The drifted first, then by effect")
    predictions: ColumnDrift


class FeatureSelection(FrozenModel):
    feature: list[str] = Field(default=[], description="Only these features or date inputs")
    limit: int = Field(default=100, ge=0, le=50_000, description="The most features to list")
    bins: bool = Field(default=True, description="Whether to list the bins")


def build_report(
    name: str,
    version: int,
    window: WindowComparison,
    max_rows: int | None,
    selection: FeatureSelection,
) -> DriftReport:
    comparison = window.comparison
    feature_count = len(comparison.manifest.features)
    start, end = (None, None)
    if window.times:
        start, end = (datetime.fromtimestamp(int(time), UTC) for time in window.times)
    return DriftReport(
        model=name,
        version=version,
        status=comparison.status,
        reference=DriftReference(
            source="training" if window.has_training_reference else "first_window",
            rows=round(comparison.reference.row_count),
        ),
        window=DriftWindow(
            rows=round(comparison.current.row_count),
            min_rows=MIN_WINDOW_ROWS,
            max_rows=max_rows,
            start=start,
            end=end,
        ),
        feature_count=feature_count,
        drifted_count=comparison.drifted_feature_count,
        features=[
            _describe_feature(comparison, column, selection.bins)
            for column in _select_columns(comparison, selection.feature)[: selection.limit]
        ],
        predictions=ColumnDrift(**_describe_column(comparison, feature_count, selection.bins)),
    )


def _select_columns(comparison: DriftComparison, names: list[str]) -> list[int]:
    manifest = comparison.manifest
    requested_names = set(names)
    if unknown_names := requested_names.difference(manifest.feature_names, manifest.source_names):
        raise InputError(f"the model uses no feature {format_value(min(unknown_names))}", "feature")
    return [
        column
        for column in comparison.rank_features(comparison.effects).tolist()
        if not names
        or requested_names & {manifest.feature_names[column], manifest.source_names[column]}
    ]


def _round_fraction(value: float | None) -> float | None:
    return None if value is None else round(float(value), _FRACTION_DECIMALS)


def _describe_feature(comparison: DriftComparison, column: int, has_bins: bool) -> FeatureDrift:
    feature, effects = comparison.manifest.features[column], comparison.effects
    missing, unseen = (
        DriftFractions(
            reference=_round_fraction(get_fraction(comparison.reference, column)),
            current=_round_fraction(get_fraction(comparison.current, column)),
        )
        for get_fraction in (comparison.get_missing_fraction, comparison.get_unseen_fraction)
    )
    return FeatureDrift(
        name=feature.name,
        type=feature.type,
        importance=comparison.importances[column],
        effect=None if effects is None else effects[column],
        missing=missing,
        unseen=unseen,
        **_describe_column(comparison, column, has_bins),
    )


def _describe_column(comparison: DriftComparison, column: int, has_bins: bool) -> dict[str, Any]:
    scores = comparison.scores
    return {
        "score": scores.scores[column] if scores else None,
        "threshold": scores.thresholds[column] if scores else None,
        "drifted": bool(comparison.is_drifted[column]),
        "bins": _describe_bins(comparison, column) if has_bins else [],
    }


def _describe_bins(comparison: DriftComparison, column: int) -> list[dict[str, Any]]:
    headings = _list_bin_headings(comparison, column)
    sides = {
        "reference": comparison.get_fractions(comparison.reference, column),
        "current": comparison.get_fractions(comparison.current, column),
    }
    return [
        heading
        | {
            side: None if fractions is None else _round_fraction(fractions[index])
            for side, fractions in sides.items()
        }
        for index, heading in enumerate(headings)
        if heading
    ]


def _list_bin_headings(comparison: DriftComparison, column: int) -> list[dict[str, Any] | None]:
    """Return the keys that identify each of a column's bins, or `None` for an unused bin."""
    manifest = comparison.manifest
    points = comparison.reference.layout.get_points(column).tolist()
    other, unseen, missing = (
        {"kind": kind, "label": f"({kind})"} for kind in ("other", "unseen", "missing")
    )
    if column == len(manifest.features):  # rows without a class are in the unseen bin
        no_class = {"kind": "missing", "label": "(none)"}
        return [*_name_categories(manifest.classes, points, format_scalar), other, no_class, None]
    feature = manifest.features[column]
    if isinstance(feature, ContinuousFeature):
        return [*_name_ranges(feature, points), None, missing]
    categories = _name_categories(feature.categories, points, feature.format_exact_value)
    return [*categories, other, unseen, missing]


def _name_categories(
    values: Sequence[Scalar], indices: list[float], format_label: Callable[[Scalar], str]
) -> list[dict[str, Any]]:
    return [
        {"kind": "category", "label": format_label(values[index]), "value": values[index]}
        if index < len(values)
        else {"kind": "other", "label": "(recently learned)"}  # this worker is behind
        for index in map(int, indices)
    ]


def _name_ranges(feature: ContinuousFeature, edges: list[float]) -> list[dict[str, Any]]:
    labels = ["any"]
    if texts := feature.format_values(edges):
        inner_labels = (f"{low} to {high}" for low, high in pairwise(texts))
        labels = [f"below {texts[0]}", *inner_labels, f"{texts[-1]} or more"]
    return [
        {"kind": "range", "label": label, "low": low, "high": high}
        for label, (low, high) in zip(labels, pairwise([None, *edges, None]), strict=True)
    ]
