"""Streams of identifiers: eviction, replicas and limits, in every kind of model."""

import json
import pickle

import numpy as np
import pytest

from fuzzyserve.codecs.json import ExampleDecoder, decode_example_reference
from fuzzyserve.codecs.labeled_json import LabeledExampleDecoder
from fuzzyserve.codecs.v2.inputs import TensorColumnEncoder
from fuzzyserve.serving.predictor import ExplainOptions, ModelRevision, Predictor
from fuzzyserve.updates.planning import plan_edits, plan_examples
from ruleengine import ChiClassifier
from ruleengine.core import features
from ruleengine.core.changes import Change
from ruleengine.core.features import MAX_SMALL_CATEGORIES, CategoricalFeature
from ruleengine.core.manifest_patch import apply_manifest_patch, compute_manifest_patch
from ruleengine.core.model import RuleFilter
from ruleengine.core.persistence import build_model
from ruleengine.core.warmup import WARMUP_MANIFEST
from ruleengine.preprocessing import schema_extension
from ruleengine.preprocessing.category_eviction import (
    MAX_UNUSED_CATEGORIES,
    remap_evicted_categories,
)
from ruleengine.preprocessing.schema_extension import MAX_LEARNED_LENGTH
from ruleengine.rules.export import format_rule_base
from ruleengine.utils.errors import InputError
from tests.support.categories import (
    ENCODINGS,
    MODEL_KINDS,
    declare_categories,
    fit_estimator,
    generate_examples,
    load_online_model,
    make_model_file,
    make_rule_base,
    serialize_model,
    split_examples,
)
from tests.support.processes import encode_ndjson

MAX_RULES = 150
BATCH_SIZE = 400
MAX_DRIFT_EXAMPLES = 2500  # in these streams, which have no change of concept
MAX_CATEGORY_COUNT = (
    MAX_SMALL_CATEGORIES + MAX_UNUSED_CATEGORIES + MAX_RULES + MAX_DRIFT_EXAMPLES + BATCH_SIZE
)


def make_bounded_file(kind, encoding="text"):
    parameters = {} if kind in ("additive", "compact") else {"max_rules": MAX_RULES}
    return make_model_file(kind, encoding, **parameters)


def create_predictor(content):
    return Predictor(load_online_model(content), ModelRevision("default", 1, 0))


def commit_plan(plan, writer, *followers):
    """Apply a plan as the store does: followers get its patch, and its change as bytes."""
    change = plan.pending_commit.change
    patch = compute_manifest_patch(writer.model.manifest, change.manifest or writer.model.manifest)
    writer.prepare_change(change)(0)
    for follower in followers:
        manifest = apply_manifest_patch(follower.model.manifest, patch) if patch else None
        entries = (change.codes, change.values, change.deleted_codes, change.monitor_update)
        follower.prepare_change(Change(manifest, *entries))(0)
    return patch


def learn_examples(examples, writer, *followers):
    plan = plan_examples(writer.model, [encode_ndjson(examples)])
    assert plan.results == [len(examples)]
    return commit_plan(plan, writer, *followers)


def learn_identifiers(start, stop, writer, encoding="text"):
    for first in range(start, stop, BATCH_SIZE):
        learn_examples(generate_examples(range(first, first + BATCH_SIZE), encoding, first), writer)


def get_categories(predictor):
    return predictor.model.manifest.features[1].categories


def list_rules(model):
    return model.list_rules(RuleFilter(), None, 100_000).rules


def list_conditions(predictor):
    """Return the text of each rule's condition on `user`, by the rule's id."""
    if not hasattr(predictor.model, "list_rules"):
        return dict(enumerate(predictor.model.binarizer.predicate_texts))
    return {rule["id"]: rule["if"].get("user") for rule in list_rules(predictor.model)}


def explain_examples(predictor, examples):
    text = encode_ndjson(examples)
    response = predictor.predict_lines(text, 1, len(examples), ExplainOptions(redact=True))
    return list(map(json.loads, bytes(response.text).splitlines()))


@pytest.mark.parametrize("encoding", ["text", "fraction"])
@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_identifier_stream_is_bounded_and_replicas_are_identical(kind, encoding):
    content = make_bounded_file(kind, encoding)
    writer, follower = create_predictor(content), create_predictor(content)
    rng = np.random.default_rng(0)
    end = 20
    for step in range(36):
        numbers = [*range(end, end + [BATCH_SIZE, 1][step % 3 == 2]), *rng.integers(end, size=20)]
        end += BATCH_SIZE
        discarded = generate_examples(range(10**6 - 30, 10**6), encoding)
        plan = plan_examples(writer.model, [encode_ndjson(discarded)])
        writer.prepare_change(plan.pending_commit.change)  # as after a write conflict

        old_conditions = list_conditions(writer)
        examples = generate_examples(list(map(int, numbers)), encoding, step)
        patch = learn_examples(examples, writer, follower)
        assert len(patch) <= 2 * len(examples) + 1
        assert {example["features"]["user"] for example in examples} <= {*get_categories(writer)}
        conditions = list_conditions(writer)
        assert all(conditions.get(key, value) == value for key, value in old_conditions.items())
        if step % 5 == 0:
            writer, follower = follower, writer

    assert get_categories(writer)[:20] == get_categories(create_predictor(content))
    assert discarded[0]["features"]["user"] not in get_categories(writer)
    # An additive model has a rule for every category.
    assert (len(get_categories(writer)) <= MAX_CATEGORY_COUNT) == (kind != "additive")
    saved = serialize_model(writer.model)
    reloaded = create_predictor(saved)
    assert serialize_model(follower.model) == serialize_model(reloaded.model) == saved
    probes = generate_examples(range(0, end, 13), encoding) + discarded
    expected = explain_examples(reloaded, probes)
    assert explain_examples(writer, probes) == explain_examples(follower, probes) == expected
    assert ["novel" in line for line in expected] == [
        probe["features"]["user"] not in get_categories(writer) for probe in probes
    ]
    np.testing.assert_allclose(
        writer.model.compute_feature_importances(), reloaded.model.compute_feature_importances()
    )


@pytest.mark.parametrize("kind", ["json", "chi", "complex"])
def test_unused_categories_are_those_that_no_rule_names(kind):
    predictor = create_predictor(make_bounded_file(kind))
    learn_identifiers(20, 4020, predictor)
    rule = next(rule for rule in list_rules(predictor.model)[::-1] if "user" in rule["if"])
    edit = json.dumps({"id": rule["id"], "delete": True}).encode()
    commit_plan(plan_edits(predictor.model, edit), predictor)
    model = load_online_model(serialize_model(predictor.model))
    names = [rule["if"].get("user") for rule in list_rules(model)]
    is_unused = model.find_unused_categories(1)
    for index in np.flatnonzero(is_unused):
        assert get_categories(predictor)[index] not in names
    assert np.count_nonzero(~is_unused) <= MAX_RULES
    assert not (predictor.model.find_unused_categories(1) & ~is_unused).any()


@pytest.mark.parametrize("forgetting", [0.0, 0.05])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_nearest_of_many_tied_rules_equals_that_of_rebuilt_model(forgetting, is_in_place):
    content = make_model_file("json", forgetting=forgetting, max_rules=22_000)
    predictor = create_predictor(content)
    model, rng = predictor.model, np.random.default_rng(0)
    for step in range(8):
        # The repeated identifiers change the weights of existing rules.
        numbers = [*range(3000 * step, 3000 * step + 3000), *rng.integers(200, size=500).tolist()]
        examples = generate_examples(numbers, seed=step)
        if is_in_place:
            decoder = LabeledExampleDecoder(model.manifest)
            batch, _ = decoder.decode_lines(encode_ndjson(examples).strip(), model.manifest)
            model.learn_in_place(batch, return_predictions=False)
        else:
            learn_examples(examples, predictor)
        rows = np.column_stack([rng.uniform(-3, 13, 300), rng.integers(-1, 3000 * step + 1, 300)])
        rows[::2, 1] = -1
        explanations = [
            variant.explain_rows(rows, variant.classify_rows(rows), reason_count=0)
            for variant in (model, build_model(model.iter_changes()))
        ]
        assert explanations[0] == explanations[1]
    saved = serialize_model(model)
    reloaded = load_online_model(saved)
    assert serialize_model(reloaded) == saved
    batch = reloaded.classify_rows(rows)
    assert reloaded.explain_rows(rows, batch, reason_count=0) == explanations[1]
    assert reloaded._state.delta_size == reloaded.get_size_stats()["antecedents"]  # not scanned


@pytest.mark.parametrize("encoding", ["text", "fraction"])
@pytest.mark.parametrize("kind", MODEL_KINDS[1:])
def test_large_feature_trains_and_predicts_like_small_one(monkeypatch, kind, encoding):
    numbers = [*range(1100), *range(1100), *(*range(20),) * 100]
    probes = generate_examples(range(0, 1300, 3), encoding)
    results = []
    for threshold in (MAX_SMALL_CATEGORIES, 10_000):
        monkeypatch.setattr(features, "MAX_SMALL_CATEGORIES", threshold)
        content = serialize_model(fit_estimator(kind, encoding, numbers).model_)
        predictor = create_predictor(content)
        assert len(get_categories(predictor)) == 1100
        assert predictor.model.manifest.features[1].groups or kind not in ("chi", "compact")
        results.append((content, explain_examples(predictor, probes)))
    assert results[0] == results[1]


def test_declared_pinned_and_grouped_categories_are_never_evicted():
    rule_base = make_rule_base(category_count=1500, weights="fixed-rules")
    predictor = create_predictor(json.dumps(rule_base).encode())
    learn_identifiers(1500, 2300, predictor)
    edits = [
        {"if": {"user": "user-1600"}, "then": "alert"},
        {"if": {"user": {"not": ["user-1700", "user-3"]}, "load": "low"}, "then": "ok"},
    ]
    commit_plan(plan_edits(predictor.model, json.dumps(edits).encode()), predictor)
    rules = list_rules(predictor.model)
    learn_identifiers(2300, 8300, predictor)
    categories = get_categories(predictor)
    assert len(categories) <= 1500 + MAX_UNUSED_CATEGORIES + BATCH_SIZE
    assert categories[:1500] == tuple(rule_base["features"][1]["categories"])
    assert {"user-1600", "user-1700", "user-8299"} <= set(categories)
    assert "user-1601" not in categories
    assert list_rules(predictor.model) == rules

    export = "\n".join(
        format_rule_base(build_model(predictor.model.iter_changes()), "json", None)
    ).encode()
    assert load_online_model(export).manifest.features == predictor.model.manifest.features


def test_bisected_bodies_do_not_evict_each_others_categories():
    predictor = create_predictor(make_model_file("json", max_rules=MAX_RULES, forgetting=0.0))
    learn_identifiers(20, 3220, predictor)
    old_examples = generate_examples(range(2900, 3220))
    new_examples = generate_examples(range(5000, 7000))
    rejected = encode_ndjson(generate_examples([9999])) + b"{"
    bodies = [encode_ndjson(old_examples), rejected, encode_ndjson(new_examples)]
    plan = plan_examples(predictor.model, bodies)
    assert plan.results[::2] == [320, 2000]
    old_count = len(get_categories(predictor))
    commit_plan(plan, predictor)
    categories = set(get_categories(predictor))
    assert len(categories) < old_count + 2000
    assert {example["features"]["user"] for example in old_examples + new_examples} <= categories
    assert "user-9999" not in categories


def test_full_feature_evicts_and_otherwise_rejects(monkeypatch):
    monkeypatch.setattr(schema_extension, "MAX_CATEGORIES", 2020)
    for weights, expected_type in (("fixed-rules", int), ("own-cell", InputError)):
        predictor = create_predictor(make_model_file("json", weights=weights))
        learn_identifiers(20, 2020, predictor)
        plan = plan_examples(predictor.model, [encode_ndjson(generate_examples([5000]))])
        assert isinstance(plan.results[0], expected_type)
    assert "which is the limit" in str(plan.results[0])


def test_additive_model_learns_runs_alike_with_spare_entries():
    writer = create_predictor(declare_categories(make_model_file("additive"), 1100))
    learn_examples(generate_examples([1100]), writer)
    reloaded = create_predictor(serialize_model(writer.model))
    reloaded.model.set_learning_state(writer.model.get_learning_state())
    assert reloaded.model.state.layout.entry_count < writer.model.state.layout.entry_count
    for predictor in (writer, reloaded):
        for class_name in ("first", "second"):  # runs of a new class replay sampled categories
            examples = generate_examples(range(0, 1100, 5))
            learn_examples([example | {"class": class_name} for example in examples], predictor)
    assert serialize_model(writer.model) == serialize_model(reloaded.model)
    with pytest.raises(InputError, match="rule"):
        writer.model.get_membership_curves([0], f"0002{1110 << 40:016x}")


@pytest.mark.parametrize("encoding", ["digits", "integer"])
def test_partial_fit_evicts_and_resumes_from_pickle(encoding):
    estimator = fit_estimator("chi", encoding, max_rules=MAX_RULES)
    batches = [
        split_examples(generate_examples(range(first, first + BATCH_SIZE), encoding, first))
        for first in range(20, 8020, BATCH_SIZE)
    ]
    for batch in batches[:12]:
        estimator.partial_fit(*batch)
    resumed = pickle.loads(pickle.dumps(estimator))
    for batch in batches[12:]:
        estimator.partial_fit(*batch)
        resumed.partial_fit(*batch)
    assert len(estimator.model_.manifest.features[1].categories) <= MAX_CATEGORY_COUNT
    saved = serialize_model(estimator.model_)
    assert serialize_model(resumed.model_) == saved
    reloaded = ChiClassifier.from_model(load_online_model(saved))
    frame, _ = split_examples(generate_examples(range(8020), encoding))
    np.testing.assert_array_equal(estimator.predict_proba(frame), reloaded.predict_proba(frame))


@pytest.mark.parametrize("seed", range(5))
def test_updated_decoder_equals_reference_decoder(seed):
    rng = np.random.default_rng(seed)
    pool = [
        text.format(number)
        for number in range(40)
        for text in ("{}", "0{}", "00{}", "Id {}", "id  {}", "é{}", 'a"{}', "\x7f{}")
    ] + ["NA", "none"]
    text = encode_ndjson({"features": [value]} for value in pool)
    feature = CategoricalFeature(name="user", categories=())
    decoder = ExampleDecoder(WARMUP_MANIFEST.copy_with(features=(feature,)))
    for _ in range(40):
        values = [str(value) for value in rng.choice(pool, 9) if value not in feature.categories]
        indices = rng.permutation(len(feature.categories) + 1).tolist()
        updates = dict(zip(indices, dict.fromkeys(values), strict=False))
        feature = feature.with_changes(updates, {})
        manifest = WARMUP_MANIFEST.copy_with(features=(feature,))
        decoder.prepare_update(manifest)()
        expected = [decode_example_reference(manifest, line)[0] for line in text.splitlines()]
        np.testing.assert_array_equal(decoder.decode_lines(text, len(pool)).rows, expected)


def test_rows_encoded_before_eviction_keep_their_meaning():
    old = CategoricalFeature(name="user", categories=tuple(map(ENCODINGS["text"], range(1100))))
    new = old.with_changes({1050: "a", 1051: "b", 1100: "user-1051"}, {}, (1000, 1052))
    rows = np.array([[3.0], [1050], [1051], [np.nan]])
    remap_evicted_categories(rows, [old], [new])
    np.testing.assert_array_equal(rows[:, 0], [3, -1, 1100, np.nan])


def test_fp32_tensor_finds_categories_of_large_feature():
    categories = (*(index / 10 for index in range(1100)), 2**24, 2**24 + 1)
    feature = CategoricalFeature(name="code", categories=categories)
    encoder = TensorColumnEncoder(feature.with_changes({1: 500.3}, {}), "FP32")
    column = np.array([0.2, 500.3, 0.1, 0.25], np.float32)
    assert encoder.encode_column(column, None).tolist() == [0.2, 500.3, float(column[2]), 0.25]
    with pytest.raises(InputError, match="cannot distinguish"):
        encoder.encode_column(np.array([2**24], np.float32), None)


def test_learn_limits_length_of_new_values_only(server):
    declared = "d" * (MAX_LEARNED_LENGTH + 1)
    rule_base = make_rule_base()
    rule_base["features"][1]["categories"].append(declared)
    server.push_model(rule_base)
    for user, class_name, field in [
        ("x" * (MAX_LEARNED_LENGTH + 1), "ok", "user"),
        ("user-1", "x" * (MAX_LEARNED_LENGTH + 1), "class"),
        ("x" * MAX_LEARNED_LENGTH, "x" * MAX_LEARNED_LENGTH, None),
        (declared, "ok", None),
    ]:
        response = server.post_learn([{"features": [1, user], "class": class_name}])
        assert response.status_code == (422 if field else 200)
        if field:
            assert "has 1,001 characters; the limit is 1,000" in response.text
            assert f'"field":"{field}"' in response.text


def test_stored_model_equals_worker_after_evictions(server):
    server.push_model(make_bounded_file("json"))
    local = create_predictor(make_bounded_file("json"))
    for first in range(20, 6020, BATCH_SIZE):
        examples = generate_examples(range(first, first + BATCH_SIZE), seed=first)
        server.post_learn(examples).raise_for_status()
        learn_examples(examples, local)
    assert server.download_model() == serialize_model(local.model)
    description = server.http_client.get("/metadata").json()["features"][1]
    assert description["count"] <= MAX_CATEGORY_COUNT
    assert description["categories"] == list(get_categories(local)[:20])
