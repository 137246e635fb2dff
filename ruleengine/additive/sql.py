"""An additive model's scores in SQL: each table is a constant array, which is interpolated."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from sqlglot import exp

from ruleengine.additive.layout import build_term_map, get_peaks
from ruleengine.additive.model import AdditiveModel
from ruleengine.additive.settings import Axis
from ruleengine.core.features import ContinuousFeature
from ruleengine.sql.dialects import LOOP_INDEX
from ruleengine.sql.export import PredictionColumns
from ruleengine.sql.expressions import (
    call_function,
    fill_template,
    get_element,
    make_array,
    reduce_balanced,
    to_expression,
)
from ruleengine.sql.features import FeatureColumns
from ruleengine.sql.numbers import locate_among_peaks
from ruleengine.sql.query import QueryBuilder

_DECIMALS = 11  # of a contribution; more would only lengthen the query
_MIN_LOG_ODDS = -600.0  # PostgreSQL raises an error when EXP underflows

type _AxisColumns = tuple[exp.Expr, exp.Expr | None]  # the term and, if continuous, the fraction


def build_scores(
    model: AdditiveModel, query: QueryBuilder, features: Sequence[FeatureColumns]
) -> PredictionColumns:
    """Implements `SqlScorer`. Its terms are numbered like those of `kernels.layout`."""
    state = model.state

    @cache
    def fuzzify_axis(axis: Axis) -> _AxisColumns:
        feature = state.manifest.features[axis.feature_index]
        value = features[axis.feature_index].value
        if isinstance(feature, ContinuousFeature):
            return locate_among_peaks(query, value, get_peaks(feature, axis).tolist())
        if axis.members is not None:
            term = query.dialect.select_constant(build_term_map(feature, axis)["term"], value)
            value = query.define_column("term", term)
        return value, None

    table_scores = [
        _interpolate_table(model, query, table_index, list(map(fuzzify_axis, table.axes)))
        for table_index, table in enumerate(state.settings.tables)
        if not table_index or state.contributions[state.layout.get_entry_range(table_index)].any()
    ]
    score = reduce_balanced(exp.Add, table_scores)
    class_count = len(state.manifest.classes)
    if state.is_binary:
        scores = make_array([0.0, score])
    else:
        scores = query.dialect.map_range(class_count, score)
    return _apply_softmax(query, query.define_column("scores", scores), class_count)


def _interpolate_table(
    model: AdditiveModel, query: QueryBuilder, table_index: int, axes: Sequence[_AxisColumns]
) -> exp.Expr:
    """Return the table's log-odds or, unless there are two classes, its score for `LOOP_INDEX`."""
    state, layout = model.state, model.state.layout
    entry_range = layout.get_entry_range(table_index)
    contributions = state.contributions[entry_range]
    width = contributions.shape[1]
    array = query.dialect.make_constant_array(contributions.round(_DECIMALS).ravel())
    array = query.define_constant("contributions", array)
    shape = layout.shapes[table_index]
    strides = [math.prod(shape[position + 1 :]) for position in range(len(shape))]
    terms = [term for term, _ in axes]
    if state.settings.tables[table_index].is_sparse:
        entry = _find_sparse_entry(model, query, table_index, terms)
    else:
        entry = _sum_terms(terms, strides)
    offset = fill_template(":entry + 1", entry=entry)
    if not state.is_binary:
        offset = fill_template(":entry * :width", entry=entry, width=width)
    if len(axes) > 1:
        offset = query.define_column("offset", offset)
    if not state.is_binary:
        offset = fill_template(f":start + {LOOP_INDEX}", start=offset)
    steps = [
        (stride * width, fraction)
        for stride, (_, fraction) in zip(strides, axes, strict=True)
        if fraction is not None
    ]

    def interpolate_axes(axis_count: int, shift: int) -> exp.Expr:
        if not axis_count:
            return get_element(
                array, reduce_balanced(exp.Add, [offset, shift]) if shift else offset
            )
        step, fraction = steps[axis_count - 1]
        return fill_template(
            "(1 - :fraction) * :lower + :fraction * :upper",
            fraction=fraction,
            lower=interpolate_axes(axis_count - 1, shift),
            upper=interpolate_axes(axis_count - 1, shift + step),
        )

    return interpolate_axes(len(steps), 0)


def _sum_terms(terms: Sequence[exp.Expr], strides: Sequence[int]) -> exp.Expr:
    products = [
        reduce_balanced(exp.Mul, [term, stride]) if stride > 1 else term
        for term, stride in zip(terms, strides, strict=True)
    ]
    return reduce_balanced(exp.Add, products or [0])


def _find_sparse_entry(
    model: AdditiveModel, query: QueryBuilder, table_index: int, terms: Sequence[exp.Expr]
) -> exp.Expr:
    """Return the index of the row's entry within the table."""
    layout = model.state.layout
    entry_range = layout.get_entry_range(table_index)
    keys = layout.tables.keys[entry_range, 1].astype(np.str_).tolist()
    wide_terms = [fill_template("CAST(:term AS BIGINT)", term=term) for term in terms]
    key = _sum_terms(wide_terms, layout.tables.strides[table_index, : len(terms)].tolist())
    entry = query.look_up_text(
        {text: index for index, text in enumerate(keys)}, fill_template("CAST(:x AS TEXT)", x=key)
    )
    default_entry = int(layout.tables.tables[table_index]["default_entry"]) - entry_range.start
    return fill_template("COALESCE(:entry, :fallback)", entry=entry, fallback=default_entry)


def _apply_softmax(query: QueryBuilder, scores: exp.Expr, class_count: int) -> PredictionColumns:
    dialect = query.dialect
    max_score = query.define_column("max_score", dialect.aggregate_array("MAX", scores))
    class_odds = fill_template(
        "EXP(GREATEST(:score - :max_score, :min_log_odds))",
        score=get_element(scores, exp.column(LOOP_INDEX)),
        max_score=max_score,
        min_log_odds=_MIN_LOG_ODDS,
    )
    odds = query.define_column("odds", dialect.map_range(class_count, class_odds))
    total = query.define_column("total_odds", dialect.aggregate_array("SUM", odds))
    class_index = fill_template(":x - 1", x=call_function("ARRAY_POSITION", scores, max_score))
    return PredictionColumns(
        query.define_column("class_index", class_index),
        fill_template("1 / :total", total=total),
        to_expression(True),
        [
            fill_template(":odds / :total", odds=get_element(odds, index + 1), total=total)
            for index in range(class_count)
        ],
    )
