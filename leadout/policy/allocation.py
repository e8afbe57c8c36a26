"""The arithmetic of a step: which guesses are worth the time that they add to it."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from leadout.policy.acceptance import confidence_bin
from leadout.policy.costs import CostCurve


class Offer(NamedTuple):
    """The guesses that one request could have."""

    odds: Sequence[float]  # of each, given those before it
    context: int
    needs_drafting: bool = False
    weight: float = 1.0  # up to 1: its claim on the step's time, beside the others'


class Allocation(NamedTuple):
    sizes: list[int]  # one for each offer
    rate: float  # expected tokens a second


class StopThresholds(NamedTuple):
    """Tells a drafter when it has become too unsure to go on.

    A guess costs little in a pass that is run anyway, so each position has two floors for the probability
    that the guesses before it all hold: one to be worth its own row, and one to be worth the whole pass.
    """

    odds_by_confidence: Sequence[float]
    joining: Sequence[float]
    alone: Sequence[float]

    def stake(self, confidences: Sequence[float]) -> float:
        """The share of a pass that the next guess is worth. The pass is run if the stakes add up to 1."""
        holding = math.prod(self.odds_by_confidence[confidence_bin(each)] for each in confidences)
        joining, alone = self.joining[len(confidences)], self.alone[len(confidences)]
        return (
            1.0 if holding >= alone else (holding - joining) / (alone - joining) if holding > joining else 0.0
        )


@dataclass(frozen=True)
class Pass:
    """A target pass as it stands before any guess is added."""

    verify: CostCurve
    draft: CostCurve
    delay: float  # of a call to the drafter, beyond its passes
    tokens: int
    attended: int

    @property
    def saturated(self) -> bool:
        """From here on every token costs its full share of the pass, so even a sure guess gains nothing."""
        return self.tokens >= self.verify.sizes[-1]

    def resized(self, tokens: int) -> "Pass":
        return replace(self, tokens=tokens, attended=self.attended * tokens // self.tokens)

    def fastest(self, offers: Sequence[Offer]) -> Allocation:
        """The most tokens a second, where each token of the pass is one request's next."""
        return self._allocate(offers, None)

    def worthwhile(self, offers: Sequence[Offer], price: float) -> list[int]:
        """The most tokens beyond the `price`, in tokens a second, that the time would earn elsewhere."""
        return self._allocate(offers, price).sizes

    def rates_in_unison(self, offer: Offer) -> list[float]:
        """Tokens a second for each block size from 0, if every request in the pass takes this offer."""
        gains = accumulate(accumulate(offer.odds, mul), initial=1.0)
        return [
            self.tokens * gain / time
            for gain, time in zip(gains, self._times(offer, self.tokens), strict=True)
        ]

    def guess_costs(self, offer: Offer, peers: int, price: float, stake: float | None = None) -> list[float]:
        """In tokens: what each further guess costs this request, if `peers` requests make it together.

        It bears `stake` of the drafter's pass for one row, and otherwise an equal share.
        """
        extra = 0.0 if stake is None else (stake - 1 / peers) * self.draft.seconds(1)
        shares = (max(more - less, 0.0) / peers + extra for less, more in pairwise(self._times(offer, peers)))
        return [share * price / offer.weight for share in shares]

    def _times(self, offer: Offer, peers: int) -> list[float]:
        """Of the whole step, for each block size from 0."""
        passes = (self.draft.guessing(at, peers, peers * offer.context) for at in range(len(offer.odds)))
        drafting = [*accumulate(passes, initial=self.delay)]
        return [
            self.verify.seconds(self.tokens + peers * size, self.attended + peers * size * offer.context)
            + (drafting[size] if size and offer.needs_drafting else 0.0)
            for size in range(len(offer.odds) + 1)
        ]

    def _allocate(self, offers: Sequence[Offer], price: float | None) -> Allocation:
        """Adds guesses from the likeliest down. Costs rise in steps, so every stopping point is tried."""
        ranked = sorted(
            (-holding * offer.weight, position, index, holding)
            for index, offer in enumerate(offers)
            for position, holding in enumerate(accumulate(offer.odds, mul))
        )
        gained, attended, drafting = float(self.tokens), self.attended, 0.0
        rows: Counter[int] = Counter()  # in the drafter's pass for each position
        outcomes = [(gained, self.verify.seconds(self.tokens, attended))]
        for count, (_, position, index, holding) in enumerate(ranked, 1):
            gained += holding
            attended += offers[index].context
            if offers[index].needs_drafting:
                drafting += self.draft.guessing(position, rows[position] + 1, offers[index].context)
                drafting += (0.0 if rows else self.delay) - self.draft.guessing(position, rows[position])
                rows[position] += 1
            outcomes.append((gained, self.verify.seconds(self.tokens + count, attended) + drafting))
        scores = [tokens / time if price is None else tokens - price * time for tokens, time in outcomes]
        best = scores.index(max(scores))
        sizes = Counter(index for _, _, index, _ in ranked[:best])
        return Allocation(
            [sizes[index] for index in range(len(offers))], outcomes[best][0] / outcomes[best][1]
        )


def net_value(odds: Sequence[float], costs: Sequence[float]) -> float:
    """In tokens: what the best number of these guesses gains over none."""
    gains = (holding - cost for holding, cost in zip(accumulate(odds, mul), costs, strict=True))
    return max(accumulate(gains, initial=0.0))


def floors(odds: Sequence[float], costs: Sequence[float]) -> list[float]:
    """For each guess, the least that those before it must hold for going on from there to pay."""
    return [
        min(
            spent / gained
            for spent, gained in zip(
                accumulate(costs[j:]), accumulate(accumulate(odds[j:], mul)), strict=True
            )
        )
        for j in range(len(odds))
    ]
