"""Branch and bound over the values of one set of features. A box has an interval for each."""

import numpy as np

from ruleengine.additive.counterfactuals.kernels.args import (
    IMPROVEMENT_WORK,
    MAX_TRIPLE_CATEGORIES,
    SearchArgs,
)
from ruleengine.additive.counterfactuals.kernels.bounds import (
    Interval,
    add_grid,
    add_profile,
    apply_conditions,
    get_margin,
    reset_approximation,
    reset_bounds,
    tighten_bounds,
)
from ruleengine.core.kernels.decision_margin import HIGH, LOW, MIN_MARGIN
from ruleengine.jit.compile import inline

# A change of several features is replaced only by one whose distance is smaller by this much.
DISTANCE_TOLERANCE = 0.002

# For each round, after its first solution. Otherwise it would improve in many small increments.
_LATER_TOLERANCES = (32 * DISTANCE_TOLERANCE, 4 * DISTANCE_TOLERANCE, DISTANCE_TOLERANCE)
_NO_SPLIT = -1
_NODE_WORK = 100
_REFINEMENT_WORK = 100_000  # may be spent beyond the limit
_CONDITION_PRIORITY = 1e3


@inline
def _compute_distance(args: SearchArgs, slot: int, interval: Interval) -> float:
    """Return the least distance of a value in `interval`."""
    state = args.workspace.domain_states[args.workspace.set_domains[slot]]
    change = max(interval["low"] - state["origin"], state["origin"] - interval["high"], 0.0)
    return float(state["min_distance"] + state["scale"] * change)


@inline
def _trim_interval(args: SearchArgs, slot: int, interval: Interval, max_distance: float) -> None:
    """Remove the segments at both ends of `interval` that lie beyond `max_distance`."""
    domain_index = args.workspace.set_domains[slot]
    domain, state = args.space.domains[domain_index], args.workspace.domain_states[domain_index]
    if not domain["is_numeric"]:
        return
    candidates = args.space.candidates[domain["start"] :]
    radius = (max_distance - state["min_distance"]) / state["scale"]
    index = int(interval["low_index"]) + 1
    while index < interval["high_index"] and candidates[index]["value"] < state["origin"] - radius:
        interval["low_index"], interval["low"] = index, candidates[index]["value"]
        index += 1
    index = int(np.ceil(interval["high_index"])) - 1
    while index > interval["low_index"] and candidates[index]["value"] > state["origin"] + radius:
        interval["high_index"], interval["high"] = index, candidates[index]["value"]
        index -= 1


@inline
def _distribute_priority(args: SearchArgs, set_grid_index: int, grid_width: float) -> None:
    """Attribute the width of a grid's range to its slots, in proportion to the box's extent."""
    workspace, total_extent = args.workspace, 0.0
    for coordinates in workspace.coordinates:
        total_extent += coordinates[HIGH] - coordinates[LOW]
    for dimension in range(len(workspace.coordinates)):
        extent = workspace.coordinates[dimension, HIGH] - workspace.coordinates[dimension, LOW]
        if extent > 0.0:
            slot = workspace.set_grids[set_grid_index, dimension]
            workspace.priorities[slot] += grid_width * extent / total_extent


@inline
def _evaluate_box(args: SearchArgs, box_index: int, max_distance: float) -> bool:
    """Write the box's node, and return whether it may hold a solution within `max_distance`."""
    workspace = args.workspace
    progress, node, box = (
        workspace.progress[0],
        workspace.nodes[box_index],
        workspace.boxes[box_index],
    )
    priorities, change_count = workspace.priorities, progress["change_count"]
    distance = 0.0
    for slot in range(change_count):
        distance += _compute_distance(args, slot, box[slot])
    if distance >= max_distance:
        return False
    progress["work"] += _NODE_WORK
    reset_bounds(args)
    reset_approximation(args)
    for slot in range(change_count):
        domain_index, interval = workspace.set_domains[slot], box[slot]
        slot_distance = max_distance - distance + _compute_distance(args, slot, interval)
        _trim_interval(args, slot, interval, slot_distance)
        priority = add_profile(args, slot, interval)
        last_rank = int(np.ceil(interval["high_index"]))
        if apply_conditions(args, domain_index, int(interval["low_index"]), last_rank):
            priority += _CONDITION_PRIORITY
        scale = workspace.domain_states[domain_index]["scale"]
        priorities[slot] = priority + scale * (interval["high"] - interval["low"])
    for set_grid_index in range(progress["grid_count"]):
        grid_width = add_grid(args, set_grid_index, box_index)
        _distribute_priority(args, set_grid_index, grid_width)
    tighten_bounds(args, max_distance - distance)
    node["distance"], node["margin"], node["split_slot"] = distance, get_margin(args), _NO_SPLIT
    max_priority = -1.0
    for slot in range(change_count):
        is_numeric = args.space.domains[workspace.set_domains[slot]]["is_numeric"]
        priority = priorities[slot] if is_numeric else np.inf
        if box[slot]["low_index"] < box[slot]["high_index"] and priority > max_priority:
            node["split_slot"], max_priority = slot, priority
    return bool(node["margin"] > MIN_MARGIN)


@inline
def _multiply_step(multiple: float, step: float) -> float:
    """Return the float nearest to the decimal product, which multiplying by 0.1 would miss."""
    return multiple * step if step >= 1.0 else float(multiple / np.rint(1.0 / step))


@inline
def _split_interval(args: SearchArgs, slot: int, lower: Interval, upper: Interval) -> None:
    """Reduce two copies of an interval to its disjoint halves."""
    domain = args.space.domains[args.workspace.set_domains[slot]]
    index = (int(lower["low_index"]) + int(np.ceil(lower["high_index"]))) >> 1
    if not domain["is_numeric"]:
        lower["high_index"], upper["low_index"] = index, index + 1
        return
    candidates = args.space.candidates[domain["start"] + index :]
    start, end, step = candidates[0]["value"], candidates[1]["value"], candidates[0]["step"]
    low, high = max(lower["low"], start), min(lower["high"], end)
    middle = start if index > lower["low_index"] else low / 2 + high / 2
    multiple = np.rint(middle / step)
    multiple -= _multiply_step(multiple, step) > middle
    below, above = _multiply_step(multiple, step), _multiply_step(multiple + 1.0, step)
    below = below if low < below < high else low
    above = above if below < above < high else high
    lower["high"], lower["high_index"] = below, index + (below - start) / (end - start)
    upper["low"], upper["low_index"] = above, index + (above - start) / (end - start)


@inline
def _copy_box(args: SearchArgs, source_index: int, target_index: int) -> None:
    workspace = args.workspace
    workspace.nodes[target_index] = workspace.nodes[source_index]
    for slot in range(workspace.progress[0]["change_count"]):
        workspace.boxes[target_index, slot] = workspace.boxes[source_index, slot]


@inline
def _should_swap(args: SearchArgs, top: int) -> bool:
    """Return whether the box below the top of the stack is the one to search first."""
    lower, upper = args.workspace.nodes[top - 1], args.workspace.nodes[top]
    # Until there is a solution, finding any matters more than finding the nearest.
    has_solution = args.workspace.progress[0]["best_distance"] < np.inf
    if lower["margin"] == upper["margin"] or (
        has_solution and lower["distance"] != upper["distance"]
    ):
        return bool(lower["distance"] < upper["distance"])
    return bool(lower["margin"] > upper["margin"])


@inline
def _record_solution(args: SearchArgs, box_index: int) -> None:
    workspace = args.workspace
    progress = workspace.progress[0]
    if progress["change_count"] > 1:
        progress["work_limit"] = min(progress["work_limit"], progress["work"] + IMPROVEMENT_WORK)
    progress["best_distance"] = workspace.nodes[box_index]["distance"]
    for slot in range(workspace.progress[0]["change_count"]):
        interval, domain_index = workspace.boxes[box_index, slot], workspace.set_domains[slot]
        domain, value = args.space.domains[domain_index], interval["low"]
        if not domain["is_numeric"]:
            offset = workspace.shortlists[domain["start"] + int(interval["low_index"])]
            value = args.space.candidates[domain["start"] + offset]["value"]
        workspace.best_box[slot] = interval
        args.buffers.domain_indices[slot], args.buffers.values[slot] = domain_index, value


@inline
def _search_box(args: SearchArgs, tolerances: tuple[float, float], extra_work: int) -> None:
    """Search the box at the bottom of the stack, depth first.

    `tolerances` apply before and after its first solution.
    """
    workspace, tolerance = args.workspace, tolerances[0]
    progress, nodes = workspace.progress[0], workspace.nodes
    size, new_count = 0, 1  # the numbers of evaluated boxes, and of those above them
    while size + new_count:
        first_new = size
        for box_index in range(first_new, first_new + new_count):
            if _evaluate_box(args, box_index, progress["best_distance"] - tolerance):
                if box_index != size:
                    _copy_box(args, box_index, size)
                size += 1
        if size == first_new + 2 and _should_swap(args, size - 1):
            _copy_box(args, size - 2, size)
            _copy_box(args, size - 1, size - 2)
            _copy_box(args, size, size - 1)
        new_count = 0
        if not size:
            return
        if progress["work"] > progress["work_limit"] + extra_work or size + 2 > len(nodes):
            progress["is_exhaustive"] = False
            return
        size -= 1
        slot = nodes[size]["split_slot"]
        if nodes[size]["distance"] >= progress["best_distance"] - tolerance:
            continue
        if slot == _NO_SPLIT:
            _record_solution(args, size)
            tolerance = tolerances[1]
        else:
            _copy_box(args, size, size + 1)
            _split_interval(
                args, slot, workspace.boxes[size + 1, slot], workspace.boxes[size, slot]
            )
            new_count = 2


@inline
def _write_root_box(args: SearchArgs, free_slot: int) -> None:
    """Write the whole domains or, with a `free_slot`, fix the others at the best solution."""
    workspace = args.workspace
    change_count = workspace.progress[0]["change_count"]
    for slot in range(change_count):
        if 0 <= free_slot != slot:
            workspace.boxes[0, slot] = workspace.best_box[slot]
            continue
        interval, domain_index = workspace.boxes[0, slot], workspace.set_domains[slot]
        domain = args.space.domains[domain_index]
        candidate_count = workspace.domain_states[domain_index]["shortlist_count"]
        if change_count == 3 and not domain["is_numeric"]:
            candidate_count = min(candidate_count, MAX_TRIPLE_CATEGORIES)
        interval["low_index"], interval["high_index"] = 0, candidate_count - 1
        interval["low"] = args.space.candidates[domain["start"]]["value"]
        interval["high"] = args.space.candidates[domain["end"] - 1]["value"]


@inline
def search_set(args: SearchArgs) -> None:
    """Search the current set in rounds, until one of them finds no better solution.

    After each round, each change is reduced as far as the others allow.
    """
    progress = args.workspace.progress[0]
    is_single = progress["change_count"] == 1
    for later_tolerance in _LATER_TOLERANCES:
        previous_distance = progress["best_distance"]
        for free_slot in range(-1, progress["change_count"]):
            _write_root_box(args, free_slot)
            is_exact = is_single or free_slot >= 0
            tolerances = (0.0, 0.0) if is_exact else (DISTANCE_TOLERANCE, later_tolerance)
            _search_box(args, tolerances, _REFINEMENT_WORK if free_slot >= 0 else 0)
            if is_single or progress["best_distance"] == previous_distance:
                return
