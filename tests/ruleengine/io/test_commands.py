"""The formats and `--encoding`, through each command that reads data files."""

import json

import pytest
from typer.testing import CliRunner

from fuzzyserve.cli import app, format_error
from ruleengine import InputError

RECORDS = [
    {"size": index % 7, "town": ["Orléans", "Leeds"][index % 2], "kind": "ab"[index % 2]}
    for index in range(40)
]


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(params=["json_array", "partitions"])
def data_path(request, save_file):
    if request.param == "json_array":
        return save_file("a.json", json.dumps(RECORDS, ensure_ascii=False).encode("utf-16"))
    for kind in "ab":
        rows = [f"{row['size']} {row['town']}\n" for row in RECORDS if row["kind"] == kind]
        path = save_file(
            f"data/kind={kind}/a.txt", "".join(["size town\n", *rows]).encode("utf-16")
        )
    return path.parent.parent


@pytest.mark.parametrize("train_options", [[], ["--maps", 2]])
def test_every_command_reads_data_in_given_encoding(tmp_path, data_path, train_options):
    model_path = tmp_path / "model.fuzzy"
    data = [data_path, "--encoding", "utf-16"]
    labeled_data = [*data, "--target", "kind"]
    run_command("train", *labeled_data, "--method", "chi", "--out", model_path, *train_options)
    lines = run_command("predict", model_path, *data, "--id", "kind").splitlines()
    assert {line[:3] for line in lines[1:]} == {"a,a", "b,b"}
    assert json.loads(run_command("evaluate", model_path, *labeled_data, "--json"))["accuracy"] == 1
    output = run_command("report", model_path, *labeled_data, "--out", tmp_path / "report.html")
    assert "40 rows, accuracy 100.0%" in output
    output = run_command("transfer", model_path, *data, "--out", tmp_path / "new.fuzzy", "--json")
    assert json.loads(output)["rows"] == 40


def test_decoding_error_names_flag(tmp_path, data_path):
    with pytest.raises(InputError) as error_info:
        run_command("train", data_path, "--target", "kind", "--out", tmp_path / "model.fuzzy")
    assert "encoding with --encoding" in format_error(error_info.value)
