"""Rounds weights and tokens to the blocks of integers that `blocks.py` describes."""

import math
from typing import Any

import numpy as np
from numba import prange

from leadout.kernels.constants import INTEGER_BLOCK
from leadout.kernels.cpu.blocks import CODE_WORDS, TOKEN_WORDS
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import at, cast, read
from leadout.kernels.cpu.tile import PANEL_COLUMNS
from leadout.kernels.cpu.vector import (
    LANES,
    largest_lane,
    load,
    maximum,
    minimum,
    nearest,
    splat,
    store_bytes,
    total,
)

Array = np.ndarray
_TINY = 1e-30
# The steps that a block's range is cut into, to start a fit from. Beyond 15, its ends are clipped.
_DIVISIONS = 14.6, 15.0, 15.4, 15.8, 16.3


@kernel
def round_weight(weight: Array, panels: Array, bits: int) -> None:
    (outputs, inputs), steps_at = weight.shape, PANEL_COLUMNS * INTEGER_BLOCK * bits // 8
    for panel in prange(len(panels)):
        for column in range(min(PANEL_COLUMNS, outputs - panel * PANEL_COLUMNS)):
            for block in range(panels.shape[1]):
                first, out = block * INTEGER_BLOCK, at(panels, (panel, block))
                values = at(weight, (panel * PANEL_COLUMNS + column, first))
                numbers = at(cast(at(out, steps_at), np.uint16), column)
                _round_block(values, min(inputs - first, INTEGER_BLOCK), bits, at(out, 4 * column), numbers)


@helper
def _round_block(values: Any, count: int, bits: int, codes: Any, numbers: Any) -> None:
    front, back = _halves(values, count)
    if bits == 8:
        step = _keep(numbers, _magnitude(front, back) / 126.5 + 0 * total(front + back))  # a NaN stays one
        low = -128 * step
    else:
        step, low = _fit(front, back)
        step, low = _keep(numbers, step), _keep(at(numbers, PANEL_COLUMNS), low)
    for k in range(count):
        code = min(max(round((values[k] - low) / max(step, _TINY)), 0), (1 << bits) - 1)
        place, shift = _place(k, bits)
        codes[place] |= code << shift


@helper
def _fit(front: Any, back: Any) -> tuple[float, float]:
    """The step and low of 4 bits: for each of a few sets of codes, the best line through them."""
    least, most = -largest_lane(splat(0) - minimum(front, back)), largest_lane(maximum(front, back))
    middle, mean = (least + most) / 2, total(front + back) / INTEGER_BLOCK
    best, step, low = 0.0, 0.0, mean
    for divisions in _DIVISIONS:
        scale = splat(divisions / max(most - least, _TINY))
        first, second = _code((front - splat(middle)) * scale), _code((back - splat(middle)) * scale)
        codes = total(first + second)
        spread = total(first * first + second * second) - codes * codes / INTEGER_BLOCK
        together = total(first * front + second * back) - codes * mean
        slope = together / max(spread, _TINY)
        if spread > 0 and slope * together > best:  # the part of the squared error that this line removes
            best, step = slope * together, slope
            low = mean - step * codes / INTEGER_BLOCK
    return step, low


@helper
def _code(centred: Any) -> Any:
    return minimum(maximum(nearest(centred + splat(7.5)), splat(0)), splat(15))


@helper
def _keep(place: Any, value: float) -> float:
    """Stores the nearest bfloat16, and returns it."""
    place[0] = (np.float32(value).view(np.uint32) + 0x8000) >> 16
    return read(place)


@helper
def _place(k: int, bits: int) -> tuple[int, int]:
    """The byte that holds an input's code, counted from its output's first, and the code's lowest bit."""
    half, k = divmod(k, INTEGER_BLOCK * bits // 8)
    return k // 4 * 4 * PANEL_COLUMNS + k % 4, 4 * half


@kernel
def gather(token_ids: Array, panels: Array, bits: int, inputs: int) -> Array:
    """Rows of a rounded weight."""
    out, steps_at = np.empty((len(token_ids), inputs), np.float32), PANEL_COLUMNS * INTEGER_BLOCK * bits // 8
    for row in prange(len(token_ids)):
        panel, column = divmod(token_ids[row], PANEL_COLUMNS)
        for k in range(inputs):
            block, (place, shift) = at(panels, (panel, k // INTEGER_BLOCK)), _place(k % INTEGER_BLOCK, bits)
            numbers = at(cast(at(block, steps_at), np.uint16), column)
            step = read(numbers)
            low = -128 * step if bits == 8 else read(at(numbers, PANEL_COLUMNS))
            out[row, k] = step * (block[4 * column + place] >> shift & (1 << bits) - 1) + low
    return out


@helper
def round_tokens(x: Array) -> Array:
    """[block, row, TOKEN_WORDS]"""
    rows, inputs = x.shape
    out = np.empty((math.ceil(inputs / INTEGER_BLOCK), rows, TOKEN_WORDS), np.int32)
    for row in range(rows):
        for block in range(len(out)):
            front, back = _halves(at(x, (row, block * INTEGER_BLOCK)), inputs - block * INTEGER_BLOCK)
            step, words = max(_magnitude(front, back) / 127, _TINY), at(out, (block, row))
            front, back = nearest(front * splat(1 / step)), nearest(back * splat(1 / step))
            store_bytes(words, front)
            store_bytes(at(words, LANES // 4), back)
            numbers = cast(at(words, CODE_WORDS), np.float32)
            numbers[0], numbers[1] = step, step * total(front + back)
    return out


@helper
def _halves(values: Any, count: int) -> tuple[Any, Any]:
    return load(values, count, 0), load(at(values, LANES), max(count - LANES, 0), 0)


@helper
def _magnitude(front: Any, back: Any) -> float:
    return largest_lane(maximum(maximum(front, back), splat(0) - minimum(front, back)))
