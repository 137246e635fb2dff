"""The protocol of a model that can search for counterfactuals, and the arrays that it searches.

A domain lists the candidate values of one mutable feature. A numeric domain is ascending, and also
contains each multiple of a step between two adjacent candidates.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array

MAX_CHANGES = 3

DOMAIN_DTYPE = np.dtype(
    [
        ("feature_index", np.int64),
        ("is_numeric", np.bool_),
        ("start", np.int64),  # the domain's range in `SearchSpace.candidates`
        ("end", np.int64),
        ("condition_start", np.int64),  # its range in `DecisionRules.condition_rules`
        ("condition_end", np.int64),
        ("match_start", np.int64),  # in `SearchSpace.matches`
        ("scale", np.float64),  # the distance of a change by 1; 0 for categories
        ("typical_value", np.float64),  # a missing number is replaced by the nearest value to it
    ],
    align=True,
)
CANDIDATE_DTYPE = np.dtype(
    [
        ("value", np.float64),  # as a row encodes it
        ("position", np.float64),  # the category's index, or an interpolated index of a peak
        ("step", np.float64),  # a power of 10, for the values up to the next candidate
        ("is_rare", np.bool_),
    ],
    align=True,
)
RULE_DTYPE = np.dtype(
    [
        ("decision_index", np.int64),
        ("threshold_start", np.int64),  # the rule's range in `DecisionRules.thresholds`
        ("threshold_end", np.int64),
    ],
    align=True,
)
# Requires the log-odds of a class against all others to lie between `low` and `high`.
THRESHOLD_DTYPE = np.dtype(
    [("class_index", np.int64), ("low", np.float64), ("high", np.float64)], align=True
)


class DecisionRules(NamedTuple):
    """A policy in terms of log-odds. Without one, each class is a decision of its own."""

    rules: AnyArray  # (rule_count,) of RULE_DTYPE; the first that matches decides
    thresholds: AnyArray  # of THRESHOLD_DTYPE
    # (condition_count,): the rule of each condition on a field. The domains' conditions come first.
    condition_rules: Int64Array
    class_decisions: Int64Array  # (class_count,): the decision if no rule matches


class SearchSpace(NamedTuple):
    domains: AnyArray  # (domain_count,) of DOMAIN_DTYPE, in the order in which they are tried
    candidates: AnyArray  # of CANDIDATE_DTYPE
    # For each domain, (condition_count, candidate_count): the candidate meets the condition.
    matches: BoolArray
    decision_rules: DecisionRules


class SearchBuffers(NamedTuple):
    """The input and the output of a search, which the caller reuses."""

    row: Float64Array  # (1, feature_count)
    is_met: BoolArray  # (condition_count,): the example meets the condition
    domain_indices: Int64Array  # (MAX_CHANGES,): the domain of each change
    values: Float64Array  # (MAX_CHANGES,): the encoded value of each change


# Takes the example's decision index, and whether to skip rare categories. Returns the number of
# changes, which is 0 if it found none, and whether it ended within its work limit.
type SearchFunction = Callable[[int, bool], tuple[int, bool]]


@runtime_checkable
class CounterfactualModel(Protocol):
    def bind_counterfactual_search(
        self, space: SearchSpace, buffers: SearchBuffers
    ) -> SearchFunction:
        """Return a function that finds the smallest change of `buffers.row` to another decision.

        Smallest means the fewest features, and then the least sum of distances. The function is not
        thread-safe, and is valid for as long as a result of `Model.bind_buffers` is.
        """
