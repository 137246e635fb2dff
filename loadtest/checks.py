"""Response validation. The messages contain no values, because Locust groups failures by them."""

import math
from collections.abc import Sequence
from typing import Any

JsonObject = dict[str, Any]


class InvalidResponseError(Exception):
    """A successful HTTP response has invalid content."""


def check_condition(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidResponseError(message)


def check_prediction_line(
    prediction: JsonObject, example: JsonObject, classes: Sequence[Any]
) -> None:
    check_condition("error" not in prediction, "a valid example was rejected")
    check_condition(prediction["id"] == example["id"], "'id' does not match the example's id")
    is_abstention = prediction["class"] is None and not prediction["covered"]
    check_condition(
        prediction["class"] in classes or is_abstention, "'class' is not one of the model's classes"
    )
    check_condition(0 <= prediction["confidence"] <= 1, "'confidence' is outside [0, 1]")


def check_single_response(
    prediction: JsonObject, example: JsonObject, classes: Sequence[Any]
) -> None:
    check_prediction_line(prediction, example, classes)
    if prediction["class"] is None:
        return
    probabilities = prediction["probabilities"].values()
    is_normalized = math.isclose(sum(probabilities), 1, abs_tol=1e-4)
    check_condition(is_normalized, "'probabilities' do not sum to 1")
    check_condition(
        prediction["confidence"] in probabilities, "'confidence' is not one of 'probabilities'"
    )


def check_batch_response(
    lines: Sequence[JsonObject], examples: Sequence[JsonObject], classes: Sequence[Any]
) -> None:
    check_condition(
        len(lines) == len(examples) + 1, "the response does not match the request line for line"
    )
    for prediction, example in zip(lines, examples, strict=False):
        check_prediction_line(prediction, example, classes)
    summary = lines[-1]["summary"]
    is_summary_valid = summary["rows"] == len(examples) and summary["errors"] == 0
    check_condition(is_summary_valid, "'summary' has an incorrect 'rows' or nonzero 'errors'")


def get_version_and_revision(response: JsonObject) -> tuple[int, int]:
    return response["version"], response["revision"]


def get_model_state(response: JsonObject) -> tuple[int, int, bool]:
    """Return a key that is equal for two responses only if the same weights computed both."""
    return *get_version_and_revision(response), response.get("original", False)
