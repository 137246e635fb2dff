"""Small, interpretable rule bases, found by cost-sensitive genetic search."""

from ruleengine.core.registry import LearningMethod

METHOD = LearningMethod(
    learner="ruleengine.compact.learner:CompactLearner",
    estimator="ruleengine.compact.classifier:CompactClassifier",
    kind="rules",
    weights="fixed-rules",
    warmup="ruleengine.compact.learner:warm_up_kernels",
    sql_scorer="ruleengine.compact.sql:build_scores",
)
