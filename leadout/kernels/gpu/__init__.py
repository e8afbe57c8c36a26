"""The GPU back end, in Triton. Nothing is tuned at run time, since a tile's shape could change the text."""

import torch
from torch import Tensor

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.gpu import attention, matmul, rows, sampling
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import Batch, Draws, Gating, KVPages, Matrix, Sight


class GpuKernels:
    """What only a product will read is written in `dtype`, the model's, ready for the tensor cores."""

    capturable = True

    def __init__(self, gpu: Gpu, dtype: torch.dtype, batch_invariant: bool = True) -> None:
        self.device, self._gpu, self._dtype, self._batch_invariant = gpu.device, gpu, dtype, batch_invariant
        self._arrivals = torch.zeros(matmul.PROGRAMS, dtype=torch.int32, device=gpu.device)

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        data = self._copy(weight.view(self._gpu.stored_as(weight.dtype)))
        return Matrix(data, len(weight), None if scales is None else self._copy(scales.T))

    def allocate_pages(self, pages: int, heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        return KVPages(*self._gpu.empty(2, pages, heads, PAGE_SIZE, head_size, dtype=dtype))

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return matmul.gather(self._gpu, token_ids, table)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        plain = weight.scales is None
        x = x.to(weight.data.dtype if plain else self._dtype).contiguous()
        if plain and not self._batch_invariant:
            return torch.mm(x, weight.data.T, out_dtype=torch.float32)
        return matmul.multiply(self._gpu, x, weight, self._arrivals)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rows.add_norm(self._gpu, x.contiguous(), residual, weight, eps, self._dtype)

    def gated(self, gate_up: Tensor, gating: Gating) -> Tensor:
        return rows.gated_silu(self._gpu, gate_up.contiguous(), self._dtype)

    def rotate_and_cache(self, qkv: Tensor, rotation: Tensor, batch: Batch, pages: KVPages) -> Tensor:
        return attention.rotate_and_cache(
            self._gpu, qkv.contiguous(), rotation.contiguous(), batch.slots, pages
        )

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, sight: Sight) -> Tensor:
        return attention.attend(self._gpu, queries, batch, pages, sight.scale, self._dtype)

    def sample(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        return sampling.sample(self._gpu, logits if logits.stride(1) == 1 else logits.contiguous(), draws)

    def _copy(self, tensor: Tensor) -> Tensor:
        return self._gpu.empty(*tensor.shape, dtype=tensor.dtype).copy_(tensor)
