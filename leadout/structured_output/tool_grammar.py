"""Writes the llguidance grammar of a whole chat reply: its reasoning, then its answer or its tool calls.

Nothing is compiled here, because a user's schema can hang llguidance. `MatcherPool` validates the result.
"""

import json
from collections.abc import Collection
from typing import Any

from leadout.errors import InvalidRequestError
from leadout.structured_output.argument_grammar import GemmaArguments, QwenXmlArguments
from leadout.structured_output.json_schema import simplify_schema
from leadout.structured_output.lark import ANY_TEXT, LarkBuilder, either, json_value, optional
from leadout.text.chat import ChatPrompt
from leadout.text.formats import GEMMA, HARMONY, HERMES, LLAMA, ToolCallFormat
from leadout.text.schemas import Schema

_ANY_ARGUMENTS = {"type": "object"}
_PADDING = r"/\n{0,2}/"
_NOT_A_LLAMA_CALL = r"/([^{\n](?s:.*))?/"
# A schema can be any JSON, so writing its grammar can fail in all these ways.
_SCHEMA_ERRORS = (ValueError, TypeError, AttributeError, OverflowError, RecursionError)


def reply_grammar(
    prompt: ChatPrompt, answer: str | None = None, unchecked: Collection[str] = ()
) -> str | None:
    """Return the grammar of the whole reply to a chat, or None if the reply is free.

    `answer` is the grammar of its content, if it has one. The tools in `unchecked` take any arguments.
    """
    reply_format = prompt.reply_format
    if prompt.must_call and reply_format.tool_calls is HARMONY and reply_format.starts_in == "content":
        raise InvalidRequestError("This model cannot call a tool once its answer has begun.", "tool_choice")
    if not prompt.must_call and not answer:
        if not prompt.strict_tools:
            return None
        # The strict tools are the only reason for a grammar, so it leaves the others free.
        unchecked = reply_format.tools.keys() - prompt.strict_tools
    may_reason = reply_format.reasoning is not None and reply_format.starts_in != "content"
    if not reply_format.tools and not may_reason:
        return answer

    answer_grammars = []
    if answer and not prompt.must_call:
        answer_grammars = _as_grammar_list(answer)
        answer_grammars[0]["name"] = "answer"
    try:
        lark = _ReplyGrammar(prompt, unchecked).build("@answer" if answer_grammars else None)
    except InvalidRequestError:
        raise
    except ValueError as error:
        raise InvalidRequestError(
            f"The tools' schemas cannot be enforced. {error}", "tools", "cannot_be_enforced"
        ) from error
    return json.dumps({"grammars": [{"lark_grammar": lark}, *answer_grammars]})


def tool_error(name: str, cause: str) -> InvalidRequestError:
    """Return the error for a strict tool whose schema cannot be enforced."""
    return InvalidRequestError(
        f"The schema of the strict tool {name} cannot be enforced: {cause}", "tools", "cannot_be_enforced"
    )


def _as_grammar_list(grammar: str) -> list[dict[str, Any]]:
    """Return the parts of a grammar, which llguidance takes either as Lark or as a JSON list of grammars."""
    if grammar.lstrip().startswith("{"):
        return json.loads(grammar)["grammars"]
    return [{"lark_grammar": grammar}]


class _ReplyGrammar:
    """Writes the Lark grammar of one reply. Its private methods return Lark expressions."""

    def __init__(self, prompt: ChatPrompt, unchecked: Collection[str]) -> None:
        self._prompt = prompt
        self._format = prompt.reply_format
        self._unchecked = unchecked
        self._lark = LarkBuilder(prompt.added_tokens)

    def build(self, answer: str | None) -> str:
        """Return the grammar's text. `answer` is the expression for the content, or None for free text."""
        options = []
        if self._format.tools and self._format.tool_calls:
            allow_text_first = answer is None and not self._prompt.must_call
            options.append(self._calls(self._format.tool_calls, allow_text_first))
        if not self._prompt.must_call:
            options.append(self._answer(answer))
        return self._lark.build(f"{self._reasoning()} {either(options)}")

    def _reasoning(self) -> str:
        reasoning = self._format.reasoning
        if not reasoning or self._format.starts_in == "content":
            return ""
        after = self._lark.literal("<|start|>assistant") if self._format.tool_calls is HARMONY else _PADDING
        rest = f"{self._lark.text_through(reasoning.close)} {after}"
        if self._format.starts_in == "reasoning":
            return rest
        return optional(f"{self._lark.literal(reasoning.open)} {rest}")

    def _answer(self, answer: str | None) -> str:
        """Match the content: `answer` if given, and otherwise any text that would not be parsed as a call."""
        call_format = self._format.tool_calls
        if call_format is HARMONY:
            header = "" if self._format.starts_in == "content" else "<|channel|>final<|message|>"
            return f"{self._lark.literal(header)} {answer or ANY_TEXT}"
        if answer:
            return answer
        if call_format is None or call_format is LLAMA:
            return _NOT_A_LLAMA_CALL
        return self._lark.text_without(call_format.open)

    def _calls(self, call_format: ToolCallFormat, allow_text_first: bool) -> str:
        """Match one call to any of the tools, or several if calls may be parallel."""
        literal = self._lark.literal
        call = self._lark.rule(either([self._call(name) for name in self._format.tools]))
        if call_format is HARMONY:  # its closing marker ends the reply
            return call
        if call_format is LLAMA:
            opening = ""
            first_opening = optional(literal(LLAMA.open)) if self._lark.is_token(LLAMA.open) else ""
        else:
            opening = literal(call_format.open)
            first_opening = self._lark.text_through(call_format.open) if allow_text_first else opening
        closed_call = f"{call} {literal(call_format.close)}"
        if not self._format.parallel_calls:
            return f"{first_opening} {closed_call}"
        return f"{first_opening} {closed_call} ({literal(call_format.separator)} {opening} {closed_call})*"

    def _call(self, name: str) -> str:
        """Match a call to one tool. If it is not strict and its schema is unusable, any arguments will do."""
        if name in self._unchecked:
            return self._call_with_schema(name, _ANY_ARGUMENTS, strict=False)
        strict = name in self._prompt.strict_tools
        num_rules = self._lark.num_rules
        try:
            return self._call_with_schema(name, _arguments_schema(self._format.tools[name], strict), strict)
        except _SCHEMA_ERRORS as error:
            if strict:
                cause = (
                    str(error) if isinstance(error, ValueError) else "It is malformed, or too deeply nested."
                )
                raise tool_error(name, cause) from error
        self._lark.truncate(num_rules)
        return self._call_with_schema(name, _ANY_ARGUMENTS, strict=False)

    def _call_with_schema(self, name: str, schema: Schema, strict: bool) -> str:
        """Match the text between a call's markers, as the family's template writes it."""
        call_format = self._format.tool_calls
        literal = self._lark.literal
        if call_format is HERMES:
            header = literal(f'\n{{"name": "{name}", "arguments": ')
            return " ".join([header, json_value(schema), literal("}\n")])
        if call_format is LLAMA:
            # It is laid out like an answer in JSON, so that the lexer can follow both at once.
            call = {
                "type": "object",
                "properties": {"name": {"const": name}, "parameters": schema},
                "required": ["name", "parameters"],
                "additionalProperties": False,
            }
            return json_value(call, root=schema)
        if call_format is HARMONY:
            recipient = literal(f" {HARMONY.open}{name}")
            channel = literal("<|channel|>commentary")
            content_type = optional(f'" " {optional(literal("<|constrain|>"))} "json"')
            header = either([f"{recipient} {channel}", f"{channel} {recipient}"])
            return " ".join([header, content_type, literal("<|message|>"), json_value(schema)])
        if call_format is GEMMA:
            arguments = GemmaArguments(self._lark, schema, strict).arguments()
            return " ".join([literal(f"call:{name}"), '"{"', arguments, '"}"'])
        arguments = QwenXmlArguments(self._lark, schema, strict).arguments()
        return " ".join([literal(f"\n<function={name}>\n"), arguments, literal("</function>\n")])


def _arguments_schema(parameters: Schema, strict: bool) -> Schema:
    """Return the schema that a tool's arguments are held to."""
    schema = {"type": "object"} | simplify_schema(parameters, strict)
    if _declares_every_property(schema):
        # Otherwise a small model invents arguments that no function takes.
        return {"additionalProperties": False} | schema
    return schema


def _declares_every_property(schema: dict[str, Any]) -> bool:
    if "properties" not in schema or schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        return False
    return set(schema.get("required", [])) <= set(schema["properties"])
