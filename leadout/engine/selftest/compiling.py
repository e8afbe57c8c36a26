"""Compiles the launches that real models make, for a card that need not be there."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, get_args

import torch
from torch import bfloat16, float8_e4m3fn, float16, float32, int64, uint8
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from leadout.kernels.constants import MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import (
    AttentionParams,
    Batch,
    DeltaShape,
    DeltaWeights,
    Gating,
    SamplingMetadata,
)

SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # for one program
_TENSOR_MEMORY_COLUMNS = 512
# Qwen3-8B's: [outputs, inputs] of down_proj, qkv, and the head.
_WEIGHTS = (4096, 12288), (6144, 4096), (151936, 4096)
# Heads, KV heads, head size and window of gpt-oss, Qwen3-8B, Qwen3.6-27B and Gemma 4's global layers.
_HEADS = (64, 8, 64, 128), (32, 8, 128, 0), (24, 4, 256, 0), (32, 4, 512, 0)


@dataclass(frozen=True)
class AbsentGpu(Gpu):
    """Its tensors have shapes but no memory, and a launch only compiles."""

    compiled: dict[str, Any] = field(default_factory=dict)

    def launch(self, kernel: Any, *grid: int) -> Callable[..., Any]:
        def compile_only(*args: Any, **options: Any) -> None:
            binary = kernel.run(*args, grid=grid, warmup=True, **self.OPTIONS, **options)
            self.compiled[binary.hash] = binary

        return compile_only


def build(architecture: int, launches: Callable[[Gpu], None]) -> str:
    room = SHARED_BYTES[architecture]
    gpu = AbsentGpu(torch.device("meta"), architecture, room, multiprocessors=132)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,  # which keeps each one's binaries apart
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    launches(gpu)
    for needs in (every := [binary.metadata for binary in gpu.compiled.values()]):
        if needs.shared > room or (needs.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
            raise AssertionError(
                f"{needs.name} needs {needs.shared} bytes of shared memory, of {room}, and "
                f"{needs.tmem_size} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}"
            )
    most = max(needs.shared for needs in every)
    return f"{len(every)} binaries, in {most >> 10} of {room >> 10} KiB of shared memory"


def _product(gpu: Gpu) -> None:
    for shape in _WEIGHTS:
        _multiply(gpu, bfloat16, torch.empty(shape, dtype=bfloat16, device=gpu.device))
    for dtype in float16, float32:
        _multiply(gpu, dtype, torch.empty(_WEIGHTS[0], dtype=dtype, device=gpu.device))


def _fp8(gpu: Gpu) -> None:
    for (outputs, inputs), block in (_WEIGHTS[0], SCALE_BLOCK), (_WEIGHTS[2], _WEIGHTS[2][1]):
        weight = torch.empty(outputs, inputs, dtype=float8_e4m3fn, device=gpu.device)
        _multiply(gpu, bfloat16, weight, gpu.empty(outputs, inputs // block))


def _multiply(gpu: Gpu, dtype: torch.dtype, weight: torch.Tensor, scales: torch.Tensor | None = None) -> None:
    kernels = GpuKernels(gpu, dtype)
    matrix = kernels.pack(weight, scales)
    kernels.embed(gpu.empty(1, dtype=int64), matrix)
    for tokens in 1, 32, 64, 2048:
        kernels.linear(gpu.empty(tokens, weight.shape[1]), matrix)


def _norm(gpu: Gpu) -> None:
    for dtype, width in (bfloat16, 1024), (bfloat16, 4096), (float16, 5120), (float32, 16384):
        GpuKernels(gpu, dtype).add_norm(gpu.empty(1, width), gpu.empty(1, width), gpu.empty(width), 1e-6)
    GpuKernels(gpu, bfloat16).norm(gpu.empty(1, 48, 128), gpu.empty(40, 128), 1e-6)


def _activation(gpu: Gpu) -> None:
    for dtype, gating in zip((bfloat16, float16, float32), get_args(Gating), strict=True):
        GpuKernels(gpu, dtype).gated(gpu.empty(1, 2 * 12288), gating)


def _attention(gpu: Gpu) -> None:
    """With RoPE and the cache write."""
    kernels, flat = GpuKernels(gpu, bfloat16), gpu.empty(64, dtype=int64)
    batch = Batch(flat, flat, flat, gpu.empty(65, dtype=int64), gpu.empty(64, 2560, dtype=int64))
    for heads, kv_heads, size, window in _HEADS:
        sight = AttentionParams(0.1, window, sinks=gpu.empty(heads) if window else None)
        for dtype in float16, float8_e4m3fn, float32:
            pages = kernels.allocate_pages(4096, kv_heads, size, dtype)
            qkv = gpu.empty(64, heads + 2 * kv_heads, size)
            kernels.attend(
                kernels.rope_and_cache(qkv, gpu.empty(64, size), batch, pages), batch, pages, sight
            )


def _experts(gpu: Gpu) -> None:
    """gpt-oss-20b's down_proj, in each format."""
    kernels, shape = GpuKernels(gpu, bfloat16), (32, 2880)
    for stored in (
        (gpu.empty(*shape, 2880, dtype=bfloat16), None),
        (gpu.empty(*shape, 2880, dtype=float8_e4m3fn), gpu.empty(*shape, 23)),
        (gpu.empty(*shape, 1440, dtype=uint8), gpu.empty(*shape, 2880 // MXFP4_BLOCK, dtype=uint8)),
    ):
        for tokens in 1, 2048:
            routes, matrix = kernels.route(gpu.empty(tokens, 32), 4, True), kernels.pack_experts(*stored)
            kernels.combine(kernels.linear_experts(gpu.empty(4 * tokens, 2880), matrix, routes), routes)


def _delta(gpu: Gpu) -> None:
    kernels = GpuKernels(gpu, bfloat16)
    shape = DeltaShape(16, 48, 128, 128, 4)
    flat = gpu.empty(9, dtype=int64)
    weights = DeltaWeights(gpu.empty(shape.channels, shape.conv_kernel_size), gpu.empty(48), gpu.empty(48))
    batch = Batch(flat, flat, flat, flat, flat.new_empty(8, 6))
    states = kernels.allocate_states(shape, 8, 8, 15)
    kernels.gated_delta(gpu.empty(9, shape.channels + 2 * 48), weights, batch, states)


def _sampling(gpu: Gpu) -> None:
    floats, integers = gpu.empty(16), gpu.empty(16, dtype=int64)
    for vocabulary in 49152, 151936, 151665:
        draws = SamplingMetadata(floats, integers, floats, integers, integers)
        GpuKernels(gpu, bfloat16).sample(gpu.empty(16, vocabulary), draws)


LAUNCHES = {
    "product": _product,
    "fp8": _fp8,
    "norm": _norm,
    "activation": _activation,
    "attention": _attention,
    "experts": _experts,
    "delta": _delta,
    "sampling": _sampling,
}
