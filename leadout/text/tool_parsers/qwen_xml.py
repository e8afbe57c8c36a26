"""Parses Qwen's XML tool calls: `<function=f><parameter=a>1</parameter></function>`."""

import re
from collections.abc import Mapping
from typing import Any

from leadout.text.delta import DeltaBuilder
from leadout.text.formats import PYTHON_CONSTANTS, QWEN_XML
from leadout.text.scanner import Parsing, Scanner
from leadout.text.schemas import Schema, alternatives, declared_properties
from leadout.text.tool_arguments import dump_json, escape_json, load_json
from leadout.text.tool_parsers.json_calls import WHITESPACE, stream_json

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)")
_PARAMETER = "<parameter="
_VALUE_ENDS = ("\n</parameter>", "</parameter>")
_FUNCTION_END = "</function>"
# How a value of each type, other than a string, can begin.
_OPENINGS = {
    "integer": tuple("-0123456789"),
    "number": tuple("-0123456789"),
    "boolean": ("true", "false", "True", "False"),
    "null": ("null", "None"),
    "array": ("[",),
    "object": ("{",),
}
_TYPE_NAMES = {bool: "boolean", float: "number", list: "array", dict: "object", type(None): "null"}


def parse_qwen_xml_call(scanner: Scanner, output: DeltaBuilder, tools: Mapping[str, Schema]) -> Parsing[None]:
    """Parse the call that follows `<tool_call>`, and stream its arguments as JSON."""
    header, marker = yield from scanner.read_until(QWEN_XML.close, ">")
    function = _FUNCTION.fullmatch(header)
    if marker != ">" or not function:
        output.write_content(QWEN_XML.open + header + marker)
        return
    output.start_call(function[1])
    output.write_arguments("{")
    root = tools.get(function[1], {})
    properties = declared_properties(root)
    separator = ""
    while True:
        yield from scanner.read_run(WHITESPACE)
        marker = yield from scanner.accept(_PARAMETER, _FUNCTION_END, QWEN_XML.close)
        if marker != _PARAMETER:
            break
        key, marker = yield from scanner.read_until(">")
        output.write_arguments(separator + dump_json(key))
        if not marker:
            return
        output.write_arguments(": ")
        yield from _stream_value(scanner, output, _allowed_values(properties.get(key, {}), root))
        separator = ", "
    if not marker:
        yield from scanner.stream_until(output.write_arguments, QWEN_XML.close)
        return
    output.write_arguments("}")
    if marker == _FUNCTION_END:
        rest, _ = yield from scanner.read_until(QWEN_XML.close)
        output.write_content(rest.strip())


def _allowed_values(schema: Schema, root: Schema) -> list[Schema]:
    try:
        return list(alternatives(schema, root))
    except ValueError:
        return []  # the value is then taken as a string


def _stream_value(scanner: Scanner, output: DeltaBuilder, options: list[Schema]) -> Parsing[None]:
    """Stream a parameter's value. Only the schema tells 12 from "12", so one that may be either waits."""
    yield from scanner.accept("\n")
    indent = yield from scanner.read_run(WHITESPACE)
    types = {option.get("type") for option in options}
    is_enum = None in types
    openings = sorted({opening for name in types for opening in _OPENINGS.get(name, ())})
    opening = yield from scanner.peek(*openings, "</parameter>")
    if opening == "</parameter>":
        yield from scanner.accept(opening)
        output.write_arguments(dump_json(indent.removesuffix("\n")))
    elif opening in ("[", "{") and "string" not in types and not is_enum:
        yield from _stream_container(scanner, output)
    elif opening or is_enum:
        text, marker = yield from scanner.read_until(*_VALUE_ENDS)
        output.write_arguments(dump_json(_convert(indent + text, options)))
    else:
        output.write_arguments('"' + escape_json(indent))
        marker = yield from scanner.stream_until(
            lambda text: output.write_arguments(escape_json(text)), *_VALUE_ENDS
        )
        if marker:
            output.write_arguments('"')


def _stream_container(scanner: Scanner, output: DeltaBuilder) -> Parsing[None]:
    """Stream an array or an object, which the model writes as JSON."""
    output.write_arguments((yield from scanner.accept("[", "{")))
    end = yield from stream_json(scanner, output.write_arguments, _VALUE_ENDS, ends_in_strings=True)
    if end is None:
        rest, _ = yield from scanner.read_until(*_VALUE_ENDS)
        output.write_arguments(rest.strip())


def _convert(text: str, options: list[Schema]) -> Any:
    """Return the value that `text` spells, if the schema allows it. Otherwise the text is a string."""
    word = text.strip()
    try:
        value = PYTHON_CONSTANTS[word] if word in PYTHON_CONSTANTS else load_json(text)
    except ValueError:
        return text
    if isinstance(value, str) or not any(_allows(option, value) for option in options):
        return text
    return value


def _allows(option: Schema, value: Any) -> bool:
    if "enum" in option:
        return value in option["enum"]
    if type(value) in (int, float) and value % 1 == 0:
        return option["type"] in ("integer", "number")
    return option["type"] == _TYPE_NAMES[type(value)]
