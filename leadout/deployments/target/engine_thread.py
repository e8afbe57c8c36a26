"""Runs the engine's step loop on a thread of its own, so that the replica's event loop stays free."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from leadout.autoscale.load import TrafficMeter
from leadout.deployments.watchdog import Watchdog
from leadout.engine.engine import Engine
from leadout.engine.request import EngineOutput, Request
from leadout.kernels.constants import PAGE_SIZE

logger = logging.getLogger(__name__)

Deliver = Callable[[Mapping[str, EngineOutput]], None]


@dataclass
class _TokenCounts:
    """One request's tokens so far, for the autoscaler."""

    num_prompt: int
    num_reused: int = 0  # of those, from the prefix cache
    num_generated: int = 0


class EngineThread:
    """Steps an engine on its own thread, for callers on the event loop that created it."""

    def __init__(self, engine: Engine, watchdog: Watchdog) -> None:
        self._engine = engine
        self._watchdog = watchdog
        self._loop = asyncio.get_running_loop()
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._requests: dict[str, _TokenCounts] = {}
        self._is_paused = False
        self.cache_tokens = engine.pool.size * PAGE_SIZE
        self.traffic = TrafficMeter(time.monotonic())

    def start(self, deliver: Deliver) -> None:
        """Start to step. `deliver` is called on the event loop with each step's outputs, by request id."""
        threading.Thread(target=self._run, args=[deliver], name="engine", daemon=True).start()

    @property
    def depth(self) -> int:
        """The number of requests running or waiting, with those that arrived during the current step."""
        return len(self._requests)

    @property
    def hung(self) -> bool:
        """Whether the current step has taken far longer than it should."""
        return self._watchdog.hung

    def call_between_steps(self, command: Callable[[], object]) -> None:
        """Run `command` on the engine's thread before the next step."""
        self._commands.put(command)

    def set_paused(self, is_paused: bool) -> None:
        """Stop stepping after the current step, or go on. Commands run either way."""
        resumes = self._is_paused and not is_paused
        self._is_paused = is_paused
        if resumes:
            self.call_between_steps(lambda: None)  # which wakes the thread

    def add(self, request: Request) -> None:
        """Give the engine a request, which counts in `depth` until `remove` is called for it."""
        self._requests[request.id] = _TokenCounts(len(request.prompt) + len(request.resumed))
        self.traffic.note_arrival()
        self.call_between_steps(partial(self._engine.add, request))

    def remove(self, request_id: str) -> None:
        """Forget a request, and abort it if it has not ended. One that was never added is ignored."""
        counts = self._requests.pop(request_id, None)
        if counts is None:
            return
        self.traffic.note_finish(max(counts.num_prompt - counts.num_reused, 0), counts.num_generated)
        self.call_between_steps(partial(self._engine.remove, request_id))

    def _run(self, deliver: Deliver) -> None:
        """Run queued commands and engine steps for ever. An exception ends the whole process."""
        try:
            while True:
                # An idle engine sleeps here until a command gives it work.
                while not self._commands.empty() or not self._has_work():
                    command = self._commands.get()
                    command()
                self._step(deliver)
        except Exception:
            # Left alive, the replica would fail requests so quickly that its short queue drew all traffic.
            logger.exception("The engine failed. This replica exits, and Serve will replace it.")
            os._exit(1)

    def _has_work(self) -> bool:
        return self._engine.scheduler.depth > 0 and not self._is_paused

    def _step(self, deliver: Deliver) -> None:
        with self._watchdog.watching(self._engine.longest_step):
            outputs = self._engine.step()
        if outputs:
            self._loop.call_soon_threadsafe(self._count_and_deliver, outputs, deliver)

    def _count_and_deliver(self, outputs: Mapping[str, EngineOutput], deliver: Deliver) -> None:
        wanted = {}
        for request_id, output in outputs.items():
            counts = self._requests.get(request_id)
            if counts is None:  # it was aborted while its step ran
                continue
            counts.num_reused = output.reused
            counts.num_generated += len(output.tokens)
            wanted[request_id] = output
        deliver(wanted)
