"""Rewrites a conversation into a form that a chat template can show, so that no message is lost.

Each step changes only what the template's traits rule out. A conversation that the template can show as it is
reaches it unchanged.
"""

import json
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from leadout.text.formats import HERMES
from leadout.text.messages import REASONING_KEYS, Message
from leadout.text.template_traits import TemplateTraits
from leadout.text.tool_arguments import dump_json

_TOOL_INSTRUCTIONS = """You can call these functions:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>"""
_TOOL_RESULT = "<tool_response>\n{}\n</tool_response>"


def fit_history(messages: list[Message], traits: TemplateTraits, continues: bool) -> list[Message]:
    """Return the conversation in a form that a template with these traits shows in full.

    `continues` says that the reply goes on from the last message, which must then stay even if it is empty.
    """
    if not traits.empty_answer:
        continued = messages[-1] if continues else None
        messages = [message for message in messages if message is continued or not _is_empty_answer(message)]
    if traits.call_style is None:
        messages = [_write_calls_as_text(message) for message in messages]
    else:
        messages = _separate_text_from_calls(messages, traits)
        if not traits.reasoning_with_text_and_call:
            messages = [_join_reasoning_to_text(message) for message in messages]
        if not traits.parallel_calls:
            messages = _one_call_per_message(messages)
    messages = _fit_system_messages(messages, traits)
    messages = _fit_tool_results(messages, traits)
    messages = _start_with_user(messages, traits)
    if not traits.repeated_roles:
        messages = _merge_repeated_roles(messages)
    style = traits.call_style
    if style:
        messages = [style.apply(message) if "tool_calls" in message else message for message in messages]
    return messages


def describe_tools(messages: list[Message], tools: Sequence[Any]) -> list[Message]:
    """List the tools in the system message and ask for Hermes calls, for a template that leaves tools out."""
    instructions = _TOOL_INSTRUCTIONS.format(
        "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    )
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    system = messages[0] | {"content": _join(messages[0]["content"], instructions)}
    return [system, *messages[1:]]


def _write_calls_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    lines = [message["content"]] if message["content"] else []
    for call in message["tool_calls"]:
        lines += [HERMES.open, dump_json(call["function"]), HERMES.close]
    return _without(message, "tool_calls") | {"content": "\n".join(lines)}


def _separate_text_from_calls(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Give the text that came with a call a message of its own, where the template would drop it."""
    last_answer = -1
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and "tool_calls" not in message:
            last_answer = index
    result = []
    for index, message in enumerate(messages):
        is_shown = traits.text_with_past_call if index < last_answer else traits.text_with_call
        if "tool_calls" in message and message["content"] and not is_shown:
            result.append({"role": "assistant", "content": message["content"]})
            result.append(message | {"content": ""})
        else:
            result.append(message)
    return result


def _join_reasoning_to_text(message: Message) -> Message:
    """Put a call's reasoning in front of its text, for gpt-oss, whose template has one place for both."""
    if "tool_calls" not in message or "reasoning" not in message or not message["content"]:
        return message
    return _without(message, *REASONING_KEYS) | {"content": _join(message["reasoning"], message["content"])}


def _one_call_per_message(messages: list[Message]) -> list[Message]:
    """Make each call a message of its own, followed by its result."""
    groups: list[list[Message]] = [[]]
    group_of_call: dict[str, list[Message]] = {}
    for message in messages:
        if message["role"] == "tool":
            group_of_call.get(str(message.get("tool_call_id")), groups[-1]).append(message)
        elif "tool_calls" in message:
            for call in message["tool_calls"]:
                groups.append([message | {"tool_calls": [call]}])
                group_of_call[call["id"]] = groups[-1]
                message = {"role": "assistant", "content": ""}  # text and reasoning go with the first only
        else:
            groups.append([message])
    return [message for group in groups for message in group]


def _fit_system_messages(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Merge the leading system messages, and make later ones user messages, as far as the template needs.

    A late one stays in its place. Moving it to the start would change the whole prompt on every turn, and so
    defeat the prefix cache.
    """
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    if not traits.late_system:
        rest = [_as_user(message) if message["role"] == "system" else message for message in rest]
    if not leading or traits.several_systems:
        return leading + rest
    system = leading[0] | {"content": _join(*(message["content"] for message in leading))}
    if traits.system:
        return [system, *rest]
    return [_as_user(system), *rest]


def _fit_tool_results(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Make a user message of each tool result that the template would not show where it stands."""
    result = []
    open_ids: list[str] | None = None  # of the calls just made that have no result yet. None after no call.
    for message in messages:
        if message["role"] != "tool":
            open_ids = [call["id"] for call in message.get("tool_calls", [])] or None
        elif open_ids and message.get("tool_call_id", open_ids[0]) in open_ids:
            message = {"tool_call_id": open_ids[0]} | message
            open_ids.remove(message["tool_call_id"])
        else:
            is_shown = traits.lone_results if open_ids is None else traits.extra_results
            if not is_shown:
                message = {"role": "user", "content": _TOOL_RESULT.format(message["content"])}
                open_ids = None
        result.append(message)
    return result


def _start_with_user(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """Add an empty user message after the leading system messages, if the template cannot do without."""
    roles = [message["role"] for message in messages]
    start = len(list(takewhile(lambda role: role == "system", roles)))
    if roles[start : start + 1] == ["user"]:
        return messages
    is_shown = traits.assistant_first if "user" in roles else traits.no_user
    if is_shown:
        return messages
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def _merge_repeated_roles(messages: list[Message]) -> list[Message]:
    """Join each run of user messages, and each run of assistant messages that make no call."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and _can_merge(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | {"content": _join(*(message["content"] for message in run))} for run in runs]


def _can_merge(first: Message, second: Message) -> bool:
    if "tool_calls" in first or "tool_calls" in second:
        return False
    return first["role"] == second["role"] and first["role"] in ("user", "assistant")


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _as_user(message: Message) -> Message:
    return message | {"role": "user"}


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _join(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)
