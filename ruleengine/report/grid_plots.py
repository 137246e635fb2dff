"""Plots a `ScoreGrid` as curves, bars or heat maps."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ruleengine.core.score_grids import GridAxis, ScoreGrid
from ruleengine.report.figures import (
    BLUE,
    GRAY,
    ORANGE,
    create_axes,
    encode_data_uri,
    format_legend_label,
    truncate_name,
)
from ruleengine.utils.typing import Float64Array, Int64Array

_WIDTH, _HEIGHT = 4.4, 2.6  # in inches
_CHARACTER_WIDTH = 0.07
_CLASS_COLORS = (ORANGE, BLUE, "#2f855a", "#805ad5", "#c53030", "#2c9fb0", "#975a16", "#d53f8c")
_COLORMAP = LinearSegmentedColormap.from_list("scores", [ORANGE, "white", BLUE]).with_extremes(
    bad="darkgray"
)
_TAIL_FRACTION = 0.005  # of the examples, at each end of a curve: outliers would compress it
_DENSITY_BIN_COUNT = 30
_MAX_PEAK_TICKS = 5
_MAX_PANELS = 4
_MAX_BAR_NAME_LENGTH = 28


def plot_score_grid(grid: ScoreGrid, class_names: list[str]) -> str:
    """Return the plot's data URI. `class_names` has a name for each of `grid.class_indices`."""
    if len(grid.axes) > 1:
        return encode_data_uri(_plot_heat_maps(grid, class_names[0]))
    plot_series = _plot_curves if len(grid.axes[0].peaks) > 1 else _plot_bars
    figure = plot_series(grid, list(map(format_legend_label, class_names)))
    figure.legend(
        loc="upper center", ncols=4, fontsize=7, frameon=False, handlelength=1, columnspacing=1
    )
    return encode_data_uri(figure)


def _select_colors(grid: ScoreGrid) -> list[str]:
    """Return a color for each class, which is the same in all plots if there are enough colors."""
    if max(grid.class_indices) < len(_CLASS_COLORS):
        return [_CLASS_COLORS[index] for index in grid.class_indices]
    return list(_CLASS_COLORS[: len(grid.class_indices)])


def _plot_curves(grid: ScoreGrid, labels: list[str]) -> Figure:
    figure, axes = create_axes(_WIDTH, _HEIGHT, 0.3, top_margin=0.3)
    _, term_names, peaks, format_ticks = grid.axes[0]
    supports = grid.supports[: len(peaks)]
    fractions = supports.cumsum() / (supports.sum() or 1.0)
    first, last = fractions.searchsorted([_TAIL_FRACTION, 1 - _TAIL_FRACTION])
    visible = slice(first, last + 1) if first < last else slice(len(peaks))
    low, high = peaks[visible][[0, -1]]
    _draw_density(axes, peaks, supports, np.linspace(low, high, _DENSITY_BIN_COUNT + 1))
    axes.axhline(0, color="gray", linewidth=0.5)
    missing_position = high + (high - low) / 8
    for scores, label, color in zip(grid.scores, labels, _select_colors(grid), strict=True):
        axes.plot(peaks[visible], scores[visible], color=color, label=label)
        if len(term_names) > len(peaks):
            axes.plot(missing_position, scores[-1], "o", color=color)
    ticks = np.asarray(MaxNLocator(_MAX_PEAK_TICKS).tick_values(low, high))
    ticks = ticks[(ticks >= low) & (ticks <= high)]
    axes.set_xticks(ticks, format_ticks(ticks.tolist()) if format_ticks else None)
    if len(term_names) > len(peaks):
        axes.text(
            missing_position, 1.01, term_names[-1], transform=axes.get_xaxis_transform(),
            fontsize=7, horizontalalignment="center",
        )  # fmt: skip
        axes.axvline(missing_position, color="gray", linewidth=0.5, linestyle=":")
    axes.yaxis.set_major_locator(MaxNLocator(5))
    return figure


def _draw_density(
    axes: Axes, peaks: Float64Array, supports: Float64Array, bin_edges: Float64Array
) -> None:
    """Draw a histogram in which each peak's support is spread halfway to its neighbors."""
    bounds = np.concatenate([peaks[:1], peaks[:-1] + np.diff(peaks) / 2, peaks[-1:]])
    counts = np.diff(np.interp(bin_edges, bounds, np.append(0, supports.cumsum())))
    heights = np.append(counts, 0) / (3 * counts.max() or 1.0)
    transform = axes.get_xaxis_transform()
    axes.fill_between(bin_edges, heights, step="post", color=GRAY, linewidth=0, transform=transform)


def _create_labeled_axes(row_names: list[str], bottom_margin: float) -> tuple[Figure, Axes]:
    left_margin = 0.35 + _CHARACTER_WIDTH * max(map(len, row_names))
    return create_axes(_WIDTH, _HEIGHT, bottom_margin, left_margin, top_margin=0.3)


def _plot_bars(grid: ScoreGrid, labels: list[str]) -> Figure:
    names = [truncate_name(name, _MAX_BAR_NAME_LENGTH) for name in grid.axes[0].term_names]
    figure, axes = _create_labeled_axes(names, 0.3)
    positions = np.arange(len(names))
    height = 0.8 / len(labels)
    series = zip(grid.scores, labels, _select_colors(grid), strict=True)
    for index, (scores, label, color) in enumerate(series):
        offsets = positions - 0.4 + index * height
        axes.barh(offsets, scores, height, align="edge", color=color, label=label)
    axes.axvline(0, color="gray", linewidth=0.5)
    axes.set_yticks(positions, names)
    axes.invert_yaxis()
    axes.xaxis.set_major_locator(MaxNLocator(4))
    return figure


def _sample_terms(axis: GridAxis, max_count: int) -> Int64Array:
    """Return up to `max_count` term indices, evenly spaced if the axis is continuous."""
    term_count = len(axis.term_names)
    if not len(axis.peaks):
        return np.arange(min(term_count, max_count))
    return np.linspace(0, term_count - 1, min(term_count, max_count)).round().astype(np.int64)


def _list_ticks(axis: GridAxis, max_peak_count: int) -> tuple[Int64Array, list[str]]:
    terms = _sample_terms(axis, max_peak_count if len(axis.peaks) else len(axis.term_names))
    return terms, [truncate_name(axis.term_names[term], 12) for term in terms]


def _plot_heat_maps(grid: ScoreGrid, class_name: str) -> Figure:
    """Plot the first class. A third axis becomes panels, in one image for speed."""
    # The rows get a categorical axis if one is left, since their labels have the most room.
    order = sorted(range(len(grid.axes)), key=lambda index: len(grid.axes[index].peaks))
    if len(order) == 3 and not len(grid.axes[order[1]].peaks):
        order[:2] = sorted(order[:2], key=lambda index: len(grid.axes[index].term_names))
    *panel_axes, row_axis, column_axis = (grid.axes[index] for index in order)
    scores = np.where(grid.supports > 0, grid.scores[0], np.nan).transpose(order)
    panel_terms = _sample_terms(panel_axes[0], _MAX_PANELS) if panel_axes else np.zeros(1, np.int64)
    panels = scores.reshape(-1, *scores.shape[-2:])[panel_terms]
    limit = float(np.nanmax(abs(panels), initial=0)) or 1.0
    colors = _COLORMAP(panels / (2 * limit) + 0.5, bytes=True)
    gap_colors = np.zeros((*colors.shape[:2], 1, 4), np.uint8)
    image = np.concatenate(np.concatenate([colors, gap_colors], axis=2), axis=1)[:, :-1]

    row_ticks, row_names = _list_ticks(row_axis, _MAX_PEAK_TICKS)
    column_ticks, column_names = _list_ticks(column_axis, 3 if panel_axes else _MAX_PEAK_TICKS)
    is_rotated = bool(panel_axes) or not len(column_axis.peaks)
    bottom_margin = 0.35 + _CHARACTER_WIDTH * (max(map(len, column_names)) if is_rotated else 2)
    figure, axes = _create_labeled_axes(row_names, bottom_margin)
    axes.imshow(image, aspect="auto", origin="lower", interpolation="none")
    axes.spines[:].set_visible(False)
    panel_starts = np.arange(len(panels)) * (panels.shape[2] + 1)
    axes.set_xticks(
        (panel_starts[:, np.newaxis] + column_ticks).ravel(),
        column_names * len(panels),
        rotation=90 * is_rotated,
    )
    axes.set_yticks(row_ticks, row_names)
    axes.tick_params(labelsize=7)
    style = {"fontsize": 8, "horizontalalignment": "center", "verticalalignment": "center"}
    left, bottom, width, height = axes.get_position().bounds
    figure.text(left + width / 2, 0.04, truncate_name(column_axis.name, 40), style)
    figure.text(0.025, bottom + height / 2, truncate_name(row_axis.name, 24), style, rotation=90)
    title = f"{truncate_name(class_name)}: \N{PLUS-MINUS SIGN}{limit:.2g}"
    for panel_axis in panel_axes:
        title += f", by {truncate_name(panel_axis.name, 24)}"
        for start, term in zip(panel_starts, panel_terms, strict=True):
            name = truncate_name(panel_axis.term_names[term], 11)
            center = start + (panels.shape[2] - 1) / 2
            axes.text(center, 1.04, name, style, transform=axes.get_xaxis_transform(), fontsize=7)
    figure.text(left + width / 2, 0.975, title, style)
    return figure
