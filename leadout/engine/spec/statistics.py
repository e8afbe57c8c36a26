"""Learns from each committed step: acceptance for the planner, and what speculation has cost and gained."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from leadout.engine.sequence import Sequence
from leadout.engine.spec.ngram import copied_tokens, copy_confidences
from leadout.engine.step_plan import DraftSource, ProposalRequest, SequenceOutput, StepOutput, StepPlan, grade
from leadout.policy.acceptance import Outcome
from leadout.policy.account import Account, Probe
from leadout.policy.allocation import StepModel
from leadout.policy.costs import CostCurve, Delay
from leadout.policy.payoff import Payoff, RecentStats, ServiceCounts
from leadout.policy.planner import MAX_LAG_IN_STEP, Planner

_FILLED = 0.5  # of the token budget. A pass with that much prefill has no rows to spare.


class _Moment(NamedTuple):
    time: float
    num_replies: int  # that had ended by then


class _Comparison(NamedTuple):
    """A step beside the same step in bypass."""

    verified: int  # draft tokens, like the next
    accepted: int
    token_s: float  # what bypass would spend on one more token
    extra_s: float  # how much longer the target's pass and the host took than in bypass


class SpeculationStats:
    """Feeds the planner's estimates and its account, and keeps the figures that the operator reads."""

    def __init__(
        self, planner: Planner, verify_costs: CostCurve, token_budget: int, clock: Callable[[], float]
    ) -> None:
        self._token_budget = token_budget
        self._planner = planner
        self._verify_costs = verify_costs
        self._clock = clock
        self.delay = Delay()  # of a call to the drafter, beyond its passes
        self.plain_overhead = Delay()  # of a step that does not call the drafter, beyond the target's pass
        self._drafting_overhead = Delay()  # of one that does, beyond that call too
        self.account = Account()
        self.recent = RecentStats()
        self._payoff = Payoff()
        self._service = ServiceCounts()

        self._steady: StepModel | None = None  # of the latest plan
        self._decoding_began: _Moment | None = None  # every step since then has had a decode
        self._probe_plan: StepPlan | None = None
        self._committed_at = clock()
        self._host_s = 0.0

    @property
    def drafting_delay_s(self) -> float:
        """What calling the drafter adds to a step beyond its passes: the hop, and the host's time."""
        return self.delay.seconds + max(self._drafting_overhead.seconds - self.plain_overhead.seconds, 0.0)

    def forget_drafter(self) -> None:
        """Start afresh on all that depends on the drafter's weights. Its costs do not."""
        self.account = Account()
        self._payoff = Payoff()
        self._service = ServiceCounts()

    def take_service_counts(self) -> ServiceCounts:
        """Return the counts since the last call, or since the drafter changed."""
        counts = self._service
        self._service = ServiceCounts()
        return counts

    def note_plan(self, plan: StepPlan, steady: StepModel) -> None:
        """Take note of the load, as a step is planned. `steady` is as in `Planner.plan`."""
        traffic = self._planner.traffic
        self._steady = steady
        if not plan.scheduled[-1].is_decode:
            self._decoding_began = None
        elif self._decoding_began is None:
            self._decoding_began = _Moment(self._clock(), traffic.num_replies)
        for scheduled in plan.scheduled:
            if scheduled.is_decode:
                return
            if scheduled.sequence.start_time is None and steady.tokens > 1:
                traffic.note_arrival(self._joins_decodes(scheduled.sequence))

    @contextmanager
    def host_timer(self) -> Iterator[None]:
        """Charge speculation with the host's time within, such as for planning or for the n-gram search."""
        started_at = self._clock()
        yield
        self._host_s += self._clock() - started_at

    def start_probe(self, plan: StepPlan, is_speculating: bool) -> Probe | None:
        """Return the kind of probe that a step should be, if one is due."""
        probe = self.account.start_probe(is_speculating)
        if probe:
            self._probe_plan = plan
        return probe

    def learn(self, step: StepOutput, drafter_costs: CostCurve | None) -> None:
        """Update the estimates, the account and the operator's figures from one step.

        `drafter_costs` is None if there is no drafter, so that all draft tokens come from n-gram matches.
        """
        now = self._clock()
        elapsed_s = now - self._committed_at  # the whole step if it decodes, since it followed another
        self._committed_at = now
        host_s = self._host_s
        self._host_s = 0.0
        drafting_s, prefill_s = self._time_drafter(step, drafter_costs) if drafter_costs else (0.0, 0.0)
        is_planned = all(request.sequence.request.decision.revisable for request in step.plan.proposals)
        if is_planned:
            self.account.invest(prefill_s)
        decodes = [output for output in step.sequences if output.scheduled.is_decode]
        if not decodes or self._steady is None:
            return
        with self.host_timer():
            self._grade(decodes)

        host_s = self._time_host(step, elapsed_s, host_s, is_drafting=drafting_s > 0)
        verified, accepted, token_s, extra_s = self._compare(step, decodes, self._steady, host_s)
        plain_s = len(decodes) * token_s
        spent_s = plain_s + extra_s + drafting_s
        gain_s = accepted * token_s - extra_s - drafting_s
        self.recent.note_step(len(decodes), verified, accepted, spent_s, spent_s + gain_s)
        if drafter_costs:
            self._payoff.note_step(spent_s, saved_s=gain_s - prefill_s if drafting_s else 0.0)

        if step.plan is self._probe_plan:
            self._probe_plan = None
            self.account.end_probe(gain_s - prefill_s)
        # A step with a fixed block size in it says nothing of the planner's choices.
        if not is_planned or any(_has_fixed_block(output) for output in decodes if output.num_verified):
            gain_s = 0.0
        progress = (1 + accepted / len(decodes)) / self._planner.traffic.typical_reply
        seconds = step.verifying_s + drafting_s + prefill_s
        self.account.note_step(seconds, self._steady.plain_seconds, gain_s, progress)

    def _joins_decodes(self, sequence: Sequence) -> bool:
        """Whether a sequence that is starting came after its batch began to decode, or replaces another."""
        began = self._decoding_began
        if began is None:
            return False
        return sequence.arrival_time > began.time or self._planner.traffic.num_replies > began.num_replies

    def _grade(self, decodes: list[SequenceOutput]) -> None:
        """Compare each source's tokens with the true ones, whether or not they were verified."""
        drafted = []
        copied = []
        for output in decodes:
            sequence = output.scheduled.sequence
            draft = sequence.draft
            proposal = output.scheduled.proposal
            if proposal and proposal.tokens:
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
            self._count_service(output, drafted[-1])
        self._planner.drafted.learn(drafted)
        self._planner.copied.learn(copied)

    def _count_service(self, output: SequenceOutput, drafted: Outcome) -> None:
        decision = output.scheduled.sequence.request.decision
        if not decision.revisable and not decision.block_size:
            return
        counts = self._service
        counts.decodes += 1
        accepted = max(len(output.tokens) - 1, 0)
        if output.scheduled.draft_source is DraftSource.DRAFTER:
            counts.drafter_tokens += accepted
        else:
            counts.other_tokens += accepted
        if drafted.hits:
            counts.graded_blocks += 1
            counts.right_blocks += drafted.hits[0]

    def _time_drafter(self, step: StepOutput, costs: CostCurve) -> tuple[float, float]:
        """Learn the delay of the step's call to the drafter, and return its (drafting, prefill) seconds."""
        requests = step.plan.proposals
        if not requests:
            return 0.0, 0.0
        if not any(request.block_size for request in requests):
            return 0.0, step.drafting_s
        expected_s = _expected_seconds(costs, requests)
        self.delay.observe(expected_s, step.drafting_s)
        behind = [
            request
            for request in requests
            if request.end - request.start > MAX_LAG_IN_STEP and not request.is_probe
        ]
        if not behind:
            return step.drafting_s, 0.0
        prefill_s = min(_prefill_seconds(costs, behind) - costs.prefill_seconds(1), step.drafting_s)
        prefill_s = max(prefill_s, 0.0)
        return step.drafting_s - prefill_s, prefill_s

    def _time_host(self, step: StepOutput, elapsed_s: float, host_s: float, is_drafting: bool) -> float:
        """Learn a step's overhead, and return the part of it that bypass would not have had.

        `host_s` is the host's time on speculation. On a GPU the device's work may have hidden it.
        """
        device_s = step.drafting_s + step.verifying_s
        exposed_s = min(host_s, max(elapsed_s - device_s, 0.0))
        if not is_drafting:
            self.plain_overhead.observe(device_s, elapsed_s - exposed_s)
            return exposed_s
        self._drafting_overhead.observe(device_s, elapsed_s)
        return max(exposed_s, self._drafting_overhead.seconds - self.plain_overhead.seconds)

    def _compare(
        self, step: StepOutput, decodes: list[SequenceOutput], steady: StepModel, host_s: float
    ) -> _Comparison:
        """Compare a step with bypass, by the time that its pass really took. It also updates the traffic."""
        tokens = 0
        attended = 0
        kv_tokens = 0
        for scheduled in step.plan.scheduled:
            tokens += scheduled.num_tokens
            attended += scheduled.num_tokens * (scheduled.start + scheduled.num_tokens // 2)
            kv_tokens += scheduled.start
        verified = 0
        accepted = 0
        draft_attended = 0
        for output in decodes:
            verified += output.num_verified
            accepted += max(len(output.tokens) - 1, 0)
            draft_attended += output.num_verified * output.old_length

        plain_pass_s = step.verifying_s
        if verified:
            # Only the ratio is the curve's, and `Probe.BYPASS` keeps that measured.
            plain_pass_s *= self._verify_costs.seconds(tokens, attended, kv_tokens)
            plain_pass_s /= self._verify_costs.seconds(
                tokens + verified, attended + draft_attended, kv_tokens
            )

        traffic = self._planner.traffic
        prefill_tokens = tokens - len(decodes)
        is_filled = prefill_tokens >= _FILLED * self._token_budget
        traffic.note_step(len(decodes), len(decodes) + accepted, is_filled)
        if is_filled:
            token_s = traffic.token_seconds(steady, 1 / steady.plain_rate)
        elif prefill_tokens:
            token_s = 1 / steady.plain_rate
        else:
            token_s = (plain_pass_s + self.plain_overhead.seconds) / len(decodes)
        return _Comparison(verified, accepted, token_s, step.verifying_s - plain_pass_s + host_s)


def _has_fixed_block(output: SequenceOutput) -> bool:
    return not output.scheduled.sequence.request.decision.revisable


def _prefill_seconds(costs: CostCurve, requests: list[ProposalRequest]) -> float:
    """The time of the drafter's pass that catches up on some requests."""
    tokens = 0
    attended = 0
    kv_tokens = 0
    for request in requests:
        count = request.end - request.start
        length = count if request.skips_prefix else request.end
        tokens += count
        attended += count * (length - count // 2)
        kv_tokens += length
    return costs.prefill_seconds(tokens, attended, kv_tokens)


def _expected_seconds(costs: CostCurve, requests: list[ProposalRequest]) -> float:
    """The time of the drafter's passes for some requests: catching up, and then drafting."""
    done = [request for request in requests if request.num_drafted or not request.block_size]
    seconds = _prefill_seconds(costs, done)
    # A drafter that goes token by token makes its first as it catches up.
    position = 0 if costs.block_rows else 1
    lengths = [request.end for request in done if request.num_drafted > position]
    while lengths:
        seconds += costs.draft_seconds(position, len(lengths), sum(lengths))
        position += 1
        lengths = [request.end for request in done if request.num_drafted > position]
    return seconds
