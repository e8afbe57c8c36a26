"""Time limits that can all be cut short at once, for a Router that is about to be stopped."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from leadout.errors import UnavailableError

_STOPPING = "The server is stopping, and this reply outlasted its drain limit."


class Deadlines:
    """The time limits of all the waits in progress."""

    def __init__(self) -> None:
        self._active: set[asyncio.Timeout] = set()
        self._aborted = False

    @asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[None]:
        """Interrupt the block with TimeoutError after `seconds`, or with UnavailableError at `abort_all`."""
        self.raise_if_aborted()
        try:
            async with asyncio.timeout(seconds) as timeout:
                self._active.add(timeout)
                try:
                    yield
                finally:
                    self._active.remove(timeout)
        except TimeoutError:
            self.raise_if_aborted()
            raise

    def raise_if_aborted(self) -> None:
        """Raise UnavailableError if `abort_all` has been called."""
        if self._aborted:
            raise UnavailableError(_STOPPING) from None

    def abort_all(self) -> None:
        """Fail every wait in progress, and every later one."""
        self._aborted = True
        for timeout in self._active:
            if not timeout.expired():
                timeout.reschedule(0)
