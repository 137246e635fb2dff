import json
import math

import pytest

from ruleengine import InputError
from ruleengine.io import json_records
from ruleengine.io.formats import is_model_file
from ruleengine.io.table import SourceInfo

RECORDS = [
    {"size": 1.5, "note": 'NaN, "Infinity" \\', "kind": "a"},
    {"size": math.nan, "note": math.nan, "kind": "b"},
] * 4
ROWS = [(1.5, RECORDS[0]["note"], "a"), (None, None, "b")] * 4


def format_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps(RECORDS)),
        ("a.json", "\ufeff\n" + json.dumps(RECORDS, indent=2)),
        ("a.jsonl", json.dumps(RECORDS)),
        ("a.json", format_lines(RECORDS)),
    ],
)
def test_arrays_and_lines_are_read_with_nan_as_missing(save_file, read_rows, name, text):
    assert read_rows(save_file(name, text)) == ROWS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", json.dumps([*RECORDS, 5]), "record 9: each record must be one JSON object"),
        ("a.json", json.dumps([*RECORDS, {"size": [1]}]), "record 9, column 'size'"),
        ("a.json", json.dumps([*RECORDS, {"size": math.inf}]), "record 9, column 'size'.*finite"),
        ("a.json", format_lines([*RECORDS, {"size": -math.inf}]), "line 9, column 'size'.*finite"),
        ("a.json", '[\n{"a": 1},\n{"a" 2}\n]', "line 3: JSON is malformed"),
        ("a.json", '[\n{"a": 1},\n', "line 2: .*truncated"),
        ("a.json", "[]", "no rows"),
        ("a.json", "[" * 100_000 + "]" * 100_000, "nested"),
        ("a.txt", json.dumps(RECORDS), "is JSON; use the suffix .json"),
    ],
    ids=range(9),
)
def test_invalid_json_is_rejected_with_location(save_file, read_data, name, text, message):
    with pytest.raises(InputError, match=message):
        read_data(save_file(name, text))


@pytest.mark.parametrize("first_line", [b'{"a": NaN}', b'{"a": "\xe9"}', b'[{"a": 1},'])
def test_json_data_is_not_mistaken_for_model(save_file, first_line):
    assert not is_model_file(save_file("a.json", first_line + b'\n{"a": 1}\n'))


@pytest.mark.parametrize(
    "line",
    [
        "",
        "{}",
        '{"count": 1.5}',
        '{"count": true}',
        '{"count": "1"}',
        '{"count": 18446744073709551615}',
        '{"size": 2}',
        '{"size": NaN}',
        '{"size": Infinity}',
        '{"name": 1}',
        '{"name": " "}',
        '{"extra\\"": 1}',
    ],
)
def test_typed_decoder_agrees_with_generic_decoder(monkeypatch, line):
    regular_lines = format_lines([{"count": 1, "size": 0.5, "name": "a"}] * 500)
    text = f"{regular_lines}{line}\n{regular_lines}".encode()

    def read_cells():
        table = json_records.read_ndjson(text, SourceInfo("a"))
        cells = {name: column.to_list() for name, column in table.columns.items()}
        return cells, table.get_line_number(table.row_count - 1)

    expected = read_cells()
    monkeypatch.setattr(json_records, "_MIN_BLOCK_BYTES", 100)
    monkeypatch.setattr(json_records, "_BLOCK_BYTES_PER_COLUMN", 500)
    assert read_cells() == expected
