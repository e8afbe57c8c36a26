"""Fits the terms of a cost curve to one pass at a time: a Kalman filter without covariances."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

Term = int | str  # the index of a timed size, or the name of another field of `CostCurve`


class _Prior(NamedTuple):
    """How wrong a term may be. Both are standard deviations of its relative error."""

    at_start: float  # which is also the most that it grows back to
    drift: float  # in one pass


# A surprise is far more often the machine's load, which slows every pass, than the curve's shape.
_PRIORS: dict[Term, _Prior] = {
    "level": _Prior(1.0, 0.02),
    "per_kv_token": _Prior(0.5, 0.01),
    "per_attended": _Prior(0.5, 0.01),
}
_SIZE_PRIOR = _Prior(0.2, 0.003)
_PLAUSIBLE_DEVIATIONS = 2.0
_INITIAL_NOISE = 0.05
_MIN_NOISE = 0.02
_NOISE_LEARNING_RATE = 0.05
_NOISE_THAT_LASTS = 0.1  # of its variance. Without it, a sudden change of load would be taken for noise.
# One stall moves the curve only so far. Good news may move it further, as noise never brings any.
_MAX_SURPRISE = math.log(2)
_MIN_SURPRISE = math.log(1 / 4)


@dataclass
class Uncertainty:
    """Knows how well each term of a cost curve is known, and so which to correct when a pass surprises it.

    A term that passes have just borne out hardly moves. One that no pass has tested takes most of the blame.
    """

    num_passes: int = 0
    noise_variance: float = _INITIAL_NOISE**2  # of the logarithm of one pass's time
    fitted: dict[Term, tuple[float, int]] = field(default_factory=dict)  # each one's variance, and as of when

    def corrections(self, shares: Mapping[Term, float], surprise: float) -> dict[Term, float]:
        """Take in a pass, and return the relative correction to each term.

        `shares` are the terms' parts of the predicted time. `surprise` is log(measured / predicted).
        """
        self.num_passes += 1
        surprise = min(max(surprise, _MIN_SURPRISE), _MAX_SURPRISE)
        variances = {term: self._variance(term) for term in shares}
        variances["level"] += _NOISE_THAT_LASTS * self.noise_variance
        explained = 0.0
        for term, share in shares.items():
            explained += variances[term] * share * share
        unexplained = max(surprise * surprise - explained, _MIN_NOISE**2)
        self.noise_variance += _NOISE_LEARNING_RATE * (unexplained - self.noise_variance)

        total = explained + self.noise_variance
        corrections = {}
        for term, share in shares.items():
            gain = variances[term] * share / total
            corrections[term] = gain * surprise
            self.fitted[term] = (variances[term] * (1 - gain * share), self.num_passes)
        return corrections

    def least_plausible(self, term: Term) -> float:
        """The smallest fraction of its estimate that a term could well be."""
        return math.exp(-_PLAUSIBLE_DEVIATIONS * math.sqrt(self._variance(term)))

    def _variance(self, term: Term) -> float:
        prior = _PRIORS.get(term, _SIZE_PRIOR)
        if term not in self.fitted:
            return prior.at_start**2
        variance, fitted_at = self.fitted[term]
        return min(variance + (self.num_passes - fitted_at) * prior.drift**2, prior.at_start**2)
