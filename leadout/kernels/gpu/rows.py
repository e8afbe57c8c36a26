"""The small operations between the products, each fused into one pass over a row."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import CLAMP_LIMIT, CLAMP_SLOPE
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import write

_BLOCK = 1024
_CLAMP_LIMIT, _CLAMP_SLOPE = tl.constexpr(CLAMP_LIMIT), tl.constexpr(CLAMP_SLOPE)
_GELU_SLOPE, _GELU_CUBIC = tl.constexpr(math.sqrt(8 / math.pi)), tl.constexpr(0.044715)


def add_norm(gpu: Gpu, x: Tensor, residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    rows, width = x.shape
    out, block = gpu.empty(rows, width, dtype=dtype), triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    gpu.launch(_add_norm, rows)(x, residual, weight, out, width, eps, block, num_warps=warps)
    return out


@triton.jit
def _add_norm(
    x: tensor, residual: tensor, weight: tensor, out: tensor, width: tensor, eps: tensor, BLOCK: constexpr
) -> None:
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + column, column < width
    gain = tl.load(weight + column, inside, 0.0)
    summed = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0)
    normed = summed * tl.rsqrt(tl.sum(summed * summed) / width + eps) * gain
    tl.debug_barrier()  # several warps may read one element of a narrow row
    tl.store(residual + at, summed, inside)
    write(out + at, normed, inside)


def norm(gpu: Gpu, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    (tokens, heads, size), out = x.shape, gpu.empty(*x.shape)
    rows = max(_BLOCK // (width := triton.next_power_of_2(size)), 1)
    gpu.launch(_norm, triton.cdiv(tokens * heads, rows))(
        x, *x.stride()[:2], weight, out, tokens, eps, heads, len(weight), size, rows, width
    )
    return out


# One binary however `x` lies in memory, since another could add it up in another order.
@triton.jit(do_not_specialize=["x", "token_stride", "head_stride", "tokens"])
def _norm(
    x: tensor,
    token_stride: tensor,
    head_stride: tensor,
    weight: tensor,
    out: tensor,
    tokens: tensor,
    eps: tensor,
    HEADS: constexpr,
    NORMED: constexpr,
    SIZE: constexpr,
    ROWS: constexpr,
    WIDTH: constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, column = row // HEADS, row % HEADS, tl.arange(0, WIDTH)[None, :]
    inside = (token < tokens) & (column < SIZE)
    values = tl.load(x + token * token_stride + head * head_stride + column, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + head * SIZE + column, inside & (head < NORMED), 0.0)
    normed = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / SIZE + eps) * gain
    tl.store(out + row * SIZE + column, tl.where(head < NORMED, normed, values), inside)


def activate(gpu: Gpu, x: Tensor, function: str, gated: bool, dtype: torch.dtype) -> Tensor:
    out = gpu.empty(len(x), width := x.shape[1] // 2 if gated else x.shape[1], dtype=dtype)
    gpu.launch(_activate, len(x), triton.cdiv(width, _BLOCK))(
        x, x.stride(0), out, width, function, gated, _BLOCK
    )
    return out


@triton.jit
def _activate(
    x: tensor,
    stride: tensor,
    out: tensor,
    width: tensor,
    FUNCTION: constexpr,
    GATED: constexpr,
    BLOCK: constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, inside = x + row * stride + column, column < width
    values = tl.load(source, inside, 0.0).to(tl.float32)
    if FUNCTION == "tanh":
        values = tanh(values)
    elif FUNCTION == "sigmoid":
        values = tl.sigmoid(values)
    elif FUNCTION == "silu":
        values *= tl.sigmoid(values)
    elif FUNCTION == "gelu_tanh":
        values *= tl.sigmoid((values + values * values * values * _GELU_CUBIC) * _GELU_SLOPE)
    else:
        tl.static_assert(FUNCTION == "clamped")
        values = tl.minimum(values, _CLAMP_LIMIT)
        values *= tl.sigmoid(values * _CLAMP_SLOPE)
    if GATED:
        up = tl.load(source + width, inside, 0.0).to(tl.float32)
        values *= tl.clamp(up, -_CLAMP_LIMIT, _CLAMP_LIMIT) + 1 if FUNCTION == "clamped" else up
    write(out + row * width + column, values, inside)


@triton.jit
def tanh(x: tensor) -> tensor:
    """Triton has one only in libdevice, which its interpreter lacks."""
    return 2 * tl.sigmoid(2 * x) - 1
