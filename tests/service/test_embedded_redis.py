"""A Redis with TLS and a password, and the backup and restore of docs/operating.md."""

import shutil
import subprocess
from contextlib import closing

import pytest

from fuzzyserve.errors import ServiceError
from fuzzyserve.settings import Settings
from fuzzyserve.store.repository import ModelStore
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import RedisProcess, ServerProcess, find_free_port

PASSWORD = "needs/escaping#in@a:url"


@pytest.fixture
def tls_redis(tmp_path):
    """Yield the TLS URL, and the arguments with which `redis-cli` logs in."""
    key = tmp_path / "key.pem"
    certificate = tmp_path / "certificate.pem"
    port = find_free_port()
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    files = ["-keyout", key, "-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    options = ["--tls-port", str(port), "--tls-auth-clients", "no"]
    options += ["--tls-cert-file", certificate, "--tls-key-file", key]
    with RedisProcess(tmp_path / "secured", *options) as redis:
        redis.client.config_set("repl-diskless-sync-delay", 0)
        redis.client.config_set("requirepass", PASSWORD)
        login = ["--tls", "--cacert", certificate, "-p", str(port), "-a", PASSWORD]
        yield f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}", login


def test_invalid_credentials_or_url_are_rejected_without_leaking_password(tls_redis):
    url, _ = tls_redis
    for wrong_url, password, message in (
        (url, "guess", "refused the login"),
        (url.partition("?")[0], PASSWORD, "CERTIFICATE_VERIFY_FAILED"),
        (f"{url}&misspelt=1", PASSWORD, "not valid"),
        (f"redis://:{PASSWORD}@127.0.0.1", None, "not valid"),
    ):
        settings = Settings(redis_url=wrong_url, redis_password=password)
        with (
            pytest.raises(ServiceError, match=message) as error,
            closing(ModelStore(settings)) as store,
        ):
            store.check_redis()
        assert "needs/" not in str(error.value)


def test_tls_backup_restores_versions_learning_and_idempotency_records(tmp_path, tls_redis):
    (url, login) = tls_redis
    example = [{"features": NORTH_FEATURES | {"region": "east"}, "class": "new"}]
    directory = tmp_path / "restored" / "redis"
    directory.mkdir(parents=True)
    with ServerProcess(tmp_path / "first", redis_url=url, redis_password=PASSWORD) as first:
        first.push_model(make_alarm_rule_base("old"))
        first.push_model(make_alarm_rule_base())
        first_response = first.post_learn(example, "key").json()
        listing = first.fetch_model_listing()
        content = first.download_model()
        executable = shutil.which("redis-cli") or "valkey-cli"
        subprocess.run([executable, *login, "--rdb", directory / "dump.rdb"], check=True)
        first.post_learn(example)
    assert PASSWORD not in first.log_path.read_text()

    aof_directory = directory / "appendonlydir"
    aof_directory.mkdir()
    (directory / "dump.rdb").rename(aof_directory / "appendonly.aof.1.base.rdb")
    (aof_directory / "appendonly.aof.manifest").write_text(
        "file appendonly.aof.1.base.rdb seq 1 type b\n"
    )
    with ServerProcess(directory.parent) as second:
        assert (second.fetch_model_listing(), second.download_model()) == (listing, content)
        assert second.post_learn(example, "key").json() == first_response
        second.admin_client.post("/admin/models/default/rollback").raise_for_status()
        assert second.post_classify(NORTH_FEATURES).json()["class"] == "old"
