"""Decodes the rules of a rule base, and explains its predictions by the winning rule."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ruleengine.core.changes import PackedCodes
from ruleengine.core.features import MIN_PUBLIC_EXAMPLES
from ruleengine.core.imputation import Imputer
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Explanation
from ruleengine.core.scalars import Scalar
from ruleengine.rules.annotation import ExplainedRule, ExplanationAnnotator
from ruleengine.rules.kernels.explain import extract_rule_details, match_rules, pack_explain_args
from ruleengine.rules.kernels.explanation_tokens import DISPLAY_DIGITS
from ruleengine.rules.kernels.layout import AntecedentLayout
from ruleengine.rules.reasons import CompetingRules, create_reason_formatter
from ruleengine.rules.table import decode_flags
from ruleengine.rules.text import RuleFormatter
from ruleengine.utils.typing import (
    AnyArray,
    BoolArray,
    Float64Array,
    Int32Array,
    Int64Array,
    as_readonly,
)

_TERM_BATCH_SIZE = 1 << 18  # bounds the terms that are decoded at once, and those that are cached


class RuleArrays(NamedTuple):
    """Rules in the format of an index."""

    rules: Int64Array  # (rule_count, word_count + 2), as in `SearchTree.rules`
    rule_stats: Float64Array  # (rule_count, FIRST_SUM + class_count)
    consequents: Int32Array  # (rule_count,)


class RuleSource(NamedTuple):
    """Where an explanation finds the winning rule of each row, and its competitors."""

    rule_arrays: RuleArrays
    rule_indices: Int64Array  # (row_count,): indices into `rule_arrays`
    competitors: CompetingRules | None  # `None` if no reasons are requested

    def select_rows(self, rows: slice | BoolArray) -> RuleSource:
        return self._replace(rule_indices=self.rule_indices[rows])


class DecodedRule(NamedTuple):
    id: str  # the code in hexadecimal
    terms: list[int]
    consequent: Scalar
    weight: float
    support: float  # the sum of the matching degrees of its examples
    example_count: float
    is_edited: bool
    is_withheld: bool  # the rule is pinned, but its conditions are private

    @property
    def is_pinned(self) -> bool:
        return self.example_count == 0


class RuleExplainer:
    """Decodes the rules of a rule base and explains its predictions."""

    def __init__(self, manifest: Manifest, layout: AntecedentLayout, imputer: Imputer) -> None:
        self.manifest = manifest
        self.reason_formatter = create_reason_formatter(manifest.features)
        self.formatter = RuleFormatter(manifest.features)
        self.kernel_args = pack_explain_args(layout, manifest.settings.get("t_norm") == "minimum")
        self.layout = layout
        self.imputer = imputer
        self.annotator = ExplanationAnnotator(manifest.features)
        self.clear_cache()

    def clear_cache(self) -> None:
        """Discard the cached rules. Call it whenever an entry changes."""
        self._rule_cache: list[dict[int, ExplainedRule]] = [{}, {}]  # indexed by `redact`

    def decode_rules(
        self, rule_arrays: RuleArrays, rule_indices: Int64Array
    ) -> Iterator[DecodedRule]:
        batch_size = max(1, _TERM_BATCH_SIZE // len(self.manifest.features))
        for start in range(0, len(rule_indices), batch_size):
            batch_indices = rule_indices[start : start + batch_size].astype(np.int64)
            code_bytes, offsets, term_rows, details = extract_rule_details(
                self.kernel_args, *rule_arrays, batch_indices
            )
            codes = PackedCodes(code_bytes, offsets).to_list()
            for code, terms, (class_index, weight, support, example_count, log2_scale) in zip(
                codes, term_rows.tolist(), details.tolist(), strict=True
            ):
                is_edited, is_withheld = decode_flags(0.0 if example_count else log2_scale)
                yield DecodedRule(
                    code.hex(),
                    terms,
                    self.manifest.classes[int(class_index)],
                    weight and round_for_display(weight),
                    round_for_display(support) if example_count else 0.0,
                    example_count,
                    is_edited,
                    is_withheld,
                )

    def is_private(self, rule: DecodedRule) -> bool:
        """Return whether any part of `rule` is redacted for a caller without a token."""
        if rule.is_pinned:
            return rule.is_withheld
        if rule.example_count < MIN_PUBLIC_EXAMPLES:
            return True
        return self.annotator.has_rare_category(rule.terms)

    def get_formatter(self, redact: bool) -> RuleFormatter:
        return self.annotator.redacted_formatter if redact else self.formatter

    def _get_explained_rules(
        self, entries: list[int], rule_arrays: RuleArrays, rule_indices: Int64Array, redact: bool
    ) -> dict[int, ExplainedRule]:
        """Return the cache of rules by entry index, after adding any of `entries` that it lacks."""
        cache = self._rule_cache[redact]
        if len(cache) * len(self.manifest.features) > _TERM_BATCH_SIZE:
            cache = self._rule_cache[redact] = {}
        row_by_entry = {
            entry: row_index
            for row_index, entry in enumerate(entries)
            if entry >= 0 and entry not in cache
        }
        if not row_by_entry:
            return cache
        rules = self.decode_rules(rule_arrays, rule_indices.take(list(row_by_entry.values())))
        for entry, rule in zip(row_by_entry, rules, strict=True):
            fields = {
                "id": rule.id,
                "text": self.formatter.format_rule(rule.terms, rule.consequent),
                "weight": rule.weight,
                "matching": 0.0,
                "support": rule.support,
            }
            explained_rule = ExplainedRule(
                fields,
                rule.terms,
                rule.consequent,
                1.0 if rule.is_withheld else rule.example_count,
                self.formatter.format_condition,
                uses_imputed_values=not rule.is_edited,
            )
            cache[entry] = self.annotator.redact_rule(explained_rule) if redact else explained_rule
        return cache

    def explain_rows(
        self,
        rows: Float64Array,
        predictions: AnyArray,
        source: RuleSource,
        redact: bool,
        reason_count: int,
    ) -> list[Explanation]:
        rule_arrays, rule_indices, competitors = source
        entries = predictions["entry_index"].tolist()
        rules = self._get_explained_rules(entries, rule_arrays, rule_indices, redact)
        rows = observed_rows = as_readonly(rows)
        if substitution := self.imputer.compute_substitution(rows):
            is_edited = [entry >= 0 and not rules[entry].uses_imputed_values for entry in entries]
            observed_rows = as_readonly(substitution.get_observed_rows())
            rows = as_readonly(np.where(np.c_[is_edited], observed_rows, substitution.rows))
        firing_strengths, failures = match_rules(
            self.kernel_args, rule_arrays.rules, rule_indices, predictions, rows
        )
        explanations: list[Explanation] = [
            {"rule": rules[entry].fields | {"matching": strength and round_for_display(strength)}}
            if entry >= 0
            else {"rule": None}
            for entry, strength in zip(entries, firing_strengths.tolist(), strict=True)
        ]
        if competitors:
            separations = competitors.compute_separations(
                rows, observed_rows, rule_arrays.rules, rule_indices, predictions, failures
            )
            self.reason_formatter.add_reasons(explanations, *separations, reason_count)
        self.annotator.annotate_explanations(
            explanations,
            lambda row_index: rules[entries[row_index]],
            failures.tolist(),
            substitution,
            redact,
        )
        return explanations


def round_for_display(value: float) -> float:
    """Round to `DISPLAY_DIGITS`. An underflow gives the smallest normal float, not 0."""
    return max(float(f"{value:.{DISPLAY_DIGITS}g}"), sys.float_info.min)
