"""Binds the learning kernel to one array of an additive model's values."""

import math

import numpy as np

from ruleengine.additive.kernels.layout import FIRST_CATEGORY_TERM, FIRST_PEAK_TERM, OTHER_TERM
from ruleengine.additive.layout import count_axis_terms, get_peaks
from ruleengine.additive.online.kernels.gradient import WritableEntries
from ruleengine.additive.online.kernels.learn import (
    ClassBuffers,
    LearnArgs,
    learn_rows,
    pack_learn_args,
)
from ruleengine.additive.online.kernels.recency import RecencyState
from ruleengine.additive.online.kernels.replay import SINGLE_TABLE_DTYPE
from ruleengine.additive.online.monitor import StreamMonitor
from ruleengine.additive.online.recency import build_trends, create_recency_state
from ruleengine.additive.state import AdditiveState
from ruleengine.core.copy_on_write import compute_updates
from ruleengine.core.features import CategoricalFeature, ContinuousFeature
from ruleengine.core.model import LabeledBatch
from ruleengine.jit.compile import bind_kernel
from ruleengine.utils.typing import Float64Array, Int64Array, as_readonly

# Each is divided by the square root of the number of tables that it applies to.
LEARNING_RATE = 0.2
REPLAY_RATE = 1.0


def _compute_term_values(state: AdditiveState, single_tables: list[int]) -> Float64Array:
    """Return, for each entry of `single_tables`, an encoded value that fires only that entry."""
    term_values = np.full(state.layout.entry_count, np.nan)
    for table_index in single_tables:
        (axis,) = state.settings.tables[table_index].axes
        feature = state.manifest.features[axis.feature_index]
        values = term_values[state.layout.get_entry_range(table_index)]
        if isinstance(feature, ContinuousFeature):
            values[FIRST_PEAK_TERM:] = get_peaks(feature, axis)
        else:
            encoded_values = feature.table.encode_categories()
            if axis.members is not None:
                encoded_values = encoded_values.take(axis.members)
            values[OTHER_TERM] = -np.inf
            values[FIRST_CATEGORY_TERM:][: len(encoded_values)] = encoded_values
    return term_values


def _compute_table_seeds(state: AdditiveState) -> Int64Array:
    """Return the first entry that each table would have without spare terms."""
    features, records = state.manifest.features, state.layout.tables.tables
    sizes = [
        stored_size
        if table.is_sparse
        else math.prod(count_axis_terms(features[axis.feature_index], axis) for axis in table.axes)
        for table, stored_size in zip(
            state.settings.tables, (records["end"] - records["start"]).tolist(), strict=True
        )
    ]
    return np.cumsum([0, *sizes])


def _compute_rates(table_count: int, table_indices: range | list[int], rate: float) -> Float64Array:
    rates = np.zeros(table_count)
    rates[table_indices] = rate / math.sqrt(max(len(table_indices), 1))
    return rates


class OnlineTrainer:
    """Learns into `values`, which has the layout of `state`, and into `monitor` and `recency`."""

    def __init__(
        self, state: AdditiveState, values: Float64Array, recency: RecencyState | None = None
    ) -> None:
        layout, tables, forgetting = state.layout, state.settings.tables, state.settings.forgetting
        class_count = len(state.manifest.classes)
        single_tables = [
            table_index
            for table_index, table in enumerate(tables)
            if len(table.axes) == 1 and not table.is_sparse
        ]
        single_records = np.empty(len(single_tables), SINGLE_TABLE_DTYPE)
        single_records["feature_index"] = layout.tables.table_axes[single_tables, 0]
        single_records["feature_index"] = layout.axes.axes["feature_index"][
            single_records["feature_index"]
        ]
        single_records[["start", "end"]] = layout.tables.tables[["start", "end"]][single_tables]
        single_records["seed"] = _compute_table_seeds(state)[single_tables]
        term_values = _compute_term_values(state, single_tables)

        self.state = state
        self._single_tables = single_tables
        self.values = values
        self.monitor = StreamMonitor(state.manifest)
        self.trends = build_trends(state, single_tables, term_values)
        self.recency = create_recency_state(class_count, len(self.trends.tables), recency)
        args = LearnArgs(
            axis_layout=layout.axes,
            table_layout=layout.tables,
            chains=layout.chains,
            single_tables=single_records,
            term_values=term_values,
            # The intercept is not moved, as the terms of any other table sum to a constant too.
            table_rates=_compute_rates(len(tables), range(1, len(tables)), LEARNING_RATE),
            replay_rates=_compute_rates(len(tables), single_tables, REPLAY_RATE),
            class_weights=self.monitor.drift_test.class_weights,
            forgetting=0.0 if forgetting == "auto" else float(forgetting),
            detects_drift=forgetting != 0,
            entries=WritableEntries(
                values,
                np.zeros(len(values), np.bool_),
                np.empty(len(values), np.int64),
                np.zeros(1, np.int64),
            ),
            class_mix=self.monitor.class_mix,
            drift_test=self.monitor.drift_test,
            recency=self.recency,
            trends=self.trends,
            row=np.empty((1, len(state.manifest.features))),
            memberships=layout.allocate_memberships(1),
            firing=layout.allocate_firing_rules(),
            buffers=ClassBuffers._make(np.empty((len(ClassBuffers._fields), class_count))),
            moving_classes=np.empty(class_count, np.uint32),
            chain_scratch=np.empty(layout.chains["term_count"].max(initial=0)),
        )
        self._bind_args(args)

    def try_switch_state(self, state: AdditiveState) -> bool:
        """Switch to `state` if only its categories and their counts differ, and return whether."""
        previous = self.state
        if state is previous:
            return True
        if state.values is not previous.values or state.settings is not previous.settings:
            return False
        self.state = state
        if state.layout is not previous.layout:
            for table_index in self._single_tables:
                self._update_term_values(previous, table_index)
            self._args.single_tables["seed"] = _compute_table_seeds(state)[self._single_tables]
            self._bind_args(self._args._replace(axis_layout=state.layout.axes))
        return True

    def _update_term_values(self, previous: AdditiveState, table_index: int) -> None:
        ((feature_index, members),) = self.state.settings.tables[table_index].axes
        feature = self.state.manifest.features[feature_index]
        old_feature = previous.manifest.features[feature_index]
        if members is None and isinstance(feature, CategoricalFeature):
            assert isinstance(old_feature, CategoricalFeature)
            values = self._args.term_values[self.state.layout.get_entry_range(table_index)]
            updates = compute_updates(old_feature.categories, feature.categories)
            for category_index, category in updates.items():
                values[FIRST_CATEGORY_TERM + category_index] = feature.encode_value(category)

    def _bind_args(self, args: LearnArgs) -> None:
        self._args = args
        example_arrays = map(as_readonly, (args.row, np.empty(0, np.int64), np.empty(0)))
        self._learn_rows = bind_kernel(learn_rows, pack_learn_args(args), *example_arrays, False)

    def learn_examples(
        self, examples: LabeledBatch, *, uses_recency: bool
    ) -> tuple[Int64Array, Int64Array]:
        """Return the class predicted before each example, and the entries that were written."""
        result: tuple[Int64Array, Int64Array] = self._learn_rows(
            np.ascontiguousarray(examples.rows, np.float64),
            np.ascontiguousarray(examples.class_indices, np.int64),
            np.ascontiguousarray(examples.weights, np.float64),
            uses_recency,
        )
        return result
