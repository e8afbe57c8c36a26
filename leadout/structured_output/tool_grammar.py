"""Writes the llguidance grammar of a whole reply: its reasoning, then its answer or its tool calls.

Nothing is compiled here, because a user's schema can hang llguidance. The engine vets the result.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from leadout.errors import InvalidRequestError
from leadout.text.calls import PYTHON_WORDS
from leadout.text.chat import ChatPrompt
from leadout.text.formats import GEMMA, GEMMA_QUOTE, HARMONY, HERMES, LLAMA, QWEN_XML, Calling
from leadout.text.parser import ReplyFormat
from leadout.text.schemas import Schema, branches

_LONGEST = 1 << 20  # characters, as references can multiply a small schema
_ANY = "/(?s:.*)/"
_PADDING = r"/\n{0,2}/"
# With free whitespace, a model that is kept from what it wanted to write can pad for ever.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
}
_UNWRITABLE = re.compile(
    r"not|if|contains|(prefix|unique|unevaluated)Items|(min|max|pattern|unevaluated)Properties"
    r"|propertyNames|dependen.*"
)


def reply_grammar(prompt: ChatPrompt, constraint: str | None = None) -> str | None:
    """`added` gives the ids of the tokenizer's added tokens, which llguidance never takes for text."""
    shape, demand, added = prompt._shape, prompt._demand, prompt._added_tokens
    may_reason = shape.thinking and shape.starts_in != "content"
    if demand == "required" and shape.calling is HARMONY and shape.starts_in == "content":
        raise InvalidRequestError("This model cannot call a tool once its answer has begun.", "tool_choice")
    if not (demand or (constraint and (shape.tools or may_reason))):
        return constraint
    answer: list[dict[str, Any]] = []
    if constraint and demand != "required":
        is_lark = not constraint.lstrip().startswith("{")
        answer = [{"lark_grammar": constraint}] if is_lark else json.loads(constraint)["grammars"]
        answer[0]["name"] = "answer"
    try:
        lark = _Writer(shape, added).reply("@answer" if answer else None, demand == "required")
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "It is malformed, or too deeply nested."
        raise InvalidRequestError(f"A tool's schema cannot be enforced. {cause}", "tools") from error
    return json.dumps({"grammars": [{"lark_grammar": lark}, *answer]})


class _Writer:
    """Each method returns a Lark expression, and notes the rules that it uses."""

    def __init__(self, shape: ReplyFormat, added: Mapping[str, int]) -> None:
        self._shape, self._added = shape, added
        self._rules: dict[str, str] = {}
        self._length = 0
        self._values: dict[tuple[int, int], tuple[str, Schema]] = {}

    def reply(self, answer: str | None, must_call: bool) -> str:
        calling = self._shape.calling if self._shape.tools else None
        options = [self._calls(calling, prose=not (answer or must_call))] if calling else []
        if not must_call:
            options.append(self._answer(answer))
        start = f"start: {self._reasoning()} {_either(options)}"
        return "\n".join([start, *(f"{name}: {body}" for name, body in self._rules.items())])

    def _reasoning(self) -> str:
        if not (thinking := self._shape.thinking) or self._shape.starts_in == "content":
            return ""
        after = self._literal("<|start|>assistant") if self._shape.calling is HARMONY else _PADDING
        rest = f"{self._through(thinking.close)} {after}"
        return rest if self._shape.starts_in else f"({self._literal(thinking.open)} {rest})?"

    def _answer(self, grammar: str | None) -> str:
        """With no grammar, any text that the parser would not take for a call."""
        if (calling := self._shape.calling) is HARMONY:
            header = "" if self._shape.starts_in == "content" else "<|channel|>final<|message|>"
            return f"{self._literal(header)} {grammar or _ANY}"
        if grammar:
            return grammar
        return self._text_without(calling.open) if calling and calling is not LLAMA else r"/([^{\n](?s:.*))?/"

    def _calls(self, calling: Calling, prose: bool) -> str:
        call = self._rule(_either([self._call(name, schema) for name, schema in self._shape.tools.items()]))
        if calling is HARMONY:  # its closing marker ends the reply
            return call
        if calling is LLAMA:
            first, again = f"({self._literal(LLAMA.open)})?" * (LLAMA.open in self._added), ""
        else:
            again = self._literal(calling.open)
            first = self._through(calling.open) if prose else again
        call = f"{call} {self._literal(calling.close)}"
        more = f"({self._literal(calling.separator)} {again} {call})*" if self._shape.parallel else ""
        return f"{first} {call} {more}"

    def _call(self, name: str, schema: Schema) -> str:
        calling, literal = self._shape.calling, self._literal
        schema = {"type": "object"} | schema
        if _declares_everything(schema):  # or a small model invents arguments that no function takes
            schema = {"additionalProperties": False} | schema
        if calling is HERMES:
            return " ".join([literal(f'\n{{"name": "{name}", "arguments": '), _json(schema), literal("}\n")])
        if calling is LLAMA:  # laid out like an answer in JSON, so that the lexer can follow both at once
            members = {"name": {"const": name}, "parameters": schema}
            call = {"type": "object", "properties": members, "required": [*members]}
            return _json(call | {"additionalProperties": False}, schema)
        if calling is HARMONY:
            to, channel = literal(f" {HARMONY.open}{name}"), literal("<|channel|>commentary")
            kind = f'(" " ({literal("<|constrain|>")})? "json")?'
            return f"({to} {channel} | {channel} {to}) {kind} {literal('<|message|>')} {_json(schema)}"
        objects = [each for each in branches(schema, schema) if "enum" not in each]
        arguments = _either([self._members(each, schema) for each in objects])
        if calling is GEMMA:
            return f'{literal(f"call:{name}")} "{{" {arguments} "}}"'
        return " ".join([literal(f"\n<function={name}>\n"), arguments, literal("</function>\n")])

    def _members(self, schema: dict[str, Any], root: Schema) -> str:
        """The declared properties, in the order in which the model was shown them. With none, any."""
        _refuse_unwritable(schema)
        xml = self._shape.calling is QWEN_XML
        before, after, comma = ("<parameter=", ">\n", "") if xml else ("", ":", '","')
        required, others = dict.fromkeys(schema.get("required", [])), schema.get("additionalProperties", True)
        declared = schema.get("properties", {})
        declared = declared | {key: others for key in required if key not in declared}
        if not declared and others is not False and ("properties" not in schema or others is not True):
            member = rf"{self._literal(before)} /[\w.-]+/ {self._literal(after)} {self._value(others, root)}"
            return f"({member} ({comma} {member})*)?"
        first = rest = '""'
        keys = [key for key in declared if declared[key] is not False or key in required]
        for key in reversed(keys if xml else sorted(keys, key=str.lower)):
            member = f"{self._literal(before + key + after)} {self._value(declared[key], root)}"
            first = self._rule(f"{member} {rest}" + f" | {first}" * (key not in required))
            rest = self._rule(f"({comma} {member}){'?' * (key not in required)} {rest}")
        return first

    def _value(self, schema: Schema, root: Schema) -> str:
        if (key := (id(schema), id(root))) not in self._values:
            name = self._rule("")  # named before it is written, because it may refer to itself
            self._values[key] = name, schema  # which also keeps its id from being reused
            write = self._xml_value if self._shape.calling is QWEN_XML else self._gemma_value
            self._rules[name] = _either([self._rule(write(each, root)) for each in branches(schema, root)])
        return self._values[key][0]

    def _xml_value(self, schema: dict[str, Any], root: Schema) -> str:
        end = "\n</parameter>\n"
        if schema.get("type") == "string":
            return self._through(end, *_string_bounds(schema))
        if "enum" in schema:
            texts = [
                it if isinstance(it, str) else json.dumps(it, ensure_ascii=False) for it in schema["enum"]
            ]
            return _either([json.dumps(text + end) for text in texts + _python_words(schema)])
        options = [_json(schema, root), *map(json.dumps, _python_words(schema))]
        return f"{_either(options)} {self._literal(end)}"

    def _gemma_value(self, schema: dict[str, Any], root: Schema) -> str:
        _refuse_unwritable(schema)
        nothing = ['"None"'] * ("None" in _python_words(schema))
        match schema.get("type"):
            case None:
                return _either([self._literal(_as_gemma(each)) for each in schema["enum"]] + nothing)
            case "string":
                return f"{self._literal(GEMMA_QUOTE)} {self._through(GEMMA_QUOTE, *_string_bounds(schema))}"
            case "object":
                return f'"{{" {self._members(schema, root)} "}}"'
            case "array" if schema.get("maxItems") == 0 or schema.get("items") is False:
                return '"[" "]"'
            case "array":
                item, least = self._value(schema.get("items", True), root), int(schema.get("minItems", 0))
                most = int(schema["maxItems"]) - 1 if "maxItems" in schema else ""
                more = f'("," {item}){{{max(least - 1, 0)},{most}}}' * (most != 0)
                return f'"[" ({item} {more}){"?" * (not least)} "]"'
        return _either([_json(schema, root), *nothing])

    def _literal(self, text: str) -> str:
        parts = filter(None, re.split(r"(<[^<>]+>)", text))
        return " ".join(f"<[{self._added[p]}]>" if p in self._added else json.dumps(p) for p in parts)

    def _through(self, marker: str, *bounds: str) -> str:
        """Free text, and then the marker."""
        text = self._text_without(marker.strip(), *bounds)
        if marker in self._added:
            return f"{text} {self._literal(marker)}"
        return self._rule(f"{text} {json.dumps(marker)}", "TEXT")

    def _text_without(self, marker: str, *bounds: str) -> str:
        return self._rule(" & ".join([_ANY, f"~({_ANY} {json.dumps(marker)} {_ANY})", *bounds]), "TEXT")

    def _rule(self, body: str, kind: str = "rule") -> str:
        """In Lark, a name in capitals makes a single lexeme."""
        self._length += len(body) + 20
        if self._length > _LONGEST:
            raise ValueError(f"Its grammar is longer than {_LONGEST} characters.")
        self._rules[name := f"{kind}_{len(self._rules)}"] = body
        return name


def _either(options: list[str]) -> str:
    if not options:
        raise ValueError("No value satisfies it.")
    return f"({' | '.join(options)})"


def _declares_everything(schema: dict[str, Any]) -> bool:
    elsewhere = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    return (
        "properties" in schema and not elsewhere and {*schema.get("required", [])} <= {*schema["properties"]}
    )


def _json(schema: Schema, root: Schema = None) -> str:
    """A part of a schema takes the whole along, for its references to point into."""
    text = json.dumps(schema | {"x-guidance": _JSON_STYLE})
    if root and '"$ref"' in text:
        text = json.dumps(schema | {"x-guidance": _JSON_STYLE, "$defs": {"root": root}})
        text = text.replace('"$ref": "#', '"$ref": "#/$defs/root')
    return f"%json {text}"


def _python_words(schema: dict[str, Any]) -> list[str]:
    of_type: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    values = schema.get("enum") or of_type.get(schema.get("type", ""), [])
    return [word for word, meant in PYTHON_WORDS.items() if any(value is meant for value in values)]


def _string_bounds(schema: dict[str, Any]) -> list[str]:
    from llguidance import regex_to_lark

    _refuse_unwritable(schema)
    bounds = []
    if "minLength" in schema or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        bounds.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
    if pattern := schema.get("pattern"):  # it may match anywhere, unless it is anchored
        start, body, end = re.findall(r"(?s)\A(\^?)((?:\\.|.)*?)(\$?)\Z", pattern)[0]
        bounds.append(f"({_ANY * (not start)} /({regex_to_lark(body, 'dw')})/ {_ANY * (not end)})")
    return bounds


def _refuse_unwritable(schema: dict[str, Any]) -> None:
    for keyword in filter(_UNWRITABLE.fullmatch, schema):
        if schema[keyword] is not False or keyword != "uniqueItems":
            raise ValueError(f"{keyword} is not supported in this model's syntax.")


def _as_gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_gemma(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_gemma, value))}]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else json.dumps(value)
