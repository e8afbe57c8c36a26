"""Mixtures of experts. Each rank holds a share of every expert's width."""

from typing import Any

from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.interface import Gating, Routes
from leadout.loader.weights import Weights
from leadout.models.layers.basic import Linear, gating_of, inner_share


def count_experts(config: Any) -> tuple[int, int]:
    """In a layer, and for a token. Each family has its own words for them."""
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or 0
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
    if not 0 < chosen <= count:
        raise StartupError(f"A token cannot go to {chosen} of {count} experts.")
    return count, chosen


class Experts:
    """Gated MLPs, of which each token goes through those that it is routed to."""

    def __init__(self, weights: Weights, name: str, config: Any, gating: Gating, bias: bool = False) -> None:
        self.kernels, self.group, self.gating = weights.kernels, weights.group, gating
        self.count, self.chosen = count_experts(config)
        inner, hidden = inner_share(weights, config.moe_intermediate_size), Shard.whole(config.hidden_size)

        def each(kind: str, rows: Shard, *parts: str) -> list[dict[str, Shard]]:
            return [{f"{name}.{e}.{part}_proj.{kind}": rows for part in parts} for e in range(self.count)]

        def biases(rows: Shard, *parts: str) -> Tensor:
            names = {name: rows for expert in each("bias", rows, *parts) for name in expert}
            return weights.vector(names).view(self.count, -1)

        self.gate_up = weights.experts(each("weight", inner, "gate", "up"), hidden)
        self.down = weights.experts(each("weight", hidden, "down"), inner)
        self.gate_up_bias = biases(inner, "gate", "up") if bias else None
        # The ranks' results are summed, so only one adds it.
        self.down_bias = biases(hidden, "down") if bias and self.group.rank == 0 else None

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        x = _biased(self.kernels.linear_experts(x, self.gate_up, routes), self.gate_up_bias, routes)
        x = self.kernels.linear_experts(self.kernels.gated(x, self.gating), self.down, routes)
        return self.group.all_reduce(self.kernels.combine(_biased(x, self.down_bias, routes), routes))


def _biased(products: Tensor, biases: Tensor | None, routes: Routes) -> Tensor:
    return products if biases is None else products.add_(biases[routes.experts.flatten()])


class MoE:
    """Experts with their router, in the place of an MLP."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        config: Any,
        renormalise: bool = True,
        *,
        router: str = "gate",
        gating: Gating | None = None,
        bias: bool = False,
    ) -> None:
        self.kernels, self.renormalise = weights.kernels, renormalise
        self.experts = Experts(weights, f"{name}.experts", config, gating or gating_of(config), bias)
        self.router = Linear.whole(weights, f"{name}.{router}", self.experts.count, config.hidden_size, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.experts(x, self.kernels.route(self.router(x), self.experts.chosen, self.renormalise))
