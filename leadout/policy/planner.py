"""`policy: auto`. Each step it decides who drafts, who copies and who goes without."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from leadout.policy.acceptance import Acceptance, Lean, confidence_bin
from leadout.policy.admission import Outlook
from leadout.policy.allocation import Offer, Pass, Patience, floors, net_value

_IN_STEP = 2  # a drafter that drafted the last step is at most this many tokens behind
_MARGIN_TO_START = 1.05  # drafting must promise this gain to start, but none to go on, so it cannot flap
_PROBE_SHARE = 0.01  # of the time spent without drafting
_PROBE_WINDOW = 48  # a probe reads at most this many tokens, so its cost does not grow with the pause
_HOPEFUL_ODDS = 0.8
_TYPICAL_CONTEXT, _FIRST_TYPICAL_REPLY = 256, 128.0


@dataclass
class Stream:
    """A request as the planner sees it."""

    limit: int = 0  # the most guesses that it can take in this step
    context: int = 0
    lag: int = 0  # tokens that the drafter has yet to read
    generated: int = 0
    left: int = 0  # tokens until its length limit
    copy_confidences: Sequence[float] = ()  # of the guesses that could be copied from its context
    drafter_lean: Lean = field(default_factory=Lean)
    copy_lean: Lean = field(default_factory=Lean)


class Order(NamedTuple):
    """What to ask of the drafter for one stream. With size 0, the stream offers its copied guesses."""

    size: int = 0
    patience: Patience | None = None
    probe: bool = False
    offset: int = 0  # tokens at the start that a probe leaves out


class Planner:
    def __init__(self, largest_block: int, smallest_block: int, clock: Callable[[], float]) -> None:
        self._largest_block, self._smallest_block = largest_block, smallest_block
        self.drafted, self.copied = Acceptance(largest_block, clock), Acceptance(largest_block, clock)
        self._typical_reply = _FIRST_TYPICAL_REPLY
        self._probe_credit = 0.0

    def plan(self, streams: Sequence[Stream], this: Pass, steady: Pass) -> tuple[list[Order], float]:
        """An order for each stream, and the price of time in tokens a second.

        `steady` sets that price. It is the pass once every prompt now in hand is decoding.
        """
        copies = [self._copy_offer(stream) for stream in streams]
        drafts = [
            self._draft_offer(stream, self.drafted.by_position(stream.drafter_lean)) for stream in streams
        ]
        offers, price = self._choose_sources(streams, drafts, copies, steady)
        sizes = this.worthwhile(offers, price)
        chosen = [i for i, offer in enumerate(offers) if offer.needs_drafting and self._enough(sizes[i])]
        orders = [Order()] * len(streams)
        for i in chosen:
            orders[i] = self._order(
                streams[i], offers[i], sizes[i], this.guess_costs(offers[i], len(chosen), price)
            )
        if streams and not chosen and (probed := self._probe(streams, copies, steady)) is not None:
            offset = streams[probed].context - _PROBE_WINDOW if streams[probed].lag > _PROBE_WINDOW else 0
            orders[probed] = Order(1, probe=True, offset=offset)
        return orders, price

    def trim(
        self, streams: Sequence[Stream], drafts: Sequence[Sequence[float]], this: Pass, price: float
    ) -> list[int]:
        """How many guesses to verify, given the confidences of those drafted, or else of those copied."""
        offers = [
            Offer(_odds(self.drafted, stream.drafter_lean, draft), stream.context)
            if draft
            else self._copy_offer(stream)
            for stream, draft in zip(streams, drafts, strict=True)
        ]
        return this.worthwhile(offers, price)

    def note_reply(self, tokens: int) -> None:
        self._typical_reply += 0.1 * (tokens - self._typical_reply)

    def outlook(self, empty: Pass, deepest: int) -> Outlook:
        odds = self.drafted.by_position(Lean())
        sizes, savings = [], []
        for depth in range(1, deepest + 1):
            steady = replace(empty, tokens=depth, attended=depth * _TYPICAL_CONTEXT)
            plain, best = steady.fastest([]), steady.fastest([Offer(odds, _TYPICAL_CONTEXT, True)] * depth)
            if best.rate < _MARGIN_TO_START * plain.rate or not self._enough(max(best.sizes)):
                break
            sizes.append(max(best.sizes))
            savings.append(1 / plain.rate - 1 / best.rate)
        catch_up = empty.draft.seconds(_TYPICAL_CONTEXT) / _TYPICAL_CONTEXT
        return Outlook(tuple(sizes), tuple(savings), catch_up, odds[0])

    def _choose_sources(
        self, streams: Sequence[Stream], drafts: list[Offer], copies: list[Offer], steady: Pass
    ) -> tuple[list[Offer], float]:
        """Each stream's offer, and the rate that they reach together."""
        price = steady.fastest(drafts).rate

        def value(offer: Offer) -> float:
            return net_value(offer.odds, steady.guess_costs(offer, len(streams), price))

        offers = [
            max(copy, draft, key=value) if copy.odds else draft
            for copy, draft in zip(copies, drafts, strict=True)
        ]
        without, with_drafts = steady.fastest(copies).rate, steady.fastest(offers).rate
        offers = [
            offer if self._repays(stream, steady, without, with_drafts) else copy
            for stream, offer, copy in zip(streams, offers, copies, strict=True)
        ]
        return offers, steady.fastest(offers).rate

    def _repays(self, stream: Stream, steady: Pass, without: float, with_drafts: float) -> bool:
        """Whether the rest of the reply will win back the drafter's catching up."""
        if stream.lag <= _IN_STEP:
            return with_drafts > without
        likely_left = max(self._typical_reply - stream.generated, self._typical_reply / 2, stream.generated)
        saving = min(stream.left, likely_left) * (1 / without - _MARGIN_TO_START / with_drafts)
        catch_up = steady.draft.seconds(stream.lag, stream.lag * (stream.context - stream.lag // 2))
        return saving > catch_up - steady.draft.seconds(1)

    def _order(self, stream: Stream, offer: Offer, planned: int, costs: Sequence[float]) -> Order:
        """A sure drafter may go beyond the planned size, and an unsure one stops short of it."""
        needed = floors(offer.odds, costs)
        size = next((j for j in range(planned, len(needed)) if needed[j] > 1), len(needed))
        needed[: self._smallest_block] = [0.0] * self._smallest_block
        return Order(size, Patience(self.drafted.by_confidence(stream.drafter_lean), needed))

    def _probe(self, streams: Sequence[Stream], copies: list[Offer], steady: Pass) -> int | None:
        """The stream to try the drafter on, if only poor acceptance holds it back and the budget allows."""
        cost = steady.draft.seconds(_PROBE_WINDOW)
        earned = _PROBE_SHARE * steady.verify.seconds(steady.tokens, steady.attended)
        self._probe_credit = min(self._probe_credit + earned, cost)
        if self._probe_credit < cost:
            return None
        hopes = [self._draft_offer(stream, [_HOPEFUL_ODDS] * self._largest_block) for stream in streams]
        offers, _ = self._choose_sources(streams, hopes, copies, steady)
        promising = [i for i, offer in enumerate(offers) if offer.needs_drafting and offer.odds]
        if not promising:
            return None
        nearest = min(promising, key=lambda i: streams[i].lag)
        self._probe_credit -= steady.draft.seconds(min(streams[nearest].lag, _PROBE_WINDOW))
        return nearest

    def _draft_offer(self, stream: Stream, odds: Sequence[float]) -> Offer:
        return Offer(odds[: stream.limit], stream.context, needs_drafting=True)

    def _copy_offer(self, stream: Stream) -> Offer:
        return Offer(_odds(self.copied, stream.copy_lean, stream.copy_confidences), stream.context)

    def _enough(self, size: int) -> bool:
        return size >= self._smallest_block


def _odds(source: Acceptance, lean: Lean, confidences: Sequence[float]) -> list[float]:
    table = source.by_confidence(lean) if confidences else []
    return [table[confidence_bin(confidence)] for confidence in confidences]
