"""Takes a request to a Target, and on to another if that one fails."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import RunningReplica

from leadout.config import RouterSettings
from leadout.deployments.messages import HEARTBEAT_S, Acknowledgement, GenerateRequest
from leadout.deployments.replica_choice import Ranking
from leadout.engine.request import EngineOutput, Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import OverloadedError, UnavailableError
from leadout.policy.admission import Decision
from leadout.policy.routing import LoadTable, Losses

_RECEIPT_S, _SILENCE_S = HEARTBEAT_S, 2.5 * HEARTBEAT_S
_SHUNNED_S, _RETRY_PAUSE_S = 60.0, 0.25
_ITEMS_A_SECOND = 300  # that a Router and its proxy relay with time to spare
_FAILURES = RayError, RayServeException, StopAsyncIteration, TimeoutError

# A Decision comes each time that a target takes the request, so every one after the first is a failover.
News = Decision | list[EngineOutput]


class Dispatcher:
    def __init__(self, resolved: ResolvedConfig, targets: DeploymentHandle, router: str) -> None:
        self._resolved, self._router = resolved, router
        self._targets = targets.options(method_name="generate", stream=True)
        self._ledger, self.deadlines = LoadTable(), Deadlines()
        self._shunned: dict[str, float] = {}  # until when
        self._attempts, self._targets_seen = count(), 1
        self.homeless = 0  # requests that no target has taken yet
        self.configure(RouterSettings())

    def configure(self, settings: RouterSettings) -> None:
        self._settings = settings
        self.policy = self._resolved.settings.policy(settings.policy, settings.table)

    def require_room(self) -> None:
        """Each target bounds its own queue. This refuses sooner, and also while there is no target."""
        places = self._resolved.settings.max_num_seqs + self._settings.max_waiting_requests
        if len(self._ledger) >= places * self._targets_seen:
            raise _overloaded()

    async def relay(
        self, request: Request, block_size: int | None, refusable: bool
    ) -> AsyncGenerator[News, None]:
        """Leaving early cancels the request, which frees its pages."""
        if refusable:
            self.require_room()
        tokens: list[int] = []
        losses, model = Losses(), self._resolved.target_identity
        with self._ledger.open(request.id, request.prompt, request.cache_salt):
            while not losses.guilty:
                most_waiting = self._settings.max_waiting_requests if refusable and not losses.total else None
                resumed, rate = replace(request, resumed=tuple(tokens)), _ITEMS_A_SECOND / self._targets_seen
                handover = GenerateRequest(
                    resumed, self.policy, block_size, most_waiting, model, self._router, losses.suspect, rate
                )
                async with aclosing(self._attempt(handover)) as attempt:
                    async for news in attempt:
                        yield news
                        for step in [] if isinstance(news, Decision) else news:
                            tokens += step.tokens
                            if step.finish_reason:
                                return
                self._shun(request.id)
                losses.note(len(tokens))
        raise UnavailableError(f"{losses.total} target replicas failed while serving this request.")

    async def _attempt(self, handover: GenerateRequest) -> AsyncGenerator[News, None]:
        """Ends early if its target dies, gives up or falls silent."""
        with suppress(*_FAILURES), ExitStack() as call:
            decision, stream = await self._place(handover, call)
            yield decision
            while True:
                async with self.deadlines.within(_SILENCE_S):
                    steps = await anext(stream)
                if steps:
                    yield steps

    async def _place(
        self, handover: GenerateRequest, attempt: ExitStack
    ) -> tuple[Decision, AsyncIterator[Any]]:
        """Waits a bounded time for a target to take the request. Closing `attempt` takes it back."""
        request, limit = handover.request, self._settings.failover_timeout_s
        deadline, ranking = time.monotonic() + limit, Ranking(partial(self._rank, request.id))
        # A suspect has its receipt before it runs, so an earlier death is not its doing.
        blameless = _FAILURES if handover.suspect else (RayServeException, TimeoutError)
        self.homeless += 1
        try:
            while (left := deadline - time.monotonic()) > 0:
                # A target that was merely slow may still hold the last offer, so each has its own id.
                offer = handover._replace(request=replace(request, id=f"{request.id}.{next(self._attempts)}"))
                with ExitStack() as call, suppress(*blameless):
                    # In the HTTP request's context its choices would share the id that Serve routes by.
                    stream: Any = Context().run(self._targets.remote, offer, ranking=ranking)
                    call.callback(stream.cancel)
                    async with self.deadlines.within(min(left, _RECEIPT_S)):
                        receipt: Acknowledgement | None = await anext(stream)
                    while receipt is None:
                        deadline = time.monotonic() + limit
                        async with self.deadlines.within(_RECEIPT_S):
                            receipt = await anext(stream)
                    if receipt.outcome == "full":
                        raise _overloaded()
                    self._ledger.settle(request.id, receipt.target)
                    if isinstance(receipt.outcome, Decision):
                        attempt.enter_context(call.pop_all())
                        return receipt.outcome, stream
                self._shun(request.id)
                await asyncio.sleep(_RETRY_PAUSE_S)
        finally:
            self.homeless -= 1
        raise UnavailableError(f"No target replica took this request within {limit:g} s.")

    def _rank(self, request_id: str, replicas: Sequence[RunningReplica]) -> list[RunningReplica]:
        """Serve calls this on a thread of its own."""
        by_name, now = {replica.replica_id.unique_id: replica for replica in replicas}, time.monotonic()
        self._targets_seen = len(by_name)
        handicaps = {
            name: math.inf if self._shunned.get(name, 0) > now else self._sent_by_others(replica)
            for name, replica in by_name.items()
        }
        return [by_name[name] for name in self._ledger.rank(request_id, by_name, handicaps)]

    def _sent_by_others(self, replica: RunningReplica) -> int:
        return sum(sent for router, sent in replica.routing_stats.items() if router != self._router)

    def _shun(self, request_id: str) -> None:
        """A failed target's queue empties, which would make it everyone's first choice."""
        if target := self._ledger.home(request_id):
            now = time.monotonic()
            current = {name: until for name, until in self._shunned.items() if until > now}
            self._shunned = current | {target: now + _SHUNNED_S}
            self._ledger.unsettle(request_id)


class Deadlines:
    """Time limits that can all be cut short at once."""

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


def _overloaded() -> OverloadedError:
    return OverloadedError("The queue is full. Try again shortly.")
