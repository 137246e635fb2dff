"""The term-based text search must find the same rules as a search of their formatted text."""

import random

import pytest

from ruleengine import AdditiveClassifier, ComplexFuzzyClassifier
from ruleengine.core.model import RuleFilter
from ruleengine.rules import text
from tests.support.datasets import (
    fit_chi_family,
    generate_mixed_data,
    load_json_classifier,
    make_grid_classifier,
)

FRAME, CLASSES = generate_mixed_data(200)
WORDS = ["aa", "aab", "STRASSE", "Straße", "İ", " AND ", "x THEN y", "if", "", "a AND b is aa"]


def make_written_model():
    rng = random.Random(0)
    names = ["a", "b", "IF a"]
    conditions = {
        tuple((name, rng.choice(WORDS)) for name in names if rng.random() < 0.6) for _ in range(150)
    }
    rules = [
        {"if": dict(antecedent), "then": rng.choice(WORDS)} for antecedent in sorted(conditions)
    ]
    features = [{"name": name, "categories": WORDS} for name in names]
    return load_json_classifier({"features": features, "classes": WORDS, "rules": rules})


def make_wide_model():
    """Return a model whose codes span several words and share the first."""
    rows = [
        [0] * 40 + [random.Random(row * 9 + column).random() for column in range(9)]
        for row in range(90)
    ]
    return make_grid_classifier(3, ranges=[(0, 1)] * 49).fit(rows, [row[-1] > 0.5 for row in rows])


def make_updated_model():
    """Return a model with half of its rules in the delta segment, and widened codes."""
    estimator = make_grid_classifier(3).fit(FRAME[:100], CLASSES[:100])
    later = FRAME[100:].with_columns(colour=FRAME["count"][100:].cast(str))
    return estimator.partial_fit(later, CLASSES[100:])


MODELS = {
    "written": make_written_model,
    "wide": make_wide_model,
    "grown": make_updated_model,
    "ranges": lambda: fit_chi_family("ranges", FRAME, CLASSES),
    "additive": lambda: AdditiveClassifier(1).fit(FRAME, CLASSES),
    "complex": lambda: ComplexFuzzyClassifier().fit(FRAME, CLASSES),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dense_keys", [0, 1 << 16])
def test_text_filter_matches_substring_search(name, dense_keys, monkeypatch):
    monkeypatch.setattr(text, "_MAX_SEARCH_BATCH_SIZE", 37)  # so that a search takes several calls
    monkeypatch.setattr(text, "_MAX_DENSE_KEYS", dense_keys)
    model = MODELS[name]().model_.to_online_model()
    rng = random.Random(0)
    all_rules = model.list_rules(RuleFilter(), None, 1000).rules
    assert [rule["id"] for rule in all_rules] == sorted({rule["id"] for rule in all_rules})
    assert len(all_rules) >= model.get_size_stats()["rules"] > 3
    phrases = ["absent", "if anything", "strasse", "AND AND", "then", all_rules[-1]["text"]]
    for rule in rng.choices(all_rules, k=20):
        start = rng.randrange(len(rule["text"]))
        phrases.append(rule["text"][start : start + rng.choice([1, 3, 12, 70])].swapcase())
    for phrase in phrases:
        matches = []
        cursor = ""
        while cursor is not None:
            rules, cursor = model.list_rules(RuleFilter(text=phrase), cursor, 25)
            assert len(rules) <= 25
            matches += rules
        assert matches == [
            rule for rule in all_rules if phrase.casefold() in rule["text"].casefold()
        ]
