"""Triton's dense and MoE matmuls, on shapes and inputs beyond the self-test's."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

pytest.importorskip("triton")

from leadout.kernels.gpu import GpuKernels, matmul, moe
from leadout.kernels.gpu.tiles import MatmulShape, Tile, candidate_tiles, choose_tile, is_valid_tile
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


def test_square_blocks_keep_one_scale_each():
    torch.manual_seed(0)
    kernels = GpuKernels(replace(GPU, architecture=80), torch.float16)
    weight = torch.randn(300, 200).to(FLOAT8)
    scales = torch.rand(3, 2).repeat_interleave(128, 0)[:300]
    x = torch.randn(2, 200).half().float()
    token_ids = torch.tensor([127, 128, 299])
    # A shard that begins inside a block has its blocks' edges elsewhere, and keeps a scale for each output.
    for first_row, num_scales in (0, 6), (1, 598):
        matrix = kernels.pack(weight[first_row:], scales[first_row:])
        reference = REFERENCE.pack(weight[first_row:], scales[first_row:])
        assert matrix.scales.numel() == num_scales
        result = kernels.linear(x.to(GPU.device), matrix)
        assert_close(result.cpu(), REFERENCE.linear(x, reference), atol=1e-3, rtol=0)
        embeddings = kernels.embed((token_ids - first_row).to(GPU.device), matrix)
        assert torch.equal(embeddings.cpu(), REFERENCE.embed(token_ids - first_row, reference))


def test_a_weight_is_quantized_on_the_device_as_torch_rounds_it():
    torch.manual_seed(0)
    weight = torch.randn(130, 140).half()
    weight[128:, 128:] = 0
    kernels = GpuKernels(GPU, torch.float16)
    quantized = kernels.quantize_float8(kernels.pack(weight))
    scale = weight[:128, 128:].abs().max().float() / 448
    assert_close(quantized.scales[0, 1].cpu(), scale)
    expected = (weight[:128, 128:].float() / scale).to(FLOAT8)
    assert (quantized.data[:128, 128:].cpu().view(FLOAT8).float() != expected.float()).float().mean() < 0.01
    rows = kernels.embed(torch.tensor([0, 129], device=GPU.device), quantized)
    assert_close(rows.cpu(), weight[[0, 129]].float(), atol=1e-3, rtol=2**-4)


@pytest.mark.slow
def test_no_tile_changes_a_bit():
    torch.manual_seed(0)
    kernels = GpuKernels(GPU, torch.float16)
    matrix = kernels.quantize_float8(kernels.pack(torch.randn(130, 1030).half()))
    x = torch.randn(17, 1030, device=GPU.device)
    shape = kernels.matmul_shape(matrix)
    expected = kernels.linear(x, matrix)
    # The interpreter has neither warps nor stages.
    by_size = {tile[:2]: tile for tile in candidate_tiles(GPU, shape, len(x))}
    assert len(by_size) == 4
    for tile in by_size.values():
        tuned = GpuKernels(GPU, torch.float16, tiles={shape: {32: tile}})
        assert torch.equal(tuned.linear(x, matrix), expected)


def test_a_table_of_tiles_is_looked_up_by_shape_and_tokens():
    shape = MatmulShape(5120, 6144, "bfloat16", "bfloat16")
    few = Tile(16, 128, 4, 3)
    many = Tile(64, 128, 8, 3)
    table = {shape: {256: many, 16: few}}
    assert [choose_tile(GPU, table, shape, count) for count in (1, 16, 17, 256)] == [few, few, many, many]
    assert choose_tile(GPU, table, shape, 257) == choose_tile(GPU, {}, shape, 257)
    assert all(is_valid_tile(GPU, shape, tile) for tile in candidate_tiles(GPU, shape, 128))
    assert not is_valid_tile(GPU, shape, Tile(16, 32, 2, 3))  # it would take other instructions
    assert not is_valid_tile(GPU, shape, Tile(128, 128, 8, 6))  # it would not fit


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
