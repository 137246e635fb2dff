"""The service's exceptions, their HTTP status codes and their JSON representation."""

from typing import ClassVar

from ruleengine.utils.errors import InputError


class ServiceError(Exception):
    status: ClassVar[int] = 500
    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class BadRequestError(ServiceError):
    status = 400


class UnauthorizedError(ServiceError):
    status = 401
    headers: ClassVar[dict[str, str]] = {"www-authenticate": "Bearer"}


class NotFoundError(ServiceError):
    status = 404


class MethodNotAllowedError(ServiceError):
    status = 405
    headers: ClassVar[dict[str, str]] = {"allow": "POST"}


class RequestTimeoutError(ServiceError):
    status = 408
    headers: ClassVar[dict[str, str]] = {"connection": "close"}


class ConflictError(ServiceError):
    status = 409


class PreconditionFailedError(ServiceError):
    status = 412


class ContentTooLargeError(ServiceError):
    status = 413


class UnsupportedEncodingError(ServiceError):
    status = 415


class MisdirectedRequestError(ServiceError):
    status = 421


class UnavailableError(ServiceError):
    status = 503
    headers: ClassVar[dict[str, str]] = {"retry-after": "1"}


class IncompatibleRedisError(UnavailableError):
    """Redis rejects the login, or has an unsupported version, configuration or data format."""


class CorruptVersionError(UnavailableError):
    """A version's data in Redis does not match its entry count and checksum."""


class ReplicationGapError(UnavailableError):
    """A version's commit log does not continue from the revision of a worker's replica."""


class WriteConflictError(UnavailableError):
    """Redis changed after the writer read it, so nothing was written."""

    def __init__(self) -> None:
        super().__init__("the model was modified concurrently; retry the request")


class UnconfirmedChangeError(ServiceError):
    """A change is stored, but at least one worker has not applied it."""

    status = 504


class StorageFullError(ServiceError):
    status = 507


class LineError(InputError):
    """An invalid line, for which the whole request is rejected. `line_number` is 1-based."""

    def __init__(self, line_number: int, message: str, field: str | None = None) -> None:
        super().__init__(f"line {line_number}: {message}", field)
        self.line_number = line_number


def format_line_error(error: Exception) -> str:
    """Return the message of `error` without any line number, for a body of one line."""
    return str(error).partition(": ")[2] if isinstance(error, LineError) else str(error)


def make_error_body(message: object, field: str | None = None) -> dict[str, str | None]:
    return {"error": str(message), "field": field}


def serialize_error(error: ServiceError | InputError) -> dict[str, object]:
    location = {"line": error.line_number} if isinstance(error, LineError) else {}
    return {**make_error_body(error, error.field), **location}


def get_status_code(error: ServiceError | InputError) -> int:
    return error.status if isinstance(error, ServiceError) else 422
