"""gpt-oss: experts with biases, and attention with sinks that slides in every other layer."""

from typing import Any

from leadout.errors import StartupError
from leadout.kernels.constants import CLAMP_LIMIT, CLAMP_SLOPE
from leadout.loader.weights import Weights
from leadout.models.decoder import Layer
from leadout.models.layers.attention import Attention, window_of
from leadout.models.layers.basic import amended
from leadout.models.layers.moe import MoE


def gpt_oss_layer(weights: Weights, name: str, config: Any, index: int) -> Layer:
    for key, built_in in ("swiglu_limit", CLAMP_LIMIT), ("swiglu_alpha", CLAMP_SLOPE):
        if getattr(config, key, built_in) != built_in:
            raise StartupError(f"{key} is {getattr(config, key)}, and only {built_in} is supported.")
    attention = Attention(weights, f"{name}.self_attn", config, window_of(config, index))
    sinks = weights.vector({f"{name}.self_attn.sinks": weights.group.shard(config.num_attention_heads)})
    attention.sight = attention.sight._replace(sinks=sinks)
    config = amended(config, moe_intermediate_size=config.intermediate_size)
    mixture = MoE(weights, f"{name}.mlp", config, router="router", gating="clamped", bias=True)
    return Layer(weights, name, config, attention, mixture)
