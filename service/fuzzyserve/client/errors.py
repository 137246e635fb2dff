"""The exceptions that the clients raise."""

from typing import Any


class ClientError(Exception):
    """A failed request, with the server's `message` and `status`, and any `field` and `line`."""

    def __init__(
        self, message: str, status: int | None = None, body: dict[str, Any] | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.body = body or {}
        self.field: str | None = self.body.get("field")
        self.line: int | None = self.body.get("line")
        self.key: str | None = None  # the Idempotency-Key of an update, for a later retry

    def __str__(self) -> str:
        if self.status is not None:
            return f"the server answered {self.status}: {self.message}"
        return self.message if self.line is None else f"line {self.line}: {self.message}"


class NoAnswerError(ClientError):
    """The response is missing or incomplete. The server may have executed the request."""
