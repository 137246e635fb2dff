"""Opens the content of a gzip file, or of a zip archive that holds one data file."""

import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import IO, NamedTuple, cast

from ruleengine.io.limits import check_expansion_ratio
from ruleengine.io.table import SourceInfo, format_names
from ruleengine.utils.errors import InputError

_READ_CHUNK_BYTES = 1 << 22
_DECOMPRESSION_ERRORS = (gzip.BadGzipFile, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError)


class FileContent(NamedTuple):
    suffix: str  # of the decompressed file's name, in lowercase
    stream: IO[bytes]


def _get_suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def is_compressed(name: str) -> bool:
    return _get_suffix(name) in (".gz", ".zip")


@contextmanager
def open_content(file: IO[bytes], name: str) -> Iterator[FileContent]:
    """Open the decompressed content of `file`, whose `name` determines the compression."""
    suffix = _get_suffix(name)
    if not is_compressed(name):
        yield FileContent(suffix, file)
        return
    try:
        if suffix == ".gz":
            with gzip.open(file) as stream:
                yield FileContent(_get_suffix(name[: -len(suffix)]), cast(IO[bytes], stream))
        else:
            with zipfile.ZipFile(file) as archive, _open_only_member(archive, name) as member:
                yield FileContent(_get_suffix(member.name), member)
    except _DECOMPRESSION_ERRORS as error:
        format_name = "gzip" if suffix == ".gz" else "zip"
        raise InputError(f"{name} is not a complete {format_name} file: {error}") from None


def _is_data_member(member_name: str) -> bool:
    path = PurePosixPath(member_name)
    return not (member_name.endswith("/") or "__MACOSX" in path.parts or path.name.startswith("."))


def _open_only_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    member_names = list(filter(_is_data_member, archive.namelist()))
    if not member_names:
        raise InputError(f"{name} contains no data file")
    if len(member_names) > 1:
        raise InputError(
            f"{name} contains {len(member_names):,} files ({format_names(member_names)}); "
            "extract it, and name the files to read"
        )
    try:
        return archive.open(member_names[0])
    except RuntimeError as error:  # encryption, or an unsupported compression method
        raise InputError(f"{name} cannot be read: {error}; extract it first") from None


def decompress_data(data: bytes, source: SourceInfo) -> tuple[str, bytes]:
    """Return the suffix and the bytes of a file's content, within the expansion limit."""
    if not is_compressed(source.name):
        return _get_suffix(source.name), data
    compressed = io.BytesIO(data)
    decompressed = io.BytesIO()
    with open_content(compressed, source.name) as (suffix, stream):
        while chunk := stream.read(_READ_CHUNK_BYTES):
            decompressed.write(chunk)
            check_expansion_ratio(source, compressed.tell(), decompressed.tell(), "bytes")
    return suffix, decompressed.getvalue()
