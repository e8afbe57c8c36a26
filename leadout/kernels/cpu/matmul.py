"""Floating-point matmuls, on which verifying several tokens costs little more than decoding one.

A weight is packed as panels, [outputs / PANEL_COLUMNS, inputs, PANEL_COLUMNS], and read in that order.
Each chunk of a panel serves every row while it is in the cache, and meanwhile the next chunk is prefetched,
so a pass takes the longer of its memory time and its arithmetic time rather than their sum.

Scales are packed as panels too, with a block of inputs in place of each input. A byte of MXFP4 holds two
columns. Experts' panels lie one expert after another, and a dense weight is a single expert. Panels that come
with `headers` are compressed, as `compression.py` describes. Panels of half the depth hold the pairs of
`bfloat16_dot.py`, and each pair then counts as one input.

A segment is the rows that one expert multiplies, as (expert, first row, end row).
"""

import numpy as np
from numba import prange

from leadout.kernels.constants import MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.cpu.bfloat16_dot import round_to_pairs
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.compression import chunk_buffer, chunk_depth, decompress, stored_chunk
from leadout.kernels.cpu.formats import read
from leadout.kernels.cpu.memory import Pointer, Streams, at, cast
from leadout.kernels.cpu.tasks import cdiv, claim_task
from leadout.kernels.cpu.tile import PANEL_COLUMNS, TILE_ROWS, make_tile

Array = np.ndarray
_tile = make_tile(PANEL_COLUMNS)

_MAX_CHUNK = 1024  # inputs of one panel that are used together
_TILES_PER_TASK = 8  # more rows than this would push each other out of the L2 cache
_TILES_PER_COMPRESSED_TASK = 12  # since each band decompresses the weights anew
_TRANSPOSE_CHUNK = 128  # inputs that are transposed at once, so that the writes stay in the L1 cache
_WEIGHTS_PER_TASK = 1 << 18
_MIN_TASKS_PER_THREAD = 4
_DECOMPRESSION_TILES = 0.7  # decompressing a chunk prefetches as much of the next as this many tiles do


@kernel
def pack(weight: Array, panels: Array) -> None:
    """Copy `weight`, [outputs, inputs], into `panels`, [panels, inputs, columns]."""
    outputs, inputs = weight.shape
    columns = panels.shape[2]
    for panel in prange(len(panels)):
        for column in range(min(columns, outputs - panel * columns)):
            source = at(weight, panel * columns + column)
            destination = at(panels, (panel, 0, column))
            for k in range(inputs):
                destination[k * columns] = source[k]


@kernel
def embed(token_ids: Array, panels: Array, scales: Array | None) -> Array:
    """Gather rows of a packed weight as [tokens, inputs], so that a tied embedding is held only once."""
    inputs = panels.shape[1]
    out = np.empty((len(token_ids), inputs), np.float32)
    for row in prange(len(token_ids)):
        panel, column = divmod(token_ids[row], PANEL_COLUMNS)
        for k in range(inputs):
            out[row, k] = read(at(panels, (panel, k, column)))
            if scales is not None:
                out[row, k] *= scales[panel, min(k // SCALE_BLOCK, scales.shape[1] - 1), column]
    return out


@kernel
def gather(token_ids: Array, panels: Array, headers: Array | None) -> Array:
    """Gather rows of a weight that may be compressed as [tokens, depth], in the type of its panels."""
    out = np.empty((len(token_ids), panels.shape[1]), panels.dtype)
    buffer = chunk_buffer()
    full_depth = chunk_depth(panels)
    for row in range(len(token_ids)):
        panel, column = divmod(token_ids[row], PANEL_COLUMNS)
        for index, start in enumerate(range(0, panels.shape[1], full_depth)):
            depth = min(full_depth, panels.shape[1] - start)
            weights = at(panels, (panel, start))
            if headers is not None:
                no_prefetch = weights, 0, 0
                weights = decompress(panels, at(headers, (panel, index)), depth, buffer, no_prefetch)
            for k in range(depth):
                out[row, start + k] = weights[k * PANEL_COLUMNS + column]
    return out


@kernel
def multiply(
    x: Array,
    segments: Array,
    panels: Array,
    scales: Array | None,
    headers: Array | None,
    outputs: int,
    threads: int,
) -> Array:
    """Compute x @ weight.T for each segment: [rows, inputs] -> [rows, outputs padded to whole panels]."""
    is_paired = panels.shape[1] < x.shape[1]
    rows = round_to_pairs(x) if is_paired else x
    tile_spans, tile_height = _split_into_tiles(segments, len(x))
    x_tiles = np.empty((len(tile_spans), rows.shape[1], tile_height), np.float32)
    if len(tile_spans) == 1:  # not worth waking the threads
        _transpose_tile(rows, tile_spans, x_tiles, 0)
    else:
        for tile in prange(len(tile_spans)):
            _transpose_tile(rows, tile_spans, x_tiles, tile)

    out = np.empty((len(x), cdiv(outputs, PANEL_COLUMNS) * PANEL_COLUMNS), np.float32)
    counter = np.zeros(1, np.int64)
    for _ in prange(threads):
        _run_tasks(counter, threads, segments, x_tiles, panels, scales, headers, out)
    return out


@helper
def _run_tasks(
    counter: Array,
    threads: int,
    segments: Array,
    x_tiles: Array,
    panels: Array,
    scales: Array | None,
    headers: Array | None,
    out: Array,
) -> None:
    """Run one thread's share of a matmul. A task is a band of a segment's rows times a few of its panels."""
    _, inputs, tile_height = x_tiles.shape
    panels_per_expert = out.shape[1] // PANEL_COLUMNS
    task_panels = panels_per_task(panels_per_expert * len(segments), inputs, threads)
    tasks_per_band = cdiv(panels_per_expert, task_panels)
    band_tiles = _TILES_PER_TASK if headers is None else _TILES_PER_COMPRESSED_TASK
    buffer = chunk_buffer()

    task = claim_task(counter)
    segment_first_task = 0
    segment_first_tile = 0
    for segment in range(len(segments)):
        expert_offset = segments[segment, 0] * panels_per_expert
        first_row = segments[segment, 1]
        num_rows = segments[segment, 2] - first_row
        num_tiles = cdiv(num_rows, tile_height)
        num_bands = cdiv(num_tiles, band_tiles)
        while task < segment_first_task + tasks_per_band * num_bands:
            band = (task - segment_first_task) // tasks_per_band
            first_tile = band * num_tiles // num_bands
            end_tile = (band + 1) * num_tiles // num_bands
            band_rows = min(num_rows, end_tile * tile_height) - first_tile * tile_height
            first_panel = task % tasks_per_band * task_panels
            end_panel = min(first_panel + task_panels, panels_per_expert)
            for panel in range(first_panel, end_panel):
                next_panel, task = advance_panel(counter, task, panel, end_panel, task_panels, tasks_per_band)
                _multiply_panel(
                    x_tiles,
                    segment_first_tile + first_tile,
                    band_rows,
                    panels,
                    scales,
                    headers,
                    buffer,
                    expert_offset + panel,
                    expert_offset + next_panel,
                    at(out, (first_row + first_tile * tile_height, panel * PANEL_COLUMNS)),
                    out.shape[1],
                )
        segment_first_task += tasks_per_band * num_bands
        segment_first_tile += num_tiles


@helper
def panels_per_task(num_panels: int, inputs: int, threads: int) -> int:
    """Choose how many panels make a task: enough to be worth claiming, yet several tasks for each thread."""
    by_balance = num_panels // (threads * _MIN_TASKS_PER_THREAD)
    by_size = _WEIGHTS_PER_TASK // (inputs * PANEL_COLUMNS)
    return max(1, min(by_balance, by_size))


@helper
def advance_panel(
    counter: Array, task: int, panel: int, end_panel: int, task_panels: int, tasks_per_band: int
) -> tuple[int, int]:
    """Return the panel that this thread multiplies after `panel`, and the task that it belongs to.

    The next task is claimed one panel early, so that its first panel can be prefetched.
    """
    if panel + 1 < end_panel:
        return panel + 1, task
    next_task = claim_task(counter)
    return next_task % tasks_per_band * task_panels, next_task


@helper
def _split_into_tiles(segments: Array, total_rows: int) -> tuple[Array, int]:
    """Split the segments' rows into tiles. Returns each tile's (first row, rows), and a full one's height."""
    longest_segment = 1
    for segment in range(len(segments)):
        longest_segment = max(longest_segment, segments[segment, 2] - segments[segment, 1])
    # Tiles are of nearly equal height, since a short last one would waste registers.
    height = cdiv(longest_segment, cdiv(longest_segment, TILE_ROWS))

    spans = np.empty((total_rows // height + len(segments), 2), np.int64)
    num_tiles = 0
    for segment in range(len(segments)):
        end_row = segments[segment, 2]
        for first_row in range(segments[segment, 1], end_row, height):
            spans[num_tiles, 0] = first_row
            spans[num_tiles, 1] = min(height, end_row - first_row)
            num_tiles += 1
    return spans[:num_tiles], height


@helper
def _transpose_tile(x: Array, tile_spans: Array, x_tiles: Array, tile: int) -> None:
    """Copy one tile's rows of `x` into `x_tiles`, [tiles, inputs, tile height].

    Left in `x`, rows a power of two apart would evict each other from the L1 cache.
    """
    _, inputs, tile_height = x_tiles.shape
    for start in range(0, inputs, _TRANSPOSE_CHUNK):
        for row in range(tile_spans[tile, 1]):
            source = at(x, (tile_spans[tile, 0] + row, start))
            destination = at(x_tiles, (tile, start, row))
            for k in range(min(_TRANSPOSE_CHUNK, inputs - start)):
                destination[k * tile_height] = source[k]


@helper
def _multiply_panel(
    x_tiles: Array,
    first_tile: int,
    num_rows: int,
    panels: Array,
    scales: Array | None,
    headers: Array | None,
    buffer: Array,
    panel: int,
    next_panel: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """Multiply `num_rows` rows, from `first_tile` on, by one panel, and prefetch the start of the next."""
    _, inputs, tile_height = x_tiles.shape
    num_tiles = cdiv(num_rows, tile_height)
    # Chunks are of nearly equal length, since a short one would prefetch too little of the next.
    full_depth = cdiv(inputs, cdiv(inputs, _MAX_CHUNK) * SCALE_BLOCK) * SCALE_BLOCK
    if headers is not None:
        full_depth = chunk_depth(panels)

    for index, start in enumerate(range(0, inputs, full_depth)):
        depth = min(full_depth, inputs - start)
        is_last_chunk = start + depth >= inputs
        if headers is None:
            weights = at(panels, (panel, start))
            next_chunk = at(panels, next_panel) if is_last_chunk else at(panels, (panel, start + depth))
            half = depth * panels.strides[1] // 2
            upcoming = cast(next_chunk, np.uint8), half, half
        else:
            header = at(headers, (panel, index))
            next_header = at(headers, next_panel) if is_last_chunk else at(headers, (panel, index + 1))
            early, upcoming = _share_prefetch(stored_chunk(panels, next_header), num_tiles)
            weights = decompress(panels, header, depth, buffer, early)
        first_stream, stream_bytes, stream_stride = upcoming
        pair_stride = 2 * cdiv(stream_bytes, num_tiles * depth)
        for tile in range(num_tiles):
            _tile(
                min(tile_height, num_rows - tile * tile_height),
                depth,
                (at(x_tiles, (first_tile + tile, start)), 1, tile_height),
                (weights, PANEL_COLUMNS),
                None if scales is None else _scales_operand(scales, panel, start),
                (at(out, tile * tile_height * out_stride), out_stride),
                start > 0,
                (at(first_stream, tile * depth * pair_stride // 2), pair_stride, stream_stride),
            )


@helper
def _share_prefetch(chunk: tuple[Pointer, int], num_tiles: int) -> tuple[Streams, Streams]:
    """Divide the prefetch of a chunk between decompression and the tiles, so that memory is never idle."""
    pointer, size = chunk
    half = size // 2
    early = int(half * _DECOMPRESSION_TILES / (_DECOMPRESSION_TILES + num_tiles))
    return (pointer, early, half), (at(pointer, early), half - early, half)


@helper
def _scales_operand(scales: Array, panel: int, start: int) -> tuple[Pointer, int]:
    """Return a pointer to a panel's scales from input `start` on, and their stride by block.

    The stride is 0 for per-channel scales, where one scale serves all of an output's inputs.
    """
    block_length = MXFP4_BLOCK if scales.itemsize == 1 else SCALE_BLOCK
    stride = PANEL_COLUMNS if scales.shape[1] > 1 else 0
    return at(at(scales, panel), start // block_length * stride), stride
