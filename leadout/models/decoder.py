"""The decoder that every family builds on: an embedding, a stack of layers, a final norm and an LM head."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from leadout.loader.weights import Weights
from leadout.models.interface import Inputs, LayerCache, Model
from leadout.models.layers.attention import Attention
from leadout.models.layers.delta_net import GatedDeltaNet
from leadout.models.layers.embedding import Embedding
from leadout.models.layers.fusion import fuse_layers
from leadout.models.layers.mlp import GatedMLP
from leadout.models.layers.moe import MoE
from leadout.models.layers.norm import FusedAddRMSNorm
from leadout.models.layers.rope import rope_table

# Builds one layer from (weights, the layer's name, config, the layer's index).
LayerBuilder = Callable[[Weights, str, Any, int], Any]


class DecoderLayer:
    """A pre-norm decoder layer. `mlp` defaults to a gated MLP."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        config: Any,
        self_attn: Attention | GatedDeltaNet,
        mlp: MoE | None = None,
    ) -> None:
        self.self_attn = self_attn
        self.mlp = mlp or GatedMLP(weights, f"{name}.mlp", config)
        self.input_layernorm = FusedAddRMSNorm(weights, f"{name}.input_layernorm", config)
        self.post_attention_layernorm = FusedAddRMSNorm(weights, f"{name}.post_attention_layernorm", config)

    def __call__(
        self, x: Tensor, residual: Tensor, cos_sin: Tensor, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        """Take and return `x` and `residual`, each [tokens, hidden size]. `residual` is updated in place.

        The hidden states are their sum, which is left for the next norm's kernel to compute.
        """
        normed = self.input_layernorm.for_matmuls(x, residual, self.self_attn.input_matrices)
        x = self.self_attn(normed, cos_sin, cache)
        normed = self.post_attention_layernorm.for_matmuls(x, residual, self.mlp.input_matrices)
        return self.mlp(normed), residual


class Decoder(Model):
    """A decoder-only transformer, whose layers `make_layer` builds."""

    def __init__(self, config: Any, weights: Weights, max_model_len: int, make_layer: LayerBuilder) -> None:
        self.kernels = weights.kernels
        self.hidden_size = config.hidden_size
        self.embedding = Embedding(weights, "model.embed_tokens", config)
        self.layers = [
            make_layer(weights, f"model.layers.{index}", config, index)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = FusedAddRMSNorm(weights, "model.norm", config)
        if config.tie_word_embeddings:
            self.head = self.embedding
            weights.tie("lm_head.weight", "model.embed_tokens.weight")
        else:
            self.head = Embedding(weights, "lm_head", config)

        self.cache_shapes = [
            layer.self_attn.cache_shape for layer in self.layers if layer.self_attn.cache_shape
        ]
        self.cos_sin_cache = self._build_cos_sin_cache(config, max_model_len)
        self._fused = None
        if {type(layer) for layer in self.layers} == {DecoderLayer}:
            self._fused = fuse_layers(self.layers, self.kernels)

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        return self.forward_from_embeddings(self.embedding.embed(inputs.token_ids), inputs, aux_layers)

    def forward_from_embeddings(
        self, x: Tensor, inputs: Inputs, aux_layers: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Run the layers as `forward` does, but from the input embeddings `x`, [tokens, hidden size]."""
        num_layers = len(self.layers)
        layer_arguments = [] if self._fused else self._layer_arguments(x, inputs)
        residual = torch.zeros_like(x)
        aux_hidden_states = {}
        # The layers run in stretches from one aux layer to the next, so that a fused stretch is one call.
        for start, stop in pairwise(sorted({0, *aux_layers, num_layers})):
            if start in aux_layers:
                aux_hidden_states[start] = x + residual
            if self._fused:
                cos_sin = self.cos_sin_cache[inputs.positions]
                x = self._fused(range(start, stop), x, residual, cos_sin, inputs.cache)
            else:
                for index in range(start, stop):
                    x, residual = self.layers[index](x, residual, *layer_arguments[index])
        hidden = self.norm(x, residual)
        aux_hidden_states[num_layers] = hidden
        return hidden, [aux_hidden_states[index] for index in aux_layers]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)

    def _build_cos_sin_cache(self, config: Any, max_model_len: int) -> Any:
        """The RoPE table, on the device. A family with several overrides this and `_layer_arguments`."""
        return rope_table(config, max_model_len).to(self.kernels.device)

    def _layer_arguments(self, embeddings: Tensor, inputs: Inputs) -> list[tuple[Any, ...]]:
        """For each layer, the arguments that it takes after `x` and `residual`."""
        cos_sin = self.cos_sin_cache[inputs.positions]
        return [(cos_sin, cache) for cache in inputs.cache]
