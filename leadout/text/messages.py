"""Validates a request's chat messages, and puts them in the one form that the rest of the package reads."""

from collections.abc import Mapping, Sequence
from typing import Any

from leadout.errors import InvalidRequestError
from leadout.text.tool_arguments import dump_json, parse_arguments

# Its `role` is system, user, assistant or tool, and its `content` is a string. Only an assistant's has
# `tool_calls`, each with an `id`, and with `arguments` that are a dict.
Message = dict[str, Any]

MAX_MESSAGES = 4096  # counting each tool call as one. Some templates take time in the square of the count.
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # templates differ in which they read

_ROLES = ("system", "developer", "user", "assistant", "tool")


def normalize_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Return a request's messages as `Message`s. Raise InvalidRequestError if one is malformed."""
    if not isinstance(messages, list | tuple) or not 1 <= sum(map(_count_turns, messages)) <= MAX_MESSAGES:
        raise InvalidRequestError(
            f"messages must be a list of 1 to {MAX_MESSAGES} messages, counting each tool call as one.",
            "messages",
        )
    return [_normalize_message(message, index) for index, message in enumerate(messages)]


def _count_turns(message: Any) -> int:
    match message:
        case {"tool_calls": [_, *others]}:
            return 1 + len(others)
    return 1


def _normalize_message(given: Mapping[str, Any], index: int) -> Message:
    """Validate message `index` of a request, and return a copy in the form that chat templates expect."""
    where = f"messages.{index}"
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise InvalidRequestError(f"{where} needs a role, one of {', '.join(_ROLES)}.", "messages")
    # Templates test whether a key is there, so a client's nulls and empty lists must not be.
    message = {key: value for key, value in given.items() if value not in (None, [])}
    if message["role"] == "developer":
        message["role"] = "system"
    message["content"] = _content(given, where)

    calls = message.pop("tool_calls", None)
    if calls and (message["role"] != "assistant" or not isinstance(calls, list | tuple)):
        raise InvalidRequestError(f"{where}.tool_calls must be a list, in an assistant message.", "messages")
    if calls:
        message["tool_calls"] = [
            _normalize_call(call, f"call_{index}_{position}", where) for position, call in enumerate(calls)
        ]

    reasonings = [message.pop(key, None) for key in REASONING_KEYS]
    for reasoning in reasonings:
        if reasoning and isinstance(reasoning, str):
            message.update(dict.fromkeys(REASONING_KEYS, reasoning))
            break
    return message


def _content(message: Mapping[str, Any], where: str) -> str:
    match message.get("content"):
        case str(text):
            return text
        case [*parts]:
            return "\n".join(_part_text(part, where) for part in parts)
        case None if message["role"] in ("assistant", "tool"):
            return ""
    raise InvalidRequestError(f"{where}.content must be a string or a list of parts.", "messages")


def _part_text(part: Any, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    message = f"{where}.content has a part that is not text. Only text is supported."
    raise InvalidRequestError(message, "messages")


def _normalize_call(call: Any, default_id: str, where: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), **function}}:
            return {
                "id": str(call.get("id") or default_id),
                "type": "function",
                "function": {"name": name, "arguments": _arguments(function.get("arguments"), where)},
            }
    raise InvalidRequestError(f"Each of {where}.tool_calls needs a function with a name.", "messages")


def _arguments(given: Any, where: str) -> dict[str, Any]:
    """Return a past call's arguments as the object that templates expect. OpenAI sends a string of JSON."""
    if given is None:
        return {}
    if isinstance(given, str):
        return parse_arguments(given)
    try:
        return parse_arguments(dump_json(given))
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequestError(f"The arguments in {where}.tool_calls are not JSON.", "messages") from error
