"""Translates the system prompt and the messages of a Messages request into chat messages."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from leadout.api.body import Json
from leadout.api.protocols.history import HistoryBuilder, hosted_tool_text, json_text, unsupported_part
from leadout.errors import InvalidRequestError

_ROLES = ("user", "assistant", "system")
# Claude Code opens its system prompt with a block that can change with every request. It is meant for
# Anthropic's servers, and at the start of a prompt it would defeat the prefix cache.
_ATTRIBUTION_PREFIX = "x-anthropic-billing-header:"


def to_chat_messages(system: str | Sequence[Json] | None, messages: Sequence[Json]) -> list[Json]:
    """The conversation that `system` and `messages` describe. A system message stays where it stands."""
    history = HistoryBuilder()
    system_text = _system_text(system or [])
    if system_text:
        history.add_text("system", system_text)
    for index, message in enumerate(messages):
        location = f"messages.{index}"
        role = message.get("role")
        if role not in _ROLES:
            raise InvalidRequestError(f"{location} needs a role, one of {', '.join(_ROLES)}.", "messages")
        blocks = _as_blocks(message.get("content"), f"{location}.content")
        if role == "assistant":
            _add_assistant_blocks(history, blocks, f"{location}.content")
        else:
            _add_client_blocks(history, role, blocks, f"{location}.content")
    history.end_assistant_turn()
    return history.messages


def _as_blocks(content: Any, location: str) -> list[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise InvalidRequestError(
            f"{location} must be a string or a list of blocks.", location.partition(".")[0]
        )
    return content


def _system_text(system: str | Sequence[Json]) -> str:
    texts = []
    for index, block in enumerate(_as_blocks(system, "system")):
        text = _text(block, f"system.{index}")
        if text.startswith(_ATTRIBUTION_PREFIX):
            text = text.partition("\n")[2]
        if text:
            texts.append(text)
    return "\n".join(texts)


def _add_assistant_blocks(history: HistoryBuilder, blocks: Sequence[Any], location: str) -> None:
    for index, block in enumerate(blocks):
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                history.add_reasoning(text)
            case {"type": "redacted_thinking"}:
                continue  # only its maker can read it
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": arguments}:
                history.add_tool_call(call_id, name, json_text(arguments))
            case {"type": str(block_type)} if block_type.endswith(("_tool_use", "_tool_result")):
                history.add_text("assistant", hosted_tool_text(block))
            case _:
                history.add_text("assistant", _text(block, f"{location}.{index}"))


def _add_client_blocks(history: HistoryBuilder, role: str, blocks: Sequence[Any], location: str) -> None:
    """Add a user or system message. Each tool result in it becomes a message of its own."""
    for are_results, group in groupby(enumerate(blocks), lambda entry: _is_tool_result(entry[1])):
        if are_results:
            for index, block in group:
                _add_tool_result(history, block, f"{location}.{index}")
        else:
            texts = [_text(block, f"{location}.{index}") for index, block in group]
            history.add_text(role, "\n".join(texts))


def _is_tool_result(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "tool_result"


def _add_tool_result(history: HistoryBuilder, block: Json, location: str) -> None:
    call_id = block.get("tool_use_id")
    if not isinstance(call_id, str):
        raise InvalidRequestError(f"{location}.tool_use_id must be a string.", "messages")
    parts = _as_blocks(block.get("content") or [], f"{location}.content")
    text = "\n".join(_text(part, f"{location}.content.{index}") for index, part in enumerate(parts))
    if block.get("is_error"):
        text = f"Error: {text}"  # chat templates have no flag for it
    history.add_tool_result(call_id, text)


def _text(block: Any, location: str) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name  # every tool is in the prompt already
        case {"type": "search_result", "title": str(title), "source": str(source), "content": list(parts)}:
            texts = [_text(part, f"{location}.content.{index}") for index, part in enumerate(parts)]
            return "\n".join([title, source, *texts])
    raise unsupported_part(block, location)
