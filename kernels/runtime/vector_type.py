"""The Numba type of a SIMD vector, its operators, and the code generation that `simd` intrinsics share.

A vector supports `+ - * /` and `< <= == >`, with another vector or a scalar.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable


class VectorType(types.Type):
    """An LLVM vector of `lane_count` elements."""

    def __init__(self, lane_count: int, element_type: ir.Type) -> None:
        self.lane_count = lane_count
        self.llvm_type = ir.VectorType(element_type, lane_count)
        super().__init__(f"Vector({lane_count} x {element_type})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


def make_float_type(lane_count: int) -> VectorType:
    """Return the Numba type of a float32 vector."""
    return VectorType(lane_count, ir.FloatType())


def make_int32_type(lane_count: int) -> ir.VectorType:
    """Return the LLVM type of an int32 vector, which is also the type of a shuffle mask."""
    return ir.VectorType(ir.IntType(32), lane_count)


def emit_splat(builder: Any, scalar: Any, lane_count: int) -> Any:
    """Return a vector with the LLVM value `scalar` in every lane."""
    zeros = ir.VectorType(scalar.type, lane_count)(None)
    vector = builder.insert_element(zeros, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, zeros, make_int32_type(lane_count)(None))


def emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, lane_count: int) -> Any:
    """Return a vector `value` unchanged, or a scalar `value` as float32 in every lane."""
    if isinstance(value_type, VectorType):
        return value
    return emit_splat(builder, context.cast(builder, value, value_type, types.float32), lane_count)


def emit_operands(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Broadcast all `arguments` to the lane count of the return type."""
    return [
        emit_broadcast(context, builder, argument, argument_type, signature.return_type.lane_count)
        for argument, argument_type in zip(arguments, signature.args, strict=True)
    ]


def emit_call(builder: Any, name: str, result_type: ir.Type, operands: Any) -> Any:
    """Call the LLVM intrinsic `name` with `operands`."""
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)


def emit_pointer(context: Any, builder: Any, argument_types: Any, arguments: Any, lane_count: int) -> Any:
    """Return a pointer to `lane_count` elements. The first two `arguments` are an array and a flat offset."""
    array_type, offset_type = argument_types[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    offset = context.cast(builder, arguments[1], offset_type, types.intp)
    if context.enable_boundscheck:
        for index in (offset, builder.add(offset, offset.type(lane_count - 1))):
            cgutils.do_boundscheck(context, builder, index, array.nitems)
    llvm_type = ir.VectorType(context.get_data_type(array_type.dtype), lane_count)
    return builder.bitcast(builder.gep(array.data, [offset]), llvm_type.as_pointer())


def _register_operator(operation: Any, element_type: ir.Type, emit_instruction: Callable[..., Any]) -> None:
    """Define the binary `operation` on vectors, with result lanes of `element_type`."""

    @type_callable(operation)
    def make_typer(_: Any) -> Any:
        def infer_result_type(left: Any, right: Any) -> VectorType | None:
            operand = left if isinstance(left, VectorType) else right
            return VectorType(operand.lane_count, element_type) if isinstance(operand, VectorType) else None

        return infer_result_type

    @lower_builtin(operation, VectorType, VectorType)
    @lower_builtin(operation, VectorType, types.Number)
    @lower_builtin(operation, types.Number, VectorType)
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_instruction(builder, *emit_operands(context, builder, signature, arguments))


def _register_comparison(operation: Any, symbol: str) -> None:
    _register_operator(
        operation, ir.IntType(1), lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)
    )


_register_operator(operator.add, ir.FloatType(), ir.IRBuilder.fadd)
_register_operator(operator.iadd, ir.FloatType(), ir.IRBuilder.fadd)
_register_operator(operator.sub, ir.FloatType(), ir.IRBuilder.fsub)
_register_operator(operator.isub, ir.FloatType(), ir.IRBuilder.fsub)
_register_operator(operator.mul, ir.FloatType(), ir.IRBuilder.fmul)
_register_operator(operator.truediv, ir.FloatType(), ir.IRBuilder.fdiv)
_register_comparison(operator.lt, "<")
_register_comparison(operator.le, "<=")
_register_comparison(operator.eq, "==")
_register_comparison(operator.gt, ">")
