"""Estimates the category counts that format 2 lacks from a Hamming model's entries."""

from collections.abc import Sequence

import numpy as np

from ruleengine.core.changes import Change
from ruleengine.core.features import CategoricalFeature
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import make_scalar_key
from ruleengine.hamming.binarizer import merge_changes, unpack_keys
from ruleengine.hamming.settings import HammingSettings
from ruleengine.utils.typing import Float64Array


def count_categories(manifest: Manifest, changes: Sequence[Change]) -> dict[int, Float64Array]:
    """Return the estimated number of examples of each category, keyed by feature index.

    Only a category with its own bit can be counted. Any other has half of the examples if its
    feature has at most two categories, and otherwise none.
    """
    settings = HammingSettings.from_manifest(manifest)
    keys, class_counts = merge_changes(list(changes), settings.bit_count, len(manifest.classes))
    example_counts = class_counts.sum(axis=1)
    match_counts = {}
    if not settings.tallies:
        bits, _ = unpack_keys(keys, settings.bit_count)
        for condition, column in zip(settings.conditions, bits.T, strict=True):
            if condition.equals is not None:
                category_key = make_scalar_key(condition.equals)
                match_counts[condition.feature, category_key] = example_counts @ column
    category_counts = {}
    for feature_index, feature in enumerate(manifest.features):
        if isinstance(feature, CategoricalFeature):
            default = example_counts.sum() / 2 if len(feature.categories) <= 2 else 0.0
            category_counts[feature_index] = np.array(
                [match_counts.get((feature.name, key), default) for key in feature.encoded_values]
            )
    return category_counts
