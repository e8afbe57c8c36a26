"""RoPE, fused with the write to the KV cache. `attention.py` describes the cache's layout."""

import numpy as np
from numba import prange

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.formats import write
from leadout.kernels.cpu.memory import Pointer, at

Array = np.ndarray


@kernel
def rope_and_cache(qkv: Array, cos_sin: Array, slots: Array, key_cache: Array, value_cache: Array) -> Array:
    """Rotate queries and keys, cache keys and values, and return the queries.

    `qkv` is [tokens, heads + 2 * KV heads, head size], and the result is [tokens, heads, head size].
    """
    num_tokens, all_heads, head_size = qkv.shape
    kv_heads = key_cache.shape[1]
    heads = all_heads - 2 * kv_heads
    half = cos_sin.shape[1] // 2
    queries = np.empty((num_tokens, heads, head_size), np.float32)
    for token in prange(num_tokens):
        token_cos_sin = at(cos_sin, token)
        for head in range(heads):
            _rotate(at(qkv, (token, head)), head_size, token_cos_sin, half, at(queries, (token, head)), 1)
        if kv_heads > 0 and slots[token] >= 0:  # a padding token has no slot
            page, offset = divmod(slots[token], PAGE_SIZE)
            for head in range(kv_heads):
                key = at(qkv, (token, heads + head))
                value = at(qkv, (token, heads + kv_heads + head))
                _rotate(
                    key, head_size, token_cos_sin, half, at(key_cache, (page, head, 0, offset)), PAGE_SIZE
                )
                for i in range(head_size):
                    write(at(value_cache, (page, head, offset, i)), value[i])
    return queries


@helper
def _rotate(x: Pointer, head_size: int, cos_sin: Pointer, half: int, out: Pointer, out_stride: int) -> None:
    """Apply NeoX-style RoPE to the first 2 * half elements of one head, and copy the rest."""
    for i in range(half):
        cos = cos_sin[i]
        sin = cos_sin[half + i]
        write(at(out, i * out_stride), x[i] * cos - x[half + i] * sin)
        write(at(out, (half + i) * out_stride), x[half + i] * cos + x[i] * sin)
    for i in range(2 * half, head_size):
        write(at(out, i * out_stride), x[i])
