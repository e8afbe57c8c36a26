"""Runs the engine's step loop on a thread of its own, so that the replica's event loop stays free."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue

from leadout.deployments.messages import HEARTBEAT_S
from leadout.deployments.watchdog import Watchdog
from leadout.engine.engine import Engine
from leadout.engine.request import EngineOutput, Request

logger = logging.getLogger(__name__)


class _Outbox:
    def __init__(self) -> None:
        self._steps: list[EngineOutput] = []
        self.filled, self.finished = asyncio.Event(), asyncio.Event()

    def put(self, step: EngineOutput) -> None:
        self._steps.append(step)
        self.filled.set()
        if step.finish_reason:
            self.finished.set()

    def take(self) -> list[EngineOutput]:
        steps, self._steps = self._steps, []
        self.filled.clear()
        return steps


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._orders: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._outboxes: dict[str, _Outbox] = {}
        self.watchdog = Watchdog()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    @property
    def depth(self) -> int:
        """Unlike the scheduler's, it counts requests that arrived during the current step."""
        return len(self._outboxes)

    def between_steps(self, order: Callable[[], None]) -> None:
        self._orders.put(order)

    @contextmanager
    def running(
        self, request: Request, pause_s: Callable[[], float]
    ) -> Iterator[AsyncIterator[list[EngineOutput]]]:
        """The request is in the engine for as long as the block lasts."""
        outbox = self._outboxes[request.id] = _Outbox()
        self.between_steps(partial(self._engine.add, request))
        try:
            yield self._collect(outbox, pause_s)
        finally:
            del self._outboxes[request.id]
            self.between_steps(partial(self._engine.remove, request.id))

    async def _collect(
        self, outbox: _Outbox, pause_s: Callable[[], float]
    ) -> AsyncIterator[list[EngineOutput]]:
        """Serve's cost is per item, so steps gather for a pause after each. The first and last never wait.

        A hung engine ends the stream early, so that the Router takes the request elsewhere.
        """
        while not self.watchdog.hung:
            await _wait(outbox.filled, HEARTBEAT_S)
            yield (steps := outbox.take())
            if steps and steps[-1].finish_reason:
                return
            await _wait(outbox.finished, pause_s() if steps else 0)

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

    def _deliver(self, steps: Mapping[str, EngineOutput]) -> None:
        for request_id, step in steps.items():
            if request_id in self._outboxes:
                self._outboxes[request_id].put(step)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
