"""Keeps the models that start together on one machine's CPU from disturbing each other's timed passes."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import IO

from leadout.machine import cache_home

# Whoever holds the lock may be frozen, or downloading. Going on without it costs only accuracy.
_LONGEST_WAIT_S = 60
_POLL_PERIOD_S = 0.05


def loading_turn() -> AbstractContextManager[None]:
    """Return a block for loading or compiling. Any number of processes may be in one, while none times."""
    return _turn(fcntl.LOCK_SH)


def timing_turn() -> AbstractContextManager[None]:
    """Return a block for timing passes, during which no other process loads or times a model."""
    return _turn(fcntl.LOCK_EX)


@contextmanager
def _turn(mode: int) -> Iterator[None]:
    path = cache_home() / "leadout" / "cpu.lock"
    with ExitStack() as stack:
        with suppress(OSError):  # the cache may be read-only, or its file system without locks
            path.parent.mkdir(parents=True, exist_ok=True)
            _wait_for_lock(stack.enter_context(path.open("a+")), mode)
        yield


def _wait_for_lock(file: IO[str], mode: int) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while time.monotonic() < deadline:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_POLL_PERIOD_S)
        else:
            return
