"""The small operations between the products, each fused into one pass over a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import write

_BLOCK = 1024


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
    summed = tl.load(x + at, inside, 0.0) + tl.load(residual + at, inside, 0.0)
    normed = summed * tl.rsqrt(tl.sum(summed * summed) / width + eps) * gain
    tl.debug_barrier()  # several warps may read one element of a narrow row
    tl.store(residual + at, summed, inside)
    write(out + at, normed, inside)


def gated_silu(gpu: Gpu, gate_up: Tensor, dtype: torch.dtype) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gpu.empty(rows, width, dtype=dtype)
    gpu.launch(_gated_silu, rows, triton.cdiv(width, _BLOCK))(gate_up, out, width, _BLOCK)
    return out


@triton.jit
def _gated_silu(gate_up: tensor, out: tensor, width: tensor, BLOCK: constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gates, inside = gate_up + 2 * row * width + column, column < width
    gate, up = tl.load(gates, inside, 0.0), tl.load(gates + width, inside, 0.0)
    write(out + row * width + column, gate / (1 + tl.exp(-gate)) * up, inside)
