"""The small operations between the products, each fused into one pass over a row."""

import numpy as np
from numba import prange

from leadout.kernels.cpu.compiler import kernel
from leadout.kernels.cpu.memory import at
from leadout.kernels.cpu.vector import LANES, exp, load, splat, store, total

Array = np.ndarray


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
def gated_silu(gate_up: Array) -> Array:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = np.empty((rows, width), np.float32)
    for row in prange(rows):
        for i in range(0, width, LANES):
            gate = load(at(gate_up, (row, i)), width - i, 0)
            up = load(at(gate_up, (row, width + i)), width - i, 0)
            store(at(out, (row, i)), width - i, gate / (splat(1) + exp(splat(0) - gate)) * up)
    return out
