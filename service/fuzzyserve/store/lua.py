"""Loads the Lua scripts in `scripts/`. Each one declares all of its keys, which share a slot."""

import json
from collections.abc import Iterator
from pathlib import Path

_SCRIPT_DIRECTORY = Path(__file__).with_name("scripts")
_INCLUDE_DIRECTIVE = "-- include "


def load_script(name: str, **constants: int | str) -> str:
    """Return the source of `scripts/{name}.lua`, with `constants` declared as local variables.

    A line `-- include _fragment` is replaced by `scripts/_fragment.lua`. Comment lines and
    indentation are removed, because EVAL sends and hashes the source on every call.
    """

    def read_lines(file_stem: str) -> Iterator[str]:
        source = (_SCRIPT_DIRECTORY / f"{file_stem}.lua").read_text("utf-8")
        for line in map(str.strip, source.splitlines()):
            if line.startswith(_INCLUDE_DIRECTIVE):
                yield from read_lines(line.removeprefix(_INCLUDE_DIRECTIVE))
            elif line and not line.startswith("--"):
                yield line

    shebang, *body = read_lines(name)
    declarations = [f"local {key} = {json.dumps(value)}" for key, value in constants.items()]
    return "\n".join([shebang, *declarations, *body])


def set_oom_flag(script: str, allow_oom: bool) -> str:
    """Return `script`, which has no flags, allowed to run at the memory limit if `allow_oom`."""
    return script.replace("#!lua", "#!lua flags=allow-oom", 1) if allow_oom else script
