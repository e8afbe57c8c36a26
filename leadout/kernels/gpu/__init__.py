"""The GPU back end, in Triton. Nothing is autotuned, since two replicas could then round differently."""

import torch
from torch import Tensor

from leadout.kernels.constants import PAGE_SIZE, SCALE_BLOCK
from leadout.kernels.gpu import (
    attention,
    cublas,
    gated_delta,
    matmul,
    moe,
    norm,
    quantization,
    rope,
    sampling,
)
from leadout.kernels.gpu.activation import activate
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.embedding import embed
from leadout.kernels.gpu.step import GpuStepKernels
from leadout.kernels.gpu.tiles import MatmulShape, TileTable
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
    Routes,
    SamplingMetadata,
)
from leadout.kernels.step import StepKernels


class GpuKernels:
    """Implements `Kernels` and `Float8Kernels` with Triton.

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
        return embed(self._gpu, token_ids, table)

    def linear(self, x: MatmulInput, weight: Matrix) -> Tensor:
        x, x_scales = self._matmul_operand(x, weight)
        if not self._batch_invariant and cublas.is_preferred(self._gpu, weight, len(x)):
            return cublas.multiply(x, x_scales, weight)
        return matmul.multiply(self._gpu, x, x_scales, weight, self._tiles, self._split_k_counters)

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

    def linear_experts(self, x: MatmulInput, weights: Matrix, routes: Routes) -> Tensor:
        x, x_scales = self._matmul_operand(x, weights)
        return moe.multiply(self._gpu, x, x_scales, weights, routes)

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

    def _upload_scales(self, scales: Tensor) -> Tensor:
        """Copy a weight's scales, [..., outputs, blocks of inputs], keeping one for each square block."""
        if scales.is_floating_point() and quantization.has_square_blocks(scales):
            return self._upload(scales[..., ::SCALE_BLOCK, :])
        return self._upload(scales.mT).mT  # a tile's outputs then have their scales side by side

    def _activation_dtype(self, weight: Matrix) -> torch.dtype:
        """Return the dtype that `weight` multiplies: its own, or the model's if a kernel dequantizes it."""
        if weight.scales is None or quantization.takes_float8(weight):
            return weight.data.dtype
        return self._dtype

    def _matmul_operand(self, x: MatmulInput, weight: Matrix) -> tuple[Tensor, Tensor | None]:
        """Return activations in the dtype that `weight` multiplies, and their scales if that is FP8."""
        if quantization.takes_float8(weight):
            if not isinstance(x, QuantizedActivations):
                x = quantization.quantize_activations(self._gpu, x.contiguous(), weight, self._dtype)
            return x.data, x.scales
        if isinstance(x, QuantizedActivations):
            assert x.unquantized is not None, "this weight was not among the activations' consumers"
            x = x.unquantized
        return x.to(self._activation_dtype(weight)).contiguous(), None


def _with_contiguous_rows(x: Tensor) -> Tensor:
    """Return `x` with a stride of 1 in its last dimension. The kernels take any stride in the others."""
    return x if x.stride(-1) == 1 else x.contiguous()
