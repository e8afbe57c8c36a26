"""The Llama family, which includes SmolLM2 and TinyLlama."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leadout.engine.models.interface import Inputs, KVShape
from leadout.engine.models.layers import AddNorm, Attention, GatedMlp, TokenTable, rotation_table
from leadout.engine.weights import Weights


class LlamaLayer:
    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        self.attention_norm = AddNorm(weights, f"{name}.input_layernorm", config)
        self.attention = Attention(weights, f"{name}.self_attn", config)
        self.mlp_norm = AddNorm(weights, f"{name}.post_attention_layernorm", config)
        self.mlp = GatedMlp(weights, f"{name}.mlp", config)


class Llama:
    def __init__(self, config: Any, weights: Weights, context: int) -> None:
        self.hidden_size = config.hidden_size
        self.embedding = TokenTable(weights, "model.embed_tokens", config)
        self.layers = [
            LlamaLayer(weights, f"model.layers.{i}", config) for i in range(config.num_hidden_layers)
        ]
        self.norm = AddNorm(weights, "model.norm", config)
        self.head = self.embedding if config.tie_word_embeddings else TokenTable(weights, "lm_head", config)
        self.rotations = rotation_table(config, context).to(weights.kernels.device)
        self.cache_shapes = [KVShape(layer.attention.kv_heads, config.head_dim) for layer in self.layers]

    def forward(self, inputs: Inputs, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        x, tapped = self.embedding.embed(inputs.token_ids), {}
        residual, rotation = torch.zeros_like(x), self.rotations[inputs.positions]
        for index, (layer, cache) in enumerate(zip(self.layers, inputs.cache, strict=True)):
            if index in taps:
                tapped[index] = x + residual
            x = layer.attention(layer.attention_norm(x, residual), rotation, *cache)
            x = layer.mlp(layer.mlp_norm(x, residual))
        tapped[len(self.layers)] = hidden = self.norm(x, residual)
        return hidden, [tapped[tap] for tap in taps]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)
