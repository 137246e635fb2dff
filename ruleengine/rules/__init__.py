"""Winning-rule bases from any learner: inference, explanations and the JSON format."""

from ruleengine.core.registry import ModelKind

KIND = ModelKind(
    builder="ruleengine.rules.model:RuleBase.from_changes",
    sample_builder="ruleengine.rules.warmup:build_sample_model",
    warmup="ruleengine.rules.warmup:warm_up_rule_kernels",
    printer="ruleengine.rules.export:format_rule_base",
    transfer_adapter="ruleengine.rules.training.transfer:ADAPTER",
    category_counter="ruleengine.rules.migration:count_categories",
    json_loader="ruleengine.rules.json_format:parse_rule_base",
    online_loader="ruleengine.rules.online.model:OnlineRuleBase",
)
