"""Speculation's part in a step: running the proposers around the target's pass, and learning from it."""

from collections.abc import Iterable
from dataclasses import replace

from leadout.engine.config import SpeculativeSettings
from leadout.engine.sequence import DraftState, Sequence
from leadout.engine.spec.block_sizes import BlockSizer
from leadout.engine.spec.hidden_states import HiddenStateBuffer
from leadout.engine.spec.ngram import NgramProposer
from leadout.engine.spec.proposer import Proposer
from leadout.engine.spec.statistics import SpeculationStats
from leadout.engine.step_plan import DraftSource, ProposalRequest, ScheduledSequence, StepOutput, StepPlan
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.model_runner import ModelRunner
from leadout.policy.costs import CostCurve
from leadout.policy.planner import Planner


class Speculator:
    """Gets each step's draft tokens from the drafter and the n-gram proposer, and learns from the results.

    The scheduler plans a step's blocks through `sizer`. `propose` is called before the target's pass,
    `after_target_pass` after it, and `learn` once the step is committed. With `method: ngram` there is no
    drafter.
    """

    def __init__(
        self,
        settings: SpeculativeSettings,
        token_budget: int,
        drafter: Proposer | None,
        batch: InputBatch,
        verify_costs: CostCurve,
    ) -> None:
        self.loaded_drafter = drafter
        self.drafter = drafter  # None while it is suspended
        self._ngram_proposer = NgramProposer(batch, settings.lookup_lengths)
        clock = batch.stream.clock
        self.planner = Planner(
            settings.num_speculative_tokens, settings.min_block_size, clock, has_drafter=drafter is not None
        )
        self.stats = SpeculationStats(self.planner, verify_costs, token_budget, clock)
        self.sizer = BlockSizer(settings, token_budget, self.planner, drafter, verify_costs, self.stats)
        self._copy_first = settings.copy_first
        self._largest_block = settings.num_speculative_tokens
        self._verify_costs = verify_costs

    @property
    def drafter_costs(self) -> CostCurve:
        return self.drafter.costs if self.drafter else CostCurve.free()

    @property
    def hidden_states(self) -> HiddenStateBuffer | None:
        return self.drafter.hidden_states if self.drafter else None

    def step_seconds(self, context: int) -> list[float]:
        """Predict one stream's time for a step with the drafter, in use or not, at each block size from 0."""
        assert self.loaded_drafter is not None
        drafting_s = 0.0
        seconds = []
        for size in range(self._largest_block + 1):
            verifying_s = self._verify_costs.seconds(1 + size, (1 + size) * context, context)
            delay_s = self.stats.drafting_delay_s if size else 0.0
            seconds.append(self.stats.plain_overhead.seconds + verifying_s + delay_s + drafting_s)
            drafting_s += self.loaded_drafter.costs.draft_seconds(size, 1, context)
        return seconds

    def attach(self, target: ModelRunner) -> None:
        """Capture the work that follows the passes of `target`, before the first of them."""
        self._ngram_proposer.attach(target)
        if self.hidden_states:
            self.hidden_states.attach(target)

    def propose(self, plan: StepPlan) -> dict[ScheduledSequence, list[int]]:
        """Launch the drafting for a step, and settle each block's size.

        Returns the blocks of the sequences that have a grammar, which the host must check.
        """
        decodes = plan.decodes
        if self.drafter:
            self._run_drafter(self.drafter, plan, decodes)
        copies = self._run_copier(decodes)

        guided = [
            scheduled for scheduled in decodes if scheduled.sequence.guide and scheduled.num_draft_tokens
        ]
        blocks = {}
        for scheduled in guided:
            if self.drafter and scheduled.proposal and scheduled.draft_source is DraftSource.DRAFTER:
                self.drafter.collect(plan.proposals)
                blocks[scheduled] = scheduled.proposal.tokens[: scheduled.num_draft_tokens]
            elif scheduled in copies:
                self._ngram_proposer.collect([copies[scheduled]])
                blocks[scheduled] = copies[scheduled].tokens
        return blocks

    def before_target_pass(self, plan: StepPlan) -> None:
        """Show the drafter a step whose blocks are settled, so that it can work while the target verifies."""
        if self.drafter:
            self.drafter.before_target_pass(plan)

    def after_target_pass(self, plan: StepPlan, target: ModelRunner) -> None:
        """Launch what comes after the target's pass: the n-gram search, and buffering its hidden states."""
        if self.drafter:
            self.drafter.after_target_pass(plan)
        if any(self._may_copy(scheduled.sequence) for scheduled in plan.scheduled):
            with self.stats.host_timer():
                self._ngram_proposer.match()
        if not self.hidden_states:
            return
        first_token = 0
        for scheduled in plan.scheduled:
            if scheduled.is_decode:
                break
            if scheduled.captures_hidden_states:
                self._buffer_chunk(self.hidden_states, scheduled, target, first_token)
            first_token += scheduled.num_tokens
        if any(scheduled.captures_hidden_states for scheduled in plan.decodes):
            num_tokens = sum(1 + scheduled.num_draft_tokens for scheduled in plan.decodes)
            self.hidden_states.store(target, range(first_token, first_token + num_tokens))

    def learn(self, step: StepOutput) -> None:
        """Update the statistics, and each sequence's draft state, once a step's tokens are committed."""
        self.stats.learn(step, self.drafter.costs if self.drafter else None)
        for output in step.sequences:
            sequence = output.scheduled.sequence
            sequence.draft.match_start = output.match_start
            sequence.draft.match_length = output.match_length
            if output.num_verified and output.scheduled.is_drafted:
                sequence.draft.has_drafted = True
            if self.sizer.prefill:
                self.sizer.prefill.commit(sequence)
        if self.drafter:
            self.drafter.after_commit(step)

    def release(self, sequence: Sequence) -> None:
        """Forget a sequence that is leaving the batch. If it is only preempted, it keeps its biases."""
        if self.drafter:
            self.drafter.release(sequence)
        if sequence.is_removed and sequence.num_generated > len(sequence.request.resumed) + 1:
            self.planner.note_reply(sequence.num_generated)
        sequence.draft = DraftState(
            drafter_bias=sequence.draft.drafter_bias, copy_bias=sequence.draft.copy_bias
        )

    def reset_drafter(self, running: Iterable[Sequence]) -> None:
        """Mark every running sequence as unseen by the drafter, because its process has been replaced."""
        if self.drafter:
            self.drafter.reset()
        for sequence in running:
            sequence.draft.num_prefilled = None
            sequence.draft.drafted_last_step = False

    def suspend_drafter(self, running: Iterable[Sequence]) -> None:
        """Go on as if there were no drafter, and have it forget every sequence. No step may be in flight."""
        if self.drafter:
            for sequence in running:
                self.drafter.release(sequence)
                sequence.draft = DraftState(copy_bias=sequence.draft.copy_bias)
            self.drafter.reset()
        self._use_drafter(None)

    def resume_drafter(self) -> None:
        """Draft again, knowing nothing of how well. No step may be in flight."""
        self._use_drafter(self.loaded_drafter)

    def _use_drafter(self, drafter: Proposer | None) -> None:
        self.drafter = drafter
        self.planner.forget_drafter(has_drafter=drafter is not None)
        self.stats.forget_drafter()
        self.sizer.use_drafter(drafter)

    def _run_drafter(self, drafter: Proposer, plan: StepPlan, decodes: list[ScheduledSequence]) -> None:
        """Submit the step's proposals to the drafter in one call, and cut each block to what was drafted.

        If the drafter `stops_early`, this waits for its confidences and chooses the block sizes again.
        """
        requests = plan.proposals
        if requests:
            drafter.submit(requests)
        for scheduled in decodes:
            proposal = scheduled.proposal
            num_drafted = proposal.num_drafted if proposal else 0
            is_tail_probe = proposal is not None and proposal.skips_prefix
            scheduled.sequence.draft.drafted_last_step = num_drafted > 0 and not is_tail_probe
            if scheduled.draft_source is DraftSource.DRAFTER:
                scheduled.num_draft_tokens = min(scheduled.num_draft_tokens, num_drafted)
        if drafter.stops_early:
            drafter.collect(requests)
            self.sizer.resize_by_confidence()

    def _run_copier(self, decodes: list[ScheduledSequence]) -> dict[ScheduledSequence, ProposalRequest]:
        """Launch n-gram drafting for the decodes that copy from their context, and return their requests."""
        copies = {
            scheduled: ProposalRequest(scheduled.sequence, 0, 0, scheduled.num_draft_tokens)
            for scheduled in decodes
            if scheduled.draft_source is DraftSource.CONTEXT and scheduled.num_draft_tokens
        }
        self._ngram_proposer.submit(list(copies.values()))
        for scheduled, request in copies.items():
            scheduled.num_draft_tokens = request.num_drafted
        return copies

    def _may_copy(self, sequence: Sequence) -> bool:
        """Whether a sequence might use n-gram drafting in a later step, and so needs its match found."""
        decision = sequence.request.decision
        if decision.revisable and self.stats.account.is_backed_off:
            return False
        if self.drafter:
            return self._copy_first and decision.revisable
        return decision.revisable or decision.block_size > 0

    def _buffer_chunk(
        self, buffer: HiddenStateBuffer, scheduled: ScheduledSequence, target: ModelRunner, first_token: int
    ) -> None:
        """Buffer the target's hidden states of a prefill chunk, which starts at `first_token` of its pass.

        The buffer holds only one window. If the drafter is to prefill the chunk, it is therefore run on each
        window before the next is stored. Otherwise only the last window is stored.
        """
        assert self.drafter is not None

        def store(start: int, end: int) -> None:
            if start < end:
                token = first_token + start - scheduled.start
                buffer.store(target, range(token, token + end - start))

        stored_end = max(scheduled.start, scheduled.end - buffer.window)
        request = scheduled.proposal
        if request:
            for start in range(request.start, request.end, buffer.window):
                end = min(start + buffer.window, request.end)
                store(max(start, scheduled.start), end)
                self.drafter.submit([replace(request, start=start, end=end)])
            stored_end = max(scheduled.start, request.end)
        store(stored_end, scheduled.end)
