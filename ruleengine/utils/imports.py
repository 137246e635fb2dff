"""Imports of optional dependencies."""

from importlib import import_module
from types import ModuleType

from ruleengine.utils.errors import InputError


def import_optional(module_name: str, extra: str, purpose: str) -> ModuleType:
    """Import a module, or raise an `InputError` that names the `extra` that installs it."""
    try:
        return import_module(module_name)
    except ImportError as error:
        package_name = module_name.partition(".")[0]
        raise InputError(
            f"{purpose} needs {package_name} ({error}); install fuzzyserve with its "
            f"extra '{extra}', as in: pip install '.[{extra}]'"
        ) from None
