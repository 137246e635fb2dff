"""A new user's first minutes, beside release 0.3.0, with empty package and kernel caches.

`scripts/serve` runs in a fresh clone until its first explained response, and `train` runs from a
newly installed wheel. Only committed files count. `BASELINE_PYTHON` is the Python for 0.3.0.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support.processes import ServerProcess, wait_until

REPOSITORY_ROOT = Path(__file__).parent.parent
BASELINE_COMMIT = "06a24e4"
MAX_TIME_FRACTION = 0.25
IRIS_FEATURES = {"petal_length": 4.4, "petal_width": 1.4}
SAMPLE_SECONDS = 10
MAX_COMPILE_SECONDS = 600


def prepare_clone(directory: Path, revision: str, python: str) -> Path:
    """Clone `revision`, and point this process's children at empty caches."""
    clone = directory / "clone"
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", REPOSITORY_ROOT, clone], check=True)
    subprocess.run(["git", "-C", clone, "switch", "--quiet", "--detach", revision], check=True)
    os.environ.pop("PYTHONPATH", None)
    os.environ |= {"PYTHON": python, "XDG_CACHE_HOME": str(directory / "cache")}
    return clone


def measure_latencies(server: ServerProcess) -> np.ndarray:
    """Return the latencies of consecutive explained requests, in ms."""
    times = [time.perf_counter()]
    while times[-1] < times[0] + SAMPLE_SECONDS:
        server.post_classify(IRIS_FEATURES, explain=True).raise_for_status()
        times.append(time.perf_counter())
    return 1000 * np.diff(times)


def print_latencies(title: str, latencies: np.ndarray) -> None:
    median, p99, maximum = np.percentile(latencies, [50, 99, 100])
    print(f"  {title}: median {median:.2f} ms, p99 {p99:.2f} ms, maximum {maximum:.0f} ms")


def has_compiled_all_kernels(server: ServerProcess) -> bool:
    return bool(re.search(r": (\d+) of \1 after", server.log_path.read_text()))


def measure_first_serve(directory: Path, revision: str, python: str) -> float:
    clone = prepare_clone(directory, revision, python)
    # `ServerProcess` passes "serve", which the script adds itself.
    command = ["bash", "-c", 'exec "$0"', clone / "scripts" / "serve"]
    start_time = time.perf_counter()
    with ServerProcess(directory / "data", command=command) as server:
        server.post_classify(IRIS_FEATURES, explain=True).raise_for_status()
        seconds = time.perf_counter() - start_time
        if revision != BASELINE_COMMIT:
            print_latencies("while the other kernels compile", measure_latencies(server))
            wait_until(lambda: has_compiled_all_kernels(server), MAX_COMPILE_SECONDS)
            print(f"  all kernels are compiled after {time.perf_counter() - start_time:.0f} s")
            print_latencies("afterwards", measure_latencies(server))
    return seconds


def measure_first_train(directory: Path, revision: str, python: str) -> float:
    """Installing the wheel is not timed, as the user chooses the installer."""
    clone = prepare_clone(directory, revision, python)
    environment = directory / "environment"
    uv_command = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv_command, "venv", "--python", python, environment], check=True)
    options = ["--python", environment, "--constraint", clone / "requirements.txt"]
    subprocess.run([*uv_command, "pip", "install", "--compile", *options, clone], check=True)
    data_path = REPOSITORY_ROOT / "examples" / "loans.csv"
    arguments = ["train", data_path, "--target", "outcome", "--out", directory / "loans.fuzzy"]
    start_time = time.perf_counter()
    subprocess.run(
        [environment / "bin" / "fuzzyserve", *arguments], check=True, capture_output=True
    )
    return time.perf_counter() - start_time


def run_benchmark() -> bool:
    head = subprocess.check_output(["git", "-C", REPOSITORY_ROOT, "rev-parse", "HEAD"], text=True)
    releases = [(head.strip(), sys.executable), (BASELINE_COMMIT, os.environ["BASELINE_PYTHON"])]
    passed = True
    for title, measure_time in (
        ("scripts/serve", measure_first_serve),
        ("train", measure_first_train),
    ):
        times = []
        for revision, python in releases:
            with tempfile.TemporaryDirectory() as directory:
                times.append(measure_time(Path(directory), revision, python))
        fraction = times[0] / times[1]
        print(f"{title}: {times[0]:.1f} s, 0.3.0 {times[1]:.1f} s, {fraction:.0%}", flush=True)
        passed &= fraction <= MAX_TIME_FRACTION
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
