"""Writes a model as one `SELECT`, which returns a prediction for each row of a table."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any, NamedTuple

from sqlglot import ParseError, TokenError, exp, parse_one
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Model
from ruleengine.core.persistence import build_model
from ruleengine.core.predictions import ALL_MISSING, ROW_ERROR_MESSAGES
from ruleengine.core.registry import METHODS, find_method_name
from ruleengine.core.scalars import Scalar, escape_unprintable, format_scalar, get_json_type
from ruleengine.estimators.models import ModelSource, resolve_model
from ruleengine.sql.dialects import DIALECTS, SqlDialect
from ruleengine.sql.expressions import fill_template, make_case, reduce_balanced
from ruleengine.sql.features import FeatureColumns, read_features
from ruleengine.sql.query import SOURCE_ALIAS, QueryBuilder
from ruleengine.utils.errors import InputError, format_value

_TABLE_KEYS = ("this", "db", "catalog")  # of `exp.Table`, from the last part of its name
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


class PredictionColumns(NamedTuple):
    class_index: exp.Expr  # `NO_CLASS` if the model predicts none
    confidence: exp.Expr
    is_covered: exp.Expr
    probabilities: list[exp.Expr]  # in the order of the manifest's classes


type SqlScorer = Callable[[Any, QueryBuilder, Sequence[FeatureColumns]], PredictionColumns]


def export_sql(
    model: ModelSource, table: str = "data", *, dialect: str = "duckdb", ids: Sequence[str] = ()
) -> str:
    """Return a query that classifies the rows of `table` as an additive or compact `model` does.

    Its columns are `ids`, `class`, `confidence`, `covered`, `probability_<class>` and `error`.

    Parameters
    ----------
    model : fitted estimator or path
    table : str
        The name of a table or view as it is written in SQL, such as `sales."Leads"`.
    dialect : {"duckdb", "postgres"}
    ids : list of str
        The columns of `table` to copy to the result.
    """
    if dialect not in DIALECTS:
        message = f"dialect must be one of {', '.join(DIALECTS)}, not {format_value(dialect)}"
        raise InputError(message, "dialect")
    source_model = resolve_model(model)
    build_scores = _find_scorer(source_model)
    manifest = source_model.manifest
    query = QueryBuilder(DIALECTS[dialect])
    source_table = _parse_table_name(table, dialect)
    id_names = [ids] if isinstance(ids, str) else list(dict.fromkeys(ids))
    input_names = dict.fromkeys([*id_names, *manifest.required_names])
    _check_column_names(input_names, query.dialect)
    column_by_input = {
        name: query.define_column(
            "input", exp.column(exp.to_identifier(name, quoted=True), SOURCE_ALIAS)
        )
        for name in input_names
    }
    features = read_features(query, manifest, column_by_input)
    error = query.define_column("error", _describe_row_error(manifest, features))
    # Rebuilding removes what online learning keeps in memory, such as spare terms.
    prediction = build_scores(build_model(source_model.iter_changes()), query, features)
    results = {
        "class": _decode_class(manifest.classes, prediction.class_index),
        "confidence": prediction.confidence,
        "covered": prediction.is_covered,
    }
    probability_names = _make_probability_names(manifest.classes, query.dialect)
    results |= zip(probability_names, prediction.probabilities, strict=True)
    outputs = {
        name: fill_template("CASE WHEN :error IS NULL THEN :x END", error=error, x=result)
        for name, result in results.items()
    } | {"error": error}
    reserved_keys = set(map(query.dialect.make_identifier_key, outputs))
    id_outputs = [
        f"input_{name}" if query.dialect.make_identifier_key(name) in reserved_keys else name
        for name in id_names
    ]
    _check_column_names([*id_outputs, *outputs], query.dialect)
    id_columns = dict(zip(id_outputs, map(column_by_input.__getitem__, id_names), strict=True))
    return query.format_query(source_table, id_columns | outputs)


def _find_scorer(model: Model) -> SqlScorer:
    method_name = find_method_name(model.manifest.kind, model.manifest.training_info.get("weights"))
    method = METHODS[method_name]
    if method.sql_scorer is None:
        supported = " or ".join(name for name, other in METHODS.items() if other.sql_scorer)
        raise InputError(
            f"a {method_name} model cannot be exported as SQL; train with the method {supported}"
        )
    scorer: SqlScorer = resolve_name(method.sql_scorer)
    return scorer


def _parse_table_name(text: str, dialect: str) -> exp.Table:
    """Accept only dotted identifiers. They are quoted, as the database would have read them."""
    parts: list[exp.Expr] = []
    arguments: set[str] = set()
    with suppress(ParseError, TokenError):
        table = parse_one(text, dialect, into=exp.Table)
        if isinstance(table, exp.Table):
            parts = table.parts
            arguments = {key for key, value in table.args.items() if value}
    keys = _TABLE_KEYS[: len(parts)]
    is_name = all(isinstance(part, exp.Identifier) for part in parts) and len(keys) == len(parts)
    if not (parts and is_name and arguments == set(keys)):
        raise InputError(
            f"the table name {format_value(text)} is not like scores, sales.leads or "
            '"Open leads"; put a part with spaces or punctuation in double quotes',
            "table",
        )
    names = [normalize_identifiers(part, dialect).name for part in reversed(parts)]
    identifiers = (exp.to_identifier(name, quoted=True) for name in names)
    return exp.Table(**dict(zip(keys, identifiers, strict=True)))


def _check_column_names(names: Iterable[str], dialect: SqlDialect) -> None:
    name_by_key: dict[str | bytes, str] = {}
    for name in names:
        if not name or _CONTROL_CHARACTER_PATTERN.search(name):
            raise InputError(
                f"the column name {format_value(name)} is empty or has a control character"
            )
        key = dialect.make_identifier_key(name)
        if key in name_by_key:
            raise InputError(
                f"{dialect.name} cannot distinguish the column names "
                f"{format_value(name_by_key[key])} and {format_value(name)}"
            )
        name_by_key[key] = name


def _make_probability_names(classes: Sequence[Scalar], dialect: SqlDialect) -> list[str]:
    """Name each column by its class. If the database would confuse two, number all of them."""
    texts = [escape_unprintable(format_scalar(value)) for value in classes]
    names = [f"probability_{text}" for text in texts]
    if len(set(map(dialect.make_identifier_key, names))) == len(names):
        return names
    return [f"probability_{index}_{text}" for index, text in enumerate(texts)]


def _decode_class(classes: Sequence[Scalar], class_index: exp.Expr) -> exp.Expr:
    """Return classes of several types as text, since a column has one type."""
    has_one_type = len(set(map(get_json_type, classes))) == 1
    values = classes if has_one_type else list(map(format_scalar, classes))
    return make_case(enumerate(values), subject=class_index)


def _describe_row_error(manifest: Manifest, features: Sequence[FeatureColumns]) -> exp.Expr:
    branches = [
        (columns.is_unreadable, f"cannot read {escape_unprintable(name)}")
        for name, columns in zip(manifest.source_names, features, strict=True)
    ]
    if not manifest.allows_all_missing:
        is_empty = reduce_balanced(exp.And, [columns.is_missing for columns in features])
        branches.append((is_empty, ROW_ERROR_MESSAGES[ALL_MISSING]))
    return make_case(branches)
