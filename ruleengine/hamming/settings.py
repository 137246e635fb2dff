"""The settings in a Hamming model's manifest."""

from typing import Annotated, Self

from pydantic import Field, JsonValue, Strict, ValidationError, model_validator

from ruleengine.core.features import CategoricalFeature, Feature, FrozenModel, is_numeric_feature
from ruleengine.core.manifest import Manifest, ValidatedTrainingInfo
from ruleengine.core.scalars import FiniteFloat, JsonScalar, make_scalar_key
from ruleengine.rules.settings import Fallback, MaxRulesField
from ruleengine.utils.errors import ModelFormatError, format_value

KIND = "hamming"
MAX_BITS = 16_384

NonNegativeInt = Annotated[int, Strict(), Field(ge=0)]


class BitCondition(FrozenModel):
    """Tests whether a number is above a threshold, or whether a category equals a value."""

    feature: str
    above: FiniteFloat | None = None
    equals: JsonScalar | None = None

    @model_validator(mode="after")
    def _check_comparison(self) -> Self:
        if (self.above is None) == (self.equals is None):
            raise ValueError("a condition needs either `above` or `equals`")
        return self


class ThresholdPredicate(FrozenModel):
    """Tests whether `at_least` conditions have their expected values.

    `yes` and `no` are the indices of the conditions that are expected to be true and false.
    """

    at_least: Annotated[NonNegativeInt, Field(le=MAX_BITS)]
    yes: tuple[NonNegativeInt, ...] = ()
    no: tuple[NonNegativeInt, ...] = ()

    @property
    def condition_indices(self) -> tuple[int, ...]:
        return self.yes + self.no


class HammingSettings(FrozenModel):
    conditions: tuple[BitCondition, ...] = Field(min_length=1, max_length=MAX_BITS)
    # The predicate of each bit of a code. If this is empty, each condition is a predicate.
    tallies: tuple[ThresholdPredicate, ...] = Field(default=(), max_length=MAX_BITS)
    radius: NonNegativeInt
    fallback: Fallback = "nearest"
    max_rules: MaxRulesField = None  # the maximum number of records
    # The class weights. A class beyond the end of the tuple has weight 1.
    class_factors: tuple[Annotated[float, Field(ge=0, le=1e100)], ...] = ()
    # The estimator's parameters and the training metadata. Inference reads neither.
    parameters: dict[str, JsonValue] = {}
    learning: ValidatedTrainingInfo = {}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        condition_count = len(self.conditions)
        for predicate in self.tallies:
            indices = predicate.condition_indices
            if not indices or len(set(indices)) < len(indices) or max(indices) >= condition_count:
                raise ValueError(
                    "each of `tallies` needs one or more distinct condition indices "
                    f"below {condition_count}"
                )
        if self.radius > self.bit_count:
            raise ValueError(
                f"the radius ({self.radius}) is larger than the number of bits ({self.bit_count})"
            )
        return self

    @property
    def bit_count(self) -> int:
        return len(self.tallies or self.conditions)

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> HammingSettings:
        """Parse the settings, raising `ModelFormatError` if they do not match `manifest`."""
        try:
            settings = cls.model_validate(manifest.settings)
        except ValidationError as error:
            raise ModelFormatError.from_validation(error) from None
        features_by_name = {feature.name: feature for feature in manifest.features}
        for condition in settings.conditions:
            if not _is_valid_condition(condition, features_by_name.get(condition.feature)):
                raise ModelFormatError(
                    f"a condition on {format_value(condition.feature)} matches no feature; `above` "
                    "requires a numeric feature, and `equals` one of the feature's categories"
                )
        if len(settings.class_factors) > len(manifest.classes):
            raise ModelFormatError(
                f"the model has more class weights ({len(settings.class_factors)}) "
                f"than classes ({len(manifest.classes)})"
            )
        return settings


def _is_valid_condition(condition: BitCondition, feature: Feature | None) -> bool:
    if condition.equals is None:
        return feature is not None and is_numeric_feature(feature)
    return (
        isinstance(feature, CategoricalFeature)
        and make_scalar_key(condition.equals) in feature.encoded_values
    )
