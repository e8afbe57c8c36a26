"""Turns a chat request into a prompt, with what is needed to parse and constrain its reply."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from leadout.errors import InvalidRequestError
from leadout.text.delta import TextField
from leadout.text.formats import HARMONY, HERMES, ReasoningFormat
from leadout.text.history import describe_tools, fit_history
from leadout.text.messages import MAX_MESSAGES, Message, normalize_messages
from leadout.text.parser import ReplyFormat, ReplyParser
from leadout.text.reasoning_effort import validate_effort
from leadout.text.tokenizer import Tokenizer
from leadout.text.tool_choice import Function, ToolSelection, select_tools

__all__ = ["MAX_MESSAGES", "ChatPrompt", "chat_prompt"]

Json = Mapping[str, Any]

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered and encoded chat, and what its reply must look like."""

    tokens: list[int]
    reply_format: ReplyFormat
    must_call: bool  # whether `tool_choice` demands a call
    strict_tools: frozenset[str]  # the names of those whose calls must match their schemas exactly
    added_tokens: Mapping[str, int]  # the tokenizer's, which a grammar has to name by id

    def parser(self) -> ReplyParser:
        """Return a new parser, for one reply to this prompt."""
        return ReplyParser(self.reply_format)


def chat_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Json],
    *,
    tools: Sequence[Json] | None = None,
    tool_choice: str | Json | None = None,
    parallel_tool_calls: bool | None = None,
    reasoning_effort: str | None = None,
    documents: Sequence[Json] | None = None,
    chat_template_kwargs: Json | None = None,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool | None = None,
    limit: int | None = None,
) -> ChatPrompt:
    """Build the prompt of a chat request.

    The options are those of the chat completions route, and None is each one's default. A prompt that is far
    over `limit` tokens is refused before all of it is encoded.
    """
    conversation = normalize_messages(messages)
    if add_generation_prompt and continue_final_message:
        message = "continue_final_message needs add_generation_prompt to be false."
        raise InvalidRequestError(message, "continue_final_message")
    selection = select_tools(tools, tool_choice)
    if selection.allowed and not tokenizer.tool_call_format:
        message = "This model's format for tool calls is unknown. Set tool_call_parser."
        raise InvalidRequestError(message, "tools")
    variables = _template_variables(tokenizer, reasoning_effort, chat_template_kwargs or {})
    if documents:
        variables.setdefault("documents", _template_documents(tokenizer, documents))

    continues = bool(continue_final_message)
    conversation = _escape_messages(tokenizer, conversation, continues)
    text = _render(
        tokenizer,
        conversation,
        _template_tools(tokenizer, selection.shown),
        variables,
        add_generation_prompt=add_generation_prompt is not False and not continues,
        continue_final_message=continues,
    )
    continued_text = conversation[-1]["content"] if continues else None
    starts_in = _starting_field(text, continued_text, tokenizer.reasoning_format)
    return ChatPrompt(
        tokens=tokenizer.encode_escaped(text, limit=limit, param="messages"),
        reply_format=_reply_format(tokenizer, selection, starts_in, parallel_tool_calls is not False),
        must_call=selection.must_call,
        strict_tools=frozenset(function["name"] for function in selection.allowed if function.get("strict")),
        added_tokens=tokenizer.added_tokens,
    )


def _template_variables(tokenizer: Tokenizer, reasoning_effort: str | None, given: Json) -> dict[str, Any]:
    """Return the variables for the template. The request's own win over those that its effort implies."""
    tokenizer.chat_template.check_request(given)
    variables = {}
    effort = validate_effort(reasoning_effort)
    if effort:
        variables = tokenizer.chat_template.effort_controls.variables(effort)
    return variables | _escape(tokenizer, given, "chat_template_kwargs")


def _template_documents(tokenizer: Tokenizer, documents: Sequence[Json]) -> list[Json]:
    """Escape a request's documents, or refuse them if the model would answer without having seen them."""
    if "documents" not in tokenizer.template:
        message = "This model's chat template does not show documents. Put their text in a message."
        raise InvalidRequestError(message, "documents")
    return _escape(tokenizer, documents, "documents")


def _template_tools(tokenizer: Tokenizer, functions: list[Function]) -> list[Json]:
    if tokenizer.tool_call_format is HARMONY:
        functions = [_fit_function_to_harmony(function) for function in functions]
    return _escape(tokenizer, [{"type": "function", "function": function} for function in functions], "tools")


def _fit_function_to_harmony(function: Function) -> Function:
    """Work round gpt-oss's template, which needs a description, and a string as the default of a choice."""
    function = {"description": ""} | function
    properties = function.get("parameters", {}).get("properties")
    if not isinstance(properties, dict):
        return function
    fitted = dict(properties)
    for name, schema in properties.items():
        if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
            continue
        if schema.get("enum") or schema.get("oneOf"):
            fitted[name] = schema | {"default": json.dumps(schema["default"], default=str)}
    return function | {"parameters": function["parameters"] | {"properties": fitted}}


def _escape_messages(tokenizer: Tokenizer, messages: list[Message], continues: bool) -> list[Message]:
    """Escape the control tokens in every message, except for the markup that its author may write."""
    escaped = []
    for message in messages:
        keep = _allowed_markup(tokenizer, message, is_continued=continues and message is messages[-1])
        content = tokenizer.control_tokens.escape(message["content"], keep)
        escaped.append(_escape(tokenizer, message | {"content": ""}, "messages") | {"content": content})
    return escaped


def _allowed_markup(tokenizer: Tokenizer, message: Message, is_continued: bool) -> list[str]:
    """Return the markers of reasoning and calls that a message's content may hold as control tokens.

    A system message may explain them, and an assistant message may be the model's own unparsed reply.
    """
    reasoning = tokenizer.reasoning_format
    calls = tokenizer.tool_call_format
    # Harmony's markers are also those that begin and end a turn.
    if message["role"] in ("user", "tool") or calls is HARMONY:
        return []
    markers = []
    if calls:
        markers += [calls.open, calls.close]
    if reasoning:
        # Templates drop all that precedes the closing marker, so an answer's mention of it is escaped.
        opens_with_reasoning = message["content"].lstrip().startswith(reasoning.open)
        if message["role"] == "system" or is_continued or opens_with_reasoning:
            markers += [reasoning.open, reasoning.close, reasoning.switch]
    return markers


def _escape(tokenizer: Tokenizer, value: Any, param: str) -> Any:
    try:
        return tokenizer.control_tokens.escape(value)
    except RecursionError as error:
        raise InvalidRequestError(f"{param} is too deeply nested.", param) from error


def _render(
    tokenizer: Tokenizer, messages: list[Message], tools: list[Json], variables: Json, **options: bool
) -> str:
    """Render a conversation in the form closest to the request's that the template can show in full."""
    template = tokenizer.chat_template
    if tools and tokenizer.tool_call_format is HERMES and not template.shows_tools:
        messages = describe_tools(messages, tools)
    traits = template.traits(with_tools=bool(tools))
    continues = options["continue_final_message"]
    text = template.try_render(fit_history(messages, traits, continues), tools, **variables, **options)
    if text is not None:
        return text
    # The template has a rule that no probe met, such as one about what may follow a tool's result.
    return template.render(fit_history(messages, traits.minimal(), continues), tools, variables, **options)


def _starting_field(
    prompt: str, continued_text: str | None, reasoning: ReasoningFormat | None
) -> TextField | None:
    """Return the field that the reply starts in, or None if the model is free to open a reasoning block.

    The template, or a message that the reply continues, may already have opened or closed the reasoning.
    """
    if not reasoning:
        return "content"
    if continued_text is not None:
        is_open = continued_text.rfind(reasoning.open) > continued_text.rfind(reasoning.close)
        return "reasoning" if is_open else "content"
    ending = prompt[-100:].rstrip()
    if ending.endswith(reasoning.open):
        return "reasoning"
    if ending.endswith(reasoning.close) or reasoning.switch not in prompt:
        return "content"
    return None


def _reply_format(
    tokenizer: Tokenizer, selection: ToolSelection, starts_in: TextField | None, parallel_calls: bool
) -> ReplyFormat:
    """Describe how to parse the reply, from the model's markers and the tools that it may call."""
    markers = []
    if tokenizer.reasoning_format:
        markers.append(tokenizer.reasoning_format.close)
    if tokenizer.tool_call_format and selection.allowed:
        markers.append(tokenizer.tool_call_format.close)
    return ReplyFormat(
        reasoning=tokenizer.reasoning_format,
        tool_calls=tokenizer.tool_call_format,
        starts_in=starts_in,
        tools={
            function["name"]: function.get("parameters") or _NO_PARAMETERS for function in selection.allowed
        },
        parallel_calls=parallel_calls and not selection.single_call,
        needs_special_tokens=any(marker in tokenizer.special_tokens for marker in markers),
    )
