"""A SIMD vector of 16 floats for Numba, which LLVM spreads over whatever registers the CPU has.

With explicit vectors, the order of every sum is ours rather than the optimiser's. Batch invariance needs
that. Vectors support +, -, * and /.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from leadout.kernels.cpu.codegen import (
    F32,
    I8,
    I32,
    constant,
    emit_load,
    emit_multiply_add,
    emit_permute,
    emit_splat,
    emit_store,
)
from leadout.kernels.cpu.compiler import helper
from leadout.kernels.cpu.memory import Pointer, at

LANES = 16
Vector: TypeAlias = Any  # LANES float32 numbers
_EmitBinary = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]

_FLOATS = ir.VectorType(F32, LANES)
_WORDS = ir.VectorType(I32, LANES)
# Adding this to a float32 rounds it to an integer, and leaves that integer in the sum's low bits.
_ROUNDER = 1.5 * 2**23
# The range over which e^x is a normal float32.
_MIN_EXP_INPUT = -87.0
_MAX_EXP_INPUT = 88.0


class _VectorType(types.Type):
    """The Numba type of a `Vector`."""


_VECTOR = _VectorType("leadout_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Tells Numba to hold a `Vector` as an LLVM vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return emit_splat(builder, args[0], LANES)

    return _VECTOR(types.float32), generate


@intrinsic
def load(_: Any, pointer: Any, count: Any, filler: Any) -> Any:
    """Load min(count, LANES) floats, with `filler` in any lanes beyond them."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        source, count, filler = args
        buffer = cgutils.alloca_once(builder, _FLOATS)
        is_full = builder.icmp_signed(">=", count, count.type(LANES))
        full_block = builder.block
        with builder.if_then(builder.not_(is_full), likely=False):
            builder.store(emit_splat(builder, filler, LANES), buffer)
            padded = builder.bitcast(buffer, source.type)
            cgutils.memcpy(builder, padded, source, count)
            partial_block = builder.block
        address = builder.phi(source.type)
        address.add_incoming(source, full_block)
        address.add_incoming(padded, partial_block)
        return emit_load(builder, address, _FLOATS)

    return _VECTOR(pointer, types.int64, types.float32), generate


@intrinsic
def store(_: Any, pointer: Any, count: Any, vector: Any) -> Any:
    """Store the first min(count, LANES) lanes."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        destination, count, value = args
        is_full = builder.icmp_signed(">=", count, count.type(LANES))
        with builder.if_else(is_full, likely=True) as (when_full, when_partial):
            with when_full:
                emit_store(builder, destination, value)
            with when_partial:
                buffer = builder.bitcast(cgutils.alloca_once_value(builder, value), destination.type)
                cgutils.memcpy(builder, destination, buffer, count)

    return types.void(pointer, types.int64, _VECTOR), generate


@intrinsic
def store_int8(_: Any, pointer: Any, vector: Any) -> Any:
    """Store every lane, which must be a whole number from -128 to 127, as one byte."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        destination, value = args
        integers = builder.fptosi(value, _WORDS)
        emit_store(builder, destination, builder.trunc(integers, ir.VectorType(I8, LANES)))

    return types.void(pointer, _VECTOR), generate


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Compute left * right + addend, fused if the CPU has FMA."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return emit_multiply_add(builder, *args)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), generate


def _make_elementwise(emit: _EmitBinary) -> Any:
    """Build an intrinsic that applies a binary operation to two vectors, lane by lane."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return emit(builder, *args)

    @intrinsic
    def elementwise(_: Any, left: Any, right: Any) -> Any:
        return _VECTOR(_VECTOR, _VECTOR), generate

    return elementwise


def _make_reduction(emit: _EmitBinary) -> Any:
    """Build an intrinsic that reduces a vector to a scalar with a binary operation, in a fixed order."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        reduced = args[0]
        for distance in (8, 4, 2, 1):
            partners = emit_permute(builder, reduced, [lane ^ distance for lane in range(LANES)])
            reduced = emit(builder, reduced, partners)
        return builder.extract_element(reduced, I32(0))

    @intrinsic
    def reduction(_: Any, vector: Any) -> Any:
        return types.float32(_VECTOR), generate

    return reduction


def _define_operator(python_operator: Any, emit: _EmitBinary) -> None:
    """Teach Numba a Python operator for two vectors."""
    operation = _make_elementwise(emit)

    # Numba requires this signature to equal the lambda's, so it cannot be annotated.
    @overload(python_operator)
    def _(left, right):  # type: ignore[no-untyped-def]
        if left == _VECTOR and right == _VECTOR:
            return lambda left, right: operation(left, right)
        return None


def _emit_maximum(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _emit_minimum(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
maximum = _make_elementwise(_emit_maximum)
minimum = _make_elementwise(_emit_minimum)
reduce_sum = _make_reduction(ir.IRBuilder.fadd)
reduce_max = _make_reduction(_emit_maximum)


@intrinsic
def swap_neighbours(_: Any, vector: Any) -> Any:
    """Exchange each even lane with the odd one after it."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return emit_permute(builder, args[0], [lane ^ 1 for lane in range(LANES)])

    return _VECTOR(_VECTOR), generate


def _emit_exp_parts(builder: ir.IRBuilder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Split e^x into 2^n and e^r - 1, where x = n ln(2) + r and |r| <= ln(2) / 2.

    `x` is first clamped to the range in which e^x is a normal float32.
    """
    x = _emit_maximum(builder, x, constant(_FLOATS, _MIN_EXP_INPUT))
    x = _emit_minimum(builder, x, constant(_FLOATS, _MAX_EXP_INPUT))
    rounder = constant(_FLOATS, _ROUNDER)
    n_in_low_bits = emit_multiply_add(builder, x, constant(_FLOATS, 1 / math.log(2)), rounder)
    n = builder.fsub(n_in_low_bits, rounder)

    ln2_high = 355 / 512  # it has few bits, so that its product with n is exact
    r = emit_multiply_add(builder, n, constant(_FLOATS, -ln2_high), x)
    r = emit_multiply_add(builder, n, constant(_FLOATS, ln2_high - math.log(2)), r)

    taylor_series = constant(_FLOATS, 1 / math.factorial(7))
    for power in range(6, 0, -1):
        coefficient = constant(_FLOATS, 1 / math.factorial(power))
        taylor_series = emit_multiply_add(builder, taylor_series, r, coefficient)

    exponent = builder.add(builder.bitcast(n_in_low_bits, _WORDS), constant(_WORDS, 127))
    power_of_two = builder.bitcast(builder.shl(exponent, constant(_WORDS, 23)), _FLOATS)
    return power_of_two, builder.fmul(taylor_series, r)


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """Compute e^x in each lane. The result is exactly 0 from -87 down."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        x = args[0]
        power_of_two, expm1_remainder = _emit_exp_parts(builder, x)
        result = emit_multiply_add(builder, power_of_two, expm1_remainder, power_of_two)
        in_range = builder.fcmp_ordered(">", x, constant(_FLOATS, _MIN_EXP_INPUT))
        return builder.select(in_range, result, constant(_FLOATS, 0.0))

    return _VECTOR(_VECTOR), generate


@intrinsic
def tanh(_: Any, vector: Any) -> Any:
    """Compute tanh(x) in each lane, as expm1(2x) / (expm1(2x) + 2), which stays accurate near 0."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        x = args[0]
        power_of_two, expm1_remainder = _emit_exp_parts(builder, builder.fadd(x, x))
        power_less_one = builder.fsub(power_of_two, constant(_FLOATS, 1.0))
        expm1 = emit_multiply_add(builder, power_of_two, expm1_remainder, power_less_one)
        return builder.fdiv(expm1, builder.fadd(expm1, constant(_FLOATS, 2.0)))

    return _VECTOR(_VECTOR), generate


@helper
def round_to_nearest(vector: Vector) -> Vector:
    """Round each lane, which must be within 2^22 of 0, to the nearest whole number."""
    return vector + splat(_ROUNDER) - splat(_ROUNDER)


@helper
def max_of(values: Pointer, count: int) -> float:
    """Return the largest of `count` floats, ignoring NaNs."""
    largest = splat(-math.inf)
    for i in range(0, count, LANES):
        largest = maximum(load(at(values, i), count - i, -math.inf), largest)
    return reduce_max(largest)


@helper
def softmax_numerators(values: Pointer, count: int, scale: float, out: Pointer) -> float:
    """Write exp((values - max(values)) * scale) to `out`, and return its sum, the softmax's denominator."""
    peak = splat(max_of(values, count))
    sums = splat(0)
    for i in range(0, count, LANES):
        numerators = exp((load(at(values, i), count - i, -math.inf) - peak) * splat(scale))
        store(at(out, i), count - i, numerators)
        sums = sums + numerators
    return reduce_sum(sums)
