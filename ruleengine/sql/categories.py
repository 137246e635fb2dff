"""Reads a column as the terms of a categorical feature. NULL stands for an unreadable value."""

from datetime import datetime

import numpy as np
from sqlglot import exp

from ruleengine.core.category_spelling import try_read_number
from ruleengine.core.features import CategoricalFeature
from ruleengine.core.imputation import Imputer
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import format_scalar
from ruleengine.core.spelling import MISSING_INDEX, UNKNOWN_INDEX
from ruleengine.sql.expressions import Operand, fill_template, make_case
from ruleengine.sql.query import QueryBuilder
from ruleengine.sql.spelling import normalize_text
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.typing import Float64Array

# A term is a category's index, `MISSING_INDEX` or `UNKNOWN_INDEX`, plus `FIRST_TERM`.
FIRST_TERM = -MISSING_INDEX
MISSING_TERM = FIRST_TERM + MISSING_INDEX
UNSEEN_TERM = FIRST_TERM + UNKNOWN_INDEX

_BOOLEAN_SPELLINGS = {"true": ("yes", "y", "t"), "false": ("no", "n", "f")}
_NUMBER_PATTERN = "^[-+]?[0-9.,]+([eE][-+]?[0-9]+)?$"
_INTEGER_PATTERN = "^(0|[1-9][0-9]*|-[1-9][0-9]{0,14})$"  # as Python writes it


def match_number(query: QueryBuilder, value: exp.Expr, feature: CategoricalFeature) -> exp.Expr:
    """Return the term of `value`, negated if an ordinal feature has rounded it to that category."""
    starts = _list_interval_starts(feature)
    samples = np.append(np.nextafter(starts[0], -np.inf), starts)[:, np.newaxis]
    imputer = Imputer(Manifest(kind="", features=(feature,), classes=()))
    signs = np.ones(len(samples), np.int64)
    if substitution := imputer.compute_substitution(samples):
        samples = substitution.rows
        signs[substitution.mask[:, 0]] = -1
    indices = list(map(feature.table.find_encoded_index, samples[:, 0].tolist()))
    terms = signs * (FIRST_TERM + np.array(indices))
    is_change = np.diff(terms) != 0
    interval = query.dialect.search_thresholds(starts[is_change].tolist(), value)
    term = fill_template(
        "CASE WHEN :x IS NULL THEN :missing WHEN ABS(:x) < :infinity THEN :term END",
        x=value,
        missing=MISSING_TERM,
        infinity=np.inf,
        term=query.dialect.select_constant(terms[np.append(True, is_change)], interval),
    )
    return query.define_column("term", term)


def _list_interval_starts(feature: CategoricalFeature) -> Float64Array:
    """Return ascending numbers, between which the result of `Imputer` does not change."""
    categories = np.sort(feature.table.encode_categories())
    bounds = [categories, categories[:-1] / 2 + categories[1:] / 2]
    with np.errstate(over="ignore"):
        singles = categories.astype(np.float32)
        for direction in np.array([-np.inf, np.inf], np.float32):
            neighbors = np.nextafter(singles, direction).astype(np.float64)
            bounds.append(singles / np.float64(2) + neighbors / 2)
    values = np.concatenate(bounds)
    values = values[np.isfinite(values)]
    return np.union1d(values, np.nextafter(values, np.inf))


def match_text(query: QueryBuilder, column: exp.Expr, feature: CategoricalFeature) -> exp.Expr:
    """Return the term of `column` by its exact text, and otherwise by its normalized text."""
    table = feature.table
    term_by_text = {
        format_scalar(category): term for term, category in enumerate(table.categories, FIRST_TERM)
    }
    if len(term_by_text) < len(table.categories):
        raise InputError(
            f"feature {format_value(feature.name)} has categories that differ only in their type, "
            'like 1 and "1", which a SQL column cannot distinguish'
        )
    text = fill_template("CAST(:column AS TEXT)", column=column)
    exact_term = make_case(
        [(fill_template(":column IS NULL", column=column), MISSING_TERM)],
        query.look_up_text(term_by_text, text),
    )
    exact_term = query.define_column("term", exact_term)
    term_by_key = _list_spellings(feature)
    key = fill_template(
        "CASE WHEN :term IS NULL THEN REGEXP_REPLACE(:text, '^(-?[0-9]+)[.,]0+$', :integer) END",
        term=exact_term,
        text=normalize_text(text, [*term_by_key, "e"]),
        integer="\\1",
    )
    key = query.define_column("key", key)
    term = fill_template(
        "COALESCE(:exact, CASE WHEN :key IS NOT NULL THEN COALESCE(:respelled, :other) END)",
        exact=exact_term,
        key=key,
        respelled=query.look_up_text(term_by_key, key),
        other=_match_other_key(query, column, key, feature),
    )
    return query.define_column("term", term)


def _list_spellings(feature: CategoricalFeature) -> dict[str, int]:
    """Return the term of each normalized text that is not simply unseen."""
    table = feature.table
    term_by_key = {}
    if bool in table.type_counts:
        for value in (False, True):
            term_by_key[format_scalar(value)] = FIRST_TERM + table.find_exact_index(value)
    for key in sorted({key for key in table.iter_match_keys() if isinstance(key, str)}):
        for text in (key, f"{key}."):
            if (index := table.find_spelling_index(text)) != UNKNOWN_INDEX:
                term_by_key[text] = FIRST_TERM + index
    return term_by_key


def _match_boolean(key: exp.Expr, feature: CategoricalFeature) -> exp.Expr:
    """Return the term of the only category that spells the boolean `key`, such as `Yes`."""
    branches = []
    for value, texts in _BOOLEAN_SPELLINGS.items():
        indices = set(map(feature.table.find_spelling_index, texts)) - {UNKNOWN_INDEX}
        if len(indices) == 1:
            branches.append((value, FIRST_TERM + indices.pop()))
    # PostgreSQL would give the type text to a bare NULL.
    return fill_template("CAST(:term AS INT)", term=make_case(branches, subject=key))


def _match_other_key(
    query: QueryBuilder, column: exp.Expr, key: exp.Expr, feature: CategoricalFeature
) -> exp.Expr:
    """Return the term of a normalized text that is not in `_list_spellings`."""
    table = feature.table

    def match_pattern(pattern: str) -> exp.Expr:
        return fill_template(":key ~ :pattern", key=key, pattern=pattern)

    # A database that infers these types from a file discards the spelling that training saw.
    branches: list[tuple[Operand, Operand]] = [
        (query.dialect.has_boolean_type(column), _match_boolean(key, feature)),
        (query.dialect.has_temporal_type(column), None),
    ]
    if any(isinstance(match_key, datetime) for match_key in table.iter_match_keys()):
        branches.append((match_pattern("^[0-9]{4}-[0-9]{2}-[0-9]{2}"), None))
    numbers = [try_read_number(category) for category in table.categories]
    equivalents = {
        str(number): table.find_equivalent(number) for number in numbers if number is not None
    }
    if equivalents:  # a number matches every category that spells it, such as "07" or "7.50"
        term_by_number = {
            text: FIRST_TERM + table.find_exact_index(category)
            for text, category in equivalents.items()
            if category is not None
        }
        number_term = fill_template(
            "COALESCE(:known, CASE WHEN :is_integer THEN :unseen END)",
            known=query.look_up_text(term_by_number, key),
            is_integer=match_pattern(_INTEGER_PATTERN),
            unseen=UNSEEN_TERM,
        )
        is_number = match_pattern(_NUMBER_PATTERN)
        if feature.is_text:
            is_number = query.dialect.has_number_type(column)
        branches.append((is_number, number_term))
    accepts_text = str in table.type_counts or not table.categories
    return make_case(branches, UNSEEN_TERM if accepts_text else None)
