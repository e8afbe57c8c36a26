"""The CPU's integer weights in every layout, and our own int8 and int4, against plain torch."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import pad
from torch.testing import assert_close

from leadout.distributed.shard import Shard
from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.integer import IntegerLayout, IntegerRows
from leadout.loader.quantization.base import FloatFormat, Stack
from leadout.loader.quantization.on_load import format_once_loaded
from tests.kernels.common import CPU_KERNELS, seeds
from tests.kernels.integer_weights import as_weight, layouts, random_rows


def random_normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def our_format(bits):
    """Return the format of a weight to which the `quantization` setting gives codes of this many bits."""
    name, model_bits = {4: ("up_proj", 4), 5: ("down_proj", 4), 8: ("down_proj", 8)}[bits]
    weight_format = format_once_loaded(f"{name}.weight", FloatFormat(torch.float32), model_bits)
    assert weight_format.layout.bits == bits
    return weight_format


def quantize(weight, bits):
    """Quantize a dense weight, [outputs, inputs], as the `quantization` setting does."""
    outputs, inputs = map(Shard.whole, weight.shape)
    tensors = SimpleNamespace(read=lambda name, rows: weight[rows])
    stack = Stack([[("weight", outputs)]], inputs, has_experts=False)
    return CPU_KERNELS.pack_integer([our_format(bits).read(tensors, stack)])


def dequantize(matrix):
    return CPU_KERNELS.embed(torch.arange(matrix.outputs), matrix)


def fake_quantize_activations(x):
    """Round `x` to int8 by groups, as a quantized matmul does, and return the values in float64."""
    inputs = x.shape[1]
    groups = pad(x, (0, -inputs % QUANT_GROUP_SIZE)).unflatten(1, (-1, QUANT_GROUP_SIZE))
    pair_sums = groups.unflatten(-1, (-1, 2)).sum(-1)
    scales = torch.cat([groups, pair_sums], -1).abs().amax(-1, keepdim=True).double() / 127
    codes = (groups * (1 / scales).float()).round()
    return (codes * scales).flatten(1)[:, :inputs]


def usable_inputs(layout_list, inputs):
    """Round the inputs up to whole blocks, if a K-quant is among the layouts."""
    if any(layout.subgroup_size for layout in layout_list):
        return inputs + -inputs % QUANT_GROUP_SIZE
    return inputs


@given(
    st.lists(layouts, min_size=1, max_size=3),
    st.integers(1, 150),
    st.integers(1, 50),
    st.integers(1, 600),
    seeds,
)
def test_a_matmul_is_that_of_the_quantized_activations_and_weights(
    part_layouts, num_tokens, outputs, inputs, seed
):
    inputs = usable_inputs(part_layouts, inputs)
    x = random_normal(seed, num_tokens, inputs)
    parts = [
        random_rows(layout, outputs + index, inputs, seed + index)
        for index, layout in enumerate(part_layouts)
    ]
    matrix = CPU_KERNELS.pack_integer([as_weight(rows) for rows in parts])
    expected = fake_quantize_activations(x) @ torch.cat([rows.dequantize() for rows in parts]).double().T
    result = CPU_KERNELS.linear(x, matrix)
    assert_close(result.double(), expected, atol=2e-4, rtol=1e-5)
    for row in 0, num_tokens - 1:
        assert torch.equal(CPU_KERNELS.linear(x[row][None], matrix)[0], result[row])


@pytest.mark.parametrize("bits", [4, 5, 8])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("neighbours", "quantized"),
    [((127, 0), (127, 0)), ((127, -127), (127, -127)), ((63.5, 63.5), (64, 64)), ((127, 127), (128, 128))],
)
def test_the_extreme_codes_overflow_nothing(bits, sign, neighbours, quantized):
    codes = torch.tensor([[0, 0], [1, 1], [1, 0], [0, 1]], dtype=torch.uint8).repeat(1, 32) * (2**bits - 1)
    rows = IntegerRows(IntegerLayout(bits, 64, torch.float32, "midpoint"), codes, torch.ones(4, 1))
    x = sign * torch.tensor([neighbours]).float().repeat(1, 32)
    expected = sign * torch.tensor([quantized]).float().repeat(1, 32) @ rows.dequantize().T
    assert torch.equal(CPU_KERNELS.linear(x, CPU_KERNELS.pack_integer([as_weight(rows)])), expected)


@given(layouts, st.integers(1, 70), st.integers(1, 600), seeds)
def test_a_lookup_gives_the_weights_themselves(layout, outputs, inputs, seed):
    rows = random_rows(layout, outputs, usable_inputs([layout], inputs), seed)
    assert_close(
        dequantize(CPU_KERNELS.pack_integer([as_weight(rows)])), rows.dequantize(), atol=1e-6, rtol=1e-6
    )


@pytest.mark.parametrize("magnitude", [1e-12, 0.02, 1e9])
def test_int8_is_within_half_of_its_scale(magnitude):
    weight = (magnitude * random_normal(0, 100, 256)).bfloat16()
    errors = (dequantize(quantize(weight, 8)) - weight).view(-1, QUANT_GROUP_SIZE)
    scales = weight.float().view(-1, QUANT_GROUP_SIZE).abs().amax(1, keepdim=True) / 126
    assert (errors.abs() <= scales / 2).all()


@pytest.mark.parametrize("bits", [4, 5])
@pytest.mark.parametrize("magnitude", [1e-12, 0.02, 1e9])
def test_int4_has_less_error_than_min_max_quantization(magnitude, bits):
    intervals = 2**bits - 1
    weight = magnitude * random_normal(0, 400, QUANT_GROUP_SIZE)
    lowest, highest = weight.aminmax(dim=1, keepdim=True)
    min_max_codes = ((weight - lowest) / (highest - lowest) * intervals).round()
    min_max_error = (min_max_codes * (highest - lowest) / intervals + lowest - weight).norm()
    error = (dequantize(quantize(weight, bits)) - weight).norm()
    assert error < 0.97 * min_max_error


@pytest.mark.parametrize("bits", [8, 5, 4])
def test_groups_that_are_zero_or_constant_survive(bits):
    weight = torch.tensor([0.0, 0.75, -3.0])[:, None].expand(3, 64)
    matrix = quantize(weight, bits)
    assert_close(dequantize(matrix), weight, atol=0, rtol=0.004)
    assert torch.equal(CPU_KERNELS.linear(torch.zeros(1, 64), matrix), torch.zeros(1, 3))


@pytest.mark.parametrize("bits", [8, 5, 4])
@pytest.mark.parametrize("index", [0, 17, 31])
def test_a_nan_in_a_weight_is_not_hidden(bits, index):
    weight = random_normal(0, 2, 32)
    weight[0, index] = torch.nan
    result = CPU_KERNELS.linear(random_normal(1, 1, 32), quantize(weight, bits))
    assert result.isnan().tolist() == [[True, False]]


@given(layouts, st.integers(1, 80), seeds)
def test_an_expert_multiplies_as_its_rows_do_in_a_dense_weight(layout, num_tokens, seed):
    x = random_normal(seed, num_tokens, 96)
    rows = random_rows(layout, 5 * 40, 96, seed + 1)
    routes = CPU_KERNELS.route(random_normal(seed + 2, num_tokens, 5), top_k=2, renormalize=True)
    by_every_expert = CPU_KERNELS.linear(x, CPU_KERNELS.pack_integer([as_weight(rows)])).view(
        num_tokens, 5, 40
    )
    expected = by_every_expert[torch.arange(num_tokens)[:, None], routes.experts].flatten(0, 1)
    experts = CPU_KERNELS.pack_integer([as_weight(rows, num_experts=5)])
    assert torch.equal(CPU_KERNELS.linear_experts(x, experts, routes), expected)


@pytest.mark.parametrize(("bits", "bits_with_scales"), [(8, 8.5), (5, 6.0), (4, 5.0)])
def test_the_memory_is_what_was_planned(bits, bits_with_scales):
    matrix = quantize(random_normal(0, 64, 128), bits)
    planned = our_format(bits).size_bytes(Shard.whole(64), Shard.whole(128))
    assert matrix.data.nbytes == planned == 64 * 128 * bits_with_scales / 8


def test_only_a_value_projection_of_its_own_keeps_five_bits():
    formats = [
        format_once_loaded(f"attn.{name}.weight", FloatFormat(torch.float32), 4)
        for name in ("v_proj", "qkv_proj")
    ]
    assert [weight_format.layout.bits for weight_format in formats] == [5, 4]
