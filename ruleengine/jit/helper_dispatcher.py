"""Compiles helpers, which only kernels call.

numba's own pipeline optimizes every function together with all its callees and generates machine
code for it, so a helper nested five levels deep is compiled six times. Here a helper stays LLVM
IR until a kernel inlines it, which halves the compile time.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

# numba stores a function's environment in its machine code, which a helper does not have.
_CODEGEN_WITHOUT_ENVIRONMENT = SimpleNamespace(set_env=lambda *_: None)


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """LLVM IR that other libraries can link, without module optimization or machine code."""

    @property
    def codegen(self) -> Any:
        return _CODEGEN_WITHOUT_ENVIRONMENT if self._finalized else self._codegen

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0  # as for any function without a Python wrapper


class _HelperCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, func: Callable[..., Any]) -> Any:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), func.__qualname__)
        return super().compile_extra(func)


class HelperDispatcher(CPUDispatcher):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions=options, pipeline_class=_HelperCompiler)

    def get_call_template(self, args: tuple[Any, ...], kws: dict[str, Any]) -> Any:
        # One compilation serves all constant arguments of a type. Inlining specializes it.
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)
