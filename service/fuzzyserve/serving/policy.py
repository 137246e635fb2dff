"""A policy as a predictor applies it: compiled for a manifest, with its encoded responses."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.json import encode

from fuzzyserve.codecs.policy_fields import FieldDecoder
from fuzzyserve.telemetry.counters import DecisionCount, PredictionCounters
from ruleengine.core.changes import PackedCodes
from ruleengine.core.manifest import Manifest
from ruleengine.policy.evaluator import PolicyEvaluator
from ruleengine.policy.fields import PolicyField
from ruleengine.policy.spec import Policy
from ruleengine.utils.typing import Int64Array

REVISION_KEY = "policy_revision"

_CACHE_SIZE = 3  # a change in preparation, and a running batch, need one more each


class CompiledPolicy:
    """Lists are indexed by the evaluator's outcomes."""

    def __init__(self, policy: Policy, revision: int, manifest: Manifest) -> None:
        self.evaluator = PolicyEvaluator(policy, manifest)
        self.field_decoder = FieldDecoder(manifest, self.evaluator.fields)
        members = [b",%b" % encode(item._asdict())[1:-1] for item in self.evaluator.decisions]
        self.line_fragments = b"".join(members)
        self.line_fragment_offsets = PackedCodes.from_list(members).offsets
        self.log_fields = [
            item._asdict() | {REVISION_KEY: revision} for item in self.evaluator.decisions
        ]
        self.response_fragments = [b",%b" % encode(fields)[1:-1] for fields in self.log_fields]
        self._counts_cache = WeakKeyDictionary[PredictionCounters, list[DecisionCount]]()

    def get_decision_counts(self, counters: PredictionCounters) -> list[DecisionCount]:
        if counters not in self._counts_cache:
            self._counts_cache[counters] = counters.get_decision_counters(self.evaluator.decisions)
        return self._counts_cache[counters]

    def count_outcomes(self, counters: PredictionCounters, outcomes: Int64Array) -> None:
        totals = np.bincount(outcomes).tolist()
        for count, total in zip(self.get_decision_counts(counters), totals, strict=False):
            count[0] += total


class PolicyRevision:
    """One revision of a model's policy, which may be none. A request that holds it keeps it."""

    def __init__(self, policy: Policy | None, revision: int) -> None:
        self.policy = policy
        self.revision = revision
        self._cache: tuple[tuple[Manifest, CompiledPolicy], ...] = ()  # the latest first

    def compile_for(self, manifest: Manifest) -> CompiledPolicy | None:
        """Thread-safe. Most revisions of a manifest share one result."""
        if self.policy is None:
            return None
        cache = self._cache
        if cache and cache[0][0] is manifest:
            return cache[0][1]
        compiled = next((item for _, item in cache if item.evaluator.is_valid_for(manifest)), None)
        compiled = compiled or CompiledPolicy(self.policy, self.revision, manifest)
        other_entries = (entry for entry in cache if entry[1] is not compiled)
        self._cache = ((manifest, compiled), *other_entries)[:_CACHE_SIZE]
        return compiled

    def get_fields(self, manifest: Manifest) -> Sequence[PolicyField]:
        """Return the fields that must be encoded in addition to the model's rows."""
        compiled = self.compile_for(manifest)
        return compiled.evaluator.fields if compiled else ()

    def get_response_fields(self) -> dict[str, int]:
        return {} if self.policy is None else {REVISION_KEY: self.revision}
