"""The features of a manifest: continuous ones with fuzzy labels, and categorical ones.

A term is a label or a category. A group is a union of terms that a rule uses as one condition.
Field names are the keys of the serialized manifest.
"""

import math
import operator
from array import array
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, compress, pairwise, repeat
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeGuard, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    Strict,
    ValidationInfo,
    WrapSerializer,
    field_validator,
    model_validator,
)

from ruleengine.core.category_table import CategoryTable, get_category_table
from ruleengine.core.copy_on_write import update_sequence
from ruleengine.core.dates import INVALID_DATE_MESSAGE, MISSING_DATE_TEXTS, DatePart
from ruleengine.core.rare_counts import CountColumn, make_count_column, make_count_pairs
from ruleengine.core.scalars import (
    FiniteFloat,
    JsonScalar,
    Scalar,
    format_scalar,
    get_json_type,
    make_scalar_key,
    require_distinct,
)
from ruleengine.core.spelling import MISSING_INDEX, MISSING_TEXTS, UNKNOWN_INDEX
from ruleengine.core.units import Unit, parse_plain_number
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.formatting import format_distinct

MAX_LABELS = 200
MAX_CATEGORIES = 1_000_000
MAX_GROUPS = 40_000
# A feature with more categories is large: its arrays have spare capacity, and it may evict.
MAX_SMALL_CATEGORIES = 1000
MIN_PUBLIC_EXAMPLES = 5  # a category or rule with fewer examples is redacted
RARE_VALUE_PLACEHOLDER = "a rare value"  # replaces a redacted category in text
UNSEEN_CATEGORY = float(UNKNOWN_INDEX)  # encodes a value that a non-numeric feature does not list

_EXAMPLE_TIMESTAMP = "2024-03-15 14:30"
_NOVELTY_MARGIN = 0.5  # fraction of the training range's width, added at both ends
_MISSING_DESCRIPTION = "Whether missing is a separate term"
_IMPUTE_DESCRIPTION = "Replaces a missing value, if training had too few to learn from"
_NULLABLE_DESCRIPTION = "Whether training had missing values that were imputed"


class FrozenModel(BaseModel):
    """An immutable, validated record that rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def copy_with(self, **fields: object) -> Self:
        """Return a validated copy. Unlike `model_copy`, it does not copy cached properties."""
        return type(self)(**self._get_fields() | fields)

    def _get_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in type(self).model_fields}


class FuzzyLabel(FrozenModel):
    """A triangular fuzzy set, with membership 1 at `peak` and 0 at `left` and `right`.

    If `left` or `right` is `None`, that side is a shoulder: the membership stays 1.
    """

    name: str
    left: FiniteFloat | None
    peak: FiniteFloat
    right: FiniteFloat | None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        vertices = [value for value in (self.left, self.peak, self.right) if value is not None]
        if vertices != sorted(vertices):
            raise ValueError(f"the label {format_value(self.name)} needs left <= peak <= right")
        return self


class LabelRange(NamedTuple):
    """The union of the adjacent labels from `first` to `last` inclusive, which is a trapezoid."""

    first: int
    last: int
    missing: bool = False  # whether a missing value also matches


class CategorySet(NamedTuple):
    """The categories at `indices` or, if `negated`, all others, including unseen ones."""

    indices: tuple[int, ...]  # strictly increasing
    negated: bool = False
    missing: bool = False  # whether a missing value also matches


class EvictionState(NamedTuple):
    """Which categories a new one may replace, if no rule uses them."""

    first_index: int  # the categories before it are permanent
    next_index: int  # where the search for an unused category continues


def _validate_as(tuple_type: Any) -> GetPydanticSchema:
    """Validate and serialize a field as `tuple_type`. Learning may store another sequence in it."""
    serializer = WrapSerializer(lambda items, serialize: serialize(tuple(items)))
    return GetPydanticSchema(lambda _, handler: handler(Annotated[tuple_type, serializer]))


class _BaseFeature(FrozenModel):
    """The relation of a feature to the input that callers send."""

    type: str
    name: str
    unit: Unit | None = Field(default=None, exclude_if=operator.not_)
    date: DatePart | None = Field(default=None, exclude_if=operator.not_)

    @property
    def input_name(self) -> str:
        return self.date.input if self.date else self.name

    def convert_input(self, value: object) -> object:
        """Return the feature's value for what a caller sent. `encode_value` checks its type."""
        if self.date is None and not isinstance(value, str):
            return value
        if value is None:
            return None
        text = value.strip() if isinstance(value, str) else ""
        if isinstance(value, str) and text.lower() in (
            MISSING_DATE_TEXTS if self.date else MISSING_TEXTS
        ):
            return None
        try:
            if self.date and not text:
                raise ValueError(INVALID_DATE_MESSAGE)
            parser = self.date or self.unit
            return parser.parse_text(text) if parser else parse_plain_number(text)
        except ValueError as error:
            if not (self.date or self.unit):
                return value
            message = f"feature {format_value(self.input_name)}: {format_value(value)} {error}"
            raise InputError(message, self.input_name) from None

    def encode_value(self, value: object) -> float:
        raise NotImplementedError

    def encode_input(self, value: object) -> float:
        """Return the float that represents what a caller sent, through any interface."""
        return self.encode_value(self.convert_input(value))

    def format_values(self, values: Sequence[float]) -> list[str]:
        """Format numbers or dates for a reader, precisely enough to tell them apart."""
        if self.date and (texts := self.date.format_values(values)) is not None:
            return texts
        texts = format_distinct(values)
        return list(map(self.unit.format_number, texts)) if self.unit else texts

    def format_exact_value(self, value: Scalar) -> str:
        """Format a category or a threshold for a reader."""
        if self.date and (texts := self.date.format_values([float(value)], is_exact=True)):
            return texts[0]
        return self.unit.format_number(format_scalar(value)) if self.unit else format_scalar(value)


class ContinuousFeature(_BaseFeature):
    """A numeric feature with fuzzy labels. `low` and `high` are its range in training."""

    type: Literal["continuous"] = "continuous"
    labels: tuple[FuzzyLabel, ...] = Field(min_length=1, max_length=MAX_LABELS)
    low: FiniteFloat
    high: FiniteFloat
    missing: bool = Field(default=False, description=_MISSING_DESCRIPTION)
    groups: tuple[LabelRange, ...] = Field(default=(), max_length=MAX_GROUPS)
    reach: Annotated[float, Strict(), Field(ge=1, le=100 * MAX_LABELS)] | None = Field(
        default=None, description="If set, labels are bell-shaped with this support radius in peaks"
    )
    moments: tuple[FiniteFloat, Annotated[FiniteFloat, Field(gt=0)]] | None = Field(
        default=None, description="The mean and standard deviation in training, for a transfer"
    )
    impute: FiniteFloat | None = Field(default=None, description=_IMPUTE_DESCRIPTION)
    nullable: bool = Field(default=False, description=_NULLABLE_DESCRIPTION)

    @model_validator(mode="after")
    def _check_groups_and_reach(self) -> Self:
        if (self.groups or self.reach) and not self.is_strong_partition:
            raise ValueError(
                f"{format_value(self.name)} has label ranges or a reach, so its labels must be "
                "single peaks (a strong partition)"
            )
        for first, last, includes_missing in self.groups:
            is_in_bounds = 0 <= first <= last < len(self.labels)
            if not is_in_bounds or (includes_missing and not self.missing):
                raise ValueError(
                    f"a label range of {format_value(self.name)} is invalid: it needs 0 <= first "
                    f"<= last < {len(self.labels)}, and may include missing only if that is a term"
                )
        return self

    @field_validator("labels")
    @classmethod
    def _check_labels(cls, labels: tuple[FuzzyLabel, ...]) -> tuple[FuzzyLabel, ...]:
        require_distinct((label.name for label in labels), "label")
        if any(lower.peak > upper.peak for lower, upper in pairwise(labels)):
            raise ValueError("labels must be in the order of their peaks")
        return labels

    @classmethod
    def from_range(cls, name: str, low: float, high: float, missing: bool) -> ContinuousFeature:
        """Return a feature with one placeholder label, for a learner to replace."""
        return cls(
            name=name,
            labels=make_strong_partition(["any"], [low]),
            low=low,
            high=high,
            missing=missing,
        )

    @classmethod
    def from_feature(cls, feature: Feature, low: float, high: float) -> ContinuousFeature:
        """Return a numeric `feature` with a new range, no labels, and the same input."""
        impute = None if feature.impute is None else min(max(float(feature.impute), low), high)
        unlabeled = cls.from_range(feature.name, low, high, feature.missing)
        return unlabeled.copy_with(
            impute=impute, nullable=feature.nullable, unit=feature.unit, date=feature.date
        )

    def with_labels(
        self, labels: tuple[FuzzyLabel, ...], reach: float | None = None
    ) -> ContinuousFeature:
        return self.copy_with(labels=labels, reach=reach, groups=())

    @cached_property
    def is_strong_partition(self) -> bool:
        """Whether each label's support ends at the adjacent peaks, with a shoulder at each end."""
        return (
            self.labels[0].left is None
            and self.labels[-1].right is None
            and all(
                lower.peak == upper.left and lower.peak < upper.peak == lower.right
                for lower, upper in pairwise(self.labels)
            )
        )

    @property
    def novelty_bounds(self) -> tuple[float, float]:
        """A value outside these bounds is reported as `novel`."""
        margin = (self.high - self.low) * _NOVELTY_MARGIN
        return self.low - margin, self.high + margin

    @property
    def example_value(self) -> Scalar | None:
        """A valid value, for API documentation and warmup."""
        if len(self.labels) == 1:  # the peak of a single label need not be a typical value
            return (self.low + self.high) / 2
        return self.labels[len(self.labels) // 2].peak

    def encode_value(self, value: object) -> float:
        """Return the float that represents `value` in a row; NaN for `None`."""
        if value is None:
            return math.nan
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise _make_type_error(self.name, "a number", value)
        return _as_float(self.name, value)

    def encode_imputed_value(self) -> float:
        return math.nan if self.impute is None else self.impute


class CategoricalFeature(_BaseFeature):
    """A feature with a list of values.

    A new category is appended, or replaces one that no rule uses, so that codes stay valid.
    """

    type: Literal["categorical"] = "categorical"
    categories: Annotated[
        Sequence[Scalar],
        _validate_as(Annotated[tuple[JsonScalar, ...], Field(max_length=MAX_CATEGORIES)]),
    ]
    missing: bool = Field(default=False, description=_MISSING_DESCRIPTION)
    groups: tuple[CategorySet, ...] = Field(default=(), max_length=MAX_GROUPS)
    impute: JsonScalar | None = Field(default=None, description=_IMPUTE_DESCRIPTION)
    nullable: bool = Field(default=False, description=_NULLABLE_DESCRIPTION)
    ordinal: bool = Field(
        default=False, description="Whether any other number is rounded to the nearest category"
    )
    rare_counts: Annotated[Sequence[tuple[int, int]], _validate_as(tuple[tuple[int, int], ...])] = (
        Field(default=(), description="(index, example count) of each redacted, learned category")
    )
    eviction: EvictionState | None = Field(default=None, exclude_if=operator.not_)

    @model_validator(mode="after")
    def _check_fields(self, info: ValidationInfo) -> Self:
        # Already validated: pydantic calls this again for every manifest that contains the feature.
        if "table" in vars(self):
            return self
        if isinstance(source := info.context, CategoricalFeature):  # from `copy_with`
            vars(self).update(source._get_category_attributes())
        elif not all(0 <= index < len(self.categories) for index, _ in self.rare_counts):
            raise ValueError(f"rare_counts of {format_value(self.name)} has an index out of range")
        if isinstance(source, CategoricalFeature) and source._has_same_groups(self):
            vars(self).update(group_members=source.group_members)
        else:
            self._check_groups()
        self._check_against_table()  # also caches `table`, for the check above
        return self

    def _has_same_groups(self, other: CategoricalFeature) -> bool:
        return (self.groups, self.missing) == (other.groups, other.missing)

    def _check_groups(self) -> None:
        for category_indices, _, includes_missing in self.groups:
            bounds = (-1, *category_indices, len(self.categories))
            is_increasing = all(map(operator.lt, bounds, bounds[1:], strict=False))
            if not is_increasing or (includes_missing and not self.missing):
                raise ValueError(
                    f"a group of {format_value(self.name)} is invalid: it needs increasing indices "
                    f"in [0, {len(self.categories)}), and may include missing only if that is a "
                    "term"
                )

    def _check_against_table(self) -> None:
        encoded_values = self.encoded_values
        if self.impute is not None and make_scalar_key(self.impute) not in encoded_values:
            raise ValueError(f"impute of {format_value(self.name)} must be one of its categories")
        if (self.ordinal or self.unit or self.date) and not self.is_numeric:
            raise ValueError(
                f"{format_value(self.name)} is ordinal or has a unit or date, so its categories "
                "must be numbers"
            )
        first_index, next_index = self.eviction or (0, 0)
        if not 0 <= first_index <= next_index <= len(self.categories):
            raise ValueError(
                f"eviction of {format_value(self.name)} needs two ascending indices in "
                f"[0, {len(self.categories)}]"
            )

    def _get_category_attributes(self) -> dict[str, Any]:
        """Return the fields and cached properties whose size is that of `categories`."""
        names = ("categories", "rare_counts", "table", "count_column", "_rare_total")
        return {name: vars(self)[name] for name in names if name in vars(self)}

    def copy_with(self, **fields: object) -> Self:
        """Return a validated copy, which shares the categories unless `fields` replaces them."""
        if "categories" in fields or "rare_counts" in fields:
            lists = {"categories": tuple(self.categories), "rare_counts": tuple(self.rare_counts)}
            return super().copy_with(**lists | fields)
        unshared_fields = self._get_fields() | fields | {"categories": (), "rare_counts": ()}
        return self.model_validate(unshared_fields, context=self)

    def with_changes(
        self,
        categories: Mapping[int, Scalar],
        counts: Mapping[int, int | None],
        eviction: EvictionState | None = None,
    ) -> CategoricalFeature:
        """Return a copy with `categories` and rare `counts` set by index, at the cost of those.

        An index past the end appends a category. A count of `None` means that it is not rare.
        """
        if not categories and not counts:
            return self
        table = self.table.with_changes(categories)
        old_column, category_count = self.count_column, len(table.categories)
        if category_count > MAX_CATEGORIES or max(counts, default=0) >= category_count:
            raise ValueError(f"{format_value(self.name)} has a category index out of range")
        column = update_sequence(
            old_column, dict.fromkeys(range(len(old_column), category_count)) | dict(counts)
        )
        rare_total = self._rare_total + sum(
            (count is not None) - self.is_rare(index) for index, count in counts.items()
        )
        fields: dict[str, Any] = self._get_fields() | {
            "categories": table.categories,
            "rare_counts": make_count_pairs(column, rare_total) if counts else self.rare_counts,
            "eviction": eviction or self.eviction,
        }
        feature = self.model_construct(**fields)
        vars(feature).update(
            table=table,
            count_column=column,
            _rare_total=rare_total,
            group_members=self.group_members,
        )
        feature._check_against_table()
        return feature

    @field_validator("categories")
    @classmethod
    def _check_categories(cls, categories: Sequence[Scalar]) -> Sequence[Scalar]:
        require_distinct(categories, "category")
        return categories

    @cached_property
    def table(self) -> CategoryTable:
        return get_category_table(tuple(self.categories))

    @cached_property
    def is_numeric(self) -> bool:
        """Whether every category is a number that float64 represents exactly."""
        return self.table.is_numeric

    @cached_property
    def is_text(self) -> bool:
        return self._json_types == {"text"}

    @cached_property
    def encoded_values(self) -> Mapping[Hashable, float]:
        """Each category's encoding, by scalar key: its value if `is_numeric`, else its index."""
        return self.table.encoded_values

    @cached_property
    def count_column(self) -> CountColumn:
        return make_count_column(self.rare_counts, len(self.categories))

    @cached_property
    def _rare_total(self) -> int:
        return len(self.count_column) - self.count_column.count(None)

    def is_rare(self, category_index: int) -> bool:
        """Return whether there is a category at `category_index`, and it is redacted."""
        column = self.count_column
        return 0 <= category_index < len(column) and column[category_index] is not None

    @cached_property
    def group_members(self) -> array[int]:
        """The concatenated category indices of `groups`. A NumPy array would break `==`."""
        return array("q", chain.from_iterable(group.indices for group in self.groups))

    @property
    def has_fractions(self) -> bool:
        """Whether the categories are numeric and at least one is not an integer."""
        return self.table.fraction_count > 0

    def iter_public_categories(self) -> Iterator[Scalar]:
        """Yield the categories that are not redacted."""
        is_public = map(operator.is_, self.count_column, repeat(None), strict=False)
        return compress(self.categories, is_public)

    @cached_property
    def example_value(self) -> Scalar | None:
        """A valid value that reveals no rare category, for API documentation, errors and warmup."""
        if not self.categories:
            return None
        if self._rare_total < len(self.categories):
            return next(self.iter_public_categories())
        first_category = self.categories[0]
        return "example" if isinstance(first_category, str) else type(first_category)()

    @cached_property
    def _json_types(self) -> set[str | None]:
        """The JSON types of the categories. A feature without categories accepts all three."""
        return {
            get_json_type(False if value_type is bool else "" if issubclass(value_type, str) else 0)
            for value_type in self.table.type_counts or (str, int, bool)
        }

    def convert_input(self, value: object) -> object:
        """Also match a category of another type, since readers differ on whether 7 is text."""
        if self.is_numeric:
            return super().convert_input(value)
        if not isinstance(value, str | int | float) or (type(value) is str and self.is_text):
            return value
        return self.table.find_equivalent(value)

    def encode_value(self, value: object) -> float:
        """Return the float that represents `value` in a row; NaN if it is missing.

        An unseen category is valid, but a JSON type that no category has raises `InputError`.
        """
        if value is None:
            return math.nan
        if get_json_type(value) not in self._json_types:
            expected_types = " or ".join(sorted(map(str, self._json_types)))
            raise _make_type_error(
                self.name, f"{expected_types}, such as {format_value(self.example_value)}", value
            )
        encoded_value = self.encoded_values.get(make_scalar_key(cast(Scalar, value)))
        if encoded_value is not None:
            return encoded_value
        if isinstance(value, str):
            index = self.table.find_spelling_index(value)
            # UNKNOWN_INDEX converts to UNSEEN_CATEGORY.
            return math.nan if index == MISSING_INDEX else float(index)
        return _as_float(self.name, cast(float, value)) if self.is_numeric else UNSEEN_CATEGORY

    def encode_imputed_value(self) -> float:
        if self.impute is None:
            return math.nan
        return self.encoded_values[make_scalar_key(self.impute)]

    def with_counts(self, count_by_index: Mapping[int, int]) -> CategoricalFeature:
        """Return a copy with updated `rare_counts`, given example counts by category index."""
        counts = {
            index: count if count < MIN_PUBLIC_EXAMPLES else None
            for index, count in count_by_index.items()
            if count < MIN_PUBLIC_EXAMPLES or self.is_rare(index)
        }
        return self.with_changes({}, counts)


type Feature = Annotated[ContinuousFeature | CategoricalFeature, Field(discriminator="type")]


def make_strong_partition(names: Sequence[str], peaks: Sequence[float]) -> tuple[FuzzyLabel, ...]:
    """Return labels whose supports end at the adjacent peaks, with a shoulder at each end."""
    bounds = [None, *peaks, None]
    return tuple(
        FuzzyLabel(name=name, left=bounds[index], peak=peak, right=bounds[index + 2])
        for index, (name, peak) in enumerate(zip(names, peaks, strict=True))
    )


def count_terms(feature: Feature) -> int:
    """Return the number of labels or categories."""
    return len(feature.labels if isinstance(feature, ContinuousFeature) else feature.categories)


def is_large_feature(feature: Feature) -> TypeGuard[CategoricalFeature]:
    """Return whether `feature` has too many categories to rebuild its arrays for a new one."""
    return feature.type == "categorical" and len(feature.categories) > MAX_SMALL_CATEGORIES


def compute_category_capacity(category_count: int) -> int:
    """Round `category_count` up by at most a quarter, so that arrays are rarely reallocated."""
    step = 1 << max(category_count.bit_length() - 3, 0)
    return min((category_count // step + 1) * step, MAX_CATEGORIES)


def is_numeric_feature(feature: Feature) -> bool:
    """Return whether a row holds the values of `feature` themselves, not category indices."""
    return isinstance(feature, ContinuousFeature) or feature.is_numeric


def get_example_inputs(features: Iterable[Feature]) -> dict[str, Scalar | None]:
    """Return a valid value for each input of `features`, for API documentation and warmup."""
    examples: dict[str, Scalar | None] = {}
    for feature in features:
        value = feature.example_value
        if feature.date is None:
            examples[feature.name] = value
        elif feature.date.part == "time" and value is not None:
            examples[feature.input_name] = feature.format_exact_value(value)
        else:
            examples.setdefault(feature.input_name, _EXAMPLE_TIMESTAMP)
    return examples


def accepts_other_types(feature: Feature) -> bool:
    """Return whether JSON and tensors may send text for a number, or a number for a category.

    Those have types, which must be right unless a reader such as pandas would have changed them.
    """
    if isinstance(feature, CategoricalFeature) and not feature.is_numeric:
        return feature.table.has_uncertain_type
    return bool(feature.unit or feature.date or feature.missing or feature.nullable)


def convert_typed_input(feature: Feature, value: object) -> object:
    """Apply `convert_input` to a value from JSON or a tensor, if `accepts_other_types`."""
    return feature.convert_input(value) if accepts_other_types(feature) else value


def _make_type_error(feature_name: str, expected: str, value: object) -> InputError:
    return InputError(
        f"feature {format_value(feature_name)} must be {expected}, not {format_value(value)}",
        feature_name,
    )


def _as_float(feature_name: str, value: float) -> float:
    try:
        return float(value)
    except OverflowError:
        raise InputError(
            f"feature {format_value(feature_name)} is too large a number for float64", feature_name
        ) from None
