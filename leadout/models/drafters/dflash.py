"""DFlash: fills in a block of masks in one pass, attending to keys and values made from features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.weights import Weights
from leadout.models.decoder import Layer
from leadout.models.drafters.detection import Raw, trained_block_size
from leadout.models.drafters.network import (
    Design,
    DraftNetwork,
    Projection,
    checked_aux_layers,
    filled_in,
    require_same,
)
from leadout.models.interface import Inputs, Model
from leadout.models.layers.attention import Attention, window_of
from leadout.models.layers.basic import AddNorm, Linear, Norm
from leadout.models.layers.rope import rope_table


def _reading_share(config: Any) -> float:
    """By the rows of the matrices: a token of the context meets only `fc` and each layer's q, k and v."""
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    qkv = (heads + 2 * config.num_key_value_heads) * config.head_dim
    whole = layers * (qkv + heads * config.head_dim + 3 * config.intermediate_size) + config.vocab_size
    return min((len(config.target_aux_layers) * config.hidden_size + layers * qkv) / whole, 1.0)


def _usual_layer_ids(target_layers: int, layers: int) -> list[int]:
    if layers == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (layers - 1)) for index in range(layers)]


class _Fusion(Projection):
    def __init__(self, config: Any, weights: Weights) -> None:
        width = config.hidden_size
        self.fc = Linear.whole(weights, "fc", width, len(config.target_aux_layers) * width)
        self.norm = Norm(weights, "hidden_norm", config)

    def __call__(self, features: Tensor) -> Tensor:
        return self.norm(self.fc(features))


class DFlash(DraftNetwork):
    """A run is the anchor and then masks. Each mask's row predicts the token in its own place."""

    draft_style = "block"
    projection_class = _Fusion

    @staticmethod
    def design(source: Source, raw: Raw, target: Any, guesses: int) -> Design:
        config, layers = filled_in({**raw, "model_type": "qwen3"}), target.num_hidden_layers
        require_same("hidden size", config.hidden_size, target.hidden_size)
        require_same("vocabulary", config.vocab_size, target.vocab_size)
        require_same("number of layers", raw.get("num_target_layers", layers), layers)
        if guesses > (most := trained_block_size("dflash", raw) or 0):
            raise StartupError(f"it was trained for {most} guesses, and num_speculative_tokens is {guesses}.")
        if raw.get("mask_token_id") not in range(target.vocab_size):
            raise StartupError(f"its mask_token_id is {raw.get('mask_token_id')}, which is not a token.")
        ids = raw.get("target_layer_ids") or _usual_layer_ids(layers, config.num_hidden_layers)
        config.target_aux_layers, config.block_rows = checked_aux_layers(ids, 1, target), guesses + 1
        usual_scale = target.hidden_size**0.5 if target.model_type.startswith("gemma") else 1.0
        config.input_embedding_scale = raw.get("input_embedding_scale", usual_scale)
        config.reading_share = _reading_share(config)
        return Design(config)

    def __init__(self, config: Any, weights: Weights, context: int) -> None:
        super().__init__(config, weights)
        self.num_query_tokens, self.mask_token = config.block_rows, config.mask_token_id
        self.prefill_cost_fraction = getattr(config, "reading_share", 1.0)
        self.layers = [_layer(weights, config, index) for index in range(config.num_hidden_layers)]
        self.norm = AddNorm(weights, "norm", config)
        self.cache_shapes = [shape for each in self.layers if (shape := each.attention.cache_shape)]
        self.rotations = rope_table(config, context).to(self.kernels.device)
        self._embedding_scale = config.input_embedding_scale
        self._gain = getattr(config, "output_multiplier", 1.0)
        self._cap = getattr(config, "final_logit_softcapping", None)

    def precompute_context_kv(self, inputs: Inputs) -> None:
        """Caches each layer's keys and values of the projected features, which pass through no layer."""
        rotation = self.rotations[inputs.positions]
        for layer, cache in zip(self.layers, inputs.cache, strict=True):
            attention = layer.attention
            assert isinstance(attention, Attention) and inputs.hidden_states is not None
            attention.rotate(attention.normalise(attention.project(inputs.hidden_states)), rotation, cache)

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        x = self.kernels.embed(inputs.token_ids, self.target_embeddings.embedding) * self._embedding_scale
        residual, rotation = torch.zeros_like(x), self.rotations[inputs.positions]
        for layer, cache in zip(self.layers, inputs.cache, strict=True):
            x, residual = layer(x, residual, rotation, cache)
        return self.norm(x, residual), []

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.linear(hidden, self.target_embeddings.head)
        if self._cap:
            return self.kernels.activate(logits * (self._gain / self._cap), "tanh") * self._cap
        return logits if self._gain == 1 else logits * self._gain


def _layer(weights: Weights, config: Any, index: int) -> Layer:
    name, stated = f"layers.{index}", getattr(config, "is_causal", None)
    causal = config.layer_types[index] == "sliding_attention" if stated is None else bool(stated)
    window = window_of(config, index)
    return Layer(
        weights,
        name,
        config,
        Attention(weights, f"{name}.self_attn", config, window, causal=causal, norms=True),
    )


class DFlashPrefill(Model):
    """`DFlash.precompute_context_kv` as a model, for a runner to drive."""

    def __init__(self, network: DFlash) -> None:
        self.hidden_size, self.cache_shapes = network.hidden_size, network.cache_shapes
        self._network = network

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        self._network.precompute_context_kv(inputs)
        return inputs.positions.new_empty(len(inputs.positions), 0), []

    def logits(self, hidden: Tensor) -> Tensor:
        return self._network.logits(hidden)
