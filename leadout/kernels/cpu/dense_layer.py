"""Many decoder layers in one call, because Python's overhead between kernels rivals a small model's work.

It runs the same kernels as the separate calls do, so the bits are the same.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.typed import List

from leadout.kernels.cpu.activation import activate
from leadout.kernels.cpu.attention import ScalarParams, attend
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.linear import PackedWeight, multiply
from leadout.kernels.cpu.norm import add_norm, norm_heads_in_place
from leadout.kernels.cpu.rope import rope_and_cache

Array = np.ndarray
BatchArrays = tuple[Array, Array, Array, Array]  # positions, slots, starts and page tables
KVCache = tuple[Array, Array]  # keys and values
LayerWeights = tuple[
    tuple[PackedWeight, PackedWeight, PackedWeight, PackedWeight],
    tuple[Array, Array, Array, Array | None, Array | None],
    tuple[float, int, ScalarParams, int],
]


@kernel
def forward(
    x: Array,
    residual: Array,
    cos_sin: Array,
    batch: BatchArrays,
    layers: Sequence[LayerWeights],
    kv_caches: Sequence[KVCache],
    start: int,
    stop: int,
) -> Array:
    """Run `layers[start:stop]` on `x`, [tokens, hidden size], updating `residual` in place.

    `layers` and `kv_caches` come from `typed_list`. Returns the last MLP's output.
    """
    for index in range(start, stop):
        x = _forward_layer(x, residual, cos_sin, batch, layers[index], kv_caches[index])
    return x


def typed_list(items: Sequence[Any]) -> Any:
    """Put items of one Numba type in a list that a kernel takes without converting each item again.

    Only kernels may touch it. From Python, Numba would compile each of its methods at every start.
    """
    result = _list_of_one(items[0])
    for item in items[1:]:
        _append(result, item)
    return result


@kernel
def _list_of_one(item: Any) -> Any:
    items = List()
    items.append(item)
    return items


@kernel
def _append(items: Any, item: Any) -> None:
    items.append(item)


@helper
def _forward_layer(
    x: Array, residual: Array, cos_sin: Array, batch: BatchArrays, layer: LayerWeights, kv_cache: KVCache
) -> Array:
    """Run one layer on `x`, [tokens, hidden size], updating `residual` in place. Returns the MLP's output."""
    positions, slots, starts, page_tables = batch
    key_cache, value_cache = kv_cache
    matrices, vectors, scalars = layer
    qkv_proj, o_proj, gate_up_proj, down_proj = matrices
    attention_norm, mlp_norm, sinks, qkv_bias, head_norms = vectors
    eps, activation_id, params, threads = scalars
    head_size = key_cache.shape[2]

    x = add_norm(x, residual, attention_norm, eps)
    x = _linear(x, qkv_proj, threads)
    qkv = _split_heads(x, qkv_bias, head_norms, head_size, eps)
    queries = rope_and_cache(qkv, cos_sin, slots, key_cache, value_cache)
    x = attend(queries, positions, starts, page_tables, key_cache, value_cache, sinks, params, threads)
    x = _linear(x, o_proj, threads)

    x = add_norm(x, residual, mlp_norm, eps)
    x = _linear(x, gate_up_proj, threads)
    x = activate(x, activation_id, True)
    return _linear(x, down_proj, threads)


@helper
def _linear(x: Array, weight: PackedWeight, threads: int) -> Array:
    """Compute x @ weight.T: [tokens, inputs] -> [tokens, outputs]."""
    single_segment = np.zeros((1, 3), np.int64)
    single_segment[0, 2] = len(x)
    padded = multiply(x, single_segment, weight, threads)
    outputs = weight[-1]
    if padded.shape[1] == outputs:
        return padded
    return padded[:, :outputs].copy()


@helper
def _split_heads(x: Array, bias: Array | None, norms: Array | None, head_size: int, eps: float) -> Array:
    """View the QKV projection as [tokens, heads, head size], and apply any bias and QK norm in place."""
    if bias is not None:
        for token in range(len(x)):
            for i in range(len(bias)):
                x[token, i] += bias[i]
    heads = x.reshape(len(x), -1, head_size)
    if norms is not None:
        norm_heads_in_place(heads, norms, eps)
    return heads
