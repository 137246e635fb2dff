"""Computes the effect of changing one feature, and ranks the features and their categories."""

import numpy as np

from ruleengine.additive.counterfactuals.kernels.args import (
    MAX_PAIR_CATEGORIES,
    NOT_ALLOCATED,
    SearchArgs,
)
from ruleengine.additive.counterfactuals.kernels.bounds import (
    apply_conditions,
    get_margin,
    reset_bounds,
)
from ruleengine.additive.counterfactuals.kernels.grids import (
    GRID_COLUMN,
    allocate_values,
    convert_position,
    interpolate_values,
    is_sampled_by_term,
    write_ranges,
)
from ruleengine.core.kernels.decision_margin import HIGH, LOW
from ruleengine.jit.compile import inline

_VALUE_WORK = 3


@inline
def list_candidates(args: SearchArgs, domain_index: int, redact: bool) -> None:
    """Start a domain's shortlist with every candidate that the caller may see."""
    domain, count = args.space.domains[domain_index], 0
    for candidate_index in range(domain["start"], domain["end"]):
        args.workspace.shortlists[domain["start"] + count] = candidate_index - domain["start"]
        count += not (redact and args.space.candidates[candidate_index]["is_rare"])
    args.workspace.domain_states[domain_index]["shortlist_count"] = count
    args.workspace.progress[0]["work"] += domain["end"] - domain["start"]


@inline
def _reduce_shortlist(args: SearchArgs, domain_index: int) -> None:
    """Keep the categories with the greatest margins, in descending order."""
    workspace, domain = args.workspace, args.space.domains[domain_index]
    shortlist, margins = workspace.shortlists[domain["start"] :], workspace.shortlist_margins
    progress, state = workspace.progress[0], workspace.domain_states[domain_index]
    candidate_count, count = domain["end"] - domain["start"], 0
    profile_start = state["profile_start"]
    for offset in shortlist[: state["shortlist_count"]]:
        if count and progress["work"] > progress["work_limit"]:
            progress["is_exhaustive"] = False
            break
        reset_bounds(args)
        for column in range(len(args.scores)):
            score = workspace.arena[profile_start + column * candidate_count + offset]
            workspace.bounds.scores[LOW, column] += score
            workspace.bounds.scores[HIGH, column] += score
        shortlist[count] = offset
        apply_conditions(args, domain_index, count, count)
        margin, rank = get_margin(args), count
        while rank and margins[rank - 1] < margin:
            shortlist[rank], margins[rank] = shortlist[rank - 1], margins[rank - 1]
            rank -= 1
        shortlist[rank], margins[rank] = offset, margin
        count = min(count + 1, MAX_PAIR_CATEGORIES)
    state["shortlist_count"] = count


@inline
def build_profile(args: SearchArgs, domain_index: int) -> bool:
    """Sum the collected grids at each candidate. Return whether the domain can be searched."""
    workspace, domain = args.workspace, args.space.domains[domain_index]
    state, arena = workspace.domain_states[domain_index], workspace.arena
    candidates = args.space.candidates[domain["start"] : domain["end"]]
    grid_count, width = workspace.progress[0]["grid_count"], len(args.scores)
    value_count = width * len(candidates)
    start = allocate_values(args, value_count, _VALUE_WORK * (1 + grid_count) * value_count)
    if start == NOT_ALLOCATED or not state["shortlist_count"]:
        return False
    profile = arena[start : start + value_count]
    for grid in workspace.set_grids[:grid_count, GRID_COLUMN]:
        axis_index = args.grid_index.axes[grid, 0]
        is_by_term = is_sampled_by_term(args, grid, axis_index)
        for column in range(width):
            grid_start = (
                workspace.grid_starts[grid] + 2 * width + column * workspace.grid_shapes[grid, 0]
            )
            for rank in range(state["shortlist_count"]):
                offset, coordinate = workspace.shortlists[domain["start"] + rank], 1.0 + rank
                if is_by_term:
                    coordinate = convert_position(args, axis_index, candidates[offset]["position"])
                profile[np.uint64(column * len(candidates) + offset)] += interpolate_values(
                    arena, grid_start + int(coordinate), coordinate - int(coordinate)
                )
    ranges = workspace.profile_ranges[domain_index]
    write_ranges(profile, ranges[LOW], ranges[HIGH])
    state["profile_start"] = start
    if not domain["is_numeric"]:
        _reduce_shortlist(args, domain_index)
    return True


@inline
def rank_domains(args: SearchArgs) -> int:
    """Sort the searchable domains by descending margin, separable ones last. Return their number.

    The range of a separable domain is widened to cover all later ones.
    """
    workspace = args.workspace
    states, ranking, ranges = workspace.domain_states, workspace.ranking, workspace.profile_ranges
    count = 0
    for domain_index in range(len(states)):
        if states[domain_index]["profile_start"] == NOT_ALLOCATED:
            continue
        key = (states[domain_index]["is_separable"], -states[domain_index]["margin"])
        rank = count
        while rank and key < (
            states[ranking[rank - 1]]["is_separable"],
            -states[ranking[rank - 1]]["margin"],
        ):
            ranking[rank] = ranking[rank - 1]
            rank -= 1
        ranking[rank] = domain_index
        workspace.progress[0]["work"] += count - rank
        count += 1
    for rank in range(count - 2, -1, -1):
        current, following = ranges[ranking[rank]], ranges[ranking[rank + 1]]
        for column in range(len(args.scores) * states[ranking[rank]]["is_separable"]):
            current[LOW, column] = min(current[LOW, column], following[LOW, column])
            current[HIGH, column] = max(current[HIGH, column], following[HIGH, column])
    return count
