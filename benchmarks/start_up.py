"""Start-up time with a warm kernel cache: `--help`, a small job, and `serve --demo`."""

import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path

from benchmarks.serving import get_cpu_time
from fuzzyserve.cli import app
from ruleengine.core.registry import METHODS
from tests.support.processes import FUZZYSERVE_COMMAND, ServerProcess

MAX_HELP_SECONDS = 0.3
MAX_JOB_SECONDS = 3.0
MAX_DEMO_SECONDS = 5.0
REPEAT_COUNT = 5
IRIS_EXAMPLE = {"features": [4.4, 1.4], "class": "versicolor"}


def iter_commands(directory: Path) -> Iterator[tuple[str, list[str], float]]:
    """Yield the title, the arguments and the time limit of each command."""
    yield "--help", ["--help"], MAX_HELP_SECONDS
    for command in app.registered_commands:
        name = command.name or command.callback.__name__
        yield f"{name} --help", [name, "--help"], MAX_HELP_SECONDS
    data_path = str(files("fuzzyserve.server") / "iris.csv")
    model_path = str(directory / "iris.fuzzy")
    train_arguments = ["train", data_path, "--target", "species", "--out", model_path]
    for method in METHODS:
        yield f"train, {method}", [*train_arguments, "--method", method], MAX_JOB_SECONDS
        yield f"predict, {method}", ["predict", model_path, data_path], MAX_JOB_SECONDS


def get_children_cpu_time() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_command(arguments: list[str]) -> tuple[float, float]:
    """Return the wall time and the CPU time of a command, in seconds."""
    start_time = time.perf_counter()
    start_cpu_time = get_children_cpu_time()
    subprocess.run([*FUZZYSERVE_COMMAND, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start_time, get_children_cpu_time() - start_cpu_time


def time_demo() -> tuple[float, float, float]:
    """Return the wall and CPU time until a new server is ready, and its first `/learn` latency."""
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory, "--demo") as server:
        ready_time = time.perf_counter()
        cpu_time = get_cpu_time(server)
        server.post_learn([IRIS_EXAMPLE]).raise_for_status()
        return ready_time - start_time, cpu_time, time.perf_counter() - ready_time


def measure_medians(measure_times: Callable[[], tuple[float, ...]]) -> list[float]:
    measure_times()  # warm-up, which may compile kernels
    samples = [measure_times() for _ in range(REPEAT_COUNT)]
    return [statistics.median(times) for times in zip(*samples, strict=True)]


def report_times(title: str, wall_time: float, cpu_time: float, max_seconds: float) -> bool:
    """Print the times, and return whether `wall_time` meets the target."""
    print(
        f"{title:20} {wall_time:5.2f} s, processor {cpu_time:5.2f} s, target {max_seconds} s",
        flush=True,
    )
    return wall_time <= max_seconds


def run_benchmark() -> bool:
    passed = True
    with tempfile.TemporaryDirectory() as directory:
        for title, arguments, max_seconds in iter_commands(Path(directory)):
            wall_time, cpu_time = measure_medians(partial(time_command, arguments))
            passed &= report_times(title, wall_time, cpu_time, max_seconds)
    wall_time, cpu_time, learn_time = measure_medians(time_demo)
    passed &= report_times("serve --demo", wall_time, cpu_time, MAX_DEMO_SECONDS)
    print(f"{'its first /learn':20} {learn_time * 1000:5.0f} ms")
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
