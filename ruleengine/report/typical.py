"""A typical example of a model's inputs, from which a person can start to explore it."""

from typing import Any

import numpy as np

from ruleengine.core.curves import CurvePoints
from ruleengine.core.features import CategoricalFeature, Feature, get_example_inputs
from ruleengine.core.model import Model
from ruleengine.core.rule_search import RuleQuery, SearchableRuleModel, search_rules
from ruleengine.core.scalars import Scalar
from ruleengine.drift.bins import Distributions
from ruleengine.drift.stored import read_distributions
from ruleengine.report.marginals import get_category_counts, get_number_distribution
from ruleengine.utils.typing import Float64Array

type Example = dict[str, Scalar | None]  # by input name

_MAX_FITTED_FEATURES = 200  # sampling the curve of one condition takes about a millisecond
_MIN_DEGREE = 0.5


def find_typical_example(model: Model, redact: bool) -> Example:
    """Return each input's median or mode, moved into the best-supported rule if none covers it.

    With `redact`, the result reveals no category or rule that has too few examples.
    """
    features = model.manifest.features
    example = get_example_inputs(features)
    distributions = read_distributions(model.manifest)
    for feature_index, feature in enumerate(features):
        value = _get_typical_value(feature, feature_index, distributions)
        if value is not None and not feature.date and _is_visible(feature, value, redact):
            example[feature.name] = value
    if (
        isinstance(model, SearchableRuleModel)
        and len(features) <= _MAX_FITTED_FEATURES
        and not _is_covered(model, example, redact=False)
    ):
        for rule in search_rules(model, RuleQuery(limit=1)).rules:
            fitted_example = example | _fit_to_rule(model, example, rule, redact)
            if _is_covered(model, fitted_example, redact):
                return fitted_example
    return example


def encode_example(model: Model, example: Example) -> Float64Array:
    """Return the row of `example`, as (1, feature_count)."""
    features = model.manifest.features
    return np.array([[feature.encode_input(example[feature.input_name]) for feature in features]])


def _get_typical_value(
    feature: Feature, feature_index: int, distributions: Distributions | None
) -> Scalar | None:
    if feature.impute is not None:  # the exact median or mode, unless missing is a term
        return feature.impute
    if isinstance(feature, CategoricalFeature):
        category_indices = get_category_counts(distributions, feature_index)
        return next((feature.categories[index] for index in category_indices), None)
    distribution = get_number_distribution(distributions, feature_index, feature)
    if distribution is None:
        return None
    median = distribution.compute_quantile(0.5)
    has_integer_range = feature.low % 1 == feature.high % 1 == 0 and feature.high > feature.low + 1
    return round(median) if has_integer_range else median


def _is_visible(feature: Feature, value: Scalar, redact: bool) -> bool:
    if not (redact and isinstance(feature, CategoricalFeature)):
        return True
    return not feature.is_rare(feature.table.find_exact_index(value))


def _is_covered(model: Model, example: Example, redact: bool) -> bool:
    """With `redact`, a withheld rule does not count."""
    row = encode_example(model, example)
    batch = model.classify_rows(row, probabilities=True, novel=True, use_threads=False)
    if not batch.predictions["covered"][0]:
        return False
    rule = model.explain_rows(row, batch, redact, reason_count=0)[0].get("rule")
    return not (rule and rule.get("withheld"))


def _fit_to_rule(model: Model, example: Example, rule: dict[str, Any], redact: bool) -> Example:
    """Return the values that must change for `example` to meet the conditions of `rule`."""
    features = model.manifest.features
    changes: Example = {}
    for curve in model.get_membership_curves(range(len(features)), rule["id"]):
        feature = features[curve.feature_index]
        if feature.date:
            continue
        value, condition = example[feature.name], rule["if"][feature.name]
        if condition is None:
            changes[feature.name] = None
        elif isinstance(feature, CategoricalFeature):
            changes[feature.name] = _fit_category(feature, value, condition, redact)
        elif isinstance(value, int | float) and curve.points:
            changes[feature.name] = _fit_number(value, curve.points)
    return changes


def _fit_category(
    feature: CategoricalFeature, value: Scalar | None, condition: Any, redact: bool
) -> Scalar | None:
    """`condition` is a category, a list of them, or `{"not": [...]}`."""
    is_negated = isinstance(condition, dict)
    listed = condition.get("not", []) if is_negated else condition
    members = set(listed) if isinstance(listed, list) else {listed}
    categories = feature.iter_public_categories() if redact else feature.categories
    if (value in members) != is_negated:
        return value
    return next((category for category in categories if (category in members) != is_negated), value)


def _fit_number(value: float, points: CurvePoints) -> float:
    positions, degrees = np.array(points).T
    if np.interp(value, positions, degrees) >= _MIN_DEGREE * degrees.max():
        return value
    peaks = positions[degrees == degrees.max()]
    return float(peaks[abs(peaks - value).argmin()])
