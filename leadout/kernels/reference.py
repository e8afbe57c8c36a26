"""The kernels in plain torch: the definition that faster back ends are tested against.

torch picks its algorithms by shape, so each row is computed alone to keep it batch-invariant.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from leadout.kernels.constants import MIX_FIRST, MIX_SECOND, PAGE_SIZE, SCALE_BLOCK, STRIDE
from leadout.kernels.interface import Batch, Draws, Gating, KVPages, Matrix, Sight


class ReferenceKernels:
    capturable = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        scales = None if scales is None else scales.to(self.device, copy=True)
        return Matrix(weight.to(self.device, copy=True), len(weight), scales)

    def allocate_pages(self, pages: int, heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        return KVPages(*torch.empty(2, pages * PAGE_SIZE, heads, head_size, dtype=dtype, device=self.device))

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return _widen(table, token_ids)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return _row_by_row(_widen(weight, slice(None)).mv, x)

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        residual += x
        return _row_by_row(lambda row: row * (row.square().mean() + eps).rsqrt() * weight, residual)

    def gated(self, gate_up: Tensor, gating: Gating) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return _row_by_row(silu, gate) * up

    def rotate_and_cache(self, qkv: Tensor, rotation: Tensor, batch: Batch, pages: KVPages) -> Tensor:
        kv_heads = pages.keys.shape[1]
        cos, sin = rotation[:, None].chunk(2, dim=-1)
        first, second = qkv[:, :-kv_heads].chunk(2, dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        real = batch.slots >= 0
        for cache, new in zip(pages, (rotated[:, -kv_heads:], qkv[:, -kv_heads:]), strict=True):
            limit = torch.finfo(cache.dtype).max
            cache[batch.slots[real]] = new[real].clamp(-limit, limit).to(cache.dtype)
        return rotated[:, :-kv_heads].contiguous()

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, sight: Sight) -> Tensor:
        positions, offsets = batch.positions.tolist(), torch.arange(PAGE_SIZE, device=self.device)
        out = torch.zeros_like(queries).flatten(1)
        for page_table, (start, end) in zip(batch.page_tables, pairwise(batch.starts.tolist()), strict=True):
            slots = (page_table[:, None] * PAGE_SIZE + offsets).flatten()
            for row in range(start, end):
                keys, values = (cache[slots[: positions[row] + 1]].float() for cache in pages)
                groups = queries[row].clone().unflatten(0, (keys.shape[1], -1))
                weights = (torch.einsum("hgd,thd->hgt", groups, keys) * sight.scale).softmax(-1)
                out[row] = torch.einsum("hgt,thd->hgd", weights, values).flatten()
        return out

    def sample(self, logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        settings = zip(*(field.tolist() for field in draws), strict=True)
        scores = torch.stack([_scores(row, *draw) for row, draw in zip(logits, settings, strict=True)])
        return scores.argmax(-1), scores.softmax(-1).amax(-1).float()


def gumbel_noise(seed: int, position: int, vocabulary: int) -> Tensor:
    # In numpy, because torch has no unsigned 64-bit arithmetic.
    seeds, positions = np.array([[seed], [position]], np.int64).view(np.uint64)
    stream = _mix(_mix(seeds) + positions * STRIDE)
    bits = _mix(stream + np.arange(vocabulary, dtype=np.uint64) * STRIDE) >> 32
    return torch.from_numpy(-np.log(-np.log((bits + 0.5) / 2**32)))


def _mix(word: np.ndarray) -> np.ndarray:
    word = (word ^ (word >> 30)) * MIX_FIRST
    word = (word ^ (word >> 27)) * MIX_SECOND
    return word ^ (word >> 31)


def _scores(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int, position: int) -> Tensor:
    logits = logits.double() - logits.max()
    if temperature == 0:
        return logits
    logits /= temperature
    ranked = logits.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        shares = ranked.softmax(0)
        ranked = ranked[shares.cumsum(0) - shares < top_p]
    noise = gumbel_noise(seed, position, len(logits)).to(logits.device)
    return (logits + noise).masked_fill(logits < ranked[-1], -torch.inf)


def _widen(matrix: Matrix, rows: Tensor | slice) -> Tensor:
    values = matrix.data[rows].float()
    if matrix.scales is None:
        return values
    blocks = torch.arange(values.shape[1], device=values.device) // SCALE_BLOCK
    return values * matrix.scales[rows][:, blocks.clamp(max=matrix.scales.shape[1] - 1)]


def _row_by_row(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    # A fresh copy is always aligned alike, and alignment can change the order of a sum.
    return torch.stack([function(row.clone()) for row in x])
