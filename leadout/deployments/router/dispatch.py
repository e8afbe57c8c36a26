"""Sends each request to a Target, and fails it over to another if that one is lost. It needs no Ray."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace

from leadout.api.backend import Admitted, BackendEvent, FailedOver, Outputs
from leadout.config import RouterSettings
from leadout.deployments.messages import Acknowledgement, Deferral, GenerateRequest, Refusal
from leadout.deployments.router.deadlines import Deadlines
from leadout.deployments.router.target_link import (
    NotDeliveredError,
    RequestStream,
    TargetLink,
    TargetLostError,
)
from leadout.deployments.router.target_pool import TargetPool
from leadout.deployments.router.transport import Transport
from leadout.deployments.timeouts import DEFAULT_TIMEOUTS, Timeouts
from leadout.engine.request import EngineOutput, Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import OverloadedError, UnavailableError
from leadout.policy.admission import Decision
from leadout.policy.fairness import PlacesByClient, has_room
from leadout.policy.routing import CoolDowns, FailureHistory, prefix_hashes, routing_cost

_MAX_FULL_TARGETS = 3  # tried for one request, so that refusing stays cheap in a large, overloaded pool
_QUEUE_FULL = "The queue is full. Try again shortly."


@dataclass
class _RequestState:
    """What the Router knows of a request, from one Target to the next."""

    request: Request
    block_size: int | None
    refusable: bool
    prefixes: list[int]
    admitted: bool = False
    finished: bool = False
    target: str = ""  # to which it was last sent
    tokens: list[int] = field(default_factory=list)  # the reply so far
    failures: FailureHistory = field(default_factory=FailureHistory)
    full_targets: set[str] = field(default_factory=set)  # that have refused it
    failed_offers: Counter[str] = field(default_factory=Counter)  # by Target, other than for a full queue
    placement_deadline: float = 0.0


class Dispatcher:
    """A Router's `Backend`: it runs requests on the Targets that a transport reaches."""

    def __init__(
        self,
        resolved: ResolvedConfig,
        transport: Transport,
        timeouts: Timeouts = DEFAULT_TIMEOUTS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._resolved = resolved
        self._transport = transport
        self._timeouts = timeouts
        self._clock = clock
        self._cool_downs = CoolDowns(timeouts.cool_down_s)
        self._deadlines = Deadlines()
        self._attempt_ids = itertools.count()
        self._places = PlacesByClient()  # of the requests in `generate`
        self._reserved = PlacesByClient()  # of the HTTP requests that are still being prepared
        self.targets = TargetPool(transport, timeouts, clock)
        self.num_unassigned = 0  # requests that are waiting for a Target to take them
        self.configure(RouterSettings())

    def configure(self, settings: RouterSettings) -> None:
        """Apply the Router's live settings."""
        self._settings = settings
        self.policy = self._resolved.settings.policy(settings.policy, settings.table)

    def require_room(self, client: str) -> None:
        """Raise OverloadedError if this Router alone has filled every queue, and `client` has its share.

        Each Target bounds its own queue. This refuses sooner, and also while there is no Target.
        """
        self._require_room(self._places + self._reserved, client)

    @contextmanager
    def reserve(self, client: str) -> Iterator[None]:
        """Hold a place for `client` during the block, or raise OverloadedError."""
        self.require_room(client)
        with self._reserved.holding(client):
            yield

    def abort_all(self) -> None:
        """End every request with UnavailableError, because the Router is about to be killed."""
        self._deadlines.abort_all()
        self.targets.close()

    async def generate(
        self, request: Request, block_size: int | None, refusable: bool
    ) -> AsyncGenerator[BackendEvent, None]:
        """Run a request to its end, on as many Targets as that takes. Closing the generator aborts it."""
        client = request.scheduling.client
        if refusable:
            self._require_room(self._places, client)
        prefixes = prefix_hashes(request.prompt, request.cache_salt)
        state = _RequestState(request, block_size, refusable, prefixes)
        with self._places.holding(client):
            while not state.finished:
                try:
                    stream, decision = await self._place(state)
                    with closing(stream):
                        yield _note_admission(state, decision)
                        while not state.finished:
                            yield _note_outputs(state, await stream.next_outputs())
                except TargetLostError:
                    self._note_lost_target(state)

    def _require_room(self, places: Counter[str], client: str) -> None:
        per_target = self._resolved.settings.max_num_seqs + self._settings.max_waiting_requests
        if not has_room(places, client, per_target * self.targets.num_targets):
            raise OverloadedError(_QUEUE_FULL)

    def _note_lost_target(self, state: _RequestState) -> None:
        """Prepare a request to fail over, or raise UnavailableError if it seems to be the cause."""
        self._deadlines.raise_if_aborted()
        self._cool_downs.start(state.target, self._clock())
        state.refusable = False
        state.failures.record(len(state.tokens))
        if state.failures.is_poison:
            raise UnavailableError(
                f"{state.failures.total} target replicas failed while serving this request."
            )

    async def _place(self, state: _RequestState) -> tuple[RequestStream, Decision]:
        """Offer a request to Targets until one takes it, for `failover_timeout_s` at most."""
        limit_s = self._settings.failover_timeout_s
        state.placement_deadline = self._clock() + limit_s
        self.num_unassigned += 1
        try:
            while self._clock() < state.placement_deadline:
                self._deadlines.raise_if_aborted()
                link = self._choose_target(state)
                if link is None:
                    await self._wait_for_target(state)
                    continue
                placed = await self._offer(state, link)
                if placed is not None:
                    return placed
        finally:
            self.num_unassigned -= 1
        raise UnavailableError(f"No target replica took this request within {limit_s:g} s.")

    def _choose_target(self, state: _RequestState) -> TargetLink | None:
        """The cheapest Target for a request. Those that are full or cooling down come after all others."""
        now = self._clock()

        def rank(link: TargetLink) -> tuple[bool, int, bool, float, int]:
            cost = routing_cost(link.load, link.prefixes.match(state.prefixes), state.request.max_tokens)
            is_full = state.refusable and link.name in state.full_targets
            is_cooling_down = self._cool_downs.is_active(link.name, now)
            # Or, with every Target cooling down, an idle one that cannot serve would get every try.
            num_failed_offers = state.failed_offers[link.name]
            # Among equals the emptiest cache wins, so that conversations spread even while Targets are idle.
            return is_cooling_down, num_failed_offers, is_full, cost, len(link.prefixes)

        return min(self.targets.refresh(), key=rank, default=None)

    async def _wait_for_target(self, state: _RequestState) -> None:
        with suppress(TimeoutError):
            async with self._deadlines.within(state.placement_deadline - self._clock()):
                await self._transport.wait_for_target()
                await asyncio.sleep(self._timeouts.retry_pause_s)

    async def _offer(self, state: _RequestState, link: TargetLink) -> tuple[RequestStream, Decision] | None:
        """Send a request to one Target. Returns None if it is not taken, through no fault of its own."""
        state.target = link.name
        with ExitStack() as cleanup:
            stream = cleanup.enter_context(closing(link.submit(self._build_message(state, link))))
            answer = await self._receive_answer(state, stream)
            if isinstance(answer, Acknowledgement):
                link.prefixes.record(state.prefixes)
                cleanup.pop_all()
                return stream, answer.decision
        if answer is not None and answer.reason == "full":
            self._note_full_target(state)
            return None
        self._cool_downs.start(link.name, self._clock())
        state.failed_offers[link.name] += 1
        if answer is not None:  # an unfit Target stays connected, and would be asked again at once
            await asyncio.sleep(self._timeouts.retry_pause_s)
        return None

    async def _receive_answer(
        self, state: _RequestState, stream: RequestStream
    ) -> Acknowledgement | Refusal | None:
        """Wait for a Target's answer. Returns None after a failure that cannot be the request's fault."""
        time_left_s = state.placement_deadline - self._clock()
        try:
            async with self._deadlines.within(min(time_left_s, self._timeouts.acknowledgement_s)):
                answer = await stream.next_answer()
            while isinstance(answer, Deferral):
                answer = await self._wait_out_deferral(state, stream)
        except (NotDeliveredError, TimeoutError):
            return None
        except TargetLostError:
            # Only a quarantined request is sure not to have run before its acknowledgement.
            if state.failures.quarantined:
                return None
            raise
        return answer

    async def _wait_out_deferral(
        self, state: _RequestState, stream: RequestStream
    ) -> Acknowledgement | Refusal | Deferral:
        """Wait for a request's turn in quarantine. A live Target holds it, so that time does not count."""
        try:
            return await stream.next_answer()
        finally:
            state.placement_deadline = self._clock() + self._settings.failover_timeout_s

    def _build_message(self, state: _RequestState, link: TargetLink) -> GenerateRequest:
        request = state.request
        # A Target that was merely slow may still hold an earlier attempt, so each has its own id.
        attempt_id = f"{request.id}.{next(self._attempt_ids)}"
        num_cached = link.prefixes.match(state.prefixes).num_tokens
        return GenerateRequest(
            request=replace(request, id=attempt_id, resumed=tuple(state.tokens)),
            policy=self.policy,
            block_size=state.block_size,
            max_waiting=self._settings.max_waiting_requests if state.refusable else None,
            target_identity=self._resolved.target_identity,
            quarantined=state.failures.quarantined,
            prefixes=state.prefixes,
            num_to_prefill=len(request.prompt) + len(state.tokens) - num_cached,
        )

    def _note_full_target(self, state: _RequestState) -> None:
        """Note a refusal for a full queue, and raise OverloadedError unless another Target is worth a try."""
        refused_twice = state.target in state.full_targets
        state.full_targets.add(state.target)
        now = self._clock()
        others = [
            link
            for link in self.targets.refresh()
            if link.name not in state.full_targets and not self._cool_downs.is_active(link.name, now)
        ]
        if refused_twice or not others or len(state.full_targets) >= _MAX_FULL_TARGETS:
            raise OverloadedError(_QUEUE_FULL)


def _note_admission(state: _RequestState, decision: Decision) -> Admitted | FailedOver:
    if state.admitted:
        return FailedOver(decision, state.target)
    state.admitted = True
    return Admitted(decision, state.target)


def _note_outputs(state: _RequestState, outputs: list[EngineOutput]) -> Outputs:
    for output in outputs:
        state.tokens.extend(output.tokens)
    state.finished = outputs[-1].finish_reason is not None
    return Outputs(outputs)
