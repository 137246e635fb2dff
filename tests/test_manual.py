"""The manual's examples work when they are pasted, and its links resolve.

A page's `sh` and `python` blocks run in order, in a directory that has `examples/`, against a fresh
demo. They share their variables. A `json` block right after an `sh` block is the end of its output.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import redis

from fuzzyserve.auth import get_token_path
from fuzzyserve.settings import Settings
from tests.support.manual import (
    MANUAL_PAGES,
    REPOSITORY_ROOT,
    extract_anchors,
    extract_code_blocks,
    extract_links,
)
from tests.support.processes import (
    ADMIN_TOKEN,
    ServerProcess,
    build_environment,
    forget_deleted_models,
)

DEFAULT_PORT = 8000
DEFAULT_DATA_DIRECTORY = "~/.local/share/fuzzyserve"
RUNNABLE_LANGUAGES = ("sh", "python")
MAX_SKIPPED_BLOCKS = 8
BENCHMARKS_PAGE = REPOSITORY_ROOT / "docs" / "benchmarks.md"  # its blocks take hours
EXAMPLE_PAGES = [
    page for page in MANUAL_PAGES if page != BENCHMARKS_PAGE and extract_code_blocks(page)
]


def get_page_name(page):
    return page.name


@pytest.fixture(scope="module")
def shared_demo(tmp_path_factory):
    """As `scripts/serve` runs it: with an embedded Redis, and the token in its data directory."""
    directory = tmp_path_factory.mktemp("demo")
    get_token_path(directory).write_text(ADMIN_TOKEN)
    with ServerProcess(directory, "--demo", admin_token="") as server:
        yield (
            server,
            {name: server.download_model(name) for name in ("default", "hamming", "credit")},
        )


@pytest.fixture
def demo(shared_demo):
    server, models = shared_demo
    yield server
    server.delete_models()
    with redis.Redis(unix_socket_path=str(server.directory / "redis" / "redis.sock")) as client:
        forget_deleted_models(client)
    for name, content in models.items():
        server.push_model(content, name)


@pytest.fixture
def terminal(demo, tmp_path, monkeypatch):
    """Give this process the environment of a reader whose default server is the demo."""
    shutil.copytree(REPOSITORY_ROOT / "examples", tmp_path / "examples")
    (tmp_path / ".curlrc").write_text("fail-with-body\nsilent\nshow-error\n")
    monkeypatch.chdir(tmp_path)
    variables = build_environment(url=demo.url, port=demo.port, data_dir=demo.directory)
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"
    variables |= {"CURL_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
    for name in os.environ.keys() - variables.keys():
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    # A client's default address is in no example's text, and may be somebody's real server.
    def connect(self, address, connect=socket.socket.connect):
        assert address[1] != DEFAULT_PORT, "the example must name its server"
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", connect)


def redirect_to_server(server, text):
    text = re.sub(rf"(127\.0\.0\.1|localhost):{DEFAULT_PORT}\b", f"127.0.0.1:{server.port}", text)
    assert not re.search(rf"(:|port\W+){DEFAULT_PORT}\b", text, re.IGNORECASE), "an unknown address"
    return text.replace(DEFAULT_DATA_DIRECTORY, str(server.directory))


def run_shell(text, monkeypatch):
    """Run `text`, export the variables that it sets, and return its output."""
    variables_path = Path(".variables").absolute()
    command = ["bash", "-aeuo", "pipefail", "-c", f'{text}\nenv -0 >"$0"', variables_path]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=600)
    output = process.stdout.decode()
    assert process.returncode == 0, f"{text}\n{output}\n{process.stderr.decode()}"
    assert '"error":' not in output, f"{text}\n{output}"  # a batch's bad line is no HTTP error
    for name, value in (
        assignment.split("=", 1) for assignment in variables_path.read_text().split("\0")[:-1]
    ):
        if name != "SHELLOPTS":
            monkeypatch.setenv(name, value)
    return output


def parse_json_values(text):
    values = []
    while text := text.lstrip():
        value, end = json.JSONDecoder().raw_decode(text)
        values.append(value)
        text = text[end:]
    return values


def assert_matches_shown(shown, actual):
    """The manual may omit keys, and round fractions."""
    if isinstance(shown, dict):
        assert shown.keys() <= actual.keys()
        for key, value in shown.items():
            assert_matches_shown(value, actual[key])
    elif isinstance(shown, list):
        for pair in zip(shown, actual, strict=True):
            assert_matches_shown(*pair)
    elif isinstance(shown, float):
        assert actual == pytest.approx(shown, rel=0.01, abs=0.01)
    else:
        assert actual == shown


def assert_accepted(server, value):
    """Send `value`, if it is a rule base or an example."""
    if not isinstance(value, dict) or "features" not in value or "model" in value:
        return
    if isinstance(value["features"], list) and isinstance(value["features"][0], dict):
        server.push_model(value, "from-the-manual")
    else:
        response = server.admin_client.post(
            "/learn" if "class" in value else "/classify", json=value
        )
        assert response.is_success, response.text


@pytest.mark.usefixtures("terminal")
@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=get_page_name)
def test_code_blocks_run_and_match_shown_output(page, demo, monkeypatch):
    namespace = {"__name__": "__main__"}
    output = None
    for block in extract_code_blocks(page):
        previous_output = output
        output = None
        if block.has_skip_marker:
            continue
        if block.language == "sh":
            output = run_shell(redirect_to_server(demo, block.text), monkeypatch)
        elif block.language == "python":
            source = "\n" * block.line + redirect_to_server(demo, block.text)
            exec(compile(source, page, "exec"), namespace)
        elif block.language == "json" and block.is_after_code_block and previous_output is not None:
            shown = parse_json_values(block.text)
            assert_matches_shown(
                shown,
                parse_json_values(previous_output[previous_output.index("{") :])[-len(shown) :],
            )
        elif block.language == "json":
            for value in parse_json_values(block.text):
                assert_accepted(demo, value)


def test_skipped_block_count_is_bounded():
    blocks = [block for page in EXAMPLE_PAGES for block in extract_code_blocks(page)]
    assert {block.language for block in blocks} <= {*RUNNABLE_LANGUAGES, "json", "text"}
    assert sum(block.has_skip_marker for block in blocks) <= MAX_SKIPPED_BLOCKS


@pytest.mark.parametrize("page", MANUAL_PAGES, ids=get_page_name)
def test_local_links_resolve(page):
    def is_broken(link):
        target = page.parent / link.path if link.path else page
        return not target.exists() or (
            link.fragment and link.fragment not in extract_anchors(target)
        )

    local_links = [link for link in map(urlsplit, extract_links(page)) if not link.scheme]
    assert [link.geturl() for link in local_links if is_broken(link)] == []


def test_readme_links_every_page():
    assert {f"docs/{page.name}" for page in REPOSITORY_ROOT.glob("docs/*.md")} <= {
        *extract_links(REPOSITORY_ROOT / "README.md")
    }


def test_pages_referenced_by_code_exist():
    directories = ("benchmarks", "deploy", "loadtest", "ruleengine", "scripts", "service")
    files = (path for directory in directories for path in (REPOSITORY_ROOT / directory).rglob("*"))
    sources = (path for path in files if path.suffix in (".py", ".yaml", ".yml", ".html", ".js"))
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named
    assert {name for name in named if not (REPOSITORY_ROOT / name).exists()} == set()


def test_every_setting_is_documented():
    page = (REPOSITORY_ROOT / "docs" / "settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name.upper()}`" not in page] == []
