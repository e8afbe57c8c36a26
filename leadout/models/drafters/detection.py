"""Infers the speculative method and the block size from a drafter's config.json. It needs no torch."""

from collections.abc import Mapping
from typing import Any, Literal

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.json_file import read_json

Method = Literal["draft_model", "dflash", "dspark", "eagle3", "mtp", "medusa", "ngram"]
RawConfig = Mapping[str, Any]  # a config.json as it is stored, with no defaults filled in

_ASSISTANT_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_SPECULATORS_METHODS: dict[Any, Method] = {
    "eagle3": "eagle3",
    "dflash": "dflash",
    "dflash2": "dflash",
    "dspark": "dspark",
}
METHODS_WITH_TRAINED_BLOCK_SIZE = ("dflash", "dspark", "medusa")


def read_raw_config(source: Source) -> dict[str, Any]:
    """A drafter's config.json, with the keys of any nested `dflash_config` copied to the top level."""
    raw_config = read_json(source.folder() / "config.json")
    dflash_config = raw_config.get("dflash_config")
    return raw_config | dflash_config if isinstance(dflash_config, dict) else raw_config


def detect_method(model_name: str, raw_config: RawConfig) -> Method:
    """The method that a checkpoint is for. Raises a StartupError for a known kind that is unsupported."""
    speculators_type = raw_config.get("speculators_model_type")
    if speculators_type is not None:
        if str(speculators_type) not in _SPECULATORS_METHODS:
            raise _unsupported(model_name, f"in the speculators layout for {speculators_type}")
        return _SPECULATORS_METHODS[speculators_type]
    declared = _declared_kind(raw_config)
    if is_dspark(raw_config):
        return "dspark"
    if "dflash" in declared or is_dflash2(raw_config):
        return "dflash"
    if "eagle3" in declared or "draft_vocab_size" in raw_config:
        return "eagle3"
    if "eagle" in declared:
        raise _unsupported(model_name, "an EAGLE drafter older than EAGLE-3")
    if "medusa_num_heads" in raw_config:
        return "medusa"
    if raw_config.get("model_type") in _ASSISTANT_MODEL_TYPES:
        return "mtp"
    return "draft_model"


def trained_block_size(method: Method, raw_config: RawConfig) -> int | None:
    """How many tokens a checkpoint was trained to draft at once, or None if its method sets no limit."""
    if method not in METHODS_WITH_TRAINED_BLOCK_SIZE:
        return None
    if method == "medusa":
        return _size(raw_config, "medusa_num_heads", default=2, minimum=1)
    if samples_from_anchor(raw_config):
        return _size(raw_config, "block_size", default=16, minimum=1)
    return _size(raw_config, "block_size", default=16, minimum=2) - 1  # it counts the anchor token


def is_dflash2(raw_config: RawConfig) -> bool:
    return "dflash2" in _declared_kind(raw_config) or "selector_rank" in raw_config


def is_dspark(raw_config: RawConfig) -> bool:
    return "dspark" in _declared_kind(raw_config) or "markov_head_type" in raw_config


def samples_from_anchor(raw_config: RawConfig) -> bool:
    """Whether each row of a block predicts the next position, so that the anchor token's row drafts too."""
    return bool(raw_config.get("sample_from_anchor", is_dspark(raw_config)))


def _declared_kind(raw_config: RawConfig) -> str:
    return f"{raw_config.get('architectures')} {raw_config.get('speculators_model_type')}".lower()


def _size(raw_config: RawConfig, key: str, default: int, minimum: int) -> int:
    size = raw_config.get(key, default)
    if type(size) is not int or size < minimum:
        raise StartupError(f"The drafter's config.json has the {key} {size!r}.")
    return size


def _unsupported(model_name: str, what: str) -> StartupError:
    return StartupError(
        f"{model_name} is {what}, which leadout does not support. Choose a DFlash, DSpark, EAGLE-3, "
        "Medusa or Gemma 4 assistant checkpoint, or a small model with the target's tokenizer."
    )
