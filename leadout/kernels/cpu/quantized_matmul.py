"""Matmuls with 8-bit or 4-bit weights, packed as [panels, quantization groups, bytes].

`quantized_tile.py` describes the bytes of a group, and `matmul.py` describes panels and segments.
"""

import numpy as np
from numba import prange

from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.matmul import advance_panel, panels_per_task
from leadout.kernels.cpu.memory import at
from leadout.kernels.cpu.quantization import quantize_activations
from leadout.kernels.cpu.quantized_tile import int4_tile, int8_tile
from leadout.kernels.cpu.tasks import cdiv, claim_task
from leadout.kernels.cpu.tile import PANEL_COLUMNS

Array = np.ndarray
_ROWS_PER_TASK = 64  # so that their sums stay in the L1 cache


@kernel
def multiply(x: Array, segments: Array, panels: Array, bits: int, outputs: int, threads: int) -> Array:
    """Quantize `x` to int8, and compute x @ weight.T for each segment.

    [rows, inputs] -> [rows, outputs padded to whole panels].
    """
    activations = quantize_activations(x)
    counter = np.zeros(1, np.int64)
    out = np.empty((len(x), cdiv(outputs, PANEL_COLUMNS) * PANEL_COLUMNS), np.float32)
    for _ in prange(threads):
        _run_tasks(counter, threads, segments, activations, panels, bits, out)
    return out


@helper
def _run_tasks(
    counter: Array, threads: int, segments: Array, activations: Array, panels: Array, bits: int, out: Array
) -> None:
    """Run one thread's share of a matmul. A task is a band of a segment's rows times a few of its panels."""
    sums = np.empty((_ROWS_PER_TASK, PANEL_COLUMNS), np.float32)
    inputs = len(activations) * QUANT_GROUP_SIZE
    panels_per_expert = out.shape[1] // PANEL_COLUMNS
    task_panels = panels_per_task(panels_per_expert * len(segments), inputs, threads)
    tasks_per_band = cdiv(panels_per_expert, task_panels)

    task = claim_task(counter)
    segment_first_task = 0
    for segment in range(len(segments)):
        expert_offset = segments[segment, 0] * panels_per_expert
        first_row = segments[segment, 1]
        num_rows = segments[segment, 2] - first_row
        num_bands = cdiv(num_rows, _ROWS_PER_TASK)
        while task < segment_first_task + tasks_per_band * num_bands:
            band = (task - segment_first_task) // tasks_per_band
            band_start = first_row + band * num_rows // num_bands
            band_end = first_row + (band + 1) * num_rows // num_bands
            first_panel = task % tasks_per_band * task_panels
            end_panel = min(first_panel + task_panels, panels_per_expert)
            for panel in range(first_panel, end_panel):
                next_panel, task = advance_panel(counter, task, panel, end_panel, task_panels, tasks_per_band)
                _multiply_panel(
                    activations,
                    band_start,
                    band_end - band_start,
                    panels,
                    expert_offset + panel,
                    expert_offset + next_panel,
                    bits,
                    sums,
                )
                for row in range(band_start, band_end):
                    source = at(sums, row - band_start)
                    destination = at(out, (row, panel * PANEL_COLUMNS))
                    for column in range(PANEL_COLUMNS):
                        destination[column] = source[column]
        segment_first_task += tasks_per_band * num_bands


@helper
def _multiply_panel(
    activations: Array,
    first_row: int,
    num_rows: int,
    panels: Array,
    panel: int,
    next_panel: int,
    bits: int,
    sums: Array,
) -> None:
    """Multiply some rows by one panel into `sums`, [rows, PANEL_COLUMNS], and prefetch the next panel."""
    _, num_groups, group_bytes = panels.shape
    flat_sums = at(sums, 0)
    for i in range(num_rows * PANEL_COLUMNS):
        flat_sums[i] = 0
    half_panel_bytes = num_groups * group_bytes // 2
    for group in range(num_groups):
        group_activations = at(activations, (group, first_row))
        weights = at(panels, (panel, group))
        prefetch = at(at(panels, next_panel), group * group_bytes // 2)
        if bits == 8:
            int8_tile(num_rows, group_activations, weights, flat_sums, prefetch, half_panel_bytes)
        else:
            int4_tile(num_rows, group_activations, weights, flat_sums, prefetch, half_panel_bytes)
