"""The same row gets the same answer, and teaches the same, through every interface."""

import io
import json
import re
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzyserve import Client
from ruleengine import AdditiveClassifier
from ruleengine.core.persistence import read_model
from ruleengine.io.prediction_data import write_predictions
from tests.support.datasets import serialize_estimator
from tests.support.orders import generate_orders
from tests.support.processes import encode_ndjson

X, Y, _ = generate_orders(2000)
X = X.with_columns(X["age"].clone().scatter(0, None))  # so that JSON may spell it as text
TIME_FORMATS = ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:00.000", "%d %b %Y %I:%M %p", "%d.%m.%Y %H:%M"]


def spell(values, *formats):
    """Return a strategy of (typed value, one of its spellings), including a missing value."""
    pairs = st.builds(
        lambda value, text: (value, text.format(value)), values, st.sampled_from(formats)
    )
    return pairs | st.tuples(st.none(), st.sampled_from(["", "NA", "?"]))


TIMES = st.datetimes(datetime(2020, 1, 1), datetime(2030, 1, 1)).map(
    lambda time: time.replace(second=0, microsecond=0)
)
ROWS = st.fixed_dictionaries(
    {
        "created_at": spell(TIMES, *(f"{{:{text}}}" for text in TIME_FORMATS)),
        "amount": spell(
            st.integers(-(10**4), 10**7).map(lambda cents: cents / 100), "${:,.2f}", "{}"
        ),
        "rate": spell(
            st.integers(0, 300).map(lambda tenths: tenths / 10), "{}%", " {:.2f} %", "{}"
        ),
        "term": spell(st.sampled_from([36, 48, 60]), "{} months", "{} Months", "{}"),
        "children": spell(st.integers(0, 5), "{}"),
        "branch": spell(st.sampled_from([7, 12, 350, 999]), "{:03}", "{}"),
        "age": st.integers(10, 99).map(lambda age: (age, str(age))),
    }
)


@pytest.fixture(scope="module")
def estimator():
    return AdditiveClassifier().fit(X, Y)


def fetch_batch_confidences(server, body):
    return [line["confidence"] for line in server.post_batch(body)[:-1]]


def post_tensors(server, rows):
    tensors = [
        {
            "name": name,
            "datatype": "BYTES",
            "shape": [len(rows)],
            "data": [row[name] for row in rows],
        }
        for name in X.columns
    ]
    body = {"inputs": tensors, "outputs": [{"name": "confidence"}]}
    return server.http_client.post("/v2/models/default/infer", json=body).json()["outputs"][0][
        "data"
    ]


def predict_file(estimator, path):
    output = io.BytesIO()
    write_predictions(estimator.model_, path, output, has_header=True, explain=False)
    return pl.read_csv(output.getvalue())["confidence"].to_list()


def test_row_gets_same_answer_through_every_interface(server, estimator, tmp_path):
    server.push_model(serialize_estimator(estimator))
    client = Client(server.url)

    @settings(max_examples=12, deadline=None)
    @given(st.lists(ROWS, min_size=1, max_size=6), st.sampled_from([1, 400]))
    def check_rows(rows, repeat_count):  # long columns take other code paths
        typed, texts = (
            [{name: row[name][index] for name in X.columns} for row in rows] * repeat_count
            for index in (0, 1)
        )
        pl.DataFrame(texts).write_csv(tmp_path / "rows.csv")
        pl.DataFrame(typed).write_parquet(tmp_path / "rows.parquet")
        tables = [
            typed,
            texts,
            pl.DataFrame(typed),
            pl.DataFrame(texts),
            pa.Table.from_pylist(typed),
        ]
        tables += [pd.DataFrame(typed), pd.DataFrame(texts), pd.read_csv(tmp_path / "rows.csv")]
        answers = [estimator.predict_proba(table).max(axis=1) for table in tables]
        answers += [
            [estimator.predict_proba([row]).max() for row in texts[: len(rows)]],
            predict_file(estimator, tmp_path / "rows.csv"),
            predict_file(estimator, tmp_path / "rows.parquet"),
            [server.post_classify(row).json()["confidence"] for row in texts[: len(rows)]],
            [client.classify(row)["confidence"] for row in typed[: len(rows)]],
            fetch_batch_confidences(server, encode_ndjson({"features": row} for row in texts)),
            fetch_batch_confidences(
                server, encode_ndjson({"features": list(row.values())} for row in texts)
            ),
            fetch_batch_confidences(server, (tmp_path / "rows.csv").read_bytes()),
            post_tensors(server, texts),
        ]
        for index, confidences in enumerate(answers):
            expected = answers[0][: max(len(confidences), len(rows))]
            np.testing.assert_allclose(confidences, expected, atol=2e-6, err_msg=f"answer {index}")

    with client:
        check_rows()


def test_learn_reads_rows_like_partial_fit(server, estimator):
    server.push_model(serialize_estimator(estimator))
    rows, classes, _ = generate_orders(400, seed=1)
    examples = [
        {"features": row | {"branch": int(row["branch"])}, "class": value}
        for row, value in zip(rows.to_dicts(), classes.tolist(), strict=True)
    ]
    server.post_learn(examples[:200]).raise_for_status()
    pairs = zip(rows[200:].to_dicts(), classes[200:].tolist(), strict=True)
    server.post_learn(
        [{"features": row, "class": value} for row, value in pairs]
    ).raise_for_status()
    served, local = (
        AdditiveClassifier.from_model(read_model(io.BytesIO(content)))
        for content in (server.download_model(), serialize_estimator(estimator))
    )
    np.testing.assert_allclose(
        served.predict_proba(X), local.partial_fit(rows, classes).predict_proba(X)
    )


def test_invalid_date_fails_only_its_row(server, estimator):
    server.push_model(serialize_estimator(estimator))
    rows = X[:3].with_columns(created_at=pl.Series(["2024-01-02", "soon", "2024-01-03"]))
    for body in (rows.write_csv(), encode_ndjson({"features": row} for row in rows.to_dicts())):
        response = server.http_client.post("/classify/batch", content=body)
        first, second, third, _summary = map(json.loads, response.iter_lines())
        assert ("class" in first, second["field"], "class" in third) == (True, "created_at", True)
        assert "'soon' is not a date" in second["error"]
    response = server.post_classify(rows.row(1, named=True))
    assert (response.status_code, response.json()["field"]) == (422, "created_at")


def test_metadata_describes_inputs_and_not_derived_features(server, estimator):
    server.push_model(serialize_estimator(estimator))
    features = server.http_client.get("/metadata").json()["features"]
    assert [feature["name"] for feature in features] == X.columns
    assert (features[0]["type"], features[0]["parts"][1]) == ("date", "the hour of created_at")
    example = {feature["name"]: feature["example"] for feature in features}
    assert server.fetch_explanation(example | {"created_at": None})["imputed"] == ["created_at"]
    tensors = server.http_client.get("/v2/models/default").json()["inputs"]
    assert [tensor["datatype"] for tensor in tensors[:2]] == ["BYTES", "FP64"]


def test_version_with_another_unit_is_refused(server, estimator):
    server.push_model(serialize_estimator(estimator))
    euros = X.with_columns(pl.col("amount").str.replace("$", "€", literal=True))
    content = serialize_estimator(AdditiveClassifier(1).fit(euros, Y))
    response = server.admin_client.put("/admin/models/default", content=content)
    assert response.status_code == 409
    assert re.search(r"'amount' is no longer like \$12", response.json()["error"])
