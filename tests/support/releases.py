"""Writes the fixtures of the current format, and summarizes the content that they must keep.

Run `python -m tests.support.releases` once, with Redis 7.0 and the release that introduces a
format.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import ruleengine
from ruleengine.core.persistence import FORMAT_VERSION
from tests.support import release_operations
from tests.support.datasets import (
    fit_chi_family,
    generate_mixed_data,
    make_alarm_rule_base,
    make_grid_classifier,
    serialize_estimator,
)
from tests.support.orders import generate_orders
from tests.support.processes import FUZZYSERVE_COMMAND, RedisProcess, ServerProcess, wait_until
from tests.support.streams import make_labeled_example

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"
IDEMPOTENCY_KEY = "sent-before-the-upgrade"
UPDATE_STREAM_KEY = "fuzzyserve:{streamed}:inbox"
INTERRUPTED_SERVER_COMMAND = [sys.executable, "-m", "tests.support.interrupted_server"]


def get_fixture_path(format_version, name):
    return FIXTURE_DIRECTORY / f"format-{format_version}.{name}"


def summarize_prediction(prediction):
    """Return the facts of an explained prediction, without the text that a release may change."""
    rule = prediction.get("rule")
    votes = prediction.get("neighbourhood")
    reason = rule["id"] if rule else votes and f"{votes['code']} {votes['neighbours']}"
    return [
        prediction["class"],
        prediction["covered"],
        reason,
        *prediction["probabilities"].values(),
    ]


def fetch_prediction_summaries(server, name, rows):
    return [summarize_prediction(server.fetch_explanation(row, model=name)) for row in rows]


def fetch_rule_summaries(server, name):
    """Return the first 1,000 rules."""
    page = server.admin_client.get("/rules", params={"model": name, "limit": 1000}).json()
    keys = ("id", "then", "pinned", "weight", "support")
    return [[rule[key] for key in keys] for rule in page["rules"]]


def fetch_version_summaries(server, name):
    keys = ("version", "active", "revision", "learned", "accuracy", "checkpoint")
    return [
        {key: version[key] for key in keys}
        for version in server.fetch_model_listing(name)["versions"]
    ]


def fetch_training_distributions(server, name):
    summary = release_operations.fetch_drift_summary(server, name, ["reference"])
    return summary["reference"] if summary["source"] == "training" else None


def _make_examples(rows, classes):
    pairs = zip(rows, classes.tolist(), strict=True)
    return [{"features": row, "class": class_value} for row, class_value in pairs]


def _fit_tally_classifier():
    """Fit many weak bits, for which the automatic search selects threshold predicates."""
    rng = np.random.default_rng(0)
    classes = rng.integers(0, 2, 200)
    bits = (rng.random((200, 16)) < 0.3 + 0.4 * classes[:, None]).astype(int)
    examples = _make_examples(bits.tolist(), classes)
    return ruleengine.HammingClassifier().fit(bits[:150], classes[:150]), examples[150:]


def _fit_additive_classifier():
    """Fit dense tables of up to three features, a sparse table and a monotone constraint."""
    rng = np.random.default_rng(0)
    load, noise = rng.integers(0, 3, (2, 3000))
    users, hosts = rng.integers(0, 40, len(load)), rng.integers(0, 2, len(load))
    scores = load + 4 * ((load > 0) ^ (hosts > 0) ^ (noise > 0)) + 4 * ((users + hosts) % 2)
    columns = {
        "load": np.where(rng.random(len(load)) < 0.1, np.nan, load),
        "user": [f"u{user}" for user in users],
        "host": np.array(["east", "west"])[hosts],
    }
    frame = pl.DataFrame(columns, nan_to_null=True)
    classes = np.where(scores + rng.normal(size=len(load)) > 5, "alert", "ok")
    examples = _make_examples(frame[:50].to_dicts(), classes[:50])
    examples[12] = {"features": examples[12]["features"] | {"user": "new"}, "class": "new"}
    estimator = ruleengine.AdditiveClassifier(monotone={"load": {"alert": 1}})
    tables = estimator.fit(frame[50:], classes[50:]).model_.manifest.settings["tables"]
    assert {(len(axes), is_sparse) for axes, is_sparse in tables} >= {(3, False), (2, True)}
    return estimator, examples


def _fit_order_classifier(estimator):
    """Fit columns that hold dates, numbers with units, and codes."""
    table, classes, _ = generate_orders(350)
    examples = _make_examples(table[:50].to_dicts(), classes[:50])
    return estimator.fit(table[50:], classes[50:]), examples


def _fit_estimators(directory):
    """Return, for each model name, a fitted estimator and further examples."""
    X, y = generate_mixed_data(80)
    X.with_columns(kind=pl.Series(y)).write_parquet(directory / "rows.parquet")
    fitted = {
        "chi": ruleengine.ChiClassifier(class_weight={"big": 2}).fit(X, y),
        "ranges": fit_chi_family("ranges", X[:40], y[:40]),
        "bells": fit_chi_family("prototypes", X, y),
        "mapped": ruleengine.fit_in_parts(
            make_grid_classifier(2),
            str(directory / "rows.parquet"),
            "kind",
            maps=2,
            fusion="average",
        ),
        "compact": ruleengine.CompactClassifier().fit(X, y),
        "hamming": ruleengine.HammingClassifier(1, bits=8).fit(X, y),
        "complex": ruleengine.ComplexFuzzyClassifier().fit(X[:20], y[:20]),
        "cold-start": ruleengine.AdditiveClassifier().partial_fit(X["size", "colour"], y),
    }
    extra_frame, extra_classes = generate_mixed_data(50, 1)
    extra_examples = _make_examples(extra_frame.to_dicts(), extra_classes)
    extra_examples[12] = {
        "features": extra_examples[12]["features"] | {"colour": "new", "size": None},
        "class": "new",
    }
    models = {name: (estimator, extra_examples) for name, estimator in fitted.items()}
    return models | {
        "tallies": _fit_tally_classifier(),
        "additive": _fit_additive_classifier(),
        "columns": _fit_order_classifier(ruleengine.ChiClassifier(max_rules=30)),
    }


def _create_version_history(server, name, estimator, examples):
    """Create uploads 1 and 2 and checkpoint 3, which have each learned other examples."""
    rows = [example["features"] for example in examples[-6:]]
    server.push_model(serialize_estimator(estimator), name)
    predictions_by_version = {"original": fetch_prediction_summaries(server, name, rows)}
    server.post_learn(examples[:10], model=name).raise_for_status()
    predictions_by_version[1] = fetch_prediction_summaries(server, name, rows)
    server.push_model(serialize_estimator(estimator), name)
    server.post_learn(examples[10:20], model=name).raise_for_status()
    if server.admin_client.get("/metadata", params={"model": name}).json()["editable"]:
        edit = {"id": fetch_rule_summaries(server, name)[0][0], "weight": 0.5}
        server.admin_client.post("/rules", params={"model": name}, json=edit).raise_for_status()
    server.admin_client.post(f"/admin/models/{name}/checkpoint").raise_for_status()
    predictions_by_version[3] = fetch_prediction_summaries(server, name, rows)
    body = json.dumps(examples[-1])
    response = (
        server.post_learn(body.encode(), IDEMPOTENCY_KEY, model=name).raise_for_status().json()
    )
    predictions_by_version[2] = fetch_prediction_summaries(server, name, rows)
    get_fixture_path(FORMAT_VERSION, f"{name}.fuzzy").write_bytes(server.download_model(name))
    summaries = {
        "rules": fetch_rule_summaries(server, name),
        "versions": fetch_version_summaries(server, name),
        "distributions": fetch_training_distributions(server, name),
        "metadata": server.admin_client.get("/metadata", params={"model": name}).json(),
    }
    return {
        "rows": rows,
        "answers": predictions_by_version,
        "request": body,
        "reply": response,
    } | summaries


def _export_rule_base(name, file_name):
    command = ["rules", get_fixture_path(FORMAT_VERSION, f"{name}.fuzzy"), "--format", "json"]
    path = get_fixture_path(FORMAT_VERSION, file_name)
    path.write_bytes(subprocess.check_output([*FUZZYSERVE_COMMAND, *command]))
    return path


def start_server(directory, redis, **options):
    """Checkpoints are off, as one would be due. Records last for a century."""
    return ServerProcess(
        directory,
        redis_url=redis.url,
        checkpoint_seconds=0,
        keep_record_days=36_500,
        drift_window_rows=release_operations.DRIFT_WINDOW_ROWS,
        **options,
    )


def _save_dump(redis):
    """Save a dump that has the same keys whenever it is loaded."""
    client = redis.client
    for key in client.keys("*"):
        if key.endswith(b":feed") and b"{orders}" not in key:
            client.delete(key)  # as after five idle minutes, which keeps the dump small
        elif key.endswith((b":feed", b":drift")):
            client.persist(key)
    wait_until(lambda: not client.keys("*:lock") + client.keys("*:next") + client.keys("*:barrier"))
    client.save()
    shutil.copy(redis.directory / "dump.rdb", get_fixture_path(FORMAT_VERSION, "rdb"))


def _write_fixtures(directory):
    models = _fit_estimators(directory)
    with RedisProcess(directory) as redis:
        if not redis.client.info()["redis_version"].startswith("7.0."):
            sys.exit("put Redis 7.0 first on PATH: only its dumps open in every supported server")
        with start_server(directory, redis) as server:
            summaries = {
                name: _create_version_history(server, name, *model)
                for name, model in models.items()
            }
            server.push_model(make_alarm_rule_base(), "streamed")
            redis.client.xadd(
                UPDATE_STREAM_KEY, {"example": json.dumps(make_labeled_example("taken", 5))}
            )
            wait_until(lambda: server.fetch_model_listing("streamed")["learned"] == 1)
            release_operations.create_operational_state(server, redis.client)
        with start_server(directory, redis, command=INTERRUPTED_SERVER_COMMAND) as server:
            release_operations.create_interrupted_state(server)
            server.process.kill()  # leaves its entry in the worker registry
        redis.client.xadd(
            UPDATE_STREAM_KEY, {"example": json.dumps(make_labeled_example("waiting", 5, "south"))}
        )
        _save_dump(redis)
        expected = {"dump_time": time.time(), "models": summaries}
        with start_server(directory, redis) as server:
            expected["operations"] = release_operations.fetch_operational_state(server)
    _export_rule_base("columns", "columns.json")
    rule_base = ruleengine.load(_export_rule_base("ranges", "rules.json"))
    predictions = rule_base.explain(summaries["ranges"]["rows"])
    expected["rule_base"] = list(map(summarize_prediction, predictions))
    get_fixture_path(FORMAT_VERSION, "expected.json").write_text(json.dumps(expected) + "\n")


def main():
    if any(FIXTURE_DIRECTORY.glob(f"format-{FORMAT_VERSION}.*")):
        sys.exit(f"format {FORMAT_VERSION} has fixtures, and they must never be written again")
    with tempfile.TemporaryDirectory() as temporary_directory:
        _write_fixtures(Path(temporary_directory))


if __name__ == "__main__":
    main()
