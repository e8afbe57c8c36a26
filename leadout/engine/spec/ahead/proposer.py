"""The target's end of drafting ahead: it tells the drafter of each step, and picks from what comes back."""

import logging
import math
from itertools import count
from weakref import WeakValueDictionary

from leadout.engine.sequence import Sequence
from leadout.engine.spec.ahead.messages import AheadClient, AheadRequest, Blocks, DraftRound
from leadout.engine.spec.ahead.picking import pick_on_device
from leadout.engine.spec.ahead.tickets import SentRound, Ticket
from leadout.engine.spec.ahead.timing import StepTimer
from leadout.engine.spec.ngram import copied_tokens
from leadout.engine.spec.proposer import Proposer
from leadout.engine.spec.remote import COOL_DOWN_S, timeout_for
from leadout.engine.step_plan import DraftSource, ProposalRequest, ScheduledSequence, StepOutput, StepPlan
from leadout.engine.worker.input_batch import InputBatch
from leadout.policy.costs import CostCurve

logger = logging.getLogger(__name__)

_IDLE_S = 0.002  # the longest sleep when every sequence is sitting out, so that new requests are soon seen
_OTHER_CONFIDENCE = 0.75  # in a draft token that the drafter did not make
_MAX_UNANSWERED = 2  # rounds, after which the host stops expecting an answer in time


class AheadProposer(Proposer):
    """Gets its draft tokens from a drafter that prepares them while the target verifies.

    The device never waits for it. A sequence whose block is not there gets no draft tokens in that step,
    unless its block size is fixed. Then it sits out until the block is, or until the drafter times out.

    With a step in flight, the host puts off launching the next until the drafter's last answer has come, or
    until the step in flight is about to end. The device then picks the blocks.
    """

    works_ahead = True

    def __init__(self, client: AheadClient, batch: InputBatch) -> None:
        self.client = client
        self.costs = CostCurve.free()
        self._batch = batch
        self._clock = batch.stream.clock
        self._timer = StepTimer()

        self._round_ids = count()
        self._rounds: WeakValueDictionary[int, SentRound] = WeakValueDictionary()  # kept by their tickets
        self._tickets: dict[Sequence, Ticket] = {}
        self._announced: set[Sequence] = set()  # the drafter has been sent their prompts
        self._num_unanswered = 0  # rounds since the drafter was last heard from
        self._cool_down_ends_at: float | None = None  # set from a timeout until the drafter is back

        self._follows_step_in_flight = False  # true of the step that is being launched
        self._queued: StepPlan | None = None  # launched, and behind another step on the device
        self._picked_at: float | None = None

    def adapt_plan(self, plan: StepPlan, in_flight: StepPlan | None) -> None:
        """Take out the sequences of a fixed block size whose blocks are not ready."""
        self._follows_step_in_flight = in_flight is not None
        self._receive(0.0)
        fixed = [scheduled for scheduled in plan.scheduled if _has_fixed_block_size(scheduled)]
        if not fixed or not self._is_worth_waiting_for():
            return
        plan.overlaps_next = False  # the host must see an outcome to know whether its block is ready
        waiting = [scheduled for scheduled in fixed if self._must_sit_out(scheduled)]
        if len(waiting) == len(plan.scheduled) and in_flight is None:
            self._receive(_IDLE_S)
            waiting = [scheduled for scheduled in waiting if self._must_sit_out(scheduled)]
        for scheduled in waiting:
            plan.scheduled.remove(scheduled)

    def submit(self, requests: list[ProposalRequest]) -> None:
        seen = [request for request in requests if not request.sequence.num_in_flight]
        # A probe's tokens are not verified, so it can wait until the host has seen its outcome.
        unseen = [request for request in requests if request.sequence.num_in_flight and not request.is_probe]
        if unseen:
            self._pick_on_device(unseen)
        for request in seen:
            self._pick_on_host(request)
        self._batch.upload_drafts(
            {request.sequence: request.tokens for request in seen if request.tokens and not request.is_probe}
        )

    def collect(self, requests: list[ProposalRequest]) -> None:
        """Do nothing. A request is filled in as soon as the host has seen the tokens that it follows."""

    def before_target_pass(self, plan: StepPlan) -> None:
        """Send new prompts at once, and the step's round too unless another step is to run first."""
        self._announce(plan)
        if self._follows_step_in_flight:
            self._queued = plan
        else:
            self._send_step(plan, self._clock(), ended=set())

    def after_target_pass(self, plan: StepPlan) -> None:
        if self._picked_at is not None:
            self._timer.note_launch(self._clock() - self._picked_at)
            self._picked_at = None

    def after_commit(self, step: StepOutput) -> None:
        """Repeat the device's picks for the step that has now started, and send that step's round."""
        self._timer.note_step(step)
        plan = self._queued
        self._queued = None
        if plan is None:
            return
        self._receive(0.0)
        for request in plan.proposals:
            if not request.tokens:
                self._pick_on_host(request, as_picked=not request.is_probe)
        ended = {output.scheduled.sequence for output in step.sequences if output.finish_reason}
        self._send_step(plan, step.collected_at, ended)

    def release(self, sequence: Sequence) -> None:
        self._tickets.pop(sequence, None)
        self._announced.discard(sequence)
        self.client.release(sequence.request.id)

    def reset(self) -> None:
        # Tickets stay, since a step in flight may have picked from them. No more answers will come, though.
        for sent in self._rounds.values():
            sent.is_verifying = True
            sent.blocks = sent.blocks._replace(is_final=True) if sent.blocks else Blocks.none(-1)
        self._announced.clear()
        self._num_unanswered = 0
        self._cool_down_ends_at = None

    def _pick_on_device(self, requests: list[ProposalRequest]) -> None:
        """Queue the picking for sequences that have a step in flight, once their round is in or is due."""
        tickets = {}
        for request in requests:
            ticket = self._tickets.get(request.sequence)
            if ticket and ticket.round.is_verifying and ticket.length == len(request.sequence.tokens):
                tickets[request] = ticket
        for sent in {ticket.round for ticket in tickets.values()}:
            self._receive_until_due(sent)
            self._picked_at = self._clock()
            if sent.blocks is None or not sent.blocks.block_size:
                continue
            with_branches = set(sent.blocks.request_indices.tolist())
            rows = {}
            for request, ticket in tickets.items():
                if ticket.round is sent and ticket.request_index in with_branches:
                    request.num_drafted = min(request.block_size, sent.blocks.block_size)
                    rows[ticket.request_index] = request.sequence.row
            if rows:
                sent.picked_from = sent.blocks
                pick_on_device(self._batch, sent.blocks, rows)

    def _pick_on_host(self, request: ProposalRequest, as_picked: bool = False) -> None:
        """Fill in a request with the block for its sequence's latest outcome, or with the device's pick."""
        size = request.num_drafted if as_picked else request.block_size
        ticket = self._tickets.get(request.sequence)
        block = ticket.find_block(request.sequence.tokens, as_picked) if ticket else None
        if block:
            request.tokens = block.tokens[:size]
            request.confidences = block.confidences[:size]
        request.num_drafted = len(request.tokens)

    def _must_sit_out(self, scheduled: ScheduledSequence) -> bool:
        """Whether a sequence's block is still to come. If none is on its way, this asks for one."""
        sequence = scheduled.sequence
        request = scheduled.proposal
        if request is None or self._cool_down_ends_at is not None:
            return False
        if sequence.num_in_flight:
            return True
        ticket = self._tickets.get(sequence)
        if ticket:
            sent = ticket.round
            found = ticket.find_block(sequence.tokens)
            if found and len(found.tokens) >= request.block_size:
                return False
            was_asked_for = not sent.is_verifying and ticket.length == len(sequence.tokens)
            if was_asked_for and sent.is_final:  # the drafter has no room for more
                return False
            if was_asked_for or (found and not sent.is_final):
                return not self._check_timeout(sent)
        size = request.block_size
        self._send({sequence: _message(sequence, [])}, size, size, math.inf, is_verifying=False)
        return True

    def _check_timeout(self, sent: SentRound) -> bool:
        """Return whether a round has timed out. If so, nothing waits for the drafter until it is back."""
        now = self._clock()
        if now < sent.times_out_at:
            return False
        logger.warning("The drafter is late. Requests with a fixed block size go on without it for now.")
        self._cool_down_ends_at = now + COOL_DOWN_S
        return True

    def _is_worth_waiting_for(self) -> bool:
        """Whether there is a drafter, which has not timed out or has been answering again for a while."""
        has_cooled_down = self._cool_down_ends_at is not None and self._clock() >= self._cool_down_ends_at
        if has_cooled_down and self._num_unanswered <= _MAX_UNANSWERED:
            self._cool_down_ends_at = None
        return self.client.is_connected and self._cool_down_ends_at is None

    def _announce(self, plan: StepPlan) -> None:
        """Have the drafter prefill the prompts that the target has just begun on."""
        new = [
            scheduled.sequence
            for scheduled in plan.scheduled
            if scheduled.drafts_ahead
            and not scheduled.is_decode
            and scheduled.sequence not in self._announced
        ]
        if new and self._can_send():
            self._announced.update(new)
            self.client.send(DraftRound(-1, [_message(sequence, []) for sequence in new], block_size=0))

    def _send_step(self, plan: StepPlan, started_at: float, ended: set[Sequence]) -> None:
        """Send the round for a step that has started. `ended` are sequences that the step before finished."""
        requests = {}
        block_size = 0
        min_block_size = 0
        for scheduled in plan.scheduled:
            sequence = scheduled.sequence
            if not scheduled.drafts_ahead or not scheduled.samples_token:
                continue
            # After this step, a block needs room for one draft token and one of the target's own.
            has_room = sequence.request.max_tokens - sequence.num_generated > 2
            if sequence.is_removed or sequence in ended or not has_room:
                continue
            requests[sequence] = _message(sequence, _verified_block(scheduled), scheduled.proposal)
            size = self._next_block_size(scheduled)
            block_size = max(block_size, size)
            if _has_fixed_block_size(scheduled):
                min_block_size = max(min_block_size, size)
        if requests and self._can_send():
            pick_at = self._timer.pick_time(plan, started_at)
            self._send(requests, block_size, min_block_size, pick_at, is_verifying=True)

    def _next_block_size(self, scheduled: ScheduledSequence) -> int:
        """How many draft tokens a sequence will probably want after this step."""
        decision = scheduled.sequence.request.decision
        if not decision.revisable:
            return decision.block_size
        if scheduled.proposal:
            return scheduled.proposal.block_size
        return self._batch.largest_block

    def _can_send(self) -> bool:
        return self.client.is_connected and not self.client.is_backed_up

    def _send(
        self,
        requests: dict[Sequence, AheadRequest],
        block_size: int,
        min_block_size: int,
        pick_at: float,
        is_verifying: bool,
    ) -> None:
        """Send a round, and give each of its sequences a ticket for it."""
        now = self._clock()
        round_id = next(self._round_ids)
        messages = list(requests.values())
        self.client.send(
            DraftRound(round_id, messages, block_size, min_block_size, pick_at - now, is_verifying)
        )

        # At worst, the drafter has the longest of them to prefill first.
        longest = max(len(sequence.tokens) for sequence in requests)
        costs = self.client.costs
        expected_s = costs.seconds(longest, longest**2 // 2) + block_size * costs.seconds(len(requests))
        sent = SentRound(is_verifying, pick_at, now + timeout_for(expected_s))
        self._rounds[round_id] = sent
        self._num_unanswered += 1
        for index, sequence in enumerate(requests):
            self._tickets[sequence] = Ticket(sent, index, len(sequence.tokens))

    def _receive_until_due(self, sent: SentRound) -> None:
        """Read answers until a round's last has come, or the device is about to need its blocks."""
        self._receive(0.0)
        while not sent.is_final and self._num_unanswered <= _MAX_UNANSWERED and self.client.is_connected:
            seconds_left = sent.pick_at - self._clock()
            if not 0 < seconds_left < math.inf:
                return
            self._receive(seconds_left)

    def _receive(self, timeout_s: float) -> None:
        """Give each answer that has come to its round."""
        for blocks in self.client.receive(timeout_s):
            self._num_unanswered = 0
            sent = self._rounds.get(blocks.round_id)
            if sent:
                sent.note_answer(blocks)


def _has_fixed_block_size(scheduled: ScheduledSequence) -> bool:
    """Whether a sequence gains tokens in this step, and drafts with a size that the planner cannot change."""
    is_revisable = scheduled.sequence.request.decision.revisable
    return scheduled.drafts_ahead and scheduled.samples_token and not is_revisable


def _verified_block(scheduled: ScheduledSequence) -> list[int]:
    """The draft tokens that a step verifies for a sequence, once the host has seen the step before."""
    sequence = scheduled.sequence
    size = scheduled.num_draft_tokens
    if not size:
        return []
    if sequence.guide:
        return sequence.guide.tokens[:size]
    if scheduled.predicted_tokens:
        return scheduled.predicted_tokens
    if scheduled.draft_source is DraftSource.CONTEXT:
        return copied_tokens(sequence, len(sequence.tokens), size) if sequence.draft.match_length else []
    return scheduled.proposal.tokens[:size] if scheduled.proposal else []


def _message(sequence: Sequence, block: list[int], proposal: ProposalRequest | None = None) -> AheadRequest:
    """Describe a sequence and the block that is being verified for it, which may be the `proposal`'s."""
    if proposal and proposal.tokens[: len(block)] == block:
        confidences = proposal.confidences[: len(block)]
    else:
        confidences = [_OTHER_CONFIDENCE] * len(block)
    request = sequence.request
    return AheadRequest(
        request.id,
        sequence.tokens,
        block,
        confidences,
        request.sampling,
        request.cache_salt,
        request.logits_options,
    )
