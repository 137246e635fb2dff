import csv
import gzip
import io

import polars as pl
import pytest

from ruleengine import ChiClassifier, InputError
from ruleengine.io.prediction_data import write_predictions
from ruleengine.io.training_data import read_training_data

CLEAN = "size,colour,kind\n1.5,red,a\n,blue,b\n30.25,red,a\n4,blue,b\n"
ROWS = [(1.5, "red"), (None, "blue"), (30.25, "red"), (4.0, "blue")]
VARIANTS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr only": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "title": "Sizes, colours and kinds\n\n" + CLEAN,
    "padded title": "Report,,\n,,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n4", "\n\n,,\n  \n4") + "\n\n",
    "spaces": CLEAN.replace(",", " , "),
    "quotes after spaces": CLEAN.replace(",red", ', "red"'),
    "header case": CLEAN.replace("kind", " KIND"),
    "category case": CLEAN.replace("30.25,red", "30.25,Red"),
    "unicode form": CLEAN.replace("kind", "\uff4bind"),
    "marks": CLEAN.replace("\n,", "\nNA,"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("30.25", "size,colour,kind\n30.25"),
    "index": "".join(f"{row or ''},{line}\n" for row, line in enumerate(CLEAN.splitlines())),
}


@pytest.fixture
def save_file(save_file):
    return lambda content, name="data.csv": save_file(name, content)


def predict_classes(model, path, header=True):
    output = io.BytesIO()
    write_predictions(model.model_, path, output, header, explain=False)
    return [line.split(",")[0] for line in output.getvalue().decode().splitlines()]


@pytest.mark.parametrize("text", VARIANTS.values(), ids=VARIANTS)
def test_csv_variant_reads_like_clean_file(save_file, text):
    data = read_training_data([save_file(text)], "kind", has_header=True)
    features = data.features.with_columns(pl.col("colour").str.to_lowercase())
    assert (features.rows(), data.classes.to_list()) == (ROWS, list("abab"))
    model = ChiClassifier().fit(data.features, data.classes)
    assert (
        predict_classes(model, save_file(text))
        == predict_classes(model, save_file(CLEAN))
        == ["class", *"abab"]
    )


def test_multiple_files_with_gzip_and_reordered_columns(save_file):
    paths = [
        save_file(gzip.compress(CLEAN.encode()), "a.csv.gz"),
        save_file("Kind,colour,size\nc,red,7\n"),
    ]
    assert read_training_data(paths, "kind", True).features.rows() == [*ROWS, (7.0, "red")]


@pytest.mark.parametrize("target", ["0", "-3", "x0"])
def test_headerless_file_selects_target_by_position_or_name(save_file, target):
    data = read_training_data([save_file("a,1,5\nb,9,6\nb,8,7\n")], target, has_header=False)
    model = ChiClassifier().fit(data.features, data.classes)
    for text in ("a,1,5\nb,9,6\n", "1,5\n9,6\n"):
        assert predict_classes(model, save_file(text), header=False) == ["class", "a", "b"]


def test_codes_numbers_and_booleans_keep_their_types(save_file):
    text = "code,age,land,gene,ok,kind\n007,07,NA,Aa,TRUE,1\n12,31,EU,aa,false,2\n"
    data = read_training_data([save_file(text)], "kind", True)
    assert data.features.rows() == [("007", 7, "NA", "Aa", True), ("12", 31, "EU", "aa", False)]
    assert repr(data.classes.to_list()) == "[1, 2]"


def test_na_is_missing_in_all_columns_if_numeric_column_uses_it(save_file):
    data = read_training_data([save_file("mass,sex,kind\nNA,NA,a\n3,male,b\n")], "kind", True)
    assert data.features.rows() == [(None, None), (3, "male")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("30.25", "thirty"), "line 4, column 'size': 'thirty' is not a plain number"),
        ("T\n\n" + CLEAN.replace("30.25", "inf"), "line 6, column 'size': 'inf' is not a finite"),
        (CLEAN.replace("30.25", '"1,234"'), "line 4, column 'size': '1,234' could be"),
        ("size;kind\n1,5;a\n1.234;b\n", "line 3, column 'size': '1.234' could be"),
        (CLEAN.replace("30.25", "30%") + "5,red,a\n" * 9, "line 4.*'30%' is not a plain number"),
        ("size,kind\n1,\n2,NA\n", "no row of .* has a class in 'kind'"),
        (CLEAN.replace("30.25,red,a", "30.25,red"), "line 4: 2 cells where 3"),
        (CLEAN.replace("30.25,red,a", "30,25,red,a"), "line 4: 4 cells where 3"),
        (CLEAN.replace("30.25,red", '30.25,"red'), "line 4.*quote"),
        (
            CLEAN.replace("kind", "sort"),
            "no column 'kind'; its columns are 'size', 'colour', 'sort'",
        ),
        (CLEAN.replace("colour", "size"), "2 columns are named 'size'"),
        ("size;kind\n950;a\n1.200;b\n", "line 3, column 'size': '1.200' could be"),
        (CLEAN + "Total,,3\n", "line 6.*totals"),
        ("size,kind\n", "no rows"),
        ("", "empty"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_csv_is_rejected_with_location(save_file, content, message):
    with pytest.raises(InputError, match=message):
        read_training_data([save_file(content)], "kind", True)


def test_predict_reports_invalid_line_and_escapes_formulas(save_file):
    model = ChiClassifier().fit([{"v": "a"}, {"v": "b"}], ["=1+1", "-1"])
    assert predict_classes(model, save_file("v\na\nb\n")) == ["class", "'=1+1", "-1"]
    with pytest.raises(InputError, match="line 3: every feature is missing"):
        predict_classes(model, save_file("v,w\na,1\n,2\n"))


def test_cell_may_exceed_field_size_limit_of_csv_module(save_file):
    long_text = "x" * (csv.field_size_limit() + 1)
    data = read_training_data(
        [save_file(CLEAN.replace("blue", long_text))], "kind", has_header=True
    )
    assert data.features["colour"][1] == long_text
