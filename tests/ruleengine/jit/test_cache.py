"""A cache that cannot be read or written must lead only to recompilation."""

import os
import random
import shutil
import subprocess
import sys

import pytest

KERNEL_SOURCE = """
from ruleengine.jit.compile import kernel

@kernel
def add_one(value):
    return value + 1
"""
CALL_SCRIPT = "from demo import add_one as f; print(f(41), len(f.stats.cache_hits))"
# Without this capability, root is subject to file permissions like any other user.
UNPRIVILEGED = (
    ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "demo.py").write_text(KERNEL_SOURCE)
    return tmp_path


def run_kernel(directory, setup="pass", **env_overrides):
    """Return whether the kernel came from the cache, and the standard error output."""
    env = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    process = subprocess.run(
        [*UNPRIVILEGED, sys.executable, "-B", "-c", f"{setup}; {CALL_SCRIPT}"],
        cwd=directory,
        env=env | {"XDG_CACHE_HOME": str(directory / "home")} | env_overrides,
        capture_output=True,
        text=True,
    )
    assert process.stdout in ("42 0\n", "42 1\n"), process.stderr
    return process.stdout == "42 1\n", process.stderr


def corrupt_object_code(content):
    start = content.index(b"\x7fELF" if sys.platform == "linux" else b"add_one") + 16
    return content[:start] + bytes(400) + content[start + 400 :]


@pytest.mark.parametrize(
    ("suffix", "corrupt"),
    [
        ("nbi", lambda content: content[: len(content) // 2]),
        ("nbi", lambda content: bytes(len(content))),
        ("nbc", lambda content: b""),
        ("nbc", lambda content: random.Random(0).randbytes(len(content))),
        ("nbc", corrupt_object_code),
    ],
    ids=["truncated-index", "zeroed-index", "empty-data", "random-data", "object-code"],
)
def test_corrupt_file_is_replaced(directory, suffix, corrupt):
    run_kernel(directory)
    [path] = directory.glob(f"__pycache__/*.{suffix}")
    path.write_bytes(corrupt(path.read_bytes()))
    assert [run_kernel(directory) for _ in range(2)] == [(False, ""), (True, "")]


def test_file_of_other_compiler_version_is_not_loaded(directory):
    run_kernel(directory, "import numba, llvmlite; llvmlite.__version__ = '0.1.0'")
    assert run_kernel(directory) == (False, "")


def test_data_file_of_other_cpu_is_not_loaded(directory):
    run_kernel(directory)
    run_kernel(directory, NUMBA_CPU_NAME="generic")
    host_path, generic_path = sorted(directory.glob("__pycache__/*.nbc"))
    shutil.copy(host_path, generic_path)
    assert run_kernel(directory, NUMBA_CPU_NAME="generic") == (False, "")


def test_read_only_cache_is_loaded_and_unreadable_cache_is_bypassed(directory):
    run_kernel(directory)
    (directory / "__pycache__").chmod(0o555)
    assert run_kernel(directory) == (True, "")
    for path in directory.glob("__pycache__/*"):
        path.chmod(0)
    assert [run_kernel(directory) for _ in range(2)] == [(False, ""), (True, "")]
    assert list(directory.glob("home/**/*.nbc"))


def test_kernel_runs_without_writable_directory(directory):
    for name in ("__pycache__", "home", "configured"):
        (directory / name).touch()
    is_cached, errors = run_kernel(directory, NUMBA_CACHE_DIR=str(directory / "configured"))
    assert (is_cached, errors.count("NUMBA_CACHE_DIR")) == (False, 1)


def test_kernel_runs_when_write_fails(directory):
    setup = "from resource import *; setrlimit(RLIMIT_FSIZE, (2000, 2000))"
    assert "cannot be saved" in run_kernel(directory, setup)[1]
    assert {path.suffix for path in directory.glob("__pycache__/*")} == {".lock", ".nbi"}
    assert [run_kernel(directory) for _ in range(2)] == [(False, ""), (True, "")]


def test_process_waits_for_another_that_compiles_the_kernel(directory):
    # The first process reports that it holds the lock, and compiles only after the second starts.
    pause = (
        "import sys; from numba.core import dispatcher as d; run = d._FunctionCompiler.compile; "
        "d._FunctionCompiler.compile = lambda *a: (print(flush=True), input(), run(*a))[-1]"
    )
    report_wait = (
        "import time; sleep = time.sleep; "
        "time.sleep = lambda s: (print(flush=True), setattr(time, 'sleep', sleep))"
    )
    options = {"cwd": directory, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = []
    for setup in (pause, report_wait):
        command = [sys.executable, "-c", f"{setup}; {CALL_SCRIPT}"]
        processes.append(subprocess.Popen(command, **options))
        assert processes[-1].stdout.readline() == "\n"
    assert [process.communicate("\n")[0] for process in processes] == ["42 0\n", "42 1\n"]
