"""Parameter validation for `CompactClassifier`."""

from typing import Annotated, Literal

from pydantic import Field, Strict

from ruleengine.compact.problem import MAX_LABELS
from ruleengine.core.learner import BaseParameters, ClassWeightField, ColumnListField
from ruleengine.rules.settings import Fallback

MAX_RULES = 500
MAX_CLASSES = 100
MAX_GENERATIONS = 100_000

type SearchAlgorithm = Literal["auto", "michigan"]
type _StrictInt = Annotated[int, Strict()]
# A `type` statement would hide the description from the fields.
_Probability = Annotated[float, Strict(), Field(ge=0, le=1, description="a number from 0 to 1")]


class CompactParameters(BaseParameters):
    max_rules: Annotated[_StrictInt, Field(ge=1, le=MAX_RULES)] | None = Field(
        description=f"an integer from 1 to {MAX_RULES}, or None"
    )
    search: SearchAlgorithm = Field(description='"auto" or "michigan"')
    labels: Literal["auto"] | Annotated[_StrictInt, Field(ge=2, le=MAX_LABELS)] = Field(
        description=f'"auto" or an integer from 2 to {MAX_LABELS}'
    )
    fallback: Fallback = Field(description='"nearest", "majority" or None')
    categorical: ColumnListField
    exclude: ColumnListField
    class_weight: ClassWeightField
    random_state: Annotated[_StrictInt, Field(ge=0, lt=2**63)] | None = Field(
        description="an integer from 0 to 2^63 - 1, a RandomState or None"
    )
    validation: Literal["random", "time"] = Field(description='"random" or "time"')
    generations: _StrictInt = Field(
        ge=0, le=MAX_GENERATIONS, description=f"an integer from 0 to {MAX_GENERATIONS:,}"
    )
    replacements: _StrictInt = Field(ge=1, description="a positive integer")
    crossover: _Probability
    mutation: _Probability
