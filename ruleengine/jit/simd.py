"""SIMD vectors as values in compiled code, for loops that numba does not vectorize.

LLVM splits a vector to fit the processor's registers. `+`, `-`, `*`, `/`, `&` and `|` operate per
lane. Offsets count elements of the flattened array, and are not bounds-checked.
"""

import operator
from collections.abc import Callable
from typing import Any, SupportsFloat

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from ruleengine.jit.intrinsics import get_element_pointer
from ruleengine.utils.typing import AnyArray

FLOAT_LANE_COUNT = 16
HALF_LANE_COUNT = 8
WORD_LANE_COUNT = 8

type SimdVector = Any


class _SimdVectorType(types.Type):  # type: ignore[misc]
    def __init__(self, is_float: bool, lane_count: int) -> None:
        self.is_float = is_float
        self.lane_count = lane_count
        super().__init__(name=f"SimdVector(is_float={is_float}, lane_count={lane_count})")

    @property
    def llvm_type(self) -> Any:
        return ir.VectorType(ir.FloatType() if self.is_float else ir.IntType(64), self.lane_count)


register_model(_SimdVectorType)(
    lambda manager, vector_type: models.PrimitiveModel(manager, vector_type, vector_type.llvm_type),
)
_FLOAT_VECTOR = _SimdVectorType(is_float=True, lane_count=FLOAT_LANE_COUNT)
_HALF_VECTOR = _SimdVectorType(is_float=True, lane_count=HALF_LANE_COUNT)
_WORD_VECTOR = _SimdVectorType(is_float=False, lane_count=WORD_LANE_COUNT)


def _make_load(vector_type: _SimdVectorType, array: Any) -> Any:
    def emit_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        pointer = get_element_pointer(context, builder, array, *args)
        llvm_type = vector_type.llvm_type
        memory_type = ir.VectorType(context.get_data_type(array.dtype), llvm_type.count)
        vector = builder.load(builder.bitcast(pointer, memory_type.as_pointer()), align=1)
        return builder.uitofp(vector, llvm_type) if array.dtype == types.uint8 else vector

    return vector_type(array, types.int64), emit_code


def _define_load(_typing_context: Any, array: Any, offset: Any) -> Any:
    return _make_load(_WORD_VECTOR if array.dtype == types.int64 else _FLOAT_VECTOR, array)


def _define_load_half(_typing_context: Any, array: Any, offset: Any) -> Any:
    return _make_load(_HALF_VECTOR, array)


def _define_store(_typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        pointer = get_element_pointer(context, builder, array, *args[:2])
        builder.store(args[2], builder.bitcast(pointer, vector.llvm_type.as_pointer()), align=1)

    return types.void(array, types.int64, vector), emit_code


def _make_broadcast(vector_type: _SimdVectorType) -> Any:
    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        index_type = ir.IntType(32)
        undefined = vector_type.llvm_type(ir.Undefined)
        vector = builder.insert_element(undefined, args[0], index_type(0))
        zero_indices = ir.VectorType(index_type, vector_type.lane_count)(None)
        return builder.shuffle_vector(vector, vector, zero_indices)

    return intrinsic(lambda _typing_context, value: (vector_type(types.float32), emit_code))


def _define_select_if_greater(
    _typing_context: Any, left: Any, right: Any, if_true: Any, if_false: Any
) -> Any:
    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args[:2]), *args[2:])

    return left(left, left, left, left), emit_code


def _define_compare_less(_typing_context: Any, left: Any, right: Any) -> Any:
    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(FLOAT_LANE_COUNT))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(_FLOAT_VECTOR, _FLOAT_VECTOR), emit_code


def _define_reduce_sum(_typing_context: Any, vector: Any) -> Any:
    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        index_type = ir.IntType(32)
        sums = args[0]
        stride = vector.lane_count // 2
        while stride:  # a butterfly reduction
            lane_indices = [lane_index ^ stride for lane_index in range(vector.lane_count)]
            shuffle_mask = ir.VectorType(index_type, vector.lane_count)(lane_indices)
            sums = builder.fadd(sums, builder.shuffle_vector(sums, sums, shuffle_mask))
            stride //= 2
        return builder.fpext(builder.extract_element(sums, index_type(0)), ir.DoubleType())

    return types.float64(vector), emit_code


def _register_operator(
    python_operator: Callable[[Any, Any], Any], vector_type: _SimdVectorType, instruction: str
) -> None:
    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*args)

    def define_intrinsic(_typing_context: Any, left: Any, right: Any) -> Any:
        return vector_type(vector_type, vector_type), emit_code

    apply_instruction = intrinsic(define_intrinsic)
    # numba requires the two signatures to match, annotations included, so both are lambdas.
    overload(python_operator)(
        lambda left, right: (
            (lambda left, right: apply_instruction(left, right)) if left == vector_type else None
        )
    )


for _vector_type in (_FLOAT_VECTOR, _HALF_VECTOR):
    _register_operator(operator.add, _vector_type, "fadd")
    _register_operator(operator.sub, _vector_type, "fsub")
    _register_operator(operator.mul, _vector_type, "fmul")
    _register_operator(operator.truediv, _vector_type, "fdiv")
_register_operator(operator.and_, _WORD_VECTOR, "and_")
_register_operator(operator.or_, _WORD_VECTOR, "or_")

# Loads a word vector from an int64 array, or a float vector from a float32 or uint8 array.
load_vector: Callable[[AnyArray, int], SimdVector] = intrinsic(_define_load)
store_vector: Callable[[AnyArray, int, SimdVector], None] = intrinsic(_define_store)
broadcast: Callable[[SupportsFloat], SimdVector] = _make_broadcast(_FLOAT_VECTOR)
# The same for float vectors of HALF_LANE_COUNT lanes, which `compare_less` does not accept.
load_half: Callable[[AnyArray, int], SimdVector] = intrinsic(_define_load_half)
broadcast_half: Callable[[SupportsFloat], SimdVector] = _make_broadcast(_HALF_VECTOR)
# Computes `if_true if left > right else if_false` per lane.
select_if_greater: Callable[[SimdVector, SimdVector, SimdVector, SimdVector], SimdVector] = (
    intrinsic(_define_select_if_greater)
)
reduce_sum: Callable[[SimdVector], float] = intrinsic(_define_reduce_sum)
# Returns a bit mask of the lanes in which `left < right`.
compare_less: Callable[[SimdVector, SimdVector], int] = intrinsic(_define_compare_less)
