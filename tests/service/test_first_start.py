"""A server whose kernels are not loaded at start-up, as when the cache is still empty."""

import queue
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fuzzyserve.serving import warmup
from fuzzyserve.serving.compiler_pool import compile_in_background
from fuzzyserve.serving.warmup import Stage, WarmupTask
from ruleengine import (
    AdditiveClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
)
from tests.support.datasets import (
    CHI_FAMILIES,
    fit_chi_family,
    generate_mixed_data,
    serialize_estimator,
)
from tests.support.processes import ServerProcess, wait_until

# The real cache stays in use, since compiling takes minutes. A first load stands for a compilation.
PROGRAM = """
import sys, threading
import fuzzyserve.http.app, fuzzyserve.server.first_start
from fuzzyserve.cli import main
from ruleengine.jit.cache import KernelCache

def load_overload(self, *arguments, load_overload=KernelCache.load_overload):
    frame, function_names = sys._getframe(), set()
    while frame := frame.f_back:
        function_names.add(frame.f_code.co_name)
    is_on_event_loop = threading.current_thread() is threading.main_thread()
    is_in_batch = "_predict_and_encode" in function_names and "warm_up" not in function_names
    is_in_lock = "apply_as_revision" in function_names and "load_kernels" not in function_names
    if is_on_event_loop or is_in_batch or is_in_lock:
        print("blocking load of", self._py_func.__name__)
    return load_overload(self, *arguments)

KernelCache.load_overload = load_overload
fuzzyserve.http.app.load_cached_kernels = fuzzyserve.server.first_start.load_cached_kernels = list
main()
"""
STALLED_PROGRAM = (
    """
import threading
from fuzzyserve.serving import warmup

for stage in (warmup.Stage.UPDATES, warmup.Stage.COUNTERFACTUALS):
    warmup._STEP_BY_STAGE[stage] = lambda _: (print("still compiling"), threading.Event().wait())
"""
    + PROGRAM
)
POLICY = {"rules": [{"name": "large", "if": {"size": {"gt": 50}}, "then": "review"}]}
UNUSUAL_ROWS = [[1e9, None, 3, "new", True, 0], [None, None, None, None, True, None]]
ESTIMATORS = {
    "additive": AdditiveClassifier,
    "compact": CompactClassifier,
    "complex": ComplexFuzzyClassifier,
    "hamming": HammingClassifier,
}


def classify_rows(server, rows):
    for client in (server.http_client, server.admin_client):
        for row in rows:
            for query in ("", "explain=true", "counterfactual=true"):
                assert client.post(f"/classify?{query}", json={"features": row}).status_code < 500
            client.post("/classify/batch?explain=true", json={"features": row}).raise_for_status()


@pytest.mark.parametrize("names", [[*CHI_FAMILIES, "compact"], ["additive", "complex", "hamming"]])
def test_no_kernel_loads_where_it_would_delay_other_requests(tmp_path, redis_server, names):
    frame, classes = generate_mixed_data(300)
    rows = [*frame.rows()[:3], *UNUSUAL_ROWS]
    command = [sys.executable, "-c", PROGRAM]
    with ServerProcess(tmp_path, command=command, redis_url=redis_server.url) as server:
        estimators = [
            ESTIMATORS[name]().fit(frame, classes)
            if name in ESTIMATORS
            else fit_chi_family(name, frame, classes)
            for name in names
        ]
        for estimator in estimators:
            server.push_model(serialize_estimator(estimator))
            classify_rows(server, rows)
        server.admin_client.put("/admin/models/default/policy", json=POLICY).raise_for_status()
        for estimator in estimators:
            server.push_model(serialize_estimator(estimator))
            server.post_learn([{"features": rows[0], "class": "new"}]).raise_for_status()
            classify_rows(server, rows)
        assert len(server.list_compiled_kernels()) > 20
        assert re.findall(r"blocking load of (.*)", server.log_path.read_text()) == []


def test_shutdown_rejects_requests_that_wait_for_kernels(tmp_path, redis_server):
    frame, classes = generate_mixed_data(100)
    example = {"features": frame.row(0), "class": "new"}
    command = [sys.executable, "-c", STALLED_PROGRAM]
    with (
        ThreadPoolExecutor() as executor,
        ServerProcess(tmp_path, command=command, redis_url=redis_server.url) as server,
    ):
        server.push_model(serialize_estimator(AdditiveClassifier().fit(frame, classes)))
        futures = [
            executor.submit(server.post_learn, [example]),
            executor.submit(server.post_classify, example["features"], counterfactual=True),
        ]
        wait_until(lambda: server.log_path.read_text().count("still compiling") == 2)
        server.post_classify(example["features"], explain=True).raise_for_status()
        server.process.terminate()
        assert [future.result().status_code for future in futures] == [503, 503]
        server.process.wait(30)
        assert "Traceback" not in server.log_path.read_text()


def list_compiler_processes():
    children = psutil.Process().children()
    return [child for child in children if "--multiprocessing-fork" in read_command(child)]


def read_command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def test_pool_reports_each_task_and_then_exits(monkeypatch):
    monkeypatch.setattr("fuzzyserve.serving.compiler_pool._MAX_PROCESS_COUNT", 1)
    tasks = [WarmupTask(Stage.PREDICTION, "unknown"), WarmupTask(Stage.REQUESTS)]
    messages = []
    with compile_in_background(tasks, tasks[1:], messages.append) as wait_for_tasks:
        with pytest.raises(KeyError, match="unknown"):
            wait_for_tasks()
        wait_until(lambda: not list_compiler_processes())
    assert [message.partition(" after")[0] for message in messages] == [
        "Compiled the kernels for requests: 1 of 2",
        "Could not compile the kernels for prediction (unknown): 2 of 2",
    ]


def test_leaving_the_block_ends_unfinished_tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    messages = []
    with compile_in_background([WarmupTask(Stage.UPDATES, "rules")], (), messages.append):
        assert list_compiler_processes()
    wait_until(lambda: not list_compiler_processes())
    assert messages == []


def test_concurrent_waiters_share_one_load_and_retry_after_a_failure(monkeypatch):
    task, outcomes = WarmupTask(Stage.TRAINING, "shared"), queue.SimpleQueue()

    def run_step(_):
        if error := outcomes.get(timeout=60):
            raise error

    monkeypatch.setattr(warmup, "_cancel_event", threading.Event())
    monkeypatch.setitem(warmup._STEP_BY_STAGE, Stage.TRAINING, run_step)
    outcomes.put(MemoryError())
    with pytest.raises(MemoryError):
        task.wait_for_kernels()
    with ThreadPoolExecutor(4) as pool:
        waiters = [pool.submit(task.wait_for_kernels) for _ in range(4)]
        wait_until(lambda: all(waiter.running() for waiter in waiters))
        outcomes.put(None)  # a second load would time out
        assert [waiter.result() for waiter in waiters] == [None] * 4
    assert task.is_loaded()
