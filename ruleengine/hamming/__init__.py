"""FSL-BM (Kowsari et al., 2017): a vote among the records within a Hamming distance."""

from ruleengine.core.registry import LearningMethod, ModelKind

KIND = ModelKind(
    builder="ruleengine.hamming.model:HammingModel.from_changes",
    sample_builder="ruleengine.hamming.warmup:build_sample_model",
    warmup="ruleengine.hamming.warmup:warm_up_hamming_kernels",
    explanation_key="neighbourhood",
    uses_voting=True,
    category_counter="ruleengine.hamming.migration:count_categories",
)
METHOD = LearningMethod(
    learner="ruleengine.hamming.learner:HammingLearner",
    estimator="ruleengine.hamming.classifier:HammingClassifier",
    kind="hamming",
)
