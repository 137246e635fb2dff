"""Exceptions for invalid input."""

import copyreg
from typing import Any

from pydantic import ValidationError


class InputError(ValueError):
    """Invalid data, setting or model. `field` names the invalid parameter or key, if known."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    def __reduce__(self) -> tuple[Any, ...]:
        # The default passes `args` to `__init__`, whose signature differs in subclasses.
        return copyreg.__newobj__, (type(self), *self.args), vars(self)  # type: ignore[attr-defined]

    @classmethod
    def from_validation(cls, error: ValidationError) -> InputError:
        """Convert the first error in `error`, using its location as `field`."""
        details = error.errors(include_url=False)[0]
        location = ".".join(str(key) for key in details["loc"])
        message = details["msg"].removeprefix("Value error, ")
        return cls(f"{location}: {message}" if location else message, location or None)


class ModelFormatError(InputError):
    """A model file or JSON rule base that is corrupt, malformed or of a newer format version."""


class RowError(InputError):
    """A row that cannot be classified or learned. `row_index` is zero-based."""

    def __init__(self, row_index: int, reason: str, field: str | None = None) -> None:
        super().__init__(f"row {row_index}: {reason}", field)
        self.row_index = row_index
        self.reason = reason


class CellError(RowError):
    """A training cell that cannot be read. `reason` does not name its column, which is `field`."""

    def __str__(self) -> str:
        return f"row {self.row_index}, column {format_value(self.field)}: {self.reason}"


def format_value(value: object, max_length: int = 60) -> str:
    """Return `repr(value)` for an error message, truncated after `max_length` characters."""
    text = repr(value)
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def release_frames[Error: Exception](error: Error) -> Error:
    """Call this before storing a caught error, whose tracebacks keep every caller's locals."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
