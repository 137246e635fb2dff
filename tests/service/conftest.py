import subprocess
import sys

import pytest


@pytest.fixture(scope="session", autouse=True)
def fill_kernel_cache():
    """Tests that list a server's kernels expect it to have none left to compile once ready."""
    command = [sys.executable, "-m", "fuzzyserve.serving.compiler_pool"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
