"""Binds the search kernel to the tables of an additive model."""

from collections import defaultdict
from collections.abc import Callable
from itertools import combinations
from typing import Any, cast

import numpy as np

from ruleengine.additive.counterfactuals.kernels.args import (
    CORNER_COUNT,
    DOMAIN_STATE_DTYPE,
    INTERVAL_DTYPE,
    MAX_PAIR_CATEGORIES,
    NODE_DTYPE,
    PROGRESS_DTYPE,
    GridIndex,
    SearchArgs,
    Workspace,
)
from ruleengine.additive.counterfactuals.kernels.grids import GRID_COLUMN, add_to_key
from ruleengine.additive.counterfactuals.kernels.search import pack_search_args, search_changes
from ruleengine.additive.kernels.layout import FIRST_CATEGORY_TERM
from ruleengine.additive.kernels.predict import AdditivePredictArgs, pack_predict_args, predict_rows
from ruleengine.additive.layout import AdditiveLayout
from ruleengine.core.counterfactuals import MAX_CHANGES, SearchBuffers, SearchFunction, SearchSpace
from ruleengine.core.features import MAX_LABELS
from ruleengine.core.imputation import Imputer
from ruleengine.core.kernels.decision_margin import DecisionBounds
from ruleengine.core.predictions import PredictionBatch
from ruleengine.jit.compile import bind_kernel
from ruleengine.utils.typing import Float64Array

_ARENA_SIZE = 1 << 20  # values; about as many as the work limits allow to be computed
_MAX_STACK_DEPTH = 256  # each of three intervals can be halved at most about 70 times


class SearchBinder:
    """Holds what depends only on the axes of the tables, which learning never changes."""

    def __init__(self, layout: AdditiveLayout) -> None:
        axis_features = layout.axes.axes["feature_index"].tolist()
        self._is_interacting = np.zeros(len(layout.axes.features), np.bool_)
        tables_by_grid: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for table_index, shape in enumerate(layout.shapes):
            axes = layout.tables.table_axes[table_index, : len(shape)].tolist()
            axes.sort(key=axis_features.__getitem__)
            if len(axes) > 1:
                self._is_interacting[[axis_features[axis] for axis in axes]] = True
            for axis_count in range(1, len(axes) + 1):
                for grid_axes in combinations(axes, axis_count):
                    key = 0
                    for axis in grid_axes:
                        key = cast(Any, add_to_key).py_func(key, axis_features[axis])
                    padding = (-1,) * (MAX_CHANGES - axis_count)
                    tables_by_grid[key, *grid_axes, *padding].append(table_index)
        grids = sorted(tables_by_grid)
        columns = np.array(grids, np.int64).reshape(-1, 1 + MAX_CHANGES)
        self._grid_index = GridIndex(
            keys=columns[:, 0].copy(),
            axes=columns[:, 1:].copy(),
            table_starts=np.cumsum([0, *(len(tables_by_grid[grid]) for grid in grids)]),
            tables=np.array([index for grid in grids for index in tables_by_grid[grid]], np.int64),
        )

    def bind_search(
        self,
        imputer: Imputer,
        make_predict_args: Callable[[Float64Array, PredictionBatch], AdditivePredictArgs],
        space: SearchSpace,
        buffers: SearchBuffers,
    ) -> SearchFunction:
        """The search reads the memberships and the scores that the prediction kernel leaves."""
        bound_args = []

        def bind_predict_kernel(rows: Float64Array, batch: PredictionBatch) -> Callable[[], None]:
            bound_args.append(make_predict_args(rows, batch))
            return bind_kernel(predict_rows, pack_predict_args(bound_args[0]))

        batch = PredictionBatch.allocate_buffers(buffers.row, 0, probabilities=False, novel=False)
        classify_row = imputer.bind_buffers(bind_predict_kernel, None, buffers.row, batch)
        (predict_args,) = bound_args
        args = SearchArgs(
            axes=predict_args.axis_layout.axes,
            term_maps=predict_args.axis_layout.term_maps,
            table_layout=predict_args.table_layout,
            contributions=predict_args.contributions,
            memberships=predict_args.memberships,
            scores=predict_args.scores,
            grid_index=self._grid_index,
            space=space,
            buffers=buffers,
            workspace=self._allocate_workspace(space, len(predict_args.scores)),
        )
        run_kernel = bind_kernel(search_changes, pack_search_args(args), 0, False)

        def search_row(decision_index: int, redact: bool) -> tuple[int, bool]:
            classify_row()
            return cast(tuple[int, bool], run_kernel(decision_index, redact))

        return search_row

    def _allocate_workspace(self, space: SearchSpace, width: int) -> Workspace:
        domains, grid_count = space.domains, len(self._grid_index.keys)
        rule_count = len(space.decision_rules.rules)
        candidate_counts = domains["end"] - domains["start"]
        states = np.zeros(len(domains), DOMAIN_STATE_DTYPE)
        states["is_separable"] = ~self._is_interacting[domains["feature_index"]] & (
            domains["condition_start"] == domains["condition_end"]
        )
        max_sample_count = FIRST_CATEGORY_TERM + candidate_counts.max(initial=MAX_LABELS)
        return Workspace(
            progress=np.zeros(1, PROGRESS_DTYPE),
            domain_states=states,
            shortlists=np.empty(len(space.candidates), np.int64),
            shortlist_margins=np.empty(MAX_PAIR_CATEGORIES + 1),
            ranking=np.empty(len(domains), np.int64),
            profile_ranges=np.empty((len(domains), 2, width)),
            arena=np.empty(_ARENA_SIZE),
            grid_starts=np.empty(grid_count, np.int64),
            grid_shapes=np.empty((grid_count, MAX_CHANGES), np.int64),
            sample_terms=np.empty((MAX_CHANGES, max_sample_count), np.int64),
            line_entries=np.empty(max_sample_count, np.int64),
            set_ranks=np.empty(MAX_CHANGES, np.int64),
            set_domains=np.empty(MAX_CHANGES, np.int64),
            set_grids=np.empty((grid_count, GRID_COLUMN + 1), np.int64),
            boxes=np.empty((_MAX_STACK_DEPTH, MAX_CHANGES), INTERVAL_DTYPE),
            nodes=np.empty(_MAX_STACK_DEPTH, NODE_DTYPE),
            best_box=np.empty(MAX_CHANGES, INTERVAL_DTYPE),
            corner_scores=np.empty((width, CORNER_COUNT)),
            corner_distances=np.empty(CORNER_COUNT),
            residuals=np.empty((2, width)),
            coordinates=np.empty((MAX_CHANGES, 2)),
            line_values=np.empty(max_sample_count),
            samples=np.empty((CORNER_COUNT // 2, 2)),
            priorities=np.empty(MAX_CHANGES),
            unmet_counts=np.empty(rule_count, np.int64),
            bounds=DecisionBounds(
                np.empty((2, width)), np.empty(rule_count, np.int64), np.empty(rule_count, np.bool_)
            ),
        )
