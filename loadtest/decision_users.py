"""The Locust users of the `decisions` scenario."""

import random
import sys
import uuid
from collections import Counter, deque
from functools import lru_cache
from pathlib import Path

import gevent  # type: ignore[import-untyped]
from locust import between, constant, events, task
from locust.env import Environment
from msgspec import json

from fuzzyserve import Client
from loadtest.base_user import (
    CLASSES,
    CONFIG,
    BaseAdminUser,
    BaseUser,
    encode_lines,
    print_verified_counts,
)
from loadtest.checks import JsonObject, check_batch_response, check_condition, check_single_response
from loadtest.policies import (
    check_counterfactual_changes,
    check_decision,
    generate_policy,
    generate_policy_features,
    verify_counterfactual,
)

_RECORDED_BATCH_SIZE = 10
_FEEDBACK_BATCH_SIZE = 500

_verified_counts = Counter(dict.fromkeys(("decisions", "counterfactuals", "records", "labels"), 0))
_unlabeled_ids: deque[str] = deque(maxlen=10 * _FEEDBACK_BATCH_SIZE)


@lru_cache
def get_policy(revision: int) -> JsonObject:
    return generate_policy(CONFIG.metadata, revision)


def generate_example() -> JsonObject:
    # The slash tests that ids are percent-encoded in paths.
    return {"id": f"load/{uuid.uuid4()}", "features": generate_policy_features(CONFIG.metadata)}


class BaseDecisionUser(BaseUser):
    abstract = True
    acknowledged_policy_revision = 1  # shared by all users

    def classify_example(self, example: JsonObject, query: str = "") -> JsonObject | None:
        """Return the response, or `None` if the request or a check failed."""
        min_revision = self.acknowledged_policy_revision
        with self.send_checked_request("POST /classify", json.encode(example), query) as lines:
            if lines is not None:
                prediction = lines[0]
                check_single_response(prediction, example, CLASSES)
                _check_policy(prediction["policy_revision"], min_revision, example, prediction)
                return prediction
        return None

    def classify_examples(self, examples: list[JsonObject], query: str = "") -> list[JsonObject]:
        """Return the response lines, or none if the request or a check failed."""
        min_revision = self.acknowledged_policy_revision
        body = encode_lines(examples)
        with self.send_checked_request("POST /classify/batch", body, query) as lines:
            if lines is not None:
                check_batch_response(lines, examples, CLASSES)
                *predictions, trailer = lines
                for example, prediction in zip(examples, predictions, strict=True):
                    # A recorded line has its own revision.
                    revision = (trailer["summary"] | prediction)["policy_revision"]
                    _check_policy(revision, min_revision, example, prediction)
                return predictions
        return []


def _check_policy(
    revision: int, min_revision: int, example: JsonObject, prediction: JsonObject
) -> None:
    check_condition(revision >= min_revision, "the policy is older than an acknowledged one")
    check_decision(get_policy(revision), example["features"], prediction)
    _verified_counts["decisions"] += 1


class DecisionUser(BaseDecisionUser):
    weight = 2

    @task(10)
    def classify_single(self) -> None:
        self.classify_example(generate_example())

    @task
    def classify_batch(self) -> None:
        self.classify_examples([generate_example() for _ in range(CONFIG.batch_rows)])

    @task(10 if CONFIG.has_counterfactuals else 0)
    def apply_counterfactual(self) -> None:
        example = generate_example()
        prediction = self.classify_example(example, "&counterfactual=true")
        if prediction is None or prediction["counterfactual"] is None:
            return
        features = example["features"] | prediction["counterfactual"]["changes"]
        body = json.encode({"features": features})
        with self.send_checked_request("POST /classify", body) as lines:
            check_counterfactual_changes(get_policy(prediction["policy_revision"]), prediction)
            if lines is not None:
                _verified_counts["counterfactuals"] += verify_counterfactual(prediction, lines[0])


class RecordUser(BaseDecisionUser):
    @task(5)
    def record_single(self) -> None:
        example = generate_example()
        if prediction := self.classify_example(example, "&record=true"):
            body = json.encode(example)
            with self.send_checked_request("POST /classify", body, "&record=true") as lines:
                is_equal = lines is None or lines == [prediction]
                check_condition(is_equal, "a repeated id did not get the first response")
            self._verify_record(example, prediction)

    @task
    def record_batch(self) -> None:
        examples = [generate_example() for _ in range(_RECORDED_BATCH_SIZE)]
        predictions = self.classify_examples(examples, "&record=true")
        for example, prediction in zip(examples, predictions, strict=False):
            self._verify_record(example, prediction)

    def _verify_record(self, example: JsonObject, prediction: JsonObject) -> None:
        with self.send_checked_request("GET /decisions/{id}", id=example["id"]) as lines:
            if lines is not None:
                record = lines[0]
                check_condition(
                    record["features"] == example["features"], "a record has other features"
                )
                is_equal = prediction.items() <= record["response"].items()
                check_condition(is_equal, "a record has another response")
                _verified_counts["records"] += 1
                _unlabeled_ids.append(example["id"])


class FeedbackUser(BaseAdminUser):
    # A counterfactual can be verified only between two commits.
    wait_time = between(0.2, 0.6)

    def apply_change(self) -> None:
        """Send the same labels in two concurrent requests."""
        label_count = min(len(_unlabeled_ids), _FEEDBACK_BATCH_SIZE)
        if not (label_count and CLASSES):
            return
        body = encode_lines(
            [
                {"id": _unlabeled_ids.popleft(), "class": random.choice(CLASSES)}
                for _ in range(label_count)
            ]
        )
        concurrent_request = gevent.spawn(self._send_feedback, body)
        with self.send_checked_request("POST /feedback", body) as lines:
            other_lines = concurrent_request.get()
            if lines is None or other_lines is None:
                return
            for key in ("learned", "duplicates"):
                is_once = lines[0][key] + other_lines[0][key] == label_count
                check_condition(is_once, "a label was not learned exactly once")
            _verified_counts["labels"] += label_count

    def _send_feedback(self, body: bytes) -> list[JsonObject] | None:
        with self.send_checked_request("POST /feedback", body) as lines:
            return lines


class PolicyUser(BaseAdminUser):
    wait_time = between(0, CONFIG.swap_seconds)

    def apply_change(self) -> None:
        revision = BaseDecisionUser.acknowledged_policy_revision
        body = json.encode(get_policy(revision + 1))
        route = "PUT /admin/models/{name}/policy"
        with self.send_checked_request(route, body, if_match=f'"{revision}"') as lines:
            if lines is not None:
                check_condition(lines[0]["revision"] == revision + 1, "a revision was skipped")
                BaseDecisionUser.acknowledged_policy_revision = revision + 1


class RollbackUser(BaseAdminUser, BaseDecisionUser):
    wait_time = constant(CONFIG.swap_seconds)

    def apply_change(self) -> None:
        self._switch_version("PUT /admin/models/{name}", Path(CONFIG.model_path or "").read_bytes())
        gevent.sleep(CONFIG.swap_seconds)
        self._switch_version("POST /admin/models/{name}/rollback")

    def _switch_version(self, route: str, body: bytes = b"") -> None:
        with self.send_checked_request(route, body) as lines:
            if lines is not None and (prediction := self.classify_example(generate_example())):
                is_active = prediction["version"] == lines[0]["version"]
                check_condition(is_active, "another version answered after a switch")


@events.quitting.add_listener  # type: ignore[untyped-decorator]
def check_learned_total(environment: Environment, **_: object) -> None:
    """Compare the acknowledged labels with what the versions in Redis have learned."""
    print_verified_counts(_verified_counts)
    with Client(environment.host, token=CONFIG.token) as client:
        (model,) = (model for model in client.models() if model["name"] == CONFIG.model)
    learned_count = sum(
        version["learned"] for version in model["versions"] if not version["checkpoint"]
    )
    if learned_count != _verified_counts["labels"]:
        message = f"the versions learned {learned_count} labels, not {_verified_counts['labels']}"
        print(f"error: {message}", file=sys.stderr)
        environment.process_exit_code = 1
