"""Keeps the models that start together on one machine's CPU from disturbing each other's timed passes."""

import fcntl
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import IO

from leadout.machine import cache_home

# Whoever holds the lock may be frozen, or downloading. Going on without it costs only accuracy.
_LONGEST_WAIT_S = 60
_POLL_PERIOD_S = 0.05


def loading_turn() -> AbstractContextManager[bool]:
    """Return a block for loading or compiling. Any number of processes may be in one, while none times."""
    return _turn(fcntl.LOCK_SH)


def timing_turn() -> AbstractContextManager[bool]:
    """Return a block for timing passes, during which no other process loads or times a model.

    Its value is False if the wait for that was given up.
    """
    return _turn(fcntl.LOCK_EX)


@contextmanager
def _turn(mode: int) -> Iterator[bool]:
    path = cache_home() / "leadout" / f"cpu-{socket.gethostname()}.lock"  # machines may share a home folder
    with ExitStack() as stack:
        has_turn = True
        with suppress(OSError):  # the cache may be read-only, or its file system without locks
            path.parent.mkdir(parents=True, exist_ok=True)
            has_turn = _wait_for_lock(stack.enter_context(path.open("a+")), mode)
        yield has_turn


def _wait_for_lock(file: IO[str], mode: int) -> bool:
    """Take the lock, and return False if that could not be done in time."""
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while time.monotonic() < deadline:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_POLL_PERIOD_S)
        else:
            return True
    return False
