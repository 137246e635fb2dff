"""Runs real nginx with Compose's nginx.conf. Only addresses and paths are replaced."""

import getpass
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.support.processes import find_free_port, wait_until

_CONFIG_PATH = Path(__file__).parents[2] / "deploy/compose/nginx.conf"


@contextmanager
def run_proxy(replicas, directory, *extra_replacements):
    """Run nginx with text replacements in its configuration, and yield an HTTP client for it."""
    assert shutil.which("nginx"), "this test needs nginx on PATH"
    port = find_free_port()
    replacements = [
        ("/tmp/", f"{directory}/"),
        ("listen 8080", f"listen 127.0.0.1:{port}"),
        ("resolver 127.0.0.11", f"resolver 127.0.0.1:{port}"),  # unused: no host names remain
        *extra_replacements,
    ]
    for number, replica in enumerate(replicas, 1):
        replacements.append((f"replica-{number}:8000", f"127.0.0.1:{replica.port}"))
    config = _CONFIG_PATH.read_text()
    for old, new in replacements:
        assert old in config
        config = config.replace(old, new)
    config_path = directory / "nginx.conf"
    config_path.write_text(config)

    directives = f"daemon off; user {getpass.getuser()};"
    command = ["nginx", "-e", "stderr", "-c", config_path, "-g", directives]
    options = {"base_url": f"http://127.0.0.1:{port}", "timeout": 120, "trust_env": False}
    with subprocess.Popen(command) as nginx, httpx.Client(**options) as client:

        def is_reachable():
            assert nginx.poll() is None
            with suppress(httpx.TransportError):
                client.get("/healthz")
                return True
            return False

        try:
            wait_until(is_reachable)
            yield client
        finally:
            nginx.terminate()
