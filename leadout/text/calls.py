"""Reads the text of a finished tool call. Anything malformed raises ValueError."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from leadout.text.formats import GEMMA, GEMMA_QUOTE, HERMES, LLAMA, Calling
from leadout.text.schemas import Schema, branches, properties

Call = tuple[str, Any]  # a name and its arguments

JSON = json.JSONDecoder(strict=False)  # models leave raw line breaks in strings
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # what Jinja makes of JSON's
_TYPE_NAMES = {bool: "boolean", float: "number", list: "array", dict: "object"}
_BETWEEN_OBJECTS = re.compile(r"[\s;,]*")
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*)", re.DOTALL)
_GEMMA_CALL = re.compile(r"\s*call:([^\s{]+)(.*)", re.DOTALL)
_GEMMA_KEY_OR_NONE = re.compile(r"(?<=[{,])([^{}\[\],]+):|None")


def read_calls(calling: Calling, body: str, tools: Mapping[str, Schema]) -> list[Call]:
    if calling in (HERMES, LLAMA):
        calls = [_named(each) for each in _json_objects(body)]
        if calling is LLAMA and any(name not in tools for name, _ in calls):
            raise ValueError("With no marker, only a tool's name tells a call from an answer in JSON.")
        return calls
    if calling is GEMMA:
        name, arguments = _groups(_GEMMA_CALL, body)
        return [(name, _gemma_value(arguments))]
    name, arguments = _groups(_XML_FUNCTION, body)
    *parameters, rest = arguments.split("</parameter>")
    if rest.strip():
        raise ValueError("A parameter is not closed.")
    root = tools.get(name, {})
    pairs, declared = [_groups(_XML_PARAMETER, each) for each in parameters], properties(root)
    return [(name, {k: _typed(text.removesuffix("\n"), declared.get(k, {}), root) for k, text in pairs})]


def _groups(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if not (match := pattern.fullmatch(text)):
        raise ValueError("The call is not in the model's syntax.")
    return match.groups()


def _json_objects(text: str) -> Iterator[Any]:
    at = 0
    while (gap := _BETWEEN_OBJECTS.match(text, at)) and gap.end() < len(text):
        value, at = JSON.raw_decode(text, gap.end())
        yield from value if isinstance(value, list) else [value]


def _named(call: Any) -> Call:
    match call:
        case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
            return name, JSON.decode(arguments) if isinstance(arguments, str) else arguments
        case {"name": str(name), **rest} if not rest:
            return name, {}
    raise ValueError("The object is not a call.")


def _gemma_value(text: str) -> Any:
    """Gemma writes JSON with bare keys, and strings unescaped between marks of its own."""
    parts = text.split(GEMMA_QUOTE)
    if len(parts) % 2 == 0:
        raise ValueError("A string is not closed.")
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (
        _GEMMA_KEY_OR_NONE.sub(lambda m: json.dumps(m[1].strip()) + ":" if m[1] else "null", part)
        for part in parts[::2]
    )
    return JSON.decode("".join(parts))


def _typed(text: str, schema: Schema, root: Schema) -> Any:
    """In XML only the schema tells 12 from "12". Text that is none of its other types stays a string."""
    try:
        value = PYTHON_WORDS[text.strip()] if text.strip() in PYTHON_WORDS else JSON.decode(text)
        json.dumps(value, allow_nan=False)
        fits = ("integer", "number") if _is_whole(value) else (_TYPE_NAMES.get(type(value), "null"),)
        allowed = any(
            value in each["enum"] if "enum" in each else each["type"] in fits
            for each in branches(schema, root)
        )
    except ValueError:
        return text
    return value if allowed and not isinstance(value, str) else text


def _is_whole(value: Any) -> bool:
    return type(value) in (int, float) and value % 1 == 0
