"""Builds a `RuleBase` from a learner's `RuleSet`, applying class weights and the rule limit."""

from typing import NamedTuple

from ruleengine.core.manifest import Manifest
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.rules.kernels.layout import build_layout
from ruleengine.rules.model import RuleBase
from ruleengine.rules.rule_set import RuleSet
from ruleengine.rules.settings import KIND, RuleSettings
from ruleengine.rules.table import RuleTable
from ruleengine.utils.typing import Float64Array


class RuleBaseBuilder(NamedTuple):
    """The user's settings that apply to a rule base, whichever candidate produced its rules."""

    base_manifest: Manifest
    settings: RuleSettings
    class_weights: Float64Array  # (class_count,)
    max_rules: int | None

    def build_from_dataset(self, rule_set: RuleSet, dataset: Dataset) -> RuleBase:
        class_totals = dataset.compute_class_totals(len(self.class_weights))
        return self.build_from_totals(rule_set, class_totals)

    def build_from_totals(self, rule_set: RuleSet, class_totals: Float64Array) -> RuleBase:
        """Build the rule base. Neither argument may include the class weights yet."""
        weighted_totals = class_totals * self.class_weights
        rule_set = rule_set.apply_class_weights(self.class_weights)
        rule_set = rule_set.select_top_rules(self.max_rules)

        training_info = self.settings.learning.copy()
        training_info["weights"] = rule_set.weighting
        training_info["class_weights"] = self.class_weights.tolist()
        settings = self.settings.model_copy(
            update={"rivals": rule_set.penalty_divisor, "learning": training_info}
        )
        input_names = self.base_manifest.input_names
        source_names = tuple(feature.input_name for feature in rule_set.features)
        manifest = Manifest(
            kind=KIND,
            features=tuple(rule_set.features),
            classes=self.base_manifest.classes,
            settings=settings.model_dump(),
            inputs=() if input_names == source_names else input_names,
        )
        layout = build_layout(manifest.features)
        table = RuleTable(
            manifest, layout, rule_set.packed_antecedents, rule_set.rule_stats, weighted_totals
        )
        return RuleBase(table)
