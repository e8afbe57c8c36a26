"""The micro-kernel of integer matmuls: rows of int8 activations times one quantization group of a panel.

A weight is `scale * code + zero_point`, with a scale and a zero point for every QUANT_GROUP_SIZE inputs of
an output. The zero point is a float: the value of code 0.

A group of a panel is stored as its codes, then its scales, then its zero points, those two in bfloat16.
A 32-bit word of codes holds four inputs of one output. With 4 bits, the high nibbles hold the group's
second half. With 8 bits, the zero point is always -128 * scale, and is not stored.

A group of a token's activations is ACTIVATION_WORDS words: its signed codes, then as floats its scale and
the sum of its values. Integer sums are exact, and groups are added in order, so the matmuls are
batch-invariant.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.cpu.codegen import (
    F32,
    I8,
    I16,
    I32,
    I64,
    constant,
    emit_call,
    emit_load,
    emit_multiply_add,
    emit_permute,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from leadout.kernels.cpu.compiler import CPU_FEATURES
from leadout.kernels.cpu.formats import BFLOAT16, emit_read
from leadout.kernels.cpu.tile import PANEL_COLUMNS

CODE_WORDS = QUANT_GROUP_SIZE // 4
ACTIVATION_WORDS = CODE_WORDS + 2

_LANES = PANEL_COLUMNS // 2  # 32-bit lanes in one register
_FLOATS = ir.VectorType(F32, _LANES)
_WORDS = ir.VectorType(I32, _LANES)
_HALVES = ir.VectorType(I16, 2 * _LANES)
_BYTES = ir.VectorType(I8, 4 * _LANES)
_CACHE_LINE = 64
_HAS_VNNI = "avx512vnni" in CPU_FEATURES
_HAS_AVX2 = "avx2" in CPU_FEATURES and _LANES == 8

_CodePairs = Sequence[tuple[ir.Value, ir.Value]]  # (weight codes, activation codes), four to a lane


class _WeightGroup(NamedTuple):
    """One quantization group of half a panel, in registers, with a lane for each column."""

    codes: list[ir.Value]  # CODE_WORDS vectors, with one byte for each code
    scales: ir.Value
    zero_points: ir.Value


def _make_tile(bits: int) -> Any:
    """Build the intrinsic tile(rows, activations, weights, sums, prefetch, stream_gap).

    It adds one group's products to `sums`, [rows, PANEL_COLUMNS]. Meanwhile it fetches half a group from
    `prefetch`, and half from `stream_gap` bytes beyond that.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        rows, activations, weights, sums, prefetch, stream_gap = args
        for offset in range(0, _code_bytes(bits) // 2 + 2 * PANEL_COLUMNS, _CACHE_LINE):
            for stream in prefetch, builder.gep(prefetch, [stream_gap]):
                emit_prefetch(builder, builder.gep(stream, [I64(offset)]))
        groups = {column: _emit_load_group(builder, weights, column, bits) for column in (0, _LANES)}

        with cgutils.for_range(builder, rows) as loop:
            token = builder.gep(activations, [builder.mul(loop.index, I64(ACTIVATION_WORDS))])
            words = [builder.load(builder.gep(token, [I64(k)])) for k in range(ACTIVATION_WORDS)]
            *codes, scale_bits, sum_bits = [emit_splat(builder, word, _LANES) for word in words]
            activation_scale = builder.bitcast(scale_bits, _FLOATS)
            activation_sum = builder.bitcast(sum_bits, _FLOATS)
            for column, group in groups.items():
                dot = _emit_dot(builder, list(zip(group.codes, codes, strict=True)), bits)
                index = builder.add(builder.mul(loop.index, I64(PANEL_COLUMNS)), I64(column))
                address = builder.gep(sums, [index])
                total = emit_load(builder, address, _FLOATS)
                total = emit_multiply_add(builder, activation_sum, group.zero_points, total)
                scaled_dot = builder.fmul(builder.sitofp(dot, _FLOATS), activation_scale)
                total = emit_multiply_add(builder, scaled_dot, group.scales, total)
                emit_store(builder, address, total)

    @intrinsic
    def tile(
        _: Any, rows: Any, activations: Any, weights: Any, sums: Any, prefetch: Any, stream_gap: Any
    ) -> Any:
        return types.void(types.int64, activations, weights, sums, prefetch, types.int64), generate

    return tile


def _code_bytes(bits: int) -> int:
    """Return the bytes of codes in one group of a panel, after which its scales begin."""
    return PANEL_COLUMNS * QUANT_GROUP_SIZE * bits // 8


def _emit_load_group(builder: ir.IRBuilder, group: ir.Value, column: int, bits: int) -> _WeightGroup:
    """Load the half of a panel's group that begins at `column`."""

    def address(byte_offset: int) -> ir.Value:
        return builder.gep(group, [I64(byte_offset)])

    stored_words = CODE_WORDS * bits // 8
    words = [
        emit_load(builder, address(4 * (k * PANEL_COLUMNS + column)), _WORDS) for k in range(stored_words)
    ]
    scales = emit_read(builder, address(_code_bytes(bits) + 2 * column), BFLOAT16, _LANES)
    if bits == 8 and _HAS_AVX2:
        # The AVX2 dot product takes signed codes, which need no zero point.
        signed_codes = [builder.xor(word, constant(_WORDS, 0x80808080)) for word in words]
        return _WeightGroup(signed_codes, scales, _FLOATS(None))
    if bits == 8:
        return _WeightGroup(words, scales, builder.fmul(scales, constant(_FLOATS, -128.0)))

    high_nibbles = [builder.lshr(word, constant(_WORDS, 4)) for word in words]
    zero_points_offset = _code_bytes(bits) + 2 * (PANEL_COLUMNS + column)
    zero_points = emit_read(builder, address(zero_points_offset), BFLOAT16, _LANES)
    codes = [builder.and_(word, constant(_WORDS, 0x0F0F0F0F)) for word in words + high_nibbles]
    return _WeightGroup(codes, scales, zero_points)


def _emit_dot(builder: ir.IRBuilder, pairs: _CodePairs, bits: int) -> ir.Value:
    """Compute each lane's int32 dot product of weight codes with activation codes."""
    if _HAS_VNNI:
        total = _WORDS(None)
        for weights, activations in pairs:
            total = emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", _WORDS, total, weights, activations)
        return total
    if _HAS_AVX2:
        return _emit_avx2_dot(builder, pairs, bits)
    return _emit_portable_dot(builder, pairs)


def _emit_avx2_dot(builder: ir.IRBuilder, pairs: _CodePairs, bits: int) -> ir.Value:
    """Compute the dot product with vpmaddubsw, which multiplies unsigned bytes by signed ones.

    It adds neighbouring products in 16 bits. With 4-bit weights a whole group's sum fits in that. With 8-bit
    weights a pair fits only if both factors are signed, so the activations' signs move to the weights.
    """

    def multiply_pairs(unsigned: ir.Value, signed: ir.Value) -> ir.Value:
        return emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", _HALVES, unsigned, signed)

    def widen(pair_sums: ir.Value) -> ir.Value:
        return emit_call(builder, "llvm.x86.avx2.pmadd.wd", _WORDS, pair_sums, constant(_HALVES, 1))

    def times_sign_of(values: ir.Value, signs: ir.Value) -> ir.Value:
        return emit_call(builder, "llvm.x86.avx2.psign.b", _BYTES, values, signs)

    total = None
    for weight_words, activation_words in pairs:
        weights = builder.bitcast(weight_words, _BYTES)
        activations = builder.bitcast(activation_words, _BYTES)
        if bits == 4:
            term = multiply_pairs(weights, activations)
        else:
            magnitudes = times_sign_of(activations, activations)
            term = widen(multiply_pairs(magnitudes, times_sign_of(weights, activations)))
        total = term if total is None else builder.add(total, term)
    return widen(total) if bits == 4 else total


def _emit_portable_dot(builder: ir.IRBuilder, pairs: _CodePairs) -> ir.Value:
    """Compute the dot product on any CPU, by widening the even and the odd bytes to 16 bits."""
    eight = constant(_HALVES, 8)
    terms = []
    for weight_words, activation_words in pairs:
        weights = builder.bitcast(weight_words, _HALVES)
        activations = builder.bitcast(activation_words, _HALVES)
        even_weights = builder.and_(weights, constant(_HALVES, 0xFF))
        even_activations = builder.ashr(builder.shl(activations, eight), eight)
        terms.append(_emit_pair_sums(builder, even_weights, even_activations))
        odd_weights = builder.lshr(weights, eight)
        odd_activations = builder.ashr(activations, eight)
        terms.append(_emit_pair_sums(builder, odd_weights, odd_activations))
    return reduce(builder.add, terms)


def _emit_pair_sums(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Multiply int16 lanes, and add neighbouring products in int32. LLVM makes one instruction of this."""
    wide = ir.VectorType(I32, _HALVES.count)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    even = emit_permute(builder, products, range(0, wide.count, 2))
    odd = emit_permute(builder, products, range(1, wide.count, 2))
    return builder.add(even, odd)


int8_tile = _make_tile(8)
int4_tile = _make_tile(4)
