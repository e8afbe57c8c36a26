"""RoPE, the cache write, and paged attention over a ragged batch.

Keys and values are stored as [page, head, PAGE_SIZE, head size]. A context is cut into splits of a fixed
size, which are dealt in turn to a fixed number of lanes. Each lane is attended to by a program of its own,
and the lanes are then merged. So a key's position alone decides where it enters a sum, and one long
sequence still occupies the card. A sliding layer starts at the split that its window begins in.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import narrow, widen, write
from leadout.kernels.gpu.rows import tanh
from leadout.kernels.interface import AttentionParams, Batch, KVPages

SPLIT, LANES = 256, 16
_SPLIT, _LANES, _PAGE_SIZE = tl.constexpr(SPLIT), tl.constexpr(LANES), tl.constexpr(PAGE_SIZE)
_LOG2_E = tl.constexpr(math.log2(math.e))
_UNSEEN = tl.constexpr(-1e30)  # below any score, yet finite, so that its differences are too


def rope_and_cache(gpu: Gpu, qkv: Tensor, rotation: Tensor, slots: Tensor, pages: KVPages | None) -> Tensor:
    (tokens, all_heads, size), kv_heads = qkv.shape, pages.keys.shape[1] if pages else 0
    dtype = _working_dtype(pages) if pages else torch.float32
    queries = gpu.empty(tokens, heads := all_heads - 2 * kv_heads, size, dtype=dtype)
    rows = max(1024 // (width := triton.next_power_of_2(size)), 1)
    gpu.launch(_rope_and_cache, triton.cdiv(tokens * all_heads, rows))(
        *(qkv, rotation, slots, queries, *(pages or (None, None)), tokens),
        *(heads, kv_heads, size, rotation.shape[1] // 2, rows, width),
    )
    return queries


def _working_dtype(pages: KVPages) -> torch.dtype:
    return torch.float32 if pages.keys.dtype == torch.float32 else torch.float16


@triton.jit(do_not_specialize=["tokens"])
def _rope_and_cache(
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
    PAIRS: constexpr,
    ROWS: constexpr,
    WIDTH: constexpr,
) -> None:
    """A row is one head of one token: a query, a key or a value."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    inside, is_value = (token < tokens) & (column < SIZE), head >= HEADS + KV_HEADS
    source = qkv + row.to(tl.int64) * SIZE
    turned = tl.load(source + column, inside, 0.0).to(tl.float32)
    if PAIRS:
        turns, angle = (
            inside & ~is_value & (column < 2 * PAIRS),
            rotation + token * 2 * PAIRS + column % PAIRS,
        )
        partner = tl.load(source + (column + PAIRS) % (2 * PAIRS), turns, 0.0).to(tl.float32)
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + PAIRS, turns, 0.0)
        turned = turned * cos + tl.where(column < PAIRS, -partner, partner) * sin
    write(queries + (token * HEADS + head) * SIZE + column, turned, inside & (head < HEADS))
    if KV_HEADS:
        slot = tl.load(slots + token, token < tokens, -1)
        cached = inside & (head >= HEADS) & (slot >= 0)
        at = _cache_offset(slot // _PAGE_SIZE, (head - HEADS) % KV_HEADS, slot, KV_HEADS, SIZE) + column
        write(keys + at, turned, cached & ~is_value)
        write(values + at, turned, cached & is_value)


@triton.jit
def _cache_offset(
    page: tensor, head: tensor, position: tensor, KV_HEADS: constexpr, SIZE: constexpr
) -> tensor:
    return ((page * KV_HEADS + head) * _PAGE_SIZE + position % _PAGE_SIZE) * SIZE


def attend(
    gpu: Gpu, queries: Tensor, batch: Batch, pages: KVPages, sight: AttentionParams, dtype: torch.dtype
) -> Tensor:
    (tokens, heads, size), kv_heads = queries.shape, pages.keys.shape[1]
    (sequences, most_pages), group = batch.page_tables.shape, heads // kv_heads
    width, working = max(triton.next_power_of_2(size), 16), _working_dtype(pages)
    # Only the model decides these, so that every batch runs the same arithmetic.
    rows = 16 if working == torch.float32 else 64 if width <= 256 else 32
    keys = min(max(16384 // (row_bytes := width * working.itemsize), 16), 64)
    stages = min(max((gpu.shared_bytes // row_bytes - rows) // (2 * keys), 1), 3)
    reach = sight.window * (1 if sight.causal else 2) + triton.cdiv(rows, group)  # of one tile, in keys
    lanes = min(triton.cdiv(reach, SPLIT) + 1, LANES) if sight.window else LANES

    parts, log_sums = gpu.empty(tokens, heads, LANES, size, dtype=working), gpu.empty(tokens, heads, LANES)
    most_jobs = (tokens * group // rows + sequences) * min(triton.cdiv(most_pages * PAGE_SIZE, SPLIT), lanes)
    gpu.launch(_attend, min(most_jobs, max(2 * gpu.multiprocessors // kv_heads, 1)), kv_heads)(
        *(queries, *pages, batch.positions, batch.starts, batch.page_tables, parts, log_sums),
        *(sequences, batch.page_tables.stride(0), sight.scale * _LOG2_E.value, sight.softcap * _LOG2_E.value),
        *(sight.window, sight.causal, lanes, kv_heads, group, size, width, rows, keys),
        max(triton.next_power_of_2(sequences), 128),
        num_warps=4 if width <= 256 else 8,
        num_stages=stages,
    )
    out, rows = gpu.empty(tokens, heads * size, dtype=dtype), max(512 // width, 1)
    gpu.launch(_merge_lanes, triton.cdiv(tokens * heads, rows))(
        parts, log_sums, sight.sinks, batch.starts, out, tokens, sequences, heads, size, width, rows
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
    SOFTCAP: constexpr,
    WINDOW: constexpr,
    CAUSAL: constexpr,
    MOST_LANES: constexpr,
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
    begins, ends, _, lane_counts = _describe(every, every < sequences, starts, positions, MOST_LANES)
    jobs = tl.cdiv((ends - begins) * GROUP, ROWS) * lane_counts
    job_ends = tl.cumsum(jobs, 0)
    for job in range(tl.program_id(0), tl.sum(jobs), tl.num_programs(0)):
        sequence, index = (
            tl.sum((job_ends <= job).to(tl.int32)),
            job - tl.sum(tl.where(job_ends <= job, jobs, 0)),
        )
        begin, end, context, lanes = _describe(sequence, sequence < sequences, starts, positions, MOST_LANES)
        first_row, turn = begin * GROUP + index // lanes * ROWS, index % lanes
        row = first_row + tl.arange(0, ROWS)
        real, at = row < end * GROUP, ((row // GROUP * KV_HEADS + kv_head) * GROUP + row % GROUP).to(tl.int64)
        query = tl.load(queries + at[:, None] * SIZE + column, real[:, None] & (column < SIZE), 0.0)
        if query.dtype != parts.dtype.element_ty:
            query = narrow(query.to(tl.float32), parts.dtype.element_ty)

        first, last = _seen(context - end + row // GROUP, context, WINDOW, CAUSAL)
        earliest = _seen(context - end + first_row // GROUP, context, WINDOW, CAUSAL)[0]
        latest = _seen(context - end + (first_row + ROWS - 1) // GROUP, context, WINDOW, CAUSAL)[1]
        split = earliest // _SPLIT + turn  # the first of this job's, which come round every _LANES
        skipped, ahead = tl.maximum(earliest - split * _SPLIT, 0), tl.maximum(latest + 1 - split * _SPLIT, 0)
        count = ahead // (_LANES * _SPLIT) * _SPLIT + tl.minimum(ahead % (_LANES * _SPLIT), _SPLIT)
        peak, total = tl.full((ROWS,), _UNSEEN, tl.float32), tl.zeros((ROWS,), tl.float32)
        mixed, page_table = tl.zeros((ROWS, WIDTH), tl.float32), page_tables + sequence * table_stride
        for done in range(skipped // KEYS * KEYS, count, KEYS):
            key = done + (done // _SPLIT * (_LANES - 1) + split) * _SPLIT + tl.arange(0, KEYS)
            needed = (key >= earliest) & (key <= latest)
            page = tl.load(page_table + key // _PAGE_SIZE, needed, 0)
            cached = _cache_offset(page, kv_head, key, KV_HEADS, SIZE)[:, None] + column
            written = needed[:, None] & (column < SIZE)
            scores = tl.dot(query, widen(tl.load(keys + cached, written, 0.0)).T, input_precision="ieee")
            scores = SOFTCAP * tanh(scores * (scale / SOFTCAP)) if SOFTCAP > 0 else scores * scale
            # A key that a row does not see adds exactly nothing, so the rows beside it cannot affect it.
            seen = key[None, :] <= last[:, None]
            if WINDOW:
                seen &= key[None, :] >= first[:, None]
            scores = tl.where(seen, scores, -float("inf"))
            raised = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - raised[:, None]), tl.exp2(peak - raised)
            peak, total = raised, total * fade + tl.sum(weights, 1)
            value = widen(tl.load(values + cached, written, 0.0))
            mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")

        if turn == 0:  # a lane that a row does not reach may have no job to say so
            lane = tl.arange(0, _LANES)[None, :]
            missed = real[:, None] & ~_reaches(first[:, None], last[:, None], lane)
            tl.store(log_sums + at[:, None] * _LANES + lane, _UNSEEN, missed)
        at, reached = at * _LANES + split % _LANES, real & _reaches(first, last, split % _LANES)
        write(parts + at[:, None] * SIZE + column, mixed / total[:, None], reached[:, None] & (column < SIZE))
        tl.store(log_sums + at, peak + tl.log2(total), reached)


@triton.jit
def _describe(
    sequence: tensor, real: tensor, starts: tensor, positions: tensor, MOST_LANES: constexpr
) -> tuple[tensor, ...]:
    """Where its run begins and ends in the batch, its context's length, and the lanes that a tile needs."""
    begin, end = tl.load(starts + sequence, real, 0), tl.load(starts + sequence + 1, real, 0)
    context = tl.load(positions + end - 1, end > begin, 0).to(tl.int32) + 1
    return begin.to(tl.int32), end.to(tl.int32), context, tl.minimum(tl.cdiv(context, _SPLIT), MOST_LANES)


@triton.jit
def _seen(position: tensor, context: tensor, WINDOW: constexpr, CAUSAL: constexpr) -> tuple[tensor, tensor]:
    """The first and the last key that a query sees."""
    reach = WINDOW - 1 if WINDOW else context
    return tl.maximum(position - reach, 0), tl.minimum(position if CAUSAL else position + reach, context - 1)


@triton.jit
def _reaches(first: tensor, last: tensor, lane: tensor) -> tensor:
    """Whether any of the keys from `first` to `last` is dealt to `lane`."""
    return (lane + _LANES - first // _SPLIT % _LANES) % _LANES <= last // _SPLIT - first // _SPLIT


@triton.jit(do_not_specialize=["tokens", "sequences"])
def _merge_lanes(
    parts: tensor,
    log_sums: tensor,
    sinks: tensor,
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
    at = row * _LANES + lane
    log_sum = tl.load(log_sums + at, token < tl.load(starts + sequences), _UNSEEN)  # padding comes out as 0
    peak = tl.max(log_sum, 1)[:, None]
    weights, reached = tl.exp2(log_sum - peak), (log_sum > _UNSEEN)[:, :, None]
    total = tl.sum(weights, 1)[:, None]
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + row % HEADS) * _LOG2_E - peak)
    part = tl.load(parts + at[:, :, None] * SIZE + column, reached & (column < SIZE), 0.0)
    merged = tl.sum(part.to(tl.float32) * weights[:, :, None], 1) / total
    write(out + row * SIZE + column, merged, (token < tokens) & (column < SIZE))
