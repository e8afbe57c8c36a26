"""The operations that a back end may fuse into fewer kernels, and their definitions by the plain ones."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast, runtime_checkable

import torch
from torch import Tensor

from leadout.kernels.interface import (
    AttentionParams,
    Batch,
    DeltaStates,
    DeltaWeights,
    Gating,
    Kernels,
    KVPages,
    MatmulInput,
    Matrix,
    Routes,
)


class HeadNorm(NamedTuple):
    """An RMS norm of each head."""

    weight: Tensor  # [normed heads, head size], for the first heads. Any further heads are left as they are
    eps: float


@runtime_checkable
class FusedOps(Protocol):
    """Chains of the operations of `Kernels` that layers call as one.

    Those named `..._quant` are given their `consumers`: the weights that will multiply the result, which
    nothing else may read. A back end may then quantize it for them in the same kernel.
    """

    def linear(self, x: MatmulInput, weight: Matrix) -> Tensor:
        """Run `Kernels.linear` on a tensor, or on activations that `weight` is a consumer of."""

    def linear_experts(self, x: MatmulInput, weights: Matrix, routes: Routes) -> Tensor:
        """Run `Kernels.linear_experts` on a tensor, or on activations that `weights` is a consumer of."""

    def add_norm_quant(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, consumers: Sequence[Matrix]
    ) -> MatmulInput:
        """Run `Kernels.add_norm`, and quantize the result for its consumers."""

    def gated_quant(self, gate_up: Tensor, gating: Gating, consumers: Sequence[Matrix]) -> MatmulInput:
        """Run `Kernels.gated`, and quantize the result for its consumers."""

    def norm_rope_and_cache(
        self, qkv: Tensor, norm: HeadNorm | None, cos_sin: Tensor, batch: Batch, pages: KVPages | None
    ) -> Tensor:
        """Apply `norm`, if there is one, and run `Kernels.rope_and_cache`. `qkv` may be a strided view."""

    def attend_quant(
        self,
        queries: Tensor,
        batch: Batch,
        pages: KVPages,
        params: AttentionParams,
        gate: Tensor | None,
        consumers: Sequence[Matrix],
    ) -> MatmulInput:
        """Run `Kernels.attend`, multiply by the sigmoid of any `gate`, and quantize for the consumers.

        `gate` is [tokens, heads * head size], and may be a strided view.
        """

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
        """Run `Kernels.gated_delta` and `norm`, multiply by the SiLU of `gate`, and quantize the result.

        The input is `qkv`, [tokens, channels], beside `ba`, [tokens, 2 * value heads]. `gate` and the result
        are [tokens, value heads * value size]. All three inputs may be strided views.
        """


def fused_ops(kernels: Kernels) -> FusedOps:
    """Return a back end's own fused operations if it has them, and else chains of its plain ones."""
    return kernels if isinstance(kernels, FusedOps) else UnfusedOps(kernels)


class UnfusedOps:
    """Implements `FusedOps` by calling a back end's plain operations in turn. It quantizes nothing."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def linear(self, x: MatmulInput, weight: Matrix) -> Tensor:
        return self._kernels.linear(cast(Tensor, x), weight)

    def linear_experts(self, x: MatmulInput, weights: Matrix, routes: Routes) -> Tensor:
        return self._kernels.linear_experts(cast(Tensor, x), weights, routes)

    def add_norm_quant(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, consumers: Sequence[Matrix]
    ) -> Tensor:
        return self._kernels.add_norm(x, residual, weight, eps)

    def gated_quant(self, gate_up: Tensor, gating: Gating, consumers: Sequence[Matrix]) -> Tensor:
        return self._kernels.gated(gate_up, gating)

    def norm_rope_and_cache(
        self, qkv: Tensor, norm: HeadNorm | None, cos_sin: Tensor, batch: Batch, pages: KVPages | None
    ) -> Tensor:
        if norm is not None:
            qkv = self._kernels.norm(qkv, norm.weight, norm.eps)
        return self._kernels.rope_and_cache(qkv, cos_sin, batch, pages)

    def attend_quant(
        self,
        queries: Tensor,
        batch: Batch,
        pages: KVPages,
        params: AttentionParams,
        gate: Tensor | None,
        consumers: Sequence[Matrix],
    ) -> Tensor:
        output = self._kernels.attend(queries, batch, pages, params)
        if gate is None:
            return output
        return output * self._kernels.activate(gate, "sigmoid")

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
    ) -> Tensor:
        output = self._kernels.gated_delta(torch.cat([qkv, ba], dim=1), weights, batch, states)
        normed = self._kernels.norm(output, norm.weight, norm.eps)
        return normed.flatten(1) * self._kernels.activate(gate, "silu")
