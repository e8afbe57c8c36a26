"""Compiles the kernel launches that real models make, for a GPU that need not be there."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, get_args

import torch
from torch import Tensor, bfloat16, float8_e4m3fn, float16, float32, int64, uint8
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
    StateSlot,
)
from leadout.kernels.step import InputFormat, PassInputs, RowTable, SequenceState

# The most shared memory that one program may have, by architecture.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}
_TENSOR_MEMORY_COLUMNS = 512  # on sm_100

# [outputs, inputs] of three weights of Qwen3-8B.
_DOWN_PROJ = (4096, 12288)
_QKV_PROJ = (6144, 4096)
_LM_HEAD = (151936, 4096)
# (heads, KV heads, head size, sliding window)
_ATTENTION_SHAPES = (
    (64, 8, 64, 128),  # gpt-oss
    (32, 8, 128, 0),  # Qwen3-8B
    (24, 4, 256, 0),  # Qwen3.6-27B
    (32, 4, 512, 0),  # Gemma 4's global layers
)


@dataclass(frozen=True)
class CompileOnlyGpu(Gpu):
    """A GPU whose tensors have shapes but no memory, and on which a launch only compiles."""

    binaries: dict[str, Any] = field(default_factory=dict)  # by hash

    def launch(self, kernel: Any, *grid: int) -> Callable[..., Any]:
        def compile_only(*args: Any, **kwargs: Any) -> None:
            binary = kernel.run(*args, grid=grid, warmup=True, **(self.OPTIONS | kwargs))
            self.binaries[binary.hash] = binary

        return compile_only


def compile_launches(architecture: int, make_launches: Callable[[Gpu], None]) -> str:
    """Compile every kernel that `make_launches` launches, and check that each fits the GPU's memories."""
    shared_bytes = SHARED_BYTES[architecture]
    gpu = CompileOnlyGpu(torch.device("meta"), architecture, shared_bytes, multiprocessors=132)
    driver.set_active(
        SimpleNamespace(
            # Triton keeps binaries by device, so this keeps each architecture's apart.
            get_current_device=lambda: architecture,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    make_launches(gpu)

    all_metadata = [binary.metadata for binary in gpu.binaries.values()]
    for metadata in all_metadata:
        if metadata.shared > shared_bytes or (metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
            raise AssertionError(
                f"{metadata.name} needs {metadata.shared} bytes of shared memory, of {shared_bytes}, and "
                f"{metadata.tmem_size} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}"
            )
    most_used = max(metadata.shared for metadata in all_metadata)
    return f"{len(all_metadata)} binaries, in {most_used >> 10} of {shared_bytes >> 10} KiB of shared memory"


def _launch_matmuls(gpu: Gpu) -> None:
    for shape in _DOWN_PROJ, _QKV_PROJ, _LM_HEAD:
        _launch_every_tile(gpu, bfloat16, gpu.empty(*shape, dtype=bfloat16))
    for dtype in float16, float32:
        _launch_every_tile(gpu, dtype, gpu.empty(*_DOWN_PROJ, dtype=dtype))


def _launch_fp8_matmuls(gpu: Gpu) -> None:
    """Launch a matmul with block scales, and one with per-channel scales."""
    for shape, scales_per_output in (_DOWN_PROJ, _DOWN_PROJ[1] // SCALE_BLOCK), (_LM_HEAD, 1):
        weight = torch.empty(shape, dtype=float8_e4m3fn, device=gpu.device)
        _launch_every_tile(gpu, bfloat16, weight, gpu.empty(len(weight), scales_per_output))


def _launch_every_tile(gpu: Gpu, dtype: torch.dtype, weight: Tensor, scales: Tensor | None = None) -> None:
    """Launch a weight's embedding lookup, and its matmul with each size of tile."""
    kernels = GpuKernels(gpu, dtype)
    matrix = kernels.pack(weight, scales)
    kernels.embed(gpu.empty(1, dtype=int64), matrix)
    for num_tokens in 1, 32, 64, 2048:
        kernels.linear(gpu.empty(num_tokens, weight.shape[1]), matrix)


def _launch_norms(gpu: Gpu) -> None:
    for dtype, width in (bfloat16, 1024), (bfloat16, 4096), (float16, 5120), (float32, 16384):
        GpuKernels(gpu, dtype).add_norm(gpu.empty(1, width), gpu.empty(1, width), gpu.empty(width), 1e-6)
    GpuKernels(gpu, bfloat16).norm(gpu.empty(1, 48, 128), gpu.empty(40, 128), 1e-6)


def _launch_activations(gpu: Gpu) -> None:
    for dtype, gating in zip((bfloat16, float16, float32), get_args(Gating), strict=True):
        GpuKernels(gpu, dtype).gated(gpu.empty(1, 2 * 12288), gating)


def _launch_attention(gpu: Gpu) -> None:
    """Launch RoPE, the cache write and attention, for each shape of heads and each dtype of KV cache."""
    kernels = GpuKernels(gpu, bfloat16)
    num_tokens = 64
    per_token = gpu.empty(num_tokens, dtype=int64)
    starts = gpu.empty(num_tokens + 1, dtype=int64)
    batch = Batch(per_token, per_token, per_token, starts, gpu.empty(num_tokens, 2560, dtype=int64))
    for heads, kv_heads, head_size, window in _ATTENTION_SHAPES:
        params = AttentionParams(0.1, window, sinks=gpu.empty(heads) if window else None)
        qkv = gpu.empty(num_tokens, heads + 2 * kv_heads, head_size)
        cos_sin = gpu.empty(num_tokens, head_size)
        for cache_dtype in float16, float8_e4m3fn, float32:
            pages = kernels.allocate_pages(4096, kv_heads, head_size, cache_dtype)
            queries = kernels.rope_and_cache(qkv, cos_sin, batch, pages)
            kernels.attend(queries, batch, pages, params)


def _launch_moe(gpu: Gpu) -> None:
    """Launch the router and the down_proj of gpt-oss-20b, in bfloat16, FP8 and MXFP4."""
    kernels = GpuKernels(gpu, bfloat16)
    num_experts = 32
    top_k = 4
    width = 2880

    def per_output(count: int, dtype: torch.dtype) -> Tensor:
        return gpu.empty(num_experts, width, count, dtype=dtype)

    for weights, scales in (
        (per_output(width, bfloat16), None),
        (per_output(width, float8_e4m3fn), per_output(math.ceil(width / SCALE_BLOCK), float32)),
        (per_output(width // 2, uint8), per_output(width // MXFP4_BLOCK, uint8)),
    ):
        matrix = kernels.pack_experts(weights, scales)
        for num_tokens in 1, 2048:
            routes = kernels.route(gpu.empty(num_tokens, num_experts), top_k, renormalize=True)
            expert_outputs = kernels.linear_experts(gpu.empty(top_k * num_tokens, width), matrix, routes)
            kernels.combine(expert_outputs, routes)


def _launch_gated_delta(gpu: Gpu) -> None:
    """Launch a Gated DeltaNet layer of Qwen3.6-27B."""
    kernels = GpuKernels(gpu, bfloat16)
    shape = DeltaShape(key_heads=16, value_heads=48, key_size=128, value_size=128, conv_kernel_size=4)
    per_head = gpu.empty(shape.value_heads)
    weights = DeltaWeights(gpu.empty(shape.channels, shape.conv_kernel_size), per_head, per_head)
    integers = gpu.empty(9, dtype=int64)
    batch = Batch(integers, integers, integers, integers, gpu.empty(8, len(StateSlot._fields), dtype=int64))
    states = kernels.allocate_states(shape, num_slots=8, num_snapshots=8, max_draft_tokens=15)
    kernels.gated_delta(gpu.empty(9, shape.channels + 2 * shape.value_heads), weights, batch, states)


def _launch_sampling(gpu: Gpu) -> None:
    floats = gpu.empty(16)
    integers = gpu.empty(16, dtype=int64)
    metadata = SamplingMetadata(floats, integers, floats, integers, integers)
    for vocab_size in 49152, 151936, 151665:
        GpuKernels(gpu, bfloat16).sample(gpu.empty(16, vocab_size), metadata)


def _launch_step_kernels(gpu: Gpu) -> None:
    kernels = GpuKernels(gpu, bfloat16).step
    floats = gpu.empty(16)
    integers = gpu.empty(16, dtype=int64)
    matrix = gpu.empty(16, 32, dtype=int64)
    narrow_matrix = gpu.empty(16, 4096, dtype=torch.int32)
    state = SequenceState._make([integers] * len(SequenceState._fields))._replace(
        token_ids=narrow_matrix,
        draft_token_ids=matrix,
        draft_confidences=gpu.empty(16, 32),
        temperatures=floats,
        top_ps=floats,
    )
    metadata = SamplingMetadata(floats, integers, floats, integers, integers)
    inputs = PassInputs(integers, integers, integers, integers, integers, metadata)
    kernels.prepare_inputs(state, matrix, InputFormat(151936), inputs)
    kernels.prepare_pages(matrix, inputs, narrow_matrix, integers, matrix)
    kernels.prepare_states(state, matrix, matrix, inputs, matrix)
    kernels.append_drafts(state, matrix, inputs, integers, floats)
    kernels.accept(state, matrix, inputs, integers)
    kernels.match_context(state, matrix, 2, 8)
    kernels.copy_rows(RowTable([], matrix), matrix)


LAUNCHES = {
    "product": _launch_matmuls,
    "fp8": _launch_fp8_matmuls,
    "norm": _launch_norms,
    "activation": _launch_activations,
    "attention": _launch_attention,
    "experts": _launch_moe,
    "delta": _launch_gated_delta,
    "sampling": _launch_sampling,
    "step": _launch_step_kernels,
}
