"""Reads the config of DFlash, DFlash 2 or DSpark, in its publishers' layouts or in speculators'."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from leadout.errors import StartupError
from leadout.models.drafters.detection import (
    RawConfig,
    is_dflash2,
    is_dspark,
    samples_from_anchor,
    trained_block_size,
)
from leadout.models.drafters.network import (
    config_with_defaults,
    require_same,
    require_vocabulary,
    to_aux_layers,
)

_SLIDING = "sliding_attention"
# Keys that vLLM honours and we lack, each with the value that has no effect.
_UNSUPPORTED_KEYS = {
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "is_neox_style": True,
    "use_aux_hidden_state": True,
}


def read_dflash_config(
    raw_config: RawConfig, target_config: Any, num_speculative_tokens: int, own_tensors: Collection[str]
) -> SimpleNamespace:
    """Derive the network's config, and check it against the target's.

    `own_tensors` says which of `embed_tokens.weight` and `lm_head.weight` are to come from its own files.
    """
    for key, neutral in _UNSUPPORTED_KEYS.items():
        if raw_config.get(key) not in (None, neutral):
            raise StartupError(f"it sets {key} to {raw_config[key]}, which is not supported.")
    layer_keys = raw_config.get("transformer_layer_config") or raw_config
    config = config_with_defaults({**layer_keys, "model_type": "qwen3"})
    require_vocabulary(config.vocab_size, target_config)
    config.draft_vocab_size = raw_config.get("draft_vocab_size") or config.vocab_size
    config.own_embedding = "embed_tokens.weight" in own_tensors
    config.own_head = "lm_head.weight" in own_tensors or config.draft_vocab_size != config.vocab_size

    config.target_hidden_size = raw_config.get("target_hidden_size") or config.hidden_size
    require_same("hidden size", config.target_hidden_size, target_config.hidden_size)
    if not (config.own_embedding and config.own_head):
        require_same("hidden size", config.hidden_size, target_config.hidden_size)
    config.target_aux_layers = _target_aux_layers(raw_config, config, target_config)

    _set_block(config, raw_config, target_config, num_speculative_tokens)
    _set_attention(config, raw_config, layer_keys)
    _set_heads(config, raw_config)
    is_gemma = target_config.model_type.startswith("gemma")
    default_scale = target_config.hidden_size**0.5 if is_gemma else 1.0
    config.input_embedding_scale = raw_config.get("input_embedding_scale", default_scale)
    config.output_multiplier = raw_config.get("output_multiplier") or raw_config.get("logit_scale") or 1.0
    return config


def _target_aux_layers(raw_config: RawConfig, config: Any, target_config: Any) -> tuple[int, ...]:
    """The target layers whose hidden states it takes. By default each draft layer has one, spaced evenly."""
    target_layers = target_config.num_hidden_layers
    require_same("number of layers", raw_config.get("num_target_layers", target_layers), target_layers)
    if raw_config.get("aux_hidden_state_layer_ids"):
        return to_aux_layers(raw_config["aux_hidden_state_layer_ids"], target_config, are_outputs=False)
    layer_ids = raw_config.get("target_layer_ids")
    draft_layers = config.num_hidden_layers
    if not layer_ids and draft_layers == 1:
        layer_ids = [target_layers // 2]
    elif not layer_ids:
        span = target_layers - 4
        layer_ids = [round(1 + index * span / (draft_layers - 1)) for index in range(draft_layers)]
    return to_aux_layers(layer_ids, target_config, are_outputs=True)


def _set_block(config: Any, raw_config: RawConfig, target_config: Any, num_speculative_tokens: int) -> None:
    """Set what the tokens of a block are, and which of them predict."""
    max_block_size = trained_block_size("dflash", raw_config) or 0
    if num_speculative_tokens > max_block_size:
        raise StartupError(
            f"it was trained for {max_block_size} draft tokens, and num_speculative_tokens is "
            f"{num_speculative_tokens}."
        )
    config.mask_token_id = raw_config.get("mask_token_id")
    if config.mask_token_id not in range(min(config.vocab_size, target_config.vocab_size)):
        raise StartupError(f"its mask_token_id is {config.mask_token_id}, which is not a token.")
    config.sample_from_anchor = samples_from_anchor(raw_config)
    config.num_draft_tokens = num_speculative_tokens
    config.num_query_tokens = num_speculative_tokens + (0 if config.sample_from_anchor else 1)


def _set_attention(config: Any, raw_config: RawConfig, layer_keys: RawConfig) -> None:
    """Set each layer's sliding window, or 0, and whether it is causal within a block."""
    layer_types = layer_keys.get("layer_types")
    if not layer_types:  # transformers derives them from `use_sliding_window`
        layer_types = config.layer_types
    is_listed_as_sliding = [layer_type == _SLIDING for layer_type in layer_types]
    is_sliding = is_listed_as_sliding
    if raw_config.get("use_swa") and not any(is_listed_as_sliding):
        is_sliding = [True] * config.num_hidden_layers

    window = raw_config.get("swa_window_size") or layer_keys.get("sliding_window") or config.sliding_window
    if any(is_sliding) and (type(window) is not int or window < 1):
        raise StartupError(f"it has sliding layers, and its sliding_window is {window}.")
    config.layer_windows = [window if slides else 0 for slides in is_sliding]

    causal = raw_config.get("is_causal")
    if causal is None:
        causal = raw_config.get("causal")
    if causal is None and raw_config.get("sliding_window_non_causal"):
        causal = False
    config.layer_is_causal = is_listed_as_sliding if causal is None else [bool(causal)] * len(is_sliding)


def _set_heads(config: Any, raw_config: RawConfig) -> None:
    """Set the sizes of what DFlash 2 and DSpark add. Each is 0 for a network that lacks that part."""
    for key in ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"):
        size = raw_config.get(key) if is_dflash2(raw_config) else 0
        if is_dflash2(raw_config) and (type(size) is not int or size < 1):
            raise StartupError(f"its {key} is {size}.")
        setattr(config, key, size)
    if config.conv_group_size and config.hidden_size % config.conv_group_size:
        raise StartupError(f"its conv_group_size, {config.conv_group_size}, does not divide its hidden size.")
    if config.selector_rank and config.draft_vocab_size != config.vocab_size:
        raise StartupError("DFlash 2 with a draft_vocab_size of its own is not supported.")

    dspark_keys = raw_config if is_dspark(raw_config) else {}
    config.markov_rank = dspark_keys.get("markov_rank") or 0
    head_type = dspark_keys.get("markov_head_type", "vanilla")
    if config.markov_rank and head_type != "vanilla":
        raise StartupError(f"its markov_head_type is {head_type}, and only vanilla is supported.")
    config.enable_confidence_head = bool(dspark_keys.get("enable_confidence_head"))
    with_markov = dspark_keys.get("confidence_head_with_markov", True)
    config.confidence_head_with_markov = bool(with_markov and config.markov_rank)
