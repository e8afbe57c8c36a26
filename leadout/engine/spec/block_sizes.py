"""Decides each decoding sequence's block: where its draft tokens come from, and how many there are."""

from dataclasses import replace
from typing import NamedTuple

from leadout.engine.config import SpeculativeSettings
from leadout.engine.sequence import Sequence
from leadout.engine.spec.drafter_prefill import (
    AheadPrefill,
    DrafterPrefill,
    HiddenStatePrefill,
    TokenPrefill,
)
from leadout.engine.spec.proposer import Proposer
from leadout.engine.spec.statistics import SpeculationStats
from leadout.engine.step_plan import DraftSource, ScheduledSequence, StepPlan
from leadout.policy.account import Probe
from leadout.policy.admission import Forecast
from leadout.policy.allocation import StepModel, StopThresholds
from leadout.policy.costs import CostCurve
from leadout.policy.first_token import gives_way_to_prompts
from leadout.policy.planner import DraftPlan, Planner
from leadout.policy.request_view import RequestView

# Estimates move slowly, so while the batch stays the same, one choice serves for so many steps.
_STEPS_PER_CHOICE = 4
_STEPS_PER_EMPTY_CHOICE = 16


class _Choice(NamedTuple):
    """A choice of the planner's, kept for the following steps."""

    situation: list[object]  # what must stay the same for it to hold
    plan: DraftPlan
    views: list[RequestView]
    last_step: int  # that it may serve


class _Planned(NamedTuple):
    """The sequences whose blocks the planner chose in this step, and its inputs, kept for resizing them."""

    scheduled: list[ScheduledSequence]
    views: list[RequestView]
    step: StepModel
    price: float


class BlockSizer:
    """Sets the source and size of each block in a step's plan.

    A request keeps the block size that it was admitted with, unless its decision is `revisable`. Then the
    planner chooses one in every step.
    """

    def __init__(
        self,
        settings: SpeculativeSettings,
        token_budget: int,
        planner: Planner,
        drafter: Proposer | None,
        verify_costs: CostCurve,
        stats: SpeculationStats,
    ) -> None:
        self._largest_block = settings.num_speculative_tokens
        self._copy_first = settings.copy_first
        self._planner = planner
        self._verify_costs = verify_costs
        self._no_draft_costs = CostCurve.free()
        self._stats = stats
        self._token_budget = token_budget
        self._num_steps = 0
        self.demand = 0  # requests that wanted the drafter in the last step
        self.use_drafter(drafter)

    def use_drafter(self, drafter: Proposer | None) -> None:
        """Plan for this drafter from the next step on. With none, blocks are copied from the context."""
        self._drafter = drafter
        self._copies = self._copy_first or drafter is None
        self.prefill = _prefill_for(drafter, self._token_budget, self._verify_costs) if drafter else None
        self._planned: _Planned | None = None
        self._choice: _Choice | None = None

    def max_block_size(self, sequence: Sequence) -> int:
        """Return the most draft tokens that a decoding sequence could use in this step.

        That is the block size that it was admitted with, unless the planner may revise it.
        """
        decision = sequence.request.decision
        return self._largest_block if decision.revisable else decision.block_size

    def plan(self, plan: StepPlan, num_decoding: int) -> None:
        """Set the source, the size and the proposal of each block, within the pages that are reserved.

        `num_decoding` is how many sequences will be decoding together once the prompts in hand are prefilled.
        """
        revisable = []
        for scheduled in plan.decodes:
            sequence = scheduled.sequence
            if scheduled.predicted_tokens:
                continue
            if sequence.guide and sequence.guide.tokens:
                scheduled.draft_source = DraftSource.GRAMMAR
                scheduled.num_draft_tokens = min(len(sequence.guide.tokens), scheduled.max_draft_tokens)
            elif sequence.request.decision.revisable:
                revisable.append(scheduled)
            elif self._drafter:
                self._ask_drafter(scheduled, scheduled.max_draft_tokens)
            else:
                scheduled.draft_source = DraftSource.CONTEXT
                scheduled.num_draft_tokens = scheduled.max_draft_tokens
                scheduled.could_copy = scheduled.max_draft_tokens > 0

        steady = self._steady_model(plan, num_decoding)
        self._stats.note_plan(plan, steady)
        can_pay = not steady.saturated and not self._stats.account.is_backed_off
        self._planned = None
        self._num_steps += 1
        if revisable and can_pay and not self._gives_way_to_prompts(plan):
            with self._stats.host_timer():
                self._set_planned_blocks(plan, revisable, steady)

        self.demand = sum(not request.is_probe for request in plan.proposals)
        if self.prefill:
            self.prefill.schedule(
                plan,
                drafting_can_pay=can_pay,
                is_worthwhile=lambda sequence: can_pay and self._is_prefill_worthwhile(sequence, steady),
            )

    def resize_by_confidence(self) -> None:
        """Choose the planned blocks' sizes again, now that the drafter's confidences are known."""
        planned = self._planned
        if planned is None or not any(scheduled.proposal for scheduled in planned.scheduled):
            return
        confidences = [
            scheduled.proposal.confidences if scheduled.proposal else [] for scheduled in planned.scheduled
        ]
        sizes = self._planner.resize_by_confidence(planned.views, confidences, planned.step, planned.price)
        for scheduled, block, size in zip(planned.scheduled, confidences, sizes, strict=True):
            scheduled.draft_source = DraftSource.DRAFTER if block else DraftSource.CONTEXT
            scheduled.num_draft_tokens = size

    def forecast(self, max_depth: int) -> Forecast:
        """The best block size for a typical request at each queue depth. There is none in a back-off."""
        forecast = self._planner.forecast(self._model(0, 0, 0), max_depth)
        if self._stats.account.is_backed_off:
            return forecast._replace(block_sizes=(), savings=())
        return forecast

    def _gives_way_to_prompts(self, plan: StepPlan) -> bool:
        """Whether this step's pass is left to its prompts, with no planned draft tokens."""
        prefills = [scheduled for scheduled in plan.scheduled if not scheduled.is_decode]
        prompt_tokens = sum(scheduled.sequence.num_uncomputed for scheduled in prefills)
        return gives_way_to_prompts(self._drafter is not None and self._drafter.works_ahead, prompt_tokens)

    def _is_prefill_worthwhile(self, sequence: Sequence, steady: StepModel) -> bool:
        # Its reply can share passes only with the prompts that come after its own.
        own_steps = sequence.num_uncomputed / self._token_budget
        after_prefill = replace(steady, prefill_steps=max(steady.prefill_steps - own_steps, 0.0))
        return self._planner.is_prefill_worthwhile(self._view(sequence, 0), after_prefill)

    def _set_planned_blocks(
        self, plan: StepPlan, revisable: list[ScheduledSequence], steady: StepModel
    ) -> None:
        """Have the planner choose the blocks of the `revisable` decodes, and write its choices to them."""
        probe = None
        if not steady.prefill_steps:
            is_speculating = self._choice is not None and not self._choice.plan.is_empty
            probe = self._stats.start_probe(plan, is_speculating)
        if probe is Probe.BYPASS:
            return
        step = self._step_model(plan)
        if probe is Probe.HOPEFUL:
            step = step.optimistic()
            steady = steady.optimistic()

        _, choice, views, _ = self._choose(revisable, step, steady, is_probe=probe is not None)
        for index, scheduled in enumerate(revisable):
            scheduled.could_copy = self._copies
            if choice.draft_sizes[index]:
                self._ask_drafter(scheduled, choice.draft_sizes[index], choice.thresholds.get(index))
            else:
                scheduled.draft_source = DraftSource.CONTEXT
                scheduled.num_draft_tokens = choice.copy_sizes[index]
        if self.prefill and choice.probe is not None:
            probed = revisable[choice.probe]
            probed.proposal = self.prefill.request_for(probed.sequence, 1, is_probe=True)
        self._planned = _Planned(revisable, views, step, choice.price)

    def _choose(
        self, revisable: list[ScheduledSequence], step: StepModel, steady: StepModel, is_probe: bool
    ) -> _Choice:
        """Return the last choice if it still holds, or a new one. The models are as in `Planner.plan`."""
        situation: list[object] = [step.tokens, steady.tokens]
        for scheduled in revisable:
            draft = scheduled.sequence.draft
            situation += (scheduled.sequence, scheduled.max_draft_tokens)
            situation += (draft.drafted_last_step, draft.match_length)
        last = self._choice
        if last and not is_probe and self._num_steps <= last.last_step and situation == last.situation:
            return last

        views = [self._view(scheduled.sequence, scheduled.max_draft_tokens) for scheduled in revisable]
        stops_early = self._drafter is not None and self._drafter.stops_early
        plan = self._planner.plan(views, step, steady, stops_early, may_probe=is_probe)
        if is_probe:
            lifetime = 1
        elif not plan.is_empty:
            lifetime = _STEPS_PER_CHOICE
        else:
            lifetime = _STEPS_PER_EMPTY_CHOICE
        self._choice = _Choice(situation, plan, views, self._num_steps + lifetime - 1)
        return self._choice

    def _ask_drafter(
        self, scheduled: ScheduledSequence, size: int, thresholds: StopThresholds | None = None
    ) -> None:
        """Give a decode a proposal for `size` draft tokens, if the drafter can draft for its sequence."""
        assert self.prefill is not None
        scheduled.proposal = self.prefill.request_for(scheduled.sequence, size) if size else None
        if scheduled.proposal:
            scheduled.proposal.thresholds = thresholds
            scheduled.num_draft_tokens = size

    def _view(self, sequence: Sequence, limit: int) -> RequestView:
        """The sequence as the planner sees it, if there is room for `limit` draft tokens."""
        draft = sequence.draft
        draft_limit = 0
        lag = 1
        if self.prefill and self.prefill.can_draft(sequence):
            draft_limit = limit
            if not draft.drafted_last_step:
                lag = max(len(sequence.tokens) - self.prefill.unprefilled(sequence).start, 1)
        return RequestView(
            draft_limit,
            len(sequence.tokens),
            lag,
            sequence.min_generated,
            sequence.max_left,
            limit if self._copies and draft.match_length else 0,
            draft.match_length,
            draft.drafter_bias.by_position,
            draft.drafter_bias.by_confidence,
            draft.copy_bias.by_confidence,
        )

    def _step_model(self, plan: StepPlan) -> StepModel:
        """Model a plan's step, with its prefill chunks and the draft tokens that are settled so far."""
        tokens = 0
        attended = 0
        kv_tokens = 0
        for scheduled in plan.scheduled:
            count = scheduled.num_tokens + scheduled.num_draft_tokens
            tokens += count
            attended += count * scheduled.start
            kv_tokens += scheduled.start
        return self._model(tokens, attended, kv_tokens)

    def _steady_model(self, plan: StepPlan, num_decoding: int) -> StepModel:
        """Model a step in which `num_decoding` sequences decode, once the prompts in hand are prefilled."""
        kv_tokens = 0
        prompt_tokens = 0
        last_prompt = 0
        for scheduled in plan.scheduled:
            sequence = scheduled.sequence
            kv_tokens += len(sequence.tokens)
            if not scheduled.is_decode:
                prompt_tokens += sequence.num_uncomputed
                last_prompt = len(sequence.tokens) - sequence.num_reused
        # Those that wait are taken to be like those that run.
        kv_tokens = kv_tokens * num_decoding // len(plan.scheduled)
        prompt_tokens += last_prompt * max(num_decoding - len(plan.scheduled), 0)
        return self._model(num_decoding, kv_tokens, kv_tokens, prompt_tokens / self._token_budget)

    def _model(self, tokens: int, attended: int, kv_tokens: int, prefill_steps: float = 0.0) -> StepModel:
        draft_costs = self._drafter.costs if self._drafter else self._no_draft_costs
        delay = 0.0 if self._drafter and self._drafter.works_ahead else self._stats.drafting_delay_s
        overhead = self._stats.plain_overhead.seconds
        return StepModel(
            self._verify_costs, draft_costs, delay, tokens, attended, kv_tokens, overhead, prefill_steps
        )


def _prefill_for(drafter: Proposer, token_budget: int, target_costs: CostCurve) -> DrafterPrefill:
    if drafter.works_ahead:
        return AheadPrefill(drafter)
    if drafter.hidden_states:
        return HiddenStatePrefill(drafter, drafter.hidden_states.window)
    return TokenPrefill(drafter, token_budget, target_costs)
