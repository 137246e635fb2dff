"""The Host header, by which a web page would reach a local server after DNS rebinding."""

import json

import pytest

from fuzzyserve.server.main import resolve_allowed_hosts
from fuzzyserve.settings import load_settings
from ruleengine.utils.errors import InputError
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ServerProcess


def get_status(server, host):
    """Send the request in one write, which is what selects the fast path."""
    body = json.dumps({"features": NORTH_FEATURES})
    request = (
        f"POST /classify HTTP/1.1\r\nhost: {host}\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    )
    with server.open_socket(request.encode()) as connection:
        return int(connection.recv(4096).split()[1])


def test_loopback_server_accepts_only_local_names_and_ip_addresses(server):
    server.push_model(make_alarm_rule_base())
    accepted = ["localhost", "LOCALHOST:1", "localhost.", "a.localhost:80", "127.0.0.2:9"]
    accepted += ["[::1]", "[::1]:8000", "192.0.2.1:8000"]
    rejected = ["evil.example", "evil.example:8000", "localhost.evil.example", "evillocalhost"]
    rejected += ["127.0.0.1.evil.example", "localhost:80@evil.example", "[evil.example]", "é"]
    statuses = {host: get_status(server, host) for host in accepted + rejected}
    assert statuses == dict.fromkeys(accepted, 200) | dict.fromkeys(rejected, 421)


def test_every_route_rejects_foreign_host(server):
    server.push_model(make_alarm_rule_base())
    paths = server.http_client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    for method, path in [*routes, ("get", "/"), ("get", "/docs"), ("get", "/openapi.json")]:
        url = path.format(name="default", version=1, id=1)
        response = server.admin_client.request(method, url, headers={"host": "evil.example"})
        assert (response.status_code, response.json()["field"]) == (421, "Host")
    assert server.fetch_model_listing()["version"] == 1


def test_allowed_hosts_adds_proxy_names(tmp_path):
    with ServerProcess(tmp_path, allowed_hosts="Models.example, *.internal.example,") as server:
        server.push_model(make_alarm_rule_base())
        hosts = ("models.example:443", "a.internal.example", "localhost", "evil.example")
        assert [get_status(server, host) for host in hosts] == [200, 200, 200, 421]


@pytest.mark.parametrize(
    ("options", "address", "expected"),
    [
        ({"host": "Workstation"}, "127.0.1.1", ("workstation",)),
        ({"host": "::1"}, "::1", ("::1",)),
        ({"host": "0.0.0.0"}, "0.0.0.0", ("*",)),
        ({"host": "0.0.0.0", "allowed_hosts": "a.example"}, "0.0.0.0", ("a.example", "0.0.0.0")),
    ],
)
def test_other_addresses_accept_any_host_by_default(options, address, expected):
    assert resolve_allowed_hosts(load_settings(**options), address) == expected


@pytest.mark.parametrize("value", ["https://a.example", "a.example:443", "a*"])
def test_allowed_hosts_rejects_invalid_host_name(value):
    with pytest.raises(InputError, match="allowed_hosts"):
        load_settings(allowed_hosts=value)


@pytest.mark.parametrize("sent_size", [1, 100])
def test_request_without_host_gets_400_even_if_incomplete(server, sent_size):
    server.push_model(make_alarm_rule_base())
    body = b'{"features": [9, "north"]}'
    head = b"POST /classify HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(body)
    with server.open_socket(head + body[:sent_size]) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")
