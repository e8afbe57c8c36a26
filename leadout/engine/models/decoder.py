"""What the families have in common: an embedding, layers along a residual stream, a norm and a head."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from leadout.engine.checkpoints.weights import Weights
from leadout.engine.models.attention import Attention
from leadout.engine.models.delta import GatedDelta
from leadout.engine.models.interface import Inputs, LayerCache, Model
from leadout.engine.models.layers import AddNorm, GatedMlp, TokenTable
from leadout.engine.models.rotation import rotation_table
from leadout.kernels.interface import DenseLayer, FusedLayer, FusingKernels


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
        if self._fused:
            return self._fused(x, residual, rotation, cache.batch, cache.store), residual
        x = self.attention(self.attention_norm(x, residual), rotation, cache)
        return self.mlp(self.mlp_norm(x, residual)), residual

    @cached_property
    def _fused(self) -> FusedLayer | None:
        attention, mlp, kernels = self.attention, self.mlp, self.mlp_norm.kernels
        if (
            not isinstance(kernels, FusingKernels)
            or type(attention) is not Attention
            or type(mlp) is not GatedMlp
        ):
            return None
        simple = all(
            each.bias is None and not each.partial for each in (attention.out, mlp.gate_up, mlp.down)
        )
        if not (simple and attention.cache_shape):
            return None
        dense = DenseLayer(
            attention_norm=self.attention_norm.weight,
            qkv=attention.qkv.matrix,
            qkv_bias=attention.qkv.bias,
            head_norms=attention.norm_weights,
            sight=attention.sight,
            out=attention.out.matrix,
            mlp_norm=self.mlp_norm.weight,
            gate_up=mlp.gate_up.matrix,
            gating=mlp.gating,
            down=mlp.down.matrix,
            eps=attention.eps,
        )
        return kernels.fuse(dense)


class Decoder(Model):
    """`layer` makes each layer from the weights, its name, the config and its index."""

    def __init__(
        self, config: Any, weights: Weights, context: int, layer: Callable[[Weights, str, Any, int], Any]
    ) -> None:
        self.kernels, self.hidden_size = weights.kernels, config.hidden_size
        self.embedding = TokenTable(weights, "model.embed_tokens", config)
        self.layers = [
            layer(weights, f"model.layers.{i}", config, i) for i in range(config.num_hidden_layers)
        ]
        self.norm = AddNorm(weights, "model.norm", config)
        self.head = self.embedding if config.tie_word_embeddings else TokenTable(weights, "lm_head", config)
        if config.tie_word_embeddings:
            weights.tie("lm_head.weight", "model.embed_tokens.weight")
        self.cache_shapes = [shape for each in self.layers if (shape := each.attention.cache_shape)]
        self.rotations = self._rotations(config, context)

    def forward(self, inputs: Inputs, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        return self.run(self.embedding.embed(inputs.token_ids), inputs, taps)

    def run(self, x: Tensor, inputs: Inputs, taps: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """`forward`, from embeddings."""
        residual, tapped = torch.zeros_like(x), {}
        for index, (layer, given) in enumerate(zip(self.layers, self._arguments(x, inputs), strict=True)):
            if index in taps:
                tapped[index] = x + residual
            x, residual = layer(x, residual, *given)
        tapped[len(self.layers)] = hidden = self.norm(x, residual)
        return hidden, [tapped[tap] for tap in taps]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden)

    def _rotations(self, config: Any, context: int) -> Any:
        return rotation_table(config, context).to(self.kernels.device)

    def _arguments(self, x: Tensor, inputs: Inputs) -> Iterable[tuple[Any, ...]]:
        """What each layer takes after the stream."""
        rotation = self.rotations[inputs.positions]
        return [(rotation, cache) for cache in inputs.cache]
