"""Runs the choices of one HTTP request side by side, and gathers their events."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from leadout.api.backend import Admitted, Backend, FailedOver, Outputs
from leadout.api.generation_request import GenerationRequest
from leadout.api.request_stats import RequestStats
from leadout.engine.reply import Reply
from leadout.engine.reply_events import ReplyEvent
from leadout.engine.request import EngineOutput
from leadout.errors import UnavailableError
from leadout.policy.fairness import SchedulingParams

EventsByChoice = dict[int, list[ReplyEvent]]


class Generation:
    """One HTTP request in flight. Each of its choices is a request of its own to the backend."""

    def __init__(
        self,
        backend: Backend,
        asked: GenerationRequest,
        replies: Sequence[Reply],
        stats: RequestStats,
        may_record: bool,
    ) -> None:
        """Start nothing yet. Without `may_record`, nothing may be learnt from the request either."""
        self._may_learn = may_record and stats.client.allows_learning and not asked.params.cache_salt
        self._backend = backend
        self._replies = replies
        self._block_size = asked.params.block_size
        self._scheduling = SchedulingParams(
            stats.client.name, stats.client.priority, asked.priority, asked.flex
        )
        self._stats = stats
        self._tasks: list[asyncio.Task[None]] = []
        self._admitted = False
        self._num_unfinished = len(replies)
        self._unread: EventsByChoice = {}
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    @property
    def done(self) -> bool:
        """Whether every choice has finished, and every event has been read."""
        return not self._num_unfinished and not self._unread

    async def start(self, max_concurrent: int) -> None:
        """Return once a target has the first choice, so that a refusal can still be the response's status.

        The other choices cannot be refused, or a large request would never get through. So they take turns.
        """
        slots = asyncio.Semaphore(max_concurrent)
        for index in range(len(self._replies)):
            self._tasks.append(asyncio.create_task(self._run_choice(index, slots)))
            await self._wait_until(lambda: self._admitted)

    async def next_events(self, timeout_s: float | None = None) -> EventsByChoice:
        """Wait for new events, and return them, or none after `timeout_s`. Raises if a choice failed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._wait_until(lambda: bool(self._unread))
        events = self._unread
        self._unread = {}
        return events

    def close(self) -> None:
        """Abort the choices that are still running, which frees their pages."""
        for task in self._tasks:
            task.cancel()

    async def _wait_until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()

    async def _run_choice(self, index: int, slots: asyncio.Semaphore) -> None:
        try:
            async with slots:
                await self._follow_backend(index)
        except TimeoutError:  # which `next_events` would take for its own
            self._error = UnavailableError("A target replica did not answer in time.")
        except Exception as error:
            self._error = error
        self._changed.set()

    async def _follow_backend(self, index: int) -> None:
        """Run choice `index` on the backend, and feed its events to its reply until that finishes."""
        reply = self._replies[index]
        cache_salt = self._stats.client.cache_salt(reply.request.cache_salt)
        request = replace(
            reply.request,
            id=f"{self._stats.id}-{index}",
            cache_salt=cache_salt,
            scheduling=self._scheduling,
            may_learn=self._may_learn,
        )
        stream = self._backend.generate(request, self._block_size, refusable=index == 0)
        async with aclosing(stream):
            async for event in stream:
                match event:
                    case Admitted(decision, replica):
                        reply.set_decision(decision)
                        self._stats.record_admission(index, reply, replica)
                        self._admitted = True
                    case FailedOver(_, replica):
                        self._stats.record_failover(replica)
                    case Outputs(outputs):
                        self._add_outputs(index, outputs)
                self._changed.set()
                if reply.finish_reason:
                    return
        raise RuntimeError("The backend ended a stream before its reply had finished.")

    def _add_outputs(self, index: int, outputs: Sequence[EngineOutput]) -> None:
        reply = self._replies[index]
        for output in outputs:
            events = reply.add(output)
            self._unread.setdefault(index, []).extend(events)
            self._stats.record_output(index, output)
            if reply.finish_reason:  # a stop string can end it before the engine does
                self._num_unfinished -= 1
                return
