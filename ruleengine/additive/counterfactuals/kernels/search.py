"""Enumerates the sets of one, two and three features, until one of them changes the decision."""

import numpy as np

from ruleengine.additive.counterfactuals.kernels.args import NOT_ALLOCATED, WORK_LIMITS, SearchArgs
from ruleengine.additive.counterfactuals.kernels.bounds import get_margin, reset_bounds
from ruleengine.additive.counterfactuals.kernels.boxes import DISTANCE_TOLERANCE, search_set
from ruleengine.additive.counterfactuals.kernels.grids import GRID_COLUMN, collect_grids
from ruleengine.additive.counterfactuals.kernels.profiles import (
    build_profile,
    list_candidates,
    rank_domains,
)
from ruleengine.core.counterfactuals import MAX_CHANGES
from ruleengine.core.kernels.decision_margin import HIGH, LOW, MIN_MARGIN
from ruleengine.jit.compile import KernelArgs, inline, kernel

_SET_WORK = 30
_MAX_SCORE = 300.0  # stands for any score; `exp` of it is finite
_TIE_BREAK_SCALE = 1e-6  # orders the replacements of a missing number


@inline
def _initialize_workspace(args: SearchArgs, decision_index: int) -> None:
    workspace, condition_rules = args.workspace, args.space.decision_rules.condition_rules
    progress = workspace.progress[0]
    progress["decision_index"], progress["reference_class"] = decision_index, 0
    progress["work"], progress["arena_size"] = 0, 0
    progress["best_distance"], progress["is_exhaustive"] = np.inf, True
    for column in range(len(args.scores)):
        if args.scores[column] > args.scores[progress["reference_class"]]:
            progress["reference_class"] = column
    workspace.grid_starts[:] = NOT_ALLOCATED
    workspace.unmet_counts[:] = 0
    for condition in range(len(condition_rules)):
        workspace.unmet_counts[condition_rules[condition]] += not args.buffers.is_met[condition]
    for domain_index in range(len(args.space.domains)):
        domain, state = args.space.domains[domain_index], workspace.domain_states[domain_index]
        value = args.buffers.row[0, domain["feature_index"]]
        if domain["is_numeric"] and not np.isnan(value):
            state["min_distance"], state["scale"], state["origin"] = 0.0, domain["scale"], value
        else:
            state["min_distance"], state["origin"] = 1.0, domain["typical_value"]
            state["scale"] = _TIE_BREAK_SCALE * domain["scale"]
        state["profile_start"] = NOT_ALLOCATED
        workspace.ranking[domain_index] = domain_index


@inline
def _relax_conditions(args: SearchArgs, domain_index: int) -> None:
    """Let a domain's conditions be either met or unmet."""
    domain, bounds = args.space.domains[domain_index], args.workspace.bounds
    for condition in range(domain["condition_start"], domain["condition_end"]):
        rule_index = args.space.decision_rules.condition_rules[condition]
        bounds.unmet_counts[rule_index] -= not args.buffers.is_met[condition]
        bounds.is_uncertain[rule_index] = True
    args.workspace.progress[0]["work"] += domain["condition_end"] - domain["condition_start"]


@inline
def _is_decision_fixed(args: SearchArgs) -> bool:
    """Return whether the immutable fields alone determine the decision."""
    reset_bounds(args)
    args.workspace.bounds.scores[LOW, :] = -_MAX_SCORE
    args.workspace.bounds.scores[HIGH, :] = _MAX_SCORE
    for domain_index in range(len(args.space.domains)):
        _relax_conditions(args, domain_index)
    return get_margin(args) <= MIN_MARGIN


@inline
def _compute_set_margin(args: SearchArgs) -> float:
    """Bound the margin of the current set, from the ranges of its whole profiles and grids."""
    workspace, width = args.workspace, len(args.scores)
    progress, scores = workspace.progress[0], workspace.bounds.scores
    reset_bounds(args)
    for domain_index in workspace.set_domains[: progress["change_count"]]:
        _relax_conditions(args, domain_index)
        for column in range(width):
            scores[LOW, column] += workspace.profile_ranges[domain_index, LOW, column]
            scores[HIGH, column] += workspace.profile_ranges[domain_index, HIGH, column]
    for grid in workspace.set_grids[: progress["grid_count"], GRID_COLUMN]:
        for column in range(width):
            scores[LOW, column] += workspace.arena[workspace.grid_starts[grid] + column]
            scores[HIGH, column] += workspace.arena[workspace.grid_starts[grid] + width + column]
    return get_margin(args)


@inline
def _select_set(args: SearchArgs) -> float:
    """Write `set_domains` for `set_ranks`, and return the least distance of changing them."""
    workspace, domains = args.workspace, args.space.domains
    set_domains, distance = workspace.set_domains, 0.0
    for set_index in range(workspace.progress[0]["change_count"]):
        domain_index, slot = workspace.ranking[workspace.set_ranks[set_index]], set_index
        feature_index = domains[domain_index]["feature_index"]
        while slot and domains[set_domains[slot - 1]]["feature_index"] > feature_index:
            set_domains[slot] = set_domains[slot - 1]
            slot -= 1
        set_domains[slot] = domain_index
        distance += workspace.domain_states[domain_index]["min_distance"]
    return distance


@inline
def _visit_set(args: SearchArgs, redact: bool) -> bool:
    """Search the set at `set_ranks`. Return false if its ranges rule out another decision."""
    workspace = args.workspace
    progress = workspace.progress[0]
    is_single = progress["change_count"] == 1
    progress["work"] += _SET_WORK
    max_distance = progress["best_distance"] - (0.0 if is_single else DISTANCE_TOLERANCE)
    if _select_set(args) >= max_distance:
        return True
    if is_single:
        list_candidates(args, workspace.set_domains[0], redact)
    if not collect_grids(args):
        return True
    if is_single:
        if not build_profile(args, workspace.set_domains[0]):
            return True
        progress["grid_count"] = 0
    margin = _compute_set_margin(args)
    if is_single:
        workspace.domain_states[workspace.set_domains[0]]["margin"] = margin
    if margin > MIN_MARGIN:
        search_set(args)
    return is_single or margin > MIN_MARGIN


@inline
def _advance_ranks(args: SearchArgs, domain_count: int, is_ruled_out: bool) -> bool:
    """Move to the next set in lexicographic order, and return whether there is one.

    The range of a separable domain covers the later ones, so a set that is ruled out also rules out
    the sets that replace its separable domains by later ones.
    """
    workspace = args.workspace
    ranks, change_count = workspace.set_ranks, workspace.progress[0]["change_count"]
    index = change_count - 1
    while is_ruled_out and index >= 0:
        if not workspace.domain_states[workspace.ranking[ranks[index]]]["is_separable"]:
            break
        is_ruled_out = index > 0 and ranks[index] == ranks[index - 1] + 1
        index -= 1
    while index >= 0 and ranks[index] + change_count - index >= domain_count:
        index -= 1
    if index < 0:
        return False
    ranks[index] += 1
    for later_index in range(index + 1, change_count):
        ranks[later_index] = ranks[later_index - 1] + 1
    return True


@kernel
def pack_search_args(args: SearchArgs) -> KernelArgs[SearchArgs]:
    """Pack `args` without copying its arrays. `SearchArgs` gives their shapes."""
    return KernelArgs(args)


@kernel
def search_changes(
    packed_args: KernelArgs[SearchArgs], decision_index: int, redact: bool
) -> tuple[int, bool]:
    """Implement `SearchFunction`, for the example whose memberships and scores are in the args."""
    args = packed_args.items
    _initialize_workspace(args, decision_index)
    progress, domain_count = args.workspace.progress[0], len(args.space.domains)
    if _is_decision_fixed(args):
        return 0, True
    for change_count in range(1, MAX_CHANGES + 1):
        progress["change_count"] = change_count
        progress["work_limit"] = WORK_LIMITS[change_count - 1]
        if change_count == 2:
            domain_count = rank_domains(args)
        for index in range(change_count):
            args.workspace.set_ranks[index] = index
        has_set = change_count <= domain_count
        while has_set and progress["work"] <= progress["work_limit"]:
            has_set = _advance_ranks(args, domain_count, not _visit_set(args, redact))
        progress["is_exhaustive"] &= not has_set
        if progress["best_distance"] < np.inf:
            return change_count, progress["is_exhaustive"]
    return 0, progress["is_exhaustive"]
