"""The Locust users that classify, learn and swap, and the exit code of every scenario."""

import random
import sys
import uuid
from pathlib import Path

from locust import between, constant, events, task
from locust.env import Environment

from loadtest.base_user import CLASSES, CONFIG, EXAMPLES, BaseAdminUser, BaseUser, encode_lines
from loadtest.checks import (
    check_batch_response,
    check_condition,
    get_version_and_revision,
)


class ClassifyUser(BaseUser):
    weight = 6

    @task(9)
    def classify_without_explanation(self) -> None:
        self.classify_and_check(random.choice(EXAMPLES))

    @task
    def classify_with_explanation(self) -> None:
        self.classify_and_check(random.choice(EXAMPLES), "&explain=true")


class BatchUser(BaseUser):
    @task
    def classify_batch(self) -> None:
        examples = random.sample(EXAMPLES, CONFIG.batch_rows)
        with self.send_checked_request("POST /classify/batch", encode_lines(examples)) as lines:
            if lines is not None:
                check_batch_response(lines, examples, CLASSES)


class LearnUser(BaseUser):
    weight = 2
    wait_time = between(0, 0.02)

    @task
    def learn_and_verify_revision(self) -> None:
        examples = random.sample(EXAMPLES, random.choice([1, 1, 1, 50]))
        body = encode_lines(
            [example | {"class": CLASSES[example["id"] % len(CLASSES)]} for example in examples]
        )
        key = uuid.uuid4().hex
        with self.send_checked_request("POST /learn", body, idempotency_key=key) as lines:
            if lines is None:
                return
            result = lines[0]
            check_condition(result["learned"] == len(examples), "not every example was learned")
            query = f"&min_revision={result['revision']}"
            self.classify_and_check(examples[0], query, min_state=get_version_and_revision(result))


class SwapUser(BaseAdminUser):
    wait_time = constant(CONFIG.swap_seconds)

    def apply_change(self) -> None:
        content = Path(CONFIG.model_path or "").read_bytes()
        with self.send_checked_request("PUT /admin/models/{name}", content) as lines:
            if lines is not None:
                self.classify_and_check(random.choice(EXAMPLES), min_state=(lines[0]["version"], 0))


@events.quitting.add_listener  # type: ignore[untyped-decorator]
def set_exit_code(environment: Environment, **_: object) -> None:
    """Fail an empty or slow run. Locust itself fails a run with failed requests or exceptions."""
    stats = environment.stats.total
    error_message = None
    if stats.num_requests == 0:
        error_message = "no request completed"
    elif CONFIG.max_p99_ms is not None:
        p99_ms = stats.get_response_time_percentile(0.99)
        if p99_ms > CONFIG.max_p99_ms:
            error_message = f"p99 is {p99_ms} ms, which exceeds --max-p99-ms {CONFIG.max_p99_ms:g}"
    if error_message:
        print(f"error: {error_message}", file=sys.stderr)
        environment.process_exit_code = 1
