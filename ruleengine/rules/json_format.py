"""The parser of the JSON rule base, the format in which users write and edit rules."""

import json
import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    Field,
    JsonValue,
    Strict,
    StrictBool,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)

from ruleengine.core.changes import Change
from ruleengine.core.dates import DatePart
from ruleengine.core.features import (
    CategoricalFeature,
    ContinuousFeature,
    Feature,
    FrozenModel,
    FuzzyLabel,
)
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import FiniteFloat, JsonScalar, Scalar, require_distinct
from ruleengine.core.units import Unit
from ruleengine.jit.hashing import find_first_occurrences
from ruleengine.rules.conditions import (
    ConditionCodec,
    ConditionSpec,
    ValueIndex,
    mentions_missing,
    register_groups,
)
from ruleengine.rules.json_statistics import NonNegative, RuleBaseChecksum, StatisticsSpec
from ruleengine.rules.kernels.layout import build_layout
from ruleengine.rules.kernels.statistics import FIRST_SUM, LOG2_SCALE, MIN_RULE_WEIGHT
from ruleengine.rules.rule_set import get_mean_penalty_divisor
from ruleengine.rules.settings import (
    KIND,
    Algorithm,
    Calibration,
    Fallback,
    Forgetting,
    RuleSettings,
    TNorm,
)
from ruleengine.rules.table import RuleTable, check_table_size, encode_flags, iter_table_changes
from ruleengine.utils.errors import InputError, ModelFormatError, RowError, format_value
from ruleengine.utils.typing import Float64Array, Int64Array

# A feature's optional keys, which the manifest has under the same names.
CONTINUOUS_KEYS = {"unit", "date", "reach", "moments", "impute", "nullable"}
CATEGORICAL_KEYS = {"unit", "date", "impute", "nullable", "ordinal", "rare_counts", "eviction"}
SETTING_KEYS = tuple(name for name in RuleSettings.model_fields if name != "learning")

type _ClassWeight = Annotated[float, Strict(), Field(ge=0, le=1e50)]
_NAMED_CLASS_WEIGHTS = TypeAdapter(dict[str, _ClassWeight])

type _LabelShape = FiniteFloat | tuple[FiniteFloat | None, FiniteFloat, FiniteFloat | None]


def _validate_label_shape(value: object, validate: Callable[[object], _LabelShape]) -> _LabelShape:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(
            f"a label is a finite number or [left, peak, right], not {format_value(value)}"
        ) from None


class FeatureSpec(FrozenModel):
    name: str
    unit: Unit | None = None
    date: DatePart | None = None
    labels: dict[str, Annotated[_LabelShape, WrapValidator(_validate_label_shape)]] | None = Field(
        default=None, min_length=1
    )
    categories: tuple[JsonScalar, ...] | None = None
    range: tuple[FiniteFloat, FiniteFloat] | None = None
    reach: FiniteFloat | None = None
    missing: bool = False
    moments: tuple[FiniteFloat, FiniteFloat] | None = None
    groups: list[ConditionSpec] = []
    impute: JsonScalar | None = None
    nullable: StrictBool = False
    ordinal: StrictBool = False
    rare_counts: tuple[tuple[int, int], ...] = ()
    eviction: tuple[int, int] | None = None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if (self.labels is None) == (self.categories is None):
            raise ValueError(f"{format_value(self.name)} needs either labels or categories")
        if self.labels is None and (self.reach is not None or self.moments is not None):
            raise ValueError(
                f"{format_value(self.name)} has categories, so it cannot have reach or moments"
            )
        if self.categories is None and (self.ordinal or self.rare_counts or self.eviction):
            raise ValueError(
                f"{format_value(self.name)} has labels, so it cannot have ordinal or rare_counts "
                "or eviction"
            )
        return self


class RuleSpec(FrozenModel):
    conditions: dict[str, ConditionSpec] = Field(alias="if")
    then: JsonScalar
    weight: Annotated[float, Strict(), Field(ge=0, le=1)] = 1.0
    edited: StrictBool = False
    withheld: StrictBool = False


class RuleBaseSpec(FrozenModel):
    format: Literal[1, 2, 3] = 3
    features: list[FeatureSpec]
    classes: tuple[JsonScalar, ...] = ()
    rules: list[RuleSpec] = []
    t_norm: TNorm = "product"
    fallback: Fallback | Literal["none"] = "nearest"
    inputs: tuple[str, ...] = ()
    weights: Literal["own-cell", "all-examples", "winner", "fixed-rules"] = "own-cell"
    forgetting: Forgetting = "auto"
    max_rules: Annotated[int, Strict(), Field(ge=1)] | None = None
    algorithm: Algorithm = "race"
    rivals: Annotated[int, Strict(), Field(ge=1)] = 1
    calibration: Calibration = Calibration()
    class_weights: list[_ClassWeight] = []
    class_totals: list[NonNegative] = []
    parameters: dict[str, JsonValue] = {}
    statistics: StatisticsSpec | None = None

    @model_validator(mode="after")
    def _check_class_settings(self) -> Self:
        class_count = len(self.classes)
        if max(len(self.class_weights), len(self.class_totals)) > class_count:
            raise ValueError(f"class_weights and class_totals take at most {class_count} numbers")
        # With a larger divisor, a rule of low weight would predict a class other than its `then`.
        max_divisor = get_mean_penalty_divisor(class_count)
        if self.rivals > max_divisor:
            raise ValueError(f"rivals must be at most {max_divisor} with {class_count} classes")
        if isinstance(named_weights := self.parameters.get("class_weight"), dict):
            _NAMED_CLASS_WEIGHTS.validate_python(named_weights)
        return self


def parse_rule_base(text: bytes) -> list[Change]:
    try:
        raw_document = json.loads(
            text.decode("utf-8-sig"), object_pairs_hook=_reject_duplicate_keys
        )
    except (ValueError, RecursionError) as error:
        raise ModelFormatError(f"the rule base is not valid JSON: {error}") from None
    try:
        document = RuleBaseSpec.model_validate(raw_document)
        if document.statistics and document.statistics.checksum != _compute_checksum(raw_document):
            document = document.model_copy(update={"statistics": None})  # an edit pins all rules
        manifest = _build_manifest(document)
        manifest.model_dump_json()  # rejects text that is not valid Unicode
        return list(iter_table_changes(_build_table(document, manifest)))
    except ValidationError as error:
        raise ModelFormatError.from_validation(error) from None
    except RowError as error:
        location = f"rules.{error.row_index}.{error.field}"
        raise ModelFormatError(f"{location}: {error.reason}", location) from None
    except ValueError as error:
        raise ModelFormatError(str(error)) from None


def _compute_checksum(raw_document: dict[str, Any]) -> str:
    checksum = RuleBaseChecksum(raw_document.get("classes", []), raw_document["features"])
    for rule in raw_document.get("rules", []):
        checksum.add_value(rule)
    return checksum.to_hex()


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object. A duplicate key would silently drop a label or a condition."""
    json_object = dict(pairs)
    if len(json_object) < len(pairs):
        require_distinct((key for key, _ in pairs), "key")
    return json_object


def _build_manifest(document: RuleBaseSpec) -> Manifest:
    # Every setting has a key of its own name, except `learning`, which is assembled from several.
    settings = {name: getattr(document, name) for name in SETTING_KEYS}
    settings["fallback"] = None if document.fallback == "none" else document.fallback
    learning: dict[str, Any] = dict(document.statistics.learning) if document.statistics else {}
    learning["weights"] = document.weights
    learning.pop("class_weights", None)
    if document.class_weights:
        learning["class_weights"] = document.class_weights
    return Manifest(
        kind=KIND,
        features=tuple(
            _add_groups(_build_feature(spec), spec.groups) for spec in document.features
        ),
        classes=document.classes,
        settings=RuleSettings.model_validate(settings | {"learning": learning}).model_dump(),
        inputs=document.inputs,
    )


def _add_groups(feature: Feature, conditions: list[ConditionSpec]) -> Feature:
    """Add groups to `feature` in the given order, which breaks ties between rules."""
    if not conditions:
        return feature
    groups = dict.fromkeys(map(ConditionCodec(feature).parse_condition, conditions))
    if any(isinstance(group, int) for group in groups):
        raise ValueError(f"the groups of {format_value(feature.name)} must be ranges or lists")
    return feature.copy_with(groups=tuple(groups))


def _build_feature(spec: FeatureSpec) -> Feature:
    if spec.labels is None:
        return CategoricalFeature(
            name=spec.name,
            categories=spec.categories or (),
            missing=spec.missing,
            **spec.model_dump(include=CATEGORICAL_KEYS),
        )
    labels = _build_labels(spec.name, spec.labels)
    low, high = spec.range or _compute_label_bounds(labels)
    if low > high:
        raise ValueError(f"the range of {format_value(spec.name)} must be [low, high]")
    return ContinuousFeature.from_range(spec.name, low, high, spec.missing).copy_with(
        labels=tuple(labels), **spec.model_dump(include=CONTINUOUS_KEYS)
    )


def _build_labels(feature_name: str, shapes: dict[str, _LabelShape]) -> list[FuzzyLabel]:
    """Return the labels sorted by peak. One given only by its peak ends at the adjacent peaks."""
    peak_by_name = {
        name: shape[1] if isinstance(shape, tuple) else shape for name, shape in shapes.items()
    }
    require_distinct(
        (shape for shape in shapes.values() if not isinstance(shape, tuple)),
        f"peak of {format_value(feature_name)}",
    )
    peaks = sorted(set(peak_by_name.values()))
    neighbor_pairs = zip([None, *peaks], [*peaks[1:], None], strict=False)
    neighbors_by_peak = dict(zip(peaks, neighbor_pairs, strict=True))
    labels = []
    for name, peak in sorted(peak_by_name.items(), key=operator.itemgetter(1)):
        shape = shapes[name]
        left, right = shape[::2] if isinstance(shape, tuple) else neighbors_by_peak[peak]
        # A vertical outer edge of the first or last label becomes a shoulder.
        left = None if left == peak == peaks[0] else left
        right = None if right == peak == peaks[-1] else right
        labels.append(FuzzyLabel(name=name, left=left, peak=peak, right=right))
    return labels


def _compute_label_bounds(labels: list[FuzzyLabel]) -> tuple[float, float]:
    breakpoints = [
        value
        for label in labels
        for value in (label.left, label.peak, label.right)
        if value is not None
    ]
    return min(breakpoints), max(breakpoints)


def pack_conditions(
    manifest: Manifest, antecedent_specs: Sequence[dict[str, ConditionSpec]]
) -> tuple[Manifest, Int64Array]:
    """Return `manifest` and the packed antecedents.

    The manifest is extended by the groups and missing values that the conditions name.
    """
    # For each feature name, the conditions by rule index.
    specs_by_feature: dict[str, dict[int, ConditionSpec]] = {
        feature.name: {} for feature in manifest.features
    }
    for rule_index, conditions in enumerate(antecedent_specs):
        for name, spec in conditions.items():
            if name not in specs_by_feature:
                raise RowError(rule_index, f"{format_value(name)} is not one of the features", "if")
            specs_by_feature[name][rule_index] = spec
    features_and_terms = [
        _parse_conditions(feature, specs_by_feature[feature.name]) for feature in manifest.features
    ]
    features = tuple(feature for feature, _ in features_and_terms)
    layout = build_layout(features)
    check_table_size(len(antecedent_specs), layout.masks.shape[1], len(manifest.classes))
    antecedents = np.zeros((len(antecedent_specs), layout.masks.shape[1]), np.int64)
    for field, (feature, terms) in zip(layout.fields, features_and_terms, strict=True):
        if terms:
            rule_indices = list(specs_by_feature[feature.name])
            antecedents[rule_indices, field["word"]] |= np.array(terms) << field["shift"]
    if not all(map(operator.is_, features, manifest.features, strict=True)):
        manifest = manifest.copy_with(features=features)
    return manifest, antecedents


def _parse_conditions(
    feature: Feature, specs_by_rule: dict[int, ConditionSpec]
) -> tuple[Feature, list[int]]:
    if not feature.missing and any(map(mentions_missing, specs_by_rule.values())):
        feature = feature.copy_with(missing=True)
    codec = ConditionCodec(feature)
    conditions = []
    rule_index = 0
    try:
        for rule_index in specs_by_rule:
            conditions.append(codec.parse_condition(specs_by_rule[rule_index]))
        return register_groups(feature, conditions)
    except ValidationError as error:
        raise RowError(rule_index, str(InputError.from_validation(error)), "if") from None
    except ValueError as error:
        raise RowError(rule_index, str(error), "if") from None


def make_pinned_stats(
    classes: Sequence[Scalar],
    consequents: Sequence[tuple[Scalar | None, float]],
    penalty_divisor: int,
) -> Float64Array:
    """Return rule statistics that give each (class, weight) pair of `consequents`.

    The class sums of a rule add up to 1, and those of the other classes are equal.
    """
    value_index = ValueIndex(classes)
    rule_stats = np.zeros((len(consequents), FIRST_SUM + len(classes)))
    for rule_index, (consequent, weight) in enumerate(consequents):
        class_index = None if consequent is None else value_index.find_index(consequent)
        if class_index is None:
            message = f"{format_value(consequent)} is not one of the classes"
            raise RowError(rule_index, message, "then")
        if len(classes) == 1 and weight != 1:
            raise RowError(rule_index, "a weight below 1 needs a second class", "weight")
        # Even at weight 0 the consequent must have the largest sum, or it would be lost.
        weight = max(weight, 2 * MIN_RULE_WEIGHT) if weight else MIN_RULE_WEIGHT / 2
        fraction = (1 + penalty_divisor * weight) / (1 + penalty_divisor)
        rule_stats[rule_index, FIRST_SUM:] = (1 - fraction) / max(1, len(classes) - 1)
        rule_stats[rule_index, FIRST_SUM + class_index] = fraction
    return rule_stats


def _build_table(document: RuleBaseSpec, base_manifest: Manifest) -> RuleTable:
    rules, statistics = document.rules, document.statistics
    class_count = len(document.classes)
    antecedent_specs = [rule.conditions for rule in rules]
    if statistics:
        antecedent_specs += [rule.conditions for rule in statistics.inactive]
    manifest, antecedents = pack_conditions(base_manifest, antecedent_specs)
    if statistics is None:
        consequents = [(rule.then, rule.weight) for rule in rules]
        rule_stats = make_pinned_stats(manifest.classes, consequents, document.rivals)
        rule_stats[:, LOG2_SCALE] = [
            encode_flags(edited=rule.edited, withheld=rule.withheld) for rule in rules
        ]
    elif len(statistics.entries) == len(rules):
        rule_stats = statistics.to_rule_stats(class_count)
    else:
        raise ValueError(f"statistics: {len(statistics.entries)} entries for {len(rules)} rules")
    first_indices = find_first_occurrences(antecedents)
    duplicate_indices = np.flatnonzero(first_indices != np.arange(len(antecedents)))
    if len(duplicate_indices):
        rule_index = int(duplicate_indices[0])
        message = f"rule {first_indices[rule_index]} has the same antecedent"
        raise RowError(rule_index, message, "if")
    class_totals = np.zeros(class_count)
    class_totals[: len(document.class_totals)] = document.class_totals
    drift = statistics.drift if statistics else 0.0
    layout = build_layout(manifest.features)
    return RuleTable(manifest, layout, antecedents, rule_stats, class_totals, drift)
