"""The registry of model kinds and learning methods, which their subpackages declare.

Fields refer to code by "module:name" strings, which `pkgutil.resolve_name` imports on first use.
Therefore loading the registry imports no implementation.
"""

from importlib import import_module
from typing import NamedTuple


class ModelKind(NamedTuple):
    """A type of model, which a subpackage declares as `KIND`."""

    builder: str  # builds a `Model` from a manifest and its changes
    sample_builder: str  # returns a small `OnlineModel` with the features of `WARMUP_MANIFEST`
    warmup: str  # takes a `WarmupCallback`, and calls every kernel that a server may need
    explanation_key: str = "rule"  # the key that `explain_rows` adds: `None` or a dict with `text`
    uses_voting: bool = False  # probabilities are vote fractions, so 0 for a class without votes
    has_counterfactuals: bool = False  # its models implement `CounterfactualModel`
    printer: str | None = None  # maps (model, format, limit) to the lines of `fuzzyserve rules`
    transfer_adapter: str | None = None  # its adapter for `ruleengine.transfer`, if supported
    grid_builder: str | None = None  # a `ScoreGridBuilder`, if its scores are sums over tables
    category_counter: str | None = None  # a `migration.CategoryCounter`, if it has old formats
    json_loader: str | None = None  # returns the changes of a JSON document; one kind has it
    online_loader: str | None = None  # converts the `Model` to an `OnlineModel`, unless it is one


class LearningMethod(NamedTuple):
    """A training algorithm, which a subpackage declares as `METHOD`."""

    learner: str  # its `Learner` subclass
    estimator: str  # its scikit-learn estimator class
    kind: str | None  # the key in `KINDS` of its models; `None` if it delegates to other methods
    delegates: tuple[str, ...] = ()  # the keys in `METHODS` of those methods, the preferred first
    weights: str | None = None  # the `TrainingInfo.weights` of its models, if it shares a kind
    warmup: str | None = None  # compiles the training kernels that a server may need; no arguments
    rule_regrower: str | None = None  # trains new rules on a `LabeledBatch` after concept drift
    sql_scorer: str | None = None  # a `sql.export.SqlScorer`, if its models can be exported


KINDS: dict[str, ModelKind] = {}
METHODS: dict[str, LearningMethod] = {}


def register_package(package: str) -> None:
    """Register the `KIND` and `METHOD` of `package`, if any, under its last name component."""
    namespace = vars(import_module(package))
    name = package.rpartition(".")[2]
    if "KIND" in namespace:
        KINDS[name] = namespace["KIND"]
    if "METHOD" in namespace:
        METHODS[name] = namespace["METHOD"]


def find_method_name(kind: str, weights: object) -> str:
    """Return the method whose estimator wraps a model with this `kind` and `weights`."""
    name_by_weights = {
        method.weights: name for name, method in METHODS.items() if method.kind == kind
    }
    return name_by_weights.get(str(weights)) or name_by_weights[None]


def find_method(kind: str, weights: object) -> LearningMethod:
    return METHODS[find_method_name(kind, weights)]
