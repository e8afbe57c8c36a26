"""Matrix products with weights of 8 or 4 bits, as panels of blocks: [panels, blocks, bytes]."""

import numpy as np
from numba import prange

from leadout.kernels.constants import INTEGER_BLOCK
from leadout.kernels.cpu.blocks import block_of_4_bits, block_of_8_bits
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.matmul import next_panel, panels_per_job
from leadout.kernels.cpu.memory import at, claim
from leadout.kernels.cpu.rounding import round_tokens
from leadout.kernels.cpu.tile import PANEL_COLUMNS

Array = np.ndarray
_ROWS_PER_JOB = 64  # so that their sums stay in the L1 cache


@kernel
def multiply(x: Array, groups: Array, panels: Array, bits: int, outputs: int, threads: int) -> Array:
    """As `matmul.multiply`."""
    tokens, jobs = round_tokens(x), np.zeros(1, np.int64)
    out = np.empty((len(x), -(-outputs // PANEL_COLUMNS) * PANEL_COLUMNS), np.float32)
    for _ in prange(threads):
        _take_jobs(jobs, threads, groups, tokens, panels, bits, out)
    return out


@helper
def _take_jobs(
    jobs: Array, threads: int, groups: Array, tokens: Array, panels: Array, bits: int, out: Array
) -> None:
    sums, each = np.empty((_ROWS_PER_JOB, PANEL_COLUMNS), np.float32), out.shape[1] // PANEL_COLUMNS
    run = panels_per_job(each * len(groups), len(tokens) * INTEGER_BLOCK, threads)
    across, job, first_job = -(-each // run), claim(jobs), 0
    for group in range(len(groups)):
        expert, first_row, rows = groups[group, 0], groups[group, 1], groups[group, 2] - groups[group, 1]
        down = -(-rows // _ROWS_PER_JOB)
        while job < first_job + across * down:
            band, first_panel = (job - first_job) // across, job % across * run
            top, bottom = first_row + band * rows // down, first_row + (band + 1) * rows // down
            end = min(first_panel + run, each)
            for panel in range(first_panel, end):
                following, job = next_panel(jobs, job, panel, end, run, across)
                turn = expert * each + panel, expert * each + following
                _multiply_panel(tokens, top, bottom - top, panels, turn, bits, sums)
                for row in range(top, bottom):
                    source, destination = at(sums, row - top), at(out, (row, panel * PANEL_COLUMNS))
                    for column in range(PANEL_COLUMNS):
                        destination[column] = source[column]
        first_job += across * down


@helper
def _multiply_panel(
    tokens: Array, top: int, rows: int, panels: Array, this_and_next: tuple[int, int], bits: int, sums: Array
) -> None:
    (panel, following), out, (_, blocks, size) = this_and_next, at(sums, 0), panels.shape
    for i in range(rows * PANEL_COLUMNS):
        out[i] = 0
    for block in range(blocks):
        its_tokens, weights = at(tokens, (block, top)), at(panels, (panel, block))
        ahead = at(at(panels, following), block * size // 2)
        if bits == 8:
            block_of_8_bits(rows, its_tokens, weights, out, ahead, blocks * size // 2)
        else:
            block_of_4_bits(rows, its_tokens, weights, out, ahead, blocks * size // 2)
