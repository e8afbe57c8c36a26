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
from typing import TypeVar

from leadout.autoscale.load import TrafficMeter
from leadout.deployments.thread_calls import Command, call_through
from leadout.deployments.watchdog import Watchdog
from leadout.engine.engine import Engine
from leadout.engine.request import EngineOutput, Request
from leadout.engine.worker.weight_update import WeightUpdate
from leadout.kernels.constants import PAGE_SIZE
from leadout.machine import release_openmp_threads

logger = logging.getLogger(__name__)

Deliver = Callable[[Mapping[str, EngineOutput]], None]
T = TypeVar("T")

_UPDATE_SLICE_S = 0.02  # for which new weights are copied before a step has its turn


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
        self.on_busy_changed: Callable[[bool], object] = lambda is_busy: None
        self.cache_tokens = engine.pool.size * PAGE_SIZE
        self.traffic = TrafficMeter(time.monotonic())

    def start(self, deliver: Deliver) -> None:
        """Start to step. `deliver` is called on the event loop with each step's outputs, by request id."""
        self._deliver = deliver
        release_openmp_threads()  # those that loaded the model
        threading.Thread(target=self._run, name="engine", daemon=True).start()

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

    async def run_while_settled(self, work: Callable[[], T]) -> T:
        """Run `work` on the engine's thread with no step in flight, and return its result."""

        def enqueue(command: Command) -> None:
            def settle_and_run() -> None:
                self._step(self._engine.finish_step)
                command()

            self.call_between_steps(settle_and_run)

        return await call_through(enqueue, work)

    async def update_drafter(self, update: WeightUpdate | None) -> None:
        """Give the drafter other weights, a few matrices between any two steps, or take it out of use."""
        parts = self._engine.update_drafter(update)

        def update_for_a_while() -> bool:
            """Copy matrices until the slice is over, and return whether there may be more."""
            ends_at = time.monotonic() + _UPDATE_SLICE_S
            for _ in parts:  # noqa: SIM110
                if time.monotonic() > ends_at:
                    return True
            return False

        while await self.run_while_settled(update_for_a_while):
            pass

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
        if self.depth == 1:
            self.on_busy_changed(True)
        self.call_between_steps(partial(self._engine.add, request))

    def remove(self, request_id: str) -> None:
        """Forget a request, and abort it if it has not ended. One that was never added is ignored."""
        counts = self._requests.pop(request_id, None)
        if counts is None:
            return
        self.traffic.note_finish(max(counts.num_prompt - counts.num_reused, 0), counts.num_generated)
        self.call_between_steps(partial(self._engine.remove, request_id))
        if not self.depth:
            self.on_busy_changed(False)

    def _run(self) -> None:
        """Run queued commands and engine steps for ever. An exception ends the whole process."""
        try:
            while True:
                # An idle engine sleeps here until a command gives it work.
                while not self._commands.empty() or not self._has_work():
                    command = self._commands.get()
                    command()
                self._step(self._engine.step)
        except Exception:
            # Left alive, the replica would fail requests so quickly that its short queue drew all traffic.
            logger.exception("The engine failed. This replica exits, and Serve will replace it.")
            os._exit(1)

    def _has_work(self) -> bool:
        return self._engine.scheduler.depth > 0 and not self._is_paused

    def _step(self, step: Callable[[], Mapping[str, EngineOutput]]) -> None:
        with self._watchdog.watching(self._engine.longest_step):
            outputs = step()
        if outputs:
            self._loop.call_soon_threadsafe(self._count_and_deliver, outputs)

    def _count_and_deliver(self, outputs: Mapping[str, EngineOutput]) -> None:
        wanted = {}
        for request_id, output in outputs.items():
            counts = self._requests.get(request_id)
            if counts is None:  # it was aborted while its step ran
                continue
            counts.num_reused = output.reused
            counts.num_generated += len(output.tokens)
            wanted[request_id] = output
        self._deliver(wanted)
