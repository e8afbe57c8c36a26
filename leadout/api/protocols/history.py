"""Builds a conversation in the format of Chat Completions from the items or blocks of another protocol."""

import json
from typing import Any

from leadout.api.body import Json
from leadout.errors import InvalidRequestError


class HistoryBuilder:
    """Collects chat messages. An assistant's reasoning, text and calls that follow one another share one."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        # The pieces of the assistant's turn that is being read.
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._calls: list[Json] = []

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            self._text.append(text)
            return
        self.end_assistant_turn()
        self.messages.append({"role": role, "content": text})

    def add_reasoning(self, text: str) -> None:
        if text:
            self._reasoning.append(text)

    def add_tool_call(self, call_id: str, name: str, arguments: str) -> None:
        self._calls.append(
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        )

    def add_tool_result(self, call_id: str | None, text: str) -> None:
        self.end_assistant_turn()
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def end_assistant_turn(self) -> None:
        """Turn the assistant's pieces so far, if there are any, into a message."""
        if not (self._reasoning or self._text or self._calls):
            return
        message: Json = {"role": "assistant", "content": "\n".join(self._text)}
        if self._reasoning:
            message["reasoning"] = "\n".join(self._reasoning)
        if self._calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = self._calls
        self.messages.append(message)
        self._reasoning = []
        self._text = []
        self._calls = []


def function_tool(name: Any, description: Any, parameters: Any, strict: Any) -> Json:
    """A tool in the format of Chat Completions. `chat_prompt` checks its name and its parameters."""
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {
        "type": "function",
        "function": {key: value for key, value in fields.items() if value is not None},
    }


def json_text(value: Any) -> str:
    """A value as JSON for the model to read."""
    return json.dumps(value, ensure_ascii=False)


def hosted_tool_text(item: Json) -> str:
    """What another server's tool left in a conversation, as JSON for the model to read.

    It can hold a web page, and it goes in an assistant's turn, where a marker such as `<tool_call>` would act
    as a control token. Every such marker begins with `<`, so that is written as a JSON escape.
    """
    return json_text(item).replace("<", "\\u003c")


def unsupported_part(part: Any, location: str) -> InvalidRequestError:
    """The error for a part of a message that is not text, or is malformed. `location` is its dotted path."""
    part_type = part.get("type") if isinstance(part, dict) else None
    if not isinstance(part_type, str):
        fault = "must be an object with a type."
    elif any(word in part_type for word in ("image", "audio", "video", "file", "document")):
        fault = f"has the type {part_type!r:.60}. This server takes only text: no images, audio or files."
    else:
        fault = f"has the type {part_type!r:.60}, which is not supported here, or lacks one of its fields."
    return InvalidRequestError(f"{location} {fault}", location.partition(".")[0])
