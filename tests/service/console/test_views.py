"""The Model, Decisions and Score views."""

import csv
import io

import polars as pl
import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP
from tests.support.datasets import (
    NORTH_FEATURES,
    fit_chi_family,
    generate_mixed_data,
    make_alarm_rule_base,
    serialize_estimator,
)
from tests.support.loans import (
    find_declined_payer,
    fit_loan_model,
    generate_applications,
    put_policy,
)
from tests.support.processes import (
    ADMIN_TOKEN,
)


def test_model_view_draws_importances_curves_and_heat_maps(console, server):
    server.push_model(fit_loan_model())
    inputs = server.http_client.get("/profile").json()["inputs"]
    response = server.admin_client.get(
        "/effects/features", params={"feature": "job", "class": "defaulted"}
    )
    (job_grid,) = response.json()["grids"]
    console.open_page(server, "view=model", ADMIN_TOKEN)
    view = console.wait_for_view("model")
    names = [item["name"] for item in inputs]
    expect(view.locator("#importances .row-label")).to_have_text(names)
    expect(view.locator("#curves h3")).to_have_text(names)
    view.get_by_role("combobox").select_option("defaulted")
    expect(
        view.get_by_role("figure", name="job", exact=True).locator(".row-value").first
    ).to_have_text(f"{job_grid['series'][0]['scores'][0]:+.2f}".replace("-", "\N{MINUS SIGN}"))

    income = view.get_by_role("figure", name="income", exact=True)
    expect(income.locator("polygon")).to_be_visible()  # the training distribution
    points = income.locator("polyline").get_attribute("points").split()
    first_y, last_y = (float(points[index].split(",")[1]) for index in (0, -1))
    assert first_y < last_y  # the risk falls, and y grows downward

    pair = view.locator("#pairs figure").first
    expect(pair.get_by_role("heading")).to_have_text("amount \N{MULTIPLICATION SIGN} job")
    cells = pair.get_by_role("row").filter(has_text="freelance").get_by_role("cell")
    expect(cells.nth(2)).to_have_class("negative")
    expect(cells.nth(-3)).to_have_class("positive")
    view.get_by_label("Find a feature").fill("INC")
    expect(view.locator("#curves h3")).to_have_text(["income"])


def test_model_view_probes_rule_base(console, server):
    server.push_model(serialize_estimator(fit_chi_family("grid", *generate_mixed_data(200))))
    console.open_page(server, "view=model", ADMIN_TOKEN)
    view = console.wait_for_view("model")
    expect(view).to_contain_text("probability for a typical example")
    expect(view.get_by_role("figure", name="size", exact=True).locator("polyline")).to_have_count(3)
    expect(view.locator("#pairs table")).to_have_count(3)
    expect(view.locator("#triples")).to_be_hidden()


def test_recorded_decision_is_shown_with_policy_of_its_time(console, loan_server):
    features, identifier = find_declined_payer(loan_server), f"a/17?{MARKUP}"
    loan_server.post_record(identifier, features).raise_for_status()
    loan_server.post_feedback([(identifier, "defaulted")]).raise_for_status()
    put_policy(loan_server, {"default": "accept"})
    console.open_page(loan_server, "view=decisions", ADMIN_TOKEN)
    view = console.wait_for_view("decisions")
    view.get_by_label("Decision id").fill("absent")
    console.click("Look up")
    expect(view).to_contain_text("has no decision with the id “absent”")
    console.page.route("**/decisions/failing?*", lambda route: route.fulfill(status=503))
    view.get_by_label("Decision id").fill("failing")
    console.click("Look up")
    expect(view.locator("#decision-record")).to_be_empty()
    view.get_by_label("Decision id").fill("..")
    console.click("Look up")
    expect(view).to_contain_text("A browser cannot look up the id “..”")
    view.get_by_label("Decision id").fill(f" {identifier} ")
    console.click("Look up")
    expect(console.outcome).to_have_text("decline")
    for text in (
        "which is at least 30%",
        "Why the probability of defaulted",
        "Feedbackdefaulted, on",
    ):
        expect(view).to_contain_text(text)
    console.click("Try it on the live version")
    console.wait_until_idle()
    expect(console.outcome).to_have_text("accept")
    assert console.read_example() == features


def drop_file(console, name, content):
    script = """([name, bytes]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], name));
        return transfer;
    }"""
    transfer = console.page.evaluate_handle(script, [name, list(content)])
    console.wait_for_view("score").locator("#drop-zone").dispatch_event(
        "drop", {"dataTransfer": transfer}
    )


def download_results(console):
    with console.page.expect_download() as event:
        console.click("Download the results", "link")
    text = event.value.path().read_text("utf-8-sig")
    return event.value.suggested_filename, list(csv.DictReader(io.StringIO(text)))


def test_dropped_csv_is_scored_and_downloaded(console, loan_server):
    applications = [find_declined_payer(loan_server), *generate_applications(29)[0]]
    table = pl.DataFrame(applications).with_row_index("id")
    # As a spreadsheet saves it, with a title and one bad row.
    text = "\ufeffApplications\r\n\r\n" + table.write_csv(separator=";", line_terminator="\r\n")
    console.open_page(loan_server, "view=score")
    drop_file(console, "march.csv", (text + "x;old;1;1;1;1;1;a;b\r\n").encode())
    view = console.page.locator("#score")
    expect(view).to_contain_text("Version 1 scored 30 of 31 rows in march.csv")
    expect(view.locator("tbody tr").first).to_contain_text("Against repaid:")
    filename, (*rows, rejected) = download_results(console)
    assert filename == "march-scored.csv"
    assert rejected["error"].startswith("line 34, age:")
    for index, (row, features) in enumerate(zip(rows, applications, strict=True)):
        answer = loan_server.fetch_explanation(features)
        assert (row["id"], row["class"], row["decision"]) == (
            str(index),
            answer["class"],
            answer["decision"],
        )
        assert float(row["probability_defaulted"]) == pytest.approx(
            answer["probabilities"]["defaulted"], abs=1e-6
        )
        for reason in answer["reasons"]:
            side = "against" if reason["contribution"] < 0 else "for"
            assert reason["text"] in row[f"reasons_{side}_class"]

    drop_file(console, "other.csv", b"height,width\n1,2\n")
    expect(view).to_contain_text("other.csv was not scored: the CSV has no column")
    drop_file(console, "empty.csv", b"")
    expect(view).to_contain_text("empty.csv was not scored: it has no rows")
    drop_file(console, "loans.fuzzy", fit_loan_model()[:2000])
    expect(view).to_contain_text("loans.fuzzy was not scored: it is not a CSV file")


def test_download_escapes_formulas(console, server):
    server.push_model(make_alarm_rule_base('=cmd|"x",y'))
    identifiers = ["@SUM(A1)", "-5", "+1+2", "grün", MARKUP]
    table = pl.DataFrame([{"id": identifier, **NORTH_FEATURES} for identifier in identifiers])
    console.open_page(server, "view=score")
    drop_file(console, "rows.csv", table.write_csv().encode())
    _, rows = download_results(console)
    assert [row["id"] for row in rows] == ["'@SUM(A1)", "-5", "'+1+2", "grün", MARKUP]
    assert {row["class"] for row in rows} == {'\'=cmd|"x",y'}
