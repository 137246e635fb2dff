"""Plots a rule base's membership functions and its map tasks."""

import numpy as np
from matplotlib.ticker import MaxNLocator

from ruleengine.core.features import ContinuousFeature
from ruleengine.report.figures import (
    BLUE,
    GRAY,
    ORANGE,
    create_axes,
    encode_data_uri,
    format_legend_label,
)
from ruleengine.report.statistics import compute_plot_range
from ruleengine.rules.curves import compute_term_degrees
from ruleengine.rules.kernels.layout import FIRST_TERM, build_layout
from ruleengine.utils.typing import Int64Array

_CURVE_POINT_COUNT = 120
_MAX_LEGEND_LABELS = 7
_MIN_PLOTTED_DEGREE = 0.002


def plot_membership_functions(feature: ContinuousFeature, histogram: Int64Array) -> str:
    """Plot a feature's membership functions over a histogram of its values."""
    low, high = compute_plot_range(feature)
    vertices = [
        vertex
        for label in feature.labels
        for vertex in (label.left, label.peak, label.right)
        if vertex is not None
    ]
    values = np.union1d(np.linspace(low, high, _CURVE_POINT_COUNT), np.clip(vertices, low, high))
    figure, axes = create_axes(4.4, 2.2, 0.3)
    bin_edges = np.linspace(low, high, len(histogram) + 1)
    axes.stairs(histogram / histogram.max(initial=1), bin_edges, fill=True, color=GRAY)
    has_legend = len(feature.labels) <= _MAX_LEGEND_LABELS
    color, line_width = (None, 1.5) if has_legend else (BLUE, 0.6)
    layout = build_layout([feature])
    for term, label in enumerate(feature.labels, FIRST_TERM):
        degrees = compute_term_degrees(layout, term, values)
        # One more point on each side, so that the curve reaches the axis.
        mask = np.convolve(degrees > _MIN_PLOTTED_DEGREE, np.ones(3), "same") > 0
        name = format_legend_label(label.name)
        axes.plot(values[mask], degrees[mask], color=color, linewidth=line_width, label=name)
    axes.set(xlim=(low, high), ylim=(0, 1.38 if has_legend else 1.05), yticks=[0, 0.5, 1])
    axes.xaxis.set_major_locator(MaxNLocator(6))
    if has_legend:
        axes.legend(
            loc="upper center", ncols=4, fontsize=7, frameon=False, borderaxespad=0, handlelength=1
        )
    return encode_data_uri(figure)


def plot_map_rule_counts(kept_counts: list[int], dropped_counts: list[int]) -> str:
    """Plot the number of rules that each map task kept and dropped, as stacked bars."""
    figure, axes = create_axes(9, 2.6, 0.5)
    edges = np.arange(len(kept_counts) + 1) + 0.5
    totals = np.add(kept_counts, dropped_counts)
    axes.stairs(totals, edges, fill=True, color=ORANGE, label="dropped for their weight")
    axes.stairs(kept_counts, edges, fill=True, color=BLUE, label="kept")
    axes.set(xlabel="map", xlim=(edges[0], edges[-1]), ylim=(0, 1.25 * max(1, totals.max())))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend(loc="upper right", ncols=2, fontsize=8, frameon=False, borderaxespad=0)
    return encode_data_uri(figure)
