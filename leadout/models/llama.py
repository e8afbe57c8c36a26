"""Llama, which includes SmolLM2 and TinyLlama, and the families that differ from it only in details."""

from typing import Any

from leadout.loader.weights import Weights
from leadout.models.decoder import Layer
from leadout.models.layers.attention import Attention, window_of
from leadout.models.layers.basic import amended
from leadout.models.layers.moe import MoE


def llama_layer(weights: Weights, name: str, config: Any, index: int) -> Layer:
    return Layer(weights, name, config, Attention(weights, f"{name}.self_attn", config))


def mistral_layer(weights: Weights, name: str, config: Any, index: int) -> Layer:
    attention = Attention(weights, f"{name}.self_attn", config, window_of(config, index))
    return Layer(weights, name, config, attention)


def qwen2_layer(weights: Weights, name: str, config: Any, index: int) -> Layer:
    return mistral_layer(weights, name, amended(config, qkv_bias=True, attention_bias=False), index)


def qwen3_layer(weights: Weights, name: str, config: Any, index: int) -> Layer:
    attention = Attention(weights, f"{name}.self_attn", config, window_of(config, index), norms=True)
    return Layer(weights, name, config, attention)


def qwen3_moe_layer(weights: Weights, name: str, config: Any, index: int) -> Layer:
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return qwen3_layer(weights, name, config, index)
    attention = Attention(weights, f"{name}.self_attn", config, window_of(config, index), norms=True)
    mixture = MoE(weights, f"{name}.mlp", config, config.norm_topk_prob)
    return Layer(weights, name, config, attention, mixture)
