"""Generates counter-examples from the class supports, for classes that were seen only in runs.

A run of one class has no information about how that class differs from the others.
"""

import numpy as np

from ruleengine.additive.online.kernels.gradient import (
    INTERCEPT_ENTRY,
    get_accumulator_column,
    get_class_support_column,
)
from ruleengine.jit.compile import inline
from ruleengine.jit.random import extract_uniform, generate_random_bits
from ruleengine.utils.typing import AnyArray, Float64Array

# A dense table over one feature.
SINGLE_TABLE_DTYPE = np.dtype(
    [
        ("feature_index", np.int64),
        ("start", np.int64),
        ("end", np.int64),
        ("seed", np.int64),  # `start` without spare entries, which differ between replicas
    ]
)

# The replay weight rises from 0 to 1 between these fractions of a class's support.
_MIN_RUN_FRACTION = 0.6
_MAX_RUN_FRACTION = 0.8


@inline
def add_run_support(values: Float64Array, class_index: int, weight: float) -> None:
    """Count support that was seen in a run. The intercept needs no accumulator, and stores it."""
    values[INTERCEPT_ENTRY, get_accumulator_column(class_index)] += weight


@inline
def get_replay_weight(values: Float64Array, class_index: int) -> float:
    """Return 1 for a class that was seen almost only in runs, and 0 for a class that was not."""
    support = values[INTERCEPT_ENTRY, get_class_support_column(class_index)]
    run_support = values[INTERCEPT_ENTRY, get_accumulator_column(class_index)]
    run_fraction = run_support / support if support else 0.0
    weight = (run_fraction - _MIN_RUN_FRACTION) / (_MAX_RUN_FRACTION - _MIN_RUN_FRACTION)
    return float(min(max(weight, 0.0), 1.0))


@inline
def sample_index(masses: Float64Array, excluded_index: int, seed: int) -> int:
    """Return an index with probability proportional to `masses`, or -1 if they are all 0."""
    total = 0.0
    for index in range(len(masses)):
        total += masses[index] if index != excluded_index else 0.0
    remaining = total * extract_uniform(generate_random_bits(seed), 0)
    for index in range(len(masses)):
        remaining -= masses[index] if index != excluded_index else 0.0
        if remaining < 0.0:
            return index
    return -1


@inline
def sample_features(
    values: Float64Array,
    single_tables: AnyArray,
    term_values: Float64Array,
    class_index: int,
    seed: int,
    row: Float64Array,
) -> None:
    """Overwrite each feature of `row` that has a single table with an independent draw."""
    for table in single_tables:
        supports = values[table["start"] : table["end"], get_class_support_column(class_index)]
        term = sample_index(supports, -1, seed + table["seed"])
        if term >= 0:
            row[table["feature_index"]] = term_values[table["start"] + term]
