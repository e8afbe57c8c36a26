"""Exact dot products of weight codes with int8 activations, in the best instructions that the CPU has."""

from collections.abc import Sequence
from functools import reduce

from llvmlite import ir

from leadout.kernels.cpu.codegen import I8, I16, I32, constant, emit_call, emit_permute
from leadout.kernels.cpu.compiler import CPU_FEATURES
from leadout.kernels.cpu.tile import PANEL_COLUMNS

LANES = PANEL_COLUMNS // 2  # 32-bit lanes in one register
WORDS = ir.VectorType(I32, LANES)
_HALVES = ir.VectorType(I16, 2 * LANES)
_BYTES = ir.VectorType(I8, 4 * LANES)
_HAS_VNNI = "avx512vnni" in CPU_FEATURES
_HAS_AVX2 = "avx2" in CPU_FEATURES and LANES == 8
_INT16_MAX = 32767
_ACTIVATION_MAX = 127

_CodePairs = Sequence[tuple[ir.Value, ir.Value]]  # (weight codes, activation codes), four to a lane


def takes_signed_codes(bits: int) -> bool:
    """Whether `emit_dot` wants the weights' codes with 128 taken off. Otherwise they are unsigned."""
    return bits == 8 and _HAS_AVX2


def emit_dot(builder: ir.IRBuilder, pairs: _CodePairs, bits: int) -> ir.Value:
    """Compute each lane's int32 dot product of weight codes with activation codes."""
    if _HAS_VNNI:
        total = WORDS(None)
        for weights, activations in pairs:
            total = emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", WORDS, total, weights, activations)
        return total
    if _HAS_AVX2:
        return _emit_avx2_dot(builder, pairs, bits)
    return _emit_portable_dot(builder, pairs)


def _emit_avx2_dot(builder: ir.IRBuilder, pairs: _CodePairs, bits: int) -> ir.Value:
    """Compute the dot product with vpmaddubsw, which multiplies unsigned bytes by signed ones.

    It adds neighbouring products in 16 bits, where the sums stay for as long as they are sure to fit. With
    8-bit weights even a pair fits only if both factors are signed, so the weights' signs move to the
    activations. The other way round, a code of -128 could not be negated.
    """

    def times_sign_of(values: ir.Value, signs: ir.Value) -> ir.Value:
        return emit_call(builder, "llvm.x86.avx2.psign.b", _BYTES, values, signs)

    pair_sums = []
    for weight_words, activation_words in pairs:
        weights = builder.bitcast(weight_words, _BYTES)
        activations = builder.bitcast(activation_words, _BYTES)
        if bits == 8:
            activations = times_sign_of(activations, weights)
            weights = times_sign_of(weights, weights)
        pair_sums.append(emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", _HALVES, weights, activations))

    largest_code = min(2**bits - 1, 128)
    terms_in_16_bits = _INT16_MAX // (2 * largest_code * _ACTIVATION_MAX)
    widened = []
    for first in range(0, len(pair_sums), terms_in_16_bits):
        narrow_sum = reduce(builder.add, pair_sums[first : first + terms_in_16_bits])
        widened.append(emit_call(builder, "llvm.x86.avx2.pmadd.wd", WORDS, narrow_sum, constant(_HALVES, 1)))
    return reduce(builder.add, widened)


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
