"""Dispatches a matmul by its weight's format, for callers in Python and in Numba alike."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from leadout.kernels.cpu import matmul, quantized_matmul

Array = np.ndarray
# (panels, format, outputs). The format is the number of bits for an integer weight, and otherwise the
# scales or None. Numba compiles for its type, so the dispatch costs nothing there.
PackedWeight = tuple[Array, Any, int]


def multiply(x: Array, segments: Array, weight: PackedWeight, threads: int) -> Array:
    """Compute x @ weight.T for each segment: [rows, inputs] -> [rows, outputs padded to whole panels]."""
    if isinstance(weight[1], int):
        return quantized_matmul.multiply(x, segments, *weight, threads)
    return matmul.multiply(x, segments, *weight, threads)


# Numba requires this signature to equal the lambda's, so it cannot be annotated.
@overload(multiply)
def _multiply_in_numba(x, segments, weight, threads):  # type: ignore[no-untyped-def]
    is_quantized = isinstance(weight[1], types.Integer)
    chosen = quantized_matmul.multiply if is_quantized else matmul.multiply
    return lambda x, segments, weight, threads: chosen(x, segments, *weight, threads)
