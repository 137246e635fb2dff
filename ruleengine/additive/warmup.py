"""Compiles the kernels of the additive model by running them on a small model."""

import numpy as np

from ruleengine.additive.model import AdditiveModel
from ruleengine.additive.settings import (
    INTERCEPT_TABLE,
    AdditiveSettings,
    Axis,
    MonotoneConstraint,
    Table,
)
from ruleengine.additive.transfer import retrain_model
from ruleengine.core.model import LabeledBatch
from ruleengine.core.warmup import WARMUP_MANIFEST, WarmupCallback

_SETTINGS = AdditiveSettings(
    tables=(INTERCEPT_TABLE, Table((Axis(0),)), Table((Axis(1),))),
    constraints=(MonotoneConstraint(0, 0, 1),),
)


def build_sample_model() -> AdditiveModel:
    return AdditiveModel(_SETTINGS.to_manifest(WARMUP_MANIFEST))


def warm_up_additive_kernels(warm_up_model: WarmupCallback) -> None:
    warm_up_model(build_sample_model())


def warm_up_training_kernels() -> None:
    """Compile the kernels that a transfer needs."""
    manifest = _SETTINGS.to_manifest(WARMUP_MANIFEST)
    rows = np.array([[1.0, 0], [9, 1]])
    retrain_model(AdditiveModel, LabeledBatch(manifest, rows, np.arange(2), np.ones(2)))
