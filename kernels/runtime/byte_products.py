"""SIMD intrinsics for dot products of bytes, which x86 computes at up to four times the rate of float32.

The operands have the type of a float32 vector, and each lane holds the bits of four factors or of their sums.
With VNNI a lane has one int32 sum. Without it, a lane has two int16 sums, which wrap around on overflow: that
of bytes 0 and 1, and that of bytes 2 and 3.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from openset_oracle.kernels.runtime.simd import CPU_FEATURES
from openset_oracle.kernels.runtime.vector_type import emit_call, emit_operands, make_int32_type

HAS_BYTE_PRODUCTS = "+avx2" in CPU_FEATURES
_HAS_AVX512 = "+avx512bw" in CPU_FEATURES
HAS_VNNI = ("+avx512vnni" if _HAS_AVX512 else "+avxvnni") in CPU_FEATURES
_REGISTER_BITS = 512 if _HAS_AVX512 else 256
_INT8, _INT16, _INT32 = (ir.VectorType(ir.IntType(bits), _REGISTER_BITS // bits) for bits in (8, 16, 32))


def _emit_by_register(builder: Any, emit_register: Callable[..., Any], operands: list[Any]) -> Any:
    """Apply `emit_register` to each register of the float32 vectors `operands`, as int32."""
    vector_type = operands[0].type
    if vector_type.count == _INT32.count:
        result = emit_register(builder, *(builder.bitcast(operand, _INT32) for operand in operands))
        return builder.bitcast(result, vector_type)
    indices, halves = list(range(vector_type.count)), []
    for half in (indices[: len(indices) // 2], indices[len(indices) // 2 :]):
        mask = make_int32_type(len(half))(half)
        half_operands = [builder.shuffle_vector(operand, operand, mask) for operand in operands]
        halves.append(_emit_by_register(builder, emit_register, half_operands))
    return builder.shuffle_vector(*halves, make_int32_type(len(indices))(indices))


def _emit_products(builder: Any, signed: Any, unsigned: Any, sums: Any) -> Any:
    if HAS_VNNI:
        return emit_call(
            builder, f"llvm.x86.avx512.vpdpbusd.{_REGISTER_BITS}", _INT32, [sums, unsigned, signed]
        )
    name = "llvm.x86.avx512.pmaddubs.w.512" if _HAS_AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
    factors = [builder.bitcast(unsigned, _INT8), builder.bitcast(signed, _INT8)]
    return builder.add(builder.bitcast(sums, _INT16), emit_call(builder, name, _INT16, factors))


def _emit_totals(builder: Any, totals: Any, sums: Any) -> Any:
    if not HAS_VNNI:
        name = "llvm.x86.avx512.pmaddw.d.512" if _HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
        sums = emit_call(builder, name, _INT32, [builder.bitcast(sums, _INT16), _INT16(1)])
    return builder.add(totals, sums)


@intrinsic
def multiply_add_bytes(_: Any, signed: Any, unsigned: Any, sums: Any) -> Any:
    """Add the products of the int8 in `signed` and the uint8 in `unsigned` to `sums`.

    It requires HAS_BYTE_PRODUCTS. The two products of adjacent bytes must have a sum that fits in int16.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_by_register(
            builder, _emit_products, emit_operands(context, builder, signature, arguments)
        )

    return signed(signed, unsigned, sums), emit_code


@intrinsic
def add_byte_sums(_: Any, totals: Any, sums: Any) -> Any:
    """Add the `sums` of `multiply_add_bytes` to `totals`, whose lanes hold the bits of int32."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_by_register(builder, _emit_totals, arguments)

    return totals(totals, sums), emit_code


@intrinsic
def convert_totals(_: Any, totals: Any) -> Any:
    """Convert the `totals` of `add_byte_sums` to float32."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sitofp(
            builder.bitcast(arguments[0], make_int32_type(totals.lane_count)), totals.llvm_type
        )

    return totals(totals), emit_code
