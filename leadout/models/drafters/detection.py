"""Tells from a checkpoint's config.json which method drafts with it. It needs no torch."""

from collections.abc import Mapping
from typing import Any, Literal

from leadout.errors import StartupError
from leadout.loader.hub import Source, read_json

Method = Literal["draft_model", "dflash", "eagle3", "mtp", "medusa", "ngram"]
Raw = Mapping[str, Any]

_ASSISTANTS = ("gemma4_assistant", "gemma4_unified_assistant")
# The key that sizes a block, its usual value, and how many of the rows that it counts are not guesses.
BLOCK_SIZE_KEYS = {"dflash": ("block_size", 16, 1), "medusa": ("medusa_num_heads", 2, 0)}


def read_raw(source: Source) -> dict[str, Any]:
    """With DFlash's own keys, which may be nested, at the top."""
    raw = read_json(source.folder() / "config.json")
    nested = raw.get("dflash_config")
    return raw | nested if isinstance(nested, dict) else raw


def method_of(name: str, raw: Raw) -> Method:
    kind = f"{raw.get('architectures')} {raw.get('speculators_model_type')}".lower()
    # These would load as plain DFlash, near enough, and then guess badly.
    if "dflash2" in kind or "selector_rank" in raw:
        raise _refusal(name, "a DFlash 2 drafter")
    if "dspark" in kind or "markov_head_type" in raw or raw.get("sample_from_anchor"):
        raise _refusal(name, "a DSpark drafter")
    if raw.get("speculators_model_type") not in (None, "eagle3"):
        raise _refusal(name, f"in the speculators layout for {raw['speculators_model_type']}")
    if "dflash" in kind:
        return "dflash"
    if "eagle3" in kind or "draft_vocab_size" in raw:
        return "eagle3"
    if "eagle" in kind:
        raise _refusal(name, "an EAGLE drafter older than EAGLE-3")
    if "medusa_num_heads" in raw:
        return "medusa"
    return "mtp" if raw.get("model_type") in _ASSISTANTS else "draft_model"


def trained_block_size(method: Method, raw: Raw) -> int | None:
    """How many guesses a checkpoint says that it makes at once."""
    if method not in BLOCK_SIZE_KEYS:
        return None
    key, usual, anchors = BLOCK_SIZE_KEYS[method]
    if type(size := raw.get(key, usual)) is not int or size <= anchors:
        raise StartupError(f"The drafter's config.json has the {key} {size!r}.")
    return size - anchors


def _refusal(name: str, what: str) -> StartupError:
    return StartupError(
        f"{name} is {what}, which leadout does not support. Choose a DFlash (version 1), EAGLE-3, Medusa or "
        "Gemma 4 assistant checkpoint, or a small model with the target's tokenizer."
    )
