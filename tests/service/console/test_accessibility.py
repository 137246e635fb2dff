"""The console with a keyboard only, and on a narrow screen."""

import re

import polars as pl
import pytest
from playwright.sync_api import expect

from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.loans import put_policy
from tests.support.processes import ADMIN_TOKEN


def test_console_is_keyboard_accessible(console, server):
    server.push_model(make_alarm_rule_base("first"))
    server.push_model(make_alarm_rule_base("second"))
    console.open_page(server)
    console.wait_until_idle()
    keyboard = console.page.keyboard

    def move_focus(role, name, key="Tab"):
        target = console.page.get_by_role(role, name=name, exact=True)
        expect(target).to_be_visible()
        for _ in range(30):
            keyboard.press(key)
            if target.evaluate("node => node === document.activeElement"):
                return
        pytest.fail(f"the keyboard does not reach {name}")

    move_focus("textbox", "load")
    keyboard.type("8.8")
    keyboard.press("ArrowUp")
    expect(console.answer).to_contain_text(re.compile(r"second.*matching0\.8"))
    console.wait_until_idle()
    console.get_input("region").focus()
    for key in ("ArrowDown", "ArrowDown"):
        keyboard.press(key)
    expect(console.page.get_by_role("option", selected=True)).to_have_text("south")
    keyboard.press("Enter")
    expect(console.get_input("region")).to_have_value("south")
    move_focus("link", "Versions", "Shift+Tab")
    keyboard.press("Enter")
    expect(console.dialog.get_by_label("Token", exact=True)).to_be_focused()
    keyboard.type(f"{ADMIN_TOKEN}\n")
    move_focus("button", "Roll back to version 1")
    keyboard.press("Enter")
    expect(console.dialog).to_be_visible()
    keyboard.press("Escape")
    expect(console.dialog).to_be_hidden()
    keyboard.press("Enter")
    move_focus("button", "Switch")
    keyboard.press("Enter")
    expect(console.notice).to_be_focused()
    assert server.post_classify(NORTH_FEATURES).json()["class"] == "first"


def test_narrow_screen_has_answer_first_and_no_overflow(console, server, tmp_path):
    long_name = "unbroken" * 25
    features = [{"name": long_name, "labels": {long_name: -1e12, "high": 1e12}}]
    features += [{"name": "region", "categories": [long_name]}]
    rules = [{"if": {long_name: "high", "region": long_name}, "then": long_name}]
    model_name, example = long_name[:64], {long_name: 1e12, "region": long_name}
    for _ in range(2):
        document = {"features": features, "classes": [long_name], "rules": rules}
        server.push_model(document, model_name, note=long_name)
    policy_rule = {"name": long_name, "if": {"region": {"in": [long_name]}}, "then": long_name}
    put_policy(server, {"rules": [policy_rule]}, model_name)
    server.post_record("a", example, model=model_name).raise_for_status()
    pl.DataFrame([example]).write_csv(tmp_path / "rows.csv")
    console.page.set_viewport_size({"width": 320, "height": 640})
    console.open_page(server, token=ADMIN_TOKEN)
    console.wait_until_idle()
    selectors = ("#answer-summary", "#answer-reasons", "#fields")
    positions = [console.page.locator(selector).bounding_box()["y"] for selector in selectors]
    assert positions == sorted(positions)
    for name in ("Try", "Model", "Rules", "Policy", "Decisions", "Score", "Monitoring", "Versions"):
        view = console.open_view(name)
        if name == "Decisions":
            view.get_by_label("Decision id").fill("a")
            console.click("Look up")
        elif name == "Score":
            view.get_by_label("CSV file to score").set_input_files(tmp_path / "rows.csv")
        expect(view.locator("bdi:visible", has_text=long_name).first).to_be_visible()
        assert not console.has_horizontal_overflow(), name
    console.click("Upload a model")
    assert console.dialog.evaluate("node => node.scrollWidth <= node.clientWidth")
