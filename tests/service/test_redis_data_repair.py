"""Starting the embedded Redis on damaged or newer data."""

import pytest
import redis

from fuzzyserve.errors import ServiceError
from fuzzyserve.server.embedded_redis import run_embedded_redis
from fuzzyserve.store.aof_directory import AofDirectory

VALUES = {b"first": b"a" * 100, b"second": b"b\r\n" + bytes(100), b"third": bytes(100)}
PARTIAL_COMMAND = b"*3\r\n$3\r\nSET\r\n$5\r\nthird\r\n$4\r\nne"


@pytest.fixture
def aof_path(tmp_path):
    with run_embedded_redis(tmp_path) as url, redis.from_url(url) as client:
        for key, value in VALUES.items():
            client.set(key, value)
    return AofDirectory(tmp_path).list_increment_files()[-1]


def read_values(data_dir):
    with run_embedded_redis(data_dir) as url, redis.from_url(url) as client:
        return {key: client.get(key) for key in client.scan_iter()}


@pytest.mark.parametrize(
    "tail",
    [
        bytes(1),
        bytes(100_000),
        PARTIAL_COMMAND,
        PARTIAL_COMMAND + bytes(4),  # Redis would load a wrong value
        PARTIAL_COMMAND + bytes(4096),
        b"*1\r\n$5\r\nMULTI\r\n" + PARTIAL_COMMAND + b"xt\r\n",
        b"*1\r\n$5\r\nMULTI\r\n" + PARTIAL_COMMAND + b"xt\r\n" + bytes(4096),
    ],
    ids=range(7),
)
def test_damaged_tail_is_removed_and_copy_is_kept(tmp_path, aof_path, tail, caplog):
    content = aof_path.read_bytes()
    aof_path.write_bytes(content + tail)
    assert read_values(tmp_path) == VALUES
    [copy_path] = tmp_path.glob("redis/*.damaged-*")
    assert (copy_path.read_bytes(), aof_path.read_bytes()) == (content + tail, content)
    assert str(copy_path) in caplog.text


@pytest.mark.parametrize("tail", [b"", bytes(100)], ids=["intact", "zeros"])
@pytest.mark.parametrize(
    ("original", "replacement"), [(b"$5\r\nfirst\r\n", bytes(11)), (b"$100\r\na", b"$9100\r\n")]
)
def test_damage_before_valid_data_is_reported(tmp_path, aof_path, original, replacement, tail):
    content = aof_path.read_bytes().replace(original, replacement) + tail
    aof_path.write_bytes(content)
    with pytest.raises(ServiceError, match=r"valid data follows.*redis-check-aof --fix"):
        read_values(tmp_path)
    assert aof_path.read_bytes() == content


@pytest.mark.parametrize("signature", [b"REDIS0099", b"VALKEY999"])
def test_data_of_newer_redis_is_reported(tmp_path, aof_path, signature):
    [base_path] = aof_path.parent.glob("*.base.rdb")
    content = signature + base_path.read_bytes()[len(signature) :]
    base_path.write_bytes(content)
    with pytest.raises(ServiceError, match=r"written by a newer Redis.*Install that version"):
        read_values(tmp_path)
    assert base_path.read_bytes() == content
