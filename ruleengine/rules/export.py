"""Export of a rule base as JSON, as a Markdown table or as plain text."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import batched, islice
from typing import Any

import numpy as np

from ruleengine.core.changes import PackedCodes
from ruleengine.core.features import CategoricalFeature, Feature
from ruleengine.core.manifest import FORMAT_VERSION
from ruleengine.core.scalars import Scalar, escape_unprintable, format_scalar
from ruleengine.jit.hashing import find_first_occurrences
from ruleengine.rules.conditions import ConditionCodec
from ruleengine.rules.explanation import DecodedRule
from ruleengine.rules.json_format import (
    CATEGORICAL_KEYS,
    CONTINUOUS_KEYS,
    SETTING_KEYS,
    make_pinned_stats,
)
from ruleengine.rules.json_statistics import RuleBaseChecksum, serialize_entry
from ruleengine.rules.kernels.layout import ANY, get_first_group_term, unpack_feature
from ruleengine.rules.kernels.statistics import FIRST_SUM, LOG2_SCALE
from ruleengine.rules.model import RuleBase
from ruleengine.rules.settings import RuleSettings
from ruleengine.rules.table import RuleTable, argsort_by_code, decode_codes, encode_flags, is_pinned
from ruleengine.rules.text import RuleFormatter, format_example_count
from ruleengine.utils.typing import Float64Array, Int64Array

_BATCH_SIZE = 4096
_LEARNING_KEYS = ("weights", "class_weights")  # keys of `learning` that are written at top level

# Markup, HTML, formulas and autolinks. An underscore inside a word is not markup.
_MARKDOWN_SYNTAX_PATTERN = re.compile(
    r"[\\`*\[\]<>|~&$@:#]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE
)


def serialize_rule(rule: DecodedRule, codecs: list[ConditionCodec]) -> dict[str, Any]:
    conditions = {
        codec.feature_name: codec.serialize_term(term)
        for codec, term in zip(codecs, rule.terms, strict=True)
        if term != ANY
    }
    spec = {"if": conditions, "then": rule.consequent, "weight": rule.weight}
    return spec | {"withheld": True} if rule.is_withheld else spec


def iter_json_lines(model: RuleBase, rules: Iterable[DecodedRule]) -> Iterator[str]:
    """Yield a JSON rule base with the given `rules` of `model`, one feature or rule per line.

    If they are all of `model.iter_rules()`, the rules of weight 0 are added, so the copy is exact.
    """
    manifest, table = model.manifest, model.table
    rule_indices, inactive_indices = _select_entries(model, rules)
    antecedents = table.packed_antecedents[np.concatenate([rule_indices, inactive_indices])]
    feature_specs = [
        _serialize_feature(feature) | _serialize_groups(table, antecedents, feature_index)
        for feature_index, feature in enumerate(manifest.features)
    ]
    codecs = list(map(ConditionCodec, manifest.features))
    checksum = RuleBaseChecksum(manifest.classes, feature_specs)
    learning = {
        key: value for key, value in model.settings.learning.items() if key not in _LEARNING_KEYS
    }
    needs_statistics = bool(learning or table.drift or len(inactive_indices))

    def iter_rule_specs() -> Iterator[dict[str, Any]]:
        nonlocal needs_statistics
        for rule, rule_index in zip(model.decode_rules(rule_indices), rule_indices, strict=True):
            spec = serialize_rule(rule, codecs)
            if rule.is_edited:
                spec["edited"] = True
            if model.explainer.is_private(rule):  # stays private if an edit to the JSON pins it
                spec["withheld"] = True
            if not needs_statistics:
                needs_statistics = not _can_derive_stats(model, rule, table.rule_stats[rule_index])
            checksum.add_value(spec)
            yield spec

    yield _dump_json(_serialize_header(model))[:-1] + ","
    yield from _iter_json_array_lines("features", feature_specs, ",")
    # The last line's suffix depends on `needs_statistics`, which is known only after all rules.
    lines = _iter_json_array_lines("rules", iter_rule_specs(), "")
    last_line = next(lines)
    for line in lines:
        yield last_line
        last_line = line
    yield last_line + ("," if needs_statistics else "}")
    if needs_statistics:
        header = {"checksum": checksum.to_hex(), "drift": table.drift, "learning": learning}
        yield f' "statistics": {_dump_json(header)[:-1]},'
        entry_specs = (serialize_entry(table.rule_stats[index]) for index in rule_indices)
        yield from _iter_json_array_lines("entries", entry_specs, ",")
        inactive_rules = model.decode_rules(inactive_indices)
        inactive_specs = (
            {
                "if": serialize_rule(rule, codecs)["if"],
                "entry": serialize_entry(table.rule_stats[index]),
            }
            for rule, index in zip(inactive_rules, inactive_indices, strict=True)
        )
        yield from _iter_json_array_lines("inactive", inactive_specs, "}}")


def _select_entries(model: RuleBase, rules: Iterable[DecodedRule]) -> tuple[Int64Array, Int64Array]:
    """Return the table rows to write under the key `rules`, and those for the key `inactive`."""
    table = model.table
    firing_count = model.index.search_tree.firing_count
    codes = (bytes.fromhex(rule.id) for rule in rules)
    chunks = (
        decode_codes(table.layout, PackedCodes.from_list(list(code_batch)))
        for code_batch in batched(codes, _BATCH_SIZE, strict=False)
    )
    # The table's antecedents come first, so the first occurrence of a rule is its table row.
    first_indices = find_first_occurrences(np.concatenate([table.packed_antecedents, *chunks]))
    rule_indices = first_indices[len(table.packed_antecedents) :].astype(np.int64)
    if len(rule_indices) < firing_count:
        return rule_indices, rule_indices[:0]
    zero_weight_indices = firing_count + argsort_by_code(table.packed_antecedents[firing_count:])
    pinned_mask = is_pinned(table.rule_stats)[zero_weight_indices]
    rule_indices = np.concatenate([rule_indices, zero_weight_indices[pinned_mask]])
    return rule_indices, zero_weight_indices[~pinned_mask]


def _can_derive_stats(model: RuleBase, rule: DecodedRule, stats: Float64Array) -> bool:
    """Return whether the parser derives exactly `stats` from the rule's class and weight."""
    flags = encode_flags(edited=rule.is_edited, withheld=rule.is_withheld)
    if not rule.is_pinned or stats[LOG2_SCALE] != flags:
        return False
    consequents = [(rule.consequent, rule.weight)]
    (derived_stats,) = make_pinned_stats(model.manifest.classes, consequents, model.settings.rivals)
    return np.array_equal(derived_stats[FIRST_SUM:], stats[FIRST_SUM:])


def _serialize_header(model: RuleBase) -> dict[str, Any]:
    """Return the keys that precede `features`, omitting optional ones at their defaults."""
    manifest = model.manifest
    class_totals = model.table.class_totals
    settings = model.settings.model_dump()
    defaults = RuleSettings().model_dump()
    header = {
        "format": FORMAT_VERSION,
        "t_norm": settings["t_norm"],
        "fallback": settings["fallback"],
        "classes": manifest.classes,
    }
    header |= {key: settings[key] for key in SETTING_KEYS if settings[key] != defaults[key]}
    optional_fields = {key: manifest.training_info.get(key) for key in _LEARNING_KEYS} | {
        "class_totals": class_totals.tolist() if class_totals.any() else None,
        "inputs": manifest.inputs,
    }
    return header | {key: value for key, value in optional_fields.items() if value}


def _serialize_feature(feature: Feature) -> dict[str, Any]:
    spec: dict[str, Any] = {"name": feature.name}
    if isinstance(feature, CategoricalFeature):
        spec["categories"] = tuple(feature.categories)
    else:
        if feature.is_strong_partition:
            spec["labels"] = {label.name: label.peak for label in feature.labels}
        else:
            spec["labels"] = {
                label.name: [label.left, label.peak, label.right] for label in feature.labels
            }
        spec["range"] = [feature.low, feature.high]
    optional_keys = CATEGORICAL_KEYS | CONTINUOUS_KEYS | {"missing"}
    return spec | feature.model_dump(mode="json", include=optional_keys, exclude_defaults=True)


def _serialize_groups(
    table: RuleTable, antecedents: Int64Array, feature_index: int
) -> dict[str, Any]:
    """Return the feature's `groups` key, unless the parser derives the same list from the rules."""
    feature = table.manifest.features[feature_index]
    if not feature.groups:
        return {}
    group_terms = get_first_group_term(feature) + np.arange(len(feature.groups))
    used_terms = unpack_feature(table.layout, antecedents, feature_index)
    if np.isin(group_terms, used_terms).all() and list(feature.groups) == sorted(feature.groups):
        return {}
    return {"groups": list(map(ConditionCodec(feature).serialize_term, group_terms.tolist()))}


def _dump_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _iter_json_array_lines(key: str, items: Iterable[object], suffix: str) -> Iterator[str]:
    line = f' "{key}": ['
    separator = ""
    for item in items:
        yield line + separator
        line = f"  {_dump_json(item)}"
        separator = ","
    yield f"{line}]{suffix}"


def escape_markdown(text: str) -> str:
    r"""Escape `text` so that a table cell renders it literally.

    >>> print(escape_markdown("<b>petal_width</b> | _x_"))
    \<b\>petal_width\</b\> \| \_x\_
    """
    return _MARKDOWN_SYNTAX_PATTERN.sub(r"\\\g<0>", escape_unprintable(text))


def iter_markdown_lines(rules: Iterable[tuple[Iterable[str], Scalar, float, str]]) -> Iterator[str]:
    """Yield a table of `rules`, each of which is (conditions, class, weight, example count)."""
    yield "| | If | Then | Weight | Examples |"
    yield "|--:|---|---|--:|--:|"
    for rank, (conditions, consequent, weight, example_count) in enumerate(rules, 1):
        antecedent = " **and** ".join(map(escape_markdown, conditions))
        class_name = escape_markdown(format_scalar(consequent))
        yield f"| {rank} | {antecedent} | {class_name} | {weight:.3g} | {example_count} |"


def format_rule_base(model: RuleBase, output_format: str, limit: int | None) -> Iterable[str]:
    """Return the output lines of `fuzzyserve rules` for the first `limit` rules."""
    rules = islice(model.iter_rules(), limit)
    if output_format == "json":
        return iter_json_lines(model, rules)
    if output_format == "markdown":
        format_conditions = RuleFormatter(model.manifest.features).format_conditions
        return iter_markdown_lines(
            (
                format_conditions(rule.terms),
                rule.consequent,
                rule.weight,
                format_example_count(rule.example_count),
            )
            for rule in rules
        )
    return map(model.describe_rule, rules)
