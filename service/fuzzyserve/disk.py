"""Describes failed disk writes, for 507 responses and start-up errors."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fuzzyserve.errors import StorageFullError

DISK_FULL_CAUSE = "the disk is full"


def make_disk_error(subject: str, directory: Path, cause: str | None) -> StorageFullError:
    """Return the error for writing `subject` to `directory`, which names its disk."""
    message = f"cannot write {subject} to {directory}: {cause}"
    with suppress(OSError):
        resolved = directory.resolve()
        mount_point = next(path for path in (resolved, *resolved.parents) if path.is_mount())
        usage = shutil.disk_usage(directory)
        message += (
            f"; the disk mounted at {mount_point} has {usage.free / (1 << 20):,.1f} of "
            f"{usage.total / (1 << 20):,.1f} MiB free"
        )
    return StorageFullError(message)


@contextmanager
def translate_write_errors(subject: str, directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise make_disk_error(subject, directory, error.strerror) from None
