"""Confidence intervals for the ratio of two arms' rates, which stay valid when a run stops on its results.

A run that looked at a plain 95% interval after every turn, and stopped once it liked it, would be wrong far
more often than 5% of the time. So the 5% is divided beforehand among a few early looks and the last one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy.special import stdtrit

ERROR_RATE = 0.05
MIN_PAIRS = 4  # for a verdict. With fewer, the spread itself is little more than a guess.

_EARLY_ERROR_RATE = 0.02  # of all early looks together
LAST_LOOK_ERROR_RATE = ERROR_RATE - _EARLY_ERROR_RATE
_MAX_PAIRS_NEEDED = 10_000


class Totals(NamedTuple):
    """What one arm did in one turn. Its rate is the amount over the seconds."""

    amount: float
    seconds: float


class Estimate(NamedTuple):
    """How many times one arm's rate is another's, from turns in which both served the same requests."""

    value: float
    pairs: int  # of turns
    standard_error: float | None  # of the value's logarithm; None for a single pair

    def interval(self, error_rate: float) -> tuple[float, float] | None:
        """Student's two-sided interval, which misses the true ratio with probability `error_rate`."""
        if self.standard_error is None:
            return None
        # The cap keeps the bounds finite where two pairs disagree wildly.
        margin = min(_critical_value(self.pairs, error_rate) * self.standard_error, 50.0)
        return self.value * math.exp(-margin), self.value * math.exp(margin)

    def side_of(self, line: float, error_rate: float) -> int:
        """Return 1 if the ratio is shown to be above `line`, -1 if below, and 0 if it could be either."""
        interval = self.interval(error_rate)
        if interval is None or self.pairs < MIN_PAIRS:
            return 0
        low, high = interval
        if low > line:
            return 1
        if high < line:
            return -1
        return 0

    def pairs_needed(self, line: float, error_rate: float) -> int | None:
        """About how many pairs in all would put the interval on one side of `line`, or None if too many."""
        if self.standard_error is None:
            return MIN_PAIRS
        deviation = self.standard_error * math.sqrt(self.pairs)
        distance = abs(math.log(self.value / line))
        for pairs in range(max(self.pairs + 1, MIN_PAIRS), _MAX_PAIRS_NEEDED):
            if _critical_value(pairs, error_rate) * deviation / math.sqrt(pairs) < distance:
                return pairs
        return None


def estimate_ratio(pairs: Sequence[tuple[Totals, Totals]]) -> Estimate | None:
    """Estimate the first arm's rate over the second's, each pooled over all turns. None if either has none.

    The standard error is the delta method's. What slows both turns of a pair alike, such as a long prompt or
    a busy minute, cancels in it.
    """
    columns = list(zip(*(first + second for first, second in pairs), strict=True))
    sums = [sum(column) for column in columns]
    if not pairs or not all(sums):
        return None
    first_amount, first_seconds, second_amount, second_seconds = sums
    value = (first_amount / first_seconds) / (second_amount / second_seconds)
    if len(pairs) == 1:
        return Estimate(value, 1, None)

    sum_of_squares = 0.0
    for first, second in pairs:
        first_influence = first.amount / first_amount - first.seconds / first_seconds
        second_influence = second.amount / second_amount - second.seconds / second_seconds
        sum_of_squares += (first_influence - second_influence) ** 2
    return Estimate(value, len(pairs), math.sqrt(sum_of_squares * len(pairs) / (len(pairs) - 1)))


class EarlyLooks:
    """The looks at one ratio while it is being measured: one each time that its pairs have doubled."""

    def __init__(self) -> None:
        self._num_looks = 0
        self._next_at = MIN_PAIRS

    def error_rate_if_settled(self, estimate: Estimate, line: float) -> float | None:
        """Take a look if one is due. If it puts the ratio on one side of `line`, return its error rate."""
        if estimate.pairs < self._next_at:
            return None
        self._num_looks += 1
        self._next_at = 2 * estimate.pairs
        # 1/2 + 1/6 + 1/12 + ... is 1.
        error_rate = _EARLY_ERROR_RATE / (self._num_looks * (self._num_looks + 1))
        return error_rate if estimate.side_of(line, error_rate) else None


def _critical_value(pairs: int, error_rate: float) -> float:
    return float(stdtrit(pairs - 1, 1 - error_rate / 2))
