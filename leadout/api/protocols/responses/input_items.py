"""Translates the input items of a Responses request into chat messages."""

from collections.abc import Sequence
from typing import Any

from leadout.api.body import Json
from leadout.api.protocols.history import HistoryBuilder, hosted_tool_text, json_text, unsupported_part
from leadout.api.protocols.responses.toolset import CUSTOM_TOOL_PARAMETER, qualified_name
from leadout.errors import InvalidRequestError

_ROLES = ("user", "assistant", "system", "developer")
# What other servers' own tools left in a conversation. The model reads these as JSON.
_HOSTED_CALLS = (
    "apply_patch_call",
    "clock_call",
    "code_interpreter_call",
    "file_search_call",
    "local_shell_call",
    "mcp_approval_request",
    "mcp_call",
    "mcp_list_tools",
    "program",
    "shell_call",
    "tool_search_call",
    "web_search_call",
)
_HOSTED_RESULTS = (
    "apply_patch_call_output",
    "clock_call_output",
    "current_time_reminder",
    "local_shell_call_output",
    "mcp_approval_response",
    "program_output",
    "shell_call_output",
    "tool_search_output",
)


def to_chat_messages(instructions: str | None, items: str | Sequence[Json]) -> list[Json]:
    """The conversation that `instructions` and `input` describe."""
    history = HistoryBuilder()
    if instructions:
        history.add_text("system", instructions)
    if isinstance(items, str):
        history.add_text("user", items)
        return history.messages
    for index, item in enumerate(items):
        _add_item(history, item, f"input.{index}")
    history.end_assistant_turn()
    return history.messages


def _add_item(history: HistoryBuilder, item: Json, location: str) -> None:
    """Add one input item to the chat history. `location` names it in an error."""
    item_type = item.get("type") or "message"
    if item_type == "message":
        if item.get("role") not in _ROLES:
            raise InvalidRequestError(f"{location} needs a role, one of {', '.join(_ROLES)}.", "input")
        history.add_text(item["role"], _text(item.get("content"), f"{location}.content"))
    elif item_type == "reasoning":
        # Another server's reasoning may have only a summary that can be read.
        field = "content" if item.get("content") else "summary"
        history.add_reasoning(_text(item.get(field) or [], f"{location}.{field}"))
    elif item_type == "function_call":
        _add_call(history, item, _string(item, "arguments", location), location)
    elif item_type == "custom_tool_call":
        arguments = json_text({CUSTOM_TOOL_PARAMETER: _string(item, "input", location)})
        _add_call(history, item, arguments, location)
    elif item_type in ("function_call_output", "custom_tool_call_output"):
        output = _text(item.get("output"), f"{location}.output")
        call_id = None  # OpenAI lets a client add an output that answers no call
        if item.get("call_id") is not None:
            call_id = _string(item, "call_id", location)
        history.add_tool_result(call_id, output)
    elif item_type in _HOSTED_CALLS:
        history.add_text("assistant", hosted_tool_text(item))
    elif item_type in _HOSTED_RESULTS:
        history.add_text("user", json_text(item))
    elif item_type in ("item_reference", "compaction"):
        raise InvalidRequestError(
            f"{location} stands for earlier items, and this server stores none. Send the items themselves.",
            "input",
        )
    elif item_type != "additional_tools":  # which are read with the other tools
        raise unsupported_part(item, location)


def _add_call(history: HistoryBuilder, item: Json, arguments: str, location: str) -> None:
    name = qualified_name(item.get("namespace"), _string(item, "name", location))
    history.add_tool_call(_string(item, "call_id", location), name, arguments)


def _string(item: Json, field: str, location: str) -> str:
    value = item.get(field)
    if not isinstance(value, str):
        raise InvalidRequestError(f"{location}.{field} must be a string.", "input")
    return value


def _text(content: Any, location: str) -> str:
    """The text of a string, or of a list of parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequestError(f"{location} must be a string or a list of parts.", "input")
    texts = []
    for index, part in enumerate(content):
        match part:
            case {
                "type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text",
                "text": str(text),
            }:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise unsupported_part(part, f"{location}.{index}")
    return "\n".join(texts)
