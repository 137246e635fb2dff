"""What `train` reports about skipped rows, leaks and the order of rows."""

import re
import shlex

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from fuzzyserve.cli import app
from ruleengine import InputError, load
from tests.support.orders import generate_orders

ORDERS, CLASSES, _ = generate_orders(900)
TABLE = ORDERS.with_columns(outcome=CLASSES)

whole_and_in_parts = pytest.mark.parametrize("options", ["", "--maps 2"])


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(command, table=None):
        if table is not None:
            table.write_csv("data.csv")
        return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False).stdout

    return run_command


@pytest.fixture
def train(run_cli):
    return lambda table, options="": run_cli(
        f"train data.csv --target outcome --out model {options}", table
    )


@whole_and_in_parts
def test_ordinary_table_is_described_without_warning(train, options):
    output = train(TABLE, options)
    assert re.search(r"created_at +date +used for: time, hour, weekday, month", output)
    assert re.search(r"amount +number +unit: \$", output)
    assert not re.search("alone predicts|time order|skipped", output)


@whole_and_in_parts
def test_rows_without_class_are_skipped_and_counted(train, run_cli, options):
    classes = pl.Series(CLASSES).scatter([3, 4], None).scatter([5], "NA")
    output = train(ORDERS.with_columns(outcome=classes), options)
    assert "from 897 rows" in output
    assert "Rows skipped because they have no class: 3" in output
    assert load("model").classes_.tolist() == ["fraud", "ok"]
    for files in ("model data.csv", "data.csv --folds 2"):
        assert "3 more have no class" in run_cli(f"evaluate {files} --target outcome")


@whole_and_in_parts
def test_leaking_column_is_named_and_can_be_excluded(train, run_cli, options):
    losses = np.where(CLASSES == "fraud", np.arange(900) + 0.5, 0).astype(str)
    table = TABLE.with_columns(loss=losses)
    assert re.findall(r"column (\w+) alone predicts", train(table, options)) == ["loss"]
    output = train(
        table.with_columns(table["loss"].clone().scatter(9, "oops")), f"--exclude LOSS {options}"
    )
    assert "not used: excluded" in output
    assert "alone predicts" not in output
    assert run_cli("predict model data.csv", ORDERS).count("\n") == 901


@pytest.mark.parametrize("descending", [False, True])
def test_accuracy_on_latest_rows_shows_change_of_concept(train, descending):
    table = TABLE.sort("created_at").with_row_index()
    swapped = pl.col("outcome").replace({"ok": "fraud", "fraud": "ok"})
    table = table.with_columns(pl.when(pl.col("index") >= 720).then(swapped).otherwise("outcome"))
    output = train(table.sort("index", descending=descending).drop("index"))
    accuracy = re.search(r"sorted by created_at.* the latest 180 is ([\d.]+)%", output)
    assert float(accuracy[1]) < 40


def test_runs_of_classes_suggest_time_order_but_sorted_classes_do_not(train):
    runs = np.random.default_rng(0).integers(0, 2, 90).repeat(10)
    assert "time order" in train(ORDERS.with_columns(outcome=runs))
    assert "time order" not in train(TABLE.sort("outcome", maintain_order=True))


@whole_and_in_parts
@pytest.mark.parametrize(("column", "cell"), [("created_at", "soon"), ("rate", "high")])
def test_stray_cell_is_reported_with_its_line(train, options, column, cell):
    table = TABLE.with_columns(
        TABLE[column].clone().scatter(40, cell), TABLE["outcome"].clone().scatter(2, None)
    )
    with pytest.raises(InputError, match=f"data.csv, line 42, column '{column}': '{cell}' is not"):
        train(table, options)


def test_mistyped_class_weight_is_rejected(train):
    with pytest.raises(InputError, match="'fruad', which is not a class"):
        train(TABLE, "--class-weight fruad=3")
