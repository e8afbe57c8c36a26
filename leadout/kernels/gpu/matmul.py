"""Matrix products on which verifying 16 tokens is the same launch as decoding one.

The weight is the tensor cores' tall operand and the tokens are the narrow one, so that one instruction
serves tiles of 16 to 128 tokens. A weight with too few outputs to occupy the card is split along its
inputs, in a way that only its shape decides. Few tokens give each split a program, and many leave them
all to one. Either way the same parts are added in the same order, which keeps a product batch-invariant.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import FLOAT8_MAX, MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import widen, widen_mxfp4, write
from leadout.kernels.interface import Matrix

PROGRAMS = 264  # two on each multiprocessor of an H100 keep enough reads in flight to fill its memory bus
_OUTPUTS, _LEAST_STEPS = 64, 4  # of a program, when tokens are few
_LARGE_TILE_BYTES = 128 << 10  # of shared memory
_SCALE_BLOCK, _FLOAT8_MAX = tl.constexpr(SCALE_BLOCK), tl.constexpr(FLOAT8_MAX)
_MXFP4_BLOCK = tl.constexpr(MXFP4_BLOCK)


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int  # inputs in a step. Unlike the rest it affects rounding, so the batch has no say in it
    stages: int

    @classmethod
    def of(cls, gpu: Gpu, tokens: int, x: Tensor, weight: Matrix) -> "Tile":
        large = tokens > 64 and gpu.shared_bytes > _LARGE_TILE_BYTES
        across, down = (128, 128) if large else (min(max(triton.next_power_of_2(tokens), 16), 64), _OUTPUTS)
        depth = 32 if x.dtype == torch.float32 else SCALE_BLOCK
        stage_bytes = depth * (across * x.itemsize + down * weight.data.itemsize)
        return cls(across, down, depth, min(max(gpu.shared_bytes // 2 // stage_bytes, 3), 6))

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4 if self.outputs == _OUTPUTS else 8, "num_stages": self.stages}


def multiply(gpu: Gpu, x: Tensor, weight: Matrix, arrivals: Tensor) -> Tensor:
    """x @ weight.T. `arrivals` is PROGRAMS zeros, and is left so."""
    (tokens, inputs), outputs, (x, x_scales) = x.shape, weight.outputs, to_match(gpu, x, weight)
    tile = Tile.of(gpu, tokens, x, weight)
    most_splits = min(PROGRAMS // triton.cdiv(outputs, _OUTPUTS), inputs // (tile.depth * _LEAST_STEPS))
    splits = next((count for count in (8, 4, 2) if count <= most_splits), 1)
    across, down = triton.cdiv(tokens, tile.tokens), triton.cdiv(outputs, tile.outputs)
    sharers = splits if 2 * across * down <= PROGRAMS else 1
    out = gpu.empty(tokens, outputs)
    parts = gpu.empty(splits, tokens, outputs) if sharers > 1 else out
    gpu.launch(_multiply, across, down, sharers)(
        *(x, x_scales, weight.data, weight.scales, out, parts, arrivals),
        *(tokens, outputs, inputs, scale_stride_of(weight), splits, *tile),
        **tile.options,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    x: tensor,
    x_scales: tensor,
    weight: tensor,
    scales: tensor,
    out: tensor,
    parts: tensor,
    arrivals: tensor,
    tokens: tensor,
    outputs: tensor,
    inputs: tensor,
    scale_stride: tensor,
    SPLITS: constexpr,
    TOKENS: constexpr,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
    STAGES: constexpr,
) -> None:
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    is_token, is_output, steps = token < tokens, output < outputs, tl.cdiv(inputs, DEPTH)
    total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for turn in range(1 if SPLITS == 1 else SPLITS // tl.num_programs(2)):
        split = tl.program_id(2) + turn
        begin, end = split * steps // SPLITS, (split + 1) * steps // SPLITS
        total += multiply_tile(
            x, x_scales, weight, scales, token, output, tokens, outputs, inputs,
            scale_stride, begin, end, DEPTH, STAGES,
        )  # fmt: skip

    at, inside = token.to(tl.int64)[None, :] * outputs + output[:, None], is_output[:, None] & is_token
    if SPLITS == 1 or tl.num_programs(2) == 1:
        tl.store(out + at, total, inside)
    else:  # the last to arrive adds the parts up, which saves a launch
        tl.store(parts + tl.program_id(2) * tokens * outputs + at, total, inside)
        tl.debug_barrier()  # one thread announces the stores of all
        counter = arrivals + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(counter, 1, sem="acq_rel") == SPLITS - 1:
            whole = tl.zeros((OUTPUTS, TOKENS), tl.float32)
            for each in tl.range(SPLITS, loop_unroll_factor=SPLITS if TOKENS <= 32 else 1):
                whole += tl.load(parts + each * tokens * outputs + at, inside, 0.0, cache_modifier=".cg")
            tl.store(out + at, whole, inside)
            tl.store(counter, 0)


@triton.jit
def multiply_tile(
    x: tensor,
    x_scales: tensor,
    weight: tensor,
    scales: tensor,
    token: tensor,
    output: tensor,
    tokens: tensor,
    outputs: tensor,
    inputs: tensor,
    scale_stride: tensor,
    begin: tensor,
    end: tensor,
    DEPTH: constexpr,
    STAGES: constexpr,
) -> tensor:
    """Rows `output` of the weight by rows `token` of x, over the steps from `begin` to `end`."""
    part = tl.zeros((output.shape[0], token.shape[0]), tl.float32)
    for step in tl.range(begin, end, num_stages=STAGES):
        right = _load_step(x, token, tokens, inputs, step, DEPTH).T
        if scales is None:
            left = _load_step(weight, output, outputs, inputs, step, DEPTH)
            part = tl.dot(left, right, part, input_precision="ieee")
        elif scales.dtype.element_ty == tl.uint8:
            block = step * (DEPTH // _MXFP4_BLOCK) + tl.arange(0, DEPTH // _MXFP4_BLOCK)[None, :]
            inside = (output < outputs)[:, None] & (block < inputs // _MXFP4_BLOCK)
            exponents = tl.load(scales + block * scale_stride + output[:, None], inside, 0)
            left = widen_mxfp4(_load_step(weight, output, outputs, inputs // 2, step, DEPTH // 2), exponents)
            part = tl.dot(left.to(right.dtype), right, part, input_precision="ieee")
        else:
            left, block = (
                _load_step(weight, output, outputs, inputs, step, DEPTH),
                step * DEPTH // _SCALE_BLOCK,
            )
            scale = tl.load(scales + block * scale_stride + output, output < outputs, 0.0)[:, None]
            if x_scales is None:
                product = tl.dot(widen(left).to(right.dtype), right, input_precision="ieee")
            else:
                x_scale = tl.load(x_scales + block * tokens + token, token < tokens, 0.0)
                product = tl.dot(left, right) * x_scale[None, :]
            part = tl.fma(product, tl.broadcast_to(scale, part.shape), part)
    return part


@triton.jit
def _load_step(
    data: tensor, row: tensor, rows: tensor, width: tensor, step: tensor, DEPTH: constexpr
) -> tensor:
    k = step * DEPTH + tl.arange(0, DEPTH)[None, :]
    return tl.load(data + row.to(tl.int64)[:, None] * width + k, (row < rows)[:, None] & (k < width), 0.0)


def to_match(gpu: Gpu, x: Tensor, weight: Matrix) -> tuple[Tensor, Tensor | None]:
    """For a float8 weight, `x` as float8 too, with a scale for each block of each token's own inputs."""
    if weight.data.dtype != torch.float8_e4m3fn:
        return x, None
    (tokens, inputs), blocks = x.shape, triton.cdiv(x.shape[1], SCALE_BLOCK)
    out, scales = gpu.empty(tokens, inputs, dtype=torch.float8_e4m3fn), gpu.empty(blocks, tokens)
    gpu.launch(_quantize, triton.cdiv(tokens, 8), blocks)(x, out, scales, tokens, inputs, 8)
    return out, scales


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    x: tensor, out: tensor, scales: tensor, tokens: tensor, inputs: tensor, TOKENS: constexpr
) -> None:
    token, block = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    k = block * _SCALE_BLOCK + tl.arange(0, _SCALE_BLOCK)
    at, inside = token.to(tl.int64)[:, None] * inputs + k, (token < tokens)[:, None] & (k < inputs)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / _FLOAT8_MAX
    write(out + at, values / scale[:, None], inside)
    tl.store(scales + block * tokens + token, scale, token < tokens)


def gather(gpu: Gpu, token_ids: Tensor, table: Matrix) -> Tensor:
    out = gpu.empty(len(token_ids), width := table.data.shape[1])
    gpu.launch(_gather, len(token_ids), triton.cdiv(width, 1024))(
        token_ids, table.data, table.scales, out, width, scale_stride_of(table), 1024
    )
    return out


@triton.jit
def _gather(
    ids: tensor, table: tensor, scales: tensor, out: tensor, width: tensor, stride: tensor, BLOCK: constexpr
) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token_id = tl.load(ids + row)
    values = widen(tl.load(table + token_id * width + k, k < width, 0.0)).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales + k // _SCALE_BLOCK * stride + token_id, k < width, 0.0)
    tl.store(out + row * width + k, values, k < width)


def scale_stride_of(matrix: Matrix) -> int:
    """Scales are [blocks of inputs, outputs]. The stride is 0 where one scale serves a whole output."""
    return matrix.outputs if matrix.scales is not None and matrix.scales.shape[-2] > 1 else 0
