"""Plans a drafter's prefill, in chunks beside the target's, so that no step waits for a whole prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from leadout.engine.sequence import Sequence
from leadout.engine.spec.proposer import Proposer
from leadout.engine.step_plan import ProposalRequest, ScheduledSequence, StepPlan
from leadout.kernels.constants import PAGE_SIZE
from leadout.policy.costs import CostCurve
from leadout.policy.planner import PROBE_WINDOW

# How long a prompt chunk that both models prefill may pause other sequences, over one that bypasses.
_MAX_PAUSE_RATIO = 1.25


class DrafterPrefill(ABC):
    """Knows what the drafter has yet to see of each sequence, and adds its prefill to a step's plan."""

    def __init__(self, proposer: Proposer) -> None:
        self._proposer = proposer

    @abstractmethod
    def unprefilled(self, sequence: Sequence) -> range:
        """The positions that the drafter must take in before it drafts, of those that the host has seen."""

    @abstractmethod
    def request_for(
        self, sequence: Sequence, block_size: int, is_probe: bool = False
    ) -> ProposalRequest | None:
        """A request to catch up and draft, or None if the drafter cannot."""

    @abstractmethod
    def schedule(
        self, plan: StepPlan, drafting_can_pay: bool, is_worthwhile: Callable[[Sequence], bool]
    ) -> None:
        """Fit the plan's proposals to the drafter's budget, and add those that only prefill.

        `drafting_can_pay` is false while the batch is so large that no draft token could gain anything.
        `is_worthwhile` says whether a prompt that is left to the planner is likely to repay its prefill.
        """

    def can_draft(self, sequence: Sequence) -> bool:
        return True

    def commit(self, sequence: Sequence) -> None:
        """Update a sequence's draft state, after one of its steps has been committed."""
        return

    def last_request(self, sequence: Sequence) -> ProposalRequest | None:
        """The prefill, if any, that must be done before a sequence leaves the batch."""
        return None

    def _num_prefilled(self, sequence: Sequence) -> int:
        """Return how many of a sequence's tokens the drafter has prefilled, or has in its prefix cache."""
        if sequence.draft.num_prefilled is None:
            sequence.draft.num_prefilled = self._proposer.num_cached(sequence)
        return sequence.draft.num_prefilled


class TokenPrefill(DrafterPrefill):
    """Plans a draft model's prefill, of up to `token_budget` tokens a step, like the target's."""

    def __init__(self, proposer: Proposer, token_budget: int, target_costs: CostCurve) -> None:
        super().__init__(proposer)
        self._token_budget = token_budget
        self._target_costs = target_costs

    def unprefilled(self, sequence: Sequence) -> range:
        length = len(sequence.tokens)
        if sequence.draft.drafted_last_step:
            return range(length - 1, length)
        return range(min(self._num_prefilled(sequence), length - 1), length)

    def request_for(self, sequence: Sequence, block_size: int, is_probe: bool = False) -> ProposalRequest:
        unprefilled = self.unprefilled(sequence)
        skips_prefix = is_probe and len(unprefilled) > PROBE_WINDOW
        start = unprefilled.stop - PROBE_WINDOW if skips_prefix else unprefilled.start
        return ProposalRequest(
            sequence, start, unprefilled.stop, block_size, is_probe=is_probe, skips_prefix=skips_prefix
        )

    def schedule(
        self, plan: StepPlan, drafting_can_pay: bool, is_worthwhile: Callable[[Sequence], bool]
    ) -> None:
        budget = self._token_budget
        for scheduled in plan.scheduled:
            if scheduled.proposal and not scheduled.proposal.is_probe:
                budget -= self._fit_catch_up(scheduled, scheduled.proposal, budget)

        pauses_decodes = bool(plan.decodes)
        for scheduled in plan.scheduled:
            budget -= self._prefill_beside(scheduled, budget, pauses_decodes, is_worthwhile)

    def _prefill_beside(
        self,
        scheduled: ScheduledSequence,
        budget: int,
        pauses_decodes: bool,
        is_worthwhile: Callable[[Sequence], bool],
    ) -> int:
        """Add the drafter's prefill to one of the target's chunks, and return how much of `budget` it takes.

        If the step `pauses_decodes`, both chunks may be cut short.
        """
        sequence = scheduled.sequence
        decision = sequence.request.decision
        # A prompt's last chunk is left to the first draft pass, so that it does not delay the first token.
        if scheduled.samples_token or not (decision.block_size or decision.revisable):
            return 0
        start = self._num_prefilled(sequence)
        # A first draft pass that is sure to come can take the rest, which saves a pass. The planner would
        # count that rest against drafting.
        if not decision.revisable and len(sequence.tokens) - start <= self._token_budget:
            return 0
        end = min(scheduled.end, start + budget)
        if start >= end or (decision.revisable and not is_worthwhile(sequence)):
            return 0
        if pauses_decodes:
            fraction = self._fraction_within_pause(scheduled, start, end)
            scheduled.shorten(math.ceil(fraction * scheduled.num_tokens))
            end = min(scheduled.end, start + math.ceil(fraction * (end - start)))
        if start >= end:
            return 0
        scheduled.proposal = ProposalRequest(sequence, start, end)
        return end - start

    def _fraction_within_pause(self, chunk: ScheduledSequence, start: int, end: int) -> float:
        """How much to keep of the target's chunk, and of the drafter's from `start` to `end`, in one step."""
        target_s = self._target_costs.seconds(chunk.num_tokens, chunk.num_tokens * chunk.start)
        drafter_s = self._proposer.costs.seconds(end - start, (end - start) * start)
        allowed_s = _MAX_PAUSE_RATIO * target_s
        both_s = target_s + drafter_s
        return allowed_s / both_s if both_s > allowed_s > 0 else 1.0

    def _fit_catch_up(self, scheduled: ScheduledSequence, request: ProposalRequest, budget: int) -> int:
        """Fit a proposal's catch-up prefill into `budget` tokens, and return how many of them it takes.

        A sequence that is further behind than that only prefills in this step, and drafts in a later one.
        """
        behind = request.end - 1 - request.start
        if behind <= budget:
            return behind
        scheduled.num_draft_tokens = 0
        scheduled.proposal = (
            ProposalRequest(request.sequence, request.start, request.start + budget) if budget else None
        )
        return budget


class AheadPrefill(DrafterPrefill):
    """Chooses the sequences that a drafter which `works_ahead` is told of. It plans its own prefill."""

    def unprefilled(self, sequence: Sequence) -> range:
        length = len(sequence.tokens)
        return range(length - 1, length)

    def request_for(self, sequence: Sequence, block_size: int, is_probe: bool = False) -> ProposalRequest:
        unprefilled = self.unprefilled(sequence)
        return ProposalRequest(sequence, unprefilled.start, unprefilled.stop, block_size, is_probe=is_probe)

    def schedule(
        self, plan: StepPlan, drafting_can_pay: bool, is_worthwhile: Callable[[Sequence], bool]
    ) -> None:
        for scheduled in plan.scheduled:
            sequence = scheduled.sequence
            decision = sequence.request.decision
            scheduled.drafts_ahead = drafting_can_pay if decision.revisable else decision.block_size > 0
            # A probe costs the target nothing, so each block that goes unused is graded as one.
            is_plain = scheduled.is_decode and not scheduled.num_draft_tokens and not scheduled.proposal
            if scheduled.drafts_ahead and decision.revisable and is_plain:
                scheduled.proposal = self.request_for(sequence, 1, is_probe=True)


class HiddenStatePrefill(DrafterPrefill):
    """Plans the prefill of a drafter that reads the target's hidden states, of which a `window` is buffered.

    The prompt of a request that was admitted to speculate goes to the drafter before the buffer overflows.
    Any other stretch that leaves the buffer is lost to it.
    """

    def __init__(self, proposer: Proposer, window: int) -> None:
        super().__init__(proposer)
        self._window = window

    def can_draft(self, sequence: Sequence) -> bool:
        start = sequence.draft.hidden_states_start
        return start is not None and (sequence.num_in_flight > 0 or start < sequence.cache.num_computed)

    def unprefilled(self, sequence: Sequence) -> range:
        end = sequence.cache.num_computed
        start = sequence.draft.hidden_states_start
        if start is None:
            return range(end, end)
        return range(min(max(self._num_prefilled(sequence), start, end - self._window), end), end)

    def request_for(
        self, sequence: Sequence, block_size: int, is_probe: bool = False
    ) -> ProposalRequest | None:
        if not self.can_draft(sequence):
            return None
        unprefilled = self.unprefilled(sequence)
        return ProposalRequest(sequence, unprefilled.start, unprefilled.stop, block_size, is_probe=is_probe)

    def schedule(
        self, plan: StepPlan, drafting_can_pay: bool, is_worthwhile: Callable[[Sequence], bool]
    ) -> None:
        for scheduled in plan.scheduled:
            sequence = scheduled.sequence
            draft = sequence.draft
            decision = sequence.request.decision
            draft.is_capturing = drafting_can_pay if decision.revisable else decision.block_size > 0
            scheduled.captures_hidden_states = draft.is_capturing
            if not draft.is_capturing:
                draft.hidden_states_start = None
                continue
            # With a step in flight, only its commit tells where this step starts.
            if not sequence.num_in_flight:
                self.commit(sequence)
            if not scheduled.proposal and self._drafter_lacks_prompt(sequence):
                scheduled.proposal = self._prefill_before_overflow(scheduled)

    def commit(self, sequence: Sequence) -> None:
        """Record the position from which hidden states are buffered, if capturing has just begun."""
        draft = sequence.draft
        if draft.is_capturing and draft.hidden_states_start is None:
            draft.hidden_states_start = sequence.cache.num_computed

    def last_request(self, sequence: Sequence) -> ProposalRequest | None:
        """Return the prefill that completes the drafter's last full pages of a leaving sequence, if any.

        A page that the target has cached and the drafter has not would be a gap when the prefix is next used,
        since the target computes no hidden states for a cached prefix.
        """
        is_preempted = not sequence.is_removed
        is_wanted = sequence.draft.has_drafted or (is_preempted and self._drafter_lacks_prompt(sequence))
        unprefilled = self.unprefilled(sequence)
        if (
            self._proposer.keeps_kv_cache
            and is_wanted
            and unprefilled.start // PAGE_SIZE < unprefilled.stop // PAGE_SIZE
        ):
            return _prefill_request(sequence, unprefilled.start, unprefilled.stop)
        return None

    def _drafter_lacks_prompt(self, sequence: Sequence) -> bool:
        """Whether the sequence was admitted to speculate, and the drafter lacks some of its prompt."""
        request = sequence.request
        is_admitted = self._proposer.keeps_kv_cache and request.decision.block_size > 0
        return is_admitted and self.unprefilled(sequence).start < len(request.prompt)

    def _prefill_before_overflow(self, scheduled: ScheduledSequence) -> ProposalRequest | None:
        """The prefill that empties the buffer, if this step would otherwise overwrite unprefilled states."""
        sequence = scheduled.sequence
        unprefilled = self.unprefilled(sequence)
        added = sequence.num_in_flight + scheduled.num_tokens + scheduled.max_draft_tokens
        if len(unprefilled) + added <= self._window:
            return None
        if scheduled.is_decode:
            return _prefill_request(sequence, unprefilled.start, unprefilled.stop)
        return _prefill_request(sequence, unprefilled.start, scheduled.end, follows_target=True)


def _prefill_request(
    sequence: Sequence, start: int, end: int, follows_target: bool = False
) -> ProposalRequest | None:
    """Return a request to prefill from `start` up to `end`, or None if that is empty.

    It stops short of the newest token's position. The first draft pass takes the hidden state before that
    token, together with the token.
    """
    end = min(end, len(sequence.tokens) - 1)
    if end <= start:
        return None
    return ProposalRequest(sequence, start, end, follows_target=follows_target)
