"""Triton's fused operations, against chains of the plain ones."""

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")

from leadout.kernels.fused_ops import HeadNorm, UnfusedOps, fused_ops
from leadout.kernels.gpu import GpuKernels, delta_conv
from leadout.kernels.gpu.quantization import quantize_activations
from leadout.kernels.interface import AttentionParams, Batch, DeltaShape, DeltaWeights, StateSlot
from tests.kernels.common import FLOAT8, REFERENCE
from tests.kernels.gpu_common import FLOAT32_KERNELS, GPU

pytestmark = pytest.mark.usefixtures("patched_interpreter")

KERNELS = GpuKernels(GPU, torch.float16)
FP8_WEIGHT = KERNELS.pack(torch.ones(1, 1).to(FLOAT8), torch.ones(1, 1))
FLOAT16_WEIGHT = KERNELS.pack(torch.ones(1, 1).half())


def random(*shape):
    return torch.randn(shape).to(GPU.device)


def integers(values):
    return torch.tensor(values, device=GPU.device)


def assert_quantizes_as_a_launch_of_its_own_would(operation):
    """Check `operation`, a function of its consumers, for each mix of them. Returns its float result."""
    unquantized = operation([FLOAT16_WEIGHT])
    if not GPU.has_float8:
        return unquantized
    expected = quantize_activations(GPU, unquantized, FP8_WEIGHT, torch.float16)
    for_both = operation([FP8_WEIGHT, FLOAT16_WEIGHT])
    assert torch.equal(for_both.unquantized, unquantized)
    for_fp8 = operation([FP8_WEIGHT])
    assert for_fp8.unquantized is None
    for result in for_both, for_fp8:
        assert torch.equal(result.data.view(torch.uint8), expected.data.view(torch.uint8))
        assert torch.equal(result.scales, expected.scales)
    assert_close(for_fp8.float(), unquantized.float(), rtol=2**-4, atol=1e-3)
    return unquantized


def test_only_a_back_end_without_fused_operations_gets_chains_of_its_plain_ones():
    assert fused_ops(KERNELS) is KERNELS
    assert isinstance(fused_ops(REFERENCE), UnfusedOps)


@pytest.mark.parametrize("width", [54, 1100])
def test_the_norm_and_the_activation_quantize(width):
    torch.manual_seed(0)
    x = random(2, 2 * width)
    weight = random(width)
    assert_quantizes_as_a_launch_of_its_own_would(lambda consumers: KERNELS.gated_quant(x, "silu", consumers))
    assert_quantizes_as_a_launch_of_its_own_would(
        lambda consumers: KERNELS.add_norm_quant(x[:, :width], x[:, width:].clone(), weight, 1e-6, consumers)
    )


@pytest.mark.parametrize(("heads", "head_size", "rotary_dim"), [(3, 48, 48), (1, 256, 64)])
def test_attention_with_qk_norm_and_a_gate(heads, head_size, rotary_dim):
    torch.manual_seed(0)
    gate, qkv = random(3, 2 * heads + 2, head_size).tensor_split([heads], dim=1)
    norm = HeadNorm(random(heads + 1, head_size), 1e-6)
    cos_sin = random(3, rotary_dim)
    # Two tokens, and one of padding.
    batch = Batch(None, integers([0, 1, 0]), integers([0, 1, -1]), integers([0, 2]), integers([[0]]))

    def attend(kernels, ops, consumers):
        pages = kernels.allocate_pages(1, 1, head_size, torch.float32)
        queries = ops.norm_rope_and_cache(qkv, norm, cos_sin, batch, pages)
        return ops.attend_quant(queries, batch, pages, AttentionParams(0.02), gate.flatten(1), consumers)

    result = assert_quantizes_as_a_launch_of_its_own_would(lambda each: attend(KERNELS, KERNELS, each))
    expected = attend(FLOAT32_KERNELS, UnfusedOps(FLOAT32_KERNELS), [])
    assert_close(result.float(), expected, atol=2e-3, rtol=2e-3)


def run_delta_layer(kernels, ops, shape, lengths, consumers):
    """Prefill sequences of these lengths and one padding token. Returns the result, and the states."""
    generator = torch.Generator().manual_seed(0)

    def seeded(*size):
        return torch.randn(size, generator=generator).to(kernels.device)

    heads = shape.value_heads
    weights = DeltaWeights(seeded(shape.channels, shape.conv_kernel_size), seeded(heads).exp(), seeded(heads))
    norm = HeadNorm(seeded(heads, shape.value_size), 1e-6)
    widths = [shape.channels, 2 * heads, heads * shape.value_size]
    qkv, ba, gate = seeded(sum(lengths) + 1, sum(widths)).split(widths, dim=1)
    slots = [StateSlot(-1, slot, 0, max(length - 2, 0)) for slot, length in enumerate(lengths)]
    starts = torch.tensor([0, *lengths]).cumsum(0)
    batch = Batch(None, None, None, starts.to(kernels.device), torch.tensor(slots, device=kernels.device))
    states = kernels.allocate_states(shape, len(lengths), 0, 2)
    return ops.gated_delta_quant(qkv, ba, gate, weights, norm, batch, states, consumers), states


def test_gated_delta_with_its_norm_and_gate():
    shape = DeltaShape(1, 3, 6, 64, 4)
    result = assert_quantizes_as_a_launch_of_its_own_would(
        lambda consumers: run_delta_layer(KERNELS, KERNELS, shape, [2], consumers)[0]
    )
    expected, _ = run_delta_layer(REFERENCE, UnfusedOps(REFERENCE), shape, [2], [])
    assert_close(result.float().cpu(), expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("value_size", [4, 5])
def test_the_convolution_gives_the_same_bits_in_chunks(monkeypatch, value_size):
    shape = DeltaShape(1, 1, 3, value_size, 4)
    lengths = [3, 0, 10, 4]
    whole = run_delta_layer(FLOAT32_KERNELS, FLOAT32_KERNELS, shape, lengths, [])
    monkeypatch.setattr(delta_conv, "_CHUNK_TOKENS", 4)
    chunked = run_delta_layer(FLOAT32_KERNELS, FLOAT32_KERNELS, shape, lengths, [])
    assert_close(chunked, whole, atol=0, rtol=0)
    expected = run_delta_layer(REFERENCE, UnfusedOps(REFERENCE), shape, lengths, [])
    assert_close(chunked, expected, atol=1e-4, rtol=1e-4, check_device=False)
