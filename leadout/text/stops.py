"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopChecker:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._longest = max(map(len, stops), default=0)
        self.held = ""  # text that may turn out to begin a stop string
        self.stopped = False

    def add(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self.held + piece
        # No stop string ends within what was held, so each search starts as late as it can.
        possible = [stop for stop in self._stops if stop[-1:] in piece]
        places = ((text.find(stop, max(len(self.held) - len(stop), 0)), stop) for stop in possible)
        if found := [(at + len(stop), at) for at, stop in places if at >= 0]:
            # The first to be completed wins, so the result does not depend on how the text was cut.
            self.stopped, self.held = True, ""
            return text[: min(found)[1]]
        starts = range(max(len(text) - self._longest, 0), len(text))
        safe = next((start for start in starts if self._begins_a_stop(text[start:])), len(text))
        self.held = text[safe:]
        return text[:safe]

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
