"""Learns from each committed step: acceptance for the planner, and what speculation has cost and gained."""

from leadout.engine.spec.ngram import copied_tokens, copy_confidences
from leadout.engine.step_plan import ProposalRequest, SequenceOutput, StepOutput, grade
from leadout.policy.acceptance import Outcome
from leadout.policy.costs import CostCurve, Delay
from leadout.policy.payoff import Payoff, RecentStats
from leadout.policy.planner import Planner


class SpeculationStats:
    """Feeds the planner's estimates, and keeps the figures that the operator reads."""

    def __init__(self, planner: Planner, verify_costs: CostCurve) -> None:
        self._planner = planner
        self._verify_costs = verify_costs
        self.delay = Delay()
        self.recent = RecentStats()
        self._payoff = Payoff()

    def learn(self, step: StepOutput, drafter_costs: CostCurve | None) -> None:
        """Update the acceptance estimates, the drafter's delay and the operator's figures from one step.

        `drafter_costs` is None if there is no drafter, so that all draft tokens come from n-gram matches.
        """
        decodes = [output for output in step.sequences if output.scheduled.is_decode]
        if not decodes:
            return
        self._grade(decodes)
        drafting_s = self._time_drafter(step, drafter_costs) if drafter_costs else 0.0

        verified, accepted, spent_s, plain_s = self._counts_and_times(len(decodes), decodes, drafting_s)
        self.recent.note_step(len(decodes), verified, accepted, spent_s, plain_s)
        if drafter_costs:
            drafted = [output for output in decodes if output.scheduled.is_drafted]
            _, _, spent_s, plain_s = self._counts_and_times(len(decodes), drafted, drafting_s)
            self._payoff.note_step(spent_s, saved_s=plain_s - spent_s)

    def _grade(self, decodes: list[SequenceOutput]) -> None:
        """Compare each source's tokens with the true ones, whether or not they were verified."""
        drafted = []
        copied = []
        for output in decodes:
            sequence = output.scheduled.sequence
            draft = sequence.draft
            proposal = output.scheduled.proposal
            if proposal:
                drafted.append(
                    Outcome(draft.drafter_bias, proposal.confidences, grade(proposal.tokens, output.tokens))
                )
            else:
                drafted.append(Outcome(draft.drafter_bias, (), ()))
            if output.scheduled.could_copy and draft.match_length:
                size = min(len(output.tokens), output.scheduled.max_draft_tokens)
                hits = grade(copied_tokens(sequence, output.old_length, size), output.tokens)
                copied.append(Outcome(draft.copy_bias, copy_confidences(sequence, size), hits))
            else:
                copied.append(Outcome(draft.copy_bias, (), ()))
        self._planner.drafted.learn(drafted)
        self._planner.copied.learn(copied)

    def _time_drafter(self, step: StepOutput, costs: CostCurve) -> float:
        """Learn the delay of the step's call to the drafter, if it made one. Returns the call's seconds."""
        requests = step.plan.proposals
        if not any(request.block_size for request in requests):
            return 0.0
        self.delay.observe(_expected_seconds(costs, requests), step.drafting_s)
        if any(request.is_probe for request in requests):
            self._planner.note_probe(step.drafting_s)
        return step.drafting_s

    def _counts_and_times(
        self, num_decodes: int, outputs: list[SequenceOutput], drafting_s: float
    ) -> tuple[int, int, float, float]:
        """Return (verified, accepted, spent_s, plain_s) for `outputs`, in a step of `num_decodes` decodes.

        The first two count draft tokens. `spent_s` is the step's estimated time with those draft tokens, and
        `plain_s` is the time that plain decoding would take to generate as many tokens.
        """
        verified = sum(output.num_verified for output in outputs)
        accepted = sum(len(output.tokens) - 1 for output in outputs)
        spent_s = self._verify_costs.seconds(num_decodes + verified) + drafting_s
        plain_s = self._verify_costs.seconds(num_decodes) * (1 + accepted / num_decodes)
        return verified, accepted, spent_s, plain_s


def _expected_seconds(costs: CostCurve, requests: list[ProposalRequest]) -> float:
    """The time of the drafter's passes for some requests: catching up, and then drafting."""
    done = [request for request in requests if request.num_drafted or not request.block_size]
    tokens = sum(request.end - request.start for request in done)
    attended = sum(request.end**2 - request.start**2 for request in done) // 2
    seconds = costs.prefill_seconds(tokens, attended)
    # A drafter that goes token by token makes its first as it catches up.
    first_position = 0 if costs.block_rows else 1
    for position in range(first_position, max(request.num_drafted for request in requests)):
        seconds += costs.draft_seconds(position, sum(request.num_drafted > position for request in requests))
    return seconds
