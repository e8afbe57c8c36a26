"""The CPU back end: it hands torch's tensors to Numba's kernels, without copying them."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, from_numpy

from leadout.kernels.constants import INTEGER_BLOCK, PAGE_SIZE
from leadout.kernels.cpu import attention, delta, experts, layer, matmul, product, rounding, rows, sampling
from leadout.kernels.cpu.tile import PANEL_COLUMNS
from leadout.kernels.cpu.vector import LANES
from leadout.kernels.interface import (
    Activation,
    AttentionParams,
    Batch,
    DeltaShape,
    DeltaStates,
    DeltaWeights,
    DenseLayer,
    FusedLayers,
    Gating,
    KVPages,
    Matrix,
    QuantizedMatrix,
    Routes,
    SamplingMetadata,
    quantized_bytes,
)
from leadout.machine import usable_cores

_STORED_AS = {
    torch.int8: torch.int8,  # MXFP4
    torch.uint8: torch.uint8,  # and its scales
    torch.float8_e4m3fn: torch.uint8,
    torch.bfloat16: torch.uint16,
    torch.float16: torch.int16,
    torch.float32: torch.float32,
}
_SLAB_BYTES, _CACHE_LINE = 256 << 20, 64
_PANELS_AT_ONCE = 32  # that are widened to float32 to be rounded
_NO_PAGES = KVPages(*torch.empty(2, 0, 0, 0, 0, dtype=_STORED_AS[torch.float16]))
_NO_SINKS = torch.empty(0, dtype=torch.float32)


class CpuKernels:
    device = torch.device("cpu")
    capturable = False

    def __init__(self) -> None:
        self._threads = min(usable_cores(), numba.config.NUMBA_NUM_THREADS)
        self._slab = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        return self.pack_experts(weight[None], None if scales is None else scales[None])

    def pack_experts(self, weights: Tensor, scales: Tensor | None = None) -> Matrix:
        if weights.dtype == torch.uint8:
            data = self._panels(_pair_outputs(weights), PANEL_COLUMNS // 2)
        else:
            data = self._panels(weights)
        return Matrix(data, weights.shape[1], None if scales is None else self._panels(scales))

    def pack_quantized(self, weights: Tensor, bits: int) -> Matrix:
        count, outputs, inputs = weights.shape
        blocks = math.ceil(inputs / INTEGER_BLOCK), PANEL_COLUMNS * quantized_bytes(INTEGER_BLOCK, bits)
        panels = self._zeros((count, math.ceil(outputs / PANEL_COLUMNS), *blocks), torch.uint8)
        for weight, its_panels in zip(weights, panels, strict=True):
            pieces = weight.split(_PANELS_AT_ONCE * PANEL_COLUMNS), its_panels.split(_PANELS_AT_ONCE)
            for piece, out in zip(*pieces, strict=True):
                rounding.round_weight(*_arrays(piece.float(), out), bits)
        return QuantizedMatrix(panels.flatten(0, 1), outputs, bits=bits, inputs=inputs)

    def allocate_pages(self, pages: int, heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        keys = self._zeros((pages, heads, head_size, PAGE_SIZE), dtype)
        values = self._zeros((pages, heads, PAGE_SIZE, math.ceil(head_size / LANES) * LANES), dtype)
        return KVPages(keys, values)

    def allocate_states(self, shape: DeltaShape, seats: int, snapshots: int, guesses: int) -> DeltaStates:
        return DeltaStates(
            *(self._zeros(size, torch.float32) for size in shape.state_sizes(seats, snapshots, guesses))
        )

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        if isinstance(table, QuantizedMatrix):
            return from_numpy(rounding.gather(*_arrays(token_ids, table.data), table.bits, table.inputs))
        return from_numpy(matmul.gather(token_ids.numpy(), *_packed(table)[:2]))

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        padded = product.multiply(x.numpy(), _one_group(len(x)), _packed(weight), self._threads)
        return from_numpy(np.ascontiguousarray(padded[:, : weight.outputs]))

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return from_numpy(rows.add_norm(x.numpy(), residual.numpy(), weight.numpy(), eps))

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = x.numpy().copy()
        rows.norm_in_place(out, weight.contiguous().numpy(), eps)
        return from_numpy(out)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return from_numpy(rows.activate(*_arrays(x), rows.KINDS[activation], False))

    def gated(self, gate_up: Tensor, gating: Gating) -> Tensor:
        return from_numpy(rows.activate(*_arrays(gate_up), rows.KINDS[gating], True))

    def route(self, logits: Tensor, chosen: int, renormalise: bool) -> Routes:
        ids, weights = experts.route(*_arrays(logits), chosen, renormalise)
        return Routes(from_numpy(ids), from_numpy(weights), tuple(map(from_numpy, experts.group(ids))))

    def linear_experts(self, x: Tensor, weights: Matrix, routes: Routes) -> Tensor:
        order, places, groups = _arrays(*routes.grouping)
        by_expert = x.numpy()[order // (len(order) // len(x))]
        padded = product.multiply(by_expert, groups, _packed(weights), self._threads)
        return from_numpy(padded[places, : weights.outputs])

    def combine(self, products: Tensor, routes: Routes) -> Tensor:
        return from_numpy(experts.combine(*_arrays(products, routes.weights)))

    def gated_delta(self, x: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates) -> Tensor:
        by_tap = weights._replace(convolution=weights.convolution.T)
        arrays = _arrays(x, *by_tap, batch.starts, batch.page_tables, *states)
        return from_numpy(delta.gated_delta(*arrays, self._threads))

    def rope_and_cache(self, qkv: Tensor, rotation: Tensor, batch: Batch, pages: KVPages | None) -> Tensor:
        arrays = _arrays(qkv, rotation, batch.slots, *(pages or _NO_PAGES))
        return from_numpy(attention.rope_and_cache(*arrays))

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, sight: AttentionParams) -> Tensor:
        arrays = _arrays(queries, batch.positions, batch.starts, batch.page_tables, *pages)
        return from_numpy(attention.attend(*arrays, *_sinks_and_sight(sight), self._threads))

    def sample(self, logits: Tensor, draws: SamplingMetadata) -> tuple[Tensor, Tensor]:
        tokens, shares = sampling.sample(*_arrays(logits, *draws))
        return from_numpy(tokens), from_numpy(shares)

    def fuse(self, layers: Sequence[DenseLayer]) -> FusedLayers:
        weights = [self._operands(each) for each in layers]

        def run(
            which: range,
            x: Tensor,
            residual: Tensor,
            rotation: Tensor,
            caches: Sequence[tuple[Batch, KVPages]],
        ) -> Tensor:
            (stream, *shared), seen = _arrays(x, residual, rotation), None
            for index in which:
                batch, (keys, values) = caches[index]
                if batch is not seen:  # layers of one kind share theirs
                    seen, places = (
                        batch,
                        (*_arrays(batch.positions, batch.slots, batch.starts, batch.page_tables),),
                    )
                stream = layer.dense_layer(
                    stream, *shared, places, (keys.numpy(), values.numpy()), *weights[index]
                )
            return from_numpy(stream)

        return run

    def _operands(self, dense: DenseLayer) -> tuple[Any, ...]:
        sinks, sight = _sinks_and_sight(dense.sight)
        extras = (None if each is None else each.numpy() for each in (dense.qkv_bias, dense.head_norms))
        matrices = tuple(map(_packed, (dense.qkv, dense.out, dense.gate_up, dense.down)))
        vectors = *_arrays(dense.attention_norm, dense.mlp_norm), sinks, *extras
        return matrices, vectors, (dense.eps, rows.KINDS[dense.gating], sight, self._threads)

    def _panels(self, matrices: Tensor, columns: int = PANEL_COLUMNS) -> Tensor:
        count, outputs, inputs = matrices.shape
        panels = self._zeros((count, math.ceil(outputs / columns), inputs, columns), matrices.dtype)
        for matrix, its_panels in zip(matrices.view(panels.dtype), panels.numpy(), strict=True):
            matmul.pack(matrix.contiguous().numpy(), its_panels)
        return panels.flatten(0, 1)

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


def _pair_outputs(codes: Tensor) -> Tensor:
    """MXFP4 in which a byte holds two inputs of one output, to the reverse."""
    padded = torch.nn.functional.pad(codes, (0, 0, 0, codes.shape[1] % 2))
    even, odd = padded[:, 0::2], padded[:, 1::2]
    return torch.stack([even & 0x0F | odd << 4, even >> 4 | odd & 0xF0], dim=-1).flatten(2).view(torch.int8)


@cache
def _one_group(count: int) -> np.ndarray:
    return np.array([[0, 0, count]])


def _packed(matrix: Matrix) -> product.Packed:
    scales = None if matrix.scales is None else matrix.scales.numpy()
    return matrix.data.numpy(), matrix.bits if isinstance(matrix, QuantizedMatrix) else scales, matrix.outputs


def _sinks_and_sight(sight: AttentionParams) -> tuple[np.ndarray, tuple[float, int, bool, float]]:
    sinks = _NO_SINKS if sight.sinks is None else sight.sinks
    return sinks.contiguous().numpy(), (float(sight.scale), sight.window, sight.causal, float(sight.softcap))


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.contiguous().numpy() for tensor in tensors]
