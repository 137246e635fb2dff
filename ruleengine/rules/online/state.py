"""The arrays of an online rule base, and their reallocation as it grows."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from ruleengine.core.manifest import Manifest
from ruleengine.jit.compile import KernelArgs
from ruleengine.jit.hashing import allocate_slots, insert_rows
from ruleengine.rules.kernel_pool import KernelPool
from ruleengine.rules.kernels.bounding_boxes import compute_axis_scales, has_exact_boxes
from ruleengine.rules.kernels.box_tree import allocate_traversal_buffers
from ruleengine.rules.kernels.box_tree_insert import DynamicBoxTree, allocate_dynamic_tree
from ruleengine.rules.kernels.decay import make_run_state
from ruleengine.rules.kernels.layout import AntecedentLayout, build_layout
from ruleengine.rules.kernels.point_scan import allocate_point_scan
from ruleengine.rules.kernels.predict import PredictArgs, SearchStrategy
from ruleengine.rules.kernels.representatives import select_deferred_axes
from ruleengine.rules.kernels.search import SearchTree
from ruleengine.rules.kernels.segments import (
    ACTIVE_COUNT,
    BASE_ACTIVE_COUNT,
    DELTA_SIZE,
    OnlineWorkspace,
    Segment,
    SegmentArgs,
    Segments,
    gather_entries,
    pack_segment_args,
    repack_antecedents,
    write_entries,
)
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, FIRST_SUM
from ruleengine.rules.model import RuleBase
from ruleengine.rules.online.category_usage import count_category_rules, fits_category_counts
from ruleengine.rules.online.drift import DriftMonitor
from ruleengine.rules.table import (
    RuleTable,
    get_edited_mask,
    get_packed_antecedents,
    get_weights,
    make_totals_entry,
)
from ruleengine.utils.typing import AnyArray, Float64Array, Int32Array, Int64Array

MAX_NEIGHBORS = 32
_MIN_CAPACITY = 64
_MAX_BASE_SIZE_RATIO = 4  # of all base rules to the active ones, above which it is compacted
_MAX_SCANNED_RULES = 10_000
_NO_NODES = np.zeros((0, 0), np.int64)


def pad_array(array: AnyArray, row_count: int, column_count: int | None = None) -> AnyArray:
    """Return a copy of the 1-D or 2-D `array`, padded with zeros to the given size."""
    shape = (row_count, column_count or array.shape[1]) if array.ndim > 1 else row_count
    padded = np.zeros(shape, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def has_same_packing(old: AntecedentLayout, new: AntecedentLayout) -> bool:
    """Return whether every antecedent has the same packed form in both layouts."""
    has_same_terms = (old.fields["count"] == new.fields["count"]) | (old.fields["group_count"] == 0)
    return bool(((old.fields["mask"] == new.fields["mask"]) & has_same_terms).all())


def _build_base_fields(base: RuleBase) -> dict[str, Any]:
    """Return the fields of `Segments` that derive from `base`."""
    index = base.index
    rule_count = len(index.consequents)
    slots = allocate_slots(rule_count)
    insert_rows(slots, index.search_tree.rules, index.search_tree.layout.masks.shape[1])
    # A child that is a rule is stored as the bitwise complement of the rule's index.
    children = index.box_tree.children.ravel()
    leaf_lane_indices = np.flatnonzero((children < 0) & (children >= -rule_count))
    lane_indices = np.empty(len(leaf_lane_indices), np.int64)
    lane_indices[~children[leaf_lane_indices]] = leaf_lane_indices
    is_active = np.ones(rule_count, np.bool_)
    recent_classes = np.full((rule_count, 2), -1, np.int16)
    segment = Segment(
        index.search_tree, index.rule_stats, index.consequents, is_active, slots, recent_classes
    )
    is_mutable = index.strategy in (SearchStrategy.TERM_BITMAPS, SearchStrategy.LINEAR_SCAN)
    return {
        "base": segment,
        "base_grid_index": index.grid_index,
        "base_box_tree": index.box_tree,
        "base_lane_indices": lane_indices,
        "mutable_count": index.search_tree.firing_count if is_mutable else 0,
    }


def _allocate_segment(layout: AntecedentLayout, capacity: int, class_count: int) -> Segment:
    return Segment(
        SearchTree(layout, np.zeros((capacity, layout.masks.shape[1] + 2), np.int64), 0, _NO_NODES),
        np.zeros((capacity, FIRST_SUM + class_count)),
        np.zeros(capacity, np.int32),
        np.zeros(capacity, np.bool_),
        allocate_slots(capacity),
        np.zeros((capacity, 2), np.int16),
    )


def _allocate_delta_tree(layout: AntecedentLayout, capacity: int) -> DynamicBoxTree:
    scales = compute_axis_scales(layout)
    return allocate_dynamic_tree(capacity, scales, deferred_axes=select_deferred_axes(layout))


def is_faster_in_delta(base: RuleBase) -> bool:
    """Return whether `base` scans many rules of a large feature, which the delta would index."""
    return (
        base.index.strategy == SearchStrategy.LINEAR_SCAN
        and len(base.table.rule_stats) > _MAX_SCANNED_RULES
        and bool(select_deferred_axes(base.table.layout))
    )


class OnlineState:
    """The segments of an online rule base under one manifest.

    `reserve_capacity` does not modify a state, so readers can use it while the next one is built.
    """

    def __init__(self, manifest: Manifest, base: RuleBase, segments: Segments) -> None:
        self.manifest = manifest
        self.base = base
        self.segments = segments
        self.layout = segments.delta.search_tree.layout
        # These two are not persisted. `reserve_capacity` passes them to the next state.
        self.monitor = DriftMonitor()
        self.run_state = make_run_state()

    @classmethod
    def from_rule_base(cls, base: RuleBase) -> OnlineState:
        table, index = base.table, base.index
        class_count = len(base.manifest.classes)
        weights = get_weights(index.search_tree.rules)
        rule_count = len(weights)
        edited_count = np.count_nonzero(get_edited_mask(table.rule_stats))
        class_rule_counts = np.bincount(index.consequents, weights > 0, class_count)
        class_weight_sums = np.bincount(index.consequents, weights, class_count)
        base_fields = _build_base_fields(base)
        segments = Segments(
            **base_fields,
            delta=_allocate_segment(table.layout, _MIN_CAPACITY, class_count),
            delta_tree=_allocate_delta_tree(table.layout, _MIN_CAPACITY),
            totals=make_totals_entry(table),
            counts=np.array(
                [0, rule_count, index.search_tree.firing_count, edited_count, rule_count]
            ),
            class_stats=np.array([class_rule_counts, class_weight_sums], np.float64),
            category_rule_counts=count_category_rules([base_fields["base"]], table.layout),
            penalty_divisor=base.settings.rivals,
        )
        return cls(base.manifest, base, segments)

    @classmethod
    def from_table(cls, table: RuleTable) -> OnlineState:
        """Return a state with an empty base, and the rules of `table` in the delta segment."""
        antecedents, rule_stats = np.ascontiguousarray(table.packed_antecedents), table.rule_stats
        empty_table = table._replace(packed_antecedents=antecedents[:0], rule_stats=rule_stats[:0])
        state = cls.from_rule_base(RuleBase(empty_table))
        state = state.reserve_capacity(table.manifest, len(antecedents))
        write_entries(state.kernel_args, antecedents, rule_stats, True)
        return state

    def pack_kernel_args(self, *, is_writer: bool = False) -> SegmentArgs:
        """Return the segments with a new workspace, which only one thread may use."""
        segments = self.segments
        axis_count = len(segments.delta_tree.scales)
        search_tree = segments.delta.search_tree
        can_scan = is_writer and self.has_exact_boxes  # a reader's workspace is too short-lived
        workspace = OnlineWorkspace(
            allocate_traversal_buffers(segments.delta_tree.box_tree, axis_count),
            np.empty((1, axis_count), np.int64),
            search_tree._replace(rules=np.zeros((2, search_tree.rules.shape[1]), np.int64)),
            np.empty((1, segments.base.search_tree.rules.shape[1]), np.int64),
            np.empty_like(segments.totals),
            np.empty((2, axis_count), np.uint8),
            np.empty(MAX_NEIGHBORS, np.int64),
            np.empty(MAX_NEIGHBORS),
            allocate_point_scan(segments.delta_tree, len(self.layout.fields), can_scan),
        )
        return pack_segment_args(segments, workspace)

    @cached_property
    def kernel_args(self) -> SegmentArgs:
        """The arguments for the single writer, and for kernels that do not use the workspace."""
        return self.pack_kernel_args(is_writer=True)

    @cached_property
    def base_kernel_args(self) -> KernelArgs[PredictArgs]:
        """The arguments with which the writer classifies one row with `base`."""
        return self.base.pack_kernel_args(1)

    @cached_property
    def kernel_pool(self) -> KernelPool:
        """The readers' kernels, which are bound to the arrays of this state."""
        return KernelPool()

    @cached_property
    def has_exact_boxes(self) -> bool:
        return has_exact_boxes(self.layout)

    @property
    def delta_size(self) -> int:
        return int(self.segments.counts[DELTA_SIZE])

    def iter_active_entries(self) -> Iterator[Int64Array]:
        """Yield the active entry indices of the base segment, and then of the delta segment."""
        yield np.flatnonzero(self.segments.base.is_active)
        yield len(self.segments.base.is_active) + np.flatnonzero(self.segments.delta.is_active)

    def get_active_entries(self) -> Int64Array:
        return np.concatenate([*self.iter_active_entries()])

    def gather_rules(self, entries: Int64Array) -> tuple[Int64Array, Float64Array, Int32Array]:
        """Return copies of the rules, statistics and consequents of `entries`."""
        return gather_entries(self.kernel_args, entries.astype(np.int64))

    def to_table(self, entries: Int64Array | None = None) -> RuleTable:
        """Return a copy of `entries`, by default of all active entries."""
        if entries is None:
            entries = self.get_active_entries()
        rules, rule_stats, _ = self.gather_rules(entries)
        totals = self.segments.totals[0].copy()
        return RuleTable(
            self.manifest,
            self.layout,
            get_packed_antecedents(rules),
            rule_stats,
            totals[FIRST_SUM:],
            totals[EXAMPLE_COUNT],
        )

    def reserve_capacity(self, manifest: Manifest, new_rule_count: int) -> OnlineState:
        """Return a state with the same entries and capacity for `new_rule_count` more.

        `manifest` may extend the current one. The capacity doubles, so the amortized cost per
        written rule is constant.
        """
        state = self._ensure_capacity(manifest, new_rule_count)
        state.monitor = self.monitor
        state.run_state = self.run_state
        return state

    def _ensure_capacity(self, manifest: Manifest, new_rule_count: int) -> OnlineState:
        segments = self.segments
        layout = self.layout if manifest is self.manifest else build_layout(manifest.features)
        if (layout.fields["allows_missing"] != self.layout.fields["allows_missing"]).any():
            return self._rebuild_base(manifest, layout).reserve_capacity(manifest, new_rule_count)
        if len(segments.base.is_active) > _MAX_BASE_SIZE_RATIO * segments.counts[BASE_ACTIVE_COUNT]:
            return self._compact_base()._resize_segments(manifest, layout, new_rule_count)
        capacity = len(segments.delta.is_active)
        if manifest is self.manifest and self.delta_size + new_rule_count <= capacity:
            return self
        return self._resize_segments(manifest, layout, new_rule_count)

    def _resize_segments(
        self, manifest: Manifest, layout: AntecedentLayout, new_rule_count: int
    ) -> OnlineState:
        old = self.segments
        delta_size = self.delta_size
        class_count = len(manifest.classes)
        column_count = FIRST_SUM + class_count
        capacity = len(old.delta.is_active)
        is_full = delta_size + new_rule_count > capacity
        active_count = int(old.counts[ACTIVE_COUNT] - old.counts[BASE_ACTIVE_COUNT])
        class_stats = pad_array(old.class_stats, 2, class_count) if class_count else old.class_stats
        segments = old._replace(
            totals=pad_array(old.totals, 1, column_count),
            counts=old.counts.copy(),
            class_stats=class_stats,
        )
        if not fits_category_counts(old.category_rule_counts, layout):
            rule_counts = count_category_rules([old.base, old.delta], layout)
            segments = segments._replace(category_rule_counts=rule_counts)
        if old.mutable_count and old.base.rule_stats.shape[1] < column_count:
            rule_stats = pad_array(old.base.rule_stats, len(old.base.is_active), column_count)
            segments = segments._replace(base=old.base._replace(rule_stats=rule_stats))
        if not has_same_packing(self.layout, layout) or (is_full and 2 * active_count < delta_size):
            capacity = max(_MIN_CAPACITY, 2 * (active_count + new_rule_count))
            return self._rebuild_delta(manifest, layout, segments, capacity)

        delta = old.delta._replace(search_tree=old.delta.search_tree._replace(layout=layout))
        delta_tree = old.delta_tree
        if is_full:
            capacity = 2 * (delta_size + new_rule_count)
            delta_tree = allocate_dynamic_tree(capacity, old.delta_tree.scales, old.delta_tree)
        if is_full or segments.totals.shape != old.totals.shape:
            delta = _allocate_segment(layout, capacity, class_count)
            delta.search_tree.rules[:delta_size] = old.delta.search_tree.rules[:delta_size]
            delta.rule_stats[:delta_size, : old.totals.shape[1]] = old.delta.rule_stats[:delta_size]
            delta.consequents[:delta_size] = old.delta.consequents[:delta_size]
            delta.is_active[:delta_size] = old.delta.is_active[:delta_size]
            delta.recent_classes[:delta_size] = old.delta.recent_classes[:delta_size]
            insert_rows(delta.slots, delta.search_tree.rules[:delta_size], layout.masks.shape[1])
        segments = segments._replace(delta=delta, delta_tree=delta_tree)
        return OnlineState(manifest, self.base, segments)

    def _rebuild_delta(
        self, manifest: Manifest, layout: AntecedentLayout, segments: Segments, capacity: int
    ) -> OnlineState:
        """Rewrite the delta segment, which repacks its active rules and drops the deleted ones."""
        old_delta = self.segments.delta
        active_indices = np.flatnonzero(old_delta.is_active)
        segments = segments._replace(
            delta=_allocate_segment(layout, capacity, len(manifest.classes)),
            delta_tree=_allocate_delta_tree(layout, capacity),
        )
        # The rules are already counted, so the write updates temporary counters.
        temporary_segments = segments._replace(
            counts=np.zeros_like(segments.counts),
            class_stats=np.zeros_like(segments.class_stats),
            category_rule_counts=segments.category_rule_counts[:0],
        )
        kernel_args = OnlineState(manifest, self.base, temporary_segments).kernel_args
        rules = old_delta.search_tree.rules[active_indices]
        antecedents, _ = repack_antecedents(self.layout, rules, layout)
        write_entries(kernel_args, antecedents, old_delta.rule_stats[active_indices], True)
        delta_size = len(active_indices)
        segments.delta.recent_classes[:delta_size] = old_delta.recent_classes[active_indices]
        segments.counts[DELTA_SIZE] = delta_size
        return OnlineState(manifest, self.base, segments)

    def _compact_base(self) -> OnlineState:
        """Rebuild the base without its deleted rules, which searches would otherwise visit."""
        base = RuleBase(self.to_table(next(self.iter_active_entries())))
        return OnlineState(self.manifest, base, self.segments._replace(**_build_base_fields(base)))

    def _rebuild_base(self, manifest: Manifest, layout: AntecedentLayout) -> OnlineState:
        """Rebuild both segments under `layout`.

        A feature's first missing value changes how every rule treats missing values.
        """
        table = self.to_table(next(self.iter_active_entries()))
        class_count = len(manifest.classes)
        old_antecedents = np.ascontiguousarray(table.packed_antecedents)
        antecedents, _ = repack_antecedents(self.layout, old_antecedents, layout)
        rule_stats = pad_array(table.rule_stats, len(antecedents), FIRST_SUM + class_count)
        base = RuleBase(RuleTable(manifest, layout, antecedents, rule_stats, np.zeros(class_count)))
        segments = self._resize_segments(manifest, layout, 0).segments
        segments = segments._replace(**_build_base_fields(base))
        state = OnlineState(self.manifest, base, self.segments)
        return state._rebuild_delta(manifest, layout, segments, len(segments.delta.is_active))
