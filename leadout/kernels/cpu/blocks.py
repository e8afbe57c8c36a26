"""The inner loop of products in integers: rows of rounded tokens times one block of a panel.

A weight is `step * code + low`, with a step and a low for every INTEGER_BLOCK inputs of an output. A block
of a panel is its codes, then its steps and then its lows, those in bfloat16. A word of codes is four inputs
of one output. With 4 bits, the high nibbles hold the block's second half. With 8, a low is always
-128 steps, and is not stored.

A token's block is TOKEN_WORDS words: signed codes, then as floats its step and the sum of its values.
Integer sums are exact, and blocks are added in order, so the products are batch-invariant.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from leadout.kernels.constants import INTEGER_BLOCK
from leadout.kernels.cpu.compiler import FEATURES
from leadout.kernels.cpu.memory import (
    BFLOAT16,
    F32,
    I8,
    I16,
    I32,
    I64,
    emit_call,
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_read,
    emit_splat,
    emit_store,
)
from leadout.kernels.cpu.tile import PANEL_COLUMNS

CODE_WORDS = INTEGER_BLOCK // 4
TOKEN_WORDS = CODE_WORDS + 2
_LANES = PANEL_COLUMNS // 2  # of one register
_WORDS, _FLOATS = ir.VectorType(I32, _LANES), ir.VectorType(F32, _LANES)
_HALVES, _BYTES = ir.VectorType(I16, 2 * _LANES), ir.VectorType(I8, 4 * _LANES)
_CACHE_LINE = 64
_VNNI = "avx512vnni" in FEATURES
_AVX2 = "avx2" in FEATURES and _LANES == 8


def _block_of(bits: int) -> Any:
    """Builds block(rows, tokens, weights, sums, ahead, gap), which adds to `sums`, [rows, PANEL_COLUMNS].

    It prefetches half a block from `ahead`, and half from `gap` bytes beyond that.
    """
    stored_words = CODE_WORDS * bits // 8
    steps_at = 4 * stored_words * PANEL_COLUMNS

    def load(b: ir.IRBuilder, weights: ir.Value, column: int) -> tuple[list[ir.Value], ir.Value, ir.Value]:
        def after(offset: int) -> ir.Value:
            return b.gep(weights, [I64(offset)])

        words = [emit_load(b, after(4 * (k * PANEL_COLUMNS + column)), _WORDS) for k in range(stored_words)]
        steps = emit_read(b, after(steps_at + 2 * column), BFLOAT16, _LANES)
        if bits == 8 and _AVX2:  # its product takes signed codes, which need no low
            return [b.xor(word, _WORDS([0x80808080] * _LANES)) for word in words], steps, _FLOATS(None)
        if bits == 8:
            return words, steps, b.fmul(steps, _FLOATS([-128.0] * _LANES))
        words += [b.lshr(word, _WORDS([4] * _LANES)) for word in words]
        lows = emit_read(b, after(steps_at + 2 * (PANEL_COLUMNS + column)), BFLOAT16, _LANES)
        return [b.and_(word, _WORDS([0x0F0F0F0F] * _LANES)) for word in words], steps, lows

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        rows, tokens, weights, sums, ahead, gap = args
        for line in range(0, steps_at // 2 + 2 * PANEL_COLUMNS, _CACHE_LINE):
            for stream in ahead, b.gep(ahead, [gap]):
                emit_prefetch(b, b.gep(stream, [I64(line)]))
        in_registers = {column: load(b, weights, column) for column in (0, _LANES)}
        with cgutils.for_range(b, rows) as row:
            token = b.gep(tokens, [b.mul(row.index, I64(TOKEN_WORDS))])
            *codes, step, total = (
                emit_splat(b, b.load(b.gep(token, [I64(k)])), _LANES) for k in range(TOKEN_WORDS)
            )
            for column, (words, steps, lows) in in_registers.items():
                dot = _emit_dot(b, [*zip(words, codes, strict=True)], bits)
                out = b.gep(sums, [b.add(b.mul(row.index, I64(PANEL_COLUMNS)), I64(column))])
                value = emit_multiply_add(b, b.bitcast(total, _FLOATS), lows, emit_load(b, out, _FLOATS))
                scaled = b.fmul(b.sitofp(dot, _FLOATS), b.bitcast(step, _FLOATS))
                emit_store(b, out, emit_multiply_add(b, scaled, steps, value))

    @intrinsic
    def block(_: Any, rows: Any, tokens: Any, weights: Any, sums: Any, ahead: Any, gap: Any) -> Any:
        return types.void(types.int64, tokens, weights, sums, ahead, types.int64), generate

    return block


def _emit_dot(b: ir.IRBuilder, factors: Sequence[tuple[ir.Value, ir.Value]], bits: int) -> ir.Value:
    """In each word, the sum of the products of the factors' bytes: a weight's by a token's."""
    if _VNNI:
        total = _WORDS(None)
        for pair in factors:
            total = emit_call(b, "llvm.x86.avx512.vpdpbusd.512", _WORDS, total, *pair)
        return total
    if _AVX2:
        return _emit_avx2_dot(b, [[b.bitcast(each, _BYTES) for each in pair] for pair in factors], bits)
    sums, eight = [], _HALVES([8] * _HALVES.count)
    for unsigned, signed in factors:
        left, right = b.bitcast(unsigned, _HALVES), b.bitcast(signed, _HALVES)
        evens = b.and_(left, _HALVES([0xFF] * _HALVES.count)), b.ashr(b.shl(right, eight), eight)
        sums += [_emit_pair_sums(b, *evens), _emit_pair_sums(b, b.lshr(left, eight), b.ashr(right, eight))]
    return reduce(b.add, sums)


def _emit_avx2_dot(b: ir.IRBuilder, factors: Sequence[Sequence[ir.Value]], bits: int) -> ir.Value:
    """It multiplies unsigned bytes by signed ones, and adds pairs of those in 16 bits, which must suffice."""
    pairs_of, ones = partial(emit_call, b, "llvm.x86.avx2.pmadd.ub.sw", _HALVES), _HALVES([1] * _HALVES.count)
    widened = partial(emit_call, b, "llvm.x86.avx2.pmadd.wd", _WORDS)
    if bits == 4:
        return widened(reduce(b.add, (pairs_of(*each) for each in factors)), ones)
    signed = partial(emit_call, b, "llvm.x86.avx2.psign.b", _BYTES)
    pairs = (pairs_of(signed(token, token), signed(weight, token)) for weight, token in factors)
    return reduce(b.add, (widened(each, ones) for each in pairs))


def _emit_pair_sums(b: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Each word's two products, added. LLVM knows this pattern for one instruction."""
    wide = ir.VectorType(I32, _HALVES.count)
    products = b.mul(b.sext(left, wide), b.sext(right, wide))
    return b.add(*(b.shuffle_vector(products, products, _WORDS([*range(i, wide.count, 2)])) for i in (0, 1)))


block_of_8_bits, block_of_4_bits = _block_of(8), _block_of(4)
