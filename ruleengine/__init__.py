"""Fuzzy rule classifiers that explain each prediction with short reasons."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from ruleengine.core.registry import METHODS, register_package
from ruleengine.utils import fork  # noqa: F401 (it must see every fork after the first import)

# Every export is lazy: importing scikit-learn takes a second, and a server never needs it.
lazy from ruleengine.comparison.inputs import compare
lazy from ruleengine.estimators.base import create_estimator, fit_in_parts, load
lazy from ruleengine.sql.export import export_sql
lazy from ruleengine.utils.errors import InputError, ModelFormatError

if TYPE_CHECKING:
    from ruleengine.additive.classifier import AdditiveClassifier
    from ruleengine.auto.classifier import AutoClassifier
    from ruleengine.chi.classifier import ChiClassifier
    from ruleengine.compact.classifier import CompactClassifier
    from ruleengine.complex.classifier import ComplexFuzzyClassifier
    from ruleengine.hamming.classifier import HammingClassifier

__all__ = [
    "AdditiveClassifier",
    "AutoClassifier",
    "ChiClassifier",
    "CompactClassifier",
    "ComplexFuzzyClassifier",
    "HammingClassifier",
    "InputError",
    "ModelFormatError",
    "compare",
    "create_estimator",
    "export_sql",
    "fit_in_parts",
    "load",
]

register_package("ruleengine.rules")
register_package("ruleengine.auto")
register_package("ruleengine.additive")
register_package("ruleengine.chi")
register_package("ruleengine.compact")
register_package("ruleengine.complex")
register_package("ruleengine.hamming")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    """Import the estimator class of a registered method on first use."""
    for method in METHODS.values():
        if method.estimator.endswith(f":{name}"):
            return resolve_name(method.estimator)
    raise AttributeError(f"module 'ruleengine' has no attribute {name!r}")
