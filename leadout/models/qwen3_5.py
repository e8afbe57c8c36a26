"""Qwen3.5 and 3.6, dense or MoE. Most layers are Gated DeltaNet, and the rest are gated full attention."""

from typing import Any

from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.interface import MatmulInput, Matrix
from leadout.loader.weights import Weights
from leadout.models.decoder import Decoder, DecoderLayer
from leadout.models.hf_config import with_overrides
from leadout.models.interface import LayerCache
from leadout.models.layers.attention import Attention
from leadout.models.layers.delta_net import GatedDeltaNet
from leadout.models.layers.linear import Linear
from leadout.models.layers.mlp import GatedMLP
from leadout.models.layers.moe import MoE


class GatedAttention(Attention):
    """Attention whose output is multiplied by a sigmoid gate, which q_proj computes beside the queries."""

    def __call__(self, x: MatmulInput, cos_sin: Tensor, cache: LayerCache) -> Tensor:
        gates, qkv = self.project_qkv(x).tensor_split([self.num_heads], dim=1)
        queries = self.rope_and_cache(qkv, cos_sin, cache)
        return self.o_proj(self.attend(queries, cache, gates.flatten(1)))

    def _q_proj_rows(self, query_shard: Shard) -> list[Shard]:
        """All of this rank's gates and then its queries, so that q, k and v come out side by side."""
        # q_proj stores each head's query and then that head's gate.
        stored = query_shard.times(2)
        query_starts = list(range(stored.start, stored.stop, 2 * self.head_size))
        gate_starts = [start + self.head_size for start in query_starts]
        return [Shard(stored.total, start, start + self.head_size) for start in gate_starts + query_starts]


class SharedExpertMoE(MoE):
    """An MoE with one more expert, which every token goes through, weighted by a sigmoid gate."""

    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        super().__init__(weights, name, config)
        self.shared_expert = GatedMLP(
            weights, f"{name}.shared_expert", config, config.shared_expert_intermediate_size
        )
        self.shared_expert_gate = Linear.replicated(
            weights, f"{name}.shared_expert_gate", 1, config.hidden_size
        )

    @property
    def input_matrices(self) -> list[Matrix]:
        return [*super().input_matrices, *self.shared_expert.input_matrices, self.shared_expert_gate.matrix]

    def __call__(self, x: MatmulInput) -> Tensor:
        routed = super().__call__(x)
        shared = self.shared_expert(x)
        return routed + shared * self.kernels.activate(self.shared_expert_gate(x), "sigmoid")


def with_zero_centred_norms(config: Any) -> Any:
    """Mark a config as one whose norms multiply by 1 + weight, as Qwen3.5's do."""
    return with_overrides(config, zero_centred_norms=True)


def qwen3_5_layer(weights: Weights, name: str, config: Any, linear_attention: bool = False) -> DecoderLayer:
    """Gated DeltaNet or gated attention, and an MLP or an MoE. `config` must have zero-centred norms."""
    attention: GatedDeltaNet | GatedAttention
    if linear_attention:
        attention = GatedDeltaNet(weights, f"{name}.linear_attn", config)
    else:
        attention = GatedAttention(weights, f"{name}.self_attn", config, qk_norm=True)
    moe = SharedExpertMoE(weights, f"{name}.mlp", config) if "moe" in config.model_type else None
    return DecoderLayer(weights, name, config, attention, moe)


def qwen3_5(config: Any, weights: Weights, max_model_len: int) -> Decoder:
    """Build the whole model."""
    return Decoder(with_zero_centred_norms(config), weights, max_model_len, _layer_by_type)


def _layer_by_type(weights: Weights, name: str, config: Any, index: int) -> DecoderLayer:
    layer_type = config.layer_types[index]
    if layer_type not in ("linear_attention", "full_attention"):
        raise StartupError(f"layer_types has {layer_type}, which Qwen3.5 does not.")
    return qwen3_5_layer(weights, name, config, linear_attention=layer_type == "linear_attention")
