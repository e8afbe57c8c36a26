"""A simulated target.

It does not run step by step. It advances by stretches of steps that all have the same batch, and in each of
those steps a request generates its expected number of tokens, which may be fractional.
"""

import math
from collections import deque
from dataclasses import dataclass
from functools import cache

from leadout.autoscale.load import TargetLoad, TrafficMeter, drafter_saving
from leadout.policy.admission import Arrival, Decision
from leadout.policy.first_token import LONG_PROMPT_TOKENS, gives_way_to_prompts
from leadout.tools.simulate.cached_planner import CachedPlanner
from leadout.tools.simulate.system import System
from leadout.tools.simulate.trace import TraceRequest

_CAUGHT_UP = math.inf  # as `drafter_tokens`, while the drafter drafts every step
_ENDLESS_REPLY = 1 << 20  # tokens
_EPSILON = 1e-6  # tokens; a remainder below this is rounding error
_MAX_STRETCH_STEPS = 64  # since attention costs more as contexts grow


@dataclass(eq=False, slots=True)
class SimulatedSequence:
    """One request's progress on a simulated target."""

    request: TraceRequest
    decision: Decision
    final_length: int  # of its prompt and its whole reply
    prefill_left: int  # prompt tokens
    reply_left: float  # tokens
    drafter_tokens: float = 0.0  # that the drafter has in its KV cache
    tokens_per_step: float = 1.0
    first_token_time: float = 0.0

    @property
    def length(self) -> float:
        """The tokens of its prompt and of its reply so far."""
        return self.final_length - self.reply_left

    @property
    def drafter_lag(self) -> int:
        """The tokens that the drafter must prefill before it can draft."""
        return max(round(self.length - self.drafter_tokens), 1)


class SimulatedTarget:
    """A Target replica in simulated time, which advances by stretches: runs of steps with one batch."""

    def __init__(self, system: System, planner: CachedPlanner, now: float) -> None:
        self.planner = planner
        self.has_drafter = False
        self.queue_depth = 0  # running and waiting
        self.stretch_end = math.inf  # the time at which to call `advance`; infinite while it is idle
        self._system = system
        self._traffic = TrafficMeter(now)
        self._free_kv_tokens = system.profile.kv_tokens
        self._token_budget = system.settings.token_budget
        self._max_running = min(system.settings.max_num_seqs, self._token_budget)
        self._waiting: deque[SimulatedSequence] = deque()
        self._prefilling: deque[SimulatedSequence] = deque()
        self._decoding: list[SimulatedSequence] = []
        # The stretch in progress.
        self._stretch_start = 0.0
        self._num_steps = 0
        self._step_seconds = 0.0
        self._prefill_chunk = 0  # tokens in each step
        self._num_wanting_drafts = 0

    def add(self, request: TraceRequest, now: float) -> None:
        """Queue a request, and cut the stretch short so that it is scheduled after the step in progress."""
        self.queue_depth += 1
        self._traffic.note_arrival()
        arrival = Arrival(self.queue_depth, request.prompt_tokens, request.reply_tokens)
        sequence = SimulatedSequence(
            request=request,
            decision=self._system.policy.decide(arrival),
            final_length=request.prompt_tokens + request.reply_tokens,
            prefill_left=request.prompt_tokens,
            reply_left=request.reply_tokens,
        )
        self._waiting.append(sequence)
        if self.stretch_end == math.inf:
            self._num_steps = 0
            self.stretch_end = now
        elif self._num_steps:
            steps_begun = max(math.ceil((now - self._stretch_start) / self._step_seconds), 1)
            self._num_steps = min(steps_begun, self._num_steps)
            self.stretch_end = max(self._stretch_start + self._num_steps * self._step_seconds, now)

    def advance(self) -> list[SimulatedSequence]:
        """Apply the stretch that has ended, and schedule the next. Return the sequences that finished."""
        for sequence in self._decoding:
            sequence.reply_left -= sequence.tokens_per_step * self._num_steps

        prefilled = self._num_steps * self._prefill_chunk
        while self._prefilling and prefilled >= self._prefilling[0].prefill_left:
            sequence = self._prefilling.popleft()
            prefilled -= sequence.prefill_left
            sequence.reply_left -= 1
            sequence.first_token_time = self.stretch_end
            self._decoding.append(sequence)
        if self._prefilling:
            self._prefilling[0].prefill_left -= prefilled

        finished = [sequence for sequence in self._decoding if sequence.reply_left < _EPSILON]
        for sequence in finished:
            self._decoding.remove(sequence)
            self._free_kv_tokens += sequence.final_length
            self._traffic.note_finish(sequence.request.prompt_tokens, sequence.request.reply_tokens)
        self.queue_depth -= len(finished)
        self._admit_waiting()
        self._schedule_stretch()
        return finished

    def load(self, now: float) -> TargetLoad:
        """The report that a real target would make to the autoscaler."""
        running = [*self._prefilling, *self._decoding]
        running_tokens = sum(sequence.length for sequence in running)
        waiting_tokens = sum(sequence.length for sequence in self._waiting)
        context_length = _round_to_bits(int(running_tokens / max(len(running), 1)), 3)
        is_fixed = self._system.policy.name != "auto"
        return TargetLoad(
            queue_depth=self.queue_depth,
            drafting=self._num_wanting_drafts,
            fixed_drafting=self._num_wanting_drafts if is_fixed else 0,
            drafter_saving=drafter_saving(self.planner.forecast, self.planner.verify_cost, len(running)),
            kv_pressure=(running_tokens + waiting_tokens) / self._system.profile.kv_tokens,
            gpus=self._system.settings.tensor_parallel_size,
            drafter_gpus=self._system.drafter_gpus,
            traffic=self._traffic.take_rates(now),
            costs=self.planner.bypass_costs(context_length),
        )

    def _admit_waiting(self) -> None:
        """Start waiting sequences in order. Each reserves room for its whole reply, so none is preempted."""
        while self._waiting:
            num_running = self.queue_depth - len(self._waiting)
            if num_running >= self._max_running or self._waiting[0].final_length > self._free_kv_tokens:
                return
            sequence = self._waiting.popleft()
            self._free_kv_tokens -= sequence.final_length
            self._prefilling.append(sequence)

    def _schedule_stretch(self) -> None:
        """Choose the next stretch's batch, and run it until a prefill or a reply would end."""
        self._stretch_start = self.stretch_end
        self.stretch_end = math.inf
        self._num_wanting_drafts = 0
        if not self.queue_depth:
            return

        num_steps = _MAX_STRETCH_STEPS
        attended = 0.0  # pairs of a token and an earlier one, in a step
        kv_tokens = 0.0  # that a step reads
        self._prefill_chunk = 0
        if self._prefilling:
            num_steps, self._prefill_chunk, kv_tokens = self._schedule_prefill()
            attended = self._prefill_chunk * kv_tokens

        decode_tokens = 0.0
        draft_seconds = 0.0
        if self._decoding:
            context_length = sum([sequence.length for sequence in self._decoding]) / len(self._decoding)
            draft_tokens, draft_seconds = self._schedule_drafts(_round_to_bits(int(context_length)))
            decode_tokens = len(self._decoding) + draft_tokens
            attended += decode_tokens * context_length
            kv_tokens += len(self._decoding) * context_length
            steps_left = min([sequence.reply_left / sequence.tokens_per_step for sequence in self._decoding])
            num_steps = min(num_steps, math.ceil(steps_left - _EPSILON / 100))

        verify_seconds = self.planner.verify_seconds(max(round(decode_tokens) + self._prefill_chunk, 1))
        verify_cost = self.planner.verify_cost
        attention_seconds = verify_cost.per_attended * attended + verify_cost.per_kv_token * kv_tokens
        self._step_seconds = draft_seconds + verify_seconds + attention_seconds
        self._num_steps = num_steps
        self.stretch_end = self._stretch_start + num_steps * self._step_seconds

    def _schedule_prefill(self) -> tuple[int, int, float]:
        """Return the steps until the first prefill ends, their chunk size, and a chunk's mean context."""
        first = self._prefilling[0]
        budget = self._token_budget - len(self._decoding)
        if len(self._prefilling) == 1:
            num_steps = math.ceil(first.prefill_left / budget)
            chunk = math.ceil(first.prefill_left / num_steps)
        else:
            num_steps = max(first.prefill_left // budget, 1)
            chunk = min(budget, self._prompt_tokens_left())
        if self._gives_way_to_prompts():  # so the stretch ends where drafting resumes
            num_steps = min(num_steps, (self._prompt_tokens_left() - LONG_PROMPT_TOKENS) // chunk + 1)
        mean_context_length = first.request.prompt_tokens - first.prefill_left + (num_steps - 1) * chunk / 2
        return num_steps, chunk, mean_context_length

    def _prompt_tokens_left(self) -> int:
        return sum(sequence.prefill_left for sequence in self._prefilling)

    def _gives_way_to_prompts(self) -> bool:
        """Whether the planner leaves the next pass to its prompts."""
        is_planned = self._system.policy.name == "auto"
        return is_planned and gives_way_to_prompts(self._system.drafts_ahead, self._prompt_tokens_left())

    def _schedule_drafts(self, context_length: int) -> tuple[float, float]:
        """Set each sequence's `tokens_per_step`. Return a step's draft tokens, and the time to draft them."""
        num_running = _round_to_bits(len(self._decoding) + len(self._prefilling), 3)
        drafting = self._wanting_drafts(num_running, context_length)
        self._num_wanting_drafts = len(drafting)
        if not drafting or not self.has_drafter:
            for sequence in self._decoding:
                sequence.tokens_per_step = 1.0
                sequence.drafter_tokens = min(sequence.drafter_tokens, sequence.length - 1)
            return 0.0, 0.0

        for sequence in drafting:
            if sequence.drafter_tokens != _CAUGHT_UP:
                self._prefill_drafter(sequence)

        if self._is_policy_auto():
            num_other_tokens = _round_to_bits(len(self._decoding) - len(drafting) + self._prefill_chunk, 2)
            num_drafting = _round_to_bits(len(drafting), 3)
            plan = self.planner.plan_drafts(num_running, context_length, num_drafting, num_other_tokens)
            for sequence in drafting:
                sequence.tokens_per_step = plan.tokens_per_step
            return plan.draft_tokens * len(drafting), plan.draft_seconds

        block_sizes = []
        num_draft_tokens = 0.0
        for sequence in drafting:
            block_size = min(sequence.decision.block_size, math.ceil(sequence.reply_left) - 1)
            share = self.planner.share_of_steps(block_size, len(drafting), context_length)
            sequence.tokens_per_step = share * self.planner.tokens_per_step[block_size]
            block_sizes.append(block_size)
            # The caller counts a token for each sequence, and one that sits out has none.
            num_draft_tokens += share * (1 + block_size) - 1
        return num_draft_tokens, self.planner.draft_seconds(tuple(sorted(block_sizes)), context_length)

    def _is_policy_auto(self) -> bool:
        """Whether the planner sets block sizes each step. One policy admitted all the sequences."""
        return self._decoding[0].decision.revisable

    def _wanting_drafts(self, num_running: int, context_length: int) -> list[SimulatedSequence]:
        """The decoding sequences that would draft if there were a drafter."""
        if not self._is_policy_auto():
            return [sequence for sequence in self._decoding if sequence.decision.block_size]
        if self._gives_way_to_prompts():
            return []
        should_draft = self.planner.should_draft
        if not should_draft(num_running, context_length, 1, _ENDLESS_REPLY):  # not even in the best case
            return []

        def repays_drafter_prefill(sequence: SimulatedSequence) -> bool:
            lag = _round_to_bits(sequence.drafter_lag)
            return should_draft(
                num_running, context_length, lag, _round_to_bits(math.ceil(sequence.reply_left))
            )

        return [
            sequence
            for sequence in self._decoding
            if sequence.drafter_tokens == _CAUGHT_UP or repays_drafter_prefill(sequence)
        ]

    def _prefill_drafter(self, sequence: SimulatedSequence) -> None:
        """Delay the whole stretch while the drafter prefills the tokens that it has missed."""
        lag = sequence.drafter_lag
        attended = round(lag * (sequence.length - lag / 2))
        draft_cost = self.planner.draft_cost
        # As in the engine, whole chunks take passes of their own, and the rest joins the first draft pass.
        num_chunks, rest = divmod(max(lag - 1, 0), self._token_budget)
        self._stretch_start += num_chunks * draft_cost.seconds(self._token_budget)
        self._stretch_start += draft_cost.seconds(rest + 1, attended) - draft_cost.seconds(1)
        sequence.drafter_tokens = _CAUGHT_UP


@cache
def _round_to_bits(number: int, bits: int = 1) -> int:
    """Round to so many significant bits, so that similar steps share an entry in the planner's cache."""
    unit = 1 << max(number.bit_length() - bits, 0)
    return round(number / unit) * unit
