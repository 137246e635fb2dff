"""Real servers for the tests and benchmarks: Redis and `fuzzyserve serve`, on loopback."""

import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import msgspec
import psutil
import redis
from prometheus_client.parser import text_string_to_metric_families

from fuzzyserve.server.redis_process import find_redis_executable

ADMIN_TOKEN = "admin-token-for-tests"
FUZZYSERVE_COMMAND = [sys.executable, "-m", "fuzzyserve"]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(0.02)
    return result


def encode_ndjson(examples):
    return b"".join(msgspec.json.encode(example) + b"\n" for example in examples)


def build_environment(**settings):
    """Return this process's environment, with only these FUZZYSERVE_ settings."""
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith("FUZZYSERVE_")
    }
    return inherited | {
        f"FUZZYSERVE_{name.upper()}": str(value) for name, value in settings.items()
    }


def forget_deleted_models(client):
    """Remove what outlives a model, so that the next test's first version is number 1."""
    for field, _ in list(client.hscan_iter("fuzzyserve:store", "last-version:*")):
        client.hdel("fuzzyserve:store", field)
    for key in client.scan_iter("fuzzyserve:*decision*", count=10_000):
        client.unlink(key)


class RedisProcess:
    def __init__(self, directory, *options, config=None):
        """`config` is the text of a configuration file."""
        self.directory = Path(directory)
        self.options = options
        self.port = find_free_port()
        self.directory.mkdir(parents=True, exist_ok=True)
        self._config_files = []
        if config is not None:
            self._config_files = [self.directory / "redis.conf"]
            self._config_files[0].write_text(config)
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(host="127.0.0.1", port=self.port, retry=None)
        self.start()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self.options]
        command = [find_redis_executable(), *self._config_files, *options]
        with (self.directory / "redis.log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.directory, stdout=log)
        wait_until(self._is_reachable)

    def _is_reachable(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.close()

    def list_key_names(self):
        """Return all keys but the writer lock's and drift's, which change after a response."""
        names = (key.decode() for key in self.client.scan_iter(count=10_000))
        return {name for name in names if not name.endswith((":lock", ":next", ":drift"))}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class ServerProcess:
    def __init__(self, directory, *arguments, command=FUZZYSERVE_COMMAND, wait=True, **settings):
        self.directory = Path(directory)
        self.port = settings.get("port") or find_free_port()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.url = f"http://127.0.0.1:{self.port}"
        settings = {
            "admin_token": ADMIN_TOKEN,
            "data_dir": self.directory,
            "port": self.port,
        } | settings
        self.log_path = self.directory / f"server-{self.port}.log"
        env = build_environment(**settings) | {"NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1"}
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", *arguments], env=env, stdout=log, stderr=log
            )
        options = {"base_url": self.url, "timeout": 300, "trust_env": False, "verify": False}
        self.http_client = httpx.Client(**options)
        self.admin_client = httpx.Client(
            **options, headers={"authorization": f"Bearer {ADMIN_TOKEN}"}
        )
        if wait:
            wait_until(self.is_ready, 900)  # it may have to install packages and compile

    def _probe_route(self, path):
        assert self.process.poll() is None, self.log_path.read_text()
        try:
            return self.http_client.get(path).is_success
        except httpx.TransportError:
            return False

    def is_listening(self):
        return self._probe_route("/healthz")

    def is_ready(self):
        return self._probe_route("/readyz")

    def list_compiled_kernels(self):
        """Return the kernels that numba has compiled or loaded from its cache so far."""
        return re.findall(r"\[cache\] data .*/(.+)", self.log_path.read_text())

    def push_model(self, content, name="default", **query):
        """Upload a JSON rule base, bytes or a file with `force`, and return the new version."""
        query = {"force": True} | query
        if isinstance(content, Path):
            with content.open("rb") as file:
                return self.push_model(file, name, **query)
        body = {"json" if isinstance(content, dict) else "content": content}
        response = self.admin_client.put(f"/admin/models/{name}", params=query, **body)
        assert response.is_success, response.text
        return response.json()["version"]

    def post_classify(self, features, **query):
        return self.http_client.post("/classify", json={"features": features}, params=query)

    def post_batch(self, body, *, with_token=False, **query):
        """Return the response's lines, of which the last is the summary."""
        client = self.admin_client if with_token else self.http_client
        response = client.post("/classify/batch", content=body, params=query).raise_for_status()
        return [msgspec.json.decode(line) for line in response.content.splitlines()]

    def fetch_explanation(self, features, **query):
        """Return the unredacted explanation, which needs a token."""
        query["explain"] = True
        return self.admin_client.post("/classify", json={"features": features}, params=query).json()

    def post_learn(self, examples, idempotency_key=None, **query):
        """Send a list of labelled examples as NDJSON, or bytes as they are."""
        body = examples if isinstance(examples, bytes) else encode_ndjson(examples)
        headers = {} if idempotency_key is None else {"idempotency-key": idempotency_key}
        return self.admin_client.post("/learn", content=body, params=query, headers=headers)

    def post_record(self, identifier, features, **query):
        body = {"id": identifier, "features": features}
        return self.admin_client.post("/classify", json=body, params={"record": True} | query)

    def post_feedback(self, labels, **query):
        """`labels` has (id, class) pairs."""
        body = encode_ndjson({"id": identifier, "class": value} for identifier, value in labels)
        return self.admin_client.post("/feedback", content=body, params=query)

    def fetch_model_listing(self, name="default"):
        """Return a model's entry in the admin listing, or an empty one."""
        models = self.admin_client.get("/admin/models").json().get("models", [])
        return next((model for model in models if model["name"] == name), {})

    def download_model(self, name="default", *, from_memory=False, **query):
        """Export a model file from Redis, which verifies its entry count and checksum."""
        memory_export_count = self.log_path.read_text().count("Exporting")
        response = self.admin_client.get(f"/admin/models/{name}/export", params=query)
        assert self.log_path.read_text().count("Exporting") == memory_export_count + from_memory
        return response.raise_for_status().content

    def fetch_metric_sum(self, name, **labels):
        """Return the sum of the series that have `labels`."""
        text = self.admin_client.get("/metrics").raise_for_status().text
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == f"fuzzyserve_{name}" and labels.items() <= sample.labels.items()
        )

    def open_socket(self, sent=b""):
        """Return a raw socket, for requests that no HTTP client would send."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(sent)
        return connection

    def delete_models(self):
        for model in self.admin_client.get("/admin/models").json()["models"]:
            self.admin_client.delete(f"/admin/models/{model['name']}").raise_for_status()

    def list_child_processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def get_rss_bytes(self):
        return psutil.Process(self.process.pid).memory_info().rss

    def stop(self):
        self.http_client.close()
        self.admin_client.close()
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
