"""Quantizes float weights to 8, 5 or 4 bits, and activations to the int8 of `quantized_tile.py`."""

import math

import numpy as np
from numba import prange

from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.formats import read
from leadout.kernels.cpu.integer_dot import MAX_PAIR_SUM
from leadout.kernels.cpu.memory import Pointer, at, cast
from leadout.kernels.cpu.quantized_tile import ACTIVATION_WORDS, HALF_SUM_WORDS, SCALE_WORD, SUM_WORD
from leadout.kernels.cpu.vector import (
    LANES,
    Vector,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    round_to_nearest,
    splat,
    store_int8,
    swap_neighbours,
)

Array = np.ndarray
_TINY = 1e-30  # the smallest divisor, for groups that are constant
_MAX_ACTIVATION = MAX_PAIR_SUM - 1  # rounding two neighbours can add 1 to their sum
# A fit tries cutting a group's range into this many more intervals than the codes have. That clips its ends.
_EXTRA_INTERVALS = (-0.4, 0.0, 0.4, 0.8, 1.3)


@kernel
def quantize_weight(weight: Array, bits: int) -> tuple[Array, Array, Array]:
    """Quantize `weight`, float32 [outputs, inputs], in groups of QUANT_GROUP_SIZE.

    Returns the codes, uint8 [outputs, inputs], and then the scales and the values of code 0, which are both
    bfloat16 as uint16 [outputs, groups].
    """
    outputs, inputs = weight.shape
    num_groups = math.ceil(inputs / QUANT_GROUP_SIZE)
    codes = np.empty((outputs, inputs), np.uint8)
    scales = np.empty((outputs, num_groups), np.uint16)
    zero_points = np.empty((outputs, num_groups), np.uint16)
    for row in prange(outputs):
        for group in range(num_groups):
            first_input = group * QUANT_GROUP_SIZE
            _quantize_group(
                at(weight, (row, first_input)),
                min(inputs - first_input, QUANT_GROUP_SIZE),
                bits,
                at(codes, (row, first_input)),
                at(scales, (row, group)),
                at(zero_points, (row, group)),
            )
    return codes, scales, zero_points


@helper
def quantize_activations(x: Array) -> Array:
    """Quantize `x`, [rows, inputs], to symmetric int8, as int32 words [rows, groups, ACTIVATION_WORDS].

    A group's scale also keeps the sum of each two neighbours within MAX_PAIR_SUM, as `integer_dot.py` needs.
    """
    num_rows, inputs = x.shape
    num_groups = math.ceil(inputs / QUANT_GROUP_SIZE)
    out = np.empty((num_rows, num_groups, ACTIVATION_WORDS), np.int32)
    for row in range(num_rows):
        for group in range(num_groups):
            first_input = group * QUANT_GROUP_SIZE
            front, back = _load_group(at(x, (row, first_input)), inputs - first_input)
            scale = max(_activation_range(front, back) / _MAX_ACTIVATION, _TINY)
            front_codes = round_to_nearest(front * splat(1 / scale))
            back_codes = round_to_nearest(back * splat(1 / scale))

            words = at(out, (row, group))
            store_int8(words, front_codes)
            store_int8(at(words, LANES // 4), back_codes)
            floats = cast(words, np.float32)
            floats[SCALE_WORD] = scale
            front_sum = reduce_sum(front_codes)
            back_sum = reduce_sum(back_codes)
            floats[SUM_WORD] = scale * (front_sum + back_sum)
            floats[HALF_SUM_WORDS] = scale * front_sum
            floats[HALF_SUM_WORDS + 1] = scale * back_sum
    return out


@helper
def _activation_range(front: Vector, back: Vector) -> float:
    """Return the largest magnitude in a group, among its values and the sums of its neighbours."""
    front_pairs = front + swap_neighbours(front)
    back_pairs = back + swap_neighbours(back)
    highest = maximum(maximum(front, back), maximum(front_pairs, back_pairs))
    lowest = minimum(minimum(front, back), minimum(front_pairs, back_pairs))
    return _abs_max(highest, lowest)


@helper
def _quantize_group(
    values: Pointer,
    count: int,
    bits: int,
    codes: Pointer,
    scale_address: Pointer,
    zero_point_address: Pointer,
) -> None:
    """Quantize one output's group of `count` weights, and store its codes, scale and zero point."""
    front, back = _load_group(values, count)
    if bits == 8:
        # The maximum ignores NaNs. Adding 0 times the sum keeps a broken weight from being hidden.
        exact_scale = _abs_max(front, back) / 126.5 + 0 * reduce_sum(front + back)
        scale = _store_bfloat16(scale_address, exact_scale)
        zero_point = _store_bfloat16(zero_point_address, -128 * scale)
    else:
        exact_scale, exact_zero_point = _fit_group(front, back, (1 << bits) - 1)
        scale = _store_bfloat16(scale_address, exact_scale)
        zero_point = _store_bfloat16(zero_point_address, exact_zero_point)
    for k in range(count):
        code = round((values[k] - zero_point) / max(scale, _TINY))
        codes[k] = min(max(code, 0), (1 << bits) - 1)


@helper
def _fit_group(front: Vector, back: Vector, largest_code: int) -> tuple[float, float]:
    """Return the scale and zero point with the least squared error for a group, among a few candidates.

    Each candidate rounds the group to codes, and then fits a line from codes to values by least squares.
    """
    lowest = -reduce_max(splat(0) - minimum(front, back))
    highest = reduce_max(maximum(front, back))
    middle = (lowest + highest) / 2
    mean = reduce_sum(front + back) / QUANT_GROUP_SIZE

    best_gain = 0.0
    scale = 0.0
    zero_point = mean
    for extra_intervals in _EXTRA_INTERVALS:
        inverse_scale = splat((largest_code + extra_intervals) / max(highest - lowest, _TINY))
        front_codes = _nearest_codes((front - splat(middle)) * inverse_scale, largest_code)
        back_codes = _nearest_codes((back - splat(middle)) * inverse_scale, largest_code)
        code_sum = reduce_sum(front_codes + back_codes)
        code_squares = reduce_sum(front_codes * front_codes + back_codes * back_codes)
        # Both are sums over the group, not means.
        variance = code_squares - code_sum * code_sum / QUANT_GROUP_SIZE
        covariance = reduce_sum(front_codes * front + back_codes * back) - code_sum * mean
        slope = covariance / max(variance, _TINY)
        gain = slope * covariance  # the part of the squared error that this line removes
        if variance > 0 and gain > best_gain:
            best_gain = gain
            scale = slope
            zero_point = mean - scale * code_sum / QUANT_GROUP_SIZE
    return scale, zero_point


@helper
def _nearest_codes(centred: Vector, largest_code: int) -> Vector:
    """Round values that are centred on 0, in units of the scale, to codes from 0 to `largest_code`."""
    codes = round_to_nearest(centred + splat(largest_code / 2))
    return minimum(maximum(codes, splat(0)), splat(largest_code))


@helper
def _store_bfloat16(address: Pointer, value: float) -> float:
    """Store the nearest bfloat16 to `value`, and return what was stored."""
    address[0] = (np.float32(value).view(np.uint32) + 0x8000) >> 16
    return read(address)


@helper
def _load_group(values: Pointer, count: int) -> tuple[Vector, Vector]:
    """Load a quantization group as two vectors, padded with zeros beyond `count`."""
    return load(values, count, 0), load(at(values, LANES), max(count - LANES, 0), 0)


@helper
def _abs_max(front: Vector, back: Vector) -> float:
    """Return the largest magnitude in a group."""
    return reduce_max(maximum(maximum(front, back), splat(0) - minimum(front, back)))
