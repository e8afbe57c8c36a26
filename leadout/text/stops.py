"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""  # text that may turn out to begin a stop string
        self.stopped = False

    def add(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self.held + piece
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            # The first to be completed wins, so the result does not depend on how the text was cut.
            self.stopped, self.held = True, ""
            return text[: min(found)[1]]
        openings = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        safe = next(openings, len(text))
        self.held = text[safe:]
        return text[:safe]
