"""The threads on which requests' bodies are parsed and tokenized, so that streams keep flowing."""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from leadout.machine import return_freed_memory

T = TypeVar("T")

LARGE_BODY_BYTES = 1 << 18
_RELEASE_DELAY_S = 1.0  # by when the response, or the error with its traceback, has mostly been let go


class BodyThreads:
    """A pool of threads for small bodies, and one more thread on which large ones take turns.

    A body may take a hundred times its size in memory, so this bounds the total, and small ones never wait.
    """

    def __init__(self, num_threads: int) -> None:
        self._for_small = ThreadPoolExecutor(num_threads)
        self._for_large = ThreadPoolExecutor(1)
        self._release: asyncio.TimerHandle | None = None

    async def run(self, work: Callable[[], T], body_bytes: int) -> T:
        """Call `work` on the thread that suits a body of that size, and return its result."""
        if body_bytes < LARGE_BODY_BYTES:
            return await asyncio.wrap_future(self._for_small.submit(work))
        try:
            return await asyncio.wrap_future(self._for_large.submit(work))
        finally:
            self._release_memory_soon()

    def _release_memory_soon(self) -> None:
        if self._release is not None:
            self._release.cancel()
        loop = asyncio.get_running_loop()
        self._release = loop.call_later(_RELEASE_DELAY_S, self._for_large.submit, release_memory)


def release_memory() -> None:
    """Free the garbage of past requests, and hand it back to the system."""
    gc.collect()
    return_freed_memory()
