"""Compiles a policy's conditions to the tables that the kernel reads."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.policy.fields import PolicyField
from ruleengine.policy.kernels.evaluate import BLOCK_SIZE, MIN_EDGE_COUNT, PolicyTables
from ruleengine.policy.schema import FieldCondition, Policy
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array


class EncodedCondition(NamedTuple):
    """A condition on encoded values."""

    low: float = -math.inf
    high: float = math.inf  # exclusive
    included: Sequence[float] | None = None
    excluded: Sequence[float] = ()
    matches_missing: bool = False

    def get_edges(self) -> Float64Array:
        """Return the values at which the result may differ from that for the previous float."""
        listed = np.array([*(self.included or ()), *self.excluded], np.float64)
        return np.concatenate([[self.low, self.high], listed, np.nextafter(listed, math.inf)])

    def match_values(self, values: Float64Array) -> BoolArray:
        """Return which of `values`, none of which is NaN, satisfy the condition."""
        matches = (self.low <= values) & (values < self.high) & ~np.isin(values, self.excluded)
        return matches if self.included is None else matches & np.isin(values, self.included)


def encode_condition(condition: FieldCondition, field: PolicyField) -> EncodedCondition:
    if condition.missing:
        return EncodedCondition(included=(), matches_missing=True)
    included = None if condition.in_ is None else list(map(field.encode_list_value, condition.in_))
    excluded = list(map(field.encode_list_value, condition.not_in or ()))
    return EncodedCondition(*condition.get_interval(), included, excluded)


# By (source, index in that source), the (rule index, condition) pairs on that column.
type ConditionsByColumn = Mapping[tuple[int, int], Sequence[tuple[int, EncodedCondition]]]


def build_tables(
    policy: Policy, conditions_by_column: ConditionsByColumn, unsatisfiable_rules: set[int]
) -> PolicyTables:
    rule_count = len(policy.rules)
    block_offsets = [0]
    columns, missing_masks = [], []
    edge_arrays, mask_arrays = [np.empty(0)], [np.empty(0, np.int64)]
    edge_count = 0
    for first_rule in range(0, rule_count, BLOCK_SIZE):
        block = range(first_rule, min(first_rule + BLOCK_SIZE, rule_count))
        enabled_mask = sum(
            1 << (index - first_rule) for index in block if index not in unsatisfiable_rules
        )
        for column, conditions in conditions_by_column.items():
            pairs = [(index - first_rule, item) for index, item in conditions if index in block]
            if pairs:
                edges, masks = _build_column(pairs, enabled_mask)
                columns.append((*column, edge_count, edge_count + len(edges)))
                edge_count += len(edges)
                edge_arrays.append(edges)
                mask_arrays.append(masks[:-1])
                missing_masks.append(masks[-1])
        block_offsets.append(len(columns))
    return PolicyTables(
        np.array(block_offsets, np.int64),
        np.array(columns, np.int64).reshape(-1, 4),
        np.concatenate(edge_arrays),
        np.concatenate(mask_arrays),
        np.array(missing_masks, np.int64),
        rule_count,
        policy.default is not None,
    )


def _build_column(
    conditions: Sequence[tuple[int, EncodedCondition]], enabled_mask: int
) -> tuple[Float64Array, Int64Array]:
    """Return the edges, and the mask of each interval followed by that of a missing value."""
    edges = np.unique(np.concatenate([[-math.inf], *(item.get_edges() for _, item in conditions)]))
    edges = edges[edges < math.inf]  # also drops NaN
    masks = np.full(len(edges) + 1, enabled_mask, np.uint64)
    for bit_index, condition in conditions:
        matches = np.append(condition.match_values(edges), condition.matches_missing)
        masks[~matches] &= ~np.uint64(1 << bit_index)
    # Merging adjacent intervals with equal masks shortens the search.
    indices = np.flatnonzero(np.append(True, masks[1:-1] != masks[:-2]))
    indices = np.pad(indices, (0, max(MIN_EDGE_COUNT - len(indices), 0)), "edge")
    return edges[indices], masks[np.append(indices, -1)].view(np.int64)
