"""The compact learners as a scikit-learn estimator."""

from typing import Any

from ruleengine.compact.learner import CompactLearner
from ruleengine.estimators.base import RuleClassifier
from ruleengine.model_selection.evaluation import evaluate_model
from ruleengine.preprocessing.dataset import validate_sample_weight
from ruleengine.preprocessing.schema_inference import infer_classes
from ruleengine.utils.parallel import limit_threads


class CompactClassifier(CompactLearner, RuleClassifier):
    """A few short rules, selected by genetic search to minimize the weighted error.

    Parameters
    ----------
    max_rules : int, default=None
        The maximum number of rules, from 1 to 500. By default 16 + 2 * n_classes;
        6 + 2 * n_classes for few rows; 20 for "michigan".
    search : {"auto", "michigan"}, default="auto"
        "auto" mines candidate rules, selects a subset and tunes its labels. "michigan" is the
        weighted Michigan genetic algorithm, in which each individual is one rule.
    labels : int or "auto", default="auto"
        The number of fuzzy labels of each continuous feature in the "auto" search, from 2 to 20.
    fallback : {"nearest", "majority"} or None, default="nearest"
        The prediction for a row that fires no rule: the class of the nearest rule,
        the most frequent class, or `None`.
    categorical : list of str or int, default=None
        The names or positions of columns whose numbers are categories. Text, boolean and
        two-valued columns are always categorical.
    exclude : list of str or int, default=None
        The names or positions of columns that the model may not use.
    class_weight : dict or "balanced", default=None
        The weight of each class. An error costs its row's weight times its class's.
    random_state : int, RandomState or None, default=0
        The same seed and rows give the same model, in any row order. `None` draws a seed.
    validation : {"random", "time"}, default="random"
        Which rows are held out: a random sample, or the last ones.
    generations : int, default=50
        The number of generations of "michigan".
    replacements : int, default=4
        The number of rules that "michigan" replaces in each generation.
    crossover : float, default=0.9
        The crossover probability of "michigan".
    mutation : float, default=0.1
        The mutation probability of "michigan".
    n_jobs : int, default=None
        The maximum number of threads. `None` and -1 mean all cores, and -2 all but one.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The classes, sorted.
    n_features_in_ : int
        The number of columns seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if `X` had any.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each column's share in the model's reasons; 0 for an unused column.
    unused_columns_ : dict
        Each column that the model does not read, with the reason.
    held_out_ : dict or None
        `accuracy`, `baseline`, `coverage`, `metric`, `score` and `rows` on held-out rows.
    model_ : Model
        The fitted model, which `save` writes.
    n_rules_ : int
        The number of rules that can fire.
    transfer_report_ : TransferReport
        What `transfer` changed. Only its result has this attribute.

    Examples
    --------
    >>> model = CompactClassifier().fit([[0], [1], [2], [8], [9], [10]], list("aaabbb"))
    >>> model.n_rules_, model.predict([[3], [7]]).tolist()
    (2, ['a', 'b'])
    """

    def cost(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the total weight, by row and class, of the rows that get a wrong class or none."""
        rows, _ = self._classify_input(X)
        classes = infer_classes(y, len(rows))
        weights = validate_sample_weight(sample_weight, len(rows))
        with limit_threads(self.n_jobs):
            return evaluate_model(self.model_, [(rows, classes, weights)]).cost
