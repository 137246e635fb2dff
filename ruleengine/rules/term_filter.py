"""Finds the rules whose condition on one feature passes a `FeatureFilter`."""

import numpy as np

from ruleengine.core.features import Feature
from ruleengine.rules.kernels.layout import ANY, build_layout, pack_antecedents
from ruleengine.rules.kernels.membership import compute_firing_strengths
from ruleengine.utils.typing import AnyArray, BoolArray, as_readonly


def match_terms(feature: Feature, terms: AnyArray, value: float | None) -> BoolArray:
    """Return whether each of `terms` is a condition that `value` meets. `None` meets all."""
    is_match = np.bincount(terms, minlength=ANY + 1) > 0  # indexed by term
    is_match[ANY] = False
    if value is not None:
        layout = build_layout([feature])
        used_terms = np.flatnonzero(is_match)
        antecedents = pack_antecedents(layout, used_terms[:, np.newaxis])
        row = as_readonly(np.array([[value]]))
        is_match[used_terms] = compute_firing_strengths(layout, antecedents, row, False)[:, 0] > 0
    return np.asarray(is_match[terms])
