"""Presents a complex fuzzy model as rule text, explanations and membership curves."""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from ruleengine.complex.graph import ComplexRuleSet, RuleGraph, decode_rule_codes, encode_rule_codes
from ruleengine.complex.kernels.membership import (
    FIRST_PHASE,
    FIRST_TERM,
    MISMATCH_COST,
    MISSING,
    NO_PHASE,
    ComplexLayout,
    evaluate_rules,
    find_false_conditions,
    pack_layout_args,
)
from ruleengine.complex.kernels.packing import pack_rule_terms
from ruleengine.complex.kernels.prefix_tree import ENTRY_COUNT, PIN_COLUMN
from ruleengine.complex.layout import get_value_range
from ruleengine.core.changes import PackedCodes
from ruleengine.core.curves import (
    CurvePoints,
    MembershipCurve,
    make_unknown_rule_error,
    sample_curve,
    select_continuous_features,
)
from ruleengine.core.features import Feature
from ruleengine.core.imputation import Imputer
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Explanation
from ruleengine.preprocessing.partitions import make_label_names
from ruleengine.rules.annotation import ExplainedRule, ExplanationAnnotator
from ruleengine.rules.competitors import Candidates
from ruleengine.rules.conditions import ConditionCodec
from ruleengine.rules.kernels.layout import AntecedentLayout, build_layout
from ruleengine.rules.reasons import CompetingRules, create_reason_formatter
from ruleengine.rules.text import RuleFormatter, format_rule
from ruleengine.utils.typing import AnyArray, Float64Array, as_readonly

_MAX_CACHED_TERMS = 1 << 18


class ComplexRuleFormatter:
    """Formats complex rules as text and as JSON objects."""

    def __init__(self, manifest: Manifest, layout: ComplexLayout, *, redact: bool = False) -> None:
        self._manifest = manifest
        self._layout = layout
        self._rule_formatter = RuleFormatter(manifest.features, redact=redact)
        self._phase_names = list(map(make_label_names, layout.axes["phase_count"].tolist()))
        self._condition_cache: dict[tuple[int, int, int], str] = {}

    def format_condition(self, feature_index: int, term: int, phase: int) -> str:
        text = self._condition_cache.get((feature_index, term, phase))
        if text is None:
            text = self._rule_formatter.format_condition(feature_index, term)
            if phase != NO_PHASE:
                text += f" with {self._phase_names[feature_index][phase - FIRST_PHASE]} phase"
            self._condition_cache[feature_index, term, phase] = text
        return text

    def iter_summaries(self, rules: ComplexRuleSet) -> Iterator[dict[str, Any]]:
        """Yield each rule's id, text, weight (1 unless pinned) and support (its class's count)."""
        feature_indices = range(len(self._manifest.features))
        for code, terms, phases, pin, class_index, support in zip(
            encode_rule_codes(self._layout, rules).to_list(),
            rules.terms.tolist(),
            rules.phases.tolist(),
            rules.rule_stats[:, PIN_COLUMN].tolist(),
            rules.counts.argmax(axis=1).tolist() if len(rules.terms) else [],
            rules.counts.max(axis=1, initial=0).tolist(),
            strict=True,
        ):
            conditions = map(self.format_condition, feature_indices, terms, phases, strict=True)
            text = format_rule(list(conditions), self._manifest.classes[class_index])
            weight = round(pin - 1, 12) if pin else 1.0
            yield {"id": code.hex(), "text": text, "weight": weight, "support": support}

    def iter_details(self, rules: ComplexRuleSet) -> Iterator[dict[str, Any]]:
        """Yield each rule's summary with its antecedent, consequent, example count and pin flag."""
        codecs = list(map(ConditionCodec, self._manifest.features))
        summaries = self.iter_summaries(rules)
        for terms, stats, summary in zip(rules.terms, rules.rule_stats, summaries, strict=True):
            antecedent = {
                codec.feature_name: codec.serialize_term(term)
                for codec, term in zip(codecs, terms.tolist(), strict=True)
            }
            counts = np.delete(stats, PIN_COLUMN)
            yield summary | {
                "if": antecedent,
                "then": self._manifest.classes[counts.argmax()],
                "examples": float(counts.sum()),
                "pinned": bool(stats[PIN_COLUMN]),
            }


class ComplexExplainer:
    """Explains a prediction by the rule that contributed most to the predicted class."""

    def __init__(
        self,
        manifest: Manifest,
        layout: ComplexLayout,
        graph: RuleGraph,
        formatter: ComplexRuleFormatter,
        imputer: Imputer,
    ) -> None:
        self._manifest = manifest
        self._graph = graph
        self._formatter = formatter
        self._imputer = imputer
        self._layout_args = pack_layout_args(layout)
        self._annotator = ExplanationAnnotator(manifest.features)
        self._class_weights = manifest.get_class_weights()
        # Maps `redact` to the graph's write count and the rules that were cached at that count.
        self._cache: dict[bool, tuple[int, dict[int, ExplainedRule]]] = {}
        self._competitors: tuple[int, CompetingRules] | None = None  # likewise with the write count
        self._reason_formatter = create_reason_formatter(manifest.features)

    def _get_explained_rules(self, entries: list[int], redact: bool) -> dict[int, ExplainedRule]:
        """Return the cached rules by entry, after adding those of `entries` that are missing."""
        write_count, cached_rules = self._cache.get(redact, (-1, {}))
        term_count = len(cached_rules) * len(self._manifest.features)
        if write_count != self._graph.write_count or term_count > _MAX_CACHED_TERMS:
            cached_rules = {}
            self._cache[redact] = (self._graph.write_count, cached_rules)
        new_entries = list({entry for entry in entries if entry >= 0 and entry not in cached_rules})
        if new_entries:
            rules = self._graph.get_rules_at(np.array(new_entries))
            for entry, summary, terms, phases, class_index in zip(
                new_entries,
                self._formatter.iter_summaries(rules),
                rules.terms.tolist(),
                rules.phases.tolist(),
                rules.counts.argmax(axis=1).tolist(),
                strict=True,
            ):
                rule = ExplainedRule(
                    summary,
                    terms,
                    self._manifest.classes[class_index],
                    summary["support"] / (self._class_weights[class_index] or 1.0),
                    partial(self._format_condition, phases),
                )
                cached_rules[entry] = self._annotator.redact_rule(rule) if redact else rule
        return cached_rules

    def _format_condition(self, phases: list[int], feature_index: int, term: int) -> str:
        return self._formatter.format_condition(feature_index, term, phases[feature_index])

    def explain_rows(
        self, rows: Float64Array, predictions: AnyArray, redact: bool, reason_count: int
    ) -> list[Explanation]:
        tree = self._graph.tree
        entry_array = predictions["entry_index"].astype(np.int64)
        entries = entry_array.tolist()
        rules = self._get_explained_rules(entries, redact)
        observed_rows = rows
        if substitution := self._imputer.compute_substitution(rows):
            rows, observed_rows = substitution.rows, substitution.get_observed_rows()
        rows, terms, phases = map(as_readonly, (rows, tree.terms, tree.phases))
        firings = evaluate_rules(
            self._layout_args, rows, terms, phases, as_readonly(entry_array[:, np.newaxis])
        )
        costs, angles = firings[:, :, 0].tolist()
        explanations: list[Explanation] = []
        for entry, cost, angle in zip(entries, costs, angles, strict=True):
            if entry >= 0:
                firing = {"matching": _compute_firing_strength(cost), "phase": angle}
                explanations.append({"rule": rules[entry].fields | firing})
            else:
                explanations.append({"rule": None})
        is_false = find_false_conditions(self._layout_args, rows, terms, as_readonly(entry_array))
        failures = np.ascontiguousarray(np.argwhere(is_false))
        if reason_count:
            separations = self.get_competitors().compute_separations(
                rows,
                as_readonly(observed_rows),
                pack_rule_terms(self._antecedent_layout.fields, tree.terms, entry_array),
                np.arange(len(rows)),
                predictions,
                failures,
            )
            self._reason_formatter.add_reasons(explanations, *separations, reason_count)
        self._annotator.annotate_explanations(
            explanations, lambda row: rules[entries[row]], failures.tolist(), substitution, redact
        )
        return explanations

    @cached_property
    def _antecedent_layout(self) -> AntecedentLayout:
        return build_layout(self._manifest.features)

    def get_competitors(self) -> CompetingRules:
        """Return the competitors by amplitude. A phase is not a fact about one feature's value."""
        graph, layout = self._graph, self._antecedent_layout
        if self._competitors is None or self._competitors[0] != graph.write_count:
            tree = graph.tree
            entries = np.arange(tree.sizes[ENTRY_COUNT])
            antecedents = pack_rule_terms(layout.fields, tree.terms, entries)
            rules = Candidates(antecedents, tree.supports[entries], tree.class_indices[entries])
            competitors = CompetingRules(layout, rules, graph.class_count, averages_own_class=True)
            self._competitors = graph.write_count, competitors
        return self._competitors[1]


def _compute_firing_strength(cost: float) -> float:
    return max(float(2.0**-cost), sys.float_info.min)


def _compute_amplitude_degrees(
    layout: ComplexLayout, feature_index: int, term: int, values: Float64Array
) -> Float64Array:
    if term == MISSING:
        return np.full(len(values), 2.0**-MISMATCH_COST)
    axis = layout.axes[feature_index]
    amplitudes = np.clip((values - axis["low"]) / axis["span"], 0, 1)
    distances = (amplitudes - layout.centers[axis["center_offset"] + term]) / axis["width"]
    return np.asarray(np.exp(-0.5 * distances**2))


def _decode_rule_id(layout: ComplexLayout, rule_id: str) -> list[tuple[int, int]]:
    """Return the amplitude term and the phase term of each of the rule's conditions."""
    try:
        codes = PackedCodes.from_list([bytes.fromhex(rule_id)])
        terms, phases, _ = decode_rule_codes(layout, codes)
        return list(zip(terms[0].tolist(), phases[0].tolist(), strict=True))
    except ValueError, IndexError:
        raise make_unknown_rule_error() from None


def compute_membership_curves(
    features: Sequence[Feature],
    layout: ComplexLayout,
    formatter: ComplexRuleFormatter,
    feature_indices: Sequence[int],
    rule_id: str | None,
) -> list[MembershipCurve]:
    """Return the curves of amplitude labels. A phase has none, as it depends on other features."""
    selected_features = select_continuous_features(features, feature_indices)

    def sample_points(feature_index: int, term: int) -> CurvePoints:
        if feature_index not in selected_features:
            return []
        feature = selected_features[feature_index]
        breakpoints = [feature.low, feature.low + get_value_range(feature)]
        breakpoints += [label.peak for label in feature.labels]
        compute_degrees = partial(_compute_amplitude_degrees, layout, feature_index, term)
        return sample_curve(compute_degrees, breakpoints)

    if rule_id is None:
        return [
            MembershipCurve(feature_index, label.name, sample_points(feature_index, term))
            for feature_index, feature in selected_features.items()
            for term, label in enumerate(feature.labels, FIRST_TERM)
        ]
    return [
        MembershipCurve(
            feature_index,
            formatter.format_condition(feature_index, term, phase),
            sample_points(feature_index, term),
        )
        for feature_index, (term, phase) in enumerate(_decode_rule_id(layout, rule_id))
    ]
