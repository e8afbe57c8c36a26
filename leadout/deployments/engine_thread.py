"""Runs the engine's step loop on a thread of its own, so that the replica's event loop stays free."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue

from leadout.deployments.handover import HEARTBEAT_S
from leadout.deployments.watchdog import Watchdog
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Step

logger = logging.getLogger(__name__)


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._outboxes: dict[str, asyncio.Queue[Step]] = {}
        self.watchdog = Watchdog()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    @property
    def depth(self) -> int:
        """Unlike the scheduler's, it counts requests that arrived during the current step."""
        return len(self._outboxes)

    def between_steps(self, order: Callable[[], None]) -> None:
        self._orders.put(order)

    @contextmanager
    def running(self, request: Request) -> Iterator[AsyncIterator[list[Step]]]:
        """The request is in the engine for as long as the block lasts."""
        outbox = self._outboxes[request.id] = asyncio.Queue()
        self.between_steps(partial(self._engine.add, request))
        try:
            yield self._collect(outbox)
        finally:
            del self._outboxes[request.id]
            self.between_steps(partial(self._engine.remove, request.id))

    async def _collect(self, outbox: asyncio.Queue[Step]) -> AsyncIterator[list[Step]]:
        """Steps that the reader has fallen behind on come as one item, since Serve's cost is per item.

        A hung engine ends the stream early, so that the Router takes the request elsewhere.
        """
        while not self.watchdog.hung:
            steps = []
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    steps = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
            yield steps
            if steps and steps[-1].finish_reason:
                return

    def _run(self) -> None:
        try:
            while True:
                while not self._orders.empty() or not self._engine.scheduler.depth:
                    self._orders.get()()
                with self.watchdog.watching(self._engine.longest_step):
                    self._loop.call_soon_threadsafe(self._deliver, self._engine.step())
        except Exception:
            # Alive, it would fail requests so quickly that its short queue drew all the traffic.
            logger.exception("The engine failed. This replica exits, and Serve will replace it.")
            os._exit(1)

    def _deliver(self, steps: Mapping[str, Step]) -> None:
        for request_id, step in steps.items():
            if request_id in self._outboxes:
                self._outboxes[request_id].put_nowait(step)
