"""Additive rule bases as a scikit-learn estimator."""

from ruleengine.additive.learner import AdditiveLearner
from ruleengine.additive.parameters import AdditiveParameters
from ruleengine.additive.training.cold_start import create_empty_model
from ruleengine.core.model import Model
from ruleengine.core.scalars import Scalar
from ruleengine.estimators.base import RuleClassifier
from ruleengine.estimators.counterfactuals import CounterfactualClassifier
from ruleengine.estimators.online import OnlineClassifier
from ruleengine.preprocessing.columns import Column
from ruleengine.preprocessing.containers import InputFrame


class AdditiveClassifier(
    AdditiveLearner, RuleClassifier, OnlineClassifier, CounterfactualClassifier
):
    """Short fuzzy rules whose contributions add up to the log-odds of the classes.

    The rules form tables over one, two or three features, and are trained by boosting.

    Parameters
    ----------
    max_conditions : {1, 2, 3}, default=3
        The maximum number of conditions in a rule. With 1, features do not interact.
    monotone : dict, default=None
        For a column's name or position, a class and a direction. With `{"income": {"repaid": 1}}`
        the probability of "repaid" never falls as the income rises; with -1 it never rises. This
        also holds during online learning.
    categorical : list of str or int, default=None
        The names or positions of columns whose numbers are categories. Text, boolean and
        two-valued columns are always categorical.
    exclude : list of str or int, default=None
        The names or positions of columns that the model may not use.
    class_weight : dict or "balanced", default=None
        The weight of each class. It also applies to rows that are learned later.
    validation : {"random", "time"}, default="random"
        Whether the held-out folds are random samples, or consecutive periods of the rows.
    forgetting : float or "auto", default="auto"
        How quickly online learning discounts earlier rows, from 0 (never) to 1.
    random_state : int or None, default=0
        The seed of the row sampling and of the trees. `None` is the same as 0.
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
        Each column's share in the mean absolute contribution.
    unused_columns_ : dict
        Each column that the model does not read, with the reason.
    held_out_ : dict or None
        `accuracy`, `baseline`, `coverage`, `metric`, `score` and `rows` on held-out rows.
    model_ : Model
        The fitted model, which `save` writes.
    n_rules_ : int
        The number of rules that have examples.
    transfer_report_ : TransferReport
        What `transfer` changed. Only its result has this attribute.

    Examples
    --------
    >>> X = [[value] for value in range(0, 400, 4)]
    >>> model = AdditiveClassifier().fit(X, [0] * 60 + [1] * 40)
    >>> model.explain([[350]])[0]["reasons"][0]["text"]
    'x0 is about 284 or more'
    """

    def _create_empty_model(
        self, rows: InputFrame, y: Column, classes: tuple[Scalar, ...]
    ) -> Model:
        params = AdditiveParameters.validate_parameters(self.get_parameters())
        return create_empty_model(params, rows, y, classes)
