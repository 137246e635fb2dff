"""The fields of the Try view: typical values, plots, categories and very many features."""

import json
import re

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP
from tests.support.datasets import fit_chi_family, make_alarm_rule_base, serialize_estimator
from tests.support.loans import fit_loan_model
from tests.support.processes import ADMIN_TOKEN


def test_example_starts_from_typical_values_by_importance(console, server):
    server.push_model(fit_loan_model())
    inputs = server.http_client.get("/profile").json()["inputs"]
    console.open_page(server)
    expect(console.page.locator(".field label")).to_have_text([item["name"] for item in inputs])
    assert console.read_example() == {item["name"]: item["typical"] for item in inputs}


def test_typed_values_outlast_version_but_stay_with_their_model(console, server):
    for name in ("first", "second"):
        server.push_model(make_alarm_rule_base(name), name)
    console.open_page(server, "model=first", ADMIN_TOKEN)
    console.wait_until_idle()
    typical_text = console.get_input("load").input_value()
    console.fill_inputs({"load": "8.25"})
    console.page.set_viewport_size({"width": 1280, "height": 300})
    assert console.answer.evaluate("node => (node.scrollTop = 50, node.scrollTop)") == 50
    console.open_model("second")
    console.wait_until_idle()
    assert console.answer.evaluate("node => node.scrollTop") == 0
    expect(console.get_input("load")).to_have_value(typical_text)
    server.push_model(make_alarm_rule_base("third"), "first")
    console.open_model("first")
    expect(console.outcome).to_have_text("third")
    expect(console.get_input("load")).to_have_value("8.25")
    console.wait_until_idle()
    console.click("Reset")
    expect(console.get_input("load")).to_have_value(typical_text)


def test_axis_includes_common_value_far_from_labels(console, server):
    rng = np.random.default_rng(0)
    loss = np.where(rng.random(3000) < 0.7, 0, rng.integers(1300, 2600, 3000))
    loss[0] = 9000
    classes = (loss > 1500) & (loss < 1900) | (loss > 2200)
    estimator = fit_chi_family("ranges", pl.DataFrame({"loss": loss}), classes)
    assert estimator.model_.manifest.features[0].labels[0].peak > 1000
    server.push_model(serialize_estimator(estimator))
    console.open_page(server)
    field = console.get_input_group("loss")
    expect(console.get_input("loss")).to_have_value("0")
    expect(field.locator(".axis span").first).to_have_text("0")
    expect(field.locator(".legend .active")).to_have_text(re.compile(r"^about \d+ or less 1.00$"))
    for text, overflow in (
        ("0", ""),
        ("8000", ""),
        ("20000", "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}"),
    ):
        console.fill_inputs({"loss": text})
        expect(field.locator(".marker")).to_have_attribute("data-overflow", overflow)


def test_partial_category_is_completed_and_long_one_is_readable(console, server):
    long_category = "Associate degree of a vocational school, with a very long official title"
    categories = ["HS-grad", "Post-Bach", "Bachelors", long_category]
    rules = [{"if": {"education": item}, "then": item} for item in categories]
    features = [{"name": "education", "categories": categories}]
    server.push_model({"features": features, "classes": categories, "rules": rules})
    console.open_page(server)
    console.wait_until_idle()
    field, sent_bodies = console.get_input("education"), []
    console.page.on("request", lambda request: sent_bodies.append(request.post_data or ""))
    field.clear()
    field.press_sequentially("Bach")
    expect(console.page.get_by_role("option")).to_have_text(
        ["Bachelors", "Post-Bach", "Send “Bach” as typed"]
    )
    field.press("Enter")
    expect(field).to_have_value("Bachelors")
    expect(console.outcome).to_have_text("Bachelors")
    assert not any('"Bach"' in body for body in sent_bodies)

    field.fill("Bach")
    console.click("Send “Bach” as typed", "option")
    expect(console.get_input_group("education")).to_contain_text("novel")
    field.fill("vocational")
    field.blur()
    expect(console.outcome).to_have_text(long_category)
    expect(console.page.locator(".full-text")).to_have_text(long_category)


def test_plot_shows_membership_degrees_at_value(console, server):
    server.push_model(make_alarm_rule_base())
    console.open_page(server)
    console.fill_inputs({"load": "8"})
    load = console.get_input_group("load")
    expect(load.get_by_role("listitem")).to_have_text(["low", "medium 0.40", "high 0.60"])
    plot_box, marker = (load.locator(selector).bounding_box() for selector in ("svg", ".marker"))
    marker_x = (marker["x"] + marker["width"] / 2 - plot_box["x"]) / plot_box["width"] * 1000

    def get_degree(shape):
        points = np.array(
            [pair.split(",") for pair in shape.get_attribute("points").split()], float
        )
        return 1 - np.interp(marker_x, *points.T)

    curves = [*load.locator("polyline").all(), load.locator("polygon")]
    assert list(map(get_degree, curves)) == pytest.approx([0, 0.4, 0.6, 0.6], abs=0.01)
    load.locator(".plot").click(position={"x": plot_box["width"] * 1.5 / 11, "y": 10})
    expect(console.outcome).to_have_text("ok")
    assert float(load.get_by_role("textbox").input_value()) == pytest.approx(1, abs=0.05)


def test_names_and_categories_are_escaped_and_keep_types(console, server):
    categories = [MARKUP, "7", 7, True, "", " two\nlines", 2**63 + 1, "__proto__"]
    features = [
        {"name": MARKUP, "labels": {MARKUP: 0, "</svg><script>": 1}},
        {"name": "__proto__", "categories": categories},
    ]
    rules = [
        {"if": {MARKUP: "</svg><script>", "__proto__": category}, "then": f"{MARKUP}{index}"}
        for index, category in enumerate(categories)
    ]
    classes = [rule["then"] for rule in rules]
    server.push_model({"features": features, "classes": classes, "rules": rules})
    console.open_page(server, token=ADMIN_TOKEN)
    console.fill_inputs({MARKUP: "1"})
    for index, class_name in enumerate(classes):
        console.wait_until_idle()
        console.get_input("__proto__").click()
        console.page.get_by_role("option").nth(index).click()
        expect(console.outcome).to_have_text(class_name)
    expect(console.get_input_group(MARKUP).get_by_role("listitem")).to_have_text(
        [MARKUP, "</svg><script> 1.00"]
    )
    expect(console.open_view("Model").get_by_role("figure").first).to_contain_text(MARKUP)
    console.open_view("Rules").locator("[name=class]").select_option(classes[0])
    text = f"IF {MARKUP} is </svg><script> (about 1) AND __proto__ is {MARKUP} THEN {classes[0]}"
    expect(console.page.locator("#rules .rule")).to_have_text([text])
    console.page.evaluate("name => location.hash = new URLSearchParams({model: name})", MARKUP)
    expect(console.page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(console.page.locator("main img, body script")).to_have_count(0)


def test_thousands_of_features_and_categories_are_paginated(console, server):
    names = [f"g{index}" for index in range(7000)]
    locations = [f"p{index}" for index in range(5000)]
    features = [{"name": name, "labels": {"low": 0, "high": 1}} for name in names]
    rules = [{"if": dict.fromkeys(names, "high"), "then": "all"}]
    rules += [{"if": {"g6999": "low", "place": "p4321"}, "then": "one"}]
    features.append({"name": "place", "categories": locations})
    server.push_model({"features": features, "classes": ["all", "one"], "rules": rules})
    console.open_page(server)
    expect(console.answer.locator(".rule")).to_contain_text("… 6,992 more")
    console.click("Next")
    expect(console.page.locator("#feature-pager")).to_contain_text("17 to 32 of 7,001")
    for name, text in (("g6999", "0"), ("place", "432")):
        console.page.get_by_label("Find a feature", exact=True).fill(name)
        console.fill_inputs({name: text})
    console.click("p4321", "option")
    expect(console.outcome).to_have_text("one")
    console.page.get_by_label("Find a feature", exact=True).fill("")
    console.page.get_by_label("Only those in the rule").check()
    expect(console.page.locator(".field label")).to_have_text([re.compile("g6999|place")] * 2)
    assert console.page.evaluate("document.querySelectorAll('*').length") < 1500

    console.click("As JSON")
    console.dialog.get_by_role("textbox").fill(json.dumps({"features": [1] * 7000 + [None]}))
    console.click("Fill the form")
    expect(console.outcome).to_have_text("all")
