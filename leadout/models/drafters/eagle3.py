"""EAGLE-3: a small autoregressive decoder that drafts from the hidden states of three target layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leadout.loader.hub import Source
from leadout.loader.tensor_files import TensorFiles
from leadout.loader.weights import Weights
from leadout.loader.weights_mapper import WeightsMapper
from leadout.models.decoder import DecoderLayer
from leadout.models.drafters.detection import RawConfig
from leadout.models.drafters.network import (
    DraftNetwork,
    DraftNetworkConfig,
    DraftVocabulary,
    HiddenStateProjection,
    config_with_defaults,
    require_same,
    require_vocabulary,
    to_aux_layers,
)
from leadout.models.hf_config import get_sliding_window
from leadout.models.interface import Inputs
from leadout.models.layers.attention import Attention
from leadout.models.layers.embedding import Embedding
from leadout.models.layers.linear import Linear
from leadout.models.layers.mlp import GatedMLP
from leadout.models.layers.norm import FusedAddRMSNorm, RMSNorm
from leadout.models.layers.rope import rope_table

_WEIGHTS_MAPPER = WeightsMapper({"midlayer.": "layers.0."}, skip_prefixes=("t2d", "verifier_"))
# Flags in config.json that add a norm, or move one.
_NORM_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


class _Eagle3Projection(HiddenStateProjection):
    """Combines the hidden states of several target layers into one.

    They may be normalized first: each layer's on its own (`fc_norm`), or all together (`norm_before_fc`).
    """

    def __init__(self, config: Any, weights: Weights) -> None:
        num_aux_layers = len(config.target_aux_layers)
        target_size = config.target_hidden_size
        self.fc = Linear.replicated(weights, "fc", config.hidden_size, num_aux_layers * target_size)
        self.norms: list[RMSNorm] = []
        if config.norm_before_fc:
            self.norms = [RMSNorm(weights, "input_norm", config, num_aux_layers * target_size)]
        if config.fc_norm:
            self.norms = [
                RMSNorm(weights, f"fc_norm.{index}", config, target_size) for index in range(num_aux_layers)
            ]

    def __call__(self, hidden_states: Tensor) -> Tensor:
        if self.norms:
            parts = hidden_states.chunk(len(self.norms), dim=1)
            normalized = [norm(part) for norm, part in zip(self.norms, parts, strict=True)]
            hidden_states = torch.cat(normalized, dim=1)
        return self.fc(hidden_states)


class Eagle3(DraftNetwork):
    """The EAGLE-3 network, which predicts token i + 2 from hidden state i and token i + 1.

    Its first layer's attention takes the two concatenated. Its LM head may cover only part of the vocabulary.
    """

    draft_style = "autoregressive"
    projection_class = _Eagle3Projection
    prefix_lookahead_pages = 1
    aux_layers = (1,)  # its one aux output takes the place of the target's hidden states in the next pass

    @staticmethod
    def configure(
        source: Source | None, raw_config: RawConfig, target_config: Any, num_speculative_tokens: int
    ) -> DraftNetworkConfig:
        # The original layout has the layer's keys at the top level, and the speculators layout nests them.
        layer_keys = raw_config.get("transformer_layer_config") or raw_config
        model_type = "qwen3" if layer_keys.get("model_type") == "qwen3" else "llama"
        norm_flags = {flag: bool(raw_config.get(flag)) for flag in _NORM_FLAGS}
        config = config_with_defaults({**layer_keys, "model_type": model_type}, **norm_flags)

        config.target_hidden_size = raw_config.get("target_hidden_size") or config.hidden_size
        require_same("hidden size", config.target_hidden_size, target_config.hidden_size)
        require_vocabulary(config.vocab_size, target_config)
        config.target_aux_layers = _target_aux_layers(raw_config, target_config)
        config.trained_length = layer_keys.get("max_position_embeddings")
        config.draft_vocab_size = raw_config.get("draft_vocab_size") or config.vocab_size

        # Only the files say whether it has an embedding of its own, and a map to the target's token ids.
        stored = TensorFiles(source.weight_files(), _WEIGHTS_MAPPER).shapes if source else {}
        fits_target_embedding = config.hidden_size == target_config.hidden_size
        config.own_embedding = "embed_tokens.weight" in stored or not fits_target_embedding
        config.maps_tokens = "d2t" in stored or config.draft_vocab_size != config.vocab_size
        return DraftNetworkConfig(config, _WEIGHTS_MAPPER)

    def __init__(self, config: Any, weights: Weights, max_model_len: int) -> None:
        super().__init__(config, weights)
        hidden_size = config.hidden_size
        self.input_hidden_size = hidden_size
        self._config = config
        self.embedding = Embedding(weights, "embed_tokens", config).matrix if config.own_embedding else None

        self.input_layernorm = RMSNorm(weights, "layers.0.input_layernorm", config)
        self.hidden_norm = RMSNorm(weights, "layers.0.hidden_norm", config)
        self.self_attn = _build_attention(weights, config, 0, input_size=2 * hidden_size)
        self.post_attention_layernorm = FusedAddRMSNorm(weights, "layers.0.post_attention_layernorm", config)
        self.mlp = GatedMLP(weights, "layers.0.mlp", config)

        attentions = [self.self_attn]
        self.later_layers = []
        for index in range(1, config.num_hidden_layers):
            attention = _build_attention(weights, config, index, input_size=hidden_size)
            attentions.append(attention)
            self.later_layers.append(DecoderLayer(weights, f"layers.{index}", config, attention))

        self.norm = FusedAddRMSNorm(weights, "norm", config)
        self.lm_head = Linear.replicated(weights, "lm_head", config.draft_vocab_size, hidden_size)
        self.draft_vocabulary = DraftVocabulary(weights, config) if config.maps_tokens else None
        self.cache_shapes = [attention.cache_shape for attention in attentions if attention.cache_shape]
        self.cos_sin_cache = rope_table(config, max_model_len).to(self.kernels.device)

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        assert inputs.hidden_states is not None
        cos_sin = self.cos_sin_cache[inputs.positions]
        embeddings = self.kernels.embed(inputs.token_ids, self.embedding or self.target_embeddings.embedding)
        normalized = self.hidden_norm(inputs.hidden_states)
        residual = normalized if self._config.norm_before_residual else inputs.hidden_states
        residual = residual.clone()  # the norms add to it in place

        x = torch.cat([self.input_layernorm(embeddings), normalized], dim=1)
        x = self.self_attn(x, cos_sin, inputs.cache[0])
        x = self.mlp(self.post_attention_layernorm(x, residual))
        for layer, cache in zip(self.later_layers, inputs.cache[1:], strict=True):
            x, residual = layer(x, residual, cos_sin, cache)

        hidden = self.norm(x, residual)
        next_input = hidden if self._config.norm_output else residual
        return hidden, [next_input for _ in aux_layers]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden)
        return self.draft_vocabulary.expand(logits) if self.draft_vocabulary else logits


def _target_aux_layers(raw_config: RawConfig, target_config: Any) -> tuple[int, ...]:
    """The target layers whose hidden states it takes. Each published layout lists them in its own way."""
    eagle_config = raw_config.get("eagle_config") or {}
    output_ids = eagle_config.get("eagle_aux_hidden_state_layer_ids")
    if output_ids:
        return to_aux_layers(output_ids, target_config, are_outputs=True)
    num_layers = target_config.num_hidden_layers
    input_ids = (
        raw_config.get("eagle_aux_hidden_state_layer_ids")
        or raw_config.get("aux_hidden_state_layer_ids")
        or [2, num_layers // 2, num_layers - 3]
    )
    return to_aux_layers(input_ids, target_config, are_outputs=False)


def _build_attention(weights: Weights, config: Any, index: int, input_size: int) -> Attention:
    window = get_sliding_window(config, index) if getattr(config, "layer_types", None) else 0
    # It drafts badly when it attends further back than it did in training.
    trained_length = getattr(config, "trained_length", None)
    if not window and trained_length and trained_length < config.max_position_embeddings:
        window = trained_length
    qk_norm = config.model_type == "qwen3"
    name = f"layers.{index}.self_attn"
    return Attention(weights, name, config, window, qk_norm=qk_norm, input_size=input_size)
