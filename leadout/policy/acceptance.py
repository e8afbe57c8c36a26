"""Estimates the probability that a draft token is accepted: by position, by confidence and by request."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

NUM_CONFIDENCE_BINS = 10

_HALF_LIFE_S = 30.0
_MAX_EVIDENCE = 200.0  # draft tokens. Older ones are forgotten, so that the estimates can follow the text.
_MIN_EVIDENCE = 2.0  # that time alone never takes away
_PRIOR_EVIDENCE = 4.0
_INITIAL_PROBABILITY = 0.7
_INITIAL_EVIDENCE = 2.0
_BIAS_LEARNING_RATE = 0.025
_BIAS_DECAY = 0.99  # each step, so that a request that lost its drafter in a hard passage gets it back
_MIN_PROBABILITY = 0.001
_MAX_PROBABILITY = 0.99


def confidence_bin(confidence: float) -> int:
    """The bin of a drafter's confidence, from 0 to 1. A broken drafter's NaN goes in the lowest."""
    if confidence > 0:
        return min(int(confidence * NUM_CONFIDENCE_BINS), NUM_CONFIDENCE_BINS - 1)
    return 0


def copy_confidence(match_length: int) -> float:
    """The confidence in a token that is copied from the context, after a match of so many tokens."""
    return match_length / (match_length + 2)


@dataclass(slots=True)
class RequestBias:
    """How far one request's acceptance runs above or below the average of all requests."""

    by_position: float = 0.0
    by_confidence: float = 0.0


class Outcome(NamedTuple):
    """What became of one request's draft tokens in one step."""

    bias: RequestBias
    confidences: Sequence[float]
    hits: Sequence[bool]  # up to the first miss, or as far as the true tokens are known


@dataclass(slots=True)
class _Rate:
    """A running mean of hits, whose weight of evidence decays with time.

    The mean itself does not decay. But the older the evidence, the further new trials move it.
    """

    mean: float = 0.0
    evidence: float = 0.0
    updated_at: float = 0.0

    def add(self, hits: int, trials: int, now: float) -> None:
        self.evidence = min(self._evidence_at(now), _MAX_EVIDENCE) + trials
        self.updated_at = now
        self.mean += (hits - trials * self.mean) / self.evidence

    def blended_with(self, prior: float, now: float) -> float:
        """The mean, pulled towards `prior` the less evidence there is."""
        evidence = self._evidence_at(now)
        return (self.mean * evidence + prior * _PRIOR_EVIDENCE) / (evidence + _PRIOR_EVIDENCE)

    def _evidence_at(self, now: float) -> float:
        aged = self.evidence * 0.5 ** ((now - self.updated_at) / _HALF_LIFE_S)
        return max(aged, min(self.evidence, _MIN_EVIDENCE))


class Acceptance:
    """The acceptance statistics of one source of draft tokens.

    Every probability is conditional on the draft tokens before it having been accepted.
    """

    def __init__(self, largest_block: int, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._positions = [_Rate() for _ in range(largest_block)]
        self._positions[0] = _Rate(_INITIAL_PROBABILITY, _INITIAL_EVIDENCE, clock())
        self._bins = [_Rate() for _ in range(NUM_CONFIDENCE_BINS)]
        self._num_graded = 0

    @property
    def trust(self) -> float:
        """How far to rely on the estimates: a third before any token has been graded, rising to 1."""
        return (self._num_graded + _INITIAL_EVIDENCE) / (self._num_graded + 3 * _INITIAL_EVIDENCE)

    def by_position(self) -> list[float]:
        """Return the acceptance at each position. With little evidence, it tends to the previous one's."""
        now = self._clock()
        probabilities = [self._positions[0].mean]
        for rate in self._positions[1:]:
            probabilities.append(rate.blended_with(probabilities[-1], now))
        return probabilities

    def by_confidence(self) -> list[float]:
        """Return the acceptance in each confidence bin. With little evidence, it tends to that confidence."""
        now = self._clock()
        return [
            rate.blended_with((index + 0.5) / NUM_CONFIDENCE_BINS, now)
            for index, rate in enumerate(self._bins)
        ]

    def learn(self, outcomes: Iterable[Outcome]) -> None:
        """Update the estimates, and each request's bias, from one step."""
        graded = []
        for outcome in outcomes:
            outcome.bias.by_position *= _BIAS_DECAY
            outcome.bias.by_confidence *= _BIAS_DECAY
            if outcome.hits:
                graded.append(outcome)
        if not graded:
            return

        by_position = self.by_position()
        by_confidence = self.by_confidence()
        hits_by_position: list[list[bool]] = [[] for _ in self._positions]
        hits_by_bin: list[list[bool]] = [[] for _ in self._bins]
        for bias, confidences, hits in graded:
            position_error = 0.0
            confidence_error = 0.0
            for position, hit in enumerate(hits):
                level = confidence_bin(confidences[position])
                position_error += hit - _clip(by_position[position] + bias.by_position)
                confidence_error += hit - _clip(by_confidence[level] + bias.by_confidence)
                hits_by_position[position].append(hit)
                hits_by_bin[level].append(hit)
            bias.by_position += _BIAS_LEARNING_RATE * position_error
            bias.by_confidence += _BIAS_LEARNING_RATE * confidence_error
            self._num_graded += len(hits)

        now = self._clock()
        for rate, hits in zip(self._positions + self._bins, hits_by_position + hits_by_bin, strict=True):
            if hits:
                rate.add(sum(hits), len(hits), now)


def with_biases(probabilities: Sequence[float] | np.ndarray, biases: np.ndarray) -> np.ndarray:
    """Each request's own probabilities, [requests, n], from the average ones and `biases`, [requests]."""
    biased = np.asarray(probabilities) + biases[:, None]
    return np.minimum(np.maximum(biased, _MIN_PROBABILITY), _MAX_PROBABILITY)


def _clip(probability: float) -> float:
    return min(max(probability, _MIN_PROBABILITY), _MAX_PROBABILITY)
