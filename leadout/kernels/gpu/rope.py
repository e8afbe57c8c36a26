"""RoPE, fused with QK norm and the write to the KV cache. `attention.py` describes the cache's layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.fused_ops import HeadNorm
from leadout.kernels.gpu.attention import attention_dtype
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import saturating_store
from leadout.kernels.interface import KVPages

_ELEMENTS_PER_PROGRAM = 1024
_PAGE_SIZE = tl.constexpr(PAGE_SIZE)


def rope_and_cache(
    gpu: Gpu, qkv: Tensor, norm: HeadNorm | None, cos_sin: Tensor, slots: Tensor, pages: KVPages | None
) -> Tensor:
    """Apply any norm and RoPE, cache keys and values, and return the queries in attention's dtype.

    `qkv` is [tokens, heads + 2 * KV heads, head size], and the result is [tokens, heads, head size].
    """
    num_tokens, all_heads, head_size = qkv.shape
    key_cache = None
    value_cache = None
    kv_heads = 0
    dtype = torch.float32
    if pages is not None:
        key_cache, value_cache = pages
        kv_heads = key_cache.shape[1]
        dtype = attention_dtype(pages)
    heads = all_heads - 2 * kv_heads
    queries = gpu.empty(num_tokens, heads, head_size, dtype=dtype)
    block_d = triton.next_power_of_2(head_size)
    block_rows = max(_ELEMENTS_PER_PROGRAM // block_d, 1)
    gpu.launch(_rope_and_cache_kernel, triton.cdiv(num_tokens * all_heads, block_rows))(
        qkv,
        qkv.stride(0),
        qkv.stride(1),
        None if norm is None else norm.weight.contiguous(),
        0.0 if norm is None else norm.eps,
        cos_sin,
        slots,
        queries,
        key_cache,
        value_cache,
        num_tokens,
        HEADS=heads,
        KV_HEADS=kv_heads,
        NORMED_HEADS=0 if norm is None else len(norm.weight),
        HEAD_SIZE=head_size,
        HALF_ROTARY=cos_sin.shape[1] // 2,
        BLOCK_ROWS=block_rows,
        BLOCK_D=block_d,
    )
    return queries


# One binary however `qkv` lies in memory, since another could add it up in another order.
@triton.jit(do_not_specialize=["qkv", "token_stride", "head_stride", "slots", "num_tokens"])
def _rope_and_cache_kernel(
    qkv: tensor,
    token_stride: tensor,
    head_stride: tensor,
    norm_weight: tensor,
    eps: tensor,
    cos_sin: tensor,
    slots: tensor,
    queries: tensor,
    key_cache: tensor,
    value_cache: tensor,
    num_tokens: tensor,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    NORMED_HEADS: constexpr,
    HEAD_SIZE: constexpr,
    HALF_ROTARY: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_D: constexpr,
) -> None:
    """Grid: (tiles of rows,), where a row is one head of one token: a query, a key or a value."""
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    token = row // (HEADS + 2 * KV_HEADS)
    head = row % (HEADS + 2 * KV_HEADS)
    mask = (token < num_tokens) & (column < HEAD_SIZE)
    is_value = head >= HEADS + KV_HEADS
    source = qkv + token.to(tl.int64) * token_stride + head * head_stride
    x = tl.load(source + column, mask, 0.0).to(tl.float32)
    if NORMED_HEADS:
        # Heads that are not normalized get factors of 1.
        is_normed = head < NORMED_HEADS
        inverse_rms = tl.where(is_normed, tl.rsqrt(tl.sum(x * x, 1)[:, None] / HEAD_SIZE + eps), 1.0)
        gains = norm_weight + head * HEAD_SIZE
        x = x * inverse_rms * tl.load(gains + column, mask & is_normed, 1.0)

    if HALF_ROTARY:
        # Elements that are not rotated get a cosine of 1 and a sine of 0.
        is_rotated = mask & ~is_value & (column < 2 * HALF_ROTARY)
        cos_pointers = cos_sin + token * 2 * HALF_ROTARY + column % HALF_ROTARY
        partner_column = (column + HALF_ROTARY) % (2 * HALF_ROTARY)
        partner = tl.load(source + partner_column, is_rotated, 0.0).to(tl.float32)
        if NORMED_HEADS:
            partner = partner * inverse_rms * tl.load(gains + partner_column, is_rotated & is_normed, 1.0)
        cos = tl.load(cos_pointers, is_rotated, 1.0)
        sin = tl.load(cos_pointers + HALF_ROTARY, is_rotated, 0.0)
        x = x * cos + tl.where(column < HALF_ROTARY, -partner, partner) * sin
    saturating_store(queries + (token * HEADS + head) * HEAD_SIZE + column, x, mask & (head < HEADS))

    if KV_HEADS:
        slot = tl.load(slots + token, token < num_tokens, -1)
        is_cached = mask & (head >= HEADS) & (slot >= 0)  # a padding token has no slot
        page = slot // _PAGE_SIZE
        kv_head = (head - HEADS) % KV_HEADS
        offsets = ((page * KV_HEADS + kv_head) * _PAGE_SIZE + slot % _PAGE_SIZE) * HEAD_SIZE + column
        saturating_store(key_cache + offsets, x, is_cached & ~is_value)
        saturating_store(value_cache + offsets, x, is_cached & is_value)
