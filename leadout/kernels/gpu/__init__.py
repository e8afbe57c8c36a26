"""The GPU back end, in Triton. Nothing is autotuned, since two replicas could then round differently."""

from collections.abc import Sequence
from typing import cast

import torch
import triton
from torch import Tensor

from leadout.kernels.composite import CompositeMatrix, MatrixPart, stack_parts
from leadout.kernels.constants import PAGE_SIZE, SCALE_BLOCK
from leadout.kernels.fused_ops import HeadNorm, UnfusedOps
from leadout.kernels.gpu import (
    attention,
    cublas,
    gated_delta,
    integer,
    matmul,
    moe,
    quantization,
    rope,
    sampling,
)
from leadout.kernels.gpu.activation import activate
from leadout.kernels.gpu.attention_merge import merge_splits
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.embedding import embed
from leadout.kernels.gpu.norm import add_norm, gated_norm, norm_heads
from leadout.kernels.gpu.quantization import ActivationBuffers
from leadout.kernels.gpu.step import GpuStepKernels
from leadout.kernels.gpu.tiles import MatmulShape, TileTable
from leadout.kernels.integer import IntegerWeight
from leadout.kernels.interface import (
    Activation,
    AttentionParams,
    Batch,
    DeltaShape,
    DeltaStates,
    DeltaWeights,
    Gating,
    KVPages,
    MatmulInput,
    Matrix,
    QuantizedActivations,
    QuantizedMatrix,
    Routes,
    SamplingMetadata,
)
from leadout.kernels.step import StepKernels


class GpuKernels:
    """Implements `Kernels`, `FusedOps` and `Float8Kernels` with Triton.

    Results that only a matmul will read are written in `dtype`, the model's, ready for the tensor cores.
    Without `batch_invariant`, matmuls go to cuBLAS where it should be faster. `tiles` replaces the default
    tiles of dense matmuls, which changes no result.
    """

    capturable = True

    def __init__(
        self, gpu: Gpu, dtype: torch.dtype, batch_invariant: bool = True, tiles: TileTable | None = None
    ) -> None:
        self.device = gpu.device
        self.has_float8 = gpu.has_float8
        self._tiles = tiles or {}
        self._gpu = gpu
        self._dtype = dtype
        self._batch_invariant = batch_invariant
        self._split_k_counters = torch.zeros(matmul.TARGET_PROGRAMS, dtype=torch.int32, device=gpu.device)
        self.step: StepKernels = GpuStepKernels(gpu)

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        data = self._upload(weight.view(self._gpu.storage_dtype(weight.dtype)))
        if scales is not None:
            scales = self._upload_scales(scales)
        return Matrix(data, weight.shape[-2], scales)

    def pack_experts(self, weights: Tensor, scales: Tensor | None = None) -> Matrix:
        return self.pack(weights, scales)

    def pack_integer(self, parts: Sequence[IntegerWeight]) -> Matrix:
        return stack_parts([MatrixPart(integer.upload(self._gpu, part)) for part in parts])

    def quantize_float8(self, weight: Matrix) -> Matrix:
        return quantization.quantize_weight(self._gpu, weight)

    def matmul_shape(self, weight: Matrix) -> MatmulShape:
        """Return a dense weight's key in a table of tiles."""
        return MatmulShape.of(weight, weight.data.shape[1], self._activation_dtype(weight))

    def allocate_pages(self, num_pages: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        keys, values = self._gpu.empty(2, num_pages, kv_heads, PAGE_SIZE, head_size, dtype=dtype)
        return KVPages(keys, values)

    def allocate_states(
        self, shape: DeltaShape, num_slots: int, num_snapshots: int, max_draft_tokens: int
    ) -> DeltaStates:
        return DeltaStates.zeros(shape, num_slots, num_snapshots, max_draft_tokens, self.device)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        if isinstance(table, integer.GpuIntegerMatrix):
            return integer.embed(self._gpu, token_ids, table)
        return embed(self._gpu, token_ids, table)

    def linear(self, x: MatmulInput, weight: Matrix) -> Tensor:
        if isinstance(weight, CompositeMatrix):
            return weight.linear(_unquantized(x), self.linear)
        x, x_scales = self._matmul_operand(x, weight)
        if not self._batch_invariant and cublas.is_preferred(self._gpu, weight, len(x)):
            return cublas.multiply(x, x_scales, weight)
        return matmul.multiply(self._gpu, x, x_scales, weight, self._tiles, self._split_k_counters)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return cast(Tensor, self.add_norm_quant(x, residual, weight, eps, consumers=()))

    def add_norm_quant(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, consumers: Sequence[Matrix]
    ) -> MatmulInput:
        buffers = self._buffers(len(x), x.shape[1], consumers)
        add_norm(self._gpu, x.contiguous(), residual, weight, eps, buffers)
        return buffers.result

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm_heads(self._gpu, _with_contiguous_rows(x), weight.contiguous(), eps)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        buffers = ActivationBuffers(self._gpu, len(x), x.shape[1], torch.float32, consumers=())
        activate(self._gpu, _with_contiguous_rows(x), activation, buffers)
        return cast(Tensor, buffers.result)

    def gated(self, gate_up: Tensor, gating: Gating) -> Tensor:
        return cast(Tensor, self.gated_quant(gate_up, gating, consumers=()))

    def gated_quant(self, gate_up: Tensor, gating: Gating, consumers: Sequence[Matrix]) -> MatmulInput:
        buffers = self._buffers(len(gate_up), gate_up.shape[1] // 2, consumers)
        activate(self._gpu, _with_contiguous_rows(gate_up), gating, buffers)
        return buffers.result

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routes:
        return moe.route(self._gpu, _with_contiguous_rows(logits), top_k, renormalize)

    def linear_experts(self, x: MatmulInput, weights: Matrix, routes: Routes) -> Tensor:
        if isinstance(weights, CompositeMatrix):
            return weights.linear_experts(_unquantized(x), routes, self.linear_experts)
        x, x_scales = self._matmul_operand(x, weights)
        return moe.multiply(self._gpu, x, x_scales, weights, routes)

    def combine(self, expert_outputs: Tensor, routes: Routes) -> Tensor:
        return moe.combine(self._gpu, expert_outputs.contiguous(), routes.weights.contiguous())

    def gated_delta(self, x: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates) -> Tensor:
        _, value_heads, _, value_size = states.recurrent.shape
        qkv, ba = _with_contiguous_rows(x.float()).tensor_split([len(weights.convolution)], dim=1)
        out = self._gpu.empty(len(x), value_heads, value_size).zero_()
        gated_delta.gated_delta(self._gpu, qkv, ba, weights, batch, states, out)
        return out

    def gated_delta_quant(
        self,
        qkv: Tensor,
        ba: Tensor,
        gate: Tensor,
        weights: DeltaWeights,
        norm: HeadNorm,
        batch: Batch,
        states: DeltaStates,
        consumers: Sequence[Matrix],
    ) -> MatmulInput:
        _, value_heads, _, value_size = states.recurrent.shape
        if value_size != triton.next_power_of_2(value_size):  # its heads would straddle blocks of scales
            return UnfusedOps(self).gated_delta_quant(qkv, ba, gate, weights, norm, batch, states, consumers)
        out = self._gpu.empty(len(qkv), value_heads, value_size)
        qkv = _with_contiguous_rows(qkv)
        ba = _with_contiguous_rows(ba)
        gated_delta.gated_delta(self._gpu, qkv, ba, weights, batch, states, out)
        buffers = self._buffers(len(qkv), value_heads * value_size, consumers)
        gated_norm(self._gpu, out, _with_contiguous_rows(gate), norm, batch.starts, buffers)
        return buffers.result

    def rope_and_cache(self, qkv: Tensor, cos_sin: Tensor, batch: Batch, pages: KVPages | None) -> Tensor:
        return self.norm_rope_and_cache(qkv, None, cos_sin, batch, pages)

    def norm_rope_and_cache(
        self, qkv: Tensor, norm: HeadNorm | None, cos_sin: Tensor, batch: Batch, pages: KVPages | None
    ) -> Tensor:
        qkv = _with_contiguous_rows(qkv)
        return rope.rope_and_cache(self._gpu, qkv, norm, cos_sin.contiguous(), batch.slots, pages)

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, params: AttentionParams) -> Tensor:
        return cast(Tensor, self.attend_quant(queries, batch, pages, params, gate=None, consumers=()))

    def attend_quant(
        self,
        queries: Tensor,
        batch: Batch,
        pages: KVPages,
        params: AttentionParams,
        gate: Tensor | None,
        consumers: Sequence[Matrix],
    ) -> MatmulInput:
        num_tokens, heads, head_size = queries.shape
        splits = attention.attend_to_splits(self._gpu, queries.contiguous(), batch, pages, params)
        buffers = self._buffers(num_tokens, heads * head_size, consumers)
        if gate is not None:
            gate = _with_contiguous_rows(gate)
        merge_splits(self._gpu, splits, batch.starts, params.sinks, gate, buffers)
        return buffers.result

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
        return sampling.sample(self._gpu, _with_contiguous_rows(logits), metadata)

    def _buffers(self, num_tokens: int, width: int, consumers: Sequence[Matrix]) -> ActivationBuffers:
        return ActivationBuffers(self._gpu, num_tokens, width, self._dtype, consumers)

    def _upload(self, tensor: Tensor) -> Tensor:
        """Return a contiguous copy of `tensor` on the GPU."""
        return self._gpu.empty(*tensor.shape, dtype=tensor.dtype).copy_(tensor)

    def _upload_scales(self, scales: Tensor) -> Tensor:
        """Copy a weight's scales, [..., outputs, blocks of inputs], keeping one for each square block."""
        if scales.is_floating_point() and quantization.has_square_blocks(scales):
            return self._upload(scales[..., ::SCALE_BLOCK, :])
        return self._upload(scales.mT).mT  # a tile's outputs then have their scales side by side

    def _activation_dtype(self, weight: Matrix) -> torch.dtype:
        """Return the dtype that `weight` multiplies: its own, or the model's if a kernel dequantizes it."""
        if isinstance(weight, QuantizedMatrix):
            return self._dtype
        if weight.scales is None or quantization.takes_float8(weight):
            return weight.data.dtype
        return self._dtype

    def _matmul_operand(self, x: MatmulInput, weight: Matrix) -> tuple[Tensor, Tensor | None]:
        """Return activations in the dtype that `weight` multiplies, and their scales if that is FP8."""
        if quantization.takes_float8(weight):
            if not isinstance(x, QuantizedActivations):
                x = quantization.quantize_activations(self._gpu, x.contiguous(), weight, self._dtype)
            return x.data, x.scales
        return _unquantized(x).to(self._activation_dtype(weight)).contiguous(), None


def _unquantized(x: MatmulInput) -> Tensor:
    if isinstance(x, QuantizedActivations):
        assert x.unquantized is not None, "this weight was not among the activations' consumers"
        return x.unquantized
    return x


def _with_contiguous_rows(x: Tensor) -> Tensor:
    """Return `x` with a stride of 1 in its last dimension. The kernels take any stride in the others."""
    return x if x.stride(-1) == 1 else x.contiguous()
