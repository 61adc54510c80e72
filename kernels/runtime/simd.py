"""SIMD intrinsics on float32 vectors that stay in registers.

LLVM vectorizes a loop over an array, but does not keep the array in registers across the iterations of an
outer loop. A `Vector` stays there. The instructions are target-independent, so they compile for any CPU.

Arrays are C-contiguous and addressed by flat offset. Numba's bounds checks, when enabled, apply here too.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic

from openset_oracle.kernels.runtime.vector_type import (
    emit_broadcast,
    emit_call,
    emit_operands,
    emit_pointer,
    make_float_type,
    make_int32_type,
)

type Vector = Any

CPU_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# Six vectors of this width fill most of the registers: 24 of 32 with AVX-512 or NEON, 12 of 16 with AVX2.
VECTOR_WIDTH = 64 if "+avx512f" in CPU_FEATURES else 16
REGISTER_WIDTH = 16 if "+avx512f" in CPU_FEATURES else 8
HAS_FLOAT16_CONVERSION = "+f16c" in CPU_FEATURES or "+neon" in CPU_FEATURES


@intrinsic(prefer_literal=True)
def broadcast_scalar(_: Any, value: Any, lane_count: Any) -> Any:
    """Return a vector with `value` in every lane. `lane_count` is a compile-time constant."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_broadcast(context, builder, arguments[0], signature.args[0], lane_count.literal_value)

    return make_float_type(lane_count.literal_value)(value, lane_count), emit_code


@intrinsic(prefer_literal=True)
def load_vector(_: Any, array: Any, offset: Any, lane_count: Any) -> Any:
    """Load from a float32 or int32 `array`. `lane_count` is a compile-time constant.

    A uint16 `array` has the bits of float16 values, and requires HAS_FLOAT16_CONVERSION.
    """
    result_type = make_float_type(lane_count.literal_value)

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_pointer(context, builder, signature.args, arguments, result_type.lane_count)
        elements = builder.load(pointer, align=1)
        if array.dtype == types.uint16:
            halves = builder.bitcast(elements, ir.VectorType(ir.HalfType(), result_type.lane_count))
            return builder.fpext(halves, result_type.llvm_type)
        return elements if array.dtype == types.float32 else builder.sitofp(elements, result_type.llvm_type)

    return (result_type(array, offset, lane_count), emit_code) if array.layout == "C" else None


@intrinsic
def load_scalar(_: Any, array: Any, offset: Any) -> Any:
    """Load the element of `array` at the flat `offset`, without the strides and sign test of an index."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_pointer(context, builder, signature.args, arguments, 1)
        return builder.load(builder.bitcast(pointer, context.get_data_type(array.dtype).as_pointer()))

    return (array.dtype(array, offset), emit_code) if array.layout == "C" else None


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` in a float32 or int32 `array`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_pointer(context, builder, signature.args, arguments, vector.lane_count)
        elements = arguments[2]
        if array.dtype != types.float32:
            integer_type = ir.VectorType(context.get_data_type(array.dtype), vector.lane_count)
            elements = builder.fptosi(elements, integer_type)
        builder.store(elements, pointer, align=1)

    return (types.void(array, offset, vector), emit_code) if array.layout == "C" else None


@intrinsic
def select_lanes(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `mask` is set, and `if_false` in the others."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(*emit_operands(context, builder, signature, arguments))

    return make_float_type(mask.lane_count)(mask, if_true, if_false), emit_code


@intrinsic
def multiply_add(_: Any, vector: Any, factor: Any, addend: Any) -> Any:
    """Return `vector * factor + addend`, as a fused multiply-add where the CPU has one."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = emit_operands(context, builder, signature, arguments)
        return emit_call(builder, f"llvm.fmuladd.v{vector.lane_count}f32", vector.llvm_type, operands)

    return vector(vector, factor, addend), emit_code


@intrinsic
def compute_square_root(_: Any, vector: Any) -> Any:
    """Return the square root of each lane of `vector`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_call(builder, f"llvm.sqrt.v{vector.lane_count}f32", vector.llvm_type, arguments)

    return vector(vector), emit_code


@intrinsic
def compute_power_of_two(_: Any, exponents: Any) -> Any:
    """Return `2 ** exponents`, for integer values from -126 to 127."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int32_type = make_int32_type(exponents.lane_count)
        biased_exponents = builder.add(builder.fptosi(arguments[0], int32_type), int32_type(127))
        return builder.bitcast(builder.shl(biased_exponents, int32_type(23)), exponents.llvm_type)

    return exponents(exponents), emit_code


@intrinsic
def prefetch_element(_: Any, array: Any, offset: Any) -> Any:
    """Start to load the element of `array` at `offset` into the cache, without waiting for it."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, int32 = emit_pointer(context, builder, signature.args, arguments, 1), ir.IntType(32)
        pointer = builder.bitcast(pointer, cgutils.voidptr_t)
        operands = [pointer, int32(0), int32(3), int32(1)]  # Read, all cache levels, data.
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), operands)

    return (types.void(array, offset), emit_code) if array.layout == "C" else None


def _make_reduction(emit_instruction: Callable[..., Any]) -> Callable[..., Any]:
    """Return the code generator of a pairwise reduction. The lane count must be a power of two."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, half_count = arguments[0], signature.args[0].lane_count // 2
        while half_count:
            mask_type = make_int32_type(half_count)
            lower = builder.shuffle_vector(vector, vector, mask_type(list(range(half_count))))
            upper = builder.shuffle_vector(vector, vector, mask_type(list(range(half_count, 2 * half_count))))
            vector, half_count = emit_instruction(builder, lower, upper), half_count // 2
        return builder.extract_element(vector, ir.IntType(32)(0))

    return emit_code


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`."""
    return types.float32(vector), _make_reduction(ir.IRBuilder.fadd)


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    """Return the maximum of the lanes of `vector`."""

    def emit_maximum(builder: Any, left: Any, right: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", left, right), left, right)

    return types.float32(vector), _make_reduction(emit_maximum)


@intrinsic
def pack_mask(_: Any, mask: Any) -> Any:
    """Return a `mask` of up to 64 lanes as an integer, with lane 0 in the lowest bit."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(mask.lane_count)), ir.IntType(64))

    return types.uint64(mask), emit_code


@intrinsic
def count_set_bits(_: Any, bits: Any) -> Any:
    """Return the population count of `bits`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), emit_code


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of `bits`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.uint64(types.uint64), emit_code
