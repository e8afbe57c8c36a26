"""Qwen3.5 and 3.6, dense or with experts. Most of their layers are recurrent."""

from typing import Any

from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.loader.weights import Weights
from leadout.models.decoder import Decoder, Layer
from leadout.models.interface import LayerCache
from leadout.models.layers.attention import Attention
from leadout.models.layers.basic import GatedMlp, Linear, amended
from leadout.models.layers.delta_net import GatedDelta
from leadout.models.layers.moe import MoE


class GatedAttention(Attention):
    def __call__(self, x: Tensor, rotation: Tensor, cache: LayerCache) -> Tensor:
        gates, qkv = self.project(x).tensor_split([self.heads], dim=1)
        x = self.attend(self.rotate(self.normalise(qkv), rotation, cache), cache)
        return self.out(x * self.kernels.activate(gates.flatten(1), "sigmoid"))

    def _query_rows(self, queries: Shard) -> list[Shard]:
        """Each head's query is stored before its gate. All the gates go first, out of the others' way."""
        size, both = self.head_size, queries.times(2)
        starts = [*range(both.start + size, both.stop, 2 * size), *range(both.start, both.stop, 2 * size)]
        return [Shard(both.total, start, start + size) for start in starts]


class SharedExpertMoE(MoE):
    """With one more expert, which every token goes through."""

    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        super().__init__(weights, name, config)
        self.shared = GatedMlp(
            weights, f"{name}.shared_expert", config, config.shared_expert_intermediate_size
        )
        self.shared_gate = Linear.whole(weights, f"{name}.shared_expert_gate", 1, config.hidden_size)

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x) + self.shared(x) * self.kernels.activate(self.shared_gate(x), "sigmoid")


def zero_centred(config: Any) -> Any:
    """Its norms multiply by 1 + weight."""
    return amended(config, zero_centred_norms=True)


def qwen3_5_layer(weights: Weights, name: str, config: Any, recurrent: bool = False) -> Layer:
    config = zero_centred(config)
    attention = (
        GatedDelta(weights, f"{name}.linear_attn", config)
        if recurrent
        else GatedAttention(weights, f"{name}.self_attn", config, norms=True)
    )
    mixture = SharedExpertMoE(weights, f"{name}.mlp", config) if "moe" in config.model_type else None
    return Layer(weights, name, config, attention, mixture)


def qwen3_5(config: Any, weights: Weights, context: int) -> Decoder:
    def layer(weights: Weights, name: str, config: Any, index: int) -> Layer:
        if (kind := config.layer_types[index]) not in ("linear_attention", "full_attention"):
            raise StartupError(f"layer_types has {kind}, which Qwen3.5 does not.")
        return qwen3_5_layer(weights, name, config, kind == "linear_attention")

    return Decoder(zero_centred(config), weights, context, layer)
