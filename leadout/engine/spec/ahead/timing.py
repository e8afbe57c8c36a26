"""How long the host can put off launching a step, without leaving the device idle."""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

from leadout.engine.step_plan import StepOutput, StepPlan

_STEPS_REMEMBERED = 8
# A step with more than twice the tokens and this many besides, such as a prompt's, says nothing of another.
_COMPARABLE_TOKENS = 16


class _TimedStep(NamedTuple):
    num_tokens: int
    seconds: float


class StepTimer:
    """Predicts when the step in flight will end, from the shortest recent one that was not much larger."""

    def __init__(self) -> None:
        self._steps: deque[_TimedStep] = deque(maxlen=_STEPS_REMEMBERED)
        self._launching_s: deque[float] = deque([0.0], maxlen=_STEPS_REMEMBERED)

    def note_step(self, step: StepOutput) -> None:
        """Record the device's time for a step's pass."""
        self._steps.append(_TimedStep(_num_tokens(step.plan), step.verifying_s))

    def note_launch(self, seconds: float) -> None:
        """Record the host's time from picking a step's blocks until all of its work was queued."""
        self._launching_s.append(seconds)

    def pick_time(self, plan: StepPlan, started_at: float) -> float:
        """When to pick the blocks that follow a step. It is infinite until one like it has been timed.

        If the next step overlaps this one, that is early enough to launch it before this one ends. The
        device needs only the first part of a launch to go on, so the rest is a margin.
        """
        max_tokens = 2 * _num_tokens(plan) + _COMPARABLE_TOKENS
        durations = [step.seconds for step in self._steps if step.num_tokens <= max_tokens]
        ends_at = started_at + min(durations, default=math.inf)
        if plan.overlaps_next:
            return ends_at - median(self._launching_s)
        return ends_at


def _num_tokens(plan: StepPlan) -> int:
    return sum(scheduled.num_tokens + scheduled.num_draft_tokens for scheduled in plan.scheduled)
