"""Makes a table satisfy monotone constraints.

A class's probability is monotone in a feature if, in every table, the class's contribution minus
that of each other class is monotone along the feature's terms. Interpolation preserves that.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.utils.typing import AnyArray, Float64Array

CHAIN_DTYPE = np.dtype(
    [
        ("table_index", np.int64),
        ("start", np.int64),  # the table's range of entries
        ("end", np.int64),
        ("stride", np.int64),  # of the constrained axis
        ("term_count", np.int64),
        ("first_term", np.int64),  # the terms from here on are ordered
        ("class_index", np.int64),
        ("direction", np.int64),
    ]
)


class ClassColumns(NamedTuple):
    """Locates the contributions in an array: class k has column `first + k * step`."""

    first: int
    step: int
    class_count: int
    first_class: int  # 1 if class 0 has no column, and contributes 0; otherwise 0


@inline
def _get_contribution(
    values: AnyArray, entry: int, columns: ClassColumns, class_index: int
) -> float:
    if class_index < columns.first_class:
        return 0.0
    return float(values[entry, columns.first + class_index * columns.step])


@inline
def _get_margin(
    values: AnyArray, entry: int, columns: ClassColumns, chain: AnyArray, other_class: int
) -> float:
    """Return the difference of two contributions that must not fall along the chain."""
    own = _get_contribution(values, entry, columns, int(chain["class_index"]))
    return float(
        chain["direction"] * (own - _get_contribution(values, entry, columns, other_class))
    )


@inline
def _average_envelopes(
    values: AnyArray, columns: ClassColumns, chain: AnyArray, line_start: int, scratch: Float64Array
) -> None:
    """Set each margin on one line to the mean of its running maximum and its reverse minimum."""
    terms = range(chain["first_term"], chain["term_count"])
    for other_class in range(columns.class_count):
        running_max = -np.inf
        for term in terms:
            entry = line_start + term * chain["stride"]
            running_max = max(running_max, _get_margin(values, entry, columns, chain, other_class))
            scratch[term] = running_max
        running_min = np.inf
        for term in range(chain["term_count"] - 1, chain["first_term"] - 1, -1):
            entry = line_start + term * chain["stride"]
            margin = _get_margin(values, entry, columns, chain, other_class)
            running_min = min(running_min, margin)
            change = chain["direction"] * ((scratch[term] + running_min) / 2 - margin)
            if other_class >= columns.first_class:
                values[entry, columns.first + other_class * columns.step] -= change
            elif other_class != chain["class_index"]:
                values[entry, columns.first + chain["class_index"] * columns.step] += change


@inline
def _add_ramp(values: AnyArray, columns: ClassColumns, chain: AnyArray) -> None:
    """Remove all violations by adding a function of the chain's feature alone to its class.

    That changes no difference along another axis, so it cannot break another constraint.
    """
    stride, block_size = chain["stride"], chain["stride"] * chain["term_count"]
    column = columns.first + chain["class_index"] * columns.step
    for term in range(chain["first_term"] + 1, chain["term_count"]):
        violation = 0.0
        for block_start in range(chain["start"] + term * stride, chain["end"], block_size):
            for entry in range(block_start, block_start + stride):
                for other_class in range(columns.class_count):
                    previous = _get_margin(values, entry - stride, columns, chain, other_class)
                    margin = _get_margin(values, entry, columns, chain, other_class)
                    violation = max(violation, previous - margin)
        if violation > 0.0:
            for block_start in range(chain["start"] + term * stride, chain["end"], block_size):
                for entry in range(block_start, block_start + stride):
                    values[entry, column] += chain["direction"] * violation


@inline
def project_onto_chains(
    values: AnyArray, columns: ClassColumns, chains: AnyArray, scratch: Float64Array
) -> None:
    """Make `values` satisfy `chains`, which must include all the chains of their tables.

    `values` is (entry_count, column_count), and `scratch` has an element for each term of an axis.
    """
    for chain in chains:
        stride = chain["stride"]
        for block_start in range(chain["start"], chain["end"], stride * chain["term_count"]):
            for line_start in range(block_start, block_start + stride):
                _average_envelopes(values, columns, chain, line_start, scratch)
    # With two classes the envelopes are exact. Otherwise one chain can undo part of another.
    if columns.class_count > 2 and len(chains) > 1:
        for chain in chains:
            _add_ramp(values, columns, chain)


@kernel
def enforce_constraints(values: Float64Array, columns: ClassColumns, chains: AnyArray) -> None:
    """Call `project_onto_chains`. `chains` is (chain_count,) of `CHAIN_DTYPE`."""
    term_count = 0
    for chain in chains:
        term_count = max(term_count, chain["term_count"])
    project_onto_chains(values, columns, chains, np.empty(term_count))
