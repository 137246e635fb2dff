"""The Policy view."""

import json
import re

from playwright.sync_api import expect

from tests.support.loans import LOAN_POLICY, fit_loan_model, put_policy
from tests.support.processes import ADMIN_TOKEN


def get_policy(server):
    return server.admin_client.get("/admin/models/default/policy")


def test_policy_is_validated_tried_saved_and_removed(console, server):
    server.push_model(fit_loan_model())
    console.open_page(server, "view=policy", ADMIN_TOKEN)
    view = console.wait_for_view("policy")
    editor, validation = view.get_by_label("Policy as JSON"), view.locator("#policy-validation")
    expect(view).to_contain_text("This model has no policy.")
    expect(validation).to_have_text("The policy is valid for this model.")
    text = json.dumps(LOAN_POLICY)
    for invalid_text, message in (
        (text[:-1], "This is not valid JSON"),
        (
            text.replace("defaulted", "late"),
            "rule 'high-risk': probability.late: the model has no class",
        ),
        (text.replace('"lt": 18', '"lt": 18, "lt": 19'), "the key 'lt' occurs 2 times"),
    ):
        editor.fill(invalid_text)
        expect(validation).to_contain_text(message)
        expect(editor).to_have_attribute("aria-invalid", "true")

    editor.fill(text.replace('"age"', '"agee"'))
    warning = "reads “agee”. Check the spelling: once you save, every request must send this field"
    expect(validation.locator(".warning")).to_contain_text(warning)
    console.click("Save")
    expect(console.dialog.locator(".warning")).to_contain_text(warning)
    console.click("Close")

    editor.fill(text)
    expect(validation).to_have_text("The policy is valid for this model.")
    expect(console.outcome).to_have_text("approve")
    expect(view).to_contain_text("If the probability of defaulted is at least 30%: decline")
    view.get_by_role("textbox", name="age", exact=True).fill("16")
    expect(view).to_contain_text("minor decided, because age is below 18.")
    expect(view.locator(".deciding")).to_contain_text("minor")
    assert get_policy(server).status_code == 404

    console.click("Save")
    console.click("Save and apply")
    expect(console.notice).to_have_text("Revision 1 of the policy is in force.")
    assert get_policy(server).json().items() >= LOAN_POLICY.items()
    expect(view).not_to_contain_text("Your changes are not saved")
    console.open_view("Try")
    expect(console.outcome).to_have_text("decline")
    console.open_view("Policy")
    console.click("Remove policy")
    console.click("Remove")
    expect(console.notice).to_have_text("The policy is removed.")
    assert get_policy(server).status_code == 404


def test_draft_survives_concurrent_change_and_cannot_overwrite_it(console, loan_server):
    console.open_page(loan_server, "view=policy", ADMIN_TOKEN)
    view = console.wait_for_view("policy")
    editor = view.get_by_label("Policy as JSON")
    editor.fill('{"default": "mine"}')
    put_policy(loan_server, {"default": "theirs"})
    expect(view).to_contain_text("Someone has changed the policy since you began.")
    expect(editor).to_have_value('{"default": "mine"}')
    console.click("Save")
    console.click("Save and apply")
    expect(console.dialog).to_contain_text("Nothing was changed")
    console.click("Close")
    assert get_policy(loan_server).json()["default"] == "theirs"

    console.click("Discard changes")
    expect(console.outcome).to_have_text("theirs")
    view.get_by_label("Load an earlier revision").select_option("1")
    expect(editor).to_have_value(re.compile("high-risk"))
    assert json.loads(editor.input_value()) == LOAN_POLICY

    console.click("Discard changes")
    rule = {"name": "branch", "if": {"branch": {"missing": True}}, "then": "review"}
    put_policy(loan_server, {"rules": [rule]})
    validation = view.locator("#policy-validation")
    expect(validation).to_contain_text("every request must still send “branch”.")
    expect(validation.locator(".warning")).to_have_count(0)
