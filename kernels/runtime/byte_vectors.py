"""SIMD intrinsics on uint8 vectors, which have four times the lanes of those in `simd` per register."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from openset_oracle.kernels.runtime.simd import REGISTER_WIDTH
from openset_oracle.kernels.runtime.vector_type import VectorType, emit_pointer, emit_splat, make_float_type

BYTE_LANE_COUNT = 32
_BYTES = VectorType(BYTE_LANE_COUNT, ir.IntType(8))
_UINT16 = ir.VectorType(ir.IntType(16), BYTE_LANE_COUNT)


@intrinsic
def load_bytes(_: Any, array: Any, offset: Any) -> Any:
    """Load from a C-contiguous uint8 `array`, at the flat `offset`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            emit_pointer(context, builder, signature.args, arguments, BYTE_LANE_COUNT), align=1
        )

    return (_BYTES(array, offset), emit_code) if array.layout == "C" and array.dtype == types.uint8 else None


@intrinsic
def store_bytes(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` in a C-contiguous uint8 or uint16 `array`, at the flat `offset`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_pointer(context, builder, signature.args, arguments, BYTE_LANE_COUNT)
        is_widened = array.dtype == types.uint16
        builder.store(builder.zext(arguments[2], _UINT16) if is_widened else arguments[2], pointer, align=1)

    return types.void(array, offset, _BYTES), emit_code


@intrinsic
def add_byte_squares(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Add the squares of `vector` to a C-contiguous uint16 `array`, at the flat `offset`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = emit_pointer(context, builder, signature.args, arguments, BYTE_LANE_COUNT)
        values = builder.zext(arguments[2], _UINT16)
        builder.store(
            builder.add(builder.load(pointer, align=1), builder.mul(values, values)), pointer, align=1
        )

    return types.void(array, offset, _BYTES), emit_code


@intrinsic
def load_unsigned(_: Any, array: Any, offset: Any) -> Any:
    """Load one register of float32 from a C-contiguous uint8 or uint16 `array`, at the flat `offset`."""
    result_type = make_float_type(REGISTER_WIDTH)

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = emit_pointer(context, builder, signature.args, arguments, REGISTER_WIDTH)
        return builder.uitofp(builder.load(pointer, align=1), result_type.llvm_type)

    return result_type(array, offset), emit_code


@intrinsic
def broadcast_byte(_: Any, value: Any) -> Any:
    """Return a vector with the lowest byte of `value` in every lane."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_splat(builder, arguments[0], BYTE_LANE_COUNT)

    return _BYTES(types.uint8), emit_code


@intrinsic
def subtract_bytes(_: Any, left: Any, right: Any) -> Any:
    """Return `left - right`, modulo 256."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sub(*arguments)

    return _BYTES(_BYTES, _BYTES), emit_code


@intrinsic
def add_where_at_most(_: Any, sums: Any, addends: Any, values: Any, limits: Any) -> Any:
    """Return `sums`, plus `addends` modulo 256 in the lanes where `values <= limits`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask = builder.sext(builder.icmp_unsigned("<=", *arguments[2:]), _BYTES.llvm_type)
        return builder.add(arguments[0], builder.and_(mask, arguments[1]))

    return _BYTES(_BYTES, _BYTES, _BYTES, _BYTES), emit_code


@intrinsic
def convert_bytes(_: Any, vector: Any) -> Any:
    """Return the lanes of `vector` as float32."""
    result_type = make_float_type(BYTE_LANE_COUNT)

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.uitofp(arguments[0], result_type.llvm_type)

    return result_type(_BYTES), emit_code
