import io
import zipfile

import numpy as np
import polars as pl
import pytest

from ruleengine import InputError
from ruleengine.io import limits
from ruleengine.io.chunking import estimate_peak_memory
from ruleengine.io.paths import resolve_locations
from ruleengine.io.training_data import read_training_data

FRAME = pl.DataFrame({"size": range(60), "kind": ["a", "b"] * 30})


def make_zip(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize("suffix", ["csv", "json", "ndjson", "parquet"])
def test_only_data_file_of_zip_is_read(save_file, read_rows, suffix):
    getattr(FRAME, f"write_{suffix}")(file := io.BytesIO())
    members = {"d/": "", f"d/a.{suffix}": file.getvalue(), "__MACOSX/d/a": "x", "d/.DS_Store": "x"}
    assert read_rows(save_file("a.ZIP", make_zip(members))) == FRAME.rows()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_zip({"a.csv": "", "b.csv": ""}), r"contains 2 files \('a.csv', 'b.csv'\)"),
        (make_zip({"d/": ""}), "no data file"),
        (make_zip({"a.csv": FRAME.write_csv()})[:-30], "not a complete zip file"),
        (make_zip({"a.zip": make_zip({"a.csv": ""})}), "only once"),
    ],
    ids=range(4),
)
def test_invalid_zip_is_rejected(save_file, read_data, content, message):
    with pytest.raises(InputError, match=message):
        read_data(save_file("a.zip", content))


def test_expansion_limit_applies_to_zip(save_file, monkeypatch):
    monkeypatch.setattr(limits, "_MIN_EXPANSION_LIMIT", 1000)
    path = save_file("a.zip", make_zip({"a.csv": "0" * 1_000_000}))
    with pytest.raises(InputError, match="unpacks to over"):
        read_training_data([path], "kind", True)


def test_memory_estimate_of_zip_matches_its_content(save_file):
    text = pl.DataFrame(np.random.default_rng(0).random((50_000, 3))).write_csv()
    paths = [save_file("a.csv", text), save_file("a.zip", make_zip({"a.csv": text}))]
    expected, actual = map(estimate_peak_memory, resolve_locations(paths))
    assert actual == pytest.approx(expected, rel=0.1)
