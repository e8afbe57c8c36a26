"""Batch-invariant matmuls, on which verifying 16 tokens is the same launch as decoding one.

M counts tokens, N outputs and K inputs. The weight is the tensor cores' tall operand and the tokens are the
narrow one, so that one instruction serves tiles of 16 to 128 tokens.

A weight with too few outputs to occupy the GPU uses split-K, with splits that only its shape decides. With
few tokens each split gets a program, and with many one program runs them all. Either way the same partial
sums are added in the same order, which keeps the matmul batch-invariant.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import dequantize_mxfp4, widen_float8
from leadout.kernels.gpu.integer import dequantize_integers, row_format_of
from leadout.kernels.gpu.quantization import scale_arguments
from leadout.kernels.gpu.tiles import MatmulShape, TileTable, choose_tile
from leadout.kernels.interface import Matrix

# Two programs on each multiprocessor of an H100 keep enough reads in flight to fill its memory bus.
TARGET_PROGRAMS = 264
_OUTPUTS_PER_PROGRAM = 64  # when tokens are few
_MIN_K_BLOCKS_PER_SPLIT = 4

_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)
_MXFP4_BLOCK = tl.constexpr(MXFP4_BLOCK)


def multiply(
    gpu: Gpu, x: Tensor, x_scales: Tensor | None, weight: Matrix, tiles: TileTable, counters: Tensor
) -> Tensor:
    """Compute x @ weight.T: [tokens, inputs] -> float32 [tokens, outputs].

    `x_scales` is [blocks of inputs, tokens] if `x` is FP8. `counters` is TARGET_PROGRAMS int32 zeros for
    split-K's use, and is left as zeros.
    """
    num_tokens, inputs = x.shape
    outputs = weight.outputs
    shape = MatmulShape.of(weight, inputs, x.dtype)
    tile = choose_tile(gpu, tiles, shape, num_tokens)
    split_k = _choose_split_k(shape)

    grid_m = triton.cdiv(num_tokens, tile.block_m)
    grid_n = triton.cdiv(outputs, tile.block_n)
    grid_k = split_k if 2 * grid_m * grid_n <= TARGET_PROGRAMS else 1
    out = gpu.empty(num_tokens, outputs)
    partial_sums = gpu.empty(split_k, num_tokens, outputs) if grid_k > 1 else None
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
        INTEGER_FORMAT=row_format_of(weight),
        SPLIT_K=split_k,
        BLOCK_K=shape.block_k,
        EVEN_K=inputs % shape.block_k == 0,
        **scale_arguments(weight),
        **tile.launch_arguments,
    )
    return out


def _choose_split_k(shape: MatmulShape) -> int:
    """Choose how many ways to split a weight's inputs, from its shape alone."""
    by_occupancy = TARGET_PROGRAMS // triton.cdiv(shape.outputs, _OUTPUTS_PER_PROGRAM)
    by_length = shape.inputs // (shape.block_k * _MIN_K_BLOCKS_PER_SPLIT)
    for split_k in (8, 4, 2):
        if split_k <= min(by_occupancy, by_length):
            return split_k
    return 1


@triton.jit(do_not_specialize=["num_tokens", "scale_row_stride"])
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
    scale_row_stride: tensor,
    scale_block_stride: tensor,
    OUTPUTS_PER_SCALE: constexpr,
    INTEGER_FORMAT: constexpr,
    SPLIT_K: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
    EVEN_K: constexpr,
    NUM_STAGES: constexpr,
) -> None:
    """Grid: (tiles of tokens, tiles of outputs, SPLIT_K if there are `partial_sums` and else 1)."""
    first_token = tl.program_id(0) * BLOCK_M
    first_output = tl.program_id(1) * BLOCK_N
    num_k_blocks = tl.cdiv(inputs, BLOCK_K)
    # Offsets from a tile's first row fit in 32 bits, which saves registers.
    x += first_token.to(tl.int64) * inputs
    # They may overhang: see `ActivationBuffers`.
    row_scales = None if x_scales is None else x_scales + first_token + tl.arange(0, BLOCK_M)
    row = tl.minimum(tl.arange(0, BLOCK_M), num_tokens - 1 - first_token)

    # Where a program has one split, the compiler drops this loop and its accumulator.
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for i in range(SPLIT_K if partial_sums is None else 1):
        split = tl.program_id(2) + i
        total += multiply_tile(
            x,
            row_scales,
            row,
            num_tokens,
            weight,
            weight_scales,
            first_output,
            outputs,
            inputs,
            scale_row_stride,
            scale_block_stride,
            split * num_k_blocks // SPLIT_K,
            (split + 1) * num_k_blocks // SPLIT_K,
            OUTPUTS_PER_SCALE,
            INTEGER_FORMAT,
            BLOCK_N,
            BLOCK_K,
            EVEN_K,
            NUM_STAGES,
        )

    tile_start = first_token.to(tl.int64) * outputs + first_output
    token_in_tile = tl.arange(0, BLOCK_M)[None, :]
    output_in_tile = tl.arange(0, BLOCK_N)[:, None]
    offsets = token_in_tile * outputs + output_in_tile
    mask = (first_output + output_in_tile < outputs) & (first_token + token_in_tile < num_tokens)
    if partial_sums is None:
        tl.store(out + tile_start + offsets, total, mask)
    else:
        # The last program of a tile to finish adds up the partial sums, which saves a launch.
        partial_sums += tile_start
        tl.store(partial_sums + tl.program_id(2) * num_tokens * outputs + offsets, total, mask)
        tl.debug_barrier()  # one thread's atomic announces the stores of all
        counter = counters + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        if tl.atomic_add(counter, 1, sem="acq_rel") == SPLIT_K - 1:
            reduced = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
            for part in tl.range(SPLIT_K, loop_unroll_factor=SPLIT_K if BLOCK_M <= 32 else 1):
                pointers = partial_sums + part * num_tokens * outputs + offsets
                reduced += tl.load(pointers, mask, 0.0, cache_modifier=".cg")
            tl.store(out + tile_start + offsets, reduced, mask)
            tl.store(counter, 0)


@triton.jit
def multiply_tile(
    x: tensor,
    x_scales: tensor,
    row: tensor,
    num_rows: tensor,
    weight: tensor,
    weight_scales: tensor,
    first_output: tensor,
    outputs: tensor,
    inputs: tensor,
    scale_row_stride: tensor,
    scale_block_stride: tensor,
    first_k_block: tensor,
    end_k_block: tensor,
    OUTPUTS_PER_SCALE: constexpr,
    INTEGER_FORMAT: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
    EVEN_K: constexpr,
    NUM_STAGES: constexpr,
) -> tensor:
    """Multiply BLOCK_N rows of the weight by rows `row` of x over a range of K, as [BLOCK_N, BLOCK_M].

    Every `row` must exist. A tile that overhangs x or the weight repeats its last row, so loads need no mask.
    `x_scales` points to each row's first scale.
    """
    weight_width = inputs if INTEGER_FORMAT is None else INTEGER_FORMAT.row_bytes
    if weight_scales is not None:
        weight_scales += first_output // OUTPUTS_PER_SCALE * scale_row_stride
        if weight_scales.dtype.element_ty == tl.uint8:  # MXFP4
            weight_width = inputs // 2
    weight += first_output.to(tl.int64) * weight_width
    output = tl.minimum(tl.arange(0, BLOCK_N), outputs - 1 - first_output)

    total = tl.zeros((BLOCK_N, row.shape[0]), tl.float32)
    for k_block in tl.range(first_k_block, end_k_block, num_stages=NUM_STAGES):
        x_tile = _load_k_block(x, row, inputs, k_block, BLOCK_K, EVEN_K).T
        if INTEGER_FORMAT is not None:
            rows = weight + output * weight_width
            weight_tile = dequantize_integers(rows, inputs, k_block, BLOCK_K, INTEGER_FORMAT)
            total = tl.dot(weight_tile.to(x_tile.dtype), x_tile, total, input_precision="ieee")
        elif weight_scales is None:
            weight_tile = _load_k_block(weight, output, weight_width, k_block, BLOCK_K, EVEN_K)
            total = tl.dot(weight_tile, x_tile, total, input_precision="ieee")
        elif weight_scales.dtype.element_ty == tl.uint8:  # MXFP4
            block = k_block * (BLOCK_K // _MXFP4_BLOCK) + tl.arange(0, BLOCK_K // _MXFP4_BLOCK)[None, :]
            pointers = weight_scales + block * scale_block_stride + output[:, None]
            exponents = tl.load(pointers, block < inputs // _MXFP4_BLOCK, 0)
            packed = _load_k_block(weight, output, weight_width, k_block, BLOCK_K // 2, EVEN_K)
            weight_tile = dequantize_mxfp4(packed, exponents)
            total = tl.dot(weight_tile.to(x_tile.dtype), x_tile, total, input_precision="ieee")
        else:  # FP8
            weight_tile = _load_k_block(weight, output, weight_width, k_block, BLOCK_K, EVEN_K)
            block = k_block * BLOCK_K // _SCALE_BLOCK
            if OUTPUTS_PER_SCALE == 1:
                scale = tl.load(weight_scales + block * scale_block_stride + output)[:, None]
            else:  # the whole tile lies in one square block
                scale = tl.load(weight_scales + block * scale_block_stride)
            if x_scales is None:
                product = tl.dot(widen_float8(weight_tile).to(x_tile.dtype), x_tile, input_precision="ieee")
            else:
                scale = scale * tl.load(x_scales + block * num_rows)[None, :]
                product = tl.dot(weight_tile, x_tile)
            total = tl.fma(product, tl.broadcast_to(scale, total.shape), total)
    return total


@triton.jit
def _load_k_block(
    matrix: tensor, row: tensor, width: tensor, k_block: tensor, BLOCK_K: constexpr, EVEN_K: constexpr
) -> tensor:
    """Load one block of K from the given rows of a row-major matrix, with zeros beyond its width."""
    k = tl.arange(0, BLOCK_K)[None, :]
    pointers = matrix + k_block * BLOCK_K + (row[:, None] * width + k)
    return tl.load(pointers) if EVEN_K else tl.load(pointers, k_block * BLOCK_K + k < width, 0.0)
