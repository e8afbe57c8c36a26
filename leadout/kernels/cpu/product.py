"""Chooses the matrix product that reads a weight, for callers in Python and in Numba alike."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from leadout.kernels.cpu import integer, matmul

Array = np.ndarray
# Panels; then their bits if they are rounded, or else their scales or None; then the number of outputs.
Packed = tuple[Array, Any, int]


def multiply(x: Array, groups: Array, weight: Packed, threads: int) -> Array:
    return (integer if isinstance(weight[1], int) else matmul).multiply(x, groups, *weight, threads)


@overload(multiply)
def _(x, groups, weight, threads):  # type: ignore[no-untyped-def]  # Numba compares it with the lambda's
    chosen = (integer if isinstance(weight[1], types.Integer) else matmul).multiply
    return lambda x, groups, weight, threads: chosen(x, groups, *weight, threads)
