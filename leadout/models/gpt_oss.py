"""gpt-oss: an MoE with biases, attention sinks, and a sliding window in every other layer."""

from typing import Any

from leadout.errors import StartupError
from leadout.kernels.constants import CLAMP_LIMIT, CLAMP_SLOPE
from leadout.loader.weights import Weights
from leadout.models.decoder import DecoderLayer
from leadout.models.hf_config import get_sliding_window, with_overrides
from leadout.models.layers.attention import Attention
from leadout.models.layers.moe import MoE

# The kernels' clamped SwiGLU has these values compiled in.
_SWIGLU_CONSTANTS = {"swiglu_limit": CLAMP_LIMIT, "swiglu_alpha": CLAMP_SLOPE}


def gpt_oss_layer(weights: Weights, name: str, config: Any, index: int) -> DecoderLayer:
    """Attention with a sink for each head, and an MoE whose experts use a clamped SwiGLU."""
    for key, supported in _SWIGLU_CONSTANTS.items():
        value = getattr(config, key, supported)
        if value != supported:
            raise StartupError(f"{key} is {value}, and only {supported} is supported.")

    attention = Attention(weights, f"{name}.self_attn", config, get_sliding_window(config, index))
    sinks = weights.vector({f"{name}.self_attn.sinks": weights.group.shard(config.num_attention_heads)})
    attention.params = attention.params._replace(sinks=sinks)

    config = with_overrides(config, moe_intermediate_size=config.intermediate_size)
    moe = MoE(weights, f"{name}.mlp", config, router_name="router", gating="clamped", bias=True)
    return DecoderLayer(weights, name, config, attention, moe)
