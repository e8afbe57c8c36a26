"""Finds out which conversations a chat template can show, by rendering small ones.

Templates differ widely. Some refuse a second system message, and others drop it without a word. So a probe
passes only if every one of its texts comes out, and in order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from leadout.text.messages import REASONING_KEYS, Message
from leadout.text.tool_arguments import dump_json

PROBE_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "leadout_probe",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}

Render = Callable[[list[Message]], str | None]  # returns None if the template fails


@dataclass(frozen=True)
class CallStyle:
    """The form in which a template reads a message with tool calls."""

    empty_content: str | None = ""  # what stands for no text
    arguments_as_text: bool = False

    def apply(self, message: Message) -> Message:
        """Return a message with tool calls in this form."""
        calls = []
        for call in message["tool_calls"]:
            function = call["function"]
            if self.arguments_as_text:
                function = function | {"arguments": dump_json(function["arguments"])}
            calls.append(call | {"function": function})
        return message | {"content": message["content"] or self.empty_content, "tool_calls": calls}


@dataclass(frozen=True)
class TemplateTraits:
    """What a template shows without losing any text. The defaults are those of the least able template."""

    system: bool = False  # a system message at the start
    several_systems: bool = False  # more than one at the start
    late_system: bool = False  # one after the start, in its place
    repeated_roles: bool = False  # two user messages in a row, or two assistant messages
    assistant_first: bool = False  # an assistant message before any user message
    no_user: bool = False  # a conversation with no user message
    empty_answer: bool = False  # an assistant message with neither text nor calls
    lone_results: bool = False  # a tool message that does not follow a call
    call_style: CallStyle | None = None  # None if it cannot show a call and its result
    parallel_calls: bool = False  # several calls in one message
    extra_results: bool = False  # more results than there were calls, or results with other ids
    text_with_call: bool = False  # text in a message with calls, during the last turn
    text_with_past_call: bool = False  # the same, once the assistant has answered
    reasoning_with_text_and_call: bool = False  # all three in one message

    def minimal(self) -> "TemplateTraits":
        """Return traits that allow only alternating text messages, after a system message if these do."""
        return TemplateTraits(system=self.system)


_CALL_STYLES = (CallStyle("", False), CallStyle(None, False), CallStyle("", True), CallStyle(None, True))
_ROLES = {"S": "system", "U": "user", "A": "assistant", "T": "tool", "X": "tool"}


def probe_traits(render: Render) -> TemplateTraits:
    """Find a template's traits. Conversations are spelt with the letters that `_build_probe` explains."""

    def shows(*conversations: str, style: CallStyle = _CALL_STYLES[0]) -> bool:
        return all(_shows(render, letters, style) for letters in conversations)

    traits = TemplateTraits(
        system=shows("SU", "SUAU"),
        several_systems=shows("SSU", "SSSUAU"),
        late_system=shows("UASU", "SUASU", "SUS", "USAU", "SUSSU"),
        repeated_roles=shows("UUAAU"),
        assistant_first=shows("AU", "AUAU"),
        no_user=shows("S", "A"),
        empty_answer=shows("UEU"),
        lone_results=shows("UAX", "UAXXAU", "UXU"),
    )
    for style in _CALL_STYLES:
        if shows("UCT", "UCTCTAU", style=style):
            return replace(
                traits,
                call_style=style,
                assistant_first=traits.assistant_first and shows("CTU", style=style),
                no_user=traits.no_user and shows("CT", style=style),
                parallel_calls=shows("UPTT", "UPTTAU", style=style),
                extra_results=shows("UCTX", "UCX", style=style),
                text_with_call=shows("UBTBT", style=style),
                text_with_past_call=shows("UBTBTAU", style=style),
                reasoning_with_text_and_call=shows("URT", style=style),
            )
    return traits


def _shows(render: Render, letters: str, style: CallStyle) -> bool:
    messages, words = _build_probe(letters, style)
    text = render(messages)
    if text is None:
        return False
    position = 0
    for word in words:
        position = text.find(word, position)
        if position < 0:
            return False
    return True


def _build_probe(letters: str, style: CallStyle) -> tuple[list[Message], list[str]]:
    """Return a conversation with a message for each letter, and the words in it that must be shown.

    S, U and A are text from the system, the user and the assistant. T is the result of the oldest open call,
    and X a result of no call. C is a call, P two parallel calls, B both text and a call, and R those with
    reasoning as well. E is an empty assistant message.
    """
    messages = []
    words: list[str] = []
    open_calls = []

    def new_word() -> str:
        words.append(f"leadout{len(words)}x")
        return words[-1]

    for letter in letters:
        message: Message = {"role": _ROLES.get(letter, "assistant"), "content": ""}
        if letter not in "CPE":
            message["content"] = new_word()
        if letter == "R":
            message.update(dict.fromkeys(REASONING_KEYS, "Hm."))
        if letter in "CPBR":
            calls = [_probe_call(new_word()) for _ in range(2 if letter == "P" else 1)]
            open_calls += calls
            message = style.apply(message | {"tool_calls": calls})
        if letter == "T":
            message["tool_call_id"] = open_calls.pop(0)["id"]
        if letter == "X":
            message["tool_call_id"] = "call_unknown"
        messages.append(message)
    return messages, words


def _probe_call(word: str) -> dict[str, Any]:
    function = {"name": PROBE_TOOL["function"]["name"], "arguments": {"text": word}}
    return {"id": f"call_{word.upper()}", "type": "function", "function": function}
