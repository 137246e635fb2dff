import datetime
import gzip
import io
import json

import polars as pl
import pytest
import xlsxwriter

from ruleengine import ChiClassifier, InputError
from ruleengine.io.prediction_data import write_predictions
from ruleengine.io.training_data import read_training_data

DAY = datetime.date(2024, 1, 31)
NAMES = ["size", "code", "day", "kind"]
ROWS = [
    [1.234, "007", DAY, 1],
    [1.5e-12, "NA", DAY.replace(day=2), 2],
    [None, "12", DAY, 1],
    [9.0, "NA", DAY, 2],
]
FRAME = pl.DataFrame(ROWS, NAMES, orient="row")
ARFF = "% note\n@relation r\n@attribute size real [0, 9]\n@attribute 'code' {007, NA, '12'}\n"
ARFF += "@attribute day date\n@attribute kind integer\n@data\n"


def make_workbook(**sheets):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in rows.items() if isinstance(rows, dict) else enumerate(rows):
                sheet.write_row(index, 1, row)
    return file.getvalue()


def make_parquet(frame):
    frame.write_parquet(file := io.BytesIO())
    return file.getvalue()


def make_ndjson(*objects):
    return "".join(json.dumps(value, default=str) + "\n" for value in objects)


FILES = {
    "a.csv": FRAME.write_csv(),
    "a.tsv.gz": gzip.compress(FRAME.write_csv(separator="\t").encode()),
    "a.ndjson.gz": gzip.compress(FRAME.write_ndjson().encode()),
    "a.jsonl": make_ndjson(
        *({"id": 5, "kind": row.pop("kind"), "features": row} for row in FRAME.to_dicts())
    ),
    "a.parquet": make_parquet(FRAME.cast({"day": pl.Datetime, "size": pl.Float32})),
    "a.xlsx": make_workbook(notes=[["see data"]], data=[["Title"], [], NAMES, *ROWS]),
    "a.dat": ARFF + FRAME.write_csv(include_header=False, null_value="<null>"),
    "a.arff": ARFF
    + FRAME.write_csv(include_header=False, null_value="?", quote_style="non_numeric"),
}


def fit_file(path):
    return read_training_data([path], "kind", True).fit_model(ChiClassifier(), estimate=False)


def predict_file(model, path, **options):
    write_predictions(model.model_, path, output := io.BytesIO(), True, True, **options)
    return output.getvalue().decode()


@pytest.mark.parametrize("name", FILES)
def test_all_formats_give_same_table_and_predictions(save_file, name):
    data = read_training_data([save_file(name, FILES[name])], "kind", True)
    rows = [  # Parquet's timestamps stay typed
        (size, code, str(day).removesuffix(" 00:00:00")) for size, code, day in data.features.rows()
    ]
    assert rows == [(size, code, str(day)) for size, code, day, _ in ROWS]
    assert repr(data.classes.to_list()) == "[1, 2, 1, 2]"
    model = ChiClassifier(5, features="all").fit(data.features, data.classes)
    assert (
        len({predict_file(model, save_file(*file), identifiers=["code"]) for file in FILES.items()})
        == 1
    )


def test_declared_types_are_preserved(save_file):
    text = make_ndjson({"a": "1.5", "kind": True}, {"A ": "?", "kind": 1}, {"kind": "1"})
    data = read_training_data([save_file("a.ndjson", text)], "kind", True)
    assert repr((data.features.rows(), data.classes.to_list())) == repr(
        ([("1.5",), ("?",), (None,)], [True, 1, "1"])
    )
    text = "@relation r\n@attribute a {1,2}\n@attribute kind {x,'y, z'}\n@data\n2,x\n{1 'y, z'}\n"
    data = read_training_data([save_file("a.arff", text)], "kind", True)
    assert (data.features.rows(), data.classes.to_list()) == ([("2",), ("1",)], ["x", "y, z"])


def test_mixed_formats_concatenate_and_worksheet_is_selectable(save_file):
    paths = [save_file(name, FILES[name]) for name in ("a.csv", "a.parquet", "a.jsonl")]
    assert read_training_data(paths, "kind", True).features["size"].count() == 9
    path = save_file("b.xlsx", make_workbook(one=[NAMES, *ROWS], two=[NAMES, ROWS[0]]))
    assert read_training_data([path], "kind", True, worksheet="two").features.height == 1


def make_repetitive_parquet(length, row_count, dtype=pl.String):
    text = pl.Series(["x" * length], dtype=dtype).gather([0] * row_count)
    return make_parquet(pl.DataFrame({"a": text, "kind": 1}))


def test_workbook_with_one_long_cell_is_accepted(save_file):
    rows = [["note", "kind"], ["x" * 32_000, "a"], *[["short", "b"]] * 3000]
    assert (
        read_training_data(
            [save_file("a.xlsx", make_workbook(s=rows))], "kind", True
        ).features.height
        > 1
    )


INVALID_FILES = [
    ("a.parquet", make_repetitive_parquet(100_000, 2000), "a.parquet unpacks"),
    ("a.parquet", make_repetitive_parquet(100_000, 2000, pl.Categorical), "bytes of text"),
    ("a.xlsx", make_workbook(s=[["x" * 32_000] * 50] * 100), "a.xlsx unpacks.*of text"),
    ("a.arff", f"@attribute kind {{{'x' * 100_000}}}\n@data\n" + "{}\n" * 2000, "a.arff unpacks"),
    (
        "a.xlsx",
        make_workbook(s=[[], NAMES, *ROWS, ["x", 1, 1, 1]]),
        "row 7, column 'size': 'x' is not",
    ),
    ("a.xlsx", make_workbook(s=[NAMES, *ROWS, ["Total", None, None, 6]]), "row 6.*totals"),
    ("a.xlsx", make_workbook(one=[NAMES], two=[NAMES]), "'one', 'two' all match"),
    ("a.xlsx", make_workbook(one=[["a"]], two=[["b"]]), "none of the sheets"),
    ("a.xlsx", make_workbook(s={0: NAMES, 1_000_000: [None] * 16_000 + [1]}), "limit"),
    ("a.xlsx", FILES["a.xlsx"][:-50], "not a complete xlsx"),
    ("a.parquet", FILES["a.parquet"][:-50], "not a complete Parquet"),
    ("a.parquet", make_parquet(pl.DataFrame({"a": [[1]], "kind": [1]})), "row 1, column 'a'"),
    ("a.csv", FILES["a.xlsx"], "zip archive"),
    ("a.csv", FILES["a.jsonl"], "is JSON"),
    ("a.csv.gz", gzip.compress(b"0" * (1 << 20)) * 5000, "limit"),
    ("a.csv", "1,2,a\n3,4,b\n", "`header=False`"),
    ("a.csv", "a,kind\n1,2\n2,2.5\n", "line 3, column 'kind': the target is continuous"),
    ("a.ndjson", make_ndjson(*({"a": a, "kind": 1} for a in (1, "x", 2))), "line 2, column 'a'"),
    ("a.ndjson", "[" * 100_000, "line 1.*nested"),
    ("a.arff", ARFF + "1,8,x,1\n", "line 8, column 'code'"),
    ("a.arff", ARFF + "1,'NA,x,1\n", "line 8.*quote"),
]


@pytest.mark.parametrize(
    ("name", "content", "message"), INVALID_FILES, ids=[case[2] for case in INVALID_FILES]
)
def test_invalid_file_is_rejected_with_cause(save_file, name, content, message):
    with pytest.raises(InputError, match=message):
        fit_file(save_file(name, content))


def test_predict_escapes_identifiers_and_keeps_empty_rows(save_file):
    model = ChiClassifier(5, features="all").fit([{"v": "a"}, {"v": "b"}], ["x", "y"])
    path = save_file("a.csv", "id,v\n007,a\n=1+1,?\n1.50,b\n")
    output = predict_file(model, path, identifiers=["ID"], keep_empty=True)
    starts = [line.split(",")[:2] for line in output.splitlines()]
    assert starts == [["id", "class"], ["007", "x"], ["'=1+1", ""], ["1.50", "y"]]
