"""The settings in an additive model's manifest, which define its tables."""

from collections.abc import Sequence
from operator import lt
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, JsonValue, ValidationError

from ruleengine.core.features import CategoricalFeature, Feature, FrozenModel, count_terms
from ruleengine.core.manifest import Manifest, ValidatedTrainingInfo
from ruleengine.rules.settings import Forgetting
from ruleengine.utils.errors import ModelFormatError, format_value

KIND = "additive"
MAX_AXES = 3
MAX_TABLES = 60_000

type _Index = Annotated[int, Field(ge=0)]


class Axis(NamedTuple):
    """A partition of one feature into terms."""

    feature_index: _Index
    # The indices of the labels or categories that have a term, in ascending order; `None` for all.
    members: tuple[_Index, ...] | None = None


class Table(NamedTuple):
    """The rules over some features, with one rule for each combination of the axes' terms."""

    axes: Annotated[tuple[Axis, ...], Field(max_length=MAX_AXES)]
    # A sparse table is over whole categorical features, and has only the stored combinations.
    is_sparse: bool = False

    @property
    def feature_indices(self) -> tuple[int, ...]:
        return tuple(axis.feature_index for axis in self.axes)


INTERCEPT_TABLE = Table(())


class MonotoneConstraint(NamedTuple):
    """The class's probability never falls (1) or never rises (-1) as the feature rises."""

    feature_index: _Index
    class_index: _Index
    direction: Literal[-1, 1]


class AdditiveSettings(FrozenModel):
    tables: tuple[Table, ...] = Field(default=(INTERCEPT_TABLE,), max_length=MAX_TABLES)
    constraints: tuple[MonotoneConstraint, ...] = ()
    forgetting: Forgetting = "auto"
    # The estimator's parameters, and the results of training. Inference reads neither.
    parameters: dict[str, JsonValue] = {}
    learning: ValidatedTrainingInfo = {}

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> AdditiveSettings:
        """Return the settings, or raise `ModelFormatError` if they do not fit the features."""
        try:
            settings = cls.model_validate(manifest.settings)
        except ValidationError as error:
            raise ModelFormatError.from_validation(error) from None
        if not manifest.classes or settings.tables[:1] != (INTERCEPT_TABLE,):
            raise ModelFormatError("an additive model needs a class, and the intercept as table 0")
        for feature in manifest.features:
            if not isinstance(feature, CategoricalFeature) and not feature.is_strong_partition:
                name = format_value(feature.name)
                raise ModelFormatError(f"the labels of {name} must be a strong partition")
        for table_index, table in enumerate(settings.tables[1:], 1):
            if not _is_valid_table(table, manifest.features):
                raise ModelFormatError(f"the axes of table {table_index} do not fit the features")
        for feature_index, class_index, _ in settings.constraints:
            if feature_index >= len(manifest.features) or class_index >= len(manifest.classes):
                raise ModelFormatError("a monotone constraint has an index out of range")
        return settings

    def to_manifest(self, manifest: Manifest) -> Manifest:
        """Return `manifest` as that of an additive model with these settings."""
        return manifest.copy_with(kind=KIND, settings=self.model_dump(mode="json"))


def _is_valid_table(table: Table, features: Sequence[Feature]) -> bool:
    feature_indices = set(table.feature_indices)
    if not 0 < len(table.axes) == len(feature_indices) or max(feature_indices) >= len(features):
        return False
    for feature_index, members in table.axes:
        feature = features[feature_index]
        if table.is_sparse and (members is not None or not isinstance(feature, CategoricalFeature)):
            return False
        if members is not None:
            bounds = (*members, count_terms(feature))
            if not members or not all(map(lt, bounds, bounds[1:], strict=False)):
                return False
    return True
