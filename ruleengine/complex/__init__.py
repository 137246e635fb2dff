"""Complex fuzzy rules and the complex fuzzy rule graph (Huong and Lan, 2024)."""

from ruleengine.core.registry import LearningMethod, ModelKind

KIND = ModelKind(
    builder="ruleengine.complex.model:ComplexModel",
    sample_builder="ruleengine.complex.warmup:build_sample_model",
    warmup="ruleengine.complex.warmup:warm_up_complex_kernels",
    printer="ruleengine.complex.model:format_model_lines",
    category_counter="ruleengine.complex.migration:count_categories",
    transfer_adapter="ruleengine.complex.transfer:ADAPTER",
)
METHOD = LearningMethod(
    learner="ruleengine.complex.learner:ComplexLearner",
    estimator="ruleengine.complex.classifier:ComplexFuzzyClassifier",
    kind="complex",
)
