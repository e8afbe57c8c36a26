"""How long a model's pass takes: timed at start-up, and kept current by the passes that follow."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

_FIRST_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16)
_LARGEST_SIZE = 2048
_PROPORTIONAL = 1.7  # when twice the tokens take this much longer, arithmetic is the limit
# Unless each token adds less than this share of what it did at half the size. Then the time goes on reading
# experts that no other token has touched, and the curve will flatten as those run out.
_STRAIGHT = 0.85
# A surprise is far more often the machine's load, which slows every size, than the curve's shape.
_LEVEL_GAIN, _SHAPE_GAIN = 0.2, 0.05


@dataclass
class CostCurve:
    """Seconds by the tokens in a pass: straight between the timed sizes, and proportional beyond them."""

    sizes: list[int]
    times: list[float]
    per_attended: float = 0.0  # more seconds for each (token, earlier token) pair
    level: float = 1.0
    block_rows: int = 0  # for a drafter that guesses a whole block at once, the tokens that this takes
    reading_share: float = 1.0  # of such a drafter's work, that which a token of the context needs

    @classmethod
    def free(cls) -> "CostCurve":
        return cls([1], [0.0])

    @classmethod
    def measure(cls, time_pass: Callable[[int, int], float], context: int) -> "CostCurve":
        """`time_pass(tokens, cached)` runs one pass. Noise only ever adds time, so the least counts."""
        times = {size: time_pass(size, 0) for size in _FIRST_SIZES}
        while (size := max(times)) < _LARGEST_SIZE:
            times[2 * size] = time_pass(2 * size, 0)
            if times[2 * size] > _PROPORTIONAL * times[size]:  # unless it was compiling, or disturbed
                times[2 * size] = min(times[2 * size], time_pass(2 * size, 0))
            added, added_before = times[2 * size] - times[size], 2 * (times[size] - times[size // 2])
            if times[2 * size] > _PROPORTIONAL * times[size] and added >= _STRAIGHT * added_before:
                break
        times = {size: min(first, time_pass(size, 0)) for size, first in times.items()}
        rising = [*accumulate(reversed(times.values()), min)][::-1]
        size = _FIRST_SIZES[-1]
        if (cached := context - size) <= 0:
            return cls([*times], rising)
        attention = min(time_pass(size, cached) for _ in range(2)) - times[size]
        return cls([*times], rising, max(attention, 0.0) / (size * cached))

    def seconds(self, tokens: int, attended: int = 0) -> float:
        if tokens >= self.sizes[-1]:
            alone = self.times[-1] * tokens / self.sizes[-1]
        else:
            alone = sum(self.times[index] * weight for index, weight in self._neighbours(tokens))
        return self.level * (alone + self.per_attended * attended)

    def reading(self, tokens: int, attended: int = 0) -> float:
        """A drafter's seconds to catch up on so many tokens."""
        return self.seconds(tokens, 0 if self.block_rows else attended) * self.reading_share

    def guessing(self, position: int, requests: int, attended: int = 0) -> float:
        """A drafter's seconds for the guess at this position of each request's block."""
        if not self.block_rows:
            return self.seconds(requests, attended)
        return 0.0 if position else self.seconds(requests * self.block_rows, attended * self.block_rows)

    def observe(self, tokens: int, attended: int, seconds: float) -> None:
        """One stall moves the curve only so far. Good news may move it further, as noise never brings any."""
        surprise = min(max(seconds / self.seconds(tokens, attended), 0.25), 2.0)
        self.level *= surprise**_LEVEL_GAIN
        for index, weight in self._neighbours(min(tokens, self.sizes[-1])):
            self.times[index] *= surprise ** (_SHAPE_GAIN * weight)

    def points(self) -> list[tuple[int, float]]:
        return [(size, self.level * time) for size, time in zip(self.sizes, self.times, strict=True) if time]

    def _neighbours(self, tokens: int) -> list[tuple[int, float]]:
        above = bisect_left(self.sizes, tokens)
        if self.sizes[above] == tokens:
            return [(above, 1.0)]
        if above == 0:
            return []
        along = (tokens - self.sizes[above - 1]) / (self.sizes[above] - self.sizes[above - 1])
        return [(above - 1, 1 - along), (above, along)]


@dataclass
class Delay:
    """What a call to the drafter takes beyond its own passes: the hop, and waiting behind other targets."""

    seconds: float = 0.0

    def observe(self, passes: float, elapsed: float) -> None:
        surprise = min(elapsed - passes - self.seconds, self.seconds + passes)
        self.seconds = max(self.seconds + surprise * (0.2 if surprise > 0 else 0.5), 0.0)
