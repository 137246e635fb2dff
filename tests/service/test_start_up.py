"""The modules that a command imports, and its output at start-up."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import msgspec

import ruleengine
from fuzzyserve.cli.compilation import COMPILE_NOTICE
from ruleengine.core.registry import METHODS
from tests.support.datasets import generate_mixed_data, make_alarm_rule_base
from tests.support.processes import FUZZYSERVE_COMMAND

IMPORT_ALL_MODULES = """
import csv, gc, locale, logging, os, pkgutil, signal, sys, threading, warnings
# These dependencies add warning filters or environment variables when they are imported.
import distributed, fastapi, matplotlib, numba, numpy, pandas, polars, sklearn.model_selection

def get_process_settings():
    return {
        "csv": csv.field_size_limit(),
        "environment": dict(os.environ),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "locale": locale.setlocale(locale.LC_ALL),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "matplotlib": dict.copy(matplotlib.rcParams),
        "numpy": (numpy.geterr(), numpy.get_printoptions()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "sys": (sys.getrecursionlimit(), sys.getswitchinterval(), sys.excepthook),
        "threads": threading.active_count(),
        "warnings": (list(warnings.filters), warnings.formatwarning),
    }

before = get_process_settings()
for name in ("ruleengine", "fuzzyserve"):
    for module in pkgutil.walk_packages(__import__(name).__path__, f"{name}."):
        if not module.name.endswith("__main__"):
            __import__(module.name)
print([name for name, value in get_process_settings().items() if value != before[name]])
"""


def run_python(program, **variables):
    command = [sys.executable, "-c", program]
    env = os.environ | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True)


def list_loaded_modules(*commands):
    calls = "".join(f"app({arguments}, standalone_mode=False)\n" for arguments in commands)
    output = run_python(
        f"import sys\nfrom fuzzyserve.cli import app\n{calls}print(*sys.modules)"
    ).stdout
    return set(output.splitlines()[-1].split())


def test_help_loads_no_numerical_package():
    assert not list_loaded_modules(["--help"], ["train", "--help"]) & {"numpy", "numba", "polars"}


def test_importing_changes_no_process_wide_setting():
    assert run_python(IMPORT_ALL_MODULES).stdout.strip() == "[]"


def test_library_names_no_command_line_flag():
    paths = Path(ruleengine.__file__).parent.rglob("*.py")
    assert [path for path in paths if re.search(r"\s--[a-z]", path.read_text())] == []


def test_version_option_prints_package_version():
    output = subprocess.check_output([*FUZZYSERVE_COMMAND, "--version"], text=True)
    assert output == f"fuzzyserve {version('fuzzyserve')}\n"


def test_train_and_predict_do_not_import_sklearn(tmp_path):
    frame, classes = generate_mixed_data(60)
    data = str(tmp_path / "data.csv")
    model = str(tmp_path / "model.fuzzy")
    frame.with_columns(kind=classes).write_csv(data)
    train = ["train", data, "--target", "kind", "--out", model, "--method"]
    commands = (
        arguments for name in METHODS for arguments in ([*train, name], ["predict", model, data])
    )
    frame.with_columns(kind=frame["size"].rank() > 55).write_csv(rare := tmp_path / "rare.csv")
    loaded = list_loaded_modules(
        *commands, ["train", str(rare), "--target", "kind", "--out", model]
    )
    assert "ruleengine.io.prediction_data" in loaded
    assert not loaded & {"sklearn", "scipy.stats", "pandas", "joblib"}


def test_compile_notice_is_printed_only_when_compiling(tmp_path):
    (tmp_path / "alarm.json").write_bytes(msgspec.json.encode(make_alarm_rule_base()))
    command = [*FUZZYSERVE_COMMAND, "rules", tmp_path / "alarm.json"]
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "empty")}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        first_line = process.stderr.readline()
        process.kill()  # long before it has compiled
    assert first_line == f"{COMPILE_NOTICE}\n"

    subprocess.run(command, check=True, capture_output=True)
    assert subprocess.run(command, check=True, capture_output=True).stderr == b""
