"""Checks the stateless Triton kernels against the reference, and bit for bit in other batches.

Each check raises if it fails, and otherwise returns a line for the report.
"""

import math
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from leadout.engine.selftest import cases
from leadout.engine.selftest.cases import FLOAT8, FLOAT8_VALUES
from leadout.engine.selftest.compare import (
    REFERENCE,
    TOLERANCE,
    assert_same_bits,
    checked_error,
    report_agreement,
    run_batch_invariant,
)
from leadout.kernels.constants import FLOAT8_MAX, MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import Activation, Gating, Kernels, Matrix, SamplingMetadata

_EPS = 1e-5
# (temperature, top_k, top_p)
_SAMPLING_SETTINGS = [
    (0, 0, 1),
    (1, 0, 1),
    (1e-5, 0, 1),
    (0.7, 20, 0.95),
    (5, 40, 1),
    (1.3, 0, 0.41),
    (1, 1, 1e-30),
]


def check_matmul(gpu: Gpu) -> str:
    """Check matmuls and embedding lookups with unquantized weights."""
    errors = []
    for dtype in cases.dtypes(gpu):
        kernels = GpuKernels(gpu, dtype)
        for outputs, inputs in cases.weight_shapes(gpu):
            weight = torch.randn(outputs, inputs).to(dtype)
            x = torch.randn(cases.matmul_tokens(gpu), inputs).to(dtype).float()
            errors.append(_check_weight(kernels, x, weight, scales=None, tolerance=1e-4))
    return report_agreement(errors)


def check_fp8_matmul(gpu: Gpu) -> str:
    """Check matmuls and embedding lookups with FP8 weights, with block scales and per-channel scales."""
    errors = []
    num_tokens = cases.matmul_tokens(gpu)
    for variant in cases.with_and_without_fp8_cores(gpu):
        kernels = GpuKernels(variant, cases.narrow_dtype(gpu))
        for (outputs, inputs), has_blocks in zip(cases.weight_shapes(gpu), (True, False, True), strict=False):
            num_blocks = math.ceil(inputs / SCALE_BLOCK)
            weight = _random_float8_values(outputs, inputs).to(FLOAT8)
            # Activations that lose nothing as FP8, so that the tolerance need not hide a wrong scale.
            x = _random_float8_values(num_tokens, num_blocks, SCALE_BLOCK)
            x[..., 0] = FLOAT8_MAX
            x *= 2.0 ** torch.randint(-3, 3, [num_tokens, num_blocks, 1])
            scales = torch.rand(outputs, num_blocks if has_blocks else 1)
            errors.append(_check_weight(kernels, x.flatten(1)[:, :inputs], weight, scales, tolerance=5e-3))
    return report_agreement(errors)


def _random_float8_values(*shape: int) -> Tensor:
    return FLOAT8_VALUES[torch.randint(len(FLOAT8_VALUES), shape)]


def _check_weight(
    kernels: Kernels, x: Tensor, weight: Tensor, scales: Tensor | None, tolerance: float
) -> float:
    """Check one weight's embedding lookup, and its matmul with `x`. Returns the matmul's error."""
    matrix = kernels.pack(weight, scales)
    reference_matrix = REFERENCE.pack(weight, scales)
    token_ids = torch.tensor([3, len(weight) - 1, 0])
    embedded = kernels.embed(token_ids.to(kernels.device), matrix)
    assert_same_bits(embedded, REFERENCE.embed(token_ids, reference_matrix), "an embedding is wrong")

    result = run_batch_invariant(lambda rows: kernels.linear(rows, matrix), x.to(kernels.device))
    # The reference takes a row at a time, so it gets only some of them.
    return checked_error(result[::13], REFERENCE.linear(x[::13], reference_matrix), tolerance)


def check_cublas(gpu: Gpu) -> str:
    """Check the matmuls of `batch_invariant: false`."""
    errors = []
    outputs, inputs = cases.weight_shapes(gpu)[0]
    for dtype in cases.dtypes(gpu):
        kernels = GpuKernels(gpu, dtype, batch_invariant=False)
        weight = torch.randn(outputs, inputs).to(dtype)
        x = torch.randn(1, inputs).to(dtype)
        result = kernels.linear(x.to(gpu.device), kernels.pack(weight))
        errors.append(checked_error(result, REFERENCE.linear(x.float(), REFERENCE.pack(weight)), 1e-3))
    return f"within {max(errors):.0e} of the reference"


def check_norms(gpu: Gpu) -> str:
    """Check the residual add with its RMS norm, and the norm of heads on a strided view."""
    errors = []
    for dtype in cases.dtypes(gpu):
        for width in 54, 4096, 5120:
            errors.append(_check_add_norm(GpuKernels(gpu, dtype), width, TOLERANCE[dtype]))

    kernels = GpuKernels(gpu, cases.narrow_dtype(gpu))
    for head_size in 10, 256:
        x = torch.randn(19, 5, 2 * head_size)
        weight = torch.randn(3, head_size)
        norm = partial(kernels.norm, weight=weight.to(gpu.device), eps=_EPS)
        result = run_batch_invariant(norm, x.to(gpu.device)[..., head_size:])
        expected = REFERENCE.norm(x[..., head_size:], weight, _EPS)
        errors.append(checked_error(result, expected, TOLERANCE[torch.float32]))
    return report_agreement(errors)


def _check_add_norm(kernels: Kernels, width: int, tolerance: float) -> float:
    x, residual = torch.randn(2, 5, width)
    weight = torch.randn(width)
    gpu_x = x.to(kernels.device, copy=True)
    gpu_residual = residual.to(kernels.device, copy=True)
    gpu_weight = weight.to(kernels.device)

    alone = kernels.add_norm(gpu_x[3:4].clone(), gpu_residual[3:4].clone(), gpu_weight, _EPS)
    batched = kernels.add_norm(gpu_x, gpu_residual, gpu_weight, _EPS)
    error = checked_error(batched, REFERENCE.add_norm(x, residual, weight, _EPS), tolerance)
    assert_same_bits(gpu_residual, residual, "the residual is not the sum")
    assert_same_bits(alone, batched[3:4])
    return error


def check_activations(gpu: Gpu) -> str:
    """Check every activation, gated and plain, on small and on large inputs."""
    errors = []
    for dtype, width in zip(cases.dtypes(gpu), (75, 1100, 3072), strict=False):
        kernels = GpuKernels(gpu, dtype)
        x = torch.randn(3, 2 * width) * torch.tensor([[1], [5], [30]])
        gpu_x = x.to(gpu.device)
        for gating in get_args(Gating):
            result = run_batch_invariant(partial(kernels.gated, gating=gating), gpu_x)
            errors.append(checked_error(result, REFERENCE.gated(x, gating), TOLERANCE[dtype]))
        for activation in get_args(Activation):
            result = run_batch_invariant(partial(kernels.activate, activation=activation), gpu_x[:, width:])
            expected = REFERENCE.activate(x[:, width:], activation)
            errors.append(checked_error(result, expected, TOLERANCE[torch.float32]))
    return report_agreement(errors)


def check_moe(gpu: Gpu) -> str:
    """Check routing, the experts' matmul and the weighted sum, with 16-bit, FP8 and MXFP4 weights."""
    num_experts, outputs, inputs = (8, 300, 2880) if cases.is_real(gpu) else (3, 10, 160)
    num_tokens = 300 if cases.is_real(gpu) else 20
    dtype = cases.narrow_dtype(gpu)
    weights = torch.randn(num_experts, outputs, inputs)
    mxfp4_codes = torch.randint(256, [num_experts, outputs, inputs // 2]).byte()
    mxfp4_scales = torch.randint(120, 130, [num_experts, outputs, inputs // MXFP4_BLOCK]).byte()
    fp8_scales = torch.rand(num_experts, outputs, math.ceil(inputs / SCALE_BLOCK))

    # A row is a token's activations, which lose nothing in any format, then its router logits, with ties.
    activations = torch.randn(num_tokens, inputs).sign()
    router_logits = torch.randn(num_tokens, num_experts).round()
    rows = torch.cat([activations, router_logits], 1)

    def run_moe(kernels: Kernels, matrix: Matrix, rows: Tensor) -> Tensor:
        routes = kernels.route(rows[:, inputs:], top_k=2, renormalize=False)
        return kernels.combine(kernels.linear_experts(rows[:, :inputs], matrix, routes), routes)

    errors = []
    kernels = GpuKernels(gpu, dtype)
    for data, scales in (
        (weights.to(dtype), None),
        (weights.to(FLOAT8), fp8_scales),
        (mxfp4_codes, mxfp4_scales),
    ):
        matrix = kernels.pack_experts(data, scales)
        result = run_batch_invariant(partial(run_moe, kernels, matrix), rows.to(gpu.device))
        expected = run_moe(REFERENCE, REFERENCE.pack_experts(data, scales), rows)
        errors.append(checked_error(result, expected, 5e-3))
    return report_agreement(errors)


def check_sampling(gpu: Gpu) -> str:
    """Check that the sampler picks the reference's tokens for each setting, with and without ties."""
    kernels = GpuKernels(gpu, torch.float32)
    temperatures, top_ks, top_ps = torch.tensor(_SAMPLING_SETTINGS * 2).T.contiguous()
    num_rows = len(temperatures)
    large_vocab_size = 151_936 if cases.is_real(gpu) else 2100

    errors = []
    for vocab_size in large_vocab_size, 33:
        seeds = torch.randint(-(2**63), 2**63 - 1, [num_rows])
        metadata = SamplingMetadata(temperatures, top_ks.long(), top_ps, seeds, 999 * torch.arange(num_rows))
        logits = 3 * torch.randn(num_rows, vocab_size)
        logits[num_rows // 2 :].round_()  # for ties
        gpu_logits = logits.to(gpu.device)
        gpu_metadata = SamplingMetadata(*(field.to(gpu.device) for field in metadata))

        token_ids, confidences = kernels.sample(gpu_logits, gpu_metadata)
        expected_ids, expected_confidences = REFERENCE.sample(logits, metadata)
        assert_same_bits(token_ids, expected_ids, "the tokens are not the reference's")
        errors.append(checked_error(confidences, expected_confidences, 2e-3))

        one_row = SamplingMetadata(*(field[3:4].clone() for field in gpu_metadata))
        _, confidence_alone = kernels.sample(gpu_logits[3:4].clone(), one_row)
        assert_same_bits(confidence_alone, confidences[3:4])
    return f"the reference's tokens, and its confidences within {max(errors):.0e}"
