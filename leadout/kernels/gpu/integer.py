"""Integer weights on the GPU: how they are held, and how a kernel dequantizes a tile of them.

Each output is one row of bytes, with the fields of `PackedRows` one after another. A tile is dequantized in
registers and then multiplied like any other, so the matmuls stay batch-invariant.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.integer import IntegerWeight
from leadout.kernels.interface import Matrix, QuantizedMatrix

_ROW_ALIGNMENT = 16  # bytes, for the widest loads
_ABSENT = -1
_EMBED_BLOCK = 1024
_SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_BLOCK = tl.constexpr(QUANT_GROUP_SIZE)


class RowFormat(NamedTuple):
    """What a kernel is compiled for: a weight's layout, and each field's offset in a row, or -1."""

    row_bytes: int
    bits: int
    group_size: int
    subgroup_size: int
    scale_dtype: int  # an index into _SCALE_DTYPES
    high_bits: int
    scales: int
    zero_codes: int
    zero_values: int
    subscales: int
    sub_zero_points: int


@dataclass(frozen=True, kw_only=True)
class GpuIntegerMatrix(QuantizedMatrix):
    """An integer weight as uint8 [outputs, row bytes], or one of those for each expert."""

    row_format: RowFormat


def row_format_of(weight: Matrix) -> RowFormat | None:
    """Return what a kernel needs to know of an integer weight, or None for any other."""
    return weight.row_format if isinstance(weight, GpuIntegerMatrix) else None


def embed(gpu: Gpu, token_ids: Tensor, table: GpuIntegerMatrix) -> Tensor:
    """Gather and dequantize rows of `table`: [tokens] -> float32 [tokens, hidden size]."""
    out = gpu.empty(len(token_ids), table.inputs)
    gpu.launch(_embed_integers_kernel, len(token_ids), triton.cdiv(table.inputs, _EMBED_BLOCK))(
        token_ids, table.data, out, table.inputs, BLOCK=_EMBED_BLOCK, FORMAT=table.row_format
    )
    return out


def upload(gpu: Gpu, weight: IntegerWeight) -> GpuIntegerMatrix:
    """Read an integer weight onto the GPU."""
    layout = weight.layout
    offsets = {}
    used_bytes = 0
    for name, (length, dtype) in layout.fields(weight.inputs).items():
        offsets[name] = used_bytes
        used_bytes += length * dtype.itemsize
    row_bytes = triton.cdiv(used_bytes, _ROW_ALIGNMENT) * _ROW_ALIGNMENT

    data = gpu.empty(*weight.shape[:-1], row_bytes, dtype=torch.uint8)
    if data.device.type != "meta":
        rows = data.view(-1, row_bytes)
        for place, packed in weight.packed_rows():
            fields = [field.contiguous().view(torch.uint8) for field in packed if field is not None]
            rows[place, :used_bytes] = torch.cat(fields, dim=1)

    row_format = RowFormat(
        row_bytes=row_bytes,
        bits=layout.bits,
        group_size=layout.group_size,
        subgroup_size=layout.subgroup_size,
        scale_dtype=_SCALE_DTYPES.index(layout.scale_dtype),
        high_bits=offsets.get("high_bits", _ABSENT),
        scales=offsets["scales"],
        zero_codes=offsets["zero_points"] if layout.zero_point == "code" else _ABSENT,
        zero_values=offsets["zero_points"] if layout.zero_point == "value" else _ABSENT,
        subscales=offsets.get("subscales", _ABSENT),
        sub_zero_points=offsets.get("sub_zero_points", _ABSENT),
    )
    return GpuIntegerMatrix(data, weight.outputs, inputs=weight.inputs, row_format=row_format)


@triton.jit
def _embed_integers_kernel(
    token_ids: tensor, table: tensor, out: tensor, width: tensor, BLOCK: constexpr, FORMAT: constexpr
) -> None:
    """Grid: (tokens, blocks of columns)."""
    token = tl.program_id(0).to(tl.int64)
    row = table + tl.load(token_ids + token + tl.arange(0, 1)) * FORMAT.row_bytes
    values = dequantize_integers(row, width, tl.program_id(1), BLOCK, FORMAT)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + token * width + column, values, column < width)


@triton.jit
def dequantize_integers(
    rows: tensor, inputs: tensor, k_block: tensor, BLOCK_K: constexpr, FORMAT: constexpr
) -> tensor:
    """Dequantize one block of K of the rows that `rows` points to, as float32 [rows, BLOCK_K].

    Beyond `inputs` the values are finite, and mean nothing.
    """
    first_input = k_block * BLOCK_K
    if FORMAT.bits == 8:
        codes = _unpack_bits(rows, inputs, first_input, BLOCK_K, 8)
    else:
        codes = _unpack_bits(rows, inputs, first_input, BLOCK_K, 4)
        if FORMAT.high_bits >= 0:
            codes |= _unpack_bits(rows + FORMAT.high_bits, inputs, first_input, BLOCK_K, FORMAT.bits - 4) << 4

    # A run is the most inputs that are sure to share a scale.
    RUN: constexpr = 16 if FORMAT.subgroup_size == 16 else _BLOCK
    run_start = tl.minimum(first_input + RUN * tl.arange(0, BLOCK_K // RUN), inputs - 1)[None, :]
    group = run_start // FORMAT.group_size
    scales = _load_scales(rows + FORMAT.scales, group, FORMAT.scale_dtype)
    if FORMAT.subscales >= 0:
        scales *= _load_multipliers(rows + FORMAT.subscales, run_start // RUN)
    if FORMAT.zero_values >= 0:
        offsets = _load_scales(rows + FORMAT.zero_values, group, FORMAT.scale_dtype)
        if FORMAT.sub_zero_points >= 0:
            offsets *= _load_multipliers(rows + FORMAT.sub_zero_points, run_start // RUN)
    elif FORMAT.zero_codes >= 0:
        offsets = -scales * tl.load(rows[:, None] + FORMAT.zero_codes + group).to(tl.float32)
    else:
        offsets = scales * -(2.0 ** (FORMAT.bits - 1))

    runs = codes.reshape(rows.shape[0], BLOCK_K // RUN, RUN).to(tl.float32)
    return (runs * scales[:, :, None] + offsets[:, :, None]).reshape(rows.shape[0], BLOCK_K)


@triton.jit
def _unpack_bits(
    field: tensor, inputs: tensor, first_input: tensor, BLOCK_K: constexpr, WIDTH: constexpr
) -> tensor:
    """Undo `pack_bits` for BLOCK_K inputs of each row, as uint8 [rows, BLOCK_K]."""
    BLOCK_BYTES: constexpr = _BLOCK * WIDTH // 8
    byte = first_input // _BLOCK * BLOCK_BYTES + tl.arange(0, BLOCK_K * WIDTH // 8)[None, :]
    packed = tl.load(field[:, None] + byte, byte < tl.cdiv(inputs, _BLOCK) * BLOCK_BYTES, 0)
    if WIDTH < 8:
        blocks = packed.reshape(field.shape[0], BLOCK_K // _BLOCK, 1, BLOCK_BYTES)
        shifts = (WIDTH * tl.arange(0, 8 // WIDTH)).to(tl.uint8)[None, None, :, None]
        packed = ((blocks >> shifts) & (2**WIDTH - 1)).reshape(field.shape[0], BLOCK_K)
    return packed


@triton.jit
def _load_scales(field: tensor, group: tensor, SCALE_DTYPE: constexpr) -> tensor:
    """Load each row's scales or zero points for `group`, [1, runs], as float32 [rows, runs]."""
    if SCALE_DTYPE == 0:  # bfloat16 is the top half of a float32
        bits = tl.load(field.to(tl.pointer_type(tl.uint16))[:, None] + group)
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif SCALE_DTYPE == 1:
        values = tl.load(field.to(tl.pointer_type(tl.float16))[:, None] + group).to(tl.float32)
    else:
        values = tl.load(field.to(tl.pointer_type(tl.float32))[:, None] + group)
    return values


@triton.jit
def _load_multipliers(field: tensor, subgroup: tensor) -> tensor:
    """Load each row's signed bytes for `subgroup`, [1, runs], as float32 [rows, runs]."""
    return tl.load(field[:, None] + subgroup).to(tl.int8, bitcast=True).to(tl.float32)
