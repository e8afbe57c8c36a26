"""Decides what to do with a field that a route does not know: refuse only what would give a wrong reply."""

import difflib
import logging
from collections.abc import Iterable, Mapping

from leadout.errors import InvalidRequestError

logger = logging.getLogger(__name__)

_MAX_UNKNOWN_FIELDS = 64  # in one object
_MAX_NAME_LENGTH = 64  # that is compared or logged
_MAX_LOGGED_NAMES = 256
_NEAR_MISS_SIMILARITY = 0.88  # catches "stops", and lets "reasoning_format" pass beside "reasoning_effort"

# Standard fields that cannot make a reply wrong. They are not even logged.
_IGNORED = {
    "cache_control",
    "client_metadata",
    "context_management",
    "guided_decoding_backend",
    "include_obfuscation",
    "max_tool_calls",
    "metadata",
    "models",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "truncation",
    "user",
    "verbosity",
}

# Options of other servers, or of other routes, that would change the reply. Each maps to its neutral value.
_UNSUPPORTED: dict[str, object] = {
    # OpenAI
    "audio": None,
    "background": False,
    "best_of": 1,
    "echo": False,
    "function_call": "none",
    "functions": None,
    "input": None,
    "instructions": None,
    "logprobs": False,
    "max_completion_tokens": None,
    "max_output_tokens": None,
    "max_tokens": None,
    "messages": None,
    "modalities": ["text"],
    "moderation": None,
    "n": 1,
    "previous_response_id": None,
    "prompt": None,
    "reasoning_effort": None,
    "response_format": {"type": "text"},
    "stop": None,
    "suffix": None,
    "tools": None,
    "top_logprobs": 0,
    "web_search_options": None,
    # Anthropic
    "output_format": None,
    "stop_sequences": None,
    "system": None,
    # vLLM
    "allowed_token_ids": None,
    "chat_template": None,
    "continue_final_message": False,
    "documents": None,
    "guided_choice": None,
    "guided_grammar": None,
    "guided_json": None,
    "guided_regex": None,
    "guided_whitespace_pattern": None,
    "length_penalty": 1,
    "logits_processors": None,
    "logprob_token_ids": None,
    "prompt_embeds": None,
    "repetition_detection": None,
    "return_tokens_as_token_ids": False,
    "structural_tag": None,
    "structured_outputs": None,
    "thinking_token_budget": -1,
    "truncation_side": "left",
    "use_beam_search": False,
    "whitespace_pattern": None,
    # llama.cpp and SGLang
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "ebnf": None,
    "grammar": None,
    "json_schema": None,
    "lora": None,
    "max_new_tokens": None,
    "mirostat": 0,
    "n_predict": -1,
    "n_probs": 0,
    "regex": None,
    "repeat_penalty": 1,
    "tfs_z": 1,
    "top_a": 0,
    "top_n_sigma": -1,
    "typical_p": 1,
    "xtc_probability": 0,
}

_logged_names: set[str] = set()


def check_unknown_fields(unknown: Mapping[str, object], known_names: Iterable[str]) -> None:
    """Refuse an option that we lack, or a near miss of one that we have. Log any other field's name once."""
    if len(unknown) > _MAX_UNKNOWN_FIELDS:
        raise InvalidRequestError(f"There are more than {_MAX_UNKNOWN_FIELDS} unknown fields.")
    known = {_normalize(name): name for name in known_names}
    for name, value in unknown.items():
        if value is None or name in _IGNORED:
            continue
        if name in _UNSUPPORTED:
            if value not in (_UNSUPPORTED[name], "", [], {}):
                raise InvalidRequestError(
                    f"{name} is not supported on this route.", name, "unsupported_field"
                )
            continue
        meant = _near_miss(name, known)
        if meant:
            raise InvalidRequestError(
                f"{name} is not an option. Did you mean {meant}?", name, "misspelt_field"
            )
        _log_once(name[:_MAX_NAME_LENGTH])


def _normalize(name: str) -> str:
    return name[:_MAX_NAME_LENGTH].lower().replace("_", "").replace("-", "")


def _near_miss(name: str, known: Mapping[str, str]) -> str | None:
    """The known option that a name misspells, if any. `known` is keyed by normalized name."""
    normalized = _normalize(name)
    matches = difflib.get_close_matches(normalized, known, n=1, cutoff=_NEAR_MISS_SIMILARITY)
    if matches:
        return known[matches[0]]
    # Two swapped letters change too much of a short name for that measure.
    for candidate, option in known.items():
        if candidate[0] == normalized[:1] and sorted(candidate) == sorted(normalized):
            return option
    return None


def _log_once(name: str) -> None:
    if name not in _logged_names and len(_logged_names) < _MAX_LOGGED_NAMES:
        _logged_names.add(name)
        logger.info("Ignoring the unknown request field %a, now and from now on.", name)
