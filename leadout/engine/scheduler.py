"""Continuous batching: which sequences run in the next step, with how many tokens, and in which pages."""

from collections.abc import Callable

from leadout.engine.config import EngineSettings
from leadout.engine.fair_share import Places, divide_prefill, next_to_start
from leadout.engine.grammars import GrammarManager
from leadout.engine.kv_cache.pages import PagePool
from leadout.engine.prediction import EXTRA_TOKENS_PER_STEP, prediction_block_size
from leadout.engine.sequence import Sequence
from leadout.engine.spec.speculator import Speculator
from leadout.engine.step_plan import (
    DraftSource,
    ScheduledSequence,
    SequenceOutput,
    StepOutput,
    StepPlan,
    grade,
)
from leadout.engine.waiting_queue import WaitingQueue
from leadout.policy.fairness import AGEING_S


class Scheduler:
    """Plans each step, and commits its results to the sequences and their pages.

    Clients share places and prefill as `fair_share.py` decides. A sequence is preempted, and recomputed
    later, when pages run out or when another client is owed its place.

    While a step is in flight, it reserves pages as if all of that step's draft tokens will be accepted.
    """

    def __init__(
        self,
        settings: EngineSettings,
        pool: PagePool,
        grammars: GrammarManager,
        speculator: Speculator | None,
        clock: Callable[[], float],
        overlaps_steps: bool,
    ) -> None:
        """Start with no sequences.

        With `overlaps_steps`, a step may be scheduled while the one before is still in flight, as in vLLM's
        async scheduling. Without it, every step is committed before the next is scheduled.
        """
        self._pool = pool
        self._grammars = grammars
        self._speculator = speculator
        self._clock = clock
        self._overlaps_steps = overlaps_steps
        self._token_budget = settings.token_budget
        self._largest_block = settings.largest_block
        self._max_running = min(settings.max_num_seqs, settings.token_budget)
        self._free_rows = list(reversed(range(self._max_running)))  # of the input batch
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []
        self.preemptions = 0

    @property
    def depth(self) -> int:
        """The queue depth: sequences that are running or waiting."""
        return len(self.running) + len(self.waiting)

    @property
    def pressure(self) -> float:
        """The pages that running and waiting sequences need, as a share of all. It may exceed 1."""
        return (self._pool.used + self.waiting.num_pages) / self._pool.size

    def add(self, sequence: Sequence) -> None:
        """Queue a new sequence."""
        self._estimate_prefill(sequence)
        self.waiting.append(sequence)

    def schedule(self, in_flight: StepPlan | None) -> StepPlan:
        """Plan the next step. The plan is empty if nothing can run until the one `in_flight` is committed."""
        if in_flight and not in_flight.overlaps_next:
            return StepPlan()
        may_preempt = in_flight is None
        if not self._reserve_for_running(may_preempt) or not self._admit(may_preempt):
            return StepPlan()
        plan = StepPlan(
            self._divide_budget(), overlaps_next=self._overlaps_steps and not self._grammars.guides
        )
        self._schedule_predictions(plan)
        if self._speculator and plan.scheduled:
            self._schedule_drafts(self._speculator, plan, in_flight)
        if not plan.scheduled and not in_flight:
            self._grammars.idle()
        return plan

    def note_launched(self, plan: StepPlan) -> None:
        """Record that a step is in flight. Prefill has no outcome to wait for, so it is committed at once."""
        now = self._clock()
        for scheduled in plan.scheduled:
            sequence = scheduled.sequence
            if sequence.start_time is None:
                sequence.start_time = now
            if not scheduled.is_decode:
                self._pool.commit(sequence.cache, scheduled.end)
                sequence.num_scored += len(scheduled.tokens_to_score)
            sequence.num_in_flight += scheduled.max_new_tokens

    def commit(self, step: StepOutput) -> None:
        """Append a step's tokens to their sequences, commit their pages, and remove those that end."""
        for output in step.sequences:
            self._commit_sequence(output)
        if self._speculator:
            self._speculator.learn(step)
        for output in step.sequences:
            if output.finish_reason:
                self.remove(output.scheduled.sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out for good. The result of any step that it has in flight will be dropped."""
        sequence.is_removed = True
        self._grammars.release(sequence)
        self.waiting.note_finished(sequence)
        if sequence in self.running:
            self._evict(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
            self._pool.free(sequence.cache)  # which holds pages only if Ctrl-C interrupted its admission

    def _reserve_for_running(self, may_preempt: bool) -> bool:
        """Reserve pages for each running sequence's next position, preempting some if they run out.

        Returns False if pages ran out and `may_preempt` is false. That is so while a step is in flight, since
        its rejected draft tokens may free enough pages.
        """
        placed = 0
        while placed < len(self.running):
            sequence = self.running[placed]
            length = min(len(sequence.tokens) + sequence.num_in_flight, sequence.max_computed)
            if self._pool.reserve(sequence.cache, length):
                placed += 1
            elif may_preempt:
                preempted = Places(self.running).first_to_preempt()
                if self.running.index(preempted) < placed:
                    placed -= 1
                self._preempt(preempted)
            else:
                return False
        return True

    def _admit(self, may_preempt: bool) -> bool:
        """Move waiting sequences to `running`, preempting those of clients that hold more than their share.

        Returns False if one must be preempted and `may_preempt` is false.
        """
        now = self._clock()
        self.waiting.promote_overdue(now, self.running)
        while self.waiting:
            places = Places(self.running)
            sequence = next_to_start(self.waiting, self.waiting.owners, places, self._token_budget)
            if sequence is None:
                break
            if self._free_rows and self._start(sequence):
                continue
            preempted = places.preemptible_for(sequence)
            if preempted is None:
                if now - sequence.arrival_time < AGEING_S:
                    self._backfill(sequence)
                break
            if not may_preempt:
                return False
            self._preempt(preempted)
        return True

    def _backfill(self, blocked: Sequence) -> None:
        """While `blocked` waits for pages, start one sequence of each other client that has none running."""
        if not self._free_rows:
            return
        places = Places(self.running)
        owners = [
            owner for owner in self.waiting.owners if owner != blocked.owner and not places.held_by(owner)
        ]
        while self._free_rows:
            sequence = next_to_start(self.waiting, owners, places, self._token_budget)
            if sequence is None or not self._start(sequence):
                return
            owners.remove(sequence.owner)

    def _start(self, sequence: Sequence) -> bool:
        """Give a waiting sequence a row and its longest cached prefix, or return False for lack of pages.

        It needs pages for its whole prompt, so that no prefill is wasted.
        """
        self._pool.reuse(sequence.cache, sequence.max_reusable)
        if not self._pool.reserve(sequence.cache, len(sequence.tokens)):
            self._pool.free(sequence.cache)
            return False
        if sequence.start_time is None and not sequence.num_generated:
            sequence.num_reused = sequence.cache.num_computed
        sequence.row = self._free_rows.pop()
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._grammars.start(sequence)
        return True

    def _estimate_prefill(self, sequence: Sequence) -> None:
        num_cached = self._pool.num_reusable(sequence.cache, sequence.max_reusable)
        sequence.num_to_prefill = len(sequence.tokens) - num_cached

    def _divide_budget(self) -> list[ScheduledSequence]:
        """Divide the token budget: one token for each running sequence, and the rest among the prompts.

        Returns the prefill chunks, then the decodes. A decode whose grammar has no mask yet is left out.
        """
        self._grammars.wait_for_masks(len(self.running))
        decodes = []
        wanted = {}  # by prompt, beyond its one token
        for sequence in self.running:
            if sequence.num_in_flight and sequence.max_left <= 0:
                continue  # the step in flight ends it
            lacks_mask = sequence.guide is not None and not sequence.guide.masks
            if sequence.is_decoding:
                if not lacks_mask:
                    decodes.append(ScheduledSequence(sequence, True, sequence.cache.num_computed, 1, True))
                continue
            # A prompt's last token waits until the grammar has said what may follow it.
            available = sequence.num_uncomputed - 1 if lacks_mask else sequence.num_uncomputed
            if available:
                wanted[sequence] = available - 1
        if not wanted:
            return decodes
        granted = divide_prefill(wanted, self._token_budget - len(self.running), self._token_budget)
        return [_prefill_chunk(sequence, 1 + granted[sequence]) for sequence in wanted] + decodes

    def _schedule_predictions(self, plan: StepPlan) -> None:
        """Take draft tokens from the request's `prediction`, for each decode whose reply is following it."""
        spare = EXTRA_TOKENS_PER_STEP
        for scheduled in plan.scheduled:
            sequence = scheduled.sequence
            if not sequence.prediction:
                continue
            limit = prediction_block_size(sequence.request, self._largest_block)
            if limit:
                plan.overlaps_next = False  # the host follows the prediction, so it must see every token
            if not limit or not scheduled.is_decode:
                continue
            tokens = sequence.prediction.propose(sequence.tokens, min(limit, self._largest_block + spare))
            size = self._reserve_draft_tokens(sequence, len(tokens))
            if size:
                scheduled.draft_source = DraftSource.PREDICTION
                scheduled.predicted_tokens = tokens[:size]
                scheduled.max_draft_tokens = size
                scheduled.num_draft_tokens = size
                spare -= max(size - self._largest_block, 0)

    def _schedule_drafts(self, speculator: Speculator, plan: StepPlan, in_flight: StepPlan | None) -> None:
        """Add draft tokens and the drafter's prefill to the plan, and reserve their pages.

        They never preempt a sequence. A proposal for which the drafter has no pages is dropped.
        """
        for scheduled in plan.decodes:
            if not scheduled.predicted_tokens:
                wanted = speculator.sizer.max_block_size(scheduled.sequence)
                scheduled.max_draft_tokens = self._reserve_draft_tokens(scheduled.sequence, wanted)
        speculator.sizer.plan(plan, self._num_decoding_soon())

        drafter = speculator.drafter
        if drafter:
            drafter.adapt_plan(plan, in_flight)
        if drafter and drafter.pages:
            spared = {scheduled.sequence for scheduled in plan.scheduled if scheduled.proposal}
            for scheduled in plan.scheduled:
                if scheduled.proposal and not drafter.pages.reserve(scheduled.proposal, spared):
                    scheduled.proposal = None

    def _num_decoding_soon(self) -> int:
        """Estimate how many sequences will decode together, counting the waiting that there is room for."""
        num_starting = len(self.waiting)
        free_pages = self._pool.size - self._pool.used
        if self.waiting.num_pages > free_pages:
            num_starting = num_starting * free_pages // self.waiting.num_pages
        return min(len(self.running) + num_starting, self._max_running)

    def _reserve_draft_tokens(self, sequence: Sequence, wanted: int) -> int:
        """Reserve the target's pages for up to `wanted` draft tokens. Returns how many there is room for."""
        wanted = min(wanted, sequence.max_left - 1)
        max_length = len(sequence.tokens) + sequence.num_in_flight
        if self._pool.reserve(sequence.cache, min(max_length + wanted, sequence.max_computed)):
            return wanted
        size = self._pool.max_reservable(sequence.cache) - max_length
        self._pool.reserve(sequence.cache, max_length + size)
        return size

    def _commit_sequence(self, output: SequenceOutput) -> None:
        """Append one sequence's new tokens, and bring its KV cache, the drafter's and its grammar up to date.

        It also cuts `output.tokens` at the end of the reply, and sets `output.finish_reason`.
        """
        scheduled = output.scheduled
        sequence = scheduled.sequence
        sequence.prompt_logprobs += output.prompt_logprobs
        if not scheduled.samples_token:
            return
        sequence.num_in_flight -= scheduled.max_new_tokens
        output.tokens, output.finish_reason = sequence.append(output.tokens)
        if output.finish_reason:
            sequence.cache.disregard_pending_pass()

        # The newest token has not been through the model.
        self._pool.commit(sequence.cache, max(len(sequence.tokens) - 1, output.old_length))
        if not sequence.num_in_flight:
            self._pool.trim(sequence.cache)
        drafter = self._speculator.drafter if self._speculator else None
        if drafter and drafter.pages:
            num_right = sum(grade(scheduled.proposal.tokens, output.tokens[:-1])) if scheduled.proposal else 0
            drafter.pages.commit(sequence, output.old_length + num_right)
        if sequence.guide and not output.finish_reason:
            sequence.guide.advance(output.tokens)

    def _preempt(self, sequence: Sequence) -> None:
        """Free a running sequence's pages, and put it at the front of the queue to be recomputed."""
        self._evict(sequence)
        self._estimate_prefill(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        sequence.num_preemptions += 1

    def _evict(self, sequence: Sequence) -> None:
        """Give back all that a running sequence holds: its pages, the drafter's, and its row."""
        if self._speculator:
            self._flush_to_drafter(self._speculator, sequence)
            self._speculator.release(sequence)
        self._pool.free(sequence.cache)
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        sequence.is_uploaded = False

    def _flush_to_drafter(self, speculator: Speculator, sequence: Sequence) -> None:
        """Have the drafter prefill a leaving sequence's buffered hidden states, before its row is reused."""
        drafter = speculator.drafter
        request = speculator.sizer.prefill.last_request(sequence) if speculator.sizer.prefill else None
        if drafter is None or request is None:
            return
        if drafter.pages is None or drafter.pages.reserve(request, spared=self.running):
            drafter.submit([request])


def _prefill_chunk(sequence: Sequence, size: int) -> ScheduledSequence:
    """Schedule the next `size` uncomputed tokens of a sequence. Only its last chunk samples a token."""
    start = sequence.cache.num_computed
    scheduled = ScheduledSequence(sequence, False, start, size, samples_token=size == sequence.num_uncomputed)
    if sequence.scores_prompt:  # less any tokens that were scored before a preemption
        scheduled.tokens_to_score = sequence.request.prompt[sequence.num_scored + 1 : start + size + 1]
    return scheduled
