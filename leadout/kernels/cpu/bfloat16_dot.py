"""Dot products of bfloat16 pairs, of which `vdpbf16ps` does twice as many as a float32 multiply-add.

A pair is two neighbouring inputs in one 32-bit word. Both operands are paired, so the activations are rounded
to bfloat16. The sums stay in float32.
"""

import numpy as np
from llvmlite import ir

from leadout.kernels.cpu.codegen import (
    F32,
    I32,
    constant,
    emit_call,
    emit_concatenate,
    emit_multiply_add,
    emit_permute,
)
from leadout.kernels.cpu.compiler import CPU_FEATURES, helper
from leadout.kernels.cpu.memory import at, cast

HAS_VDPBF16PS = "avx512bf16" in CPU_FEATURES
_VDPBF16PS = "llvm.x86.avx512bf16.dpbf16ps.512"
_LANES = 16  # of `vdpbf16ps`
_INFINITY = 0x7F800000
_NAN = 0x7FC0


@helper
def round_to_pairs(x: np.ndarray) -> np.ndarray:
    """Round [rows, inputs] to bfloat16. Returns the pairs' bits as float32, [rows, inputs / 2]."""
    pairs = np.empty((x.shape[0], x.shape[1] // 2), np.float32)
    source = cast(at(x, 0), np.uint32)
    destination = cast(at(pairs, 0), np.uint16)
    for i in range(x.size):
        bits = source[i]
        to_even = (bits >> 16) & 1
        rounded = np.uint32(bits + 0x7FFF + to_even) >> 16
        is_nan = np.uint32(bits & 0x7FFFFFFF) > _INFINITY
        destination[i] = _NAN if is_nan else rounded
    return pairs


def emit_dot(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, sums: ir.Value) -> ir.Value:
    """Add the dot product of each lane's two pairs to `sums`. All three are vectors of float32."""
    words = ir.VectorType(I32, sums.type.count)
    left = builder.bitcast(left, words)
    right = builder.bitcast(right, words)
    if not HAS_VDPBF16PS:
        return _emit_portable_dot(builder, left, right, sums)
    registers = []
    for start in range(0, words.count, _LANES):
        lanes = range(start, start + _LANES)
        operands = [emit_permute(builder, operand, lanes) for operand in (sums, left, right)]
        registers.append(emit_call(builder, _VDPBF16PS, ir.VectorType(F32, _LANES), *operands))
    return emit_concatenate(builder, *registers)


def _emit_portable_dot(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, sums: ir.Value) -> ir.Value:
    """Round as `vdpbf16ps` does: add the product of the high halves, and then that of the low ones."""
    high_mask = constant(left.type, 0xFFFF0000)
    highs = [builder.bitcast(builder.and_(pairs, high_mask), sums.type) for pairs in (left, right)]
    lows = [
        builder.bitcast(builder.shl(pairs, constant(left.type, 16)), sums.type) for pairs in (left, right)
    ]
    sums = emit_multiply_add(builder, highs[0], highs[1], sums)
    return emit_multiply_add(builder, lows[0], lows[1], sums)
