"""Arranges named expressions as a chain of `WITH` stages, so that each is computed once a row."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from sqlglot import Dialect, ErrorLevel, exp

from ruleengine.sql.dialects import SqlDialect
from ruleengine.sql.expressions import Operand, to_expression
from ruleengine.utils.errors import InputError

SOURCE_ALIAS = "source"

_CONSTANT_STAGE = -1


class _Variable(NamedTuple):
    expression: exp.Expr
    dependencies: list[str]
    stage: int


class QueryBuilder:
    def __init__(self, dialect: SqlDialect) -> None:
        self.dialect = dialect
        self._variables: dict[str, _Variable] = {}
        self._generator = Dialect.get_or_raise(dialect.name).generator(
            unsupported_level=ErrorLevel.RAISE
        )

    def define_column(self, prefix: str, operand: Operand) -> exp.Expr:
        """Compute `operand` in the first stage after its inputs, and return a reference to it."""
        expression = to_expression(operand)
        dependencies = self._find_dependencies(expression)
        stage = 1 + max((self._variables[name].stage for name in dependencies), default=-1)
        return self._add_variable(prefix, _Variable(expression, dependencies, stage))

    def define_constant(self, prefix: str, cast: exp.Expr) -> exp.Expr:
        """Return a reference to the dialect's constant array or map, to write it only once."""
        return self._add_variable(prefix, _Variable(cast, [], _CONSTANT_STAGE))

    def look_up_text(self, mapping: Mapping[str, int], key: exp.Expr) -> exp.Expr:
        """Return `mapping.get(key)`."""
        constant_map = self.define_constant("map", self.dialect.make_constant_map(mapping))
        return self.dialect.get_map_value(constant_map, key)

    def _add_variable(self, prefix: str, variable: _Variable) -> exp.Expr:
        name = f"{prefix}_{len(self._variables)}"
        self._variables[name] = variable
        return exp.column(name)

    def _find_dependencies(self, expression: exp.Expr) -> list[str]:
        names = (column.name for column in expression.find_all(exp.Column) if not column.table)
        return [name for name in dict.fromkeys(names) if name in self._variables]

    def format_query(self, table: exp.Table, outputs: Mapping[str, exp.Expr]) -> str:
        """Return the `SELECT` of `outputs`, by column name. Unused variables are omitted."""
        output_names = [
            name for output in outputs.values() for name in self._find_dependencies(output)
        ]
        stage_count = 1 + max(self._variables[name].stage for name in output_names)
        last_reader = dict.fromkeys(output_names, stage_count)
        columns_by_stage = defaultdict[int, list[str]](list)
        constants_by_stage = defaultdict[int, dict[str, None]](dict)
        for name, (expression, dependencies, stage) in reversed(self._variables.items()):
            if name not in last_reader or stage == _CONSTANT_STAGE:
                continue
            columns_by_stage[stage].append(self._format_column(expression, name))
            for later_stage in range(stage + 1, last_reader[name]):
                columns_by_stage[later_stage].append(name)
            for dependency in dependencies:
                last_reader[dependency] = max(last_reader.get(dependency, 0), stage)
                if self._variables[dependency].stage == _CONSTANT_STAGE:
                    constants_by_stage[stage][dependency] = None

        source = f"{self._format_node(table)} AS {SOURCE_ALIAS}"
        stages = []
        for stage in range(stage_count):
            if constants := constants_by_stage[stage]:
                source += f" CROSS JOIN ({self._format_constants(constants)}) AS constants"
            select = self._format_select(reversed(columns_by_stage[stage]))
            name = f"fuzzyserve_stage_{stage}"
            stages.append(f"{name} AS ({select}\nFROM {source}{self.dialect.stage_suffix})")
            source = name
        select = self._format_select(
            self._format_column(output, name, is_quoted=True) for name, output in outputs.items()
        )
        return f"WITH {',\n'.join(stages)}\n{select}\nFROM {source}\n"

    def _format_constants(self, names: Iterable[str]) -> str:
        casts, texts = [], []
        for name in names:
            cast = text = self._variables[name].expression.copy()
            if self.dialect.defers_casts:
                while isinstance(text, exp.Cast):
                    text = text.this
                text.replace(exp.column(name))
                texts.append(self._format_column(text, name))
            casts.append(self._format_column(cast, name))
        source = f"FROM ({self._format_select(texts)}\n) AS texts" if texts else ""
        return f"{self._format_select(casts)}\n{source}"

    def _format_node(self, node: exp.Expr) -> str:
        return self._generator.generate(node, copy=False)

    def _format_column(self, expression: exp.Expr, name: str, is_quoted: bool = False) -> str:
        alias = exp.Identifier(this=name, quoted=is_quoted)
        return self._format_node(exp.Alias(this=expression, alias=alias))

    def _format_select(self, columns: Iterable[str]) -> str:
        # sqlglot's own `pretty` changes a literal that contains its placeholder for line breaks.
        lines = list(columns)
        max_columns = self.dialect.max_columns
        if max_columns and len(lines) > max_columns:
            raise InputError(
                f"the query needs {len(lines):,} columns in one step, and {self.dialect.name} "
                f"allows {max_columns:,}; train on fewer features, or use another dialect"
            )
        return "SELECT\n  " + ",\n  ".join(lines)
