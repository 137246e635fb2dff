"""The settings in a rule base's manifest."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, Strict

from ruleengine.core.features import FrozenModel
from ruleengine.core.manifest import MAX_CLASSES, ValidatedTrainingInfo

KIND = "rules"

type TNorm = Literal["product", "minimum"]
type Fallback = Literal["nearest", "majority"] | None
type Algorithm = Literal["scan", "pruned-scan", "search", "race"]
type Forgetting = Literal["auto"] | Annotated[float, Strict(), Field(ge=0, le=1)]
# With a `type` statement, pydantic would not copy the description to the field.
MaxRulesField = Annotated[
    Annotated[int, Strict(), Field(ge=1)] | None, Field(description="a positive integer or None")
]


class Calibration(FrozenModel):
    """The stored form of `kernels.statistics.CalibrationParams`; `doubt` is its `pseudo_count`.

    The mixture weight is never 0, so the rule's consequent remains the most probable class.
    """

    power: float = Field(default=1.0, ge=0.1, le=10)
    doubt: float = Field(default=1.0, ge=0, le=1000)
    covered: float = Field(default=1.0, ge=0.001, le=1)
    uncovered: float = Field(default=1.0, ge=0.001, le=1)


class RuleSettings(FrozenModel):
    t_norm: TNorm = "product"
    fallback: Fallback = "nearest"
    algorithm: Algorithm = "race"
    # The penalty divisor of `kernels.statistics.compute_consequent`.
    rivals: int = Field(default=1, ge=1, le=MAX_CLASSES)
    forgetting: Forgetting = "auto"
    max_rules: int | None = Field(default=None, ge=1)
    calibration: Calibration = Calibration()
    # The estimator's parameters, and the configuration that it selected. Inference reads neither.
    parameters: dict[str, JsonValue] = {}
    learning: ValidatedTrainingInfo = {}
