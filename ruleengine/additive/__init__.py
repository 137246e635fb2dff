"""Additive rule bases, in which every rule that fires adds its contribution to the class scores."""

from ruleengine.core.registry import LearningMethod, ModelKind

KIND = ModelKind(
    builder="ruleengine.additive.model:AdditiveModel",
    sample_builder="ruleengine.additive.warmup:build_sample_model",
    warmup="ruleengine.additive.warmup:warm_up_additive_kernels",
    has_counterfactuals=True,
    printer="ruleengine.additive.listing:format_model_lines",
    transfer_adapter="ruleengine.additive.transfer:ADAPTER",
    grid_builder="ruleengine.additive.grids:build_score_grids",
)
METHOD = LearningMethod(
    learner="ruleengine.additive.learner:AdditiveLearner",
    estimator="ruleengine.additive.classifier:AdditiveClassifier",
    kind="additive",
    warmup="ruleengine.additive.warmup:warm_up_training_kernels",
    sql_scorer="ruleengine.additive.sql:build_scores",
)
