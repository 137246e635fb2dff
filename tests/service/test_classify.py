import gzip
import json

import pytest

from tests.support.datasets import (
    NORTH_FEATURES,
    generate_mixed_data,
    make_alarm_rule_base,
    make_grid_classifier,
    serialize_estimator,
)


def test_classify_returns_prediction_and_rule(server):
    server.push_model(make_alarm_rule_base())
    response = server.http_client.post(
        "/classify?explain=true", json={"id": "a17", "features": NORTH_FEATURES}
    )
    assert response.json() == {
        "id": "a17",
        "class": "alert",
        "confidence": pytest.approx(0.95),
        "covered": True,
        "probabilities": pytest.approx({"ok": 0.05, "alert": 0.95}),
        "model": "default",
        "version": 1,
        "revision": 0,
        "rule": {
            "id": "0402",
            "text": "IF load is high (about 10) AND region is north THEN alert",
            "weight": 0.9,
            "matching": 0.8,
            "support": 0.0,
        },
        "reasons": [
            {"text": "load is about 7.5 or more", "features": ["load"], "contribution": 0.96}
        ],
    }


def test_http_predictions_equal_estimator_predictions(server):
    model = make_grid_classifier().fit(*generate_mixed_data(300))
    server.push_model(serialize_estimator(model), "mixed")
    frame = generate_mixed_data(60, seed=1)[0].with_columns(
        size=generate_mixed_data(60, seed=2)[0]["size"] * 2
    )
    revision_fields = {"model": "mixed", "version": 1, "revision": 0}
    expected = model.explain(frame)
    assert any("novel" in prediction for prediction in expected)
    for rows in (frame.to_dicts(), frame.rows()):
        predictions = [server.fetch_explanation(row, model="mixed") for row in rows]
        assert predictions == [prediction | revision_fields for prediction in expected]
        body = "\n".join(json.dumps({"features": row}) for row in rows)
        for query, keys in (("&explain=1", None), ("", {"class", "confidence", "covered"})):
            response = server.admin_client.post(f"/classify/batch?model=mixed{query}", content=body)
            assert list(map(json.loads, response.text.splitlines()))[:-1] == [
                {key: prediction[key] for key in keys or prediction} for prediction in expected
            ]


@pytest.mark.parametrize("identifier", [0, None, "", "ü\n", 2**70, 1.5, {"a": [1]}])
def test_id_is_echoed(server, identifier):
    server.push_model(make_alarm_rule_base())
    example = {"features": NORTH_FEATURES, "id": identifier}
    for route in ("/classify", "/classify/batch"):
        assert (
            json.loads(server.http_client.post(route, json=example).text.splitlines()[0])["id"]
            == identifier
        )


def test_classify_accepts_common_body_encodings(server):
    server.push_model(make_alarm_rule_base())
    body = json.dumps({"features": NORTH_FEATURES | {"unused": [1]}}, indent=2).encode()
    for content, headers in [
        (body, {"content-type": "application/x-www-form-urlencoded"}),
        (b"\xef\xbb\xbf" + body, {}),
        (iter([body[:9], body[9:]]), {}),
        (gzip.compress(body), {"content-encoding": "gzip"}),
    ]:
        response = server.http_client.post("/classify", content=content, headers=headers)
        assert response.json()["class"] == "alert"


@pytest.mark.parametrize(
    ("body", "field", "message"),
    [
        ('{"features": {"lode": 9, "region": "north"}}', "load", "is absent"),
        ('{"features": ["1.5", "north"]}', "load", "must be a number"),
        ('{"features": [true, "north"]}', "load", "must be a number"),
        ('{"features": [[1], "north"]}', "load", "must be a number"),
        ('{"features": [1' + "0" * 400 + ', "north"]}', "load", "too large"),
        ('{"features": [1, 7]}', "region", "must be text"),
        ('{"features": [1]}', "features", "takes 2"),
        ('{"features": [null, null]}', "features", "every feature is missing"),
        ('{"load": 9}', "features", "must look like"),
        ('{"features": [NaN, "north"]}', None, "not valid JSON"),
        ('{"features": [1e999, "north"]}', None, "out of range"),
        ('{"features": [1, "\\ud800"]}', None, "not valid JSON"),
        ('{"features": [1, "north"]}\n{"features": [1, "north"]}', None, "not valid JSON"),
        ("[" * 50_000, None, "nested too deeply"),
        ("", None, "not valid JSON"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_example_returns_422_with_cause(server, body, field, message):
    server.push_model(make_alarm_rule_base())
    response = server.http_client.post("/classify", content=body)
    assert (response.status_code, response.json()["field"]) == (422, field)
    assert message in response.json()["error"]


@pytest.mark.parametrize(
    ("method", "path", "content", "status"),
    [
        ("POST", "/classify?model=other", "{}", 404),
        ("POST", "/classify/batch?model=other", "{}", 404),
        ("POST", "/classify?modle=other", "{}", 422),
        ("POST", "/classify?explain=maybe", "{}", 422),
        ("POST", "/classify", "{" + " " * 100_000, 413),
        ("GET", "/classify", None, 405),
        ("POST", "/healthz", None, 405),
        ("GET", "/nowhere", None, 404),
        ("GET", "/admin/models", None, 401),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_share_one_schema(server, method, path, content, status):
    server.push_model(make_alarm_rule_base())
    response = server.http_client.request(method, path, content=content)
    assert (response.status_code, response.json().keys()) == (status, {"error", "field"})


@pytest.mark.parametrize("is_deployed", [False, True])
def test_openapi_examples_are_accepted(server, is_deployed):
    if is_deployed:
        server.push_model(serialize_estimator(make_grid_classifier().fit(*generate_mixed_data(50))))
    assert server.http_client.get("/docs").is_success
    paths = server.http_client.get("/openapi.json").json()["paths"]

    def get_example(path, method):
        return next(iter(paths[path][method]["requestBody"]["content"].values()))["example"]

    server.push_model(get_example("/admin/models/{name}", "put"), activate=not is_deployed)
    assert (
        "class"
        in server.http_client.post("/classify", json=get_example("/classify", "post")).json()
    )
    response = server.http_client.post(
        "/classify/batch", content=get_example("/classify/batch", "post")
    )
    assert json.loads(response.text.splitlines()[-1])["summary"]["errors"] == 0
    body = get_example("/admin/models/{name}/activate", "post")
    assert server.admin_client.post("/admin/models/default/activate", json=body).is_success
