"""The size limit of Hamming and complex models."""

import io
import pickle

import numpy as np
import pytest

import ruleengine
from ruleengine import ComplexFuzzyClassifier, HammingClassifier, InputError
from ruleengine.complex.graph import ComplexRuleSet, RuleGraph
from ruleengine.complex.kernels.prefix_tree import CHILD, END_LEVEL, SIBLING
from ruleengine.core.changes import Change
from ruleengine.core.model import LabeledBatch, RuleFilter
from ruleengine.core.persistence import build_model, read_model
from ruleengine.rules.hash_sampler import HashSampler, hash_rows
from tests.support.datasets import serialize_estimator
from tests.support.releases import get_fixture_path

MAX_RULES = 400


def make_hamming(**parameters):
    return HammingClassifier(2, bits=24, **parameters)


@pytest.fixture(params=[make_hamming, ComplexFuzzyClassifier], ids=["hamming", "complex"])
def make_estimator(request):
    return request.param


def generate_rows(row_count, seed):
    rows = np.random.default_rng(seed).random((row_count, 8))
    return rows, (rows.sum(axis=1) > 4).astype(int)


def count_entries(model):
    size_stats = model.get_size_stats()
    return size_stats.get("codes") or size_stats["rules"]


def get_codes(model):
    return {code for change in model.iter_changes() for code in change.codes.to_list()}


def serialize_entries(model):
    return [change.to_bytes() for change in model.iter_changes()]


def test_limit_holds_in_training_and_learning(make_estimator):
    estimator = make_estimator(max_rules=MAX_RULES).fit(*generate_rows(2000, 0))
    assert count_entries(estimator.model_) == MAX_RULES
    for seed, row_count in enumerate([1, 7, 3000, 1, 200], start=1):
        estimator.partial_fit(*generate_rows(row_count, seed))
        assert count_entries(estimator.model_) == MAX_RULES
    estimator.predict_then_learn(*generate_rows(50, 10))
    assert count_entries(estimator.model_) == MAX_RULES
    assert estimator.score(*generate_rows(500, 11)) > 0.7


def test_stream_fills_model_up_to_limit(make_estimator):
    estimator = make_estimator(max_rules=MAX_RULES).fit(*generate_rows(300, 0))
    predictions = estimator.predict_then_learn(*generate_rows(300, 1))
    assert (len(predictions), count_entries(estimator.model_)) == (300, MAX_RULES)


def test_limit_is_stored_and_validated(make_estimator, tmp_path):
    make_estimator(max_rules=50).fit(*generate_rows(100, 0)).save(tmp_path / "model.fuzzy")
    estimator = ruleengine.load(tmp_path / "model.fuzzy")
    assert estimator.max_rules == estimator.model_.manifest.settings["max_rules"] == 50
    with pytest.raises(InputError, match="max_rules must be a positive integer or None, not 0"):
        make_estimator(max_rules=0).fit(*generate_rows(100, 0))


def test_model_larger_than_default_limit_keeps_its_size(make_estimator, monkeypatch):
    monkeypatch.setattr("ruleengine.rules.eviction._DEFAULT_MAX_RULES", 100)
    estimator = make_estimator().fit(*generate_rows(1000, 0))
    initial_codes = get_codes(estimator.model_)
    assert len(initial_codes) > 500
    estimator.partial_fit(*generate_rows(20, 1))
    codes = get_codes(estimator.model_)
    assert len(codes) == len(initial_codes)
    assert 0 < len(initial_codes - codes) <= 20


@pytest.mark.parametrize("name", ["tallies", "complex"])
def test_default_limit_applies_to_released_model(name, monkeypatch):
    monkeypatch.setattr("ruleengine.rules.eviction._DEFAULT_MAX_RULES", 1)
    model = ruleengine.load(get_fixture_path(2, f"{name}.fuzzy")).model_.to_online_model()
    initial_codes = get_codes(model)
    rows = np.random.default_rng(0).integers(0, 2, (500, len(model.manifest.features)))
    examples = LabeledBatch(model.manifest, rows.astype(float), np.zeros(500, int), np.ones(500))
    model.learn_in_place(examples, return_predictions=False)
    assert len(get_codes(model)) == len(initial_codes)
    assert get_codes(model) != initial_codes


def test_replica_and_reloaded_model_compute_equal_changes(make_estimator):
    model = make_estimator(max_rules=MAX_RULES).fit(*generate_rows(1000, 0)).model_
    replica = build_model(model.iter_changes())
    queries, _ = generate_rows(100, 1000)
    for seed in range(1, 60):
        rows, class_indices = generate_rows(seed % 5 * 5 + 1, seed)
        examples = LabeledBatch(model.manifest, rows, class_indices, np.ones(len(rows)))
        reloaded = build_model(model.iter_changes())
        expected = reloaded.classify_rows(queries, probabilities=True).probabilities
        for other in (model, replica):
            actual = other.classify_rows(queries, probabilities=True).probabilities
            np.testing.assert_array_equal(actual, expected)
        change = model.compute_update(examples).change
        reloaded_change = reloaded.compute_update(examples._replace(manifest=reloaded.manifest))
        assert reloaded_change.change.to_bytes() == change.to_bytes()
        model.prepare_change(change)()
        replica.prepare_change(Change.from_bytes(change.to_bytes()))()
    assert serialize_entries(replica) == serialize_entries(model)


def test_unpickled_estimator_evicts_equal_entries(make_estimator):
    estimator = make_estimator(max_rules=MAX_RULES).fit(*generate_rows(1000, 0))
    restored = pickle.loads(pickle.dumps(estimator.partial_fit(*generate_rows(50, 1))))
    contents = [
        serialize_estimator(copy.partial_fit(*generate_rows(10, 2)))
        for copy in (estimator, restored)
    ]
    assert contents[0] == contents[1]
    assert count_entries(read_model(io.BytesIO(contents[0]))) == MAX_RULES


def test_storage_of_evicted_entries_is_reused(make_estimator):
    estimator = make_estimator(max_rules=MAX_RULES).fit(*generate_rows(1000, 0))
    for seed in range(1, 100):
        estimator.partial_fit(*generate_rows(50, seed))
    model = estimator.model_
    storage = model.index.keys if hasattr(model, "index") else model.graph.tree.terms
    assert len(storage) < 3 * MAX_RULES


def test_frequent_entry_and_rare_class_survive(make_estimator):
    estimator = make_estimator(max_rules=MAX_RULES).fit(*generate_rows(1000, 0))
    initial_codes = get_codes(estimator.model_)
    rows = np.array([[0.0, 1.0] * 4] * 10 + [[1.0, 0.0] * 4])
    estimator.partial_fit(rows, [0] * 10 + [2])
    added_codes = get_codes(estimator.model_) - initial_codes
    assert len(added_codes) == 2
    for seed, row_count in enumerate([5] * 100 + [2000], start=1):
        estimator.partial_fit(*generate_rows(row_count, seed))
    assert added_codes <= get_codes(estimator.model_)


@pytest.mark.parametrize("pinned_count", [5, 20])
def test_pinned_rules_are_not_evicted(pinned_count):
    estimator = ComplexFuzzyClassifier(max_rules=20).fit(*generate_rows(100, 0))
    model = estimator.model_
    rule_ids = [rule["id"] for rule in model.list_rules(RuleFilter(), None, pinned_count).rules]
    model.prepare_change(model.compute_edit([{"id": id_, "weight": 0.0} for id_ in rule_ids]))()
    estimator.partial_fit(*generate_rows(500, 1))
    assert set(map(bytes.fromhex, rule_ids)) <= get_codes(estimator.model_)
    assert count_entries(estimator.model_) == 20


def test_transfer_keeps_limit():
    estimator = ComplexFuzzyClassifier(max_rules=50).fit(*generate_rows(300, 0))
    rows, _ = generate_rows(200, 1)
    assert estimator.transfer(rows, (rows[:, 0] > 0.5).astype(int)).n_rules_ <= 50


@pytest.mark.parametrize("seed", [0, 1 << 62, (1 << 63) - 1])
@pytest.mark.parametrize("fraction", [0.1, 0.75, 3.0])
def test_sampler_returns_rows_in_hash_interval(seed, fraction):
    table = np.arange(2000).reshape(-1, 2)
    sampler = HashSampler()
    for row_count in (0, 600, 601, 700, 720, 1000):
        sampler.index_rows([table], row_count)
        offsets = [(value - seed) % (1 << 63) for value in hash_rows([table[:row_count]]).tolist()]
        expected = [index for index, offset in enumerate(offsets) if offset < fraction * (1 << 63)]
        assert sorted(sampler.sample_rows(seed, fraction)[1]) == expected


def iter_tree_nodes(nodes, node=0):
    """Yield the columns of each node except its links, in depth-first order."""
    yield np.delete(nodes[node], [CHILD, SIBLING]).tolist()
    child = 0 if nodes[node, END_LEVEL] & 1 else nodes[node, CHILD]
    while child:
        yield from iter_tree_nodes(nodes, child)
        child = nodes[child, SIBLING]


@pytest.mark.parametrize("feature_count", [1, 3, 4, 5, 9, 42])
def test_tree_after_deletions_equals_rebuilt_tree(feature_count):
    rng = np.random.default_rng(0)
    terms = rng.choice([2, 3, 4], (150, feature_count), p=[0.8, 0.15, 0.05]).astype(np.uint32)
    phases = rng.integers(1, 3, terms.shape, np.uint8)
    graph = RuleGraph(8 * np.arange(feature_count), 2)
    for write_fraction in np.linspace(1, 0, 40):
        indices = rng.permutation(150)[: 150 if write_fraction == 0 else 30]
        rule_stats = rng.integers(0, 4, (len(indices), 3)) * np.array([0.0, 1.0, 1.0])
        rule_stats[rng.random(len(indices)) >= write_fraction] = 0
        graph.write_rules(ComplexRuleSet(terms[indices], phases[indices], rule_stats))
        expected = graph.with_rules(graph.get_sorted_rules())
        assert list(iter_tree_nodes(graph.tree.nodes)) == list(iter_tree_nodes(expected.tree.nodes))
    assert len(graph) == 0
