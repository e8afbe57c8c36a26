"""RoPE, the cache write, and paged attention over a ragged batch.

Keys and values are stored as [page, head, PAGE_SIZE, head size]. A context is cut into splits of a fixed
size, which are dealt in turn to a fixed number of lanes. Each lane is attended to by a program of its own,
and the lanes are then merged. So a key's position alone decides where it enters a sum, and one long
sequence still occupies the card.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import widen, write
from leadout.kernels.interface import Batch, KVPages

SPLIT, LANES = 256, 16
_SPLIT, _LANES, _PAGE_SIZE = tl.constexpr(SPLIT), tl.constexpr(LANES), tl.constexpr(PAGE_SIZE)


def rotate_and_cache(gpu: Gpu, qkv: Tensor, rotation: Tensor, slots: Tensor, pages: KVPages) -> Tensor:
    (tokens, all_heads, size), kv_heads = qkv.shape, pages.keys.shape[1]
    dtype = torch.float32 if pages.keys.dtype == torch.float32 else torch.float16
    queries = gpu.empty(tokens, heads := all_heads - 2 * kv_heads, size, dtype=dtype)
    rows = max(1024 // (pairs := triton.next_power_of_2(size // 2)), 1)
    gpu.launch(_rotate_and_cache, triton.cdiv(tokens * all_heads, rows))(
        qkv, rotation, slots, queries, *pages, tokens, heads, kv_heads, size, rows, pairs
    )
    return queries


@triton.jit(do_not_specialize=["tokens"])
def _rotate_and_cache(
    qkv: tensor,
    rotation: tensor,
    slots: tensor,
    queries: tensor,
    keys: tensor,
    values: tensor,
    tokens: tensor,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    SIZE: constexpr,
    ROWS: constexpr,
    PAIRS: constexpr,
) -> None:
    """A row is one head of one token: a query, a key or a value."""
    row, pair = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PAIRS)[None, :]
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    inside, is_value = (token < tokens) & (pair < SIZE // 2), head >= HEADS + KV_HEADS
    source, angle = qkv + row * SIZE + pair, rotation + token * SIZE + pair
    first, second = tl.load(source, inside, 0.0), tl.load(source + SIZE // 2, inside, 0.0)
    cos, sin = tl.load(angle, inside, 0.0), tl.load(angle + SIZE // 2, inside, 0.0)
    slot = tl.load(slots + token, token < tokens, -1)
    cached = inside & (head >= HEADS) & (slot >= 0)
    at = _cache_offset(slot // _PAGE_SIZE, (head - HEADS) % KV_HEADS, slot, KV_HEADS, SIZE) + pair
    for half in tl.static_range(2):
        turned = second * cos + first * sin if half else first * cos - second * sin
        shift = half * (SIZE // 2)
        write(queries + (token * HEADS + head) * SIZE + pair + shift, turned, inside & (head < HEADS))
        write(keys + at + shift, turned, cached & ~is_value)
        write(values + at + shift, second if half else first, cached & is_value)


@triton.jit
def _cache_offset(
    page: tensor, head: tensor, position: tensor, KV_HEADS: constexpr, SIZE: constexpr
) -> tensor:
    return ((page * KV_HEADS + head) * _PAGE_SIZE + position % _PAGE_SIZE) * SIZE


def attend(
    gpu: Gpu, queries: Tensor, batch: Batch, pages: KVPages, scale: float, dtype: torch.dtype
) -> Tensor:
    (tokens, heads, size), kv_heads = queries.shape, pages.keys.shape[1]
    (sequences, most_pages), group = batch.page_tables.shape, heads // kv_heads
    width = max(triton.next_power_of_2(size), 16)
    # Only the model decides these, so that every batch runs the same arithmetic.
    rows = 64 if queries.dtype == torch.float16 else 16
    keys = min(max(16384 // (width * queries.itemsize), 16), 64)
    parts, log_sums = (
        gpu.empty(tokens, heads, LANES, size, dtype=queries.dtype),
        gpu.empty(tokens, heads, LANES),
    )
    most_jobs = (tokens * group // rows + sequences) * min(triton.cdiv(most_pages * PAGE_SIZE, SPLIT), LANES)
    gpu.launch(_attend, min(most_jobs, max(2 * gpu.multiprocessors // kv_heads, 1)), kv_heads)(
        *(queries, *pages, batch.positions, batch.starts, batch.page_tables, parts, log_sums),
        *(sequences, batch.page_tables.stride(0), scale * math.log2(math.e), kv_heads, group, size, width),
        *(rows, keys, max(triton.next_power_of_2(sequences), 128)),
        num_stages=3,
    )
    out, rows = gpu.empty(tokens, heads * size, dtype=dtype), max(512 // width, 1)
    gpu.launch(_merge_lanes, triton.cdiv(tokens * heads, rows))(
        parts, log_sums, batch.positions, batch.starts, out, tokens, sequences, heads, size, width, rows
    )
    return out


@triton.jit(do_not_specialize=["sequences", "table_stride"])
def _attend(
    queries: tensor,
    keys: tensor,
    values: tensor,
    positions: tensor,
    starts: tensor,
    page_tables: tensor,
    parts: tensor,
    log_sums: tensor,
    sequences: tensor,
    table_stride: tensor,
    scale: tensor,
    KV_HEADS: constexpr,
    GROUP: constexpr,
    SIZE: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
    KEYS: constexpr,
    SEQUENCES: constexpr,
) -> None:
    """A row is one token's query for one head, and a job is a tile of one sequence's rows by one lane.

    Each program works the list of jobs out for itself, so that the launch need not know the batch.
    """
    kv_head, column, every = tl.program_id(1), tl.arange(0, WIDTH)[None, :], tl.arange(0, SEQUENCES)
    begins, ends, _, lane_counts = _describe(every, every < sequences, starts, positions)
    jobs = tl.cdiv((ends - begins) * GROUP, ROWS) * lane_counts
    job_ends = tl.cumsum(jobs, 0)
    for job in range(tl.program_id(0), tl.sum(jobs), tl.num_programs(0)):
        sequence, index = (
            tl.sum((job_ends <= job).to(tl.int32)),
            job - tl.sum(tl.where(job_ends <= job, jobs, 0)),
        )
        begin, end, context, lanes = _describe(sequence, sequence < sequences, starts, positions)
        first_row, lane = begin * GROUP + index // lanes * ROWS, index % lanes
        row = first_row + tl.arange(0, ROWS)
        real, position = row < end * GROUP, context - end + row // GROUP
        at = ((row // GROUP * KV_HEADS + kv_head) * GROUP + row % GROUP).to(tl.int64)
        query = tl.load(queries + at[:, None] * SIZE + column, real[:, None] & (column < SIZE), 0.0)

        visible = tl.minimum(context - end + (first_row + ROWS - 1) // GROUP + 1, context)
        rest = tl.minimum(tl.maximum(visible % (_LANES * _SPLIT) - lane * _SPLIT, 0), _SPLIT)
        peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
        mixed, page_table = tl.zeros((ROWS, WIDTH), tl.float32), page_tables + sequence * table_stride
        for done in range(0, visible // (_LANES * _SPLIT) * _SPLIT + rest, KEYS):
            key = done + (done // _SPLIT * (_LANES - 1) + lane) * _SPLIT + tl.arange(0, KEYS)
            page = tl.load(page_table + key // _PAGE_SIZE, key < visible, 0)
            cached = _cache_offset(page, kv_head, key, KV_HEADS, SIZE)[:, None] + column
            written = (key < visible)[:, None] & (column < SIZE)
            scores = tl.dot(query, widen(tl.load(keys + cached, written, 0.0)).T, input_precision="ieee")
            # A later token's key adds exactly nothing, so the rows beside this one cannot affect it.
            scores = tl.where(key[None, :] <= position[:, None], scores * scale, -float("inf"))
            raised = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - raised[:, None]), tl.exp2(peak - raised)
            peak, total = raised, total * fade + tl.sum(weights, 1)
            value = widen(tl.load(values + cached, written, 0.0))
            mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")

        at, reached = at * _LANES + lane, real & (position >= lane * _SPLIT)
        write(parts + at[:, None] * SIZE + column, mixed / total[:, None], reached[:, None] & (column < SIZE))
        tl.store(log_sums + at, peak + tl.log2(total), reached)


@triton.jit
def _describe(sequence: tensor, real: tensor, starts: tensor, positions: tensor) -> tuple[tensor, ...]:
    """Where its run begins and ends in the batch, its context's length, and the lanes that this reaches."""
    begin, end = tl.load(starts + sequence, real, 0), tl.load(starts + sequence + 1, real, 0)
    context = tl.load(positions + end - 1, end > begin, 0).to(tl.int32) + 1
    return begin.to(tl.int32), end.to(tl.int32), context, tl.minimum(tl.cdiv(context, _SPLIT), _LANES)


@triton.jit(do_not_specialize=["tokens", "sequences"])
def _merge_lanes(
    parts: tensor,
    log_sums: tensor,
    positions: tensor,
    starts: tensor,
    out: tensor,
    tokens: tensor,
    sequences: tensor,
    HEADS: constexpr,
    SIZE: constexpr,
    WIDTH: constexpr,
    ROWS: constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    token, lane, column = row // HEADS, tl.arange(0, _LANES)[None, :], tl.arange(0, WIDTH)[None, :]
    position = tl.load(positions + token, token < tokens, 0)
    at, reached = row * _LANES + lane, (token < tl.load(starts + sequences)) & (position >= lane * _SPLIT)
    log_sum = tl.load(log_sums + at, reached, -1e30)  # finite, so that padding comes out as 0
    weights = tl.exp2(log_sum - tl.max(log_sum, 1)[:, None])
    part = tl.load(parts + at[:, :, None] * SIZE + column, reached[:, :, None] & (column < SIZE), 0.0)
    merged = tl.sum(part.to(tl.float32) * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    write(out + row * SIZE + column, merged, (token < tokens) & (column < SIZE))
