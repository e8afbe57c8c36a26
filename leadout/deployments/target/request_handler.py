"""A Target's side of a generate request: admit it, run it, and stream its outputs. It needs no Ray."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from dataclasses import replace

from leadout.api.backend import Heartbeat, Outputs
from leadout.deployments.messages import (
    Acknowledgement,
    GenerateRequest,
    Refusal,
    RefusalReason,
    TargetMessage,
)
from leadout.deployments.target.engine_thread import EngineThread, OutputQueue
from leadout.deployments.timeouts import Timeouts
from leadout.engine.request import Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.policy.admission import Arrival, Forecast

_MAX_MESSAGE_INTERVAL_S = 1.0


class RequestHandler:
    """Answers the generate requests that all Routers send to one Target."""

    def __init__(self, name: str, resolved: ResolvedConfig, thread: EngineThread, timeouts: Timeouts) -> None:
        self._name = name
        self._resolved = resolved
        self._thread = thread
        self._timeouts = timeouts
        self._quarantine = asyncio.Lock()
        self.requests_by_router: Counter[str] = Counter()
        self.forecast: Forecast | None = None  # the planner's latest, for the `auto` policy

    async def generate(self, message: GenerateRequest) -> AsyncGenerator[TargetMessage, None]:
        """Refuse a request, or run it. Closing the generator aborts the request."""
        reason = self._refusal_reason(message)
        if reason is not None:
            yield Refusal(self._name, reason)
            return

        request = self._with_decision(message)
        run = self._run_quarantined if message.quarantined else self._run
        self.requests_by_router[message.router] += 1
        try:
            async with aclosing(run(request, message)) as answers:
                async for answer in answers:
                    yield answer
        finally:
            self.requests_by_router[message.router] -= 1
            if not self.requests_by_router[message.router]:
                del self.requests_by_router[message.router]

    def _refusal_reason(self, message: GenerateRequest) -> RefusalReason | None:
        """Return why this Target will not run a request, or None if it will."""
        num_tokens = len(message.request.prompt) + len(message.request.resumed)
        too_long = num_tokens >= self._resolved.limits.context
        if message.target_identity != self._resolved.target_identity or too_long or self._thread.hung:
            return "unfit"
        num_waiting = self._thread.depth - self._resolved.settings.max_num_seqs
        if message.max_waiting is not None and num_waiting >= message.max_waiting:
            return "full"
        return None

    def _with_decision(self, message: GenerateRequest) -> Request:
        """Decide a request's block size, and fit it to this replica's limits.

        In a rolling restart, those may be lower than the Router's.
        """
        request = message.request
        max_tokens = min(request.max_tokens, self._resolved.limits.context - len(request.prompt))
        arrival = Arrival(
            depth=self._thread.depth + 1,
            prompt_tokens=len(request.prompt) + len(request.resumed),
            max_tokens=max_tokens - len(request.resumed),
            override=message.block_size,
            forecast=self.forecast,
        )
        policy = replace(message.policy, largest_block=self._resolved.settings.largest_block)
        return replace(request, max_tokens=max_tokens, decision=policy.decide(arrival))

    async def _run(self, request: Request, message: GenerateRequest) -> AsyncGenerator[TargetMessage, None]:
        """Add a request to the engine, and yield its acknowledgement and then its outputs."""
        # The request joins the queue before anything is awaited, so that the next one sees the true depth.
        with self._thread.running(request) as queue:
            yield Acknowledgement(self._name, request.decision)
            async for answer in self._stream(queue, message):
                yield answer

    async def _run_quarantined(
        self, request: Request, message: GenerateRequest
    ) -> AsyncGenerator[TargetMessage, None]:
        """Run a request that may be poison, with no other such request until it has given an output.

        It is acknowledged before it runs, so the Router can tell a crash that it caused from an earlier one.
        """
        while not await self._enter_quarantine():
            yield Heartbeat()
        with ExitStack() as quarantine:
            quarantine.callback(self._quarantine.release)
            yield Acknowledgement(self._name, request.decision)
            await asyncio.sleep(self._timeouts.quarantine_delay_s)
            with self._thread.running(request) as queue:
                async for answer in self._stream(queue, message):
                    if isinstance(answer, Outputs):
                        quarantine.close()
                    yield answer

    async def _enter_quarantine(self) -> bool:
        """Take the quarantine's lock, or return False when a heartbeat is due."""
        try:
            async with asyncio.timeout(self._timeouts.quarantine_heartbeat_s):
                await self._quarantine.acquire()
        except TimeoutError:
            return False
        return True

    async def _stream(
        self, queue: OutputQueue, message: GenerateRequest
    ) -> AsyncGenerator[Outputs | Heartbeat, None]:
        """Yield a request's outputs in batches. If the engine hangs, end early, so that it fails over.

        Serve's cost is per message, so outputs gather between messages. The first and last never wait.
        """
        while not self._thread.hung:
            outputs = await queue.take_all(self._timeouts.heartbeat_s)
            if not outputs:
                yield Heartbeat()
                continue
            yield Outputs(outputs)
            if outputs[-1].finish_reason:
                return
            await queue.wait_for_finish(self._message_interval(message))

    def _message_interval(self, message: GenerateRequest) -> float:
        """Seconds between two messages of one stream, so that all streams keep to their Router's rate."""
        num_streams = min(self.requests_by_router[message.router], self._resolved.settings.max_num_seqs)
        return min(num_streams / message.messages_per_second, _MAX_MESSAGE_INTERVAL_S)
