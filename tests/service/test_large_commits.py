"""A commit that is too large for one script is atomic, and any writer finishes applying it."""

from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from fuzzyserve.errors import UnavailableError
from fuzzyserve.serving.replica import Replica
from fuzzyserve.settings import Settings
from fuzzyserve.store import buckets, table_update
from fuzzyserve.store.commit_log import PendingCommit
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.repository import ModelSnapshot, ModelStore
from fuzzyserve.store.tables import TableReader
from fuzzyserve.updates.planning import plan_examples
from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.persistence import build_model, iter_model_bytes
from tests.support.datasets import load_json_classifier
from tests.support.processes import encode_ndjson
from tests.support.streams import make_empty_rule_base, make_labeled_example


@pytest.fixture
def store(redis_server):
    with closing(ModelStore(Settings(redis_url=redis_server.url))) as model_store:
        model = load_json_classifier(make_empty_rule_base()).model_.to_online_model()
        with model_store.stage_table("default", ModelSnapshot.from_model(model)) as staged:
            model_store.add_version(staged, activate=True)
        yield model_store


def load_replica(store):
    catalog = store.get_catalog("default")
    keys = catalog.get_table_keys(catalog.active_version)
    return Replica(store, catalog, catalog.active_version, store.load_online_model(keys))


def commit_change(store, replica, pending_commit):
    with store.writer_lock.acquire("default", 60) as lease:
        replica.commit_change(lease, pending_commit)


def plan_new_regions(replica, indices):
    examples = [make_labeled_example("ok", 10, f"region {index}") for index in indices]
    return plan_examples(replica.model, [encode_ndjson(examples)]).pending_commit


def serialize_model(model):
    return b"".join(iter_model_bytes(model))


@pytest.mark.parametrize("applied_count", [0, 3, 9])
def test_interrupted_commit_is_read_whole_and_resumed(store, monkeypatch, applied_count):
    monkeypatch.setattr(buckets, "MAX_BYTES_PER_CALL", 2000)
    monkeypatch.setattr(table_update, "_PATHS_PER_CHUNK", 500)
    monkeypatch.setattr(table_update, "_DELETIONS_PER_CHUNK", 20)
    writer = load_replica(store)
    follower = load_replica(store)
    commit_change(store, writer, plan_new_regions(writer, range(100)))
    old_codes = Change.concatenate_changes(list(writer.model.iter_changes())).codes.to_list()
    change = plan_new_regions(writer, range(50, 1000)).change
    deleted_codes = PackedCodes.from_list([code for code in old_codes if code][::2])
    change = Change(change.manifest, change.codes, change.values, deleted_codes)

    class InterruptedChunks(list):
        def __getitem__(self, index):
            if len(self) + index >= applied_count:
                raise UnavailableError("interrupted")
            return super().__getitem__(index)

    split_into_chunks = table_update.TableUpdate.split_into_chunks
    with monkeypatch.context() as patch:
        patch.setattr(
            table_update.TableUpdate,
            "split_into_chunks",
            lambda *arguments: InterruptedChunks(split_into_chunks(*arguments)),
        )
        commit_change(store, writer, PendingCommit(change))
    assert store.get_head(writer.keys).pending_chunks > 0
    assert serialize_model(store.read_model(writer.keys)) == serialize_model(writer.model)

    follower.apply_new_commits()
    commit_change(store, follower, plan_new_regions(follower, [5000]))
    assert store.get_head(writer.keys) == replace(follower.head, pending_chunks=0)
    assert serialize_model(store.read_model(writer.keys)) == serialize_model(follower.model)


def test_read_includes_commit_that_arrives_after_its_start(store):
    writer = load_replica(store)
    reader = TableReader(store._client, writer.keys)
    commit_change(store, writer, plan_new_regions(writer, range(10)))
    assert serialize_model(build_model(reader.read_changes())) == serialize_model(writer.model)


def test_bucket_read_is_limited_by_padded_size(store):
    keys = TableKeys("default", "uid", 100)
    codes = PackedCodes.from_list([b"%d" % index for index in range(8000)])
    client = store._client
    buckets.write_entries(client, keys, Change(None, codes, np.ones((len(codes), 2))))
    assert buckets.read_buckets(client, keys, range(100))[0] == 100
    wide_entry = Change(None, PackedCodes.from_list([b"wide"]), np.ones((1, 1000)))
    buckets.write_entries(client, keys, wide_entry)
    (wide_bucket,) = buckets.compute_bucket_indices(wide_entry.codes, keys, 0)
    assert buckets.read_buckets(client, keys, range(100))[0] == max(1, wide_bucket)
    assert buckets.read_buckets(client, keys, range(wide_bucket, 100))[0] == 1
