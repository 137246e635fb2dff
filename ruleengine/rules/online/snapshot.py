"""Converts an `OnlineState` to built-in and NumPy types and back, with its indexes.

Rebuilding the indexes would reorder the entries, on which evictions and the drift test depend.
"""

from typing import Any

from ruleengine.core.changes import Change
from ruleengine.core.model import LearningState
from ruleengine.rules.kernels.layout import build_layout
from ruleengine.rules.model import RuleBase
from ruleengine.rules.online.drift import DriftMonitor, DriftReference, Observations
from ruleengine.rules.online.state import OnlineState
from ruleengine.rules.table import RuleTable, get_packed_antecedents
from ruleengine.utils.snapshots import dump_tuples, load_tuples

_OBSERVATION_FIELDS = ("chunks", "window", "history")


def dump_online_state(state: OnlineState) -> LearningState:
    base = state.base
    return {
        "base_manifest": Change(base.manifest).to_bytes(),  # may be older than the state's
        "base_totals": (base.table.class_totals, base.table.drift),
        "base_index": dump_tuples(base.index),
        "stack_depth": base.stack_depth,
        "segments": dump_tuples(state.segments),
        "monitor": _dump_monitor(state.monitor),
        "run_state": state.run_state,
    }


def load_online_state(template: OnlineState, data: LearningState) -> OnlineState:
    """Invert `dump_online_state`. `template` supplies the manifest and the types."""
    manifest = Change.from_bytes(data["base_manifest"]).manifest
    assert manifest
    index = load_tuples(template.base.index, data["base_index"])
    antecedents = get_packed_antecedents(index.search_tree.rules)
    layout = build_layout(manifest.features)
    table = RuleTable(manifest, layout, antecedents, index.rule_stats, *data["base_totals"])
    base = RuleBase(table, (index, data["stack_depth"]))
    state = OnlineState(template.manifest, base, load_tuples(template.segments, data["segments"]))
    state.monitor = _load_monitor(data["monitor"])
    state.run_state = data["run_state"]
    return state


def _dump_monitor(monitor: DriftMonitor) -> dict[str, Any]:
    blocks = {name: list(map(tuple, getattr(monitor, name))) for name in _OBSERVATION_FIELDS}
    return vars(monitor) | blocks | {"reference": dump_tuples(monitor.reference)}


def _load_monitor(data: dict[str, Any]) -> DriftMonitor:
    blocks = {name: tuple(map(Observations._make, data[name])) for name in _OBSERVATION_FIELDS}
    monitor = DriftMonitor()
    vars(monitor).update(data | blocks)
    monitor.reference = data["reference"] and DriftReference(**data["reference"])
    return monitor
