"""The GPU back end, in Triton. Nothing is autotuned, since a tile's shape could change the rounding."""

import torch
from torch import Tensor

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.gpu import attention, gated_delta, matmul, moe, norm, rope, sampling
from leadout.kernels.gpu.activation import activate
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.embedding import embed
from leadout.kernels.gpu.step import GpuStepKernels
from leadout.kernels.interface import (
    Activation,
    AttentionParams,
    Batch,
    DeltaShape,
    DeltaStates,
    DeltaWeights,
    Gating,
    KVPages,
    Matrix,
    Routes,
    SamplingMetadata,
)
from leadout.kernels.step import StepKernels


class GpuKernels:
    """Implements `Kernels` with Triton.

    Results that only a matmul will read are written in `dtype`, the model's, ready for the tensor cores.
    Without `batch_invariant`, matmuls with unscaled weights go to cuBLAS.
    """

    capturable = True

    def __init__(self, gpu: Gpu, dtype: torch.dtype, batch_invariant: bool = True) -> None:
        self.device = gpu.device
        self._gpu = gpu
        self._dtype = dtype
        self._batch_invariant = batch_invariant
        self._split_k_counters = torch.zeros(matmul.TARGET_PROGRAMS, dtype=torch.int32, device=gpu.device)
        self.step: StepKernels = GpuStepKernels(gpu)

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        data = self._upload(weight.view(self._gpu.storage_dtype(weight.dtype)))
        if scales is not None:
            scales = self._upload(scales.mT)  # as [blocks of inputs, outputs]
        return Matrix(data, weight.shape[-2], scales)

    def pack_experts(self, weights: Tensor, scales: Tensor | None = None) -> Matrix:
        return self.pack(weights, scales)

    def allocate_pages(self, num_pages: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        keys, values = self._gpu.empty(2, num_pages, kv_heads, PAGE_SIZE, head_size, dtype=dtype)
        return KVPages(keys, values)

    def allocate_states(
        self, shape: DeltaShape, num_slots: int, num_snapshots: int, max_draft_tokens: int
    ) -> DeltaStates:
        return DeltaStates.zeros(shape, num_slots, num_snapshots, max_draft_tokens, self.device)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return embed(self._gpu, token_ids, table)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        x = self._cast_for_matmul(x, weight)
        if weight.scales is None and not self._batch_invariant:
            return torch.mm(x, weight.data.T, out_dtype=torch.float32)
        return matmul.multiply(self._gpu, x, weight, self._split_k_counters)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm.add_norm(self._gpu, x.contiguous(), residual, weight, eps, self._dtype)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm.norm_heads(self._gpu, _with_contiguous_rows(x), weight.contiguous(), eps)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return activate(self._gpu, _with_contiguous_rows(x), activation, gated=False, dtype=torch.float32)

    def gated(self, gate_up: Tensor, gating: Gating) -> Tensor:
        return activate(self._gpu, _with_contiguous_rows(gate_up), gating, gated=True, dtype=self._dtype)

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routes:
        return moe.route(self._gpu, _with_contiguous_rows(logits), top_k, renormalize)

    def linear_experts(self, x: Tensor, weights: Matrix, routes: Routes) -> Tensor:
        return moe.multiply(self._gpu, self._cast_for_matmul(x, weights), weights, routes)

    def combine(self, expert_outputs: Tensor, routes: Routes) -> Tensor:
        return moe.combine(self._gpu, expert_outputs.contiguous(), routes.weights.contiguous())

    def gated_delta(self, x: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates) -> Tensor:
        return gated_delta.gated_delta(self._gpu, _with_contiguous_rows(x.float()), weights, batch, states)

    def rope_and_cache(self, qkv: Tensor, cos_sin: Tensor, batch: Batch, pages: KVPages | None) -> Tensor:
        return rope.rope_and_cache(self._gpu, qkv.contiguous(), cos_sin.contiguous(), batch.slots, pages)

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, params: AttentionParams) -> Tensor:
        return attention.attend(self._gpu, queries.contiguous(), batch, pages, params, self._dtype)

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
        return sampling.sample(self._gpu, _with_contiguous_rows(logits), metadata)

    def _upload(self, tensor: Tensor) -> Tensor:
        """Return a contiguous copy of `tensor` on the GPU."""
        return self._gpu.empty(*tensor.shape, dtype=tensor.dtype).copy_(tensor)

    def _cast_for_matmul(self, x: Tensor, weight: Matrix) -> Tensor:
        """Round activations to the weight's dtype, or to the model's if the weight is FP8 or MXFP4."""
        dtype = weight.data.dtype if weight.scales is None else self._dtype
        return x.to(dtype).contiguous()


def _with_contiguous_rows(x: Tensor) -> Tensor:
    """Return `x` with a stride of 1 in its last dimension. The kernels take any stride in the others."""
    return x if x.stride(-1) == 1 else x.contiguous()
