"""Batch-invariant matmuls, on which verifying 16 tokens is the same launch as decoding one.

M counts tokens, N outputs and K inputs. The weight is the tensor cores' tall operand and the tokens are the
narrow one, so that one instruction serves tiles of 16 to 128 tokens.

A weight with too few outputs to occupy the GPU uses split-K, with splits that only its shape decides. With
few tokens each split gets a program, and with many one program runs them all. Either way the same partial
sums are added in the same order, which keeps the matmul batch-invariant.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import FLOAT8_MAX, MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import dequantize_mxfp4, saturating_store, widen_float8
from leadout.kernels.interface import Matrix

# Two programs on each multiprocessor of an H100 keep enough reads in flight to fill its memory bus.
TARGET_PROGRAMS = 264
_SMALL_BLOCK_N = 64  # outputs of a program, when tokens are few
_MIN_K_BLOCKS_PER_SPLIT = 4
_LARGE_TILE_SHARED_BYTES = 128 << 10
_QUANTIZE_BLOCK_M = 8

_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)
_MXFP4_BLOCK = tl.constexpr(MXFP4_BLOCK)
_FLOAT8_MAX = tl.constexpr(FLOAT8_MAX)


class TileConfig(NamedTuple):
    """The tile that one program of a matmul computes."""

    block_m: int
    block_n: int
    block_k: int  # unlike the rest it affects rounding, so it never depends on the batch
    num_stages: int

    @classmethod
    def choose(cls, gpu: Gpu, num_tokens: int, x: Tensor, weight: Matrix) -> "TileConfig":
        """Choose a tile for `num_tokens` rows of `x`, with as many stages as half the shared memory holds."""
        if num_tokens > 64 and gpu.shared_bytes > _LARGE_TILE_SHARED_BYTES:
            block_m = 128
            block_n = 128
        else:
            block_m = min(max(triton.next_power_of_2(num_tokens), 16), 64)
            block_n = _SMALL_BLOCK_N
        block_k = 32 if x.dtype == torch.float32 else SCALE_BLOCK
        stage_bytes = block_k * (block_m * x.itemsize + block_n * weight.data.itemsize)
        num_stages = min(max(gpu.shared_bytes // 2 // stage_bytes, 3), 6)
        return cls(block_m, block_n, block_k, num_stages)

    @property
    def launch_arguments(self) -> dict[str, int]:
        """The keyword arguments that give a kernel this tile."""
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "NUM_STAGES": self.num_stages,
            "num_warps": 4 if self.block_n == _SMALL_BLOCK_N else 8,
            "num_stages": self.num_stages,
        }


def multiply(gpu: Gpu, x: Tensor, weight: Matrix, counters: Tensor) -> Tensor:
    """Compute x @ weight.T: [tokens, inputs] -> float32 [tokens, outputs].

    `counters` is TARGET_PROGRAMS int32 zeros for split-K's use, and is left as zeros.
    """
    num_tokens, inputs = x.shape
    outputs = weight.outputs
    x, x_scales = quantize_activations(gpu, x, weight)
    tile = TileConfig.choose(gpu, num_tokens, x, weight)
    split_k = _choose_split_k(outputs, inputs, tile.block_k)

    grid_m = triton.cdiv(num_tokens, tile.block_m)
    grid_n = triton.cdiv(outputs, tile.block_n)
    grid_k = split_k if 2 * grid_m * grid_n <= TARGET_PROGRAMS else 1
    out = gpu.empty(num_tokens, outputs)
    partial_sums = gpu.empty(split_k, num_tokens, outputs) if grid_k > 1 else out
    gpu.launch(_matmul_kernel, grid_m, grid_n, grid_k)(
        x,
        x_scales,
        weight.data,
        weight.scales,
        out,
        partial_sums,
        counters,
        num_tokens,
        outputs,
        inputs,
        scale_stride_of(weight),
        SPLIT_K=split_k,
        **tile.launch_arguments,
    )
    return out


def _choose_split_k(outputs: int, inputs: int, block_k: int) -> int:
    """Choose how many ways to split a weight's inputs, from its shape alone."""
    by_occupancy = TARGET_PROGRAMS // triton.cdiv(outputs, _SMALL_BLOCK_N)
    by_length = inputs // (block_k * _MIN_K_BLOCKS_PER_SPLIT)
    for split_k in (8, 4, 2):
        if split_k <= min(by_occupancy, by_length):
            return split_k
    return 1


def scale_stride_of(matrix: Matrix) -> int:
    """Return the stride by block of a weight's scales, [blocks, outputs]. It is 0 for per-channel scales."""
    if matrix.scales is not None and matrix.scales.shape[-2] > 1:
        return matrix.outputs
    return 0


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul_kernel(
    x: tensor,
    x_scales: tensor,
    weight: tensor,
    weight_scales: tensor,
    out: tensor,
    partial_sums: tensor,
    counters: tensor,
    num_tokens: tensor,
    outputs: tensor,
    inputs: tensor,
    scale_stride: tensor,
    SPLIT_K: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
    NUM_STAGES: constexpr,
) -> None:
    """Grid: (tiles of tokens, tiles of outputs, either SPLIT_K or 1)."""
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    output = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    token_mask = token < num_tokens
    output_mask = output < outputs
    num_k_blocks = tl.cdiv(inputs, BLOCK_K)

    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for i in range(1 if SPLIT_K == 1 else SPLIT_K // tl.num_programs(2)):
        split = tl.program_id(2) + i
        first_k_block = split * num_k_blocks // SPLIT_K
        end_k_block = (split + 1) * num_k_blocks // SPLIT_K
        total += multiply_tile(
            x,
            x_scales,
            weight,
            weight_scales,
            token,
            output,
            num_tokens,
            outputs,
            inputs,
            scale_stride,
            first_k_block,
            end_k_block,
            BLOCK_K,
            NUM_STAGES,
        )

    offsets = token.to(tl.int64)[None, :] * outputs + output[:, None]
    mask = output_mask[:, None] & token_mask
    if SPLIT_K == 1 or tl.num_programs(2) == 1:
        tl.store(out + offsets, total, mask)
    else:
        # The last program of a tile to finish adds up the partial sums, which saves a launch.
        tl.store(partial_sums + tl.program_id(2) * num_tokens * outputs + offsets, total, mask)
        tl.debug_barrier()  # one thread's atomic announces the stores of all
        counter = counters + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(counter, 1, sem="acq_rel") == SPLIT_K - 1:
            reduced = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
            for part in tl.range(SPLIT_K, loop_unroll_factor=SPLIT_K if BLOCK_M <= 32 else 1):
                pointers = partial_sums + part * num_tokens * outputs + offsets
                reduced += tl.load(pointers, mask, 0.0, cache_modifier=".cg")
            tl.store(out + offsets, reduced, mask)
            tl.store(counter, 0)


@triton.jit
def multiply_tile(
    x: tensor,
    x_scales: tensor,
    weight: tensor,
    weight_scales: tensor,
    token: tensor,
    output: tensor,
    num_tokens: tensor,
    outputs: tensor,
    inputs: tensor,
    scale_stride: tensor,
    first_k_block: tensor,
    end_k_block: tensor,
    BLOCK_K: constexpr,
    NUM_STAGES: constexpr,
) -> tensor:
    """Multiply rows `output` of the weight by rows `token` of x over a range of K, as [BLOCK_N, BLOCK_M]."""
    total = tl.zeros((output.shape[0], token.shape[0]), tl.float32)
    for k_block in tl.range(first_k_block, end_k_block, num_stages=NUM_STAGES):
        x_tile = _load_k_block(x, token, num_tokens, inputs, k_block, BLOCK_K).T
        if weight_scales is None:
            weight_tile = _load_k_block(weight, output, outputs, inputs, k_block, BLOCK_K)
            total = tl.dot(weight_tile, x_tile, total, input_precision="ieee")
        elif weight_scales.dtype.element_ty == tl.uint8:  # MXFP4
            block = k_block * (BLOCK_K // _MXFP4_BLOCK) + tl.arange(0, BLOCK_K // _MXFP4_BLOCK)[None, :]
            mask = (output < outputs)[:, None] & (block < inputs // _MXFP4_BLOCK)
            exponents = tl.load(weight_scales + block * scale_stride + output[:, None], mask, 0)
            packed = _load_k_block(weight, output, outputs, inputs // 2, k_block, BLOCK_K // 2)
            weight_tile = dequantize_mxfp4(packed, exponents)
            total = tl.dot(weight_tile.to(x_tile.dtype), x_tile, total, input_precision="ieee")
        else:  # FP8
            weight_tile = _load_k_block(weight, output, outputs, inputs, k_block, BLOCK_K)
            block = k_block * BLOCK_K // _SCALE_BLOCK
            scale = tl.load(weight_scales + block * scale_stride + output, output < outputs, 0.0)[:, None]
            if x_scales is None:
                product = tl.dot(widen_float8(weight_tile).to(x_tile.dtype), x_tile, input_precision="ieee")
            else:
                x_scale = tl.load(x_scales + block * num_tokens + token, token < num_tokens, 0.0)
                product = tl.dot(weight_tile, x_tile) * x_scale[None, :]
            total = tl.fma(product, tl.broadcast_to(scale, total.shape), total)
    return total


@triton.jit
def _load_k_block(
    matrix: tensor, row: tensor, num_rows: tensor, width: tensor, k_block: tensor, BLOCK_K: constexpr
) -> tensor:
    """Load one block of K from the given rows of a row-major matrix, with zeros beyond its edges."""
    k = k_block * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    pointers = matrix + row.to(tl.int64)[:, None] * width + k
    return tl.load(pointers, (row < num_rows)[:, None] & (k < width), 0.0)


def quantize_activations(gpu: Gpu, x: Tensor, weight: Matrix) -> tuple[Tensor, Tensor | None]:
    """Quantize `x`, [tokens, inputs], to FP8 if the weight will be multiplied on FP8 tensor cores.

    Returns `x` and its scales, [blocks of inputs, tokens], or `x` unchanged and None. Each token has its
    own scales, so that it does not depend on its batch.
    """
    if weight.data.dtype != torch.float8_e4m3fn:
        return x, None
    num_tokens, inputs = x.shape
    num_blocks = triton.cdiv(inputs, SCALE_BLOCK)
    out = gpu.empty(num_tokens, inputs, dtype=torch.float8_e4m3fn)
    scales = gpu.empty(num_blocks, num_tokens)
    gpu.launch(_quantize_fp8_kernel, triton.cdiv(num_tokens, _QUANTIZE_BLOCK_M), num_blocks)(
        x, out, scales, num_tokens, inputs, BLOCK_M=_QUANTIZE_BLOCK_M
    )
    return out, scales


@triton.jit(do_not_specialize=["num_tokens"])
def _quantize_fp8_kernel(
    x: tensor, out: tensor, scales: tensor, num_tokens: tensor, inputs: tensor, BLOCK_M: constexpr
) -> None:
    """Grid: (tiles of tokens, blocks of inputs)."""
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    block = tl.program_id(1)
    k = block * _SCALE_BLOCK + tl.arange(0, _SCALE_BLOCK)
    offsets = token.to(tl.int64)[:, None] * inputs + k
    mask = (token < num_tokens)[:, None] & (k < inputs)
    values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / _FLOAT8_MAX
    saturating_store(out + offsets, values / scale[:, None], mask)
    tl.store(scales + block * num_tokens + token, scale, token < num_tokens)
