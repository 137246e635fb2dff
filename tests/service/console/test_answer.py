"""The answer in the Try view: its decision, reasons, counterfactual and definitions."""

import json
import math
import re

import pytest
from playwright.sync_api import expect

from ruleengine import (
    AdditiveClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
)
from tests.support.browser import format_percent
from tests.support.datasets import (
    NORTH_FEATURES,
    fit_chi_family,
    generate_mixed_data,
    make_alarm_rule_base,
    serialize_estimator,
)
from tests.support.loans import LOAN_POLICY, find_declined_payer, put_policy
from tests.support.orders import generate_orders
from tests.support.processes import ADMIN_TOKEN


def paste_example(console, features):
    console.wait_until_idle()
    console.click("As JSON")
    console.dialog.get_by_role("textbox").fill(json.dumps({"features": features}))
    console.click("Fill the form")
    expect(console.dialog).to_be_hidden()


def read_waterfall(console):
    """Return the label and the value text of each row."""
    script = "rows => rows.map(row => [row.firstChild.textContent, row.lastChild.textContent])"
    return console.page.locator(".waterfall li").evaluate_all(script)


@pytest.mark.parametrize("token", [None, ADMIN_TOKEN], ids=["no-token", "admin"])
def test_decline_below_even_risk_leads_with_reasons_for_risk(console, loan_server, token):
    features = find_declined_payer(loan_server)
    answer = loan_server.fetch_explanation(features, reasons=50)
    risk = answer["probabilities"]["defaulted"]
    risk_text = format_percent(risk)
    console.open_page(loan_server, token=token)
    paste_example(console, features)
    threshold_text = ", which is at least 30%" if token else ""
    expect(console.page.locator(".decision-basis")).to_have_text(
        f"The policy's rule high-risk decided, because the probability of defaulted is "
        f"{risk_text}{threshold_text}."
    )
    expect(console.outcome).to_have_text("decline")
    expect(console.answer).to_contain_text(f"Why the probability of defaulted is {risk_text}")

    baseline, *steps, result = read_waterfall(console)
    worst_reason = min(answer["reasons"], key=lambda reason: reason["contribution"])
    assert steps[0] == [worst_reason["text"], f"{-worst_reason['contribution']:+.2f}"]
    assert result == ["Result", risk_text]
    prior = float(baseline[1].rstrip("%")) / 100
    total = math.log(prior / (1 - prior)) + sum(
        float(text.replace("\N{MINUS SIGN}", "-")) for _, text in steps
    )
    assert total == pytest.approx(math.log(risk / (1 - risk)), abs=0.06)
    console.click("show more")
    assert len(read_waterfall(console)) > len(steps) + 2


def test_decision_by_field_says_that_reasons_did_not_decide(console, loan_server):
    embargo = {"name": "embargo", "if": {"country": {"in": ["XA"]}}, "then": "block"}
    rules = [embargo, *LOAN_POLICY["rules"]]
    put_policy(loan_server, LOAN_POLICY | {"rules": rules, "immutable": ["country"]})
    console.open_page(loan_server, token=ADMIN_TOKEN)
    console.fill_inputs({"country": "XA"})
    expect(console.outcome).to_have_text("block")
    expect(console.answer).to_contain_text("embargo decided, because country is XA.")
    expect(console.answer).to_contain_text("These reasons did not decide")
    console.click("What would change the decision?")
    expect(console.answer).to_contain_text("No way was found to get another answer")

    console.fill_inputs({"age": ""})
    expect(console.answer).to_contain_text(
        "“age is missing” is the effect of a substitute value: see “Missing, so imputed”"
    )
    console.page.set_viewport_size({"width": 360, "height": 640})
    assert console.answer.locator(".total .row-value, .bar-chart .row-value").evaluate_all(
        """cells => cells.length > 0 && cells.every(cell => {
            cell.textContent = ">99.9%";
            return cell.scrollWidth <= cell.clientWidth;
        })"""
    )


def test_ranked_reasons_warn_if_policy_read_another_class(console, server):
    server.push_model(make_alarm_rule_base())
    rule = {"name": "doubt", "probability": {"ok": {"gte": 0.01}}, "then": "check"}
    put_policy(server, {"rules": [rule]})
    console.open_page(server)
    console.fill_inputs(dict(NORTH_FEATURES, load="9"))
    expect(console.outcome).to_have_text("check")
    expect(console.answer).to_contain_text(
        "Why the class is alertThese reasons do not explain the decision, which rests on the "
        "probability of ok."
    )


def test_counterfactual_is_one_click_away_and_can_be_applied(console, loan_server):
    features = find_declined_payer(loan_server)
    response = loan_server.post_classify(features, counterfactual=True)
    changes = response.json()["counterfactual"]["changes"]
    console.open_page(loan_server)
    paste_example(console, features)
    expect(console.outcome).to_have_text("decline")
    console.click("What would change the decision?")
    expect(console.page.locator("#counterfactual li")).to_contain_text(list(changes))
    console.click("Apply to the example")
    expect(console.outcome).to_have_text("approve")
    assert console.read_example() == features | changes


def test_every_model_kind_is_plotted_and_explained(console, server):
    frame, classes = generate_mixed_data(200)
    models = {name: fit_chi_family(name, frame, classes) for name in ("ranges", "prototypes")}
    for name, estimator in {
        "additive": AdditiveClassifier(),
        "compact": CompactClassifier(),
        "complex": ComplexFuzzyClassifier(),
        "hamming": HammingClassifier(1, bits=10),
    }.items():
        models[name] = estimator.fit(frame, classes)
    expected_texts = {
        "ranges": ["One rule gives the answer", "How reliably", "How well the example meets"],
        "additive": [
            "How big compares with ",
            "Baseline",
            "to this answer's class over this answer's runner-up",
            "examples behind it",
        ],
        "complex": ["The answer is a sum", "The angle of its vote"],
        "hamming": ["The answer is a vote", "Covered: there are training records"],
    }
    for name, estimator in models.items():
        server.push_model(serialize_estimator(estimator), name)
    console.open_page(server, token=ADMIN_TOKEN)
    for name, estimator in models.items():
        console.open_model(name)
        console.fill_inputs({"size": "81.5"})
        feature_names = estimator.model_.manifest.feature_names
        prediction = server.fetch_explanation(console.read_example(), model=name)
        expect(console.outcome).to_have_text(prediction["class"])
        explanation = prediction.get("rule") or prediction["neighbourhood"]
        for text in (explanation["text"], *expected_texts.get(name, [])):
            expect(console.answer).to_contain_text(text)
        curves = estimator.model_.get_membership_curves([feature_names.index("size")])
        expect(console.get_input_group("size").locator("polyline")).to_have_count(len(curves))
    vote_count = round(prediction["confidence"] * explanation["neighbours"])
    expect(console.page.locator(".votes li").first).to_have_text(f"big {vote_count} votes")


def test_date_is_one_field_with_reasons_for_its_parts(console, server):
    X, y, _ = generate_orders(3000)
    server.push_model(serialize_estimator(AdditiveClassifier().fit(X, y)))
    console.open_page(server, token=ADMIN_TOKEN)
    console.fill_inputs({"created_at": "1 Jun 2023 02:30", "rate": "24%"})
    expect(console.page.locator(".waterfall")).to_contain_text("the hour of created_at is")
    expect(console.get_input_group("created_at")).to_contain_text("Rule the hour of created_at")
    expect(
        console.open_view("Model").get_by_role("figure", name="the hour of created_at", exact=True)
    ).to_be_visible()


def test_uncovered_novel_missing_and_invalid_values_are_explained(console, server):
    server.push_model(make_alarm_rule_base())
    server.push_model({"features": [{"name": "load", "labels": {"low": 0, "high": 1}}]}, "empty")
    console.open_page(server)
    console.fill_inputs({"load": "500", "region": "east"})
    expect(console.answer).to_contain_text("not covered")
    expect(console.answer).to_contain_text("Conditions that failregion is north")
    expect(console.answer).to_contain_text("Unlike any value in trainingloadregion")
    expect(console.get_input_group("region")).to_contain_text(
        re.compile("novel.*Fails region is north")
    )
    console.fill_inputs({"load": "", "region": "north"})
    expect(console.answer).to_contain_text(re.compile("not covered.*Missingload", re.DOTALL))
    console.fill_inputs({"load": "1,5"})
    expect(console.answer).to_have_text("feature 'load' must be a number, not '1,5'")
    expect(console.get_input("load")).to_have_attribute("aria-invalid", "true")
    server.push_model(make_alarm_rule_base(2.0))
    console.fill_inputs({"load": "10"})
    expect(console.answer).to_contain_text(re.compile(r"THEN 2\.0.*From version 2", re.DOTALL))
    console.page.get_by_label("Open a model by name").fill("empty")
    console.page.keyboard.press("Enter")
    expect(console.outcome).to_have_text("No class")
    expect(console.get_input_group("load").locator("polyline")).to_have_count(2)
