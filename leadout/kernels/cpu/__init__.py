"""The CPU back end: it hands torch's tensors to Numba's kernels, without copying them."""

import math
import mmap
from contextlib import suppress

import numba
import numpy as np
import torch
from torch import Tensor, from_numpy

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.cpu import attention, matmul, rows, sampling
from leadout.kernels.cpu.tile import PANEL_COLUMNS
from leadout.kernels.cpu.vector import LANES
from leadout.kernels.interface import Batch, Draws, Gating, KVPages, Matrix, Sight
from leadout.machine import usable_cores

_STORED_AS = {
    torch.float8_e4m3fn: torch.uint8,
    torch.bfloat16: torch.uint16,
    torch.float16: torch.int16,
    torch.float32: torch.float32,
}
_SLAB_BYTES, _CACHE_LINE = 256 << 20, 64


class CpuKernels:
    device = torch.device("cpu")
    capturable = False

    def __init__(self) -> None:
        self._threads = min(usable_cores(), numba.config.NUMBA_NUM_THREADS)
        self._slab = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        return Matrix(self._panels(weight), len(weight), None if scales is None else self._panels(scales))

    def allocate_pages(self, pages: int, heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        keys = self._zeros((pages, heads, head_size, PAGE_SIZE), dtype)
        values = self._zeros((pages, heads, PAGE_SIZE, math.ceil(head_size / LANES) * LANES), dtype)
        return KVPages(keys, values)

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return from_numpy(matmul.gather(token_ids.numpy(), *_operands(table)))

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        padded = matmul.multiply(x.numpy(), *_operands(weight), self._threads)
        return from_numpy(np.ascontiguousarray(padded[:, : weight.outputs]))

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return from_numpy(rows.add_norm(x.numpy(), residual.numpy(), weight.numpy(), eps))

    def gated(self, gate_up: Tensor, gating: Gating) -> Tensor:
        return from_numpy(rows.gated_silu(gate_up.numpy()))

    def rotate_and_cache(self, qkv: Tensor, rotation: Tensor, batch: Batch, pages: KVPages) -> Tensor:
        return from_numpy(attention.rotate_and_cache(*_arrays(qkv, rotation, batch.slots, *pages)))

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, sight: Sight) -> Tensor:
        arrays = _arrays(queries, batch.positions, batch.starts, batch.page_tables, *pages)
        return from_numpy(attention.attend(*arrays, sight.scale, self._threads))

    def sample(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        tokens, shares = sampling.sample(*_arrays(logits.contiguous(), *draws))
        return from_numpy(tokens), from_numpy(shares)

    def _panels(self, matrix: Tensor) -> Tensor:
        outputs, inputs = matrix.shape
        panels = self._zeros((math.ceil(outputs / PANEL_COLUMNS), inputs, PANEL_COLUMNS), matrix.dtype)
        matmul.pack(matrix.contiguous().view(panels.dtype).numpy(), panels.numpy())
        return panels

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Cut from large slabs, so that even small weights get huge pages. It takes no RAM until used."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._slab):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(AttributeError, OSError):  # only Linux has them, and not in every build
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._slab = torch.frombuffer(slab, dtype=torch.uint8)
        piece, self._slab = self._slab[:size], self._slab[math.ceil(size / _CACHE_LINE) * _CACHE_LINE :]
        return piece.view(_STORED_AS[dtype]).view(shape)


def _operands(matrix: Matrix) -> tuple[np.ndarray, np.ndarray | None]:
    return matrix.data.numpy(), None if matrix.scales is None else matrix.scales.numpy()


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in tensors]
