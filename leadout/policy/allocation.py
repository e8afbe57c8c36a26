"""The arithmetic of a step: which draft tokens are worth the time that they add to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from leadout.policy.acceptance import confidence_bin
from leadout.policy.costs import CostCurve

_MIN_KV_SHARE = 0.1  # of a large pass, for draft tokens to gain anything by sharing their sequence's read


class Candidates(NamedTuple):
    """The draft tokens that each request could have in a step."""

    probabilities: np.ndarray  # [requests, positions] given those before; 0 where there is no token
    contexts: np.ndarray  # [requests] lengths in tokens
    needs_drafter: np.ndarray  # [requests] false if the tokens are copied, or are drafted already
    weights: np.ndarray  # [requests] what a token gained by each is worth, where 1 is the usual


class Allocation(NamedTuple):
    """How many of its candidates each request gets."""

    sizes: np.ndarray  # [requests]
    rate: float  # expected tokens a second, each counted at its request's weight


class StopThresholds(NamedTuple):
    """Tells a drafter when it has become too unsure of a block to go on with it.

    A draft token costs little in a pass that is run anyway. So each position has two thresholds for the
    probability that all the tokens before it are accepted.
    """

    probability_by_confidence: Sequence[float]
    to_join_a_pass: Sequence[float]  # above this, the token repays its own row
    to_run_a_pass: Sequence[float]  # above this, it repays a whole pass

    def marginal_gain(self, confidences: Sequence[float]) -> float:
        """Expected gain of one more draft token, as a fraction of one draft pass's cost, from 0 to 1.

        `confidences` are those of the block so far. A pass is worth running if the gains add up to 1.
        """
        survival = math.prod(self.probability_by_confidence[confidence_bin(value)] for value in confidences)
        to_join = self.to_join_a_pass[len(confidences)]
        to_run = self.to_run_a_pass[len(confidences)]
        if survival >= to_run:
            return 1.0
        if survival <= to_join:
            return 0.0
        return (survival - to_join) / (to_run - to_join)


@dataclass(frozen=True)
class StepModel:
    """Predicts a step's time, starting from the target's pass as it stands without draft tokens."""

    verify: CostCurve
    draft: CostCurve
    delay: float  # what a step that calls the drafter takes for that, beyond the drafter's passes
    tokens: int  # in the target's pass
    attended: int  # query-key pairs in that pass
    kv_tokens: int = 0  # the sum of its sequences' lengths
    overhead: float = 0.0  # the host's seconds that any step takes, and that the device does not hide
    prefill_steps: float = 0.0  # how many passes the prompts in hand will fill, counting this one

    @property
    def plain_seconds(self) -> float:
        """The step's time without draft tokens."""
        return self.verify.seconds(self.tokens, self.attended, self.kv_tokens) + self.overhead

    @property
    def plain_rate(self) -> float:
        """Tokens a second without draft tokens."""
        return self.tokens / self.plain_seconds

    @property
    def saturated(self) -> bool:
        """Whether every token costs its full share of the pass, so that no draft token can gain anything."""
        if self.tokens < self.verify.sizes[-1]:
            return False
        return self.verify.seconds(0, 0, self.kv_tokens) < _MIN_KV_SHARE * self.plain_seconds

    @property
    def shared_token_seconds(self) -> float:
        """What one of the step's requests would add, by decoding, to a pass that a prompt has filled."""
        full_pass = self.verify.sizes[-1]
        attention_s = self.verify.seconds(0, self.attended, self.kv_tokens)
        return self.verify.seconds(full_pass) / full_pass + attention_s / self.tokens

    def resized(self, tokens: int) -> "StepModel":
        """The same step with another number of requests, whose contexts are as long."""
        attended = self.attended * tokens // self.tokens
        kv_tokens = self.kv_tokens * tokens // self.tokens
        return replace(self, tokens=tokens, attended=attended, kv_tokens=kv_tokens)

    def optimistic(self) -> "StepModel":
        """The same step, with its draft tokens as cheap to verify as the evidence allows."""
        return replace(self, verify=self.verify.optimistic(self.tokens))

    def allocate(self, candidates: Candidates, price: float | None = None) -> Allocation:
        """Choose the draft tokens that give the most tokens a second.

        With a `price`, in tokens a second, it chooses those that give the most tokens beyond what their
        time would earn at that price. Tokens are added from the most valuable down. Costs rise in steps, so
        every stopping point is tried, under every limit on the drafter's passes.
        """
        num_requests = len(candidates.contexts)
        survival = candidates.probabilities.cumprod(axis=1).T  # by position first, which breaks ties
        priorities = (survival * candidates.weights).ravel()
        order = (-priorities).argsort(kind="stable")[: np.count_nonzero(priorities)]
        if not len(order):
            return Allocation(np.zeros(num_requests, np.int64), self.plain_rate)
        positions, requests = np.divmod(order, num_requests)

        contexts = candidates.contexts[requests]
        drafted = candidates.needs_drafter[requests]
        allowed = self._allowed_by_pass_limit(positions, drafted, num_requests)  # [limits, candidates]
        tokens = self.tokens + (allowed * priorities[order]).cumsum(axis=1)
        attended = self.attended + (allowed * contexts).cumsum(axis=1)
        seconds = self.verify.seconds_of(self.tokens + allowed.cumsum(axis=1), attended, self.kv_tokens)
        seconds += self.overhead
        if drafted.any():
            seconds += (allowed * self._drafting_seconds(positions, contexts, drafted)).cumsum(axis=1)

        plain_seconds = self.plain_seconds
        if price is None:
            gains = tokens / seconds - self.tokens / plain_seconds
        else:
            gains = tokens - self.tokens - price * (seconds - plain_seconds)
        limit, last = divmod(int(gains.argmax()), len(order))
        if gains[limit, last] <= 0:
            return Allocation(np.zeros(num_requests, np.int64), self.plain_rate)
        chosen = np.bincount(requests[: last + 1][allowed[limit, : last + 1]], minlength=num_requests)
        return Allocation(chosen, float(tokens[limit, last] / seconds[limit, last]))

    def token_costs(
        self, candidates: Candidates, peers: int, price: float, share: float | None = None
    ) -> np.ndarray:
        """Return what each further draft token costs its request, [requests, positions].

        A cost is in tokens: the time that the draft token adds, multiplied by `price`. It supposes that
        `peers` requests take the same number. Each bears `share` of the fixed cost of a draft pass, or by
        default an equal share.
        """
        sizes = np.arange(candidates.probabilities.shape[1] + 1)
        attended = peers * candidates.contexts[:, None]
        seconds = self.verify.seconds_of(self.tokens + peers * sizes, self.attended + attended * sizes)
        draft_passes = self.draft.draft_seconds_of(sizes[:-1], np.array(peers), attended)
        seconds[:, 1:] += (self.delay + draft_passes.cumsum(axis=1)) * candidates.needs_drafter[:, None]
        costs = np.maximum(seconds[:, 1:] - seconds[:, :-1], 0.0) / peers
        if share is not None:
            costs += (share - 1 / peers) * self.draft.seconds(1)
        return costs * (price / candidates.weights[:, None])

    def _allowed_by_pass_limit(
        self, positions: np.ndarray, drafted: np.ndarray, num_requests: int
    ) -> np.ndarray:
        """Return which candidate tokens are left by each limit on the drafter's passes, [limits, candidates].

        Without limits, one request's likely tokens would call for further passes before the others had been
        given their rows in the earlier ones, which are nearly free.
        """
        if num_requests == 1 or self.draft.block_rows or not drafted.any():
            return np.ones((1, len(positions)), bool)
        return (positions <= np.arange(positions.max() + 1)[:, None]) | ~drafted

    def _drafting_seconds(
        self, positions: np.ndarray, contexts: np.ndarray, drafted: np.ndarray
    ) -> np.ndarray:
        """Return the drafter's time that each candidate token adds, as they join the step one by one.

        Each argument has an entry for each token, in that order: its position in its block, its request's
        context length, and whether the drafter makes it.
        """
        in_pass = (positions[:, None] == np.arange(positions.max() + 1)) & drafted[:, None]
        rows = in_pass.cumsum(axis=0)[np.arange(len(positions)), positions]  # of its pass, counting itself
        added = self.draft.draft_seconds_of(positions, rows, contexts)
        added -= self.draft.draft_seconds_of(positions, rows - 1)
        added[drafted.argmax()] += self.delay
        return added * drafted


def net_gains(probabilities: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """For each request, the tokens that its best number of draft tokens gains over none, after `costs`."""
    gains = (probabilities.cumprod(axis=1) - costs).cumsum(axis=1)
    return np.maximum(gains.max(axis=1), 0.0)


def break_even_survival(probabilities: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """For each position, how likely the tokens before it must be for drafting on from there to pay.

    The arguments and the result are [requests, positions]. The result is infinite where there is no token.
    """
    num_positions = probabilities.shape[1]
    # [from, to]: whether a stretch of the block from one position to another exists.
    stretch = np.arange(num_positions)[:, None] <= np.arange(num_positions)
    survival = np.where(stretch, probabilities[:, None, :], 1.0).cumprod(axis=2) * stretch
    gained = survival.cumsum(axis=2)
    spent = (costs[:, None, :] * stretch).cumsum(axis=2)
    ratios = np.divide(spent, gained, out=np.full_like(spent, np.inf), where=survival > 0)
    return ratios.min(axis=2)
