"""An end-to-end test of the command line. scripts/check-install runs this on installed copies."""

import csv
import json
import os
import re
import shlex
import subprocess

import pytest

from tests.support.datasets import generate_mixed_data
from tests.support.processes import FUZZYSERVE_COMMAND, ServerProcess, build_environment, wait_until

COMMAND = shlex.split(os.environ.get("FUZZYSERVE_UNDER_TEST", "")) or FUZZYSERVE_COMMAND


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, classes = generate_mixed_data(500)
    frame.with_columns(kind=classes).write_csv("data.csv")

    def run_command(line, status=0):
        env = build_environment(data_dir=tmp_path / "server")
        process = subprocess.run(
            [*COMMAND, *shlex.split(line)], env=env, capture_output=True, text=True
        )
        assert process.returncode == status, process.stderr
        assert "Traceback" not in process.stderr
        return process.stderr if status else process.stdout

    return run_command


def test_demo_train_push_classify_and_pull(run_cli, tmp_path):
    with ServerProcess(tmp_path / "server", "--demo", command=COMMAND, admin_token="") as server:
        commands = wait_until(lambda: re.findall(r"(?m)^curl .*", server.log_path.read_text()))
        prediction, loan_prediction = (
            server.http_client.post(url, content=body).json()
            for _, url, _, body in map(shlex.split, commands)
        )
        assert loan_prediction["class"] == "defaulted"
        assert ["amount", "job"] in [reason["features"] for reason in loan_prediction["reasons"]]
        assert prediction["rule"]["text"].endswith("versicolor")
        assert prediction["alongside"]["hamming"]["class"] == "versicolor"
        assert all(server.http_client.get(path).is_success for path in ("/", "/console/main.js"))
        assert (tmp_path / "server" / "admin-token").stat().st_mode & 0o777 == 0o600

        assert "from 500 rows" in run_cli(
            "train data.csv --target kind --out model --method chi --labels 3"
        )
        predicted = list(csv.DictReader(run_cli("predict model data.csv --explain").splitlines()))
        assert predicted[0]["rule"] in run_cli("rules model")
        assert "version 2 is live" in run_cli(f"push model --url {server.url}")
        frame, classes = generate_mixed_data(500)
        response = server.http_client.post(
            "/classify/batch",
            content="\n".join(json.dumps({"features": row}) for row in frame.to_dicts()),
        )
        served_classes = [json.loads(line)["class"] for line in response.text.splitlines()[:-1]]
        assert served_classes == [row["class"] for row in predicted]
        assert (classes == served_classes).mean() > 0.8
        run_cli(f"pull copy --url {server.url}")
        assert (tmp_path / "copy").read_bytes() == (tmp_path / "model").read_bytes()

        (tmp_path / "rules.json").write_text(run_cli("rules model --format json"))
        run_cli(f"push rules.json --name edited --url {server.url}")
        assert (
            server.post_classify(frame.row(0), model="edited").json()["class"] == served_classes[0]
        )
        assert "404" in run_cli(f"pull copy --name absent --url {server.url}", 1)

        assert "Method: additive" in run_cli("train data.csv --target kind --out additive")
        predicted = list(csv.DictReader(run_cli("predict additive data.csv").splitlines()))
        assert " THEN " in run_cli("rules additive --limit 1")
        run_cli(f"push additive --name additive --url {server.url}")
        prediction = server.post_classify(frame.row(0), model="additive").json()
        assert prediction["class"] == predicted[0]["class"]

    with ServerProcess(tmp_path / "server", "--demo", command=COMMAND) as server:
        wait_until(lambda: "model=demo" in server.log_path.read_text())
        assert server.post_classify(frame.row(0)).json()["version"] == 2


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train absent.csv --target kind --out model", 1, "absent.csv: No such file"),
        ("train data.csv --target kind --out data.csv", 2, "overwrite the data"),
        ("train data.csv --target kind --out absent/model", 1, "does not exist"),
        ("train data.csv --target kind --out model --labels one", 1, "--labels must be"),
        ("train data.csv --target kind --out model --max-rules 0", 1, "--max-rules must be"),
        ("train data.csv --target kind --out model --class-weight x=2", 1, "--class-weight names"),
        ("train data.csv --target kind --out model --max-conditions 4", 1, "--max-conditions must"),
        ("train data.csv --target kind --out model --monotone size", 2, "COLUMN:CLASS=+1"),
        ("train data.csv --target kind --out model --monotone x:big=+1", 1, "--monotone lists"),
        ("train data.csv --target kind --out model --monotone size:x=+1", 1, "--monotone names"),
        ("train data.csv --target kind --out model --monotone colour:big=+1", 1, "have no order"),
        (
            "train data.csv --target kind --out model --method chi --max-conditions 2",
            2,
            "not apply",
        ),
        ("train data.csv --target kind --out model --method additive --labels 3", 2, "not apply"),
        (
            "train data.csv --target kind --out model --labels 3 --max-conditions 2",
            2,
            "--labels applies only to the method chi, and --max-conditions only to additive",
        ),
        ("train data.csv --target size --out model", 1, "continuous"),
        ("train data.csv --target size --out model", 1, "list the column with --categorical"),
        ("train data.csv --target 0 --out model", 1, "is not a header, pass --no-header"),
        ("predict data.csv data.csv", 1, "data.csv: this is neither a fuzzyserve model file"),
        ("push data.csv", 1, "no admin token"),
    ],
)
def test_invalid_command_prints_error(run_cli, line, status, message):
    assert message in run_cli(line, status)
