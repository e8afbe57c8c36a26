"""Parses Gemma 4's tool calls: `call:f{a:1,b:<|"|>text<|"|>}`.

The arguments are JSON with bare keys, and with strings unescaped between quote tokens.
"""

import re

from leadout.text.delta import DeltaBuilder
from leadout.text.formats import GEMMA, GEMMA_QUOTE
from leadout.text.scanner import Parsing, Scanner
from leadout.text.tool_arguments import dump_json, escape_json

_HEADER = re.compile(r"\s*call:([^\s{]+)\s*")
_DELIMITERS = (GEMMA.close, GEMMA_QUOTE, "{", "[", "}", "]", ",")


def parse_gemma_call(scanner: Scanner, output: DeltaBuilder) -> Parsing[None]:
    """Parse the call that follows `<|tool_call>`, and stream its arguments as JSON."""
    text, delimiter = yield from scanner.read_until(GEMMA.close, "{")
    header = _HEADER.fullmatch(text)
    if delimiter != "{" or not header:
        output.write_content(GEMMA.open + text + delimiter)
        return
    output.start_call(header[1])
    output.write_arguments("{")
    depth = 1
    while depth:
        may_have_key = delimiter in ("{", ",")
        text, delimiter = yield from scanner.read_until(*_DELIMITERS)
        output.write_arguments(_bare_text_as_json(text, may_have_key))
        if delimiter in ("", GEMMA.close):
            return
        if delimiter == GEMMA_QUOTE:
            yield from _stream_string(scanner, output)
        elif delimiter == ",":
            output.write_arguments(", ")
        else:
            output.write_arguments(delimiter)
            depth += 1 if delimiter in ("{", "[") else -1
    rest, _ = yield from scanner.read_until(GEMMA.close)
    output.write_content(rest.strip())


def _bare_text_as_json(text: str, may_have_key: bool) -> str:
    """Convert what stands between two delimiters: a key, a number or a constant, or a key with one."""
    key, colon, value = text.rpartition(":")
    value = value.strip()
    if value == "None":
        value = "null"
    if not colon:
        return value
    if may_have_key:
        key = dump_json(key.strip())
    return f"{key}: {value}"


def _stream_string(scanner: Scanner, output: DeltaBuilder) -> Parsing[None]:
    output.write_arguments('"')
    closed = yield from scanner.stream_until(
        lambda text: output.write_arguments(escape_json(text)), GEMMA_QUOTE
    )
    if closed:
        output.write_arguments('"')
