"""The operations that the supported databases spell differently, beyond what sqlglot translates."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike
from sqlglot import exp

from ruleengine.sql.expressions import (
    call_function,
    fill_template,
    get_element,
    to_expression,
)

LOOP_INDEX = "loop_index"  # the variable of `SqlDialect.map_range`

type Aggregate = Literal["MIN", "MAX", "SUM"]


def _dump_json(mapping: Mapping[str, int]) -> str:
    return json.dumps(mapping, ensure_ascii=False, separators=(",", ":"))


class SqlDialect(ABC):
    name: ClassVar[str]  # sqlglot's
    array_brackets: ClassVar[tuple[str, str]]
    max_columns: ClassVar[int | None] = None  # of one `SELECT`
    stage_suffix: ClassVar[str] = ""
    # Whether to cast a constant's text in a separate step, where the planner does not evaluate it.
    defers_casts: ClassVar[bool] = False

    def make_constant_array(self, values: ArrayLike) -> exp.Expr:
        """Write integers or floats as one string, which is parsed much faster than many nodes."""
        array = np.asarray(values)
        opening, closing = self.array_brackets
        return exp.Cast(
            this=exp.Literal.string(opening + ",".join(map(repr, array.tolist())) + closing),
            to=exp.DataType.build("double[]" if array.dtype.kind == "f" else "int[]"),
        )

    def select_constant(self, values: ArrayLike, index: exp.Expr) -> exp.Expr:
        """Return `values[index]`, where `index` starts at 0."""
        return get_element(self.make_constant_array(values), fill_template(":i + 1", i=index))

    @abstractmethod
    def make_identifier_key(self, name: str) -> str | bytes:
        """Return a key that is equal for the quoted names that the database confuses."""

    @abstractmethod
    def has_number_type(self, column: exp.Expr) -> exp.Expr: ...

    @abstractmethod
    def has_boolean_type(self, column: exp.Expr) -> exp.Expr: ...

    @abstractmethod
    def has_temporal_type(self, column: exp.Expr) -> exp.Expr: ...

    @abstractmethod
    def search_thresholds(self, thresholds: Sequence[float], value: exp.Expr) -> exp.Expr:
        """Return how many of the ascending `thresholds` are at most `value`, unless it is NULL."""

    @abstractmethod
    def make_constant_map(self, mapping: Mapping[str, int]) -> exp.Expr: ...

    @abstractmethod
    def get_map_value(self, constant_map: exp.Expr, key: exp.Expr) -> exp.Expr:
        """Return the integer for the text `key`, or NULL."""

    @abstractmethod
    def map_range(self, count: int, element: exp.Expr) -> exp.Expr:
        """Return the array of `element` for each `LOOP_INDEX` from 1 to `count`."""

    @abstractmethod
    def aggregate_array(self, function: Aggregate, array: exp.Expr) -> exp.Expr: ...


class DuckDbDialect(SqlDialect):
    name = "duckdb"
    array_brackets = ("[", "]")
    defers_casts = True  # planning with large constants takes ten times as long

    def make_identifier_key(self, name: str) -> bytes:
        return name.encode().lower()

    def has_number_type(self, column: exp.Expr) -> exp.Expr:
        return self._match_type(column, "[A-Z]*INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL.*")

    def has_boolean_type(self, column: exp.Expr) -> exp.Expr:
        return self._match_type(column, "BOOLEAN")

    def has_temporal_type(self, column: exp.Expr) -> exp.Expr:
        return self._match_type(column, "DATE|TIME.*|INTERVAL")

    @staticmethod
    def _match_type(column: exp.Expr, pattern: str) -> exp.Expr:
        return fill_template(
            ":type ~ :pattern", type=call_function("TYPEOF", column), pattern=f"^({pattern})$"
        )

    def search_thresholds(self, thresholds: Sequence[float], value: exp.Expr) -> exp.Expr:
        is_reached = fill_template("threshold <= :value", value=value)
        array = self.make_constant_array(np.array(thresholds, np.float64))
        predicate = self._make_lambda("threshold", is_reached)
        return call_function("LEN", call_function("LIST_FILTER", array, predicate))

    def make_constant_map(self, mapping: Mapping[str, int]) -> exp.Expr:
        # An enum would be a hash table, but each failed cast formats all of its members.
        template = "CAST(CAST(:document AS JSON) AS MAP(TEXT, INT))"
        return fill_template(template, self.name, document=_dump_json(mapping))

    def get_map_value(self, constant_map: exp.Expr, key: exp.Expr) -> exp.Expr:
        return call_function("MAP_EXTRACT_VALUE", constant_map, key)

    def map_range(self, count: int, element: exp.Expr) -> exp.Expr:
        indices = call_function("GENERATE_SERIES", 1, count)
        return call_function("LIST_TRANSFORM", indices, self._make_lambda(LOOP_INDEX, element))

    def aggregate_array(self, function: Aggregate, array: exp.Expr) -> exp.Expr:
        return call_function(f"LIST_{function}", array)

    @staticmethod
    def _make_lambda(variable: str, body: exp.Expr) -> exp.Expr:
        return exp.Lambda(this=body, expressions=[exp.to_identifier(variable)], colon=True)


class PostgresDialect(SqlDialect):
    name = "postgres"
    array_brackets = ("{", "}")
    max_columns = 1600
    # Otherwise the planner copies a column's expression to each place that reads it.
    stage_suffix = " OFFSET 0"

    def make_identifier_key(self, name: str) -> str:
        return name.encode()[:63].decode(errors="ignore")

    def has_number_type(self, column: exp.Expr) -> exp.Expr:
        return self._match_type(column, "float8,int8,int4,numeric,float4,int2")

    def has_boolean_type(self, column: exp.Expr) -> exp.Expr:
        return self._match_type(column, "bool")

    def has_temporal_type(self, column: exp.Expr) -> exp.Expr:
        return self._match_type(column, "date,time,timetz,timestamp,timestamptz,interval")

    @staticmethod
    def _match_type(column: exp.Expr, type_names: str) -> exp.Expr:
        type_array = exp.DataType(this=exp.DType.USERDEFINED, kind="REGTYPE[]")
        names = to_expression(f"{{{type_names}}}")
        return fill_template(  # COALESCE replaces a domain with its base type
            "PG_TYPEOF(COALESCE(:column, NULL)) = ANY(:types)",
            column=column,
            types=exp.Cast(this=names, to=type_array),
        )

    def search_thresholds(self, thresholds: Sequence[float], value: exp.Expr) -> exp.Expr:
        array = self.make_constant_array(np.array(thresholds, np.float64))
        return call_function("WIDTH_BUCKET", value, array)

    def make_constant_map(self, mapping: Mapping[str, int]) -> exp.Expr:
        members = {text: value for text, value in mapping.items() if "\0" not in text}
        return fill_template("CAST(:document AS JSONB)", document=_dump_json(members))

    def get_map_value(self, constant_map: exp.Expr, key: exp.Expr) -> exp.Expr:
        member = call_function("JSONB_OBJECT_FIELD", constant_map, key)
        return fill_template("CAST(:member AS INT)", member=member)

    def map_range(self, count: int, element: exp.Expr) -> exp.Expr:
        return fill_template(
            f"ARRAY(SELECT :element FROM GENERATE_SERIES(1, :count) AS {LOOP_INDEX})",
            element=element,
            count=count,
        )

    def aggregate_array(self, function: Aggregate, array: exp.Expr) -> exp.Expr:
        return fill_template(
            f"(SELECT {function}(element) FROM UNNEST(:elements) AS elements(element))",
            elements=array,
        )


DIALECTS = {dialect.name: dialect for dialect in (DuckDbDialect(), PostgresDialect())}
