"""Types of the server's responses, which the client returns as plain dictionaries."""

from typing import Any, NotRequired, TypedDict

type Scalar = str | bool | int | float


class Reason(TypedDict):
    text: str
    features: list[str]
    contribution: float


Counterfactual = TypedDict(
    "Counterfactual",
    {"changes": dict[str, Any], "class": Scalar, "decision": Scalar | None},
)

PredictionResponse = TypedDict(
    "PredictionResponse",
    {
        "id": Any,
        "class": Scalar | None,
        "confidence": float,
        "covered": bool,
        "probabilities": dict[str, float],
        "novel": list[str],
        "imputed": list[str],
        "model": str,
        "version": int,
        "revision": int,
        "rule": dict[str, Any] | None,
        "neighbourhood": dict[str, Any] | None,
        "reasons": list[Reason],
        "baseline": float,
        "remainder": float,
        "decision": Scalar | None,
        "decided_by": str | None,
        "policy_revision": int,
        "counterfactual": Counterfactual | None,
        "original": bool,
        "alongside": dict[str, "PredictionResponse"],
        # An error has these keys instead: with `keep_errors`, or from a model in `alongside`.
        "error": str,
        "field": str | None,
        "line": int,
    },
    total=False,
)


class BatchSummary(TypedDict):
    rows: int
    errors: int
    version: int
    policy_revision: NotRequired[int]
    original: NotRequired[bool]
    alongside: NotRequired[dict[str, dict[str, int]]]


class MetadataResponse(TypedDict):
    model: str
    version: int
    revision: int
    inputs: list[str]
    classes: list[Scalar]
    features: list[dict[str, Any]]
    editable: bool


class CommitResponse(TypedDict):
    version: int
    revision: int


class LearnResponse(CommitResponse):
    learned: int
    alongside: NotRequired[dict[str, dict[str, Any]]]


class EditResponse(CommitResponse):
    edited: int
    duplicates: NotRequired[int]


class CheckpointResponse(CommitResponse):
    pruned: NotRequired[list[int]]


class ConfigureResponse(TypedDict):
    learning: bool
    forgetting: str | float | None
    version: int | None
    revision: int | None


class SwitchResponse(TypedDict):
    version: int
    left_behind: NotRequired[int]
    carried: NotRequired[int]
    checkpoint: NotRequired[int]
    unpinned: NotRequired[int]
    ended_rollout: NotRequired[int]
    pruned: NotRequired[list[int]]


class TransferResponse(TypedDict):
    version: int
    source: int
    rows: int
    moved: list[dict[str, Any]]
    unmovable: list[str]
    learned: str | None
    rules_before: int
    rules_after: int
    difference: float
    tested_rows: int
    accuracy_before: float
    accuracy_after: float
    pruned: NotRequired[list[int]]


class RolloutSummary(TypedDict):
    version: int
    shadow: bool
    fraction: float
    state: str


class ComparedVersion(TypedDict):
    version: int
    classes: dict[str, int]
    decisions: dict[str, int]
    errors: int
    log_loss: float | None


class RolloutResponse(RolloutSummary):
    name: str
    stop_reason: str | None
    started: str
    examples: int
    skipped: int
    answered: int
    agreement: float | None
    decision_agreement: float | None
    labels: int
    unlearned: int
    unlearned_reason: str | None
    left_behind: int
    regression: str | None
    log_loss_difference: dict[str, float] | None
    active: ComparedVersion
    candidate: ComparedVersion


class DriftResponse(TypedDict):
    model: str
    version: int
    status: str
    reference: dict[str, Any]
    window: dict[str, Any]
    feature_count: int
    drifted_count: int
    features: list[dict[str, Any]]
    predictions: dict[str, Any]


class ModelListEntry(TypedDict):
    name: str
    version: int | None
    revision: int | None
    learned: int | None
    accuracy: float | None
    learning: bool
    policy_revision: int | None
    serving_original: bool
    rollout: RolloutSummary | None
    versions: list[dict[str, Any]]


class PolicyCommitResponse(TypedDict):
    revision: int


class PolicyHistoryEntry(TypedDict):
    revision: int
    created: str
    deleted: bool


class PolicyResponse(TypedDict):
    rules: list[dict[str, Any]]
    default: NotRequired[Scalar]
    immutable: NotRequired[list[str]]
    revision: int
    created: str
    history: list[PolicyHistoryEntry]


class RejectedFeedback(TypedDict):
    id: str | int
    error: str


class FeedbackResponse(CommitResponse):
    learned: int
    duplicates: int
    unknown: int
    unknown_ids: NotRequired[list[str | int]]
    rejected: NotRequired[list[RejectedFeedback]]


class DecisionRecord(TypedDict):
    features: Any
    response: PredictionResponse
    time: str
    model_hash: str
    feedback: dict[str, Any] | None
