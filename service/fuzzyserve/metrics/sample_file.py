"""A worker's latest metrics in a file that is overwritten in place, so needs no free space."""

import os
import struct
import zlib
from pathlib import Path

from fuzzyserve.concurrency import wait_until
from fuzzyserve.disk import translate_write_errors

_HEADER = struct.Struct("<II")  # the sample's length and checksum
_GROWTH_BYTES = 1 << 15
_READ_TIMEOUT_SECONDS = 0.1


def write_sample(path: Path, sample: bytes) -> None:
    content = _HEADER.pack(len(sample), zlib.crc32(sample)) + sample
    with translate_write_errors("the workers' metrics", path.parent):
        path.parent.mkdir(exist_ok=True)
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            # The file grows first, so that a full disk leaves the previous sample intact.
            if (missing_bytes := len(content) - file.seek(0, os.SEEK_END)) > 0:
                file.write(bytes(missing_bytes + _GROWTH_BYTES))
            file.seek(0)
            file.write(content)


def read_sample(path: Path) -> bytes | None:
    """Return the sample, retrying while it is being overwritten, or `None` if there is none."""

    def read_verified() -> bytes | None:
        content = path.read_bytes().ljust(_HEADER.size, b"\0")
        length, checksum = _HEADER.unpack_from(content)
        sample = content[_HEADER.size : _HEADER.size + length]
        return sample if zlib.crc32(sample) == checksum else None

    return wait_until(read_verified, interval=0.002, timeout=_READ_TIMEOUT_SECONDS)
