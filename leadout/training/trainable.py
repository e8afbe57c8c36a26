"""Weights and kernels that can be differentiated, so that the networks that serve are the ones that learn."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention, silu

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.kernels.interface import AttentionParams, Kernels, Matrix
from leadout.loader.quantization import fp8
from leadout.loader.quantization.config import QuantLayout
from leadout.loader.weights import Rows, Weights, row_shards

TRUNK = 1 << 40  # the fork of a row that is not on any branch


class Tree(NamedTuple):
    """Stands in for a `Batch`. Each example is a trunk of true tokens, with a branch for each anchor.

    A branch sees itself, and the trunk before its fork. So one pass serves many anchors.
    """

    counts: list[int]  # of each example's rows
    positions: Tensor
    forks: Tensor


Pages = list[tuple[Tree, Tensor, Tensor]]  # the keys and values of each pass so far


class TrainingKernels:
    """As many of `Kernels` as a dense drafter calls, in plain batched torch."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._fast = device, torch.bfloat16 if device.type == "cuda" else torch.float32

    def pack(self, weight: Tensor, scales: Tensor | None = None) -> Matrix:
        weight = weight if scales is None else fp8.dequantize(weight, scales)
        return Matrix(weight.to(self.device, copy=True), len(weight))

    def embed(self, token_ids: Tensor, table: Matrix) -> Tensor:
        return table.data[token_ids].float()

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return (x.to(self._fast) @ weight.data.to(self._fast).T).float()

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(residual.add_(x).clone(), x.shape[-1:], weight, eps)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        normed, rest = x.tensor_split([len(weight)], dim=1)
        return torch.cat([rms_norm(normed, x.shape[-1:], eps=eps) * weight, rest], dim=1)

    def activate(self, x: Tensor, activation: str) -> Tensor:
        return silu(x) if activation == "silu" else gelu(x, approximate="tanh")

    def gated(self, gate_up: Tensor, gating: str) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.activate(gate, gating) * up

    def rope_and_cache(self, qkv: Tensor, rotation: Tensor, tree: Tree, pages: tuple[int, Pages]) -> Tensor:
        (kv_heads, passes), (cos, sin) = pages, rotation[:, None].chunk(2, dim=-1)
        turning, values = qkv.split([qkv.shape[1] - kv_heads, kv_heads], dim=1)
        first, second, rest = turning.split([cos.shape[2]] * 2 + [qkv.shape[2] - rotation.shape[1]], dim=-1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
        queries, keys = rotated.split([rotated.shape[1] - kv_heads, kv_heads], dim=1)
        passes.append((tree, keys, values))
        return queries

    def attend(self, queries: Tensor, tree: Tree, pages: tuple[int, Pages], sight: AttentionParams) -> Tensor:
        def by_example(tree: Tree, *rows: Tensor) -> list[tuple[Tensor, ...]]:
            return [*zip(*(each.split(tree.counts) for each in (*tree[1:], *rows)), strict=True)]

        outputs, stored = [], zip(*(by_example(*each) for each in pages[1]), strict=True)
        for (at, fork, asking), passes in zip(by_example(tree, queries), stored, strict=True):
            positions, forks, keys, values = map(torch.cat, zip(*passes, strict=True))
            back, fork = at[:, None] - positions, fork[:, None]
            visible = (forks == fork) | ((forks == TRUNK) & (positions < fork))
            visible &= ((back >= 0) | (not sight.causal)) & (back.abs() < (sight.window or TRUNK))
            q, k, v = (each.transpose(0, 1)[None].to(self._fast) for each in (asking, keys, values))
            output = scaled_dot_product_attention(q, k, v, visible, scale=sight.scale, enable_gqa=True)
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs).float()


class Parameters:
    """`Weights` under their published names. A network is cheap to build on them, and is built at each step.

    The tensors in `fixed` do not learn. The others come from `start`, or else from `fresh`.
    """

    def __init__(
        self,
        kernels: TrainingKernels,
        fixed: Mapping[str, Tensor],
        start: Weights | None,
        fresh: Callable[[str, tuple[int, ...]], Tensor],
    ) -> None:
        self.kernels, self.group, self.dtype = cast(Kernels, kernels), TensorParallelGroup(), torch.float32
        self.fixed, self._start, self._fresh = dict(fixed), start, fresh
        self.quant_layout: QuantLayout | None = None
        self.stacks: dict[tuple[tuple[str, Shard], ...], Tensor] = {}

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        return Matrix(stack := self._stack(rows, inputs), len(stack))

    def vector(self, rows: Rows) -> Tensor:
        return self._stack(rows)

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return self.fixed[name]

    def experts(self, *_: Any) -> Matrix:
        raise NotImplementedError

    def ignore(self, *_: Any) -> None:
        pass

    def tie(self, copy: str, original: str) -> None:
        pass

    def named(self) -> dict[str, Tensor]:
        return {
            name: part
            for rows, stack in self.stacks.items()
            for (name, _), part in zip(rows, stack.detach().split([run.size for _, run in rows]), strict=True)
        }

    def _stack(self, rows: Rows, *inputs: Shard) -> Tensor:
        if (name := next(iter(rows))) in self.fixed:
            return self.fixed[name]
        if (key := tuple(row_shards(rows))) not in self.stacks:
            if self._start:
                stack = self._start.matrix(rows, *inputs).data if inputs else self._start.vector(rows)
            else:
                stack = torch.cat(
                    [self._fresh(name, (run.size, *(n.size for n in inputs))) for name, run in key]
                )
            self.stacks[key] = stack.to(self.kernels.device, torch.float32).requires_grad_()
        return self.stacks[key]
