"""The grids that describe an additive model's tables, and their plots."""

import numpy as np
import polars as pl
import pytest

from ruleengine import AdditiveClassifier
from ruleengine.additive.grids import build_score_grids
from ruleengine.report.grid_plots import plot_score_grid


def generate_interactions(class_count, row_count=6000):
    rng = np.random.default_rng(0)
    first, second, third = rng.normal(size=(3, row_count))
    users, resources = rng.integers(0, 40, (2, row_count))
    score = 3 * np.sign(first * second * third) + first * second + first
    score += 2 * rng.normal(size=(40, 40))[users, resources]
    columns = {
        "first": first,
        "second": second,
        "third": np.where(rng.random(row_count) < 0.1, np.nan, third),
        "user": [f"${user}^$" for user in users],
        "resource": [f"_{resource}" for resource in resources],
        "flag": first > 1,
    }
    classes = score.argsort().argsort() * class_count // row_count
    return pl.DataFrame(columns, nan_to_null=True), classes


def test_single_feature_grids_give_differences_in_log_odds():
    frame, classes = generate_interactions(2)
    estimator = AdditiveClassifier(1).fit(frame, classes)
    grids, _ = build_score_grids(estimator.model_, 100)
    grid_by_name = {grid.feature_names[0]: grid for grid in grids}
    for name in ("first", "third", "user"):
        grid = grid_by_name[name]
        (axis,) = grid.axes
        values = axis.peaks.tolist() + [None] * (name == "third") or axis.term_names
        rows = [frame.row(0, named=True) | {name: value} for value in values]
        log_odds = np.diff(np.log(estimator.predict_proba(rows)))[:, 0]
        assert np.diff(grid.scores[0]) == pytest.approx(np.diff(log_odds), abs=1e-9)
        assert grid.is_truncated == (name == "user")


@pytest.mark.parametrize("class_count", [2, 12])
def test_every_table_has_bounded_grid_and_plot(class_count):
    model = AdditiveClassifier().fit(*generate_interactions(class_count)).model_
    grids, table_count = build_score_grids(model, 1000)
    importances = [grid.importance for grid in grids]
    assert table_count == model.get_size_stats()["tables"]
    assert (importances, sum(importances)) == (sorted(importances, reverse=True), pytest.approx(1))
    grid_by_layout = {}
    for grid in grids:
        assert grid.scores.shape == (len(grid.class_indices), *grid.supports.shape)
        assert len(grid.class_indices) <= 4
        assert all(len(axis.peaks) or len(axis.term_names) <= 12 for axis in grid.axes)
        axis_types = sorted(bool(len(axis.peaks)) for axis in grid.axes)
        grid_by_layout[len(grid.feature_names), *axis_types] = grid
    assert {(1, True), (1, False), (2, True, True), (2, False)} <= grid_by_layout.keys()
    for grid in grid_by_layout.values():
        assert len(plot_score_grid(grid, list(map(str, grid.class_indices)))) < 100_000


def test_model_without_contributions_has_no_grids():
    model = AdditiveClassifier().fit([[0], [1], [2]], ["a"] * 3).model_
    assert build_score_grids(model, 10).grids == []
