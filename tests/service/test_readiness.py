"""Requests that arrive during a worker's warm-up, and a warm-up that fails."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ServerProcess, wait_until

# A file, since only then does multiprocessing run it in each worker too.
PROGRAM = """
import os, time
import fuzzyserve.http.app as app
from fuzzyserve.cli import main

load_cached_kernels = app.load_cached_kernels

def warm_up():
    {statement}
    load_cached_kernels()

app.load_cached_kernels = warm_up
if __name__ == "__main__":
    main()
"""


def make_command(directory, statement):
    """Return a command for a server whose workers run `statement` at the start of the warm-up."""
    path = directory / "program.py"
    path.write_text(PROGRAM.format(statement=statement))
    return [sys.executable, path]


def test_upload_during_warm_up_returns_once_classify_works(tmp_path, redis_server):
    signal_file = tmp_path / "continue"
    command = make_command(
        tmp_path, f"while not os.path.exists({str(signal_file)!r}): time.sleep(0.01)"
    )
    with (
        ThreadPoolExecutor() as executor,
        ServerProcess(tmp_path, command=command, redis_url=redis_server.url, wait=False) as server,
    ):

        def upload_and_classify():
            server.push_model(make_alarm_rule_base())
            return server.post_classify(NORTH_FEATURES)

        wait_until(server.is_listening, 120)
        result = executor.submit(upload_and_classify)
        wait_until(lambda: server.fetch_model_listing().get("version"), 300)
        assert server.post_classify(NORTH_FEATURES).status_code == 503
        signal_file.touch()
        assert result.result().raise_for_status().json()["class"] == "alert"


@pytest.mark.parametrize("workers", [1, 2])
def test_warm_up_failure_exits_with_cause_in_log(tmp_path, workers):
    command = make_command(tmp_path, "raise RuntimeError('no space for the ' + 'cache')")
    with ServerProcess(tmp_path, command=command, workers=workers, wait=False) as server:
        assert server.process.wait(300) > 0
        assert "RuntimeError('no space for the cache')" in server.log_path.read_text()


def test_garbage_collection_skips_start_up_objects(tmp_path, redis_server):
    count_path = tmp_path / "object_count"
    statement = f"""
    import gc, pathlib
    start = app.ModelManager.start
    def count_objects_and_start(manager):
        pathlib.Path({str(count_path)!r}).write_text(str(len(gc.get_objects())))
        start(manager)
    app.ModelManager.start = count_objects_and_start
    """
    command = make_command(tmp_path, statement)
    with ServerProcess(tmp_path, command=command, redis_url=redis_server.url):
        assert int(count_path.read_text()) < 30_000  # of about 300,000
