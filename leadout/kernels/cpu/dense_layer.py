"""A whole decoder layer in one call, because Python's overhead between kernels rivals a small model's work.

It runs the same kernels as the separate calls do, so the bits are the same.
"""

import numpy as np

from leadout.kernels.cpu.activation import activate
from leadout.kernels.cpu.attention import ScalarParams, attend
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.linear import PackedWeight, multiply
from leadout.kernels.cpu.norm import add_norm, norm_heads_in_place
from leadout.kernels.cpu.rope import rope_and_cache

Array = np.ndarray


@kernel
def forward(
    x: Array,
    residual: Array,
    cos_sin: Array,
    batch: tuple[Array, Array, Array, Array],
    kv_cache: tuple[Array, Array],
    matrices: tuple[PackedWeight, PackedWeight, PackedWeight, PackedWeight],
    vectors: tuple[Array, Array, Array, Array | None, Array | None],
    scalars: tuple[float, int, ScalarParams, int],
) -> Array:
    """Run one layer on `x`, [tokens, hidden size], updating `residual` in place. Returns the MLP's output."""
    positions, slots, starts, page_tables = batch
    key_cache, value_cache = kv_cache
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
    outputs = weight[2]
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
