"""Processing a file in chunks gives the same results as reading it whole."""

import gzip
import io
import sys
import zipfile
from dataclasses import asdict

import numpy as np
import polars as pl
import pytest
from sklearn.base import clone

from ruleengine import ChiClassifier, CompactClassifier, HammingClassifier, InputError, fit_in_parts
from ruleengine.io import chunking
from ruleengine.io.chunking import split_file
from ruleengine.io.paths import resolve_locations
from ruleengine.io.prediction_data import read_labeled_rows, write_predictions
from ruleengine.io.table import ReadOptions
from ruleengine.io.training_data import read_training_data
from ruleengine.mapreduce.partitioning import LabeledReadOptions
from ruleengine.mapreduce.prediction import evaluate_in_chunks, predict_in_chunks
from ruleengine.mapreduce.training import JobConfig, train_in_chunks
from ruleengine.model_selection.evaluation import evaluate_model
from ruleengine.rules.training.fusion import ANTECEDENT_KINDS, MapDiagnostics
from tests.support.datasets import assert_same_entries, generate_customer_table

GRID = {"labels": 4, "partition": "uniform", "features": "all", "weights": "own-cell"}
CHUNK_BYTES = 9000
TABLE = generate_customer_table(1500)


def fit_in_chunks(estimator, data, weight_column=None, target="kind", header=True, **job_options):
    read_options = LabeledReadOptions(target, header, None, weight_column, CHUNK_BYTES)
    return estimator.from_model(
        train_in_chunks(estimator, data, read_options, JobConfig(**job_options)).model
    )


def fit_in_memory(estimator, path, weight_column=None, target="kind", header=True):
    table = read_training_data([path], target, header, weight_column=weight_column)
    return clone(estimator).fit(table.features, table.classes, table.weights)


def write_irregular_csv(table):
    notes = pl.Series(['two\nlines, "quoted"', "plain", "plain", "plain", "Plain"] * len(table))[
        : len(table)
    ]
    options = {"separator": ";", "decimal_comma": True, "null_value": "NA"}
    text = table.with_columns(note=notes).write_csv(line_terminator="\r\n", **options)
    return f"\ufeffCustomers\r\n\r\n{text}\r\n\r\n".encode()


def write_sparse_ndjson(table):
    late = pl.when(pl.row_index() > 1400).then(pl.col("age") * 2)
    return table.with_columns(late=late).write_ndjson().replace(',"late":null', "").encode()


def write_parquet(table):
    table.write_parquet(data := io.BytesIO(), row_group_size=400)
    return data.getvalue()


FILES = {
    "plain.csv": lambda table: table.write_csv().encode(),
    "awkward.csv": write_irregular_csv,
    "returns.csv": lambda table: table.write_csv(line_terminator="\r").encode(),
    "packed.csv.gz": lambda table: gzip.compress(table.write_csv().encode()),
    "sparse.ndjson": write_sparse_ndjson,
    "groups.parquet": write_parquet,
}


@pytest.fixture
def csv_path(tmp_path):
    TABLE.write_csv(path := tmp_path / "customers.csv")
    return path


@pytest.mark.parametrize("name", FILES)
def test_chunked_training_and_prediction_equal_whole_file(tmp_path, name):
    (path := tmp_path / name).write_bytes(FILES[name](TABLE))
    assert len(split_file(resolve_locations([path])[0], ReadOptions(["kind"]), CHUNK_BYTES)) > 3
    expected = fit_in_memory(ChiClassifier(**GRID), path)
    assert_same_entries(fit_in_chunks(ChiClassifier(**GRID), path, sample_rows=100), expected)

    options = {"has_header": True, "explain": True, "identifiers": ["age"], "worksheet": None}
    write_predictions(expected.model_, path, whole_output := io.BytesIO(), **options)
    predict_in_chunks(
        expected.model_, path, chunked_output := io.BytesIO(), None, CHUNK_BYTES, **options
    )
    assert chunked_output.getvalue() == whole_output.getvalue()


@pytest.mark.parametrize("estimator", [ChiClassifier(**GRID), HammingClassifier(1, bits=8)])
def test_chunked_evaluation_equals_whole_file_with_unknown_classes(csv_path, estimator):
    known = TABLE.filter(pl.col("kind") != "fraud")[::3]
    model = clone(estimator).fit(known.drop("kind"), known["kind"]).model_
    expected = evaluate_model(
        model, [read_labeled_rows(csv_path, model.manifest, "kind", True)], "balanced"
    )
    actual = evaluate_in_chunks(
        model, csv_path, LabeledReadOptions("kind", chunk_bytes=CHUNK_BYTES), None, "balanced"
    )
    assert expected.classes[-1].not_in_model == 3
    for name, value in asdict(expected).items():
        assert asdict(actual)[name] == (pytest.approx(value) if type(value) is float else value)


@pytest.mark.parametrize("weights", ["own-cell", "all-examples"])
def test_chunked_training_applies_weights_and_max_rules(tmp_path, weights):
    weights_column = np.random.default_rng(0).choice([0, 0.5, 3.25], len(TABLE))
    TABLE.with_columns(amount=weights_column).write_csv(path := tmp_path / "weighted.csv")
    settings = {"weights": weights, "class_weight": "balanced", "t_norm": "minimum"}
    estimator = ChiClassifier(**GRID | settings, max_rules=40)
    actual = fit_in_chunks(estimator, path, "amount", map_count=7, sample_rows=200)
    assert_same_entries(actual, fit_in_memory(estimator, path, "amount"))


def test_underflowing_sums_merge_exactly(tmp_path):
    rng = np.random.default_rng(0)
    rows = np.tile(rng.random((6, 1030)), (3, 1)) + rng.random((18, 1030)) / 1e6
    table = pl.DataFrame(rows).with_columns(kind=pl.Series(list("abbc" * 5)[:18]))
    table.write_parquet(path := tmp_path / "wide.parquet")
    estimator = ChiClassifier(**GRID)
    expected = clone(estimator).fit(table.drop("kind"), table["kind"])
    assert expected.model_.table.rule_stats[:, 0].min() < 0
    assert_same_entries(fit_in_parts(estimator, path, "kind", maps=2), expected)


def test_headerless_columns_are_matched_by_position(tmp_path):
    TABLE.write_csv(path := tmp_path / "bare.csv", include_header=False)
    options = {"target": "-1", "header": False}
    actual = fit_in_chunks(ChiClassifier(**GRID), path, sample_rows=100, **options)
    assert_same_entries(actual, fit_in_memory(ChiClassifier(**GRID), path, **options))


@pytest.mark.parametrize("estimator", [ChiClassifier(), HammingClassifier(), CompactClassifier()])
def test_complete_sample_gives_same_automatic_model(tmp_path, estimator):
    TABLE[::4].write_csv(path := tmp_path / "few.csv")
    assert_same_entries(fit_in_chunks(estimator, path, map_count=3), fit_in_memory(estimator, path))


@pytest.mark.parametrize("estimator", [ChiClassifier(), HammingClassifier(), CompactClassifier()])
def test_sorted_rows_are_sampled_fairly_and_all_counted(tmp_path, estimator):
    generate_customer_table(6000).with_row_index("serial").write_parquet(
        path := tmp_path / "sorted.parquet"
    )
    read_options = LabeledReadOptions("kind", chunk_bytes=50_000)
    fitted = estimator.from_model(
        train_in_chunks(estimator, path, read_options, JobConfig(sample_rows=800))[0]
    )
    test_table = generate_customer_table(2000, seed=1)
    assert fitted.score(test_table.drop("kind"), test_table["kind"]) > 0.7
    assert list(fitted.classes_) == ["bad", "fraud", "good"]
    assert fitted.unused_columns_["serial"] == "looks like an identifier"
    change_values = [change.values for change in fitted.model_.iter_changes()]
    if isinstance(fitted, HammingClassifier):
        assert sum(values.sum() for values in change_values) == 6000
    else:
        assert change_values[0].sum() == 6000
        assert change_values[1][:, 1].sum() > 3000


@pytest.mark.parametrize("weights", ["own-cell", "all-examples"])
@pytest.mark.parametrize("fusion", ["average", "max"])
def test_fusion_and_diagnostics_match_separate_fits(tmp_path, fusion, weights):
    table = TABLE.drop("region").drop_nulls().filter(pl.col("kind") != "fraud")
    table = table.sample(1200, shuffle=True, seed=0)
    table.write_csv(path := tmp_path / "mixed.csv")
    ranges = dict.fromkeys(["age", "income", "debt"], (-3, 3))
    estimator = ChiClassifier(
        **GRID | {"weights": weights, "ranges": ranges, "class_weight": {"bad": 1.3}}
    )
    votes = {}
    chunk_sizes = []
    for chunk in table.iter_slices(200):
        chunk_model = clone(estimator).fit(chunk.drop("kind"), chunk["kind"]).model_
        chunk_sizes.append(chunk_model.get_size_stats())
        for rule in chunk_model.iter_rules():
            votes.setdefault(rule.id, {}).setdefault(rule.consequent, []).append(rule.weight)
    fuse = np.mean if fusion == "average" else max
    model = fit_in_chunks(estimator, path, map_count=6, fusion=fusion).model_
    diagnostics = MapDiagnostics.from_manifest(model.manifest)
    assert diagnostics.rules == [size_stats["rules"] for size_stats in chunk_sizes]
    assert diagnostics.dropped == [
        size_stats["antecedents"] - size_stats["rules"] for size_stats in chunk_sizes
    ]
    assert model.get_size_stats()["rules"] == len(votes)
    assert min(diagnostics.unique, diagnostics.repeated, diagnostics.conflicting) > 0
    kinds = diagnostics.decode_kinds(model.table.packed_antecedents)
    for rule, kind in zip(model.decode_rules(np.arange(len(votes))), kinds, strict=True):
        fused = {
            class_value: fuse(weights) for class_value, weights in sorted(votes[rule.id].items())
        }
        assert rule.consequent == max(fused, key=fused.get)
        assert rule.weight == pytest.approx(fused[rule.consequent])
        map_count = len(votes[rule.id][rule.consequent])
        consistent_kind = "repeated" if map_count > 1 else "unique"
        assert ANTECEDENT_KINDS[kind] == ("conflicting" if len(fused) > 1 else consistent_kind)
    assert diagnostics.decode_kinds(model.table.packed_antecedents[1:]) is None


def test_average_fusion_warns_on_class_sorted_rows(csv_path):
    with pytest.warns(UserWarning, match="of 8 maps saw only one class"):
        fit_in_chunks(ChiClassifier(**GRID), csv_path, map_count=8, fusion="average")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"1.5,oops,2,north,good", ", column 'income': 'oops' is not a plain number"),
        (b"1.5,1,north,good", ": 4 cells where 5 are expected"),
        (b"1.5,1,2,n\xf6rth,good", ": this is not UTF-8"),
        (b'1.5,1,2,"north,good', ": a quote is unterminated"),
    ],
)
def test_error_reports_line_number_in_whole_file(csv_path, line, message):
    lines = csv_path.read_bytes().splitlines()
    csv_path.write_bytes(b"\n".join([*lines[:1100], line, *lines[1100:]]))
    with pytest.raises(InputError) as error:
        fit_in_chunks(ChiClassifier(**GRID), csv_path, sample_rows=100)
    assert str(error.value).startswith(f"{csv_path}, line 1101{message}")


def test_key_missing_from_all_lines_is_rejected(tmp_path):
    TABLE.drop("age").write_ndjson(path := tmp_path / "short.ndjson")
    model = ChiClassifier(**GRID).fit(TABLE.drop("kind"), TABLE["kind"]).model_
    with pytest.raises(InputError, match="has no column 'age'"):
        evaluate_in_chunks(model, path, LabeledReadOptions("kind", chunk_bytes=CHUNK_BYTES))


def test_patterns_directories_and_urls_give_same_model(tmp_path, csv_path):
    (directory := tmp_path / "parts").mkdir()
    (directory / "_SUCCESS").touch()
    with zipfile.ZipFile(archive := tmp_path / "parts.zip", "w") as zip_file:
        for index, chunk in enumerate(TABLE.iter_slices(750)):
            (directory / f"{index}.parquet").write_bytes(write_parquet(chunk))
            zip_file.writestr(f"{index}.csv", chunk.write_csv())
    expected = fit_in_memory(ChiClassifier(**GRID), csv_path)
    for data in (
        directory,
        directory / "*.parquet",
        f"file://{directory}",
        f"zip://*.csv::{archive}",
    ):
        assert_same_entries(fit_in_chunks(ChiClassifier(**GRID), data), expected)
    with pytest.raises(FileNotFoundError, match="nothing"):
        fit_in_chunks(ChiClassifier(), directory / "nothing*")


def test_fits_in_memory_respects_memory_limit(tmp_path, monkeypatch):
    for name in ("plain.csv", "packed.csv.gz", "groups.parquet"):
        (path := tmp_path / name).write_bytes(FILES[name](generate_customer_table(20_000)))
        for limit, fits in ((50e6, True), (5e6, False)):
            monkeypatch.setattr(chunking, "get_memory_limit", lambda limit=limit: limit)
            assert chunking.fits_in_memory(resolve_locations([path])) == fits


def test_invalid_settings_and_missing_extras_raise_clear_errors(csv_path, monkeypatch):
    with pytest.raises(InputError, match="only for Chi's learner"):
        fit_in_parts(HammingClassifier(), csv_path, "kind", fusion="max")
    with pytest.raises(InputError, match="maps must be"):
        fit_in_parts(ChiClassifier(), csv_path, "kind", maps=0)
    for module in ("distributed", "fsspec"):
        monkeypatch.setitem(sys.modules, module, None)
    for data, scheduler in ((csv_path, "local"), (f"file://{csv_path}", None)):
        with pytest.raises(InputError, match=r"pip install '\.\[cluster\]'"):
            fit_in_parts(ChiClassifier(), data, "kind", scheduler=scheduler)
    assert fit_in_parts(ChiClassifier(**GRID), csv_path, "kind").n_rules_ > 10
