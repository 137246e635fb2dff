"""Atomic file writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Resolve `path`, which must be a regular file or a new name in an existing directory."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the directory {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise FileExistsError(f"{path} is not a regular file")
    return target


@contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` once it is complete and synced to disk."""
    target = check_writable(path)
    temporary_path = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    try:
        with temporary_path.open("x+b") as file:
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
