"""Runs the Redis and Sentinel services of `sentinel/compose.yaml` on loopback addresses."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import redis

from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ServerProcess, wait_until

SENTINEL_DIRECTORY = Path(__file__).parents[1] / "sentinel"
SECRETS = {
    "REDIS_PASSWORD": 'data "password" \\ 1',
    "SENTINEL_PASSWORD": "sentinel password",
    "FUZZYSERVE_ADMIN_TOKEN": "for-this-check",
}
NODE_NAMES = ["redis-1", "redis-2", "redis-3"]
SENTINEL_NAMES = ["sentinel-1", "sentinel-2", "sentinel-3"]
EXAMPLES = [{"features": NORTH_FEATURES, "class": "alert"}]


def render_config(variables):
    command = ["docker-compose", "--env-file", os.devnull, "config", "--format", "json"]
    env = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(command, cwd=SENTINEL_DIRECTORY, env=env, capture_output=True, text=True)


class LoopbackDeployment:
    """Runs each service's own entry point and environment, with a directory as its volume."""

    def __init__(self, directory):
        self.directory = directory
        config = render_config(SECRETS | {"STORE_NETWORK": "127.213.0"})
        self.services = json.loads(config.stdout)["services"]
        self.processes = {}

    def start_services(self, *names):
        for name in names:
            service = self.services[name]
            shell, script = service["entrypoint"]
            (self.directory / name).mkdir(exist_ok=True)
            with (self.directory / f"{name}.log").open("a") as log:
                self.processes[name] = subprocess.Popen(
                    [shell, f"{SENTINEL_DIRECTORY}{script}", *service["command"]],
                    cwd=self.directory / name,
                    env=os.environ | service["environment"],
                    stdout=log,
                    stderr=log,
                )

    def kill_services(self, *names):
        for name in names:
            with self.processes.pop(name) as process:
                process.kill()

    def connect_client(self, name):
        address = self.services[name]["networks"]["store"]["ipv4_address"]
        if name in SENTINEL_NAMES:
            return redis.Redis(address, 26379, password=SECRETS["SENTINEL_PASSWORD"], retry=None)
        return redis.Redis(address, password=SECRETS["REDIS_PASSWORD"], retry=None)

    def list_primaries(self):
        primaries = []
        for name in NODE_NAMES:
            with suppress(redis.ConnectionError), self.connect_client(name) as client:
                primaries += [name] if client.info("replication")["role"] == "master" else []
        assert len(primaries) <= 1
        return primaries

    def fetch_sentinel_state(self, name):
        with suppress(redis.ConnectionError), self.connect_client(name) as client:
            state = client.sentinel_master("fuzzyserve")
            return client.execute_command("SENTINEL MYID"), state["ip"], state["config-epoch"]
        return None

    def is_healthy(self):
        """Return whether every Sentinel knows its peers, and two replicas that it may promote."""
        if not self.list_primaries():
            return False
        for name in SENTINEL_NAMES:
            with self.connect_client(name) as client:
                state = client.sentinel_master("fuzzyserve")
                replicas = [
                    (replica["flags"], replica["master-link-status"], replica["slave-priority"])
                    for replica in client.sentinel_slaves("fuzzyserve")
                ]
            if state["num-other-sentinels"] != 2 or replicas != [("slave", "ok", 100)] * 2:
                return False
        return True


@pytest.fixture
def deployment(tmp_path):
    deployment = LoopbackDeployment(tmp_path)
    deployment.start_services(*NODE_NAMES, *SENTINEL_NAMES)
    yield deployment
    deployment.kill_services(*deployment.processes)


def test_compose_config_is_valid_only_with_all_secrets():
    for missing_name in SECRETS:
        assert "set it in .env" in render_config(SECRETS | {missing_name: ""}).stderr
    assert len(json.loads(render_config(SECRETS).stdout)["services"]) == 10


def test_failovers_and_restarts_keep_one_primary_and_every_update(tmp_path, deployment):
    def wait_for_commit(revision):
        key = str(revision)
        assert (
            wait_until(lambda: server.post_learn(EXAMPLES, key).json().get("revision"), 90)
            == revision
        )

    wait_until(deployment.is_healthy, 90)
    environment = deployment.services["replica-1"]["environment"]
    settings = {
        name.removeprefix("FUZZYSERVE_").lower(): value
        for name, value in environment.items()
        if "REDIS" in name
    }
    with ServerProcess(tmp_path / "server", **settings) as server:
        server.push_model(make_alarm_rule_base())
        wait_for_commit(1)
        for revision, loses_volume in ((2, False), (3, True)):
            [old_primary] = deployment.list_primaries()
            deployment.kill_services(old_primary)
            if loses_volume:
                shutil.rmtree(tmp_path / old_primary)
            deployment.start_services(old_primary)
            wait_until(deployment.is_healthy, 90)
            assert deployment.list_primaries() != [old_primary]
            wait_for_commit(revision)

    primaries = deployment.list_primaries()
    states = list(map(deployment.fetch_sentinel_state, SENTINEL_NAMES))
    deployment.kill_services(*NODE_NAMES, *SENTINEL_NAMES)
    deployment.start_services(*NODE_NAMES, *SENTINEL_NAMES)
    wait_until(deployment.is_healthy, 90)
    assert deployment.list_primaries() == primaries
    assert list(map(deployment.fetch_sentinel_state, SENTINEL_NAMES)) == states
    with ServerProcess(tmp_path / "server", **settings) as server:
        wait_for_commit(4)
