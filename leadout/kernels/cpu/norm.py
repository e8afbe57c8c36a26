"""RMS norms, a row at a time."""

import numpy as np
from numba import prange

from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import Pointer, at
from leadout.kernels.cpu.vector import LANES, load, reduce_sum, splat, store

Array = np.ndarray


@kernel
def add_norm(x: Array, residual: Array, weight: Array, eps: float) -> Array:
    """Add `x` to `residual` in place, and return the RMS norm of the sum. All are [tokens, hidden size]."""
    num_tokens, width = x.shape
    out = np.empty((num_tokens, width), np.float32)
    for token in prange(num_tokens):
        squares = splat(0)
        for i in range(0, width, LANES):
            summed = load(at(x, (token, i)), width - i, 0) + load(at(residual, (token, i)), width - i, 0)
            store(at(residual, (token, i)), width - i, summed)
            squares = squares + summed * summed
        scale = splat(1 / np.sqrt(reduce_sum(squares) / width + eps))
        for i in range(0, width, LANES):
            normed = load(at(residual, (token, i)), width - i, 0) * scale
            store(at(out, (token, i)), width - i, normed * load(at(weight, i), width - i, 0))
    return out


@kernel
def norm_heads_in_place(x: Array, weight: Array, eps: float) -> None:
    """RMS-normalize the first heads of `x`, [tokens, heads, size], with `weight`, [normed heads, size]."""
    normed_heads, size = weight.shape
    for token in prange(len(x)):
        for head in range(normed_heads):
            values = at(x, (token, head))
            scale = splat(1 / np.sqrt(sum_of_squares(values, size) / size + eps))
            for i in range(0, size, LANES):
                normed = load(at(values, i), size - i, 0) * scale
                store(at(values, i), size - i, normed * load(at(weight, (head, i)), size - i, 0))


@helper
def sum_of_squares(values: Pointer, count: int) -> float:
    squares = splat(0)
    for i in range(0, count, LANES):
        vector = load(at(values, i), count - i, 0)
        squares = squares + vector * vector
    return reduce_sum(squares)
