"""Activation functions, plain and gated."""

import math

import numpy as np
from numba import prange

from leadout.kernels.constants import CLAMP_LIMIT, CLAMP_SLOPE
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import Pointer, at
from leadout.kernels.cpu.vector import LANES, exp, load, maximum, minimum, splat, store, tanh

Array = np.ndarray

# The kernel takes a number, since strings are slow in Numba.
ACTIVATION_IDS = {"silu": 0, "gelu_tanh": 1, "clamped": 2, "sigmoid": 3, "tanh": 4}
_GELU_TANH = ACTIVATION_IDS["gelu_tanh"]
_CLAMPED = ACTIVATION_IDS["clamped"]
_SIGMOID = ACTIVATION_IDS["sigmoid"]
_TANH = ACTIVATION_IDS["tanh"]

# GELU's tanh approximation equals x * sigmoid(_GELU_SLOPE * (x + _GELU_CUBIC * x^3)).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@kernel
def activate(x: Array, activation_id: int, gated: bool) -> Array:
    """Apply an activation to `x`, [tokens, width].

    If `gated`, `x` is [tokens, 2 * width], and the second half multiplies the activation of the first.
    """
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = np.empty((len(x), width), np.float32)
    for token in prange(len(x)):
        _activate_row(at(x, token), width, activation_id, gated, at(out, token))
    return out


@helper
def _activate_row(row: Pointer, width: int, activation_id: int, gated: bool, out: Pointer) -> None:
    one = splat(1)
    limit = splat(CLAMP_LIMIT)
    for i in range(0, width, LANES):
        x = load(at(row, i), width - i, 0)
        up = load(at(row, width + i), width - i, 0) if gated else one
        # Every activation but tanh is x * sigmoid(logit), for some x and logit. As they stand, it is SiLU.
        logit = x
        if activation_id == _GELU_TANH:
            logit = splat(_GELU_SLOPE) * (x + splat(_GELU_CUBIC) * x * x * x)
        elif activation_id == _CLAMPED:
            x = minimum(x, limit)
            up = minimum(maximum(up, splat(-CLAMP_LIMIT)), limit) + one
            logit = splat(CLAMP_SLOPE) * x
        elif activation_id == _SIGMOID:
            x = one
        activated = tanh(x) if activation_id == _TANH else x / (one + exp(splat(0) - logit))
        store(at(out, i), width - i, activated * up)
