"""Tells a hung thread from a busy one."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from leadout.deployments.timeouts import DEFAULT_TIMEOUTS

_MAX_SLOWDOWN = 10.0


class _Task(NamedTuple):
    started_at: float
    expected_seconds: Callable[[], float]


class Watchdog:
    """Times the task that one thread is running, so that another thread can ask whether it has hung."""

    def __init__(
        self, grace_s: float = DEFAULT_TIMEOUTS.hang_grace_s, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._grace_s = grace_s
        self._clock = clock
        self._task: _Task | None = None

    @contextmanager
    def watching(self, expected_seconds: Callable[[], float]) -> Iterator[None]:
        """Time the block. `expected_seconds` is called only once the grace period is over."""
        self._task = _Task(self._clock(), expected_seconds)
        try:
            yield
        finally:
            self._task = None

    @property
    def hung(self) -> bool:
        """Whether the current task has taken the grace period and ten times its expected time."""
        task = self._task
        if task is None:
            return False
        overrun = self._clock() - task.started_at - self._grace_s
        if overrun <= 0:
            return False
        return overrun > _MAX_SLOWDOWN * task.expected_seconds()
