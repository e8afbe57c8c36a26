"""A simulated target. It advances by stretches of like steps, in which requests gain their mean tokens."""

import math
from collections import deque
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache

from leadout.autoscale.advisor import TargetLoad
from leadout.policy.admission import Arrival, Decision
from leadout.tools.simulate.system import System
from leadout.tools.simulate.tactics import Tactics
from leadout.tools.simulate.trace import Request

_IN_STEP, _ENDLESS, _ROUNDING = math.inf, 1 << 20, 1e-6
_MOST_STEPS = 64  # in a stretch, since attention costs more as contexts grow


@dataclass(eq=False, slots=True)
class Job:
    request: Request
    decision: Decision
    entry: AbstractContextManager[None]  # in the Router's ledger
    length: int  # of its prompt and its whole reply
    unread: int  # prompt tokens
    left: float  # reply tokens
    drafter_read: float = 0.0
    gain: float = 1.0  # tokens a step
    first_token: float = 0.0

    @property
    def lag(self) -> int:
        return max(round(self.length - self.left - self.drafter_read), 1)


class Target:
    def __init__(self, system: System, tactics: Tactics) -> None:
        self._system, self.tactics, self.has_drafter = system, tactics, False
        self._room, self._budget = system.profile.kv_tokens, system.settings.token_budget
        self._most_running = min(system.settings.max_num_seqs, self._budget)
        self._waiting: deque[Job] = deque()
        self._reading: deque[Job] = deque()
        self._decoding: list[Job] = []
        self._began = self._step_s = 0.0
        self._steps = self._chunk = self._demand = self.depth = 0
        self.due = math.inf  # when this stretch ends

    def add(self, request: Request, entry: AbstractContextManager[None], now: float) -> None:
        _, prompt, reply = request
        self.depth += 1
        decision = self._system.policy.decide(Arrival(self.depth, prompt, reply))
        self._waiting.append(Job(request, decision, entry, prompt + reply, prompt, reply))
        if self.due == math.inf:
            self._steps, self.due = 0, now
        elif self._steps:  # it is seen once the step in progress ends
            self._steps = min(max(math.ceil((now - self._began) / self._step_s), 1), self._steps)
            self.due = max(self._began + self._steps * self._step_s, now)

    def advance(self) -> list[Job]:
        """Ends this stretch and begins the next. Returns the jobs that are done."""
        steps, read = self._steps, self._steps * self._chunk
        for job in self._decoding:
            job.left -= job.gain * steps
        while self._reading and read >= self._reading[0].unread:
            job = self._reading.popleft()
            read, job.left, job.first_token = read - job.unread, job.left - 1, self.due
            self._decoding.append(job)
        if self._reading:
            self._reading[0].unread -= read
        done = [job for job in self._decoding if job.left < _ROUNDING]
        for job in done:
            self._decoding.remove(job)
            self._room += job.length
        self.depth -= len(done)
        self._plan()
        return done

    def load(self) -> TargetLoad:
        tokens = sum([job.length - job.left for job in (*self._waiting, *self._reading, *self._decoding)])
        return TargetLoad(
            queue_depth=self.depth,
            drafting=self._demand,
            kv_pressure=tokens / self._system.profile.kv_tokens,
            gpus=self._system.settings.tensor_parallel_size,
            drafter_gpus=self._system.drafter_gpus,
        )

    def _plan(self) -> None:
        waiting, reading, decoding = self._waiting, self._reading, self._decoding
        while waiting and self.depth - len(waiting) < self._most_running and waiting[0].length <= self._room:
            self._room -= waiting[0].length
            reading.append(waiting.popleft())
        self._began, self.due, self._demand = self.due, math.inf, 0
        if not self.depth:
            return
        steps, self._chunk, attended = self._plan_prompts() if reading else (_MOST_STEPS, 0, 0.0)
        tokens = drafting_s = 0.0
        if decoding:
            context = sum([job.length - job.left for job in decoding]) / len(decoding)
            guesses, drafting_s = self._plan_guesses(_roughly(int(context)))
            tokens = len(decoding) + guesses
            attended += tokens * context
            steps = min(steps, math.ceil(min([job.left / job.gain for job in decoding]) - _ROUNDING / 100))
        verifying_s = self.tactics.pass_seconds(round(tokens) + self._chunk)
        self._step_s = drafting_s + verifying_s + self.tactics.verify.per_attended * attended
        self._steps, self.due = steps, self._began + steps * self._step_s

    def _plan_prompts(self) -> tuple[int, int, float]:
        """Steps until a prompt has been read, the prompt tokens in each, and the pairs that those attend."""
        first, spare = self._reading[0], self._budget - len(self._decoding)
        if len(self._reading) == 1:
            steps = math.ceil(first.unread / spare)
            chunk = math.ceil(first.unread / steps)
        else:
            steps, chunk = max(first.unread // spare, 1), min(spare, sum(job.unread for job in self._reading))
        return steps, chunk, chunk * (first.request.prompt_tokens - first.unread + (steps - 1) * chunk / 2)

    def _plan_guesses(self, context: int) -> tuple[float, float]:
        """Sets each job's gain. Returns the guesses verified in a step, and the seconds to draft them."""
        decoding, tactics = self._decoding, self.tactics
        crowd = _roughly(len(decoding) + len(self._reading), 3)
        wanting = self._wanting(crowd, context)
        self._demand = len(wanting)
        if not (wanting and self.has_drafter):
            for job in decoding:
                job.gain, job.drafter_read = 1.0, min(job.drafter_read, job.length - job.left - 1)
            return 0.0, 0.0
        for job in wanting:
            if job.drafter_read != _IN_STEP:
                self._catch_up(job)
        if decoding[0].decision.revisable:
            others = _roughly(len(decoding) - len(wanting) + self._chunk, 2)
            size, gain, seconds = tactics.block(crowd, context, _roughly(len(wanting), 3), others)
            for job in wanting:
                job.gain = gain
            return size * len(wanting), seconds
        sizes = [min(job.decision.block_size, math.ceil(job.left) - 1) for job in wanting]
        for job, size in zip(wanting, sizes, strict=True):
            job.gain = tactics.gains[size]
        return sum(sizes), tactics.drafting_seconds(tuple(sorted(sizes)), context)

    def _wanting(self, crowd: int, context: int) -> list[Job]:
        decoding, drafts = self._decoding, self.tactics.drafts
        if not decoding[0].decision.revisable:
            return [job for job in decoding if job.decision.block_size]
        return [
            job
            for job in (decoding if drafts(crowd, context, 1, _ENDLESS) else ())
            if job.drafter_read == _IN_STEP
            or drafts(crowd, context, _roughly(job.lag), _roughly(math.ceil(job.left)))
        ]

    def _catch_up(self, job: Job) -> None:
        """The whole batch waits while the drafter reads what it has missed."""
        context, lag, draft = job.length - job.left, job.lag, self.tactics.draft
        self._began += draft.seconds(lag, round(lag * (context - lag / 2))) - draft.seconds(1)
        job.drafter_read = _IN_STEP


@cache
def _roughly(number: int, bits: int = 1) -> int:
    """To that many significant bits."""
    unit = 1 << max(number.bit_length() - bits, 0)
    return round(number / unit) * unit
