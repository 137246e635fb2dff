"""Chooses between an additive model and Chi's rule base, on held-out rows."""

from ruleengine.core.registry import LearningMethod

METHOD = LearningMethod(
    learner="ruleengine.auto.learner:AutoLearner",
    estimator="ruleengine.auto.classifier:AutoClassifier",
    kind=None,
    delegates=("additive", "chi"),
)
