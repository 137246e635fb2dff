"""The synthetic dataset with which rule base learners compile the kernels of `Learner.refit`."""

import numpy as np

from ruleengine.core.features import ContinuousFeature
from ruleengine.core.manifest import Manifest
from ruleengine.preprocessing.dataset import Dataset, PreparedData
from ruleengine.rules.settings import KIND

_ROW_COUNT = 100  # more than the number of bins per feature


def make_warmup_data() -> PreparedData:
    rows = np.random.default_rng(0).random((_ROW_COUNT, 2))
    class_indices = (rows.sum(axis=1) > 1).astype(np.int64)
    ones = np.ones(_ROW_COUNT)
    dataset = Dataset(rows, class_indices, ones, ones, np.arange(_ROW_COUNT))
    features = tuple(ContinuousFeature.from_range(name, 0.0, 1.0, False) for name in "ab")
    base_manifest = Manifest(kind=KIND, features=features, classes=(0, 1))
    return PreparedData(base_manifest, dataset, np.ones(2), {})
