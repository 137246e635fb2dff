import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.datasets import make_alarm_rule_base
from tests.support.processes import ADMIN_TOKEN

CONFIGURATION = Path(__file__).parents[1] / "schemathesis.toml"


def test_responses_conform_to_openapi_schema(server, tmp_path):
    server.push_model(make_alarm_rule_base())
    command = [Path(sys.executable).with_name("schemathesis"), "--config-file", CONFIGURATION]
    command += [
        "run",
        f"{server.url}/openapi.json",
        "--header",
        f"Authorization: Bearer {ADMIN_TOKEN}",
    ]
    env = os.environ | {"SCHEMATHESIS_HOOKS": str(CONFIGURATION.with_name("schemathesis_hooks.py"))}
    process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_docs_page_loads_no_external_resources(server):
    links = re.findall(r'(?:src|href)="([^"]+)"', server.http_client.get("/docs").text)
    assert len(links) == 3
    assert all(link.startswith("/docs/") for link in links)
    assert all(server.http_client.get(link).is_success for link in links)
