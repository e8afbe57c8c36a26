"""MoE routing and the experts' matmuls, against plain torch and transformers' dequantization of MXFP4."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.kernels.common import FLOAT8, FLOAT8_VALUES, assert_batch_invariant, on_cpu_and_reference, seeds


def random_experts(weight_format, num_experts, outputs, inputs):
    """Return random weights in this format, their scales or None, and their values in float32."""
    if weight_format == "bfloat16":
        weights = torch.randn(num_experts, outputs, inputs).bfloat16()
        return weights, None, weights.float()
    if weight_format == "fp8":
        weights = FLOAT8_VALUES[torch.randint(256, [num_experts, outputs, inputs])]
        scales = torch.rand(num_experts, outputs, math.ceil(inputs / 128)) / 100
        dequantized = weights * scales.repeat_interleave(128, -1)[..., :inputs]
        return weights.to(FLOAT8), scales, dequantized
    codes = torch.randint(256, [num_experts, outputs, inputs // 32, 16], dtype=torch.uint8)
    scales = torch.randint(118, 127, codes.shape[:-1], dtype=torch.uint8)
    dequantized = convert_moe_packed_tensors(codes, scales, dtype=torch.float32).transpose(1, 2)
    return codes.flatten(2), scales, dequantized


@on_cpu_and_reference
@given(
    num_tokens=st.integers(1, 9),
    num_experts=st.integers(1, 70),
    top_k=st.integers(1, 8),
    renormalize=st.booleans(),
    seed=seeds,
)
def test_route_takes_the_likeliest_and_the_lower_id_on_a_tie(
    kernels, num_tokens, num_experts, top_k, renormalize, seed
):
    torch.manual_seed(seed)
    top_k = min(top_k, num_experts)
    logits = (3 * torch.randn(num_tokens, num_experts)).round()
    routes = kernels.route(logits, top_k, renormalize)

    without_ties = logits - torch.arange(num_experts) / 100
    assert torch.equal(routes.experts, without_ties.topk(top_k).indices)
    expected_weights = logits.softmax(-1).topk(top_k).values
    if renormalize:
        expected_weights /= expected_weights.sum(-1, keepdim=True)
    assert_close(routes.weights, expected_weights)
    assert_batch_invariant(lambda logits: kernels.route(logits, top_k, renormalize).weights, logits)


@on_cpu_and_reference
@pytest.mark.parametrize("weight_format", ["bfloat16", "fp8", "mxfp4"])
@settings(max_examples=20)
@given(
    num_tokens=st.integers(1, 14) | st.integers(100, 130),
    num_experts=st.integers(1, 9),
    top_k=st.integers(1, 3),
    inputs=st.sampled_from([32, 96, 160, 1120]),
    outputs=st.integers(1, 70),
    row_per_route=st.booleans(),
    seed=seeds,
)
def test_each_route_is_multiplied_by_its_own_expert(
    kernels, weight_format, num_tokens, num_experts, top_k, inputs, outputs, row_per_route, seed
):
    torch.manual_seed(seed)
    top_k = min(top_k, num_experts)
    weights, scales, dequantized = random_experts(weight_format, num_experts, outputs, inputs)
    matrix = kernels.pack_experts(weights, scales)
    x = torch.randn(num_tokens, top_k if row_per_route else 1, inputs)
    logits = torch.randn(num_tokens, num_experts)

    def run_moe(x, logits):
        routes = kernels.route(logits, top_k, renormalize=True)
        return kernels.combine(kernels.linear_experts(x.flatten(0, 1), matrix, routes), routes)

    routes = kernels.route(logits, top_k, renormalize=True)
    by_every_expert = torch.einsum("tki,eoi->tkeo", x.expand(-1, top_k, -1).double(), dequantized.double())
    expected = by_every_expert.take_along_dim(routes.experts[..., None, None], 2)[:, :, 0].float()
    expert_outputs = kernels.linear_experts(x.flatten(0, 1), matrix, routes)
    assert_close(expert_outputs, expected.flatten(0, 1), atol=5e-4, rtol=1e-5)
    assert_close(run_moe(x, logits), (expected * routes.weights[..., None]).sum(1), atol=5e-4, rtol=1e-5)
    assert_batch_invariant(run_moe, x, logits)


@on_cpu_and_reference
def test_mxfp4_stays_packed_and_dequantizes_exactly(kernels):
    codes, scales, dequantized = random_experts("mxfp4", 1, 64, 64)
    matrix = kernels.pack_experts(codes, scales)
    assert matrix.data.nbytes == codes.nbytes
    assert matrix.scales.nbytes == scales.nbytes
    routes = kernels.route(torch.zeros(64, 1), top_k=1, renormalize=True)
    assert torch.equal(kernels.linear_experts(torch.eye(64), matrix, routes), dequantized[0].T)
