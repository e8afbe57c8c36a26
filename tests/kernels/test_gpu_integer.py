"""Integer weights on the Triton back end, against their dequantized values."""

import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

from leadout.kernels.integer import IntegerLayout
from tests.kernels.common import REFERENCE, seeds
from tests.kernels.gpu_common import FLOAT32_KERNELS, GPU, GpuKernels
from tests.kernels.integer_weights import K_QUANTS, as_weight, layouts, random_rows

pytestmark = pytest.mark.usefixtures("patched_interpreter")

AWQ = IntegerLayout(4, 128, torch.float16, "code")


def random_normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(GPU.device)


@settings(max_examples=20)
@given(layouts, seeds)
def test_a_lookup_gives_the_weights_themselves(layout, seed):
    rows = random_rows(layout, 3, 288 if layout.subgroup_size else 270, seed)
    table = FLOAT32_KERNELS.pack_integer([as_weight(rows)])
    looked_up = FLOAT32_KERNELS.embed(torch.tensor([2, 0], device=GPU.device), table)
    assert_close(looked_up.cpu(), rows.dequantize()[[2, 0]], atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("batch_invariant", [True, False])
def test_a_stack_of_layouts_multiplies_as_its_weights_do_and_alike_in_any_batch(batch_invariant):
    kernels = GpuKernels(GPU, torch.float16, batch_invariant)
    parts = [random_rows(layout, 35, 288, seed) for seed, layout in enumerate([K_QUANTS[2], AWQ])]
    matrix = kernels.pack_integer([as_weight(rows) for rows in parts])
    x = random_normal(0, 19, 288)
    result = kernels.linear(x, matrix)
    expected = x.half().double().cpu() @ torch.cat([rows.dequantize() for rows in parts]).half().double().T
    assert_close(result.double().cpu(), expected, atol=1e-3, rtol=1e-4)
    assert torch.equal(kernels.linear(x[18:], matrix), result[18:])


def test_experts_multiply_as_the_reference_does():
    rows = random_rows(K_QUANTS[1], 3 * 20, 64, seed=0)
    x = random_normal(1, 5, 64)
    results = []
    for kernels in FLOAT32_KERNELS, REFERENCE:
        routes = kernels.route(random_normal(2, 5, 3).to(kernels.device), top_k=2, renormalize=True)
        experts = kernels.pack_integer([as_weight(rows, num_experts=3)])
        results.append(kernels.linear_experts(x.to(kernels.device), experts, routes).cpu())
    assert_close(*results, atol=1e-4, rtol=1e-5)
