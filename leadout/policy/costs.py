"""How long a model's pass takes: timed at start-up, and kept current by the passes that follow."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

_FIRST_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16)
_LARGEST_SIZE = 2048
# When twice the tokens take this much longer, arithmetic is the limit, and larger passes need no timing.
_PROPORTIONAL = 1.7
# That holds only if each token adds this share of what it did at half the size. Otherwise the time goes on
# reading experts that no other token has touched, and the curve will flatten as those run out.
_STRAIGHT = 0.85
# A surprise is far more often the machine's load, which slows every size, than the curve's shape.
_LEVEL_LEARNING_RATE = 0.2
_SHAPE_LEARNING_RATE = 0.05


@dataclass
class CostCurve:
    """Predicts the seconds of one model's pass from its number of tokens.

    It is linear between the timed `sizes`, and proportional beyond them. Wherever a method takes `attended`,
    that is the number of query-key pairs in the pass.
    """

    sizes: list[int]
    times: list[float]
    per_attended: float = 0.0  # more seconds for each pair of a token and an earlier one that it attends to
    level: float = 1.0  # multiplies everything, and follows the machine's load
    block_rows: int = 0  # for a drafter that drafts a whole block in one pass, the tokens that a block takes
    prefill_fraction: float = 1.0  # of such a drafter's work for a token, the part that prefill needs

    @classmethod
    def free(cls) -> "CostCurve":
        """The curve of a drafter that takes no time."""
        return cls([1], [0.0])

    @classmethod
    def measure(cls, time_pass: Callable[[int, int], float], context: int) -> "CostCurve":
        """Time a model. `time_pass(tokens, cached)` runs one pass, and returns its seconds.

        Attention is timed at a length of `context`. Noise only ever adds time, so the least time counts.
        """
        times = _time_growing_passes(time_pass)
        for size in times:
            times[size] = min(times[size], time_pass(size, 0))
        # No pass is slower than a larger one.
        rising = list(accumulate(reversed(times.values()), min))[::-1]

        size = _FIRST_SIZES[-1]
        cached = context - size
        if cached <= 0:
            return cls(list(times), rising)
        attention_s = min(time_pass(size, cached) for _ in range(2)) - times[size]
        return cls(list(times), rising, per_attended=max(attention_s, 0.0) / (size * cached))

    def seconds(self, tokens: int, attended: int = 0) -> float:
        """The time of one pass."""
        if tokens >= self.sizes[-1]:
            without_attention = self.times[-1] * tokens / self.sizes[-1]
        else:
            without_attention = sum(self.times[index] * weight for index, weight in self._neighbours(tokens))
        return self.level * (without_attention + self.per_attended * attended)

    def seconds_of(self, tokens: np.ndarray, attended: np.ndarray | int = 0) -> np.ndarray:
        """Predict the seconds of many passes at once, as `seconds` does. The arrays broadcast together."""
        within = np.interp(tokens, self.sizes, self.times, left=0.0)
        beyond = np.maximum(tokens * (1 / self.sizes[-1]), 1.0)
        return self.level * (within * beyond + self.per_attended * attended)

    def prefill_seconds(self, tokens: int, attended: int = 0) -> float:
        """A drafter's time to catch up on so many tokens."""
        if self.block_rows:
            return self.seconds(tokens) * self.prefill_fraction
        return self.seconds(tokens, attended)

    def draft_seconds(self, position: int, requests: int, attended: int = 0) -> float:
        """A drafter's time for the draft token at this position of each request's block."""
        if not self.block_rows:
            return self.seconds(requests, attended)
        if position > 0:
            return 0.0
        return self.seconds(requests * self.block_rows, attended * self.block_rows)

    def draft_seconds_of(
        self, positions: np.ndarray, requests: np.ndarray, attended: np.ndarray | int = 0
    ) -> np.ndarray:
        """Predict many draft passes at once, as `draft_seconds` does. The arrays broadcast together."""
        if not self.block_rows:
            return self.seconds_of(requests, attended) * (positions >= 0)
        return self.seconds_of(requests * self.block_rows, attended * self.block_rows) * (positions == 0)

    def observe(self, tokens: int, attended: int, seconds: float) -> None:
        """Correct the curve by the time that a pass really took."""
        # One stall moves the curve only so far. Good news may move it further, as noise never brings any.
        surprise = min(max(seconds / self.seconds(tokens, attended), 0.25), 2.0)
        self.level *= surprise**_LEVEL_LEARNING_RATE
        for index, weight in self._neighbours(min(tokens, self.sizes[-1])):
            self.times[index] *= surprise ** (_SHAPE_LEARNING_RATE * weight)

    def points(self) -> list[tuple[int, float]]:
        """The timed sizes, each with its present time."""
        return [(size, self.level * time) for size, time in zip(self.sizes, self.times, strict=True) if time]

    def _neighbours(self, tokens: int) -> list[tuple[int, float]]:
        """The indices of the timed sizes to interpolate between, each with its weight."""
        above = bisect_left(self.sizes, tokens)
        if self.sizes[above] == tokens:
            return [(above, 1.0)]
        if above == 0:
            return []
        along = (tokens - self.sizes[above - 1]) / (self.sizes[above] - self.sizes[above - 1])
        return [(above - 1, 1 - along), (above, along)]


@dataclass
class Delay:
    """A running estimate of what a call to the drafter takes beyond its passes: transport and queueing."""

    seconds: float = 0.0

    def observe(self, passes_s: float, elapsed_s: float) -> None:
        """Correct the estimate by a call whose passes should have taken `passes_s`."""
        surprise = min(elapsed_s - passes_s - self.seconds, self.seconds + passes_s)
        learning_rate = 0.2 if surprise > 0 else 0.5
        self.seconds = max(self.seconds + learning_rate * surprise, 0.0)


def _time_growing_passes(time_pass: Callable[[int, int], float]) -> dict[int, float]:
    """Seconds by size, doubling the size until the time grows in proportion."""
    times = {size: time_pass(size, 0) for size in _FIRST_SIZES}
    size = _FIRST_SIZES[-1]
    while size < _LARGEST_SIZE:
        doubled = time_pass(2 * size, 0)
        if doubled > _PROPORTIONAL * times[size]:  # the pass may have been compiling, or disturbed
            doubled = min(doubled, time_pass(2 * size, 0))
        times[2 * size] = doubled
        added = doubled - times[size]
        added_before = 2 * (times[size] - times[size // 2])
        if doubled > _PROPORTIONAL * times[size] and added >= _STRAIGHT * added_before:
            break
        size *= 2
    return times
