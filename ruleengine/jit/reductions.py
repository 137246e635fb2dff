"""Reductions for the float vectors of `simd`, which are computed on integers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from ruleengine.jit.intrinsics import get_element_pointer
from ruleengine.jit.simd import SimdVector
from ruleengine.utils.typing import UInt8Array

_INT32 = ir.IntType(32)


def _define_dot_products(
    _typing_context: Any, points: Any, offset: Any, weights: Any, scales: Any
) -> Any:
    """Emit the pattern that LLVM compiles to `pmaddwd` on x86."""
    lane_count = scales.lane_count
    sum_type = ir.VectorType(_INT32, lane_count)
    product_type = ir.VectorType(_INT32, 2 * lane_count)

    def emit_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        def load_value(array_type: Any, array: Any, index: Any, value_type: Any) -> Any:
            pointer = get_element_pointer(context, builder, array_type, array, index)
            return builder.load(builder.bitcast(pointer, value_type.as_pointer()), align=1)

        def select_lanes(vector: Any, indices: list[int]) -> Any:
            mask = ir.VectorType(_INT32, len(indices))(indices)
            return builder.shuffle_vector(vector, vector, mask)

        weight_count = context.make_array(weights)(context, builder, args[2]).nitems
        zero, two = weight_count.type(0), weight_count.type(2)
        sums = cgutils.alloca_once_value(builder, sum_type(None))
        with cgutils.for_range_slice(builder, zero, weight_count, two) as (axis, _):
            start = builder.add(args[1], builder.mul(axis, axis.type(lane_count)))
            pairs = load_value(points, args[0], start, ir.VectorType(ir.IntType(8), 2 * lane_count))
            weight_pair = load_value(weights, args[2], axis, ir.VectorType(ir.IntType(16), 2))
            products = builder.mul(
                builder.zext(pairs, product_type),
                builder.sext(select_lanes(weight_pair, [0, 1] * lane_count), product_type),
            )
            even = select_lanes(products, list(range(0, 2 * lane_count, 2)))
            odd = select_lanes(products, list(range(1, 2 * lane_count, 2)))
            builder.store(builder.add(builder.load(sums), builder.add(even, odd)), sums)
        return builder.fmul(builder.sitofp(builder.load(sums), scales.llvm_type), args[3])

    return scales(points, types.int64, weights, scales), emit_code


def _define_find_min_lane(_typing_context: Any, vector: Any) -> Any:
    lane_count = vector.lane_count
    key_type = ir.VectorType(_INT32, lane_count)

    def emit_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        # Nonnegative floats sort as their bits do, and the lane replaces the lowest of those.
        keys = builder.and_(
            builder.bitcast(args[0], key_type), key_type([-lane_count] * lane_count)
        )
        keys = builder.or_(keys, key_type(list(range(lane_count))))
        reduce_min = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(_INT32, [key_type]),
            f"llvm.vector.reduce.smin.v{lane_count}i32",
        )
        lane = builder.and_(builder.call(reduce_min, [keys]), _INT32(lane_count - 1))
        return builder.zext(lane, ir.IntType(64))

    return types.int64(vector), emit_code


# Returns the lane with the smallest of nonnegative values, within a relative error of 2e-6.
find_min_lane: Callable[[SimdVector], int] = intrinsic(_define_find_min_lane)
# Takes `points`, an offset into it, `weights` and a float vector `scales`. From the offset on,
# `points` holds a point for each lane as (axis_count / 2, lane_count, 2), and `weights` is
# (axis_count,). Returns `scales` times each point's dot product, which must fit in an int32.
compute_dot_products: Callable[[UInt8Array, int, NDArray[np.int16], SimdVector], SimdVector] = (
    intrinsic(_define_dot_products)
)
