"""A dense layer in one call, because Python's work between the kernels rivals a small model's own.

It runs the same kernels as the separate calls do, so the bits are the same.
"""

import numpy as np

from leadout.kernels.cpu import attention, rows
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.product import Packed, multiply

Array = np.ndarray


@kernel
def dense_layer(
    x: Array,
    residual: Array,
    rotation: Array,
    batch: tuple[Array, Array, Array, Array],
    pages: tuple[Array, Array],
    matrices: tuple[Packed, Packed, Packed, Packed],
    vectors: tuple[Array, Array, Array, Array | None, Array | None],
    numbers: tuple[float, int, tuple[float, int, bool, float], int],
) -> Array:
    (positions, slots, starts, page_tables), (keys, values) = batch, pages
    (qkv, out, gate_up, down), (eps, gating, sight, threads) = matrices, numbers
    attention_norm, mlp_norm, sinks, qkv_bias, head_norms = vectors

    x = _linear(rows.add_norm(x, residual, attention_norm, eps), qkv, threads)
    heads = _as_heads(x, qkv_bias, head_norms, keys.shape[2], eps)
    queries = attention.rope_and_cache(heads, rotation, slots, keys, values)
    x = attention.attend(queries, positions, starts, page_tables, keys, values, sinks, sight, threads)
    x = _linear(rows.add_norm(_linear(x, out, threads), residual, mlp_norm, eps), gate_up, threads)
    return _linear(rows.activate(x, gating, True), down, threads)


@helper
def _linear(x: Array, weight: Packed, threads: int) -> Array:
    one_group = np.zeros((1, 3), np.int64)
    one_group[0, 2] = len(x)
    padded = multiply(x, one_group, weight, threads)
    return padded if padded.shape[1] == weight[2] else padded[:, : weight[2]].copy()


@helper
def _as_heads(x: Array, bias: Array | None, norms: Array | None, head_size: int, eps: float) -> Array:
    if bias is not None:
        for row in range(len(x)):
            for i in range(len(bias)):
                x[row, i] += bias[i]
    heads = x.reshape(len(x), -1, head_size)
    if norms is not None:
        rows.norm_in_place(heads, norms, eps)
    return heads
