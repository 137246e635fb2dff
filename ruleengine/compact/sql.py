"""A compact model's winning rule in SQL, by the integer costs of `rules.kernels.cost`."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sqlglot import exp

from ruleengine.core.features import CategoricalFeature, CategorySet, ContinuousFeature, LabelRange
from ruleengine.core.predictions import NO_CLASS
from ruleengine.rules.kernels.cost import (
    COST_UNIT,
    DISTANCE_UNIT,
    INFINITE_COST,
    MINIMUM,
    WEIGHT_TO_DISTANCE,
)
from ruleengine.rules.kernels.layout import (
    ANY,
    FIRST_TERM,
    MISSING,
    get_first_group_term,
    unpack_antecedents,
)
from ruleengine.rules.kernels.search_tree import WEIGHT_COST
from ruleengine.rules.kernels.statistics import compute_probabilities
from ruleengine.rules.model import RuleBase
from ruleengine.rules.table import argsort_by_code, get_edited_mask
from ruleengine.sql import categories
from ruleengine.sql.export import PredictionColumns
from ruleengine.sql.expressions import (
    Operand,
    call_function,
    fill_template,
    make_array,
    make_case,
    reduce_balanced,
    to_expression,
)
from ruleengine.sql.features import FeatureColumns
from ruleengine.sql.numbers import MIN_FACTOR, locate_among_peaks
from ruleengine.sql.query import QueryBuilder
from ruleengine.utils.errors import InputError, format_value

_INFINITE_COST = float(INFINITE_COST)  # a sum of several integers would overflow
_MAX_SHARED_COSTS = 200  # conditions with up to four columns each; PostgreSQL limits the columns


class _Rule(NamedTuple):
    conditions: list[tuple[int, int]]  # feature indices and terms
    weight_cost: int
    is_edited: bool


def build_scores(
    model: RuleBase, query: QueryBuilder, features: Sequence[FeatureColumns]
) -> PredictionColumns:
    """Implements `SqlScorer`.

    A row's outcome indexes constant results: of no rule, of each rule that fires, and of each rule
    as the nearest one.
    """
    index = model.index
    antecedents = model.table.packed_antecedents[: index.search_tree.firing_count]
    order = argsort_by_code(antecedents)  # the lower code wins a tie
    rule_stats = index.rule_stats[order]
    rules = [
        _Rule([pair for pair in enumerate(terms) if pair[1] != ANY], weight_cost, is_edited)
        for terms, weight_cost, is_edited in zip(
            unpack_antecedents(model.table.layout, antecedents[order]).tolist(),
            index.search_tree.rules[order, WEIGHT_COST].tolist(),
            get_edited_mask(rule_stats).tolist(),
            strict=True,
        )
    ]
    outcome = _RuleSearch(model, query, features, rules).find_outcome() if rules else None
    outcome = outcome or query.define_column("outcome", 0)
    is_covered = np.repeat([True, False], len(rules))
    rule_probabilities = compute_probabilities(
        np.tile(rule_stats, (2, 1)), is_covered, index.calibration
    )
    probabilities = np.vstack([index.priors, rule_probabilities])
    class_indices = np.append(index.default_class, np.tile(index.consequents[order], 2))
    confidences = probabilities[np.arange(len(class_indices)), class_indices]
    select_constant = query.dialect.select_constant
    return PredictionColumns(
        query.define_column("class_index", select_constant(class_indices, outcome)),
        select_constant(np.where(class_indices == NO_CLASS, 0.0, confidences), outcome),
        fill_template(":outcome BETWEEN 1 AND :count", outcome=outcome, count=len(rules)),
        [select_constant(column, outcome) for column in probabilities.T],
    )


class _RuleSearch:
    def __init__(
        self,
        model: RuleBase,
        query: QueryBuilder,
        features: Sequence[FeatureColumns],
        rules: Sequence[_Rule],
    ) -> None:
        self._model = model
        self._query = query
        self._features = features
        self._rules = rules
        self._position_by_feature: dict[int, exp.Expr] = {}
        counts = Counter(condition for rule in rules for condition in rule.conditions)
        self._shared_conditions = {
            condition for condition, count in counts.most_common(_MAX_SHARED_COSTS) if count > 1
        }
        self._shared_costs: dict[tuple[int, int, bool, bool], exp.Expr] = {}

    def find_outcome(self) -> exp.Expr:
        """As in `rules.edited_rules`, search again where edited rules must not see imputation."""
        outcome = self._search_rules(hides_imputation=False)
        edited_positions = [
            position for position, rule in enumerate(self._rules, 1) if rule.is_edited
        ]
        if not edited_positions:
            return outcome
        edited_positions += [len(self._rules) + position for position in edited_positions]
        conditions = [fill_template(":x IN (:edited)", x=outcome, edited=edited_positions)]
        for columns, field in zip(self._features, self._model.table.layout.fields, strict=True):
            is_substituted = fill_template(
                ":x IS DISTINCT FROM :y", x=columns.value, y=columns.observed_value
            )
            if field["allows_missing"]:
                conditions.append(is_substituted)
            elif not field["is_continuous"]:  # only a rounded value needs the second search
                conditions.append(
                    fill_template("(:x) AND NOT (:y)", x=is_substituted, y=columns.is_missing)
                )
        branch = (reduce_balanced(exp.Or, conditions), self._search_rules(hides_imputation=True))
        return self._query.define_column("outcome", make_case([branch], outcome))

    def _search_rules(self, hides_imputation: bool) -> exp.Expr:
        query = self._query

        def list_costs(is_distance: bool) -> exp.Expr:
            return make_array(
                self._compute_rule_cost(rule, hides_imputation and rule.is_edited, is_distance)
                for rule in self._rules
            )

        def find_min_cost(cost_array: exp.Expr) -> tuple[exp.Expr, exp.Expr]:
            costs = query.define_column("costs", cost_array)
            min_cost = query.define_column("min_cost", query.dialect.aggregate_array("MIN", costs))
            return min_cost, call_function("ARRAY_POSITION", costs, min_cost)

        min_cost, winner = find_min_cost(list_costs(is_distance=False))
        is_uncovered = fill_template(":cost >= :limit", cost=min_cost, limit=_INFINITE_COST)
        fallback: Operand = 0
        if self._model.index.use_nearest:
            _, nearest = find_min_cost(make_case([(is_uncovered, list_costs(is_distance=True))]))
            fallback = reduce_balanced(exp.Add, [len(self._rules), nearest])
        return query.define_column("outcome", make_case([(is_uncovered, fallback)], winner))

    def _compute_rule_cost(self, rule: _Rule, is_observed: bool, is_distance: bool) -> exp.Expr:
        costs = [
            self._get_term_cost(feature_index, term, is_observed, is_distance)
            for feature_index, term in rule.conditions
        ]
        if costs and not is_distance and self._model.index.cost_mode == MINIMUM:
            costs = [call_function("GREATEST", *costs)]
        weight_cost = int(rule.weight_cost * (WEIGHT_TO_DISTANCE if is_distance else 1))
        return reduce_balanced(exp.Add, [float(weight_cost), *costs])

    def _get_term_cost(
        self, feature_index: int, term: int, is_observed: bool, is_distance: bool
    ) -> exp.Expr:
        key = (feature_index, term, is_observed, is_distance)
        if (feature_index, term) not in self._shared_conditions:
            return self._compute_term_cost(*key)
        if key not in self._shared_costs:
            cost = self._compute_term_cost(*key)
            self._shared_costs[key] = self._query.define_column("cost", cost)
        return self._shared_costs[key]

    def _compute_term_cost(
        self, feature_index: int, term: int, is_observed: bool, is_distance: bool
    ) -> exp.Expr:
        feature, columns = (
            self._model.manifest.features[feature_index],
            self._features[feature_index],
        )
        value = columns.observed_value if is_observed else columns.value
        mismatch_cost = float(DISTANCE_UNIT) if is_distance else _INFINITE_COST
        group_index, member = term - get_first_group_term(feature), term - FIRST_TERM
        if isinstance(feature, CategoricalFeature):
            members = CategorySet((), missing=True) if term == MISSING else CategorySet((member,))
            is_match = _match_categories(
                value, feature.groups[group_index] if group_index >= 0 else members
            )
            return make_case([(is_match, 0)], mismatch_cost)
        is_missing = fill_template(":x IS NULL", x=value)
        if term == MISSING:
            return make_case([(is_missing, 0)], mismatch_cost)
        if feature.reach:
            name = format_value(feature.name)
            raise InputError(f"feature {name} has bell-shaped labels, which SQL export lacks")
        labels = feature.groups[group_index] if group_index >= 0 else LabelRange(member, member)
        missing_branch = (is_missing, 0 if labels.missing else mismatch_cost)
        if is_distance:
            return make_case(
                [missing_branch], self._compute_distance(feature_index, feature, labels)
            )
        return make_case([missing_branch, *_list_slope_costs(value, feature, labels)], 0)

    def _compute_distance(
        self, feature_index: int, feature: ContinuousFeature, labels: LabelRange
    ) -> exp.Expr:
        peaks = sorted({label.peak for label in feature.labels})
        if feature_index not in self._position_by_feature:
            value = self._features[feature_index].value
            interval, fraction = locate_among_peaks(self._query, value, peaks)
            position = fill_template(":start - 1 + :fraction", start=interval, fraction=fraction)
            self._position_by_feature[feature_index] = self._query.define_column(
                "position", position
            )
        return fill_template(
            "FLOOR(POWER(GREATEST(:low - :x, :x - :high, :min_distance), 2) * :unit + 0.5)",
            x=self._position_by_feature[feature_index],
            low=peaks.index(feature.labels[labels.first].peak),
            high=peaks.index(feature.labels[labels.last].peak),
            min_distance=MIN_FACTOR,
            unit=DISTANCE_UNIT,
        )


def _match_categories(term: exp.Expr, members: CategorySet) -> exp.Expr:
    terms = [categories.FIRST_TERM + index for index in members.indices]
    if members.missing != members.negated:
        terms.append(categories.MISSING_TERM)
    if not terms:
        return to_expression(members.negated)
    template = ":term NOT IN (:terms)" if members.negated else ":term IN (:terms)"
    return fill_template(template, term=term, terms=terms)


def _list_slope_costs(
    value: exp.Expr, feature: ContinuousFeature, labels: LabelRange
) -> list[tuple[exp.Expr, exp.Expr]]:
    """Return a `CASE` branch for each side of the trapezoid that is not a shoulder."""
    first, last = feature.labels[labels.first], feature.labels[labels.last]
    branches = []
    for foot, peak, is_beyond, is_supported in (
        (first.left, first.peak, exp.LT, exp.GT),
        (last.right, last.peak, exp.GT, exp.LT),
    ):
        if foot is None:
            continue
        cost = fill_template(
            "FLOOR(0.5 - LN((:x - :foot) / :width) * :unit)",
            x=value,
            foot=float(foot),
            width=float(peak - foot),
            unit=COST_UNIT / math.log(2),
        )
        slope = (reduce_balanced(is_supported, [value, float(foot)]), cost)
        branches.append(
            (reduce_balanced(is_beyond, [value, float(peak)]), make_case([slope], _INFINITE_COST))
        )
    return branches
