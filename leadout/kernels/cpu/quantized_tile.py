"""The micro-kernel of integer matmuls: a few rows of int8 activations times one panel of `integer_layout.py`.

A weight is `scale * code + offset`, so a run of inputs that share those two adds
`scale * sum(code * activation) + offset * sum(activation)` to an output. Integer sums are exact, and the runs
are added in order, so the matmuls are batch-invariant.

A block of a token's activations is ACTIVATION_WORDS words: its signed codes, and then as floats its scale,
the sum of its values, and the sums of their first and second halves.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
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
from leadout.kernels.cpu.integer_dot import DotProduct
from leadout.kernels.cpu.integer_layout import PART
from leadout.kernels.cpu.integer_panel import FLOATS, Affine, CodeKind, PanelReader
from leadout.kernels.cpu.tile import PANEL_COLUMNS

CODE_WORDS = QUANT_GROUP_SIZE // 4
SCALE_WORD = CODE_WORDS
SUM_WORD = CODE_WORDS + 1
HALF_SUM_WORDS = CODE_WORDS + 2
ACTIVATION_WORDS = CODE_WORDS + 4

# Each row takes two of AVX2's 16 registers. The rest hold codes, activations, a product and constants.
TILE_ROWS = 5

_CACHE_LINE = 64
_CODE_KINDS = (
    CodeKind(8, 0),
    CodeKind(4, 0),
    CodeKind(5, 0),
    CodeKind(4, 32),
    CodeKind(5, 32),
    CodeKind(6, 16),
)


class _Operands(NamedTuple):
    """The arguments of `multiply_tile`, as LLVM values."""

    num_blocks: ir.Value
    activations: ir.Value
    part: dict[str, ir.Value]
    panel: ir.Value
    sums: ir.Value
    prefetch: list[ir.Value]


@intrinsic
def multiply_tile(
    _: Any, rows: Any, num_blocks: Any, activations: Any, part: Any, panel: Any, sums: Any, prefetch: Any
) -> Any:
    """Add the products of 1 to TILE_ROWS rows with one panel to `sums`, [rows, PANEL_COLUMNS].

    - `activations` points to [rows, blocks, ACTIVATION_WORDS].
    - `part` is the panel's row of its weight's table.
    - `prefetch` is (pointer, stride by block, stride by stream), in bytes. It is fetched as two streams,
      which memory serves faster than one.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        columns = builder.bitcast(args[3], I64.as_pointer())
        part = {
            name: builder.load(builder.gep(columns, [I64(index)]))
            for index, name in enumerate(PART.names or ())
        }
        operands = _Operands(
            num_blocks=args[1],
            activations=args[2],
            part=part,
            panel=args[4],
            sums=args[5],
            prefetch=cgutils.unpack_tuple(builder, args[6]),
        )
        # Dot products stay in registers only if their number is fixed, so each row count gets its own code.
        for kind in _CODE_KINDS:
            has_bits = emit_equals(builder, part["bits"], kind.bits)
            has_subgroups = emit_equals(builder, part["subgroup_size"], kind.subgroup_size)
            with builder.if_then(builder.and_(has_bits, has_subgroups)):
                for num_rows in range(1, TILE_ROWS + 1):
                    with builder.if_then(emit_equals(builder, args[0], num_rows)):
                        _TileEmitter(builder, operands, kind, num_rows).emit()

    return types.void(types.int64, types.int64, activations, part, panel, sums, prefetch), generate


class _TileEmitter:
    """Emits the tile's code for one kind of code and a fixed number of rows."""

    def __init__(self, builder: ir.IRBuilder, operands: _Operands, kind: CodeKind, num_rows: int) -> None:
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
        pointer, block_stride, stream_stride = self._operands.prefetch
        most_block_bytes = PANEL_COLUMNS * (QUANT_GROUP_SIZE * self._kind.bits // 8 + 4)
        start = builder.gep(pointer, [builder.mul(block, block_stride)])
        for offset in range(0, most_block_bytes // 2, _CACHE_LINE):
            line = builder.gep(start, [I64(offset)])
            emit_prefetch(builder, line)
            emit_prefetch(builder, builder.gep(line, [stream_stride]))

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
