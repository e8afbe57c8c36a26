"""How likely a guess is to be accepted: by its position, by its drafter's confidence, and by request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

CONFIDENCE_BINS = 10

_HALF_LIFE_S = 30.0
_MOST_EVIDENCE = 200.0  # guesses
_PRIOR_EVIDENCE = 4.0
_FIRST_HOPE, _FIRST_HOPE_EVIDENCE = 0.7, 2.0
_LEAN_GAIN, _LEAN_FADE = 0.06, 0.98


def confidence_bin(confidence: float) -> int:
    return min(int(confidence * CONFIDENCE_BINS), CONFIDENCE_BINS - 1) if confidence > 0 else 0


@dataclass
class _Rate:
    """A running mean whose evidence ages. It stays put meanwhile, but news then moves it further."""

    mean: float = 0.0
    evidence: float = 0.0
    updated: float = 0.0

    def add(self, hit: bool, now: float) -> None:
        self.evidence, self.updated = min(self._evidence_at(now), _MOST_EVIDENCE) + 1, now
        self.mean += (hit - self.mean) / self.evidence

    def leaning_on(self, prior: float, now: float) -> float:
        evidence = self._evidence_at(now)
        return (self.mean * evidence + prior * _PRIOR_EVIDENCE) / (evidence + _PRIOR_EVIDENCE)

    def _evidence_at(self, now: float) -> float:
        return max(self.evidence * 0.5 ** ((now - self.updated) / _HALF_LIFE_S), min(self.evidence, 2.0))


@dataclass
class RequestBias:
    """How far one request's guesses run above or below the average of all requests."""

    by_position: float = 0.0
    by_confidence: float = 0.0


class Acceptance:
    """One source of guesses. All odds are conditional on the guesses before having been accepted."""

    def __init__(self, largest_block: int, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._first = _Rate(_FIRST_HOPE, _FIRST_HOPE_EVIDENCE, clock())
        self._later = [_Rate() for _ in range(largest_block - 1)]
        self._bins = [_Rate() for _ in range(CONFIDENCE_BINS)]
        self._graded = 0

    @property
    def trust(self) -> float:
        """From a third, while the odds are only a hope, up to 1."""
        return (self._graded + _FIRST_HOPE_EVIDENCE) / (self._graded + 3 * _FIRST_HOPE_EVIDENCE)

    def by_position(self, lean: RequestBias) -> list[float]:
        """A position that has not been tried lately is taken to be like the one before it."""
        odds, now = [self._first.mean], self._clock()
        for rate in self._later:
            odds.append(rate.leaning_on(odds[-1], now))
        return [_probability(each + lean.by_position) for each in odds]

    def by_confidence(self, lean: RequestBias) -> list[float]:
        """For each `confidence_bin`. Until it has been tried, a drafter is taken at its word."""
        now = self._clock()
        odds = (rate.leaning_on((i + 0.5) / CONFIDENCE_BINS, now) for i, rate in enumerate(self._bins))
        return [_probability(each + lean.by_confidence) for each in odds]

    def learn(self, lean: RequestBias, confidences: Sequence[float], hits: Sequence[bool]) -> None:
        """Called each step. `hits` runs up to the first miss, or as far as the true tokens are known."""
        # A lean fades, so that a request that lost its drafter in a hard passage gets it back.
        lean.by_position *= _LEAN_FADE
        lean.by_confidence *= _LEAN_FADE
        if not hits:
            return
        now, by_position, by_confidence = self._clock(), self.by_position(lean), self.by_confidence(lean)
        self._graded += len(hits)
        for position, hit in enumerate(hits):
            level = confidence_bin(confidences[position])
            lean.by_position += _LEAN_GAIN * (hit - by_position[position])
            lean.by_confidence += _LEAN_GAIN * (hit - by_confidence[level])
            (self._later[position - 1] if position else self._first).add(hit, now)
            self._bins[level].add(hit, now)


def _probability(odds: float) -> float:
    return min(max(odds, 0.001), 0.99)
