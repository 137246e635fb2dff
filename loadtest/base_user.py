"""The run's configuration and examples, and the base class of the Locust users."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gevent  # type: ignore[import-untyped]
from locust import FastHttpUser, task
from msgspec import json

from fuzzyserve.client.encoding import encode_id_segment
from loadtest.checks import (
    InvalidResponseError,
    JsonObject,
    check_condition,
    check_single_response,
    get_model_state,
    get_version_and_revision,
)
from loadtest.config import LoadTestConfig
from loadtest.examples import generate_random_features

CONFIG = LoadTestConfig.from_environment()
CLASSES = CONFIG.metadata["classes"]
EXAMPLES: list[JsonObject] = [
    {"id": example_id, "features": generate_random_features(CONFIG.metadata)}
    for example_id in range(max(2000, CONFIG.batch_rows))
]

encode_lines = json.Encoder().encode_lines
_decode_lines = json.Decoder().decode_lines
# By example id: the model state and the class of the latest prediction.
_previous_predictions: dict[int, tuple[tuple[int, int, bool], Any]] = {}


def print_verified_counts(counts: Mapping[str, int]) -> None:
    print("Verified:", ", ".join(f"{count} {name}" for name, count in counts.items()))


class BaseUser(FastHttpUser):
    abstract = True
    insecure = False
    network_timeout = 300
    default_headers = {"Authorization": f"Bearer {CONFIG.token}"} if CONFIG.token else {}

    @contextmanager
    def send_checked_request(
        self, route: str, body: bytes = b"", query: str = "", id: str = "", **headers: str
    ) -> Iterator[list[JsonObject] | None]:
        """Yield the decoded response lines, or `None` if the status is not 200.

        `id` replaces `{id}` in `route`.
        An `InvalidResponseError` or `LookupError` in the `with` block marks the request as failed.
        """
        method, path = route.split()
        url = path.format(name=CONFIG.model, id=encode_id_segment(id))
        if not path.startswith("/admin"):
            query = f"model={CONFIG.model}{query}"
        url += f"?{query}" * bool(query)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with self.client.request(
            method,
            url,
            name=path,
            data=body,  # type: ignore[arg-type]
            headers=headers,
            catch_response=True,
        ) as response:
            lines = _decode_lines(response.content) if response.status_code == 200 else None
            try:
                yield lines
            except InvalidResponseError as error:
                response.failure(str(error))
            except LookupError as error:
                response.failure(f"the response is missing {error}")

    def classify_and_check(
        self, example: JsonObject, query: str = "", min_state: tuple[int, int] | None = None
    ) -> None:
        """Classify `example`. The response's (version, revision) must be at least `min_state`."""
        with self.send_checked_request("POST /classify", json.encode(example), query) as lines:
            if lines is None:
                return
            prediction = lines[0]
            check_single_response(prediction, example, CLASSES)
            state = get_version_and_revision(prediction)
            is_fresh = min_state is None or state >= min_state
            check_condition(is_fresh, "the prediction is older than an acknowledged change")
            model_state = get_model_state(prediction)
            previous_state, previous_class = _previous_predictions.get(example["id"], (None, None))
            is_consistent = previous_state != model_state or previous_class == prediction["class"]
            check_condition(is_consistent, "one revision predicted two classes for one example")
            _previous_predictions[example["id"]] = (model_state, prediction["class"])


class BaseAdminUser(BaseUser):
    """A single user whose changes run to completion when the test stops.

    Locust can kill a user that has just left its wait. An upload that was still in flight would
    then recreate the temporary model after its deletion.
    """

    abstract = True
    fixed_count = 1
    _greenlet_in_flight: gevent.Greenlet | None = None

    def apply_change(self) -> None:
        raise NotImplementedError

    @task
    def run_shielded_change(self) -> None:
        self._greenlet_in_flight = gevent.spawn(self.apply_change)
        self._greenlet_in_flight.get()

    def on_stop(self) -> None:
        if self._greenlet_in_flight is not None:
            self._greenlet_in_flight.join()
