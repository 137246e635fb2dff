"""Malformed V2 inference requests, and the decoder of JSON tensors."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fuzzyserve.codecs.v2 import decoding
from fuzzyserve.codecs.v2.messages import decode_request_message
from ruleengine import InputError
from tests.support.datasets import make_alarm_rule_base, make_grid_classifier, serialize_estimator

INFER_PATH = "/v2/models/default/infer"
JSON_SIZE_HEADER = "Inference-Header-Content-Length"
ROWS = np.random.default_rng(0).random((200, 2))
MODEL = make_grid_classifier().fit(ROWS, ROWS[:, 0] > ROWS[:, 1])


def build_request(**overrides):
    tensor = {"name": "features", "datatype": "FP64", "shape": [2, 2], "data": [0, 1, 1, 0]}
    return {
        "inputs": [{key: value for key, value in (tensor | overrides).items() if value is not None}]
    }


def post_binary(server, data, size=None, **overrides):
    parameters = {"binary_data_size": len(data) if size is None else size}
    header = json.dumps(build_request(data=None, parameters=parameters, **overrides)).encode()
    return server.http_client.post(
        INFER_PATH, content=header + data, headers={JSON_SIZE_HEADER: str(len(header))}
    )


@pytest.fixture
def model_server(server):
    server.push_model(serialize_estimator(MODEL))
    return server


def test_flat_nested_and_binary_data_give_same_predictions(model_server):
    for count in (1, 2, 50_000):
        rows = np.random.default_rng(count).random((count, 2))
        rows[1::5, 1] = np.nan
        shape = [count, 2]
        expected = MODEL.predict(rows).tolist()
        texts = [
            json.dumps(build_request(shape=shape, data=data.tolist()), indent=indent)
            for data, indent in ((rows, 1), (rows.ravel(), None))
        ]
        responses = [model_server.http_client.post(INFER_PATH, content=text) for text in texts]
        responses.append(
            model_server.http_client.post(INFER_PATH, content=iter([texts[1].encode()]))
        )
        responses.append(
            model_server.http_client.post(INFER_PATH, content=texts[0].replace("NaN", "null"))
        )
        responses.append(post_binary(model_server, rows.tobytes(), shape=shape))
        assert all(response.json()["outputs"][0]["data"] == expected for response in responses)


def test_invalid_request_returns_422_with_cause(model_server):
    duplicate_inputs = {"inputs": build_request()["inputs"] * 2}
    for body, message in (
        (b"", "not valid JSON"),
        (b'{"inputs": "\xff"', "not"),
        (b'{"other": ' + b"[" * 900_000, "nested too deeply"),
        (json.dumps(build_request()).encode() + b"\0\0", JSON_SIZE_HEADER),
        ({"features": [1, 2]}, "missing required field `inputs`"),
        ({"inputs": []}, "length >= 1"),
        (duplicate_inputs, "occurs twice"),
        (build_request() | {"id": 7}, "Expected `str | null`"),
        (build_request() | {"outputs": [{"name": "class"}] * 2}, "requested twice"),
        (build_request(name="x0", shape=[4]), "or just one named 'features' of shape [rows, 2]"),
        (build_request(datatype="FLOAT"), "Invalid enum value 'FLOAT'"),
        (build_request(shape=[-1, 2]), "shape[0]"),
        (build_request(shape=[1, 2, 2]), "length <= 2"),
        (build_request(shape=[4]), "must have the shape [rows, 2]"),
        (build_request(shape=[3, 2]), "has 4 values, but the shape [3, 2]"),
        (build_request(data=None), "needs either data or"),
        (build_request(data=5), "Expected `array`"),
        (build_request(data=[[1, 2, 3], [4]]), "a row that does not fit"),
        (build_request(data=[0, "1", 1, 0]), "got `str`"),
        (build_request(data=[0, True, 1, 0]), "got `bool`"),
        (build_request(data=[0, 1, None, None]), "row 1: every feature is missing"),
        (build_request(data=[0, 1, 1, 10**400]), "out of range"),
        (build_request(datatype="UINT64", data=[0, 1, 1, 10**400]), "range of float64"),
        (build_request(datatype="INT8", data=[0, 1, 1, 0.5]), "got `float`"),
        (build_request(datatype="INT8", data=[0, 1, 1, 128]), "<= 127"),
        (build_request(parameters={"shared_memory_region": "a"}), "shared memory extension"),
    ):
        response = model_server.http_client.post(
            INFER_PATH, content=body if isinstance(body, bytes) else json.dumps(body)
        )
        assert (response.status_code, message in response.json()["error"]) == (422, True), (
            response.text
        )
    for response, message in (
        (post_binary(model_server, bytes(31)), "has 31 bytes, but FP64 [2, 2] takes 32"),
        (post_binary(model_server, bytes(33), 32), "declare 32 bytes of binary data, but 33"),
        (post_binary(model_server, b"\0\1\2\0", datatype="BOOL"), "must be 0 or 1"),
        (post_binary(model_server, b"\xff\xff\xff\xffab", datatype="BYTES"), "is truncated"),
        (post_binary(model_server, b"\1\0\0\0\xff", datatype="BYTES"), "not UTF-8"),
        (post_binary(model_server, b"", datatype="BYTES"), "has 0 values"),
        (
            model_server.http_client.post(
                INFER_PATH, json=build_request(), headers={JSON_SIZE_HEADER: "-1"}
            ),
            "must be the size",
        ),
        (
            model_server.http_client.post(
                INFER_PATH, json=build_request(), headers={JSON_SIZE_HEADER: "999"}
            ),
            "more than the body",
        ),
        (
            model_server.http_client.post(f"{INFER_PATH}?model=other", json=build_request()),
            "model: Extra inputs",
        ),
    ):
        assert (response.status_code, message in response.json()["error"]) == (422, True), (
            response.text
        )
    assert model_server.http_client.get(INFER_PATH).status_code == 405


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        (f"content-length: {1 << 30}", "limit of 67,108,864 bytes"),
        (f"content-length: {17 << 20}", "send binary tensors"),
        (f"content-length: {18 << 20}\r\n{JSON_SIZE_HEADER}: {17 << 20}", "send binary tensors"),
    ],
)
def test_oversized_body_is_rejected_before_it_is_read(model_server, headers, message):
    header = f"POST {INFER_PATH} HTTP/1.1\r\nhost: localhost\r\n{headers}\r\n\r\n"
    with model_server.open_socket(header.encode() + b"{") as connection:
        response = b""
        while not response.endswith(b"}"):
            chunk = connection.recv(1000)
            assert chunk
            response += chunk
    assert response.startswith(b"HTTP/1.1 413")
    assert message.encode() in response


def test_excessive_row_count_is_rejected_from_shape(model_server):
    response = model_server.http_client.post(INFER_PATH, json=build_request(shape=[2**62, 2]))
    assert (response.status_code, "4,194,304 rows" in response.text) == (413, True)


def test_matrix_name_is_arbitrary_but_single_column_name_is_checked(model_server):
    response = model_server.http_client.post(INFER_PATH, json=build_request(name="input-1"))
    assert response.json()["outputs"][0]["data"] == [False, True]
    model_server.push_model({"features": make_alarm_rule_base()["features"][:1]})
    response = model_server.http_client.post(
        INFER_PATH, json=build_request(name="lode", shape=[4, 1])
    )
    assert (response.status_code, "'load' is absent" in response.text) == (422, True)


def test_feature_may_be_named_features(server):
    server.push_model(json.loads(json.dumps(make_alarm_rule_base()).replace("load", "features")))
    inputs = build_request(shape=[1], data=[9])["inputs"]
    assert "'region' is absent" in server.http_client.post(INFER_PATH, json={"inputs": inputs}).text
    inputs += build_request(name="region", datatype="BYTES", shape=[1], data=["north"])["inputs"]
    response = server.http_client.post(INFER_PATH, json={"inputs": inputs})
    assert response.json()["outputs"][0]["data"] == ["alert"]


@given(
    st.lists(st.lists(st.none() | st.text('[],"\\ NaNé'), min_size=2, max_size=2), min_size=1),
    st.booleans(),
    st.integers(1, 30),
    st.sampled_from([None, 1]),
)
def test_chunked_json_decoding_equals_whole_decoding(rows, nested, size, indent):
    flat = [value for row in rows for value in row]
    body = build_request(datatype="BYTES", shape=[len(rows), 2], data=rows if nested else flat)
    (tensor,) = decode_request_message(
        json.dumps(body | {"other": np.nan}, indent=indent).encode()
    ).inputs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_JSON_CHUNK_BYTES", size)
        numbers = decoding.decode_tensor(tensor, None, words := {}).values
    assert [list(words)[number] for number in numbers.ravel()] == flat


@given(
    st.lists(st.text("a\0é", max_size=12) | st.sampled_from(["", "a" * 8, "a" * 8 + "\0"])),
    st.integers(1, 9),
    st.integers(1, 30),
)
def test_chunked_binary_strings_equal_the_encoded_ones(texts, distinct_count, element_count):
    data = b"".join(len(text.encode()).to_bytes(4, "little") + text.encode() for text in texts)
    body = build_request(datatype="BYTES", shape=[len(texts)], data=None)
    (tensor,) = decode_request_message(json.dumps(body).encode()).inputs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_DISTINCT_STRINGS_PER_CHUNK", distinct_count)
        patch.setattr(decoding, "_ELEMENTS_PER_CHUNK", element_count)
        indices = decoding.decode_tensor(tensor, memoryview(data), intern_table := {}).values
        for malformed in (data + b"\0", data + b"\2\0\0\0a"):
            with pytest.raises(InputError, match="is truncated"):
                decoding.decode_tensor(tensor, memoryview(malformed), {})
    assert [list(intern_table)[index] for index in indices.ravel()] == texts


@given(st.lists(st.integers(0, 199), min_size=1))
def test_factorized_indices_equal_sorted_unique_values(indices):
    column = np.array(indices, np.int32)
    actual = decoding.factorize_interned(column, 200)
    np.testing.assert_equal(actual, np.unique(column, return_inverse=True))
