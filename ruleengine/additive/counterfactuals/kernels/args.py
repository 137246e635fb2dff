"""The arguments and the scratch space of a search.

The change of the scores is decomposed around the example (an anchored ANOVA). Each feature has a
profile, its effect when it alone changes. Each pair or triple that shares a table has grids, with
the effect that the smaller sets do not explain.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.additive.kernels.layout import Memberships, TableLayout
from ruleengine.core.counterfactuals import SearchBuffers, SearchSpace
from ruleengine.core.kernels.decision_margin import DecisionBounds
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

# The total work at which the search among sets of one, two and three features ends. A unit is
# about one operation on one score.
WORK_LIMITS = (2_500_000, 3_750_000, 5_000_000)
IMPROVEMENT_WORK = 1_000_000  # the most that is spent after the first solution
# With more categories than this, only the most promising are combined with other changes.
MAX_PAIR_CATEGORIES = 32
MAX_TRIPLE_CATEGORIES = 16
NOT_ALLOCATED = -1
CORNER_COUNT = 8

PROGRESS_DTYPE = np.dtype(
    [
        ("decision_index", np.int64),  # of the example
        ("reference_class", np.int64),  # with over two classes, scores are relative to its own
        ("change_count", np.int64),  # of the sets that are being searched
        ("grid_count", np.int64),  # in `Workspace.set_grids`
        ("work", np.int64),
        ("work_limit", np.int64),
        ("arena_size", np.int64),
        ("best_distance", np.float64),
        ("is_exhaustive", np.bool_),
    ],
    align=True,
)
DOMAIN_STATE_DTYPE = np.dtype(
    [
        # The distance of a value is `min_distance` + `scale` * abs(value - `origin`).
        ("min_distance", np.float64),
        ("scale", np.float64),
        ("origin", np.float64),
        ("profile_start", np.int64),  # in `arena`, of (width, candidate_count)
        ("shortlist_count", np.int64),
        ("margin", np.float64),  # of its best single change
        ("is_separable", np.bool_),  # it is in no interaction, and in no condition of the policy
    ],
    align=True,
)
# A domain's values from `low` to `high`. An index into its shortlist is fractional between two
# numeric candidates.
INTERVAL_DTYPE = np.dtype(
    [
        ("low_index", np.float64),
        ("high_index", np.float64),
        ("low", np.float64),
        ("high", np.float64),
    ],
    align=True,
)
NODE_DTYPE = np.dtype(
    [("distance", np.float64), ("margin", np.float64), ("split_slot", np.int64)], align=True
)


class GridIndex(NamedTuple):
    """Lists a grid for each subset of a table's axes. Tables that share those axes share it."""

    keys: Int64Array  # (grid_count,): ascending; `add_to_key` of the features, in ascending order
    axes: Int64Array  # (grid_count, 3): in the order of their features, and padded with -1
    table_starts: Int64Array  # (grid_count + 1,): each grid's range in `tables`
    tables: Int64Array


class Workspace(NamedTuple):
    """A slot is an index into the set of domains that is being searched."""

    progress: AnyArray  # (1,) of PROGRESS_DTYPE
    domain_states: AnyArray  # (domain_count,) of DOMAIN_STATE_DTYPE
    shortlists: Int64Array  # like `candidates`: each domain's candidates to search, by offset
    shortlist_margins: Float64Array  # (MAX_PAIR_CATEGORIES + 1,)
    ranking: Int64Array  # (domain_count,): the domains in the order in which they are combined
    profile_ranges: Float64Array  # (domain_count, 2, width)
    arena: Float64Array  # holds the profiles and the grids
    grid_starts: Int64Array  # (grid_count,): in `arena`, of (2, width) and then the values
    grid_shapes: Int64Array  # (grid_count, 3): the first axis varies fastest
    sample_terms: Int64Array  # (3, max_sample_count): the terms along the grid being filled
    line_entries: Int64Array  # (max_sample_count,): along the first axis of that grid
    set_ranks: Int64Array  # (3,): each slot's index in `ranking`
    set_domains: Int64Array  # (3,): each slot's domain, in the order of their features
    set_grids: Int64Array  # (max_grid_count, 4): the slot of each axis or -1, and the grid
    boxes: AnyArray  # (max_depth, 3) of INTERVAL_DTYPE: a stack
    nodes: AnyArray  # (max_depth,) of NODE_DTYPE: what is known about each box
    best_box: AnyArray  # (3,) of INTERVAL_DTYPE
    # (width, 8): a multilinear approximation of the scores, at the corners of a box. Bit i of a
    # corner is set if slot i is at its high end.
    corner_scores: Float64Array
    corner_distances: Float64Array  # (8,): beyond the least distance of the box
    residuals: Float64Array  # (2, width): the range of the scores less that approximation
    coordinates: Float64Array  # (3, 2): the extent of a box along each axis of a grid
    line_values: Float64Array  # (max_sample_count,): interpolated, along the first of them
    samples: Float64Array  # (4, 2): that grid at the corners of a box within one cell
    priorities: Float64Array  # (3,): the benefit of splitting each slot
    unmet_counts: Int64Array  # (rule_count,): of the example
    bounds: DecisionBounds


class SearchArgs(NamedTuple):
    axes: AnyArray  # as in `AxisLayout`
    term_maps: AnyArray
    table_layout: TableLayout
    contributions: Float64Array  # as in `AdditivePredictArgs`
    memberships: Memberships  # of the example
    scores: Float64Array  # (width,): of the example
    grid_index: GridIndex
    space: SearchSpace
    buffers: SearchBuffers
    workspace: Workspace
