"""RMS norms, each in one pass over a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import saturating_store

_ELEMENTS_PER_PROGRAM = 1024  # in the norm of heads


def add_norm(gpu: Gpu, x: Tensor, residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Add `x` to `residual` in place, and return the sum's RMS norm, [tokens, hidden size], in `dtype`."""
    num_tokens, width = x.shape
    out = gpu.empty(num_tokens, width, dtype=dtype)
    block = triton.next_power_of_2(width)
    num_warps = min(max(block // 512, 1), 16)
    gpu.launch(_add_norm_kernel, num_tokens)(
        x, residual, weight, out, width, eps, BLOCK=block, num_warps=num_warps
    )
    return out


@triton.jit
def _add_norm_kernel(
    x: tensor, residual: tensor, weight: tensor, out: tensor, width: tensor, eps: tensor, BLOCK: constexpr
) -> None:
    """Grid: (tokens,)."""
    column = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * width + column
    mask = column < width
    gain = tl.load(weight + column, mask, 0.0)
    summed = tl.load(x + offsets, mask, 0.0).to(tl.float32) + tl.load(residual + offsets, mask, 0.0)
    normed = summed * tl.rsqrt(tl.sum(summed * summed) / width + eps) * gain
    tl.debug_barrier()  # several warps may read one element of a narrow row
    tl.store(residual + offsets, summed, mask)
    saturating_store(out + offsets, normed, mask)


def norm_heads(gpu: Gpu, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS-normalize the first heads of `x`, [tokens, heads, size], with `weight`, [normed heads, size]."""
    num_tokens, heads, head_size = x.shape
    out = gpu.empty(num_tokens, heads, head_size)
    block_d = triton.next_power_of_2(head_size)
    block_rows = max(_ELEMENTS_PER_PROGRAM // block_d, 1)
    gpu.launch(_norm_heads_kernel, triton.cdiv(num_tokens * heads, block_rows))(
        x,
        x.stride(0),
        x.stride(1),
        weight,
        out,
        num_tokens,
        eps,
        HEADS=heads,
        NORMED_HEADS=len(weight),
        HEAD_SIZE=head_size,
        BLOCK_ROWS=block_rows,
        BLOCK_D=block_d,
    )
    return out


# One binary however `x` lies in memory, since another could add it up in another order.
@triton.jit(do_not_specialize=["x", "token_stride", "head_stride", "num_tokens"])
def _norm_heads_kernel(
    x: tensor,
    token_stride: tensor,
    head_stride: tensor,
    weight: tensor,
    out: tensor,
    num_tokens: tensor,
    eps: tensor,
    HEADS: constexpr,
    NORMED_HEADS: constexpr,
    HEAD_SIZE: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_D: constexpr,
) -> None:
    """Grid: (tiles of rows,), where a row is one head of one token."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    token = row // HEADS
    head = row % HEADS
    column = tl.arange(0, BLOCK_D)[None, :]
    mask = (token < num_tokens) & (column < HEAD_SIZE)
    values = tl.load(x + token * token_stride + head * head_stride + column, mask, 0.0).to(tl.float32)
    gain = tl.load(weight + head * HEAD_SIZE + column, mask & (head < NORMED_HEADS), 0.0)
    normed = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / HEAD_SIZE + eps) * gain
    tl.store(out + row * HEAD_SIZE + column, tl.where(head < NORMED_HEADS, normed, values), mask)
