"""Paged attention over a ragged batch.

Keys are cached as [pages, KV heads, head size, PAGE_SIZE], and values as [pages, KV heads, PAGE_SIZE, head
size rounded up to LANES]. A page of either is then a panel, and attention is the matmul's tile twice over.

A row is one token's query for one head. A sequence's rows that share a KV head are numbered
token * queries_per_kv + head in the group, and consecutive ones share a tile.
"""

import numpy as np
from numba import prange

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import Pointer, at
from leadout.kernels.cpu.tasks import claim_task
from leadout.kernels.cpu.tile import TILE_ROWS, make_tile
from leadout.kernels.cpu.vector import LANES, load, softmax_numerators, splat, store, tanh

Array = np.ndarray
ScalarParams = tuple[float, int, bool, float]  # scale, window, causal and softcap of `AttentionParams`

_key_tile = make_tile(PAGE_SIZE)
_value_tile = make_tile(LANES)
_NO_WINDOW = 1 << 40  # further than any two positions are apart


@kernel
def attend(
    queries: Array,
    positions: Array,
    starts: Array,
    page_tables: Array,
    key_cache: Array,
    value_cache: Array,
    sinks: Array,
    params: ScalarParams,
    threads: int,
) -> Array:
    """Run attention: [tokens, heads, head size] -> [tokens, heads * head size]. `sinks` may be empty."""
    num_tokens, heads, head_size = queries.shape
    tiles = _split_into_tiles(starts, positions, heads // key_cache.shape[1])
    out = np.empty_like(queries)
    out[starts[-1] :] = 0  # padding tokens
    counter = np.zeros(1, np.int64)
    for _ in prange(threads):
        _run_tasks(
            counter, tiles, queries, positions, page_tables, key_cache, value_cache, sinks, params, out
        )
    return out.reshape(num_tokens, heads * head_size)


@helper
def _run_tasks(
    counter: Array,
    tiles: Array,
    queries: Array,
    positions: Array,
    page_tables: Array,
    key_cache: Array,
    value_cache: Array,
    sinks: Array,
    params: ScalarParams,
    out: Array,
) -> None:
    """Run one thread's share of attention. A task is one tile of rows under one KV head."""
    _, heads, head_size = queries.shape
    scale, window, causal, softcap = params
    kv_heads = key_cache.shape[1]
    queries_per_kv = heads // kv_heads
    look_back = window - 1 if window else _NO_WINDOW
    look_ahead = 0 if causal else look_back

    rows = np.empty((TILE_ROWS, value_cache.shape[3]), np.float32)  # the tile's queries, then its outputs
    scores = np.empty((TILE_ROWS, (page_tables.shape[1] + 1) * PAGE_SIZE), np.float32)
    denominators = np.empty(TILE_ROWS, np.float32)

    task = claim_task(counter)
    while task < kv_heads * len(tiles):
        kv_head, tile = divmod(task, len(tiles))
        sequence = tiles[tile, 0]
        first_row = tiles[tile, 1]
        num_rows = tiles[tile, 2]
        last_position = tiles[tile, 3]
        first_head = kv_head * queries_per_kv

        # Keys are counted from the first page that the tile sees, so earlier ones cost nothing.
        first_token = first_row // queries_per_kv
        last_token = (first_row + num_rows - 1) // queries_per_kv
        first_page = max(0, positions[first_token] - look_back) // PAGE_SIZE
        page_table = at(page_tables, (sequence, first_page))
        origin = first_page * PAGE_SIZE
        num_keys = min(positions[last_token] + look_ahead, last_position) + 1 - origin

        for row in range(num_rows):
            token, head = divmod(first_row + row, queries_per_kv)
            _copy_scaled(at(rows, row), at(queries, (token, first_head + head)), head_size, 1.0)
        _multiply_by_keys(rows, num_rows, key_cache, kv_head, page_table, num_keys, scores)

        for row in range(num_rows):
            token, head = divmod(first_row + row, queries_per_kv)
            start = max(0, positions[token] - look_back) - origin
            end = min(positions[token] + look_ahead, last_position) + 1 - origin
            row_scores = at(scores, row)
            visible = at(row_scores, start)
            num_logits = end - start
            if softcap:
                _apply_softcap(visible, num_logits, softcap / scale)
            if len(sinks):
                visible[num_logits] = sinks[first_head + head] / scale
                num_logits += 1
            denominators[row] = softmax_numerators(visible, num_logits, scale, visible)
            # A weight of 0 adds exactly nothing, so keys that only other rows see cannot affect this one.
            for masked in range(start):
                row_scores[masked] = 0
            for masked in range(end, num_keys):
                row_scores[masked] = 0

        _multiply_by_values(scores, num_rows, value_cache, kv_head, page_table, num_keys, rows)
        for row in range(num_rows):
            token, head = divmod(first_row + row, queries_per_kv)
            _copy_scaled(at(out, (token, first_head + head)), at(rows, row), head_size, 1 / denominators[row])
        task = claim_task(counter)


@helper
def _split_into_tiles(starts: Array, positions: Array, queries_per_kv: int) -> Array:
    """Split each sequence's rows into tiles: (sequence, first row, rows, the sequence's last position)."""
    tiles = np.empty((starts[-1] * queries_per_kv, 4), np.int64)
    num_tiles = 0
    for sequence in range(len(starts) - 1):
        end_row = starts[sequence + 1] * queries_per_kv
        for first_row in range(starts[sequence] * queries_per_kv, end_row, TILE_ROWS):
            tiles[num_tiles, 0] = sequence
            tiles[num_tiles, 1] = first_row
            tiles[num_tiles, 2] = min(TILE_ROWS, end_row - first_row)
            tiles[num_tiles, 3] = positions[starts[sequence + 1] - 1]
            num_tiles += 1
    return tiles[:num_tiles]


@helper
def _apply_softcap(scores: Pointer, count: int, cap: float) -> None:
    """Replace each score s with cap * tanh(s / cap)."""
    for i in range(0, count, LANES):
        vector = load(at(scores, i), count - i, 0)
        store(at(scores, i), count - i, splat(cap) * tanh(vector / splat(cap)))


@helper
def _copy_scaled(destination: Pointer, source: Pointer, count: int, factor: float) -> None:
    for i in range(count):
        destination[i] = source[i] * np.float32(factor)


@helper
def _multiply_by_keys(
    queries: Array,
    num_rows: int,
    key_cache: Array,
    kv_head: int,
    page_table: Pointer,
    num_keys: int,
    scores: Array,
) -> None:
    """Compute Q @ K.T into `scores`, [rows, keys], a page at a time, prefetching two pages ahead."""
    head_size = key_cache.shape[2]
    last_page = (num_keys - 1) // PAGE_SIZE
    for page in range(last_page + 1):
        keys = at(key_cache, (page_table[page], kv_head))
        later_keys = at(key_cache, (page_table[min(page + 2, last_page)], kv_head))
        _key_tile(
            num_rows,
            head_size,
            (at(queries, 0), queries.shape[1], 1),
            (keys, PAGE_SIZE),
            None,
            (at(scores, (0, page * PAGE_SIZE)), scores.shape[1]),
            False,
            (later_keys, 2 * PAGE_SIZE, PAGE_SIZE),
        )


@helper
def _multiply_by_values(
    weights: Array,
    num_rows: int,
    value_cache: Array,
    kv_head: int,
    page_table: Pointer,
    num_keys: int,
    out: Array,
) -> None:
    """Compute `weights`, [rows, keys], @ V into `out`, a page at a time, prefetching two pages ahead."""
    width = value_cache.shape[3]
    last_page = (num_keys - 1) // PAGE_SIZE
    for page in range(last_page + 1):
        page_weights = at(weights, (0, page * PAGE_SIZE))
        keys_in_page = min(PAGE_SIZE, num_keys - page * PAGE_SIZE)
        for column in range(0, width, LANES):
            values = at(value_cache, (page_table[page], kv_head, 0, column))
            later_values = at(value_cache, (page_table[min(page + 2, last_page)], kv_head, 0, column))
            _value_tile(
                num_rows,
                keys_in_page,
                (page_weights, weights.shape[1], 1),
                (values, width),
                None,
                (at(out, (0, column)), width),
                page > 0,
                (later_values, 2 * width, width),
            )
