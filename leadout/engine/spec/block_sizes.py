"""Decides each decoding sequence's block: where its draft tokens come from, and how many there are."""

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
from leadout.engine.step_plan import DraftSource, ScheduledSequence, StepPlan
from leadout.policy.admission import Forecast
from leadout.policy.allocation import StepModel, StopThresholds
from leadout.policy.costs import CostCurve, Delay
from leadout.policy.planner import Planner, RequestView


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
        delay: Delay,
    ) -> None:
        self._largest_block = settings.num_speculative_tokens
        self._copies = settings.copy_first or drafter is None
        self._planner = planner
        self._drafter = drafter
        self._verify_costs = verify_costs
        self._delay = delay
        self.prefill = _prefill_for(drafter, token_budget, verify_costs) if drafter else None
        self._planned: _Planned | None = None
        self.demand = 0  # requests that wanted the drafter in the last step

    def max_block_size(self, sequence: Sequence) -> int:
        """Return the most draft tokens that a decoding sequence could use in this step.

        That is the block size that it was admitted with, unless the planner may revise it, which it may from
        the second decode on.
        """
        decision = sequence.request.decision
        if decision.revisable and sequence.min_generated > 1:
            return self._largest_block
        return decision.block_size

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

        step = self._step_model(plan, counts_all_tokens=True)
        steady = self._step_model(plan, counts_all_tokens=False).resized(num_decoding)
        self._planned = None
        if revisable and not steady.saturated:
            self._set_planned_blocks(revisable, step, steady)

        self.demand = sum(not request.is_probe for request in plan.proposals)
        if self.prefill:
            self.prefill.schedule(
                plan,
                drafting_can_pay=not steady.saturated,
                is_worthwhile=lambda sequence: self._planner.is_prefill_worthwhile(
                    self._view(sequence, 0), steady
                ),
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
        """The best block size for a typical request at each queue depth."""
        return self._planner.forecast(self._step_model(StepPlan(), counts_all_tokens=True), max_depth)

    def _set_planned_blocks(
        self, revisable: list[ScheduledSequence], step: StepModel, steady: StepModel
    ) -> None:
        """Have the planner choose the blocks of the `revisable` decodes, and write its choices to them.

        `step` and `steady` are as in `Planner.plan`.
        """
        views = [self._view(scheduled.sequence, scheduled.max_draft_tokens) for scheduled in revisable]
        stops_early = self._drafter is not None and self._drafter.stops_early
        choice = self._planner.plan(views, step, steady, stops_early)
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

    def _step_model(self, plan: StepPlan, counts_all_tokens: bool) -> StepModel:
        """Build the cost model of a plan's step, to which the planner adds draft tokens.

        With `counts_all_tokens`, the target's pass has the prefill chunks and the draft tokens that are
        settled so far. Without, it has one token for each sequence, as when all of them decode.
        """
        tokens = 0
        attended = 0
        for scheduled in plan.scheduled:
            count = scheduled.num_tokens + scheduled.num_draft_tokens if counts_all_tokens else 1
            tokens += count
            attended += count * scheduled.start
        draft_costs = self._drafter.costs if self._drafter else CostCurve.free()
        return StepModel(self._verify_costs, draft_costs, self._delay.seconds, tokens, attended)


def _prefill_for(drafter: Proposer, token_budget: int, target_costs: CostCurve) -> DrafterPrefill:
    if drafter.works_ahead:
        return AheadPrefill(drafter)
    if drafter.hidden_states:
        return HiddenStatePrefill(drafter, drafter.hidden_states.window)
    return TokenPrefill(drafter, token_budget, target_costs)
