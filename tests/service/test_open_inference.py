"""The Open Inference Protocol, through NVIDIA's client. That uses gevent, but patches nothing."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from ruleengine import (
    AdditiveClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
)
from ruleengine.core.persistence import build_model, iter_model_bytes
from tests.support.datasets import (
    CHI_FAMILIES,
    fit_chi_family,
    generate_mixed_data,
    make_alarm_rule_base,
    make_grid_classifier,
    serialize_estimator,
)
from tests.support.processes import ADMIN_TOKEN, ServerProcess, encode_ndjson

OUTPUTS = ("class", "confidence", "covered")
FRAME, CLASSES = generate_mixed_data(300)
INTEGER_ROWS = np.random.default_rng(0).integers(0, 100, (300, 3))
NORTH_TENSORS = {"load": np.array([9.0]), "region": np.array(["north"], object)}

both_encodings = pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])


def connect_client(server):
    return InferenceServerClient(f"127.0.0.1:{server.port}")


@pytest.fixture
def triton(server):
    with connect_client(server) as client:
        yield client


def infer(triton, arrays, binary=True, model="default", datatype=None, **options):
    """Return each output as a list."""
    inputs = [
        InferInput(
            name, list(array.shape), datatype or np_to_triton_dtype(array.dtype)
        ).set_data_from_numpy(array, binary)
        for name, array in (arrays if isinstance(arrays, dict) else {"features": arrays}).items()
    ]
    outputs = [InferRequestedOutput(name, binary) for name in OUTPUTS]
    result = triton.infer(model, inputs, outputs=outputs, **options)
    values = {name: result.as_numpy(name).tolist() for name in OUTPUTS}
    values["class"] = [x.decode() if isinstance(x, bytes) else x for x in values["class"]]
    return values


def classify_batch(server, rows):
    """Return the same outputs from /classify/batch."""
    response = server.http_client.post(
        "/classify/batch", content=encode_ndjson({"features": x} for x in rows)
    )
    lines = list(map(json.loads, response.text.splitlines()))[:-1]
    return {name: [line[name] for line in lines] for name in OUTPUTS}


def get_infer_error(*arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        infer(*arguments, **options)
    return f"{caught.value.status()} {caught.value.message()}"


def to_arrays(frame):
    return {column.name: column.to_numpy() for column in frame}


def test_health_and_metadata(server, triton):
    assert triton.is_server_live()
    assert triton.is_server_ready()
    assert triton.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    assert not triton.is_model_ready("default")
    server.push_model(make_alarm_rule_base())
    assert triton.is_model_ready("default")
    assert triton.get_model_metadata("default") == {
        "name": "default",
        "versions": ["1"],
        "platform": "fuzzyserve_rules",
        "inputs": [
            {"name": "load", "datatype": "FP64", "shape": [-1]},
            {"name": "region", "datatype": "BYTES", "shape": [-1]},
        ],
        "outputs": [
            {"name": "class", "datatype": "BYTES", "shape": [-1], "parameters": {"no_class": ""}},
            {"name": "confidence", "datatype": "FP64", "shape": [-1]},
            {"name": "covered", "datatype": "BOOL", "shape": [-1]},
        ],
    }
    server.push_model(
        serialize_estimator(make_grid_classifier().fit(INTEGER_ROWS, INTEGER_ROWS[:, 0] > 50))
    )
    (table,) = triton.get_model_metadata("default", "2")["inputs"]
    assert (table["name"], table["datatype"], table["shape"]) == ("features", "FP64", [-1, 3])


@pytest.mark.parametrize("kind", [*CHI_FAMILIES, "hamming", "compact", "complex", "additive"])
def test_all_model_kinds_match_batch_route(server, triton, kind):
    others = {
        "hamming": HammingClassifier(2, bits="all"),
        "compact": CompactClassifier(max_rules=5),
        "complex": ComplexFuzzyClassifier(),
        "additive": AdditiveClassifier(),
    }
    model = (
        others[kind].fit(FRAME, CLASSES) if kind in others else fit_chi_family(kind, FRAME, CLASSES)
    )
    server.push_model(serialize_estimator(model))
    queries = generate_mixed_data(100, seed=1)[0].with_columns(
        pl.col("colour").replace("red", "unseen")
    )
    for binary in (True, False):
        for rows in (queries, queries[:1], queries[:0]):
            assert infer(triton, to_arrays(rows), binary) == classify_batch(server, rows.rows())


@pytest.mark.parametrize(
    "model", [HammingClassifier(1, bits=6), ComplexFuzzyClassifier(), AdditiveClassifier()]
)
def test_zero_copy_rows_compile_no_kernel(server, triton, model):
    initial_kernels = server.list_compiled_kernels()
    rows = INTEGER_ROWS.astype(float)
    server.push_model(serialize_estimator(model.fit(rows, rows[:, 0] > 50)))
    rows[::3, 1] = np.nan
    assert infer(triton, rows)["class"] == model.predict(rows).tolist()
    assert server.list_compiled_kernels() == initial_kernels


@both_encodings
def test_all_numeric_datatypes_are_accepted(server, triton, binary):
    server.push_model(
        serialize_estimator(make_grid_classifier().fit(INTEGER_ROWS, INTEGER_ROWS.sum(axis=1) % 3))
    )
    expected = classify_batch(server, INTEGER_ROWS.tolist())
    for dtype in ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]:
        assert infer(triton, INTEGER_ROWS.astype(dtype), binary) == expected, dtype
    assert infer(triton, INTEGER_ROWS.astype("f4"), datatype="BF16") == expected


@both_encodings
def test_matrix_input_requires_unused_columns(server, triton, binary):
    rows = np.random.default_rng(0).random((400, 6))
    model = make_grid_classifier().fit(rows[:, [4, 1]], rows[:, 4] > rows[:, 1])
    (first, *others) = model.model_.iter_changes()
    manifest = first.manifest.copy_with(inputs=("a", "x1", "b", "c", "x0", "d"))
    wider_model = build_model([replace(first, manifest=manifest), *others])
    server.push_model(b"".join(iter_model_bytes(wider_model)))
    rows[::7, 4] = np.nan
    assert infer(triton, rows, binary)["class"] == model.predict(rows[:, [4, 1]]).tolist()
    assert "[rows, 6], not [400, 2]" in get_infer_error(triton, rows[:, :2].copy(), binary)


@both_encodings
def test_narrow_floats_match_numeric_categories(server, triton, binary):
    doses = np.array([[0.1], [0.3], [2.7], [1000.1]])
    server.push_model(
        serialize_estimator(make_grid_classifier(categorical=[0]).fit(doses, list("abcd")))
    )
    expected = {"class": list("abcd"), "covered": [True] * 4}
    for dtype in ("f8", "f4", "f2"):
        assert expected.items() <= infer(triton, doses.astype(dtype), binary).items()
        assert infer(triton, np.array([[0.2]], dtype), binary)["covered"] == [False]
    assert expected.items() <= infer(triton, doses.astype("f4"), datatype="BF16").items()


@both_encodings
@pytest.mark.parametrize("first_code", [2**24, 2**60])
def test_ambiguous_float_category_requires_wider_datatype(server, triton, binary, first_code):
    codes = np.array([[first_code], [first_code + 1], [5]])
    server.push_model(
        serialize_estimator(make_grid_classifier(categorical=[0]).fit(codes, list("abc")))
    )
    assert infer(triton, codes, binary)["class"] == list("abc")
    assert infer(triton, codes[2:].astype("f4"), binary)["class"] == ["c"]
    assert "422 FP32 cannot distinguish the category" in get_infer_error(
        triton, codes.astype("f4"), binary
    )


@both_encodings
@pytest.mark.parametrize("trained_on", [bool, int])
def test_booleans_and_binary_numbers_are_interchangeable(server, triton, binary, trained_on):
    bits = INTEGER_ROWS > 50
    model = HammingClassifier(0, bits="all").fit(bits.astype(trained_on), bits[:, 0] ^ bits[:, 2])
    server.push_model(serialize_estimator(model))
    for dtype in (bool, "u1", "f4"):
        predictions = infer(triton, bits.astype(dtype), binary)
        assert predictions["class"] == (bits[:, 0] ^ bits[:, 2]).tolist()


@both_encodings
def test_missing_values_are_accepted_and_wrong_types_rejected(server, triton, binary):
    server.push_model(make_alarm_rule_base())
    tensors = {"load": np.array([np.nan, 1]), "region": np.array(["north", ""], object)}
    assert infer(triton, tensors, binary) == classify_batch(server, [[None, "north"], [1, None]])
    tensors["region"] = tensors["region"][::-1].copy()
    assert "422 row 0: every feature is missing" in get_infer_error(triton, tensors, binary)
    for invalid_tensors, message in (
        ({"load": np.array(["9"], object)}, "'load' must be a number, not '9'"),
        ({"load": np.array([True])}, "'load' must be a number, not True"),
        ({"region": np.array([0])}, "'region' must be text"),
        ({"region": np.array(["a", "b"], object)}, "must have the shape [1] or [1, 1], not [2]"),
    ):
        assert message in get_infer_error(triton, NORTH_TENSORS | invalid_tensors, binary)
    assert "'region' is absent" in get_infer_error(triton, {"load": NORTH_TENSORS["load"]}, binary)


@both_encodings
@pytest.mark.parametrize(
    ("classes", "expected_classes", "no_class"),
    [
        ([0, 7], [0, 7], -1),
        ([-1, 1], [-1, 1], -2),
        ([1, 2**63], [1, 2**63], 2**64 - 1),
        ([0.5, 2.0], [0.5, 2.0], -1.0),
        ([True, False], [True, False], False),
        (["né", "a" * 300], ["né", "a" * 300], ""),
        (["", "b"], ["", "b"], "?"),
        ([1, "1"], ["1", '"1"'], ""),
    ],
)
def test_class_output_keeps_type_with_distinct_no_class_value(
    server, triton, binary, classes, expected_classes, no_class
):
    features = [{"name": "x", "categories": [1, 2, 3]}]
    rules = [{"if": {"x": x}, "then": then} for x, then in zip([1, 2], classes, strict=True)]
    server.push_model({"features": features, "classes": classes, "rules": rules, "fallback": None})
    predictions = infer(triton, np.array([[1], [2], [3]]), binary)
    assert list(map(repr, predictions["class"])) == list(map(repr, [*expected_classes, no_class]))
    assert (predictions["confidence"][2], predictions["covered"]) == (0, [True, True, False])
    assert infer(triton, np.array([[3]]), binary) == {key: predictions[key][2:] for key in OUTPUTS}
    assert triton.get_model_metadata("default")["outputs"][0]["parameters"] == {
        "no_class": no_class
    }


@both_encodings
@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_requests_are_accepted(server, triton, binary, algorithm):
    server.push_model(make_alarm_rule_base())
    options = {f"{side}_compression_algorithm": algorithm for side in ("request", "response")}
    for row_count in (1, 30_000):
        tensors = {name: array.repeat(row_count) for name, array in NORTH_TENSORS.items()}
        assert infer(triton, tensors, binary, **options)["class"] == ["alert"] * row_count


@pytest.mark.parametrize("row_count", [1, 70_000])
def test_requested_outputs_keep_order_and_encoding(server, triton, row_count):
    server.push_model(make_alarm_rule_base())
    inputs = [
        InferInput("load", [row_count, 1], "FP64").set_data_from_numpy(
            np.full((row_count, 1), 9.0), False
        ),
        InferInput("unused", [1], "INT8").set_data_from_numpy(np.ones(1, "i1")),
        InferInput("region", [row_count], "BYTES").set_data_from_numpy(
            NORTH_TENSORS["region"].repeat(row_count)
        ),
    ]
    outputs = [InferRequestedOutput("covered"), InferRequestedOutput("class", binary_data=False)]
    result = triton.infer("default", inputs, outputs=outputs, request_id="a17", priority=3)
    response = result.get_response()
    assert response["id"] == "a17"
    assert response["model_name"] == "default"
    assert response["model_version"] == "1"
    assert [(output["name"], "data" in output) for output in response["outputs"]] == [
        ("covered", False),
        ("class", True),
    ]
    assert result.as_numpy("covered").tolist() == [True] * row_count
    assert result.as_numpy("class").tolist() == ["alert"] * row_count
    default_outputs = triton.infer("default", inputs).get_response()["outputs"]
    assert [
        output["parameters"]["binary_data_size"] // row_count for output in default_outputs
    ] == [9, 8, 1]
    for output, message in (
        (InferRequestedOutput("label"), "there is no output 'label'"),
        (InferRequestedOutput("class", class_count=2), "classification extension is not supported"),
    ):
        with pytest.raises(InferenceServerException, match=message):
            triton.infer("default", inputs, outputs=[output])


def test_only_active_version_is_served(server, triton):
    server.push_model(make_alarm_rule_base("first"))
    server.push_model(make_alarm_rule_base("second"), activate=False)
    assert infer(triton, NORTH_TENSORS, model_version="1")["class"] == ["first"]
    for version in ("2", "3", "latest"):
        assert get_infer_error(triton, NORTH_TENSORS, model_version=version).startswith(
            "404 version"
        )
        assert not triton.is_model_ready("default", version)
    with pytest.raises(InferenceServerException, match="the active version is 1"):
        triton.get_model_metadata("default", "2")
    server.admin_client.post(
        "/admin/models/default/activate?force=true", json={"version": 2}
    ).raise_for_status()
    assert infer(triton, NORTH_TENSORS, model_version="2")["class"] == ["second"]
    assert get_infer_error(triton, NORTH_TENSORS, model_version="1").startswith("404")
    assert (
        get_infer_error(triton, NORTH_TENSORS, model="other")
        == "404 no model named 'other' is being served"
    )


def test_learned_classes_and_categories_are_served(server, triton):
    server.push_model(make_alarm_rule_base())
    island = NORTH_TENSORS | {"region": np.array(["island"], object)}
    assert infer(triton, island)["covered"] == [False]
    response = server.post_learn([{"features": [9, "island"], "class": "new"}]).json()
    updated = infer(triton, island, query_params={"min_revision": response["revision"]})
    assert (updated["class"], updated["covered"]) == (["new"], [True])


def test_token_size_limit_metrics_and_decision_log_apply(tmp_path, redis_server):
    log = tmp_path / "decisions"
    settings = {"classify_token": "reader", "decision_log": log, "max_tensor_bytes": 200_000}
    with (
        ServerProcess(tmp_path, redis_url=redis_server.url, **settings) as server,
        connect_client(server) as client,
    ):
        server.push_model(make_alarm_rule_base())
        assert client.is_server_ready()
        assert not client.is_model_ready("default")
        assert get_infer_error(client, NORTH_TENSORS).startswith("401")
        with pytest.raises(InferenceServerException, match="Authorization"):
            client.get_model_metadata("default")
        auth_headers = {"authorization": "Bearer reader"}
        many_rows = {name: NORTH_TENSORS[name].repeat(3000) for name in NORTH_TENSORS}
        assert client.is_model_ready("default", headers={"authorization": f"Bearer {ADMIN_TOKEN}"})
        infer(
            client, NORTH_TENSORS, headers=dict(auth_headers), request_id="one", model_version="1"
        )
        infer(client, many_rows, headers=dict(auth_headers), request_id="many")

        many_rows["load"][-1] = np.inf
        assert (
            get_infer_error(client, many_rows, headers=dict(auth_headers))
            == "422 row 2999: a value is infinite"
        )
        oversized = {name: array.repeat(20_000) for name, array in NORTH_TENSORS.items()}
        for algorithm in (None, "gzip"):
            message = get_infer_error(
                client,
                oversized,
                headers=dict(auth_headers),
                request_compression_algorithm=algorithm,
            )
            assert message == "413 the body is larger than the limit of 200,000 bytes"
        get_infer_error(client, NORTH_TENSORS, model="secret", headers=dict(auth_headers))

        decisions = list(map(json.loads, log.read_text().splitlines()))
        assert [decision["id"] for decision in decisions] == [
            "one",
            *(["many", index] for index in range(3000)),
        ]
        assert server.fetch_metric_sum("classes_total", **{"class": "alert"}) == 3001
        assert server.fetch_metric_sum("requests_total", route="/v2/models/{name}/infer") == 6
        versioned_route = "/v2/models/{name}/versions/{version}/infer"
        assert server.fetch_metric_sum("requests_total", route=versioned_route, status="200") == 1
        assert "secret" not in server.admin_client.get("/metrics").text
        rule = server.admin_client.post(
            "/classify?explain=1", json={"features": [9, "north"]}
        ).json()
        assert {decision["rule"] for decision in decisions} == {rule["rule"]["id"]}
