"""Exact dot products of weight codes with int8 activations, in the best instructions that the CPU has.

A 32-bit lane holds four unsigned codes of one output, and four signed activations. VNNI multiplies and adds
those in one instruction. Before it there is vpmaddubsw, which adds neighbouring products in 16 bits, and
saturates. It cannot here, because activations are quantized so that no two neighbours add up to more than
MAX_PAIR_SUM either way, and 255 times that fits.
"""

from llvmlite import ir

from leadout.kernels.cpu.codegen import (
    I8,
    I16,
    I32,
    constant,
    emit_call,
    emit_concatenate,
    emit_permute,
    emit_splat,
)
from leadout.kernels.cpu.compiler import CPU_FEATURES
from leadout.kernels.cpu.tile import PANEL_COLUMNS

MAX_PAIR_SUM = 128

_LANES = PANEL_COLUMNS // 2  # 32-bit lanes in one register
_WORDS = ir.VectorType(I32, _LANES)
_HALVES = ir.VectorType(I16, 2 * _LANES)
_BYTES = ir.VectorType(I8, 4 * _LANES)
_INT16_MAX = 32767

if _LANES == 16:
    _HAS_VNNI = "avx512vnni" in CPU_FEATURES
    _HAS_VPMADDUBSW = "avx512bw" in CPU_FEATURES
    _VPMADDUBSW = "llvm.x86.avx512.pmaddubs.w.512"
    _VPMADDWD = "llvm.x86.avx512.pmaddw.d.512"
else:
    _HAS_VNNI = "avxvnni" in CPU_FEATURES
    _HAS_VPMADDUBSW = "avx2" in CPU_FEATURES
    _VPMADDUBSW = "llvm.x86.avx2.pmadd.ub.sw"
    _VPMADDWD = "llvm.x86.avx2.pmadd.wd"
_VPDPBUSD = f"llvm.x86.avx512.vpdpbusd.{32 * _LANES}"


class DotProduct:
    """Emits a dot product for each column of a panel, a word at a time. The sums stay in two registers."""

    def __init__(self, builder: ir.IRBuilder, bits: int, num_words: int) -> None:
        self._builder = builder
        largest_sum = num_words * (2**bits - 1) * MAX_PAIR_SUM
        self._sums_in_16_bits = _HAS_VPMADDUBSW and not _HAS_VNNI and largest_sum <= _INT16_MAX
        zeros = _HALVES(None) if self._sums_in_16_bits else _WORDS(None)
        self._sums = [zeros, zeros]

    def add(self, codes: ir.Value, activations: ir.Value) -> None:
        """Add the products of a word of each column's codes with `activations`, which is one word."""
        activations = emit_splat(self._builder, activations, _LANES)
        for half, sums in enumerate(self._sums):
            half_codes = emit_permute(self._builder, codes, range(half * _LANES, (half + 1) * _LANES))
            self._sums[half] = self._add_products(sums, half_codes, activations)

    def total(self) -> ir.Value:
        """Return each column's sum, as int32."""
        halves = self._sums
        if self._sums_in_16_bits:
            halves = [_emit_widen(self._builder, sums) for sums in halves]
        return emit_concatenate(self._builder, *halves)

    def _add_products(self, sums: ir.Value, codes: ir.Value, activations: ir.Value) -> ir.Value:
        builder = self._builder
        if _HAS_VNNI:
            return emit_call(builder, _VPDPBUSD, _WORDS, sums, codes, activations)
        if not _HAS_VPMADDUBSW:
            return builder.add(sums, _emit_portable_products(builder, codes, activations))
        unsigned = builder.bitcast(codes, _BYTES)
        signed = builder.bitcast(activations, _BYTES)
        products = emit_call(builder, _VPMADDUBSW, _HALVES, unsigned, signed)
        if not self._sums_in_16_bits:
            products = _emit_widen(builder, products)
        return _emit_pin(builder, builder.add(sums, products))


def _emit_widen(builder: ir.IRBuilder, halves: ir.Value) -> ir.Value:
    """Add neighbouring int16 lanes, in int32."""
    return emit_call(builder, _VPMADDWD, _WORDS, halves, constant(_HALVES, 1))


def _emit_pin(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    """Make LLVM compute a vector here. It would put off a chain of additions, and spill their terms."""
    signature = ir.FunctionType(vector.type, [vector.type])
    return builder.asm(signature, "", "=v,0", [vector], side_effect=True)


def _emit_portable_products(builder: ir.IRBuilder, codes: ir.Value, activations: ir.Value) -> ir.Value:
    """Add each lane's four products on any CPU, by widening the even and the odd bytes to 16 bits."""
    eight = constant(_HALVES, 8)
    codes = builder.bitcast(codes, _HALVES)
    activations = builder.bitcast(activations, _HALVES)
    even_codes = builder.and_(codes, constant(_HALVES, 0xFF))
    even_activations = builder.ashr(builder.shl(activations, eight), eight)
    odd_codes = builder.lshr(codes, eight)
    odd_activations = builder.ashr(activations, eight)
    even = _emit_pair_sums(builder, even_codes, even_activations)
    odd = _emit_pair_sums(builder, odd_codes, odd_activations)
    return builder.add(even, odd)


def _emit_pair_sums(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Multiply int16 lanes, and add neighbouring products in int32. LLVM makes one instruction of this."""
    wide = ir.VectorType(I32, _HALVES.count)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    even = emit_permute(builder, products, range(0, wide.count, 2))
    odd = emit_permute(builder, products, range(1, wide.count, 2))
    return builder.add(even, odd)
