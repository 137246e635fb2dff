"""Complex fuzzy rules as a scikit-learn estimator."""

from ruleengine.complex.learner import ComplexLearner, create_empty_model
from ruleengine.complex.model import ComplexModel
from ruleengine.complex.parameters import ComplexParameters
from ruleengine.core.model import Model
from ruleengine.core.scalars import Scalar
from ruleengine.estimators.base import RuleClassifier
from ruleengine.estimators.online import OnlineClassifier
from ruleengine.preprocessing.columns import Column, FactorizedColumn
from ruleengine.preprocessing.containers import InputFrame
from ruleengine.preprocessing.dataset import compute_initial_class_weights, prepare_training_data
from ruleengine.preprocessing.schema_extension import encode_classes
from ruleengine.preprocessing.schema_inference import ColumnOptions


class ComplexFuzzyClassifier(ComplexLearner, RuleClassifier, OnlineClassifier):
    """Complex fuzzy rules, with an amplitude label and a phase label for each feature.

    Every rule adds its firing strength to the score of its class.

    Parameters
    ----------
    labels : int or "auto", default="auto"
        The maximum number of amplitude labels, and of phase labels, of a feature: 2 to 9.
        "auto" is 5.
    breadth : float, default=1.0
        Multiplies the width of the amplitude labels, from 0.1 to 10. Wider labels suit few or
        noisy rows, and are slower.
    max_rules : int, default=None
        The maximum number of rules. Those with the fewest rows are pruned or evicted. `None`
        prunes nothing in `fit`, and bounds the memory of online learning.
    categorical : list of str or int, default=None
        The names or positions of columns whose numbers are categories. Text, boolean and
        two-valued columns are always categorical.
    exclude : list of str or int, default=None
        The names or positions of columns that the model may not use.
    class_weight : dict or "balanced", default=None
        The weight of each class. It also applies to rows that are learned later.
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
    >>> model = ComplexFuzzyClassifier(3).fit([[0], [1], [5], [9], [10]], list("aabcc"))
    >>> model.explain([[4.9]])[0]["rule"]["text"]
    'IF x0 is medium (about 5) with low phase THEN b'
    """

    model_: ComplexModel

    def _create_empty_model(
        self, rows: InputFrame, y: Column, classes: tuple[Scalar, ...]
    ) -> Model:
        params = ComplexParameters.validate_parameters(self.get_parameters())
        base_manifest, dataset, _, unused_reasons = prepare_training_data(
            rows,
            y,
            None,
            None,
            ColumnOptions(params.categorical, params.exclude),
            drop_columns=True,
        )
        classes, class_indices = encode_classes(classes, y)
        class_weights = compute_initial_class_weights(
            params.class_weight, FactorizedColumn(list(classes), class_indices)
        )
        settings = params.to_settings(unused_reasons, class_weights)
        return create_empty_model(
            base_manifest.copy_with(classes=classes), dataset, params.get_label_count(), settings
        )
