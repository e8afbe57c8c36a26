"""Finds each step's guesses. It carries out the admission decision, or whatever the planner revises it to."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from leadout.engine.config import SpeculativeSettings
from leadout.engine.kv_cache.pages import PagePool
from leadout.engine.scheduler import Block, Job
from leadout.engine.spec.hidden_states import HiddenStateBuffer
from leadout.engine.spec.interface import Ask, Draft, Drafter
from leadout.engine.spec.ngram import NgramDrafter
from leadout.kernels.constants import PAGE_SIZE
from leadout.policy.acceptance import RequestBias
from leadout.policy.admission import Forecast
from leadout.policy.allocation import Pass
from leadout.policy.costs import CostCurve, Delay
from leadout.policy.payoff import Payoff, RecentStats
from leadout.policy.planner import Order, Planner, Stream


@dataclass
class _Track:
    """What the speculator remembers of a request."""

    read: int  # tokens that the drafter has seen
    drafted: bool = False  # whether any of its guesses were verified
    drafter_lean: RequestBias = field(default_factory=RequestBias)
    copy_lean: RequestBias = field(default_factory=RequestBias)
    draft: Draft = field(default_factory=Draft)
    copy: Draft = field(default_factory=Draft)


class Speculator:
    def __init__(
        self,
        settings: SpeculativeSettings,
        drafter: Drafter,
        pool: PagePool,
        verify: CostCurve,
        clock: Callable[[], float],
        backlogs: HiddenStateBuffer | None = None,
    ) -> None:
        """`backlogs` is for a drafter that reads the target's features."""
        self._backlogs = backlogs
        self.drafter, self._pool, self._verify, self._clock = drafter, pool, verify, clock
        self._largest_block, self._has_model = settings.num_speculative_tokens, settings.method != "ngram"
        # To the planner, n-gram lookup is copying, whether or not it is the configured drafter.
        self._copier = (
            NgramDrafter(settings.lookup_lengths) if settings.copy_first or not self._has_model else None
        )
        self._planner = Planner(self._largest_block, settings.min_block_size, clock)
        self.delay, self.lately, self._payoff = Delay(), RecentStats(), Payoff()
        self._tracks: dict[Job, _Track] = {}
        self._drafted_pages: OrderedDict[bytes, None] = OrderedDict()  # likely in the drafter's prefix cache
        self._drafting_s, self._saturated = 0.0, False
        self.demand = 0  # requests that wanted the drafter in the last step

    def guess(
        self, chunks: Mapping[Job, int], crowd: int, forced: Mapping[Job, Sequence[int]]
    ) -> dict[Job, Block]:
        """Guesses for the jobs that are decoding. What a grammar has `forced` needs no drafter."""
        limits = {job: self._reserve(job) for job in chunks if job.decoding}
        fixed = {job: size for job, size in limits.items() if not job.request.decision.revisable}
        certain = {job: forced[job][:limit] for job, limit in limits.items() if job in forced}
        drafting = {job: Order(size) for job, size in fixed.items() if job not in certain}
        fixed |= {job: len(tokens) for job, tokens in certain.items()}
        streams = {job: self._view(job, limit) for job, limit in limits.items() if job not in fixed}
        this = self._pass({job: size + fixed.get(job, 0) for job, size in chunks.items()})
        steady = self._pass(dict.fromkeys(chunks, 1)).resized(crowd)
        orders, price = self._planner.plan([*streams.values()], this, steady)
        self._saturated = steady.saturated

        self._draft(drafting | dict(zip(streams, orders, strict=True)))

        confidences = [self._tracks[job].draft.confidences for job in streams]
        sizes = dict(
            zip(streams, self._planner.trim([*streams.values()], confidences, this, price), strict=True)
        )
        return {
            job: self._block(job, size, limits[job], certain.get(job))
            for job, size in (fixed | sizes).items()
        }

    def wants_features(self, job: Job) -> bool:
        """Not if it is to bypass, nor while the batch is so large that no guess could pay."""
        if not self._backlogs:
            return False
        decision = job.request.decision
        return not self._saturated if decision.revisable else decision.block_size > 0

    def learn(
        self,
        blocks: Mapping[Job, Block],
        emitted: Mapping[Job, Sequence[int]],
        features: Mapping[Job, Tensor],
    ) -> None:
        """The true tokens also grade guesses that were never verified, for free."""
        drafted = {job: block for job, block in blocks.items() if self._tracks[job].draft.tokens}
        for job in blocks:
            track, tokens = self._tracks[job], emitted[job]
            self._planner.drafted.learn(track.drafter_lean, *_grade(track.draft, tokens))
            self._planner.copied.learn(track.copy_lean, *_grade(track.copy, tokens))
            if track.draft.tokens:
                track.read += min(len(tokens), len(track.draft.tokens)) - 1
            track.draft = track.copy = Draft()
        if blocks:
            self.lately.note_step(len(blocks), *self._account(len(blocks), blocks, emitted))
        if blocks and self._has_model:
            *_, spent, plain = self._account(len(blocks), drafted, emitted)
            self._payoff.note_step(spent, saved=plain - spent)
        self._note_features(features)

    def forget_what_was_read(self) -> None:
        """For when the drafter has been replaced by one that has seen nothing."""
        self._drafted_pages.clear()
        if self._backlogs:
            self._backlogs.send_again()
        for track in self._tracks.values():
            track.read = 0

    def release(self, job: Job) -> None:
        track = self._tracks.pop(job, None)
        if self._backlogs:
            # A page that the target keeps and the drafter lacks would be a gap in the chat's next turn.
            unsent = self._backlogs.unsent(job)
            if track and track.drafted and unsent.start // PAGE_SIZE < unsent.stop // PAGE_SIZE:
                self._read([job] * (self._backlogs.window > 1))
            self._backlogs.release(job)
        self.drafter.release(job.request.id)
        if track is None:
            return
        self._planner.note_reply(job.generated)
        if self._copier:
            self._copier.release(job.request.id)
        for page in reversed(range(track.read // PAGE_SIZE)):
            self._drafted_pages[digest := job.context.digest(page)] = None
            self._drafted_pages.move_to_end(digest)
        while len(self._drafted_pages) > self._pool.size:
            self._drafted_pages.popitem(last=False)

    def forecast(self, deepest: int) -> Forecast:
        return self._planner.forecast(self._pass({}), deepest)

    def odds(self) -> list[float]:
        """Of the drafter's guess at each position, if those before it are right."""
        return self._planner.drafted.by_position(RequestBias())

    def _note_features(self, features: Mapping[Job, Tensor]) -> None:
        """Of the tokens just committed. A prompt that was admitted to speculate is never trimmed unread."""
        if not (backlogs := self._backlogs):
            return
        owed = {
            job
            for job in features
            if job.request.decision.block_size and backlogs.unsent(job).start < len(job.request.prompt)
        }
        self._read([job for job in features if job in owed and len(backlogs.unsent(job)) > backlogs.window])
        for job, rows in features.items():
            backlogs.add(job, rows)
            if job not in owed or backlogs.window == 1:
                backlogs.trim(job)

    def _account(
        self, decoding: int, blocks: Mapping[Job, Block], emitted: Mapping[Job, Sequence[int]]
    ) -> tuple[int, int, float, float]:
        """Guesses verified and accepted, then seconds with and without them for as many tokens."""
        verified = sum(len(block.guesses) for block in blocks.values())
        accepted = sum(len(emitted[job]) - 1 for job in blocks)
        spent = self._verify.seconds(decoding + verified) + self._drafting_s
        return verified, accepted, spent, self._verify.seconds(decoding) * (1 + accepted / decoding)

    def _reserve(self, job: Job) -> int:
        """Room for as many guesses as the job can use. They take free pages only, and never preempt."""
        if job not in self._tracks:
            known = [
                job.context.digest(page) in self._drafted_pages for page in range(job.reused // PAGE_SIZE)
            ]
            self._tracks[job] = _Track(read=[*known, False].index(False) * PAGE_SIZE)
        decision, length = job.request.decision, len(job.context.tokens)
        if self._backlogs:  # there is no more to read than has been kept
            self._tracks[job].read = max(self._tracks[job].read, self._backlogs.unsent(job).start)
        wanted = self._largest_block if decision.revisable and job.generated > 1 else decision.block_size
        size = min(wanted, job.left - 1, self._pool.room(job.context) - length)
        self._pool.reserve(job.context, length + size)
        return size

    def _view(self, job: Job, limit: int) -> Stream:
        track, length = self._tracks[job], len(job.context.tokens)
        if self._copier and limit:
            (track.copy,) = self._copier.propose([_ask(job, Order(limit))])
        return Stream(
            limit=limit if self._has_model and self._can_draft(job) else 0,
            context=length,
            lag=length - track.read,
            generated=job.generated,
            left=job.left,
            copy_confidences=track.copy.confidences,
            drafter_lean=track.drafter_lean,
            copy_lean=track.copy_lean,
        )

    def _draft(self, orders: Mapping[Job, Order]) -> None:
        """One call to the drafter for all that want it, or none if all bypass."""
        orders = {job: order for job, order in orders.items() if order.size and self._can_draft(job)}
        self.demand, self._drafting_s = sum(not order.probe for order in orders.values()), 0.0
        if not orders:
            return
        began = self._clock()
        drafts = self.drafter.propose(asks := self._asks(orders))
        self._drafting_s = self._clock() - began
        unread = []  # the stretch of each request that the drafter had to read
        for job, ask, draft in zip(orders, asks, drafts, strict=True):
            track = self._tracks[job]
            track.draft = draft
            if ask.offset:
                self.drafter.release(ask.request_id)
                unread.append(range(len(ask.tokens)))
            elif draft.tokens:
                unread.append(range(track.read, len(ask.tokens)))
                track.read = len(ask.tokens)
                if self._backlogs:
                    self._backlogs.note_sent(job)
        self.delay.observe(_drafting_seconds(self.drafter.costs, unread, drafts), self._drafting_s)
        if self.demand < len(asks):
            self._planner.note_probe(self._drafting_s)

    def _can_draft(self, job: Job) -> bool:
        return not self._backlogs or job.context.cached - 1 in self._backlogs.unsent(job)

    def _read(self, jobs: Sequence[Job]) -> None:
        """Has the drafter take in their features, and guess nothing."""
        if jobs and self._backlogs:
            self.drafter.propose(self._asks(dict.fromkeys(jobs, Order())))
            for job in jobs:
                self._backlogs.note_sent(job)

    def _asks(self, orders: Mapping[Job, Order]) -> list[Ask]:
        if not self._backlogs:
            return [_ask(job, order) for job, order in orders.items()]
        # Such a drafter has a bounded window to catch up on, so even a probe is of the request itself.
        asks = (_ask(job, order._replace(offset=0)) for job, order in orders.items())
        return [
            ask._replace(tokens=ask.tokens[: sent.start + len(sent.rows) + 1], features=sent)
            for ask, sent in zip(asks, self._backlogs.features([*orders]), strict=True)
        ]

    def _block(self, job: Job, size: int, room: int, certain: Sequence[int] | None) -> Block:
        track = self._tracks[job]
        if track.draft.tokens:
            track.drafted |= size > 0
            return Block(track.draft.tokens[:size], False, room)
        return Block(certain or track.copy.tokens[:size], self._has_model, room)

    def _pass(self, sizes: Mapping[Job, int]) -> Pass:
        attended = sum(size * job.context.cached for job, size in sizes.items())
        return Pass(self._verify, self.drafter.costs, self.delay.seconds, sum(sizes.values()), attended)


def _ask(job: Job, order: Order) -> Ask:
    """A probe of the context's tail is a request of its own to the drafter."""
    request, tokens = job.request, job.context.tokens
    name, tokens = (f"{request.id}/probe", tokens[order.offset :]) if order.offset else (request.id, tokens)
    return Ask(
        name,
        tokens,
        request.sampling,
        request.cache_salt,
        order.size,
        order.patience,
        order.offset,
        request.logits_options,
    )


def _drafting_seconds(costs: CostCurve, unread: Sequence[range], drafts: Sequence[Draft]) -> float:
    """Catching up, and then guessing. A drafter that goes token by token makes its first as it catches up."""
    attended = sum(each.stop**2 - each.start**2 for each in unread) // 2
    lengths = [len(draft.tokens) for draft in drafts]
    positions = range(0 if costs.block_rows else 1, max(lengths))
    guessing = sum(costs.guessing(at, sum(length > at for length in lengths)) for at in positions)
    return costs.reading(sum(map(len, unread)), attended) + guessing


def _grade(draft: Draft, truth: Sequence[int]) -> tuple[Sequence[float], list[bool]]:
    hits = [guess == token for guess, token in zip(draft.tokens, truth, strict=False)]
    return draft.confidences, hits[: hits.index(False) + 1] if False in hits else hits
