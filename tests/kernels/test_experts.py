"""Routing and the experts' products, against plain formulas and transformers' reading of MXFP4."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.kernels.test_backends import FLOAT8_VALUES, assert_batch_invariant, backends, seeds


def random_experts(stored, experts, outputs, inputs):
    """The weights, their scales, and what they stand for."""
    if stored == "bfloat16":
        weights = torch.randn(experts, outputs, inputs).bfloat16()
        return weights, None, weights.float()
    if stored == "float8":
        weights = FLOAT8_VALUES[torch.randint(256, [experts, outputs, inputs])]
        scales = torch.rand(experts, outputs, math.ceil(inputs / 128)) / 100
        return (
            weights.to(torch.float8_e4m3fn),
            scales,
            weights * scales.repeat_interleave(128, -1)[..., :inputs],
        )
    codes = torch.randint(256, [experts, outputs, inputs // 32, 16], dtype=torch.uint8)
    scales = torch.randint(118, 127, codes.shape[:-1], dtype=torch.uint8)
    return (
        codes.flatten(2),
        scales,
        convert_moe_packed_tensors(codes, scales, dtype=torch.float32).transpose(1, 2),
    )


@backends
@given(
    tokens=st.integers(1, 9),
    experts=st.integers(1, 70),
    chosen=st.integers(1, 8),
    renormalise=st.booleans(),
    seed=seeds,
)
def test_route_takes_the_likeliest_and_the_lower_id_on_a_tie(
    kernels, tokens, experts, chosen, renormalise, seed
):
    torch.manual_seed(seed)
    logits, chosen = (3 * torch.randn(tokens, experts)).round(), min(chosen, experts)
    routes = kernels.route(logits, chosen, renormalise)
    assert torch.equal(routes.experts, (logits - torch.arange(experts) / 100).topk(chosen).indices)
    shares = logits.softmax(-1).topk(chosen).values
    assert_close(routes.weights, shares / shares.sum(-1, keepdim=True) if renormalise else shares)
    assert_batch_invariant(lambda logits: kernels.route(logits, chosen, renormalise).weights, logits)


@backends
@pytest.mark.parametrize("stored", ["bfloat16", "float8", "mxfp4"])
@settings(max_examples=20)
@given(
    tokens=st.integers(1, 14) | st.integers(100, 130),
    experts=st.integers(1, 9),
    chosen=st.integers(1, 3),
    inputs=st.sampled_from([32, 96, 160, 1120]),
    outputs=st.integers(1, 70),
    by_route=st.booleans(),
    seed=seeds,
)
def test_each_route_gets_its_experts_product(
    kernels, stored, tokens, experts, chosen, inputs, outputs, by_route, seed
):
    torch.manual_seed(seed)
    weights, scales, widened = random_experts(stored, experts, outputs, inputs)
    matrix, chosen = kernels.pack_experts(weights, scales), min(chosen, experts)
    x, logits = torch.randn(tokens, chosen if by_route else 1, inputs), torch.randn(tokens, experts)

    def mix(x, logits):
        routes = kernels.route(logits, chosen, True)
        return kernels.combine(kernels.linear_experts(x.flatten(0, 1), matrix, routes), routes)

    routes = kernels.route(logits, chosen, True)
    every_product = torch.einsum("tci,eoi->tceo", x.expand(-1, chosen, -1).double(), widened.double())
    products = every_product.take_along_dim(routes.experts[..., None, None], 2)[:, :, 0].float()
    assert_close(
        kernels.linear_experts(x.flatten(0, 1), matrix, routes), products.flatten(0, 1), atol=5e-4, rtol=1e-5
    )
    assert_close(mix(x, logits), (products * routes.weights[..., None]).sum(1), atol=5e-4, rtol=1e-5)
    assert_batch_invariant(mix, x, logits)


@backends
def test_mxfp4_stays_packed_and_decodes_exactly(kernels):
    codes, scales, widened = random_experts("mxfp4", 1, 64, 64)
    matrix = kernels.pack_experts(codes, scales)
    assert (matrix.data.nbytes, matrix.scales.nbytes) == (codes.nbytes, scales.nbytes)
    routes = kernels.route(torch.zeros(64, 1), 1, True)
    assert torch.equal(kernels.linear_experts(torch.eye(64), matrix, routes), widened[0].T)
