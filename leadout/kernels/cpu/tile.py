"""The micro-kernel of matmuls and of attention: a few rows times a panel of columns, summed in registers.

Each output is one chain of multiply-adds in order of k, whatever the tile's shape. That makes the matmuls
batch-invariant, and it costs nothing.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from leadout.kernels.constants import MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.cpu.bfloat16_dot import emit_dot
from leadout.kernels.cpu.codegen import (
    F32,
    I32,
    I64,
    constant,
    emit_call,
    emit_concatenate,
    emit_equals,
    emit_load,
    emit_multiply_add,
    emit_permute,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from leadout.kernels.cpu.compiler import CPU_FEATURES, IS_ARM64
from leadout.kernels.cpu.formats import (
    BFLOAT16,
    BFLOAT16_PAIR,
    MXFP4,
    emit_read,
    emit_read_mxfp4,
    emit_read_mxfp4_scales,
)

# A tile keeps rows * columns sums in registers, and leaves four registers for its operands.
if "avx512f" in CPU_FEATURES:
    PANEL_COLUMNS = 32
    TILE_ROWS = 12
elif "avx" in CPU_FEATURES or IS_ARM64:
    PANEL_COLUMNS = 16
    TILE_ROWS = 6
else:
    PANEL_COLUMNS = 8
    TILE_ROWS = 6

CACHE_LINE = 64  # bytes

_Strided = list[ir.Value]  # a pointer, then one stride for each of its indices


class _Operands(NamedTuple):
    """The arguments of a tile, as LLVM values. `make_tile` describes them."""

    depth: ir.Value
    x: _Strided
    panel: _Strided
    scales: _Strided | None
    out: _Strided
    accumulate: ir.Value
    prefetch: _Strided


def make_tile(columns: int) -> Any:
    """Build the intrinsic tile(rows, depth, x, panel, scales, out, accumulate, prefetch), which computes

        out[row, :columns] = sum over k < depth of x[row, k] * panel[k, :columns]

    for 1 to TILE_ROWS rows. Its operands are tuples of a pointer and strides:

    - `x`: (pointer, stride by row, stride by k).
    - `panel`: (pointer, stride by k). The stride counts weights, of which MXFP4 has two to an element.
    - `scales`: None, or (pointer, stride by block of k). They multiply the panel.
    - `out`: (pointer, stride by row). If `accumulate`, the sums continue from what is there.
    - `prefetch`: (pointer, stride by pair of k, stride by stream). It is fetched as two streams, by turns,
      which memory serves faster than one.

    With a panel of bfloat16 pairs, each k is two inputs, and `x` must hold pairs too.
    """

    @intrinsic
    def tile(
        _: Any,
        rows: Any,
        depth: Any,
        x: Any,
        panel: Any,
        scales: Any,
        out: Any,
        accumulate: Any,
        prefetch: Any,
    ) -> Any:
        if isinstance(scales, types.Optional):
            # Numba prunes the array's branch when an argument is None, but not None's when it is an array.
            scales = scales.type

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
            operands = _Operands(
                depth=args[1],
                x=cgutils.unpack_tuple(builder, args[2]),
                panel=cgutils.unpack_tuple(builder, args[3]),
                scales=None if scales == types.none else cgutils.unpack_tuple(builder, args[4]),
                out=cgutils.unpack_tuple(builder, args[5]),
                accumulate=args[6],
                prefetch=cgutils.unpack_tuple(builder, args[7]),
            )
            # Sums stay in registers only if their number is fixed, so each row count gets its own code.
            for num_rows in range(1, TILE_ROWS + 1):
                with builder.if_then(emit_equals(builder, args[0], num_rows)):
                    _emit_tile(builder, num_rows, columns, panel[0].dtype, operands)

        signature = types.void(types.int64, types.int64, x, panel, scales, out, types.boolean, prefetch)
        return signature, generate

    return tile


def _emit_tile(builder: ir.IRBuilder, rows: int, columns: int, stored_type: Any, operands: _Operands) -> None:
    """Emit the tile's code for a fixed number of rows, and a panel of `stored_type`."""
    floats = ir.VectorType(F32, columns)
    column_of_lane = _column_of_each_lane(stored_type, columns)
    panel = operands.panel
    if stored_type == MXFP4:
        panel = [panel[0], builder.udiv(panel[1], I64(2))]
    emit_product = emit_dot if stored_type == BFLOAT16_PAIR else emit_multiply_add
    bytes_per_k = columns * stored_type.bitwidth // 8

    sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in range(rows)]
    with builder.if_then(operands.accumulate):
        for row, row_sums in enumerate(sums):
            previous = emit_load(builder, _emit_address(builder, operands.out, I64(row)), floats)
            builder.store(emit_permute(builder, previous, column_of_lane), row_sums)

    def emit_k_loop(start: ir.Value, end: ir.Value, scales: ir.Value | None) -> None:
        with cgutils.for_range(builder, end, start) as loop:
            k = loop.index
            _emit_prefetch_for_k(builder, operands.prefetch, k, bytes_per_k)
            weights = _emit_load_weights(builder, _emit_address(builder, panel, k), stored_type, columns)
            if scales is not None:
                weights = builder.fmul(weights, scales)
            for row, row_sums in enumerate(sums):
                activation = builder.load(_emit_address(builder, operands.x, I64(row), k))
                activations = emit_splat(builder, activation, columns)
                updated = emit_product(builder, activations, weights, builder.load(row_sums))
                builder.store(updated, row_sums)

    if operands.scales is None:
        emit_k_loop(I64(0), operands.depth, None)
    else:
        block_length = I64(MXFP4_BLOCK if stored_type == MXFP4 else SCALE_BLOCK)
        with cgutils.for_range_slice(builder, I64(0), operands.depth, block_length) as (start, block):
            address = _emit_address(builder, operands.scales, block)
            end = emit_call(builder, "llvm.smin.i64", I64, builder.add(start, block_length), operands.depth)
            if stored_type == MXFP4:
                block_scales = emit_read_mxfp4_scales(builder, address, columns)
            else:
                block_scales = emit_load(builder, address, floats)
            emit_k_loop(start, end, emit_permute(builder, block_scales, column_of_lane))

    lane_of_column = [column_of_lane.index(column) for column in range(columns)]
    for row, row_sums in enumerate(sums):
        address = _emit_address(builder, operands.out, I64(row))
        emit_store(builder, address, emit_permute(builder, builder.load(row_sums), lane_of_column))


def _emit_prefetch_for_k(builder: ir.IRBuilder, prefetch: _Strided, k: ir.Value, bytes_per_k: int) -> None:
    """Prefetch a cache line of one stream, or of both if a k takes more than a line of the panel."""
    if bytes_per_k <= CACHE_LINE:
        pair = builder.lshr(k, I64(1))
        stream = builder.and_(k, I64(1))
        emit_prefetch(builder, _emit_address(builder, prefetch, pair, stream))
        return
    pointer, pair_stride, stream_stride = prefetch
    by_k = [pointer, builder.lshr(pair_stride, I64(1)), stream_stride]
    for stream in I64(0), I64(1):
        emit_prefetch(builder, _emit_address(builder, by_k, k, stream))


def _emit_address(builder: ir.IRBuilder, operand: _Strided, *indices: ir.Value) -> ir.Value:
    """Compute the address of one element of a strided operand."""
    pointer, *strides = operand
    for index, stride in zip(indices, strides, strict=True):
        pointer = builder.gep(pointer, [builder.mul(index, stride)])
    return pointer


def _column_of_each_lane(stored_type: Any, columns: int) -> list[int]:
    """Return the column that `_emit_load_weights` puts in each lane."""
    if stored_type in (BFLOAT16, MXFP4):
        return list(range(0, columns, 2)) + list(range(1, columns, 2))
    return list(range(columns))


def _emit_load_weights(builder: ir.IRBuilder, pointer: ir.Value, stored_type: Any, columns: int) -> ir.Value:
    """Load one k of a panel as float32, in whichever order of columns is cheapest for its format."""
    if stored_type == MXFP4:
        return emit_read_mxfp4(builder, pointer, columns)
    if stored_type == BFLOAT16_PAIR:
        return emit_load(builder, pointer, ir.VectorType(F32, columns))
    if stored_type != BFLOAT16:
        return emit_read(builder, pointer, stored_type, columns)
    # A 32-bit word holds two columns: a shift widens the even one, and a mask the odd one.
    words = ir.VectorType(I32, columns // 2)
    pairs = emit_load(builder, pointer, words)
    even = builder.shl(pairs, constant(words, 16))
    odd = builder.and_(pairs, constant(words, 0xFFFF0000))
    return builder.bitcast(emit_concatenate(builder, even, odd), ir.VectorType(F32, columns))
