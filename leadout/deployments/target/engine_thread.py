"""Runs the engine's step loop on a thread of its own, so that the replica's event loop stays free."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue

from leadout.autoscale.load import TrafficMeter
from leadout.deployments.watchdog import Watchdog
from leadout.engine.engine import Engine
from leadout.engine.request import EngineOutput, Request

logger = logging.getLogger(__name__)


class OutputQueue:
    """The outputs of one request that have not been sent yet. Only the event loop touches it."""

    def __init__(self) -> None:
        self._outputs: list[EngineOutput] = []
        self._not_empty = asyncio.Event()
        self._finished = asyncio.Event()
        self.num_generated = 0  # tokens in all outputs so far, sent or not
        self.num_reused = 0  # prompt tokens that came from the prefix cache

    def put(self, output: EngineOutput) -> None:
        self._outputs.append(output)
        self.num_generated += len(output.tokens)
        self.num_reused = output.reused
        self._not_empty.set()
        if output.finish_reason:
            self._finished.set()

    async def take_all(self, timeout_s: float) -> list[EngineOutput]:
        """Wait for an output, and return all that are queued. After `timeout_s` the list is empty."""
        await _wait(self._not_empty, timeout_s)
        outputs = self._outputs
        self._outputs = []
        self._not_empty.clear()
        return outputs

    async def wait_for_finish(self, timeout_s: float) -> None:
        """Wait until the request's last output is queued, or for `timeout_s` at most."""
        await _wait(self._finished, timeout_s)


class EngineThread:
    """Steps an engine on its own thread, for callers on the event loop that created it."""

    def __init__(self, engine: Engine, watchdog: Watchdog) -> None:
        self._engine = engine
        self._watchdog = watchdog
        self._loop = asyncio.get_running_loop()
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._output_queues: dict[str, OutputQueue] = {}
        self.traffic = TrafficMeter(time.monotonic())

    def start(self) -> None:
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    @property
    def depth(self) -> int:
        """The number of requests running or waiting, with those that arrived during the current step."""
        return len(self._output_queues)

    @property
    def hung(self) -> bool:
        """Whether the current step has taken far longer than it should."""
        return self._watchdog.hung

    def call_between_steps(self, command: Callable[[], object]) -> None:
        """Run `command` on the engine's thread before the next step."""
        self._commands.put(command)

    @contextmanager
    def running(self, request: Request) -> Iterator[OutputQueue]:
        """Keep a request in the engine for as long as the block lasts."""
        queue = OutputQueue()
        self._output_queues[request.id] = queue
        self.call_between_steps(partial(self._engine.add, request))
        self.traffic.note_arrival()
        try:
            yield queue
        finally:
            del self._output_queues[request.id]
            num_prefilled = max(len(request.prompt) + len(request.resumed) - queue.num_reused, 0)
            self.traffic.note_finish(num_prefilled, queue.num_generated)
            self.call_between_steps(partial(self._engine.remove, request.id))

    def _run(self) -> None:
        """Run queued commands and engine steps for ever. An exception ends the whole process."""
        try:
            while True:
                # An idle engine sleeps here until a command gives it work.
                while not self._commands.empty() or not self._has_work():
                    command = self._commands.get()
                    command()
                self._step()
        except Exception:
            # Left alive, the replica would fail requests so quickly that its short queue drew all traffic.
            logger.exception("The engine failed. This replica exits, and Serve will replace it.")
            os._exit(1)

    def _has_work(self) -> bool:
        return self._engine.scheduler.depth > 0

    def _step(self) -> None:
        with self._watchdog.watching(self._engine.longest_step):
            outputs = self._engine.step()
        self._loop.call_soon_threadsafe(self._deliver, outputs)

    def _deliver(self, outputs: Mapping[str, EngineOutput]) -> None:
        for request_id, output in outputs.items():
            # A request may have been aborted while its step ran.
            if request_id in self._output_queues:
                self._output_queues[request_id].put(output)


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
