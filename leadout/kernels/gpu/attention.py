"""Paged attention over a ragged batch: one launch for any mix of prefill and decoding, and one to merge.

Keys and values are cached as [pages, KV heads, PAGE_SIZE, head size].

It is split-KV attention, as in Flash-Decoding, but with splits that do not depend on the batch. A context
is cut into partitions of PARTITION_SIZE keys, and partition p belongs to split p % SPLITS. Each
split is attended to separately, and the splits are then merged. So a key's position alone decides where it
enters a sum, and one long sequence still occupies the GPU. A sliding-window layer starts at the partition
that its window begins in.

A row is one token's query for one head. A sequence's rows that share a KV head are numbered
token * QUERIES_PER_KV + head in the group, and BLOCK_M consecutive ones make a tile. Scores are scaled by
log2(e), so that the softmax can use exp2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.gpu.activation import tanh
from leadout.kernels.gpu.attention_merge import LOG2_E, NO_SCORE, SplitResults
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import saturating_cast, saturating_store, widen_float8
from leadout.kernels.interface import AttentionParams, Batch, KVPages

PARTITION_SIZE = 256
_MIN_KV_SPLITS = 16
_MAX_KV_SPLITS = 32  # each takes memory for every token of a pass
_PROGRAMS_PER_SEQUENCE = 128  # about one for each multiprocessor of an H100
_KEY_TILE_BYTES = 16384

_PARTITION = tl.constexpr(PARTITION_SIZE)
_PAGE_SIZE = tl.constexpr(PAGE_SIZE)


def attention_dtype(pages: KVPages) -> torch.dtype:
    """Return the dtype of attention's matmuls: float16, unless the KV cache is float32."""
    return torch.float32 if pages.keys.dtype == torch.float32 else torch.float16


def num_kv_splits(kv_heads: int) -> int:
    """Return how many ways a layer splits a context: enough for one sequence to occupy the GPU."""
    wanted = triton.next_power_of_2(triton.cdiv(_PROGRAMS_PER_SEQUENCE, kv_heads))
    return min(max(wanted, _MIN_KV_SPLITS), _MAX_KV_SPLITS)


def attend_to_splits(
    gpu: Gpu, queries: Tensor, batch: Batch, pages: KVPages, params: AttentionParams
) -> SplitResults:
    """Attend from `queries`, [tokens, heads, head size], to each KV split, for `merge_splits` to finish."""
    num_tokens, heads, head_size = queries.shape
    num_sequences, max_pages = batch.page_tables.shape
    kv_heads = pages.keys.shape[1]
    queries_per_kv = heads // kv_heads
    compute_dtype = attention_dtype(pages)
    block_d = max(triton.next_power_of_2(head_size), 16)
    block_m, block_n, num_stages = _choose_tile(gpu, block_d, compute_dtype)

    num_splits = num_kv_splits(kv_heads)
    max_splits = num_splits
    if params.window:
        keys_per_tile = params.window * (1 if params.causal else 2) + triton.cdiv(block_m, queries_per_kv)
        max_splits = min(triton.cdiv(keys_per_tile, PARTITION_SIZE) + 1, num_splits)
    num_rows = num_tokens * queries_per_kv  # of each KV head
    max_tiles = num_rows // block_m + num_sequences
    max_tasks = max_tiles * min(triton.cdiv(max_pages * PAGE_SIZE, PARTITION_SIZE), max_splits)
    programs_per_kv_head = min(max_tasks, max(2 * gpu.multiprocessors // kv_heads, 1))

    split_outputs = gpu.empty(kv_heads, num_splits, num_rows, head_size, dtype=compute_dtype)
    split_lses = gpu.empty(kv_heads, num_splits, num_rows)
    gpu.launch(_attention_kernel, programs_per_kv_head, kv_heads)(
        queries,
        pages.keys,
        pages.values,
        batch.positions,
        batch.starts,
        batch.page_tables,
        split_outputs,
        split_lses,
        num_tokens,
        num_sequences,
        batch.page_tables.stride(0),
        params.scale * LOG2_E.value,
        SOFTCAP=params.softcap * LOG2_E.value,
        WINDOW=params.window,
        CAUSAL=params.causal,
        SPLITS=num_splits,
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
    return SplitResults(split_outputs, split_lses)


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


@triton.jit(do_not_specialize=["num_tokens", "num_sequences", "page_table_stride"])
def _attention_kernel(
    queries: tensor,
    key_cache: tensor,
    value_cache: tensor,
    positions: tensor,
    starts: tensor,
    page_tables: tensor,
    split_outputs: tensor,
    split_lses: tensor,
    num_tokens: tensor,
    num_sequences: tensor,
    page_table_stride: tensor,
    scale: tensor,
    SOFTCAP: constexpr,
    WINDOW: constexpr,
    CAUSAL: constexpr,
    SPLITS: constexpr,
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

    # Addresses that the compiler hoisted out of this loop would not fit in the registers.
    for task in tl.range(tl.program_id(0), tl.sum(task_counts), tl.num_programs(0), disable_licm=True):
        is_earlier_sequence = tl.cumsum(task_counts, 0) <= task
        sequence = tl.sum(is_earlier_sequence.to(tl.int32))
        task_in_sequence = task - tl.sum(tl.where(is_earlier_sequence, task_counts, 0))
        start, end, seq_len, num_splits = _load_sequence(
            sequence, num_sequences, starts, positions, MAX_SPLITS
        )
        first_row = start * QUERIES_PER_KV + task_in_sequence // num_splits * BLOCK_M
        split_rank = task_in_sequence % num_splits  # counted from the first split that the tile sees

        row_in_tile = tl.arange(0, BLOCK_M)
        row = first_row + row_in_tile
        token = row // QUERIES_PER_KV
        row_mask = row_in_tile < end * QUERIES_PER_KV - first_row
        tile_mask = row_mask[:, None] & (column < HEAD_SIZE)
        # An index into [tokens, heads].
        head_index = (token * KV_HEADS + kv_head) * QUERIES_PER_KV + row % QUERIES_PER_KV
        query_pointers = queries + head_index[:, None] * HEAD_SIZE + column
        query = tl.load(query_pointers, tile_mask, 0.0)
        if query.dtype != split_outputs.dtype.element_ty:
            query = saturating_cast(query.to(tl.float32), split_outputs.dtype.element_ty)

        token_to_position = seq_len - end
        first_key, last_key = _visible_keys(token_to_position + token, seq_len, WINDOW, CAUSAL)
        first_position = token_to_position + first_row // QUERIES_PER_KV
        tile_first_key = _visible_keys(first_position, seq_len, WINDOW, CAUSAL)[0]
        last_position = token_to_position + (first_row + BLOCK_M - 1) // QUERIES_PER_KV
        tile_last_key = _visible_keys(last_position, seq_len, WINDOW, CAUSAL)[1]

        # The task's keys are this partition, and every SPLITS-th after it. They are indexed as if those
        # partitions lay end to end.
        partition = tile_first_key // _PARTITION + split_rank
        first_index = tl.maximum(tile_first_key - partition * _PARTITION, 0) // BLOCK_N * BLOCK_N
        span = tl.maximum(tile_last_key + 1 - partition * _PARTITION, 0)
        end_index = span // (SPLITS * _PARTITION) * _PARTITION
        end_index += tl.minimum(span % (SPLITS * _PARTITION), _PARTITION)

        if split_rank == 0:
            # The splits that this tile has no task for are empty.
            rank = tl.arange(0, SPLITS)[:, None]
            first_lses = (kv_head * SPLITS + (partition + rank) % SPLITS) * num_tokens * QUERIES_PER_KV
            tl.store(
                split_lses + first_lses + row[None, :], NO_SCORE, (rank >= num_splits) & row_mask[None, :]
            )

        row_max = tl.full((BLOCK_M,), NO_SCORE, tl.float32)
        row_sum = tl.zeros((BLOCK_M,), tl.float32)
        accumulator = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        page_table = page_tables + sequence * page_table_stride
        key_in_block = tl.arange(0, BLOCK_N)
        next_pages = _load_pages(page_table, _key_at(first_index, partition, SPLITS), tile_last_key, BLOCK_N)
        for index in range(first_index, end_index, BLOCK_N):
            # Page ids are loaded a block ahead, so that the pipeline's stages all go to keys and values.
            pages = next_pages
            next_key = _key_at(index + BLOCK_N, partition, SPLITS)
            next_pages = _load_pages(page_table, next_key, tile_last_key, BLOCK_N)
            block_start = _key_at(index, partition, SPLITS)
            key_mask = key_in_block <= tile_last_key - block_start
            if WINDOW:
                key_mask &= key_in_block >= tile_first_key - block_start
            cache_rows = _cache_rows(pages, kv_head, KV_HEADS, BLOCK_N)[:, None]
            cache_mask = key_mask[:, None] & (column < HEAD_SIZE)

            keys = widen_float8(tl.load(key_cache + cache_rows * HEAD_SIZE + column, cache_mask, 0.0))
            scores = tl.dot(query, keys.T, input_precision="ieee")
            scores = SOFTCAP * tanh(scores * (scale / SOFTCAP)) if SOFTCAP > 0 else scores * scale
            # A key that a row does not see adds exactly nothing, so the rows beside it cannot affect it.
            visible = key_in_block[None, :] <= (last_key - block_start)[:, None]
            if WINDOW:
                visible &= key_in_block[None, :] >= (first_key - block_start)[:, None]
            scores = tl.where(visible, scores, -float("inf"))

            # The online softmax.
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(weights, 1)
            values = widen_float8(tl.load(value_cache + cache_rows * HEAD_SIZE + column, cache_mask, 0.0))
            weights = weights.to(values.dtype)
            accumulator = tl.dot(weights, values, accumulator * rescale[:, None], input_precision="ieee")

        # A row with no keys in this split gets a log-sum-exp of -inf, and the merge then skips its output.
        split = partition % SPLITS
        first_result = (kv_head * SPLITS + split).to(tl.int64) * num_tokens * QUERIES_PER_KV + first_row
        output_pointers = (
            split_outputs + first_result * HEAD_SIZE + (row_in_tile[:, None] * HEAD_SIZE + column)
        )
        if first_index < end_index:
            saturating_store(output_pointers, accumulator * (1 / row_sum)[:, None], tile_mask)
        tl.store(split_lses + first_result + row_in_tile, row_max + tl.log2(row_sum), row_mask)


@triton.jit
def _key_at(index: tensor, partition: tensor, SPLITS: constexpr) -> tensor:
    """Return the position of a task's key number `index`, counting from the start of `partition`."""
    skipped_partitions = index // _PARTITION * (SPLITS - 1) + partition
    return index + skipped_partitions * _PARTITION


@triton.jit
def _load_pages(
    page_table: tensor, first_key: tensor, last_key: tensor, BLOCK_N: constexpr
) -> tuple[tensor, ...]:
    """Load the id of each page of a block of keys. Beyond `last_key`, they repeat that key's page."""
    pages = ()
    for i in tl.static_range(BLOCK_N // _PAGE_SIZE):
        key = tl.minimum(first_key + i * _PAGE_SIZE, last_key)
        pages += (tl.load(page_table + key // _PAGE_SIZE).to(tl.int32),)  # type: ignore[assignment]
    return pages


@triton.jit
def _cache_rows(pages: tensor, kv_head: tensor, KV_HEADS: constexpr, BLOCK_N: constexpr) -> tensor:
    """Return the row of the cache, seen as [rows, head size], of each key of a block: int64 [BLOCK_N]."""
    key = tl.arange(0, BLOCK_N)
    page_row = tl.zeros((BLOCK_N,), tl.int32)
    for i in tl.static_range(BLOCK_N // _PAGE_SIZE):
        page_row = tl.where(key >= i * _PAGE_SIZE, (pages[i] * KV_HEADS + kv_head) * _PAGE_SIZE, page_row)
    return (page_row + (key & (_PAGE_SIZE - 1))).to(tl.int64)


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
