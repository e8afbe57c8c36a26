"""The CPU back end: it hands torch's tensors to Numba's kernels, without copying them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, from_numpy

from leadout.kernels.composite import CompositeMatrix
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.cpu import (
    attention,
    compression,
    gated_delta,
    linear,
    matmul,
    moe,
    norm,
    quantized_matmul,
    rope,
    sampling,
)
from leadout.kernels.cpu.activation import ACTIVATION_IDS, activate
from leadout.kernels.cpu.allocator import STORAGE_DTYPES, SlabAllocator
from leadout.kernels.cpu.bfloat16_dot import HAS_VDPBF16PS
from leadout.kernels.cpu.fused_layers import CpuFusedLayers
from leadout.kernels.cpu.integer_layout import pack_parts
from leadout.kernels.cpu.linear import PackedWeight
from leadout.kernels.cpu.quantized_tile import tile_address
from leadout.kernels.cpu.step import CpuStepKernels
from leadout.kernels.cpu.tile import PANEL_COLUMNS
from leadout.kernels.cpu.vector import LANES
from leadout.kernels.integer import IntegerWeight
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
)
from leadout.kernels.step import StepKernels
from leadout.machine import usable_cores

# Empty tensors stand in for None, which would make Numba compile the kernels once more.
_NO_PAGES = KVPages(*torch.empty(2, 0, 0, 0, 0, dtype=STORAGE_DTYPES[torch.float16]))
_NO_SINKS = torch.empty(0, dtype=torch.float32)


@dataclass(frozen=True, kw_only=True)
class CpuIntegerMatrix(QuantizedMatrix):
    """An integer weight as flat bytes, with the table of its parts that `integer_layout.py` describes."""

    parts: np.ndarray


@dataclass(frozen=True, kw_only=True)
class CpuBfloat16Matrix(Matrix):
    """A bfloat16 weight, whose panels may hold pairs. With `headers`, they are compressed."""

    headers: Tensor | None


class CpuKernels:
    """Implements `Kernels` and `FusingKernels` with Numba."""

    device = torch.device("cpu")
    capturable = False
    step: StepKernels = CpuStepKernels()

    def __init__(self, rounds_activations: bool = False) -> None:
        """With `rounds_activations`, a matmul by bfloat16 weights rounds its activations to bfloat16 too."""
        self._rounds_activations = rounds_activations
        # Without the dot instruction, a pass of several tokens has no arithmetic to spare for decompression.
        self.compresses = rounds_activations and HAS_VDPBF16PS
        self._threads = min(usable_cores(), numba.config.NUMBA_NUM_THREADS)
        self._allocator = SlabAllocator()

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        return self.pack_experts(weight[None], None if scales is None else scales[None])

    def pack_experts(self, weights: Tensor, scales: Tensor | None = None) -> Matrix:
        if weights.dtype == torch.bfloat16:
            return self._pack_bfloat16(weights)
        if weights.dtype == torch.uint8:
            data = self._pack_panels(_repack_mxfp4(weights), PANEL_COLUMNS // 2)
        else:
            data = self._pack_panels(weights, PANEL_COLUMNS)
        if scales is not None:
            scales = self._pack_panels(scales, PANEL_COLUMNS)
        return Matrix(data, weights.shape[1], scales)

    def pack_integer(self, parts: Sequence[IntegerWeight]) -> Matrix:
        data, table = pack_parts(parts, self._allocator, tile_address)
        outputs = sum(part.outputs for part in parts)
        return CpuIntegerMatrix(data, outputs, inputs=parts[0].inputs, parts=table)

    def allocate_pages(self, num_pages: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        padded_head_size = math.ceil(head_size / LANES) * LANES
        keys = self._allocator.zeros((num_pages, kv_heads, head_size, PAGE_SIZE), dtype)
        values = self._allocator.zeros((num_pages, kv_heads, PAGE_SIZE, padded_head_size), dtype)
        return KVPages(keys, values)

    def allocate_states(
        self, shape: DeltaShape, num_slots: int, num_snapshots: int, max_draft_tokens: int
    ) -> DeltaStates:
        sizes = shape.state_sizes(num_slots, num_snapshots, max_draft_tokens)
        return DeltaStates(*(self._allocator.zeros(size, torch.float32) for size in sizes))

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        if isinstance(table, CpuIntegerMatrix):
            arrays = _arrays(token_ids, table.data)
            return from_numpy(quantized_matmul.embed(*arrays, table.parts, table.inputs))
        if isinstance(table, CpuBfloat16Matrix):
            rows = matmul.gather(token_ids.numpy(), table.data.numpy(), _array_or_none(table.headers))
            return from_numpy(rows).view(torch.bfloat16).float()
        return from_numpy(matmul.embed(token_ids.numpy(), table.data.numpy(), _array_or_none(table.scales)))

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if isinstance(weight, CompositeMatrix):
            return weight.linear(x, self.linear)
        padded = linear.multiply(x.numpy(), _single_segment(len(x)), _packed_weight(weight), self._threads)
        return from_numpy(np.ascontiguousarray(padded[:, : weight.outputs]))

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return from_numpy(norm.add_norm(x.numpy(), residual.numpy(), weight.numpy(), eps))

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = x.numpy().copy()
        norm.norm_heads_in_place(out, weight.contiguous().numpy(), eps)
        return from_numpy(out)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return from_numpy(activate(x.contiguous().numpy(), ACTIVATION_IDS[activation], False))

    def gated(self, gate_up: Tensor, gating: Gating) -> Tensor:
        return from_numpy(activate(gate_up.contiguous().numpy(), ACTIVATION_IDS[gating], True))

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routes:
        topk_ids, topk_weights = moe.route(logits.contiguous().numpy(), top_k, renormalize)
        grouping = tuple(from_numpy(array) for array in moe.sort_by_expert(topk_ids))
        return Routes(from_numpy(topk_ids), from_numpy(topk_weights), grouping)

    def linear_experts(self, x: Tensor, weights: Matrix, routes: Routes) -> Tensor:
        if isinstance(weights, CompositeMatrix):
            return weights.linear_experts(x, routes, self.linear_experts)
        sorted_routes, sorted_index_of_route, segments = _arrays(*routes.grouping)
        routes_per_row = len(sorted_routes) // len(x)
        sorted_x = x.numpy()[sorted_routes // routes_per_row]
        padded = linear.multiply(sorted_x, segments, _packed_weight(weights), self._threads)
        return from_numpy(padded[sorted_index_of_route, : weights.outputs])

    def combine(self, expert_outputs: Tensor, routes: Routes) -> Tensor:
        return from_numpy(moe.combine(*_arrays(expert_outputs, routes.weights)))

    def gated_delta(self, x: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates) -> Tensor:
        arrays = _arrays(
            x,
            weights.convolution.T,
            weights.decay_rates,
            weights.decay_biases,
            batch.starts,
            batch.page_tables,
            *states,
        )
        return from_numpy(gated_delta.gated_delta(*arrays, self._threads))

    def rope_and_cache(self, qkv: Tensor, cos_sin: Tensor, batch: Batch, pages: KVPages | None) -> Tensor:
        if pages is None:
            pages = _NO_PAGES
        return from_numpy(rope.rope_and_cache(*_arrays(qkv, cos_sin, batch.slots, *pages)))

    def attend(self, queries: Tensor, batch: Batch, pages: KVPages, params: AttentionParams) -> Tensor:
        arrays = _arrays(queries, batch.positions, batch.starts, batch.page_tables, *pages)
        return from_numpy(attention.attend(*arrays, _sinks(params), _scalar_params(params), self._threads))

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
        token_ids, confidences = sampling.sample(*_arrays(logits, *metadata))
        return from_numpy(token_ids), from_numpy(confidences)

    def fuse(self, layers: Sequence[DenseLayer]) -> FusedLayers:
        weights = [self._layer_weights(layer) for layer in layers]
        return CpuFusedLayers(weights, [layer.attention_params.window for layer in layers])

    def _layer_weights(self, layer: DenseLayer) -> tuple[Any, ...]:
        """Convert a layer's weights to the `LayerWeights` that `dense_layer.forward` takes."""
        matrices = tuple(
            _packed_weight(matrix) for matrix in (layer.qkv, layer.out, layer.gate_up, layer.down)
        )
        vectors = (
            *_arrays(layer.attention_norm, layer.mlp_norm),
            _sinks(layer.attention_params),
            _array_or_none(layer.qkv_bias),
            _array_or_none(layer.head_norms),
        )
        params = _scalar_params(layer.attention_params)
        scalars = (layer.eps, ACTIVATION_IDS[layer.gating], params, self._threads)
        return matrices, vectors, scalars

    def _pack_bfloat16(self, weights: Tensor) -> Matrix:
        """Pack [experts, outputs, inputs] as pairs if the activations are to be rounded, and compress it."""
        if self._rounds_activations and weights.shape[2] % 2 == 0:
            # Unlike torch, NumPy can view a tensor that starts at an odd element.
            bits = weights.view(torch.uint16).numpy().ravel()
            weights = from_numpy(bits.view(np.uint32)).view(*weights.shape[:2], -1)
        panels = self._pack_panels(weights, PANEL_COLUMNS)
        headers = from_numpy(compression.compress(panels.numpy())) if self.compresses else None
        return CpuBfloat16Matrix(panels, weights.shape[1], headers=headers)

    def _pack_panels(self, matrices: Tensor, columns: int) -> Tensor:
        """Copy [experts, outputs, inputs] to [experts * ceil(outputs / columns), inputs, columns]."""
        num_experts, outputs, inputs = matrices.shape
        shape = (num_experts, math.ceil(outputs / columns), inputs, columns)
        panels = self._allocator.zeros(shape, matrices.dtype)
        for matrix, expert_panels in zip(matrices.view(panels.dtype), panels.numpy(), strict=True):
            matmul.pack(matrix.contiguous().numpy(), expert_panels)
        return panels.flatten(0, 1)


def _repack_mxfp4(codes: Tensor) -> Tensor:
    """Repack MXFP4 so that a byte holds two outputs of one input, not two inputs of one output.

    uint8 [experts, outputs, inputs / 2] -> int8 [experts, ceil(outputs / 2), inputs].
    """
    padded = torch.nn.functional.pad(codes, (0, 0, 0, codes.shape[1] % 2))
    even_outputs = padded[:, 0::2]
    odd_outputs = padded[:, 1::2]
    even_inputs = (even_outputs & 0x0F) | (odd_outputs << 4)
    odd_inputs = (even_outputs >> 4) | (odd_outputs & 0xF0)
    return torch.stack([even_inputs, odd_inputs], dim=-1).flatten(2).view(torch.int8)


@cache
def _single_segment(num_rows: int) -> np.ndarray:
    """Return the segments of a dense matmul, in which expert 0 multiplies every row."""
    return np.array([[0, 0, num_rows]])


def _packed_weight(matrix: Matrix) -> PackedWeight:
    if isinstance(matrix, CpuIntegerMatrix):
        return matrix.data.numpy(), matrix.parts, matrix.outputs
    headers = matrix.headers if isinstance(matrix, CpuBfloat16Matrix) else None
    return matrix.data.numpy(), _array_or_none(matrix.scales), _array_or_none(headers), matrix.outputs


def _sinks(params: AttentionParams) -> np.ndarray:
    """Return the attention sinks, [heads], or an empty array if there are none."""
    sinks = _NO_SINKS if params.sinks is None else params.sinks
    return sinks.contiguous().numpy()


def _scalar_params(params: AttentionParams) -> attention.ScalarParams:
    return float(params.scale), params.window, params.causal, float(params.softcap)


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    """View tensors as numpy arrays, copying only those that are not contiguous."""
    return [tensor.contiguous().numpy() for tensor in tensors]


def _array_or_none(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else tensor.numpy()
