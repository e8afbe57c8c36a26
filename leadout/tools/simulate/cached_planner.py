"""The real planner's decisions for a simulated target, computed once for each kind of step and cached."""

from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from operator import mul
from statistics import fmean
from typing import NamedTuple

from leadout.autoscale.load import bypass_costs
from leadout.policy.acceptance import NUM_CONFIDENCE_BINS, Acceptance, confidence_bin
from leadout.policy.admission import Forecast
from leadout.policy.allocation import StepModel
from leadout.policy.costs import CostCurve
from leadout.policy.planner import DraftPlan, Planner
from leadout.policy.request_view import RequestView
from leadout.tools.simulate.ahead import HIT_RATE, AheadDrafter
from leadout.tools.simulate.system import System

_DRAFTER_DUTY = 1 / 3  # the fraction of its time for which a speculating target occupies its drafter
_MIN_ACCEPTANCE = 0.001


class DraftedStep(NamedTuple):
    """What drafting amounts to in one step."""

    draft_tokens: float  # verified, as a mean over the drafting requests
    tokens_per_step: float  # generated, likewise
    draft_seconds: float


class CachedPlanner:
    """Plans and prices the steps of a target that is one of `targets_per_drafter` on its drafter.

    Callers round the arguments of the cached methods, so that similar steps share an entry.
    """

    def __init__(self, system: System, mean_reply_tokens: int, targets_per_drafter: int) -> None:
        profile = system.profile
        self._policy = system.policy
        self._draft_delay = profile.draft_delay
        self._mean_reply_tokens = mean_reply_tokens
        self.verify_cost = _cost_curve(
            profile.verify, profile.verify_per_attended, profile.verify_per_kv_token
        )
        unshared_draft_cost = _cost_curve(
            profile.draft, profile.draft_per_attended, profile.draft_per_kv_token
        )
        self.draft_cost = _shared_drafter_cost(unshared_draft_cost, targets_per_drafter)
        self.draft_cost.block_rows = profile.draft_block_rows
        self._ahead: AheadDrafter | None = None
        if system.drafts_ahead:
            self._ahead = AheadDrafter(unshared_draft_cost, targets_per_drafter)
            self.draft_cost = CostCurve.free()
            self._draft_delay = 0.0

        # For each position, given that those before it were accepted. The profile's last goes for the rest.
        max_block_size = system.policy.largest_block
        padded = profile.acceptance + profile.acceptance[-1:] * max_block_size
        self._acceptance = [max(probability, _MIN_ACCEPTANCE) for probability in padded[:max_block_size]]
        # The expected tokens that a step generates, for each block size from 0.
        self.tokens_per_step = list(accumulate(accumulate(self._acceptance, mul), initial=1.0))

        settings = system.settings
        self.forecast: Forecast | None = None
        if max_block_size:
            self.forecast = self._new_planner().forecast(self._target_pass(0, 0, 0), settings.max_num_seqs)
        self.bypass_costs = cache(
            partial(
                bypass_costs,
                self.verify_cost,
                max_num_seqs=settings.max_num_seqs,
                token_budget=settings.token_budget,
            )
        )
        self.verify_seconds = cache(self.verify_cost.seconds)
        self.draft_seconds = cache(self._draft_seconds)
        self.share_of_steps = cache(self._share_of_steps)
        self.should_draft = cache(self._should_draft)
        self.plan_drafts = cache(self._plan_drafts)

    def _draft_seconds(self, block_sizes: tuple[int, ...], context_length: int) -> float:
        """The time to draft one block of each of these sizes, in a batch."""
        if not any(block_sizes):
            return 0.0
        seconds = 0.0
        for position in range(max(block_sizes)):
            num_rows = sum(size > position for size in block_sizes)
            seconds += self.draft_cost.draft_seconds(position, num_rows, num_rows * context_length)
        return self._draft_delay + seconds

    def _share_of_steps(self, block_size: int, num_drafting: int, context_length: int) -> float:
        """The share of steps in which a request with a fixed block size has its block."""
        if self._ahead is None or not block_size:
            return 1.0
        step_s = self.verify_cost.seconds(num_drafting * (1 + block_size))
        return self._ahead.share_of_steps(block_size, num_drafting, context_length, step_s)

    def _should_draft(self, num_running: int, context_length: int, lag: int, tokens_left: int) -> bool:
        """Whether the planner would draft for a request whose drafter is `lag` tokens behind."""
        view = self._view(max(context_length, lag), lag, tokens_left)
        decode_pass = self._target_pass(num_running, num_running, context_length)
        plan = self._new_planner().plan([view] * num_running, decode_pass, decode_pass, stops_early=False)
        return any(plan.draft_sizes)

    def _plan_drafts(
        self, num_running: int, context_length: int, num_drafting: int, num_other_tokens: int
    ) -> DraftedStep:
        """Plan a step in which `num_drafting` requests draft, beside `num_other_tokens` in the same pass."""
        # The requests are spread evenly over the stages of a reply.
        views = []
        for stage in range(1, num_drafting + 1):
            tokens_left = max(self._mean_reply_tokens * stage // num_drafting, 1)
            views.append(self._view(context_length, 1, tokens_left))
        this_pass = self._target_pass(num_drafting + num_other_tokens, num_running, context_length)
        decode_pass = self._target_pass(num_running, num_running, context_length)

        planner = self._new_planner()
        if self._ahead:
            step_s = this_pass.plain_seconds
            limit = self._ahead.longest_block(num_drafting, context_length, step_s)
            views = [view._replace(draft_limit=min(view.draft_limit, limit)) for view in views]
            sizes = planner.plan(views, this_pass, decode_pass, stops_early=False).draft_sizes
            accepted = fmean(self.tokens_per_step[size] - 1 for size in sizes)
            return DraftedStep(HIT_RATE * fmean(sizes), 1 + HIT_RATE * accepted, draft_seconds=0.0)

        plan = planner.plan(views, this_pass, decode_pass, stops_early=True)
        drafted = _draft_lengths(plan, self._acceptance)
        confidences = [self._acceptance[:length] for length in drafted]
        verified = planner.resize_by_confidence(views, confidences, this_pass, plan.price)
        return DraftedStep(
            draft_tokens=fmean(verified),
            tokens_per_step=fmean(self.tokens_per_step[length] for length in verified),
            draft_seconds=self._draft_seconds(drafted, context_length),
        )

    def _new_planner(self) -> Planner:
        """A planner that has already learnt the acceptance and the length of a reply."""
        planner = Planner(self._policy.largest_block, self._policy.smallest_block, clock=lambda: 0.0)
        planner.drafted = _KnownAcceptance(self._acceptance)
        planner.note_reply(self._mean_reply_tokens)
        return planner

    def _view(self, context_length: int, lag: int, tokens_left: int) -> RequestView:
        """A request as the planner sees it, with average acceptance and nothing to copy from its context."""
        max_block_size = self._policy.largest_block
        return RequestView(max_block_size, context_length, lag, 0, tokens_left)

    def _target_pass(self, num_tokens: int, num_sequences: int, context_length: int) -> StepModel:
        """A forward pass of the target, before any draft token is added."""
        attended = num_tokens * context_length
        kv_tokens = num_sequences * context_length
        return StepModel(
            self.verify_cost, self.draft_cost, self._draft_delay, num_tokens, attended, kv_tokens
        )


class _KnownAcceptance(Acceptance):
    """Acceptance that is known exactly, of a drafter whose confidence in a draft token is that acceptance."""

    trust = 1.0

    def __init__(self, by_position: list[float]) -> None:
        self._by_position = by_position
        self._by_confidence = []
        for index in range(NUM_CONFIDENCE_BINS):
            in_bin = [probability for probability in by_position if confidence_bin(probability) == index]
            self._by_confidence.append(fmean(in_bin) if in_bin else 0.0)

    def by_position(self) -> list[float]:
        return self._by_position

    def by_confidence(self) -> list[float]:
        return self._by_confidence


def _draft_lengths(plan: DraftPlan, confidences: list[float]) -> tuple[int, ...]:
    """How many tokens a drafter with these confidences would draft for each request before it stops early."""
    lengths = [0] * len(plan.draft_sizes)
    while True:
        marginal_gains = [0.0] * len(plan.draft_sizes)
        for index, thresholds in plan.thresholds.items():
            if lengths[index] < plan.draft_sizes[index]:
                marginal_gains[index] = thresholds.marginal_gain(confidences[: lengths[index]])
        if sum(marginal_gains) < 1:  # together they do not pay for another draft pass
            return tuple(lengths)
        for index, gain in enumerate(marginal_gains):
            if gain:
                lengths[index] += 1


def _cost_curve(points: list[tuple[int, float]], per_attended: float, per_kv_token: float) -> CostCurve:
    """The curve through a profile's points. With no points, a pass takes no time."""
    points = points or [(1, 0.0)]
    sizes = [tokens for tokens, _ in points]
    times = [seconds for _, seconds in points]
    return CostCurve(sizes, times, per_attended, per_kv_token=per_kv_token)


def _shared_drafter_cost(cost: CostCurve, num_targets: int) -> CostCurve:
    """A drafter's cost as one of its targets sees it.

    A call waits out any batch in progress, and is then batched with the calls that came meanwhile.
    """
    num_others = num_targets - 1
    busy_probability = 1 - (1 - _DRAFTER_DUTY) ** num_others
    calls_per_batch = 1 + _DRAFTER_DUTY * num_others
    return replace(
        cost,
        times=[cost.seconds(round(size * calls_per_batch)) for size in cost.sizes],
        per_attended=cost.per_attended * calls_per_batch,
        per_kv_token=cost.per_kv_token * calls_per_batch,
        level=1 + busy_probability / 2,
    )
