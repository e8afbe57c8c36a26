"""RoPE, the KV cache and attention against torch and transformers, and bit for bit in other batches."""

import math
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.testing import assert_close
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import AttentionParams, Batch
from tests.kernels.common import FLOAT8, FLOAT8_VALUES, on_cpu_and_reference, seeds

SCALE = 0.3
FULL_CAUSAL = AttentionParams(SCALE)


class Tokens(NamedTuple):
    """One sequence's inputs to attention."""

    qkv: torch.Tensor  # [length, heads + 2 * KV heads, head size]
    cos_sin: torch.Tensor  # [length, rotary dim]


def attend_in_chunks(kernels, sequences, kv_heads, cache_dtype, chunk, params=FULL_CAUSAL):
    """Run the sequences side by side, `chunk` tokens a pass, on scattered pages. Returns their outputs."""
    lengths = [len(sequence.qkv) for sequence in sequences]
    head_size = sequences[0].qkv.shape[2]
    pages_per_sequence = math.ceil(max(lengths) / PAGE_SIZE)
    page_tables = torch.randperm(len(sequences) * pages_per_sequence).view(-1, pages_per_sequence)
    pages = kernels.allocate_pages(page_tables.numel(), kv_heads, head_size, cache_dtype)

    outputs = [[] for _ in sequences]
    for start in range(0, max(lengths), chunk):
        running = [i for i, length in enumerate(lengths) if length > start]
        spans = {i: torch.arange(start, min(start + chunk, lengths[i])) for i in running}
        query_lengths = [len(span) for span in spans.values()]
        positions = torch.cat(list(spans.values()))
        slots = [
            page_tables[i, span // PAGE_SIZE] * PAGE_SIZE + span % PAGE_SIZE for i, span in spans.items()
        ]
        starts = torch.tensor([0, *query_lengths]).cumsum(0)
        batch = Batch(positions, positions, torch.cat(slots), starts, page_tables[running])

        qkv = torch.cat([sequences[i].qkv[span] for i, span in spans.items()])
        cos_sin = torch.cat([sequences[i].cos_sin[span] for i, span in spans.items()])
        queries = kernels.rope_and_cache(qkv, cos_sin, batch, pages)
        if params.window:  # were a page before the window read, the process would crash
            batch.page_tables[:, : max(0, start - params.window + 1) // PAGE_SIZE] = 1 << 40
        attended = kernels.attend(queries, batch, pages, params)
        for i, rows in zip(running, attended.split(query_lengths), strict=True):
            outputs[i].append(rows)
    return [torch.cat(rows) for rows in outputs]


def torch_attention(tokens, kv_heads, cache_dtype):
    """Compute one sequence's causal attention with torch, doing RoPE as a complex product."""
    rotated = torch.complex(*tokens.qkv.chunk(2, -1)) * torch.complex(*tokens.cos_sin[:, None].chunk(2, -1))
    heads = torch.cat([rotated.real, rotated.imag], -1).transpose(0, 1)
    queries = heads[: -2 * kv_heads]
    keys = heads[-2 * kv_heads : -kv_heads].to(cache_dtype).float()
    values = tokens.qkv[:, -kv_heads:].transpose(0, 1).to(cache_dtype).float()
    output = scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=SCALE, enable_gqa=True)
    return output.transpose(0, 1).flatten(1)


def read_back_from_cache(kernels, values, cache_dtype):
    """Cache `values` as a lone token's value head, which attention then returns as it was stored."""
    zeros = torch.zeros_like(values)
    tokens = Tokens(torch.stack([zeros, zeros, values])[None], torch.ones(1, len(values)))
    (output,) = attend_in_chunks(kernels, [tokens], 1, cache_dtype, chunk=1)
    return output[0]


@on_cpu_and_reference
@given(
    lengths=st.lists(st.integers(1, 55), min_size=1, max_size=3),
    kv_heads=st.integers(1, 3),
    queries_per_kv=st.sampled_from([1, 3, 8]),
    head_size=st.sampled_from([2, 10, 16, 64, 72]),
    dtype=st.sampled_from([torch.float16, torch.float32]),
    chunk=st.integers(2, 20),
    seed=seeds,
)
def test_causal_attention(kernels, lengths, kv_heads, queries_per_kv, head_size, dtype, chunk, seed):
    torch.manual_seed(seed)
    sequences = []
    for length in lengths:
        angles = 7 * torch.rand(length, head_size // 2)
        qkv = torch.randn(length, (queries_per_kv + 2) * kv_heads, head_size)
        sequences.append(Tokens(qkv, torch.cat([angles.cos(), angles.sin()], -1)))

    batched = attend_in_chunks(kernels, sequences, kv_heads, dtype, chunk)
    tolerance = 2e-5 if dtype == torch.float32 else 3e-3  # a key may round the other way
    for tokens, result in zip(sequences, batched, strict=True):
        assert_close(result, torch_attention(tokens, kv_heads, dtype), atol=tolerance, rtol=0)
    for other_chunk in 1, 100:
        (alone,) = attend_in_chunks(kernels, sequences[:1], kv_heads, dtype, other_chunk)
        assert torch.equal(alone, batched[0])


@on_cpu_and_reference
@given(
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=2),
    queries_per_kv=st.sampled_from([1, 4]),
    window=st.sampled_from([0, 1, 5, 16, 17, 33]),
    causal=st.booleans(),
    feature=st.sampled_from(["sinks", "softcap"]),
    chunk=st.integers(2, 40),
    seed=seeds,
)
def test_windows_sinks_and_softcaps_match_transformers(
    kernels, lengths, queries_per_kv, window, causal, feature, chunk, seed
):
    torch.manual_seed(seed)
    kv_heads = 2
    heads = kv_heads * queries_per_kv
    sequences = [
        Tokens(torch.randn(length, heads + 2 * kv_heads, 24), torch.empty(length, 0)) for length in lengths
    ]
    layer = SimpleNamespace(num_key_value_groups=queries_per_kv, sinks=3 * torch.randn(heads), training=False)
    if feature == "softcap":
        options = {"softcap": 1.5}
        oracle = modeling_gemma2.eager_attention_forward
    else:
        options = {"sinks": layer.sinks}
        oracle = modeling_gpt_oss.eager_attention_forward
    params = AttentionParams(SCALE, window, causal, **options)

    batched = attend_in_chunks(kernels, sequences, kv_heads, torch.float32, chunk, params)
    for tokens, result in zip(sequences, batched, strict=True):
        key = torch.arange(len(tokens.qkv))
        query = key[:, None]
        visible = key <= query if causal else key // chunk <= query // chunk
        if window:
            visible &= (query - key).abs() < window
        mask = torch.where(visible, 0, -torch.inf)[None, None]
        queries, keys, values = tokens.qkv.transpose(0, 1)[None].split([heads, kv_heads, kv_heads], 1)
        expected, _ = oracle(layer, queries, keys, values, mask, scaling=SCALE, **options)
        assert_close(result, expected[0].flatten(1), atol=2e-5, rtol=0)

    # Without causality, the chunks decide which keys a query sees.
    other_chunks = [1, 100] if causal else [chunk]
    for other_chunk in other_chunks:
        (alone,) = attend_in_chunks(kernels, sequences[:1], kv_heads, torch.float32, other_chunk, params)
        assert torch.equal(alone, batched[0])


@on_cpu_and_reference
@pytest.mark.parametrize("rotary_dim", [0, 6, 20])
def test_partial_rope_with_queries_and_keys_in_one_call_or_in_two(kernels, rotary_dim):
    qkv = torch.randn(5, 8, 20)  # 4 query heads, 2 key heads and 2 value heads
    cos_sin = torch.randn(5, rotary_dim)
    positions = torch.arange(5)
    batch = Batch(positions, positions, positions, torch.tensor([0, 5]), torch.tensor([[0]]))

    half = rotary_dim // 2
    rotation = torch.complex(cos_sin[:, None, :half], cos_sin[:, None, half:])
    rotated = torch.complex(qkv[:, :6, :half], qkv[:, :6, half:rotary_dim]) * rotation
    rotated_qkv = qkv.clone()
    rotated_qkv[:, :6, :rotary_dim] = torch.cat([rotated.real, rotated.imag], -1)
    no_rotation = torch.tensor([[1.0] * 10 + [0.0] * 10])
    expected = torch_attention(Tokens(rotated_qkv, no_rotation), 2, torch.float32)

    pages_of_one_call = kernels.allocate_pages(1, 2, 20, torch.float32)
    pages_of_two_calls = kernels.allocate_pages(1, 2, 20, torch.float32)
    queries = kernels.rope_and_cache(qkv, cos_sin, batch, pages_of_one_call)
    assert torch.equal(kernels.rope_and_cache(qkv[:, :4], cos_sin, batch, None), queries)
    assert kernels.rope_and_cache(qkv[:, 4:], cos_sin, batch, pages_of_two_calls).shape == (5, 0, 20)
    for pages in pages_of_one_call, pages_of_two_calls:
        assert_close(kernels.attend(queries, batch, pages, FULL_CAUSAL), expected)


@on_cpu_and_reference
def test_a_float16_cache_rounds_to_nearest_and_saturates(kernels):
    values = torch.tensor([1e9, -1e9, 65519.0, 1 + 2**-11, 1 + 3 * 2**-11, 3e-6, -3e-8, 0.1])
    expected = values.clamp(-65504, 65504).half().float()
    assert torch.equal(read_back_from_cache(kernels, values, torch.float16), expected)


@on_cpu_and_reference
def test_an_fp8_cache_rounds_to_nearest_and_saturates(kernels):
    exact = FLOAT8_VALUES.unique()
    ties = (exact[1:] + exact[:-1]) / 2
    too_large = torch.tensor([1e9, -1e9, 470.0])
    all_values = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), too_large])
    for values in all_values.split(256):
        expected = values.clamp(-448, 448).to(FLOAT8).float()
        assert torch.equal(read_back_from_cache(kernels, values, FLOAT8), expected)


@on_cpu_and_reference
def test_padding_changes_neither_the_real_rows_nor_the_cache(kernels):
    qkv = torch.randn(8, 8, 16)
    cos_sin = torch.randn(8, 16)

    def run(padding):
        pages = kernels.allocate_pages(3, 2, 16, torch.float16)
        for cache in pages:
            cache.zero_()
        num_tokens = 5 + padding
        batch = Batch(
            token_ids=torch.zeros(num_tokens, dtype=torch.int64),
            positions=torch.tensor([0, 1, 2, 0, 1] + [0] * padding),
            slots=torch.tensor([0, 1, 2, 32, 33] + [-1] * padding),
            starts=torch.tensor([0, 3, 5] + [5] * padding),
            page_tables=pad(torch.tensor([[0], [2]]), [0, padding, 0, padding]),
        )
        queries = kernels.rope_and_cache(qkv[:num_tokens], cos_sin[:num_tokens], batch, pages)
        return kernels.attend(queries, batch, pages, FULL_CAUSAL), pages

    plain, plain_pages = run(padding=0)
    padded, padded_pages = run(padding=3)
    assert torch.equal(padded[:5], plain)
    assert padded.isfinite().all()
    assert torch.equal(padded_pages.keys, plain_pages.keys)
    assert torch.equal(padded_pages.values, plain_pages.values)
