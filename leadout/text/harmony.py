"""Parses a reply in gpt-oss's Harmony format.

The reply is a series of messages. Each has a header that names its channel and, for a call, its recipient.
"""

import re
from functools import partial

from leadout.text.delta import DeltaBuilder, TextField
from leadout.text.formats import HARMONY
from leadout.text.scanner import Parsing, Scanner
from leadout.text.tool_parsers.json_calls import WHITESPACE, stream_json

_MESSAGE_ENDS = ("<|end|>", "<|return|>", HARMONY.close)
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_PLAIN_HEADER = re.compile(r"(<\|start\|>\w*)?(<\|channel\|>\w*( ?<\|constrain\|> ?\w*| json)?)?")


def parse_harmony(
    scanner: Scanner, output: DeltaBuilder, starts_in: TextField | None, parse_calls: bool
) -> Parsing[None]:
    """Parse a whole reply. `starts_in` is the field of a message that the prompt has already opened."""
    if starts_in:
        yield from scanner.stream_until(partial(output.write, starts_in), *_MESSAGE_ENDS)
    while True:
        header, marker = yield from scanner.read_until("<|message|>")
        header = header.removeprefix("<|start|>assistant")
        recipient = _RECIPIENT.search(header)
        if not recipient:
            end = yield from _parse_text(scanner, output, header, marker)
        else:
            indent = yield from scanner.read_run(WHITESPACE)
            if parse_calls and (yield from scanner.accept("{")):
                end = yield from _parse_call(scanner, output, recipient[1])
            else:
                output.write_content(header + marker + indent)
                end = yield from scanner.stream_until(output.write_content, *_MESSAGE_ENDS)
        if not end:
            return


def _parse_text(scanner: Scanner, output: DeltaBuilder, header: str, marker: str) -> Parsing[str]:
    """Stream a message of reasoning or content. Return the marker that ends it, or "" if none does."""
    name: TextField = "reasoning" if "<|channel|>analysis" in header else "content"
    if marker and output.has_begun(name):
        output.write(name, "\n")
    if not _PLAIN_HEADER.fullmatch(header):
        output.write(name, header + marker)  # the model left the format, and its text must not be lost
    return (yield from scanner.stream_until(partial(output.write, name), *_MESSAGE_ENDS))


def _parse_call(scanner: Scanner, output: DeltaBuilder, name: str) -> Parsing[str]:
    """Stream a call whose arguments have just opened. Return the marker that ends it, or "" if none does."""
    output.start_call(name)
    output.write_arguments("{")
    end = yield from stream_json(scanner, output.write_arguments, _MESSAGE_ENDS, ends_in_strings=True)
    if end is None:
        rest, end = yield from scanner.read_until(*_MESSAGE_ENDS)
        output.write_content(rest.strip())
    return end
