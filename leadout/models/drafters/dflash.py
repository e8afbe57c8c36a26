"""DFlash: drafts a whole block in one pass, by filling in mask tokens.

Its KV cache holds the context, and is computed straight from the target's hidden states.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.weights import Weights
from leadout.models.decoder import DecoderLayer
from leadout.models.drafters.detection import RawConfig, trained_block_size
from leadout.models.drafters.network import (
    DraftNetwork,
    DraftNetworkConfig,
    HiddenStateProjection,
    config_with_defaults,
    require_same,
    to_aux_layers,
)
from leadout.models.hf_config import get_head_size, get_sliding_window
from leadout.models.interface import Inputs, Model
from leadout.models.layers.attention import Attention
from leadout.models.layers.linear import Linear
from leadout.models.layers.norm import FusedAddRMSNorm, RMSNorm
from leadout.models.layers.rope import rope_table


class _DFlashProjection(HiddenStateProjection):
    """Combines the hidden states of several target layers into one, and normalizes it."""

    def __init__(self, config: Any, weights: Weights) -> None:
        input_size = len(config.target_aux_layers) * config.hidden_size
        self.fc = Linear.replicated(weights, "fc", config.hidden_size, input_size)
        self.hidden_norm = RMSNorm(weights, "hidden_norm", config)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return self.hidden_norm(self.fc(hidden_states))


class DFlash(DraftNetwork):
    """A stack of Qwen3 layers that uses the target's embedding and LM head.

    `forward` takes `num_query_tokens` tokens for each sequence: the anchor, which is the token that the
    target sampled last, and then mask tokens. Each mask's row predicts the token at its own position.
    """

    draft_style = "block"
    uses_target_head = True
    projection_class = _DFlashProjection

    @staticmethod
    def configure(
        source: Source | None, raw_config: RawConfig, target_config: Any, num_speculative_tokens: int
    ) -> DraftNetworkConfig:
        config = config_with_defaults({**raw_config, "model_type": "qwen3"})
        target_layers = target_config.num_hidden_layers
        require_same("hidden size", config.hidden_size, target_config.hidden_size)
        require_same("vocabulary", config.vocab_size, target_config.vocab_size)
        require_same("number of layers", raw_config.get("num_target_layers", target_layers), target_layers)
        max_block_size = trained_block_size("dflash", raw_config) or 0
        if num_speculative_tokens > max_block_size:
            raise StartupError(
                f"it was trained for {max_block_size} draft tokens, and num_speculative_tokens is "
                f"{num_speculative_tokens}."
            )
        mask_token = raw_config.get("mask_token_id")
        if mask_token not in range(target_config.vocab_size):
            raise StartupError(f"its mask_token_id is {mask_token}, which is not a token.")

        layer_ids = raw_config.get("target_layer_ids")
        if not layer_ids:
            layer_ids = _default_target_layer_ids(target_layers, config.num_hidden_layers)
        config.target_aux_layers = to_aux_layers(layer_ids, target_config, are_outputs=True)
        config.num_query_tokens = num_speculative_tokens + 1
        is_gemma = target_config.model_type.startswith("gemma")
        default_scale = target_config.hidden_size**0.5 if is_gemma else 1.0
        config.input_embedding_scale = raw_config.get("input_embedding_scale", default_scale)
        return DraftNetworkConfig(config)

    def __init__(self, config: Any, weights: Weights, max_model_len: int) -> None:
        super().__init__(config, weights)
        self.num_query_tokens = config.num_query_tokens
        self.mask_token = config.mask_token_id
        self.prefill_cost_fraction = _prefill_cost_fraction(config)
        self.layers = [_build_layer(weights, config, index) for index in range(config.num_hidden_layers)]
        self.norm = FusedAddRMSNorm(weights, "norm", config)
        self.context_kv_proj = _build_context_kv_proj(weights, config)
        self.cache_shapes = [
            layer.self_attn.cache_shape for layer in self.layers if layer.self_attn.cache_shape
        ]
        self.cos_sin_cache = rope_table(config, max_model_len).to(self.kernels.device)
        self._embedding_scale = config.input_embedding_scale
        self._logit_scale = getattr(config, "output_multiplier", 1.0)
        self._logit_softcap = getattr(config, "final_logit_softcapping", None)

    def precompute_context_kv(self, inputs: Inputs) -> None:
        """Cache every layer's keys and values for context tokens, from their projected hidden states.

        All layers take the same `inputs.hidden_states`, [tokens, hidden size], so no layer is run, and one
        matmul serves them all.
        """
        assert inputs.hidden_states is not None
        cos_sin = self.cos_sin_cache[inputs.positions]
        keys_and_values = self.context_kv_proj(inputs.hidden_states).chunk(len(self.layers), dim=1)
        for layer, kv, cache in zip(self.layers, keys_and_values, inputs.cache, strict=True):
            attention = layer.self_attn
            assert isinstance(attention, Attention) and attention.head_norm_weights is not None
            key_norm_weights = attention.head_norm_weights[attention.num_heads :]
            heads = self.kernels.norm(
                kv.unflatten(1, (-1, attention.head_size)), key_norm_weights, attention.eps
            )
            self.kernels.rope_and_cache(heads, cos_sin, cache.batch, cache.store)

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        x = self.kernels.embed(inputs.token_ids, self.target_embeddings.embedding) * self._embedding_scale
        residual = torch.zeros_like(x)
        cos_sin = self.cos_sin_cache[inputs.positions]
        for layer, cache in zip(self.layers, inputs.cache, strict=True):
            x, residual = layer(x, residual, cos_sin, cache)
        return self.norm(x, residual), []

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.linear(hidden, self.target_embeddings.head)
        if self._logit_softcap:
            scaled = logits * (self._logit_scale / self._logit_softcap)
            return self.kernels.activate(scaled, "tanh") * self._logit_softcap
        return logits if self._logit_scale == 1 else logits * self._logit_scale


class DFlashPrefill(Model):
    """`DFlash.precompute_context_kv` as a `Model`, so that a model runner can drive it."""

    def __init__(self, network: DFlash) -> None:
        self.hidden_size = network.hidden_size
        self.input_hidden_size = network.hidden_size
        self.cache_shapes = network.cache_shapes
        self._network = network

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """Fill the KV cache. There are no final hidden states, so the result is [tokens, 0]."""
        self._network.precompute_context_kv(inputs)
        return inputs.positions.new_empty(len(inputs.positions), 0), []

    def logits(self, hidden: Tensor) -> Tensor:
        return self._network.logits(hidden)


def _build_layer(weights: Weights, config: Any, index: int) -> DecoderLayer:
    """A Qwen3 layer. Unless the config says otherwise, only a sliding-window one is causal within a block."""
    name = f"layers.{index}"
    causal = getattr(config, "is_causal", None)
    if causal is None:
        causal = config.layer_types[index] == "sliding_attention"
    window = get_sliding_window(config, index)
    attention = Attention(weights, f"{name}.self_attn", config, window, causal=bool(causal), qk_norm=True)
    return DecoderLayer(weights, name, config, attention)


def _build_context_kv_proj(weights: Weights, config: Any) -> Linear:
    """Every layer's k_proj and v_proj once more, stacked: layer 0's keys, then its values, and so on."""
    kv_rows = Shard.whole(config.num_key_value_heads * get_head_size(config))
    rows = {
        f"layers.{index}.self_attn.{projection}": kv_rows
        for index in range(config.num_hidden_layers)
        for projection in ("k_proj", "v_proj")
    }
    return Linear(weights, rows, Shard.whole(config.hidden_size), getattr(config, "attention_bias", False))


def _default_target_layer_ids(num_target_layers: int, num_draft_layers: int) -> list[int]:
    """The target layers to read if the config lists none: one for each draft layer, spaced evenly."""
    if num_draft_layers == 1:
        return [num_target_layers // 2]
    span = num_target_layers - 4
    return [round(1 + index * span / (num_draft_layers - 1)) for index in range(num_draft_layers)]


def _prefill_cost_fraction(config: Any) -> float:
    """Estimate what a context token costs, as a fraction of what a token of the block does.

    It counts weights, in units of the hidden size. A context token meets only `fc` and the keys' and values'.
    """
    num_layers = config.num_hidden_layers
    qkv_proj = (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim
    o_proj = config.num_attention_heads * config.head_dim
    mlp = 3 * config.intermediate_size
    fc = len(config.target_aux_layers) * config.hidden_size
    context_token = fc + num_layers * 2 * config.num_key_value_heads * config.head_dim
    block_token = num_layers * (qkv_proj + o_proj + mlp) + config.vocab_size
    return min(context_token / block_token, 1.0)
