"""Chi's method, in which each example generates the rule of its best-matching labels."""

from ruleengine.core.registry import LearningMethod

METHOD = LearningMethod(
    learner="ruleengine.chi.learner:ChiLearner",
    estimator="ruleengine.chi.classifier:ChiClassifier",
    kind="rules",
    warmup="ruleengine.chi.learner:warm_up_kernels",
    rule_regrower="ruleengine.chi.regrowth:regrow_rules",
)
