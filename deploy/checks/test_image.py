"""Executes the Dockerfile without a container engine, in a directory that emulates `/`.

The host's Python and Redis replace the base image and its `apt-get` step.
"""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from fuzzyserve.server.redis_process import find_redis_executable
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ADMIN_TOKEN, ServerProcess, find_free_port

REPOSITORY_ROOT = Path(__file__).parents[2]
OTHER_ARCHITECTURE_STAGE = "base-arm64" if platform.machine() == "x86_64" else "base-amd64"

# Runs in a new mount namespace, and remounts everything except the volume ($0) as read-only.
READ_ONLY_SCRIPT = """
mount --bind "$0" "$0"
findmnt -rn -o TARGET | grep -vx -e "$0" -e '/proc.*' -e '/sys.*' -e '/dev' -e '/dev/pts' |
  while read -r target; do mount -o remount,bind,ro "$target" || true; done
cd / && exec "$@"
"""


class EmulatedImage:
    def __init__(self, root):
        self.working_directory = root
        self.instructions = {}  # the latest argument of each instruction
        self.env = {"PATH": f"{root}/bin:/usr/sbin:{os.defpath}"}
        (root / "bin").mkdir()
        (root / "bin/python").symlink_to(Path(sys.executable).resolve())
        (root / "bin/redis-server").symlink_to(Path(find_redis_executable()).resolve())
        dockerfile = (REPOSITORY_ROOT / "Dockerfile").read_text().replace("\\\n", "")
        dockerfile = re.sub(r"(?<=[ =])/(?=opt/|data\b|source\b)", f"{root}/", dockerfile)
        for instruction, argument in re.findall(r"^([A-Z]+) (.*)", dockerfile, re.MULTILINE):
            self.instructions[instruction] = argument
            if not self.instructions.get("FROM", "").endswith(OTHER_ARCHITECTURE_STAGE):
                self._execute_instruction(instruction, argument)

    def _execute_instruction(self, instruction, argument):
        if instruction == "ENV":
            assignments = shlex.split(argument.replace("$PATH", self.env["PATH"]))
            self.env |= dict(assignment.split("=", 1) for assignment in assignments)
        elif instruction == "WORKDIR":
            self.working_directory = Path(argument)
            self.working_directory.mkdir()
        elif instruction == "COPY" and not argument.startswith("--from"):
            *sources, destination = argument.split()
            destination_path = self.working_directory / destination
            for source in sources:
                source_path = REPOSITORY_ROOT / source
                if source_path.is_dir():
                    ignore_caches = shutil.ignore_patterns("__pycache__")
                    shutil.copytree(source_path, destination_path, ignore=ignore_caches)
                else:
                    shutil.copy(source_path, destination_path)
        elif instruction == "RUN" and not argument.startswith("apt-get"):
            env = os.environ | self.env | {"PYTHONPATH": ""}
            subprocess.run(["sh", "-c", argument], cwd=self.working_directory, env=env, check=True)

    def build_command(self, arguments, **env_overrides):
        """Wrap `arguments` to run as the image's user, on a read-only file system."""
        user, group = self.instructions["USER"].split(":")
        assignments = (f"{name}={value}" for name, value in (self.env | env_overrides).items())
        return [
            *("unshare", "--mount", "sh", "-ec", READ_ONLY_SCRIPT, self.instructions["VOLUME"]),
            *("setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"),
            *("env", "-i", *assignments, *arguments),
        ]


@pytest.mark.skipif(os.geteuid() != 0, reason="remounting and switching users require root")
def test_image_serves_as_non_root_on_read_only_filesystem_without_compiling(tmp_path):
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        image = EmulatedImage(Path(directory))
        shutil.rmtree(image.working_directory)
        subprocess.run(["du", "-shc", *Path(directory, "opt/fuzzyserve").iterdir()], check=True)
        probe = subprocess.run(image.build_command(["touch", "/tmp/probe"]), capture_output=True)
        assert b"Read-only" in probe.stderr

        port = find_free_port()
        env = {"FUZZYSERVE_HOST": "127.0.0.1", "FUZZYSERVE_PORT": port}
        health_arguments = json.loads(image.instructions["HEALTHCHECK"].partition("CMD")[2])
        health_command = image.build_command(health_arguments, **env)
        assert subprocess.run(health_command, capture_output=True).returncode == 1

        env |= {
            "FUZZYSERVE_ADMIN_TOKEN": ADMIN_TOKEN,
            "NUMBA_DEBUG_CACHE": 1,
            "PYTHONUNBUFFERED": 1,
        }
        command = image.build_command(json.loads(image.instructions["ENTRYPOINT"]), **env)
        with ServerProcess(tmp_path, "--workers", "2", command=command, port=port) as server:
            assert psutil.Process(server.process.pid).uids().effective != 0
            server.push_model(make_alarm_rule_base())
            example = {"features": NORTH_FEATURES, "class": "alert"}
            assert server.post_learn([example]).json()["revision"] == 1
            assert server.post_classify(NORTH_FEATURES).json()["class"] == "alert"
            response = server.http_client.post("/classify/batch", content="load,region\n9,north\n")
            assert '"errors":0' in response.text
            assert subprocess.run(health_command).returncode == 0
        assert "[cache] data loaded" in server.log_path.read_text()
        assert "[cache] data saved" not in server.log_path.read_text()

        # As `docker exec` runs a command: with the image's environment, but not its entry point.
        rules_path = Path(directory, "alarm.json")
        rules_path.write_text(json.dumps(make_alarm_rule_base()))
        command = image.build_command(["fuzzyserve", "rules", rules_path], NUMBA_DEBUG_CACHE=1)
        process = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "[cache] data loaded" in process.stdout
        assert process.stderr == ""
