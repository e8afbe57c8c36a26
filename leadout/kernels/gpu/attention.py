"""Paged attention over a ragged batch: one launch for any mix of prefill and decoding, and one to merge.

Keys and values are cached as [pages, KV heads, PAGE_SIZE, head size].

It is split-KV attention, as in Flash-Decoding, but with splits that do not depend on the batch. A context
is cut into partitions of PARTITION_SIZE keys, and partition p belongs to split p % NUM_KV_SPLITS. Each
split is attended to separately, and the splits are then merged. So a key's position alone decides where it
enters a sum, and one long sequence still occupies the GPU. A sliding-window layer starts at the partition
that its window begins in.

A row is one token's query for one head. A sequence's rows that share a KV head are numbered
token * QUERIES_PER_KV + head in the group, and BLOCK_M consecutive ones make a tile. Scores are scaled by
log2(e), so that the softmax can use exp2.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.gpu.activation import tanh
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import saturating_cast, saturating_store, widen_float8
from leadout.kernels.interface import AttentionParams, Batch, KVPages

PARTITION_SIZE = 256
NUM_KV_SPLITS = 16
_KEY_TILE_BYTES = 16384
_MERGE_ELEMENTS_PER_PROGRAM = 512

_PARTITION = tl.constexpr(PARTITION_SIZE)
_SPLITS = tl.constexpr(NUM_KV_SPLITS)
_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_SCORE = tl.constexpr(-1e30)  # below any score, yet finite, so that its differences are too


def attention_dtype(pages: KVPages) -> torch.dtype:
    """Return the dtype of attention's matmuls: float16, unless the KV cache is float32."""
    return torch.float32 if pages.keys.dtype == torch.float32 else torch.float16


def attend(
    gpu: Gpu, queries: Tensor, batch: Batch, pages: KVPages, params: AttentionParams, dtype: torch.dtype
) -> Tensor:
    """Run attention: [tokens, heads, head size] -> [tokens, heads * head size] in `dtype`."""
    num_tokens, heads, head_size = queries.shape
    num_sequences, max_pages = batch.page_tables.shape
    kv_heads = pages.keys.shape[1]
    queries_per_kv = heads // kv_heads
    compute_dtype = attention_dtype(pages)
    block_d = max(triton.next_power_of_2(head_size), 16)
    block_m, block_n, num_stages = _choose_tile(gpu, block_d, compute_dtype)

    max_splits = NUM_KV_SPLITS
    if params.window:
        keys_per_tile = params.window * (1 if params.causal else 2) + triton.cdiv(block_m, queries_per_kv)
        max_splits = min(triton.cdiv(keys_per_tile, PARTITION_SIZE) + 1, NUM_KV_SPLITS)
    max_tiles = num_tokens * queries_per_kv // block_m + num_sequences
    max_tasks = max_tiles * min(triton.cdiv(max_pages * PAGE_SIZE, PARTITION_SIZE), max_splits)
    programs_per_kv_head = min(max_tasks, max(2 * gpu.multiprocessors // kv_heads, 1))

    split_outputs = gpu.empty(num_tokens, heads, NUM_KV_SPLITS, head_size, dtype=compute_dtype)
    split_lses = gpu.empty(num_tokens, heads, NUM_KV_SPLITS)  # each split's log-sum-exp, in base 2
    gpu.launch(_attention_kernel, programs_per_kv_head, kv_heads)(
        queries,
        pages.keys,
        pages.values,
        batch.positions,
        batch.starts,
        batch.page_tables,
        split_outputs,
        split_lses,
        num_sequences,
        batch.page_tables.stride(0),
        params.scale * _LOG2_E.value,
        SOFTCAP=params.softcap * _LOG2_E.value,
        WINDOW=params.window,
        CAUSAL=params.causal,
        MAX_SPLITS=max_splits,
        KV_HEADS=kv_heads,
        QUERIES_PER_KV=queries_per_kv,
        HEAD_SIZE=head_size,
        BLOCK_D=block_d,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_SEQUENCES=max(triton.next_power_of_2(num_sequences), 128),
        num_warps=4 if block_d <= 256 else 8,
        num_stages=num_stages,
    )

    out = gpu.empty(num_tokens, heads * head_size, dtype=dtype)
    merge_rows = max(_MERGE_ELEMENTS_PER_PROGRAM // block_d, 1)
    gpu.launch(_merge_splits_kernel, triton.cdiv(num_tokens * heads, merge_rows))(
        split_outputs,
        split_lses,
        params.sinks,
        batch.starts,
        out,
        num_tokens,
        num_sequences,
        HEADS=heads,
        HEAD_SIZE=head_size,
        BLOCK_D=block_d,
        BLOCK_ROWS=merge_rows,
    )
    return out


def _choose_tile(gpu: Gpu, block_d: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """Return a tile's query rows, its keys, and the pipeline stages that fit in shared memory.

    The batch has no say in them, so that every batch runs the same arithmetic.
    """
    if dtype == torch.float32:
        block_m = 16
    elif block_d <= 256:
        block_m = 64
    else:
        block_m = 32
    row_bytes = block_d * dtype.itemsize
    block_n = min(max(_KEY_TILE_BYTES // row_bytes, 16), 64)
    num_stages = min(max((gpu.shared_bytes // row_bytes - block_m) // (2 * block_n), 1), 3)
    return block_m, block_n, num_stages


@triton.jit(do_not_specialize=["num_sequences", "page_table_stride"])
def _attention_kernel(
    queries: tensor,
    key_cache: tensor,
    value_cache: tensor,
    positions: tensor,
    starts: tensor,
    page_tables: tensor,
    split_outputs: tensor,
    split_lses: tensor,
    num_sequences: tensor,
    page_table_stride: tensor,
    scale: tensor,
    SOFTCAP: constexpr,
    WINDOW: constexpr,
    CAUSAL: constexpr,
    MAX_SPLITS: constexpr,
    KV_HEADS: constexpr,
    QUERIES_PER_KV: constexpr,
    HEAD_SIZE: constexpr,
    BLOCK_D: constexpr,
    BLOCK_M: constexpr,
    BLOCK_N: constexpr,
    BLOCK_SEQUENCES: constexpr,
) -> None:
    """Attend to each KV split separately. Grid: (persistent programs, KV heads).

    A task is one tile of a sequence's rows against one split. Each program works out the list of tasks for
    itself, so that the launch need not know the batch.
    """
    kv_head = tl.program_id(1)
    column = tl.arange(0, BLOCK_D)[None, :]
    all_starts, all_ends, _, all_num_splits = _load_sequence(
        tl.arange(0, BLOCK_SEQUENCES), num_sequences, starts, positions, MAX_SPLITS
    )
    task_counts = tl.cdiv((all_ends - all_starts) * QUERIES_PER_KV, BLOCK_M) * all_num_splits
    task_ends = tl.cumsum(task_counts, 0)

    for task in range(tl.program_id(0), tl.sum(task_counts), tl.num_programs(0)):
        is_earlier_sequence = task_ends <= task
        sequence = tl.sum(is_earlier_sequence.to(tl.int32))
        task_in_sequence = task - tl.sum(tl.where(is_earlier_sequence, task_counts, 0))
        start, end, seq_len, num_splits = _load_sequence(
            sequence, num_sequences, starts, positions, MAX_SPLITS
        )
        first_row = start * QUERIES_PER_KV + task_in_sequence // num_splits * BLOCK_M
        split_rank = task_in_sequence % num_splits  # counted from the first split that the tile sees

        row = first_row + tl.arange(0, BLOCK_M)
        token = row // QUERIES_PER_KV
        row_mask = row < end * QUERIES_PER_KV
        # An index into [tokens, heads].
        head_index = ((token * KV_HEADS + kv_head) * QUERIES_PER_KV + row % QUERIES_PER_KV).to(tl.int64)
        query_pointers = queries + head_index[:, None] * HEAD_SIZE + column
        query = tl.load(query_pointers, row_mask[:, None] & (column < HEAD_SIZE), 0.0)
        if query.dtype != split_outputs.dtype.element_ty:
            query = saturating_cast(query.to(tl.float32), split_outputs.dtype.element_ty)

        token_to_position = seq_len - end
        first_key, last_key = _visible_keys(token_to_position + token, seq_len, WINDOW, CAUSAL)
        first_position = token_to_position + first_row // QUERIES_PER_KV
        tile_first_key = _visible_keys(first_position, seq_len, WINDOW, CAUSAL)[0]
        last_position = token_to_position + (first_row + BLOCK_M - 1) // QUERIES_PER_KV
        tile_last_key = _visible_keys(last_position, seq_len, WINDOW, CAUSAL)[1]

        # The task's keys are this partition, and every _SPLITS-th after it. They are indexed as if those
        # partitions lay end to end.
        partition = tile_first_key // _PARTITION + split_rank
        first_index = tl.maximum(tile_first_key - partition * _PARTITION, 0)
        span = tl.maximum(tile_last_key + 1 - partition * _PARTITION, 0)
        end_index = span // (_SPLITS * _PARTITION) * _PARTITION
        end_index += tl.minimum(span % (_SPLITS * _PARTITION), _PARTITION)

        row_max = tl.full((BLOCK_M,), _NO_SCORE, tl.float32)
        row_sum = tl.zeros((BLOCK_M,), tl.float32)
        accumulator = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        page_table = page_tables + sequence * page_table_stride
        for index in range(first_index // BLOCK_N * BLOCK_N, end_index, BLOCK_N):
            skipped_partitions = index // _PARTITION * (_SPLITS - 1) + partition
            key = index + skipped_partitions * _PARTITION + tl.arange(0, BLOCK_N)
            key_mask = (key >= tile_first_key) & (key <= tile_last_key)
            page = tl.load(page_table + key // _PAGE_SIZE, key_mask, 0)
            offsets = cache_offset(page, kv_head, key, KV_HEADS, HEAD_SIZE)[:, None] + column
            cache_mask = key_mask[:, None] & (column < HEAD_SIZE)

            keys = widen_float8(tl.load(key_cache + offsets, cache_mask, 0.0))
            scores = tl.dot(query, keys.T, input_precision="ieee")
            scores = SOFTCAP * tanh(scores * (scale / SOFTCAP)) if SOFTCAP > 0 else scores * scale
            # A key that a row does not see adds exactly nothing, so the rows beside it cannot affect it.
            visible = key[None, :] <= last_key[:, None]
            if WINDOW:
                visible &= key[None, :] >= first_key[:, None]
            scores = tl.where(visible, scores, -float("inf"))

            # The online softmax.
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(weights, 1)
            values = widen_float8(tl.load(value_cache + offsets, cache_mask, 0.0))
            weights = weights.to(values.dtype)
            accumulator = tl.dot(weights, values, accumulator * rescale[:, None], input_precision="ieee")

        if split_rank == 0:
            # A split that a row has no keys in may have no task, so the first task marks it as empty.
            any_split = tl.arange(0, _SPLITS)[None, :]
            is_empty = row_mask[:, None] & ~_has_keys_in(any_split, first_key[:, None], last_key[:, None])
            tl.store(split_lses + head_index[:, None] * _SPLITS + any_split, _NO_SCORE, is_empty)
        split = partition % _SPLITS
        split_index = head_index * _SPLITS + split
        has_keys = row_mask & _has_keys_in(split, first_key, last_key)
        output_pointers = split_outputs + split_index[:, None] * HEAD_SIZE + column
        output = accumulator / row_sum[:, None]
        saturating_store(output_pointers, output, has_keys[:, None] & (column < HEAD_SIZE))
        tl.store(split_lses + split_index, row_max + tl.log2(row_sum), has_keys)


@triton.jit
def cache_offset(
    page: tensor, kv_head: tensor, position: tensor, KV_HEADS: constexpr, HEAD_SIZE: constexpr
) -> tensor:
    """Return where a token's key or value begins in the cache. `position` may also be its slot."""
    return ((page * KV_HEADS + kv_head) * _PAGE_SIZE + position % _PAGE_SIZE) * HEAD_SIZE


@triton.jit
def _load_sequence(
    sequence: tensor, num_sequences: tensor, starts: tensor, positions: tensor, MAX_SPLITS: constexpr
) -> tuple[tensor, ...]:
    """Return a sequence's start and end in the batch, its whole length, and the splits that a tile needs."""
    exists = sequence < num_sequences
    start = tl.load(starts + sequence, exists, 0)
    end = tl.load(starts + sequence + 1, exists, 0)
    seq_len = tl.load(positions + end - 1, end > start, 0).to(tl.int32) + 1
    num_splits = tl.minimum(tl.cdiv(seq_len, _PARTITION), MAX_SPLITS)
    return start.to(tl.int32), end.to(tl.int32), seq_len, num_splits


@triton.jit
def _visible_keys(
    position: tensor, seq_len: tensor, WINDOW: constexpr, CAUSAL: constexpr
) -> tuple[tensor, tensor]:
    """Return the positions of the first and the last key that a query at `position` sees."""
    distance = WINDOW - 1 if WINDOW else seq_len
    first_key = tl.maximum(position - distance, 0)
    last_key = tl.minimum(position if CAUSAL else position + distance, seq_len - 1)
    return first_key, last_key


@triton.jit
def _has_keys_in(split: tensor, first_key: tensor, last_key: tensor) -> tensor:
    """Return whether any of the keys from `first_key` to `last_key` belongs to `split`."""
    first_partition = first_key // _PARTITION
    partitions_until_split = (split + _SPLITS - first_partition % _SPLITS) % _SPLITS
    return partitions_until_split <= last_key // _PARTITION - first_partition


@triton.jit(do_not_specialize=["num_tokens", "num_sequences"])
def _merge_splits_kernel(
    split_outputs: tensor,
    split_lses: tensor,
    sinks: tensor,
    starts: tensor,
    out: tensor,
    num_tokens: tensor,
    num_sequences: tensor,
    HEADS: constexpr,
    HEAD_SIZE: constexpr,
    BLOCK_D: constexpr,
    BLOCK_ROWS: constexpr,
) -> None:
    """Average the splits' outputs, weighted by their log-sum-exps. Grid: (tiles of [tokens, heads],)."""
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    token = row // HEADS
    split = tl.arange(0, _SPLITS)[None, :]
    column = tl.arange(0, BLOCK_D)[None, :]
    split_index = row * _SPLITS + split
    is_real_token = token < tl.load(starts + num_sequences)  # a padding token comes out as 0
    lse = tl.load(split_lses + split_index, is_real_token, _NO_SCORE)

    max_lse = tl.max(lse, 1)[:, None]
    weights = tl.exp2(lse - max_lse)
    has_keys = (lse > _NO_SCORE)[:, :, None]
    denominator = tl.sum(weights, 1)[:, None]
    if sinks is not None:
        denominator += tl.exp2(tl.load(sinks + row % HEADS) * _LOG2_E - max_lse)
    pointers = split_outputs + split_index[:, :, None] * HEAD_SIZE + column
    outputs = tl.load(pointers, has_keys & (column < HEAD_SIZE), 0.0)
    merged = tl.sum(outputs.to(tl.float32) * weights[:, :, None], 1) / denominator
    saturating_store(out + row * HEAD_SIZE + column, merged, (token < num_tokens) & (column < HEAD_SIZE))
