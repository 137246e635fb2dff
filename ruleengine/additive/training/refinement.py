"""Refines a model that was boosted on a sample, with Newton steps on all rows by MapReduce.

An iteration takes two passes. The first sums each entry's gradient and hessian, which give a
direction for each table. The second finds the tables' step sizes together, on other rows. Both are
sums over rows, so the result does not depend on how the rows are divided among the map tasks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ruleengine.additive.entries import CONTRIBUTION_COLUMNS
from ruleengine.additive.kernels.monotone import ClassColumns, enforce_constraints
from ruleengine.additive.model import AdditiveModel
from ruleengine.additive.state import AdditiveState
from ruleengine.additive.training.assembly import finalize_state
from ruleengine.additive.training.statistics import (
    add_entry_sums,
    compute_supports,
    compute_table_scores,
    split_rows,
)
from ruleengine.core.imputation import Imputer
from ruleengine.core.manifest import Manifest
from ruleengine.jit.hashing import hash_rows
from ruleengine.mapreduce.job import DatasetReader, MapReduceJob
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.utils.typing import Float64Array, as_readonly

_ITERATION_COUNT = 3
_FOLD_COUNT = 6  # iteration i finds its step sizes on fold i
_L2_PENALTY = 10.0  # in examples of mean weight
_MAX_STEP = 2.0
_SOLVER_SWEEPS = 30

type _Sums = list[Float64Array]


@dataclass(frozen=True)
class AdditiveMapReduceJob:
    """Implements `MapReduceJob`."""

    model: AdditiveModel
    is_sample_complete: bool = False
    iteration: int = 0
    directions: Float64Array | None = None  # (entry_count, class_count); set in a second pass
    requires_known_terms = False

    @property
    def manifest(self) -> Manifest:
        return self.model.manifest

    def create_mapper(self) -> Callable[[DatasetReader], _Sums]:
        imputer = Imputer(self.manifest)

        def map_partition(read_datasets: DatasetReader) -> _Sums:
            sums = self._allocate_sums()
            for dataset in read_datasets():
                rows = np.ascontiguousarray(imputer.transform_rows(dataset.rows))
                self._add_sums(dataset._replace(rows=rows), sums)
            return sums

        return map_partition

    def _allocate_sums(self) -> _Sums:
        layout, class_count = self.model.state.layout, len(self.manifest.classes)
        if self.directions is not None:
            table_count = len(layout.shapes)
            return [np.zeros(table_count), np.zeros((table_count, table_count))]
        sums = [np.zeros((layout.entry_count, 2 * class_count))]
        return sums if self.iteration else [*sums, np.zeros((layout.entry_count, 1 + class_count))]

    def _add_sums(self, dataset: Dataset, sums: _Sums) -> None:
        layout = self.model.state.layout
        class_weights = np.array(self.manifest.get_class_weights())
        is_first_pass = self.directions is None
        if is_first_pass and not self.iteration:
            sums[1] += compute_supports(layout, dataset, class_weights)
        hashes = hash_rows(
            as_readonly(dataset.rows).view(np.int64), as_readonly(dataset.class_indices)
        )
        selected_rows = np.flatnonzero((hashes % _FOLD_COUNT != self.iteration) == is_first_pass)
        values_per_row = len(class_weights) * (2 if is_first_pass else len(layout.shapes))
        for row_range in split_rows(len(selected_rows), values_per_row):
            rows, class_indices, weights, _, _ = dataset.select_rows(selected_rows[row_range])
            weights = (weights * class_weights[class_indices])[:, np.newaxis]
            batch = self.model.classify_rows(rows, probabilities=True, use_threads=False)
            probabilities = batch.probabilities
            gradients = weights * probabilities
            gradients[np.arange(len(rows)), class_indices] -= weights[:, 0]
            if self.directions is None:
                hessians = weights * probabilities * (1 - probabilities)
                add_entry_sums(layout, rows, np.hstack([gradients, hessians]), sums[0])
                continue
            scores = compute_table_scores(layout, rows, self.directions).transpose(1, 0, 2)
            sums[0] += np.einsum("trk,rk->t", scores, gradients)
            scores = scores - np.einsum("trk,rk->tr", scores, probabilities)[:, :, np.newaxis]
            factors = (scores * np.sqrt(weights * probabilities)).reshape(len(scores), -1)
            sums[1] += factors @ factors.T

    def merge_results(self, results: list[_Sums]) -> _Sums:
        return [np.sum(arrays, axis=0) for arrays in zip(*results, strict=True)]

    def build_model(self, run_pass: Callable[[MapReduceJob], Any]) -> AdditiveModel:
        model = self.model
        for iteration in range(0 if self.is_sample_complete else _ITERATION_COUNT):
            job, state = replace(self, model=model, iteration=iteration), model.state
            derivatives, *other_sums = run_pass(job)
            if other_sums:
                supports = other_sums[0]
            mean_weight = supports[0, 1:].sum() / supports[0, 0]
            directions = _compute_directions(state, derivatives / mean_weight)
            gradients, hessian = run_pass(replace(job, directions=directions))
            step_sizes = _solve_step_sizes(gradients / mean_weight, hessian / mean_weight)
            steps = step_sizes[state.layout.tables.keys[:, :1]] * directions
            state = AdditiveState(state.manifest, state.settings, state.layout, state.values.copy())
            state.values[:, CONTRIBUTION_COLUMNS] += steps
            finalize_state(state, supports)
            model = AdditiveModel.from_state(state)
        return model


def _compute_directions(state: AdditiveState, derivatives: Float64Array) -> Float64Array:
    """Return each entry's Newton step, such that any part of it keeps the monotone constraints."""
    gradients, hessians = np.hsplit(derivatives, 2)
    class_count = gradients.shape[1]
    # The classes' steps add up in the log-odds, so the full ones would overshoot.
    steps = (1 - 1 / class_count) * -gradients / (hessians + _L2_PENALTY)
    contributions = state.values[:, CONTRIBUTION_COLUMNS]
    targets = np.ascontiguousarray(contributions + steps.clip(-_MAX_STEP, _MAX_STEP))
    enforce_constraints(targets, ClassColumns(0, 1, class_count, 0), state.layout.chains)
    return np.asarray(targets - contributions)


def _solve_step_sizes(gradients: Float64Array, hessian: Float64Array) -> Float64Array:
    """Minimize the quadratic approximation of the loss over step sizes from 0 to 1."""
    hessian = hessian + _L2_PENALTY * np.eye(len(gradients))
    step_sizes = np.zeros(len(gradients))
    for _ in range(_SOLVER_SWEEPS):
        for index, row in enumerate(hessian):
            step_size = step_sizes[index] - (gradients[index] + row @ step_sizes) / row[index]
            step_sizes[index] = min(max(step_size, 0.0), 1.0)
    return step_sizes


def refine_model(model: AdditiveModel, dataset: Dataset) -> AdditiveModel:
    """Refine `model` on a `dataset` that is in memory."""
    return AdditiveMapReduceJob(model).build_model(
        lambda job: job.create_mapper()(lambda: iter([dataset]))
    )
