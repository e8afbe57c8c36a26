"""The real planner's answers, asked once for each rough kind of step and then remembered."""

from dataclasses import replace
from functools import cache
from itertools import accumulate
from operator import mul
from statistics import fmean

from leadout.policy.acceptance import CONFIDENCE_BINS, Acceptance, RequestBias, confidence_bin
from leadout.policy.allocation import Pass
from leadout.policy.costs import CostCurve
from leadout.policy.planner import Order, Planner, Stream
from leadout.tools.simulate.system import System

_DRAFTING_SHARE = 1 / 3  # of a speculating target's time, for which it occupies its drafter


class Tactics:
    """For a target that is one of `sharers` on its drafter."""

    def __init__(self, system: System, typical_reply: int, sharers: int) -> None:
        self._profile, self._policy, self._typical_reply = system.profile, system.policy, typical_reply
        self.verify = _curve(self._profile.verify, self._profile.verify_per_attended)
        self.draft = _shared(_curve(self._profile.draft, self._profile.draft_per_attended), sharers)
        self.draft.block_rows = self._profile.draft_block_rows
        known, largest = self._profile.acceptance, self._policy.largest_block
        self._odds = [max(odds, 0.001) for odds in (known + known[-1:] * largest)[:largest]]
        self.gains = [*accumulate(accumulate(self._odds, mul), initial=1.0)]  # tokens a step, by block size
        self.pass_seconds, self.drafting_seconds = cache(self.verify.seconds), cache(self._drafting_seconds)
        self.drafts, self.block = cache(self._drafts), cache(self._block)

    def _drafting_seconds(self, sizes: tuple[int, ...], context: int) -> float:
        rows = [sum(size > position for size in sizes) for position in range(max(sizes))]
        passes = sum(self.draft.guessing(at, each, each * context) for at, each in enumerate(rows))
        return self._profile.draft_delay + passes if rows else 0.0

    def _drafts(self, crowd: int, context: int, lag: int, left: int) -> bool:
        """Whether to draft for a request with `left` tokens to go, of which the drafter is `lag` behind."""
        stream, steady = self._stream(max(context, lag), lag, left), self._pass(crowd, context)
        orders, _ = self._planner().plan([stream] * crowd, steady, steady)
        return any(order.size and not order.probe for order in orders)

    def _block(self, crowd: int, context: int, drafting: int, others: int) -> tuple[float, float, float]:
        """Guesses verified and tokens gained for each drafting request, and the seconds spent drafting."""
        lefts = (self._typical_reply * (place + 1) // drafting for place in range(drafting))
        streams = [self._stream(context, 1, max(left, 1)) for left in lefts]  # at every stage of a reply
        planner, this = self._planner(), self._pass(drafting + others, context)
        orders, price = planner.plan(streams, this, self._pass(crowd, context))
        made = _guesses_made(orders, self._odds)
        kept = planner.trim(streams, [self._odds[:size] for size in made], this, price)
        return fmean(kept), fmean(self.gains[size] for size in kept), self._drafting_seconds(made, context)

    def _planner(self) -> Planner:
        planner = Planner(self._policy.largest_block, self._policy.smallest_block, clock=float)
        planner.drafted = _Learnt(self._odds)
        planner.note_reply(self._typical_reply)
        return planner

    def _stream(self, context: int, lag: int, left: int) -> Stream:
        return Stream(self._policy.largest_block, context, lag, 0, left, (), RequestBias(), RequestBias())

    def _pass(self, tokens: int, context: int) -> Pass:
        return Pass(self.verify, self.draft, self._profile.draft_delay, tokens, tokens * context)


class _Learnt(Acceptance):
    """Odds that are known for certain, of a drafter whose confidence in each guess is those odds."""

    trust = 1.0

    def __init__(self, odds: list[float]) -> None:
        bins = ([each for each in odds if confidence_bin(each) == i] for i in range(CONFIDENCE_BINS))
        self._odds, self._binned = odds, [fmean(members or [0]) for members in bins]

    def by_position(self, lean: RequestBias) -> list[float]:
        return self._odds

    def by_confidence(self, lean: RequestBias) -> list[float]:
        return self._binned


def _guesses_made(orders: list[Order], odds: list[float]) -> tuple[int, ...]:
    made = [0] * len(orders)
    while True:
        stakes = [
            order.patience.stake(odds[:count]) if order.patience and count < order.size else 0.0
            for order, count in zip(orders, made, strict=True)
        ]
        if sum(stakes) < 1:
            return tuple(made)
        made = [count + bool(stake) for count, stake in zip(made, stakes, strict=True)]


def _curve(points: list[tuple[int, float]], per_attended: float) -> CostCurve:
    sizes, times = zip(*points or [(1, 0.0)], strict=True)
    return CostCurve([*sizes], [*times], per_attended)


def _shared(draft: CostCurve, sharers: int) -> CostCurve:
    """A call waits out the rest of any batch in progress, and joins the calls that came meanwhile."""
    busy, batch = 1 - (1 - _DRAFTING_SHARE) ** (sharers - 1), 1 + _DRAFTING_SHARE * (sharers - 1)
    times = [draft.seconds(round(size * batch)) for size in draft.sizes]
    return replace(draft, times=times, per_attended=draft.per_attended * batch, level=1 + busy / 2)
