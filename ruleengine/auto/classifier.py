"""The automatic choice of a method as a scikit-learn estimator."""

from pkgutil import resolve_name

from ruleengine.auto.learner import AutoLearner
from ruleengine.core.model import Model
from ruleengine.core.registry import METHODS
from ruleengine.core.scalars import Scalar
from ruleengine.estimators.base import RuleClassifier
from ruleengine.estimators.counterfactuals import CounterfactualClassifier
from ruleengine.estimators.online import OnlineClassifier
from ruleengine.preprocessing.columns import Column
from ruleengine.preprocessing.containers import InputFrame


class AutoClassifier(AutoLearner, RuleClassifier, OnlineClassifier, CounterfactualClassifier):
    """An additive model, or Chi's rule base where that is clearly better on held-out rows.

    Setting a parameter that only one of the two methods has selects that method. A stream that
    starts without `fit` is otherwise additive.

    Parameters
    ----------
    labels : int or "auto", default="auto"
        As in `ChiClassifier`.
    partition : {"auto", "quantile", "uniform"}, default="auto"
        As in `ChiClassifier`.
    ranges : list or dict of (low, high), default=None
        As in `ChiClassifier`.
    features : {"auto", "all"}, default="auto"
        As in `ChiClassifier`.
    weights : {"auto", "own-cell", "all-examples"}, default="auto"
        As in `ChiClassifier`.
    t_norm : {"product", "minimum"}, default="product"
        As in `ChiClassifier`.
    fallback : {"nearest", "majority"} or None, default="nearest"
        As in `ChiClassifier`.
    algorithm : {"race", "scan", "pruned-scan", "search"}, default="race"
        As in `ChiClassifier`.
    max_rules : int, default=None
        As in `ChiClassifier`.
    metric : str, default="auto"
        As in `ChiClassifier`.
    calibrate : bool or "auto", default="auto"
        As in `ChiClassifier`.
    max_conditions : {1, 2, 3}, default=None
        As in `AdditiveClassifier`.
    monotone : dict, default=None
        As in `AdditiveClassifier`.
    random_state : int, default=None
        As in `AdditiveClassifier`. It does not select that method.
    categorical : list of str or int, default=None
        The names or positions of columns whose numbers are categories. Text, boolean and
        two-valued columns are always categorical.
    exclude : list of str or int, default=None
        The names or positions of columns that the model may not use.
    class_weight : dict or "balanced", default=None
        The weight of each class. It also applies to rows that are learned later.
    validation : {"random", "time"}, default="random"
        Which rows are held out: a random sample, or the last ones.
    forgetting : float or "auto", default="auto"
        How quickly online learning discounts earlier rows, from 0 (never) to 1.
    n_jobs : int, default=None
        The maximum number of threads. `None` and -1 mean all cores, and -2 all but one.

    Attributes
    ----------
    method_ : {"additive", "chi"}
        The method of the fitted model.
    classes_ : ndarray of shape (n_classes,)
        The classes, sorted.
    n_features_in_ : int
        The number of columns seen during `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names, if `X` had any.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each column's importance. They sum to 1.
    unused_columns_ : dict
        Each column that the model does not read, with the reason.
    held_out_ : dict or None
        `accuracy`, `baseline`, `coverage`, `metric`, `score` and `rows` on held-out rows.
    model_ : Model
        The fitted model, which `save` writes.
    n_rules_ : int
        The number of rules in the model.
    transfer_report_ : TransferReport
        What `transfer` changed. Only its result has this attribute.

    Examples
    --------
    >>> AutoClassifier().fit([[0], [1], [5], [9], [10]], list("aabcc")).method_
    'additive'
    >>> AutoClassifier(labels=3).fit([[0], [1], [5], [9], [10]], list("aabcc")).method_
    'chi'
    """

    @property
    def method_(self) -> str:
        return "chi" if self.model_.manifest.kind == METHODS["chi"].kind else "additive"

    def _create_empty_model(
        self, rows: InputFrame, y: Column, classes: tuple[Scalar, ...]
    ) -> Model:
        method_name, learner = next(iter(self._build_candidates().items()))
        estimator: OnlineClassifier = resolve_name(METHODS[method_name].estimator)(
            **learner.get_parameters()
        )
        return estimator._create_empty_model(rows, y, classes)
