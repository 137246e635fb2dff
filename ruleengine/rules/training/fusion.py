"""Fuses the rules of separate map tasks by average or maximum weight, and records their agreement.

Both fusion modes follow Fernández, Altalhi, Alshomrani and Herrera (2017).
See docs/methods-mapreduce.md.
"""

import base64
import zlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from pydantic import Field, ValidationError

from ruleengine.core.features import FrozenModel
from ruleengine.core.manifest import Manifest
from ruleengine.jit.hashing import find_first_occurrences, group_equal_rows
from ruleengine.mapreduce.job import FusionMode
from ruleengine.rules.class_sums import RuleStatistics
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, FIRST_SUM
from ruleengine.rules.rule_set import RuleSet
from ruleengine.rules.table import argsort_by_code
from ruleengine.utils.typing import Float64Array, Int64Array, UInt8Array

# An antecedent's kind depends on the map tasks that kept a rule for it: none, one, several with
# the same class, or several with different classes.
ANTECEDENT_KINDS = ("in no map", "unique", "repeated", "conflicting")

_MAX_STORED_KINDS = 1_000_000  # they are stored in the manifest, which is resent when it changes


class MapVotes(NamedTuple):
    """The distinct pairs of antecedent and consequent that the map tasks produced."""

    rules: Int64Array  # (vote_count, word_count + 1): the packed antecedent, then the class index
    map_counts: Float64Array  # (vote_count,): the number of map tasks that produced each
    weights: Float64Array  # (vote_count,): summed over them, or the maximum for the fusion "max"
    kept_rule_counts: list[int]  # for each map task, its rules with a positive weight
    dropped_rule_counts: list[int]  # for each map task, its antecedents without one

    @property
    def antecedents(self) -> Int64Array:
        return self.rules[:, :-1]

    @property
    def class_indices(self) -> Int64Array:
        return self.rules[:, -1]


class MapDiagnostics(FrozenModel):
    """What a model's manifest records about the map tasks that trained it."""

    fusion: FusionMode
    rules: list[int] = Field(min_length=1)  # `MapVotes.kept_rule_counts`
    dropped: list[int] = Field(min_length=1)  # `MapVotes.dropped_rule_counts`
    unique: int
    repeated: int
    conflicting: int
    kinds: str = ""  # a byte for each antecedent in code order, zlib-compressed, in Base64
    checksum: int = 0  # CRC-32 of those antecedents

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> MapDiagnostics | None:
        with suppress(ValidationError):
            return cls.model_validate(manifest.training_info.get("maps"))
        return None

    def decode_kinds(self, antecedents: Int64Array) -> UInt8Array | None:
        """Return each antecedent's index in `ANTECEDENT_KINDS`.

        Returns None if there were too many to store, or if they have changed since training.
        """
        order = argsort_by_code(antecedents)
        with suppress(ValueError, zlib.error):
            compressed = base64.b64decode(self.kinds)
            kinds = zlib.decompressobj().decompress(compressed, len(antecedents) + 1)
            has_same_length = len(kinds) == len(antecedents)
            if has_same_length and self.checksum == _compute_checksum(antecedents[order]):
                return np.frombuffer(kinds, np.uint8)[order.argsort()]
        return None


def compute_votes(rule_set: RuleSet) -> MapVotes:
    """Return the votes of one map task. `rule_set` must already include the class weights."""
    consequents, weights = rule_set.compute_consequents()
    has_examples = rule_set.rule_stats[:, EXAMPLE_COUNT] > 0
    keep_mask = has_examples & (weights > 0)
    kept_count = int(keep_mask.sum())
    return MapVotes(
        rules=np.column_stack([rule_set.packed_antecedents[keep_mask], consequents[keep_mask]]),
        map_counts=np.ones(kept_count),
        weights=weights[keep_mask],
        kept_rule_counts=[kept_count],
        dropped_rule_counts=[int(has_examples.sum()) - kept_count],
    )


def merge_votes(partial_votes: list[MapVotes], fusion: FusionMode) -> MapVotes:
    rules = np.concatenate([votes.rules for votes in partial_votes])
    map_counts = np.concatenate([votes.map_counts for votes in partial_votes])
    weights = np.concatenate([votes.weights for votes in partial_votes])
    is_first, group_indices = group_equal_rows(rules)
    merged_weights = np.zeros(np.count_nonzero(is_first))
    reducer = np.maximum if fusion == "max" else np.add
    reducer.at(merged_weights, group_indices, weights)
    return MapVotes(
        rules[is_first],
        np.bincount(group_indices, map_counts).astype(np.float64),
        merged_weights,
        [count for votes in partial_votes for count in votes.kept_rule_counts],
        [count for votes in partial_votes for count in votes.dropped_rule_counts],
    )


def find_antecedent_indices(unique_antecedents: Int64Array, queries: Int64Array) -> Int64Array:
    """Return the index of each row of `queries` in `unique_antecedents`, or -1 if it is absent."""
    unique_count = len(unique_antecedents)
    indices = find_first_occurrences(np.concatenate([unique_antecedents, queries]))[unique_count:]
    return np.where(indices < unique_count, indices, -1)


def fuse_votes(
    statistics: RuleStatistics, votes: MapVotes, fusion: FusionMode, class_weights: Float64Array
) -> RuleStatistics:
    """Give each antecedent the class with the best fused weight, and sums that yield that weight.

    Each rule keeps the total of its sums, and the proportions among its other classes.
    """
    weights = votes.weights / votes.map_counts if fusion == "average" else votes.weights
    # Rounded, so that a tie goes to the lower class in whatever order the weights were added.
    order = np.lexsort((votes.class_indices, -weights.round(12)))
    is_best, _ = group_equal_rows(votes.antecedents[order])
    best_votes = order[is_best]
    antecedents, rule_stats = statistics.select_rules(
        find_antecedent_indices(statistics.packed_antecedents, votes.antecedents[best_votes])
    )

    consequent_indices = (np.arange(len(best_votes)), votes.class_indices[best_votes])
    consequent_fractions = (1 + weights[best_votes]) / 2
    class_sums = rule_stats[:, FIRST_SUM:] * class_weights
    totals = class_sums.sum(axis=1)
    class_sums[consequent_indices] = 0.0
    other_totals = class_sums.sum(axis=1)
    factors = totals * (1 - consequent_fractions) / np.where(other_totals > 0, other_totals, 1.0)
    class_sums *= factors[:, np.newaxis]
    class_sums[consequent_indices] = totals * consequent_fractions
    rule_stats[:, FIRST_SUM:] = class_sums / np.where(class_weights > 0, class_weights, 1.0)
    return RuleStatistics(antecedents, rule_stats)


def _compute_checksum(antecedents: Int64Array) -> int:
    return zlib.crc32(antecedents.astype("<i8").tobytes())


def compute_diagnostics(
    votes: MapVotes, fusion: FusionMode, antecedents: Int64Array
) -> MapDiagnostics:
    """Summarize `votes`, and record the kind of each of the final model's `antecedents`."""
    is_first, group_indices = group_equal_rows(np.ascontiguousarray(votes.antecedents))
    is_repeated = np.bincount(group_indices, votes.map_counts) > 1
    is_conflicting = np.bincount(group_indices) > 1  # implies `is_repeated`
    kinds = (1 + is_repeated + is_conflicting).astype(np.uint8)
    kind_counts = np.bincount(kinds, minlength=len(ANTECEDENT_KINDS)).tolist()
    _, unique_count, repeated_count, conflicting_count = kind_counts
    diagnostics = MapDiagnostics(
        fusion=fusion,
        rules=votes.kept_rule_counts,
        dropped=votes.dropped_rule_counts,
        unique=unique_count,
        repeated=repeated_count,
        conflicting=conflicting_count,
    )
    if len(antecedents) > _MAX_STORED_KINDS:
        return diagnostics
    sorted_antecedents = antecedents[argsort_by_code(antecedents)]
    indices = find_antecedent_indices(votes.antecedents[is_first], sorted_antecedents)
    model_kinds = np.append(kinds, np.uint8(0))[indices]  # the index -1 selects "in no map"
    encoded_kinds = base64.b64encode(zlib.compress(model_kinds.tobytes())).decode()
    checksum = _compute_checksum(sorted_antecedents)
    return diagnostics.copy_with(kinds=encoded_kinds, checksum=checksum)
