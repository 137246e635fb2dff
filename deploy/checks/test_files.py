"""Validates each deployment file with its standard linter or validator."""

import re
import shutil
import subprocess
from pathlib import Path

from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ServerProcess

DEPLOY_DIRECTORY = Path(__file__).parents[1]
SECRETS = "REDIS_PASSWORD=for-this-check\nFUZZYSERVE_ADMIN_TOKEN=for-this-check\n"


def run_command(*command, expect_success=True, input_text=None):
    """Run `command` in `DEPLOY_DIRECTORY`, check its exit status, and return its output."""
    process = subprocess.run(
        command, input=input_text, cwd=DEPLOY_DIRECTORY, capture_output=True, text=True
    )
    output = process.stdout + process.stderr
    assert (process.returncode == 0) == expect_success, output
    return output


def test_dockerfile_passes_hadolint():
    assert run_command("hadolint", "../Dockerfile") == ""


def test_compose_config_is_valid_only_with_all_secrets(tmp_path):
    env_path = tmp_path / ".env"
    command = ["docker-compose", "--env-file", env_path, "-f", "compose/compose.yaml", "config"]
    for incomplete_secrets in ["", *SECRETS.splitlines()]:
        env_path.write_text(incomplete_secrets)
        assert "set it in .env" in run_command(*command, expect_success=False)
    env_path.write_text(SECRETS)
    assert "--requirepass\n      - for-this-check" in run_command(*command)


def test_kubernetes_manifests_are_valid_only_with_secrets(tmp_path):
    directory = shutil.copytree(
        DEPLOY_DIRECTORY / "kubernetes",
        tmp_path / "copy",
        ignore=shutil.ignore_patterns("secrets.env"),
    )
    assert "secrets.env" in run_command("kubectl", "kustomize", directory, expect_success=False)
    (directory / "secrets.env").write_text(SECRETS)
    manifest_path = tmp_path / "all.yaml"
    run_command("kubectl", "kustomize", directory, "--output", manifest_path)
    assert run_command("kubernetes-validate", "--strict", manifest_path).count("passed for") == 8


def test_prometheus_rules_are_valid_and_reference_exported_metrics(tmp_path):
    run_command("promtool", "check", "config", "compose/prometheus.yml")
    run_command("promtool", "test", "rules", "checks/alerts_test.yml")
    with ServerProcess(tmp_path) as server:
        server.push_model(make_alarm_rule_base())
        server.post_learn([{"features": NORTH_FEATURES, "class": "ok"}])
        server.post_record(1, NORTH_FEATURES)
        server.post_feedback([(1, "ok")])
        rollout = {"version": server.push_model(make_alarm_rule_base(), activate=False)}
        server.admin_client.put(
            "/admin/models/default/rollout", json=rollout | {"shadow": True}
        ).raise_for_status()
        metrics_text = server.http_client.get("/metrics").text
    run_command("promtool", "check", "metrics", input_text=metrics_text)
    rules_text = (DEPLOY_DIRECTORY / "compose/alerts.yml").read_text()
    referenced_names = set(re.findall(r"fuzzyserve_\w+", rules_text))
    exported_names = set(re.findall(r"^\w+", metrics_text, re.MULTILINE))
    assert referenced_names <= exported_names
