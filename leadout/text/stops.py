"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopChecker:
    """Cuts a stream of text at the first stop string, and holds back text that may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._max_length = max(map(len, stops), default=0)
        self.held = ""
        self.matched: str | None = None  # the stop string that ended the text

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def add(self, piece: str) -> str:
        """Take the next piece, and return the text that is now known to come before any stop string."""
        text = self.held + piece
        matches = []
        for stop in self._stops:
            # No stop string ends within the held text, so a match must end within the new piece.
            if stop[-1:] not in piece:
                continue
            start = text.find(stop, max(len(self.held) - len(stop), 0))
            if start >= 0:
                matches.append((start + len(stop), start))
        if matches:
            # The first to be completed wins, so that the result does not depend on how the text was cut.
            end, start = min(matches)
            self.matched = text[start:end]
            self.held = ""
            return text[:start]
        safe_length = self._safe_length(text)
        self.held = text[safe_length:]
        return text[:safe_length]

    def _safe_length(self, text: str) -> int:
        """Return the length of `text` without its longest ending that begins a stop string."""
        for start in range(max(len(text) - self._max_length, 0), len(text)):
            ending = text[start:]
            index = bisect_left(self._stops, ending)
            if index < len(self._stops) and self._stops[index].startswith(ending):
                return start
        return len(text)
