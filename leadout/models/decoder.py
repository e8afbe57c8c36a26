"""What the families have in common: an embedding, layers along a residual stream, a norm and a head."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from leadout.loader.weights import Weights
from leadout.models.interface import Inputs, LayerCache, Model
from leadout.models.layers.attention import Attention
from leadout.models.layers.basic import AddNorm, Embedding, GatedMlp
from leadout.models.layers.delta_net import GatedDelta
from leadout.models.layers.fusion import fuse
from leadout.models.layers.rope import rope_table


class Layer:
    """The stream is `x + residual`, coming and going: each sum is left to the kernel of the next norm."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        config: Any,
        attention: Attention | GatedDelta,
        mlp: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.attention, self.mlp = attention, mlp or GatedMlp(weights, f"{name}.mlp", config)
        self.attention_norm = AddNorm(weights, f"{name}.input_layernorm", config)
        self.mlp_norm = AddNorm(weights, f"{name}.post_attention_layernorm", config)

    def __call__(
        self, x: Tensor, residual: Tensor, rotation: Tensor, cache: LayerCache
    ) -> tuple[Tensor, Tensor]:
        x = self.attention(self.attention_norm(x, residual), rotation, cache)
        return self.mlp(self.mlp_norm(x, residual)), residual


class Decoder(Model):
    """`layer` makes each layer from the weights, its name, the config and its index."""

    def __init__(
        self, config: Any, weights: Weights, context: int, layer: Callable[[Weights, str, Any, int], Any]
    ) -> None:
        self.kernels, self.hidden_size = weights.kernels, config.hidden_size
        self.embedding = Embedding(weights, "model.embed_tokens", config)
        self.layers = [
            layer(weights, f"model.layers.{i}", config, i) for i in range(config.num_hidden_layers)
        ]
        self.norm = AddNorm(weights, "model.norm", config)
        self.head = self.embedding if config.tie_word_embeddings else Embedding(weights, "lm_head", config)
        if config.tie_word_embeddings:
            weights.tie("lm_head.weight", "model.embed_tokens.weight")
        self.cache_shapes = [shape for each in self.layers if (shape := each.attention.cache_shape)]
        self.rotations = self._rotations(config, context)
        self._fused = fuse(self.layers, self.kernels) if {*map(type, self.layers)} == {Layer} else None

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        return self.run(self.embedding.embed(inputs.token_ids), inputs, aux_layers)

    def run(self, x: Tensor, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """`forward`, from embeddings."""
        residual, tapped = torch.zeros_like(x), {}
        given = [] if self._fused else [*self._arguments(x, inputs)]
        for start, stop in pairwise(sorted({0, *aux_layers, len(self.layers)})):
            if start in aux_layers:
                tapped[start] = x + residual
            if self._fused:
                x = self._fused(
                    range(start, stop), x, residual, self.rotations[inputs.positions], inputs.cache
                )
            else:
                for index in range(start, stop):
                    x, residual = self.layers[index](x, residual, *given[index])
        tapped[len(self.layers)] = hidden = self.norm(x, residual)
        return hidden, [tapped[tap] for tap in aux_layers]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)

    def _rotations(self, config: Any, context: int) -> Any:
        return rope_table(config, context).to(self.kernels.device)

    def _arguments(self, x: Tensor, inputs: Inputs) -> Iterable[tuple[Any, ...]]:
        """What each layer takes after the stream."""
        rotation = self.rotations[inputs.positions]
        return [(rotation, cache) for cache in inputs.cache]
