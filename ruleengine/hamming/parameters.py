"""Validates the parameters of `HammingClassifier`."""

from typing import Annotated, Literal

from pydantic import Field

from ruleengine.core.learner import BaseParameters, ClassWeightField, ColumnListField
from ruleengine.hamming.settings import MAX_BITS, NonNegativeInt
from ruleengine.rules.settings import Fallback, MaxRulesField


class HammingParameters(BaseParameters):
    radius: Literal["auto"] | NonNegativeInt = Field(description='"auto" or a non-negative integer')
    bits: Literal["auto", "all"] | Annotated[NonNegativeInt, Field(ge=1, le=MAX_BITS)] = Field(
        description=f'"auto", "all" or an integer from 1 to {MAX_BITS}'
    )
    fallback: Fallback = Field(description='"nearest", "majority" or None')
    max_rules: MaxRulesField
    categorical: ColumnListField
    exclude: ColumnListField
    class_weight: ClassWeightField
