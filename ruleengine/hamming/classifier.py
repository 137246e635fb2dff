"""FSL-BM as a scikit-learn estimator."""

from typing import Any

import numpy as np

from ruleengine.core.features import CategoricalFeature, Feature, is_numeric_feature
from ruleengine.core.model import Model
from ruleengine.core.scalars import Scalar, make_scalar_key
from ruleengine.estimators.online import OnlineClassifier
from ruleengine.hamming.learner import HammingLearner
from ruleengine.hamming.model import HammingModel
from ruleengine.hamming.parameters import HammingParameters
from ruleengine.hamming.search import HammingSearch
from ruleengine.preprocessing.columns import Column
from ruleengine.preprocessing.containers import InputFrame
from ruleengine.preprocessing.dataset import prepare_training_data
from ruleengine.preprocessing.schema_inference import ColumnOptions
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import AnyArray

_BOOLEAN_ENCODING = {make_scalar_key(False): 0, make_scalar_key(True): 1}


class HammingClassifier(HammingLearner, OnlineClassifier):
    """A vote among the training rows within a Hamming distance (FSL-BM).

    Each row is encoded as a binary code, with one bit for each predicate on its features.

    Parameters
    ----------
    radius : int or "auto", default="auto"
        The maximum Hamming distance of a voting row. It is clipped to the number of bits.
    bits : int, "auto" or "all", default="auto"
        The number of predicates to select, from 1 to 16,384. "all" keeps binary inputs
        as they are.
    fallback : {"nearest", "majority"} or None, default="nearest"
        The prediction for a row that has no neighbor: the class of the nearest rows,
        the most frequent class, or `None`.
    max_rules : int, default=None
        The maximum number of distinct codes. Those with the fewest rows are pruned or evicted.
        `None` prunes nothing in `fit`, and bounds the memory of online learning.
    categorical : list of str or int, default=None
        The names or positions of columns whose numbers are categories. Text, boolean and
        two-valued columns are always categorical.
    exclude : list of str or int, default=None
        The names or positions of columns that the model may not use.
    class_weight : dict or "balanced", default=None
        The weight of each class. It multiplies the votes, and requires a first call to `fit`.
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
    radius_ : int
        The radius in use.
    questions_ : list of str
        The predicate of each bit.

    Examples
    --------
    >>> model = HammingClassifier(radius=1).fit(["0000", "0011", "0001"], list("ABA"))
    >>> prediction = model.explain(["0010"])[0]
    >>> prediction["probabilities"], prediction["neighbourhood"]["distances"]
    ({'A': 0.5, 'B': 0.5}, {'1': 2})
    """

    model_: HammingModel

    @property
    def radius_(self) -> int:
        return self.model_.settings.radius

    @property
    def questions_(self) -> list[str]:
        """The predicate of each bit of a code."""
        return list(self.model_.binarizer.predicate_texts)

    def _encode_input(self, X: Any) -> AnyArray:
        """Pass numeric arrays through, as converting bits to floats takes longer than a search."""
        if type(X) is np.ndarray and X.shape[1:] == (self.n_features_in_,):
            manifest = self.model_.manifest
            is_compatible = _is_boolean_feature if X.dtype.kind == "b" else is_numeric_feature
            has_dates = any(feature.date for feature in manifest.features)
            if (
                X.dtype.kind in "biuf"
                and not has_dates
                and all(map(is_compatible, manifest.features))
            ):
                return X.take(manifest.input_indices, axis=1) if manifest.inputs else X
        return super()._encode_input(X)

    def _can_restart(self) -> bool:
        return self.class_weight is None

    def _create_empty_model(
        self, rows: InputFrame, y: Column, classes: tuple[Scalar, ...]
    ) -> Model:
        params = HammingParameters.validate_parameters(self.get_parameters())
        if params.class_weight is not None:
            raise InputError(
                "class_weight needs a fitted model; to start from a stream, pass `sample_weight`",
                "class_weight",
            )
        training_data = prepare_training_data(
            rows,
            y,
            None,
            None,
            ColumnOptions(params.categorical, params.exclude),
            drop_columns=params.bits != "all",
            keep_constants=True,
            sparse_missing="marginalize",
        )
        manifest = (
            HammingSearch(training_data, params, str).fit_manifest().copy_with(classes=classes)
        )
        return HammingModel.from_changes(manifest, [])


def _is_boolean_feature(feature: Feature) -> bool:
    """Return whether `feature` encodes false and true as 0 and 1."""
    return isinstance(feature, CategoricalFeature) and feature.encoded_values == _BOOLEAN_ENCODING
