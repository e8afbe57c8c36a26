"""The inner loop of matrix products and of attention: a few rows times a panel, held in registers.

Each output is one chain of multiply-adds in order of depth, whatever the tile's shape. That is what
makes the products batch-invariant, and it costs nothing.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from leadout.kernels.constants import MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.cpu.compiler import ARCHITECTURE, FEATURES
from leadout.kernels.cpu.memory import (
    BFLOAT16,
    F32,
    I32,
    I64,
    MXFP4,
    emit_call,
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_read,
    emit_read_mxfp4,
    emit_read_mxfp4_scales,
    emit_splat,
    emit_store,
)

# A tile keeps rows * columns sums in registers, and leaves four registers for its operands.
if "avx512f" in FEATURES:
    PANEL_COLUMNS, TILE_ROWS = 32, 12
elif "avx" in FEATURES or ARCHITECTURE in ("aarch64", "arm64"):
    PANEL_COLUMNS, TILE_ROWS = 16, 6
else:
    PANEL_COLUMNS, TILE_ROWS = 8, 6


def tile_of(columns: int) -> Any:
    """Builds tile(rows, depth, x, panel, scales, out, resume, ahead), for 1 to TILE_ROWS rows:

        out[row, :columns] = sum over k of x[row, k] * panel[k, :columns]

    Operands are a pointer and its strides: `x` by row and by k, `panel` by k, and `out` by row.
    `scales`, unless None, multiply the panel, and their stride is by block of k. The panel's stride
    counts weights, of which MXFP4 has two to an element.
    `resume` continues the sums already in `out`. `ahead` is prefetched as two streams, by turns, which memory
    serves faster than one. Its strides are by pair of k, and by stream.
    """

    @intrinsic
    def tile(
        _: Any, rows: Any, depth: Any, x: Any, panel: Any, scales: Any, out: Any, resume: Any, ahead: Any
    ) -> Any:
        if isinstance(scales, types.Optional):  # Numba rules out an array for None, but not the reverse
            scales = scales.type

        def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
            operands = [cgutils.unpack_tuple(b, args[i]) for i in (2, 3, 5, 7)]
            operands.append(None if scales == types.none else cgutils.unpack_tuple(b, args[4]))
            for count in range(1, TILE_ROWS + 1):
                with b.if_then(b.icmp_signed("==", args[0], I64(count))):
                    _emit_tile(b, count, columns, panel[0].dtype, args[1], args[6], *operands)

        return types.void(types.int64, types.int64, x, panel, scales, out, types.boolean, ahead), generate

    return tile


def _emit_tile(
    b: ir.IRBuilder, rows: int, columns: int, stored: Any, depth: ir.Value, resume: ir.Value, *operands: Any
) -> None:
    x, panel, out, ahead, scales = operands
    floats, order = ir.VectorType(F32, columns), _lane_order(stored, columns)
    if stored == MXFP4:
        panel = [panel[0], b.udiv(panel[1], I64(2))]

    def element(operand: list[ir.Value], *indices: ir.Value) -> ir.Value:
        pointer, *strides = operand
        for index, stride in zip(indices, strides, strict=True):
            pointer = b.gep(pointer, [b.mul(index, stride)])
        return pointer

    sums = [cgutils.alloca_once_value(b, floats(None)) for _ in range(rows)]
    with b.if_then(resume):
        for row, total in enumerate(sums):
            b.store(_pick(b, emit_load(b, element(out, I64(row)), floats), order), total)

    def accumulate(start: ir.Value, end: ir.Value, factors: ir.Value | None) -> None:
        with cgutils.for_range(b, end, start) as k:
            emit_prefetch(b, element(ahead, b.lshr(k.index, I64(1)), b.and_(k.index, I64(1))))
            weights = _emit_weights(b, element(panel, k.index), stored, columns)
            if factors is not None:
                weights = b.fmul(weights, factors)
            for row, total in enumerate(sums):
                factor = emit_splat(b, b.load(element(x, I64(row), k.index)), columns)
                b.store(emit_multiply_add(b, factor, weights, b.load(total)), total)

    if scales is None:
        accumulate(I64(0), depth, None)
    else:
        block = I64(MXFP4_BLOCK if stored == MXFP4 else SCALE_BLOCK)
        with cgutils.for_range_slice(b, I64(0), depth, block) as (start, index):
            source, end = (
                element(scales, index),
                emit_call(b, "llvm.smin.i64", I64, b.add(start, block), depth),
            )
            wide = (
                emit_read_mxfp4_scales(b, source, columns)
                if stored == MXFP4
                else emit_load(b, source, floats)
            )
            accumulate(start, end, _pick(b, wide, order))
    by_column = [order.index(column) for column in range(columns)]
    for row, total in enumerate(sums):
        emit_store(b, element(out, I64(row)), _pick(b, b.load(total), by_column))


def _lane_order(stored: Any, columns: int) -> list[int]:
    """The column that `_emit_weights` puts in each lane."""
    paired = stored in (BFLOAT16, MXFP4)
    return [*range(0, columns, 2), *range(1, columns, 2)] if paired else [*range(columns)]


def _emit_weights(b: ir.IRBuilder, pointer: ir.Value, stored: Any, columns: int) -> ir.Value:
    if stored == MXFP4:
        return emit_read_mxfp4(b, pointer, columns)
    if stored != BFLOAT16:
        return emit_read(b, pointer, stored, columns)
    # A word holds two columns: a shift widens the even one, and a mask the odd one.
    words = ir.VectorType(I32, columns // 2)
    pairs = emit_load(b, pointer, words)
    even, odd = b.shl(pairs, words([16] * words.count)), b.and_(pairs, words([0xFFFF0000] * words.count))
    both = b.shuffle_vector(even, odd, ir.VectorType(I32, columns)([*range(columns)]))
    return b.bitcast(both, ir.VectorType(F32, columns))


def _pick(b: ir.IRBuilder, vector: ir.Value, lanes: list[int]) -> ir.Value:
    return b.shuffle_vector(vector, vector, ir.VectorType(I32, len(lanes))(lanes))
