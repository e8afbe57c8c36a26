"""When a request that keeps losing its target is taken to be the cause."""

from dataclasses import dataclass

_MOST_STRIKES, _MOST_LOSSES = 3, 5


@dataclass
class Losses:
    total: int = 0
    _strikes: int = 0  # losses in a row at the same point of the reply
    _reached: int = 0

    def note(self, tokens: int) -> None:
        """A target was lost, with the reply this long."""
        self.total += 1
        self._strikes = self._strikes + 1 if tokens == self._reached else 1
        self._reached = tokens

    @property
    def suspect(self) -> bool:
        """Suspects start one at a time, or a culprit would take the others with it at each try."""
        return self.total >= _MOST_STRIKES - 1

    @property
    def guilty(self) -> bool:
        return self._strikes >= _MOST_STRIKES or self.total >= _MOST_LOSSES
