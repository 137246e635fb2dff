"""The rule graph: the paper's worked examples, and its algebraic properties."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ruleengine import ComplexFuzzyClassifier, InputError
from ruleengine.complex.graph import ComplexRuleSet, GraphNode, RuleGraph
from ruleengine.complex.kernels.prefix_tree import list_entries_after
from ruleengine.complex.measures import (
    compute_level_frequencies,
    difference,
    graph_strength,
    node_strength,
)

LEVEL_COUNT, CLASS_COUNT = 6, 3
TERMS = {"S": 2, "M": 3, "L": 4}
RULE = st.tuples(
    st.tuples(*[st.integers(2, 3)] * LEVEL_COUNT),
    st.tuples(st.integers(1, 2), *[st.just(1)] * (LEVEL_COUNT - 2), st.integers(1, 2)),
    st.integers(0, CLASS_COUNT - 1),
)
RULE_LISTS = st.lists(RULE, max_size=25)
few_examples = settings(max_examples=30)


def make_rule_set(rule_list, level_count=LEVEL_COUNT):
    terms, phases = (
        np.array([rule[position] for rule in rule_list], dtype).reshape(-1, level_count)
        for position, dtype in enumerate([np.uint32, np.uint8])
    )
    class_indices = np.array([rule[2] for rule in rule_list], np.int64)
    return ComplexRuleSet.from_examples(
        terms, phases, class_indices, np.ones(len(rule_list)), CLASS_COUNT
    )


def make_graph(rule_list, level_count=LEVEL_COUNT):
    return RuleGraph(np.arange(level_count) * 5, CLASS_COUNT, make_rule_set(rule_list, level_count))


def count_rules(graph):
    rules = graph.get_sorted_rules()
    assert len(graph) == len(rules.terms)
    return Counter(
        {
            (tuple(rules.terms[rule]), tuple(rules.phases[rule]), class_index): rules.counts[
                rule, class_index
            ]
            for rule, class_index in np.argwhere(rules.counts)
        }
    )


def parse_graph(*rules):
    return make_graph(
        [([TERMS[letter] for letter in rule[:3]], [1] * 3, int(rule[3])) for rule in rules], 3
    )


def compute_difference(*graphs):
    return difference(
        *(
            compute_level_frequencies(
                graph.get_sorted_rules().terms, graph.get_sorted_rules().counts
            )
            for graph in graphs
        )
    )


def test_difference_matches_paper_example():
    first = parse_graph("MSM0", "MML0", "MSL1")
    second = parse_graph("MSS0", "MMS0", "MMS1", "MLL1")
    assert compute_difference(first, second) == pytest.approx(10 / 28)
    frequencies = (
        compute_level_frequencies(graph.get_sorted_rules().terms, graph.get_sorted_rules().counts)
        for graph in (first, second)
    )
    by_level = [difference([one], [other]) for one, other in zip(*frequencies, strict=True)]
    assert by_level == pytest.approx([1 / 7, 3 / 7, 5 / 7, 1 / 7])


def test_node_strength_matches_paper_example():
    node = GraphNode((3,), 4, {1: 1, 2: 3})
    phases = {1: 0.02, 2: 0.05}
    strength = node_strength(node, 10, lambda *_: 0.65, lambda _, term: phases[term])
    assert strength == pytest.approx(0.808284, abs=1e-6)


def test_graph_strength_sums_strongest_node_of_each_level():
    degrees = {2: 0.1, 3: 0.65, 4: 0.3}
    strength = graph_strength(
        parse_graph("MSM0", "MML0", "MSL1"), lambda _, term: degrees[term], lambda *_: 1
    )
    second = max(1.1 - math.pow(0.1, 2 / 3), 1.65 - math.pow(0.65, 1 / 3))
    assert strength == pytest.approx(1 + second + 1.65 - math.pow(0.65, 1 / 3))


@few_examples
@given(RULE_LISTS, RULE_LISTS)
def test_remove_inverts_add(first, second):
    graph = make_graph(first)
    assert count_rules(graph) == Counter(first)
    for rule in second:
        graph.add(make_rule_set([rule]))
    assert count_rules(graph) == Counter(first + second)
    graph.remove(make_rule_set(second))
    assert count_rules(graph) == Counter(first)
    for rule in second:
        counts = graph.search(*make_rule_set([rule])[:2]).counts[0]
        assert counts.tolist() == [
            first.count((*rule[:2], class_index)) for class_index in range(CLASS_COUNT)
        ]


@few_examples
@given(RULE_LISTS, RULE)
def test_remove_of_absent_rule_changes_nothing(rule_list, rule):
    graph = make_graph(rule_list)
    with pytest.raises(InputError, match="not in the graph"):
        graph.remove(make_rule_set([*rule_list, rule]))
    assert count_rules(graph) == Counter(rule_list)


@few_examples
@given(RULE_LISTS, st.lists(st.integers(2, 3), min_size=1, max_size=3))
def test_merge_inverts_extract_and_edit_relabels(rule_list, path):
    graph = make_graph(rule_list)
    below = [rule for rule in rule_list if list(rule[0][: len(path)]) == path]
    child = graph.extract(*path)
    assert count_rules(child) == Counter(below)
    assert count_rules(graph) == Counter(rule_list) - Counter(below)
    graph.merge(child)
    assert count_rules(graph) == Counter(rule_list)
    graph.edit(path, 3)
    edited = [((*path[:-1], 3, *terms[len(path) :]), *rest) for terms, *rest in below]
    assert count_rules(graph) == Counter(rule_list) - Counter(below) + Counter(edited)


@few_examples
@given(RULE_LISTS)
def test_traversals_yield_every_node_with_frequencies(rule_list):
    paths = [((*terms, class_index), phases) for terms, phases, class_index in rule_list]
    expected = []
    for path in sorted(
        {full_path[:end] for full_path, _ in paths for end in range(1, LEVEL_COUNT + 2)}
    ):
        below = [phases for full_path, phases in paths if full_path[: len(path)] == path]
        phases = Counter(
            rule_phases[len(path) - 1] for rule_phases in below if len(path) <= LEVEL_COUNT
        )
        expected.append((path, len(below), phases))
    graph = make_graph(rule_list)
    assert list(graph.depth_first()) == expected
    assert list(graph.breadth_first()) == sorted(expected, key=lambda node: len(node[0]))


@few_examples
@given(RULE_LISTS, RULE_LISTS)
def test_difference_is_symmetric_bounded_and_zero_for_equal_graphs(first, second):
    one, other = make_graph(first), make_graph(second)
    assert 0 <= compute_difference(one, other) == compute_difference(other, one) <= 1
    assert compute_difference(one, make_graph(first[::-1])) == 0


@few_examples
@given(RULE_LISTS, RULE_LISTS, RULE)
def test_list_entries_after_returns_following_rules_in_order(remaining, removed, start):
    graph = make_graph(removed)
    for rule in remaining:
        graph.add(make_rule_set([rule]))
    graph.remove(make_rule_set(removed))
    terms, phases, _ = graph.get_rules_at(
        list_entries_after(graph.tree, *make_rule_set([start])[:2], 5)
    )
    actual = list(zip(map(tuple, terms), map(tuple, phases), strict=True))
    assert actual == sorted({rule[:2] for rule in remaining if rule[:2] > start[:2]})[:5]


def test_single_row_prediction_reflects_graph_edits():
    estimator = ComplexFuzzyClassifier(3).fit([[0], [1], [5], [9], [10]], list("aabcc"))
    assert [estimator.predict([[0]])[0] for _ in range(3)] == ["a"] * 3
    graph = estimator.model_.graph
    low, _, high = np.unique(graph.get_sorted_rules().terms).tolist()
    graph.extract(low)
    graph.edit([high], low)
    assert estimator.predict([[0]])[0] == estimator.predict([[0], [0]])[0] == "c"
