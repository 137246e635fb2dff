"""Updates that producers add to a model's Redis Stream."""

import json

from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import encode_ndjson, wait_until
from tests.support.streams import (
    assert_learned_exactly,
    fit_model_bytes,
    generate_examples,
    make_labeled_example,
)

UPDATE_STREAM_KEY, DEAD_LETTERS_KEY = (
    "fuzzyserve:{default}:inbox",
    "fuzzyserve:{default}:dead-letters",
)


def add_entries(redis, entries):
    with redis.client.pipeline() as pipeline:
        for fields in entries:
            pipeline.xadd(UPDATE_STREAM_KEY, fields)
        return pipeline.execute()


def wait_for_empty_stream(redis):
    wait_until(lambda: redis.client.xlen(UPDATE_STREAM_KEY) == 0)
    assert redis.client.xpending(UPDATE_STREAM_KEY, "fuzzyserve")["pending"] == 0


def test_stream_entries_are_learned_exactly_once(server, shared_redis):
    examples = generate_examples(7000, seed=0)
    server.push_model(fit_model_bytes(examples[:20]))
    add_entries(shared_redis, [{"example": encode_ndjson(examples[20:1000]), "source": "ignored"}])
    add_entries(shared_redis, [{"example": json.dumps(example)} for example in examples[1000:]])
    wait_for_empty_stream(shared_redis)
    assert_learned_exactly(server.download_model(), examples)
    assert not shared_redis.client.exists(DEAD_LETTERS_KEY)


def test_edits_and_examples_apply_in_order(server, shared_redis):
    server.push_model(make_alarm_rule_base())
    new_example = make_labeled_example("new", 5, "east")
    rule = {"if": {"load": "high", "region": "east"}}
    add_entries(
        shared_redis,
        [{"example": json.dumps(new_example)}, {"rules": json.dumps(rule | {"then": "new"})}],
    )
    wait_for_empty_stream(shared_redis)
    prediction = server.post_classify([10, "east"], min_revision=2).json()
    assert (prediction["class"], prediction["covered"]) == ("new", True)


def test_invalid_entries_become_dead_letters_without_blocking(server, shared_redis):
    server.push_model(make_alarm_rule_base())
    valid_entry = {"example": json.dumps(make_labeled_example("ok"))}
    invalid_entries = {
        "line 2: the class is missing": {
            "example": encode_ndjson([make_labeled_example("ok"), make_labeled_example(None)])
        },
        "not valid JSON": {"example": b"\xff"},
        "needs one of the fields": {"exampel": valid_entry["example"]},
        "no such rule": {"rules": '{"if": {"load": "medium"}, "delete": true}'},
        "larger than the limit": {"example": valid_entry["example"] + " " * 1_000_000},
    }
    ids = add_entries(
        shared_redis,
        [entry for fields in invalid_entries.values() for entry in (fields, valid_entry)],
    )
    wait_for_empty_stream(shared_redis)
    dead_letters = [fields for _, fields in shared_redis.client.xrange(DEAD_LETTERS_KEY)]
    assert [dead_letter[b"entry"] for dead_letter in dead_letters] == ids[::2]
    for dead_letter, message in zip(dead_letters, invalid_entries, strict=True):
        assert message in dead_letter[b"error"].decode()
    assert (dead_letters[0][b"field"], dead_letters[1][b"example"]) == (b"class", b"\xff")
    assert server.fetch_model_listing()["learned"] == len(invalid_entries)


def test_dead_letter_keeps_entire_entry(server, shared_redis):
    server.push_model(make_alarm_rule_base())
    body = encode_ndjson([make_labeled_example("ok")] * 5000 + [make_labeled_example(None)])
    add_entries(shared_redis, [{"example": body}])
    wait_for_empty_stream(shared_redis)
    ((_, dead_letter),) = shared_redis.client.xrange(DEAD_LETTERS_KEY)
    assert dead_letter[b"example"] == body


def test_pending_entries_of_dead_worker_are_processed(server, shared_redis):
    server.push_model(make_alarm_rule_base(), activate=False)  # so that entries wait
    ids = add_entries(shared_redis, [{"example": json.dumps(make_labeled_example("ok"))}] * 9)
    client = shared_redis.client
    client.xgroup_create(UPDATE_STREAM_KEY, "fuzzyserve", 0)
    client.xreadgroup("fuzzyserve", "writer", {UPDATE_STREAM_KEY: ">"}, count=5)
    client.xdel(UPDATE_STREAM_KEY, ids[1])
    server.admin_client.post("/admin/models/default/activate", json={"version": 1})
    wait_for_empty_stream(shared_redis)
    assert server.fetch_model_listing()["learned"] == 8
    assert server.post_classify(NORTH_FEATURES).status_code == 200


def test_backlog_is_processed_when_redis_is_full(server, shared_redis):
    server.push_model(make_alarm_rule_base(), activate=False)
    add_entries(shared_redis, [{"example": json.dumps(make_labeled_example("ok"))}] * 9)
    shared_redis.client.config_set("maxmemory", 1)
    try:
        server.admin_client.post(
            "/admin/models/default/activate", json={"version": 1}
        ).raise_for_status()
        wait_for_empty_stream(shared_redis)
        assert server.post_learn([make_labeled_example("ok")]).status_code == 507
    finally:
        shared_redis.client.config_set("maxmemory", 0)
    assert server.fetch_model_listing()["learned"] == 9
