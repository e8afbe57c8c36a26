"""Matmuls that round their activations to bfloat16, against torch's rounding and a chain of float32 sums."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from leadout.kernels.cpu import CpuKernels
from leadout.kernels.cpu.bfloat16_dot import round_to_pairs
from tests.kernels.common import CPU_KERNELS, assert_batch_invariant, seeds

ROUNDING = CpuKernels(rounds_activations=True)


def dot_in_order(x, weight):
    """What `vdpbf16ps` is specified to do: of each pair, add the second product and then the first."""
    sums = torch.zeros(len(x), len(weight))
    for k in range(x.shape[1]):
        sums += torch.outer(x[:, k ^ 1].bfloat16().float(), weight[:, k ^ 1].float())
    return sums


@given(
    num_tokens=st.integers(1, 14) | st.integers(45, 110),
    num_pairs=st.integers(1, 35) | st.integers(1020, 1060),
    outputs=st.integers(1, 130),
    seed=seeds,
)
def test_every_cpu_gives_the_bits_that_the_instruction_is_specified_to(num_tokens, num_pairs, outputs, seed):
    torch.manual_seed(seed)
    weight = torch.randn(outputs, 2 * num_pairs).bfloat16()
    x = torch.randn(num_tokens, 2 * num_pairs)
    token_ids = torch.randint(outputs, [num_tokens])
    matrix = ROUNDING.pack(weight)
    assert torch.equal(ROUNDING.linear(x, matrix), dot_in_order(x, weight))
    assert_batch_invariant(lambda x: ROUNDING.linear(x, matrix), x)
    assert torch.equal(ROUNDING.embed(token_ids, matrix), weight[token_ids].float())


@pytest.mark.parametrize("low_bits", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_activations_round_as_in_torch(low_bits):
    x = ((torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16) | low_bits).view(torch.float32)[None]
    rounded = torch.from_numpy(round_to_pairs(x.numpy())).view(torch.bfloat16)
    assert_close(rounded, x.bfloat16(), atol=0, rtol=0, equal_nan=True)


def test_experts_multiply_as_dense_weights_do():
    torch.manual_seed(0)
    weights = torch.randn(4, 70, 130).bfloat16()
    x = torch.randn(9, 130)
    routes = ROUNDING.route(torch.randn(9, 4), 1, True)
    by_expert = torch.stack([dot_in_order(x, weight) for weight in weights])
    expected = by_expert[routes.experts[:, 0], torch.arange(9)]
    assert torch.equal(ROUNDING.linear_experts(x, ROUNDING.pack_experts(weights), routes), expected)


@pytest.mark.parametrize("columns", [slice(1, 65), slice(0, 128, 2)])
def test_a_slice_of_a_weight_is_paired_like_a_copy_of_it(columns):
    torch.manual_seed(0)
    for outputs in 1, 40:
        weight = torch.randn(outputs, 129).bfloat16()[:, columns]
        x = torch.randn(3, 64)
        assert torch.equal(ROUNDING.linear(x, ROUNDING.pack(weight)), dot_in_order(x, weight))


@pytest.mark.parametrize(("dtype", "inputs"), [(torch.float16, 64), (torch.bfloat16, 63)])
def test_a_weight_that_cannot_be_paired_keeps_float32_activations(dtype, inputs):
    torch.manual_seed(0)
    weight = torch.randn(40, inputs).to(dtype)
    x = torch.randn(3, inputs)
    expected = CPU_KERNELS.linear(x, CPU_KERNELS.pack(weight))
    assert torch.equal(ROUNDING.linear(x, ROUNDING.pack(weight)), expected)
