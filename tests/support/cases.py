"""Rule bases that are the worst case of one inference algorithm."""

import numpy as np

from ruleengine.rules.model import RuleBase
from tests.support.datasets import make_grid_classifier


def copy_with_algorithm(model, algorithm):
    settings = model.manifest.settings | {"algorithm": algorithm}
    manifest = model.manifest.model_copy(update={"settings": settings})
    return RuleBase(model.table._replace(manifest=manifest))


def make_scan_worst_case(rule_count, row_count):
    """Many rules over few features, so that an example's own antecedent is nearly always one."""
    rng = np.random.default_rng(0)
    X = rng.random((2 * rule_count, 5))
    model = make_grid_classifier(round(rule_count**0.2), partition="uniform").fit(X, X[:, 0] > 0.5)
    return model.model_, rng.random((row_count, 5))


def make_search_worst_case(rule_count, row_count):
    """Rules of equal weight over many features, and examples that fit every label equally.

    No bound prunes a branch, so the search visits the whole tree as well as every rule.
    """
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (rule_count, 40)).astype(float)
    model = make_grid_classifier(2, ranges=[(0, 1)] * 40).fit(X, X[:, 0])
    return model.model_, np.full((row_count, 40), 0.5)
