"""Converts nested named tuples of arrays to built-in types and back, for pickles."""

from typing import Any, cast


def dump_tuples(value: Any) -> Any:
    """Replace each named tuple in `value` with a dictionary. Arrays are not copied."""
    if not hasattr(value, "_fields"):
        return value
    return {name: dump_tuples(item) for name, item in value._asdict().items()}


def load_tuples[T](template: T, data: Any) -> T:
    """Invert `dump_tuples`. `template` supplies the types of the named tuples.

    >>> from collections import namedtuple
    >>> Pair = namedtuple("Pair", "left right")
    >>> load_tuples(Pair(0, Pair(0, 0)), dump_tuples(Pair(1, Pair(2, 3))))
    Pair(left=1, right=Pair(left=2, right=3))
    """
    if not hasattr(template, "_fields"):
        return cast(T, data)
    fields = {name: load_tuples(getattr(template, name), item) for name, item in data.items()}
    return type(template)(**fields)
