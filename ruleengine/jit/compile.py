"""Decorators that compile numba kernels, and helpers that reduce the overhead of a call."""

import inspect
import re
import sys
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numba
from numba.experimental import structref

from ruleengine.jit.helper_dispatcher import HelperDispatcher
from ruleengine.jit.kernel_dispatcher import KernelDispatcher

_FROM_IMPORT = re.compile(rb"^from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_COMPILE_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_HELPER_OPTIONS = {"forceinline": True, "_nrt": False, "no_cpython_wrapper": True}


@cache
def _scan_module(module_name: str) -> tuple[int, list[str]]:
    """Return the checksum of a loaded module's source, and the project modules that it imports."""
    source = Path(inspect.getfile(sys.modules[module_name])).read_bytes()
    packages = {__name__.partition(".")[0], module_name.partition(".")[0]}
    imported_modules = []
    # A regular expression, because parsing every module would slow down startup.
    for match in _FROM_IMPORT.finditer(source):
        parent = match[1].decode()
        if parent.partition(".")[0] in packages:
            for name in re.findall(r"\w+", match[2].decode()):
                submodule = f"{parent}.{name}"
                imported_modules.append(submodule if submodule in sys.modules else parent)
    return zlib.crc32(source), imported_modules


@cache
def _compute_cache_key(module_name: str) -> str:
    """Hash the source of a module and of every project module that it imports, transitively."""
    checksums: dict[str, int] = {}
    pending = [module_name]
    while pending:
        name = pending.pop()
        if name not in checksums:
            checksums[name], imported_modules = _scan_module(name)
            pending += imported_modules
    return f"{zlib.crc32(repr(sorted(checksums.items())).encode()):08x}"


def _create_kernel[Function: Callable[..., Any]](function: Function, nogil: bool) -> Function:
    # numba checks only the function's own file, and would miss a change in an imported helper.
    function.__qualname__ += "_" + _compute_cache_key(function.__module__)
    return cast(Function, KernelDispatcher(function, _COMPILE_OPTIONS | {"nogil": nogil}))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    return _create_kernel(function, nogil=True)


def atomic_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that holds the GIL, so that its callers need no lock."""
    return _create_kernel(function, nogil=False)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a helper into its calling kernels.

    Reference counting is off, so it cannot allocate, and may return arrays only to another helper.
    """
    return cast(Function, HelperDispatcher(function, _COMPILE_OPTIONS | _HELPER_OPTIONS))


@structref.register
class _KernelArgsType(numba.types.StructRef):  # type: ignore[misc]
    pass


class KernelArgs[Items](structref.StructRefProxy):  # type: ignore[misc]
    """A kernel's arguments in compiled form.

    Passing thirty arrays to a kernel costs more than a prediction; passing one `KernelArgs` costs a
    tenth. Pass it as a separate argument: inside a tuple, numba infers its type on every call.

    Only compiled code can construct one. Each caller defines its own kernel for that, because
    numba's cache is unsafe when processes concurrently add different signatures to one function.
    """

    items: Items  # only compiled code can read it


structref.define_proxy(KernelArgs, _KernelArgsType, ["items"])


def bind_kernel(
    function: Callable[..., Any], kernel_args: KernelArgs[Any], *example_args: object
) -> Callable[..., Any]:
    """Return the compiled `function` with `kernel_args` as its first argument, bypassing dispatch.

    The remaining arguments of each call must have exactly the types of `example_args`.
    """
    signature = tuple(numba.typeof(argument) for argument in (kernel_args, *example_args))
    dispatcher = cast(Any, function)
    # `compile` would wait for numba's lock, which another thread may hold for seconds.
    overload = dispatcher.overloads.get(signature)
    return partial(overload.entry_point if overload else dispatcher.compile(signature), kernel_args)
