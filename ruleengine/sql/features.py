"""Reads each of a manifest's features from the table, and imputes it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from sqlglot import exp

from ruleengine.core.dates import DatePart
from ruleengine.core.features import CategoricalFeature, ContinuousFeature, Feature
from ruleengine.core.manifest import Manifest
from ruleengine.sql.categories import (
    FIRST_TERM,
    MISSING_TERM,
    UNSEEN_TERM,
    match_number,
    match_text,
)
from ruleengine.sql.dates import derive_date_part, read_timestamp
from ruleengine.sql.expressions import fill_template
from ruleengine.sql.numbers import read_number
from ruleengine.sql.query import QueryBuilder


class FeatureColumns(NamedTuple):
    """A continuous feature's value is a number or NULL, and a categorical one's is a term."""

    value: exp.Expr
    observed_value: exp.Expr  # without imputation and rounding
    is_missing: exp.Expr
    is_unreadable: exp.Expr


def read_features(
    query: QueryBuilder, manifest: Manifest, column_by_input: Mapping[str, exp.Expr]
) -> list[FeatureColumns]:
    @cache
    def read_shared_timestamp(date: DatePart) -> exp.Expr:
        return read_timestamp(query, column_by_input[date.input], date)

    dated_inputs = {
        feature.input_name
        for feature in manifest.features
        if feature.date and feature.date.part != "hour"
    }

    def read_feature_number(feature: Feature) -> exp.Expr:
        if not feature.date:
            return read_number(query, column_by_input[feature.name], feature.unit)
        date = feature.date
        seconds = read_shared_timestamp(
            replace(date, part="time") if date.input in dated_inputs else date
        )
        return derive_date_part(query, seconds, date)

    features = []
    for feature in manifest.features:
        if isinstance(feature, ContinuousFeature):
            features.append(_impute_number(query, read_feature_number(feature), feature))
            continue
        if feature.is_numeric:
            term = match_number(query, read_feature_number(feature), feature)
        else:
            term = match_text(query, column_by_input[feature.name], feature)
        features.append(_impute_term(query, term, feature))
    return features


def _impute_number(
    query: QueryBuilder, number: exp.Expr, feature: ContinuousFeature
) -> FeatureColumns:
    value = number
    if feature.impute is not None:
        imputed = fill_template("COALESCE(:x, :fill)", x=number, fill=float(feature.impute))
        value = query.define_column("imputed", imputed)
    return FeatureColumns(
        value,
        number,
        fill_template(":x IS NULL", x=number),
        fill_template("ABS(:x) = :infinity", x=number, infinity=math.inf),
    )


def _impute_term(
    query: QueryBuilder, term: exp.Expr, feature: CategoricalFeature
) -> FeatureColumns:
    """A negative `term` is the result of rounding."""
    fill_term = MISSING_TERM
    if feature.impute is not None:
        fill_term = FIRST_TERM + feature.table.find_exact_index(feature.impute)
    is_missing = fill_template(":term = :missing", term=term, missing=MISSING_TERM)
    value = fill_template(
        "CASE WHEN :is_missing THEN :fill ELSE ABS(:term) END",
        is_missing=is_missing,
        fill=fill_term,
        term=term,
    )
    observed_value = fill_template(
        "CASE WHEN :term < 0 THEN :unseen ELSE :term END", term=term, unseen=UNSEEN_TERM
    )
    return FeatureColumns(
        query.define_column("imputed", value),
        query.define_column("observed", observed_value),
        is_missing,
        fill_template(":term IS NULL", term=term),
    )
