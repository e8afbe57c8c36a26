"""Infers the speculative method and the block size from a drafter's config.json. It needs no torch."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from leadout.errors import StartupError
from leadout.loader.hub import Source, read_json

Method = Literal["draft_model", "dflash", "eagle3", "mtp", "medusa", "ngram"]
RawConfig = Mapping[str, Any]  # a config.json as it is stored, with no defaults filled in

_ASSISTANT_MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


class _BlockSizeKey(NamedTuple):
    """The key in config.json that says how many tokens a drafter was trained to draft at once."""

    name: str
    default: int
    extra_tokens: int  # how many of the tokens that it counts are not draft tokens


_BLOCK_SIZE_KEYS = {
    "dflash": _BlockSizeKey("block_size", default=16, extra_tokens=1),  # it counts the anchor token
    "medusa": _BlockSizeKey("medusa_num_heads", default=2, extra_tokens=0),
}
METHODS_WITH_TRAINED_BLOCK_SIZE = tuple(_BLOCK_SIZE_KEYS)


def read_raw_config(source: Source) -> dict[str, Any]:
    """A drafter's config.json, with the keys of any nested `dflash_config` copied to the top level."""
    raw_config = read_json(source.folder() / "config.json")
    dflash_config = raw_config.get("dflash_config")
    return raw_config | dflash_config if isinstance(dflash_config, dict) else raw_config


def detect_method(model_name: str, raw_config: RawConfig) -> Method:
    """The method that a checkpoint is for. Raises a StartupError for a known kind that is unsupported."""
    speculators_type = raw_config.get("speculators_model_type")
    declared = f"{raw_config.get('architectures')} {speculators_type}".lower()
    # These two would load as plain DFlash, near enough, and then draft badly.
    if "dflash2" in declared or "selector_rank" in raw_config:
        raise _unsupported(model_name, "a DFlash 2 drafter")
    if "dspark" in declared or "markov_head_type" in raw_config or raw_config.get("sample_from_anchor"):
        raise _unsupported(model_name, "a DSpark drafter")
    if speculators_type not in (None, "eagle3"):
        raise _unsupported(model_name, f"in the speculators layout for {speculators_type}")
    if "dflash" in declared:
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
    if method not in _BLOCK_SIZE_KEYS:
        return None
    key = _BLOCK_SIZE_KEYS[method]
    size = raw_config.get(key.name, key.default)
    if type(size) is not int or size <= key.extra_tokens:
        raise StartupError(f"The drafter's config.json has the {key.name} {size!r}.")
    return size - key.extra_tokens


def _unsupported(model_name: str, what: str) -> StartupError:
    return StartupError(
        f"{model_name} is {what}, which leadout does not support. Choose a DFlash (version 1), EAGLE-3, "
        "Medusa or Gemma 4 assistant checkpoint, or a small model with the target's tokenizer."
    )
