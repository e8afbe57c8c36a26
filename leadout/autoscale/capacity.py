"""What a target can do in bypass: the requests a second that it serves, and at what latency.

Speculation shortens the queue, but stops paying under load. So targets are counted by this model too, and
speculation adds to a pool's speed without taking from its headroom.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from leadout.autoscale.load import BypassCosts, TrafficRates

_REQUESTS_REMEMBERED = 200  # by the mean size of a request
# Targets buy ever less as latency nears an idle target's, so a tighter goal is taken as this multiple of it.
_TIGHTEST_GOAL = 1.25
_NUM_BISECTIONS = 20
# Once less than this much of a request is left to fade, the traffic has ended, so a pool can go to zero.
_IDLE_REQUESTS = 0.1


class Arrivals(NamedTuple):
    """The requests that reach the whole pool, and their mean size."""

    arrival_rate: float  # requests a second
    prompt_tokens: float  # that are not in the prefix cache
    reply_tokens: float


class LatencyGoals(NamedTuple):
    """The operator's limits on mean latency, in seconds. The field names are config keys."""

    ttft_goal_s: float | None = None  # the time to the first token
    tpot_goal_s: float | None = None  # the time for each later output token


class DepthLimit(NamedTuple):
    """The mean queue depth that one target may have, and what sets it."""

    depth: float
    reason: str


class BypassModel(NamedTuple):
    """A queueing model of one target that serves the kind of request in `arrivals` without speculation.

    Wherever a method takes `depth`, that is the mean number of requests on the target.
    """

    costs: BypassCosts
    arrivals: Arrivals

    def request_rate(self, depth: float) -> float:
        """The requests a second that keep a target at this depth."""
        return 1 / (self.arrivals.reply_tokens * self._step_s(depth) / depth + self._prefill_s())

    def tpot_s(self, depth: float) -> float:
        """The mean time between two tokens of a reply, with the pauses for other requests' prefill."""
        prefill_share = self.request_rate(depth) * self._prefill_s()
        return self._step_s(depth + 1) / (1 - prefill_share)

    def ttft_s(self, depth: float) -> float:
        """The mean time to a first token. Prompts are prefilled in turn, which is taken as an M/M/1 queue."""
        step_s = self._step_s(depth)
        num_chunks = max(math.ceil(self.arrivals.prompt_tokens / self.costs.token_budget), 1)
        service_s = num_chunks * step_s + self._prefill_s()
        # A step that is run anyway takes on a chunk of several short prompts at once.
        exclusive_s = self.arrivals.prompt_tokens / self.costs.token_budget * step_s + self._prefill_s()
        utilization = self.request_rate(depth) * exclusive_s
        if utilization >= 1:
            return math.inf
        return step_s / 2 + service_s + exclusive_s * utilization / (1 - utilization)

    def depth_limit(self, limit: DepthLimit, goals: LatencyGoals) -> DepthLimit:
        """Lower a limit on depth until every latency goal is met."""
        if goals.ttft_goal_s is not None:
            limit = _within_goal(limit, self.ttft_s, goals.ttft_goal_s, "ttft_goal_s")
        if goals.tpot_goal_s is not None:
            limit = _within_goal(limit, self.tpot_s, goals.tpot_goal_s, "tpot_goal_s")
        return limit

    def _prefill_s(self) -> float:
        """The time that one prompt adds to the steps that prefill it."""
        return self.arrivals.prompt_tokens * self.costs.prefill_s

    def _step_s(self, depth: float) -> float:
        """The time for each of `depth` requests to get one token. Beyond `max_num_seqs` they take turns."""
        points = self.costs.step_s.items()
        for (size, seconds), (next_size, next_seconds) in pairwise(points):
            if depth <= next_size:
                along = max(depth - size, 0.0) / (next_size - size)
                return seconds + along * (next_seconds - seconds)
        max_num_seqs, seconds = max(points)
        return seconds * max(depth / max_num_seqs, 1.0)


class ArrivalEstimator:
    """Follows the pool's arrival rate and the mean size of its requests."""

    def __init__(self) -> None:
        self._updated_at: float | None = None
        self._arrival_rate = 0.0
        # Fading sums over the requests that have ended. A reply's length is not known any sooner.
        self._num_finished = 0.0
        self._prompt_tokens = 0.0
        self._reply_tokens = 0.0

    def update(self, rates: TrafficRates, step_s: float, now: float) -> Arrivals | None:
        """Add the Targets' latest rates, and return the arrivals, or None until a request has ended.

        `step_s` is the time of a decoding step, from which follows how long a request lasts.
        """
        elapsed_s = 0.0 if self._updated_at is None else max(now - self._updated_at, 0.0)
        self._updated_at = now

        kept = math.exp(-rates.finish_rate * elapsed_s / _REQUESTS_REMEMBERED)
        self._num_finished = kept * self._num_finished + rates.finish_rate * elapsed_s
        self._prompt_tokens = kept * self._prompt_tokens + rates.prompt_token_rate * elapsed_s
        self._reply_tokens = kept * self._reply_tokens + rates.reply_token_rate * elapsed_s
        if not self._num_finished:
            return None
        reply_tokens = max(self._reply_tokens / self._num_finished, 1.0)

        # A request's work is spread over the time that it lasts, or one long reply would look like a burst.
        # This time constant smooths arrivals as much as a queue does.
        time_constant_s = reply_tokens * step_s / 2
        weight = 1 - math.exp(-elapsed_s / time_constant_s)
        self._arrival_rate += weight * (rates.arrival_rate - self._arrival_rate)
        if not rates.arrival_rate and self._arrival_rate * time_constant_s < _IDLE_REQUESTS:
            self._arrival_rate = 0.0
        return Arrivals(self._arrival_rate, self._prompt_tokens / self._num_finished, reply_tokens)


def _within_goal(
    limit: DepthLimit, latency_at: Callable[[float], float], goal_s: float, key: str
) -> DepthLimit:
    """Lower a limit to the depth at which a latency, which rises with depth, meets the goal named `key`."""
    low = limit.depth / 2**_NUM_BISECTIONS
    reason = f"for {key} {goal_s:g}"
    tightest_s = _TIGHTEST_GOAL * latency_at(low)
    if goal_s < tightest_s:
        reason = f"for {tightest_s:.3g} s, since {key} {goal_s:g} is out of reach"
        goal_s = tightest_s
    if latency_at(limit.depth) <= goal_s:
        return limit
    high = limit.depth
    for _ in range(_NUM_BISECTIONS):
        middle = (low + high) / 2
        if latency_at(middle) <= goal_s:
            low = middle
        else:
            high = middle
    return DepthLimit(low, reason)
