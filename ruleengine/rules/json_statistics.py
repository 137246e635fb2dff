"""The `statistics` key of a JSON rule base: the learned state beyond the rule weights."""

import hashlib
import json
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any

import numpy as np
from pydantic import Field, JsonValue

from ruleengine.core.features import FrozenModel
from ruleengine.core.scalars import FiniteFloat
from ruleengine.rules.conditions import ConditionSpec
from ruleengine.rules.kernels.statistics import FIRST_SUM
from ruleengine.rules.table import check_rule_stats
from ruleengine.utils.typing import Float64Array

type NonNegative = Annotated[FiniteFloat, Field(ge=0)]
type EntrySpec = Annotated[list[FiniteFloat], Field(min_length=FIRST_SUM)]


class InactiveRuleSpec(FrozenModel):
    """A learned antecedent of weight 0, which later examples may activate."""

    conditions: dict[str, ConditionSpec] = Field(alias="if")
    entry: EntrySpec


class StatisticsSpec(FrozenModel):
    checksum: str
    drift: NonNegative = 0.0
    learning: dict[str, JsonValue] = {}
    entries: list[EntrySpec]  # one for each of the document's rules
    inactive: list[InactiveRuleSpec] = []

    def to_rule_stats(self, class_count: int) -> Float64Array:
        """Return the rows of the rule table: those of `entries`, then those of `inactive`."""
        entries = [*self.entries, *(rule.entry for rule in self.inactive)]
        rule_stats = np.zeros((len(entries), FIRST_SUM + class_count))
        for entry_index, entry in enumerate(entries):
            if len(entry) > rule_stats.shape[1]:
                raise ValueError(
                    f"statistics: entry {entry_index} has more sums than the {class_count} classes"
                )
            rule_stats[entry_index, : len(entry)] = entry
        if entries:
            check_rule_stats(rule_stats, rule_stats.shape[1])
        return rule_stats


def serialize_entry(stats: Float64Array) -> list[float]:
    """Return one row of the rule table without its trailing zero sums."""
    return [*stats[:FIRST_SUM].tolist(), *np.trim_zeros(stats[FIRST_SUM:], "b").tolist()]


class RuleBaseChecksum:
    """Detects an edit to `classes`, `features` or `rules`, but not a reformatting of the JSON."""

    def __init__(self, classes: Sequence[Any], features: Sequence[Any]) -> None:
        self._digest = hashlib.sha256()
        for value in chain([classes], features):
            self.add_value(value)

    def add_value(self, value: object) -> None:
        # Tools such as jq write 1.0 as 1 and -0.0 as 0, and may sort the keys.
        normalized = json.loads(json.dumps(value), parse_int=_to_float, parse_float=_to_float)
        self._digest.update(json.dumps(normalized, sort_keys=True).encode())

    def to_hex(self) -> str:
        return self._digest.hexdigest()


def _to_float(literal: str) -> float:
    return float(literal) + 0.0
