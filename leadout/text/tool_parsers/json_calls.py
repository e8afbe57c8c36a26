"""Parses tool calls that are written as JSON: `{"name": "f", "arguments": {...}}`, in Hermes and Llama."""

import re
from collections.abc import Container
from typing import Any

from leadout.text.delta import DeltaBuilder
from leadout.text.scanner import Parsing, Scanner, Sink
from leadout.text.tool_arguments import dump_json, escape_json, load_json

WHITESPACE = " \t\r\n"

_SEPARATORS = WHITESPACE + ";,"
_HEADER = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')
_ESCAPES = ('\\"', "\\\\")
_CONTROL_CHARACTERS = {code: escape_json(chr(code)) for code in range(32)}


def stream_json(
    scanner: Scanner,
    sink: Sink,
    ends: tuple[str, ...],
    *,
    depth: int = 1,
    ends_in_strings: bool = False,
    repair: bool = True,
) -> Parsing[str | None]:
    """Pass JSON to `sink` as it arrives, until the `depth` brackets that are open have closed.

    It returns None if they do. Otherwise it returns the one of `ends` that came first, or "" if the text
    ended. Inside a string, `ends` are only text unless `ends_in_strings` is set. With `repair`, the raw line
    breaks that models leave in strings are escaped.
    """
    string_ends = ends if ends_in_strings else ()

    def write_string(text: str) -> None:
        if repair:
            text = text.translate(_CONTROL_CHARACTERS)
        sink(text)

    while depth:
        marker = yield from scanner.stream_until(sink, *ends, '"', "{", "[", "}", "]")
        if marker == '"':
            sink(marker)
            marker = yield from _stream_string(scanner, write_string, string_ends)
        if not marker or marker in ends:
            return marker
        sink(marker)
        if marker in ("{", "["):
            depth += 1
        elif marker in ("}", "]"):
            depth -= 1
    return None


def _stream_string(scanner: Scanner, sink: Sink, ends: tuple[str, ...]) -> Parsing[str]:
    """Pass on the rest of a JSON string. Return its closing quote, or else the marker that cut it short."""
    while True:
        marker = yield from scanner.stream_until(sink, '"', *_ESCAPES, *ends)
        if marker not in _ESCAPES:
            return marker
        sink(marker)


class JsonCallParser:
    """Parses the calls that follow one opening marker, up to the closing marker if the format has one.

    `allowed_names` is for a format with no markers, where only its name tells a call from an answer in JSON.
    """

    def __init__(
        self, scanner: Scanner, output: DeltaBuilder, close: str, allowed_names: Container[str] | None = None
    ) -> None:
        self._scanner = scanner
        self._output = output
        self._ends = (close,) if close else ()
        self._allowed_names = allowed_names

    def parse(self, opening: str) -> Parsing[None]:
        """Parse the calls. `opening` is the marker before them, which is content if they are malformed."""
        raw = [opening]  # the text since the last call
        found_call = False
        while True:
            raw.append((yield from self._scanner.read_run(_SEPARATORS)))
            bracket = yield from self._scanner.accept("{", "[")
            if not bracket:
                break
            start = len(raw)
            raw.append(bracket)
            header, marker = yield from self._read_header(bracket, raw)
            if header:
                end = yield from self._stream_call(header[1])
            else:
                end = yield from self._read_rest(marker, raw)
                if end is not None or not self._emit_whole_calls("".join(raw[start:])):
                    yield from self._write_as_content(raw, end)
                    return
            if end is not None:
                return
            raw = []
            found_call = True
        if not found_call:
            yield from self._write_as_content(raw, None)
            return
        rest, _ = yield from self._scanner.read_until(*self._ends)
        self._output.write_content(rest)

    def _read_header(self, bracket: str, raw: list[str]) -> Parsing[tuple[re.Match[str] | None, str]]:
        """Read into `raw` up to the next bracket or end marker, which is returned but not added.

        The match is that of a call's usual beginning, if this is one: its name, and then its arguments.
        """
        start = len(raw)
        while True:
            marker = yield from self._scanner.stream_until(raw.append, *self._ends, '"', "{", "[", "}", "]")
            if marker != '"':
                break
            raw.append(marker)
            raw.append((yield from _stream_string(self._scanner, raw.append, ())))
        header = _HEADER.fullmatch(bracket + "".join(raw[start:]))
        if marker == "{" and header and self._is_allowed(header[1]):
            return header, marker
        return None, marker

    def _stream_call(self, name: str) -> Parsing[str | None]:
        """Stream a call whose arguments have just opened. The result is as for `stream_json`."""
        self._output.start_call(name)
        self._output.write_arguments("{")
        end = yield from stream_json(self._scanner, self._output.write_arguments, self._ends)
        if end is not None:
            return end
        # The object around the arguments has yet to close, and has nothing more that we need.
        return (yield from stream_json(self._scanner, lambda _: None, self._ends))

    def _read_rest(self, marker: str, raw: list[str]) -> Parsing[str | None]:
        """Read into `raw` the rest of a value that cannot be streamed, from where its header stopped."""
        if not marker or marker in self._ends:
            return marker
        raw.append(marker)
        if marker in ("}", "]"):
            return None
        return (yield from stream_json(self._scanner, raw.append, self._ends, depth=2, repair=False))

    def _emit_whole_calls(self, text: str) -> bool:
        """Emit the call, or the list of calls, that `text` holds. Return False if it is neither."""
        try:
            value = load_json(text)
            listed = value if isinstance(value, list) else [value]
            calls = [_name_and_arguments(call) for call in listed]
        except ValueError:
            return False
        if not calls or not all(self._is_allowed(name) for name, _ in calls):
            return False
        for name, arguments in calls:
            self._output.start_call(name)
            self._output.write_arguments(dump_json(arguments))
        return True

    def _write_as_content(self, raw: list[str], end: str | None) -> Parsing[None]:
        """Write text that is not a call as content, through the closing marker unless `end` has been met."""
        self._output.write_content("".join(raw))
        if end is None:
            end = yield from self._scanner.stream_until(self._output.write_content, *self._ends)
        self._output.write_content(end)

    def _is_allowed(self, name: str) -> bool:
        return self._allowed_names is None or name in self._allowed_names


def _name_and_arguments(call: Any) -> tuple[str, dict[str, Any]]:
    """Take a call apart. Raise ValueError if the value is not one."""
    match call:
        case {"name": str(name), "arguments": arguments} | {"name": str(name), "parameters": arguments}:
            if isinstance(arguments, str):
                arguments = load_json(arguments)
            if name and isinstance(arguments, dict):
                return name, arguments
        case {"name": str(name)} if name and len(call) == 1:
            return name, {}
    raise ValueError("The value is not a tool call.")
