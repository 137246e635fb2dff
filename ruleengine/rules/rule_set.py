"""The rules that a learner produces from a dataset, before they become a rule base."""

from typing import NamedTuple

import numpy as np

from ruleengine.core.features import Feature
from ruleengine.rules.kernels.layout import build_layout, pack_antecedents
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, FIRST_SUM, compute_consequents
from ruleengine.rules.table import argsort_by_code, check_table_size
from ruleengine.utils.typing import AnyArray, Float64Array, Int32Array, Int64Array

# Each example counts in full toward its single best rule.
WINNER_WEIGHTING = "winner"
# Each example counts toward every rule that it matches, and adds no rule.
FIXED_RULES_WEIGHTING = "fixed-rules"


def get_mean_penalty_divisor(class_count: int) -> int:
    """Return the divisor with which a certainty factor subtracts the mean of the other classes."""
    return max(1, class_count - 1)


class RuleSet(NamedTuple):
    """Rules over a subset of a dataset's columns."""

    column_indices: list[int]
    features: list[Feature]  # one for each of `column_indices`
    packed_antecedents: Int64Array  # (rule_count, word_count)
    rule_stats: Float64Array  # (rule_count, FIRST_SUM + class_count)
    weighting: str

    @property
    def penalty_divisor(self) -> int:
        if self.weighting in (WINNER_WEIGHTING, FIXED_RULES_WEIGHTING):
            return get_mean_penalty_divisor(self.rule_stats.shape[1] - FIRST_SUM)
        return 1  # Chi's weightings use the penalized certainty factor

    def compute_consequents(self) -> tuple[Int32Array, Float64Array]:
        return compute_consequents(self.rule_stats, self.penalty_divisor)

    def apply_class_weights(self, class_weights: Float64Array) -> RuleSet:
        if (class_weights == 1).all():
            return self
        column_factors = np.concatenate([np.ones(FIRST_SUM), class_weights])
        return self._replace(rule_stats=self.rule_stats * column_factors)

    def select_top_rules(self, max_rules: int | None) -> RuleSet:
        """Keep the rules with the largest weight times fraction of their class's examples."""
        if max_rules is None or len(self.packed_antecedents) <= max_rules:
            return self
        consequents, weights = self.compute_consequents()
        example_counts = self.rule_stats[:, EXAMPLE_COUNT]
        scores = weights * example_counts / np.bincount(consequents, example_counts)[consequents]
        top_indices = argsort_by_code(self.packed_antecedents, priorities=scores)[:max_rules]
        return self._replace(
            packed_antecedents=self.packed_antecedents[top_indices],
            rule_stats=self.rule_stats[top_indices],
        )


def make_winner_rule_set(
    features_by_column: dict[int, Feature],
    terms: AnyArray,
    example_counts: AnyArray,
    class_sums: AnyArray,
) -> RuleSet:
    """Return a rule set with `WINNER_WEIGHTING`.

    `terms` is (rule_count, feature_count) and `class_sums` is (rule_count, class_count).
    """
    features = list(features_by_column.values())
    layout = build_layout(features)
    class_count = class_sums.shape[1]
    check_table_size(len(terms), layout.masks.shape[1], class_count)
    rule_stats = np.zeros((len(terms), FIRST_SUM + class_count))
    rule_stats[:, EXAMPLE_COUNT] = example_counts
    rule_stats[:, FIRST_SUM:] = class_sums
    antecedents = pack_antecedents(layout, terms)
    return RuleSet(list(features_by_column), features, antecedents, rule_stats, WINNER_WEIGHTING)
