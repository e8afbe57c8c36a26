"""Triton's dense and MoE matmuls, on shapes and inputs beyond the self-test's."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

pytest.importorskip("triton")

from leadout.kernels.gpu import GpuKernels, matmul, moe
from tests.kernels.common import FLOAT8, REFERENCE, seeds
from tests.kernels.gpu_common import FLOAT32_KERNELS, GPU

pytestmark = pytest.mark.usefixtures("patched_interpreter")


@pytest.mark.slow
@given(
    num_tokens=st.integers(1, 140),
    inputs=st.integers(1, 70) | st.integers(1020, 4200),
    outputs=st.integers(1, 200),
    dtype=st.sampled_from([torch.float16, torch.float32]),
    seed=seeds,
)
def test_matmuls_of_any_shape(num_tokens, inputs, outputs, dtype, seed):
    torch.manual_seed(seed)
    kernels = GpuKernels(GPU, dtype)
    weight = torch.randn(outputs, inputs).to(dtype)
    x = torch.randn(num_tokens, inputs).to(GPU.device, dtype)
    matrix = kernels.pack(weight)
    batched = kernels.linear(x, matrix)
    assert_close(batched.cpu(), (x.cpu().double() @ weight.double().T).float(), atol=2e-3, rtol=1e-5)
    assert torch.equal(kernels.linear(x[-1:].clone(), matrix), batched[-1:])


def test_split_k_has_the_same_bits_in_one_program_as_in_several(monkeypatch):
    # With so few programs, one tile of tokens is split among them, and three tiles are not.
    monkeypatch.setattr(matmul, "TARGET_PROGRAMS", 4)
    x = torch.randn(260, 530, device=GPU.device)
    matrix = FLOAT32_KERNELS.pack(torch.randn(8, 530))
    assert torch.equal(FLOAT32_KERNELS.linear(x, matrix)[:5], FLOAT32_KERNELS.linear(x[:5], matrix))


@pytest.mark.parametrize(("architecture", "tolerance"), [(80, 1e-3), (GPU.architecture, 4e-2)])
def test_an_fp8_matmul_loses_no_more_than_rounding_its_activations_does(architecture, tolerance):
    torch.manual_seed(0)
    kernels = GpuKernels(replace(GPU, architecture=architecture), torch.float16)
    weight = torch.randn(20, 300).to(FLOAT8)
    scales = torch.rand(20, 3)
    x = torch.randn(4, 300) * torch.tensor([[1e-2], [1], [1e3], [0]])
    matrix = kernels.pack(weight, scales)
    expected = REFERENCE.linear(x, REFERENCE.pack(weight, scales))
    errors = kernels.linear(x.to(GPU.device), matrix).cpu() - expected
    assert matrix.data.itemsize == 1
    assert (errors.norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def random_experts(weight_format, num_experts, dtype):
    """Return the arguments of `pack_experts` for experts with 66 outputs and 160 inputs."""
    if weight_format == "mxfp4":
        codes = torch.randint(256, [num_experts, 66, 80]).byte()
        return codes, torch.randint(118, 128, [num_experts, 66, 5]).byte()
    weights = torch.randn(num_experts, 66, 160)
    if weight_format == "unquantized":
        return weights.to(dtype), None
    scales_per_output = 2 if weight_format == "fp8 by block" else 1
    return weights.to(FLOAT8), torch.rand(num_experts, 66, scales_per_output)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    num_tokens=st.integers(1, 70),
    num_experts=st.sampled_from([2, 5, 33]),
    top_k=st.integers(1, 2),
    renormalize=st.booleans(),
    row_per_route=st.booleans(),
    weight_format=st.sampled_from(["unquantized", "fp8 by channel", "fp8 by block", "mxfp4"]),
    dtype=st.sampled_from([torch.float16, torch.float32]),
    seed=seeds,
)
def test_experts_of_any_shape(
    num_tokens, num_experts, top_k, renormalize, row_per_route, weight_format, dtype, seed
):
    torch.manual_seed(seed)
    kernels = GpuKernels(replace(GPU, architecture=80), dtype)  # which does not quantize activations
    weights, scales = random_experts(weight_format, num_experts, dtype)
    logits = torch.randn(num_tokens, num_experts).round()
    x = torch.randn(num_tokens * top_k if row_per_route else num_tokens, 160).to(dtype)

    routes = kernels.route(logits.to(GPU.device), top_k, renormalize)
    expected_routes = REFERENCE.route(logits, top_k, renormalize)
    assert torch.equal(routes.experts.cpu(), expected_routes.experts)
    assert_close(routes.weights.cpu(), expected_routes.weights)

    result = kernels.linear_experts(x.to(GPU.device), kernels.pack_experts(weights, scales), routes)
    expected = REFERENCE.linear_experts(x.float(), REFERENCE.pack_experts(weights, scales), expected_routes)
    assert_close(result.cpu(), expected, atol=1e-3, rtol=0)


def test_routes_beyond_one_block_are_all_sorted_even_from_a_broken_model(monkeypatch):
    monkeypatch.setattr(moe, "_BLOCK", 8)
    logits = torch.randn(7, 5)
    logits[:3] = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]])
    routes = FLOAT32_KERNELS.route(logits.to(GPU.device), top_k=3, renormalize=True)
    assert routes.experts[:3].tolist() == [[0, 1, 2]] * 3
    assert routes.weights.isfinite().all()

    sorted_routes, expert_starts = routes.grouping
    experts = routes.experts.flatten()
    assert sorted_routes.tolist() == experts.argsort(stable=True).tolist()
    assert expert_starts.diff().tolist() == experts.bincount(minlength=5).tolist()
