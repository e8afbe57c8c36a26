"""Weights in 8 and 4 bits, against plain torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad

from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.interface import quantized_bytes

KERNELS = CpuKernels()
bits, seeds = st.sampled_from([8, 4]), st.integers(0, 2**31)


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def read_back(matrix):
    return KERNELS.embed(torch.arange(matrix.outputs), matrix)


def rounded_tokens(x):
    blocks = pad(x, (0, -x.shape[1] % QUANT_GROUP_SIZE)).unflatten(1, (-1, QUANT_GROUP_SIZE))
    steps = blocks.abs().amax(-1, keepdim=True).double() / 127
    return ((blocks * (1 / steps).float()).round() * steps).flatten(1)[:, : x.shape[1]]


@given(bits, st.integers(1, 150), st.integers(1, 100), st.integers(1, 200), seeds)
def test_a_product_is_that_of_the_rounded_tokens_and_weights(bits, rows, outputs, inputs, seed):
    x, matrix = normal(seed, rows, inputs), KERNELS.pack_quantized(normal(seed + 1, 1, outputs, inputs), bits)
    expected = rounded_tokens(x) @ read_back(matrix).double().T
    torch.testing.assert_close(KERNELS.linear(x, matrix).double(), expected, atol=1e-4, rtol=1e-5)


@given(bits, st.integers(2, 150), seeds)
def test_a_row_has_the_same_bits_in_any_batch(bits, rows, seed):
    x, matrix = normal(seed, rows, 200), KERNELS.pack_quantized(normal(seed + 1, 1, 70, 200), bits)
    alone = torch.cat([KERNELS.linear(row[None], matrix) for row in x])
    assert torch.equal(KERNELS.linear(x, matrix), alone)


@pytest.mark.parametrize("scale", [1e-12, 0.02, 1e9])
def test_8_bits_are_within_half_a_step(scale):
    weight = (scale * normal(0, 100, 256)).bfloat16()
    errors = (read_back(KERNELS.pack_quantized(weight[None], 8)) - weight).view(-1, QUANT_GROUP_SIZE)
    steps = weight.float().view(-1, QUANT_GROUP_SIZE).abs().amax(1, keepdim=True) / 126
    assert (errors.abs() <= steps / 2).all()


@pytest.mark.parametrize("scale", [1e-12, 0.02, 1e9])
def test_4_bits_are_nearer_than_sixteen_even_steps_from_least_to_most(scale):
    weight = scale * normal(0, 400, QUANT_GROUP_SIZE)
    least, most = weight.aminmax(dim=1, keepdim=True)
    even = ((weight - least) / (most - least) * 15).round() * (most - least) / 15 + least
    assert (read_back(KERNELS.pack_quantized(weight[None], 4)) - weight).norm() < 0.97 * (
        even - weight
    ).norm()


@pytest.mark.parametrize("bits", [8, 4])
def test_blocks_that_are_zero_or_constant_survive(bits):
    weight = torch.tensor([0.0, 0.75, -3.0])[:, None].expand(3, 64)
    matrix = KERNELS.pack_quantized(weight[None], bits)
    torch.testing.assert_close(read_back(matrix), weight, atol=0, rtol=0.004)
    assert torch.equal(KERNELS.linear(torch.zeros(1, 64), matrix), torch.zeros(1, 3))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("place", [0, 17, 31])
def test_a_weight_that_is_no_number_is_not_hidden(bits, place):
    (weight := normal(0, 1, 2, 32))[0, 0, place] = torch.nan
    assert KERNELS.linear(normal(1, 1, 32), KERNELS.pack_quantized(weight, bits)).isnan().tolist() == [
        [True, False]
    ]


@given(bits, st.integers(1, 80), seeds)
def test_each_expert_gives_its_own_product(bits, tokens, seed):
    x, weights = normal(seed, tokens, 72), normal(seed + 1, 5, 40, 72)
    routes = KERNELS.route(normal(seed + 2, tokens, 5), 2, True)
    each = torch.stack([KERNELS.linear(x, KERNELS.pack_quantized(one[None], bits)) for one in weights])
    expected = each[routes.experts, torch.arange(tokens)[:, None]].flatten(0, 1)
    assert torch.equal(KERNELS.linear_experts(x, KERNELS.pack_quantized(weights, bits), routes), expected)


@pytest.mark.parametrize(("bits", "each"), [(8, 8.5), (4, 5.0)])
def test_the_memory_is_what_was_planned(bits, each):
    matrix = KERNELS.pack_quantized(normal(0, 1, 64, 128), bits)
    assert matrix.data.nbytes == 64 * quantized_bytes(128, bits) == 64 * 128 * each / 8
