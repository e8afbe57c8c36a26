"""Matmuls and embedding lookups against plain torch, and bit for bit against themselves in other batches."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.kernels.common import FLOAT8, FLOAT8_VALUES, assert_batch_invariant, on_cpu_and_reference, seeds


def assert_matrix_acts_as(kernels, matrix, weight, num_tokens):
    """Assert that a packed `matrix` multiplies and embeds as the float32 `weight` does."""
    outputs, inputs = weight.shape
    x = torch.randn(num_tokens, inputs)
    token_ids = torch.randint(outputs, [num_tokens])
    expected = (x.double() @ weight.double().T).float()
    assert_close(kernels.linear(x, matrix), expected, atol=5e-4, rtol=1e-5)
    assert_batch_invariant(lambda x: kernels.linear(x, matrix), x)
    assert torch.equal(kernels.embed(token_ids, matrix), weight[token_ids])


@on_cpu_and_reference
@given(
    num_tokens=st.integers(1, 14) | st.integers(45, 110),
    inputs=st.integers(1, 70) | st.integers(1020, 2100),
    outputs=st.integers(1, 200),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    seed=seeds,
)
def test_linear_and_embed(kernels, num_tokens, inputs, outputs, dtype, seed):
    torch.manual_seed(seed)
    weight = torch.randn(outputs, inputs).to(dtype)
    assert_matrix_acts_as(kernels, kernels.pack(weight), weight.float(), num_tokens)


@on_cpu_and_reference
@given(
    num_tokens=st.integers(1, 20),
    inputs=st.integers(1, 300) | st.integers(1020, 1300),
    outputs=st.integers(1, 70),
    has_blocks=st.booleans(),
    seed=seeds,
)
def test_fp8_weights_stay_one_byte_and_are_multiplied_by_their_scales(
    kernels, num_tokens, inputs, outputs, has_blocks, seed
):
    torch.manual_seed(seed)
    weight = FLOAT8_VALUES[torch.randint(len(FLOAT8_VALUES), [outputs, inputs])]
    if has_blocks:
        scales = torch.rand(outputs, math.ceil(inputs / 128)) / 100
        dequantized = weight * scales.repeat_interleave(128, 1)[:, :inputs]
    else:
        scales = torch.rand(outputs, 1) / 100
        dequantized = weight * scales
    matrix = kernels.pack(weight.to(FLOAT8), scales)
    assert matrix.data.itemsize == 1
    assert_matrix_acts_as(kernels, matrix, dequantized, num_tokens)
