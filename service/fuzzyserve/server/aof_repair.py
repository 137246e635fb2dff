"""Removes a damaged tail from the embedded Redis's append-only file, as left by a power failure.

Redis refuses a tail of zeros. Its own `aof-load-truncated` keeps no copy, and mistakes a corrupt
length in the middle for a truncated last command, so it would drop all that follows.
"""

import logging
import mmap
import os
import re
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from fuzzyserve.disk import translate_write_errors
from fuzzyserve.errors import ServiceError, StorageFullError
from fuzzyserve.store.aof_directory import AofDirectory

logger = logging.getLogger(__name__)

_TERMINATOR = b"\r\n"
_ARRAY_HEADER = re.compile(rb"\*([1-9]\d{0,9})\r\n")
_STRING_HEADER = re.compile(rb"\$(\d{1,12})\r\n")
_COMMAND_START = re.compile(rb"\*\d{1,10}\r\n\$\d\d?\r\n[A-Za-z]+\r\n")
_TRANSACTION_START = re.compile(rb"\*1\r\n\$5\r\nMULTI\r\n", re.IGNORECASE)
_TRANSACTION_END = re.compile(rb"\*1\r\n\$4\r\nEXEC\r\n", re.IGNORECASE)


def _list_nonempty_files(aof_directory: AofDirectory) -> list[Path]:
    paths = aof_directory.list_increment_files()
    return [path for path in paths if path.is_file() and path.stat().st_size]


def has_unterminated_tail(aof_directory: AofDirectory) -> bool:
    """Return whether the last command is cut off. Redis does not check its final terminator."""
    for path in _list_nonempty_files(aof_directory)[-1:]:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - len(_TERMINATOR)))
            return file.read() != _TERMINATOR
    return False


def repair_tail(aof_directory: AofDirectory) -> bool:
    """Return whether a tail was removed. Raise `ServiceError` if commands follow the damage."""
    paths = _list_nonempty_files(aof_directory)
    for path in paths:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            valid_end, damage_offset = _scan_commands(content)
            file_bytes = len(content)
            has_later_commands = bool(_COMMAND_START.search(content, damage_offset + 1))
        if valid_end == file_bytes:
            continue
        if has_later_commands or path != paths[-1]:
            raise ServiceError(
                f"{path} is damaged at byte {damage_offset:,} of {file_bytes:,}, and valid data "
                "follows, so it was not changed. Restore a backup. To drop everything after the "
                f"damage instead, copy {aof_directory.path} elsewhere, and run "
                f"`redis-check-aof --fix {path}`"
            )
        copy_path = _copy_damaged_file(path, valid_end, aof_directory.redis_directory)
        os.truncate(path, valid_end)
        logger.warning(
            "Repaired %s by removing its damaged last %d bytes; a copy is kept in %s",
            *(path, file_bytes - valid_end, copy_path),
        )
        return True
    return False


def _scan_commands(content: mmap.mmap) -> tuple[int, int]:
    """Return the end of the last complete transaction, and the end of the last valid command."""
    valid_end = offset = 0
    is_in_transaction = False
    while (end := _find_command_end(content, offset)) is not None:
        boundary = _TRANSACTION_END if is_in_transaction else _TRANSACTION_START
        is_in_transaction ^= bool(boundary.match(content, offset))
        offset = end
        if not is_in_transaction:
            valid_end = end
    return valid_end, offset


def _find_command_end(content: mmap.mmap, offset: int) -> int | None:
    if not (array_header := _ARRAY_HEADER.match(content, offset)):
        return None
    offset = array_header.end()
    for _ in range(int(array_header[1])):
        if not (string_header := _STRING_HEADER.match(content, offset)):
            return None
        offset = string_header.end() + int(string_header[1]) + len(_TERMINATOR)
        if content[offset - len(_TERMINATOR) : offset] != _TERMINATOR:
            return None
    return offset


def _copy_damaged_file(path: Path, tail_offset: int, directory: Path) -> Path:
    """Copy the whole file, or only its tail if the disk has no space for that."""
    name = f"{path.name}.damaged-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}"
    with suppress(StorageFullError):
        return _copy_from_offset(path, 0, directory / name)
    return _copy_from_offset(path, tail_offset, directory / f"{name}.tail")


def _copy_from_offset(path: Path, offset: int, copy_path: Path) -> Path:
    with translate_write_errors(f"a copy of the damaged {path.name}", copy_path.parent):
        try:
            with path.open("rb") as source, copy_path.open("wb") as copy:
                source.seek(offset)
                shutil.copyfileobj(source, copy)
                copy.flush()
                os.fsync(copy.fileno())
        except OSError:
            copy_path.unlink(missing_ok=True)
            raise
    return copy_path
