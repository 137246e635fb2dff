"""Translates a policy and a manifest into the arrays that a model searches."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from ruleengine.core.counterfactuals import (
    CANDIDATE_DTYPE,
    DOMAIN_DTYPE,
    RULE_DTYPE,
    THRESHOLD_DTYPE,
    DecisionRules,
    SearchSpace,
)
from ruleengine.core.features import ContinuousFeature, Feature, count_terms
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import format_scalar
from ruleengine.counterfactuals.conditions import FieldConditions, encode_field_conditions
from ruleengine.counterfactuals.domains import MAX_MATCHES, Domain
from ruleengine.policy.evaluator import PolicyEvaluator
from ruleengine.policy.fields import find_class_indices

# Features beyond these totals are immutable. The work limit would not reach them either.
MAX_DOMAINS = 1_000
MAX_CANDIDATES = 100_000

_MAX_LOG_ODDS = 1e6  # stands for the probabilities 0 and 1


class SpaceBuilder:
    """Valid for as long as its `evaluator`. It rebuilds only the domains of changed features."""

    def __init__(self, evaluator: PolicyEvaluator, manifest: Manifest) -> None:
        self._policy = policy = evaluator.policy
        self._fields = encode_field_conditions(evaluator, manifest)
        self._domain_cache: dict[int, Domain] = {}
        # A rule may name its decision after a class, which is then the same decision.
        index_by_name: dict[Hashable, int] = {}
        self.decision_indices = [
            index_by_name.setdefault(
                None if decision is None else format_scalar(decision), len(index_by_name)
            )
            for decision, _ in evaluator.decisions
        ]
        class_count = len(manifest.classes)
        defaults = self.decision_indices[-class_count if policy.default is None else -1 :]
        self._class_decisions = np.resize(np.array(defaults, np.int64), class_count)
        self._compile_rules(manifest)

    def _compile_rules(self, manifest: Manifest) -> None:
        class_indices = find_class_indices(self._policy, manifest.classes)
        rules = []
        thresholds: list[tuple[int, float, float]] = []
        for rule_index, rule in enumerate(self._policy.rules):
            start = len(thresholds)
            for name, condition in rule.probability.items():
                low, high = condition.get_interval()
                if (class_index := class_indices[name]) is not None:
                    thresholds.append((class_index, _to_log_odds(low), _to_log_odds(high)))
                elif not low <= 0 < high:  # the probability of an unknown class is 0
                    thresholds.append((0, _MAX_LOG_ODDS, _MAX_LOG_ODDS))
            rules.append((self.decision_indices[rule_index], start, len(thresholds)))
        self._rules = np.array(rules, RULE_DTYPE)
        self._thresholds = np.array(thresholds, THRESHOLD_DTYPE)

    def _select_domains(self, manifest: Manifest) -> dict[int, Domain]:
        """Return the domains by feature index. Those that are likely to be cheapest come first."""
        features, part_counts = manifest.features, Counter(manifest.source_names)
        immutable_names = set(self._policy.immutable)
        feature_indices = [
            feature_index
            for feature_index, name in enumerate(manifest.source_names)
            # The parts of a date cannot change independently.
            if part_counts[name] == 1
            and immutable_names.isdisjoint((name, features[feature_index].name))
        ]
        feature_indices.sort(key=lambda index: _count_categories(features[index]))
        domains: dict[int, Domain] = {}
        candidate_count = match_count = 0
        for feature_index in feature_indices[:MAX_DOMAINS]:
            if candidate_count >= MAX_CANDIDATES or match_count >= MAX_MATCHES:
                break
            feature, domain = features[feature_index], self._domain_cache.get(feature_index)
            if not domain or domain.feature is not feature:
                domain = Domain(feature, self._fields.get(feature.input_name), domain)
                self._domain_cache[feature_index] = domain
            if len(domain.candidates):
                domains[feature_index] = domain
                candidate_count += len(domain.candidates)
                match_count += len(domain.matches)
        return domains

    def build_space(
        self, manifest: Manifest
    ) -> tuple[SearchSpace, list[Domain], list[FieldConditions]]:
        """Also return the domains, and the fields in the order of the space's conditions."""
        domains = self._select_domains(manifest)
        records = []
        candidate_count = condition_count = match_count = 0
        for feature_index, domain in domains.items():
            starts = candidate_count, condition_count, match_count
            candidate_count += len(domain.candidates)
            condition_count += len(domain.field.conditions) if domain.field else 0
            match_count += len(domain.matches)
            ranges = (starts[0], candidate_count, starts[1], condition_count, starts[2])
            records.append(
                (feature_index, domain.is_numeric, *ranges, domain.scale, domain.typical_value)
            )
        mutable_fields = {
            domain.feature.input_name: domain.field for domain in domains.values() if domain.field
        }
        fields = list((mutable_fields | self._fields).values())
        condition_rules = [index for field in fields for index in field.rule_indices]
        space = SearchSpace(
            np.array(records, DOMAIN_DTYPE),
            _concatenate([domain.candidates for domain in domains.values()], CANDIDATE_DTYPE),
            _concatenate([domain.matches for domain in domains.values()], np.dtype(np.bool_)),
            DecisionRules(
                self._rules,
                self._thresholds,
                np.array(condition_rules, np.int64),
                self._class_decisions,
            ),
        )
        return space, list(domains.values()), fields


def _concatenate(arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Join the bytes, since `np.concatenate` is slow for records and drops their alignment."""
    return np.frombuffer(bytearray().join(array.tobytes() for array in arrays), dtype)


def _count_categories(feature: Feature) -> int:
    return 0 if isinstance(feature, ContinuousFeature) else count_terms(feature)


def _to_log_odds(probability: float) -> float:
    if not 0 < probability < 1:
        return _MAX_LOG_ODDS if probability > 0 else -_MAX_LOG_ODDS
    return math.log(probability) - math.log1p(-probability)
