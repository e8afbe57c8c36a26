"""Hands the memory of a burst back to the system, once the burst is over."""

import asyncio

from leadout.api.body_threads import release_memory

_BURST_SIZE = 400  # requests open at once
_CHECK_PERIOD_S = 1.0


class HeapTrimmer:
    """Counts a process's open requests, and trims its heap once they fall to a tenth of a high peak."""

    def __init__(self) -> None:
        self._num_open = 0
        self._peak = 0

    def note_opened(self) -> None:
        self._num_open += 1
        was_burst = self._peak >= _BURST_SIZE
        self._peak = max(self._peak, self._num_open)
        if self._peak >= _BURST_SIZE and not was_burst:
            self._check_later()

    def note_closed(self) -> None:
        self._num_open -= 1

    def _check_later(self) -> None:
        asyncio.get_running_loop().call_later(_CHECK_PERIOD_S, self._check)

    def _check(self) -> None:
        if self._num_open > self._peak // 10:
            self._check_later()
            return
        release_memory()
        self._peak = self._num_open
        if self._peak >= _BURST_SIZE:  # a tenth of a huge burst is a burst too
            self._check_later()
