"""Uploads and the Versions view."""

import json
import re

from playwright.sync_api import expect

from tests.support.browser import MARKUP
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.loans import fit_loan_model
from tests.support.processes import ADMIN_TOKEN


def write_json(path, document):
    path.write_text(json.dumps(document))
    return path


def test_upload_classify_and_roll_back(console, server, tmp_path):
    console.open_page(server, token=ADMIN_TOKEN)
    expect(console.page.locator("main")).to_contain_text("No model is live yet")
    console.upload_model_file(write_json(tmp_path / "first.json", make_alarm_rule_base()))
    expect(console.notice).to_have_text("Version 1 of default is live.")
    console.fill_inputs({"load": "9", "region": "north"})
    expect(console.answer.locator(".rule")).to_have_text(
        "IF load is high (about 10) AND region is north THEN alert"
    )
    expect(console.answer).to_contain_text(
        re.compile(r"load is about 7.5 or more 0.96.*alert 95%.*ok 5%.*matching0\.8", re.DOTALL)
    )

    console.choose_model_file(write_json(tmp_path / "retrained.json", make_alarm_rule_base()))
    expect(console.dialog.get_by_label("Name")).to_have_value("default")
    console.dialog.get_by_label("Note").fill(MARKUP)
    console.click("Upload")
    expect(console.notice).to_have_text("Version 2 of default is live.")
    expect(console.answer).to_contain_text("From version 2")

    view = console.open_view("Versions")
    expect(view.locator("td[data-heading=Note]")).to_have_text([MARKUP, "first.json"])
    for button, version in (("Roll back to version 1", 1), ("Activate version 2", 2)):
        console.click(button)
        console.click("Switch")
        expect(console.notice).to_have_text(f"Version {version} of default is live.")
        assert server.post_classify(NORTH_FEATURES).json()["version"] == version

    server.push_model(make_alarm_rule_base())
    expect(console.page.locator("#model-summary")).to_contain_text("version 3")
    expect(console.notice).to_be_empty()


def test_unrelated_file_gets_own_name_and_replaces_only_when_confirmed(console, server, tmp_path):
    server.push_model(make_alarm_rule_base())
    path = tmp_path / "loans 2027.fuzzy"
    path.write_bytes(fit_loan_model())
    console.open_page(server, token=ADMIN_TOKEN)
    console.choose_model_file(path)
    expect(console.dialog.get_by_label("Name")).to_have_value("loans-2027")
    console.dialog.get_by_label("Name").fill("default")
    expect(console.dialog).to_contain_text("Inputs it lacksloadregionInputs it addsageincome")
    console.click("Upload")
    expect(console.dialog.get_by_role("alert")).to_contain_text("Give it another name, or tick")
    assert server.fetch_model_listing()["version"] == 1
    console.dialog.get_by_label("Name").fill("other")
    expect(console.dialog.locator(".error-message")).to_be_empty()
    console.dialog.get_by_label("Name").fill("default")
    console.dialog.get_by_label("Go ahead").check()
    console.click("Upload")
    expect(console.notice).to_have_text("Version 2 of default is live.")


def test_upload_errors_name_training_and_checkbox(console, server, tmp_path):
    server.push_model(make_alarm_rule_base())
    edit = {"if": {"load": "medium"}, "then": "ok"}
    server.admin_client.post("/rules", json=edit).raise_for_status()
    (tmp_path / "adult.csv").write_text("age,workclass,class\n39,Private,no\n")
    console.open_page(server, token=ADMIN_TOKEN)
    console.choose_model_file(tmp_path / "adult.csv")
    expect(console.dialog).to_contain_text("fuzzyserve train")
    expect(console.dialog).not_to_contain_text("b'age")
    console.click("Close")

    successor = make_alarm_rule_base()
    del successor["features"][0]["labels"]["medium"]
    console.upload_model_file(write_json(tmp_path / "rules.json", successor))
    expect(console.dialog.get_by_role("alert")).to_contain_text("clear “Carry pinned rules over”")
    expect(console.dialog).not_to_contain_text("pinned=drop")
    other_path = write_json(tmp_path / "other.json", successor)
    console.dialog.get_by_label("Model file").set_input_files(other_path)
    expect(console.dialog.locator(".error-message")).to_be_empty()
    expect(console.dialog.get_by_label("Name")).to_have_value("default")
    console.dialog.get_by_label("Carry pinned").uncheck()
    console.click("Upload")
    expect(console.notice).to_have_text("Version 2 of default is live.")


def test_versions_view_shows_pause_and_resets(console, server):
    server.push_model(make_alarm_rule_base())
    server.post_learn([{"features": NORTH_FEATURES, "class": "ok"}])
    server.admin_client.patch("/admin/models/default", json={"learning": False})
    console.open_page(server, "view=versions", ADMIN_TOKEN)
    expect(console.page.locator("#versions")).to_contain_text("Learning is paused")
    console.click("Reset to the upload")
    console.click("Switch")
    expect(console.notice).to_have_text(
        "Version 2 of default is live. The version before keeps 1 learned example."
    )


def test_stale_page_cannot_switch_versions(console, server, tmp_path):
    path = write_json(tmp_path / "rules.json", make_alarm_rule_base())
    server.push_model(make_alarm_rule_base())
    server.push_model(make_alarm_rule_base())
    console.open_page(server, "view=versions", ADMIN_TOKEN)

    def assert_submit_conflicts(submit, name="default"):
        expect(console.dialog).to_be_visible()
        latest_version = server.push_model(make_alarm_rule_base(), name)
        console.click(submit)
        expect(console.dialog).to_contain_text("Nothing was changed")
        assert (
            server.fetch_model_listing(name)["version"]
            == server.fetch_model_listing(name)["versions"][-1]["version"]
            == latest_version
        )
        console.click("Close")

    console.click("Roll back to version 1")
    assert_submit_conflicts("Switch")
    expect(console.page.get_by_role("button", name="Roll back to version 2")).to_be_visible()
    console.click("Activate version 1")
    assert_submit_conflicts("Switch")
    for name in ("default", "new"):
        console.choose_model_file(path, name)
        assert_submit_conflicts("Upload", name)
