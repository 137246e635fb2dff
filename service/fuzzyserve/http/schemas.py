"""The request and response schemas of the OpenAPI document."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field, Strict, StrictBool

from fuzzyserve.store.catalog import MAX_NOTE_LENGTH, Checkpoint
from ruleengine.core.features import FrozenModel
from ruleengine.core.scalars import Scalar
from ruleengine.transfer.pipeline import TransferReport

NDJSON_MEDIA_TYPE = "application/x-ndjson"

SAMPLE_RULE_BASE: dict[str, Any] = {
    "features": [
        {"name": "load", "labels": {"low": 0, "medium": 5, "high": 10}},
        {"name": "region", "categories": ["north", "south"]},
    ],
    "classes": ["ok", "alert"],
    "rules": [
        {"if": {"load": "high", "region": "north"}, "then": "alert", "weight": 0.9},
        {"if": {"load": "medium"}, "then": "ok", "weight": 0.8},
    ],
}
SAMPLE_EXAMPLE = {"features": {"load": 9, "region": "north"}}
SAMPLE_LABELED_EXAMPLE = {**SAMPLE_EXAMPLE, "class": "alert"}
SAMPLE_RULE_EDIT = {"if": {"load": "high", "region": "south"}, "then": "alert", "weight": 0.9}


class Error(BaseModel):
    error: str = Field(description="The error message")
    field: str | None = Field(description="The invalid feature, parameter or key, if any")
    line: int | None = Field(default=None, description="Only from /learn: the invalid line")
    status: int | None = Field(default=None, description="Only from /learn with alongside")


class Example(BaseModel):
    features: dict[str, Any] | list[Any] | str = Field(
        description="By name, or as an array in training order. null is a missing value. Binary "
        "inputs may be a string of 0, 1 and ?"
    )
    id: Any = Field(default=None, description="Echoed in the response")


class Labelled(Example):
    id: Any = Field(default=None, description="Ignored")
    class_value: Scalar = Field(alias="class")
    weight: float = Field(default=1, ge=0, description="The example's weight; 0 has no effect")


class Committed(BaseModel):
    version: int = Field(description="The version that was updated")
    revision: int = Field(description="Pass it as min_revision to read this update")


class Learned(Committed):
    learned: int
    alongside: dict[str, Learned | Error] = Field(default={}, description="By model")


class FeedbackLearned(Committed):
    learned: int
    duplicates: int = Field(description="Labels of decisions that already have one")
    unknown: int = Field(description="Labels of ids that were not recorded or have expired")
    unknown_ids: list[str | int] = []
    rejected: list[dict[str, Any]] = Field(
        default=[], description="The id and error of each example that the active version refuses"
    )


class Edited(Committed):
    edited: int
    duplicates: int = Field(
        default=0, description="In a retry after a rollback: the edits that were skipped"
    )


class ModelOption(FrozenModel):
    model: str = Field(default="default", description="The model's name")


ModelQuery = Annotated[ModelOption, Query()]


class RuleOptions(ModelOption):
    consequent: str | None = Field(
        default=None, alias="class", description="Only rules of this class"
    )
    text: str | None = Field(default=None, description="Only rules with this phrase, ignoring case")
    pinned: bool | None = Field(default=None, description="Only pinned or only unpinned rules")
    cursor: str | None = Field(default=None, description="From the previous page")
    limit: int = Field(default=100, ge=1, le=1000)


class RuleList(BaseModel):
    rules: list[dict[str, Any]]
    cursor: str | None = Field(description="The start of the next page; null on the last page")
    model: str
    version: int
    revision: int


class Rule(BaseModel):
    id: str | None = Field(description="The antecedent's code in hexadecimal; null if withheld")
    text: str
    weight: float
    matching: float = Field(description="The example's matching degree, from 0 to 1")
    support: float = Field(description="The summed matching degrees of its training examples")
    phase: float = Field(default=0, description="Of a complex rule's firing, in radians")
    failed: list[str] = Field(default=[], description="If not covered: the conditions not met")
    unknown: list[str] = Field(default=[], description="Imputed features that the rule uses")
    assumed: list[str] = Field(default=[], description="Conditions met only by an imputed value")
    withheld: bool = Field(default=False, description="Its statistics require a token")


class Neighbourhood(BaseModel):
    text: str
    radius: int
    neighbours: float = Field(description="The records that voted")
    distances: dict[str, float] = Field(description="Their count at each distance")
    code: str = Field(description="The example's bits as 0, 1 and ?")
    questions: dict[str, bool | None] = Field(
        description="The value of each predicate; null if unknown"
    )


class Reason(BaseModel):
    text: str = Field(description="At most three conditions, all true of the example")
    features: list[str] = Field(description="The features of the conditions")
    contribution: float = Field(description="Positive if it favours the predicted class")


class Counterfactual(BaseModel):
    changes: dict[str, Scalar] = Field(description="The new values of at most three features")
    class_value: Scalar = Field(alias="class", description="The class after the changes")
    decision: Scalar | None = Field(description="The decision after them; null without a policy")


class Answer(BaseModel):
    id: Any = None
    class_value: Scalar | None = Field(alias="class")
    confidence: float
    covered: bool = Field(description="False if the fallback was used")
    probabilities: dict[str, float]
    decision: Scalar | None = Field(default=None, description="If the model has a policy")
    decided_by: str = Field(default="", description='The rule of the policy, or "default"')
    policy_revision: int = Field(default=0, description="If the model has a policy")
    novel: list[str] = Field(default=[], description="Features with values unlike any in training")
    imputed: list[str] = Field(default=[], description="Features whose null was replaced")
    model: str
    version: int
    revision: int
    original: bool = Field(default=False, description="The original upload answered")
    rule: Rule | None = Field(default=None, description="From a rule base, with explain=true")
    neighbourhood: Neighbourhood | None = Field(default=None, description="From a Hamming model")
    reasons: list[Reason] = Field(
        default=[], description="With explain=true; those for the predicted class first, by size"
    )
    baseline: float = Field(
        default=0, description="Of an additive model: the log-odds without rules"
    )
    remainder: float = Field(
        default=0, description="Of an additive model: the contributions that reasons does not list"
    )
    counterfactual: Counterfactual | None = Field(
        default=None, description="With counterfactual=true; null if none was found"
    )
    alongside: dict[str, Answer | Error] = Field(default={}, description="By model")


class VersionNumber(FrozenModel):
    version: Annotated[int, Strict()] = Field(examples=[1])


PrunedVersions = Annotated[
    Sequence[int],
    Field(
        description="Old versions that this request deleted", exclude_if=lambda pruned: not pruned
    ),
]


class Switched(BaseModel):
    """Counts of 0 are omitted."""

    version: int
    left_behind: int = Field(default=0, description="Learned examples that the old version keeps")
    carried: int = Field(default=0, description="Pinned rules migrated from the old version")
    checkpoint: int = Field(default=0, description="The activated checkpoint's frozen copy")
    unpinned: int = Field(default=0, description="Pinned rules removed, as in the old version")
    ended_rollout: int = Field(default=0, description="A candidate whose rollout this has ended")
    pruned: PrunedVersions = ()


class Checkpointed(BaseModel):
    version: int = Field(description="The version to activate to restore the checkpoint")
    revision: int
    pruned: PrunedVersions = ()


class ModelPatch(FrozenModel):
    """Omitted fields are unchanged."""

    learning: StrictBool | None = Field(default=None, description="With false, pause learning")
    forgetting: Literal["auto"] | Annotated[float, Strict(), Field(ge=0, le=1)] | None = None


class Configured(BaseModel):
    learning: bool
    forgetting: str | float | None = Field(description="null if the model has no such setting")
    version: int | None = Field(description="The active version")
    revision: int | None


class Transferred(TransferReport):
    version: int = Field(description="The new version, which is not active yet")
    source: int = Field(description="The version that it was made from")
    pruned: PrunedVersions = ()


class NoOptions(FrozenModel):
    """Rejects every parameter, so that `DELETE ...?version=1` cannot remove a whole model."""


class SwitchOptions(FrozenModel):
    pinned: Literal["carry", "drop"] = Field(
        default="carry", description="Whether to migrate the active version's pinned rules"
    )

    @property
    def should_migrate_pinned(self) -> bool:
        return self.pinned == "carry"


class ActivateOptions(SwitchOptions):
    force: bool = Field(default=False, description="Switch even if that breaks current callers")


class UploadOptions(ActivateOptions):
    activate: bool = Field(default=True, description="With false, only store the new version")
    note: str | None = Field(
        default=None, max_length=MAX_NOTE_LENGTH, description="Shown in the list of versions"
    )
    dry_run: bool = Field(
        default=False, description="Store nothing, and return the differences from the active one"
    )


class UploadPreview(BaseModel):
    """The lists are empty if no version is active."""

    kind: str
    added_inputs: list[str]
    removed_inputs: list[str]
    added_classes: list[Scalar]
    removed_classes: list[Scalar]
    problems: list[str] = Field(description="The changes that would break current callers")


class ExportOptions(FrozenModel):
    version: int | None = Field(default=None, description="By default the active one")


class Scores(BaseModel):
    labels: int = Field(description="The number of predictions that have got feedback")
    accuracy: float
    log_loss: float
    calibration_error: float


class ServedScores(Scores):
    original: Scores | None = Field(description="Of the original upload, on the same examples")


class StoredVersion(BaseModel):
    """Additional counts, such as `rules`, depend on the kind of model."""

    model_config = ConfigDict(extra="allow")

    version: int
    active: bool
    revision: int
    kind: str
    note: str | None = Field(description="Of the upload that it derives from")
    created: datetime
    last_active: datetime | None = Field(description="When it was replaced as the active version")
    checkpoint: Checkpoint | None
    learned: int = Field(description="Examples learned since the upload")
    accuracy: float | None = Field(description="On the latest examples, before learning them")
    accuracy_window: int = Field(description="The number of examples that accuracy covers")
    served: ServedScores | None = Field(description="Of its recorded predictions")
    serving_original: bool = Field(description="Whether learning does worse, and is not served")


class RolloutSummary(BaseModel):
    version: int = Field(description="The candidate version")
    shadow: bool
    fraction: float = Field(description="Of the requests that it answers; 0 for a shadow")
    state: Literal["running", "stopped"]


class StoredModel(BaseModel):
    name: str
    version: int | None = Field(
        description="The active version, which the next three fields describe"
    )
    revision: int | None
    learned: int | None
    accuracy: float | None
    learning: bool = Field(description="False while learning is paused")
    policy_revision: int | None = Field(description="null without a policy")
    serving_original: bool
    previous: int | None = Field(description="The version that a rollback would return to")
    rollout: RolloutSummary | None
    versions: list[StoredVersion]


class Listing(BaseModel):
    models: list[StoredModel]
    keep_versions: int = Field(description="How many inactive versions of a model are kept")


class Deleted(BaseModel):
    deleted: str


class DeletedVersion(BaseModel):
    deleted: int


class Health(BaseModel):
    status: str


class Readiness(Health):
    redis: bool = Field(description="Whether Redis is reachable. Predictions do not need it")


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "The request was rejected"},
    "5XX": {"model": Error, "description": "Redis or a worker is not available"},
}


def describe_request_body(
    schema: dict[str, Any], example: object, **other_media_types: Any
) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that reads its own body, of any content type."""
    content = {"application/json": {"schema": schema, "example": example}, **other_media_types}
    return {"requestBody": {"required": True, "content": content}}
