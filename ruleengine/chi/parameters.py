"""Parameter validation for `ChiClassifier`."""

from typing import Annotated, Literal, get_args

from pydantic import Field, Strict, StrictBool

from ruleengine.chi.grid import DEFAULT_GRID, GridConfig, GridWeighting
from ruleengine.core.features import MAX_LABELS
from ruleengine.core.learner import BaseParameters, ClassWeightField, ColumnListField
from ruleengine.metrics.scores import Metric
from ruleengine.preprocessing.partitions import PartitionStrategy
from ruleengine.rules.settings import (
    Algorithm,
    Fallback,
    Forgetting,
    MaxRulesField,
    RuleSettings,
    TNorm,
)

_Range = tuple[float, float]


class ChiParameters(BaseParameters):
    labels: Literal["auto"] | Annotated[int, Strict(), Field(ge=2, le=MAX_LABELS)] = Field(
        description=f'"auto" or an integer from 2 to {MAX_LABELS}'
    )
    partition: Literal["auto"] | PartitionStrategy = Field(
        description='"auto", "uniform" or "quantile"'
    )
    ranges: list[_Range | None] | dict[int | str, _Range] | None = Field(
        description="a (low, high) or None for each feature, or a dictionary of them by column"
    )
    features: Literal["auto", "all"] = Field(description='"auto" or "all"')
    weights: Literal["auto"] | GridWeighting = Field(
        description='"auto", "all-examples" or "own-cell"'
    )
    t_norm: TNorm = Field(description='"product" or "minimum"')
    fallback: Fallback = Field(description='"nearest", "majority" or None')
    algorithm: Algorithm = Field(description='"race", "scan", "pruned-scan" or "search"')
    categorical: ColumnListField
    exclude: ColumnListField
    class_weight: ClassWeightField
    metric: Literal["auto"] | Metric = Field(
        description=f'"auto" or one of {", ".join(get_args(Metric.__value__))}'
    )
    validation: Literal["random", "time"] = Field(description='"random" or "time"')
    calibrate: Literal["auto"] | StrictBool = Field(description='"auto", True or False')
    forgetting: Forgetting = Field(description='"auto" or a number from 0 to 1')
    max_rules: MaxRulesField

    def to_grid_config(self) -> GridConfig:
        """Return the grid settings, with the value of `DEFAULT_GRID` for each "auto"."""
        return GridConfig(
            label_count=DEFAULT_GRID.label_count if self.labels == "auto" else self.labels,
            partition=DEFAULT_GRID.partition if self.partition == "auto" else self.partition,
            weighting=DEFAULT_GRID.weighting if self.weights == "auto" else self.weights,
        )

    def to_settings(self) -> RuleSettings:
        return RuleSettings(
            t_norm=self.t_norm,
            fallback=self.fallback,
            algorithm=self.algorithm,
            forgetting=self.forgetting,
            max_rules=self.max_rules,
            parameters=self.model_dump(mode="json"),
        )
