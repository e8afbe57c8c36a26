"""Time limits that can all be cut short at once."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from leadout.errors import UnavailableError


class Deadlines:
    def __init__(self) -> None:
        self._running: set[asyncio.Timeout] = set()
        self._closed = False

    @asynccontextmanager
    async def within(self, seconds: float | None) -> AsyncIterator[None]:
        """Raises TimeoutError after `seconds`, or UnavailableError once closed."""
        try:
            if not self._closed:
                async with asyncio.timeout(seconds) as timeout:
                    self._running.add(timeout)
                    try:
                        yield
                    finally:
                        self._running.remove(timeout)
                return
        except TimeoutError:
            if not self._closed:
                raise
        raise UnavailableError("The server is stopping, and this reply outlasted its drain limit.")

    def close(self) -> None:
        self._closed = True
        for timeout in self._running:
            if not timeout.expired():
                timeout.reschedule(0)
