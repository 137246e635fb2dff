"""Validates the parameters of `AdditiveClassifier`."""

from typing import Annotated, Literal

from pydantic import Field, Strict

from ruleengine.additive.settings import MAX_AXES, AdditiveSettings, MonotoneConstraint
from ruleengine.core.features import CategoricalFeature, Feature
from ruleengine.core.learner import BaseParameters, ClassWeightField, ColumnListField
from ruleengine.core.manifest import Manifest, TrainingInfo
from ruleengine.core.scalars import JsonScalar
from ruleengine.preprocessing.dataset import resolve_class_index
from ruleengine.preprocessing.schema_inference import resolve_column_index
from ruleengine.rules.settings import Forgetting
from ruleengine.utils.errors import InputError, format_value


class AdditiveParameters(BaseParameters):
    max_conditions: Annotated[int, Strict(), Field(ge=1, le=MAX_AXES)] = Field(
        description="1, 2 or 3"
    )
    monotone: dict[Annotated[int, Strict()] | str, dict[JsonScalar, Literal[-1, 1]]] | None = Field(
        description='a dictionary like {"income": {"repaid": 1}}, with directions 1 or -1'
    )
    categorical: ColumnListField
    exclude: ColumnListField
    class_weight: ClassWeightField
    validation: Literal["random", "time"] = Field(description='"random" or "time"')
    forgetting: Forgetting = Field(description='"auto" or a number from 0 to 1')
    random_state: Annotated[int, Strict(), Field(ge=0, lt=2**63)] | None = Field(
        description="a nonnegative integer or None"
    )

    def get_constrained_names(self, manifest: Manifest) -> list[str]:
        """Return the name of each column in `monotone`."""
        names = list(manifest.input_names)
        return [names[resolve_column_index(key, names, "monotone")] for key in self.monotone or ()]

    def to_settings(self, manifest: Manifest, training_info: TrainingInfo) -> AdditiveSettings:
        """Return the settings of a model with the features and classes of `manifest`."""
        constraints = []
        monotone = self.monotone or {}
        names = self.get_constrained_names(manifest)
        for name, directions in zip(names, monotone.values(), strict=True):
            if any(feature.input_name == name != feature.name for feature in manifest.features):
                message = f"monotone names the date {format_value(name)}, whose parts are cyclic"
                raise InputError(message, "monotone")
            for value, direction in directions.items():
                class_index = resolve_class_index(value, manifest.classes, "monotone")
                if name in manifest.feature_names:  # nothing depends on an unused column
                    feature_index = manifest.feature_names.index(name)
                    constraints.append(MonotoneConstraint(feature_index, class_index, direction))
        _check_constraints(manifest, constraints)
        parameters = self.model_dump(mode="json")
        if monotone:  # JSON keys are text, so a position would be read back as a name
            parameters["monotone"] = dict(zip(names, parameters["monotone"].values(), strict=True))
        return AdditiveSettings(
            constraints=tuple(constraints),
            forgetting=self.forgetting,
            parameters=parameters,
            learning=training_info,
        )


def _is_ordered(feature: Feature) -> bool:
    if not isinstance(feature, CategoricalFeature):
        return True
    return feature.ordinal or list(feature.categories) == [False, True]


def _check_constraints(manifest: Manifest, constraints: list[MonotoneConstraint]) -> None:
    for feature_index, class_index, direction in constraints:
        feature = manifest.features[feature_index]
        name = format_value(feature.name)
        if not _is_ordered(feature):
            raise InputError(f"monotone names {name}, whose categories have no order", "monotone")
        for other in constraints:
            is_same_class = other.class_index == class_index
            if other.feature_index == feature_index and is_same_class != (
                other.direction == direction
            ):
                raise InputError(
                    f"monotone may have one class that rises with {name} and another that falls",
                    "monotone",
                )
