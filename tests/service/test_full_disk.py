"""A full data disk gives 507, loses nothing, and needs no restart once space is freed."""

import json
import os
import resource
import subprocess
from contextlib import suppress

import psutil
import pytest
import redis

from fuzzyserve.store.aof_directory import AofDirectory
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import FUZZYSERVE_COMMAND, ServerProcess, build_environment, wait_until

EXAMPLES = [{"features": NORTH_FEATURES, "class": "alert"}]


@pytest.fixture
def disk(tmp_path):
    """A file system of 16 MiB."""
    path = tmp_path / "disk"
    path.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", path]
    if os.geteuid() != 0 or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs requires root and CAP_SYS_ADMIN")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def fill_disk(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while file.write(bytes(1 << 16)):
            pass


def assert_disk_error(response, directory):
    assert response.status_code == 507, response.text
    assert str(directory) in response.json()["error"]
    assert "the disk mounted at" in response.json()["error"]


def wait_for_commit(server):
    return wait_until(lambda: server.post_learn(EXAMPLES).json().get("revision"))


def test_disk_filled_by_other_program(tmp_path, disk):
    data_dir = disk / "data"
    with ServerProcess(tmp_path, data_dir=data_dir, workers=2) as server:
        for name in ("default", "unused"):
            server.push_model(make_alarm_rule_base(), name)
        assert wait_for_commit(server) == 1
        wait_until(lambda: server.fetch_metric_sum("workers") == 2)
        fill_disk(disk)
        admin_client = server.admin_client
        assert_disk_error(server.post_learn(EXAMPLES), data_dir)
        assert_disk_error(admin_client.put("/admin/models/new", json=make_alarm_rule_base()), disk)
        assert_disk_error(admin_client.post("/admin/models/default/checkpoint"), data_dir)
        assert server.post_classify(NORTH_FEATURES).json()["class"] == "alert"
        batch = server.http_client.post(
            "/classify/batch", content="load,region\n" + "9,north\n" * 999
        )
        assert json.loads(batch.text.splitlines()[-1])["summary"]["rows"] == 999
        wait_until(lambda: server.fetch_metric_sum("answers_total") == 1000)
        assert admin_client.delete("/admin/models/unused").status_code == 200
    assert "Redis exited" not in server.log_path.read_text()

    fill_disk(disk)
    with ServerProcess(tmp_path, data_dir=data_dir) as server:
        assert not server.fetch_model_listing("unused")
        assert server.post_classify(NORTH_FEATURES).json()["revision"] == 1
        assert_disk_error(server.post_learn(EXAMPLES), data_dir)
        (disk / "filler").unlink()
        assert wait_for_commit(server) == 2
        assert server.push_model(make_alarm_rule_base()) == 2


def test_deleting_data_frees_disk_that_redis_filled(tmp_path, disk):
    with ServerProcess(tmp_path, data_dir=disk) as server:
        server.push_model(make_alarm_rule_base())
        response = server.admin_client.put("/admin/models/large", content=bytes(17 << 20))
        assert_disk_error(response, disk)
        with redis.Redis(unix_socket_path=str(disk / "redis/redis.sock")) as client:
            client.config_set("auto-aof-rewrite-percentage", 0)
            while (response := server.post_learn(EXAMPLES)).is_success:
                revision = response.json()["revision"]
                with suppress(redis.OutOfMemoryError):
                    client.rpush("large", os.urandom(1 << 18))
            assert_disk_error(response, disk)
            wait_until(lambda: client.info()["aof_last_bgrewrite_status"] == "err")
            wait_until(lambda: server.admin_client.get("/admin/models").is_success)
            client.delete("large")
        assert wait_for_commit(server) == revision + 1
        chunks = (bytes(1 << 20) for _ in range(17))  # without a Content-Length
        assert_disk_error(server.admin_client.put("/admin/models/large", content=chunks), disk)


def test_first_start_on_full_disk_reports_cause(disk):
    fill_disk(disk)
    env = build_environment(data_dir=disk, port=0)
    process = subprocess.run(
        [*FUZZYSERVE_COMMAND, "serve"], env=env, capture_output=True, text=True
    )
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith("error: cannot write Redis's data")
    assert f"the disk mounted at {disk} has 0.0 of 16.0 MiB free" in process.stderr


def test_failed_append_gives_507_and_redis_stays_up(tmp_path):
    def set_file_size_limit(limit):
        for process in (psutil.Process(server.process.pid), *server.list_child_processes()):
            process.rlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

    with ServerProcess(tmp_path) as server:
        server.push_model(make_alarm_rule_base())
        with redis.Redis(unix_socket_path=str(tmp_path / "redis/redis.sock")) as client:
            client.set("padding", bytes(1 << 20))  # the limit must not apply to the server's log
        assert wait_for_commit(server) == 1
        set_file_size_limit(AofDirectory(tmp_path).list_increment_files()[-1].stat().st_size)
        assert_disk_error(server.admin_client.delete("/admin/models/default"), tmp_path)
        assert_disk_error(server.post_learn(EXAMPLES), tmp_path)
        assert wait_until(server.fetch_model_listing)["learned"] == 1
        assert_disk_error(server.admin_client.delete("/admin/models/default"), tmp_path)
        assert server.post_classify(NORTH_FEATURES).json()["class"] == "alert"
        set_file_size_limit(resource.RLIM_INFINITY)
        assert wait_for_commit(server) == 2
    assert server.log_path.read_text().count("Redis exited") <= 1
