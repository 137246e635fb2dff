"""Boosts components in several cross-validation folds at once. The result is the folds' mean."""

import math
from collections.abc import Sequence

import numpy as np

from ruleengine.additive.kernels.monotone import CHAIN_DTYPE
from ruleengine.additive.training.components import Component
from ruleengine.additive.training.kernels.boosting import (
    FOLD_COUNT,
    ROW_GROUP_COUNT,
    BoostingRows,
    BoostingTables,
    BoostingWorkspace,
    run_steps,
)
from ruleengine.additive.training.kernels.tree import (
    LANES,
    MAX_CONTEXTS,
    PAIR_SIZE,
    TRAINING_TABLE_DTYPE,
    TreeWorkspace,
)
from ruleengine.utils.typing import AnyArray, Float32Array, Float64Array, Int64Array, UInt8Array

_SAMPLE_RATE = 0.5


def expand_scores(scores: AnyArray) -> Float64Array:
    """Convert (row_count, 1) log-odds to the scores of two classes. Return others unchanged."""
    return np.asarray(
        np.c_[-scores / 2, scores / 2] if scores.shape[1] == 1 else scores, np.float64
    )


class Booster:
    """Holds `model_count` models. Model i does not learn from fold i, if `holds_out` is set."""

    def __init__(
        self,
        class_indices: Int64Array,
        weights: Float64Array,
        row_groups: UInt8Array,
        fractions: Float32Array,
        *,
        model_count: int,
        holds_out: bool,
        intercepts: Float64Array,
        rng: np.random.Generator,
    ) -> None:
        row_count, class_count = len(class_indices), len(intercepts)
        self.holds_out = holds_out
        self.intercepts = intercepts
        self.row_groups = row_groups
        self.rng = rng
        self._score_count = 1 if class_count == 2 else class_count  # of one model
        self._used_width = model_count * self._score_count
        width = LANES * math.ceil(self._used_width / LANES)
        column_folds = np.arange(width) // self._score_count
        group_folds = np.arange(ROW_GROUP_COUNT)[:, np.newaxis] % FOLD_COUNT
        is_used = column_folds < model_count
        is_held_out = is_used & (column_folds == group_folds) & holds_out
        self._rows = BoostingRows(
            class_indices=class_indices,
            weights=weights.astype(np.float32),
            row_groups=row_groups,
            fractions=fractions,
            scores=np.zeros((row_count, width), np.float32),
            derivatives=np.zeros((row_count, 2 * width), np.float32),
            training_masks=(is_used & ~is_held_out).astype(np.float32),
            held_out_masks=is_held_out.astype(np.float32),
            class_count=class_count,
            model_count=model_count,
        )
        folds = row_groups.astype(np.int64) % FOLD_COUNT
        self.held_out_rows = np.flatnonzero(folds < model_count)
        self.held_out_classes = class_indices[self.held_out_rows]
        self.held_out_weights = weights[self.held_out_rows]
        first_offsets = self.held_out_rows * width + folds[self.held_out_rows] * self._score_count
        self._held_out_offsets = first_offsets + np.arange(self._score_count)[:, np.newaxis]

    def restart(self, components: Sequence[Component]) -> None:
        """Start again from the intercepts, with `components`."""
        initial_scores = np.diff(self.intercepts) if self._score_count == 1 else self.intercepts
        self._rows.scores[:, : self._used_width] = np.tile(initial_scores, self._rows.model_count)
        self._tables, self._workspace = self._pack_components(components)

    def _pack_components(
        self, components: Sequence[Component]
    ) -> tuple[BoostingTables, BoostingWorkspace]:
        records = np.empty(len(components), TRAINING_TABLE_DTYPE)
        for index, component in enumerate(components):
            records[index] = component.record[0]
        records["start"] = records["cell_count"].cumsum() - records["cell_count"]
        chain_counts = [len(component.chains) for component in components]
        records["chain_end"] = np.cumsum(chain_counts)
        records["chain_start"] = records["chain_end"] - chain_counts
        chains = [chain for component in components for chain in component.chains.tolist()]
        width = self._rows.scores.shape[1]
        tables = BoostingTables(
            records,
            np.stack([component.cells for component in components]),
            np.array(chains, CHAIN_DTYPE),
            np.zeros((records["cell_count"].sum(), width), np.float32),
        )
        max_cells = records["cell_count"].max()
        max_terms = records["term_counts"][records["tree_count"] > 0].max(initial=1)
        return tables, BoostingWorkspace(
            histogram=np.zeros((max_cells, 2 * width), np.float32),
            steps=np.zeros((max_cells, width), np.float32),
            sample_masks=np.zeros((ROW_GROUP_COUNT, width), np.float32),
            envelope=np.empty(records["term_counts"].max()),
            tree=TreeWorkspace(
                masks=np.zeros((3, max_terms, LANES), np.float32),
                marginals=np.zeros((max_terms, MAX_CONTEXTS, PAIR_SIZE), np.float32),
                sums=np.zeros((2, MAX_CONTEXTS, PAIR_SIZE), np.float32),
                leaves=np.zeros((max_terms, MAX_CONTEXTS, LANES), np.float32),
            ),
        )

    def _draw_seed(self) -> int:
        return int(self.rng.integers(1 << 60))

    def run_steps(self, schedule: Int64Array) -> Float64Array:
        """Take a step on each component in `schedule`, and return its held-out gain per rate."""
        seed, tables = self._draw_seed(), self._tables
        gains = run_steps(self._rows, tables, self._workspace, schedule, seed, _SAMPLE_RATE)
        return np.asarray(gains[1] / tables.tables["learning_rate"][schedule])

    def compute_tree_gains(self, candidates: Sequence[Component]) -> Float64Array:
        """Return the gain of trees on each candidate, without changing the models."""
        tables, workspace = self._pack_components(candidates)
        tables.tables["learning_rate"] = 0
        tables.tables["tree_count"] = 2
        schedule = np.arange(len(candidates))
        gains = run_steps(self._rows, tables, workspace, schedule, self._draw_seed(), 1.0)
        return np.asarray(gains[0])

    def save_checkpoint(self) -> tuple[Float32Array, Float32Array]:
        return self._tables.values.copy(), self._rows.scores.copy()

    def restore_checkpoint(self, checkpoint: tuple[Float32Array, Float32Array]) -> None:
        self._tables.values[:], self._rows.scores[:] = checkpoint

    def get_held_out_scores(self) -> Float64Array:
        """Return (held_out_count, class_count): each row's scores in the model that held it out."""
        return expand_scores(self._rows.scores.take(self._held_out_offsets).T)

    def compute_loss(self) -> float:
        """Return the mean log loss of the held-out rows."""
        scores = self._rows.scores.take(self._held_out_offsets)
        if self._score_count == 1:
            margins = np.where(self.held_out_classes, -scores[0], scores[0])
            losses = np.maximum(margins, 0) + np.log(1 + np.exp(-abs(margins)))
        else:
            scores -= scores.max(axis=0)
            true_scores = scores[self.held_out_classes, np.arange(scores.shape[1])]
            losses = np.log(np.exp(scores).sum(axis=0)) - true_scores
        return float((losses * self.held_out_weights).sum() / self.held_out_weights.sum())

    def get_contributions(self, component_index: int) -> Float64Array:
        """Return the mean of the models' contributions, as (cell_count, class_count)."""
        start, cell_count = self._tables.tables[["start", "cell_count"]][component_index].tolist()
        values = self._tables.values[start : start + cell_count, : self._used_width]
        values = values.reshape(cell_count, -1, self._score_count)
        return expand_scores(values.mean(axis=1, dtype=np.float64))
