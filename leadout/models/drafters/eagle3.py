"""EAGLE-3: one layer that reads a position's features beside the next token, and predicts the one after."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.tensor_files import Naming, TensorFiles
from leadout.loader.weights import Weights
from leadout.models.decoder import Layer
from leadout.models.drafters.detection import Raw
from leadout.models.drafters.network import (
    Design,
    DraftNetwork,
    Projection,
    checked_aux_layers,
    filled_in,
    require_same,
)
from leadout.models.interface import Inputs
from leadout.models.layers.attention import Attention, window_of
from leadout.models.layers.basic import AddNorm, Embedding, GatedMlp, Linear, Norm
from leadout.models.layers.rope import rope_table

_NAMING = Naming({"midlayer.": "layers.0."}, foreign=("t2d", "verifier_"))
_VARIANTS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


class _Fusion(Projection):
    def __init__(self, config: Any, weights: Weights) -> None:
        aux_layers, width = len(config.target_aux_layers), config.target_hidden_size
        self.fc = Linear.whole(weights, "fc", config.hidden_size, aux_layers * width)
        self.norms = (
            [Norm(weights, "input_norm", config, aux_layers * width)] if config.norm_before_fc else []
        )
        if config.fc_norm:
            self.norms = [Norm(weights, f"fc_norm.{tap}", config, width) for tap in range(aux_layers)]

    def __call__(self, features: Tensor) -> Tensor:
        if self.norms:
            parts = zip(self.norms, features.chunk(len(self.norms), dim=1), strict=True)
            features = torch.cat([norm(part) for norm, part in parts], dim=1)
        return self.fc(features)


class Eagle3(DraftNetwork):
    draft_style = "autoregressive"
    projection_class, prefix_lookahead_pages = _Fusion, 1
    aux_layers = (1,)  # its state, which stands in for features in its next guess

    @staticmethod
    def design(source: Source, raw: Raw, target: Any, guesses: int) -> Design:
        """The original layout keeps the layer's keys at the top, and speculators' nests them."""
        layer, layers = raw.get("transformer_layer_config") or raw, target.num_hidden_layers
        kind = "qwen3" if layer.get("model_type") == "qwen3" else "llama"
        config = filled_in({**layer, "model_type": kind}, **{key: bool(raw.get(key)) for key in _VARIANTS})
        config.target_hidden_size = raw.get("target_hidden_size") or config.hidden_size
        require_same("hidden size", config.target_hidden_size, target.hidden_size)
        require_same("vocabulary", config.vocab_size, target.vocab_size)
        if ids := (raw.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids"):
            config.target_aux_layers = checked_aux_layers(ids, 1, target)
        else:
            ids = raw.get("eagle_aux_hidden_state_layer_ids") or raw.get("aux_hidden_state_layer_ids")
            config.target_aux_layers = checked_aux_layers(ids or [2, layers // 2, layers - 3], 0, target)
        config.trained_length = layer.get("max_position_embeddings")
        config.draft_vocab_size = raw.get("draft_vocab_size") or config.vocab_size
        stored = TensorFiles(source.weight_files(), _NAMING).shapes
        config.own_embedding = "embed_tokens.weight" in stored or config.hidden_size != target.hidden_size
        config.maps_tokens = "d2t" in stored or config.draft_vocab_size != config.vocab_size
        return Design(config, _NAMING)

    def __init__(self, config: Any, weights: Weights, context: int) -> None:
        super().__init__(config, weights)
        self.input_hidden_size = width = config.hidden_size
        self._config = config
        self.embedding = Embedding(weights, "embed_tokens", config).matrix if config.own_embedding else None
        self.embedding_norm = Norm(weights, "layers.0.input_layernorm", config)
        self.feature_norm = Norm(weights, "layers.0.hidden_norm", config)
        self.attention = _attention(weights, config, 0, 2 * width)
        self.mlp_norm = AddNorm(weights, "layers.0.post_attention_layernorm", config)
        self.mlp = GatedMlp(weights, "layers.0.mlp", config)
        self.later_layers = [
            Layer(weights, f"layers.{index}", config, _attention(weights, config, index, width))
            for index in range(1, config.num_hidden_layers)
        ]
        self.norm = AddNorm(weights, "norm", config)
        self.head = Linear.whole(weights, "lm_head", config.draft_vocab_size, width)
        self.token_ids = _target_ids(weights, config) if config.maps_tokens else None  # of the head's rows
        attentions = [self.attention, *(each.attention for each in self.later_layers)]
        self.cache_shapes = [each.cache_shape for each in attentions if each.cache_shape]
        self.rotations = rope_table(config, context).to(self.kernels.device)

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        assert inputs.hidden_states is not None
        embedded = self.kernels.embed(inputs.token_ids, self.embedding or self.target_embeddings.embedding)
        normed, rotation = self.feature_norm(inputs.hidden_states), self.rotations[inputs.positions]
        residual = (normed if self._config.norm_before_residual else inputs.hidden_states).clone()
        x = self.attention(
            torch.cat([self.embedding_norm(embedded), normed], dim=1), rotation, inputs.cache[0]
        )
        x = self.mlp(self.mlp_norm(x, residual))
        for layer, cache in zip(self.later_layers, inputs.cache[1:], strict=True):
            x, residual = layer(x, residual, rotation, cache)
        hidden = self.norm(x, residual)
        return hidden, [hidden if self._config.norm_output else residual] * len(aux_layers)

    def logits(self, hidden: Tensor) -> Tensor:
        """In the target's ids, which the noise goes by."""
        logits = self.head(hidden)
        if self.token_ids is None:
            return logits
        whole = logits.new_full((len(logits), self._config.vocab_size), -torch.inf)
        return whole.index_copy_(1, self.token_ids, logits)


def _attention(weights: Weights, config: Any, index: int, inputs: int) -> Attention:
    window = window_of(config, index) if getattr(config, "layer_types", None) else 0
    if not window and (trained := getattr(config, "trained_length", None)):
        window = trained if trained < config.max_position_embeddings else 0  # it guesses badly from further
    norms = config.model_type == "qwen3"
    return Attention(weights, f"layers.{index}.self_attn", config, window, norms=norms, inputs=inputs)


def _target_ids(weights: Weights, config: Any) -> Tensor:
    offsets = weights.tensor("d2t", (config.draft_vocab_size,), torch.int64)
    ids = offsets + torch.arange(len(offsets), device=offsets.device)
    if ids.min() < 0 or ids.max() >= config.vocab_size:
        raise StartupError(f"The drafter's d2t leads outside the target's {config.vocab_size} tokens.")
    return ids
