"""The in-memory table of a rule base, and its conversion to and from changes.

The entry with the empty code is not a rule: its sums are the training weight of each class, and
its example count is `RuleTable.drift`.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ruleengine.core.changes import Change, PackedCodes, iter_chunked_changes
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import MAX_MAGNITUDE
from ruleengine.jit.hashing import find_first_occurrences
from ruleengine.rules.kernels.layout import (
    AntecedentLayout,
    build_layout,
    decode_antecedents,
    encode_antecedents,
)
from ruleengine.rules.kernels.search_tree import WEIGHT_BITS, WEIGHT_COST
from ruleengine.rules.kernels.statistics import (
    EDITED_FLAG,
    EXAMPLE_COUNT,
    FIRST_SUM,
    LOG2_SCALE,
    WITHHELD_FLAG,
)
from ruleengine.utils.errors import ModelFormatError
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array, as_readonly

MAX_TABLE_BYTES = 4 << 30


class RuleTable(NamedTuple):
    manifest: Manifest
    layout: AntecedentLayout
    packed_antecedents: Int64Array  # (rule_count, word_count)
    rule_stats: Float64Array  # (rule_count, FIRST_SUM + class_count)
    class_totals: Float64Array  # (class_count,)
    drift: float = 0.0  # the evidence of drift in the stream, which controls forgetting


def check_table_size(rule_count: int, word_count: int, class_count: int) -> None:
    if rule_count * (word_count + FIRST_SUM + class_count) * 8 > MAX_TABLE_BYTES:
        raise ModelFormatError(
            f"{rule_count:,} rules of {class_count:,} classes need more than the limit of "
            f"{MAX_TABLE_BYTES >> 30} GiB; use fewer labels, features or classes"
        )


def check_rule_stats(rule_stats: Float64Array, max_columns: int) -> None:
    if not FIRST_SUM <= rule_stats.shape[1] <= max_columns:
        raise ModelFormatError(
            f"a rule's sums do not match the model's classes: expected {FIRST_SUM} to "
            f"{max_columns} values per entry, not {rule_stats.shape[1]}"
        )
    if (
        not (np.abs(rule_stats) <= MAX_MAGNITUDE).all()
        or rule_stats[:, EXAMPLE_COUNT:].min() < 0
        or rule_stats[:, LOG2_SCALE].max() > 0
    ):
        raise ModelFormatError("a rule's sums are negative or not finite")


def get_packed_antecedents(rules: Int64Array) -> Int64Array:
    """Return a view of a `SearchTree.rules` array without its weight columns."""
    return rules[..., :WEIGHT_COST]


def get_weights(rules: Int64Array) -> Float64Array:
    """Return a view of the weights in a `SearchTree.rules` array."""
    return rules[..., WEIGHT_BITS].view(np.float64)


def is_pinned(rule_stats: Float64Array) -> BoolArray:
    """Return whether each rule is pinned, which is stored as an example count of 0."""
    return np.asarray(rule_stats[..., EXAMPLE_COUNT] == 0)


def get_edited_mask(rule_stats: Float64Array) -> BoolArray:
    """Return whether each rule was pinned by an edit of that single rule."""
    return is_pinned(rule_stats) & (rule_stats[:, LOG2_SCALE] <= EDITED_FLAG)


def decode_flags(flags: float) -> tuple[bool, bool]:
    """Return whether a pinned rule is edited and whether it is withheld, from its LOG2_SCALE."""
    return flags <= EDITED_FLAG, flags % EDITED_FLAG == WITHHELD_FLAG


def encode_flags(*, edited: bool, withheld: bool) -> float:
    """Return the value of a pinned rule's LOG2_SCALE column."""
    return (EDITED_FLAG if edited else 0.0) + (WITHHELD_FLAG if withheld else 0.0)


def encode_codes(
    layout: AntecedentLayout, antecedents: Int64Array, *, append_empty_code: bool = False
) -> PackedCodes:
    code_bytes, offsets = encode_antecedents(layout.fields, np.ascontiguousarray(antecedents))
    if append_empty_code:
        offsets = np.append(offsets, offsets[-1])
    return PackedCodes(code_bytes, offsets)


def decode_codes(
    layout: AntecedentLayout, codes: PackedCodes, *, ignore_invalid: bool = False
) -> Int64Array:
    """Return the packed antecedents of `codes`.

    The empty code becomes a row of -1. With `ignore_invalid`, so does an invalid code.
    """
    antecedents = np.zeros((len(codes), layout.masks.shape[1]), np.int64)
    is_valid = decode_antecedents(
        layout.fields, as_readonly(codes.data), as_readonly(codes.offsets), antecedents
    )
    if not is_valid and not ignore_invalid:
        raise ModelFormatError("a rule's code does not fit the model's features")
    return antecedents


def make_totals_entry(table: RuleTable) -> Float64Array:
    """Return the entry with the empty code, as a (1, FIRST_SUM + class_count) array."""
    return np.array([[0.0, table.drift, *table.class_totals]])


def argsort_by_code(
    antecedents: Int64Array, *, priorities: Float64Array | None = None
) -> Int64Array:
    """Return the indices that sort by descending `priorities`, if given, and then by code."""
    primary_keys = [] if priorities is None else [-priorities]
    return np.lexsort((*antecedents.T[::-1], *primary_keys))


def iter_table_changes(table: RuleTable) -> Iterator[Change]:
    """Yield `table` in code order, so that equal models give identical files."""
    totals = make_totals_entry(table)
    yield Change(table.manifest, PackedCodes.from_list([b""]), totals)
    yield from iter_chunked_changes(
        None,
        argsort_by_code(table.packed_antecedents),
        len(table.manifest.features) + totals.nbytes,
        lambda rule_indices: (
            encode_codes(table.layout, table.packed_antecedents[rule_indices]),
            table.rule_stats[rule_indices],
        ),
    )


def build_rule_table(manifest: Manifest, changes: Iterable[Change]) -> RuleTable:
    """Apply `changes` in order. `manifest` is the last of their manifests."""
    layout = build_layout(manifest.features)
    writes: list[tuple[PackedCodes, Float64Array | None]] = []  # `None` deletes the codes
    for change in changes:
        writes += [(change.deleted_codes, None), (change.codes, change.values)]
    entry_count = sum(len(codes) for codes, _ in writes)
    word_count = layout.masks.shape[1]
    check_table_size(entry_count, word_count, len(manifest.classes))
    antecedents = np.zeros((entry_count, word_count), np.int64)
    rule_stats = np.zeros((entry_count, FIRST_SUM + len(manifest.classes)))
    keep_mask = np.zeros(entry_count, np.bool_)

    start = 0
    while writes:  # newest first, so that the first occurrence of a code is its current value
        codes, values = writes.pop()
        if not len(codes):
            continue
        row_range = slice(start, start + len(codes))
        start = row_range.stop
        antecedents[row_range] = decode_codes(layout, codes)
        if values is not None:
            check_rule_stats(values, rule_stats.shape[1])
            rule_stats[row_range, : values.shape[1]] = values
            keep_mask[row_range] = True
    keep_mask &= find_first_occurrences(antecedents) == np.arange(entry_count)

    is_totals = antecedents[:, 0] < 0
    totals = rule_stats[np.flatnonzero(keep_mask & is_totals)].sum(axis=0)
    rule_indices = np.flatnonzero(keep_mask & ~is_totals)
    return RuleTable(
        manifest,
        layout,
        antecedents.take(rule_indices, 0),
        rule_stats.take(rule_indices, 0),
        totals[FIRST_SUM:],
        float(totals[EXAMPLE_COUNT]),
    )
