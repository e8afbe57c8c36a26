"""How long the host can put off launching a step, without leaving the device idle."""

import math
from collections import deque
from statistics import median

_STEPS_REMEMBERED = 8


class StepTimer:
    """Predicts when the step in flight will end, from the shortest of the recent ones."""

    def __init__(self) -> None:
        self._verifying_s: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._launching_s: deque[float] = deque([0.0], maxlen=_STEPS_REMEMBERED)

    def note_step(self, verifying_s: float) -> None:
        """Record the device's time for a step's pass."""
        self._verifying_s.append(verifying_s)

    def note_launch(self, seconds: float) -> None:
        """Record the host's time from picking a step's blocks until all of its work was queued."""
        self._launching_s.append(seconds)

    def pick_time(self, started_at: float, overlaps_next: bool) -> float:
        """When to pick the blocks that follow a step. It is infinite until some step has been timed.

        With `overlaps_next`, that is early enough to launch the next step before this one ends. The device
        needs only the first part of a launch to go on, so the rest is a margin.
        """
        ends_at = started_at + min(self._verifying_s, default=math.inf)
        if overlaps_next:
            return ends_at - median(self._launching_s)
        return ends_at
