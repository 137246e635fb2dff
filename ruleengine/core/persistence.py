"""Builds models from changes, and reads and writes model files.

A model file has these sections, with little-endian integers:

    signature  the 8 bytes of FILE_SIGNATURE
    version    uint32: the FORMAT_VERSION of the writer
    frames     for each change, its size as a uint32 and the output of `Change.to_bytes`
    checksum   the SHA-256 digest of all preceding bytes
"""

import hashlib
import io
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from pkgutil import resolve_name
from typing import IO

from ruleengine.core.changes import INCOMPATIBLE_CHANGE_MESSAGE, Change
from ruleengine.core.manifest import FORMAT_VERSION, Manifest
from ruleengine.core.migration import migrate_manifest
from ruleengine.core.model import Model
from ruleengine.core.registry import KINDS
from ruleengine.utils.errors import ModelFormatError, format_value
from ruleengine.utils.files import open_atomic

FILE_SIGNATURE = b"\x89FUZZY\r\n"  # as in PNG, a text-mode transfer corrupts it detectably
MAX_JSON_BYTES = 32 << 20

_UINT32 = struct.Struct("<I")
_DIGEST_SIZE = hashlib.sha256().digest_size
_READ_CHUNK_BYTES = 1 << 20
_CORRUPT_FILE_MESSAGE = "the model file is truncated or corrupt: its checksum does not match"


def build_model(changes: Iterable[Change]) -> Model:
    """Return the model that results from applying `changes` in order to an empty table."""
    pending_changes = list(changes)
    manifest = pending_changes[0].manifest if pending_changes else None
    if manifest is None:
        raise ModelFormatError("the model does not start with a manifest")
    for change in pending_changes[1:]:
        if change.manifest is not None and not change.manifest.is_extension_of(manifest):
            raise ModelFormatError(INCOMPATIBLE_CHANGE_MESSAGE)
        manifest = change.manifest or manifest
    if manifest.kind not in KINDS:
        raise ModelFormatError(
            f"this release does not support the model kind {format_value(manifest.kind)}"
        )
    if manifest.format < FORMAT_VERSION:
        manifest = migrate_manifest(manifest, pending_changes)
    builder: Callable[[Manifest, Iterable[Change]], Model] = resolve_name(
        KINDS[manifest.kind].builder
    )
    return builder(manifest, _drain_changes(pending_changes))


def _drain_changes(changes: list[Change]) -> Iterator[Change]:
    """Remove and yield each change in order, so that its memory is freed once it is applied."""
    changes.reverse()
    while changes:
        yield changes.pop()


def iter_model_bytes(model: Model) -> Iterator[bytes]:
    """Yield the contents of the model file in chunks."""
    header = FILE_SIGNATURE + _UINT32.pack(FORMAT_VERSION)
    digest = hashlib.sha256(header)
    yield header
    for change in model.iter_changes():
        payload = change.to_bytes()
        frame = _UINT32.pack(len(payload)) + payload
        digest.update(frame)
        yield frame
    yield digest.digest()


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    with open_atomic(path) as file:
        file.writelines(iter_model_bytes(model))


def load_model(path: str | os.PathLike[str]) -> Model:
    with open(path, "rb") as file:
        try:
            return read_model(file)
        except ModelFormatError as error:
            raise ModelFormatError(f"{os.fspath(path)}: {error}", error.field) from None


def read_model(file: IO[bytes]) -> Model:
    """Read a model file or a JSON rule base from a seekable file."""
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    prefix = file.read(_READ_CHUNK_BYTES)
    file.seek(0)
    if prefix.startswith(FILE_SIGNATURE):
        return build_model(_read_changes(file))
    if not prefix.decode("utf-8-sig", "replace").lstrip().startswith("{"):
        raise ModelFormatError(
            "this is neither a fuzzyserve model file nor a JSON rule base, which is UTF-8 and "
            "starts with '{'. If it is a data file, make a model from it with `fuzzyserve train`"
        )
    if file_size > MAX_JSON_BYTES:
        raise ModelFormatError(
            f"a JSON rule base may have {MAX_JSON_BYTES >> 20} MiB at most; use a model file"
        )
    (loader_name,) = (kind.json_loader for kind in KINDS.values() if kind.json_loader)
    return build_model(resolve_name(loader_name)(file.read()))


def verify_model_file(file: IO[bytes]) -> int:
    """Verify a model file's format version and checksum, and return the checksum's offset."""
    checksum_offset = file.seek(0, io.SEEK_END) - _DIGEST_SIZE
    if checksum_offset < len(FILE_SIGNATURE) + _UINT32.size:
        raise ModelFormatError(_CORRUPT_FILE_MESSAGE)
    file.seek(len(FILE_SIGNATURE))
    (version,) = _UINT32.unpack(file.read(_UINT32.size))
    if not 1 <= version <= FORMAT_VERSION:
        raise ModelFormatError(
            f"the model file has format {version} and this release reads up to {FORMAT_VERSION}: "
            "it is corrupt, or needs a newer fuzzyserve"
        )
    file.seek(0)
    digest = hashlib.sha256()
    for offset in range(0, checksum_offset, _READ_CHUNK_BYTES):
        digest.update(file.read(min(_READ_CHUNK_BYTES, checksum_offset - offset)))
    if file.read() != digest.digest():
        raise ModelFormatError(_CORRUPT_FILE_MESSAGE)
    return checksum_offset


def _read_changes(file: IO[bytes]) -> Iterator[Change]:
    checksum_offset = verify_model_file(file)
    file.seek(len(FILE_SIGNATURE) + _UINT32.size)
    while file.tell() < checksum_offset:
        (payload_size,) = _UINT32.unpack(file.read(_UINT32.size))
        if payload_size > checksum_offset - file.tell():
            raise ModelFormatError("the model file declares more bytes than it has")
        yield Change.from_bytes(file.read(payload_size))
