"""The server log and the decision log. Neither contains a request's feature values."""

import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.json import encode

from fuzzyserve.disk import DISK_FULL_CAUSE, make_disk_error
from fuzzyserve.errors import ServiceError
from fuzzyserve.settings import Settings
from ruleengine.core.model import Explanation
from ruleengine.core.scalars import Scalar
from ruleengine.utils.errors import ModelFormatError


def _redact_exception(value: object) -> object:
    """Replace an exception by its type's name if its message could quote an example."""
    is_safe = isinstance(value, ServiceError | ModelFormatError | OSError)
    return type(value).__name__ if isinstance(value, BaseException) and not is_safe else value


def _build_log_entry(record: logging.LogRecord) -> dict[str, Any]:
    message = str(record.msg)
    if arguments := record.args:
        if isinstance(arguments, tuple):
            arguments = tuple(map(_redact_exception, arguments))
        message %= arguments
    entry = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname.lower(),
        "message": message.strip(),
        "logger": record.name,
        "process": record.process,
        **getattr(record, "fields", {}),
    }
    if record.exc_info and (error := record.exc_info[1]):
        frames = "".join(traceback.format_tb(error.__traceback__))
        entry["exception"] = (
            f"Traceback (most recent call last):\n{frames}{_redact_exception(error)}"
        )
    return entry


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(_build_log_entry(record))


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = _build_log_entry(record)
        message = entry["message"]
        line = f"{entry['time']} {record.levelname} "
        line += message if message.isprintable() else repr(message)
        return f"{line}\n{entry['exception']}" if "exception" in entry else line


def build_logging_config(settings: Settings) -> dict[str, Any]:
    is_text = settings.log_format == "text" or (
        settings.log_format == "auto" and sys.stderr.isatty()
    )
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"default": {"()": TextFormatter if is_text else JsonFormatter}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "default"}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {"fuzzyserve": {"level": "INFO"}},
    }


class DecisionRecord(NamedTuple):
    identifier: bytes  # as JSON, or empty
    predicted_class: Scalar | None
    is_covered: bool
    explanation: Explanation
    policy_fields: Mapping[str, Any] = {}  # the decision and what made it, if there is a policy

    def to_log_fields(self) -> dict[str, Any]:
        """Include only the rule's id, as the rest of an explanation can reveal feature values."""
        return {
            "id": Raw(self.identifier or b"null"),
            "class": self.predicted_class,
            "covered": self.is_covered,
            "rule": (self.explanation.get("rule") or {}).get("id"),
            **self.policy_fields,
        }


class DecisionLog:
    """A line for each prediction, written before the response is sent.

    Workers share the file. Each call appends with one write, so their lines never interleave.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._has_partial_line = False
        try:
            self._file_descriptor = self._open_file()
        except OSError as error:
            raise ServiceError(f"cannot open the decision log {path}: {error.strerror}") from None

    def _open_file(self) -> int:
        return os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    def write_records(
        self, decisions: Iterable[DecisionRecord], model_revision: dict[str, Any]
    ) -> None:
        time_field = {"time": datetime.now(UTC)}
        text = b"".join(
            encode(time_field | decision.to_log_fields() | model_revision) + b"\n"
            for decision in decisions
        )
        with self._lock:
            text = b"\n" + text if self._has_partial_line else text
            try:
                self._reopen_if_rotated()
                self._has_partial_line = os.write(self._file_descriptor, text) < len(text)
                message = DISK_FULL_CAUSE if self._has_partial_line else None
            except OSError as error:
                message = error.strerror
        if message:
            raise make_disk_error("the decision log", self._path.parent, message)

    def _reopen_if_rotated(self) -> None:
        with suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self._path), os.fstat(self._file_descriptor)):
                return
        old_descriptor, self._file_descriptor = self._file_descriptor, self._open_file()
        os.close(old_descriptor)

    def close(self) -> None:
        os.close(self._file_descriptor)
