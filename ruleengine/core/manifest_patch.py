"""The difference between two manifests, as absolute values by path.

Patches merge with `|`: applying the merged patch equals applying each in turn. The paths are a
stored format, which `docs/formats.md` describes.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json, to_json

from ruleengine.core.copy_on_write import compute_updates, update_sequence
from ruleengine.core.features import CategoricalFeature, Feature, FrozenModel
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import JsonScalar, Scalar
from ruleengine.utils.errors import ModelFormatError, format_value

type ManifestPatch = dict[str, str]  # JSON text by path, such as "features/3/categories/17"

_FIELD_PATTERN = re.compile(r"(?:features/(0|[1-9][0-9]*)/)?(?!features$)([a-z_]+)")
_LIST_FIELDS = frozenset(["classes", "categories", "rare_counts", "groups"])
_CATEGORIES_ADAPTER: TypeAdapter[dict[int, Scalar]] = TypeAdapter(dict[int, JsonScalar])
_COUNTS_ADAPTER = TypeAdapter(dict[int, int | None])


def compute_manifest_patch(previous: Manifest, manifest: Manifest) -> ManifestPatch:
    """Return the patch that turns `previous` into `manifest`, which must be its extension."""
    patch = dict(_iter_changed_values(previous, manifest))
    for index, (old, new) in enumerate(zip(previous.features, manifest.features, strict=True)):
        if new is not old:
            values = _iter_changed_values(old, new)
            patch |= {f"features/{index}/{path}": text for path, text in values}
    return patch


def _iter_changed_values(previous: FrozenModel, record: FrozenModel) -> Iterator[tuple[str, str]]:
    for name in type(record).model_fields:
        old_value, value = getattr(previous, name), getattr(record, name)
        if value is old_value or name == "features":
            continue
        if name not in _LIST_FIELDS:
            # JSON is compared, because 1 equals 1.0, and the order of keys is stored.
            if (text := to_json(value)) != to_json(old_value):
                yield name, text.decode()
            continue
        if name == "rare_counts":
            updates = _compute_count_updates(previous, record)
        else:
            updates = compute_updates(old_value, value)
        for index, item in updates.items():
            yield f"{name}/{index}", to_json(item).decode()


def _compute_count_updates(previous: Any, feature: Any) -> dict[int, Any]:
    updates = compute_updates(previous.count_column, feature.count_column)
    old_length = len(previous.categories)
    return {
        index: count for index, count in updates.items() if count is not None or index < old_length
    }


class _RecordPatch:
    """The decoded values for the manifest itself, or for one feature."""

    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self.items: dict[str, dict[int, Any]] = defaultdict(dict)  # by list field, then by index

    def resolve_fields(self, record: FrozenModel) -> dict[str, Any]:
        """Return the new value of each changed field of `record`."""
        lists: Mapping[str, Sequence[Any]] = vars(record)
        if unknown_names := self.items.keys() - type(record).model_fields.keys():
            raise ValueError(f"there is no list {format_value(min(unknown_names))}")
        return self.fields | {
            name: tuple(update_sequence(lists[name], items)) for name, items in self.items.items()
        }


def apply_manifest_patch(manifest: Manifest, patch: ManifestPatch) -> Manifest:
    """Return `manifest` with `patch` applied, or raise `ModelFormatError` if that is invalid."""
    if not patch:
        return manifest
    try:
        records = _parse_patch(patch, len(manifest.features))
        fields = records.pop(None, _RecordPatch()).resolve_fields(manifest)
        features = tuple(
            _patch_feature(feature, records[index]) if index in records else feature
            for index, feature in enumerate(manifest.features)
        )
        return manifest.copy_with(features=features, **fields)
    except ValidationError as error:
        raise ModelFormatError.from_validation(error) from None
    except ValueError as error:
        raise ModelFormatError(f"the manifest patch is invalid: {error}") from None


def _parse_patch(patch: ManifestPatch, feature_count: int) -> dict[int | None, _RecordPatch]:
    """Return the values by feature index. The key `None` has those of the manifest itself."""
    records: dict[int | None, _RecordPatch] = defaultdict(_RecordPatch)

    @cache  # a merged patch may have a million paths, but few fields
    def find_field(field_path: str, is_list: bool) -> tuple[_RecordPatch, str]:
        match = _FIELD_PATTERN.fullmatch(field_path)
        if (
            not match
            or (match[2] in _LIST_FIELDS) != is_list
            or int(match[1] or 0) >= feature_count
        ):
            kind = "list" if is_list else "field"
            raise ValueError(f"there is no {kind} {format_value(field_path)}")
        return records[int(match[1]) if match[1] else None], match[2]

    values = from_json(f"[{','.join(patch.values())}]")
    for path, value in zip(patch, values, strict=True):
        field_path, _, last_part = path.rpartition("/")
        if last_part.isdecimal() and str(index := int(last_part)) == last_part:
            record, name = find_field(field_path, True)
            record.items[name][index] = value
        else:
            record, name = find_field(path, False)
            record.fields[name] = value
    return records


def _patch_feature(feature: Feature, patch: _RecordPatch) -> Feature:
    if isinstance(feature, CategoricalFeature):
        feature = feature.with_changes(
            _CATEGORIES_ADAPTER.validate_python(patch.items.pop("categories", {})),
            _COUNTS_ADAPTER.validate_python(patch.items.pop("rare_counts", {}), strict=True),
        )
    fields = patch.resolve_fields(feature)
    return feature.copy_with(**fields) if fields else feature
