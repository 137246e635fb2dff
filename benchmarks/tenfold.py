"""Growth of time and peak memory at ten times the rows, features, rules or upload size."""

import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import ruleengine
from benchmarks.common import encode_request_lines
from benchmarks.hard_cases import ESTIMATOR_CLASSES
from benchmarks.serving import post_batch_with_curl, run_temporary_server
from fuzzyserve.concurrency import release_free_memory
from tests.support.processes import ServerProcess

MAX_GROWTH = 13  # above 10, to allow for sorting and cache misses
_NOISE_FLOOR_BYTES = 8 << 20  # smaller differences are allocator noise
# Settings under which the model size grows with the row count.
_LARGE_MODEL_SETTINGS = {
    "chi": {"labels": 5, "partition": "quantile", "features": "all", "weights": "own-cell"},
    "hamming": {"bits": "all", "radius": 2},
    "complex": {},
}


class ResourceUsage(NamedTuple):
    seconds: float
    peak_bytes: int  # increase of the peak resident set size


def generate_dataset(row_count: int, feature_count: int = 20) -> tuple[np.ndarray, np.ndarray]:
    """Return `X` and `y`. The three classes depend on four features and on noise."""
    rng = np.random.default_rng(row_count + feature_count)
    X = rng.normal(size=(row_count, feature_count)).round(3)
    score = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3] + rng.normal(0, 0.3, row_count)
    return X, np.digitize(score, [-0.6, 0.6])


def measure_usage(function: Callable[[], object], pid: int | str = "self") -> ResourceUsage:
    """Call `function` twice. Return the minimum time and the maximum memory increase of `pid`."""
    proc_directory = Path("/proc", str(pid))

    def read_peak_rss() -> int:
        status = (proc_directory / "status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024

    times = []
    peak_sizes = []
    for _ in range(2):
        release_free_memory()
        (proc_directory / "clear_refs").write_text("5")  # resets VmHWM
        initial_rss = read_peak_rss()
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
        peak_sizes.append(read_peak_rss() - initial_rss)
    return ResourceUsage(min(times), max(peak_sizes))


def check_growth(title: str, method: str, measure_at_scale: Callable[[int], ResourceUsage]) -> bool:
    small = measure_at_scale(1)
    large = measure_at_scale(10)
    time_growth = large.seconds / small.seconds
    memory_growth = large.peak_bytes / max(small.peak_bytes, _NOISE_FLOOR_BYTES)
    print(
        f"| {title} | {method} | {small.seconds:.2f} s | {time_growth:.1f}x "
        f"| {small.peak_bytes / 1e6:.0f} MB | {large.peak_bytes / 1e6:.0f} MB |",
        flush=True,
    )
    return time_growth <= MAX_GROWTH and memory_growth <= MAX_GROWTH


def check_data_scaling(server: ServerProcess, method: str) -> bool:
    estimator = ESTIMATOR_CLASSES[method]()
    model_path = server.directory / "model.fuzzy"
    upload_path = server.directory / "upload.ndjson"
    X, y = generate_dataset(10_000, 8)

    def measure_predict(scale: int) -> ResourceUsage:
        return measure_usage(partial(estimator.predict, generate_dataset(50_000 * scale, 8)[0]))

    def measure_upload(scale: int) -> ResourceUsage:
        lines = encode_request_lines(pl.DataFrame(X), use_feature_names=False)
        upload_path.write_bytes(b"".join(lines) * 5 * scale)
        return measure_usage(partial(post_batch_with_curl, server, upload_path), server.process.pid)

    def measure_fit(row_count: int, feature_count: int) -> ResourceUsage:
        return measure_usage(partial(estimator.fit, *generate_dataset(row_count, feature_count)))

    estimator.fit(X, y).save(model_path)
    server.push_model(model_path)
    scenarios = {
        "`predict`, from 50,000 rows": measure_predict,
        "An upload, from 50,000 lines": measure_upload,
        "`fit`, from 50,000 rows": lambda scale: measure_fit(50_000 * scale, 20),
        "`fit`, from 50 features": lambda scale: measure_fit(5000, 50 * scale),
    }
    results = [check_growth(title, method, function) for title, function in scenarios.items()]
    return all(results)


def check_load_scaling(directory: Path, method: str) -> bool:
    def measure_load(scale: int) -> ResourceUsage:
        model_path = directory / "model.fuzzy"
        make_estimator = partial(ESTIMATOR_CLASSES[method], **_LARGE_MODEL_SETTINGS[method])
        make_estimator().fit(*generate_dataset(100_000 * scale)).save(model_path)
        return measure_usage(partial(ruleengine.load, model_path))

    return check_growth("`load`, from 100,000 rules or codes", method, measure_load)


def run_benchmark() -> bool:
    passed = True
    with run_temporary_server() as server:
        for method in ESTIMATOR_CLASSES:
            passed &= check_data_scaling(server, method)
        for method in _LARGE_MODEL_SETTINGS:
            passed &= check_load_scaling(server.directory, method)
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())
