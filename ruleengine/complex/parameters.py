"""Validates the parameters of `ComplexFuzzyClassifier`."""

from typing import Annotated, Literal

from pydantic import Field, Strict

from ruleengine.complex.kernels.membership import MAX_COMPLEX_LABELS
from ruleengine.complex.layout import Breadth, ComplexSettings
from ruleengine.core.learner import BaseParameters, ClassWeightField, ColumnListField
from ruleengine.rules.settings import MaxRulesField

_DEFAULT_LABEL_COUNT = 5


class ComplexParameters(BaseParameters):
    categorical: ColumnListField
    exclude: ColumnListField
    class_weight: ClassWeightField
    labels: Literal["auto"] | Annotated[int, Strict(), Field(ge=2, le=MAX_COMPLEX_LABELS)] = Field(
        description=f'"auto" or an integer from 2 to {MAX_COMPLEX_LABELS}'
    )
    breadth: Breadth = Field(description="a number from 0.1 to 10")
    max_rules: MaxRulesField

    def get_label_count(self) -> int:
        return _DEFAULT_LABEL_COUNT if self.labels == "auto" else self.labels

    def to_settings(
        self, unused_reasons: dict[str, str], class_weights: list[float]
    ) -> ComplexSettings:
        """Return the model's settings with empty `phases`, which are fitted later."""
        return ComplexSettings(
            phases=(),
            breadth=self.breadth,
            max_rules=self.max_rules,
            parameters=self.model_dump(mode="json"),
            learning={"unused": dict(unused_reasons), "class_weights": list(class_weights)},
        )
