"""A vector of 16 floats for Numba, which LLVM spreads over whatever registers the CPU has.

Written out like this, the order of every sum is ours rather than the optimiser's.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from leadout.kernels.cpu.compiler import helper
from leadout.kernels.cpu.memory import F32, I8, I32, at, emit_load, emit_multiply_add, emit_splat, emit_store

LANES = 16
_FLOATS, _WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class _VectorType(types.Type):
    pass


_VECTOR = _VectorType("leadout_vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _VECTOR(types.float32), lambda context, b, signature, args: emit_splat(b, args[0], LANES)


@intrinsic
def load(_: Any, pointer: Any, count: Any, filler: Any) -> Any:
    """Up to `count` floats, with `filler` in any lanes beyond them."""

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        source, count, filler = args
        buffer = cgutils.alloca_once(b, _FLOATS)
        full, before = b.icmp_signed(">=", count, count.type(LANES)), b.block
        with b.if_then(b.not_(full), likely=False):
            b.store(emit_splat(b, filler, LANES), buffer)
            cgutils.memcpy(b, padded := b.bitcast(buffer, source.type), source, count)
            after = b.block
        chosen = b.phi(source.type)
        chosen.add_incoming(source, before)
        chosen.add_incoming(padded, after)
        return emit_load(b, chosen, _FLOATS)

    return _VECTOR(pointer, types.int64, types.float32), generate


@intrinsic
def store(_: Any, pointer: Any, count: Any, vector: Any) -> Any:
    """Write up to `count` lanes."""

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        destination, count, value = args
        with b.if_else(b.icmp_signed(">=", count, count.type(LANES)), likely=True) as (full, partial):
            with full:
                emit_store(b, destination, value)
            with partial:
                buffer = b.bitcast(cgutils.alloca_once_value(b, value), destination.type)
                cgutils.memcpy(b, destination, buffer, count)

    return types.void(pointer, types.int64, _VECTOR), generate


@intrinsic
def store_bytes(_: Any, pointer: Any, vector: Any) -> Any:
    """Write every lane, a whole number from -128 to 127, as a byte."""

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        emit_store(b, args[0], b.trunc(b.fptosi(args[1], _WORDS), ir.VectorType(I8, LANES)))

    return types.void(pointer, _VECTOR), generate


def _lanewise(emit: Callable[..., ir.Value]) -> Any:
    @intrinsic
    def operation(_: Any, left: Any, right: Any) -> Any:
        return _VECTOR(_VECTOR, _VECTOR), lambda context, b, signature, args: emit(b, *args)

    return operation


def _across_lanes(emit: Callable[..., ir.Value]) -> Any:
    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        (folded,) = args
        for distance in (8, 4, 2, 1):
            partners = b.shuffle_vector(folded, folded, _WORDS([lane ^ distance for lane in range(LANES)]))
            folded = emit(b, folded, partners)
        return b.extract_element(folded, I32(0))

    return intrinsic(lambda _, vector: (types.float32(_VECTOR), generate))


def _emit_maximum(b: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", left, right), left, right)


def _emit_minimum(b: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered("<", left, right), left, right)


def _define_operator(symbol: Any, emit: Callable[..., ir.Value]) -> None:
    operation = _lanewise(emit)

    @overload(symbol)
    def _(left, right):  # type: ignore[no-untyped-def]  # Numba compares this signature with the lambda's
        return (lambda left, right: operation(left, right)) if left == right == _VECTOR else None


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
maximum, minimum = _lanewise(_emit_maximum), _lanewise(_emit_minimum)
total = _across_lanes(ir.IRBuilder.fadd)
largest_lane = _across_lanes(_emit_maximum)


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), lambda context, b, signature, args: emit_multiply_add(b, *args)


def _constant(value: float) -> ir.Value:
    return _FLOATS([value] * LANES)


def _emit_exponential(b: ir.IRBuilder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """2^n and e^r - 1, where x = n ln(2) + r and |r| <= ln(2) / 2. It saturates at -87 and 88."""
    fused = partial(emit_multiply_add, b)
    x = _emit_minimum(b, _emit_maximum(b, x, _constant(-87.0)), _constant(88.0))
    # Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
    shifted = fused(x, _constant(1 / math.log(2)), _constant(1.5 * 2**23))
    n = b.fsub(shifted, _constant(1.5 * 2**23))
    ln2_high = 355 / 512  # few bits, so that its product with n is exact
    r = fused(n, _constant(ln2_high - math.log(2)), fused(n, _constant(-ln2_high), x))
    series = _constant(1 / math.factorial(7))
    for power in range(6, 0, -1):
        series = fused(series, r, _constant(1 / math.factorial(power)))
    exponent = b.add(b.bitcast(shifted, _WORDS), _WORDS([127] * LANES))
    return b.bitcast(b.shl(exponent, _WORDS([23] * LANES)), _FLOATS), b.fmul(series, r)


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """It is 0 below -87."""

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        power, rest = _emit_exponential(b, args[0])
        result = emit_multiply_add(b, power, rest, power)
        return b.select(b.fcmp_ordered(">", args[0], _constant(-87.0)), result, _constant(0.0))

    return _VECTOR(_VECTOR), generate


@intrinsic
def tanh(_: Any, vector: Any) -> Any:
    """From e^2x - 1, which is never formed by subtraction where x is small."""

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        power, rest = _emit_exponential(b, b.fadd(args[0], args[0]))
        less_one = emit_multiply_add(b, power, rest, b.fsub(power, _constant(1.0)))
        return b.fdiv(less_one, b.fadd(less_one, _constant(2.0)))

    return _VECTOR(_VECTOR), generate


@helper
def nearest(vector: Any) -> Any:
    """The nearest whole numbers, for lanes within 2^22."""
    return vector + splat(1.5 * 2**23) - splat(1.5 * 2**23)


@helper
def largest(values: Any, count: int) -> float:
    best = splat(-math.inf)
    for i in range(0, count, LANES):
        best = maximum(load(at(values, i), count - i, -math.inf), best)
    return largest_lane(best)


@helper
def exponentiate(values: Any, count: int, scale: float, out: Any) -> float:
    """The numerators of softmax(values * scale), into `out`. Returns their sum."""
    peak, sums = splat(largest(values, count)), splat(0)
    for i in range(0, count, LANES):
        weights = exp((load(at(values, i), count - i, -math.inf) - peak) * splat(scale))
        store(at(out, i), count - i, weights)
        sums = sums + weights
    return total(sums)
