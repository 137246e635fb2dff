"""Selects the candidate competitors of an online rule base, regardless of its segments."""

import numpy as np

from ruleengine.rules.competitors import Candidates, select_candidates
from ruleengine.rules.kernels.segments import repack_antecedents
from ruleengine.rules.online.state import OnlineState, has_same_packing
from ruleengine.rules.reasons import CompetingRules, make_rule_candidates


def build_online_competitors(state: OnlineState) -> CompetingRules:
    """Select from each segment and then from both. A deleted rule has weight 0, so is skipped."""
    layout, class_count = state.layout, len(state.manifest.classes)
    base, delta = state.segments.base, state.segments.delta
    selections = []
    for segment, rule_count in ((base, len(base.is_active)), (delta, state.delta_size)):
        tree = segment.search_tree
        rules = make_rule_candidates(
            tree.rules[:rule_count],
            segment.rule_stats[:rule_count],
            segment.consequents[:rule_count],
        )
        if not has_same_packing(tree.layout, layout):
            rules = rules._replace(codes=repack_antecedents(tree.layout, rules.codes, layout)[0])
        selections.append(select_candidates(rules, layout.masks.shape[1], class_count))
    union = Candidates._make(map(np.concatenate, zip(*selections, strict=True)))
    return CompetingRules(layout, union, class_count)
