"""The console on servers of their own: a demo, and two guarded replicas behind real nginx."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.browser import CLASSIFY_TOKEN
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.nginx import run_proxy
from tests.support.processes import (
    ADMIN_TOKEN,
    RedisProcess,
    ServerProcess,
    encode_ndjson,
    wait_until,
)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """Two servers that need a token, with one model, which is not named "default"."""
    directory = tmp_path_factory.mktemp("replicas")
    with ExitStack() as stack:
        redis = stack.enter_context(RedisProcess(directory / "redis"))
        settings = {"redis_url": redis.url, "classify_token": CLASSIFY_TOKEN, "access_log": True}
        servers = [
            stack.enter_context(ServerProcess(directory / name, wait=False, **settings))
            for name in ("a", "b")
        ]
        wait_until(lambda: all(server.is_ready() for server in servers), 400)
        servers[0].push_model(make_alarm_rule_base(), "alarm")
        yield servers


def send_examples(replica, features, count):
    body = encode_ndjson([{"features": features}] * count)
    replica.admin_client.post("/classify/batch?model=summed", content=body).raise_for_status()


def test_figures_are_summed_over_replicas_behind_nginx(console, replicas, tmp_path):
    replicas[0].push_model(make_alarm_rule_base(), "summed")
    uncovered_features = {"load": 9, "region": "south"}
    send_examples(replicas[0], NORTH_FEATURES, 30)
    send_examples(replicas[1], uncovered_features, 10)
    # Before 1.27.3, nginx lacks `resolve`, which addresses do not need.
    with run_proxy(replicas, tmp_path, (" resolve max_fails", " max_fails")) as client:
        console.open_page(
            SimpleNamespace(url=str(client.base_url).rstrip("/")), "model=summed&view=versions"
        )
        console.submit_token()
        throughput, coverage, _ = (
            console.page.locator("#stats > div").nth(index) for index in range(3)
        )
        expect(coverage).to_contain_text("75%of 40 answers")
        expect(throughput).to_contain_text("on 2 replicas")

        send_examples(replicas[0], NORTH_FEATURES, 100)
        send_examples(replicas[1], uncovered_features, 400)
        expect(coverage).to_contain_text("20%of 500 recent answers")
        script = """async () => {
            const metrics = await import("./console/shell/metrics.js");
            return metrics.getThroughputHistory("summed");
        }"""
        assert max(console.page.evaluate(script)) > 0


def test_throughput_adds_rates_of_replicas(console, replicas):
    console.open_page(replicas[0])
    polls = [
        [
            {"replica": replica, "seconds": seconds, "models": [{"name": "a", "answers": answers}]}
            for replica, seconds, answers in poll
        ]
        for poll in ([("old", 900, 5000), ("new", 1, 0)], [("old", 902, 5060), ("new", 5, 40)])
    ]
    script = """async (polls) => {
        const metrics = await import("./console/shell/metrics.js");
        polls.forEach(metrics.recordActivity);
        return metrics.getThroughputHistory("a").at(-1);
    }"""
    assert console.page.evaluate(script, polls) == 30 + 10


def test_tokens_are_requested_on_demand_and_never_logged(console, replicas):
    server = replicas[0]
    for path in ("/models", "/profile", "/policy/rule?name=default"):
        assert server.http_client.get(path).status_code == 401
    assert server.http_client.post("/sketch", json={"features": []}).status_code == 401
    console.open_page(server)
    console.submit_token("wrong")
    expect(console.dialog).to_contain_text("That token is not valid.")
    console.click("Close")
    console.click("Enter token")
    console.submit_token(CLASSIFY_TOKEN)
    expect(console.page.get_by_role("heading", level=1)).to_have_text("alarm")
    console.fill_inputs({"load": "9"})
    expect(console.outcome).to_have_text("alert")
    expect(console.page.locator("#stats")).to_be_hidden()

    console.click("Rules", "link")
    console.submit_token(CLASSIFY_TOKEN)
    expect(console.dialog).to_contain_text("That is the classify token.")
    console.submit_token(ADMIN_TOKEN)
    expect(console.page.locator("#rules .rule")).to_have_count(2)
    assert ADMIN_TOKEN not in console.page.content()
    console.click("Forget token")
    expect(console.page.locator("#view-message")).to_contain_text("This needs the admin token.")
    expect(console.page.locator("#rules")).to_be_hidden()
    log = server.log_path.read_text()
    assert "/activity" in log
    assert ADMIN_TOKEN not in log
    assert CLASSIFY_TOKEN not in log


def test_demo_classifies_without_token(console, tmp_path):
    with ServerProcess(tmp_path, "--demo") as server:
        wait_until(lambda: f"console: {server.url}/" in server.log_path.read_text())
        console.open_page(server)
        expect(console.outcome).to_have_text("versicolor")
        expect(console.answer.locator(".rule")).to_contain_text("IF petal_length is medium")
        expect(console.page.locator("#stats")).to_contain_text("Covered by a rule100%")
        console.open_model("hamming")
        expect(console.answer).to_contain_text("records within distance 1")
        console.open_model("credit")
        expect(console.answer).to_contain_text("Baseline")
        expect(console.dialog).to_be_hidden()
        assert server.http_client.get("/rules").status_code == 401
