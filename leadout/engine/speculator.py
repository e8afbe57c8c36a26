"""Finds each step's guesses. It carries out the admission decision, or whatever the planner revises it to."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from leadout.engine.drafters.interface import Ask, Draft, Drafter
from leadout.engine.drafters.ngram import NgramDrafter
from leadout.engine.pages import PagePool
from leadout.engine.scheduler import Job
from leadout.engine.settings import SpeculativeSettings
from leadout.kernels.constants import PAGE_SIZE
from leadout.policy.admission import Outlook
from leadout.policy.allocation import Pass
from leadout.policy.costs import CostCurve
from leadout.policy.payoff import Payoff
from leadout.policy.planner import Order, Plan, Planner, Stream

_COPY_LENGTHS = range(2, 9)


@dataclass
class _Track:
    """What the speculator remembers of a request."""

    read: int  # tokens that the drafter has seen
    stream: Stream = field(default_factory=Stream)
    draft: Draft = Draft()  # noqa: RUF009  # immutable
    copy: Draft = Draft()  # noqa: RUF009


class Speculator:
    def __init__(
        self,
        settings: SpeculativeSettings,
        drafter: Drafter,
        pool: PagePool,
        verify: CostCurve,
        clock: Callable[[], float],
    ) -> None:
        self.drafter, self._pool, self._verify, self._clock = drafter, pool, verify, clock
        self._largest_block, self._smallest_block = settings.num_speculative_tokens, settings.min_block_size
        self._copier = NgramDrafter(_COPY_LENGTHS) if settings.copy_first and settings.model else None
        self._planner = Planner(self._largest_block, self._smallest_block, clock)
        self._payoff = Payoff()
        self._tracks: dict[Job, _Track] = {}
        self._drafted_pages: OrderedDict[bytes, None] = OrderedDict()  # likely in the drafter's prefix cache
        self._probing, self._drafting_s = False, 0.0
        self.demand = 0  # requests that wanted the drafter in the last step

    def guess(self, chunks: Mapping[Job, int], crowd: int) -> dict[Job, Sequence[int]]:
        """Guesses for the jobs that are decoding, with their pages reserved."""
        limits = {job: self._reserve(job) for job in chunks if job.decoding}
        planned = [job for job in limits if job.request.decision.revisable]
        orders = {job: Order(size) for job, size in limits.items() if job not in planned}
        this = self._pass({job: size + orders.get(job, Order()).size for job, size in chunks.items()})
        streams = [self._view(job, limits[job]) for job in planned]
        steady = replace(
            this, tokens=crowd, attended=crowd * self._pass(dict.fromkeys(chunks, 1)).attended // len(chunks)
        )
        plan = self._planner.plan(streams, this, steady) if planned else Plan([], 0.0)
        self._probing = plan.probing
        self._draft(orders | dict(zip(planned, plan.orders, strict=True)))

        guesses = {job: self._tracks[job].draft.tokens for job in orders}
        guesses = {job: block for job, block in guesses.items() if len(block) >= self._smallest_block}
        if planned:
            tracks = [self._tracks[job] for job in planned]
            sizes = self._planner.trim(
                streams, [track.draft.confidences for track in tracks], this, plan.price
            )
            for job, track, size in zip(planned, tracks, sizes, strict=True):
                guesses[job] = (track.draft.tokens or track.copy.tokens)[:size]
        return guesses

    def learn(self, guesses: Mapping[Job, Sequence[int]], emitted: Mapping[Job, Sequence[int]]) -> None:
        """The true tokens also grade guesses that were never verified, for free."""
        verified = accepted = 0
        for job, tokens in emitted.items():
            if (track := self._tracks.get(job)) is None:
                continue
            stream, planner = track.stream, self._planner
            for source, lean, draft in (
                (planner.drafted, stream.drafter_lean, track.draft),
                (planner.copied, stream.copy_lean, track.copy),
            ):
                lean.fade()
                if draft.tokens:
                    source.learn(lean, draft.confidences, _grade(draft.tokens, tokens))
            if track.draft.tokens:
                track.read += min(len(tokens), len(track.draft.tokens)) - 1
                verified, accepted = verified + len(guesses.get(job, ())), accepted + len(tokens) - 1
                if self._probing and track.draft.tokens[0] == tokens[0]:
                    planner.reward_probe(self._pass({}))
            track.draft = track.copy = Draft()
        if emitted:
            plain = self._verify.seconds(len(emitted))
            spent = self._verify.seconds(len(emitted) + verified) + self._drafting_s
            self._payoff.note_step(spent, saved=plain * (1 + accepted / len(emitted)) - spent)

    def release(self, job: Job) -> None:
        if (track := self._tracks.pop(job, None)) is None:
            return
        self._planner.note_reply(job.generated)
        self.drafter.release(job.request.id)
        if self._copier:
            self._copier.release(job.request.id)
        for page in reversed(range(track.read // PAGE_SIZE)):
            self._drafted_pages[digest := job.context.digest(page)] = None
            self._drafted_pages.move_to_end(digest)
        while len(self._drafted_pages) > self._pool.size:
            self._drafted_pages.popitem(last=False)

    def outlook(self, deepest: int) -> Outlook:
        return self._planner.outlook(self._pass({}), deepest)

    def _reserve(self, job: Job) -> int:
        """Room for as many guesses as the job can use. They take free pages only, and never preempt."""
        if job not in self._tracks:
            # The drafter holds no prefix that the target's cache has lost or never kept.
            known = [
                job.context.digest(page) in self._drafted_pages for page in range(job.reused // PAGE_SIZE)
            ]
            self._tracks[job] = _Track(read=[*known, False].index(False) * PAGE_SIZE)
        decision, length = job.request.decision, len(job.context.tokens)
        wanted = self._largest_block if decision.revisable and job.generated > 1 else decision.block_size
        size = min(wanted, job.request.max_tokens - job.generated - 1, self._pool.room(job.context) - length)
        size = size if size >= self._smallest_block else 0
        self._pool.reserve(job.context, length + size)
        return size

    def _view(self, job: Job, limit: int) -> Stream:
        track, length = self._tracks[job], len(job.context.tokens)
        if self._copier and limit:
            (track.copy,) = self._copier.propose([_ask(job, Order(limit))])
        return replace(
            track.stream,
            limit=limit,
            context=length,
            lag=length - track.read,
            generated=job.generated,
            left=job.request.max_tokens - job.generated,
            copy_confidences=track.copy.confidences,
        )

    def _draft(self, orders: Mapping[Job, Order]) -> None:
        """One call to the drafter for all that want it, or none if all bypass."""
        asks = {job: _ask(job, order) for job, order in orders.items() if order.size}
        self.demand, self._drafting_s = 0 if self._probing else len(asks), 0.0
        if not asks:
            return
        began = self._clock()
        drafts = self.drafter.propose([*asks.values()])
        self._drafting_s = self._clock() - began
        lag = attended = 0
        for job, draft in zip(asks, drafts, strict=True):
            track, length = self._tracks[job], len(job.context.tokens)
            if draft.tokens:
                lag, attended = lag + length - track.read, attended + (length**2 - track.read**2) // 2
                track.draft, track.read = draft, length
        if lag:
            costs, longest = self.drafter.costs, max(len(draft.tokens) for draft in drafts)
            later = (costs.seconds(sum(len(draft.tokens) > j for draft in drafts)) for j in range(1, longest))
            costs.correct(costs.seconds(lag, attended) + math.fsum(later), self._drafting_s)

    def _pass(self, sizes: Mapping[Job, int]) -> Pass:
        attended = sum(size * job.context.cached for job, size in sizes.items())
        return Pass(self._verify, self.drafter.costs, sum(sizes.values()), attended)


def _ask(job: Job, order: Order) -> Ask:
    request = job.request
    return Ask(
        request.id, job.context.tokens, request.sampling, request.cache_salt, order.size, order.patience
    )


def _grade(guesses: Sequence[int], truth: Sequence[int]) -> list[bool]:
    hits = [guess == token for guess, token in zip(guesses, truth, strict=False)]
    return hits[: hits.index(False) + 1] if False in hits else hits
