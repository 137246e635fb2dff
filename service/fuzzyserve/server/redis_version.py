"""Recognizes data that the installed Redis cannot read because another version wrote it."""

import re
import subprocess
from pathlib import Path

from fuzzyserve.errors import ServiceError

_UNKNOWN_FORMAT = re.compile(r"Can't handle RDB format version|Unknown command '[\w.]+' reading")
# Valkey 9 has its own signature, which Redis reports as it does a corrupt file.
_VALKEY_SIGNATURE = b"VALKEY"
_UNKNOWN_SIGNATURE = re.compile(r"Wrong signature|Bad file format .*\.base\.")
_WRITER_VERSION = re.compile(rb"(redis|valkey)-ver.(\d+\.\d+\.\d+)", re.DOTALL)
_HEADER_BYTES = 256


def check_data_version(executable: str, aof_path: Path, redis_output: str) -> None:
    """Raise `ServiceError` if `redis_output` shows that Redis does not know the data's format."""
    header = b""
    for path in aof_path.glob("*.base.*"):
        with path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
    has_valkey_format = header.startswith(_VALKEY_SIGNATURE) and _UNKNOWN_SIGNATURE.search(
        redis_output
    )
    if not (has_valkey_format or _UNKNOWN_FORMAT.search(redis_output)):
        return
    version_output = subprocess.run([executable, "--version"], capture_output=True, text=True)
    installed_version = version_output.stdout.partition(" sha=")[0].replace("server v=", "")
    origin = ""
    if (writer := _WRITER_VERSION.search(header)) and writer[2].decode() not in installed_version:
        origin = f" ({writer[1].decode().title()} {writer[2].decode()})"
    raise ServiceError(
        f"the data in {aof_path} was written by a newer Redis or Valkey{origin}, and {executable} "
        f"({installed_version}) cannot read it. Nothing was changed. Install that version or a "
        "later one first on PATH. To downgrade instead, save each model with `fuzzyserve pull` "
        "while the newer one runs, and push it to a server with a new --data-dir. Redis reported:\n"
        f"{redis_output}"
    )
