"""Finds the differences between two manifests that would break or misread existing callers."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from fuzzyserve.errors import ConflictError
from ruleengine.core.features import CategoricalFeature, Feature
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import Scalar, get_json_type, make_scalar_key
from ruleengine.core.spelling import make_match_key
from ruleengine.utils.errors import InputError, format_value

_MAX_LISTED_ITEMS = 5


class SchemaDifference(NamedTuple):
    added_inputs: list[str]
    removed_inputs: list[str]
    added_classes: list[Scalar]
    removed_classes: list[Scalar]
    problems: list[str]  # each change that would break a caller, as text


def compare_schemas(active: Manifest, successor: Manifest) -> SchemaDifference:
    """Unused inputs count too: they have an array index, and a retrain may use them."""
    old_inputs, new_inputs = active.input_names, successor.input_names
    added_inputs = _subtract_values(new_inputs, old_inputs)
    removed_inputs = _subtract_values(old_inputs, new_inputs)
    removed_classes = _subtract_values(active.classes, successor.classes)
    problems = []
    if added_inputs:
        problems.append(f"it adds the inputs {_format_values(added_inputs)}")
    if removed_inputs:
        problems.append(f"it lacks the inputs {_format_values(removed_inputs)}")
    if not problems:
        problems += islice(_compare_input_order(old_inputs, new_inputs), _MAX_LISTED_ITEMS)
    problems += islice(_compare_features(active, successor), _MAX_LISTED_ITEMS)
    if removed_classes:
        remaining = _format_values(successor.classes) or "none"
        problems.append(
            f"it lacks the classes {_format_values(removed_classes)} (it has {remaining})"
        )
    added_classes = _subtract_values(successor.classes, active.classes)
    return SchemaDifference(added_inputs, removed_inputs, added_classes, removed_classes, problems)


def check_manifest_compatibility(active: Manifest, successor: Manifest) -> None:
    if differences := compare_schemas(active, successor).problems:
        raise ConflictError(
            f"this version would break callers of the active one: {'; '.join(differences)}. "
            "To proceed anyway, pass ?force=true",
            "force",
        )


def _subtract_values[Value: Scalar](
    values: Iterable[Value], others: Iterable[Value]
) -> list[Value]:
    other_keys = set(map(make_scalar_key, others))
    return [value for value in values if make_scalar_key(value) not in other_keys]


def _compare_input_order(old: tuple[str, ...], new: tuple[str, ...]) -> Iterator[str]:
    old_indices = {name: index for index, name in enumerate(old)}
    for index, name in enumerate(new):
        if (old_index := old_indices[name]) != index:
            yield f"the input {format_value(name)} moves from array index {old_index} to {index}"


def _compare_features(active: Manifest, successor: Manifest) -> Iterator[str]:
    old_features, new_features = (
        {feature.input_name: feature for feature in manifest.features}
        for manifest in (active, successor)
    )
    for name, old in old_features.items():
        if (new := new_features.get(name)) is None:
            continue
        old_types, new_types = _get_value_types(old), _get_value_types(new)
        if old.date and new.date:
            if old.date.day_first is not None and old.date.day_first != new.date.day_first:
                yield f"the input {format_value(name)} has another order of day and month"
        elif old.unit and (not new.unit or old.unit.key != new.unit.key):
            yield f"the input {format_value(name)} is no longer like {old.unit.format_number('12')}"
        elif new_types and not old_types <= new_types and not _parses_categories(old, new):
            yield (
                f"the input {format_value(name)} takes {' or '.join(sorted(new_types))} "
                f"instead of {' or '.join(sorted(old_types))}"
            )
        elif _has_disjoint_categories(old, new):
            yield f"the input {format_value(name)} has none of its current categories"


def _get_value_types(feature: Feature) -> set[str]:
    """Return the JSON types that `feature` accepts; empty if it has no categories yet."""
    if feature.date:
        return {"a date"}
    values = feature.categories if isinstance(feature, CategoricalFeature) else (feature.low,)
    return {str(get_json_type(value)) for value in values}


def _parses_categories(old: Feature, new: Feature) -> bool:
    """Return whether `new` reads the categories of `old` as dates or as numbers with a unit."""
    if not isinstance(old, CategoricalFeature) or old.date or not (new.date or new.unit):
        return False
    try:
        for category in old.categories:
            new.encode_input(category)
    except InputError:
        return False
    return True


def _has_disjoint_categories(old: Feature, new: Feature) -> bool:
    if not (isinstance(old, CategoricalFeature) and isinstance(new, CategoricalFeature)):
        return False
    old_keys, new_keys = (
        {make_match_key(value) for value in feature.categories if isinstance(value, str)}
        for feature in (old, new)
    )
    return bool(old_keys and new_keys) and old_keys.isdisjoint(new_keys)


def _format_values(values: Iterable[object]) -> str:
    items = list(values)
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(format_value, items[:_MAX_LISTED_ITEMS])) + suffix
