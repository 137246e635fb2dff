import io

import polars as pl
import pytest

from ruleengine import ChiClassifier, fit_in_parts
from ruleengine.mapreduce.prediction import predict_in_chunks

PARTITIONS = {
    "region=New%20York%2FNJ/year=2023": ("New York/NJ", 2023),
    "region=__HIVE_DEFAULT_PARTITION__/year=2024": (None, 2024),
    "region=north/year=2025": ("north", 2025),
}
SIZES = range(40)


@pytest.fixture(params=["parquet", "csv", "ndjson"])
def directory(request, save_file):
    getattr(pl.DataFrame({"size": SIZES}), f"write_{request.param}")(file := io.BytesIO())
    for partition in PARTITIONS:
        save_file(f"data/{partition}/part-0.{request.param}", file.getvalue())
        save_file(f"data/{partition}/_SUCCESS", "")
    save_file("data/_temporary/region=south/part-0.csv", "")
    return save_file("data/_metadata", "").parent


@pytest.mark.parametrize("pattern", ["", "region=*", "*", "r*/*/*", "r*/**/part-*"])
def test_partition_columns_are_kept(directory, read_rows, pattern):
    expected = [(size, *values) for values in PARTITIONS.values() for size in SIZES]
    assert read_rows(directory / pattern, "year") == expected


def test_partition_columns_are_kept_for_url(directory, read_data):
    assert read_data(f"file://{directory}", "year").features.columns == ["size", "region"]


def test_partition_column_is_learned_and_predicted_in_chunks(directory):
    model = fit_in_parts(ChiClassifier(), directory, "year", maps=2).model_
    options = {"has_header": True, "explain": False, "identifiers": ["year"], "worksheet": None}
    predict_in_chunks(model, directory, output := io.BytesIO(), **options)
    predictions = pl.read_csv(output.getvalue())
    assert predictions["class"].to_list() == predictions["year"].to_list()


def test_column_in_file_takes_precedence(save_file, read_rows):
    assert read_rows(save_file("kind=x/zip=007/a.csv", "size,Kind\n1,a\n"), "Kind") == [
        (1, "007", "a")
    ]
