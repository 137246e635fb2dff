"""Adds failed and assumed conditions to a winning rule's explanation, and redacts it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ruleengine.core.features import (
    MIN_PUBLIC_EXAMPLES,
    CategoricalFeature,
    Feature,
    count_terms,
)
from ruleengine.core.imputation import Substitution
from ruleengine.core.model import Explanation
from ruleengine.core.reasons import Reason, format_missing_condition
from ruleengine.core.scalars import Scalar
from ruleengine.rules.kernels.layout import ANY, FIRST_TERM, get_first_group_term
from ruleengine.rules.text import RuleFormatter, format_rule


class ExplainedRule(NamedTuple):
    fields: Explanation  # the keys of an explanation that do not depend on the example
    terms: list[int]
    consequent: Scalar
    example_count: float  # 0 for a pinned rule
    format_condition: Callable[[int, int], str]  # takes a feature index and a term
    uses_imputed_values: bool = True  # false if imputed values satisfy none of its conditions

    @property
    def is_withheld(self) -> bool:
        return 0 < self.example_count < MIN_PUBLIC_EXAMPLES


class ExplanationAnnotator:
    """Adds the failed and assumed conditions of each example to its explanation.

    With `redact`, it omits values that fewer than `MIN_PUBLIC_EXAMPLES` examples support.
    """

    def __init__(self, features: Sequence[Feature]) -> None:
        self._features = features
        self.redacted_formatter = RuleFormatter(features, redact=True)
        self._features_with_rare = {
            feature_index: feature
            for feature_index, feature in enumerate(features)
            if isinstance(feature, CategoricalFeature) and feature.rare_counts
        }
        self._continuous_indices = defaultdict[str, list[int]](list)  # a date input has several
        for feature_index, feature in enumerate(features):
            if not isinstance(feature, CategoricalFeature):
                self._continuous_indices[feature.input_name].append(feature_index)
        self._withheld_conditions: dict[tuple[int, int], str] = {}

    def has_rare_category(self, terms: Sequence[int]) -> bool:
        for feature_index, feature in self._features_with_rare.items():
            term = terms[feature_index]
            group_index = term - get_first_group_term(feature)
            group = feature.groups[group_index] if group_index >= 0 else None
            if any(map(feature.is_rare, group.indices if group else [term - FIRST_TERM])):
                return True
        return False

    def redact_rule(self, rule: ExplainedRule) -> ExplainedRule:
        """Return `rule` with the redacted fields for an example that meets all its conditions."""
        if not rule.is_withheld and not (rule.example_count and self._features_with_rare):
            return rule
        conditions = [
            self._format_condition(rule, feature_index, is_met=True, redact=True)
            for feature_index, term in enumerate(rule.terms)
            if term != ANY
        ]
        fields = rule.fields | {"text": format_rule(conditions, rule.consequent)}
        if rule.is_withheld:
            fields |= {"id": None, "withheld": True}  # the id encodes the labels
        return rule._replace(fields=fields)

    def annotate_explanations(
        self,
        explanations: list[Explanation],
        get_rule: Callable[[int], ExplainedRule],
        failures: Iterable[Sequence[int]],
        substitution: Substitution | None,
        redact: bool,
    ) -> None:
        """Complete `explanations` in place.

        `get_rule` takes a row index. `failures` has a (row index, feature index) pair for each
        failed condition.
        """
        failed_by_row = _group_by_row(failures)
        substituted_by_row = {}
        if substitution:
            substituted_by_row = _group_by_row(np.argwhere(substitution.mask).tolist())
        for row_index in failed_by_row.keys() | substituted_by_row.keys():
            if (fields := explanations[row_index]["rule"]) is None:
                continue
            rule = get_rule(row_index)
            failed_indices = failed_by_row.get(row_index, [])
            substituted_indices = [
                index for index in substituted_by_row.get(row_index, ()) if rule.terms[index] != ANY
            ]
            self._update_rule_fields(fields, rule, failed_indices, substituted_indices, redact)
            if substitution:
                row = substitution.original_rows[row_index]
                unknown_names = [
                    self._features[index].name
                    for index in substituted_indices
                    if np.isnan(row[index])
                ]
                if unknown_names:
                    fields["unknown"] = unknown_names
        if not redact:
            return
        for row_index, explanation in enumerate(explanations):
            fields = explanation["rule"]
            if fields and "withheld" in fields:
                # The exact degrees of a few examples would reveal the rule's position.
                for key in fields.keys() & {"matching", "phase"}:
                    fields[key] = round_to_one_digit(fields[key])
                if reasons := explanation.get("reasons"):
                    failed_indices = failed_by_row.get(row_index, [])
                    self._redact_reasons(reasons, get_rule(row_index).terms, failed_indices)

    def _redact_reasons(
        self, reasons: list[Reason], terms: list[int], failed_indices: list[int]
    ) -> None:
        """Remove the numbers of a withheld rule. Other texts state only what the caller sent."""
        for reason in reasons:
            reason["contribution"] = round_to_one_digit(reason["contribution"])
            index = self._find_redactable_index(reason)
            if index is not None and terms[index] != ANY and index not in failed_indices:
                reason["text"] = self.format_without_numbers(index, terms[index])

    def _find_redactable_index(self, reason: Reason) -> int | None:
        """Return the index of the reason's feature, if its text may have a rule's numbers."""
        (input_name,), text = reason["features"], reason["text"]
        for index in self._continuous_indices.get(input_name, ()):
            name = self._features[index].name
            if text.startswith(f"{name} is ") and text != format_missing_condition(name):
                return index
        return None

    def _update_rule_fields(
        self,
        fields: Explanation,
        rule: ExplainedRule,
        failed_indices: list[int],
        substituted_indices: list[int],
        redact: bool,
    ) -> None:
        assumed_indices = [
            index
            for index in substituted_indices
            if rule.uses_imputed_values and index not in failed_indices
        ]
        for key, feature_indices in (("failed", failed_indices), ("assumed", assumed_indices)):
            if feature_indices:
                fields[key] = [
                    self._format_condition(rule, index, is_met=False, redact=redact)
                    for index in feature_indices
                ]
        if assumed_indices or (failed_indices and redact):
            failed_set = set(failed_indices)
            assumed_set = set(assumed_indices)
            conditions = [
                self._format_condition(rule, index, is_met=index not in failed_set, redact=redact)
                for index, term in enumerate(rule.terms)
                if term != ANY and index not in assumed_set
            ]
            fields["text"] = format_rule(conditions, rule.consequent)

    def _format_condition(
        self, rule: ExplainedRule, feature_index: int, is_met: bool, redact: bool
    ) -> str:
        term = rule.terms[feature_index]
        text = None
        if redact and rule.example_count:
            text = self.redact_condition(feature_index, term, is_met, rule.is_withheld)
        return text or rule.format_condition(feature_index, term)

    def redact_condition(
        self, feature_index: int, term: int, is_met: bool, is_withheld: bool
    ) -> str | None:
        """Return a learned rule's redacted condition, or `None` if its usual text is public."""
        feature = self._features[feature_index]
        if is_withheld and not is_met:
            return f"{feature.name} is withheld"
        if isinstance(feature, CategoricalFeature):
            is_request_value = is_met and term < FIRST_TERM + len(feature.categories)
            if not is_request_value:
                return self.redacted_formatter.format_condition(feature_index, term)
        elif is_withheld and term >= FIRST_TERM:
            return self.format_without_numbers(feature_index, term)
        return None

    def format_without_numbers(self, feature_index: int, term: int) -> str:
        if (text := self._withheld_conditions.get((feature_index, term))) is None:
            feature = self._features[feature_index]
            assert not isinstance(feature, CategoricalFeature)
            label_index = term - FIRST_TERM
            name = feature.labels[label_index].name if label_index < count_terms(feature) else ""
            if not name or any(map(str.isdigit, name)):
                name = "like the value sent"
            text = f"{feature.name} is {name}"
            self._withheld_conditions[feature_index, term] = text
        return text


def _group_by_row(pairs: Iterable[Sequence[int]]) -> dict[int, list[int]]:
    indices_by_row = defaultdict(list)
    for row_index, feature_index in pairs:
        indices_by_row[row_index].append(feature_index)
    return indices_by_row


@lru_cache(maxsize=1024)
def round_to_one_digit(value: float) -> float:
    return float(f"{value:.1g}")
