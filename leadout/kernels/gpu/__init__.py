"""The GPU back end, in Triton. Nothing is tuned at run time, since a tile's shape could change the text."""

import torch
from torch import Tensor

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.gpu import attention, delta, experts, matmul, rows, sampling
from leadout.kernels.gpu.device import Gpu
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


class GpuKernels:
    """What only a product will read is written in `dtype`, the model's, ready for the tensor cores."""

    capturable = True

    def __init__(self, gpu: Gpu, dtype: torch.dtype, batch_invariant: bool = True) -> None:
        self.device, self._gpu, self._dtype, self._batch_invariant = gpu.device, gpu, dtype, batch_invariant
        self._arrivals = torch.zeros(matmul.PROGRAMS, dtype=torch.int32, device=gpu.device)

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        data = self._copy(weight.view(self._gpu.stored_as(weight.dtype)))
        return Matrix(data, weight.shape[-2], None if scales is None else self._copy(scales.mT))

    def pack_experts(self, weights: Tensor, scales: Tensor | None = None) -> Matrix:
        return self.pack(weights, scales)

    def allocate_pages(self, pages: int, heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        return KVPages(*self._gpu.empty(2, pages, heads, PAGE_SIZE, head_size, dtype=dtype))

    def allocate_states(self, shape: DeltaShape, seats: int, snapshots: int, guesses: int) -> DeltaStates:
        return DeltaStates.zeros(shape, seats, snapshots, guesses, self.device)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return matmul.gather(self._gpu, token_ids, table)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        x = self._rounded_for(weight, x)
        if weight.scales is None and not self._batch_invariant:
            return torch.mm(x, weight.data.T, out_dtype=torch.float32)
        return matmul.multiply(self._gpu, x, weight, self._arrivals)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.add_norm(self._gpu, x.contiguous(), residual, weight, eps, self._dtype)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.norm(self._gpu, _with_dense_rows(x), weight.contiguous(), eps)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return rows.activate(self._gpu, _with_dense_rows(x), activation, gated=False, dtype=torch.float32)

    def gated(self, gate_up: Tensor, gating: Gating) -> Tensor:
        return rows.activate(self._gpu, _with_dense_rows(gate_up), gating, gated=True, dtype=self._dtype)

    def route(self, logits: Tensor, chosen: int, renormalise: bool) -> Routes:
        return experts.route(self._gpu, _with_dense_rows(logits), chosen, renormalise)

    def linear_experts(self, x: Tensor, weights: Matrix, routes: Routes) -> Tensor:
        return experts.multiply(self._gpu, self._rounded_for(weights, x), weights, routes)

    def combine(self, products: Tensor, routes: Routes) -> Tensor:
        return experts.combine(self._gpu, products.contiguous(), routes.weights.contiguous())

    def gated_delta(self, x: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates) -> Tensor:
        return delta.gated_delta(self._gpu, _with_dense_rows(x.float()), weights, batch, states)

    def rope_and_cache(self, qkv: Tensor, rotation: Tensor, batch: Batch, pages: KVPages | None) -> Tensor:
        return attention.rope_and_cache(
            self._gpu, qkv.contiguous(), rotation.contiguous(), batch.slots, pages
        )

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, sight: AttentionParams) -> Tensor:
        return attention.attend(self._gpu, queries.contiguous(), batch, pages, sight, self._dtype)

    def sample(self, logits: Tensor, draws: SamplingMetadata) -> tuple[Tensor, Tensor]:
        return sampling.sample(self._gpu, _with_dense_rows(logits), draws)

    def _copy(self, tensor: Tensor) -> Tensor:
        return self._gpu.empty(*tensor.shape, dtype=tensor.dtype).copy_(tensor)

    def _rounded_for(self, weight: Matrix, x: Tensor) -> Tensor:
        return x.to(weight.data.dtype if weight.scales is None else self._dtype).contiguous()


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()
