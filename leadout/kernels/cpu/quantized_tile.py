"""The micro-kernel of integer matmuls: a few rows of int8 activations times one panel of `integer_layout.py`.

A weight is `scale * code + offset`, so a run of inputs that share those two adds
`scale * sum(code * activation) + offset * sum(activation)` to an output. Integer sums are exact, and the runs
are added in order, so the matmuls are batch-invariant.

A block of a token's activations is ACTIVATION_WORDS words: its signed codes, and then as floats its scale,
the sum of its values, and the sums of their first and second halves.

A tile is compiled for each kind of weight that is loaded, and called by its address. Inlined, every kind
would be compiled again in every kernel that multiplies.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import intrinsic

from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.cpu.codegen import (
    F32,
    I64,
    emit_equals,
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from leadout.kernels.cpu.compiler import address_of, kernel
from leadout.kernels.cpu.integer_dot import DotProduct
from leadout.kernels.cpu.integer_layout import PART, TileKind
from leadout.kernels.cpu.integer_panel import FLOATS, Affine, PanelReader
from leadout.kernels.cpu.memory import Pointer
from leadout.kernels.cpu.tile import CACHE_LINE, PANEL_COLUMNS

CODE_WORDS = QUANT_GROUP_SIZE // 4
SCALE_WORD = CODE_WORDS
SUM_WORD = CODE_WORDS + 1
HALF_SUM_WORDS = CODE_WORDS + 2
ACTIVATION_WORDS = CODE_WORDS + 4

# Each row takes two of AVX2's 16 registers. The rest hold codes, activations, a product and constants.
TILE_ROWS = 5


class _Operands(NamedTuple):
    """The arguments of `multiply_tile`. These are their LLVM values, or their Numba types."""

    rows: Any
    num_blocks: Any
    activations: Any
    part: Any
    panel: Any
    sums: Any
    prefetch: Any
    prefetch_block_stride: Any
    prefetch_stream_stride: Any


_OPERAND_TYPES = _Operands(
    rows=types.int64,
    num_blocks=types.int64,
    activations=types.CPointer(types.int32),
    part=from_dtype(PART),
    panel=types.CPointer(types.uint8),
    sums=types.CPointer(types.float32),
    prefetch=types.CPointer(types.uint8),
    prefetch_block_stride=types.int64,
    prefetch_stream_stride=types.int64,
)
_OPERANDS_TYPE = types.Tuple(_OPERAND_TYPES)


@intrinsic
def multiply_tile(_: Any, address: Any, operands: Any) -> Any:
    """Call the tile at `address`, which adds the products of some rows with one panel to their sums.

    `operands` is a tuple of:

    - `rows`, from 1 to TILE_ROWS, and `num_blocks`.
    - `activations`, which points to [rows, blocks, ACTIVATION_WORDS].
    - `part`, which is the panel's row of its weight's table, and `panel`.
    - `sums`, which points to [rows, PANEL_COLUMNS].
    - `prefetch`, and its strides in bytes by block and by stream. It is fetched as two streams, which memory
      serves faster than one.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], function_type.as_pointer()), values)

    return types.void(types.int64, _OPERANDS_TYPE), generate


def tile_address(kind: TileKind) -> int:
    """Return the address of the tile for one kind of weight. It is compiled, or read from the cache."""
    return address_of(tile_kernel(kind), tuple(_OPERAND_TYPES))


@cache  # which also keeps the machine code alive
def tile_kernel(kind: TileKind) -> Any:
    """Build the tile's kernel for one kind of weight."""
    bits, subgroup_size, scale_dtype, zero_point = kind  # plain numbers, which Numba takes as constants

    def tile(
        rows: int,
        num_blocks: int,
        activations: Pointer,
        part: np.void,
        panel: Pointer,
        sums: Pointer,
        prefetch: Pointer,
        block_stride: int,
        stream_stride: int,
    ) -> None:
        operands = (rows, num_blocks, activations, part, panel, sums, prefetch, block_stride, stream_stride)
        _inline_tile(bits, subgroup_size, scale_dtype, zero_point, operands)

    # Numba finds cached code by its name, and could give two kinds the same one in different processes.
    tile.__qualname__ = f"tile_{bits}_{subgroup_size}_{scale_dtype}_{zero_point}"
    return kernel(tile)


@intrinsic(prefer_literal=True)
def _inline_tile(
    _: Any, bits: Any, subgroup_size: Any, scale_dtype: Any, zero_point: Any, operands: Any
) -> Any:
    """Emit the tile's code for the `TileKind` whose fields come first, as constants."""
    constants = (bits, subgroup_size, scale_dtype, zero_point)
    kind = TileKind(*(constant.literal_value for constant in constants))

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        values = _Operands(*cgutils.unpack_tuple(builder, args[-1]))
        columns = builder.bitcast(values.part, I64.as_pointer())
        part = {
            name: builder.load(builder.gep(columns, [I64(index)]))
            for index, name in enumerate(PART.names or ())
        }
        # Dot products stay in registers only if their number is fixed, so each row count gets its own code.
        for num_rows in range(1, TILE_ROWS + 1):
            with builder.if_then(emit_equals(builder, values.rows, num_rows)):
                _TileEmitter(builder, values._replace(part=part), kind, num_rows).emit()

    return types.void(*constants, _OPERANDS_TYPE), generate


class _TileEmitter:
    """Emits the tile's code for one kind of weight and a fixed number of rows."""

    def __init__(self, builder: ir.IRBuilder, operands: _Operands, kind: TileKind, num_rows: int) -> None:
        self._builder = builder
        self._operands = operands
        self._kind = kind
        self._rows = range(num_rows)
        self._panel = PanelReader(builder, kind, operands.part, operands.panel)

    def emit(self) -> None:
        """Emit the loop over the panel's blocks."""
        builder = self._builder
        blocks_per_group = self._operands.part["blocks_per_group"]
        # An inner loop for each group would cost more to enter than a group of one block takes.
        group = cgutils.alloca_once_value(builder, I64(0))
        group_end = cgutils.alloca_once_value(builder, blocks_per_group)
        with cgutils.for_range(builder, self._operands.num_blocks) as loop:
            with builder.if_then(builder.icmp_signed("==", loop.index, builder.load(group_end))):
                builder.store(builder.add(builder.load(group), I64(1)), group)
                builder.store(builder.add(loop.index, blocks_per_group), group_end)
            self._emit_prefetches(loop.index)
            self._emit_block(loop.index, builder.load(group))

    def _emit_prefetches(self, block: ir.Value) -> None:
        builder = self._builder
        operands = self._operands
        most_block_bytes = PANEL_COLUMNS * (QUANT_GROUP_SIZE * self._kind.bits // 8 + 4)
        start = builder.gep(operands.prefetch, [builder.mul(block, operands.prefetch_block_stride)])
        for offset in range(0, most_block_bytes // 2, CACHE_LINE):
            line = builder.gep(start, [I64(offset)])
            emit_prefetch(builder, line)
            emit_prefetch(builder, builder.gep(line, [operands.prefetch_stream_stride]))

    def _emit_block(self, block: ir.Value, group: ir.Value) -> None:
        """Add one block's products to the sums, a run at a time."""
        builder = self._builder
        runs_per_block = QUANT_GROUP_SIZE // (self._kind.subgroup_size or QUANT_GROUP_SIZE)
        words_per_run = CODE_WORDS // runs_per_block
        for run in range(runs_per_block):
            dots = self._emit_dots(block, range(run * words_per_run, (run + 1) * words_per_run))
            affine = self._panel.load_group(group)
            if self._kind.subgroup_size:
                subgroup = builder.add(builder.mul(block, I64(runs_per_block)), I64(run))
                affine = self._panel.load_subgroup(subgroup, affine)
            sum_word = SUM_WORD if runs_per_block == 1 else HALF_SUM_WORDS + run
            for row in self._rows:
                self._emit_add_to_sums(row, block, sum_word, dots[row], affine)

    def _emit_dots(self, block: ir.Value, words: range) -> list[DotProduct]:
        """Multiply some words of a block, for each row."""
        dots = [DotProduct(self._builder, self._kind.bits, len(words)) for _ in self._rows]
        # Words that were packed together are taken together, so that they do not wait in registers.
        for word in sorted(words, key=lambda word: word % 4):
            codes = self._panel.load_codes(block, word)
            for row in self._rows:
                dots[row].add(codes, self._emit_load_activations(row, block, word))
        return dots

    def _emit_add_to_sums(
        self, row: int, block: ir.Value, sum_word: int, dot: DotProduct, affine: Affine
    ) -> None:
        """Scale one row's dot products over a run, and add them to its sums."""
        builder = self._builder

        def load_float(word: int) -> ir.Value:
            number = builder.bitcast(self._emit_load_activations(row, block, word), F32)
            return emit_splat(builder, number, PANEL_COLUMNS)

        address = builder.gep(self._operands.sums, [I64(row * PANEL_COLUMNS)])
        total = emit_load(builder, address, FLOATS)
        total = emit_multiply_add(builder, load_float(sum_word), affine.offsets, total)
        scaled_dot = builder.fmul(builder.sitofp(dot.total(), FLOATS), load_float(SCALE_WORD))
        total = emit_multiply_add(builder, scaled_dot, affine.scales, total)
        emit_store(builder, address, total)

    def _emit_load_activations(self, row: int, block: ir.Value, word: int) -> ir.Value:
        """Load one word of a row's block."""
        builder = self._builder
        operands = self._operands
        row_block = builder.add(builder.mul(operands.num_blocks, I64(row)), block)
        index = builder.add(builder.mul(row_block, I64(ACTIVATION_WORDS)), I64(word))
        return builder.load(builder.gep(operands.activations, [index]))
