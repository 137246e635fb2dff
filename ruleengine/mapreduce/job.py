"""The interface between MapReduce training and a learner."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

from ruleengine.core.learner import Learner
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Model
from ruleengine.preprocessing.dataset import Dataset

type FusionMode = Literal["exact", "average", "max"]
type DatasetReader = Callable[[], Iterator[Dataset]]  # each call iterates over a map task's rows


class MapReduceJob(Protocol):
    """The map and reduce functions of a learner, once its settings are selected.

    A job is sent to the workers, so it must be cheap to pickle.
    """

    @property
    def manifest(self) -> Manifest: ...

    @property
    def requires_known_terms(self) -> bool:
        """Whether the manifest must have a term for every value in the data."""

    def create_mapper(self) -> Callable[[DatasetReader], Any]:
        """Return the map function. Consecutive map tasks share it, to amortize its setup."""

    def merge_results(self, results: list[Any], /) -> Any:
        """Reduce several map or reduce results to one."""

    def build_model(self, run_pass: Callable[[MapReduceJob], Any], /) -> Model:
        """Build the model. `run_pass(job)` runs `job` on all data and returns the merged result."""


class FitSample(Protocol):
    def __call__(self, learner: Learner, *, estimate: bool, keep_identifiers: bool) -> Any:
        """Return the model that `learner` trains on the sample.

        Set `keep_identifiers` if `learner` uses identifier columns as features.
        """


class MapReduceContext(NamedTuple):
    """The argument of `Learner.create_mapreduce_job`."""

    fit_sample: FitSample
    is_sample_complete: bool  # the sample is the whole dataset
    estimate: bool
    fusion: FusionMode
    collect_diagnostics: bool
