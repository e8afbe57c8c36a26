"""The small operations between the products, each fused into one pass over a row."""

import math
from typing import Any

import numpy as np
from numba import prange

from leadout.kernels.constants import CLAMP_LIMIT, CLAMP_SLOPE
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import at
from leadout.kernels.cpu.vector import LANES, exp, load, maximum, minimum, splat, store, tanh, total

Array = np.ndarray
KINDS = {"silu": 0, "gelu_tanh": 1, "clamped": 2, "sigmoid": 3, "tanh": 4}
_SILU, _GELU_TANH, _CLAMPED, _SIGMOID, _TANH = KINDS.values()
_GELU_SLOPE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


@kernel
def add_norm(x: Array, residual: Array, weight: Array, eps: float) -> Array:
    rows, width = x.shape
    out = np.empty((rows, width), np.float32)
    for row in prange(rows):
        squares = splat(0)
        for i in range(0, width, LANES):
            summed = load(at(x, (row, i)), width - i, 0) + load(at(residual, (row, i)), width - i, 0)
            store(at(residual, (row, i)), width - i, summed)
            squares = squares + summed * summed
        scale = splat(1 / np.sqrt(total(squares) / width + eps))
        for i in range(0, width, LANES):
            normed = load(at(residual, (row, i)), width - i, 0) * scale * load(at(weight, i), width - i, 0)
            store(at(out, (row, i)), width - i, normed)
    return out


@kernel
def norm_in_place(x: Array, weight: Array, eps: float) -> None:
    heads, size = weight.shape
    for token in prange(len(x)):
        for head in range(heads):
            values = at(x, (token, head))
            scale = splat(1 / np.sqrt(sum_of_squares(values, size) / size + eps))
            for i in range(0, size, LANES):
                normed = load(at(values, i), size - i, 0) * scale * load(at(weight, (head, i)), size - i, 0)
                store(at(values, i), size - i, normed)


@helper
def sum_of_squares(values: Any, count: int) -> float:
    squares = splat(0)
    for i in range(0, count, LANES):
        some = load(at(values, i), count - i, 0)
        squares = squares + some * some
    return total(squares)


@kernel
def activate(x: Array, kind: int, gated: bool) -> Array:
    """If `gated`, the second half of each row multiplies the activation of the first."""
    rows, width = len(x), x.shape[1] // 2 if gated else x.shape[1]
    out = np.empty((rows, width), np.float32)
    for row in prange(rows):
        _activate_row(at(x, row), width, kind, gated, at(out, row))
    return out


@helper
def _activate_row(row: Any, width: int, kind: int, gated: bool, out: Any) -> None:
    one, limit = splat(1), splat(CLAMP_LIMIT)
    for i in range(0, width, LANES):
        x, up = load(at(row, i), width - i, 0), load(at(row, width + i), width - i, 0) if gated else one
        logit = x  # all but tanh are something times sigmoid(logit)
        if kind == _GELU_TANH:
            logit = splat(_GELU_SLOPE) * (x + splat(_GELU_CUBIC) * x * x * x)
        elif kind == _CLAMPED:
            x, up = minimum(x, limit), minimum(maximum(up, splat(-CLAMP_LIMIT)), limit) + one
            logit = splat(CLAMP_SLOPE) * x
        elif kind == _SIGMOID:
            x = one
        store(at(out, i), width - i, (tanh(x) if kind == _TANH else x / (one + exp(splat(0) - logit))) * up)
