"""Dispatches a matmul by its weight's format, for callers in Python and in Numba alike."""

from typing import Any

import numpy as np
from numba.extending import overload

from leadout.kernels.cpu import matmul, quantized_matmul

Array = np.ndarray
# An integer weight is (flat bytes, table of parts, outputs). Any other is (panels, scales, headers, outputs).
# Numba compiles for those types, so the dispatch costs nothing there.
PackedWeight = tuple[Any, ...]


def multiply(x: Array, segments: Array, weight: PackedWeight, threads: int) -> Array:
    """Compute x @ weight.T for each segment: [rows, inputs] -> [rows, outputs, perhaps padded]."""
    if weight[0].ndim == 1:
        return quantized_matmul.multiply(x, segments, *weight, threads)
    return matmul.multiply(x, segments, *weight, threads)


# Numba requires this signature to equal the lambda's, so it cannot be annotated.
@overload(multiply)
def _multiply_in_numba(x, segments, weight, threads):  # type: ignore[no-untyped-def]
    is_quantized = weight[0].ndim == 1
    chosen = quantized_matmul.multiply if is_quantized else matmul.multiply
    return lambda x, segments, weight, threads: chosen(x, segments, *weight, threads)
