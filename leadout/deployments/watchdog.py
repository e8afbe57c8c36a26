"""Tells a hung thread from a busy one."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_GRACE_S, _SLOWDOWN_ALLOWED = 20.0, 10.0


class Watchdog:
    def __init__(self) -> None:
        self._task: tuple[float, Callable[[], float]] | None = None

    @contextmanager
    def watching(self, expected_seconds: Callable[[], float]) -> Iterator[None]:
        self._task = time.monotonic(), expected_seconds
        try:
            yield
        finally:
            self._task = None

    @property
    def hung(self) -> bool:
        if (task := self._task) is None:
            return False
        overrun = time.monotonic() - task[0] - _GRACE_S
        return overrun > 0 and overrun > _SLOWDOWN_ALLOWED * task[1]()
