"""Mixture-of-experts layers. Every rank holds all the experts, and a shard of each one's width."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.fused_ops import fused_ops
from leadout.kernels.interface import Gating, MatmulInput, Matrix, Routes
from leadout.loader.weights import Weights
from leadout.models.layers.linear import Linear
from leadout.models.layers.mlp import get_gating, shard_intermediate

_GATE_UP = ("gate_proj", "up_proj")
_DOWN = ("down_proj",)


class Experts:
    """A layer's experts, which are gated MLPs, without their router."""

    def __init__(self, weights: Weights, name: str, config: Any, gating: Gating, bias: bool = False) -> None:
        self.kernels = weights.kernels
        self.ops = fused_ops(weights.kernels)
        self.group = weights.group
        self.gating = gating
        self.num_experts, self.top_k = _read_expert_counts(config)
        intermediate = shard_intermediate(weights, config.moe_intermediate_size)
        hidden = Shard.whole(config.hidden_size)

        self.gate_up_proj = weights.experts(self._rows(name, _GATE_UP, "weight", intermediate), hidden)
        self.down_proj = weights.experts(self._rows(name, _DOWN, "weight", hidden), intermediate)
        self.gate_up_bias: Tensor | None = None
        self.down_bias: Tensor | None = None
        if bias:
            self.gate_up_bias = self._load_bias(weights, name, _GATE_UP, intermediate)
            if self.group.rank == 0:  # the ranks' outputs are summed, so only one of them adds this bias
                self.down_bias = self._load_bias(weights, name, _DOWN, hidden)

    def __call__(self, x: MatmulInput, routes: Routes) -> Tensor:
        """The weighted sum of the outputs of each token's experts. Both are [tokens, hidden size]."""
        gate_up = self.ops.linear_experts(x, self.gate_up_proj, routes)  # [tokens * top_k, ...]
        if self.gate_up_bias is not None:
            gate_up.add_(self.gate_up_bias[routes.experts.flatten()])
        activated = self.ops.gated_quant(gate_up, self.gating, [self.down_proj])
        outputs = self.ops.linear_experts(activated, self.down_proj, routes)
        if self.down_bias is not None:
            outputs.add_(self.down_bias[routes.experts.flatten()])
        return self.group.all_reduce(self.kernels.combine(outputs, routes))

    def _rows(
        self, name: str, projections: Sequence[str], parameter: str, shard: Shard
    ) -> list[dict[str, Shard]]:
        """For each expert, the rows to load of its projections' `parameter`: "weight" or "bias"."""
        return [
            {f"{name}.{expert}.{projection}.{parameter}": shard for projection in projections}
            for expert in range(self.num_experts)
        ]

    def _load_bias(self, weights: Weights, name: str, projections: Sequence[str], shard: Shard) -> Tensor:
        """The projections' biases, [num_experts, projections * shard.size]."""
        rows: dict[str, Shard] = {}
        for expert_rows in self._rows(name, projections, "bias", shard):
            rows |= expert_rows
        return weights.vector(rows).view(self.num_experts, -1)


class MoE:
    """Experts and their router, which together take the place of the MLP in a decoder layer.

    With `renormalize`, the routing weights of a token's top-k experts are scaled to sum to 1.
    """

    def __init__(
        self,
        weights: Weights,
        name: str,
        config: Any,
        renormalize: bool = True,
        *,
        router_name: str = "gate",
        gating: Gating | None = None,
        bias: bool = False,
    ) -> None:
        self.kernels = weights.kernels
        self.renormalize = renormalize
        self.experts = Experts(weights, f"{name}.experts", config, gating or get_gating(config), bias)
        self.router = Linear.replicated(
            weights, f"{name}.{router_name}", self.experts.num_experts, config.hidden_size, bias
        )

    @property
    def input_matrices(self) -> list[Matrix]:
        """The weights that multiply its input."""
        return [self.router.matrix, self.experts.gate_up_proj]

    def __call__(self, x: MatmulInput) -> Tensor:
        """[tokens, hidden size] -> [tokens, hidden size]"""
        routes = self.kernels.route(self.router(x), self.experts.top_k, self.renormalize)
        return self.experts(x, routes)


def _read_expert_counts(config: Any) -> tuple[int, int]:
    """The number of experts in a layer, and for each token. The families name these keys differently."""
    num_experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or 0
    top_k = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
    if not 0 < top_k <= num_experts:
        raise StartupError(f"A token cannot go to {top_k} of {num_experts} experts.")
    return num_experts, top_k
