"""Bounds the scores and the policy's conditions over a box, which has an interval for each slot.

There are two bounds on the scores. The sum of the ranges of the profiles and grids is the tighter
one in a large box. A multilinear approximation converges faster, and can also exclude the part of
the box that is too distant.
"""

from typing import Any

import numpy as np

from ruleengine.additive.counterfactuals.kernels.args import CORNER_COUNT, SearchArgs
from ruleengine.additive.counterfactuals.kernels.grids import (
    GRID_COLUMN,
    convert_position,
    interpolate_values,
)
from ruleengine.core.counterfactuals import MAX_CHANGES
from ruleengine.core.kernels.decision_margin import HIGH, LOW, compute_margin
from ruleengine.jit.compile import inline
from ruleengine.utils.typing import Float64Array

type Interval = Any  # a record of INTERVAL_DTYPE

_THRESHOLD_WORK = 8
_GRID_WORK = 40
_LINE_WORK = 8
_CORNER_WORK = 6


@inline
def reset_bounds(args: SearchArgs) -> None:
    """Set the bounds to the scores and the conditions of the example."""
    workspace, rules = args.workspace, args.space.decision_rules
    bounds, progress, width = workspace.bounds, workspace.progress[0], len(args.scores)
    reference_score = args.scores[progress["reference_class"]] if width > 1 else 0.0
    for column in range(width):
        bounds.scores[LOW, column] = args.scores[column] - reference_score
        bounds.scores[HIGH, column] = args.scores[column] - reference_score
    for rule_index in range(len(rules.rules)):
        bounds.unmet_counts[rule_index] = workspace.unmet_counts[rule_index]
        bounds.is_uncertain[rule_index] = False
    progress["work"] += 2 * len(rules.rules) + _THRESHOLD_WORK * width * (1 + len(rules.thresholds))


@inline
def get_margin(args: SearchArgs) -> float:
    decision_index = args.workspace.progress[0]["decision_index"]
    return compute_margin(args.space.decision_rules, args.workspace.bounds, decision_index)


@inline
def apply_conditions(args: SearchArgs, domain_index: int, first_rank: int, last_rank: int) -> bool:
    """Evaluate a domain's conditions on a range of its shortlist. Return whether any is mixed."""
    space, workspace = args.space, args.workspace
    domain, has_mixed_condition = space.domains[domain_index], False
    match_start = domain["match_start"]
    for condition in range(domain["condition_start"], domain["condition_end"]):
        match_count = 0
        for rank in range(first_rank, last_rank + 1):
            match_count += space.matches[match_start + workspace.shortlists[domain["start"] + rank]]
        match_start += domain["end"] - domain["start"]
        rule_index = space.decision_rules.condition_rules[condition]
        was_unmet = int(not args.buffers.is_met[condition])
        workspace.bounds.unmet_counts[rule_index] += int(match_count == 0) - was_unmet
        is_mixed = 0 < match_count <= last_rank - first_rank
        workspace.bounds.is_uncertain[rule_index] |= is_mixed
        has_mixed_condition |= is_mixed
        workspace.progress[0]["work"] += last_rank - first_rank + 4
    return has_mixed_condition


@inline
def reset_approximation(args: SearchArgs) -> None:
    """Start the approximation from the scores that `reset_bounds` has set."""
    workspace = args.workspace
    workspace.corner_distances[:] = 0.0
    for column in range(len(args.scores)):
        workspace.corner_scores[column, :] = 0.0
        workspace.residuals[LOW, column] = workspace.bounds.scores[LOW, column]
        workspace.residuals[HIGH, column] = workspace.bounds.scores[HIGH, column]


@inline
def _add_range(ranges: Float64Array, column: int, low: float, high: float) -> None:
    ranges[LOW, column] += low
    ranges[HIGH, column] += high


@inline
def _add_line(corner_values: Float64Array, slot: int, first: float, last: float) -> None:
    for corner in range(CORNER_COUNT):
        corner_values[corner] += last if corner >> slot & 1 else first


@inline
def add_profile(args: SearchArgs, slot: int, interval: Interval) -> float:
    """Add a slot's profile to both bounds, and return the greatest width of its range."""
    workspace, domain_index = args.workspace, args.workspace.set_domains[slot]
    domain, state = args.space.domains[domain_index], workspace.domain_states[domain_index]
    shortlist, arena = workspace.shortlists[domain["start"] :], workspace.arena
    candidates = args.space.candidates[domain["start"] :]
    first_rank, last_rank = int(interval["low_index"]), int(interval["high_index"])
    length = interval["high"] - interval["low"] if domain["is_numeric"] else 0.0
    if state["origin"] <= interval["low"]:
        _add_line(workspace.corner_distances, slot, 0.0, state["scale"] * length)
    elif state["origin"] >= interval["high"]:
        _add_line(workspace.corner_distances, slot, state["scale"] * length, 0.0)
    start, max_width = state["profile_start"], 0.0
    for column in range(len(args.scores)):
        first = interpolate_values(
            arena, start + shortlist[first_rank], interval["low_index"] - first_rank
        )
        last = interpolate_values(
            arena, start + shortlist[last_rank], interval["high_index"] - last_rank
        )
        low, high = min(first, last), max(first, last)
        slope = (last - first) / length if length else 0.0
        min_residual = max_residual = 0.0
        for rank in range(np.uint64(first_rank + 1), np.uint64(last_rank + 1)):
            value = arena[np.uint64(start + shortlist[rank])]
            residual = value - first - slope * (candidates[rank]["value"] - interval["low"])
            low, high = min(low, value), max(high, value)
            min_residual, max_residual = min(min_residual, residual), max(max_residual, residual)
        _add_range(workspace.bounds.scores, column, low, high)
        _add_range(workspace.residuals, column, min_residual, max_residual)
        _add_line(workspace.corner_scores[column], slot, first, last if length else first)
        max_width = max(max_width, high - low)
        start += domain["end"] - domain["start"]
    workspace.progress[0]["work"] += len(args.scores) * 2 * (last_rank - first_rank + 4)
    return max_width


@inline
def _convert_index(args: SearchArgs, axis_index: int, domain_index: int, index: float) -> float:
    """Return the coordinate in an interaction's grid of an index into a domain's shortlist."""
    domain, candidates = args.space.domains[domain_index], args.space.candidates
    if not domain["is_numeric"]:
        return 1.0 + index
    candidate_index, fraction = domain["start"] + int(index), index - int(index)
    position = candidates[candidate_index]["position"]
    if fraction > 0.0:
        position += fraction * (candidates[candidate_index + 1]["position"] - position)
    return convert_position(args, axis_index, position)


@inline
def _write_coordinates(args: SearchArgs, set_grid_index: int, box_index: int) -> bool:
    """Write the box's extent in a grid, and return whether the grid is multilinear there."""
    workspace, is_multilinear = args.workspace, True
    set_grid = workspace.set_grids[set_grid_index]
    for dimension in range(MAX_CHANGES):
        slot, coordinates = set_grid[dimension], workspace.coordinates[dimension]
        coordinates[LOW] = coordinates[HIGH] = 0.0
        if slot < 0:
            continue
        axis_index = args.grid_index.axes[set_grid[GRID_COLUMN], dimension]
        interval, domain_index = workspace.boxes[box_index, slot], workspace.set_domains[slot]
        low = _convert_index(args, axis_index, domain_index, interval["low_index"])
        high = _convert_index(args, axis_index, domain_index, interval["high_index"])
        coordinates[LOW], coordinates[HIGH] = low, high
        # An interval that ends on a peak of the axis may continue on its shoulder.
        is_inside_cell = int(low) < low and high < int(low) + 1
        is_multilinear &= high <= int(low) + 1
        is_one_segment = interval["high_index"] <= int(interval["low_index"]) + 1
        is_numeric = args.space.domains[domain_index]["is_numeric"]
        is_multilinear &= low == high or is_inside_cell or (is_one_segment and is_numeric)
    return is_multilinear


@inline
def _clip_sample(sample: int, low: float, high: float) -> tuple[int, float]:
    coordinate = min(max(float(sample), low), high)
    return int(coordinate), coordinate - int(coordinate)


@inline
def _sample_grid(args: SearchArgs, grid: int, column: int) -> tuple[float, float]:
    """Return a grid's range within `coordinates`, and keep the ends of lines in `samples`.

    The grid is multilinear in each cell, so its extremes lie on the corners of the clipped cells.
    """
    workspace, arena, line = args.workspace, args.workspace.arena, args.workspace.line_values
    line_size = workspace.grid_shapes[grid, 0]
    plane_size = line_size * workspace.grid_shapes[grid, 1]
    start = workspace.grid_starts[grid] + 2 * len(args.scores)
    start += column * plane_size * workspace.grid_shapes[grid, 2]
    lows, highs = workspace.coordinates[:, LOW], workspace.coordinates[:, HIGH]
    first, last = int(lows[0]), int(highs[0])
    first_fraction, last_fraction = lows[0] - first, highs[0] - last
    value_count = np.uint64(int(np.ceil(highs[0])) + 1 - first)
    low, high, line_count = np.inf, -np.inf, 0
    for third_sample in range(int(lows[2]), int(np.ceil(highs[2])) + 1):
        third, third_fraction = _clip_sample(third_sample, lows[2], highs[2])
        for second_sample in range(int(lows[1]), int(np.ceil(highs[1])) + 1):
            second, second_fraction = _clip_sample(second_sample, lows[1], highs[1])
            offset = np.uint64(start + third * plane_size + second * line_size + first)
            values = arena[offset:]
            if second_fraction > 0.0 or third_fraction > 0.0:
                second_stride = np.uint64(line_size * (second_fraction > 0.0))
                third_stride = np.uint64(plane_size * (third_fraction > 0.0))
                diagonal_stride = second_stride + third_stride
                for index in range(value_count):
                    lower, upper = values[index], values[index + third_stride]
                    lower += second_fraction * (values[index + second_stride] - lower)
                    upper += second_fraction * (values[index + diagonal_stride] - upper)
                    line[index] = lower + third_fraction * (upper - lower)
                values = line
            first_value = interpolate_values(values, 0, first_fraction)
            last_value = interpolate_values(values, last - first, last_fraction)
            low, high = min(low, first_value, last_value), max(high, first_value, last_value)
            for index in range(np.uint64(1), np.uint64(last - first + 1)):
                low, high = min(low, values[index]), max(high, values[index])
            samples = workspace.samples[line_count & (CORNER_COUNT // 2 - 1)]
            samples[LOW], samples[HIGH] = first_value, last_value
            line_count += 1
    workspace.progress[0]["work"] += line_count * (_LINE_WORK + int(value_count))
    return low, high


@inline
def _add_samples(args: SearchArgs, set_grid_index: int, column: int) -> None:
    """Add the samples of a multilinear grid to the corners that they belong to."""
    workspace = args.workspace
    slots, coordinates = workspace.set_grids[set_grid_index], workspace.coordinates
    has_two_seconds = int(coordinates[1, HIGH] > int(coordinates[1, LOW]))
    has_two_thirds = int(coordinates[2, HIGH] > int(coordinates[2, LOW]))
    first_slot, second_slot, third_slot = slots[0], slots[1], max(slots[2], 0)
    for corner in range(1 << workspace.progress[0]["change_count"]):
        line_index = corner >> second_slot & has_two_seconds
        line_index += (corner >> third_slot & has_two_thirds) << has_two_seconds
        sample = workspace.samples[line_index, corner >> first_slot & 1]
        workspace.corner_scores[column, corner] += sample


@inline
def add_grid(args: SearchArgs, set_grid_index: int, box_index: int) -> float:
    """Add an interaction to both bounds, and return the greatest width of its range."""
    workspace, max_width = args.workspace, 0.0
    is_multilinear = _write_coordinates(args, set_grid_index, box_index)
    for column in range(len(args.scores)):
        low, high = _sample_grid(args, workspace.set_grids[set_grid_index, GRID_COLUMN], column)
        _add_range(workspace.bounds.scores, column, low, high)
        if is_multilinear:
            _add_samples(args, set_grid_index, column)
        else:
            _add_range(workspace.residuals, column, low, high)
        max_width = max(max_width, high - low)
    workspace.progress[0]["work"] += _GRID_WORK + _LINE_WORK * len(args.scores)
    return max_width


@inline
def tighten_bounds(args: SearchArgs, max_distance: float) -> None:
    """Intersect the bounds with the approximation's range up to a `corner_distances` limit.

    Scores and distances are the same convex combination of the corners, so each extreme is at a
    corner within the limit, or where the line from there to another corner reaches the limit.
    """
    workspace = args.workspace
    distances, scores = workspace.corner_distances, workspace.bounds.scores
    corner_count = 1 << workspace.progress[0]["change_count"]
    for column in range(len(args.scores)):
        corner_scores, low, high = workspace.corner_scores[column], np.inf, -np.inf
        for near in range(corner_count):
            if distances[near] > max_distance:
                continue
            low, high = min(low, corner_scores[near]), max(high, corner_scores[near])
            for far in range(corner_count):
                if distances[far] > max_distance:
                    fraction = (max_distance - distances[near]) / (distances[far] - distances[near])
                    score = corner_scores[near]
                    score += fraction * (corner_scores[far] - score)
                    low, high = min(low, score), max(high, score)
        scores[LOW, column] = max(scores[LOW, column], low + workspace.residuals[LOW, column])
        scores[HIGH, column] = min(scores[HIGH, column], high + workspace.residuals[HIGH, column])
    workspace.progress[0]["work"] += _CORNER_WORK * corner_count * len(args.scores)
