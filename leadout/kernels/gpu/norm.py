"""RMS norms, each in one pass over a row."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import SCALE_BLOCK
from leadout.kernels.fused_ops import HeadNorm
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.quantization import ActivationBuffers, store_activations

_ELEMENTS_PER_PROGRAM = 1024  # in the norms of heads
_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)


def add_norm(
    gpu: Gpu, x: Tensor, residual: Tensor, weight: Tensor, eps: float, buffers: ActivationBuffers
) -> None:
    """Add `x` to `residual` in place, and write the sum's RMS norm, [tokens, hidden size], to `buffers`."""
    num_tokens, width = x.shape
    num_blocks = triton.next_power_of_2(triton.cdiv(width, SCALE_BLOCK))
    num_warps = min(max(num_blocks // 4, 1), 16)
    gpu.launch(_add_norm_kernel, num_tokens)(
        x,
        residual,
        weight,
        num_tokens,
        width,
        eps,
        BLOCKS=num_blocks,
        num_warps=num_warps,
        maxnreg=128,  # left to choose, the assembler takes fewer and spills
        **buffers.launch_arguments,
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _add_norm_kernel(
    x: tensor,
    residual: tensor,
    weight: tensor,
    num_tokens: tensor,
    width: tensor,
    eps: tensor,
    out: tensor,
    out_float8: tensor,
    out_scales: tensor,
    OUT_DTYPE: constexpr,
    BLOCKS: constexpr,
) -> None:
    """Grid: (tokens,)."""
    token = tl.program_id(0)
    block = tl.arange(0, BLOCKS)[:, None]
    column = block * _SCALE_BLOCK + tl.arange(0, _SCALE_BLOCK)[None, :]
    offsets = token.to(tl.int64) * width + column
    mask = column < width
    gain = tl.load(weight + column, mask, 0.0)
    summed = tl.load(x + offsets, mask, 0.0).to(tl.float32) + tl.load(residual + offsets, mask, 0.0)
    normed = summed * tl.rsqrt(tl.sum(summed * summed) / width + eps) * gain
    tl.debug_barrier()  # several warps may read one element of a narrow row
    tl.store(residual + offsets, summed, mask)
    store_activations(out, out_float8, out_scales, normed, token, block, num_tokens, width, OUT_DTYPE)


def gated_norm(
    gpu: Gpu, x: Tensor, gate: Tensor, norm: HeadNorm, starts: Tensor, buffers: ActivationBuffers
) -> None:
    """Write the norm of each head of `x`, times the SiLU of `gate`, to `buffers`.

    `x` is [tokens, heads, size], where the size is a power of 2, and `gate` is [tokens, heads * size]. The
    batch's `starts` tell which tokens are padding. Those are not read, and come out as 0.
    """
    num_tokens, heads, head_size = x.shape
    block_columns = max(head_size, _ELEMENTS_PER_PROGRAM)
    gpu.launch(_gated_norm_kernel, num_tokens, triton.cdiv(heads * head_size, block_columns))(
        x,
        gate,
        gate.stride(0),
        norm.weight.contiguous(),
        norm.eps,
        starts,
        len(starts) - 1,
        num_tokens,
        WIDTH=heads * head_size,
        HEAD_SIZE=head_size,
        BLOCK_HEADS=block_columns // head_size,
        **buffers.launch_arguments,
    )


@triton.jit(do_not_specialize=["starts", "num_sequences", "num_tokens"])
def _gated_norm_kernel(
    x: tensor,
    gate: tensor,
    gate_stride: tensor,
    weight: tensor,
    eps: tensor,
    starts: tensor,
    num_sequences: tensor,
    num_tokens: tensor,
    out: tensor,
    out_float8: tensor,
    out_scales: tensor,
    OUT_DTYPE: constexpr,
    WIDTH: constexpr,
    HEAD_SIZE: constexpr,
    BLOCK_HEADS: constexpr,
) -> None:
    """Grid: (tokens, blocks of heads)."""
    token = tl.program_id(0)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = head * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]
    mask = column < WIDTH
    gain = tl.load(weight + column, mask, 0.0)
    gate_input = tl.load(gate + token.to(tl.int64) * gate_stride + column, mask, 0.0)
    real_width = tl.where(token < tl.load(starts + num_sequences), WIDTH, 0)
    values = tl.load(x + token.to(tl.int64) * WIDTH + column, column < real_width, 0.0)
    normed = values * tl.rsqrt(tl.sum(values * values, 1)[:, None] / HEAD_SIZE + eps) * gain
    gated = normed * (gate_input * tl.sigmoid(gate_input))

    BLOCKS: tl.constexpr = BLOCK_HEADS * HEAD_SIZE // _SCALE_BLOCK
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    by_block = gated.reshape(BLOCKS, _SCALE_BLOCK)
    store_activations(out, out_float8, out_scales, by_block, token, block, num_tokens, WIDTH, OUT_DTYPE)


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
