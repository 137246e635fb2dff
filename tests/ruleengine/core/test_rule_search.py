"""The search of rules, against a filter and a sort of the full listing."""

from functools import cache

import numpy as np
import pytest

from ruleengine import AdditiveClassifier, ComplexFuzzyClassifier
from ruleengine.core.model import RuleFilter
from ruleengine.core.rule_search import RuleQuery, search_rules
from ruleengine.utils.errors import InputError
from tests.support.datasets import fit_chi_family, generate_mixed_data, load_json_classifier

KINDS = ["additive", "complex", "grid", "ranges"]


@cache
def fit_model(kind):
    """Return the model, after an update, with all its rules."""
    frame, classes = generate_mixed_data(400)
    if kind in ("additive", "complex"):
        estimator_class = AdditiveClassifier if kind == "additive" else ComplexFuzzyClassifier
        estimator = estimator_class().fit(frame, classes)
    else:
        estimator = fit_chi_family(kind, frame, classes)
    model = estimator.partial_fit(*generate_mixed_data(60, seed=1)).model_.to_online_model()
    return model, model.list_rules(RuleFilter(), None, 10**6).rules


def find_ids(model, **query):
    rules, total = search_rules(model, RuleQuery(**query, limit=10**6))
    assert total == len(rules)
    return {rule["id"] for rule in rules}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sort_key", ["influence", "weight", "support"])
def test_pages_hold_every_rule_once_in_descending_order(kind, sort_key):
    model, all_rules = fit_model(kind)
    page_size = len(all_rules) // 3 + 1
    pages = [
        search_rules(model, RuleQuery(sort_key=sort_key, offset=offset, limit=page_size))
        for offset in range(0, 4 * page_size, page_size)
    ]
    rules = [rule for page in pages for rule in page.rules]
    assert {page.total for page in pages} == {len(all_rules)}
    assert sorted(rules, key=str) == sorted(all_rules, key=str)
    measures = np.array([rule.get(sort_key, rule["weight"] * rule["support"]) for rule in rules])
    assert (measures[1:] <= measures[:-1] * 1.001).all()  # listed numbers are rounded


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("phrase", ["COLOUR is red", "if size", " then b", "or less and", "absent"])
def test_text_and_class_filters_match_listing(kind, phrase):
    model, all_rules = fit_model(kind)
    matches = [rule for rule in all_rules if phrase.lower() in rule["text"].lower()]
    assert find_ids(model, rule_filter=RuleFilter(text=phrase)) == {rule["id"] for rule in matches}
    assert find_ids(model, rule_filter=RuleFilter("big", phrase)) == {
        rule["id"] for rule in matches if rule["then"] == "big"
    }


@pytest.mark.parametrize("kind", KINDS)
def test_number_selects_rules_whose_condition_has_positive_degree(kind):
    model, all_rules = fit_model(kind)
    size_index = model.manifest.feature_names.index("size")
    size_rules = [rule for rule in all_rules if "size" in rule["if"]]
    assert find_ids(model, feature="size") == {rule["id"] for rule in size_rules}
    matching_ids = find_ids(model, feature="size", value="61.3")
    assert 0 < len(matching_ids) < len(size_rules)
    for rule in size_rules[:: len(size_rules) // 40 + 1]:
        curves = model.get_membership_curves([size_index], rule["id"])
        (points,) = (curve.points for curve in curves if curve.feature_index == size_index)
        degree = np.interp(61.3, *np.array(points).T) if points else 0
        if kind != "complex" or degree > 0.5:  # its Gaussian tails are never 0
            assert (rule["id"] in matching_ids) == (degree > 0)


@pytest.mark.parametrize("kind", ["additive", "complex", "grid"])
@pytest.mark.parametrize(
    ("feature", "text", "value"),
    [("colour", " RED", "red"), ("flag", "true", True), ("bit", "1", 1), ("gaps", "", None)],
)
def test_category_or_missing_value_selects_its_rules(kind, feature, text, value):
    model, all_rules = fit_model(kind)
    expected_ids = {rule["id"] for rule in all_rules if rule["if"].get(feature, ...) == value}
    assert expected_ids
    assert find_ids(model, feature=feature, value=text) == expected_ids


def test_category_selects_lists_and_negations_that_include_it():
    conditions = [["Cuba", "Mexico"], {"not": ["Cuba"]}, {"not": ["Mexico"]}, "Mexico", "Peru"]
    document = {
        "features": [{"name": "country", "categories": ["Cuba", "Mexico", "Peru"]}],
        "classes": list(range(5)),
        "rules": [
            {"if": {"country": item}, "then": index} for index, item in enumerate(conditions)
        ],
    }
    model = load_json_classifier(document).model_.to_online_model()
    for value, expected_classes in (("mexico", {0, 1, 3}), ("Chile", {1, 2})):
        rules, _ = search_rules(model, RuleQuery(feature="country", value=value))
        assert {rule["then"] for rule in rules} == expected_classes


@pytest.mark.parametrize(
    ("query", "message", "field"),
    [
        ({"feature": "absent"}, "uses no feature 'absent'", "feature"),
        ({"value": "1"}, "value needs the parameter feature", "feature"),
        ({"feature": "size", "value": "big"}, "must be a number, not 'big'", "value"),
    ],
)
def test_invalid_query_names_parameter(query, message, field):
    with pytest.raises(InputError, match=message) as error:
        search_rules(fit_model("grid")[0], RuleQuery(**query))
    assert error.value.field == field
