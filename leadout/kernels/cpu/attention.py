"""RoPE, the cache write, and paged attention over a ragged batch.

Keys are stored as [page, head, head size, PAGE_SIZE] and values as [page, head, PAGE_SIZE, head size
rounded up to LANES]. Both are then panels, and attention is the matrix product's tile twice over.
"""

from typing import Any

import numpy as np
from numba import prange

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import at, claim, write
from leadout.kernels.cpu.tile import TILE_ROWS, tile_of
from leadout.kernels.cpu.vector import LANES, exponentiate, load, splat, store, tanh

Array = np.ndarray
_score_tile, _value_tile = tile_of(PAGE_SIZE), tile_of(LANES)
_ANY_DISTANCE = 1 << 40


@kernel
def rope_and_cache(qkv: Array, rotation: Array, slots: Array, keys: Array, values: Array) -> Array:
    tokens, all_heads, head_size = qkv.shape
    kv_heads = keys.shape[1]
    heads = all_heads - 2 * kv_heads
    queries = np.empty((tokens, heads, head_size), np.float32)
    for token in prange(tokens):
        angles, half = at(rotation, token), rotation.shape[1] // 2
        for head in range(heads):
            _rotate(at(qkv, (token, head)), head_size, angles, half, at(queries, (token, head)), 1)
        for head in range(kv_heads if kv_heads and slots[token] >= 0 else 0):  # padding has no slot
            page, offset = divmod(slots[token], PAGE_SIZE)
            key, value = at(qkv, (token, heads + head)), at(qkv, (token, heads + kv_heads + head))
            _rotate(key, head_size, angles, half, at(keys, (page, head, 0, offset)), PAGE_SIZE)
            for i in range(head_size):
                write(at(values, (page, head, offset, i)), value[i])
    return queries


@helper
def _rotate(x: Any, size: int, angles: Any, half: int, out: Any, stride: int) -> None:
    for i in range(half):
        cos, sin = angles[i], angles[half + i]
        write(at(out, i * stride), x[i] * cos - x[half + i] * sin)
        write(at(out, (half + i) * stride), x[half + i] * cos + x[i] * sin)
    for i in range(2 * half, size):
        write(at(out, i * stride), x[i])


@kernel
def attend(
    queries: Array,
    positions: Array,
    starts: Array,
    page_tables: Array,
    keys: Array,
    values: Array,
    sinks: Array,
    sight: tuple[float, int, bool, float],
    threads: int,
) -> Array:
    """A row is one token's query for one head. Rows of a sequence that share a KV head share a tile."""
    tokens, heads, head_size = queries.shape
    tiles = _cut_into_tiles(starts, positions, heads // keys.shape[1])
    out, jobs = np.empty_like(queries), np.zeros(1, np.int64)
    out[starts[-1] :] = 0
    for _ in prange(threads):
        _take_jobs(jobs, tiles, queries, positions, page_tables, keys, values, sinks, sight, out)
    return out.reshape(tokens, heads * head_size)


@helper
def _take_jobs(
    jobs: Array,
    tiles: Array,
    queries: Array,
    positions: Array,
    page_tables: Array,
    keys: Array,
    values: Array,
    sinks: Array,
    sight: tuple[float, int, bool, float],
    out: Array,
) -> None:
    """A job is one tile under one KV head."""
    _, heads, head_size = queries.shape
    scale, window, causal, softcap = sight
    group, reach = heads // keys.shape[1], window - 1 if window else _ANY_DISTANCE
    rows = np.empty((TILE_ROWS, values.shape[3]), np.float32)
    scores = np.empty((TILE_ROWS, (page_tables.shape[1] + 1) * PAGE_SIZE), np.float32)
    sums = np.empty(TILE_ROWS, np.float32)
    job = claim(jobs)
    while job < keys.shape[1] * len(tiles):
        kv_head, tile = divmod(job, len(tiles))
        sequence, first, count = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
        last, ahead = tiles[tile, 3], 0 if causal else reach
        # Keys are counted from the first page that the tile sees, so earlier ones cost nothing.
        first_page = max(0, positions[first // group] - reach) // PAGE_SIZE
        page_table, origin = at(page_tables, (sequence, first_page)), first_page * PAGE_SIZE
        longest = min(positions[(first + count - 1) // group] + ahead, last) + 1 - origin
        for row in range(count):
            token, member = divmod(first + row, group)
            _scale_into(at(rows, row), at(queries, (token, kv_head * group + member)), head_size, 1.0)
        _score(rows, count, keys, kv_head, page_table, longest, scores)
        for row in range(count):
            position, weights = positions[(first + row) // group], at(scores, row)
            start, end = max(0, position - reach) - origin, min(position + ahead, last) + 1 - origin
            seen, terms = at(weights, start), end - start
            if softcap:
                _cap(seen, terms, softcap / scale)
            if len(sinks):
                seen[terms] = sinks[kv_head * group + (first + row) % group] / scale
                terms += 1
            sums[row] = exponentiate(seen, terms, scale, seen)
            # A weight of 0 adds exactly nothing, so the other rows' keys cannot affect this one.
            for unseen in range(start):
                weights[unseen] = 0
            for unseen in range(end, longest):
                weights[unseen] = 0
        _mix_values(scores, count, values, kv_head, page_table, longest, rows)
        for row in range(count):
            token, member = divmod(first + row, group)
            _scale_into(at(out, (token, kv_head * group + member)), at(rows, row), head_size, 1 / sums[row])
        job = claim(jobs)


@helper
def _cut_into_tiles(starts: Array, positions: Array, group: int) -> Array:
    """(sequence, first row, rows, the sequence's last position) for each tile."""
    tiles, count = np.empty((starts[-1] * group, 4), np.int64), 0
    for sequence in range(len(starts) - 1):
        end = starts[sequence + 1] * group
        for first in range(starts[sequence] * group, end, TILE_ROWS):
            tiles[count, 0], tiles[count, 1], tiles[count, 2] = sequence, first, min(TILE_ROWS, end - first)
            tiles[count, 3] = positions[starts[sequence + 1] - 1]
            count += 1
    return tiles[:count]


@helper
def _cap(scores: Any, count: int, limit: float) -> None:
    for i in range(0, count, LANES):
        store(at(scores, i), count - i, splat(limit) * tanh(load(at(scores, i), count - i, 0) / splat(limit)))


@helper
def _scale_into(out: Any, x: Any, count: int, factor: float) -> None:
    for i in range(count):
        out[i] = x[i] * np.float32(factor)


@helper
def _score(rows: Array, count: int, keys: Array, head: int, page_table: Any, length: int, out: Array) -> None:
    last = (length - 1) // PAGE_SIZE
    for page in range(last + 1):
        panel = at(keys, (page_table[page], head)), PAGE_SIZE
        ahead = at(keys, (page_table[min(page + 2, last)], head)), 2 * PAGE_SIZE, PAGE_SIZE
        corner = at(out, (0, page * PAGE_SIZE)), out.shape[1]
        _score_tile(count, keys.shape[2], (at(rows, 0), rows.shape[1], 1), panel, None, corner, False, ahead)


@helper
def _mix_values(
    weights: Array, count: int, values: Array, head: int, page_table: Any, length: int, out: Array
) -> None:
    last, width = (length - 1) // PAGE_SIZE, values.shape[3]
    for page in range(last + 1):
        x = at(weights, (0, page * PAGE_SIZE)), weights.shape[1], 1
        depth = min(PAGE_SIZE, length - page * PAGE_SIZE)
        for column in range(0, width, LANES):
            panel = at(values, (page_table[page], head, 0, column)), width
            ahead = at(values, (page_table[min(page + 2, last)], head, 0, column)), 2 * width, width
            _value_tile(count, depth, x, panel, None, (at(out, (0, column)), width), page > 0, ahead)
