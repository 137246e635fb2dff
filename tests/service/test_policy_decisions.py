"""A policy gives the reference's decision through every interface, and cannot be bypassed."""

import csv
import io
import json
import random

import numpy as np
import polars as pl
import pytest

from fuzzyserve.codecs.v2.messages import decode_request_message
from fuzzyserve.serving.csv import predict_csv_rows
from fuzzyserve.serving.multi_model import MultiModelPredictor
from fuzzyserve.serving.predictor import ExplainOptions, ModelRevision, Predictor
from fuzzyserve.serving.v2 import InferenceTask
from ruleengine import (
    AdditiveClassifier,
    ChiClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
)
from ruleengine.io.csv_stream import open_csv_stream
from ruleengine.io.prediction_data import write_predictions
from ruleengine.policy.spec import parse_policy
from ruleengine.utils.errors import InputError
from tests.support.policies import (
    VALUES_BY_FIELD,
    decide_reference,
    generate_example,
    generate_policy,
    generate_training_data,
)
from tests.support.processes import encode_ndjson

X, Y = generate_training_data()
FEATURES = {"age": 40, "amount": 5, "job": "clerk", "member": True, "created": "2024-01-01"}


@pytest.fixture(scope="module")
def estimator():
    return AdditiveClassifier(exclude=["country"]).fit(X, Y)


def create_predictor(estimator, policy):
    predictor = Predictor(estimator.model_.to_online_model(), ModelRevision("loans", 1, 0))
    predictor.set_policy(parse_policy(json.dumps(policy).encode()), 3)
    return predictor


def make_policy(**conditions):
    return {"rules": [{"name": "rule", "if": conditions, "then": "decline"}], "default": "approve"}


def classify_example(predictor, features):
    return json.loads(predictor.predict_json(json.dumps({"features": features}).encode(), None))


def parse_lines(chunk):
    return list(map(json.loads, bytes(chunk.text).splitlines()))


def get_decisions(responses):
    return [(response["decision"], response["decided_by"]) for response in responses]


def encode_csv(examples):
    writer = csv.DictWriter(text := io.StringIO(), list(examples[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(examples)
    return text.getvalue().encode()


def read_csv_batch(predictor, text):
    manifest = predictor.model.manifest
    stream = open_csv_stream(text, manifest, 10_000, predictor.policy.get_fields(manifest))
    return stream.read_rows(text, 1)


def infer_tensors(predictor, tensors):
    """`tensors` maps a name to its datatype and data. Return the outputs by name."""
    inputs = [
        {"name": name, "datatype": datatype, "shape": list(np.shape(data)), "data": data}
        for name, (datatype, data) in tensors.items()
    ]
    message = decode_request_message(json.dumps({"inputs": inputs}).encode())
    task = InferenceTask(predictor, message, memoryview(b""))
    response = task.predict_single_row() if task.can_run_inline else list(task.iter_steps())[-1]
    outputs = json.loads(b"".join(response.chunks))["outputs"]
    return {output["name"]: output["data"] for output in outputs}


def infer_examples(predictor, examples):
    datatypes = {"age": "FP64", "score": "FP64", "member": "BOOL"}
    tensors = {}
    for name in VALUES_BY_FIELD:
        cells = [example[name] for example in examples]
        if name in datatypes:
            tensors[name] = datatypes[name], [None if type(x) is str else x for x in cells]
        else:
            tensors[name] = "BYTES", [None if cell is None else str(cell) for cell in cells]
    outputs = infer_tensors(predictor, tensors)
    return list(zip(outputs["decision"], outputs["decided_by"], strict=True))


def check_every_interface(estimator, seed, rule_count, directory):
    rng = random.Random(seed)
    policy = generate_policy(rng, rule_count)
    predictor = create_predictor(estimator, policy)
    values, examples = zip(*(generate_example(rng) for _ in range(150)), strict=True)
    responses = [classify_example(predictor, example) for example in examples]
    expected = [decide_reference(policy, *pair) for pair in zip(values, responses, strict=True)]
    assert get_decisions(responses) == expected

    for ensure_ascii in (True, False):
        lines = (json.dumps({"features": item}, ensure_ascii=ensure_ascii) for item in examples)
        text = "\n".join(lines).encode()
        explain = ExplainOptions() if ensure_ascii else None
        assert (
            get_decisions(parse_lines(predictor.predict_lines(text, 1, 150, explain))) == expected
        )

    batch = read_csv_batch(predictor, encode_csv(examples))
    chunk = predict_csv_rows(MultiModelPredictor([predictor]), None, [batch])
    assert get_decisions(parse_lines(chunk)) == expected
    assert [classify_example(predictor, item) for item in batch.get_example_features()] == responses

    assert infer_examples(predictor, examples) == expected
    assert infer_examples(predictor, examples[:1]) == expected[:1]

    (path := directory / "examples.csv").write_bytes(encode_csv(examples))
    output = io.BytesIO()
    write_predictions(estimator.model_, path, output, True, False, policy=predictor.policy.policy)
    assert pl.read_csv(output.getvalue()).select("decision", "decided_by").rows() == expected
    return {rule_name for _, rule_name in expected}


@pytest.mark.parametrize("rule_count", [0, 1, 3, 8, 20, 150])
def test_random_policies_match_reference(estimator, rule_count, tmp_path):
    rule_names = set()
    for seed in range(8):
        rule_names |= check_every_interface(estimator, seed, rule_count, tmp_path)
    assert len(rule_names) > rule_count // 2


@pytest.mark.parametrize(
    "kind", [ChiClassifier, CompactClassifier, ComplexFuzzyClassifier, HammingClassifier]
)
def test_policy_applies_to_every_kind(kind, tmp_path):
    assert len(check_every_interface(kind(exclude=["country"]).fit(X, Y), 1, 10, tmp_path)) > 2


@pytest.mark.parametrize(
    ("condition", "value"),
    [
        *(({"lt": 18}, value) for value in ("17", "young", True, [17], {"a": 1}, 10**400)),
        *(({"lt": "2024-01-01"}, value) for value in (5, "soon", "03/04/2023")),
        *(({"in": [True]}, value) for value in (1, "yes")),
        ({"gt": "$5"}, "€7"),
        ({"not_in": ["XA"]}, ["XA"]),
    ],
)
def test_value_of_wrong_type_is_rejected(estimator, condition, value):
    predictor = create_predictor(estimator, make_policy(extra=condition))
    with pytest.raises(InputError) as error:
        classify_example(predictor, FEATURES | {"extra": value})
    assert error.value.field == "extra"
    text = encode_ndjson({"features": FEATURES | {"extra": item}} for item in (value, None))
    invalid, valid = parse_lines(predictor.predict_lines(text, 1, 2, None))
    assert (invalid["line"], invalid["field"], valid["decision"]) == (1, "extra", "approve")
    assert sum(count for *_, count in predictor.counters.copy_decision_counts()) == 1


def test_absent_field_is_rejected(estimator):
    predictor = create_predictor(estimator, make_policy(country={"in": ["XA"]}))
    assert classify_example(predictor, [*FEATURES.values(), "xa "])["decision"] == "decline"
    with pytest.raises(InputError, match="'country', which is absent"):
        classify_example(predictor, FEATURES)
    with pytest.raises(InputError, match="the policy reads 'country', but"):
        read_csv_batch(predictor, encode_csv([FEATURES]))
    predictor = create_predictor(estimator, make_policy(extra={"missing": True}))
    with pytest.raises(InputError, match="'extra', which is absent"):
        classify_example(predictor, [*FEATURES.values(), "XA"])


@pytest.mark.parametrize(
    "members",
    [
        '"country": "DE", "country": "XA"',
        '"\\u0063ountry": "\\u0058A"',
        '"country": "\uff38\uff21"',
        '"country": "XA\\t"',
        '"country": "embargoed."',
    ],
)
def test_unusual_json_does_not_bypass_list(estimator, members):
    predictor = create_predictor(estimator, make_policy(country={"in": ["XA", "Embargoed"]}))
    body = f'{{"features": {json.dumps(FEATURES)[:-1]}, {members}}}}}'.encode()
    assert json.loads(predictor.predict_json(body, None))["decision"] == "decline"
    assert parse_lines(predictor.predict_lines(body, 1, 1, None))[0]["decision"] == "decline"


def test_listed_missing_token_is_category(estimator):
    predictor = create_predictor(estimator, make_policy(country={"in": ["NA"]}))
    responses = [classify_example(predictor, FEATURES | {"country": x}) for x in ("NA", "?")]
    assert [response["decision"] for response in responses] == ["decline", "approve"]


def test_bit_strings_and_matrices_carry_only_their_inputs():
    bits = np.random.default_rng(0).integers(0, 2, (200, 3))
    estimator = ChiClassifier(features="all", exclude=["x2"]).fit(bits, bits[:, 0])
    predictor = create_predictor(estimator, make_policy(x1={"gte": 1}))
    assert [classify_example(predictor, x)["decision"] for x in ("010", "100")] == [
        "decline",
        "approve",
    ]
    matrix = {"features": ("FP64", [[0, 1, 0], [0, 0, 1]])}
    predictor = create_predictor(estimator, make_policy(x2={"gte": 1}))
    assert infer_tensors(predictor, matrix)["decision"] == ["approve", "decline"]
    for name in ("x2", "country"):
        predictor = create_predictor(estimator, make_policy(**{name: {"in": ["XA"]}}))
        with pytest.raises(InputError, match="absent"):
            classify_example(predictor, "010")
        with pytest.raises(InputError, match="absent"):
            infer_tensors(predictor, matrix)
        outputs = infer_tensors(predictor, matrix | {name: ("BYTES", ["XA", "DE"])})
        assert outputs["decision"] == ["decline", "approve"]


def test_batch_keeps_policy_that_it_started_with(estimator):
    predictor = create_predictor(estimator, make_policy(age={"gt": 1}))
    batch_predictor = MultiModelPredictor([predictor])
    predictor.set_policy(None, 4)
    body = encode_ndjson([{"features": FEATURES}])
    assert parse_lines(batch_predictor.predict_lines(body, 1, 1, None))[0]["decision"] == "decline"
    assert "decision" not in classify_example(predictor, FEATURES)


def test_score_lines_and_rows_match_responses_and_count_nothing(estimator):
    predictor = create_predictor(estimator, make_policy(age={"lt": 18}))
    examples = [{"features": FEATURES | {"age": age}} for age in (10, 40, "text")]
    text = b"\n" + encode_ndjson(examples)
    counts = predictor.counters.copy_counts(), predictor.counters.copy_decision_counts()
    scores = predictor.score_lines(text, 4)
    row_scores = predictor.score_rows(
        lambda manifest: (
            np.zeros((3, len(manifest.features))),
            np.zeros((3, len(predictor.policy.get_fields(manifest)))),
        )
    )
    assert counts == (predictor.counters.copy_counts(), predictor.counters.copy_decision_counts())
    responses = parse_lines(predictor.predict_lines(text, 1, 4, None))
    assert [scores.classes[index] for index in scores.class_indices[:2]] == [
        response["class"] for response in responses[:2]
    ]
    assert [scores.decisions[outcome] for outcome in scores.outcomes[:2]] == ["decline", "approve"]
    assert scores.class_indices[2] < -1
    assert [row_scores.decisions[outcome] for outcome in row_scores.outcomes] == ["decline"] * 3
