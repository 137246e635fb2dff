"""Validation of a user's edits to single rules, and their conversion to a change."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, Strict, StrictBool, ValidationError, model_validator

from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.features import ContinuousFeature, FrozenModel
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import JsonScalar
from ruleengine.jit.hashing import find_first_occurrences
from ruleengine.rules.conditions import ConditionSpec
from ruleengine.rules.explanation import RuleArrays, RuleExplainer
from ruleengine.rules.json_format import make_pinned_stats, pack_conditions
from ruleengine.rules.kernels.layout import AntecedentLayout, build_layout
from ruleengine.rules.kernels.segments import find_entries, repack_antecedents
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, FIRST_SUM, LOG2_SCALE
from ruleengine.rules.online.state import OnlineState
from ruleengine.rules.table import decode_codes, encode_codes, encode_flags, get_weights, is_pinned
from ruleengine.utils.errors import InputError, RowError, format_value
from ruleengine.utils.typing import Float64Array, Int64Array


class RuleEdit(FrozenModel):
    conditions: dict[str, ConditionSpec] | None = Field(default=None, alias="if")
    id: Annotated[str, Field(pattern="^([0-9a-fA-F]{2})+$")] | None = None
    then: JsonScalar | None = None
    weight: Annotated[float, Strict(), Field(ge=0, le=1)] | None = None
    delete: StrictBool = False
    release: StrictBool = False
    withheld: StrictBool = False

    @model_validator(mode="after")
    def _check_operation(self) -> Self:
        if (self.conditions is None) == (self.id is None):
            raise ValueError('an edit names its rule by either "if" or "id"')
        is_update = self.then is not None or self.weight is not None
        if [is_update, self.delete, self.release].count(True) != 1:
            raise ValueError(
                'an edit must have exactly one operation: an update with "then" or "weight", '
                '"delete", or "release"'
            )
        if self.withheld and self.id is not None:
            raise ValueError('"withheld" requires "if"; an edit by "id" preserves redaction')
        return self


def parse_edits(raw_edits: Sequence[object]) -> list[RuleEdit]:
    edits = []
    for edit_index, raw_edit in enumerate(raw_edits):
        try:
            edits.append(RuleEdit.model_validate(raw_edit))
        except ValidationError as error:
            input_error = InputError.from_validation(error)
            raise RowError(edit_index, str(input_error), input_error.field) from None
    return edits


def _resolve_antecedents(
    state: OnlineState, edits: list[RuleEdit]
) -> tuple[Manifest, AntecedentLayout, Int64Array]:
    """Return the manifest as extended by `edits`, its layout, and each edit's packed antecedent."""
    antecedent_specs = [edit.conditions or {} for edit in edits]
    manifest, antecedents = pack_conditions(state.manifest, antecedent_specs)
    layout = state.layout if manifest is state.manifest else build_layout(manifest.features)
    for edit_index, edit in enumerate(edits):
        if edit.id is not None:
            codes = PackedCodes.from_list([bytes.fromhex(edit.id)])
            try:
                antecedents[edit_index] = decode_codes(layout, codes)
            except InputError:
                message = f"no rule has the id {format_value(edit.id)}"
                raise RowError(edit_index, message, "id") from None
    first_indices = find_first_occurrences(antecedents)
    duplicate_indices = np.flatnonzero(first_indices != np.arange(len(antecedents)))
    if len(duplicate_indices):
        edit_index = int(duplicate_indices[0])
        raise RowError(edit_index, f"edit {first_indices[edit_index]} is to the same rule", "if")
    return manifest, layout, antecedents


def _compute_edited_stats(
    state: OnlineState, explainer: RuleExplainer, edit: RuleEdit, entry: int
) -> Float64Array:
    """Return the rule's statistics after `edit`. `entry` is negative if the rule does not exist."""
    if entry < 0 and edit.then is None:
        remedy = "" if edit.weight is None else ', so it needs "then"'
        raise ValueError(f"there is no such rule{remedy}")
    classes = state.manifest.classes
    consequent = edit.then
    weight = 1.0
    is_withheld = edit.withheld
    if entry >= 0:
        rule_arrays = RuleArrays(*state.gather_rules(np.array([entry])))
        stats = rule_arrays.rule_stats[0]
        if edit.id is not None:  # the user did not supply the conditions, which may be private
            (rule,) = explainer.decode_rules(rule_arrays, np.arange(1))
            is_withheld = explainer.is_private(rule)
        if edit.release and is_pinned(stats):
            stats[LOG2_SCALE] = 0.0
            stats[EXAMPLE_COUNT] = 1.0
        if edit.release or edit.delete:
            return np.asarray(stats)
        if consequent is None:
            consequent = classes[rule_arrays.consequents[0]]
        weight = float(get_weights(rule_arrays.rules)[0]) or 1.0
    if edit.weight is not None:
        weight = edit.weight
    stats = make_pinned_stats(classes, [(consequent, weight)], state.segments.penalty_divisor)[0]
    stats[LOG2_SCALE] = encode_flags(edited=True, withheld=is_withheld)
    return np.asarray(stats)


def compute_edit_change(
    state: OnlineState, explainer: RuleExplainer, raw_edits: Sequence[object]
) -> Change:
    edits = parse_edits(raw_edits)
    manifest, layout, antecedents = _resolve_antecedents(state, edits)
    # An antecedent with a term that the current layout lacks cannot have an entry yet.
    current_antecedents, is_representable = repack_antecedents(layout, antecedents, state.layout)
    entries = np.where(is_representable, find_entries(state.kernel_args, current_antecedents), -1)
    rule_stats = np.empty((len(edits), FIRST_SUM + len(manifest.classes)))
    for edit_index, (edit, entry) in enumerate(zip(edits, entries.tolist(), strict=True)):
        try:
            rule_stats[edit_index] = _compute_edited_stats(state, explainer, edit, entry)
        except RowError as error:
            raise RowError(edit_index, error.reason, error.field) from None
        except ValueError as error:
            raise RowError(edit_index, str(error), "id" if edit.id else "if") from None
    is_deleted = np.array([edit.delete for edit in edits], np.bool_)
    return Change(
        None if manifest is state.manifest else manifest,
        encode_codes(layout, antecedents[~is_deleted]),
        rule_stats[~is_deleted],
        encode_codes(layout, antecedents[is_deleted]),
    )


def require_same_labels(rule_specs: list[dict[str, Any]], old: Manifest, new: Manifest) -> None:
    """Raise `RowError` if a rule names a label whose shape differs between `old` and `new`.

    Such a label would silently change the meaning of the rule.
    """
    old_features = _get_continuous_features(old)
    new_features = _get_continuous_features(new)
    for rule_index, spec in enumerate(rule_specs):
        for name in spec["if"].keys() & old_features.keys() & new_features.keys():
            condition = spec["if"][name]
            label_names = condition.values() if isinstance(condition, dict) else [condition]
            has_same_radius = old_features[name].reach == new_features[name].reach
            new_labels = set(new_features[name].labels)
            for label in old_features[name].labels:
                if label.name in label_names and not (has_same_radius and label in new_labels):
                    raise RowError(
                        rule_index,
                        f"{format_value(name)} has no label {format_value(label.name)} of the "
                        "same shape",
                    )


def _get_continuous_features(manifest: Manifest) -> dict[str, ContinuousFeature]:
    return {
        feature.name: feature
        for feature in manifest.features
        if isinstance(feature, ContinuousFeature)
    }
