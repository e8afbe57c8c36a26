"""Matrix products on which verifying several tokens costs little more than one.

A weight is stored as panels, [outputs / PANEL_COLUMNS, inputs, PANEL_COLUMNS], and read in that order.
Each stretch of it serves every row while it is in the cache, and meanwhile the next one is fetched,
so a pass takes the longer of its memory time and its arithmetic time rather than their sum.
A float8 weight's scales are panels too, with a block of inputs in place of each input.
"""

from typing import Any

import numpy as np
from numba import prange

from leadout.kernels.constants import SCALE_BLOCK
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import at, claim, read
from leadout.kernels.cpu.tile import PANEL_COLUMNS, TILE_ROWS, tile_of

Array = np.ndarray
_tile = tile_of(PANEL_COLUMNS)

_STRETCH = 1024  # inputs of one panel that are used together
_LONE_TILE_LEAD = 2048  # how many weights ahead a single tile prefetches
_TILES_PER_JOB = 8  # more rows than this would push each other out of the L2 cache
_WEIGHTS_PER_JOB = 1 << 18
_LEAST_JOBS_PER_THREAD = 4


@kernel
def pack(weight: Array, panels: Array) -> None:
    outputs, inputs = weight.shape
    for panel in prange(len(panels)):
        for column in range(min(PANEL_COLUMNS, outputs - panel * PANEL_COLUMNS)):
            source, out = at(weight, panel * PANEL_COLUMNS + column), at(panels, (panel, 0, column))
            for k in range(inputs):
                out[k * PANEL_COLUMNS] = source[k]


@kernel
def gather(token_ids: Array, panels: Array, scales: Array | None) -> Array:
    """Rows of a packed weight, so that a tied embedding is held once."""
    out = np.empty((len(token_ids), panels.shape[1]), np.float32)
    for row in prange(len(token_ids)):
        panel, column = divmod(token_ids[row], PANEL_COLUMNS)
        for k in range(panels.shape[1]):
            out[row, k] = read(at(panels, (panel, k, column)))
            if scales is not None:
                out[row, k] *= scales[panel, min(k // SCALE_BLOCK, scales.shape[1] - 1), column]
    return out


@kernel
def multiply(x: Array, panels: Array, scales: Array | None, threads: int) -> Array:
    """x @ weight.T, with its columns padded to whole panels."""
    tiles = _transpose_into_tiles(x)
    out = np.empty((len(x), len(panels) * PANEL_COLUMNS), np.float32)
    jobs = np.zeros(1, np.int64)
    for _ in prange(threads):
        _take_jobs(jobs, threads, tiles, panels, scales, out)
    return out


@helper
def _take_jobs(
    jobs: Array, threads: int, tiles: Array, panels: Array, scales: Array | None, out: Array
) -> None:
    """A job is a band of rows by a run of panels."""
    most_panels = len(panels) // (threads * _LEAST_JOBS_PER_THREAD)
    panels_per_job = max(1, min(most_panels, _WEIGHTS_PER_JOB // (panels.shape[1] * PANEL_COLUMNS)))
    across, down = -(-len(panels) // panels_per_job), -(-len(tiles) // _TILES_PER_JOB)
    job = claim(jobs)
    while job < across * down:
        band, first_panel = job // across, job % across * panels_per_job
        first_tile, end_tile = band * len(tiles) // down, (band + 1) * len(tiles) // down
        for panel in range(first_panel, min(first_panel + panels_per_job, len(panels))):
            _multiply_panel(tiles, first_tile, end_tile - first_tile, panels, scales, panel, out)
        job = claim(jobs)


@helper
def _transpose_into_tiles(x: Array) -> Array:
    """[tile, input, row]: rows that lie a power of two apart would evict each other from the L1 cache."""
    rows, inputs = x.shape
    count = -(-rows // TILE_ROWS)
    height = -(-rows // count)
    tiles = np.empty((count, inputs, height), np.float32)
    for row in range(rows):
        source, out = at(x, row), at(tiles, (row // height, 0, row % height))
        for k in range(inputs):
            out[k * height] = source[k]
    return tiles


@helper
def _multiply_panel(
    tiles: Array, first: int, count: int, panels: Array, scales: Array | None, panel: int, out: Array
) -> None:
    _, inputs, height = tiles.shape
    share = -(-PANEL_COLUMNS // count)  # of the next stretch, which each tile prefetches for each input
    for start in range(0, inputs, _STRETCH):
        depth, weights = min(_STRETCH, inputs - start), at(panels, (panel, start))
        for turn in range(count):
            row = (first + turn) * height
            lead = _LONE_TILE_LEAD if count == 1 else depth * (PANEL_COLUMNS + turn * share)
            _tile(
                min(height, len(out) - row),
                depth,
                (at(tiles, (first + turn, start)), 1, height),
                (weights, PANEL_COLUMNS),
                None if scales is None else _scales_from(scales, panel, start),
                (at(out, (row, panel * PANEL_COLUMNS)), out.shape[1]),
                start > 0,
                (at(weights, lead), share),
            )


@helper
def _scales_from(scales: Array, panel: int, start: int) -> tuple[Any, int]:
    """A pointer and its stride by block, which is 0 where one scale serves a whole output."""
    stride = PANEL_COLUMNS if scales.shape[1] > 1 else 0
    return at(at(scales, panel), start // SCALE_BLOCK * stride), stride
