"""What users stored with a release must load completely. Add fixtures; never regenerate these."""

import json
import shutil
import time
from contextlib import ExitStack, closing, contextmanager
from fnmatch import fnmatchcase
from functools import cache

import pytest
from msgspec import msgpack

import ruleengine
from fuzzyserve.serving.replica import Replica
from fuzzyserve.settings import Settings
from fuzzyserve.store import keys
from fuzzyserve.store.repository import ModelStore
from ruleengine.core import persistence
from tests.support import release_operations, releases
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import RedisProcess, ServerProcess, wait_until
from tests.support.release_operations import ORDERS_PATH
from tests.support.releases import FIXTURE_DIRECTORY, get_fixture_path
from tests.support.streams import make_labeled_example

FORMAT_1_EXPECTED = json.loads(get_fixture_path(1, "answers.json").read_text())
EXPECTED_BY_FORMAT = {
    int(path.name.split(".")[0].removeprefix("format-")): json.loads(path.read_text())
    for path in sorted(FIXTURE_DIRECTORY.glob("format-*.expected.json"))
}
MODELS = [
    (format_version, name)
    for format_version, expected in EXPECTED_BY_FORMAT.items()
    for name in expected["models"]
]
OPERATIONS_FORMATS = [
    format_version
    for format_version, expected in EXPECTED_BY_FORMAT.items()
    if "operations" in expected
]
HOUR_SECONDS = 3600


def start_redis(directory, format_version):
    shutil.copy(get_fixture_path(format_version, "rdb"), directory / "dump.rdb")
    return RedisProcess(directory)


def assert_format_1_predictions(predictions):
    for prediction, expected in zip(predictions, FORMAT_1_EXPECTED, strict=True):
        assert prediction["class"] == expected["class"]
        assert prediction["rule"]["id"] == expected["rule"]
        assert prediction["confidence"] == pytest.approx(expected["confidence"])


def learn_and_verify(server, examples):
    initial_content = server.download_model()
    assert server.post_learn(examples).json()["revision"] == 1
    assert server.download_model() != initial_content


def test_format_1_model_file_loads():
    model = ruleengine.load(get_fixture_path(1, "fuzzy"))
    assert_format_1_predictions(
        model.explain([example["features"] for example in FORMAT_1_EXPECTED])
    )


def test_format_1_redis_data_loads_and_learns(tmp_path):
    with start_redis(tmp_path, 1) as redis, ServerProcess(tmp_path, redis_url=redis.url) as server:
        assert_format_1_predictions(
            server.fetch_explanation(example["features"]) for example in FORMAT_1_EXPECTED
        )
        learn_and_verify(server, [example for example in FORMAT_1_EXPECTED for _ in range(20)])
        assert server.admin_client.post("/admin/models/default/rollback").json() == {"version": 1}
        assert server.post_classify(NORTH_FEATURES).json()["class"] == "alert"
        learn_and_verify(server, [make_labeled_example("new", 5)])
        assert server.post_classify([5, "north"]).json()["class"] == "new"


def test_every_format_has_fixtures():
    current = max(module.FORMAT_VERSION for module in (persistence, keys))
    assert sorted(EXPECTED_BY_FORMAT) == list(range(2, current + 1)), (
        "run `python -m tests.support.releases`"
    )


def assert_contains(actual, expected, path=()):
    """Compare JSON values. A later release may add keys, and round floats differently."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_contains(actual[key], value, (*path, key))
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, (*path, index))
    else:
        assert actual == (pytest.approx(expected) if type(expected) is float else expected), path


def assert_predictions_match(actual, expected, format_version, name):
    if (format_version, name) == (2, "complex"):  # its release reported every prediction as covered
        actual, expected = ([[row[0], *row[2:]] for row in rows] for rows in (actual, expected))
    assert_contains(actual, expected)


def summarize_predictions(model, rows):
    return [releases.summarize_prediction(prediction) for prediction in model.explain(rows)]


@pytest.mark.parametrize("format_version", EXPECTED_BY_FORMAT)
def test_released_json_rule_base_predicts_unchanged(format_version):
    model = ruleengine.load(get_fixture_path(format_version, "rules.json"))
    rows = EXPECTED_BY_FORMAT[format_version]["models"]["ranges"]["rows"]
    assert_contains(
        summarize_predictions(model, rows), EXPECTED_BY_FORMAT[format_version]["rule_base"]
    )


@pytest.mark.parametrize(("format_version", "name"), MODELS)
def test_released_model_file_predicts_unchanged_after_resave(format_version, name, tmp_path):
    expected = EXPECTED_BY_FORMAT[format_version]["models"][name]
    model = ruleengine.load(get_fixture_path(format_version, f"{name}.fuzzy"))
    model.save(tmp_path / "again.fuzzy")
    for estimator in (model, ruleengine.load(tmp_path / "again.fuzzy")):
        assert_predictions_match(
            summarize_predictions(estimator, expected["rows"]),
            expected["answers"]["2"],
            format_version,
            name,
        )


@pytest.mark.parametrize("format_version", OPERATIONS_FORMATS)
def test_released_json_export_reads_dates_and_units(format_version):
    expected = EXPECTED_BY_FORMAT[format_version]["models"]["columns"]
    model = ruleengine.load(get_fixture_path(format_version, "columns.json"))
    assert_contains(summarize_predictions(model, expected["rows"]), expected["answers"]["2"])


@pytest.fixture(scope="module")
def get_upgraded_server(tmp_path_factory):
    """Starts one server for each format. A parametrized fixture would restart it for each model."""

    @cache
    def get_server(format_version):
        directory = tmp_path_factory.mktemp("upgraded")
        redis = stack.enter_context(start_redis(directory, format_version))
        return stack.enter_context(releases.start_server(directory, redis))

    with ExitStack() as stack:
        yield get_server


@pytest.fixture
def upgraded_server(get_upgraded_server, format_version):
    """A server on a release's Redis data."""
    return get_upgraded_server(format_version)


@pytest.mark.parametrize(("format_version", "name"), MODELS)
def test_released_redis_data_loads_learns_and_rolls_back(upgraded_server, format_version, name):
    expected = EXPECTED_BY_FORMAT[format_version]["models"][name]
    route = f"/admin/models/{name}"

    def assert_predicts_as(version, model=name):
        actual = releases.fetch_prediction_summaries(upgraded_server, model, expected["rows"])
        assert_predictions_match(actual, expected["answers"][version], format_version, name)

    def assert_learns():
        initial_content = upgraded_server.download_model(name)
        response = upgraded_server.post_learn(expected["request"].encode(), model=name)
        assert response.json()["learned"] == 1
        assert upgraded_server.download_model(name) != initial_content

    retry = upgraded_server.post_learn(
        expected["request"].encode(), releases.IDEMPOTENCY_KEY, model=name
    )
    assert retry.json() == expected["reply"]
    assert releases.fetch_version_summaries(upgraded_server, name) == expected["versions"]
    upgraded_server.push_model(get_fixture_path(format_version, f"{name}.fuzzy"), f"{name}-file")
    for model in (name, f"{name}-file"):
        assert_predicts_as("2", model)
        assert_contains(releases.fetch_rule_summaries(upgraded_server, model), expected["rules"])
        if format_version >= 3:
            distributions = releases.fetch_training_distributions(upgraded_server, model)
            assert_contains(distributions, expected["distributions"])
    if format_version >= 3:  # its categories and classes include those of the manifest patch
        metadata = upgraded_server.admin_client.get("/metadata", params={"model": name}).json()
        assert_contains(metadata, expected["metadata"])
    assert upgraded_server.download_model(name) == upgraded_server.download_model(f"{name}-file")
    assert_learns()

    assert upgraded_server.admin_client.post(f"{route}/rollback?pinned=drop").json()["version"] == 1
    assert_predicts_as("1")
    assert_learns()

    upgraded_server.admin_client.post(f"{route}/activate", json={"version": 3}).raise_for_status()
    assert_predicts_as("3")
    assert_learns()

    if format_version >= 3:
        upgraded_server.admin_client.post(f"{route}/reset?pinned=drop").raise_for_status()
        assert_predicts_as("original")


def test_format_2_learned_version_has_no_original_and_is_not_pruned(tmp_path):
    with (
        start_redis(tmp_path, 2) as redis,
        ServerProcess(tmp_path, redis_url=redis.url, keep_versions=1) as server,
    ):
        response = server.admin_client.post("/admin/models/chi/reset")
        assert (response.status_code, "0.3.0" in response.json()["error"]) == (409, True)
        for _ in range(3):
            server.push_model(get_fixture_path(2, "chi.fuzzy"), "chi")
        assert {1, 2} <= {
            version["version"] for version in server.fetch_model_listing("chi")["versions"]
        }


@pytest.mark.parametrize("format_version", EXPECTED_BY_FORMAT)
def test_pending_stream_entry_is_learned_once(upgraded_server, format_version):
    wait_until(lambda: upgraded_server.fetch_model_listing("streamed")["learned"] > 1)
    assert upgraded_server.fetch_model_listing("streamed")["learned"] == 2
    response = upgraded_server.post_classify([5, "south"], model="streamed")
    assert response.json()["class"] == "waiting"


def test_table_in_shared_garbage_set_of_format_2_is_deleted(server, shared_redis):
    table_keys = ["fuzzyserve:{old}:uid:head", "fuzzyserve:{old}:uid:0"]
    for key in table_keys:
        shared_redis.client.hset(key, "commit", 1)
    shared_redis.client.zadd("fuzzyserve:garbage", {"old uid 1": 0})
    wait_until(lambda: not shared_redis.client.exists("fuzzyserve:garbage"))
    assert not shared_redis.client.exists(*table_keys)


def test_idle_worker_leaves_earlier_format_unchanged(tmp_path):
    with start_redis(tmp_path, 2) as redis:
        redis.client.delete(releases.UPDATE_STREAM_KEY)
        with ServerProcess(tmp_path, redis_url=redis.url, checkpoint_seconds=0.1) as server:
            time.sleep(1)  # ten polls of the scheduler
            assert redis.client.hget("fuzzyserve:store", "format") == b"2"
            server.push_model(get_fixture_path(2, "chi.fuzzy"), "new")
            wait_until(lambda: "is a new checkpoint" in server.log_path.read_text())


def list_key_patterns():
    """Return a glob pattern for each kind of key that `keys` names, except the writer lock's."""
    model_keys = keys.ModelKeys("NAME")
    table = keys.TableKeys("NAME", "*", 1)
    properties = [name for name, item in vars(keys.TableKeys).items() if isinstance(item, property)]
    names = {
        *(value for name, value in vars(keys).items() if name.endswith("_KEY")),
        *vars(model_keys).values(),
        *(getattr(table, name) for name in properties),
        *(table.format_key(0), table.original.format_key(0), table.original.head),
    }
    # The lock's keys expire within seconds, and the shared garbage set has a test of its own.
    names -= {model_keys.name, model_keys.lock, model_keys.next_waiter, keys.LEGACY_GARBAGE_KEY}
    return {
        name.replace("NAME", "*") + "*" * name.endswith(":")
        for name in names
        if isinstance(name, str)
    }


def test_every_key_kind_has_fixture_that_does_not_expire(tmp_path):
    min_ttl_seconds = 50 * 365 * 24 * HOUR_SECONDS
    with start_redis(tmp_path, keys.FORMAT_VERSION) as redis:
        ttls = {name: redis.client.ttl(name) for name in redis.list_key_names()}
        ttls |= {key.decode(): redis.client.ttl(key) for key in redis.client.keys("*:drift")}
    assert [name for name, ttl in ttls.items() if 0 <= ttl < min_ttl_seconds] == []
    patterns = list_key_patterns()
    assert {"fuzzyserve:{*}:decision:*", "fuzzyserve:{*}:*:drift", "fuzzyserve:store"} <= patterns
    assert [item for item in patterns if not any(fnmatchcase(name, item) for name in ttls)] == []


def shift_drift_times(redis_client, hour_count):
    """Move the drift counts `hour_count` hours later, since a window drops old counts."""
    seconds = hour_count * HOUR_SECONDS
    for key in redis_client.keys("*:drift"):
        fields = {name.decode(): value for name, value in redis_client.hgetall(key).items()}
        shifted = {"token": fields.pop("token")}
        for name, value in fields.items():
            hour = name.partition("hour:")[2]
            blocks = msgpack.decode(value)
            shifted[f"hour:{(int(hour) + hour_count) % 24}" if hour else name] = msgpack.encode(
                [[start + seconds, end + seconds, *rest] for start, end, *rest in blocks]
            )
        redis_client.delete(key)
        redis_client.hset(key, mapping=shifted)


@contextmanager
def open_operations(directory, format_version):
    """Yield a server on a release's Redis data, as if that were under an hour old, and Redis."""
    age_seconds = time.time() - EXPECTED_BY_FORMAT[format_version]["dump_time"]
    with start_redis(directory, format_version) as redis:
        shift_drift_times(redis.client, int(age_seconds // HOUR_SECONDS))
        with releases.start_server(directory, redis) as server:
            yield server, redis.client


@pytest.mark.parametrize("format_version", OPERATIONS_FORMATS)
def test_released_operational_state_is_read_whole_and_resumes(format_version, tmp_path, subtests):
    expected = EXPECTED_BY_FORMAT[format_version]["operations"]
    with open_operations(tmp_path, format_version) as (server, redis_client):
        actual = release_operations.fetch_operational_state(server)
        for topic, value in expected.items():
            with subtests.test(topic):
                assert_contains(actual[topic], value)
        for check in (
            assert_policy_and_records_apply,
            assert_interrupted_update_completes,
            assert_pause_and_dead_letter_remain,
            assert_original_upload_answers,
            assert_deletion_completes,
        ):
            with subtests.test(check.__name__):
                check(server, redis_client, expected)
    assert "Traceback" not in server.log_path.read_text()


def assert_policy_and_records_apply(server, _redis_client, expected):
    record = expected["records"][0]
    response = server.post_classify(record["features"], model="orders").json()
    assert (response["decided_by"], response["policy_revision"]) == ("closed", 3)
    identifier = record["response"]["id"]
    retry = server.post_record(identifier, record["features"], model="orders")
    assert retry.json() == record["response"]
    assert server.post_feedback([(identifier, "ok")], model="orders").json()["duplicates"] == 1


def assert_interrupted_update_completes(server, redis_client, expected):
    """The next update applies the pending chunks, and the candidate learns the backlog."""

    def count_pending_commits():
        head_keys = redis_client.keys("fuzzyserve:{orders}:*:head")
        return sum(redis_client.hexists(key, "pending_change") for key in head_keys)

    assert count_pending_commits() == 1
    labels = [(release_operations.UNLABELED_ID, "ok")]
    assert server.post_feedback(labels, model="orders").json()["learned"] == 1
    assert count_pending_commits() == 0
    label_count = expected["rollout"]["labels"] + 2
    assert server.admin_client.get(f"{ORDERS_PATH}/rollout").json()["labels"] == label_count
    versions = server.fetch_model_listing("orders")["versions"]
    assert [version["learned"] for version in versions] == [label_count] * 2
    assert versions[0]["served"]["labels"] == label_count
    server.admin_client.post(f"{ORDERS_PATH}/activate", json={"version": 2}).raise_for_status()
    for version in (1, 2):
        server.download_model("orders", version=version)  # verifies the checksum
        features = expected["records"][1]["features"]  # had a new category
        assert "novel" not in server.fetch_explanation(features, model="orders", version=version)


def assert_pause_and_dead_letter_remain(server, redis_client, _expected):
    ((_, fields),) = redis_client.xrange(keys.ModelKeys("paused").dead_letters)
    assert fields[b"example"].decode() == release_operations.REJECTED_ENTRY
    assert fields[b"field"] == b"load"
    assert server.post_learn([make_labeled_example("ok")], model="paused").status_code == 409
    server.admin_client.patch("/admin/models/paused", json={"learning": True}).raise_for_status()
    wait_until(lambda: server.fetch_model_listing("paused")["learned"] == 1)


def assert_original_upload_answers(server, _redis_client, _expected):
    response = server.post_classify([0.9] * 4, model="degraded").json()
    assert (response["class"], response["original"], response["revision"]) == (True, True, 0)


def assert_deletion_completes(server, redis_client, _expected):
    wait_until(lambda: not redis_client.keys("fuzzyserve:{deleted}:*"))
    assert server.push_model(make_alarm_rule_base(), "deleted") == 2


@pytest.mark.parametrize("format_version", OPERATIONS_FORMATS)
def test_released_feed_leads_from_original_to_current_table(format_version, tmp_path):
    with (
        start_redis(tmp_path, format_version) as redis,
        closing(ModelStore(Settings(redis_url=redis.url))) as store,
    ):
        catalog = store.get_catalog("orders")
        table = catalog.get_table_keys(catalog.active_version)
        replica = Replica(
            store, catalog, catalog.active_version, store.load_online_model(table.original)
        )
        assert replica.head.revision == 0
        replica.apply_new_commits()
        assert replica.head == store.get_head(table)
        actual, expected = (
            b"".join(persistence.iter_model_bytes(model))
            for model in (replica.model, store.read_model(table))
        )
        assert actual == expected
