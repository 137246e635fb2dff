"""Resolves and opens data files: local paths directly, and URLs through fsspec."""

import errno
import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from ruleengine.io.hive import PartitionValues, is_partition_directory, parse_partition_values
from ruleengine.io.table import DEFAULT_ENCODING
from ruleengine.io.text_encoding import normalize_encoding_name
from ruleengine.utils.errors import InputError
from ruleengine.utils.imports import import_optional

_URL_PATTERN = re.compile(r"[a-z][a-z0-9+]*(://|::)")
_IGNORED_FILE_PREFIXES = (".", "_")  # checksum files and Spark's _SUCCESS


class FileLocation(NamedTuple):
    name: str  # for messages and format detection
    address: str  # an absolute path or a URL, independent of a worker's working directory
    encoding: str = DEFAULT_ENCODING  # a canonical name; binary formats ignore it

    @property
    def partition_values(self) -> PartitionValues:
        return parse_partition_values(self.name)

    @property
    def is_local(self) -> bool:
        return not _URL_PATTERN.match(self.address)

    @contextmanager
    def open_binary(self) -> Iterator[IO[bytes]]:
        if self.is_local:
            with open(self.address, "rb") as file:
                yield file
        else:
            file_system, path = _resolve_file_system(self.address)
            with file_system.open(path, "rb") as file:
                yield file


def _resolve_file_system(url: str) -> Any:
    """Return the fsspec file system of `url`, and the path within it."""
    fsspec = import_optional("fsspec", "cluster", f"reading {url}")
    try:
        return fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise InputError(f"{url} cannot be read: {error}") from None


def resolve_locations(
    names: Iterable[str | os.PathLike[str]], encoding: str = DEFAULT_ENCODING
) -> list[FileLocation]:
    """Expand each file name, directory or glob pattern into its files, sorted by name."""
    encoding = normalize_encoding_name(encoding)
    locations = []
    for path_like in names:
        name = os.fspath(path_like)
        matches = _find_remote_files(name) if _URL_PATTERN.match(name) else _find_local_files(name)
        if not matches:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
        locations += [location._replace(encoding=encoding) for location in matches]
    return locations


class _LocalFileSystem:
    """The methods of an fsspec file system that `_find_files` needs."""

    isdir = staticmethod(os.path.isdir)
    isfile = staticmethod(os.path.isfile)

    def ls(self, path: str, detail: bool) -> list[str]:
        return list(map(str, Path(path).iterdir()))

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)


def _find_files(file_system: Any, pattern: str) -> list[str]:
    """Return the files in a directory or matching a pattern, and those in their Hive partitions."""
    if file_system.isdir(pattern):
        paths, skips_metadata = file_system.ls(pattern, detail=False), True
    else:
        paths, skips_metadata = (
            file_system.glob(pattern),
            PurePosixPath(pattern).name in ("*", "**"),
        )
    file_paths = set()
    for path in paths:
        name = PurePosixPath(path).name
        if file_system.isfile(path):
            if not (skips_metadata and name.startswith(_IGNORED_FILE_PREFIXES)):
                file_paths.add(path)
        # An object store may list a directory's own marker.
        elif is_partition_directory(name) and path.rstrip("/") != pattern.rstrip("/"):
            file_paths.update(_find_files(file_system, path))
    return sorted(file_paths)


def _find_local_files(name: str) -> list[FileLocation]:
    is_file = os.path.exists(name) and not os.path.isdir(name)  # or a pipe
    paths = [name] if is_file else _find_files(_LocalFileSystem(), name)
    return [FileLocation(path, os.path.abspath(path)) for path in paths]


def _find_remote_files(url: str) -> list[FileLocation]:
    file_system, path = _resolve_file_system(url)
    if file_system.isfile(path):
        return [FileLocation(url.partition("::")[0].partition("?")[0], url)]
    file_paths = _find_files(file_system, path)
    # A file system's paths omit the prefix of the URL, such as its host and user.
    outer_url, chain_separator, inner_url = url.partition("::")
    path_offset = outer_url.rfind(path)
    if path_offset >= 0:
        names = [outer_url[:path_offset] + file_path for file_path in file_paths]
    else:
        names = [file_system.unstrip_protocol(file_path) for file_path in file_paths]
    return [FileLocation(name, name + chain_separator + inner_url) for name in names]
