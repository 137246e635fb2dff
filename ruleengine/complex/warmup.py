"""Compiles the kernels of the complex fuzzy model by running them on a small model."""

import numpy as np

from ruleengine.complex.layout import KIND
from ruleengine.complex.model import ComplexModel
from ruleengine.complex.transfer import adapt_rules
from ruleengine.core.model import LabeledBatch
from ruleengine.core.warmup import WARMUP_MANIFEST, WarmupCallback


def build_sample_model() -> ComplexModel:
    phases = [{"mean": 0.5, "centres": [0.0]}, None]
    return ComplexModel(WARMUP_MANIFEST.copy_with(kind=KIND, settings={"phases": phases}))


def warm_up_complex_kernels(warm_up_model: WarmupCallback) -> None:
    model = build_sample_model()
    warm_up_model(model)
    examples = LabeledBatch(model.manifest, np.array([[1.0, 0]]), np.array([1]), np.ones(1))
    adapt_rules(model, examples)
