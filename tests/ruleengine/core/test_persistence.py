import hashlib
import io
import json
import pickle
import random
import struct
from contextlib import suppress

import numpy as np
import pytest

from ruleengine import ChiClassifier, ModelFormatError
from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.persistence import build_model, iter_model_bytes, read_model
from ruleengine.rules.export import iter_json_lines
from ruleengine.utils.files import open_atomic
from tests.support.datasets import (
    generate_mixed_data,
    load_json_classifier,
    make_alarm_rule_base,
    serialize_estimator,
)

FRAME, CLASSES = generate_mixed_data(200)


def read_model_bytes(data):
    return read_model(io.BytesIO(data))


def append_checksum(body):
    return body + hashlib.sha256(body).digest()


def test_truncated_or_corrupt_file_is_rejected():
    data = serialize_estimator(load_json_classifier(make_alarm_rule_base()))
    for index in range(len(data)):
        flipped = data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]
        for corrupt in (data[:index], flipped):
            with pytest.raises(ModelFormatError):
                read_model_bytes(corrupt)


def test_fuzzed_file_with_valid_checksum_is_rejected_or_usable():
    body = serialize_estimator(load_json_classifier(make_alarm_rule_base()))[:-32]
    rng = random.Random(0)
    rejected_count = 0
    for _ in range(1500):
        mutated = bytearray(body)
        mutated[rng.randrange(12, len(body))] = rng.choice([0, 1, 0x7F, 0xF0, 0xFF])
        try:
            batch = read_model_bytes(append_checksum(bytes(mutated))).classify_rows(
                np.array([[9.0, 0]]), probabilities=True
            )
            assert batch.probabilities.sum() == pytest.approx(1)
        except ModelFormatError:
            rejected_count += 1
    assert rejected_count > 1000


def test_newer_format_oversized_frame_and_pickle_are_rejected():
    start = serialize_estimator(load_json_classifier(make_alarm_rule_base()))[:8]
    oversized_frame = struct.pack("<II6I", 1, 24, 0, 2**32 - 1, 2**32 - 1, 0, 0, 0)
    for data, message in [
        (append_checksum(start + struct.pack("<I", 4)), "newer fuzzyserve"),
        (append_checksum(start + oversized_frame), "declares more bytes"),
        (pickle.dumps({"a": 1}), "neither"),
        (b'{"features":' + b"[" * 100_000, "not valid JSON"),
    ]:
        with pytest.raises(ModelFormatError, match=message):
            read_model_bytes(data)


def test_failed_save_keeps_previous_file(tmp_path):
    (tmp_path / "model").write_text("old")
    with suppress(KeyboardInterrupt), open_atomic(tmp_path / "model") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_file_is_independent_of_entry_order():
    model = ChiClassifier().fit(FRAME, CLASSES).model_
    full_change = Change.concatenate_changes(list(model.iter_changes()))
    order = np.random.default_rng(0).permutation(len(full_change.codes))
    shuffled = build_model(
        [
            Change(
                full_change.manifest,
                full_change.codes.select_codes(order),
                full_change.values[order],
            )
        ]
    )
    assert list(iter_model_bytes(shuffled)) == list(iter_model_bytes(model))


def test_changes_set_delete_and_extend_with_stable_codes():
    model = load_json_classifier(make_alarm_rule_base()).model_
    load, region = model.manifest.features
    regions = (*region.categories, *(f"r{number}" for number in range(500)))
    features = (load, type(region)(name="region", categories=regions))
    extended_manifest = model.manifest.model_copy(
        update={"features": features, "classes": ("ok", "alert", "new")}
    )
    update = Change(
        extended_manifest,
        PackedCodes.from_list([b"\x03\xf0\x01\xf7", b"\x04\x02"]),
        np.array([[0, 1, 0, 0, 1.0], [0, 5, 5, 0, 0]]),
        deleted_codes=PackedCodes.from_list([b"\x02\x00"]),
    )
    update = Change.from_bytes(update.to_bytes())
    for repeat_count in (1, 2):
        updated = build_model([*model.iter_changes(), *[update] * repeat_count])
        assert [updated.describe_rule(rule).split("  ")[0] for rule in updated.iter_rules()] == [
            "IF load is high (about 10) AND region is north THEN ok",
            "IF load is medium (about 5) AND region is r499 THEN new",
        ]
    with pytest.raises(ModelFormatError, match="alters the meaning"):
        build_model([update, Change(model.manifest)])


@pytest.mark.parametrize("fallback", ["nearest", "majority"])
def test_json_export_round_trips_predictions(fallback):
    estimator = ChiClassifier(t_norm="minimum", fallback=fallback).fit(FRAME, CLASSES)
    text = "\n".join(iter_json_lines(estimator.model_, estimator.model_.iter_rules()))
    test_frame = generate_mixed_data(300, seed=1)[0]
    assert (
        load_json_classifier(json.loads(text)).predict(test_frame) == estimator.predict(test_frame)
    ).all()


@pytest.mark.parametrize("weight", [1e-12, 0.01, 0.5, 1])
def test_written_rule_class_has_highest_probability(weight):
    rules = [{"if": {}, "then": "c", "weight": weight}]
    model = load_json_classifier(make_alarm_rule_base() | {"classes": list("abcd"), "rules": rules})
    (prediction,) = model.explain([[1, "north"]])
    assert (
        prediction["class"]
        == max(prediction["probabilities"], key=prediction["probabilities"].get)
        == "c"
    )
    assert prediction["rule"]["weight"] == pytest.approx(weight, abs=1e-8)


def test_empty_rule_base_predicts_no_class():
    model = load_json_classifier({"features": make_alarm_rule_base()["features"]})
    assert model.predict([[1, "north"]]).tolist() == [None]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rules": [{"if": {"lode": "low"}, "then": "ok"}]}, "rules.0.if: 'lode' is not one"),
        ({"rules": [{"if": {"load": "huge"}, "then": "ok"}]}, "no label or category 'huge'"),
        ({"rules": [{"if": {}, "then": "maybe"}]}, "'maybe' is not one of the classes"),
        ({"rules": [{"if": {}, "then": "ok", "weight": 2}]}, "rules.0.weight"),
        ({"rules": [{"if": {}, "then": "ok", "wieght": 1}]}, "rules.0.wieght"),
        ({"rules": [{"if": {}, "then": "ok"}] * 2}, "rule 0 has the same antecedent"),
        ({"classes": ["ok", "ok"]}, "class 'ok' occurs 2 times"),
        ({"features": [{"name": "load"}]}, "either labels or categories"),
        ({"features": [{"name": "load", "labels": {"a": [3, 2, 1]}}]}, "left <= peak <= right"),
        ({"features": [{"name": "load", "labels": {"a": float("nan")}}]}, "labels.a: a label is"),
        ({"features": [{"name": "load", "labels": {"a": 5, "b": 5}}]}, "peak of .load. 5.0 occurs"),
        ({"format": 4}, "format"),
    ],
)
def test_invalid_rule_base_error_names_location(change, message):
    with pytest.raises(ModelFormatError, match=message):
        load_json_classifier(make_alarm_rule_base() | change)


def test_duplicate_json_key_is_rejected():
    with pytest.raises(ModelFormatError, match="key 'low' occurs 2 times"):
        read_model_bytes(json.dumps(make_alarm_rule_base()).replace('"medium"', '"low"').encode())
