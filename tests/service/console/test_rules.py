"""The Rules view, and how it and the Try view follow updates."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import format_percent
from tests.support.datasets import fit_large_rule_base, make_alarm_rule_base, serialize_estimator
from tests.support.loans import fit_loan_model
from tests.support.processes import ADMIN_TOKEN


def test_rules_are_sorted_and_paged_in_address(console, server):
    server.push_model(serialize_estimator(fit_large_rule_base(50)))
    rules = server.admin_client.get("/rules").json()["rules"]
    texts = [rule["text"] for rule in sorted(rules, key=lambda rule: -rule["support"])]
    console.open_page(server, "view=rules", ADMIN_TOKEN)
    view, heading = console.wait_for_view("rules"), console.page.locator("#rule-total")
    expect(heading).to_have_text("50 rules")
    expect(view).to_contain_text("The training examples behind it")
    view.get_by_label("Sort by").select_option("support")
    expect(view.locator(".rule")).to_have_text(texts[:20])
    for page in (texts[20:40], texts[40:]):
        console.click("Next")
        expect(view.locator(".rule")).to_have_text(page)
        expect(heading).to_be_in_viewport()
        expect(heading).to_be_focused()
    console.page.go_back()
    expect(view.locator(".rule")).to_have_text(texts[20:40])

    console.page.reload()
    console.submit_token()
    expect(view.locator(".rule")).to_have_text(texts[20:40])
    expect(view.get_by_label("Sort by")).to_have_value("support")
    view.get_by_label("Phrase").fill("X3 IS VERY LOW")
    expect(view.locator(".rule")).to_have_text([text for text in texts if "x3 is very low" in text])
    view.get_by_label("Phrase").fill("absent")
    expect(view).to_contain_text("No rule matches.")


def test_value_finds_rules_that_list_it(console, server):
    conditions = [["Cuba", "Mexico"], {"not": ["Cuba"]}, "Peru", None]
    rules = [{"if": {"country": item}, "then": index} for index, item in enumerate(conditions)]
    features = [{"name": "country", "categories": ["Cuba", "Mexico", "Peru"], "missing": True}]
    server.push_model({"features": features, "classes": [0, 1, 2, 3], "rules": rules})
    console.open_page(server, "view=rules&feature=country&value=Mexico", ADMIN_TOKEN)
    view, heading = console.wait_for_view("rules"), console.page.locator("#rule-total")
    expect(heading).to_have_text("2 rules match")
    expect(view.get_by_label("Value")).to_have_value("Mexico")
    expect(view).to_contain_text("country is Cuba or Mexico THEN 0")
    view.get_by_label("Value").fill("(missing)")
    expect(view).to_contain_text("country is missing THEN 3")
    view.get_by_label("Feature").fill("absent")
    expect(view).to_contain_text("the model uses no feature 'absent'")
    expect(view.locator("#rule-revision")).to_be_empty()
    for label, text in (("Feature", ""), ("Value", ""), ("Phrase", "country is Mexico")):
        view.get_by_label(label).fill(text)
    expect(console.page).to_have_url(re.compile(r"view=rules&text=country\+is\+Mexico$"))
    expect(heading).to_have_text("2 rules match")
    expect(view).to_contain_text("country is Cuba or Mexico THEN 0")


def test_additive_rules_cannot_be_pinned(console, server):
    server.push_model(fit_loan_model())
    server.push_model(make_alarm_rule_base(), "alarm")
    console.open_page(server, "view=rules&feature=job&value=freelance", ADMIN_TOKEN)
    view = console.wait_for_view("rules")
    expect(view.locator(".highlight").first).to_have_text("job is freelance")
    expect(view.get_by_label("Only pinned")).to_be_hidden()
    heading = view.locator("#rule-total")
    console.open_page(server, "view=rules")
    rule_count = server.fetch_model_listing()["versions"][0]["rules"]
    expect(heading).to_have_text(f"{rule_count + 1:,} rules, including the baseline")
    view.get_by_label("Phrase").fill("Age is 40")
    total = server.admin_client.get("/rules/search?feature=age&value=40").json()["total"]
    assert total > 1
    expect(heading).to_have_text(f"{total} rules match")
    console.open_model("alarm")
    expect(view.get_by_label("Only pinned")).to_be_visible()
    expect(view.get_by_label("Feature")).to_have_value("")


def test_answer_follows_learning_without_token_and_keeps_focus(console, server):
    server.push_model(fit_loan_model())
    console.open_page(server)
    console.wait_until_idle()
    features = console.read_example()
    old_confidence = server.post_classify(features).json()["confidence"]
    console.get_input("age").focus()
    server.post_learn([{"features": features, "class": "defaulted"}] * 100).raise_for_status()
    console.skip_refresh_delay()
    answer = server.post_classify(features).json()
    assert answer["confidence"] != pytest.approx(old_confidence, abs=0.002)
    expect(console.answer).to_contain_text(f"From version 1, revision {answer['revision']}.")
    expect(console.answer).to_contain_text(f"{format_percent(answer['confidence'])} confident")
    expect(console.get_input("age")).to_be_focused()


def test_rules_and_answer_follow_rule_edit(console, server):
    def edit_rule(consequent):
        edit = {"if": {"load": "high", "region": "north"}, "then": consequent, "weight": 1}
        server.admin_client.post("/rules", json=edit).raise_for_status()
        console.skip_refresh_delay()

    server.push_model(make_alarm_rule_base())
    console.open_page(server, token=ADMIN_TOKEN)
    console.fill_inputs({"load": "9", "region": "north"})
    expect(console.outcome).to_have_text("alert")
    edit_rule("ok")
    expect(console.outcome).to_have_text("ok")
    view = console.open_view("Rules")
    expect(view).to_contain_text("region is north THEN ok")
    edit_rule("alert")
    expect(view).to_contain_text("region is north THEN alert")
    expect(view).to_contain_text("Version 1, revision 2")
