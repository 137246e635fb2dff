"""The console in front of a server that hangs, fails or loses responses."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.http_proxy import Fault
from tests.support.processes import (
    ADMIN_TOKEN,
    wait_until,
)

UPLOAD_PATTERN = r"^PUT /admin/models/default\?activate"


@pytest.fixture
def model_path(server, tmp_path):
    """A file that can replace the live model."""
    server.push_model(make_alarm_rule_base())
    path = tmp_path / "rules.json"
    path.write_text(json.dumps(make_alarm_rule_base()))
    return path


def skip_timeout(console, proxy, duration):
    """Wait until a request hangs, and advance the page's clock by `duration`."""
    wait_until(lambda: proxy.hung_count)
    console.page.clock.fast_forward(duration)


@pytest.mark.parametrize("fault", [Fault.HANG, Fault.BAD_GATEWAY])
def test_figures_are_withdrawn_during_outage_and_return(console, server, proxy, fault):
    server.push_model(make_alarm_rule_base())
    server.post_learn([{"features": NORTH_FEATURES, "class": "alert"}])
    console.open_page(proxy, token=ADMIN_TOKEN)
    console.wait_until_idle()
    figures, warning = (
        console.page.locator("#stats strong"),
        console.page.locator("#connection-error"),
    )
    expect(figures.last).to_have_text("100%")
    proxy.set_fault(fault, "/(models|activity)")
    if fault is Fault.HANG:
        skip_timeout(console, proxy, "06")
    cause = "did not answer within 5 seconds" if fault is Fault.HANG else "with status 502"
    expect(warning).to_contain_text(re.compile(f"Not up to date: .*{cause}. What is shown is from"))
    expect(figures).to_have_text(["\N{EN DASH}"] * 3)
    proxy.set_fault(None)
    console.page.clock.fast_forward("06")
    expect(warning).to_be_empty()
    expect(figures.last).to_have_text("100%")


def test_hung_classification_withdraws_answer(console, server, proxy):
    server.push_model(make_alarm_rule_base())
    console.open_page(proxy)
    console.wait_until_idle()
    proxy.set_fault(Fault.HANG, "/classify")
    console.click("Classify")
    skip_timeout(console, proxy, "21")
    expect(console.answer).to_have_text("the service did not answer within 20 seconds")


def test_failed_view_is_loaded_again(console, server, proxy):
    server.push_model(make_alarm_rule_base())
    proxy.set_fault(Fault.BAD_GATEWAY, "/metadata")
    console.open_page(proxy)
    message = console.page.locator("#view-message")
    expect(message).to_contain_text("This view could not be loaded")
    proxy.set_fault(None)
    console.skip_refresh_delay()
    console.wait_until_idle()
    expect(message).to_be_empty()


def test_close_aborts_hung_upload(console, proxy, model_path):
    console.open_page(proxy, token=ADMIN_TOKEN)
    proxy.set_fault(Fault.HANG, UPLOAD_PATTERN)
    console.upload_model_file(model_path)
    wait_until(lambda: proxy.hung_count)
    with console.page.expect_event("requestfailed", lambda request: request.method == "PUT"):
        console.click("Close")
    expect(console.dialog).to_be_hidden()
    expect(console.notice).to_contain_text("The change was not confirmed.")


def test_hung_upload_times_out(console, server, proxy, model_path):
    console.open_page(proxy, token=ADMIN_TOKEN)
    proxy.set_fault(Fault.HANG, UPLOAD_PATTERN)
    console.upload_model_file(model_path)
    expect(console.dialog.get_by_role("progressbar")).to_have_attribute("value", "1")
    skip_timeout(console, proxy, "02:01")
    expect(console.dialog.get_by_role("alert")).to_contain_text(
        "did not answer within 120 seconds. The change is not listed."
    )
    assert server.fetch_model_listing()["version"] == 1


@pytest.mark.parametrize("fault", [Fault.DROP_RESPONSE, Fault.REPEAT_REQUEST])
def test_switch_with_lost_response_is_reported_as_done(console, server, proxy, model_path, fault):
    console.open_page(proxy, "view=versions", ADMIN_TOKEN)
    proxy.set_fault(fault, f"{UPLOAD_PATTERN}|/rollback")
    console.upload_model_file(model_path)
    expect(console.notice).to_contain_text("Version 2 of default is live. The list of versions")
    console.click("Roll back to version 1")
    console.click("Switch")
    expect(console.notice).to_contain_text("Version 1 of default is live. The list of versions")
    assert [item["active"] for item in server.fetch_model_listing()["versions"]] == [True, False]


def test_token_is_not_accepted_if_check_fails(console, proxy):
    console.open_page(proxy)
    proxy.set_fault(Fault.BAD_GATEWAY)
    console.click("Enter token")
    console.submit_token("any text")
    expect(console.dialog).to_contain_text("The token could not be checked")
    expect(console.page.locator("#token-button")).to_have_text("Enter token")


def test_incomplete_batch_offers_no_download(console, server, proxy, tmp_path):
    server.push_model(make_alarm_rule_base())
    (tmp_path / "rows.csv").write_text("load,region\n9,north\n")
    proxy.set_fault(Fault.TRUNCATE_RESPONSE, "/classify/batch")
    console.open_page(proxy, "view=score")
    view = console.wait_for_view("score")
    view.get_by_label("CSV file to score").set_input_files(tmp_path / "rows.csv")
    expect(view).to_contain_text("rows.csv was not scored: the response is incomplete")
    expect(view.get_by_role("link")).to_have_count(0)
