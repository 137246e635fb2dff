"""Accepts a model in the forms that callers have it."""

import os
from typing import Protocol

from ruleengine.core.model import Model
from ruleengine.core.persistence import load_model
from ruleengine.utils.errors import InputError


class FittedEstimator(Protocol):
    model_: Model


type ModelSource = FittedEstimator | str | os.PathLike[str]


def resolve_model(source: ModelSource) -> Model:
    if isinstance(source, str | os.PathLike):
        return load_model(source)
    if not hasattr(source, "model_"):
        raise InputError(
            "expected a fitted ruleengine estimator or the path of a model file, not an unfitted "
            f"or other object of type {type(source).__name__}"
        )
    return source.model_
