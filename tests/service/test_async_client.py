import asyncio
import inspect
import threading
import tracemalloc
from itertools import repeat

import pytest

from fuzzyserve import AsyncClient, Client, ClientError, NoAnswerError
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.fault_proxy import FaultProxy, drop_response
from tests.support.processes import ADMIN_TOKEN, encode_ndjson

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client(server):
    async with AsyncClient(server.url, token=ADMIN_TOKEN) as client:
        await client.push(make_alarm_rule_base())
        yield client


def test_clients_have_same_methods_and_parameters():
    def get_parameters(client_type):
        return {
            name: list(inspect.signature(method).parameters.values())
            for name, method in inspect.getmembers(client_type, inspect.isfunction)
            if name == "__init__" or not name.startswith("_")
        }

    assert get_parameters(Client) == get_parameters(AsyncClient)


async def test_results_equal_those_of_blocking_client_in_running_loop(server, client, tmp_path):
    await client.edit_rules({"if": {"load": "medium"}, "then": "alert"})
    await client.pull(tmp_path / "model.fuzzy")
    assert await client.push(tmp_path / "model.fuzzy", "copy") == {"version": 1}
    (tmp_path / "rows").write_bytes(encode_ndjson([{"features": NORTH_FEATURES}] * 300))
    with Client(server.url, token=ADMIN_TOKEN) as blocking_client:
        assert await client.classify(NORTH_FEATURES) == blocking_client.classify(NORTH_FEATURES)
        assert [rule async for rule in client.rules()] == list(blocking_client.rules())
        expected = list(blocking_client.classify_batch(tmp_path / "rows"))
    assert [line async for line in await client.classify_batch(tmp_path / "rows")] == expected
    assert list(await client.classify_batch([NORTH_FEATURES] * 300, model="copy")) == expected
    with pytest.raises(ClientError) as caught:
        await client.classify({"load": 9})
    assert (caught.value.status, caught.value.field) == (422, "region")


async def test_concurrent_calls_share_bounded_connections(server, client):
    with FaultProxy(server) as proxy:
        async with AsyncClient(proxy.url) as proxied_client:
            calls = (proxied_client.classify(NORTH_FEATURES, id=index) for index in range(200))
            predictions = await asyncio.gather(*calls)
    assert [prediction["id"] for prediction in predictions] == list(range(200))
    assert 1 < proxy.accepted_count < 100


async def test_only_idempotent_calls_are_retried(server, client):
    with FaultProxy(server, drop_response) as proxy:
        async with AsyncClient(proxy.url, token=ADMIN_TOKEN) as proxied_client:
            assert (await proxied_client.learn([NORTH_FEATURES], ["ok"]))["revision"] == 1
            proxy.pending_faults.append(drop_response)
            with pytest.raises(NoAnswerError):
                await proxied_client.checkpoint()
    assert server.fetch_model_listing()["learned"] == 1


async def test_blocked_batch_source_does_not_block_loop_and_can_be_cancelled(client):
    is_blocked, is_released = threading.Event(), threading.Event()

    def generate_rows():
        yield NORTH_FEATURES
        is_blocked.set()
        is_released.wait(30)

    task = asyncio.create_task(client.classify_batch(generate_rows()))
    await asyncio.to_thread(is_blocked.wait, 30)
    assert await client.is_ready()
    assert task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    is_released.set()
    assert (await client.classify(NORTH_FEATURES))["class"] == "alert"


async def test_large_batch_has_no_deadlock_and_bounded_memory(client):
    row_count, padding = 6000, "x" * 5000  # 30 MB each way, far more than the socket buffers
    tracemalloc.start()
    try:
        batch = await client.classify_batch(
            repeat(NORTH_FEATURES, row_count), ids=repeat(padding, row_count)
        )
        assert tracemalloc.get_traced_memory()[1] < 12 << 20
    finally:
        tracemalloc.stop()
    assert batch.summary["rows"] == row_count
    with pytest.raises(ClientError, match="404"):
        await client.classify_batch(
            repeat(NORTH_FEATURES, row_count), ids=repeat(padding, row_count), model="absent"
        )
