"""Server helpers, shared by the HTTP benchmarks."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import polars as pl
import psutil

from benchmarks.common import read_dataset, split_train_test
from ruleengine import ChiClassifier
from tests.support.processes import ServerProcess

DATASET_NAMES = ["phoneme", "magic", "adult", "letter", "covtype"]


@contextmanager
def run_temporary_server(**options: Any) -> Iterator[ServerProcess]:
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory, **options) as server:
        yield server


def get_embedded_redis_url(server: ServerProcess) -> str:
    return f"unix://{quote(str(server.directory))}/redis/redis.sock"


def get_cpu_time(server: ServerProcess) -> float:
    """Return the user and system time of the server's main process, in seconds."""
    cpu_times = psutil.Process(server.process.pid).cpu_times()
    return cpu_times.user + cpu_times.system


def deploy_default_model(server: ServerProcess, name: str) -> pl.DataFrame:
    """Fit and serve a default model of dataset `name`, and return the held-out features."""
    train, test = split_train_test(read_dataset(name))
    model_path = server.directory / "model.fuzzy"
    ChiClassifier().fit(train.drop("class"), train["class"]).save(model_path)
    server.push_model(model_path)
    return test.drop("class")


def post_batch_with_curl(server: ServerProcess, upload_path: Path, query: str = "") -> Path:
    """Stream a file through `/classify/batch`, and return the path of the saved response."""
    response_path = server.directory / "response.ndjson"
    url = f"{server.url}/classify/batch{query}"
    command = ["curl", "-sSf", "-XPOST", "-T", upload_path, "-o", response_path, url]
    subprocess.run(command, check=True)
    return response_path
