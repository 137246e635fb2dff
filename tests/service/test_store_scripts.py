"""The store's Lua scripts and their loader."""

import re
from importlib.resources import files

import pytest

from fuzzyserve.store.lua import load_script, set_oom_flag

SCRIPT_SOURCES = {
    path.name.removesuffix(".lua"): path.read_text()
    for path in (files("fuzzyserve.store") / "scripts").iterdir()
    if not path.name.startswith("_")
}


@pytest.mark.parametrize("name", sorted(SCRIPT_SOURCES))
def test_script_compiles_and_declares_its_constants(shared_redis, name):
    header = re.search(r"-- Constants: (.*)\.", SCRIPT_SOURCES[name])
    script = load_script(name, **dict.fromkeys(header[1].split(", ") if header else [], 1))
    assert shared_redis.client.script_load(script)
    code = re.sub(r"'.*?'|redis\.\w+", "", script)
    declarations = " ".join(re.findall(r"^local (.*?) =", code, re.MULTILINE))
    used, declared = (set(re.findall(r"\b[A-Z][A-Z_]+\b", text)) for text in (code, declarations))
    assert used - declared <= {"KEYS", "ARGV"}


def test_load_script_expands_includes_and_removes_comments():
    script = load_script("acknowledge_entries", LIMIT=3, CHANNEL="events")
    assert script.splitlines()[:4] == [
        "#!lua flags=allow-oom",
        "local LIMIT = 3",
        'local CHANNEL = "events"',
        "local GROUP, CONSUMER = 'fuzzyserve', 'writer'",
    ]
    assert "--" not in script


def test_set_oom_flag_changes_only_shebang():
    assert set_oom_flag("#!lua\nreturn 1", True) == "#!lua flags=allow-oom\nreturn 1"
    assert set_oom_flag("#!lua\nreturn 1", False) == "#!lua\nreturn 1"
