"""The exported query gives the library's predictions, on real DuckDB and PostgreSQL."""

import copy
from functools import cache

import numpy as np
import polars as pl
import pytest

from ruleengine import (
    AdditiveClassifier,
    AutoClassifier,
    CompactClassifier,
    HammingClassifier,
    InputError,
)
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.frames import get_feature_columns
from ruleengine.preprocessing.schema_extension import encode_examples
from ruleengine.sql.export import export_sql
from tests.support.additive import make_random_model, make_random_rows
from tests.support.datasets import generate_mixed_data, load_json_classifier, make_alarm_rule_base
from tests.support.random_rules import add_groups_and_bells, generate_random_case
from tests.support.sql_export import assert_exact_export, score_in_database

NAMES = {"size": 'Größe "in" cm', "colour": "colour'; DROP TABLE data; --", "gaps": "缺失\n%s \\"}
COLOURS = {"red": "it's \\ /* rouge */ $$", "grün": "grün\x1b[0m\n😀", 'say "blue"': 'say "синий"'}
CLASSES = {"big": "l'été", "red": '"赤"', "other": "a\\b\n"}
AS_COMPACT = {"weights": "fixed-rules"}


def generate_hostile_data(row_count, seed):
    X, y = generate_mixed_data(row_count, seed)
    X = X.with_columns(pl.col("colour").replace(COLOURS)).rename(NAMES)
    return X, [CLASSES[value] for value in y]


@cache
def fit_estimator(estimator_class):
    return estimator_class().fit(*generate_hostile_data(600, 0))


def generate_test_rows():
    X, _ = generate_hostile_data(300, 1)
    index = pl.int_range(pl.len())
    X = X.with_columns(
        pl.when(index % 11 != position).then(name) for position, name in enumerate(X.columns)
    )
    size, colour = NAMES["size"], NAMES["colour"]
    return X.with_columns(
        X[size].clone().scatter([20, 21, 23, 24], [1e300, -1e300, 1e-300, float("nan")]),
        X[colour].clone().scatter([30, 31], ["violet", 'SAY  "СИНИЙ" ']),
    )


@pytest.mark.parametrize("estimator_class", [AdditiveClassifier, CompactClassifier])
def test_names_and_categories_stay_text(database, estimator_class):
    estimator = fit_estimator(estimator_class)
    result = assert_exact_export(database, estimator, generate_test_rows())
    assert set(result["class"]) == set(CLASSES.values())
    assert "probability_l'été" in result.columns
    assert "\x1b" not in export_sql(estimator, dialect=database.dialect)


def test_additive_model_that_auto_chose(database):
    X, y = generate_mixed_data(300)
    estimator = AutoClassifier().fit(X, y == "big")
    assert estimator.method_ == "additive"
    assert assert_exact_export(database, estimator, X)["class"].dtype == pl.Boolean


@pytest.mark.parametrize("estimator_class", [AdditiveClassifier, CompactClassifier])
def test_model_that_has_learned_new_category_and_class(database, estimator_class):
    model = copy.deepcopy(fit_estimator(estimator_class)).model_.to_online_model()
    X = generate_test_rows()
    columns = get_feature_columns(as_frame(X[25:60]), model.manifest)
    examples = encode_examples(model.manifest, columns, np.repeat(["new", "l'été"], [20, 15]))
    model.prepare_change(model.compute_update(examples).change)()
    result = assert_exact_export(database, estimator_class.from_model(model), X)
    assert result["probability_new"].max() > 0


@pytest.mark.parametrize("class_count", [2, 40])
def test_every_type_of_additive_table(database, class_count):
    model = make_random_model(class_count, class_count)
    rows = make_random_rows(model.manifest, 100, 0)
    frame = pl.DataFrame(rows, model.manifest.feature_names, orient="row").fill_nan(None)
    frame = frame.with_columns(pl.col("text").replace_strict(range(-1, 7), list("zabcdefg")))
    assert_exact_export(database, AdditiveClassifier.from_model(model), frame)


def test_extreme_scores_do_not_underflow(database):
    model = make_random_model(0, 3)
    model.state.values[:, 2::3] *= 1e4
    model.state.refresh_entries(slice(None))
    frame = pl.DataFrame({name: [1e-300, 7.0] for name in model.manifest.feature_names})
    frame = frame.with_columns(text=pl.lit("a"))
    result = assert_exact_export(database, AdditiveClassifier.from_model(model), frame)
    assert result["confidence"].to_list() == [1, 1]


def test_thousands_of_categories_with_spare_terms(database):
    rng = np.random.default_rng(0)
    shops, codes = rng.integers(0, 2500, (2, 12_000))
    X = pl.DataFrame({"shop": [f"s'{shop}" for shop in shops], "code": codes * 3})
    y = (shops % 2) ^ (rng.random(len(X)) < 0.3 * (codes % 2))
    estimator = AdditiveClassifier(1, categorical=["shop", "code"]).fit(X, y)
    new_rows = pl.DataFrame({"shop": ["new", "newer"], "code": [1, 2]})
    estimator.partial_fit(new_rows[:1], [1])
    assert all(len(feature.categories) > 2000 for feature in estimator.model_.manifest.features)
    assert_exact_export(database, estimator, pl.concat([X[:200], new_rows]))


@pytest.mark.parametrize("seed", [1, 3, 6, 7, 10, 11, 15, 19, 20])
def test_random_rules_with_ties_and_fallbacks(database, seed):
    document, examples = generate_random_case(seed)
    if seed % 5 < 2:
        document = add_groups_and_bells(document, seed)
    document["rules"] = document["rules"][: 600 // len(document["features"]) ** 2 + 5]
    document |= AS_COMPACT | {"fallback": ["nearest", "nearest", "majority", None][seed // 4 % 4]}
    names = [feature["name"] for feature in document["features"]]
    frame = pl.DataFrame(examples, names, orient="row", infer_schema_length=None)
    assert_exact_export(database, load_json_classifier(document), frame)


def test_hundreds_of_rules(database):
    document = {
        "features": [{"name": "x", "labels": {f"l{peak}": peak for peak in range(30)}}],
        "classes": list(range(7)),
    }
    document["features"].append(document["features"][0] | {"name": "y"})
    document["rules"] = [
        {"if": {"x": f"l{x}", "y": f"l{y}"}, "then": x * y % 7}
        for x in range(20)
        for y in range(20)
    ]
    frame = pl.DataFrame(np.random.default_rng(0).integers(0, 60, (100, 2)) / 2, ["x", "y"])
    result = assert_exact_export(database, load_json_classifier(document | AS_COMPACT), frame)
    assert set(result["covered"]) == {False, True}


@pytest.mark.parametrize("has_missing_term", [False, True])
def test_pinned_rules_do_not_match_imputed_or_rounded_values(database, has_missing_term):
    document = make_alarm_rule_base() | AS_COMPACT
    document["features"][0] |= {"impute": 9, "missing": has_missing_term}
    document["features"][1] |= {"impute": "north"}
    document["features"] += [{"name": "level", "categories": [1, 3], "ordinal": True, "impute": 1}]
    estimator = load_json_classifier(document)
    model = estimator.model_.to_online_model()
    edits = [
        {"if": {"load": "high", "region": "north"}, "then": "alert"},
        {"if": {"level": 3}, "then": "alert", "weight": 0.7},
        {"if": {"level": {"not": [1]}, "region": "south"}, "then": "ok", "weight": 0.95},
    ]
    edits += [{"if": {"load": None}, "then": "ok", "weight": 0.6}] * has_missing_term
    model.prepare_change(model.compute_edit(edits))()
    frame = pl.DataFrame({"load": [None, 0.0, 4.0, 10.0]})
    frame = frame.join(pl.DataFrame({"region": [None, "north", "south", "west"]}), how="cross")
    frame = frame.join(pl.DataFrame({"level": [1.0, 1.2, 2.0, 2.9, 3.0, None]}), how="cross")
    frame = frame.filter(pl.any_horizontal(pl.all().is_not_null()))
    assert_exact_export(database, estimator.from_model(model), frame)


def test_model_without_rules_predicts_its_prior(database):
    document = make_alarm_rule_base() | AS_COMPACT | {"rules": [], "class_totals": [1, 3]}
    frame = pl.DataFrame({"load": [1.0], "region": ["north"]})
    result = assert_exact_export(database, load_json_classifier(document), frame)
    assert result["probability_alert"].to_list() == [0.75]


def test_table_name_and_colliding_columns(database):
    estimator = load_json_classifier(make_alarm_rule_base("OK") | AS_COMPACT)
    frame = pl.DataFrame({"class": ["kept"], "load": [9], "region": ["north"]})
    for name, text in [("order", "Order"), ('Öl "x"; y', '"Öl ""x""; y"')]:
        database.load_table(frame, name)
        query = export_sql(estimator, text, dialect=database.dialect, ids=["class", "load"])
        result = database.run_query(query)
        assert result.select("input_class", "load", "class").row(0) == ("kept", 9, "OK")
    is_caseless = database.dialect == "duckdb"
    assert result.columns[-2] == ("probability_1_OK" if is_caseless else "probability_OK")


def test_invalid_rows_get_error_and_no_prediction(database):
    estimator = load_json_classifier(make_alarm_rule_base() | AS_COMPACT)
    frame = pl.DataFrame({"load": [None, float("inf"), 9], "region": [None, "north", "north"]})
    result = score_in_database(database, estimator, frame)
    assert result["error"].str.head(16).to_list() == ["every feature is", "cannot read load", None]
    assert result.drop("error").null_count().row(0) == (2,) * 5


@pytest.mark.parametrize(
    "table",
    ["", "a b", "t; DROP TABLE t", "read_csv('x')", "t AS u", '"t', "a.b.c.d", "a, b", "a..b"],
)
@pytest.mark.parametrize("dialect", ["duckdb", "postgres"])
def test_table_must_be_only_a_name(table, dialect):
    with pytest.raises(InputError, match="the table name"):
        export_sql(fit_estimator(CompactClassifier), table, dialect=dialect)


def test_unsupported_models_and_arguments_name_the_cause():
    compact = fit_estimator(CompactClassifier)
    with pytest.raises(InputError, match=r"a hamming model .* additive or compact"):
        export_sql(HammingClassifier().fit(["01", "10"], [0, 1]))
    with pytest.raises(InputError, match="a chi model cannot"):
        export_sql(load_json_classifier(make_alarm_rule_base()))
    with pytest.raises(InputError, match="fitted"):
        export_sql(AdditiveClassifier())
    with pytest.raises(InputError, match="one of duckdb, postgres, not 'mysql'"):
        export_sql(compact, dialect="mysql")
    with pytest.raises(
        InputError, match="duckdb cannot distinguish the column names 'id' and 'ID'"
    ):
        export_sql(compact, ids=["id", "ID"])
    with pytest.raises(InputError, match="postgres cannot distinguish"):
        export_sql(compact, dialect="postgres", ids=["x" * 63 + "a", "x" * 63 + "b"])
    with pytest.raises(InputError, match="postgres allows 1,600"):
        export_sql(compact, dialect="postgres", ids=list(map(str, range(1600))))
    with pytest.raises(InputError, match="control character"):
        export_sql(compact, ids=["\x1b[2J"])
