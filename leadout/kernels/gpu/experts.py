"""Mixtures of experts. A route is one token's visit to one expert.

Routes are sorted by expert once, so each product is one launch that reads only the experts in use. Its
results go back to the routes' own rows, and no route's arithmetic depends on its place in a tile.
"""

import triton
import triton.language as tl
from torch import Tensor, int32, int64
from triton.language import constexpr, tensor

from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.matmul import Tile, multiply_tile, scale_stride_of, to_match
from leadout.kernels.gpu.sampling import read_logits
from leadout.kernels.interface import Matrix, Routes

_BLOCK = 1024


def route(gpu: Gpu, logits: Tensor, chosen: int, renormalise: bool) -> Routes:
    """Its grouping is the routes in the order of their experts, and where each expert's begin."""
    tokens, count = logits.shape
    experts, weights = gpu.empty(tokens, chosen, dtype=int64), gpu.empty(tokens, chosen)
    order, starts = gpu.empty(tokens * chosen, dtype=int32), gpu.empty(count + 1, dtype=int32)
    gpu.launch(_choose, tokens)(
        *(logits, logits.stride(0), experts, weights, count, chosen, renormalise),
        triton.next_power_of_2(count),
        num_warps=1,
    )
    gpu.launch(_sort_routes, count + 1)(experts, order, starts, len(order), _BLOCK)
    return Routes(experts, weights, (order, starts))


# One binary however the logits lie in memory, since another could add them up in another order.
@triton.jit(do_not_specialize=["logits", "stride"])
def _choose(
    logits: tensor,
    stride: tensor,
    experts: tensor,
    weights: tensor,
    COUNT: constexpr,
    CHOSEN: constexpr,
    RENORMALISE: constexpr,
    EXPERTS: constexpr,
) -> None:
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, EXPERTS)
    logit, rank = read_logits(logits + token * stride, expert, COUNT), tl.full((EXPERTS,), CHOSEN, tl.int32)
    for each in range(CHOSEN):
        best = tl.argmax(tl.where(rank < CHOSEN, -float("inf"), logit), 0, tie_break_left=True)
        rank = tl.where(expert == best, each, rank)
    share = tl.exp(logit - tl.max(logit))
    total = tl.sum(tl.where(rank < CHOSEN, share, 0.0) if RENORMALISE else share)
    tl.store(experts + token * CHOSEN + rank, expert, rank < CHOSEN)
    tl.store(weights + token * CHOSEN + rank, share / total, rank < CHOSEN)


@triton.jit(do_not_specialize=["routes"])
def _sort_routes(experts: tensor, order: tensor, starts: tensor, routes: tensor, BLOCK: constexpr) -> None:
    """Each expert's program counts the routes that go before its own, and so needs no atomics."""
    expert, place = tl.program_id(0), 0
    for first in range(0, routes, BLOCK):
        route = first + tl.arange(0, BLOCK)
        place += tl.sum((tl.load(experts + route, route < routes, expert) < expert).to(tl.int32))
    tl.store(starts + expert, place)
    for first in range(0, routes, BLOCK):
        route = first + tl.arange(0, BLOCK)
        mine = (tl.load(experts + route, route < routes, -1) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(mine, 0) - 1, route, mine == 1)
        place += tl.sum(mine)


def multiply(gpu: Gpu, x: Tensor, weights: Matrix, routes: Routes) -> Tensor:
    (x, x_scales), count, total = to_match(gpu, x, weights), len(weights.data), routes.experts.numel()
    # Room for twice an even share, since a second tile reads its expert again.
    tile, out = Tile.of(gpu, 2 * total // count, x, weights), gpu.empty(total, weights.outputs)
    most_tiles = min(total // tile.tokens + count, total)
    strides = [0 if part is None else part.stride(0) for part in (weights.data, weights.scales)]
    gpu.launch(_multiply_experts, most_tiles, triton.cdiv(weights.outputs, tile.outputs))(
        *(x, x_scales, weights.data, weights.scales, *routes.grouping, out, len(x), total // len(x)),
        *(weights.outputs, x.shape[1], scale_stride_of(weights), *strides),
        *(count, triton.next_power_of_2(count), *tile),
        **tile.options,
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply_experts(
    x: tensor,
    x_scales: tensor,
    weights: tensor,
    scales: tensor,
    order: tensor,
    starts: tensor,
    out: tensor,
    rows: tensor,
    ROUTES_A_ROW: constexpr,
    outputs: constexpr,
    inputs: constexpr,
    scale_stride: constexpr,
    WEIGHTS_APART: constexpr,
    SCALES_APART: constexpr,
    COUNT: constexpr,
    EXPERTS: constexpr,
    ROUTES: constexpr,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
    STAGES: constexpr,
) -> None:
    """Each program works out whose tile it has, so that the launch need not know the routes."""
    every = tl.arange(0, EXPERTS)
    counts = tl.load(starts + every + 1, every < COUNT, 0) - tl.load(starts + every, every < COUNT, 0)
    tiles = tl.cdiv(counts, ROUTES)
    passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert, tile = tl.sum(passed.to(tl.int64)), tl.program_id(0) - tl.sum(tl.where(passed, tiles, 0))
    if expert < COUNT:
        place = tl.load(starts + expert) + tile * ROUTES + tl.arange(0, ROUTES)
        route = tl.load(order + place, place < tl.load(starts + expert + 1), rows * ROUTES_A_ROW)
        row, output = route // ROUTES_A_ROW, tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
        if scales is not None:
            scales += expert * SCALES_APART
        product = multiply_tile(
            x, x_scales, weights + expert * WEIGHTS_APART, scales, row, output, rows, outputs, inputs,
            scale_stride, 0, tl.cdiv(inputs, DEPTH), DEPTH, STAGES,
        )  # fmt: skip
        at = route.to(tl.int64)[None, :] * outputs + output[:, None]
        tl.store(out + at, product, (output < outputs)[:, None] & (row < rows))


def combine(gpu: Gpu, products: Tensor, weights: Tensor) -> Tensor:
    out = gpu.empty(len(weights), width := products.shape[1])
    gpu.launch(_combine, len(out), triton.cdiv(width, _BLOCK))(
        products, weights, out, width, weights.shape[1], _BLOCK
    )
    return out


@triton.jit
def _combine(
    products: tensor, weights: tensor, out: tensor, width: tensor, CHOSEN: constexpr, BLOCK: constexpr
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for each in tl.static_range(CHOSEN):
        route = token * CHOSEN + each
        total += tl.load(products + route * width + column, column < width, 0.0) * tl.load(weights + route)
    tl.store(out + token * width + column, total, column < width)
