"""The Monitoring view: served accuracy, drift and rollouts."""

import re

import polars as pl
from playwright.sync_api import expect

from ruleengine import AdditiveClassifier
from tests.support.browser import format_percent
from tests.support.datasets import serialize_estimator
from tests.support.loans import fit_loan_model, generate_applications
from tests.support.processes import ADMIN_TOKEN, encode_ndjson, wait_until


def send_labeled_traffic(server, applications, classes):
    lines = [{"id": index, "features": features} for index, features in enumerate(applications)]
    response = server.admin_client.post("/classify/batch?record=true", content=encode_ndjson(lines))
    response.raise_for_status()
    server.post_feedback(enumerate(classes)).raise_for_status()


def test_served_accuracy_and_drift_are_shown(console, server):
    server.push_model(fit_loan_model())
    console.open_page(server, "view=monitoring", ADMIN_TOKEN)
    view = console.wait_for_view("monitoring")
    expect(view).to_contain_text("No labels yet")
    expect(view).to_contain_text("It has 0 rows so far")

    applications, classes = generate_applications(400)
    send_labeled_traffic(server, [item | {"housing": "family"} for item in applications], classes)
    console.skip_refresh_delay()
    served = server.fetch_model_listing()["versions"][0]["served"]
    expect(view.get_by_role("row", name="Accuracy").get_by_role("cell")).to_have_text(
        [
            "Accuracy",
            *(format_percent(scores["accuracy"]) for scores in (served, served["original"])),
        ]
    )
    card = view.locator("#drift figure").first
    expect(card.get_by_role("heading")).to_have_text("housing drifted")
    expect(card.get_by_role("listitem").filter(has_text="family")).to_have_text(
        re.compile(r"family 1\d(\.\d)?% → 100%")
    )
    expect(view).to_contain_text(re.compile(r"Drift in \d of 8 features"))

    table = pl.DataFrame({"country": [f"c{index % 18}" for index in range(900)]})
    estimator = AdditiveClassifier().fit(table, [index % 2 for index in range(900)])
    server.push_model(serialize_estimator(estimator), "countries")
    lines = [{"features": row} for row in table.head(200).to_dicts() + [{"country": "new"}] * 200]
    server.admin_client.post(
        "/classify/batch?model=countries", content=encode_ndjson(lines)
    ).raise_for_status()
    console.open_model("countries")
    card = view.get_by_role("figure", name="country", exact=True)
    expect(card).to_contain_text(re.compile(r"\(unseen\) 0% → [\d.]+%… \d+ more"))


def test_rollout_is_started_compared_stopped_and_promoted(console, loan_server):
    def fetch_rollout():
        return loan_server.admin_client.get("/admin/models/default/rollout")

    loan_server.push_model(fit_loan_model(200, 1), activate=False, note="small")
    console.open_page(loan_server, "view=monitoring", ADMIN_TOKEN)
    section = console.wait_for_view("monitoring").locator("#rollout")
    console.click("Start a rollout")
    console.click("Start")
    expect(section).to_contain_text("Version 2 is a shadow")
    applications, classes = generate_applications(200)
    send_labeled_traffic(loan_server, applications, classes)
    console.skip_refresh_delay()
    expect(section).to_contain_text("On 200 labels, its log loss differs by")

    def is_agreement_shown():
        agreement = fetch_rollout().json()["agreement"]
        if agreement is None:  # a busy worker skips comparisons
            loan_server.post_classify(applications[0])
            return False
        return f"agree on {format_percent(agreement)} of the classes" in section.inner_text()

    wait_until(is_agreement_shown)
    expect(section.get_by_role("figure", name="Decisions")).to_contain_text("decline")
    expect(section).not_to_contain_text("Only version 1 has learned")
    console.click("Stop")
    console.click("End the rollout")
    expect(section).to_contain_text("None is running")
    assert fetch_rollout().status_code == 404

    loan_server.post_learn([{"features": applications[0], "class": "repaid"}]).raise_for_status()
    console.click("Start a rollout")
    console.dialog.get_by_label("Canary").check()
    console.dialog.get_by_label("Percentage").fill("20")
    console.click("Start")
    expect(section).to_contain_text("Version 2 is a canary for 20% of the requests")
    assert fetch_rollout().json()["fraction"] == 0.2
    expect(section).to_contain_text("Only version 1 has learned 1 example from before")
    console.click("Change")
    expect(console.dialog.get_by_label("Percentage")).to_have_value("20")
    console.dialog.get_by_label("Shadow").check()
    console.click("Apply")
    expect(section).to_contain_text("Version 2 is a shadow")
    console.click("Change")
    console.dialog.get_by_label("Canary").check()
    console.dialog.get_by_label("Percentage").fill("7")
    console.click("Apply")
    expect(section).to_contain_text("Version 2 is a canary for 7% of the requests")
    console.open_view("Try")
    expect(console.answer).to_contain_text(
        "This is the live version's answer. The canary, version 2, answers 7% of real requests."
    )
    console.open_view("Monitoring")
    console.click("Promote version 2")
    console.click("Switch")
    expect(console.notice).to_contain_text("Version 2 of default is live.")
    expect(section).to_contain_text("None is running")
