"""Category tables that are updated in steps, against a plain list and a plain implementation."""

import pickle
import random
from collections import Counter
from statistics import multimode

import numpy as np
import pytest

from ruleengine.core import sorted_categories
from ruleengine.core.category_spelling import try_read_number
from ruleengine.core.category_table import CategoryTable
from ruleengine.core.copy_on_write import compute_updates, update_mapping, update_sequence
from ruleengine.core.features import CategoricalFeature
from ruleengine.core.imputation import Imputer
from ruleengine.core.kernels.category_lookup import find_nearby_categories, look_up_categories
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import build_spelling_index, make_scalar_key

SPELLINGS = [
    *(text.format(number) for number in range(6) for text in ("{}", "0{}", "00{}", "{}.0", " {}")),
    *("north", "North", "north.", "Aa", "aa", "NA", "none", "", "true", "é", "2024-03-15"),
]


def draw_updates(rng, values, draw_value, max_count=4):
    """Return replacements and appended items that keep the list `values` distinct."""
    keys = set(map(make_scalar_key, values))
    updates, length = {}, len(values)
    for _ in range(rng.randint(1, max_count)):
        if make_scalar_key(value := draw_value()) not in keys:
            keys.add(make_scalar_key(value))
            index = rng.randrange(length) if length and rng.random() < 0.6 else length
            updates[index], length = value, max(length, index + 1)
    return updates


def apply_updates(values, updates):
    items = dict(enumerate(values)) | updates
    return [items[index] for index in range(len(items))]


@pytest.mark.parametrize("size", [0, 1020, 3000])
def test_every_version_of_sequence_and_mapping_stays_valid(size):
    rng = random.Random(size)
    items = tuple(range(size))
    versions = [(items, list(items), dict.fromkeys(items, 0), dict.fromkeys(items, 0))]
    for step in range(150):
        sequence, values, mapping, plain = rng.choice(versions[-3:])  # so that versions branch
        updates = draw_updates(rng, values, rng.random, 30)
        updated = update_sequence(sequence, updates)
        assert compute_updates(sequence, updated) == updates
        changes = {rng.randrange(size + 50): rng.choice([None, step]) for _ in range(30)}
        plain = {key: value for key, value in (plain | changes).items() if value is not None}
        versions.append(
            (updated, apply_updates(values, updates), update_mapping(mapping, changes), plain)
        )
    for sequence, values, mapping, plain in versions[1::5]:
        assert sequence == tuple(values)
        assert (sequence[-1], sequence[2:2000:7]) == (values[-1], tuple(values[2:2000:7]))
        assert (len(mapping), pickle.loads(pickle.dumps(mapping))) == (len(plain), plain)
        assert all(mapping.get(key) == plain.get(key) for key in range(size + 50))


def test_update_sequence_rejects_gap():
    with pytest.raises(ValueError, match="outside"):
        update_sequence((1, 2), {3: 0})


def index_by_number(categories):
    """Return the categories that spell a number, as `NumberSpellings` must find them."""
    pairs = [(try_read_number(category), category) for category in categories]
    pairs = [(number, category) for number, category in pairs if number is not None]
    counts = Counter(number for number, _ in pairs)
    widths = multimode(len(str(category)) for _, category in pairs)
    pairs = [pair for pair in pairs if counts[pair[0]] == 1 or [len(str(pair[1]))] == widths]
    counts = Counter(number for number, _ in pairs)
    return {number: category for number, category in pairs if counts[number] == 1}


@pytest.mark.parametrize("seed", range(30))
def test_updated_table_matches_spellings_like_reference(seed):
    rng = random.Random(seed)
    pool = SPELLINGS + ([True, False, 1, 2, 2.5, 2**63 + 1] if seed % 2 else [])
    table, categories = CategoryTable(()), []
    for _ in range(25):
        updates = draw_updates(rng, categories, lambda: rng.choice(pool), 2)
        previous, table = table, table.with_changes(updates)
        categories = apply_updates(categories, updates)
        by_number = index_by_number(categories)
        reference = build_spelling_index(categories, match_missing_tokens=True)
        for number, category in by_number.items():
            if isinstance(category, str) and category.isdecimal():
                reference.index_by_key.setdefault(str(number), categories.index(category))
        assert list(map(table.find_spelling_index, SPELLINGS)) == list(
            map(reference.find_index, SPELLINGS)
        )
        plain_count = sum(category == str(try_read_number(category)) for category in categories)
        assert table.has_uncertain_type == (bool(by_number) and plain_count < len(categories))

        rebuilt = CategoryTable(tuple(categories))
        for name in ("is_numeric", "type_counts", "fraction_count", "encoded_values"):
            assert getattr(table, name) == getattr(rebuilt, name)
        for value in [*pool, 3, 77, "77"]:
            assert repr(table.find_equivalent(value)) == repr(rebuilt.find_equivalent(value))
        changed_keys = table.list_changed_match_keys(
            previous, table.list_changed_categories(previous)
        )
        for key in {*table.iter_match_keys(), *previous.iter_match_keys()} - set(changed_keys):
            assert table.resolve_match_key(key) == previous.resolve_match_key(key)


def test_duplicate_category_is_rejected():
    with pytest.raises(ValueError, match="the category 'a' occurs 2 times"):
        CategoryTable(("a", "b")).with_changes({2: "a"})


@pytest.mark.parametrize("ordinal", [False, True])
def test_numeric_lookups_follow_changes(monkeypatch, ordinal):
    monkeypatch.setattr(sorted_categories, "MAX_RECENT_ENTRIES", 300)
    rng = random.Random(0)
    grid = np.arange(-2000, 2000) / 10
    categories = rng.sample(grid.tolist(), 1100)
    other = CategoricalFeature(name="other", categories=tuple(grid[::2].tolist()))
    feature = CategoricalFeature(name="code", categories=tuple(categories), ordinal=ordinal)
    for _ in range(25):
        updates = draw_updates(rng, categories, lambda: float(rng.choice(grid)), 100)
        feature, categories = feature.with_changes(updates, {}), apply_updates(categories, updates)
        index_by_value = {value: index for index, value in enumerate(categories)}
        expected_indices = [index_by_value.get(value, -1) for value in grid.tolist()]
        assert look_up_categories(feature, grid).tolist() == expected_indices
        assert list(map(feature.table.find_encoded_index, grid.tolist())) == expected_indices

        ordered = np.sort(categories)
        value = rng.uniform(-210, 210)
        position = ordered.searchsorted(value)
        nearby = find_nearby_categories(feature, np.array([value]))
        assert nearby.tolist() == ordered[max(position - 2, 0) : position + 2].tolist()

        values = np.append(grid[::7].astype(np.float32), [-1e9, 1e9])
        nearest = ordered[(ordered[:-1] / 2 + ordered[1:] / 2).searchsorted(values)]
        is_replaced = ordinal | (nearest.astype(np.float32) == values)
        imputer = Imputer(Manifest(kind="", features=(other, feature), classes=()))
        rows = imputer.transform_rows(np.column_stack([values, values]))
        assert rows[:, 1].tolist() == np.where(is_replaced, nearest, values).tolist()
