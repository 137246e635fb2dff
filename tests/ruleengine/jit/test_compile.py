import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from numba.core.compiler_lock import global_compiler_lock

from ruleengine.core.json_writer import TokenWriter
from ruleengine.core.kernels.json_tokens import FRAGMENT_KIND

KERNEL_SOURCE = """
from ruleengine.jit.compile import kernel
{import_statement}

@kernel
def get_limit():
    return {expression}
"""


def run_kernel(directory):
    script = "from demo.kernels import get_limit as f; print(f(), len(f.stats.cache_hits))"
    output = subprocess.check_output([sys.executable, "-B", "-c", script], cwd=directory)
    limit, cache_hit_count = map(int, output.split())
    return limit, cache_hit_count


@pytest.mark.parametrize(
    ("import_statement", "expression"),
    [
        ("from demo.derived import (\n    LIMIT,\n)", "LIMIT"),
        ("from demo import derived", "derived.LIMIT"),
    ],
)
def test_kernel_recompiles_only_when_imported_module_changes(
    tmp_path, import_statement, expression
):
    package = tmp_path / "demo"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "constants.py").write_text("BASE = 1\n")
    (package / "derived.py").write_text("from demo.constants import BASE\nLIMIT = 10 * BASE\n")
    source = KERNEL_SOURCE.format(import_statement=import_statement, expression=expression)
    (package / "kernels.py").write_text(source)
    assert run_kernel(tmp_path) == (10, 0)

    (package / "unrelated.py").write_text("BASE = 3\n")
    assert run_kernel(tmp_path) == (10, 1)

    (package / "constants.py").write_text("BASE = 2\n")
    assert run_kernel(tmp_path) == (20, 0)


def test_binding_a_loaded_kernel_does_not_wait_for_another_compilation():
    TokenWriter([b"x"], None, 1)
    with ThreadPoolExecutor(1) as pool, global_compiler_lock:
        writer = pool.submit(TokenWriter, [b"x"], None, 1).result(timeout=60)
    writer.tokens[0] = FRAGMENT_KIND, 0
    assert writer.write_json(1) == b"x"
