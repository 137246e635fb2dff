"""The Locust users of the `rollouts` scenario."""

import random
from collections import Counter
from pathlib import Path

import gevent  # type: ignore[import-untyped]
from locust import between, constant, events, task
from msgspec import json

from loadtest.base_user import (
    CLASSES,
    CONFIG,
    EXAMPLES,
    BaseAdminUser,
    BaseUser,
    print_verified_counts,
)
from loadtest.checks import JsonObject, check_condition, check_single_response

_verified_counts = Counter(dict.fromkeys(("routes", "promotions"), 0))


class CanaryUser(BaseUser):
    """Checks that an id keeps its version while the rollout is unchanged."""

    weight = 6
    # Both are shared by all users. The number is odd while a change is in flight.
    change_number = 0
    versions_by_id: dict[int, int] = {}

    @task
    def classify_example(self) -> None:
        example = random.choice(EXAMPLES[:50])
        change_number = self.change_number
        with self.send_checked_request("POST /classify", json.encode(example)) as lines:
            if lines is None:
                return
            check_single_response(lines[0], example, CLASSES)
            if change_number == self.change_number and change_number % 2 == 0:
                version = lines[0]["version"]
                _verified_counts["routes"] += example["id"] in self.versions_by_id
                first_version = self.versions_by_id.setdefault(example["id"], version)
                check_condition(version == first_version, "one id got two versions")


class CountingLearnUser(BaseUser):
    weight = 2
    wait_time = between(0, 0.02)
    sent_count = acknowledged_count = 0  # shared by all users

    @task
    def learn_example(self) -> None:
        example = random.choice(EXAMPLES)
        body = json.encode(example | {"class": CLASSES[example["id"] % len(CLASSES)]})
        CountingLearnUser.sent_count += 1
        with self.send_checked_request("POST /learn", body) as lines:
            CountingLearnUser.acknowledged_count += lines is not None


class RolloutUser(BaseAdminUser):
    """Takes a new version through a shadow and a canary to its promotion."""

    wait_time = constant(0)

    def apply_change(self) -> None:
        content = Path(CONFIG.model_path or "").read_bytes()
        with self.send_checked_request(
            "PUT /admin/models/{name}", content, "activate=false"
        ) as lines:
            if lines is None:
                return
            candidate = {"version": lines[0]["version"]}
        self._change_routing("PUT /admin/models/{name}/rollout", candidate | {"shadow": True})
        earlier_count = CountingLearnUser.sent_count
        gevent.sleep(CONFIG.swap_seconds / 2)
        self._change_routing("PUT /admin/models/{name}/rollout", candidate | {"fraction": 0.5})
        gevent.sleep(CONFIG.swap_seconds / 2)
        with self.send_checked_request("GET /admin/models/{name}/rollout") as lines:
            if lines is not None:
                check_condition(not lines[0]["candidate"]["errors"], "the candidate has errors")
        with self.send_checked_request("GET /admin/models/{name}/drift") as lines:
            if lines is not None:
                check_condition(bool(lines[0]["features"]), "the drift report has no features")
        self._change_routing("POST /admin/models/{name}/activate", candidate)
        self._check_learned_count(CountingLearnUser.acknowledged_count - earlier_count)

    def _change_routing(self, route: str, body: JsonObject) -> None:
        CanaryUser.change_number += 1
        with self.send_checked_request(route, json.encode(body)):
            CanaryUser.versions_by_id.clear()
        CanaryUser.change_number += 1

    def _check_learned_count(self, min_count: int) -> None:
        with self.send_checked_request("GET /admin/models") as lines:
            if lines is not None:
                (model,) = (item for item in lines[0]["models"] if item["name"] == CONFIG.model)
                check_condition(model["learned"] >= min_count, "the promotion lost examples")
                _verified_counts["promotions"] += 1


@events.quitting.add_listener  # type: ignore[untyped-decorator]
def report_verified_counts(**_: object) -> None:
    print_verified_counts(_verified_counts)
