"""`Manifest`, the schema and settings of a model. It is serialized as JSON."""

from functools import cached_property
from typing import Annotated, Self, TypedDict, cast

from pydantic import (
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
    with_config,
)

from ruleengine.core.copy_on_write import find_changed_indices
from ruleengine.core.features import (
    CategoricalFeature,
    ContinuousFeature,
    Feature,
    FrozenModel,
    is_numeric_feature,
)
from ruleengine.core.scalars import JsonScalar, format_scalar, require_distinct, to_int_if_integral

FORMAT_VERSION = 3  # of manifests, model files and Redis data
MAX_FEATURES = 50_000
MAX_CLASSES = 1_000


@with_config(ConfigDict(strict=True, extra="allow"))
class HoldoutSummary(TypedDict):
    """The weighted scores of a model on held-out rows."""

    rows: int  # the number of held-out rows
    accuracy: float
    baseline: float  # the accuracy of always predicting the most frequent class
    coverage: float
    metric: str
    score: float  # the value of `metric`


@with_config(ConfigDict(strict=True, extra="allow"))
class TrainingInfo(TypedDict, total=False):
    """The value of `settings["learning"]`. Its key order depends on the learner and is stored."""

    weights: str  # selects a rule base's estimator, update rule and MapReduce job
    class_weights: list[float]
    design: str  # the family of the selected candidate configuration
    unused: dict[str, str]  # for each unused column, the reason
    held_out: HoldoutSummary | None
    interaction_gain: float  # the fraction of an additive model's loss that interactions remove
    maps: JsonValue  # the diagnostics of a MapReduce job


def _validate_unchanged(
    value: TrainingInfo, validate: ValidatorFunctionWrapHandler
) -> TrainingInfo:
    """Validate `value` and return a copy: pydantic would reorder keys and convert int to float."""
    validate(value)
    return value.copy()


type ValidatedTrainingInfo = Annotated[
    TrainingInfo, WrapValidator(_validate_unchanged), PlainSerializer(dict)
]


class Manifest(FrozenModel):
    """Everything that is needed to interpret a model's entries.

    `kind` is a key of `registry.KINDS`, and only that kind interprets `settings`. Rows and entries
    refer to `features` and `classes` by index.
    """

    format: int = FORMAT_VERSION
    kind: str
    features: tuple[Feature, ...] = Field(min_length=1, max_length=MAX_FEATURES)
    classes: tuple[JsonScalar, ...] = Field(max_length=MAX_CLASSES)
    settings: dict[str, JsonValue] = Field(default_factory=dict)
    inputs: tuple[str, ...] = Field(
        default=(),
        max_length=MAX_FEATURES,
        description="Every training column in order, if the model does not use them all",
    )

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        require_distinct((feature.name for feature in self.features), "feature")
        require_distinct(self.classes, "class")
        require_distinct(self.inputs, "input")
        if not set(self.input_names).issuperset(self.source_names):
            raise ValueError("every feature must be one of the inputs")
        return self

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)

    @cached_property
    def source_names(self) -> tuple[str, ...]:
        """The input of each feature. Several features may be derived from one date."""
        return tuple(feature.input_name for feature in self.features)

    @cached_property
    def required_names(self) -> tuple[str, ...]:
        """The distinct inputs that the features read."""
        return tuple(dict.fromkeys(self.source_names))

    @cached_property
    def is_all_numeric(self) -> bool:
        """Whether a row holds the inputs themselves, not category indices or parts of dates."""
        return all(is_numeric_feature(feature) and not feature.date for feature in self.features)

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        """The column names, in order, of an example that is passed as an array."""
        return self.inputs or self.required_names

    @cached_property
    def input_indices(self) -> list[int]:
        """The index of each feature's input in `input_names`."""
        index_by_name = {name: index for index, name in enumerate(self.input_names)}
        return [index_by_name[name] for name in self.source_names]

    @cached_property
    def allows_all_missing(self) -> bool:
        """Whether a row of only missing values is valid, because unused inputs may have values."""
        has_unused_inputs = len(self.inputs) > len(self.required_names)
        return has_unused_inputs and all(
            feature.missing or feature.nullable for feature in self.features
        )

    @property
    def training_info(self) -> TrainingInfo:
        """The value of `settings["learning"]`, which the kind's settings class validates."""
        learning = self.settings.get("learning")
        return cast(TrainingInfo, learning) if isinstance(learning, dict) else {}

    def get_unused_inputs(self) -> dict[str, str]:
        """Return the training columns that are not features, each with the reason."""
        reasons = self.training_info.get("unused", {})
        used_names = set(self.required_names)
        return {
            name: reasons.get(name, "adds nothing")
            for name in self.inputs
            if name not in used_names
        }

    def get_class_weights(self) -> list[float]:
        """Return the weight of each class.

        A class that was added after training has its weight in the `class_weight` parameter, or 1.
        """
        weights = list(self.training_info.get("class_weights", []))
        parameters = cast(dict[str, JsonValue], self.settings.get("parameters", {}))
        requested = parameters.get("class_weight")
        weight_by_name = cast(dict[str, float], requested) if isinstance(requested, dict) else {}
        for value in map(to_int_if_integral, self.classes[len(weights) :]):
            default_weight = weight_by_name.get(str(value), 1.0)
            weights.append(weight_by_name.get(format_scalar(value), default_weight))
        return weights

    def is_extension_of(self, previous: Manifest) -> bool:
        """Return whether this only appends to `previous`, or replaces its evictable categories."""
        return (
            self.kind == previous.kind
            and self.classes[: len(previous.classes)] == previous.classes
            and self.input_names == previous.input_names
            and len(self.features) == len(previous.features)
            and all(map(_is_feature_extension, self.features, previous.features, strict=True))
        )


def _keeps_categories(feature: CategoricalFeature, previous: CategoricalFeature) -> bool:
    eviction = previous.eviction or feature.eviction
    changed_indices = find_changed_indices(previous.categories, feature.categories)
    return len(feature.categories) >= len(previous.categories) and (
        not changed_indices or (eviction is not None and changed_indices[0] >= eviction.first_index)
    )


def _is_feature_extension(feature: Feature, previous: Feature) -> bool:
    if feature is previous:
        return True
    if feature.name != previous.name or (previous.missing and not feature.missing):
        return False
    if (feature.unit, feature.date) != (previous.unit, previous.date):
        return False
    if feature.groups[: len(previous.groups)] != previous.groups:
        return False
    if isinstance(feature, CategoricalFeature):
        return isinstance(previous, CategoricalFeature) and _keeps_categories(feature, previous)
    return isinstance(previous, ContinuousFeature) and (
        (feature.labels, feature.reach) == (previous.labels, previous.reach)
    )
