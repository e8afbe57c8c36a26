"""Llama, which includes SmolLM2 and TinyLlama, and the families that differ from it only in details."""

from typing import Any

from leadout.loader.weights import Weights
from leadout.models.decoder import DecoderLayer
from leadout.models.hf_config import get_sliding_window, with_overrides
from leadout.models.layers.attention import Attention
from leadout.models.layers.moe import MoE


def llama_layer(weights: Weights, name: str, config: Any, index: int) -> DecoderLayer:
    """Full attention and a gated MLP."""
    attention = Attention(weights, f"{name}.self_attn", config)
    return DecoderLayer(weights, name, config, attention)


def mistral_layer(weights: Weights, name: str, config: Any, index: int) -> DecoderLayer:
    """Llama's layer, with an optional sliding window."""
    attention = Attention(weights, f"{name}.self_attn", config, get_sliding_window(config, index))
    return DecoderLayer(weights, name, config, attention)


def qwen2_layer(weights: Weights, name: str, config: Any, index: int) -> DecoderLayer:
    """Mistral's layer, with biases on q, k and v but none on o_proj."""
    return mistral_layer(weights, name, with_overrides(config, qkv_bias=True, attention_bias=False), index)


def qwen3_layer(weights: Weights, name: str, config: Any, index: int) -> DecoderLayer:
    """Mistral's layer, with norms on the queries and keys."""
    return DecoderLayer(weights, name, config, _qwen3_attention(weights, name, config, index))


def qwen3_moe_layer(weights: Weights, name: str, config: Any, index: int) -> DecoderLayer:
    """Qwen3's layer, with an MoE in place of the MLP unless the config makes this layer dense."""
    is_dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step != 0
    if is_dense:
        return qwen3_layer(weights, name, config, index)
    attention = _qwen3_attention(weights, name, config, index)
    moe = MoE(weights, f"{name}.mlp", config, renormalize=config.norm_topk_prob)
    return DecoderLayer(weights, name, config, attention, moe)


def _qwen3_attention(weights: Weights, layer_name: str, config: Any, index: int) -> Attention:
    window = get_sliding_window(config, index)
    return Attention(weights, f"{layer_name}.self_attn", config, window, qk_norm=True)
