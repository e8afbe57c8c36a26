"""The micro-kernel of integer matmuls: rows of int8 activations times one panel of `integer_layout.py`.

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
    I8,
    I64,
    constant,
    emit_call,
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_splat,
    emit_store,
)
from leadout.kernels.cpu.formats import BFLOAT16, FLOAT16, emit_read
from leadout.kernels.cpu.integer_dot import LANES, WORDS, emit_dot, takes_signed_codes
from leadout.kernels.cpu.integer_layout import (
    BFLOAT16_SCALES,
    FLOAT16_SCALES,
    FLOAT32_SCALES,
    MIDPOINT,
    PART,
    ZERO_CODE,
    ZERO_VALUE,
)
from leadout.kernels.cpu.tile import PANEL_COLUMNS

CODE_WORDS = QUANT_GROUP_SIZE // 4
SCALE_WORD = CODE_WORDS
SUM_WORD = CODE_WORDS + 1
HALF_SUM_WORDS = CODE_WORDS + 2
ACTIVATION_WORDS = CODE_WORDS + 4

_FLOATS = ir.VectorType(F32, LANES)
_CACHE_LINE = 64
_HALF_PANELS = (0, LANES)  # the first column of each register
# Each kind of code gets a loop of its own: (bits, subgroup size).
_CODE_KINDS = ((8, 0), (4, 0), (5, 0), (4, 32), (5, 32), (6, 16))
_SCALE_TYPES = {BFLOAT16_SCALES: BFLOAT16, FLOAT16_SCALES: FLOAT16, FLOAT32_SCALES: types.float32}


class _Operands(NamedTuple):
    """The arguments of `multiply_panel`, as LLVM values."""

    num_rows: ir.Value
    num_blocks: ir.Value
    activations: ir.Value
    block_stride: ir.Value
    part: dict[str, ir.Value]
    panel: ir.Value
    next_panel: ir.Value
    sums: ir.Value


class _Run(NamedTuple):
    """Inputs of one block that share a scale and an offset, in registers, for half a panel's columns."""

    codes: dict[int, ir.Value]  # with a byte for each code, by the word of activations that they multiply
    scales: ir.Value
    offsets: ir.Value
    sum_word: int  # the word with the sum of those activations


@intrinsic
def multiply_panel(
    _: Any,
    num_rows: Any,
    num_blocks: Any,
    activations: Any,
    block_stride: Any,
    part: Any,
    panel: Any,
    next_panel: Any,
    sums: Any,
) -> Any:
    """Add the products of some rows with one panel to `sums`, [rows, PANEL_COLUMNS], and prefetch another.

    `activations` points into [blocks, rows, ACTIVATION_WORDS], whose blocks are `block_stride` words apart.
    `part` is the panel's row of its weight's table.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        columns = builder.bitcast(args[4], I64.as_pointer())
        part = {
            name: builder.load(builder.gep(columns, [I64(index)]))
            for index, name in enumerate(PART.names or ())
        }
        operands = _Operands(*args)._replace(part=part)
        for bits, subgroup_size in _CODE_KINDS:
            has_bits = _emit_equals(builder, part["bits"], bits)
            has_subgroups = _emit_equals(builder, part["subgroup_size"], subgroup_size)
            with builder.if_then(builder.and_(has_bits, has_subgroups)):
                _emit_panel(builder, operands, bits, subgroup_size)

    size = types.int64
    return types.void(size, size, activations, size, part, panel, next_panel, sums), generate


def _emit_panel(builder: ir.IRBuilder, operands: _Operands, bits: int, subgroup_size: int) -> None:
    """Emit the loops over a panel's groups, their blocks and the rows, for one kind of code."""
    blocks_per_group = operands.part["blocks_per_group"]
    # The next panel is fetched as two streams, which memory serves faster than one.
    stream_bytes = builder.udiv(operands.part["panel_bytes"], I64(2))
    stream_step = builder.udiv(stream_bytes, operands.num_blocks)
    most_stream_step = PANEL_COLUMNS * (QUANT_GROUP_SIZE * bits // 8 + 4) // 2

    with cgutils.for_range_slice(builder, I64(0), operands.num_blocks, blocks_per_group) as (first, group):
        parameters = [_emit_load_parameters(builder, operands, group, half, bits) for half in _HALF_PANELS]
        end = emit_call(
            builder, "llvm.smin.i64", I64, builder.add(first, blocks_per_group), operands.num_blocks
        )
        with cgutils.for_range(builder, end, first) as loop:
            block = loop.index
            stream = builder.gep(operands.next_panel, [builder.mul(block, stream_step)])
            for offset in range(0, most_stream_step, _CACHE_LINE):
                line = builder.gep(stream, [I64(offset)])
                emit_prefetch(builder, line)
                emit_prefetch(builder, builder.gep(line, [stream_bytes]))
            runs = {
                half: _emit_load_runs(builder, operands, block, half, bits, subgroup_size, *half_parameters)
                for half, half_parameters in zip(_HALF_PANELS, parameters, strict=True)
            }
            _emit_rows(builder, operands, block, runs, bits)


def _emit_rows(
    builder: ir.IRBuilder, operands: _Operands, block: ir.Value, runs: dict[int, list[_Run]], bits: int
) -> None:
    """Emit the loop that adds one block's products to every row's sums."""
    block_activations = builder.gep(operands.activations, [builder.mul(block, operands.block_stride)])
    with cgutils.for_range(builder, operands.num_rows) as loop:
        token = builder.gep(block_activations, [builder.mul(loop.index, I64(ACTIVATION_WORDS))])
        words = [
            emit_splat(builder, builder.load(builder.gep(token, [I64(word)])), LANES)
            for word in range(ACTIVATION_WORDS)
        ]
        activation_scale = builder.bitcast(words[SCALE_WORD], _FLOATS)
        for half, half_runs in runs.items():
            index = builder.add(builder.mul(loop.index, I64(PANEL_COLUMNS)), I64(half))
            address = builder.gep(operands.sums, [index])
            total = emit_load(builder, address, _FLOATS)
            for run in half_runs:
                dot = emit_dot(builder, [(codes, words[word]) for word, codes in run.codes.items()], bits)
                activation_sum = builder.bitcast(words[run.sum_word], _FLOATS)
                total = emit_multiply_add(builder, activation_sum, run.offsets, total)
                scaled_dot = builder.fmul(builder.sitofp(dot, _FLOATS), activation_scale)
                total = emit_multiply_add(builder, scaled_dot, run.scales, total)
            emit_store(builder, address, total)


def _emit_load_parameters(
    builder: ir.IRBuilder, operands: _Operands, group: ir.Value, half: int, bits: int
) -> tuple[ir.Value, ir.Value]:
    """Load the scales and the offsets of one group of half a panel, as float32."""
    part = operands.part
    scales = cgutils.alloca_once_value(builder, _FLOATS(None))
    offsets = cgutils.alloca_once_value(builder, _FLOATS(None))
    for scale_dtype, stored_type in _SCALE_TYPES.items():
        itemsize = stored_type.bitwidth // 8
        with builder.if_then(_emit_equals(builder, part["scale_dtype"], scale_dtype)):
            address = _emit_address(builder, operands, "scales", group, half, itemsize)
            builder.store(emit_read(builder, address, stored_type, LANES), scales)
            with builder.if_then(_emit_equals(builder, part["zero_point"], ZERO_VALUE)):
                address = _emit_address(builder, operands, "zero_points", group, half, itemsize)
                builder.store(emit_read(builder, address, stored_type, LANES), offsets)

    with builder.if_then(_emit_equals(builder, part["zero_point"], MIDPOINT)):
        builder.store(builder.fmul(builder.load(scales), constant(_FLOATS, -(2.0 ** (bits - 1)))), offsets)
    with builder.if_then(_emit_equals(builder, part["zero_point"], ZERO_CODE)):
        address = _emit_address(builder, operands, "zero_points", group, half, 1)
        zero_codes = builder.uitofp(emit_load(builder, address, ir.VectorType(I8, LANES)), _FLOATS)
        builder.store(builder.fmul(builder.load(scales), builder.fneg(zero_codes)), offsets)

    if takes_signed_codes(bits):
        shifted = emit_multiply_add(
            builder, builder.load(scales), constant(_FLOATS, 128.0), builder.load(offsets)
        )
        builder.store(shifted, offsets)
    return builder.load(scales), builder.load(offsets)


def _emit_load_runs(
    builder: ir.IRBuilder,
    operands: _Operands,
    block: ir.Value,
    half: int,
    bits: int,
    subgroup_size: int,
    scales: ir.Value,
    offsets: ir.Value,
) -> list[_Run]:
    """Load one block of half a panel, given its group's scales and offsets."""
    codes = _emit_load_codes(builder, operands, block, half, bits)
    if not subgroup_size:
        return [_Run(dict(enumerate(codes)), scales, offsets, SUM_WORD)]

    def load_multipliers(field: str, subgroup: ir.Value) -> ir.Value:
        address = _emit_address(builder, operands, field, subgroup, half, 1)
        return builder.sitofp(emit_load(builder, address, ir.VectorType(I8, LANES)), _FLOATS)

    if subgroup_size == QUANT_GROUP_SIZE:  # Q4_K and Q5_K, whose zero points have multipliers of their own
        scales = builder.fmul(scales, load_multipliers("subscales", block))
        offsets = builder.fmul(offsets, load_multipliers("sub_zero_points", block))
        return [_Run(dict(enumerate(codes)), scales, offsets, SUM_WORD)]

    runs = []  # Q6_K, whose offsets follow its scales
    for index in range(2):
        subscales = load_multipliers("subscales", builder.add(builder.mul(block, I64(2)), I64(index)))
        words = range(index * CODE_WORDS // 2, (index + 1) * CODE_WORDS // 2)
        run_codes = {word: codes[word] for word in words}
        run_scales = builder.fmul(scales, subscales)
        runs.append(_Run(run_codes, run_scales, builder.fmul(offsets, subscales), HALF_SUM_WORDS + index))
    return runs


def _emit_load_codes(
    builder: ir.IRBuilder, operands: _Operands, block: ir.Value, half: int, bits: int
) -> list[ir.Value]:
    """Load one block's codes for half a panel, as CODE_WORDS vectors with a byte for each code."""

    def unpack(field: str, width: int) -> list[ir.Value]:
        """Undo `pack_bits`, for values of `width` bits, of which a block takes `width` words."""
        stored = []
        for word in range(width):
            element = builder.add(builder.mul(block, I64(width)), I64(word))
            stored.append(
                emit_load(builder, _emit_address(builder, operands, field, element, half, 4), WORDS)
            )
        mask = constant(WORDS, (2**width - 1) * 0x01010101)
        return [
            builder.and_(builder.lshr(words, constant(WORDS, shift)), mask)
            for shift in range(0, 8, width)
            for words in stored
        ]

    if takes_signed_codes(bits):
        return [builder.xor(codes, constant(WORDS, 0x80808080)) for codes in unpack("codes", 8)]
    if bits in (4, 8):
        return unpack("codes", bits)
    return [
        builder.or_(low, builder.shl(high, constant(WORDS, 4)))
        for low, high in zip(unpack("codes", 4), unpack("high_bits", bits - 4), strict=True)
    ]


def _emit_address(
    builder: ir.IRBuilder, operands: _Operands, field: str, element: ir.Value, column: int, itemsize: int
) -> ir.Value:
    """Compute the address of one column's element in a field of the panel."""
    index = builder.add(builder.mul(element, I64(PANEL_COLUMNS)), I64(column))
    return builder.gep(operands.panel, [builder.add(operands.part[field], builder.mul(index, I64(itemsize)))])


def _emit_equals(builder: ir.IRBuilder, value: ir.Value, number: int) -> ir.Value:
    return builder.icmp_signed("==", value, I64(number))
