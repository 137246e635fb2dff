"""An additive model in a real server, and its options on the command line."""

import io
import itertools
import json

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from fuzzyserve import Client
from fuzzyserve.cli import app
from fuzzyserve.server.demo_loans import TARGET, generate_loans
from ruleengine import AdditiveClassifier, InputError, load
from ruleengine.core.persistence import read_model
from tests.support.datasets import make_grid_classifier, serialize_estimator
from tests.support.processes import ADMIN_TOKEN, ServerProcess

LOANS = generate_loans(2000)
X, Y = LOANS.drop(TARGET), LOANS[TARGET]
ROWS = X[:10].to_dicts()


@pytest.fixture(scope="module")
def estimator():
    return AdditiveClassifier().fit(X, Y)


@pytest.fixture
def client(server, estimator):
    server.push_model(serialize_estimator(estimator))
    with Client(server.url, token=ADMIN_TOKEN) as client:
        yield client


def assert_serves(server, estimator, rows=ROWS, **query):
    for row, expected in zip(rows, estimator.explain(rows), strict=True):
        assert server.fetch_explanation(row, **query).items() >= expected.items()


def download_estimator(server):
    return AdditiveClassifier.from_model(read_model(io.BytesIO(server.download_model())))


def test_upload_is_served_listed_and_exported_unchanged(server, client, estimator):
    assert_serves(server, estimator)
    assert server.download_model() == serialize_estimator(estimator)
    (version,) = client.models()[0]["versions"]
    assert version.items() >= {"kind": "additive", **estimator.model_.get_size_stats()}.items()


def test_replicas_learn_new_category_and_class_alike(server, client, shared_redis, tmp_path):
    new_rows = X[:200].with_columns(job=pl.lit("pilot"))
    rows = pl.concat([new_rows, X[200:1000]]).with_columns(
        pl.Series(TARGET, ["fraud"] * 200 + Y[200:1000].to_list())
    )
    rows = rows.sample(fraction=1, shuffle=True, seed=0)
    with (
        ServerProcess(tmp_path, redis_url=shared_redis.url) as other,
        Client(other.url, token=ADMIN_TOKEN) as other_client,
    ):
        for writer, chunk in zip(itertools.cycle([client, other_client]), rows.iter_slices(250)):
            revision = writer.learn(chunk.drop(TARGET), chunk[TARGET])["revision"]
        stored = download_estimator(server)
        for replica in (server, other):
            assert_serves(replica, stored, ROWS + new_rows[:10].to_dicts(), min_revision=revision)
            assert "pilot" in replica.http_client.get("/metadata").text
    assert (stored.predict(new_rows) == "fraud").mean() > 0.8
    assert (stored.predict(X[1000:]) == "fraud").mean() < 0.05


def test_forgetting_is_stored_in_active_version(server, client):
    assert client.configure(forgetting=0.01)["revision"] == 1
    assert download_estimator(server).get_params()["forgetting"] == 0.01
    assert client.learn(X[:50], Y[:50])["learned"] == 50
    client.reset()
    assert download_estimator(server).get_params()["forgetting"] == "auto"


def test_checkpoint_swap_and_rollback_restore_learned_state(server, client):
    client.learn(X[:100], Y[:100])
    checkpoint_version, checkpoint = client.checkpoint()["version"], download_estimator(server)
    client.learn(X[:300], Y[:300].reverse())
    learned = download_estimator(server)
    assert learned.explain(ROWS) != checkpoint.explain(ROWS)

    successor = AdditiveClassifier(1).fit(X, Y)
    server.push_model(serialize_estimator(successor), force=False)
    assert_serves(server, successor)
    assert client.rollback()["version"] == 1
    assert_serves(server, learned)
    client.activate(checkpoint_version)
    assert_serves(server, checkpoint)


def test_rules_are_filtered_and_paged(server, client, estimator):
    rules = list(client.rules())
    assert [rule["id"] for rule in rules] == sorted({rule["id"] for rule in rules})
    assert len(rules) == estimator.n_rules_ + 1  # the intercept
    first_page = server.admin_client.get("/rules?limit=7").json()
    query = {"limit": 7, "cursor": first_page["cursor"]}
    second_page = server.admin_client.get("/rules", params=query).json()
    assert first_page["rules"] + second_page["rules"] == rules[:14]
    expected = [
        rule for rule in rules if "job is retired" in rule["text"] and rule["then"] == "repaid"
    ]
    assert expected
    assert list(client.rules(then="REPAID", text="JOB is retired")) == expected
    assert list(client.rules(pinned=True)) == []
    for query in ({"cursor": "zz"}, {"class": "absent"}):
        assert server.admin_client.get("/rules", params=query).status_code == 422


def test_rule_edit_gets_422_and_changes_nothing(server, client):
    rule_id = client.classify(ROWS[0], explain=True)["rule"]["id"]
    for edit in ({"id": rule_id, "weight": 0.5}, {"if": {"job": "retired"}, "then": "repaid"}):
        response = server.admin_client.post("/rules", json=edit)
        assert response.status_code == 422
        assert "rules of additive models cannot be edited" in response.json()["error"]
    assert server.fetch_model_listing()["revision"] == 0


def test_pinned_rule_of_rule_base_blocks_upload_unless_dropped(server, client, estimator):
    server.push_model(serialize_estimator(make_grid_classifier(2).fit(X, Y)))
    client.edit_rules({"if": {"job": "retired"}, "then": "repaid"})
    upload = serialize_estimator(estimator)
    response = server.admin_client.put("/admin/models/default", content=upload)
    assert (response.status_code, response.json()["field"]) == (409, "pinned")
    server.push_model(upload, pinned="drop")
    assert_serves(server, estimator)


def test_sketch_reproduces_matching_of_strongest_rule(server, client):
    for row in ROWS:
        rule = client.classify(row, explain=True)["rule"]
        body = {"features": list(row), "rule": rule["id"]}
        shapes = server.admin_client.post("/sketch", json=body).json()["shapes"]
        degrees = [
            np.interp(row[shape["feature"]], *np.transpose(shape["points"]))
            for shape in shapes
            if shape["points"]
        ]
        assert np.prod(degrees) == pytest.approx(rule["matching"])


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LOANS.write_csv("data.csv")

    def run_command(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run_command


@pytest.mark.parametrize(
    ("options", "method"),
    [("", "additive"), ("--max-conditions 1", "additive"), ("--labels 3", "chi")],
)
def test_train_prints_chosen_method(run_cli, options, method):
    assert f"Method: {method} " in run_cli(f"train data.csv --target outcome --out model {options}")


def test_max_conditions_option_limits_rules(run_cli):
    run_cli("train data.csv --target outcome --out model --max-conditions 1")
    assert " AND " not in run_cli("rules model")
    assert len(run_cli("rules model --format markdown --limit 3").splitlines()) == 2 + 3
    with pytest.raises(InputError, match="cannot be exported as JSON"):
        run_cli("rules model --format json")


def test_monotone_option_holds_after_contrary_examples(run_cli, server, tmp_path):
    options = "--monotone income:repaid=+1 --monotone amount:repaid=-1"
    run_cli(f"train data.csv --target outcome --out model {options}")
    server.push_model(tmp_path / "model")
    contrary_classes = np.where(X["income"] * 4 > X["amount"], "defaulted", "repaid")
    with Client(server.url, token=ADMIN_TOKEN) as client:
        client.learn(X, contrary_classes)
    for model in (load("model"), download_estimator(server)):
        for row, (name, direction) in itertools.product(ROWS, [("income", 1), ("amount", -1)]):
            rows = [row | {name: value} for value in range(0, 30_000, 200)]
            assert (direction * np.diff(model.predict_proba(rows)[:, 1]) >= -1e-12).all()


@pytest.mark.parametrize("options", ["--folds 3", "--stream"])
def test_evaluate_default_beats_majority_class(run_cli, options):
    report = json.loads(run_cli(f"evaluate data.csv --target outcome --json {options}"))
    assert report["accuracy"] > (Y == "repaid").mean()


def test_classes_with_format_characters_are_served_verbatim(server):
    classes = np.array(["100%", "%b", '"\0%s'])[np.arange(len(X)) % 3]
    estimator = AdditiveClassifier().fit(X, classes)
    server.push_model(serialize_estimator(estimator))
    assert_serves(server, estimator)
