"""Training and scoring on a real Dask scheduler with worker processes."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import psutil
import pytest
from sklearn.base import clone
from typer.testing import CliRunner

from fuzzyserve.cli import app
from ruleengine import (
    AdditiveClassifier,
    ChiClassifier,
    HammingClassifier,
    InputError,
    fit_in_parts,
    load,
)
from ruleengine.mapreduce.scheduler import open_executor
from tests.support.clusters import DaskTestCluster
from tests.support.datasets import assert_same_entries, generate_customer_table
from tests.support.processes import wait_until

GRID = {"labels": 4, "partition": "uniform", "features": "all"}
TABLE = generate_customer_table(3000)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with DaskTestCluster(tmp_path_factory.mktemp("cluster"), worker_count=2) as process:
        yield process


@pytest.fixture
def file_pattern(tmp_path, monkeypatch):
    """Return a pattern relative to a directory other than the workers' working directory."""
    monkeypatch.chdir(tmp_path)
    for index, chunk in enumerate(TABLE.iter_slices(700)):
        chunk.write_parquet(f"part-{index}.parquet")
    TABLE.write_csv("whole.csv")
    return "part-*.parquet"


def fit_locally(estimator):
    return clone(estimator).fit(TABLE.drop("kind"), TABLE["kind"])


def run_command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("weights", ["own-cell", "all-examples"])
@pytest.mark.parametrize("maps", [1, 8, 128])
def test_exact_fusion_equals_single_machine_fit(cluster, file_pattern, weights, maps):
    estimator = ChiClassifier(**GRID, weights=weights)
    expected = fit_locally(estimator)
    fit_in_parts(
        estimator, file_pattern, "kind", scheduler=cluster.client, maps=maps, sample_rows=300
    )
    assert_same_entries(estimator, expected)
    assert len(estimator.model_.manifest.training_info.get("maps")["rules"]) == maps


def test_commands_run_on_cluster(cluster, file_pattern):
    scheduler_options = ("--scheduler", cluster.address)
    options = ("--target", "kind", "--method", "hamming", "--bits", "10", "--radius", "1")
    assert "from 3,000 rows" in run_command(
        "train", file_pattern, *options, "--out", "model", *scheduler_options
    )
    assert_same_entries(load("model"), fit_locally(HammingClassifier(1, bits=10)))
    assert run_command("predict", "model", file_pattern, *scheduler_options) == run_command(
        "predict", "model", "whole.csv"
    )
    actual, expected = (
        json.loads(run_command("evaluate", "model", *data, "--target", "kind", "--json"))
        for data in ((file_pattern, *scheduler_options), ("whole.csv",))
    )
    assert actual.pop("calibration_error") == pytest.approx(expected.pop("calibration_error"))
    for key in ("auc", "average_precision"):  # a cluster ranks binned probabilities
        assert actual.pop(key) == pytest.approx(expected.pop(key), abs=1e-3)
    assert actual == expected


def test_default_method_trains_on_cluster_from_all_rows(cluster, file_pattern):
    options = ("--target", "kind", "--out", "model", "--scheduler", cluster.address)
    output = run_command("train", file_pattern, *options)
    assert "Method: additive" in output
    assert "from 3,000 rows" in output
    assert run_command("predict", "model", file_pattern, *options[-2:]) == run_command(
        "predict", "model", "whole.csv"
    )
    X, y = TABLE.drop("kind"), TABLE["kind"]
    assert load("model").score(X, y) > fit_locally(AdditiveClassifier()).score(X, y) - 0.02


def test_dask_frame_fits_and_predicts_with_or_without_client(cluster):
    frame = dd.from_pandas(TABLE.to_pandas(), npartitions=5)
    X = frame.drop(columns="kind")
    estimator = ChiClassifier(**GRID, weights="all-examples")
    expected = fit_locally(estimator)
    assert_same_entries(clone(estimator).fit(X, frame["kind"]), expected)
    fit_in_parts(estimator, frame, "kind", scheduler=cluster.client, maps=3)
    assert_same_entries(estimator, expected)
    predictions = estimator.predict(X).compute(scheduler=cluster.client)
    assert predictions.tolist() == expected.predict(TABLE).tolist()


def test_worker_error_names_file_and_line(cluster, file_pattern):
    with open("whole.csv", "a") as file:
        file.write("1,2\n")
    with pytest.raises(InputError, match=r"^whole\.csv, line 3002: 2 cells where 5"):
        fit_in_parts(ChiClassifier(), "whole.csv", "kind", scheduler=cluster.client)


def test_job_survives_worker_kill(cluster, file_pattern):
    estimator = ChiClassifier(**GRID, weights="all-examples")
    steps = []
    worker = psutil.Process(cluster.workers[1].pid)
    (address,) = (key for key, pid in cluster.client.run(os.getpid).items() if pid == worker.pid)

    def suspend_worker_before_map(step):
        steps.append(step)
        if sum(text.startswith("Learning") for text in steps) == 2:
            worker.suspend()  # so that the job cannot end before the worker does

    def has_tasks():
        return worker.status() == psutil.STATUS_STOPPED and cluster.client.processing()[address]

    options = {"scheduler": cluster.client, "maps": 128, "progress": suspend_worker_before_map}
    with ThreadPoolExecutor() as pool:
        job = pool.submit(fit_in_parts, clone(estimator), file_pattern, "kind", **options)
        try:
            wait_until(has_tasks, 120)
            assert not job.done()
        finally:
            worker.kill()
        assert_same_entries(job.result(120), fit_locally(estimator))
    assert len(cluster.client.nthreads()) == 1


def test_local_cluster_listens_only_on_loopback():
    def list_listening_addresses():
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        alive = (process for process in processes if process.status() != psutil.STATUS_ZOMBIE)
        sockets = (socket for process in alive for socket in process.net_connections())
        return {socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN}

    before = list_listening_addresses()
    with open_executor("local") as executor:
        assert list(executor.map_ordered(abs, [-1, -2])) == [1, 2]
        assert {address.ip for address in list_listening_addresses() - before} == {"127.0.0.1"}
