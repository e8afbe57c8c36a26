"""Reads text that arrives in pieces, for parsers that are written as generators.

Each reading method is a generator that yields whenever it needs more text. A parser calls them with
`yield from`, and so reads the reply from top to bottom as if it were all there. Its result cannot depend on
where the text was cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

_Result = TypeVar("_Result")
Parsing = Generator[None, None, _Result]  # yields to wait for more text
Sink = Callable[[str], None]


class Scanner:
    """A position in a growing text. It keeps only the text that has not been read."""

    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._ended = False

    @property
    def buffered(self) -> int:
        """How many characters are kept in memory."""
        return len(self._text)

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def end(self) -> None:
        """Declare that no more text will come, so that no method waits again."""
        self._ended = True

    def stream_until(self, sink: Sink, *markers: str) -> Parsing[str]:
        """Pass text to `sink` as it arrives, up to the first marker. Consume that marker and return it.

        It returns "" if the text ends first. What may be the start of a marker is held back.
        """
        while True:
            match = _marker_pattern(markers, not self._ended).search(self._text, self._position)
            assert match
            sink(self._text[self._position : match.start()])
            if match[0] in markers or self._ended:
                self._position = match.end()
                return match[0]
            self._position = match.start()
            yield

    def read_until(self, *markers: str) -> Parsing[tuple[str, str]]:
        """Return the text before the first marker, and that marker, which is "" if the text ends first."""
        pieces: list[str] = []
        marker = yield from self.stream_until(pieces.append, *markers)
        return "".join(pieces), marker

    def read_run(self, characters: str) -> Parsing[str]:
        """Consume the longest run of the given characters, and return it."""
        pieces = []
        while True:
            match = _run_pattern(characters).match(self._text, self._position)
            assert match
            pieces.append(match[0])
            self._position = match.end()
            if self._position < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def peek(self, *markers: str) -> Parsing[str]:
        """Return the marker that comes next, without consuming it, or "" if none does."""
        longest = max(map(len, markers), default=0)
        while True:
            ahead = self._text[self._position : self._position + longest]
            for marker in markers:
                if ahead.startswith(marker):
                    return marker
            if self._ended or not any(marker.startswith(ahead) for marker in markers):
                return ""
            yield

    def accept(self, *markers: str) -> Parsing[str]:
        """Consume the marker that comes next and return it, or return "" if none does."""
        marker = yield from self.peek(*markers)
        self._position += len(marker)
        return marker


@cache
def _marker_pattern(markers: tuple[str, ...], allow_partial: bool) -> re.Pattern[str]:
    """Match a marker or the end of the text, and if `allow_partial`, a marker that the end cuts short."""
    alternatives = [re.escape(marker) for marker in markers]
    alternatives.append(r"\Z")
    if allow_partial:
        for marker in markers:
            alternatives += [re.escape(marker[:length]) + r"\Z" for length in range(1, len(marker))]
    return re.compile("|".join(alternatives))


@cache
def _run_pattern(characters: str) -> re.Pattern[str]:
    return re.compile(f"[{re.escape(characters)}]*")
