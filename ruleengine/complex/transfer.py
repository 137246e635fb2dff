"""Stages 2 to 4 of a transfer: split the target rows by child graph, adapt, and merge."""

from typing import cast

import numpy as np

from ruleengine.complex.graph import ComplexRuleSet
from ruleengine.complex.kernels.prefix_tree import FIRST_COUNT_COLUMN
from ruleengine.complex.layout import (
    ComplexSettings,
    compute_condition_costs,
    compute_firings,
    find_best_antecedents,
)
from ruleengine.complex.model import ComplexModel
from ruleengine.core.model import LabeledBatch
from ruleengine.transfer.pipeline import compute_level_frequencies
from ruleengine.transfer.selection import AdaptationStrategy, ModelBuilder, TransferAdapter
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

_MAX_ROWS = 2000  # every candidate rule is evaluated on every row
_WIDENED_BREADTH = 3.0


class _GreedyRuleSelector:
    """Holds the class scores of some rows, and accepts rules that increase weighted accuracy."""

    def __init__(
        self, log_scores: Float64Array, class_indices: Int64Array, weights: Float64Array
    ) -> None:
        self._log_scores = log_scores
        self._class_indices = class_indices
        self._weights = weights

    def _sum_correct_weights(self, log_scores: Float64Array) -> float:
        return float(self._weights @ (log_scores.argmax(axis=1) == self._class_indices))

    def try_add_rules(self, log_contributions: Float64Array, consequents: AnyArray) -> bool:
        """Return whether the rules are accepted. `log_contributions` is (row_count, rule_count)."""
        log_scores = self._log_scores.copy()
        for column, class_index in zip(log_contributions.T, consequents, strict=True):
            log_scores[:, class_index] = np.logaddexp2(log_scores[:, class_index], column)
        if self._sum_correct_weights(log_scores) > self._sum_correct_weights(self._log_scores):
            self._log_scores = log_scores
            return True
        return False


def _find_strongest_class_rules(
    model: ComplexModel, rows: Float64Array, class_indices: Int64Array
) -> tuple[ComplexRuleSet, Int64Array]:
    """Return the strongest rule of each row's class, and the indices of the rows that have one."""
    graph = model.graph
    entries = graph.get_entry_indices()
    rule_sets = [graph.get_rules_at(entries[:0])]
    row_index_chunks = [entries[:0]]
    for class_index in np.unique(class_indices):
        class_entries = entries[graph.tree.class_indices[entries] == class_index]
        class_graph = graph.with_rules(graph.get_rules_at(class_entries))
        row_indices = np.flatnonzero(class_indices == class_index)
        predictions, _ = class_graph.infer(model.layout, rows[row_indices])
        has_rule = predictions["entry_index"] >= 0
        rule_sets.append(class_graph.get_rules_at(predictions["entry_index"][has_rule]))
        row_index_chunks.append(row_indices[has_rule])
    return ComplexRuleSet.from_rule_sets(rule_sets), np.concatenate(row_index_chunks)


def _compute_log_contributions(
    model: ComplexModel, rows: Float64Array, rules: ComplexRuleSet, rule_indices: Int64Array
) -> Float64Array:
    """Return log2 of the score that each row's rules in `rule_indices` add to their classes."""
    costs, angles = compute_firings(model.layout, rows, rules.terms, rules.phases, rule_indices)
    supports = rules.counts.max(axis=1)[rule_indices]
    return np.asarray(np.log2(supports) - costs + np.log2(np.cos(angles)))


def _generate_corrective_rules(
    model: ComplexModel, target: LabeledBatch, log_scores: Float64Array
) -> tuple[ComplexRuleSet, Int64Array]:
    """Return a new rule for each misclassified row that one rule can correct, and the row indices.

    A new rule copies the strongest rule of the row's class. Its conditions are replaced with the
    row's best terms, in descending order of cost, until the row is classified correctly.
    """
    error_indices = np.flatnonzero(log_scores.argmax(axis=1) != target.class_indices)
    base_rules, matched_indices = _find_strongest_class_rules(
        model, target.rows[error_indices], target.class_indices[error_indices]
    )
    error_indices = error_indices[matched_indices]
    rule_indices = np.arange(len(matched_indices))
    rows = target.rows[error_indices]
    class_indices = target.class_indices[error_indices]

    # Column k of these arrays is the result of replacing the k + 1 most costly conditions.
    costs = compute_condition_costs(model.layout, rows, base_rules.terms)
    order = (-costs).argsort(axis=1, kind="stable")
    cost_reductions = np.take_along_axis(costs, order, axis=1).cumsum(axis=1)
    base_log_contributions = _compute_log_contributions(
        model, rows, base_rules, rule_indices[:, np.newaxis]
    )
    new_log_scores = np.logaddexp2(
        log_scores[error_indices, class_indices, np.newaxis],
        base_log_contributions + cost_reductions,
    )
    is_corrected = new_log_scores > log_scores[error_indices].max(axis=1, keepdims=True)

    is_replaced = order.argsort(axis=1) <= is_corrected.argmax(axis=1, keepdims=True)
    best_terms, best_phases = find_best_antecedents(model.layout, rows)
    rule_stats = np.zeros_like(base_rules.rule_stats)
    supports = base_rules.counts[rule_indices, class_indices]
    rule_stats[rule_indices, FIRST_COUNT_COLUMN + class_indices] = supports
    rules = ComplexRuleSet(
        np.where(is_replaced, best_terms, base_rules.terms),
        np.where(is_replaced, best_phases, base_rules.phases),
        rule_stats,
    )
    # An antecedent has one consequent, so only a new antecedent adds the score computed above.
    first_indices = np.unique(rules.compute_sort_keys(), return_index=True)[1]
    is_new = model.graph.find_entries(rules.terms, rules.phases) < 0
    keep_mask = is_corrected[:, -1] & is_new
    kept_indices = first_indices[keep_mask[first_indices]]
    return rules.select_rules(kept_indices), error_indices[kept_indices]


def adapt_rules(model: ComplexModel, target: LabeledBatch) -> None:
    """Add to `model` the corrective rules that increase its weighted accuracy on `target`."""
    target = target.select_rows(slice(_MAX_ROWS))
    _, log_scores = model.graph.infer(model.layout, target.rows)
    rules, origin_rows = _generate_corrective_rules(model, target, log_scores)
    rule_count = len(origin_rows)
    rule_indices = np.broadcast_to(np.arange(rule_count), (len(log_scores), rule_count))
    log_contributions = _compute_log_contributions(model, target.rows, rules, rule_indices)
    consequents = target.class_indices[origin_rows]
    weights = target.weights * np.take(model.manifest.get_class_weights(), target.class_indices)
    # The child graph of a row is identified by the term of its first feature.
    child_terms = find_best_antecedents(model.layout, target.rows)[0][:, 0]
    global_selector = _GreedyRuleSelector(log_scores, target.class_indices, weights)
    for child_term in np.unique(child_terms[origin_rows]):
        row_mask = child_terms == child_term
        child_selector = _GreedyRuleSelector(
            log_scores[row_mask], target.class_indices[row_mask], weights[row_mask]
        )
        accepted_indices = []
        for rule_index in np.flatnonzero(row_mask[origin_rows]).tolist():
            rule_contributions = log_contributions[row_mask, rule_index, np.newaxis]
            if child_selector.try_add_rules(rule_contributions, consequents[[rule_index]]):
                accepted_indices.append(rule_index)
        if global_selector.try_add_rules(
            log_contributions[:, accepted_indices], consequents[accepted_indices]
        ):
            accepted_rules = rules.select_rules(np.array(accepted_indices))
            model.graph.merge(model.graph.with_rules(accepted_rules))
    model.prune_rules()


def _fit_by_adapting(build_model: ModelBuilder, target: LabeledBatch) -> ComplexModel:
    model = cast(ComplexModel, build_model(target.manifest))
    adapt_rules(model, target)
    return model


def _fit_by_adapting_and_adding(build_model: ModelBuilder, target: LabeledBatch) -> ComplexModel:
    return _fit_by_adapting(build_model, target).add_examples(target)


def _fit_by_adding(build_model: ModelBuilder, target: LabeledBatch) -> ComplexModel:
    return cast(ComplexModel, build_model(target.manifest)).add_examples(target)


def _fit_by_widening_and_adding(build_model: ModelBuilder, target: LabeledBatch) -> ComplexModel:
    """Widen the labels, so that few rows generalize and the source's positions matter less."""
    breadth = max(_WIDENED_BREADTH, ComplexSettings.from_manifest(target.manifest).breadth)
    manifest = target.manifest.copy_with(settings=target.manifest.settings | {"breadth": breadth})
    return _fit_by_adding(build_model, target._replace(manifest=manifest))


def _get_terms_and_counts(model: ComplexModel) -> tuple[AnyArray, Float64Array]:
    rules = model.graph.get_rules_at(model.graph.get_entry_indices())
    return rules.terms, rules.counts


ADAPTER = TransferAdapter(
    get_class_totals=lambda model: _get_terms_and_counts(model)[1].sum(axis=0),
    get_level_frequencies=lambda model: compute_level_frequencies(*_get_terms_and_counts(model)),
    strategies=(
        AdaptationStrategy("adapted the rules", _fit_by_adapting),
        AdaptationStrategy("adapted the rules and added the rows", _fit_by_adapting_and_adding),
        AdaptationStrategy("added the rows with more weight", _fit_by_adding, upweight_target=True),
        AdaptationStrategy(
            "widened the labels and added the rows with more weight",
            _fit_by_widening_and_adding,
            upweight_target=True,
        ),
    ),
)
