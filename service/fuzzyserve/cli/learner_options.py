"""The learner options that `train` and `evaluate` share."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from pkgutil import resolve_name
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from fuzzyserve.cli.options import make_whole_file_sources
from ruleengine.core.registry import METHODS
lazy from ruleengine.core.learner import Learner
lazy from ruleengine.core.scalars import Scalar
lazy from ruleengine.io.paths import FileLocation
lazy from ruleengine.io.training_data import TrainingData, read_training_data
lazy from ruleengine.preprocessing.dataset import resolve_class_index

# Accepted for every method, since `validation` also sets how `evaluate` splits the rows.
_COMMON_OPTION_NAMES = {"validation"}


@dataclass(frozen=True)
class LearnerOptions:
    """Each field is an option of the commands decorated with `add_learner_options`.

    A method accepts the options for which it has a parameter.
    """

    method: Annotated[str, Option(metavar="|".join(METHODS), help="The learner.")] = "auto"
    max_conditions: Annotated[
        int | None, Option(metavar="N", help="For additive: 1 to 3 conditions in a rule.")
    ] = None
    monotone: Annotated[
        list[str] | None,
        Option(metavar="COLUMN:CLASS=+1|-1", help="For additive: a direction. Repeatable."),
    ] = None
    labels: Annotated[str, Option(metavar="N", help="Labels per numeric feature.")] = "auto"
    partition: Literal["auto", "uniform", "quantile"] = "auto"
    features: Literal["auto", "all"] = "auto"
    weights: Literal["auto", "own-cell", "all-examples"] = "auto"
    t_norm: Literal["product", "minimum"] = "product"
    radius: Annotated[str, Option(metavar="N", help="Maximum Hamming distance.")] = "auto"
    bits: Annotated[str, Option(metavar="N|all", help="Bits in a Hamming code.")] = "auto"
    fallback: Annotated[
        Literal["nearest", "majority", "none"], Option(help="The prediction for an uncovered row.")
    ] = "nearest"
    categorical: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Treat it as categorical. Repeatable.")
    ] = None
    exclude: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="No model may use it. Repeatable.")
    ] = None
    class_weight: Annotated[
        list[str] | None, Option(metavar="CLASS=WEIGHT", help="Repeatable. Or: balanced.")
    ] = None
    forgetting: Annotated[
        str, Option(metavar="R", help="From 0 (off) to 1, for online learning.")
    ] = "auto"
    max_rules: Annotated[int | None, Option(help="The maximum number of rules or codes.")] = None
    search: Annotated[
        Literal["auto", "michigan"], Option(help="For compact: michigan is the paper's search.")
    ] = "auto"
    breadth: Annotated[float, Option(help="For complex: widens the labels.")] = 1.0
    random_state: Annotated[
        int, Option("--seed", "--random-state", metavar="N", help="For additive and compact.")
    ] = 0
    metric: Annotated[
        Literal[
            "auto",
            "accuracy",
            "balanced_accuracy",
            "geometric_mean",
            "f1",
            "average_precision",
            "roc_auc",
        ],
        Option(help="The metric that selects the automatic settings."),
    ] = "auto"
    calibrate: Annotated[
        bool, Option("--calibrate", help="Calibrate confidence even if no setting is auto.")
    ] = False
    validation: Annotated[
        Literal["random", "time"], Option(help="With time, only earlier rows predict later ones.")
    ] = "random"

    def build_learner(self) -> Learner:
        """Build the learner. An option at its default keeps the method's own default."""
        if self.method not in METHODS:
            raise BadParameter(f"choose from {', '.join(METHODS)}", param_hint="--method")
        learner: Learner = resolve_name(METHODS[self.method].learner)()
        overrides: dict[str, Any] = {}
        for option in fields(self):
            value = getattr(self, option.name)
            if option.name != "method" and value != option.default:
                parse_value = _OPTION_PARSERS.get(option.name, _parse_option_value)
                overrides[option.name] = parse_value(value)
        for name in overrides.keys() - learner.get_parameters().keys() - _COMMON_OPTION_NAMES:
            flag = FLAG_BY_LEARNER_PARAMETER[name]
            raise BadParameter(f"it does not apply to --method {self.method}", param_hint=flag)
        supported_names = learner.get_parameters().keys() & overrides.keys()
        return learner.with_parameters(**{name: overrides[name] for name in supported_names})

    def build_estimator(self) -> Any:
        parameters = self.build_learner().get_parameters()
        return resolve_name(METHODS[self.method].estimator)(**parameters)

    def read_training_data(
        self,
        files: list[FileLocation],
        target: str,
        has_header: bool,
        worksheet: str | None,
        weight_column: str | None,
        raw_names: Sequence[str] = (),
    ) -> TrainingData:
        sources = make_whole_file_sources(files)
        categorical, exclude = self.categorical or [], self.exclude or []
        return read_training_data(
            sources, target, has_header, categorical, worksheet, weight_column, exclude, raw_names
        )

    def check_class_weight(self, classes: Sequence[Scalar]) -> None:
        """Reject a mistyped class. An estimator accepts one, since a fold may lack a class."""
        class_weight = parse_class_weight(self.class_weight or [])
        for name in class_weight if isinstance(class_weight, dict) else ():
            resolve_class_index(name, classes, "class_weight")


FLAG_BY_LEARNER_PARAMETER = {
    option.name: "--" + option.name.replace("_", "-") for option in fields(LearnerOptions)
} | {"random_state": "--seed"}


def _parse_option_value(value: Any) -> Any:
    """Convert a decimal string to `int` and "none" to `None`. Return other values unchanged."""
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    return None if value == "none" else value


def parse_class_weight(pairs: list[str]) -> Any:
    if not pairs:
        return None
    if pairs == ["balanced"]:
        return "balanced"
    split_pairs = (pair.rsplit("=", 1) for pair in pairs)
    try:
        return {name: float(weight) for name, weight in split_pairs}
    except ValueError:
        raise BadParameter("use CLASS=WEIGHT or balanced", param_hint="--class-weight") from None


def _parse_monotone(constraints: list[str]) -> dict[str, dict[str, int]] | None:
    directions: dict[str, dict[str, int]] = {}
    for constraint in constraints:
        match = re.fullmatch(r"(.+):(.+)=\s*([+-]?1)", constraint)
        if not match:
            raise BadParameter("use COLUMN:CLASS=+1 or COLUMN:CLASS=-1", param_hint="--monotone")
        directions.setdefault(match[1], {})[match[2]] = int(match[3])
    return directions or None


def _parse_forgetting_rate(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise BadParameter("use a number from 0 to 1, or auto", param_hint="--forgetting") from None


_OPTION_PARSERS: dict[str, Callable[[Any], Any]] = {
    "class_weight": parse_class_weight,
    "forgetting": _parse_forgetting_rate,
    "monotone": _parse_monotone,
}


def add_learner_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the parameter `learner_options` of `command` with the fields of `LearnerOptions`."""
    command_parameters = dict(inspect.signature(command).parameters)
    del command_parameters["learner_options"]
    learner_parameters = inspect.signature(LearnerOptions).parameters

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        learner_options = LearnerOptions(
            **{name: arguments.pop(name) for name in learner_parameters}
        )
        command(learner_options=learner_options, **arguments)

    parameters = [*command_parameters.values(), *learner_parameters.values()]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
