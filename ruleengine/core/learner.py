"""The base classes of a learning method and of its validated parameters.

A learner does not import scikit-learn, which is slow to load. An estimator is a learner plus the
scikit-learn interface.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, Strict, ValidationError

from ruleengine.core.features import FrozenModel
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import LabeledBatch, Model
from ruleengine.core.scalars import JsonScalar
from ruleengine.utils.errors import InputError, format_value

type ProgressCallback = Callable[[str], object]  # receives a description of each training stage

# With `type` statements, pydantic would not copy the descriptions to the fields.
ColumnListField = Annotated[
    list[Annotated[int, Strict()] | str] | None,
    Field(description="a list of column names or positions"),
]
ClassWeightField = Annotated[
    Literal["balanced"] | dict[JsonScalar, float] | None,
    Field(description='"balanced" or a dictionary from class to weight'),
]


class ParameterConflictError(InputError):
    """Parameters that no method accepts together."""


class Learner:
    """A learning method with its parameters.

    As in scikit-learn, a subclass's `__init__` only stores each parameter under its name.
    """

    fusion_modes: ClassVar[tuple[str, ...]] = ()  # for MapReduce; empty if that is not supported
    n_jobs: int | None = None  # the thread limit of an estimator; see `parallel.limit_threads`

    def _get_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def get_parameters(self) -> dict[str, Any]:
        """Return the parameters that determine the model: all except `n_jobs`."""
        return {name: value for name, value in self._get_arguments().items() if name != "n_jobs"}

    def with_parameters(self, **overrides: Any) -> Self:
        """Return an unfitted copy in which `overrides` replace the current parameters."""
        return type(self)(**self._get_arguments() | overrides)

    def fit_model(
        self, X: Any, y: Any, weights: Any, estimate: bool, progress: ProgressCallback
    ) -> Model:
        """Train a model. With `estimate`, its manifest records its scores on held-out rows."""
        raise NotImplementedError

    def create_mapreduce_job(self, context: Any) -> Any:
        """Fit the sample of a `MapReduceContext`, and return the `MapReduceJob` for all rows.

        Required if `fusion_modes` is not empty. Both types belong to a higher import layer.
        """
        raise NotImplementedError

    @classmethod
    def refit(cls, build_source: Callable[[Manifest], Model], target: LabeledBatch) -> Model:
        """Train a new model on a transfer's `target`, with the parameters in its manifest.

        `build_source` returns the source model under a given manifest.
        """
        raise NotImplementedError


class BaseParameters(FrozenModel):
    """The base of a learner's validated parameters.

    Each field's description completes the error message "<name> must be ...".
    """

    @classmethod
    def validate_parameters(cls, parameters: dict[str, Any]) -> Self:
        """Return the validated `parameters`, or raise `InputError` for the first invalid one."""
        try:
            return cls.model_validate(_to_builtin(parameters))
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            expected = cls.model_fields[name].description
            raise InputError(
                f"{name} must be {expected}, not {format_value(parameters[name])}", name
            ) from None


def _to_builtin(value: Any) -> Any:
    """Convert NumPy arrays and scalars in `value` to built-in types, recursively."""
    if isinstance(value, Mapping):
        return {_to_builtin(key): _to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_builtin, value))
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value
