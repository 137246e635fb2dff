import gzip
import io
import os
import pickle
import re
import subprocess
import sys
import tracemalloc
import uuid
from itertools import repeat

import numpy as np
import pandas as pd
import polars as pl
import pytest

from fuzzyserve import Client, ClientError, NoAnswerError
from fuzzyserve.auth import get_token_path, load_or_create_token
from fuzzyserve.client.transport import load_admin_token
from fuzzyserve.settings import Settings
from ruleengine import InputError, load
from tests.support.datasets import (
    NORTH_FEATURES,
    fit_large_rule_base,
    generate_mixed_data,
    make_alarm_rule_base,
    make_grid_classifier,
    serialize_estimator,
)
from tests.support.fault_proxy import FaultProxy, drop_response, replace_response
from tests.support.processes import ADMIN_TOKEN, encode_ndjson


@pytest.fixture(autouse=True)
def clear_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("FUZZYSERVE_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def client(server):
    with Client(server.url, token=ADMIN_TOKEN) as client:
        client.push(make_alarm_rule_base())
        yield client


def get_classes(predictions):
    return [prediction["class"] for prediction in predictions]


def test_import_loads_no_heavy_package():
    code = "import sys; from fuzzyserve import Client; Client().close(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numba", "numpy", "sklearn", "polars", "fastapi", "redis"}.intersection(loaded)


def test_classify_returns_route_response(server, client):
    client.push(make_alarm_rule_base("other"), "second")
    expected = server.post_classify(NORTH_FEATURES, explain=True, alongside="second").json()
    identifier = uuid.uuid4()
    prediction = client.classify(NORTH_FEATURES, id=identifier, explain=True, alongside=["second"])
    assert prediction == expected | {"id": str(identifier)}
    assert client.classify([9, "north"], model="second")["class"] == "other"
    assert client.metadata()["inputs"] == ["load", "region"]
    assert client.is_ready()


def test_numpy_and_pandas_values_and_nulls_are_encoded(server, client):
    complete_prediction, null_prediction = (
        server.post_classify([load, "north"]).json() for load in (9, None)
    )
    for features, expected in (
        ({np.str_("load"): np.float32(9), "region": np.str_("north")}, complete_prediction),
        ((np.uint8(9), "north"), complete_prediction),
        (np.array([9, "north"], object), complete_prediction),
        (pd.Series({"region": "north", "load": 9}), complete_prediction),
        (pd.Series([9, "north"]), complete_prediction),
        *(
            ([null, "north"], null_prediction)
            for null in (np.nan, np.float16("nan"), pd.NA, np.ma.masked, None)
        ),
    ):
        assert client.classify(features) == expected
    with pytest.raises(ClientError, match="422"):  # and never a missing value
        client.classify([np.inf, "north"])


def test_non_json_value_fails_only_if_model_reads_it(client):
    frame = pd.DataFrame([NORTH_FEATURES, NORTH_FEATURES]).assign(
        seen=pd.to_datetime(["2020-01-01", None]), wait=pd.Timedelta("1s"), photo=b"\xff"
    )
    for rows in (frame, pl.from_pandas(frame), frame.to_dict("records"), [*frame.iloc]):
        assert get_classes(client.classify_batch(rows)) == ["alert", "alert"]
        assert client.learn(rows, ["alert", "alert"])["learned"] == 2
    assert client.classify([pd.NaT, "north"]) == client.classify([None, "north"])
    assert client.classify([9, pd.Timestamp(0)]) == client.classify([9, "1970-01-01T00:00:00"])
    for row in ([9, b"north"], np.array([9, b"north"], object)):
        with pytest.raises(ClientError, match="'region' must be text"):
            client.classify(row)
        with pytest.raises(ClientError, match="'region' must be text"):
            client.learn([row], ["ok"])


def test_ambiguous_frame_is_rejected_or_matched_by_name(client):
    with pytest.raises(ValueError, match="several columns are named 'load'"):
        client.classify_batch(pd.DataFrame([[9, "north", 1]], columns=["load", "region", "load"]))
    for target in (pd.DataFrame({"outcome": ["ok"]}), {"outcome": "ok"}):
        with pytest.raises(TypeError, match="classes must be one column"):
            client.learn([NORTH_FEATURES], target)
    assert client.metadata()["revision"] == 0
    load = make_alarm_rule_base()["features"][0]
    rules = [{"if": {"load": class_value}, "then": class_value} for class_value in ("low", "high")]
    client.push(
        {"features": [load, load | {"name": "2020"}], "classes": ["low", "high"], "rules": rules},
        force=True,
    )
    assert get_classes(client.classify_batch(pd.DataFrame({2020: [0], "load": [10]}))) == ["high"]


def test_client_error_has_message_status_and_field(server, client):
    with pytest.raises(ClientError) as caught:
        client.classify({"load": 9})
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.status, error.field) == (422, "region")
        assert error.message == server.post_classify({"load": 9}).json()["error"]
    with pytest.raises(ClientError) as caught:
        client.learn([NORTH_FEATURES, ["high", "north"]], ["ok", "ok"])
    assert (caught.value.line, caught.value.field) == (2, "load")
    with (
        Client(server.url, token="wrong") as unauthorized_client,
        pytest.raises(ClientError, match="401"),
    ):
        unauthorized_client.models()
    with pytest.raises(InputError, match="not a model name"):
        client.delete("default/../other")
    for rows, target in ((NORTH_FEATURES, ["ok"]), ([NORTH_FEATURES, NORTH_FEATURES], "ok")):
        with pytest.raises(TypeError, match="put a single one in a list"):
            client.learn(rows, target)
    with pytest.raises(
        ValueError, match="classes must have one value for each row, but is shorter"
    ):
        client.learn([NORTH_FEATURES, NORTH_FEATURES], ["ok"])


def test_classify_batch_accepts_all_source_types(server, client, tmp_path):
    frame, target = generate_mixed_data(300)
    model = make_grid_classifier(3).fit(frame, target)
    server.push_model(serialize_estimator(model))
    lines = encode_ndjson({"features": row} for row in frame.to_dicts())
    (tmp_path / "rows.ndjson").write_bytes(lines)
    (tmp_path / "rows.gz").write_bytes(gzip.compress(frame.write_csv().encode()))
    for source in (
        frame,
        frame.to_pandas(),
        frame.iter_rows(),
        frame.to_dicts(),
        tmp_path / "rows.ndjson",
        str(tmp_path / "rows.gz"),
        io.BytesIO(gzip.compress(lines)),
        io.StringIO(frame.write_csv()),
    ):
        batch = client.classify_batch(source)
        assert batch.summary == {"rows": 300, "errors": 0, "version": 2}
        assert get_classes(batch) == model.predict(frame).tolist()
    predictions = client.classify_batch(frame[:3], ids=np.arange(3), explain=True)
    assert [(prediction["id"], "rule" in prediction) for prediction in predictions] == [
        (index, True) for index in range(3)
    ]
    assert list(client.classify_batch([])) == []


def test_batch_error_is_raised_in_order_or_kept(client):
    rows = [NORTH_FEATURES, {"load": 1}, [1, "south"]]
    batch = client.classify_batch(rows)
    assert next(batch)["class"] == "alert"
    with pytest.raises(ClientError, match="line 2: feature 'region' is absent"):
        next(batch)
    assert get_classes(batch) == ["ok"]
    assert list(client.classify_batch(rows, keep_errors=True))[1]["field"] == "region"


def test_large_batch_has_no_deadlock_and_bounded_memory(client):
    row_count, padding = 40_000, "x" * 1000  # 40 MB each way, far more than the socket buffers
    tracemalloc.start()
    try:
        batch = client.classify_batch(
            repeat(NORTH_FEATURES, row_count), ids=repeat(padding, row_count)
        )
        assert sum(prediction["class"] == "alert" for prediction in batch) == row_count
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(ClientError, match="404"):
        client.classify_batch(
            repeat(NORTH_FEATURES, row_count), ids=repeat(padding, row_count), model="absent"
        )


def test_truncated_batch_raises(server, client):
    with pytest.raises(ClientError, match="the gzip body is truncated"):
        client.classify_batch(
            io.BytesIO(gzip.compress(encode_ndjson([{"features": NORTH_FEATURES}] * 9000))[:-9])
        )
    prediction = b'{"class":"ok","confidence":1.0,"covered":true}\n'
    truncations = [
        replace_response("200 OK", body) for body in (b"", prediction, prediction + prediction[:9])
    ]
    truncations.append(lambda response: response.partition(b'{"summary')[0])
    with FaultProxy(server, *truncations) as proxy, Client(proxy.url) as proxied_client:
        for _ in truncations:
            with pytest.raises(NoAnswerError):
                proxied_client.classify_batch([NORTH_FEATURES] * 2)
        assert get_classes(proxied_client.classify_batch([NORTH_FEATURES])) == ["alert"]


def test_learn_retry_after_lost_response_is_idempotent(server, client):
    with (
        FaultProxy(server, drop_response, drop_response) as proxy,
        Client(proxy.url, token=ADMIN_TOKEN) as proxied_client,
    ):
        response = proxied_client.learn(pl.DataFrame([NORTH_FEATURES] * 3), np.array(["ok"] * 3))
    keys = re.findall(rb"idempotency-key: (\w+)", proxy.forwarded_bytes)
    assert (len(keys), len(set(keys))) == (3, 1)
    assert response == {"learned": 3, "version": 1, "revision": 1}
    assert server.fetch_model_listing()["learned"] == 3

    with (
        FaultProxy(server, drop_response) as proxy,
        Client(proxy.url, token=ADMIN_TOKEN, retries=0) as proxied_client,
    ):
        with pytest.raises(NoAnswerError) as caught:
            proxied_client.learn([NORTH_FEATURES], ["ok"])
        assert server.fetch_model_listing()["learned"] == 4
        assert proxied_client.learn([NORTH_FEATURES], ["ok"], key=caught.value.key)["revision"] == 2
    assert client.learn([NORTH_FEATURES], ["ok"])["revision"] == 3
    assert server.fetch_model_listing()["learned"] == 5


def test_retry_honors_retry_after_and_reuses_connection(server, client):
    busy_fault = replace_response("503 Busy", headers="retry-after: 1\r\n")
    with (
        FaultProxy(server, busy_fault) as proxy,
        Client(proxy.url, token=ADMIN_TOKEN) as proxied_client,
    ):
        for _ in range(3):
            assert proxied_client.classify(NORTH_FEATURES)["class"] == "alert"
            assert get_classes(proxied_client.classify_batch([NORTH_FEATURES])) == ["alert"]
            assert proxied_client.models()
    assert proxy.accepted_count == 2
    assert proxy.accept_times[1] - proxy.accept_times[0] >= 1
    closed_fault = replace_response(
        "503 Closed", b"<html>", "retry-after: Fri, 01 Jan 2100 00:00:00 GMT\r\n"
    )
    with (
        FaultProxy(server, closed_fault) as proxy,
        Client(proxy.url) as proxied_client,
        pytest.raises(ClientError, match="503: Closed"),
    ):
        proxied_client.classify(NORTH_FEATURES)


def test_rollback_is_not_retried_after_lost_response(server, client):
    client.push(make_alarm_rule_base("second"), force=True)
    client.push(make_alarm_rule_base("third"), force=True)
    with (
        FaultProxy(server, drop_response) as proxy,
        Client(proxy.url, token=ADMIN_TOKEN) as proxied_client,
        pytest.raises(NoAnswerError),
    ):
        proxied_client.rollback()
    assert client.classify(NORTH_FEATURES)["class"] == "second"


def test_rules_are_paginated_and_edited(server, client):
    edit = {"if": {"load": "medium"}, "then": "alert", "weight": np.float32(0.5)}
    assert client.edit_rules(edit) == {"edited": 1, "version": 1, "revision": 1}
    assert [rule["weight"] for rule in client.rules(then="alert", text="medium")] == [0.5]
    model = fit_large_rule_base(2500)
    server.push_model(serialize_estimator(model), "many")
    rules = list(client.rules("many"))
    assert len({rule["id"] for rule in rules}) == len(rules) == model.n_rules_ > 2000
    assert list(client.rules("many", then=np.True_)) == [rule for rule in rules if rule["then"]]
    rule_iterator = client.rules("many")
    next(rule_iterator)
    server.push_model(serialize_estimator(model), "many")
    with pytest.raises(ClientError, match="version 1 was replaced"):
        list(rule_iterator)


def test_admin_methods_manage_versions(client, tmp_path):
    rows = np.random.default_rng(0).random((200, 2))
    target = rows[:, 0] > 0.5
    path = tmp_path / "model.fuzzy"
    make_grid_classifier(3).fit(rows, target).save(path)
    assert client.push(path, "grid") == {"version": 1}
    assert client.push(path, "grid", activate=False) == {"version": 2}
    with pytest.raises(ClientError, match="412"):
        client.activate(2, "grid", if_version=5)
    assert client.activate(2, "grid", if_version=1) == {"version": 2}
    assert client.rollback("grid") == {"version": 1}
    client.learn(rows, target, model="grid")
    assert client.checkpoint("grid") == {"version": 3, "revision": 1}
    transfer_report = client.transfer(rows * 10 + 5, target, model="grid")
    assert transfer_report["accuracy_after"] > transfer_report["accuracy_before"]
    assert client.pull(tmp_path / "copy", "grid", version=transfer_report["version"]) == 4
    assert load(tmp_path / "copy").score(rows * 10 + 5, target) > 0.8
    with pytest.raises(FileNotFoundError):
        client.push(tmp_path / "absent")
    client.delete("grid")
    assert [model["name"] for model in client.models()] == ["default"]


def test_stored_token_is_sent_only_to_admin_routes_without_proxy(
    server, client, tmp_path, monkeypatch
):
    get_token_path(tmp_path).write_text(ADMIN_TOKEN)
    with FaultProxy(server) as http_proxy, FaultProxy(server) as fault_proxy:
        monkeypatch.setenv("http_proxy", http_proxy.url)
        monkeypatch.setenv("no_proxy", "")
        with Client(fault_proxy.url, data_dir=tmp_path) as local_client:
            local_client.classify(NORTH_FEATURES)
            assert ADMIN_TOKEN.encode() not in fault_proxy.forwarded_bytes
            assert local_client.models()
            fault_proxy.pending_faults.append(
                replace_response("307 Moved", headers=f"location: {http_proxy.url}/\r\n")
            )
            with pytest.raises(ClientError, match="307"):
                local_client.models()
    assert http_proxy.accepted_count == 0


@pytest.mark.parametrize("url", ["http://models.invalid", "http://127.0.0.1.invalid:8000"])
def test_stored_token_is_used_only_for_loopback_url(tmp_path, url):
    token = load_or_create_token(tmp_path).get_secret_value()
    assert load_admin_token(Settings(url="localhost:9", data_dir=tmp_path)) == token
    with pytest.raises(ClientError, match="set FUZZYSERVE_ADMIN_TOKEN"):
        load_admin_token(Settings(url=url, data_dir=tmp_path))
