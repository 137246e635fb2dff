"""Chi's learner as a scikit-learn estimator."""

from ruleengine.chi.learner import ChiLearner
from ruleengine.chi.online_init import create_empty_model
from ruleengine.chi.parameters import ChiParameters
from ruleengine.core.model import Model
from ruleengine.core.scalars import Scalar
from ruleengine.estimators.base import RuleClassifier
from ruleengine.estimators.online import OnlineClassifier
from ruleengine.preprocessing.columns import Column
from ruleengine.preprocessing.containers import InputFrame


class ChiClassifier(ChiLearner, RuleClassifier, OnlineClassifier):
    """A fuzzy rule base that predicts the class of its winning rule.

    Each parameter that is "auto" is selected on held-out rows. Setting any of `labels`,
    `partition`, `ranges`, `features` or `weights` restricts the search to Chi's grid of labels,
    which is usually less accurate than the other designs.

    Parameters
    ----------
    labels : int or "auto", default="auto"
        The number of fuzzy labels of each continuous feature, from 2 to 200. A feature with few
        distinct values may get fewer.
    partition : {"auto", "quantile", "uniform"}, default="auto"
        How the peaks of the labels are spaced.
    ranges : list or dict of (low, high), default=None
        The outermost peaks of each column; `None` takes them from the data. A range makes a
        two-valued column continuous.
    features : {"auto", "all"}, default="auto"
        Whether to select features or to use all of them.
    weights : {"auto", "own-cell", "all-examples"}, default="auto"
        Whether an example counts toward the weight of its own rule only, or of every rule that
        it matches.
    t_norm : {"product", "minimum"}, default="product"
        How the membership degrees of a rule's conditions are combined.
    fallback : {"nearest", "majority"} or None, default="nearest"
        The prediction for a row that fires no rule: the class of the nearest rule,
        the most frequent class, or `None`.
    algorithm : {"race", "scan", "pruned-scan", "search"}, default="race"
        How the winning rule is found. All give the same rule.
    categorical : list of str or int, default=None
        The names or positions of columns whose numbers are categories. Text, boolean and
        two-valued columns are always categorical.
    exclude : list of str or int, default=None
        The names or positions of columns that the model may not use.
    class_weight : dict or "balanced", default=None
        The weight of each class. It also applies to rows that are learned later.
    forgetting : float or "auto", default="auto"
        The decay rate of the rule statistics in online learning, from 0 (off) to 1.
    max_rules : int, default=None
        The maximum number of rules. The least useful ones are pruned or evicted.
    metric : str, default="auto"
        The score by which settings are selected: "accuracy", "balanced_accuracy",
        "geometric_mean", "f1" (macro), "average_precision" or "roc_auc".
    validation : {"random", "time"}, default="random"
        Which rows are held out: a random sample, or the last ones.
    calibrate : bool or "auto", default="auto"
        Whether to fit the probabilities to held-out rows; by default, if any setting is "auto".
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
    >>> model = ChiClassifier(labels=3).fit([[0], [1], [5], [9], [10]], list("aabcc"))
    >>> model.explain([[4]])[0]["rule"]["text"]
    'IF x0 is medium (about 5) THEN b'
    """

    def _create_empty_model(
        self, rows: InputFrame, y: Column, classes: tuple[Scalar, ...]
    ) -> Model:
        params = ChiParameters.validate_parameters(self.get_parameters())
        return create_empty_model(params, rows, y, classes)
