"""Checks an online rule base against one that is rebuilt from the same changes."""

import random

import numpy as np
import pytest

from ruleengine import ChiClassifier, InputError
from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.model import RuleFilter
from ruleengine.core.persistence import build_model
from ruleengine.preprocessing.columns import as_column
from ruleengine.preprocessing.schema_extension import encode_examples
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT
from ruleengine.rules.table import get_packed_antecedents, get_weights, is_pinned
from ruleengine.utils.errors import RowError
from tests.ruleengine.rules.test_inference import add_groups_and_bells, generate_random_case
from tests.support.datasets import (
    CHI_FAMILIES,
    NORTH_FEATURES,
    fit_chi_family,
    generate_mixed_data,
    load_json_classifier,
    make_alarm_rule_base,
)


def compute_change(model, rows, classes):
    columns = [as_column(list(column)) for column in zip(*rows, strict=True)]
    return model.compute_update(
        encode_examples(model.manifest, columns, as_column(list(classes)))
    ).change


def get_entries_by_code(changes):
    merged_change = Change.concatenate_changes(list(changes))
    pairs = zip(merged_change.codes.to_list(), merged_change.values.tolist(), strict=True)
    return {code: np.trim_zeros(values, "b") for code, values in pairs}


def explain_rows(model, rows, **options):
    return ChiClassifier.from_model(model).explain(rows, **options)


def assert_equals_rebuilt(online_model, history, rows):
    rebuilt = build_model(history)
    assert online_model.get_size_stats() == rebuilt.get_size_stats()
    assert online_model.manifest == rebuilt.manifest
    assert get_entries_by_code(online_model.iter_changes()) == get_entries_by_code(
        rebuilt.iter_changes()
    )
    for actual, expected in zip(
        explain_rows(online_model, rows), explain_rows(rebuilt, rows), strict=True
    ):
        assert actual.pop("probabilities") == pytest.approx(expected.pop("probabilities"))
        assert actual.pop("confidence") == pytest.approx(expected.pop("confidence"))
        assert actual == expected


@pytest.mark.parametrize("seed", range(120))
def test_writer_and_replica_match_rebuilt_model(seed):
    rng = random.Random(seed)
    (document, rows) = generate_random_case(seed)
    document = add_groups_and_bells(document, seed) if seed % 3 == 0 else document
    document["weights"] = rng.choice(["own-cell", "all-examples", "winner"])
    document["forgetting"] = rng.choice([0, 0.5])
    document["max_rules"] = rng.choice([None, 12])
    document["fallback"] = rng.choice(["nearest", "nearest", "majority", None])
    writer, replica = (load_json_classifier(document).model_.to_online_model() for _ in range(2))
    history = list(writer.iter_changes())
    for step in range(6):
        if step % 2:
            sampled_rows = rng.choices(rows, k=rng.choice([1, 40]))
            change = compute_change(
                writer, sampled_rows, rng.choices(range(3 + step // 2), k=len(sampled_rows))
            )
        else:
            rules = writer.list_rules(RuleFilter(), None, 1000).rules
            actions = [{"delete": True}, {"release": True}, {"release": True}, {"weight": 0.5}]
            sampled_rules = rng.sample(rules, len(rules) * rng.choice([1, 4]) // 4)
            change = writer.compute_edit(
                [{"id": rule["id"]} | rng.choice(actions) for rule in sampled_rules]
            )
        before = get_entries_by_code(writer.iter_changes())
        previous_entries = writer.get_entries(change.codes)
        assert previous_entries.codes.to_list() == sorted(
            (code for code in change.codes.to_list() if code in before), key=lambda code: not code
        )
        writer.prepare_change(change)()
        history.append(Change.from_bytes(change.to_bytes()))
        replica.prepare_change(history[-1])()
        for model in (writer, replica):
            assert_equals_rebuilt(model, history, rows)


@pytest.mark.parametrize("family", CHI_FAMILIES)
def test_family_learns_new_class_and_category_only_when_applied(family):
    (frame, classes) = generate_mixed_data(800)
    (more_frame, more_classes) = generate_mixed_data(3000, seed=1)
    model = fit_chi_family(family, frame, classes).model_.to_online_model()
    names = [feature.name for feature in model.manifest.features]
    rows = [[row[name] for name in names] for row in more_frame.to_dicts()]
    more_classes = more_classes.tolist()
    for row in range(0, len(rows), 3):
        rows[row][names.index("colour")], more_classes[row] = "violet", "new"
    queries = [dict(zip(names, row, strict=True)) for row in rows[:200]]
    history = list(model.iter_changes())
    before = explain_rows(model, queries)
    for start in range(300, 3000, 900):
        history.append(
            compute_change(model, rows[start : start + 900], more_classes[start : start + 900])
        )
        apply = model.prepare_change(history[-1])
        assert start > 300 or explain_rows(model, queries) == before
        apply()
    assert_equals_rebuilt(model, history, queries)
    predicted = [prediction["class"] for prediction in explain_rows(model, queries)]
    assert np.mean(np.array(predicted[::3]) == "new") > 0.8
    assert np.mean(np.array(predicted) == more_classes[:200]) > 0.75


def apply_edits(model, *edits):
    model.prepare_change(model.compute_edit(edits))()
    return model


def test_pinned_rule_is_not_updated_or_evicted_until_released():
    model = load_json_classifier(
        make_alarm_rule_base() | {"max_rules": 3, "rules": []}
    ).model_.to_online_model()
    rule = {"if": {"load": "high", "region": "north"}}
    apply_edits(model, rule | {"then": "alert", "weight": 0.9})
    rows = [[load, region] for load in (0, 5, 10) for region in ("north", "south", "east")] * 5
    model.prepare_change(compute_change(model, rows, ["ok"] * len(rows)))()
    (prediction,) = explain_rows(model, [{"load": 10, "region": "north"}])
    assert (prediction["class"], prediction["rule"]["weight"]) == ("alert", 0.9)
    assert (model.count_pinned_rules(), model.get_size_stats()["antecedents"]) == (1, 3)
    apply_edits(model, rule | {"release": True}).prepare_change(
        compute_change(model, [[10, "north"]] * 5, ["ok"] * 5)
    )()
    assert model.count_pinned_rules() == 0
    assert explain_rows(model, [NORTH_FEATURES])[0]["class"] == "ok"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"then": "ok"}, 'either "if" or "id"'),
        ({"if": {"load": "high"}}, '"then" or "weight"'),
        ({"if": {"load": "huge"}, "then": "ok"}, "'huge'; it has 'low', 'medium', 'high'$"),
        ({"if": {"lode": "high"}, "then": "ok"}, "not one of the features"),
        ({"if": {"load": "high"}, "then": "fine"}, "not one of the classes"),
        ({"if": {"load": "high"}, "weight": 0.5}, 'no such rule, so it needs "then"'),
        ({"if": {"load": "high"}, "delete": True}, "no such rule"),
        ({"if": {"load": "low"}, "release": True}, "edit 0 is to the same rule"),
        ({"id": "ffff", "delete": True}, "no rule has the id"),
        ({"id": "0202", "then": "ok", "weight": 2}, "weight"),
        ([], "dictionary"),
    ],
)
def test_invalid_edit_is_rejected_with_cause(edit, message):
    with pytest.raises(RowError, match=f"row 1: .*{message}"):
        load_json_classifier(make_alarm_rule_base()).model_.to_online_model().compute_edit(
            [{"if": {"load": "low"}, "then": "ok"}, edit]
        )


def test_pinned_rules_migrate_only_to_compatible_model():
    model = load_json_classifier(make_alarm_rule_base()).model_.to_online_model()
    apply_edits(
        model, {"if": {"load": {"from": "medium"}, "region": ["south", None]}, "then": "alert"}
    )
    successor = load_json_classifier(
        make_alarm_rule_base() | {"rules": []}
    ).model_.to_online_model()
    successor.prepare_change(model.migrate_pinned_rules(successor))()
    assert (successor.get_size_stats()["rules"], successor.count_pinned_rules()) == (1, 1)
    assert explain_rows(successor, [[7, None]], reasons=0) == explain_rows(
        model, [[7, None]], reasons=0
    )
    shifted_document = make_alarm_rule_base()
    shifted_document["features"][0]["labels"]["medium"] = 6
    for document, message in (
        (shifted_document, "same shape"),
        (make_alarm_rule_base("other"), "not one of the classes"),
    ):
        with pytest.raises(InputError, match=f"pinned rule .*{message}"):
            model.migrate_pinned_rules(load_json_classifier(document).model_.to_online_model())


@pytest.mark.parametrize(
    "rule_filter", [RuleFilter(), RuleFilter(consequent="red"), RuleFilter(text="COLOUR IS C1 ")]
)
def test_pagination_lists_each_rule_once_in_code_order(rule_filter):
    (frame, classes) = generate_mixed_data(300)
    (more_frame, more_classes) = generate_mixed_data(300, seed=1)
    model = fit_chi_family("grid", frame, classes).model_.to_online_model()
    rows = [[*row[:3], f"c{index % 9}", *row[4:]] for index, row in enumerate(more_frame.rows())]
    model.prepare_change(compute_change(model, rows, more_classes))()
    all_rules = model.list_rules(RuleFilter(), None, 9999).rules
    listed_rules = []
    cursor = ""
    assert [rule["id"] for rule in all_rules] == sorted(
        code.hex() for code in get_entries_by_code(model.iter_changes()) if code
    )
    while cursor is not None:
        rules, cursor = model.list_rules(rule_filter, cursor, 17)
        listed_rules += rules
    assert len(listed_rules) > 17
    assert listed_rules == [
        rule
        for rule in all_rules
        if rule_filter.consequent in (None, rule["then"])
        and (rule_filter.text or "").lower() in rule["text"]
    ]


def test_get_entries_skips_unknown_codes():
    model = load_json_classifier(make_alarm_rule_base()).model_.to_online_model()
    actual = model.get_entries(PackedCodes.from_list([b"\x02\x09", b"\x02\x00", b"\x03\x02"]))
    assert actual.codes.to_list() == [b"\x02\x00"]


@pytest.mark.parametrize(
    ("row", "class_value", "message"),
    [
        (["9", "north"], "ok", "'load' must be a number"),
        ([[9], "north"], "ok", "'load' must be text, a number"),
        ([9, 5], "ok", "'region' must be text"),
        ([1e308, "north"], "ok", "in absolute value"),
        ([None, None], "ok", "every feature is missing"),
        ([9, "north"], None, "class is missing"),
        ([9, "north"], 1, "class must be like 'ok'"),
    ],
)
def test_invalid_example_is_rejected_with_cause(row, class_value, message):
    with pytest.raises(RowError, match=f"row 1: .*{message}"):
        compute_change(
            load_json_classifier(make_alarm_rule_base()).model_.to_online_model(),
            [[1, "south"], row],
            ["ok", class_value],
        )


def test_accessors_read_antecedents_weights_and_pinned_flags():
    model = load_json_classifier(make_alarm_rule_base()).model_
    rules = model.index.search_tree.rules
    rule_stats = model.table.rule_stats.copy()
    assert get_packed_antecedents(rules).shape == (2, model.table.layout.masks.shape[1])
    assert sorted(get_weights(rules)) == pytest.approx([0.8, 0.9])
    rule_stats[0, EXAMPLE_COUNT] = 0.5
    assert is_pinned(rule_stats).tolist() == [False, True]
    assert all(rule.is_pinned for rule in model.iter_rules())


@pytest.mark.parametrize("weight", [1.0, 1e-20])
@pytest.mark.parametrize("class_value", ["ok", "alert"])
def test_majority_fallback_is_independent_of_weight_scale(class_value, weight):
    model = load_json_classifier(make_alarm_rule_base() | {"rules": [], "fallback": "majority"})
    model.partial_fit([[0, "north"]], [class_value], sample_weight=[weight])
    (prediction,) = model.explain([[10, "south"]])
    assert (prediction["class"], prediction["covered"]) == (class_value, False)
