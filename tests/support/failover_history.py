"""Runs clients through failovers, records what was acknowledged, and checks that history."""

import itertools
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import httpx

from tests.support.background import suspend_process
from tests.support.datasets import NORTH_FEATURES, make_alarm_rule_base
from tests.support.processes import ServerProcess, encode_ndjson, wait_until
from tests.support.streams import assert_learned_exactly, fit_model_bytes, generate_examples

FAULTS = ("kill", "hang", "force")

_INITIAL_EXAMPLES = generate_examples(20, seed=0)
_RETRY_STATUS_CODES = (503, 504)


@contextmanager
def run_server_pair(directory, topology):
    """Yield two servers that prune no version, so that each one can be checked."""
    settings = {"redis_url": topology.url, "keep_versions": 1000, "wait": False}
    with (
        ServerProcess(directory, **settings) as first,
        ServerProcess(directory, **settings) as second,
    ):
        wait_until(lambda: first.is_ready() and second.is_ready(), 400)
        yield first, second


class FailoverHistory:
    """`servers[0]` is never paused, so it measures when writes resume."""

    def __init__(self, topology, servers, seed):
        self._topology = topology
        self._servers = servers
        self._rng = random.Random(seed)
        self._stop_event = threading.Event()
        self._seeds = itertools.count(1)
        self.counts = Counter()
        self._model_file = fit_model_bytes(_INITIAL_EXAMPLES)
        self._learning_models = self._create_models("learning")
        self._probe_models = self._create_models("probe")
        self._rollout_model = "rollout"  # version 2 is its shadow
        for activate in (True, False):
            servers[0].push_model(self._model_file, self._rollout_model, activate=activate)
        rollout_path = f"/admin/models/{self._rollout_model}/rollout"
        self._send_until_acknowledged("PUT", rollout_path, json={"version": 2, "shadow": True})
        self._updates = []  # (model, key, examples, response)
        self._decisions = []  # (model, id, example, response)
        self._policy_model = "policy"
        self._policy_revision = 0
        servers[0].push_model(make_alarm_rule_base(), self._policy_model)
        self._uploads = defaultdict(set)  # the acknowledged versions of each learning model
        self._live_models = []  # each predicts its own name
        self._deleted_models = []
        self.resume_seconds = defaultdict(list)  # by fault

    def _create_models(self, prefix):
        """Upload one model to each shard, and return their names by shard."""
        names = {}
        for name in (f"{prefix}-{index}" for index in range(50)):
            names.setdefault(self._topology.get_shard(name), name)
        for name in names.values():
            self._servers[0].push_model(self._model_file, name)
        return names

    def _send_until_acknowledged(self, method, path, server=None, **options):
        """Retry on any server, as a client must after an ambiguous failure."""

        def try_request():
            client = (server or random.choice(self._servers)).admin_client
            with suppress(httpx.TransportError):
                response = client.request(method, path, **options)
                if response.status_code not in _RETRY_STATUS_CODES:
                    return response
            self.counts["retries"] += 1
            return None

        return wait_until(try_request, 120)

    def _send_update(self, name, key, examples, server=None):
        options = {"content": encode_ndjson(examples), "headers": {"idempotency-key": key}}
        response = self._send_until_acknowledged("POST", f"/learn?model={name}", server, **options)
        assert response.is_success, response.text
        return response.json()

    def _learn_examples(self, name, server=None):
        seed = next(self._seeds)
        examples = generate_examples(1 + seed % 5, seed)
        response = self._send_update(name, str(seed), examples, server)
        self._updates.append((name, str(seed), examples, response))
        self.counts["updates"] += 1

    def _record_and_label(self, name):
        seed = next(self._seeds)
        (example,) = generate_examples(1, seed)
        body = {"id": seed, "features": example["features"]}
        response = self._send_until_acknowledged(
            "POST", f"/classify?model={name}&record=true", json=body
        )
        assert response.is_success, response.text
        label = {"id": seed, "class": example["class"]}
        counts = self._send_until_acknowledged("POST", f"/feedback?model={name}", json=label).json()
        assert (counts["learned"] + counts["duplicates"], counts["unknown"]) == (1, 0)
        self._decisions.append((name, seed, example, response.json()))
        self.counts["labeled records"] += 1

    def _change_policy(self):
        """Its revision must never fall, as it would if a failover undid an acknowledged one."""
        path = f"/admin/models/{self._policy_model}/policy"
        rule = {"name": "any", "if": {"load": {"gte": 0}}, "then": str(next(self._seeds))}
        response = self._send_until_acknowledged("PUT", path, json={"rules": [rule]})
        assert response.json()["revision"] > self._policy_revision, response.text
        self._policy_revision = response.json()["revision"]
        assert self._send_until_acknowledged("GET", path).json()["rules"] == [rule]
        self.counts["policies"] += 1

    def _upload_model(self, name, **body):
        response = self._send_until_acknowledged("PUT", f"/admin/models/{name}", **body)
        assert response.is_success, response.text
        self.counts["uploads"] += 1
        return response.json()["version"]

    def _replace_learning_model(self, name):
        self._uploads[name].add(self._upload_model(name, content=self._model_file))

    def _create_and_delete_models(self):
        """Each model is checked just before its deletion, several uploads after its own."""
        name = f"temporary-{next(self._seeds)}"
        self._upload_model(name, json=make_alarm_rule_base(name))
        self._live_models.append(name)
        if len(self._live_models) > 8:
            oldest_name = self._live_models[0]
            self._check_live_model(oldest_name)
            response = self._send_until_acknowledged("DELETE", f"/admin/models/{oldest_name}")
            assert response.status_code in (200, 204, 404), response.text  # 404 for a retry
            self._deleted_models.append(self._live_models.pop(0))
            self.counts["deletes"] += 1

    def _check_live_model(self, name):
        def predict_class():
            return self._servers[0].post_classify(NORTH_FEATURES, model=name).json().get("class")

        assert wait_until(predict_class, 10) == name

    def _classify_example(self, server):
        for name in self._learning_models.values():
            response = server.post_classify(_INITIAL_EXAMPLES[0]["features"], model=name)
            assert response.is_success, response.text
            self.counts["classifications"] += 1

    def _repeat_job(self, job, interval_seconds):
        while not self._stop_event.wait(interval_seconds):
            job()

    @contextmanager
    def run_clients(self):
        jobs = [(self._create_and_delete_models, 0.1), (self._change_policy, 0.3)]
        jobs += [
            (partial(self._record_and_label, name), 0.1) for name in self._learning_models.values()
        ]
        jobs += [(partial(self._classify_example, server), 0.03) for server in self._servers]
        jobs += [
            (partial(self._learn_examples, name), 0.05)
            for name in [*self._learning_models.values()] * 2 + [self._rollout_model]
        ]
        with ThreadPoolExecutor(len(jobs) + 1) as self._executor:
            self._futures = [self._executor.submit(self._repeat_job, *job) for job in jobs]
            try:
                yield
            finally:
                self._stop_event.set()
            for future in self._futures:
                future.result()

    def wait_for_progress(self):
        target_count = self.counts["updates"] + 10
        wait_until(lambda: self.counts["updates"] > target_count or self._raise_client_error())

    def _raise_client_error(self):
        for future in self._futures:
            if future.done():
                future.result()

    def run_failover(self, fault):
        """Freeze replication, possibly pause a worker, apply `fault`, and repair everything."""
        topology, rng = self._topology, self._rng
        shard = rng.choice(topology.shards)
        self.wait_for_progress()
        self._wait_until_healthy(shard)
        old_primary = shard.primary
        if rng.random() < 0.8:
            old_primary.proxy.freeze_replication(rng.choice([1, None, None]))
        self._futures.append(
            self._executor.submit(self._replace_learning_model, self._learning_models[shard])
        )
        time.sleep(rng.uniform(0, 0.5))
        is_paused = rng.random() < 0.5
        with suspend_process(self._servers[1]) if is_paused else nullcontext():
            time.sleep(rng.uniform(0, 0.2))
            if fault == "force":
                topology.force_failover(shard)
            elif fault == "hang":
                old_primary.set_suspended(True)
            else:
                old_primary.kill()
            shard.wait_for_promotion()
            start_time = time.monotonic()
            self._learn_examples(self._probe_models[shard], self._servers[0])
            self.resume_seconds[fault].append(time.monotonic() - start_time)
            if not is_paused:  # an upload also waits for every worker
                self._replace_learning_model(self._probe_models[shard])
                self.resume_seconds[f"{fault} and upload"].append(time.monotonic() - start_time)
        if fault == "hang":
            old_primary.set_suspended(False)
        elif fault == "kill":
            old_primary.start()
        old_primary.proxy.resume_replication()
        self._wait_until_healthy(shard)
        self.counts["failovers"] += 1
        self._check_deleted_models()

    def _wait_until_healthy(self, shard):
        wait_until(lambda: self._topology.rejoin_nodes(shard) or self._topology.is_healthy(), 60)

    def _fetch_listing(self):
        models = self._send_until_acknowledged("GET", "/admin/models").json()["models"]
        return {model["name"]: model for model in models}

    def _check_deleted_models(self):
        deleted_names = set(self._deleted_models)
        assert not deleted_names & self._fetch_listing().keys()

    def check_history(self):
        """Assert that every acknowledged write, and no other, has taken effect exactly once."""
        path = f"/admin/models/{self._rollout_model}/activate"
        self._send_until_acknowledged("POST", path, json={"version": 2}).raise_for_status()
        listing = self._fetch_listing()
        names = [*self._learning_models.values(), *self._probe_models.values(), self._rollout_model]
        assert listing.keys() == {*names, *self._live_models, self._policy_model}
        for name in self._live_models:
            self._check_live_model(name)
        examples_by_version = defaultdict(list)
        for name, _, examples, response in self._updates:
            examples_by_version[name, response["version"]] += examples
        examples_by_version[self._rollout_model, 2] = examples_by_version[self._rollout_model, 1]
        for name, identifier, example, response in self._decisions:
            path = f"/decisions/{identifier}?model={name}"
            decision = self._send_until_acknowledged("GET", path).json()
            assert (decision["features"], decision["response"]) == (example["features"], response)
            examples_by_version[name, decision["feedback"]["version"]].append(example)
        for name in names:
            versions = {version["version"] for version in listing[name]["versions"]}
            learned_versions = {number for model, number in examples_by_version if model == name}
            assert versions >= self._uploads[name] | learned_versions
            assert listing[name]["version"] >= max(self._uploads[name], default=1)
            for version in versions:
                content = self._servers[0].download_model(name, version=version)
                expected = _INITIAL_EXAMPLES + examples_by_version[name, version]
                assert_learned_exactly(content, expected)
            for server in self._servers:
                expected = (listing[name]["version"], listing[name]["revision"])
                wait_until(partial(_serves_revision, server, name, expected), 10)
        for name, key, examples, response in self._updates[:: 1 + len(self._updates) // 300]:
            assert self._send_update(name, key, examples) == response
        for server in self._servers:
            log = server.log_path.read_text()
            assert "Traceback" not in log
            assert "Redis has lost" not in log  # which would hide a loss


def _serves_revision(server, name, expected):
    prediction = server.post_classify(_INITIAL_EXAMPLES[0]["features"], model=name).json()
    return (prediction["version"], prediction["revision"]) == expected or "original" in prediction
