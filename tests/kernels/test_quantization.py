"""The CPU's int8 and int4 weights, against plain torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad
from torch.testing import assert_close

from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.interface import quantized_bytes
from tests.kernels.common import CPU_KERNELS, seeds

bit_widths = st.sampled_from([8, 4])


def random_normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def quantize(weight, bits):
    """Quantize a dense weight, [outputs, inputs]."""
    return CPU_KERNELS.pack_quantized(weight[None], bits)


def dequantize(matrix):
    return CPU_KERNELS.embed(torch.arange(matrix.outputs), matrix)


def fake_quantize_activations(x):
    """Round `x` to int8 by groups, as a quantized matmul does, and return the values in float64."""
    inputs = x.shape[1]
    groups = pad(x, (0, -inputs % QUANT_GROUP_SIZE)).unflatten(1, (-1, QUANT_GROUP_SIZE))
    scales = groups.abs().amax(-1, keepdim=True).double() / 127
    codes = (groups * (1 / scales).float()).round()
    return (codes * scales).flatten(1)[:, :inputs]


@given(bit_widths, st.integers(1, 150), st.integers(1, 100), st.integers(1, 200), seeds)
def test_a_matmul_is_that_of_the_quantized_activations_and_weights(bits, num_tokens, outputs, inputs, seed):
    x = random_normal(seed, num_tokens, inputs)
    matrix = quantize(random_normal(seed + 1, outputs, inputs), bits)
    expected = fake_quantize_activations(x) @ dequantize(matrix).double().T
    assert_close(CPU_KERNELS.linear(x, matrix).double(), expected, atol=1e-4, rtol=1e-5)


@given(bit_widths, st.integers(2, 150), seeds)
def test_a_row_has_the_same_bits_in_any_batch(bits, num_tokens, seed):
    x = random_normal(seed, num_tokens, 200)
    matrix = quantize(random_normal(seed + 1, 70, 200), bits)
    alone = torch.cat([CPU_KERNELS.linear(row[None], matrix) for row in x])
    assert torch.equal(CPU_KERNELS.linear(x, matrix), alone)


@pytest.mark.parametrize("magnitude", [1e-12, 0.02, 1e9])
def test_int8_is_within_half_of_its_scale(magnitude):
    weight = (magnitude * random_normal(0, 100, 256)).bfloat16()
    errors = (dequantize(quantize(weight, 8)) - weight).view(-1, QUANT_GROUP_SIZE)
    scales = weight.float().view(-1, QUANT_GROUP_SIZE).abs().amax(1, keepdim=True) / 126
    assert (errors.abs() <= scales / 2).all()


@pytest.mark.parametrize("magnitude", [1e-12, 0.02, 1e9])
def test_int4_has_less_error_than_min_max_quantization(magnitude):
    weight = magnitude * random_normal(0, 400, QUANT_GROUP_SIZE)
    lowest, highest = weight.aminmax(dim=1, keepdim=True)
    min_max_codes = ((weight - lowest) / (highest - lowest) * 15).round()
    min_max_error = (min_max_codes * (highest - lowest) / 15 + lowest - weight).norm()
    error = (dequantize(quantize(weight, 4)) - weight).norm()
    assert error < 0.97 * min_max_error


@pytest.mark.parametrize("bits", [8, 4])
def test_groups_that_are_zero_or_constant_survive(bits):
    weight = torch.tensor([0.0, 0.75, -3.0])[:, None].expand(3, 64)
    matrix = quantize(weight, bits)
    assert_close(dequantize(matrix), weight, atol=0, rtol=0.004)
    assert torch.equal(CPU_KERNELS.linear(torch.zeros(1, 64), matrix), torch.zeros(1, 3))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("index", [0, 17, 31])
def test_a_nan_in_a_weight_is_not_hidden(bits, index):
    weight = random_normal(0, 2, 32)
    weight[0, index] = torch.nan
    result = CPU_KERNELS.linear(random_normal(1, 1, 32), quantize(weight, bits))
    assert result.isnan().tolist() == [[True, False]]


@given(bit_widths, st.integers(1, 80), seeds)
def test_an_expert_multiplies_as_its_weight_does_alone(bits, num_tokens, seed):
    x = random_normal(seed, num_tokens, 72)
    weights = random_normal(seed + 1, 5, 40, 72)
    routes = CPU_KERNELS.route(random_normal(seed + 2, num_tokens, 5), top_k=2, renormalize=True)
    by_every_expert = torch.stack([CPU_KERNELS.linear(x, quantize(weight, bits)) for weight in weights])
    expected = by_every_expert[routes.experts, torch.arange(num_tokens)[:, None]].flatten(0, 1)
    experts = CPU_KERNELS.pack_quantized(weights, bits)
    assert torch.equal(CPU_KERNELS.linear_experts(x, experts, routes), expected)


@pytest.mark.parametrize(("bits", "bits_with_scales"), [(8, 8.5), (4, 5.0)])
def test_the_memory_is_what_was_planned(bits, bits_with_scales):
    matrix = quantize(random_normal(0, 64, 128), bits)
    assert matrix.data.nbytes == 64 * quantized_bytes(128, bits) == 64 * 128 * bits_with_scales / 8
