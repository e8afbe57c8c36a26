"""Turns an OpenAI chat request into a prompt, and says how to read and constrain the reply."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from leadout.errors import InvalidRequestError
from leadout.text.formats import HARMONY, HERMES, LLAMA, Thinking
from leadout.text.parser import Field, ReplyFormat, ReplyParser
from leadout.text.tokenizer import Tokenizer

Json = Mapping[str, Any]
CallDemand = Literal["required", "strict", None]

MAX_MESSAGES = 4096  # with their calls. Some templates take time in the square of that.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_TOOL_INSTRUCTIONS = """You can call these functions:
<tools>
{}
</tools>
To call one, write:
<tool_call>
{{"name": <its name>, "arguments": <a JSON object>}}
</tool_call>"""


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    _shape: ReplyFormat
    _demand: CallDemand
    _added_tokens: Mapping[str, int]

    def parser(self) -> ReplyParser:
        """A fresh one, for one reply."""
        return ReplyParser(self._shape)


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Json],
    *,
    tools: Sequence[Json] | None = None,
    tool_choice: str | Json | None = None,
    parallel_tool_calls: bool | None = None,
    chat_template_kwargs: Json | None = None,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool | None = None,
    limit: int | None = None,
) -> ChatPrompt:
    """None is each option's default. `limit` is as in `Tokenizer.encode`."""
    if not isinstance(messages, list | tuple) or not 1 <= sum(map(_turns, messages)) <= MAX_MESSAGES:
        raise InvalidRequestError(
            f"messages must be a list of 1 to {MAX_MESSAGES} messages, counting each tool call as one.",
            "messages",
        )
    if add_generation_prompt and continue_final_message:
        raise InvalidRequestError(
            "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
        )
    conversation = [_message(message, f"messages.{index}") for index, message in enumerate(messages)]
    offered, callable_, demand = _choose(_functions(tools), tool_choice)
    thinking, calling = tokenizer.thinking, tokenizer.calling
    if callable_ and not calling:
        raise InvalidRequestError(
            "This model's format for tool calls is unknown. Set tool_call_parser.", "tools"
        )
    defaults = {"description": ""} if calling is HARMONY else {}  # its template fails without one
    shown = [{"type": "function", "function": defaults | function} for function in offered]
    if calling is HERMES:
        _spell_out_tools(conversation, shown, tokenizer)
    elif calling in (LLAMA, HARMONY):
        conversation = _one_call_at_a_time(conversation)
    options = {
        "add_generation_prompt": add_generation_prompt is not False and not continue_final_message,
        "continue_final_message": bool(continue_final_message),
    }
    text = tokenizer.render(conversation, shown, chat_template_kwargs or {}, **options)
    begun = conversation[-1].get("content") if continue_final_message else None
    markers = [thinking.close] if thinking else []
    markers += [calling.close] if calling and callable_ else []
    shape = ReplyFormat(
        thinking,
        calling,
        starts_in=_starting_field(text, begun, thinking),
        tools={function["name"]: function.get("parameters") or _NO_PARAMETERS for function in callable_},
        parallel=parallel_tool_calls is not False and not _named_function(tool_choice),
        needs_special_tokens=any(marker in tokenizer.special_tokens for marker in markers),
    )
    tokens = tokenizer.encode(text, add_special_tokens=False, limit=limit, param="messages")
    return ChatPrompt(tokens, shape, demand, tokenizer.added_tokens)


def _turns(message: Any) -> int:
    match message:
        case {"tool_calls": list(calls) | tuple(calls)} if calls:
            return len(calls)
    return 1


def _message(given: Json, where: str) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise InvalidRequestError(f"{where} needs a role, one of {', '.join(_ROLES)}.", "messages")
    message = {key: value for key, value in given.items() if key == "content" or value not in (None, [])}
    if message["role"] == "developer":
        message["role"] = "system"
    match message.get("content"):
        case [*parts]:
            message["content"] = "\n".join(_text(part, where) for part in parts)
        case str():
            pass
        case None if message["role"] in ("assistant", "tool"):
            pass
        case _:
            raise InvalidRequestError(f"{where}.content must be a string or a list of parts.", "messages")
    if "tool_calls" in message:
        calls = message["tool_calls"] if isinstance(message["tool_calls"], list | tuple) else [None]
        message["tool_calls"] = [_past_call(call, where) for call in calls]
    if isinstance(reasoning := message.get("reasoning") or message.get("reasoning_content"), str):
        # Each template has its name for it.
        message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if not (message.get("content") and "tool_calls" in message):  # gpt-oss's refuses all three at once
            message.setdefault("thinking", reasoning)
    return message


def _text(part: Any, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise InvalidRequestError(
        f"{where}.content has a part that is not text. Only text is supported.", "messages"
    )


def _past_call(call: Any, where: str) -> dict[str, Any]:
    """OpenAI sends the arguments as a string of JSON, and templates expect an object."""
    match call:
        case {"function": {"name": str(name), **function}}:
            with suppress(ValueError, RecursionError):
                given = function.get("arguments") or {}
                if isinstance(arguments := json.loads(given) if isinstance(given, str) else given, dict):
                    return {**call, "function": {"name": name, "arguments": arguments}}
    raise InvalidRequestError(
        f"Each of {where}.tool_calls needs a function with a name, and arguments that are a JSON object.",
        "messages",
    )


def _functions(tools: Sequence[Json] | None) -> dict[str, dict[str, Any]]:
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools or []):
        name = _named_function(tool)
        if not name or not _NAME.fullmatch(name) or name in functions:
            raise InvalidRequestError(
                f"tools.{index} must have the type function, and a name of its own: up to 128 letters, "
                "digits and _-.:/",
                "tools",
            )
        functions[name] = {key: value for key, value in tool["function"].items() if value is not None}
        schema = functions[name].get("parameters", {})
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise InvalidRequestError(f"The parameters of {name} must be the schema of an object.", "tools")
    return functions


def _named_function(value: Any) -> str | None:
    match value:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return None


def _choose(
    functions: dict[str, dict[str, Any]], choice: str | Json | None
) -> tuple[list[dict[str, Any]], list[dict[str, Any]], CallDemand]:
    """The functions that the prompt shows, those that the reply may call, and what is demanded of it."""
    shown = list(functions.values())
    match choice:
        case "none":
            return shown, [], None
        case None | "auto":
            return shown, shown, "strict" if any(function.get("strict") for function in shown) else None
        case "required" if shown:
            return shown, shown, "required"
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return shown, [functions[name]], "required"
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*some]},
        }:
            if (names := set(map(_named_function, some))) <= functions.keys():
                return _choose({name: each for name, each in functions.items() if name in names}, mode)
    raise InvalidRequestError(
        "tool_choice must be none or auto, or else ask for functions that are in tools.", "tool_choice"
    )


def _spell_out_tools(conversation: list[dict[str, Any]], tools: Sequence[Json], tokenizer: Tokenizer) -> None:
    """Writes into the messages whatever the template would leave out."""
    if "tool_calls" not in tokenizer.template:
        for message in conversation:
            if calls := [
                json.dumps(c["function"], ensure_ascii=False) for c in message.pop("tool_calls", [])
            ]:
                written = [f"{HERMES.open}\n{call}\n{HERMES.close}" for call in calls]
                message["content"] = "\n".join(filter(None, [message.get("content"), *written]))
    if tools and not tokenizer.shows_tools:
        system = [conversation.pop(0)["content"]] if conversation[0]["role"] == "system" else []
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        conversation.insert(
            0, {"role": "system", "content": "\n\n".join([*system, _TOOL_INSTRUCTIONS.format(listed)])}
        )


def _one_call_at_a_time(conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For templates that take one call to a message: each call becomes a turn, followed by its result."""
    turns: list[list[dict[str, Any]]] = [[]]
    turn_of: dict[str, list[dict[str, Any]]] = {}
    for message in conversation:
        if message["role"] == "tool":
            turn_of.get(str(message.get("tool_call_id")), turns[-1]).append(message)
        elif calls := message.get("tool_calls"):
            for index, call in enumerate(calls):
                turns.append([({"role": "assistant"} if index else message) | {"tool_calls": [call]}])
                turn_of[str(call.get("id"))] = turns[-1]
        else:
            turns.append([message])
    return [message for turn in turns for message in turn]


def _starting_field(prompt: str, begun: str | None, thinking: Thinking | None) -> Field | None:
    """A template, or a message that the reply continues, may already have opened or closed the reasoning."""
    if not thinking:
        return "content"
    if begun is not None:
        return "reasoning" if begun.rfind(thinking.open) > begun.rfind(thinking.close) else "content"
    ending = prompt[-100:].rstrip()
    if ending.endswith(thinking.open):
        return "reasoning"
    return "content" if ending.endswith(thinking.close) or thinking.switch not in prompt else None
