"""Fused MoE: routing, the experts' matmuls and their weighted sum. A route is one (token, expert) pair.

Routes are sorted by expert once, so each matmul is one launch that reads only the experts in use. Its
results go back to the routes' own rows, and no route's arithmetic depends on its place in a tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.integer import row_format_of
from leadout.kernels.gpu.matmul import multiply_tile
from leadout.kernels.gpu.quantization import scale_arguments
from leadout.kernels.gpu.tiles import MatmulShape, default_tile
from leadout.kernels.gpu.top_k_top_p import load_finite_logits
from leadout.kernels.interface import Matrix, Routes

_BLOCK = 1024


def route(gpu: Gpu, logits: Tensor, top_k: int, renormalize: bool) -> Routes:
    """Choose each token's experts from the router's logits, [tokens, experts].

    The result's `grouping` is the routes sorted by expert, [tokens * top_k], and the index in those at which
    each expert's begin, [experts + 1].
    """
    num_tokens, num_experts = logits.shape
    num_routes = num_tokens * top_k
    topk_ids = gpu.empty(num_tokens, top_k, dtype=torch.int64)
    topk_weights = gpu.empty(num_tokens, top_k)
    sorted_routes = gpu.empty(num_routes, dtype=torch.int32)
    expert_starts = gpu.empty(num_experts + 1, dtype=torch.int32)
    gpu.launch(_topk_softmax_kernel, num_tokens)(
        logits,
        logits.stride(0),
        topk_ids,
        topk_weights,
        NUM_EXPERTS=num_experts,
        TOP_K=top_k,
        RENORMALIZE=renormalize,
        BLOCK_EXPERTS=triton.next_power_of_2(num_experts),
        num_warps=1,
    )
    gpu.launch(_sort_routes_kernel, num_experts + 1)(
        topk_ids, sorted_routes, expert_starts, num_routes, BLOCK=_BLOCK
    )
    return Routes(topk_ids, topk_weights, (sorted_routes, expert_starts))


# One binary however the logits lie in memory, since another could add them up in another order.
@triton.jit(do_not_specialize=["logits", "logits_stride"])
def _topk_softmax_kernel(
    logits: tensor,
    logits_stride: tensor,
    topk_ids: tensor,
    topk_weights: tensor,
    NUM_EXPERTS: constexpr,
    TOP_K: constexpr,
    RENORMALIZE: constexpr,
    BLOCK_EXPERTS: constexpr,
) -> None:
    """Choose a token's experts and their weights. Grid: (tokens,)."""
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK_EXPERTS)
    logit = load_finite_logits(logits + token * logits_stride, expert, NUM_EXPERTS)
    rank = tl.full((BLOCK_EXPERTS,), TOP_K, tl.int32)  # which stays TOP_K unless the expert is chosen
    for next_rank in range(TOP_K):
        best = tl.argmax(tl.where(rank < TOP_K, -float("inf"), logit), 0, tie_break_left=True)
        rank = tl.where(expert == best, next_rank, rank)
    is_chosen = rank < TOP_K
    numerator = tl.exp(logit - tl.max(logit))
    denominator = tl.sum(tl.where(is_chosen, numerator, 0.0) if RENORMALIZE else numerator)
    tl.store(topk_ids + token * TOP_K + rank, expert, is_chosen)
    tl.store(topk_weights + token * TOP_K + rank, numerator / denominator, is_chosen)


@triton.jit(do_not_specialize=["num_routes"])
def _sort_routes_kernel(
    topk_ids: tensor, sorted_routes: tensor, expert_starts: tensor, num_routes: tensor, BLOCK: constexpr
) -> None:
    """Sort the routes by expert, stably. Grid: (experts + 1,).

    Each expert's program counts the routes that go before its own, and so needs no atomics.
    """
    expert = tl.program_id(0)
    num_placed = 0
    for first_route in range(0, num_routes, BLOCK):
        route = first_route + tl.arange(0, BLOCK)
        goes_before = tl.load(topk_ids + route, route < num_routes, expert) < expert
        num_placed += tl.sum(goes_before.to(tl.int32))
    tl.store(expert_starts + expert, num_placed)
    for first_route in range(0, num_routes, BLOCK):
        route = first_route + tl.arange(0, BLOCK)
        is_own = (tl.load(topk_ids + route, route < num_routes, -1) == expert).to(tl.int32)
        tl.store(sorted_routes + num_placed + tl.cumsum(is_own, 0) - 1, route, is_own == 1)
        num_placed += tl.sum(is_own)


def multiply(gpu: Gpu, x: Tensor, x_scales: Tensor | None, weights: Matrix, routes: Routes) -> Tensor:
    """Multiply each route's row of `x` by its expert's weight, giving [tokens * top_k, outputs].

    `x` is [tokens, inputs], or [tokens * top_k, inputs] with a row for each route. If it is FP8, `x_scales`
    is [blocks of inputs, its rows].
    """
    num_rows, inputs = x.shape
    num_experts = len(weights.data)
    num_routes = routes.experts.numel()
    sorted_routes, expert_starts = routes.grouping

    # A tile has room for twice an expert's even share, since a second tile would read its weight again.
    shape = MatmulShape.of(weights, inputs, x.dtype)
    tile = default_tile(gpu, shape, 2 * num_routes // num_experts)
    max_tiles = min(num_routes // tile.block_m + num_experts, num_routes)
    out = gpu.empty(num_routes, weights.outputs)
    gpu.launch(_moe_matmul_kernel, max_tiles, triton.cdiv(weights.outputs, tile.block_n))(
        x,
        x_scales,
        weights.data,
        weights.scales,
        sorted_routes,
        expert_starts,
        out,
        num_rows,
        ROUTES_PER_ROW=num_routes // num_rows,
        OUTPUTS=weights.outputs,
        INPUTS=inputs,
        INTEGER_FORMAT=row_format_of(weights),
        WEIGHT_EXPERT_STRIDE=weights.data.stride(0),
        SCALE_EXPERT_STRIDE=0 if weights.scales is None else weights.scales.stride(0),
        NUM_EXPERTS=num_experts,
        BLOCK_EXPERTS=triton.next_power_of_2(num_experts),
        BLOCK_K=shape.block_k,
        **scale_arguments(weights),
        **tile.launch_arguments,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _moe_matmul_kernel(
    x: tensor,
    x_scales: tensor,
    weights: tensor,
    weight_scales: tensor,
    sorted_routes: tensor,
    expert_starts: tensor,
    out: tensor,
    num_rows: tensor,
    scale_row_stride: tensor,
    scale_block_stride: tensor,
    ROUTES_PER_ROW: constexpr,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    OUTPUTS_PER_SCALE: constexpr,
    INTEGER_FORMAT: constexpr,
    WEIGHT_EXPERT_STRIDE: constexpr,
    SCALE_EXPERT_STRIDE: constexpr,
    NUM_EXPERTS: constexpr,
    BLOCK_EXPERTS: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_K: constexpr,
    NUM_STAGES: constexpr,
) -> None:
    """Multiply a tile of one expert's routes. Grid: (at least the tiles of routes, tiles of outputs).

    Each program works out which expert its tile belongs to, so that the launch need not know the routes.
    """
    all_experts = tl.arange(0, BLOCK_EXPERTS)
    ends = tl.load(expert_starts + all_experts + 1, all_experts < NUM_EXPERTS, 0)
    starts = tl.load(expert_starts + all_experts, all_experts < NUM_EXPERTS, 0)
    tile_counts = tl.cdiv(ends - starts, BLOCK_M)
    is_earlier_expert = tl.cumsum(tile_counts, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier_expert.to(tl.int64))
    tile = tl.program_id(0) - tl.sum(tl.where(is_earlier_expert, tile_counts, 0))
    if expert < NUM_EXPERTS:
        index = tl.load(expert_starts + expert) + tile * BLOCK_M + tl.arange(0, BLOCK_M)
        # Beyond the expert's last route comes one that is out of range, and so is masked from here on.
        is_own = index < tl.load(expert_starts + expert + 1)
        route = tl.load(sorted_routes + index, is_own, num_rows * ROUTES_PER_ROW)
        row = route // ROUTES_PER_ROW
        first_output = tl.program_id(1) * BLOCK_N
        existing_row = tl.minimum(row, num_rows - 1).to(tl.int64)
        row_scales = None if x_scales is None else x_scales + existing_row
        if weight_scales is not None:
            weight_scales += expert * SCALE_EXPERT_STRIDE
        total = multiply_tile(
            x,
            row_scales,
            existing_row,
            num_rows,
            weights + expert * WEIGHT_EXPERT_STRIDE,
            weight_scales,
            first_output,
            OUTPUTS,
            INPUTS,
            scale_row_stride,
            scale_block_stride,
            0,
            tl.cdiv(INPUTS, BLOCK_K),
            OUTPUTS_PER_SCALE,
            INTEGER_FORMAT,
            BLOCK_N,
            BLOCK_K,
            INPUTS % BLOCK_K == 0,
            NUM_STAGES,
        )
        output = first_output + tl.arange(0, BLOCK_N)
        offsets = route.to(tl.int64)[None, :] * OUTPUTS + output[:, None]
        tl.store(out + offsets, total, (output < OUTPUTS)[:, None] & (row < num_rows))


def combine(gpu: Gpu, expert_outputs: Tensor, topk_weights: Tensor) -> Tensor:
    """Add up each token's weighted routes, in order: [tokens * top_k, width] -> [tokens, width]."""
    num_tokens, top_k = topk_weights.shape
    width = expert_outputs.shape[1]
    out = gpu.empty(num_tokens, width)
    gpu.launch(_moe_sum_kernel, num_tokens, triton.cdiv(width, _BLOCK))(
        expert_outputs, topk_weights, out, width, TOP_K=top_k, BLOCK=_BLOCK
    )
    return out


@triton.jit
def _moe_sum_kernel(
    expert_outputs: tensor,
    topk_weights: tensor,
    out: tensor,
    width: tensor,
    TOP_K: constexpr,
    BLOCK: constexpr,
) -> None:
    """Grid: (tokens, blocks of columns)."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        route = token * TOP_K + rank
        values = tl.load(expert_outputs + route * width + column, column < width, 0.0)
        total += values * tl.load(topk_weights + route)
    tl.store(out + token * width + column, total, column < width)
