"""Processor instructions that numba does not expose. Only compiled code can call them."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ruleengine.utils.typing import AnyArray, UInt8Array

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_FLOAT64 = ir.DoubleType()
_BYTE_POINTER = ir.IntType(8).as_pointer()


def _make_unary_intrinsic(signature: Any, emit_code: Callable[[Any, Any], Any]) -> Any:
    def define_intrinsic(_typing_context: Any, value: Any) -> Any:
        return signature, lambda _context, builder, _signature, args: emit_code(builder, args[0])

    return intrinsic(define_intrinsic)


def get_element_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any
) -> Any:
    """Emit the address of the element at `offset` in the flattened `array`."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def _define_multiply_add(_typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    signature = types.float64(types.float64, types.float64, types.float64)
    return signature, lambda _context, builder, _signature, args: builder.fma(*args)


def _define_prefetch(_typing_context: Any, array: Any, offset: Any) -> Any:
    def emit_code(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointer = get_element_pointer(context, builder, array, *args)
        address = builder.bitcast(pointer, _BYTE_POINTER)
        function_type = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE_POINTER], function_type)
        # The constants select a read access, every cache level, and the data cache.
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])

    return types.void(array, types.int64), emit_code


def _define_load_word(_typing_context: Any, buffer: Any, offset: Any) -> Any:
    def emit_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer = get_element_pointer(context, builder, buffer, *args)
        return builder.load(builder.bitcast(pointer, _INT64.as_pointer()), align=1)

    return types.int64(buffer, types.int64), emit_code


def _define_copy_bytes(
    _typing_context: Any,
    target: Any,
    target_offset: Any,
    source: Any,
    source_offset: Any,
    byte_count: Any,
) -> Any:
    def emit_code(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        target_pointer = get_element_pointer(context, builder, target, *args[:2])
        source_pointer = get_element_pointer(context, builder, source, *args[2:4])
        cgutils.raw_memcpy(builder, target_pointer, source_pointer, args[4], 1)

    return types.void(target, types.int64, source, types.int64, types.int64), emit_code


count_ones: Callable[[int], int] = _make_unary_intrinsic(
    types.int64(types.int64), lambda builder, word: builder.ctpop(word)
)
count_trailing_zeros: Callable[[int], int] = _make_unary_intrinsic(
    types.int64(types.int64), lambda builder, word: builder.cttz(word, ir.IntType(1)(0))
)
float_to_bits: Callable[[float], int] = _make_unary_intrinsic(
    types.int64(types.float64), lambda builder, value: builder.bitcast(value, _INT64)
)
bits_to_float: Callable[[int], float] = _make_unary_intrinsic(
    types.float64(types.int64), lambda builder, word: builder.bitcast(word, _FLOAT64)
)
# Computes `left * right + addend` with a single rounding.
fused_multiply_add: Callable[[float, float, float], float] = intrinsic(_define_multiply_add)
# Starts loading the element at a flat offset of an array. An out-of-bounds offset is harmless.
prefetch: Callable[[AnyArray, int], None] = intrinsic(_define_prefetch)
# Reads 8 bytes as a little-endian integer. Like `copy_bytes`, it does not check bounds.
load_word: Callable[[bytes, int], int] = intrinsic(_define_load_word)
copy_bytes: Callable[[UInt8Array, int, bytes, int, int], None] = intrinsic(_define_copy_bytes)
