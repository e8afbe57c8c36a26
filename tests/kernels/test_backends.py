"""Each back end against plain formulas or the reference, and bit for bit against itself in other batches."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention, silu
from torch.testing import assert_close
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.interface import AttentionParams, Batch
from leadout.kernels.reference import ReferenceKernels

backends = pytest.mark.parametrize(
    "kernels", [CpuKernels(), ReferenceKernels(torch.device("cpu"))], ids=["cpu", "reference"]
)
seeds = st.integers(0, 2**31)
FLOAT8_VALUES = torch.arange(256).byte().view(torch.float8_e4m3fn).float().nan_to_num()
ACTIVATIONS = {
    "silu": silu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
PLAIN_SIGHT = AttentionParams(0.3)


def assert_batch_invariant(function, *inputs):
    together = function(*(x.clone() for x in inputs))
    for rows in slice(0, 1), slice(-1, None), slice(len(together) // 2, None):
        assert torch.equal(function(*(x[rows].clone() for x in inputs)), together[rows])


@backends
@given(
    rows=st.integers(1, 14) | st.integers(45, 110),
    inputs=st.integers(1, 70) | st.integers(1020, 2100),
    outputs=st.integers(1, 200),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    seed=seeds,
)
def test_linear_and_embed(kernels, rows, inputs, outputs, dtype, seed):
    torch.manual_seed(seed)
    weight, x = torch.randn(outputs, inputs).to(dtype), torch.randn(rows, inputs)
    matrix, ids = kernels.pack(weight), torch.randint(outputs, [rows])
    assert_close(kernels.linear(x, matrix), (x.double() @ weight.double().T).float(), atol=5e-4, rtol=1e-5)
    assert_batch_invariant(lambda x: kernels.linear(x, matrix), x)
    assert torch.equal(kernels.embed(ids, matrix), weight[ids].float())


@backends
@given(
    rows=st.integers(1, 20),
    inputs=st.integers(1, 300) | st.integers(1020, 1300),
    outputs=st.integers(1, 70),
    blocked=st.booleans(),
    seed=seeds,
)
def test_float8_weights_stay_one_byte_and_are_multiplied_by_their_scales(
    kernels, rows, inputs, outputs, blocked, seed
):
    torch.manual_seed(seed)
    weight = FLOAT8_VALUES[torch.randint(len(FLOAT8_VALUES), [outputs, inputs])]
    scales = torch.rand(outputs, math.ceil(inputs / 128) if blocked else 1) / 100
    widened = weight * (scales.repeat_interleave(128, 1)[:, :inputs] if blocked else scales)
    matrix = kernels.pack(weight.to(torch.float8_e4m3fn), scales)
    x, ids = torch.randn(rows, inputs), torch.randint(outputs, [rows])
    assert matrix.data.itemsize == 1
    assert_close(kernels.linear(x, matrix), (x.double() @ widened.double().T).float(), atol=5e-4, rtol=1e-5)
    assert_batch_invariant(lambda x: kernels.linear(x, matrix), x)
    assert torch.equal(kernels.embed(ids, matrix), widened[ids])


@backends
@given(rows=st.integers(1, 9), width=st.integers(1, 100), seed=seeds)
def test_add_norm(kernels, rows, width, seed):
    torch.manual_seed(seed)
    x, residual, weight = torch.randn(rows, width), torch.randn(rows, width), torch.randn(width)
    assert_batch_invariant(lambda x, residual: kernels.add_norm(x, residual, weight, 1e-5), x, residual)
    total = x + residual
    assert_close(kernels.add_norm(x, residual, weight, 1e-5), rms_norm(total, [width], weight, 1e-5))
    assert torch.equal(residual, total)


@backends
@given(
    rows=st.integers(1, 9),
    normed=st.integers(1, 3),
    copied=st.integers(0, 2),
    size=st.integers(1, 70),
    seed=seeds,
)
def test_norm_of_heads(kernels, rows, normed, copied, size, seed):
    torch.manual_seed(seed)
    wide, weight = torch.randn(rows, normed + copied, 2 * size), torch.randn(normed, size)
    x = wide.clone()[..., :size]
    expected = torch.cat([rms_norm(x[:, :normed], [size], eps=1e-5) * weight, x[:, normed:]], 1)
    assert_close(kernels.norm(x, weight, 1e-5), expected)
    assert torch.equal(x, wide[..., :size])
    assert_batch_invariant(lambda x: kernels.norm(x, weight, 1e-5), x)


@backends
@given(
    rows=st.integers(1, 9), width=st.integers(1, 100), spread=st.sampled_from([1e-4, 1, 10, 300]), seed=seeds
)
def test_activations_and_gatings(kernels, rows, width, spread, seed):
    torch.manual_seed(seed)
    gate_up = spread * torch.randn(rows, 2 * width)
    gate, up = gate_up.chunk(2, -1)
    for name, function in ACTIVATIONS.items():
        tolerance = 0 if name == "tanh" else 1e-6  # a softcap magnifies the errors of tanh near 0
        assert_close(kernels.activate(gate, name), function(gate.double()).float(), atol=tolerance, rtol=1e-6)
        assert_batch_invariant(partial(kernels.activate, activation=name), gate)
    gpt_oss, interleaved = SimpleNamespace(alpha=1.702, limit=7.0), torch.stack([gate, up], -1).flatten(1)
    expected = {name: ACTIVATIONS[name](gate.double()).float() * up for name in ("silu", "gelu_tanh")}
    expected["clamped"] = modeling_gpt_oss.GptOssExperts._apply_gate(gpt_oss, interleaved)
    for name, result in expected.items():
        assert_close(kernels.gated(gate_up, name), result, atol=1e-5 * max(1, spread / 10), rtol=2e-6)
        assert_batch_invariant(partial(kernels.gated, gating=name), gate_up)


def attend_in_passes(kernels, sequences, kv_heads, dtype, chunk, sight=PLAIN_SIGHT):
    """Feeds the sequences of (qkv, rotation) side by side, `chunk` tokens at a time, on scattered pages."""
    width = max(math.ceil(len(qkv) / PAGE_SIZE) for qkv, _ in sequences)
    tables = torch.randperm(len(sequences) * width).view(-1, width)
    pages = kernels.allocate_pages(tables.numel(), kv_heads, sequences[0][0].shape[2], dtype)
    outputs = [[] for _ in sequences]
    for start in range(0, width * PAGE_SIZE, chunk):
        spans = {i: torch.arange(len(qkv))[start : start + chunk] for i, (qkv, _) in enumerate(sequences)}
        if not (spans := {i: span for i, span in spans.items() if len(span)}):
            break
        sizes, positions = [len(span) for span in spans.values()], torch.cat([*spans.values()])
        slots = torch.cat(
            [tables[i, span // PAGE_SIZE] * PAGE_SIZE + span % PAGE_SIZE for i, span in spans.items()]
        )
        batch = Batch(positions, positions, slots, torch.tensor([0, *sizes]).cumsum(0), tables[[*spans]])
        qkv, rotation = (
            torch.cat([sequences[i][part][span] for i, span in spans.items()]) for part in (0, 1)
        )
        queries = kernels.rope_and_cache(qkv, rotation, batch, pages)
        if sight.window:  # were a page before the window read, the process would crash
            batch.page_tables[:, : max(0, start - sight.window + 1) // PAGE_SIZE] = 1 << 40
        attended = kernels.attend(queries, batch, pages, sight)
        for i, rows in zip(spans, attended.split(sizes), strict=True):
            outputs[i].append(rows)
    return [torch.cat(rows) for rows in outputs]


def plain_attention(qkv, rotation, kv_heads, dtype):
    turned = torch.complex(*qkv.chunk(2, -1)) * torch.complex(*rotation[:, None].chunk(2, -1))
    turned = torch.cat([turned.real, turned.imag], -1).transpose(0, 1)
    queries, keys, values = (
        turned[: -2 * kv_heads],
        turned[-2 * kv_heads : -kv_heads],
        qkv[:, -kv_heads:].transpose(0, 1),
    )
    keys, values = keys.to(dtype).float(), values.to(dtype).float()
    attended = scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=0.3, enable_gqa=True)
    return attended.transpose(0, 1).flatten(1)


@backends
@given(
    lengths=st.lists(st.integers(1, 55), min_size=1, max_size=3),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 3, 8]),
    head_size=st.sampled_from([2, 10, 16, 64, 72]),
    dtype=st.sampled_from([torch.float16, torch.float32]),
    chunk=st.integers(2, 20),
    seed=seeds,
)
def test_attention(kernels, lengths, kv_heads, group, head_size, dtype, chunk, seed):
    torch.manual_seed(seed)
    angles = [7 * torch.rand(length, head_size // 2) for length in lengths]
    sequences = [
        (torch.randn(len(each), (group + 2) * kv_heads, head_size), torch.cat([each.cos(), each.sin()], -1))
        for each in angles
    ]
    in_a_crowd = attend_in_passes(kernels, sequences, kv_heads, dtype, chunk)
    tolerance = 2e-5 if dtype == torch.float32 else 3e-3  # a key may round the other way
    for sequence, result in zip(sequences, in_a_crowd, strict=True):
        assert_close(result, plain_attention(*sequence, kv_heads, dtype), atol=tolerance, rtol=0)
    for other_chunk in 1, 100:
        assert torch.equal(
            attend_in_passes(kernels, sequences[:1], kv_heads, dtype, other_chunk)[0], in_a_crowd[0]
        )


@backends
@given(
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=2),
    group=st.sampled_from([1, 4]),
    window=st.sampled_from([0, 1, 5, 16, 17, 33]),
    causal=st.booleans(),
    extra=st.sampled_from(["sinks", "softcap"]),
    chunk=st.integers(2, 40),
    seed=seeds,
)
def test_each_sight_matches_transformers(kernels, lengths, group, window, causal, extra, chunk, seed):
    torch.manual_seed(seed)
    sequences = [(torch.randn(length, (group + 2) * 2, 24), torch.empty(length, 0)) for length in lengths]
    layer = SimpleNamespace(num_key_value_groups=group, sinks=3 * torch.randn(2 * group), training=False)
    extras = {"softcap": 1.5} if extra == "softcap" else {"sinks": layer.sinks}
    oracle = (modeling_gemma2 if extra == "softcap" else modeling_gpt_oss).eager_attention_forward
    sight = AttentionParams(0.3, window, causal, **extras)
    in_a_crowd = attend_in_passes(kernels, sequences, 2, torch.float32, chunk, sight)
    for (qkv, _), result in zip(sequences, in_a_crowd, strict=True):
        query, key = torch.arange(len(qkv))[:, None], torch.arange(len(qkv))
        seen = (key <= query if causal else key // chunk <= query // chunk) & (
            (query - key).abs() < (window or 99)
        )
        mask = torch.where(seen, 0, -torch.inf)[None, None]
        expected, _ = oracle(
            layer, *qkv.transpose(0, 1)[None].split([2 * group, 2, 2], 1), mask, scaling=0.3, **extras
        )
        assert_close(result, expected[0].flatten(1), atol=2e-5, rtol=0)
    for other_chunk in (1, 100) if causal else (chunk,):
        (alone,) = attend_in_passes(kernels, sequences[:1], 2, torch.float32, other_chunk, sight)
        assert torch.equal(alone, in_a_crowd[0])


@backends
@pytest.mark.parametrize("rotated", [0, 6, 20])
def test_partial_rotation_with_queries_and_cache_together_or_apart(kernels, rotated):
    qkv, rotation, positions = torch.randn(5, 8, 20), torch.randn(5, rotated), torch.arange(5)
    batch = Batch(positions, positions, positions, torch.tensor([0, 5]), torch.tensor([[0]]))
    half, expected = rotated // 2, qkv.clone()
    turn = torch.complex(rotation[:, None, :half], rotation[:, None, half:])
    turned = torch.complex(qkv[:, :6, :half], qkv[:, :6, half:rotated]) * turn
    expected[:, :6, :rotated] = torch.cat([turned.real, turned.imag], -1)
    together, apart = (kernels.allocate_pages(1, 2, 20, torch.float32) for _ in range(2))
    queries = kernels.rope_and_cache(qkv, rotation, batch, together)
    assert torch.equal(kernels.rope_and_cache(qkv[:, :4], rotation, batch, None), queries)
    assert kernels.rope_and_cache(qkv[:, 4:], rotation, batch, apart).shape == (5, 0, 20)
    attended = plain_attention(expected, torch.tensor([[1.0] * 10 + [0.0] * 10]), 2, torch.float32)
    for pages in together, apart:
        assert_close(kernels.attend(queries, batch, pages, PLAIN_SIGHT), attended)


@backends
def test_a_float16_cache_rounds_to_nearest_and_saturates(kernels):
    values = torch.tensor([1e9, -1e9, 65519.0, 1 + 2**-11, 1 + 3 * 2**-11, 3e-6, -3e-8, 0.1])
    qkv = torch.stack([torch.zeros(8), torch.zeros(8), values])[None]
    (attended,) = attend_in_passes(kernels, [(qkv, torch.ones(1, 8))], 1, torch.float16, 1)
    assert torch.equal(attended[0], values.clamp(-65504, 65504).half().float())


@backends
def test_a_float8_cache_rounds_to_nearest_and_saturates(kernels):
    exact = FLOAT8_VALUES.unique()
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1])])
    for part in torch.cat([values, torch.tensor([1e9, -1e9, 470.0])]).split(256):
        qkv = torch.stack([0 * part, 0 * part, part])[None]
        (attended,) = attend_in_passes(kernels, [(qkv, torch.ones(1, len(part)))], 1, torch.float8_e4m3fn, 1)
        assert torch.equal(attended[0], part.clamp(-448, 448).to(torch.float8_e4m3fn).float())


@backends
def test_padding_changes_neither_the_real_rows_nor_the_cache(kernels):
    def run(padding):
        pages = kernels.allocate_pages(3, 2, 16, torch.float16)
        for cache in pages:
            cache.zero_()
        positions = torch.tensor([0, 1, 2, 0, 1] + [0] * padding)
        slots = torch.tensor([0, 1, 2, 32, 33] + [-1] * padding)
        tables = torch.nn.functional.pad(torch.tensor([[0], [2]]), [0, padding, 0, padding])
        batch = Batch(0 * positions, positions, slots, torch.tensor([0, 3, 5] + [5] * padding), tables)
        queries = kernels.rope_and_cache(qkv[: len(slots)], rotation[: len(slots)], batch, pages)
        return kernels.attend(queries, batch, pages, PLAIN_SIGHT), pages

    qkv, rotation = torch.randn(8, 8, 16), torch.randn(8, 16)
    (plain, plain_pages), (padded, padded_pages) = run(0), run(3)
    assert torch.equal(padded[:5], plain) and padded.isfinite().all()
    assert all(map(torch.equal, plain_pages, padded_pages))
