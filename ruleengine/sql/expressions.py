"""Builds sqlglot expressions. A model's names and values enter them only as nodes, never as SQL."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby

import sqlglot
from sqlglot import exp

type Operand = exp.Expr | str | bool | int | float | Sequence[Operand] | None


@cache
def _parse_template(template: str, dialect: str) -> exp.Expr:
    return sqlglot.parse_one(template, read=dialect)


def fill_template(template: str, dialect: str = "postgres", /, **operands: Operand) -> exp.Expr:
    """Replace each `:name` in `template`, which must be a constant, with its operand.

    >>> fill_template(":x IN (:names)", x=exp.column("job"), names=["it's", "b"]).sql()
    "job IN ('it''s', 'b')"
    """
    expression = _parse_template(template, dialect).copy()
    for placeholder in list(expression.find_all(exp.Placeholder)):
        operand = operands[placeholder.name]
        if isinstance(operand, list | tuple):
            placeholder.replace(list(map(to_expression, operand)))
        else:
            placeholder.replace(to_expression(operand))
    return expression


def to_expression(operand: Operand) -> exp.Expr:
    """Return a node without a parent, which is safe next to any operator."""
    if isinstance(operand, exp.Expr):
        node = operand.copy() if operand.parent else operand
        is_operation = isinstance(node, exp.Binary | exp.Predicate | exp.Not | exp.Neg)
        return exp.Paren(this=node) if is_operation else node
    if isinstance(operand, str):
        return _make_text(operand)
    if isinstance(operand, float):  # a bare literal would be a decimal, which is rounded or slow
        return exp.Cast(this=exp.Literal.string(float(operand)), to=exp.DType.DOUBLE.into_expr())
    return exp.convert(operand)


def _is_plain_text(text: str) -> bool:
    """Return whether a literal can hold `text` under every server setting, and in a terminal."""
    return text.isprintable() and "\\" not in text


def _make_text(text: str) -> exp.Expr:
    if _is_plain_text(text):
        return exp.Literal.string(text)
    parts: list[exp.Expr] = []
    for is_plain, characters in groupby(text, _is_plain_text):
        if is_plain:
            parts.append(exp.Literal.string("".join(characters)))
        else:
            parts += [call_function("CHR", ord(character)) for character in characters]
    return to_expression(reduce_balanced(exp.DPipe, parts))


def call_function(name: str, *operands: Operand) -> exp.Expr:
    """Call a function that sqlglot must not translate."""
    return exp.Anonymous(this=name, expressions=list(map(to_expression, operands)))


def reduce_balanced(operator: type[exp.Binary], operands: Sequence[Operand]) -> exp.Expr:
    """Combine `operands` as a balanced tree, since a long chain overflows a database's stack."""
    if len(operands) == 1:
        return to_expression(operands[0])
    middle = len(operands) // 2
    return operator(
        this=to_expression(reduce_balanced(operator, operands[:middle])),
        expression=to_expression(reduce_balanced(operator, operands[middle:])),
    )


def make_case(
    branches: Iterable[tuple[Operand, Operand]], default: Operand = None, subject: Operand = None
) -> exp.Expr:
    """Return `CASE`. With `subject`, each branch starts with a value instead of a condition."""
    ifs = [exp.If(this=to_expression(test), true=to_expression(value)) for test, value in branches]
    if not ifs:
        return to_expression(default)
    return exp.Case(
        this=None if subject is None else to_expression(subject),
        ifs=ifs,
        default=None if default is None else to_expression(default),
    )


def make_array(elements: Iterable[Operand]) -> exp.Expr:
    return exp.Array(expressions=list(map(to_expression, elements)))


def get_element(array: exp.Expr, position: Operand) -> exp.Expr:
    """Return the element at `position`, which starts at 1."""
    subject = to_expression(array)
    if not isinstance(subject, exp.Column):
        subject = exp.Paren(this=subject)
    return exp.Bracket(this=subject, expressions=[to_expression(position)], offset=1)
