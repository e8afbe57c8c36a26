"""Differentiable kernels, on which the drafter networks that serve can also be trained."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention, silu

from leadout.kernels.integer import IntegerWeight
from leadout.kernels.interface import AttentionParams, Matrix
from leadout.loader.quantization import fp8

TRUNK = 1 << 40  # in place of an anchor, for a row that is on no branch. It is beyond every position


class TreeBatch(NamedTuple):
    """The attention metadata of one forward pass, in place of the engine's `Batch`.

    An example is a tree: a trunk of the true tokens, and a branch for each anchor's block. A branch attends
    to itself and to the trunk before its anchor, so one pass serves many anchors.
    """

    row_counts: list[int]  # of each example
    positions: Tensor  # [rows]
    anchors: Tensor  # [rows] the anchor of each row's branch, or TRUNK


class _KeysAndValues(NamedTuple):
    """What attention needs of some earlier rows of one example."""

    positions: Tensor  # [rows]
    anchors: Tensor  # [rows]
    keys: Tensor  # [rows, KV heads, head size]
    values: Tensor  # likewise


class TrainingKVCache:
    """One layer's keys and values from the passes of one training step, in place of the engine's pages."""

    def __init__(self, num_kv_heads: int) -> None:
        self.num_kv_heads = num_kv_heads
        self._passes: list[list[_KeysAndValues]] = []  # by pass, and then by example

    def append(self, batch: TreeBatch, keys: Tensor, values: Tensor) -> None:
        fields = [tensor.split(batch.row_counts) for tensor in (batch.positions, batch.anchors, keys, values)]
        self._passes.append([_KeysAndValues(*example) for example in zip(*fields, strict=True)])

    def gather(self, example_index: int) -> _KeysAndValues:
        """One example's rows from all the passes so far."""
        parts = [examples[example_index] for examples in self._passes]
        return _KeysAndValues(*(torch.cat(field) for field in zip(*parts, strict=True)))


class TrainingKernels:
    """The part of the `Kernels` interface that a dense drafter calls, in plain torch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._matmul_dtype = torch.bfloat16 if device.type == "cuda" else torch.float32

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        if scales is not None:
            weight = fp8.dequantize(weight, scales)
        return Matrix(weight.to(self.device, copy=True), len(weight))

    def pack_integer(self, parts: Sequence[IntegerWeight]) -> Matrix:
        return self.pack(torch.cat([part.dequantize() for part in parts]))

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return table.data[token_ids].float()

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return (x.to(self._matmul_dtype) @ weight.data.to(self._matmul_dtype).T).float()

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        residual.add_(x)
        # The backward pass needs this sum, and the next layer will add to the residual in place.
        return rms_norm(residual.clone(), x.shape[-1:], weight, eps)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed_heads, other_heads = x.tensor_split([len(weight)], dim=1)
        return torch.cat([rms_norm(normed_heads, x.shape[-1:], eps=eps) * weight, other_heads], dim=1)

    def activate(self, x: Tensor, activation: str) -> Tensor:
        return silu(x) if activation == "silu" else gelu(x, approximate="tanh")

    def gated(self, gate_up: Tensor, gating: str) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.activate(gate, gating) * up

    def rope_and_cache(
        self, qkv: Tensor, cos_sin: Tensor, batch: TreeBatch, cache: TrainingKVCache
    ) -> Tensor:
        """Apply RoPE, cache the keys and values, and return the queries, [rows, heads, head size].

        `qkv` is [rows, heads + 2 * KV heads, head size], and `cos_sin` is [rows, rotary size].
        """
        num_kv_heads = cache.num_kv_heads
        num_heads = qkv.shape[1] - 2 * num_kv_heads
        rotary_size = cos_sin.shape[1]
        cos, sin = cos_sin[:, None].chunk(2, dim=-1)
        queries_and_keys, values = qkv.split([num_heads + num_kv_heads, num_kv_heads], dim=1)
        sizes = [rotary_size // 2, rotary_size // 2, qkv.shape[2] - rotary_size]
        first, second, unrotated = queries_and_keys.split(sizes, dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, unrotated], dim=-1)
        queries, keys = rotated.split([num_heads, num_kv_heads], dim=1)
        cache.append(batch, keys, values)
        return queries

    def attend(
        self, queries: Tensor, batch: TreeBatch, cache: TrainingKVCache, params: AttentionParams
    ) -> Tensor:
        """Tree attention, an example at a time: [rows, heads, head size] to [rows, heads * head size]."""
        positions = batch.positions.split(batch.row_counts)
        anchors = batch.anchors.split(batch.row_counts)
        outputs = []
        for index, example_queries in enumerate(queries.split(batch.row_counts)):
            cached = cache.gather(index)
            output = scaled_dot_product_attention(
                self._heads_first(example_queries),
                self._heads_first(cached.keys),
                self._heads_first(cached.values),
                _tree_mask(positions[index], anchors[index], cached, params),
                scale=params.scale,
                enable_gqa=True,
            )
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs).float()

    def _heads_first(self, x: Tensor) -> Tensor:
        """[rows, heads, head size] to the [1, heads, rows, head size] that torch's attention takes."""
        return x.transpose(0, 1)[None].to(self._matmul_dtype)


def _tree_mask(positions: Tensor, anchors: Tensor, cached: _KeysAndValues, params: AttentionParams) -> Tensor:
    """Which of the cached keys each query may attend to: [queries, keys]."""
    same_branch = cached.anchors == anchors[:, None]
    trunk_before_anchor = (cached.anchors == TRUNK) & (cached.positions < anchors[:, None])
    mask = same_branch | trunk_before_anchor
    distances = positions[:, None] - cached.positions
    if params.causal:
        mask &= distances >= 0
    if params.window:
        mask &= distances.abs() < params.window
    return mask
