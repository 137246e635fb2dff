"""Compiles the rule kernels by running small rule bases through every operation."""

import json
from typing import Any

import numpy as np

from ruleengine.core.model import EditableRuleModel, RuleFilter, require_editable
from ruleengine.core.persistence import build_model
from ruleengine.core.warmup import WarmupCallback
from ruleengine.rules.json_format import parse_rule_base

_LOAD_FEATURE = {"name": "load", "labels": {"low": 0, "medium": 5, "high": 10}}
_REGION_FEATURE = {"name": "region", "categories": ["north", "south"]}
_COMPLETE_RULE = {"if": {"load": "high", "region": "north"}, "then": "alert", "weight": 0.9}
_PARTIAL_RULE = {"if": {"load": "medium"}, "then": "ok", "weight": 0.8}
_EDIT = _COMPLETE_RULE | {"if": {"load": "high", "region": "south"}}
_RULE_BASE_SPEC = {
    "features": [_LOAD_FEATURE, _REGION_FEATURE],
    "classes": ["ok", "alert"],
    "rules": [_COMPLETE_RULE, _PARTIAL_RULE],
}

# Overrides of `_RULE_BASE_SPEC` that select different indexes.
_VARIANTS: tuple[dict[str, Any], ...] = (
    {},
    {"rules": [_COMPLETE_RULE]},
    {"rules": [_COMPLETE_RULE | {"if": {"load": {"to": "medium"}}}]},
    {"features": [_LOAD_FEATURE | {"reach": 2}, _REGION_FEATURE]},
    {"features": [_LOAD_FEATURE | {"impute": 10, "missing": True}, _REGION_FEATURE]},
    {"weights": "fixed-rules"},  # selects a different update rule
)


def build_sample_model() -> EditableRuleModel:
    return _build_variant_model({"rules": [_COMPLETE_RULE]})


def warm_up_rule_kernels(warm_up_model: WarmupCallback) -> None:
    for variant in _VARIANTS:
        model = _build_variant_model(variant)
        apply_change = warm_up_model(model)
        apply_change(model.compute_edit([_EDIT]))
        # The missing value triggers a scan for the edited rule.
        model.classify_rows(np.array([[np.nan, 1.0]]), probabilities=True)
        model.migrate_pinned_rules(_build_variant_model(variant))
        cursor = model.list_rules(RuleFilter(), None, 1).cursor
        model.list_rules(RuleFilter("ok", "load", True), cursor, 1)
        apply_change(model.compute_edit([{"if": _EDIT["if"], "delete": True}]))


def _build_variant_model(variant: dict[str, Any]) -> EditableRuleModel:
    changes = parse_rule_base(json.dumps(_RULE_BASE_SPEC | variant).encode())
    return require_editable(build_model(changes).to_online_model())
