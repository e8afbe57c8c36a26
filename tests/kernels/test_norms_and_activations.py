"""Norms and activations against torch and transformers, and bit for bit in other batches."""

from functools import partial
from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import gelu, rms_norm, silu
from torch.testing import assert_close
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from tests.kernels.common import assert_batch_invariant, on_cpu_and_reference, seeds

EPS = 1e-5
ACTIVATIONS = {
    "silu": silu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@on_cpu_and_reference
@given(num_tokens=st.integers(1, 9), width=st.integers(1, 100), seed=seeds)
def test_add_norm(kernels, num_tokens, width, seed):
    torch.manual_seed(seed)
    x = torch.randn(num_tokens, width)
    residual = torch.randn(num_tokens, width)
    weight = torch.randn(width)
    assert_batch_invariant(lambda x, residual: kernels.add_norm(x, residual, weight, EPS), x, residual)
    summed = x + residual
    assert_close(kernels.add_norm(x, residual, weight, EPS), rms_norm(summed, [width], weight, EPS))
    assert torch.equal(residual, summed)


@on_cpu_and_reference
@given(
    num_tokens=st.integers(1, 9),
    normed_heads=st.integers(1, 3),
    copied_heads=st.integers(0, 2),
    head_size=st.integers(1, 70),
    seed=seeds,
)
def test_norm_of_heads(kernels, num_tokens, normed_heads, copied_heads, head_size, seed):
    torch.manual_seed(seed)
    original = torch.randn(num_tokens, normed_heads + copied_heads, 2 * head_size)
    weight = torch.randn(normed_heads, head_size)
    x = original.clone()[..., :head_size]  # a strided view
    normed = rms_norm(x[:, :normed_heads], [head_size], eps=EPS) * weight
    assert_close(kernels.norm(x, weight, EPS), torch.cat([normed, x[:, normed_heads:]], 1))
    assert torch.equal(x, original[..., :head_size])
    assert_batch_invariant(lambda x: kernels.norm(x, weight, EPS), x)


@on_cpu_and_reference
@given(
    num_tokens=st.integers(1, 9),
    width=st.integers(1, 100),
    spread=st.sampled_from([1e-4, 1, 10, 300]),
    seed=seeds,
)
def test_plain_and_gated_activations(kernels, num_tokens, width, spread, seed):
    torch.manual_seed(seed)
    gate_up = spread * torch.randn(num_tokens, 2 * width)
    gate, up = gate_up.chunk(2, -1)
    activated = {name: function(gate.double()).float() for name, function in ACTIVATIONS.items()}
    for name, expected in activated.items():
        tolerance = 0 if name == "tanh" else 1e-6  # a softcap magnifies the errors of tanh near 0
        assert_close(kernels.activate(gate, name), expected, atol=tolerance, rtol=1e-6)
        assert_batch_invariant(partial(kernels.activate, activation=name), gate)

    gpt_oss_layer = SimpleNamespace(alpha=1.702, limit=7.0)
    interleaved = torch.stack([gate, up], -1).flatten(1)
    gated = {
        "silu": activated["silu"] * up,
        "gelu_tanh": activated["gelu_tanh"] * up,
        "clamped": GptOssExperts._apply_gate(gpt_oss_layer, interleaved),
    }
    for name, expected in gated.items():
        assert_close(kernels.gated(gate_up, name), expected, atol=1e-5 * max(1, spread / 10), rtol=2e-6)
        assert_batch_invariant(partial(kernels.gated, gating=name), gate_up)
