"""Graph difference, node strength and graph strength (Huong and Lan, Definitions 3 to 5)."""

import math
from itertools import groupby

from ruleengine.complex.graph import GraphNode, RuleGraph
from ruleengine.complex.layout import MembershipLookup
from ruleengine.transfer.pipeline import compute_graph_difference as difference
from ruleengine.transfer.pipeline import compute_level_frequencies

__all__ = ["compute_level_frequencies", "difference", "graph_strength", "node_strength"]


def _compute_component_strength(degree: float, relative_frequency: float) -> float:
    return degree + 1 - math.pow(degree, relative_frequency)


def node_strength(
    node: GraphNode,
    level_frequency: float,
    get_amplitude_degree: MembershipLookup,
    get_phase_degree: MembershipLookup,
) -> float:
    """Return the modulus of the node's strength. The phase cancels out, as in the paper.

    `level_frequency` is the total frequency of the nodes on the level of `node`.
    """
    level = len(node.path) - 1
    amplitude = _compute_component_strength(
        get_amplitude_degree(level, node.path[-1]), node.frequency / level_frequency
    )
    angle = max(
        _compute_component_strength(get_phase_degree(level, phase), frequency / node.frequency)
        for phase, frequency in node.phases.items()
    )
    return math.hypot(amplitude * math.cos(angle), amplitude * math.sin(angle))


def graph_strength(
    graph: RuleGraph, get_amplitude_degree: MembershipLookup, get_phase_degree: MembershipLookup
) -> float:
    """Return the sum, over the feature levels, of the maximum node strength."""
    level_frequency = float(graph.get_sorted_rules().counts.sum())

    def compute_strength(node: GraphNode) -> float:
        return node_strength(node, level_frequency, get_amplitude_degree, get_phase_degree)

    feature_nodes = (node for node in graph.breadth_first() if node.phases)
    levels = groupby(feature_nodes, lambda node: len(node.path))
    return sum(max(map(compute_strength, level_nodes)) for _, level_nodes in levels)
