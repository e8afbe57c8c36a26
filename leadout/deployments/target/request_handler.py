"""A Target's side of its links to the Routers: it admits requests and sends their outputs, without Ray."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from leadout.deployments.link import Link
from leadout.deployments.messages import (
    MAX_UNREAD_OUTPUTS,
    AbortRequest,
    Acknowledgement,
    Deferral,
    GenerateRequest,
    OutputsRead,
    PrefixesCached,
    Refusal,
    RefusalReason,
    RouterMessage,
    StepOutputs,
    TargetState,
)
from leadout.deployments.target.engine_thread import EngineThread
from leadout.deployments.target.quarantine import Quarantine
from leadout.deployments.timeouts import Timeouts
from leadout.engine.request import EngineOutput, Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.policy.admission import Arrival, Forecast
from leadout.policy.fairness import PlacesByClient, has_room
from leadout.policy.routing import QueueLoad

_STATE_DELAY_S = 0.02  # changes of load gather for this long before the other Routers are told


class RouterLink(Link):
    """A Target's end of its link to one Router."""

    def __init__(self, handler: "RequestHandler", key: bytes, timeouts: Timeouts) -> None:
        super().__init__(key, timeouts, is_client=False)
        self._handler = handler
        self.request_ids: set[str] = set()
        self.num_to_prefill = 0  # over those of its requests that have had no output
        self.num_unread = 0  # outputs that it has been sent
        self.state_sent: TargetState | None = None

    def authenticated(self) -> None:
        self._handler.add_router(self)

    def message_received(self, message: RouterMessage) -> None:
        match message:
            case GenerateRequest():
                self._handler.admit(self, message)
            case AbortRequest(request_id):
                self._handler.remove(request_id)
            case OutputsRead(count):
                self.num_unread -= count
                self._handler.apply_backpressure()

    def closed(self) -> None:
        if self.is_authenticated:
            self._handler.remove_router(self)


@dataclass
class _OpenRequest:
    """A request that has been neither refused, finished nor aborted."""

    router: RouterLink
    client: str
    num_to_prefill: int  # 0 from its first output on


class RequestHandler:
    """Answers the generate requests that all Routers send to one Target."""

    def __init__(self, resolved: ResolvedConfig, thread: EngineThread, timeouts: Timeouts) -> None:
        self._resolved = resolved
        self._identity = resolved.target_identity
        self._thread = thread
        self._timeouts = timeouts
        self._loop = asyncio.get_running_loop()
        self._routers: set[RouterLink] = set()
        self._requests: dict[str, _OpenRequest] = {}
        self._places = PlacesByClient()
        self._quarantine = Quarantine()
        self._state_is_due = False
        self._is_draining = False
        self.forecast: Forecast | None = None  # the planner's latest, for the `auto` policy
        thread.start(self._send_outputs)

    @property
    def num_requests(self) -> int:
        return len(self._requests)

    def accept(self, key: bytes) -> RouterLink:
        """Make this end of a new link from a Router."""
        return RouterLink(self, key, self._timeouts)

    async def watch_engine(self) -> None:
        """Run for ever. If the engine hangs, close each link that has requests, so they fail over."""
        while True:
            await asyncio.sleep(self._timeouts.heartbeat_s)
            if self._thread.hung:
                for router in [router for router in self._routers if router.request_ids]:
                    router.close()
            self._send_states()

    async def drain(self) -> None:
        """Refuse new requests, and wait until the Routers have been sent the ends of the open ones."""
        self._is_draining = True
        while self._requests:
            await asyncio.sleep(self._timeouts.retry_pause_s)
        await asyncio.sleep(self._timeouts.retry_pause_s)  # for the last outputs to leave the socket

    def add_router(self, router: RouterLink) -> None:
        self._routers.add(router)
        self._send_states()

    def remove_router(self, router: RouterLink) -> None:
        """Abort all the requests of a Router that has gone."""
        self._routers.remove(router)
        for request_id in list(router.request_ids):
            self.remove(request_id)

    def admit(self, router: RouterLink, message: GenerateRequest) -> None:
        """Refuse a request, or run it. One that may be poison waits for its turn in quarantine."""
        reason = self._refusal_reason(message)
        if reason is not None:
            router.send(Refusal(message.request.id, reason))
            return

        request = self._with_decision(message)
        self._open(router, request, message.num_to_prefill)
        if message.prefixes:
            for other in self._routers - {router}:
                other.send(PrefixesCached(message.prefixes))
        if not message.quarantined:
            router.send(Acknowledgement(request.id, request.decision))
            self._thread.add(request)
            return
        if self._quarantine:
            router.send(Deferral(request.id))
        self._quarantine.enter(request.id, partial(self._start_quarantined, router, request))

    def remove(self, request_id: str) -> None:
        """Forget a request, and abort it if it is still running. One that is not open is ignored."""
        request = self._requests.pop(request_id, None)
        if request is None:
            return
        request.router.request_ids.remove(request_id)
        request.router.num_to_prefill -= request.num_to_prefill
        self._places.release(request.client)
        self._thread.remove(request_id)
        self._quarantine.leave(request_id)
        self._note_changed_load()

    def apply_backpressure(self) -> None:
        """Pause the engine while every Router that has requests here is behind.

        More steps would then only lengthen the queue that each chunk and first token must wait in.
        """
        unread = [router.num_unread for router in self._routers if router.request_ids]
        self._thread.set_paused(min(unread, default=0) > MAX_UNREAD_OUTPUTS)

    def _open(self, router: RouterLink, request: Request, num_to_prefill: int) -> None:
        self._requests[request.id] = _OpenRequest(router, request.scheduling.client, num_to_prefill)
        router.request_ids.add(request.id)
        router.num_to_prefill += num_to_prefill
        self._places.take(request.scheduling.client)
        self._note_changed_load()

    def _refusal_reason(self, message: GenerateRequest) -> RefusalReason | None:
        """Return why this Target will not run a request, or None if it will."""
        request = message.request
        too_long = len(request.prompt) + len(request.resumed) >= self._resolved.limits.context
        if message.target_identity != self._identity or too_long or self._thread.hung or self._is_draining:
            return "unfit"
        if message.max_waiting is None:
            return None
        capacity = self._resolved.settings.max_num_seqs + message.max_waiting
        if has_room(self._places, request.scheduling.client, capacity):
            return None
        return "full"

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

    def _start_quarantined(self, router: RouterLink, request: Request) -> None:
        """Acknowledge a request well before it runs, so the Router can tell its crash from an earlier one."""
        router.send(Acknowledgement(request.id, request.decision))
        self._loop.call_later(self._timeouts.quarantine_delay_s, self._add_unless_aborted, request)

    def _add_unless_aborted(self, request: Request) -> None:
        if request.id in self._requests:
            self._thread.add(request)

    def _send_outputs(self, outputs: Mapping[str, EngineOutput]) -> None:
        """Send each Router its part of one step's outputs, as one message."""
        by_router: dict[RouterLink, dict[str, EngineOutput]] = defaultdict(dict)
        for request_id, output in outputs.items():
            request = self._requests[request_id]
            by_router[request.router][request_id] = output
            if request.num_to_prefill:
                request.router.num_to_prefill -= request.num_to_prefill
                request.num_to_prefill = 0
                self._note_changed_load()
            self._quarantine.leave(request_id)
            if output.finish_reason:
                self.remove(request_id)
        for router, its_outputs in by_router.items():
            router.num_unread += len(its_outputs)
            router.send(StepOutputs(its_outputs))
            router.flush()  # another turn of the loop may have to wait for the engine to release the GIL
        self.apply_backpressure()

    def _note_changed_load(self) -> None:
        self.apply_backpressure()
        if len(self._routers) > 1 and not self._state_is_due:
            self._state_is_due = True
            self._loop.call_later(_STATE_DELAY_S, self._send_states)

    def _send_states(self) -> None:
        """Send a `TargetState` to each Router whose last one is out of date."""
        self._state_is_due = False
        cache_tokens = self._thread.cache_tokens if self._resolved.settings.enable_prefix_caching else 0
        num_to_prefill = sum(router.num_to_prefill for router in self._routers)
        for router in self._routers:
            others = QueueLoad(
                len(self._requests) - len(router.request_ids), num_to_prefill - router.num_to_prefill
            )
            state = TargetState(others, cache_tokens, self._thread.hung)
            if state != router.state_sent:
                router.state_sent = state
                router.send(state)
