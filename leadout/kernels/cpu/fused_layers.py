"""Runs a model's dense layers in as few calls to `dense_layer.forward` as their types allow, usually one."""

from collections.abc import Sequence
from itertools import groupby

import numba
import numpy as np
from torch import Tensor, from_numpy

from leadout.kernels.cpu import dense_layer
from leadout.kernels.cpu.dense_layer import LayerWeights
from leadout.kernels.interface import Batch, KVPages

LayerCaches = Sequence[tuple[Batch, KVPages]]


class CpuFusedLayers:
    """Implements `FusedLayers`."""

    def __init__(self, weights: Sequence[LayerWeights], windows: Sequence[int]) -> None:
        """Group the layers. `windows` has each one's attention window, which decides its page tables."""
        self._groups = []
        start = 0
        for _, members in groupby(zip(map(numba.typeof, weights), windows, strict=True)):
            stop = start + len(list(members))
            self._groups.append(_LayerGroup(range(start, stop), weights[start:stop]))
            start = stop

    def __call__(
        self, layer_indices: range, x: Tensor, residual: Tensor, cos_sin: Tensor, caches: LayerCaches
    ) -> Tensor:
        hidden = _array(x)
        for group in self._groups:
            hidden = group.forward(layer_indices, hidden, _array(residual), _array(cos_sin), caches)
        return from_numpy(hidden)


class _LayerGroup:
    """Consecutive layers whose weights have the same Numba type, and which share a `Batch`."""

    def __init__(self, indices: range, weights: Sequence[LayerWeights]) -> None:
        self._indices = indices
        self._weights = dense_layer.typed_list(weights)
        self._pages: list[KVPages] = []
        self._kv_caches = None  # `_pages`, as the kernel takes them

    def forward(
        self,
        layer_indices: range,
        x: np.ndarray,
        residual: np.ndarray,
        cos_sin: np.ndarray,
        caches: LayerCaches,
    ) -> np.ndarray:
        """Run those of this group's layers that are in `layer_indices`, which may be none."""
        first = self._indices.start
        start = max(layer_indices.start, first) - first
        stop = min(layer_indices.stop, self._indices.stop) - first
        if start >= stop:
            return x
        self._bind([pages for _, pages in caches[first : self._indices.stop]])
        batch, _ = caches[first]
        batch_arrays = tuple(map(_array, (batch.positions, batch.slots, batch.starts, batch.page_tables)))
        return dense_layer.forward(
            x, residual, cos_sin, batch_arrays, self._weights, self._kv_caches, start, stop
        )

    def _bind(self, pages: list[KVPages]) -> None:
        """Convert the layers' KV caches, unless they are those of the last pass."""
        if list(map(id, pages)) == list(map(id, self._pages)):
            return
        self._kv_caches = dense_layer.typed_list([(keys.numpy(), values.numpy()) for keys, values in pages])
        self._pages = pages


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy()
