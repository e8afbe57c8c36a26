"""Matrix products on which verifying several tokens costs little more than one.

A weight is stored as panels, [outputs / PANEL_COLUMNS, inputs, PANEL_COLUMNS], and read in that order.
Each stretch of it serves every row while it is in the cache, and meanwhile the next one is fetched,
so a pass takes the longer of its memory time and its arithmetic time rather than their sum.
Scales are panels too, with a block of inputs in place of each input. A byte of MXFP4 holds two columns.
Experts' panels lie one expert after another, and a plain weight is a single expert.
"""

from typing import Any

import numpy as np
from numba import prange

from leadout.kernels.constants import MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import at, claim, read
from leadout.kernels.cpu.tile import PANEL_COLUMNS, TILE_ROWS, tile_of

Array = np.ndarray
_tile = tile_of(PANEL_COLUMNS)

_LONGEST_STRETCH = 1024  # inputs of one panel that are used together
_TILES_PER_JOB = 8  # more rows than this would push each other out of the L2 cache
_INPUTS_AT_ONCE = 128  # that are transposed, so that the writes stay in the L1 cache
_WEIGHTS_PER_JOB = 1 << 18
_LEAST_JOBS_PER_THREAD = 4


@kernel
def pack(weight: Array, panels: Array) -> None:
    (outputs, inputs), columns = weight.shape, panels.shape[2]
    for panel in prange(len(panels)):
        for column in range(min(columns, outputs - panel * columns)):
            source, out = at(weight, panel * columns + column), at(panels, (panel, 0, column))
            for k in range(inputs):
                out[k * columns] = source[k]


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
def multiply(
    x: Array, groups: Array, panels: Array, scales: Array | None, outputs: int, threads: int
) -> Array:
    """x @ weight.T, with its columns padded to whole panels. A group is (expert, first row, end row)."""
    spans, height = _cut_into_tiles(groups, len(x))
    tiles = np.empty((len(spans), x.shape[1], height), np.float32)
    if len(spans) == 1:  # not worth waking the threads
        _transpose(x, spans, tiles, 0)
    else:
        for tile in prange(len(spans)):
            _transpose(x, spans, tiles, tile)
    out = np.empty((len(x), -(-outputs // PANEL_COLUMNS) * PANEL_COLUMNS), np.float32)
    jobs = np.zeros(1, np.int64)
    for _ in prange(threads):
        _take_jobs(jobs, threads, groups, tiles, panels, scales, out)
    return out


@helper
def _take_jobs(
    jobs: Array, threads: int, groups: Array, tiles: Array, panels: Array, scales: Array | None, out: Array
) -> None:
    """A job is a band of one group's rows by a run of its expert's panels."""
    _, inputs, height = tiles.shape
    each = out.shape[1] // PANEL_COLUMNS
    run = panels_per_job(each * len(groups), inputs, threads)
    across, job, first_job, first_tile = -(-each // run), claim(jobs), 0, 0
    for group in range(len(groups)):
        expert, first_row, rows = groups[group, 0], groups[group, 1], groups[group, 2] - groups[group, 1]
        count = -(-rows // height)
        down = -(-count // _TILES_PER_JOB)
        while job < first_job + across * down:
            band, first_panel = (job - first_job) // across, job % across * run
            top, bottom = band * count // down, (band + 1) * count // down
            band_rows, end = min(rows, bottom * height) - top * height, min(first_panel + run, each)
            for panel in range(first_panel, end):
                following, job = next_panel(jobs, job, panel, end, run, across)
                corner = at(out, (first_row + top * height, panel * PANEL_COLUMNS)), out.shape[1]
                turn = expert * each + panel, expert * each + following
                _multiply_panel(tiles, first_tile + top, band_rows, panels, scales, turn, corner)
        first_job, first_tile = first_job + across * down, first_tile + count


@helper
def panels_per_job(panels: int, inputs: int, threads: int) -> int:
    most = panels // (threads * _LEAST_JOBS_PER_THREAD)
    return max(1, min(most, _WEIGHTS_PER_JOB // (inputs * PANEL_COLUMNS)))


@helper
def next_panel(jobs: Array, job: int, panel: int, end: int, run: int, across: int) -> tuple[int, int]:
    """The one to prefetch, and its job. A job is claimed one panel early for that."""
    if panel + 1 < end:
        return panel + 1, job
    job = claim(jobs)
    return job % across * run, job


@helper
def _cut_into_tiles(groups: Array, rows: int) -> tuple[Array, int]:
    """(first row, rows) for each tile, and the height of a full one."""
    most = 1
    for group in range(len(groups)):
        most = max(most, groups[group, 2] - groups[group, 1])
    height = -(-most // -(-most // TILE_ROWS))
    spans, count = np.empty((rows // height + len(groups), 2), np.int64), 0
    for group in range(len(groups)):
        for top in range(groups[group, 1], groups[group, 2], height):
            spans[count, 0], spans[count, 1] = top, min(height, groups[group, 2] - top)
            count += 1
    return spans[:count], height


@helper
def _transpose(x: Array, spans: Array, tiles: Array, tile: int) -> None:
    """To [tile, input, row]: rows a power of two apart would evict each other from the L1 cache."""
    _, inputs, height = tiles.shape
    for start in range(0, inputs, _INPUTS_AT_ONCE):
        for row in range(spans[tile, 1]):
            source, out = at(x, (spans[tile, 0] + row, start)), at(tiles, (tile, start, row))
            for k in range(min(_INPUTS_AT_ONCE, inputs - start)):
                out[k * height] = source[k]


@helper
def _multiply_panel(
    tiles: Array,
    first: int,
    rows: int,
    panels: Array,
    scales: Array | None,
    this_and_next: tuple[int, int],
    out: tuple[Any, int],
) -> None:
    (_, inputs, height), (corner, stride), width = tiles.shape, out, panels.shape[2]
    (panel, following), count = this_and_next, -(-rows // height)
    share = -(-width // count)  # of the next stretch, which each tile prefetches for each input
    # Stretches are nearly equal, or a short one would fetch too little of the next.
    stretch = -(-inputs // (-(-inputs // _LONGEST_STRETCH) * SCALE_BLOCK)) * SCALE_BLOCK
    for start in range(0, inputs, stretch):
        depth, weights = min(stretch, inputs - start), at(panels, (panel, start))
        ahead = at(weights, depth * width) if start + depth < inputs else at(panels, following)
        for turn in range(count):
            _tile(
                min(height, rows - turn * height),
                depth,
                (at(tiles, (first + turn, start)), 1, height),
                (weights, PANEL_COLUMNS),
                None if scales is None else _scales_from(scales, panel, start),
                (at(corner, turn * height * stride), stride),
                start > 0,
                (at(ahead, turn * depth * share // 2), share, depth * width // 2),
            )


@helper
def _scales_from(scales: Array, panel: int, start: int) -> tuple[Any, int]:
    """A pointer and its stride by block, which is 0 where one scale serves a whole output."""
    block = MXFP4_BLOCK if scales.itemsize == 1 else SCALE_BLOCK
    stride = PANEL_COLUMNS if scales.shape[1] > 1 else 0
    return at(at(scales, panel), start // block * stride), stride
