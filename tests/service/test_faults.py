"""No update is lost or duplicated when processes are killed while writers retry."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import redis

from tests.support.processes import ServerProcess, encode_ndjson, wait_until
from tests.support.streams import assert_learned_exactly, fit_model_bytes, generate_examples

UPDATE_STREAM_KEY = "fuzzyserve:{default}:inbox"
WRITER_COUNT = 4


class RetryingWriters:
    """Each writer sends batches of examples, and retries each until it is accepted."""

    def __init__(self, replicas, client):
        self.replicas, self.client = replicas, client
        self.accepted = []
        self.status_codes = set()
        self.stop_event = threading.Event()
        self._seeds = itertools.count(1)

    def send_until_stopped(self, send):
        while not self.stop_event.is_set():
            seed = next(self._seeds)
            examples = generate_examples(1 + seed % 20, seed)
            wait_until(lambda chunk=examples, key=seed: send(chunk, key), 180)
            self.accepted += examples
            time.sleep(0.005)

    def post_examples(self, examples, key):
        try:
            response = random.choice(self.replicas).post_learn(examples, str(key))
        except httpx.TransportError:
            return False
        assert response.status_code in (200, 503, 507), response.text
        self.status_codes.add(response.status_code)
        return response.is_success

    def add_to_stream(self, examples, key):
        """An explicit entry id makes XADD safe to retry."""
        try:
            return self.client.xadd(UPDATE_STREAM_KEY, {"example": encode_ndjson(examples)}, id=key)
        except redis.RedisError as error:
            return "equal or smaller" in str(error)


def test_all_replicas_equal_offline_fit_after_kills_and_full_redis(tmp_path, redis_server):
    initial_examples = generate_examples(20, seed=0)
    with ExitStack() as stack:

        def start_replica():
            return stack.enter_context(
                ServerProcess(tmp_path, redis_url=redis_server.url, wait=False)
            )

        def kill_worker():
            wait_until(replicas[1].is_ready, 180)
            replicas[0].process.kill()
            replicas[:] = replicas[1], start_replica()

        def kill_redis():
            redis_server.kill()
            redis_server.start()

        def fill_redis():
            writers.status_codes.discard(507)
            redis_server.client.config_set("maxmemory", 1)
            wait_until(lambda: 507 in writers.status_codes, 90)
            redis_server.client.config_set("maxmemory", 0)

        def wait_for_progress():
            target_count = len(writers.accepted) + random.randrange(100, 400)
            wait_until(
                lambda: (
                    len(writers.accepted) > target_count or any(future.done() for future in futures)
                ),
                90,
            )

        replicas = [start_replica(), start_replica()]
        wait_until(lambda: all(replica.is_ready() for replica in replicas), 300)
        replicas[0].push_model(fit_model_bytes(initial_examples))
        writers = RetryingWriters(replicas, stack.enter_context(redis.from_url(redis_server.url)))
        executor = stack.enter_context(ThreadPoolExecutor(WRITER_COUNT + 1))
        stack.callback(writers.stop_event.set)
        futures = [
            executor.submit(writers.send_until_stopped, send)
            for send in [writers.post_examples] * WRITER_COUNT + [writers.add_to_stream]
        ]
        faults = [kill_worker] * 2 + [kill_redis] * 4 + [fill_redis] * 2
        for fault in random.sample(faults, len(faults)):
            wait_for_progress()
            fault()
        wait_for_progress()
        writers.stop_event.set()
        for future in futures:
            future.result()

        wait_until(lambda: redis_server.client.xlen(UPDATE_STREAM_KEY) == 0)
        wait_until(lambda: all(replica.is_ready() for replica in replicas), 180)
        listing = replicas[0].fetch_model_listing()
        assert (listing["learned"], len(listing["versions"])) == (len(writers.accepted), 1)
        for replica in replicas:
            prediction = replica.post_classify(
                initial_examples[0]["features"], min_revision=listing["revision"]
            )
            assert prediction.json()["revision"] == listing["revision"]
        stored_content = replicas[0].download_model()
        redis_server.kill()
        assert [replica.download_model(from_memory=True) for replica in replicas] == [
            stored_content
        ] * 2
        assert_learned_exactly(stored_content, initial_examples + writers.accepted)
    assert not any("Traceback" in log.read_text() for log in tmp_path.glob("*.log"))
