"""Creates the operational state in a release's Redis fixture, and reads it back.

That is everything besides the models' entries: notes, policies, records, scores, a rollout, drift
counts, dead letters, a pause, a deleted model and the remains of a crash.
"""

import json

import numpy as np

import ruleengine
from fuzzyserve.store.keys import ModelKeys
from tests.support.datasets import make_alarm_rule_base, serialize_estimator
from tests.support.orders import generate_orders
from tests.support.processes import encode_ndjson, wait_until
from tests.support.streams import generate_examples, make_labeled_example

ORDERS_PATH = "/admin/models/orders"
DRIFT_WINDOW_ROWS = 200
LABELED_IDS = range(8)
BACKLOG_ID = 8  # only the active version has learned its label
UNLABELED_ID = 9
NOTES = ["first upload", "candidate"]
POLICY = {
    "rules": [
        {"name": "large", "if": {"amount": {"gt": "$2,000"}}, "then": "review"},
        {"name": "early", "if": {"created_at": {"lt": "2023-03-01"}}, "then": "review"},
        {"name": "closed", "if": {"branch": {"in": ["350"]}}, "then": "decline"},
        {"name": "risky", "probability": {"fraud": {"gte": 0.5}}, "then": "decline"},
    ],
    "default": "approve",
    "immutable": ["age"],
}
REJECTED_ENTRY = json.dumps({"features": {"load": "heavy", "region": "north"}, "class": "ok"})


def _classify_rows(server, name, rows, **query):
    """Each row's id is its index."""
    body = encode_ndjson({"id": index, "features": row} for index, row in enumerate(rows))
    summary = server.post_batch(body, with_token=True, model=name, **query)[-1]["summary"]
    assert summary["errors"] == 0


def _generate_served_orders():
    table, classes, _ = generate_orders(150, seed=2)
    rows = table.to_dicts()
    rows[BACKLOG_ID]["branch"] = "999"  # a new category
    return rows, classes.tolist()


def _create_orders_model(server):
    """Create a model with notes, a policy history, a shadow, records and drift counts."""
    for seed, note in enumerate(NOTES):
        table, classes, _ = generate_orders(300, seed)
        estimator = ruleengine.AdditiveClassifier(max_conditions=1).fit(table, classes)
        server.push_model(serialize_estimator(estimator), "orders", note=note, activate=not seed)
    client = server.admin_client
    client.put(f"{ORDERS_PATH}/policy", json=POLICY | {"default": "review"}).raise_for_status()
    client.delete(f"{ORDERS_PATH}/policy").raise_for_status()
    client.put(f"{ORDERS_PATH}/policy", json=POLICY).raise_for_status()
    client.put(f"{ORDERS_PATH}/rollout", json={"version": 2, "shadow": True}).raise_for_status()
    rows, classes = _generate_served_orders()
    _classify_rows(server, "orders", rows[: UNLABELED_ID + 1], record=True)
    _classify_rows(server, "orders", rows[UNLABELED_ID + 1 :])
    labels = zip(LABELED_IDS, classes, strict=False)
    server.post_feedback(labels, model="orders").raise_for_status()
    wait_until(lambda: client.get(f"{ORDERS_PATH}/rollout").json()["examples"] == len(rows))


def _create_paused_model(server, redis_client):
    """Create a model with a dead letter, a waiting entry and a first window as its reference."""
    keys = ModelKeys("paused")
    server.push_model(make_alarm_rule_base(), "paused")
    redis_client.xadd(keys.update_stream, {"example": REJECTED_ENTRY})
    wait_until(lambda: redis_client.xlen(keys.dead_letters))
    server.admin_client.patch("/admin/models/paused", json={"learning": False}).raise_for_status()
    redis_client.xadd(keys.update_stream, {"example": json.dumps(make_labeled_example("new", 5))})
    for region in ("north", "south"):
        rows = [[index % 11, region] for index in range(DRIFT_WINDOW_ROWS)]
        _classify_rows(server, "paused", rows)
        fetch_drift_summary(server, "paused")  # publishes the counts


def _create_degraded_model(server):
    """Create a model that has learned wrong labels, so that its original upload answers."""
    examples = generate_examples(1000, seed=0)
    rows, classes = ([example[key] for example in examples] for key in ("features", "class"))
    estimator = ruleengine.AdditiveClassifier(max_conditions=1).fit(np.array(rows), classes)
    server.push_model(serialize_estimator(estimator), "degraded")
    flipped = [example | {"class": not example["class"]} for example in examples]
    server.post_learn(flipped, model="degraded").raise_for_status()
    record_count = 100
    _classify_rows(server, "degraded", rows[:record_count], record=True)
    server.post_feedback(enumerate(classes[:record_count]), model="degraded").raise_for_status()
    for identifier in range(record_count):  # keeps the fixture small
        server.admin_client.delete(f"/decisions/{identifier}?model=degraded").raise_for_status()


def create_operational_state(server, redis_client):
    _create_orders_model(server)
    _create_paused_model(server, redis_client)
    _create_degraded_model(server)


def create_interrupted_state(server):
    """`server` runs `tests.support.interrupted_server`."""
    server.post_feedback([(BACKLOG_ID, "fraud")], model="orders").raise_for_status()
    server.push_model(make_alarm_rule_base(), "deleted")
    server.admin_client.delete("/admin/models/deleted").raise_for_status()


def fetch_drift_summary(server, name, distributions=("reference", "current"), **query):
    """Return the source of the reference, and the fractions in each column's bins."""
    response = server.admin_client.get(f"/admin/models/{name}/drift", params=query)
    report = response.raise_for_status().json()
    columns = [*report["features"], report["predictions"] | {"name": "(predictions)"}]
    return {"source": report["reference"]["source"]} | {
        distribution: {
            column["name"]: [item[distribution] for item in column["bins"]] for column in columns
        }
        for distribution in distributions
    }


def _predict_with_export(server, version, rows):
    path = server.directory / "orders.fuzzy"
    path.write_bytes(server.download_model("orders", version=version))
    return ruleengine.load(path).predict_proba(rows).tolist()


def fetch_operational_state(server):
    """Return what the read-only routes show of it, by topic."""

    def fetch_json(path, **query):
        return server.admin_client.get(path, params=query).raise_for_status().json()

    records = [
        fetch_json(f"/decisions/{identifier}", model="orders")
        for identifier in (LABELED_IDS[0], BACKLOG_ID, UNLABELED_ID)
    ]
    rows = [record["features"] for record in records]
    return {
        "listings": [server.fetch_model_listing(name) for name in ("orders", "paused", "degraded")],
        "policies": [fetch_json(f"{ORDERS_PATH}/policy", revision=number) for number in (1, 3)],
        "records": records,
        "record_bytes": server.fetch_metric_sum("record_bytes"),
        "rollout": fetch_json(f"{ORDERS_PATH}/rollout"),
        "drift": [
            fetch_drift_summary(server, name, **query)
            for name in ("orders", "paused")
            for query in ({}, {"hours": 24})
        ],
        "exports": [_predict_with_export(server, number, rows) for number in (1, 2)],
    }
