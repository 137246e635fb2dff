import io

import pytest

from ruleengine import ChiClassifier, InputError
from ruleengine.io import csv
from ruleengine.io.formats import read_raw_table
from ruleengine.io.prediction_data import write_predictions
from ruleengine.io.table import ReadOptions
from ruleengine.io.training_data import read_training_data

ROWS = [(1.5, "red", "a"), (None, "blue", "b")] * 10


def read_outcome(paths, categorical=()):
    try:
        features = read_training_data(paths, "kind", True, categorical).features
    except InputError as error:
        return str(error)
    return features.schema, features.rows()


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize(
    "rows",
    [
        "1.5 red a\n? blue b\n",
        "  1.5   red a \n    ?  blue b\n \n",
        ' 1.5  "red" a  \r\n? "blue" "b"\r\n',
    ],
)
def test_space_separated_text_is_read(save_file, read_rows, rows, has_header):
    path = save_file("a.data", " size  colour kind \n" * has_header + rows * 10)
    assert read_rows(path, "kind" if has_header else "-1", has_header) == ROWS


def test_space_separated_text_may_have_quoted_spaces_and_decimal_commas(save_file, read_rows):
    path = save_file("a.txt", 'size "home town" kind\n1,5 "New York" a\n2,5 "A\nB" b\n')
    assert read_rows(path) == [(1.5, "New York", "a"), (2.5, "A\nB", "b")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("size kind\n1 a\n2 b\n3\n", "line 4: 1 cells where 2"),
        ("size sort\n1 a\n2 b\n", "its columns are 'size', 'sort'"),
        ("id,the kind\n1,New York\n2,San Jose\n", "its columns are 'id', 'the kind'"),
    ],
)
def test_errors_describe_actual_columns(save_file, read_data, text, message):
    with pytest.raises(InputError, match=message):
        read_data(save_file("a.txt", text))


def test_spaces_in_comma_separated_text_do_not_separate(save_file, read_rows):
    path = save_file("a.csv", "New York City,a\nSalt Lake City,b\n")
    assert read_rows(path, "-1", False) == [("New York City", "a"), ("Salt Lake City", "b")]


@pytest.mark.parametrize("header", ["home town\n", ""])
def test_spaces_in_single_column_do_not_separate(save_file, header):
    records = [{"home town": "New York"}, {"home town": "New Delhi"}]
    model = ChiClassifier().fit(records, ["a", "b"]).model_
    path = save_file("a.csv", f"{header}New York\nNew Delhi\n")
    write_predictions(model, path, output := io.BytesIO(), bool(header), explain=False)
    assert [line[:2] for line in output.getvalue().splitlines()[1:]] == [b"a,", b"b,"]


@pytest.mark.parametrize("separator", [",", " ", "\t"])
@pytest.mark.parametrize(
    "row",
    [
        "1,a b,c",
        " 1,a,c",
        "1,a ,c",
        "1,a,c\v",
        "1,\xa0a,c",
        '1,"",c',
        "01,a,c",
        ",,",
        "1,a",
        "\n",
        "1,a,c,",
        "1,a,c,d",
        "1,a,c,,d",
    ],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_polars_splitter_agrees_with_csv_module(save_file, monkeypatch, separator, row, is_first):
    rows = "2,x,y\n" * 2100
    body = f"{row}\n{rows}" if is_first else rows + row
    path = save_file("a.csv", f"Title\nn,t,kind\n{body}".replace(",", separator))

    def read_cells():
        try:
            columns = read_raw_table(path, ReadOptions(["kind"])).columns
        except InputError as error:
            return str(error)
        return {name: column.to_list() for name, column in columns.items()}

    actual = read_cells()
    monkeypatch.setattr(csv, "_try_split_with_polars", lambda *_: None)
    assert actual == read_cells()


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("other_cell", ["2", '"2,5"', '"2,500"', "NA"])
@pytest.mark.parametrize(
    "cell", ["1.234", "", "NA", "nan", "inf", "1e999", '"1,5"', "007", "x", " 1", "1 ", "a"]
)
def test_float_fast_path_agrees_with_full_analysis(
    save_file, monkeypatch, separator, other_cell, cell
):
    rows = [["a", "b", "kind"], *[["1.125", "3", "x"]] * 30, [cell, other_cell, "y"]]
    path = save_file("a.csv", "\n".join(map(separator.join, rows)))
    expected = read_outcome([path])
    monkeypatch.setattr(csv, "_MIN_FLOAT_PARSING_BYTES", 0)
    monkeypatch.setattr(csv, "FLOAT_SAMPLE_ROWS", 10)
    assert read_outcome([path]) == expected


@pytest.mark.parametrize(
    ("other_rows", "categorical"),
    [("2.50,3,y", []), ("2.50,3,y", ["A"]), ("2,3,y", []), ('2.125,"3,5",y', []), ("x,3,y", ["a"])],
)
def test_float_fast_path_agrees_across_files(save_file, monkeypatch, other_rows, categorical):
    texts = ["a,b,kind\n1.50,3,x\n1.125,4,x", f"a,b,kind\n{other_rows}"]
    paths = [save_file(f"part={index}/a.csv", text) for index, text in enumerate(texts)]
    expected = read_outcome(paths, categorical)
    monkeypatch.setattr(csv, "_MIN_FLOAT_PARSING_BYTES", 0)
    assert read_outcome(paths, categorical) == expected
