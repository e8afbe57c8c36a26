"""`policy: auto`. Each step it decides who drafts, who copies and who goes without."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from leadout.policy.acceptance import Acceptance, RequestBias, confidence_bin
from leadout.policy.admission import Forecast
from leadout.policy.allocation import Offer, Pass, StopThresholds, floors, net_value

_IN_STEP = 2  # a drafter that drafted the last step is at most this many tokens behind
_MARGIN_TO_START = 1.05  # drafting must promise this gain to start, but none to go on, so it cannot flap
_PROBE_SHARE = 0.01  # of the time spent without drafting
_PROBE_WINDOW = 48  # a probe reads at most this many tokens, so its cost does not grow with the pause
_HOPEFUL_ODDS, _HOPEFUL_LEVEL = 0.8, 0.5  # what a probe might find: good guesses, at half the timed cost
_TYPICAL_CONTEXT, _FIRST_TYPICAL_REPLY, _REPLIES_REMEMBERED = 256, 128.0, 10


@dataclass(frozen=True)
class Stream:
    """A request as the planner sees it."""

    limit: int  # the most guesses that the drafter could make for it in this step
    context: int
    lag: int  # tokens that the drafter has yet to read
    generated: int
    left: int  # tokens until its length limit
    copy_confidences: Sequence[float]  # of the guesses that could be copied from its context
    drafter_lean: RequestBias
    copy_lean: RequestBias
    weight: float = 1.0


class Order(NamedTuple):
    """What to ask of the drafter for one stream. With size 0, the stream offers its copied guesses."""

    size: int = 0
    patience: StopThresholds | None = None
    probe: bool = False
    offset: int = 0  # tokens at the start that a probe leaves out


class Planner:
    def __init__(self, largest_block: int, smallest_block: int, clock: Callable[[], float]) -> None:
        self._largest_block, self._smallest_block = largest_block, smallest_block
        self.drafted, self.copied = Acceptance(largest_block, clock), Acceptance(largest_block, clock)
        self._typical_reply, self._replies = _FIRST_TYPICAL_REPLY, 0
        self._probe_credit = 0.0

    def plan(self, streams: Sequence[Stream], this: Pass, steady: Pass) -> tuple[list[Order], float]:
        """An order for each stream, and the price of time in tokens a second.

        `steady` sets that price. It is the pass once every prompt now in hand is decoding.
        """
        orders, streams = [Order()] * len(streams), self._weighed(streams)
        if not streams or steady.saturated:
            return orders, steady.fastest([]).rate
        odds = [self.drafted.by_position(stream.drafter_lean) for stream in streams]
        offers, price = self._choose_sources(streams, odds, steady, self.drafted.trust)
        sizes = this.worthwhile(offers, price)
        chosen = [
            i for i, offer in enumerate(offers) if offer.needs_drafting and sizes[i] >= self._smallest_block
        ]
        for i in chosen:
            joining, alone = (
                floors(offers[i].odds, this.guess_costs(offers[i], len(chosen), price, stake))
                for stake in (0, 1)
            )
            orders[i] = self._order(streams[i], sizes[i], joining, alone)
        if not chosen and (probed := self._choose_probe(streams, steady)) is not None:
            offset = streams[probed].context - _PROBE_WINDOW if streams[probed].lag > _PROBE_WINDOW else 0
            orders[probed] = Order(1, probe=True, offset=offset)
        return orders, price

    def trim(
        self, streams: Sequence[Stream], drafts: Sequence[Sequence[float]], this: Pass, price: float
    ) -> list[int]:
        """How many guesses to verify, given the confidences of those drafted, or else of those copied."""
        offers = [
            Offer(_odds(self.drafted, stream.drafter_lean, draft), stream.context, weight=stream.weight)
            if draft
            else self._copy_offer(stream)
            for stream, draft in zip(self._weighed(streams), drafts, strict=True)
        ]
        return [size if size >= self._smallest_block else 0 for size in this.worthwhile(offers, price)]

    def note_probe(self, seconds: float) -> None:
        self._probe_credit -= seconds

    def note_reply(self, tokens: int) -> None:
        self._replies += 1
        self._typical_reply += (max(tokens, 1) - self._typical_reply) / min(
            self._replies, _REPLIES_REMEMBERED
        )

    def forecast(self, empty: Pass, deepest: int) -> Forecast:
        offer = Offer(self.drafted.by_position(RequestBias()), _TYPICAL_CONTEXT, needs_drafting=True)
        sizes, savings = [], []
        for depth in range(1, deepest + 1):
            rates = replace(empty, tokens=depth, attended=depth * offer.context).rates_in_unison(offer)
            size = max(range(self._smallest_block, len(rates)), key=rates.__getitem__)
            if rates[size] < _MARGIN_TO_START * rates[0]:
                break
            sizes.append(size)
            savings.append(1 / rates[0] - 1 / rates[size])
        catch_up = empty.draft.reading(_TYPICAL_CONTEXT) / _TYPICAL_CONTEXT
        return Forecast(tuple(sizes), tuple(savings), catch_up, offer.odds[0])

    def _choose_sources(
        self, streams: Sequence[Stream], odds: Sequence[Sequence[float]], steady: Pass, trust: float
    ) -> tuple[list[Offer], float]:
        """Each stream's offer, given the drafter's odds for it, and the rate that they reach together."""
        copies = [self._copy_offer(stream) for stream in streams]
        drafts = [
            Offer(each[: stream.limit], stream.context, needs_drafting=True, weight=stream.weight)
            for stream, each in zip(streams, odds, strict=True)
        ]
        price = steady.fastest(drafts).rate

        def value(offer: Offer) -> float:
            return net_value(offer.odds, steady.guess_costs(offer, len(streams), price))

        offers = [
            max(copy, draft, key=value) if copy.odds else draft
            for copy, draft in zip(copies, drafts, strict=True)
        ]
        without, with_drafts = steady.fastest(copies).rate, steady.fastest(offers).rate
        saving = 1 / without - _MARGIN_TO_START / with_drafts
        for i, stream in enumerate(streams):
            # A long catch-up is not staked on a mere hope. A short one is the way to find out.
            expected = saving * (trust if stream.lag > 2 * _PROBE_WINDOW else 1)
            if not (
                with_drafts > without if stream.lag <= _IN_STEP else self._repays(stream, steady, expected)
            ):
                offers[i] = copies[i]
        return offers, steady.fastest(offers).rate

    def _weighed(self, streams: Sequence[Stream]) -> list[Stream]:
        """Discounts those nearest their limits. Otherwise the hardest would finish last and alone."""
        lefts = [min(stream.left, self._typical_reply) for stream in streams]
        mean = sum(lefts) / max(len(lefts), 1)
        return [
            replace(stream, weight=min(left / mean, 1.0)) for stream, left in zip(streams, lefts, strict=True)
        ]

    def _repays(self, stream: Stream, steady: Pass, saving: float) -> bool:
        """Whether the rest of the reply, at `saving` seconds a token, wins back the drafter's catching up."""
        likely_left = max(self._typical_reply - stream.generated, self._typical_reply / 2, stream.generated)
        catch_up = steady.draft.reading(stream.lag, stream.lag * (stream.context - stream.lag // 2))
        return min(stream.left, likely_left) * saving > max(catch_up - steady.draft.reading(1), 0)

    def _order(self, stream: Stream, planned: int, joining: list[float], alone: list[float]) -> Order:
        """A sure drafter may go beyond the planned size, and an unsure one stops short of it."""
        size = next((j for j in range(planned, len(joining)) if joining[j] > 1), len(joining))
        alone[: self._smallest_block] = [0.0] * self._smallest_block
        return Order(size, StopThresholds(self.drafted.by_confidence(stream.drafter_lean), joining, alone))

    def _choose_probe(self, streams: Sequence[Stream], steady: Pass) -> int | None:
        """The stream to try the drafter on, if the budget allows and good news could make drafting pay."""
        cost = replace(steady.draft, level=min(steady.draft.level, 1.0)).seconds(_PROBE_WINDOW)
        earned = _PROBE_SHARE * steady.verify.seconds(steady.tokens, steady.attended)
        self._probe_credit = min(self._probe_credit + earned, cost)
        if self._probe_credit < cost:
            return None
        cheaper = replace(steady.draft, level=min(steady.draft.level, _HOPEFUL_LEVEL))
        hopes = [[_HOPEFUL_ODDS] * self._largest_block] * len(streams)
        offers, _ = self._choose_sources(streams, hopes, replace(steady, draft=cheaper, delay=0.0), trust=1.0)
        promising = (i for i, offer in enumerate(offers) if offer.needs_drafting and offer.odds)
        return min(promising, key=lambda i: streams[i].lag, default=None)

    def _copy_offer(self, stream: Stream) -> Offer:
        return Offer(
            _odds(self.copied, stream.copy_lean, stream.copy_confidences),
            stream.context,
            weight=stream.weight,
        )


def _odds(source: Acceptance, lean: RequestBias, confidences: Sequence[float]) -> list[float]:
    table = source.by_confidence(lean) if confidences else []
    return [table[confidence_bin(confidence)] for confidence in confidences]
