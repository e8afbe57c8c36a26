"""How long a model's pass takes: timed at start-up, and fitted to the passes that follow."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from leadout.policy.fitting import Uncertainty

_FIRST_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16)
_LARGEST_SIZE = 2048
# When twice the tokens take this much longer, arithmetic is the limit, and larger passes need no timing.
_PROPORTIONAL = 1.7
# That holds only if each token adds this share of what it did at half the size. Otherwise the time goes on
# reading experts that no other token has touched, and the curve will flatten as those run out.
_STRAIGHT = 0.85
_AGREEMENT = 1.1  # two timings that differ by more than this ratio were disturbed, and get a third
_TIMED_BLOCK = 8  # tokens for each sequence, in the pass that tells attention's arithmetic from its reading
# Attention is timed as a small difference between two passes, so each must be known more closely than a size.
_ATTENTION_AGREEMENT = 1.05
_MAX_ATTENTION_TIMINGS = 5
# The attention terms may be timed as 0, so they are fitted in steps of at least a one-token pass over these.
_KV_TOKENS_PER_PASS = 50_000
_ATTENDED_PER_PASS = 1_000_000

# Runs one pass of so many tokens, whose sequences each follow so many cached ones, and returns its seconds.
TimePass = Callable[[int, int], float]


@dataclass
class CostCurve:
    """Predicts the seconds of one model's pass from its tokens, and from the contexts that they attend to.

    It is linear between the timed `sizes`, and proportional beyond them. Wherever a method takes them,
    `attended` is the number of query-key pairs in the pass, and `kv_tokens` is the sum of its sequences'
    lengths: each sequence's KV cache is read once, however many of its tokens are in the pass.
    """

    sizes: list[int]
    times: list[float]
    per_attended: float = 0.0  # more seconds for each pair of a token and an earlier one that it attends to
    level: float = 1.0  # multiplies everything, and follows the machine's load
    block_rows: int = 0  # for a drafter that drafts a whole block in one pass, the tokens that a block takes
    prefill_fraction: float = 1.0  # of such a drafter's work for a token, the part that prefill needs
    per_kv_token: float = 0.0  # more seconds for each token of KV cache that the pass reads
    uncertainty: Uncertainty = field(default_factory=Uncertainty, compare=False, repr=False)

    @classmethod
    def free(cls) -> "CostCurve":
        """The curve of a drafter that takes no time."""
        return cls([1], [0.0])

    @classmethod
    def measure(cls, time_pass: TimePass, context: int, sequences: int = 1) -> "CostCurve":
        """Time a model, however busy the machine is. Noise only ever adds time, so the least time counts.

        Attention is timed on so many `sequences` of `context` tokens each.
        """
        first_times = _time_growing_passes(time_pass)
        timings = {size: [seconds, time_pass(size, 0)] for size, seconds in first_times.items()}
        for size, seconds in timings.items():
            if max(seconds) > _AGREEMENT * min(seconds):
                seconds.append(time_pass(size, 0))
        least = [min(seconds) for seconds in timings.values()]
        # No pass is slower than a larger one.
        curve = cls(list(timings), list(accumulate(reversed(least), min))[::-1])
        if context > _TIMED_BLOCK:
            curve.per_kv_token, curve.per_attended = _time_attention(time_pass, curve, context, sequences)
        return curve

    def seconds(self, tokens: int, attended: int = 0, kv_tokens: int = 0) -> float:
        """The time of one pass."""
        attention_s = self.per_attended * attended + self.per_kv_token * kv_tokens
        return self.level * (self._without_attention(tokens) + attention_s)

    def seconds_of(
        self, tokens: np.ndarray, attended: np.ndarray | int = 0, kv_tokens: np.ndarray | int = 0
    ) -> np.ndarray:
        """Predict the seconds of many passes at once, as `seconds` does. The arrays broadcast together."""
        within = np.interp(tokens, self.sizes, self.times, left=0.0)
        beyond = np.maximum(tokens * (1 / self.sizes[-1]), 1.0)
        attention_s = self.per_attended * attended + self.per_kv_token * kv_tokens
        return self.level * (within * beyond + attention_s)

    def prefill_seconds(self, tokens: int, attended: int = 0, kv_tokens: int = 0) -> float:
        """A drafter's time to catch up on so many tokens."""
        if self.block_rows:
            return self.seconds(tokens) * self.prefill_fraction
        return self.seconds(tokens, attended, kv_tokens)

    def draft_seconds(self, position: int, requests: int, kv_tokens: int = 0) -> float:
        """A drafter's time for the draft token at this position of each request's block."""
        if not self.block_rows:
            return self.seconds(requests, kv_tokens, kv_tokens)
        if position > 0:
            return 0.0
        return self.seconds(requests * self.block_rows, kv_tokens * self.block_rows, kv_tokens)

    def draft_seconds_of(
        self, positions: np.ndarray, requests: np.ndarray, kv_tokens: np.ndarray | int = 0
    ) -> np.ndarray:
        """Predict many draft passes at once, as `draft_seconds` does. The arrays broadcast together."""
        if not self.block_rows:
            return self.seconds_of(requests, kv_tokens, kv_tokens) * (positions >= 0)
        seconds = self.seconds_of(requests * self.block_rows, kv_tokens * self.block_rows, kv_tokens)
        return seconds * (positions == 0)

    def observe(self, tokens: int, attended: int, kv_tokens: int, seconds: float) -> None:
        """Correct every term by the time that a pass really took, each as far as it is to blame."""
        expected_s = self.seconds(tokens, attended, kv_tokens)
        if expected_s <= 0 or seconds <= 0:
            return
        scale = self.level / expected_s
        beyond = max(tokens / self.sizes[-1], 1.0)
        neighbours = self._neighbours(min(tokens, self.sizes[-1]))
        kv_step = max(self.per_kv_token, self.times[0] / _KV_TOKENS_PER_PASS)
        attended_step = max(self.per_attended, self.times[0] / _ATTENDED_PER_PASS)

        shares: dict[int | str, float] = {
            "level": 1.0,
            "per_kv_token": scale * kv_step * kv_tokens,
            "per_attended": scale * attended_step * attended,
        }
        for index, weight in neighbours:
            shares[index] = scale * self.times[index] * weight * beyond
        corrections = self.uncertainty.corrections(shares, math.log(seconds / expected_s))

        self.level *= math.exp(corrections["level"])
        self.per_kv_token = max(self.per_kv_token + kv_step * corrections["per_kv_token"], 0.0)
        self.per_attended = max(self.per_attended + attended_step * corrections["per_attended"], 0.0)
        for index, _ in neighbours:
            self.times[index] *= math.exp(corrections[index])

    def optimistic(self, tokens: int) -> "CostCurve":
        """The curve at its most hopeful, for passes of more than so many tokens.

        Each larger size is as cheap as the evidence allows. It is no cheaper than a pass of `tokens`, nor
        for each token than the largest.
        """
        floor_s = self._without_attention(tokens)
        times = list(self.times)
        for index, size in enumerate(self.sizes):
            if size > tokens:
                plausible_s = times[index] * self.uncertainty.least_plausible(index)
                times[index] = max(plausible_s, floor_s, self.times[-1] * size / self.sizes[-1])
        return replace(self, times=times)

    def points(self) -> list[tuple[int, float]]:
        """The timed sizes, each with its present time."""
        return [(size, self.level * time) for size, time in zip(self.sizes, self.times, strict=True) if time]

    def _without_attention(self, tokens: int) -> float:
        if tokens >= self.sizes[-1]:
            return self.times[-1] * tokens / self.sizes[-1]
        seconds = 0.0
        for index, weight in self._neighbours(tokens):
            seconds += self.times[index] * weight
        return seconds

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
    """A running estimate of what a step takes beyond its passes, such as a call's transport and queueing."""

    seconds: float = 0.0

    def observe(self, passes_s: float, elapsed_s: float) -> None:
        """Correct the estimate by a step or a call whose passes account for `passes_s` of its time."""
        surprise = min(elapsed_s - passes_s - self.seconds, self.seconds + passes_s)
        learning_rate = 0.2 if surprise > 0 else 0.5
        self.seconds = max(self.seconds + learning_rate * surprise, 0.0)


def _time_growing_passes(time_pass: TimePass) -> dict[int, float]:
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


def _time_attention(
    time_pass: TimePass, curve: CostCurve, context: int, sequences: int
) -> tuple[float, float]:
    """Return (per_kv_token, per_attended), from passes with one token for each sequence, and with a block.

    `curve` has the times of passes with no context.
    """
    cached = context - _TIMED_BLOCK

    def seconds_per_cached_token(tokens: int) -> float:
        with_context_s, without_s = _time_with_and_without_context(time_pass, tokens, cached)
        added_s = max(with_context_s - without_s, 0.0)
        # If the machine is busier now than when the curve was timed, that has stretched the difference too.
        usual_s = curve.seconds(tokens)
        if without_s > usual_s:
            added_s *= usual_s / without_s
        return added_s / (sequences * cached)

    one_token_s = seconds_per_cached_token(sequences)
    block_s = seconds_per_cached_token(sequences * _TIMED_BLOCK)
    per_attended = min(max(block_s - one_token_s, 0.0) / (_TIMED_BLOCK - 1), one_token_s)
    return one_token_s - per_attended, per_attended


def _time_with_and_without_context(time_pass: TimePass, tokens: int, cached: int) -> tuple[float, float]:
    """Return the least seconds of a pass after `cached` tokens, and of the same pass after none.

    They run by turns, so that a change in load falls on both, until another timing bears each least one out.
    """
    with_context = []
    without = []
    for _ in range(_MAX_ATTENTION_TIMINGS):
        with_context.append(time_pass(tokens, cached))
        without.append(time_pass(tokens, 0))
        if _least_is_repeated(with_context) and _least_is_repeated(without):
            break
    return min(with_context), min(without)


def _least_is_repeated(timings: list[float]) -> bool:
    """Whether the two shortest timings agree."""
    ordered = sorted(timings)
    return len(ordered) > 1 and ordered[1] <= _ATTENTION_AGREEMENT * ordered[0]
