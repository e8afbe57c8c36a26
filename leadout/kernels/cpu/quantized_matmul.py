"""Matmuls with integer weights, and lookups in them.

`integer_layout.py` describes a weight's bytes and its table of parts, and `matmul.py` describes segments.
"""

import numpy as np
from numba import prange

from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.formats import read
from leadout.kernels.cpu.integer_layout import BFLOAT16_SCALES, FLOAT16_SCALES, MIDPOINT, ZERO_CODE
from leadout.kernels.cpu.matmul import advance_panel, panels_per_task
from leadout.kernels.cpu.memory import Pointer, at, cast
from leadout.kernels.cpu.quantization import quantize_activations
from leadout.kernels.cpu.quantized_tile import TILE_ROWS, multiply_tile
from leadout.kernels.cpu.tasks import cdiv, claim_task
from leadout.kernels.cpu.tile import PANEL_COLUMNS

Array = np.ndarray
Part = np.void  # a row of a weight's table
_ROWS_PER_TASK = 8 * TILE_ROWS  # more would push each other out of the L2 cache


@kernel
def multiply(x: Array, segments: Array, data: Array, parts: Array, outputs: int, threads: int) -> Array:
    """Quantize `x` to int8, and compute x @ weight.T for each segment: [rows, inputs] -> [rows, outputs]."""
    activations = quantize_activations(x)
    counters = np.zeros((len(parts), 1), np.int64)
    out = np.empty((len(x), outputs), np.float32)
    for _ in prange(threads):
        for index in range(len(parts)):
            _run_tasks(counters[index], threads, segments, activations, data, parts[index], out)
    return out


@kernel
def embed(token_ids: Array, data: Array, parts: Array, inputs: int) -> Array:
    """Gather and dequantize rows of a dense weight that has a single part, as [tokens, inputs]."""
    out = np.empty((len(token_ids), inputs), np.float32)
    for row in prange(len(token_ids)):
        _dequantize_row(data, parts[0], token_ids[row], inputs, at(out, row))
    return out


@helper
def _run_tasks(
    counter: Array, threads: int, segments: Array, activations: Array, data: Array, part: Part, out: Array
) -> None:
    """Run one thread's share of a part. A task is a band of a segment's rows times a few of its panels."""
    sums = np.empty((_ROWS_PER_TASK, PANEL_COLUMNS), np.float32)
    inputs = activations.shape[1] * QUANT_GROUP_SIZE
    panels_per_expert = cdiv(part["outputs"], PANEL_COLUMNS)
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
                    data,
                    part,
                    expert_offset + panel,
                    expert_offset + next_panel,
                    sums,
                )
                first_output = panel * PANEL_COLUMNS
                num_columns = min(PANEL_COLUMNS, part["outputs"] - first_output)
                for row in range(band_start, band_end):
                    source = at(sums, row - band_start)
                    destination = at(out, (row, part["first_output"] + first_output))
                    for column in range(num_columns):
                        destination[column] = source[column]
        segment_first_task += tasks_per_band * num_bands


@helper
def _multiply_panel(
    activations: Array,
    first_row: int,
    num_rows: int,
    data: Array,
    part: Part,
    panel: int,
    next_panel: int,
    sums: Array,
) -> None:
    """Multiply some rows by one panel into `sums`, [rows, PANEL_COLUMNS], and prefetch the next panel."""
    flat_sums = at(sums, 0)
    for i in range(num_rows * PANEL_COLUMNS):
        flat_sums[i] = 0

    num_blocks = activations.shape[1]
    num_tiles = cdiv(num_rows, TILE_ROWS)
    # Each tile prefetches its share of the next panel, so that memory works at an even pace.
    stream_bytes = part["panel_bytes"] // 2
    prefetch_stride = cdiv(stream_bytes, num_tiles * num_blocks)
    for tile in range(num_tiles):
        start = tile * num_rows // num_tiles
        end = (tile + 1) * num_rows // num_tiles
        prefetch_start = at(_panel_address(data, part, next_panel), tile * num_blocks * prefetch_stride)
        operands = (
            end - start,
            num_blocks,
            at(activations, first_row + start),
            part,
            _panel_address(data, part, panel),
            at(sums, start),
            prefetch_start,
            prefetch_stride,
            stream_bytes,
        )
        multiply_tile(part["tile"], operands)


@helper
def _dequantize_row(data: Array, part: Part, row: int, inputs: int, out: Pointer) -> None:
    """Write the weights of one output to `out`, [inputs]."""
    panel = _panel_address(data, part, row // PANEL_COLUMNS)
    column = row % PANEL_COLUMNS
    bits = part["bits"]
    low_bits = 8 if bits == 8 else 4
    run_length = part["subgroup_size"] or QUANT_GROUP_SIZE
    for first in range(0, inputs, run_length):
        scale, offset = _scale_and_offset(panel, part, column, first)
        for k in range(first, min(first + run_length, inputs)):
            code = _unpack_bits(at(panel, part["codes"]), column, k, low_bits)
            if bits > low_bits:
                code |= _unpack_bits(at(panel, part["high_bits"]), column, k, bits - low_bits) << low_bits
            out[k] = scale * code + offset


@helper
def _scale_and_offset(panel: Pointer, part: Part, column: int, k: int) -> tuple[float, float]:
    """Return what the code of a column's input `k` is multiplied by, and what is then added."""
    group = k // (QUANT_GROUP_SIZE * part["blocks_per_group"]) * PANEL_COLUMNS + column
    subgroup = k // (part["subgroup_size"] or QUANT_GROUP_SIZE) * PANEL_COLUMNS + column
    scale = _read_scale(at(panel, part["scales"]), group, part["scale_dtype"])
    if part["subgroup_size"]:
        scale *= np.int8(panel[part["subscales"] + subgroup])
    if part["zero_point"] == MIDPOINT:
        return scale, -scale * (1 << (part["bits"] - 1))
    if part["zero_point"] == ZERO_CODE:
        return scale, -scale * panel[part["zero_points"] + group]
    offset = _read_scale(at(panel, part["zero_points"]), group, part["scale_dtype"])
    if part["subgroup_size"]:
        offset *= np.int8(panel[part["sub_zero_points"] + subgroup])
    return scale, offset


@helper
def _read_scale(field: Pointer, index: int, scale_dtype: int) -> float:
    if scale_dtype == BFLOAT16_SCALES:
        return read(at(cast(field, np.uint16), index))
    if scale_dtype == FLOAT16_SCALES:
        return read(at(cast(field, np.int16), index))
    return cast(field, np.float32)[index]


@helper
def _unpack_bits(field: Pointer, column: int, k: int, width: int) -> int:
    """Return a column's value for input `k`, from a field that `pack_bits` packed to `width` bits."""
    block, word_in_block = divmod(k // 4, QUANT_GROUP_SIZE // 4)
    word = block * width + (word_in_block & (width - 1))
    shift = word_in_block & -width
    byte = int(field[4 * (word * PANEL_COLUMNS + column) + k % 4])
    return (byte >> shift) & ((1 << width) - 1)


@helper
def _panel_address(data: Array, part: Part, panel: int) -> Pointer:
    return at(data, part["first_byte"] + panel * part["panel_bytes"])
