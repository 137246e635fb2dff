import json
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

TIMESTAMP = datetime(2024, 1, 31, 18, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    ("value", "arrow_type", "expected"),
    [
        (TIMESTAMP, pa.timestamp("us", "+05:30"), "2024-02-01 00:00:00+05:30"),
        (TIMESTAMP, pa.timestamp("s", "-03:30"), "2024-01-31 15:00:00-03:30"),
        (TIMESTAMP, pa.timestamp("ns", "+0545"), "2024-02-01 00:15:00+05:45"),
        (TIMESTAMP, pa.timestamp("us", "-03:00"), "2024-01-31 15:30:00-03:00"),
        (TIMESTAMP, pa.timestamp("us", "Asia/Kolkata"), "2024-02-01 00:00:00+05:30"),
        (Decimal("-0.1"), pa.decimal256(76, 38), -0.1),
        (Decimal("1e45"), pa.decimal256(50, 2), 1e45),
        (Decimal("0.1"), pa.decimal256(20, 2), 0.1),
    ],
)
def test_arrow_type_is_converted(tmp_path, read_rows, value, arrow_type, expected):
    table = pa.table({"value": pa.array([value, None] * 10, arrow_type), "kind": ["a", "b"] * 10})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=7)
    rows = [  # as text, since datetimes compare equal whatever their offsets
        (str(cell) if isinstance(cell, datetime) else cell, kind)
        for cell, kind in read_rows(tmp_path / "a.parquet")
    ]
    assert rows == [(expected, "a"), (None, "b")] * 10


@pytest.mark.parametrize(
    ("name", "is_feature"),
    [("__null_dask_index__", False), ("__index_level_0__", False), ("index", False), ("age", True)],
)
def test_unnamed_index_is_not_feature(tmp_path, read_data, name, is_feature):
    metadata = {"pandas": json.dumps({"index_columns": [name]})}
    table = pa.table(
        {"size": range(20), "kind": ["a", "b"] * 10, name: range(20)}, metadata=metadata
    )
    pq.write_table(table, tmp_path / "a.parquet")
    assert (name in read_data(tmp_path / "a.parquet").features.columns) == is_feature


@pytest.mark.parametrize("name", ["__null_dask_index__", "Unnamed: 0", "...1"])
def test_index_that_was_saved_as_csv_is_not_feature(save_file, read_data, name):
    path = save_file("a.csv", f"{name},index,kind\n0,5,a\n1,6,b\n")
    assert read_data(path).features.columns == ["index"]
