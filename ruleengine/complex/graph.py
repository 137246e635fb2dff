"""The complex fuzzy rule graph (CFRG), its operations and the stored form of its rules."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ruleengine.complex.kernels import predict
from ruleengine.complex.kernels.membership import (
    FIRST_TERM,
    MISSING,
    NO_PHASE,
    ComplexLayout,
    allocate_memberships,
)
from ruleengine.complex.kernels.prefix_tree import (
    ACTIVE_COUNT,
    ENTRY_COUNT,
    FIRST_COUNT_COLUMN,
    LEVELS_PER_NODE,
    NODE_COLUMN_COUNT,
    NODE_COUNT,
    PIN_COLUMN,
    PrefixTree,
    allocate_preferred_masks,
    find_tree_entries,
    insert_rules,
)
from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.predictions import PredictionBatch
from ruleengine.jit.compile import KernelArgs
from ruleengine.utils.errors import InputError, ModelFormatError
from ruleengine.utils.typing import (
    AnyArray,
    BoolArray,
    Float64Array,
    Int32Array,
    Int64Array,
    UInt8Array,
    as_readonly,
)

MAX_GRAPH_BYTES = 7 << 30

_CACHE_LINE_BYTES = 64
_MAX_DELETED_FRACTION = 0.125  # of the active rules; with more, a full tree is compacted
_MAX_COUNT = 1e200  # so that sums of counts cannot overflow


class ComplexRuleSet(NamedTuple):
    """A flat list of rules, with one row for each antecedent."""

    terms: AnyArray  # (rule_count, feature_count): the amplitude terms
    phases: UInt8Array  # (rule_count, feature_count): the phase terms
    rule_stats: Float64Array  # (rule_count, 1 + class_count): the pin, then the class counts

    @classmethod
    def from_examples(
        cls,
        terms: AnyArray,
        phases: UInt8Array,
        class_indices: Int64Array,
        weights: Float64Array,
        class_count: int,
    ) -> ComplexRuleSet:
        """Return one rule for each distinct antecedent, sorted by code."""
        _, first_indices, rule_indices = np.unique(
            _compute_sort_keys(terms, phases), return_index=True, return_inverse=True
        )
        rule_count = len(first_indices)
        check_graph_size(rule_count, terms.shape[1], class_count)
        column_count = FIRST_COUNT_COLUMN + class_count
        flat_indices = rule_indices * column_count + FIRST_COUNT_COLUMN + class_indices
        flat_stats = np.bincount(flat_indices, weights, rule_count * column_count)
        rule_stats = flat_stats.reshape(-1, column_count).astype(np.float64)
        return cls(terms[first_indices], phases[first_indices], rule_stats)

    @classmethod
    def from_rule_sets(cls, rule_sets: Iterable[ComplexRuleSet]) -> ComplexRuleSet:
        return cls._make(map(np.concatenate, zip(*rule_sets, strict=True)))

    @property
    def counts(self) -> Float64Array:
        return self.rule_stats[:, FIRST_COUNT_COLUMN:]

    def select_rules(self, indices: AnyArray | slice) -> ComplexRuleSet:
        return ComplexRuleSet._make(array[indices] for array in self)

    def compute_sort_keys(self) -> AnyArray:
        """Return a byte string for each rule. They sort in the order of the graph."""
        return _compute_sort_keys(self.terms, self.phases)

    def sort_by_code(self) -> ComplexRuleSet:
        return self.select_rules(self.compute_sort_keys().argsort(kind="stable"))

    def merge_duplicates(self) -> ComplexRuleSet:
        """Return the rules with the counts of equal antecedents summed and the pins cleared."""
        rule_indices, class_indices = self.counts.nonzero()
        return ComplexRuleSet.from_examples(
            self.terms[rule_indices],
            self.phases[rule_indices],
            class_indices,
            self.counts[rule_indices, class_indices],
            self.counts.shape[1],
        )


class GraphNode(NamedTuple):
    path: tuple[int, ...]  # the amplitude terms from the root, plus the class on the last level
    frequency: float
    phases: dict[int, float]  # the frequency of each phase term; empty for a class node


class RuleGraph:
    """A prefix tree on amplitude terms, with a last level for the class.

    `slot_offsets` has the first slot of each level, as in `ComplexLayout`. An antecedent has a
    count for each class, and its consequent is the class with the largest count.
    """

    def __init__(
        self, slot_offsets: Int64Array, class_count: int, rules: ComplexRuleSet | None = None
    ) -> None:
        level_count = len(slot_offsets)
        self.class_count = class_count
        self.write_count = 0
        self._term_rule_counts: dict[int, Int32Array] = {}  # by level; see `count_term_rules`
        self.tree = PrefixTree(
            slot_offsets=np.array(slot_offsets, np.int64),
            nodes=np.zeros((1, NODE_COLUMN_COUNT), np.uint32),
            support_bounds=np.zeros(1),
            terms=np.zeros((0, level_count), np.uint32),
            phases=np.zeros((0, level_count), np.uint8),
            rule_stats=np.zeros((0, FIRST_COUNT_COLUMN + class_count)),
            supports=np.zeros(0),
            class_indices=np.zeros(0, np.int32),
            next_links=np.zeros(0, np.uint32),
            sizes=np.array([1, 0, 0, 0]),
        )
        if rules is not None:
            self.write_rules(rules.sort_by_code())

    def __len__(self) -> int:
        return int(self.tree.sizes[ACTIVE_COUNT])

    def with_rules(self, rules: ComplexRuleSet | None) -> RuleGraph:
        """Return a new graph with the same levels and classes that contains only `rules`."""
        return RuleGraph(self.tree.slot_offsets, self.class_count, rules)

    def get_rules_at(self, entries: Int64Array | slice) -> ComplexRuleSet:
        tree = self.tree
        return ComplexRuleSet(tree.terms, tree.phases, tree.rule_stats).select_rules(entries)

    def get_entry_indices(self) -> Int64Array:
        """Return the entries of the rules that are not deleted, in unspecified order."""
        stored_rules = self.get_rules_at(slice(self.tree.sizes[ENTRY_COUNT]))
        return np.flatnonzero(stored_rules.counts.any(axis=1))

    def get_sorted_rules(self) -> ComplexRuleSet:
        return self.get_rules_at(self.get_entry_indices()).sort_by_code()

    def reserve_capacity(self, new_rule_count: int) -> PrefixTree:
        """Return the tree, or a copy, with capacity for `new_rule_count` more rules."""
        tree = self.tree
        level_count = len(tree.slot_offsets)
        node_count, entry_count = tree.sizes[NODE_COUNT], tree.sizes[ENTRY_COUNT]
        min_nodes = node_count + new_rule_count * (level_count // LEVELS_PER_NODE + 2)
        min_entries = entry_count + new_rule_count
        if min_nodes <= len(tree.nodes) and min_entries <= len(tree.terms):
            return tree
        check_graph_size(len(self), level_count, self.class_count)
        if entry_count - len(self) > len(self) * _MAX_DELETED_FRACTION:
            return self.with_rules(self.get_sorted_rules()).reserve_capacity(new_rule_count)
        return PrefixTree(
            slot_offsets=tree.slot_offsets,
            nodes=_grow_aligned_array(tree.nodes, node_count, min_nodes),
            support_bounds=_grow_aligned_array(tree.support_bounds, node_count, min_nodes),
            terms=_grow_aligned_array(tree.terms, entry_count, min_entries),
            phases=_grow_aligned_array(tree.phases, entry_count, min_entries),
            rule_stats=_grow_aligned_array(tree.rule_stats, entry_count, min_entries),
            supports=_grow_aligned_array(tree.supports, entry_count, min_entries),
            class_indices=_grow_aligned_array(tree.class_indices, entry_count, min_entries),
            next_links=_grow_aligned_array(tree.next_links, entry_count, min_entries),
            sizes=tree.sizes.copy(),
        )

    def write_rules(self, rules: ComplexRuleSet, reserved_tree: PrefixTree | None = None) -> None:
        """Insert or overwrite `rules`. If an antecedent is repeated, its first row is used.

        `reserved_tree` is the result of an earlier call to `reserve_capacity`.
        """
        self.tree = reserved_tree or self.reserve_capacity(len(rules.terms))
        self.write_count += 1
        self._update_term_rule_counts(rules, -1)
        insert_rules(self.tree, *map(as_readonly, rules))
        self._update_term_rule_counts(rules, 1)

    def count_term_rules(self, level: int, term_count: int) -> Int32Array:
        """Return the number of rules with each term on `level`. Later writes keep it current."""
        if len(self._term_rule_counts.get(level, ())) < term_count:
            terms = self.tree.terms[self.get_entry_indices(), level]
            counts = np.bincount(terms, minlength=2 * term_count)
            self._term_rule_counts[level] = counts.astype(np.int32)
        return self._term_rule_counts[level][:term_count]

    def _update_term_rule_counts(self, rules: ComplexRuleSet, increment: int) -> None:
        """Add `increment` for each stored rule that has an antecedent of `rules`."""
        if not self._term_rule_counts:
            return
        entries = np.unique(self.find_entries(rules.terms, rules.phases))
        for level, counts in list(self._term_rule_counts.items()):
            terms = self.tree.terms[entries[entries >= 0], level]
            if terms.max(initial=0) < len(counts):
                np.add.at(counts, terms, increment)
            else:
                del self._term_rule_counts[level]

    def find_entries(self, terms: AnyArray, phases: UInt8Array) -> Int64Array:
        """Return the entry of each antecedent, or -1 if it has no rule."""
        return find_tree_entries(self.tree, as_readonly(terms), as_readonly(phases))

    def search(self, terms: AnyArray, phases: UInt8Array) -> ComplexRuleSet:
        """Return the antecedents with their statistics, which are zero if there is no rule."""
        entries = self.find_entries(terms, phases)
        has_rule = entries >= 0
        rule_stats = np.zeros((len(terms), FIRST_COUNT_COLUMN + self.class_count))
        rule_stats[has_rule] = self.tree.rule_stats[entries[has_rule]]
        return ComplexRuleSet(terms, phases, rule_stats)

    def add(self, rules: ComplexRuleSet) -> None:
        self._update_counts(rules, 1)

    def remove(self, rules: ComplexRuleSet) -> None:
        self._update_counts(rules, -1)

    def _update_counts(self, rules: ComplexRuleSet, sign: int) -> None:
        rules = rules.merge_duplicates()
        updated_rules = self.search(rules.terms, rules.phases)
        updated_rules.counts[:] += sign * rules.counts
        if updated_rules.counts.min(initial=0) < 0:
            raise InputError("`rules` has a rule that is not in the graph, or exceeds its count")
        self.write_rules(updated_rules)

    def extract(self, *path: int) -> RuleGraph:
        """Remove the rules below the node at `path`, and return them as a new graph."""
        rules = self.get_sorted_rules()
        subtree_rules = rules.select_rules((rules.terms[:, : len(path)] == path).all(axis=1))
        self.write_rules(subtree_rules._replace(rule_stats=np.zeros_like(subtree_rules.rule_stats)))
        return self.with_rules(subtree_rules)

    def merge(self, other: RuleGraph) -> None:
        self.add(other.get_sorted_rules())

    def edit(self, path: Sequence[int], term: int) -> None:
        """Set the amplitude term of the node at `path`, merging it with a sibling of that term."""
        rules = self.extract(*path).get_sorted_rules()
        rules.terms[:, len(path) - 1] = term
        self.add(rules)

    def depth_first(self) -> Iterator[GraphNode]:
        stack = _get_children((), self.get_sorted_rules())[::-1]
        while stack:
            node, subtree_rules = stack.pop()
            yield node
            stack += _get_children(node.path, subtree_rules)[::-1]

    def breadth_first(self) -> Iterator[GraphNode]:
        queue = deque(_get_children((), self.get_sorted_rules()))
        while queue:
            node, subtree_rules = queue.popleft()
            yield node
            queue += _get_children(node.path, subtree_rules)

    def make_predict_args(
        self,
        layout: ComplexLayout,
        rows: Float64Array,
        batch: PredictionBatch,
        log_scores: Float64Array,
        allows_all_missing: bool,
    ) -> KernelArgs[predict.ComplexPredictArgs]:
        """Return the argument of `predict_rows`. Any write to the graph invalidates it."""
        scores, max_contributions = np.zeros((2, self.class_count))
        accumulator = predict.ScoreAccumulator(
            scores, max_contributions, np.zeros(self.class_count, np.int64), np.zeros(1)
        )
        capacity = self.tree.sizes[NODE_COUNT] + 2
        nodes = np.empty((3, capacity), np.uint32)
        costs = np.empty((3, capacity))
        queue, expanded_leaves, deferred = map(predict.NodeQueue, nodes, costs, strict=True)
        args = predict.ComplexPredictArgs(
            layout=layout,
            tree=self.tree,
            memberships=allocate_memberships(layout),
            preferred_term_masks=allocate_preferred_masks(len(layout.axes)),
            accumulator=accumulator,
            queue=queue,
            expanded_leaves=expanded_leaves,
            deferred=deferred,
            deferred_keys=np.empty(capacity),
            block_costs=np.empty((predict.NODE_BLOCK_SIZE, 2)),
            allows_all_missing=allows_all_missing,
            rows=as_readonly(rows),
            batch=batch,
            log_scores=log_scores,
        )
        return predict.pack_predict_args(args)

    def infer(self, layout: ComplexLayout, rows: Float64Array) -> tuple[AnyArray, Float64Array]:
        """Return the predictions, and log2 of each class's score."""
        batch = PredictionBatch.allocate_buffers(
            rows, self.class_count, probabilities=False, novel=False
        )
        log_scores = np.empty((len(rows), self.class_count))
        args = self.make_predict_args(layout, rows, batch, log_scores, allows_all_missing=True)
        predict.predict_rows(args)
        return batch.predictions, log_scores


def estimate_rule_bytes(level_count: int, class_count: int) -> int:
    return 23 * level_count + 8 * class_count + 164


def check_graph_size(rule_count: int, level_count: int, class_count: int) -> None:
    """Raise `InputError` if the estimated memory of a graph exceeds `MAX_GRAPH_BYTES`."""
    if rule_count * estimate_rule_bytes(level_count, class_count) > MAX_GRAPH_BYTES:
        raise InputError(
            f"{rule_count:,} complex rules of {level_count:,} features need more than the limit of "
            f"{MAX_GRAPH_BYTES >> 30} GiB; use fewer rows, labels or features"
        )


def _compute_sort_keys(terms: AnyArray, phases: UInt8Array) -> AnyArray:
    big_endian_terms = terms.astype(">u4" if terms.max(initial=0) > 255 else np.uint8, order="C")
    key_bytes = np.ascontiguousarray(np.hstack([big_endian_terms.view(np.uint8), phases]))
    return key_bytes.view(f"S{key_bytes.shape[1]}")[:, 0]


def _grow_aligned_array(array: AnyArray, used_count: int, min_capacity: int) -> AnyArray:
    """Return a larger copy that is cache-line aligned, so that each node occupies one line."""
    shape = (min_capacity + used_count // 2, *array.shape[1:])
    buffer = np.zeros(math.prod(shape) * array.itemsize + _CACHE_LINE_BYTES, np.uint8)
    grown_array = np.ndarray(shape, array.dtype, buffer, -buffer.ctypes.data % _CACHE_LINE_BYTES)
    grown_array[:used_count] = array[:used_count]
    return grown_array


def _get_nonzero_frequencies(frequencies: AnyArray) -> dict[int, float]:
    return {index: frequency for index, frequency in enumerate(frequencies.tolist()) if frequency}


def _get_children(
    path: tuple[int, ...], rules: ComplexRuleSet
) -> list[tuple[GraphNode, ComplexRuleSet]]:
    """Return the children of the node at `path`, each with its subset of the sorted `rules`."""
    level = len(path)
    feature_count = rules.terms.shape[1]
    if level > feature_count:
        return []
    if level == feature_count:
        class_frequencies = _get_nonzero_frequencies(rules.counts.sum(axis=0))
        return [
            (GraphNode((*path, class_index), frequency, {}), rules)
            for class_index, frequency in class_frequencies.items()
        ]
    terms, starts = np.unique(rules.terms[:, level], return_index=True)
    children = []
    for term, (start, end) in zip(terms.tolist(), pairwise([*starts, None]), strict=True):
        subtree_rules = rules.select_rules(slice(start, end))
        phase_frequencies = _get_nonzero_frequencies(
            np.bincount(subtree_rules.phases[:, level], subtree_rules.counts.sum(axis=1))
        )
        node = GraphNode((*path, term), sum(phase_frequencies.values()), phase_frequencies)
        children.append((node, subtree_rules))
    return children


def _get_code_byte_mask(layout: ComplexLayout) -> BoolArray:
    """Return which of the four big-endian bytes of each amplitude term are part of a code."""
    first_bytes = np.where(layout.axes["is_continuous"], 3, 1)
    return np.asarray(np.arange(4) >= first_bytes[:, np.newaxis]).ravel()


def encode_rule_codes(layout: ComplexLayout, rules: ComplexRuleSet) -> PackedCodes:
    """Return each rule's code: its amplitude terms, then the phases of its continuous features.

    A category has three bytes, big-endian, and any other term has one. Codes therefore sort in the
    order of the graph.
    """
    term_bytes = rules.terms.astype(">u4", order="C").view(np.uint8)[:, _get_code_byte_mask(layout)]
    code_bytes = np.hstack([term_bytes, rules.phases[:, layout.axes["is_continuous"]]])
    return PackedCodes(code_bytes.ravel(), np.arange(len(code_bytes) + 1) * code_bytes.shape[1])


def decode_rule_codes(
    layout: ComplexLayout, codes: PackedCodes
) -> tuple[AnyArray, UInt8Array, BoolArray]:
    """Return the amplitude terms and phase terms of the valid codes, and a mask of those codes."""
    axes = layout.axes
    byte_mask = _get_code_byte_mask(layout)
    phase_offset = int(byte_mask.sum())
    code_length = phase_offset + layout.phase_feature_count
    lengths = np.diff(codes.offsets)
    is_valid = lengths == code_length
    code_bytes = codes.data[np.repeat(is_valid, lengths)].reshape(-1, code_length)

    term_bytes = np.zeros((len(code_bytes), len(byte_mask)), np.uint8)
    term_bytes[:, byte_mask] = code_bytes[:, :phase_offset]
    terms = term_bytes.view(">u4").astype(np.uint32)
    phases = np.zeros((len(code_bytes), len(axes)), np.uint8)
    phases[:, axes["is_continuous"]] = code_bytes[:, phase_offset:]

    min_terms = np.where(axes["has_missing_term"], MISSING, FIRST_TERM)
    is_valid_term = (terms >= min_terms) & (terms < FIRST_TERM + axes["term_count"])
    needs_phase = axes["is_continuous"] & (terms != MISSING)
    is_valid_phase = (phases <= axes["phase_count"]) & (needs_phase == (phases != NO_PHASE))
    has_valid_terms = (is_valid_term & is_valid_phase).all(axis=1)
    is_valid[is_valid] = has_valid_terms
    return terms[has_valid_terms], phases[has_valid_terms], is_valid


def decode_changes(
    layout: ComplexLayout, class_count: int, changes: Iterable[Change]
) -> ComplexRuleSet:
    """Return the rules that `changes` write or delete, newest first. A deletion has zero stats."""
    rule_sets = [_decode_entries(layout, class_count, PackedCodes(), np.empty((0, 0)))]
    for change in changes:
        deletions = (change.deleted_codes, np.empty((len(change.deleted_codes), 0)))
        for codes, values in (deletions, (change.codes, change.values)):
            if len(codes):
                rule_sets.append(_decode_entries(layout, class_count, codes, values))
    return ComplexRuleSet.from_rule_sets(reversed(rule_sets))


def _decode_entries(
    layout: ComplexLayout, class_count: int, codes: PackedCodes, values: AnyArray
) -> ComplexRuleSet:
    check_graph_size(len(codes), len(layout.axes), class_count)
    terms, phases, is_valid = decode_rule_codes(layout, codes)
    if not is_valid.all():
        raise ModelFormatError("a rule's code is invalid for the model's features")
    if values.shape[1] > FIRST_COUNT_COLUMN + class_count:
        raise ModelFormatError(
            f"a rule has {values.shape[1] - FIRST_COUNT_COLUMN} class counts, "
            f"but the model has {class_count} classes"
        )
    rule_stats = np.zeros((len(codes), FIRST_COUNT_COLUMN + class_count))
    rule_stats[:, : values.shape[1]] = values
    pins = rule_stats[:, PIN_COLUMN]
    is_in_range = ((rule_stats >= 0) & (rule_stats <= _MAX_COUNT)).all()
    if not is_in_range or (abs(pins[pins > 0] - 1.5) > 0.5).any():
        raise ModelFormatError(
            "a rule's values are negative, not finite or out of range; counts must be from 0 to "
            f"{_MAX_COUNT:g}, and a pinned weight from 0 to 1"
        )
    return ComplexRuleSet(terms, phases, rule_stats)
