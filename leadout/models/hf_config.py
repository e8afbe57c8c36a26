"""Reads a model's config.json into a plain namespace, and derives values that several layers need."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.json_file import read_json

# Where a multimodal config sets these at the top level, they hold for its text model too.
_TOP_LEVEL_KEYS = ("tie_word_embeddings", "eos_token_id", "quantization_config")
_POSITIVE_KEYS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "max_position_embeddings",
    "decoder_sparse_step",
)
_QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_MINIMUMS = dict.fromkeys(_POSITIVE_KEYS, 1) | {"sliding_window": 0}


def read_config(source: Source) -> SimpleNamespace:
    """The config of a checkpoint's text model, with its keys as attributes.

    transformers fills in the defaults, and brings older spellings up to date.
    """
    from transformers import AutoConfig

    raw_config = read_json(source.folder() / "config.json")
    try:
        config = AutoConfig.from_pretrained(source.folder(), trust_remote_code=False)
    except Exception as error:  # its validators raise types of their own
        reason = " ".join(str(error).split())
        raise StartupError(f"The config.json of {source.name} is invalid: {reason}") from error

    keys: dict[str, Any] = config.to_dict()
    text_keys = keys.get("text_config")
    if text_keys:
        top_level = {key: raw_config[key] for key in _TOP_LEVEL_KEYS if raw_config.get(key) is not None}
        dtype = keys.get("dtype") or text_keys.get("dtype")
        keys = text_keys | top_level | {"dtype": dtype}

    if keys.get("is_causal") is False:
        raise StartupError(f"{source.name} sets is_causal to false, so it does not generate text.")
    if not keys.get("quantization_config"):
        keys["quantization_config"] = _quantization_config_beside(source.folder())

    # Some classes have their own names for the common keys: GPT-2's hidden_size is n_embd.
    aliases = config.get_text_config().attribute_map
    for key in _POSITIVE_KEYS:
        if aliases.get(key) in keys:
            keys.setdefault(key, keys[aliases[key]])

    for key, minimum in _MINIMUMS.items():
        value = keys.get(key)
        if isinstance(value, int) and value < minimum:
            raise StartupError(f"The config.json of {source.name} is invalid: {key} is {value}.")
    return SimpleNamespace(**keys)


def _quantization_config_beside(folder: Path) -> dict[str, Any] | None:
    """The quantization that a file of its own names, as NVIDIA's checkpoints and older 4-bit ones have it."""
    for file_name, method in _QUANTIZATION_FILES.items():
        if (folder / file_name).is_file():
            keys = read_json(folder / file_name)
            nested = keys.get("quantization")
            return {"quant_method": method} | (nested if isinstance(nested, dict) else keys)
    return None


def with_overrides(config: Any, **overrides: Any) -> Any:
    """A copy of `config` with some keys added or replaced."""
    return SimpleNamespace(**(vars(config) | overrides))


def get_head_size(config: Any) -> int:
    """The size of an attention head, which older configs leave implicit."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def get_sliding_window(config: Any, layer_index: int) -> int:
    """A layer's sliding window, or 0. In a config without `layer_types`, the window holds for every layer."""
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[layer_index] != "sliding_attention":
        return 0
    return getattr(config, "sliding_window", None) or 0
