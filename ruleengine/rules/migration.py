"""Estimates the category counts that formats 1 and 2 lack, from a rule base's entries."""

from collections.abc import Sequence

import numpy as np

from ruleengine.core.changes import Change
from ruleengine.core.features import MIN_PUBLIC_EXAMPLES, CategoricalFeature
from ruleengine.core.manifest import Manifest
from ruleengine.rules.kernels.layout import FIRST_TERM, get_first_group_term, unpack_feature
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT
from ruleengine.rules.table import build_rule_table, is_pinned
from ruleengine.utils.typing import Float64Array


def count_categories(manifest: Manifest, changes: Sequence[Change]) -> dict[int, Float64Array]:
    """Return the example count of each category, by feature index.

    A rule's examples are divided evenly among the categories that it lists.
    """
    table = build_rule_table(manifest, changes)
    # The categories that a pinned rule names are public.
    example_counts = np.where(
        is_pinned(table.rule_stats), MIN_PUBLIC_EXAMPLES, table.rule_stats[:, EXAMPLE_COUNT]
    )
    counts_by_feature = {}
    for feature_index, feature in enumerate(manifest.features):
        if not isinstance(feature, CategoricalFeature):
            continue
        first_group_term = get_first_group_term(feature)
        terms = unpack_feature(table.layout, table.packed_antecedents, feature_index)
        term_counts = np.bincount(terms, example_counts, first_group_term + len(feature.groups))
        category_counts = term_counts[FIRST_TERM:][: len(feature.categories)].astype(np.float64)
        for group, count in zip(feature.groups, term_counts[first_group_term:], strict=True):
            if group.negated:  # its categories were too frequent to be pooled
                category_counts[list(group.indices)] += MIN_PUBLIC_EXAMPLES
            elif group.indices:
                category_counts[list(group.indices)] += count / len(group.indices)
        counts_by_feature[feature_index] = category_counts
    return counts_by_feature
