"""Reads a model's config.json: which family builds it, and from what."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from leadout.errors import StartupError
from leadout.loader.hub import Source, read_json
from leadout.loader.tensor_files import Naming
from leadout.models.registry import ARCHITECTURES, Build

# Where a multimodal config sets these, they stand for its text model too.
_OUTER_KEYS = ("tie_word_embeddings", "eos_token_id", "quantization_config")
_COUNTS = ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings", "decoder_sparse_step")


def choose_build(source: Source) -> tuple[Build, Naming]:
    raw = read_json(source.folder() / "config.json")
    architecture = next(iter(raw.get("architectures") or []), raw.get("model_type"))
    match raw:
        case {"model_type": "mistral3", "text_config": {"model_type": "mistral"}}:  # it may wrap others too
            architecture = "MistralForCausalLM"
    if architecture in ARCHITECTURES:
        return ARCHITECTURES[architecture], Naming()
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from leadout.models import transformers_fallback as generic

    text = raw.get("text_config") if str(architecture).endswith("ForConditionalGeneration") else None
    decoder = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get((text or raw).get("model_type"))
    if not decoder or not (text or architecture == decoder):
        raise StartupError(
            f"{source.name} has the architecture {architecture}. leadout supports "
            f"{', '.join(ARCHITECTURES)}, and transformers' other decoders that use its attention interface."
        )
    return generic.Generic, generic.naming_of(read_config(source))


def read_config(source: Source) -> SimpleNamespace:
    """That of its text model. transformers fills in the defaults, and brings older spellings up to date."""
    from transformers import AutoConfig

    raw = read_json(source.folder() / "config.json")
    try:
        config = AutoConfig.from_pretrained(source.folder(), trust_remote_code=False)
    except Exception as error:  # its validators raise types of their own
        reason = " ".join(str(error).split())
        raise StartupError(f"The config.json of {source.name} is invalid: {reason}") from error
    keys: Mapping[str, Any] = config.to_dict()
    if text := keys.get("text_config"):
        outer = {key: raw[key] for key in _OUTER_KEYS if raw.get(key) is not None}
        keys = text | outer | {"dtype": keys.get("dtype") or text.get("dtype")}
    aliases = config.get_text_config().attribute_map  # GPT-2's hidden_size is its n_embd
    keys = {key: keys[aliases[key]] for key in _COUNTS if aliases.get(key) in keys} | {**keys}
    for key, least in (dict.fromkeys(_COUNTS, 1) | {"sliding_window": 0}).items():
        if isinstance(value := keys.get(key), int) and value < least:
            raise StartupError(f"The config.json of {source.name} is invalid: {key} is {value}.")
    return SimpleNamespace(**keys)
