"""Retrains the rules of a `ranges` design over its existing labels after concept drift."""

from collections.abc import Sequence

import numpy as np

from ruleengine.chi.distillation import PruningObjective, SurrogateTree
from ruleengine.core.features import ContinuousFeature, Feature, LabelRange, count_terms
from ruleengine.core.model import LabeledBatch
from ruleengine.metrics.scores import is_imbalanced
from ruleengine.model_selection.split import shuffle_dataset
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.rules.conditions import Condition, register_groups
from ruleengine.rules.kernels.layout import (
    ANY,
    build_layout,
    get_first_group_term,
    pack_antecedents,
    unpack_antecedents,
)
from ruleengine.rules.model import RuleBase
from ruleengine.rules.rule_set import RuleSet
from ruleengine.rules.settings import RuleSettings
from ruleengine.rules.training.builder import RuleBaseBuilder
from ruleengine.utils.typing import Float64Array, Int64Array

_LOSS_TOLERANCE = 0.01


def regrow_rules(examples: LabeledBatch) -> RuleBase:
    """Return a rule base whose features only add groups to those of `examples.manifest`."""
    manifest, rows, class_indices, weights = examples
    settings = RuleSettings.model_validate(manifest.settings)
    class_weights = np.array(manifest.get_class_weights())
    class_count = len(class_weights)
    discretized = map(_discretize_feature, manifest.features, rows.T, strict=True)
    features, columns = zip(*discretized, strict=True)
    dataset = Dataset(
        np.column_stack(columns),
        class_indices,
        weights,
        counts=np.ones(len(class_indices)),
        row_indices=np.arange(len(class_indices)),
    )
    is_ranking = is_imbalanced(dataset.compute_class_totals(class_count) * class_weights)
    objective = PruningObjective(class_weights, is_ranking, settings.max_rules)
    tree = SurrogateTree(features, shuffle_dataset(dataset), class_count, has_soft_labels=False)
    rule_set = _restore_labels(tree.extract_rules(_LOSS_TOLERANCE, objective), manifest.features)
    builder = RuleBaseBuilder(manifest, settings, class_weights, settings.max_rules)
    return builder.build_from_dataset(rule_set, dataset)


def _discretize_feature(feature: Feature, values: Float64Array) -> tuple[Feature, Float64Array]:
    """Replace each numeric value by its best label's index, so that splits fall between labels."""
    if not isinstance(feature, ContinuousFeature):
        return feature.copy_with(groups=()), values
    peaks = [label.peak for label in feature.labels]
    label_indices = np.interp(values, peaks, range(len(peaks))).round()
    index_feature = ContinuousFeature.from_feature(feature, 0.0, len(peaks) - 1.0)
    return index_feature, np.where(np.isnan(values), np.nan, label_indices)


def _restore_labels(rule_set: RuleSet, original_features: Sequence[Feature]) -> RuleSet:
    """Convert rules over the discretized features to rules over `original_features`."""
    features = list(original_features)
    tree_terms = unpack_antecedents(build_layout(rule_set.features), rule_set.packed_antecedents)
    terms: Int64Array = np.full((len(tree_terms), len(features)), ANY)
    for index, feature, column in zip(
        rule_set.column_indices, rule_set.features, tree_terms.T, strict=True
    ):
        label_count = count_terms(features[index])
        conditions = [_restore_condition(feature, term, label_count) for term in column.tolist()]
        features[index], terms[:, index] = register_groups(features[index], conditions)
    return rule_set._replace(
        column_indices=list(range(len(features))),
        features=features,
        packed_antecedents=pack_antecedents(build_layout(features), terms),
    )


def _restore_condition(feature: Feature, term: int, label_count: int) -> Condition:
    group_index = term - get_first_group_term(feature)
    # The tree refers to numeric labels only through groups, so other terms need no conversion.
    if group_index < 0:
        return term
    if not isinstance(feature, ContinuousFeature):
        return feature.groups[group_index]
    # The peaks are original label indices, and a range ends halfway to the next peak.
    peaks = np.array([label.peak for label in feature.labels])
    midpoints = ((peaks[:-1] + peaks[1:]) // 2).astype(int).tolist()
    boundaries = [-1, *midpoints, label_count - 1]
    first, last, allows_missing = feature.groups[group_index]
    return LabelRange(boundaries[first] + 1, boundaries[last + 1], allows_missing)
