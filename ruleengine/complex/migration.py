"""Derives the category counts that format 2 lacks from a complex model's entries."""

from collections.abc import Sequence

import numpy as np

from ruleengine.complex.graph import decode_changes
from ruleengine.complex.kernels.membership import FIRST_TERM
from ruleengine.complex.layout import ComplexSettings, build_complex_layout
from ruleengine.core.changes import Change
from ruleengine.core.features import CategoricalFeature
from ruleengine.core.manifest import Manifest
from ruleengine.utils.typing import Float64Array


def count_categories(manifest: Manifest, changes: Sequence[Change]) -> dict[int, Float64Array]:
    """Return the number of examples of each category, keyed by feature index."""
    layout = build_complex_layout(manifest.features, ComplexSettings.from_manifest(manifest))
    rules = decode_changes(layout, len(manifest.classes), changes)
    inverse_weights = [1 / weight if weight else 0.0 for weight in manifest.get_class_weights()]
    example_counts = rules.counts @ np.array(inverse_weights)
    category_counts = {}
    for feature_index, feature in enumerate(manifest.features):
        if isinstance(feature, CategoricalFeature):
            term_count = FIRST_TERM + len(feature.categories)
            terms = rules.terms[:, feature_index].astype(np.int64)
            term_totals = np.bincount(terms, example_counts, term_count)
            category_counts[feature_index] = term_totals[FIRST_TERM:].astype(np.float64)
    return category_counts
