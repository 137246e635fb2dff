"""Membership curves of a rule base's labels and conditions, sampled with the inference kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ruleengine.core.changes import PackedCodes
from ruleengine.core.curves import (
    CurvePoints,
    MembershipCurve,
    make_unknown_rule_error,
    sample_curve,
    select_continuous_features,
)
from ruleengine.core.features import ContinuousFeature, Feature
from ruleengine.rules.kernels.layout import (
    ANY,
    FIRST_TERM,
    AntecedentLayout,
    build_layout,
    pack_antecedents,
    unpack_antecedents,
)
from ruleengine.rules.kernels.membership import compute_firing_strengths
from ruleengine.rules.table import decode_codes
from ruleengine.rules.text import RuleFormatter
from ruleengine.utils.typing import Float64Array, as_readonly


def compute_term_degrees(layout: AntecedentLayout, term: int, values: Float64Array) -> Float64Array:
    """Return the membership degree of each value in `term`. `layout` must have one feature."""
    antecedents = pack_antecedents(layout, np.array([[term]]))
    rows = as_readonly(values[:, np.newaxis])
    degrees: Float64Array = compute_firing_strengths(layout, antecedents, rows, False)[0]
    return degrees


def _parse_rule_id(layout: AntecedentLayout, rule_id: str) -> list[int]:
    """Return the term of each feature in the antecedent that `rule_id` encodes."""
    try:
        antecedents = decode_codes(layout, PackedCodes.from_list([bytes.fromhex(rule_id)]))
    except ValueError:
        raise make_unknown_rule_error() from None
    if antecedents[0, 0] < 0:  # the empty code
        raise make_unknown_rule_error()
    terms: list[int] = unpack_antecedents(layout, antecedents)[0].tolist()
    return terms


def _make_curve_sampler(feature: ContinuousFeature) -> Callable[[int], CurvePoints]:
    layout = build_layout([feature])
    breakpoints = {
        value
        for label in feature.labels
        for value in (label.left, label.peak, label.right)
        if value is not None
    }
    return lambda term: sample_curve(partial(compute_term_degrees, layout, term), breakpoints)


def compute_membership_curves(
    features: Sequence[Feature],
    layout: AntecedentLayout,
    formatter: RuleFormatter,
    feature_indices: Sequence[int],
    rule_id: str | None,
) -> list[MembershipCurve]:
    """Implement `Model.get_membership_curves` for a rule base."""
    continuous_features = select_continuous_features(features, feature_indices)
    samplers = {
        feature_index: _make_curve_sampler(feature)
        for feature_index, feature in continuous_features.items()
    }
    if rule_id is None:
        return [
            MembershipCurve(feature_index, label.name, samplers[feature_index](term))
            for feature_index, feature in continuous_features.items()
            for term, label in enumerate(feature.labels, FIRST_TERM)
        ]
    return [
        MembershipCurve(
            feature_index,
            formatter.format_condition(feature_index, term),
            samplers[feature_index](term) if feature_index in samplers else [],
        )
        for feature_index, term in enumerate(_parse_rule_id(layout, rule_id))
        if term != ANY
    ]
