"""Compiles the kernels of the Hamming model by running them on a small model."""

from ruleengine.core.warmup import WARMUP_MANIFEST, WarmupCallback
from ruleengine.hamming.model import HammingModel
from ruleengine.hamming.settings import KIND


def build_sample_model() -> HammingModel:
    settings = {"conditions": [{"feature": "load", "above": 5.0}], "radius": 1}
    manifest = WARMUP_MANIFEST.copy_with(kind=KIND, settings=settings)
    return HammingModel.from_changes(manifest, [])


def warm_up_hamming_kernels(warm_up_model: WarmupCallback) -> None:
    warm_up_model(build_sample_model())
