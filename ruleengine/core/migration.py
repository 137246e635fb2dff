"""Migrates a manifest of format 1 or 2 to the current format. Entries are unchanged.

Those formats recorded no medians and no category counts, so both are estimated.
"""

from collections.abc import Callable, Sequence
from pkgutil import resolve_name

import numpy as np

from ruleengine.core.changes import Change
from ruleengine.core.features import CategoricalFeature, ContinuousFeature, Feature
from ruleengine.core.manifest import FORMAT_VERSION, Manifest
from ruleengine.core.registry import KINDS
from ruleengine.utils.typing import Float64Array

# Returns the example count of each category, keyed by feature index.
type CategoryCounter = Callable[[Manifest, Sequence[Change]], dict[int, Float64Array]]


def migrate_manifest(manifest: Manifest, changes: Sequence[Change]) -> Manifest:
    """Return `manifest` in the current format, given the `changes` that hold its entries."""
    counts_by_feature: dict[int, Float64Array] = {}
    counter_name = KINDS[manifest.kind].category_counter
    has_categories = any(isinstance(feature, CategoricalFeature) for feature in manifest.features)
    if counter_name and has_categories:
        count_categories: CategoryCounter = resolve_name(counter_name)
        counts_by_feature = count_categories(manifest, changes)
    parameters = manifest.settings.get("parameters")
    if parameters and isinstance(parameters, dict):
        categorical_columns = parameters.get("categorical")
        categorical_names = {
            manifest.input_names[column] if isinstance(column, int) else column
            for column in (categorical_columns if isinstance(categorical_columns, list) else [])
        }
        features = [
            _migrate_trained_feature(
                feature, counts_by_feature.get(index), feature.name in categorical_names
            )
            for index, feature in enumerate(manifest.features)
        ]
    else:
        features = [
            _migrate_declared_feature(feature, counts_by_feature.get(index))
            for index, feature in enumerate(manifest.features)
        ]
    return manifest.copy_with(format=FORMAT_VERSION, features=tuple(features))


def _migrate_trained_feature(
    feature: Feature, counts: Float64Array | None, is_forced_categorical: bool
) -> Feature:
    """Migrate a feature that was inferred from training data."""
    if isinstance(feature, ContinuousFeature):
        typical_value = feature.moments[0] if feature.moments else feature.example_value
        return feature if feature.missing else feature.copy_with(impute=typical_value)
    counts = np.zeros(len(feature.categories)) if counts is None else counts
    count_by_index = dict(enumerate(map(int, counts)))
    return feature.with_counts(count_by_index).copy_with(
        impute=None if feature.missing else feature.categories[int(counts.argmax())],
        ordinal=feature.is_numeric and len(feature.categories) == 2 and not is_forced_categorical,
    )


def _migrate_declared_feature(feature: Feature, counts: Float64Array | None) -> Feature:
    """Migrate a declared feature. A category in no learned rule was declared, so it is not rare."""
    if isinstance(feature, ContinuousFeature) or counts is None:
        return feature
    return feature.with_counts({int(index): int(counts[index]) for index in counts.nonzero()[0]})
