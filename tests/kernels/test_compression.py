"""Compressed bfloat16 weights against the same weights as they are, bit for bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leadout.kernels.cpu import CpuKernels
from leadout.kernels.cpu.tile import CACHE_LINE, PANEL_COLUMNS
from tests.kernels.common import seeds


def make_kernels(compresses, rounds_activations=False):
    kernels = CpuKernels(rounds_activations)
    kernels.compresses = compresses
    return kernels


COMPRESSING = make_kernels(True)
PLAIN = make_kernels(False)


def same_bits(first, second):
    return torch.equal(first.view(torch.int32), second.view(torch.int32))


def fraction_read(matrix):
    """The share of a compressed matrix's memory that a matmul reads."""
    return matrix.headers[..., 1].sum().item() / matrix.data.nbytes


@given(
    num_tokens=st.integers(1, 14) | st.integers(90, 110),
    inputs=st.integers(1, 70) | st.integers(250, 270) | st.integers(510, 1100),
    outputs=st.integers(1, 130),
    log_scale=st.integers(-140, 100),
    outlier_rate=st.sampled_from([0, 0.001, 0.015, 0.3]),
    paired=st.booleans(),
    seed=seeds,
)
def test_a_matmul_gives_the_same_bits(num_tokens, inputs, outputs, log_scale, outlier_rate, paired, seed):
    torch.manual_seed(seed)
    weight = torch.randn(outputs, inputs).double() * 2.0**log_scale
    factors = torch.tensor([0, 1e-6, 1e4])[torch.randint(3, weight.shape)]
    weight = torch.where(torch.rand(weight.shape) < outlier_rate, weight * factors, weight).bfloat16()
    x = torch.randn(num_tokens, inputs)
    compressing = make_kernels(True, paired)
    plain = make_kernels(False, paired)
    assert same_bits(compressing.linear(x, compressing.pack(weight)), plain.linear(x, plain.pack(weight)))


@pytest.mark.parametrize("layout", ["in order", "among ordinary weights"])
def test_every_bit_pattern_comes_back(layout):
    torch.manual_seed(0)
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    if layout == "in order":
        weight = patterns.view(-1, PANEL_COLUMNS, 32).flatten(0, 1)
    else:
        weight = torch.randn(len(patterns), 128).bfloat16()
        weight[:, 77] = patterns
        weight = weight.view(-1, 2048)
    matrix = COMPRESSING.pack(weight)
    assert fraction_read(matrix) < 0.77
    assert same_bits(COMPRESSING.embed(torch.arange(len(weight)), matrix), weight.float())


def test_a_bell_curve_takes_twelve_bits_a_weight_at_any_scale():
    torch.manual_seed(0)
    for scale in torch.logspace(-4, 1, 12):
        matrix = COMPRESSING.pack((torch.randn(64, 576) * scale).bfloat16())
        assert 16 * fraction_read(matrix) < 12.05


def test_only_the_chunks_that_would_gain_nothing_stay_as_they_are():
    torch.manual_seed(0)
    weight = torch.randn(PANEL_COLUMNS, 768).bfloat16()
    weight[:, 256:512:2] = 0
    matrix = COMPRESSING.pack(weight)
    assert (matrix.headers[0, :, 3] < 0).tolist() == [False, True, False]
    assert same_bits(COMPRESSING.embed(torch.arange(PANEL_COLUMNS), matrix), weight.float())


def test_the_chunks_lie_end_to_end_on_cache_lines():
    torch.manual_seed(0)
    offsets, sizes, _, _ = COMPRESSING.pack(torch.randn(100, 1024).bfloat16()).headers.flatten(0, 1).T
    gaps = offsets[1:] - (offsets + sizes)[:-1]
    assert gaps.min() >= 0
    assert gaps.max() < CACHE_LINE
    assert not (offsets % CACHE_LINE).any()


def test_experts_give_the_same_bits():
    torch.manual_seed(0)
    weights = torch.randn(4, 70, 520).bfloat16()
    x = torch.randn(9, 520)
    routes = PLAIN.route(torch.randn(9, 4), 2, True)
    expected = PLAIN.linear_experts(x, PLAIN.pack_experts(weights), routes)
    assert same_bits(COMPRESSING.linear_experts(x, COMPRESSING.pack_experts(weights), routes), expected)
