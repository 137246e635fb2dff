"""Gives another version the pinned rules of the active one."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.model import (
    EditableRuleModel,
    OnlineModel,
    count_pinned_rules,
    require_editable,
)
from ruleengine.utils.errors import InputError


class PinMigration(NamedTuple):
    rule_count: int
    change: Change
    unpin_edits: list[object]

    def commit_changes(
        self, successor: OnlineModel, commit_change: Callable[[Change], None]
    ) -> None:
        """`commit_change` must also apply the change to `successor`."""
        if self.rule_count:
            commit_change(self.change)
        if self.unpin_edits:
            commit_change(require_editable(successor).compute_edit(self.unpin_edits))


def plan_pin_migration(
    active: OnlineModel, successor: OnlineModel, has_same_lineage: bool
) -> PinMigration:
    """With `has_same_lineage`, `successor` also loses the pinned rules that `active` has lost."""
    rule_count = count_pinned_rules(active)
    change = require_editable(active).migrate_pinned_rules(successor) if rule_count else Change()
    edits = []
    if has_same_lineage and count_pinned_rules(successor):
        edits = _compute_unpin_edits(active, require_editable(successor), change.codes)
    return PinMigration(rule_count, change, edits)


def _compute_unpin_edits(
    active: OnlineModel, successor: EditableRuleModel, migrated_codes: PackedCodes
) -> list[object]:
    """Return an edit for each pinned rule of `successor` that is not in `migrated_codes`.

    The edit releases the rule if `active` still has it, and deletes it otherwise.
    """
    pinned_codes = successor.migrate_pinned_rules(successor).codes.to_list()
    stale_codes = set(pinned_codes).difference(migrated_codes.to_list())
    released_codes = set[bytes]()
    if stale_codes:
        with suppress(InputError):  # `active` cannot express the rules, so it has none of them
            active_codes = successor.migrate_pinned_rules(active).codes
            existing_codes = set(active.get_entries(active_codes).codes.to_list())
            pairs = zip(pinned_codes, active_codes.to_list(), strict=True)
            released_codes = {code for code, active_code in pairs if active_code in existing_codes}
    return [
        {"id": code.hex(), "release" if code in released_codes else "delete": True}
        for code in sorted(stale_codes)
    ]
