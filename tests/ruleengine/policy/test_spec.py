import json
import pickle
import re

import pytest

from ruleengine import AdditiveClassifier
from ruleengine.policy.schema import MAX_LIST_VALUES, MAX_RULES
from ruleengine.policy.spec import MAX_DOCUMENT_BYTES, check_policy, parse_policy
from ruleengine.utils.errors import InputError
from tests.support.policies import generate_training_data


def encode_rule(conditions=None, **keys):
    rule = {"name": "first", "then": "decline"} | ({"if": conditions} if conditions else {}) | keys
    return json.dumps({"rules": [rule]}).encode()


@pytest.fixture(scope="module")
def manifest():
    return AdditiveClassifier(exclude=["country"]).fit(*generate_training_data()).model_.manifest


def test_policy_round_trips_as_written():
    conditions = {"age": {"gte": 18, "lt": 65.0}, "zip": {"not_in": [7, "007b", True]}}
    document = encode_rule(conditions, probability={"bad": {"lte": 1}})
    policy = parse_policy(b"\xef\xbb\xbf" + document)
    assert json.dumps(json.loads(policy.model_dump_json()), sort_keys=True) == json.dumps(
        json.loads(document), sort_keys=True
    )
    assert pickle.loads(pickle.dumps(policy)) == policy


RULE = {"name": "first", "if": {"age": {"lt": 18}}, "then": "decline"}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (b"", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"default": "\\ud800"}', "not valid JSON"),
        (b'{"default": "a", "default": "b"}', "the key 'default' occurs 2 times"),
        (b" " * (MAX_DOCUMENT_BYTES + 1), "exceeds the limit"),
        (b"[]", "must be a JSON object"),
        (b"{}", 'must have "rules"'),
        (b'{"rule": []}', "rule: unknown key"),
        (b'{"rules": [7]}', "rule 1: must be an object"),
        (json.dumps({"rules": [RULE, RULE]}).encode(), "the rule name 'first' occurs 2 times"),
        (json.dumps({"rules": [RULE] * (MAX_RULES + 1)}).encode(), "at most 1,000 rules"),
        (encode_rule({"a": {"in": list(range(MAX_LIST_VALUES + 1))}}), "100,001 list values"),
        (encode_rule(), "rule 'first': a rule needs a condition"),
        (encode_rule(RULE["if"], name="default"), "reserved"),
        (encode_rule(RULE["if"], then=" "), "then: ' ' must not be blank"),
        (encode_rule(RULE["if"], els="x"), "rule 'first': els: unknown key"),
        (encode_rule({"age": {}}), "rule 'first': if.age: a condition must be an object"),
        (encode_rule({"age": {"eq": 1}}), "unknown operator 'eq'"),
        (encode_rule({"age": {"lt": None}}), "lt must not be null"),
        (encode_rule({"age": {"lt": True}}), "True is not a number"),
        (encode_rule({"age": {"lt": "18"}}), "'18' is not a number"),
        (encode_rule({"age": {"lt": float("nan")}}), "if.age.lt: nan is not"),
        (encode_rule({"age": {"missing": 1}}), "if.age.missing"),
        (encode_rule({"age": {"in": []}}), "empty list"),
        (encode_rule({"age": {"in": "XA"}}), "must be a list"),
        (encode_rule({"age": {"in": [None]}}), "None is not"),
        (encode_rule({"age": {"gt": 18, "lte": 18}}), "contradictory"),
        (encode_rule({"age": {"in": [1], "gt": 1}}), "contradictory"),
        (encode_rule({"age": {"in": ["XA"], "not_in": ["xa"]}}), "contradictory"),
        (encode_rule({"age": {"missing": True, "lt": 18}}), "contradictory"),
        (encode_rule({"age": {"gt": 1, "lt": "2024-01-01"}}), "is compared as a date"),
        (encode_rule({"age": {"gt": 1, "not_in": ["old"]}}), "is compared as a number"),
        (encode_rule(probability={"bad": {"gte": 30}}), "30 is not a probability"),
        (encode_rule(probability={"bad": {"gt": 1}}), "contradictory"),
        (encode_rule(probability={"bad": {"in": [1]}}), "unknown operator 'in'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_parse_policy_names_cause(document, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_policy(document)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (encode_rule(probability={"late": {"gte": 0.5}}), "the model has no class 'late'"),
        (
            encode_rule({"job": {"lt": 1}}),
            "rule 'first': if.job: the model reads this field as a c",
        ),
        (encode_rule({"job": {"in": [True]}}), "as text, not True"),
        (encode_rule({"member": {"in": [1]}}), "as true or false, not 1"),
        (encode_rule({"age": {"in": ["old"]}}), "as a number, not 'old'"),
        (encode_rule({"age": {"lt": "2024-01-01"}}), "cannot be a date"),
        (encode_rule({"created": {"lt": 2024}}), "as a date"),
        (encode_rule({"amount": {"lt": "€5"}}), "does not read this field as"),
        (encode_rule({"Age": {"lt": 18}}), "the input is 'age'"),
        (b'{"immutable": ["agee"]}', "immutable: 'agee' is neither"),
    ],
)
def test_check_policy_rejects_mismatch_with_model(manifest, document, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check_policy(parse_policy(document), manifest)


def test_check_policy_accepts_fields_that_model_does_not_use(manifest):
    conditions = {"country": {"in": ["XA"]}, "score": {"lt": 3}, "amount": {"gt": "$1,000"}}
    document = json.loads(encode_rule(conditions)) | {"immutable": ["age", "country", "score"]}
    assert check_policy(parse_policy(json.dumps(document).encode()), manifest) is None
